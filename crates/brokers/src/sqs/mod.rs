//! Amazon SQS, with standard and FIFO queues, on the AWS SDK.

mod destination;
mod faults;
mod leases;
mod message;
mod receiver;
mod source;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use aws_config::identity::IdentityCache;
use aws_config::timeout::TimeoutConfig;
use aws_config::{BehaviorVersion, Region};
use aws_sdk_sqs::Client;
use aws_sdk_sqs::types::QueueAttributeName;
use forebay_auth::aws::Keys;
use forebay_auth::{AuthSettings, AuthType};
use forebay_core::access::{Access, Entries};
use forebay_core::connector::{
    BrokerConnector, Credentials, Endpoint, NoOptions, Prefix, Role, has_keys,
    leaks_machine_credentials,
};
use forebay_core::settings::{Secret, SettingError, Settings};
use forebay_core::{Cause, Connection, Destination, Fault, Listing, Made, Source};
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::sync::OnceCell;
use url::Url;

pub(crate) const SQS: BrokerConnector = BrokerConnector {
    kind: "sqs",
    title: "Amazon SQS",
    prefix: Prefix::Connection(SqsSettings::json_schema, Credentials::Machine(check_endpoint)),
    role: Role::Broker,
    source: Some(Endpoint::new::<NoOptions>("Queue")),
    target: Some(Endpoint::new::<NoOptions>("Queue")),
    connect: connection,
};

/// The most entries in one call.
const BATCH_ENTRIES: usize = 10;
/// Longer than the longest poll.
const CALL_TIMEOUT: Duration = Duration::from_secs(30);

const USE_FIPS: &str = "use_fips_endpoint";
const USE_DUAL_STACK: &str = "use_dualstack_endpoint";
const OPTIONS: Entries = Entries(&[(Access::Host, USE_FIPS), (Access::Host, USE_DUAL_STACK)]);

/// An AWS account's queues in one region. Without keys or a profile, credentials come from the
/// standard chain: environment, shared files, web identity, container and instance roles.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct SqsSettings {
    /// By default, the region of the environment or the profile. A queue's URL names its own.
    #[schemars(transform = Access::HostLabel)]
    region: Option<String>,
    /// The URL of a VPC endpoint or a stand-in.
    #[schemars(transform = Access::Url)]
    endpoint: Option<String>,
    /// Without keys or a profile, AWS's standard chain finds credentials.
    #[schemars(transform = Access::Secret)]
    access_key_id: Option<Secret>,
    /// Goes with `access_key_id`.
    #[schemars(transform = Access::Secret)]
    secret_access_key: Option<Secret>,
    /// Comes with temporary keys.
    #[schemars(transform = Access::Secret)]
    session_token: Option<Secret>,
    /// A profile in the shared AWS files.
    #[schemars(transform = Access::Host)]
    profile: Option<String>,
    /// A role to assume, or a profile.
    auth: Option<AuthSettings>,
    /// `use_fips_endpoint` and `use_dualstack_endpoint`, each "true" or "false".
    #[serde(default)]
    #[schemars(transform = &OPTIONS)]
    options: BTreeMap<String, String>,
}

impl SqsSettings {
    fn check(&self) -> Result<(), SettingError> {
        let keys = (&self.access_key_id, &self.secret_access_key, &self.session_token);
        if !matches!(keys, (None, None, None) | (Some(_), Some(_), _)) {
            return Err(SettingError::new("`access_key_id` and `secret_access_key` go together")
                .help("give both, or leave all keys out to use the standard credential chain"));
        }
        if self.access_key_id.is_some() && self.profile.is_some() {
            let both = SettingError::new("both keys and a profile are given");
            return Err(both.help("remove one of them").at("profile"));
        }
        if self.endpoint.as_deref().is_some_and(|endpoint| web_url(endpoint).is_none()) {
            return Err(SettingError::new("this is not an endpoint's URL")
                .help("write it like \"https://host:port\", with no user or password")
                .at("endpoint"));
        }
        for (name, value) in &self.options {
            let error = match (name.as_str(), value.parse::<bool>()) {
                (USE_FIPS | USE_DUAL_STACK, Ok(_)) => continue,
                (USE_FIPS | USE_DUAL_STACK, _) => SettingError::new("write \"true\" or \"false\""),
                _ => OPTIONS.unknown(name),
            };
            return Err(error.at(name).at("options"));
        }
        Ok(())
    }

    /// `region` and `profile` mean the same beside `auth` as in it.
    fn keys(&mut self) -> Result<Keys, SettingError> {
        let mut auth = self.auth.take().unwrap_or(AuthSettings::of_type(AuthType::Aws));
        if self.profile.is_some() && auth.profile.is_some() {
            return Err(AuthSettings::conflict("`profile`"));
        }
        self.profile = self.profile.take().or(auth.profile.take());
        self.region = self.region.take().or(auth.region.clone());
        (auth.profile, auth.region) = (self.profile.clone(), self.region.clone());
        let token = self.session_token.as_ref().map(Secret::expose);
        let given = self.access_key_id.as_ref().zip(self.secret_access_key.as_ref());
        auth.aws_keys(given.map(|(id, secret)| (id.expose(), secret.expose(), token)))
    }

    async fn client(&self, keys: &Keys, region: Option<&String>) -> Result<Client, Fault> {
        let timeouts = TimeoutConfig::builder().operation_timeout(CALL_TIMEOUT).build();
        let mut loader = aws_config::defaults(BehaviorVersion::latest())
            .timeout_config(timeouts)
            .credentials_provider(keys.clone())
            // The SDK's own cache would keep keys that have been replaced in a file.
            .identity_cache(IdentityCache::no_cache());
        if let Some(region) = region {
            loader = loader.region(Region::new(region.clone()));
        }
        if let Some(endpoint) = &self.endpoint {
            loader = loader.endpoint_url(endpoint);
        }
        if let Some(profile) = &self.profile {
            loader = loader.profile_name(profile);
        }
        if let Some(on) = self.options.get(USE_FIPS) {
            loader = loader.use_fips(on == "true");
        }
        if let Some(on) = self.options.get(USE_DUAL_STACK) {
            loader = loader.use_dual_stack(on == "true");
        }
        let config = loader.load().await;
        if config.region().is_none() {
            return Err(Fault::halt("no region is known for SQS; set `region` or AWS_REGION"));
        }
        Ok(Client::new(&config))
    }
}

fn web_url(text: &str) -> Option<Url> {
    let anonymous = |url: &Url| url.username().is_empty() && url.password().is_none();
    Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https") && anonymous(url))
}

/// The region in a host such as `sqs.REGION.amazonaws.com` or the older
/// `REGION.queue.amazonaws.com`.
fn region_in(url: &Url) -> Option<String> {
    let host = url.host_str()?;
    if host == "queue.amazonaws.com" {
        return Some("us-east-1".into());
    }
    let labels: Vec<&str> = host.split('.').collect();
    let is_region = |label: &&str| {
        label.matches('-').count() >= 2 && label.ends_with(|last: char| last.is_ascii_digit())
    };
    let named = labels.windows(2).filter_map(|pair| match *pair {
        ["sqs" | "sqs-fips", region] | [region, "queue"] => Some(region),
        _ => None,
    });
    named.filter(is_region).map(String::from).next()
}

fn check_endpoint(table: &serde_json::Value) -> Result<(), SettingError> {
    if has_keys(table, &["endpoint"]) && !has_keys(table, &["access_key_id", "secret_access_key"]) {
        return Err(leaks_machine_credentials("give `access_key_id` and `secret_access_key`"));
    }
    Ok(())
}

fn connection(settings: &Settings) -> Made<dyn Connection> {
    let mut settings: SqsSettings = settings.parse()?;
    settings.check()?;
    let (keys, region) = (settings.keys()?, settings.region.clone());
    Ok(Arc::new(SqsConnection(Account::new(Arc::new(settings), keys, region))))
}

/// The account in one region.
struct Account {
    settings: Arc<SqsSettings>,
    keys: Keys,
    /// `None` for that of the environment or the profile.
    region: Option<String>,
    client: OnceCell<Client>,
}

impl Account {
    fn new(settings: Arc<SqsSettings>, keys: Keys, region: Option<String>) -> Arc<Self> {
        Arc::new(Self { settings, keys, region, client: OnceCell::new() })
    }

    async fn client(&self) -> Result<&Client, Fault> {
        // The loader's future is too large for a stack.
        self.client
            .get_or_try_init(|| Box::pin(self.settings.client(&self.keys, self.region.as_ref())))
            .await
    }
}

impl fmt::Display for Account {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let region = self.client.get().and_then(|client| client.config().region());
        match (&self.settings.endpoint, region) {
            (Some(endpoint), Some(region)) if self.region != self.settings.region => {
                write!(out, "SQS in {region} at {endpoint}")
            }
            (Some(endpoint), _) => write!(out, "SQS at {endpoint}"),
            (None, Some(region)) => write!(out, "SQS in {region}"),
            (None, None) => out.write_str("SQS"),
        }
    }
}

struct SqsConnection(Arc<Account>);

#[async_trait]
impl Connection for SqsConnection {
    fn source(&self, name: &str, options: &Settings) -> Made<dyn Source> {
        Ok(Arc::new(Address::new(&self.0, name, options)?))
    }

    fn destination(&self, name: &str, options: &Settings) -> Made<dyn Destination> {
        Ok(Arc::new(Address::new(&self.0, name, options)?))
    }

    async fn test(&self) -> Result<(), Fault> {
        let listed = self.0.client().await?.list_queues().max_results(1).send().await;
        match listed.map_err(|error| faults::of_call(&self.0, "ListQueues", &error)) {
            // The credentials were taken, and nothing else needs this permission.
            Err(fault) if fault.cause == Some(Cause::Permissions) => Ok(()),
            other => other.map(drop),
        }
    }

    async fn list(&self) -> Result<Option<Listing>, Fault> {
        let listed = self.0.client().await?.list_queues().send().await;
        let listed = listed.map_err(|error| faults::of_call(&self.0, "ListQueues", &error))?;
        let names = listed.queue_urls().iter().filter_map(|url| url.rsplit('/').next());
        Ok(Some(Listing::of_both(names.map(String::from).collect())))
    }
}

/// A queue as the config names it.
struct Address {
    account: Arc<Account>,
    name: String,
    url: Option<String>,
}

impl Address {
    fn new(account: &Arc<Account>, text: &str, options: &Settings) -> Result<Self, SettingError> {
        options.require_empty()?;
        let url = web_url(text).map(|_| text.to_owned());
        let name = url.as_ref().and_then(|url| url.rsplit('/').next()).unwrap_or(text);
        let stem = name.strip_suffix(".fifo").unwrap_or(name);
        let legal = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
        if stem.is_empty() || name.len() > 80 || !stem.bytes().all(legal) {
            return Err(SettingError::new("this is neither a queue's name nor its URL")
                .help("a name has up to 80 letters, digits, hyphens and underscores"));
        }
        // SQS reads only the account and the name of a URL, in the region that is asked.
        let account = match web_url(text).and_then(|url| region_in(&url)) {
            Some(region) if account.region.as_ref() != Some(&region) => {
                Account::new(Arc::clone(&account.settings), account.keys.clone(), Some(region))
            }
            _ => Arc::clone(account),
        };
        Ok(Self { account, name: name.to_owned(), url })
    }

    fn is_fifo(&self) -> bool {
        self.name.ends_with(".fifo")
    }

    async fn find(&self) -> Result<Queue, Fault> {
        let client = self.account.client().await?.clone();
        let label = format!("queue `{}` on {}", self.name, self.account);
        let url = match &self.url {
            Some(url) => url.clone(),
            None => {
                let found = client.get_queue_url().queue_name(&self.name).send().await;
                let found =
                    found.map_err(|error| faults::of_call(&label, "GetQueueUrl", &error))?;
                found.queue_url.ok_or_else(|| Fault::retry(format!("{label} has no URL")))?
            }
        };
        Ok(Queue { client, url, label })
    }
}

/// A queue whose URL is known.
struct Queue {
    client: Client,
    url: String,
    /// For errors.
    label: String,
}

impl Queue {
    async fn visibility_timeout(&self) -> Result<Duration, Fault> {
        self.number(QueueAttributeName::VisibilityTimeout).await.map(Duration::from_secs)
    }

    async fn number(&self, name: QueueAttributeName) -> Result<u64, Fault> {
        let call = self.client.get_queue_attributes().queue_url(&self.url);
        let reply = call.attribute_names(name.clone()).send().await;
        let reply =
            reply.map_err(|error| faults::of_call(&self.label, "GetQueueAttributes", &error))?;
        let number = reply.attributes().and_then(|all| all.get(&name)?.parse::<u32>().ok());
        let unknown = || Fault::retry(format!("{} did not give its {name}", self.label));
        number.map(u64::from).ok_or_else(unknown)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn error(table: Value) -> String {
        connection(&Settings::from_json(table)).err().unwrap().to_string()
    }

    #[test]
    fn half_a_key_pair_does_not_fall_back_to_other_credentials() {
        assert!(error(json!({"access_key_id": "a"})).contains("go together"));
        assert!(error(json!({"session_token": "a"})).contains("go together"));
    }

    #[test]
    fn an_unknown_option_and_a_password_in_the_endpoint_are_refused() {
        let unknown = error(json!({"options": {"use_fips": "true"}}));
        assert!(unknown.contains("did you mean `use_fips_endpoint`"), "{unknown}");
        let endpoint = error(json!({"endpoint": "http://me:hunter2@127.0.0.1"}));
        assert!(endpoint.starts_with("endpoint: ") && !endpoint.contains("hunter2"));
    }

    #[test]
    fn each_form_of_host_gives_its_region() {
        for (host, region) in [
            ("sqs.eu-west-1.amazonaws.com", Some("eu-west-1")),
            ("sqs-fips.us-gov-west-1.amazonaws.com", Some("us-gov-west-1")),
            ("sqs.cn-north-1.amazonaws.com.cn", Some("cn-north-1")),
            ("sqs.ap-south-2.api.aws", Some("ap-south-2")),
            ("vpce-0a-1.sqs.us-east-2.vpce.amazonaws.com", Some("us-east-2")),
            ("eu-west-1.queue.amazonaws.com", Some("eu-west-1")),
            ("queue.amazonaws.com", Some("us-east-1")),
            ("sqs.example.com", None),
            ("127.0.0.1:9324", None),
        ] {
            let url = web_url(&format!("https://{host}/123456789012/orders")).unwrap();
            assert_eq!(region_in(&url).as_deref(), region, "{host}");
        }
    }

    #[test]
    fn a_queue_is_given_by_its_name_or_its_url() {
        let sqs = connection(&Settings::default()).unwrap();
        let is_queue = |text| sqs.source(text, &Settings::default()).is_ok();
        assert!(is_queue("orders") && is_queue("http://127.0.0.1/123456789012/orders.fifo"));
        assert!(!is_queue("") && !is_queue("arn:aws:sqs:eu-west-1:1:orders") && !is_queue("a.b"));
    }
}
