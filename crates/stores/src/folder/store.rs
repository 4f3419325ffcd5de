//! The `store` connection: a bucket with its credentials.
//!
//! The machine's metadata service is asked for credentials only when the config says so.

use std::collections::BTreeMap;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use forebay_auth::aws::Keys;
use forebay_auth::{Audience, AuthSettings, AuthType, Tokens};
use forebay_core::access::{Access, Entries};
use forebay_core::connector::{
    self, Endpoint, NameKind, Prefix, Role, has_keys, leaks_machine_credentials,
};
use forebay_core::redact::without_secrets;
use forebay_core::settings::{Secret, SettingError, Settings};
use forebay_core::units::Span;
use forebay_core::{Fault, Made, Source, Target};
use forebay_rows::RowSpec;
use futures::StreamExt;
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey};
use object_store::azure::{AzureConfigKey, MicrosoftAzureBuilder};
use object_store::gcp::{GoogleCloudStorageBuilder, GoogleConfigKey};
use object_store::path::Path;
use object_store::{ObjectStore, RetryConfig};
use schemars::JsonSchema;
use serde::Deserialize;
use url::Url;

use super::bucket::Bucket;
use super::{Folder, credentials};
use crate::waiting::{DEFAULT_PATIENCE, StallDetector};
use crate::{Request, Service, ServiceConnector, changelog};

pub const STORE: ServiceConnector = ServiceConnector {
    kind: "store",
    title: "Object store",
    prefix: Prefix::Connection(
        StoreSettings::json_schema,
        connector::Credentials::Machine(check_endpoint),
    ),
    role: Role::ChangeLog,
    source: Some(changelog::SOURCE.named_by(NameKind::RemoteFolder)),
    target: Some(TARGET.named_by(NameKind::RemoteFolder)),
    connect: |settings| Ok(Arc::new(Bucket::new(settings, None)?)),
};

#[cfg(feature = "lake")]
const TARGET: Endpoint = Endpoint::new::<crate::lake::StoreOptions>("Folder");
#[cfg(not(feature = "lake"))]
const TARGET: Endpoint = changelog::TARGET;

/// The client has several spellings of each option. Only the file can use the others.
pub(crate) const OPTIONS: Entries = Entries(&[
    (Access::Plain, "connect_timeout server_side_encryption sse_kms_key_id timeout"),
    (Access::Host, "allow_http client_id virtual_hosted_style_request"),
    (Access::HostLabel, "account_name region tenant_id"),
    (Access::Url, "endpoint"),
    (
        Access::Secret,
        "access_key access_key_id client_secret sas_key secret_access_key session_token",
    ),
    (Access::SecretHost, "connection_string service_account_key"),
    (Access::CredentialFile, "*_file *_path *application_credentials *service_account"),
    (Access::Shown, "*_url"),
]);

pub(crate) fn check_endpoint(table: &serde_json::Value) -> Result<(), SettingError> {
    let options = &table["options"];
    let own = [
        &["access_key_id", "secret_access_key"][..],
        &["access_key"],
        &["sas_key"],
        &["connection_string"],
    ];
    if has_keys(options, &["endpoint"]) && !own.iter().any(|keys| has_keys(options, keys)) {
        return Err(leaks_machine_credentials("give the store's keys in `options`").at("options"));
    }
    Ok(())
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct StoreSettings {
    /// `s3://BUCKET`, `gs://BUCKET` or `az://CONTAINER`, with a folder if you like.
    #[schemars(transform = Access::Url)]
    url: String,
    /// Settings of the store's client, such as `region`, `endpoint` and `access_key_id`.
    #[serde(default)]
    #[schemars(transform = &OPTIONS)]
    options: BTreeMap<String, Secret>,
    /// Signs in as the cloud's other services do: by a role, a profile, a federation or Entra ID.
    auth: Option<AuthSettings>,
    /// Use the identity of the machine that Forebay runs on when no credentials are given.
    #[serde(default)]
    #[schemars(transform = Access::Shown)]
    instance_credentials: bool,
}

/// Enough to copy or download a whole file.
const REQUEST_TIMEOUT: &str = "2m";

/// For each store, the sets of options that let its client do without the metadata service.
type Credentials = &'static [&'static [&'static str]];

const S3_CREDENTIALS: Credentials = &[
    &["access_key_id", "secret_access_key"],
    &["web_identity_token_file", "role_arn"],
    &["skip_signature"],
];
const GCS_CREDENTIALS: Credentials = &[
    &["service_account"],
    &["service_account_key"],
    &["application_credentials"],
    &["bearer_token"],
    &["skip_signature"],
];
const AZURE_CREDENTIALS: Credentials = &[
    &["access_key"],
    &["sas_key"],
    &["token"],
    &["client_id", "client_secret", "tenant_id"],
    &["client_id", "federated_token_file", "tenant_id"],
    &["use_azure_cli"],
    &["use_emulator"],
    &["skip_signature"],
];

impl Bucket {
    /// Reads the connection's table, and does not connect.
    fn new(table: &Settings, keys: Option<Keys>) -> Result<Self, SettingError> {
        let mut settings: StoreSettings = table.parse()?;
        let url = Url::parse(&settings.url)
            .ok()
            .filter(|url| url.has_host() && url.password().is_none() && url.query().is_none());
        let url = url.ok_or_else(not_a_store)?;
        if url.scheme() == "az"
            && let Some(text) = settings.options.remove("connection_string")
        {
            let options = credentials::options_in(&text);
            let options = options.map_err(|it| it.at("connection_string").at("options"))?;
            settings.options = options.into_iter().chain(settings.options).collect();
        }
        let mut secrets = Vec::new();
        let client = settings.client(&url, table, keys, &mut secrets)?;
        let prefix = Path::from_url_path(url.path()).map_err(|_| not_a_store())?;
        let location = url.as_str().trim_end_matches('/').to_owned();
        let patience = settings.options.get("connect_timeout");
        let patience = patience.and_then(|it| it.expose().parse::<Span>().ok());
        let stall_detector =
            StallDetector::new(&location, patience.map_or(DEFAULT_PATIENCE, |span| span.0));
        Ok(Self { client, prefix, location, secrets: secrets.into(), stall_detector })
    }
}

#[async_trait]
impl Service for Bucket {
    fn source(&self, from: &Request) -> Made<dyn Source> {
        changelog::source(self.change_log(from.name)?, from)
    }

    fn target(&self, to: &Request, rows: RowSpec) -> Made<dyn Target> {
        #[cfg(feature = "lake")]
        if let Some(options) = crate::lake::delta_options(to.options)? {
            return Ok(crate::lake::delta_target(self.change_log(to.name)?, &options, rows)?);
        }
        changelog::target(self.change_log(to.name)?, to.options, rows)
    }

    fn table(&self, to: &Request, rows: RowSpec) -> Option<Made<dyn crate::Table>> {
        Some(self.change_log(to.name).and_then(|folder| {
            #[cfg(feature = "lake")]
            if let Some(options) = crate::lake::delta_options(to.options)? {
                return Ok(crate::lake::delta_target(folder, &options, rows)? as _);
            }
            changelog::table(folder, to.options, rows)
        }))
    }

    #[cfg(feature = "lake")]
    fn lake_table(&self, name: &str) -> Made<dyn crate::LakeTable> {
        Ok(crate::lake::delta_table(self.change_log(name)?))
    }

    fn change_log(&self, name: &str) -> Made<dyn Folder> {
        let mut bucket = self.clone();
        let name = name.trim_matches('/');
        let whole = format!("{}/{name}", bucket.prefix);
        bucket.prefix = Path::parse(whole.trim_matches('/')).map_err(|_| {
            SettingError::new(format!("`{name}` cannot name a folder of a store"))
                .help("write it like lake/orders, without `.`, `..` or empty parts")
        })?;
        bucket.location = format!("{}/{name}", bucket.location).trim_end_matches('/').to_owned();
        Ok(Arc::new(bucket))
    }

    async fn test(&self) -> Result<(), Fault> {
        let first = self.wait(self.client.list(Some(&self.prefix)).next()).await?;
        first.transpose().map(drop).map_err(|error| self.fault("list", &error))
    }
}

/// A folder of the store that a connection with these keys would reach.
#[cfg(feature = "lake")]
pub(crate) fn open(settings: &Settings, keys: Option<Keys>, name: &str) -> Made<dyn Folder> {
    Bucket::new(settings, keys)?.change_log(name)
}

fn not_a_store() -> SettingError {
    SettingError::new("this is not a store's URL")
        .help("write s3://BUCKET, gs://BUCKET or az://CONTAINER; credentials go in `options`")
        .at("url")
}

impl StoreSettings {
    /// `keys` take the place of `auth`, if it is S3.
    fn client(
        &self,
        url: &Url,
        table: &Settings,
        keys: Option<Keys>,
        secrets: &mut Vec<String>,
    ) -> Result<Arc<dyn ObjectStore>, SettingError> {
        // The lane retries for ever and shows why; the client only rides out a hiccup.
        let retry = RetryConfig {
            max_retries: 2,
            retry_timeout: Duration::from_secs(20),
            ..RetryConfig::default()
        };
        macro_rules! build {
            ($builder:ty, $options:expr, $provider:expr) => {{
                let mut builder = <$builder>::new().with_url(url.as_str()).with_retry(retry);
                if let Some(provider) = $provider {
                    builder = builder.with_credentials(Arc::new(provider));
                }
                for (key, value) in $options {
                    builder = builder.with_config(key, value);
                }
                builder.build().map(|store| Arc::new(store) as Arc<dyn ObjectStore>)
            }};
        }
        let has_auth = self.auth.is_some();
        let built = match url.scheme() {
            "s3" => {
                let mut options =
                    self.options("AWS_", S3_CREDENTIALS, has_auth || keys.is_some(), secrets)?;
                let region = self.auth.as_ref().and_then(|auth| auth.region.clone());
                let has_own = self.has_option(&AmazonS3ConfigKey::Region);
                options
                    .extend(region.filter(|_| !has_own).map(|it| (AmazonS3ConfigKey::Region, it)));
                let keys = self.aws_keys(&options)?.or(keys);
                build!(AmazonS3Builder, options, keys.map(credentials::Aws))
            }
            "gs" => {
                let options = self.options("GOOGLE_", GCS_CREDENTIALS, has_auth, secrets)?;
                let tokens =
                    self.tokens::<GoogleConfigKey>(Audience::GoogleApi, GCS_CREDENTIALS, table);
                let tokens = tokens.or_else(|| default_google_tokens(&options)).transpose()?;
                build!(GoogleCloudStorageBuilder, options, tokens.map(credentials::Google))
            }
            "az" => {
                let options = self.options("AZURE_", AZURE_CREDENTIALS, has_auth, secrets)?;
                let tokens =
                    self.tokens::<AzureConfigKey>(Audience::AzureBlob, AZURE_CREDENTIALS, table);
                build!(MicrosoftAzureBuilder, options, tokens.transpose()?.map(credentials::Azure))
            }
            _ => return Err(not_a_store()),
        };
        built.map_err(|error| {
            SettingError::new(without_secrets(&error.to_string(), secrets)).at("options")
        })
    }

    /// `None` where the client's own way serves. It would ignore a role without a web identity.
    fn aws_keys(
        &self,
        options: &[(AmazonS3ConfigKey, String)],
    ) -> Result<Option<Keys>, SettingError> {
        use AmazonS3ConfigKey as Key;
        let value = |key| value_of(options, &key);
        let given = value(Key::AccessKeyId).zip(value(Key::SecretAccessKey));
        let given = given.map(|(id, secret)| (id, secret, value(Key::Token)));
        let has_role = self.has_option(&Key::RoleArn);
        match &self.auth {
            Some(_) if has_role => Err(AuthSettings::conflict("`options.role_arn`")),
            Some(auth) => {
                auth.aws_keys(given.filter(|_| self.has_option(&Key::AccessKeyId))).map(Some)
            }
            None if has_role && (given.is_some() || value(Key::WebIdentityTokenFile).is_none()) => {
                let mut auth = AuthSettings::of_type(AuthType::Aws);
                auth.role_arn = value(Key::RoleArn).map(String::from);
                auth.region = value(Key::Region).map(String::from);
                auth.aws_keys(given).map(Some)
            }
            None => Ok(None),
        }
    }

    fn tokens<Key: FromStr + PartialEq>(
        &self,
        audience: Audience,
        credentials: Credentials,
        table: &Settings,
    ) -> Option<Result<Tokens, SettingError>> {
        let auth = self.auth.as_ref()?;
        let mut names = credentials.iter().flat_map(|set| set.iter());
        Some(match names.find(|name| name.parse().is_ok_and(|key: Key| self.has_option(&key))) {
            Some(name) => Err(AuthSettings::conflict(&format!("the option `{name}`"))),
            None => auth.tokens(audience, table),
        })
    }

    /// Whether the config itself has it, in any spelling.
    fn has_option<Key: FromStr + PartialEq>(&self, key: &Key) -> bool {
        self.options.keys().any(|name| name.to_lowercase().parse().is_ok_and(|it: Key| it == *key))
    }

    /// The client's options: those of the environment, then the config's, which win.
    fn options<Key: FromStr + PartialEq + AsRef<str>>(
        &self,
        variable_prefix: &str,
        credentials: Credentials,
        has_auth: bool,
        secrets: &mut Vec<String>,
    ) -> Result<Vec<(Key, String)>, SettingError> {
        let mut options = Vec::new();
        for (name, value) in &self.options {
            let key: Key = name.to_lowercase().parse().map_err(|_| {
                SettingError::new(format!("the store's client has no option `{name}`"))
                    .help("the options are listed in docs/connectors/changelog.md; a profile goes in `auth`")
                    .at(name)
                    .at("options")
            })?;
            options.push((key, value.expose().to_owned()));
        }
        // The two are not mixed, or the config's keys could get another account's session token.
        if !has_credentials(&options, credentials) {
            options.splice(0..0, from_environment(variable_prefix));
        }
        if !has_credentials(&options, credentials) && !self.instance_credentials && !has_auth {
            return Err(SettingError::new("this store has no credentials").help(format!(
                "set `auth`, or `{}` in `options`, or `instance_credentials = true` to use this machine's role",
                credentials[0].join("` and `")
            )));
        }
        let is_secret =
            |key: &Key| ["key", "secret", "token"].iter().any(|word| key.as_ref().contains(word));
        secrets.extend(options.iter().filter(|it| is_secret(&it.0)).map(|it| it.1.clone()));
        let names_plain_endpoint = options
            .iter()
            .any(|(key, value)| !key.as_ref().contains("proxy") && value.starts_with("http://"));
        if names_plain_endpoint && let Ok(key) = "allow_http".parse() {
            options.insert(0, (key, "true".to_owned()));
        }
        options.splice(0..0, "timeout".parse().ok().map(|key| (key, REQUEST_TIMEOUT.to_owned())));
        Ok(options)
    }
}

/// The client itself reads only two kinds of default credentials, and no federation's.
fn default_google_tokens(
    options: &[(GoogleConfigKey, String)],
) -> Option<Result<Tokens, SettingError>> {
    let others = Vec::from_iter(
        GCS_CREDENTIALS.iter().filter(|it| **it != ["application_credentials"]).copied(),
    );
    let file = value_of(options, &GoogleConfigKey::ApplicationCredentials)?;
    (!has_credentials(options, &others)).then(|| {
        let tokens = Tokens::of_google(Some(file.into()), &Settings::default());
        tokens.map_err(|error| SettingError { path: vec!["options".into()], ..error })
    })
}

fn value_of<'a, Key: PartialEq>(options: &'a [(Key, String)], key: &Key) -> Option<&'a str> {
    options.iter().rev().find(|it| it.0 == *key).map(|it| it.1.as_str()).filter(|it| !it.is_empty())
}

fn from_environment<Key: FromStr>(prefix: &str) -> Vec<(Key, String)> {
    let variables = std::env::vars_os().filter_map(|(name, value)| {
        let name = name.into_string().ok().filter(|name| name.starts_with(prefix))?;
        Some((name.to_lowercase().parse().ok()?, value.into_string().ok()?))
    });
    variables.collect()
}

fn has_credentials<Key: FromStr + PartialEq>(options: &[(Key, String)], sets: &[&[&str]]) -> bool {
    let is_set = |name: &&str| {
        let wanted = name.parse::<Key>().ok();
        let value = options.iter().rev().find(|(key, _)| Some(key) == wanted.as_ref());
        // Only a switch can be off. An access key whose text is "no" still counts as set.
        let is_switch = name.starts_with("use_") || name.starts_with("skip_");
        let is_off = |value: &str| ["0", "n", "no", "off", "false"].contains(&value);
        value.is_some_and(|(_, it)| !(it.is_empty() || is_switch && is_off(&it.to_lowercase())))
    };
    sets.iter().any(|set| set.iter().all(is_set))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn store(table: serde_json::Value) -> Result<Bucket, String> {
        Bucket::new(&Settings::from_json(table), None).map_err(|error| error.to_string())
    }

    #[test]
    fn every_credential_option_is_one_that_its_client_knows() {
        let names = |sets: Credentials| sets.iter().flat_map(|set| set.iter());
        assert!(names(S3_CREDENTIALS).all(|it| it.parse::<AmazonS3ConfigKey>().is_ok()));
        assert!(names(GCS_CREDENTIALS).all(|it| it.parse::<GoogleConfigKey>().is_ok()));
        assert!(names(AZURE_CREDENTIALS).all(|it| it.parse::<AzureConfigKey>().is_ok()));
    }

    #[test]
    fn half_a_credential_is_an_error_and_not_a_fall_back_to_the_machine() {
        let settings: StoreSettings = serde_json::from_value(json!({
            "url": "az://c", "options": {"client_id": "x", "use_emulator": "false"}
        }))
        .unwrap();
        let options =
            settings.options::<AzureConfigKey>("NONE_", AZURE_CREDENTIALS, false, &mut vec![]);
        assert!(options.unwrap_err().to_string().contains("instance_credentials = true"));
    }

    #[test]
    fn a_folder_cannot_leave_its_store() {
        let options = json!({"account_name": "a", "access_key": "a2V5"});
        let store = store(json!({"url": "az://container/base", "options": options})).unwrap();
        assert_eq!(store.change_log("a/b").unwrap().location(), "az://container/base/a/b");
        assert!(store.change_log("../b").is_err());
    }

    #[test]
    fn an_unknown_option_or_scheme_is_named() {
        let error = store(json!({"url": "s3://b", "options": {"regoin": "x"}})).err().unwrap();
        assert!(error.starts_with("options.regoin: "), "{error}");
        let error = store(json!({"url": "ftp://b"})).err().unwrap();
        assert!(error.starts_with("url: "), "{error}");
    }
}
