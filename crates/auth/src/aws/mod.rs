//! AWS's keys through its SDK: the standard chain or a profile, and a role on top of either.

mod sigv4;

use std::error::Error;
use std::path::PathBuf;
use std::time::SystemTime;

use async_trait::async_trait;
use aws_config::meta::region::ProvideRegion;
use aws_config::profile::{ProfileFileCredentialsProvider, ProfileFileRegionProvider};
use aws_config::provider_config::ProviderConfig;
use aws_config::retry::RetryConfig;
use aws_config::sts::AssumeRoleProvider;
use aws_config::{BehaviorVersion, Region};
use aws_credential_types::Credentials;
use aws_credential_types::provider::error::CredentialsError;
use aws_credential_types::provider::{ProvideCredentials, SharedCredentialsProvider, future};
use aws_runtime::env_config::file::{EnvConfigFileKind, EnvConfigFiles};
use aws_smithy_runtime_api::client::result::ConnectorError;
use aws_smithy_types::error::ErrorMetadata;
use forebay_core::settings::SettingError;
use forebay_core::{Cause, Fault, network};
pub(crate) use sigv4::{Presigner, RequestSigner};

use crate::renewal::Issuer;
use crate::token::read_text;
use crate::{Audience, AuthSettings, Renewed};

const LABEL: &str = "AWS's issuer";
/// Each with the variable that moves it, and its name in `~/.aws`. The later one wins.
const SHARED_FILES: [(EnvConfigFileKind, &str, &str); 2] = [
    (EnvConfigFileKind::Config, "AWS_CONFIG_FILE", "config"),
    (EnvConfigFileKind::Credentials, "AWS_SHARED_CREDENTIALS_FILE", "credentials"),
];

/// It is a provider of credentials for the SDK too.
pub type Keys = Renewed<Credentials>;

/// Keys that stand in the config: the id, the secret and any session token.
pub type GivenKeys<'a> = (&'a str, &'a str, Option<&'a str>);

impl AuthSettings {
    /// For S3 and SQS. `given` keys take the place of the standard chain.
    pub fn aws_keys(&self, given: Option<GivenKeys>) -> Result<Keys, SettingError> {
        self.check(Audience::AwsApi)?;
        if given.is_some() && self.profile.is_some() {
            let both = SettingError::new("both keys and a profile are given");
            return Err(both.help("remove one of them").at("profile").at("auth"));
        }
        let given = given.map(|(id, secret, token)| {
            Credentials::new(id, secret, token.map(String::from), None, "forebay.toml")
        });
        Ok(Keys::new(Chain { auth: self.clone(), given }))
    }
}

impl ProvideCredentials for Keys {
    fn provide_credentials<'a>(&'a self) -> future::ProvideCredentials<'a>
    where
        Self: 'a,
    {
        let keys = async { self.get().await.map_err(CredentialsError::provider_error) };
        future::ProvideCredentials::new(keys)
    }
}

#[derive(Clone)]
struct Chain {
    auth: AuthSettings,
    given: Option<Credentials>,
}

impl Chain {
    /// `host` may name the region, as in `glue.eu-west-1.amazonaws.com`.
    fn for_host(auth: &AuthSettings, host: &str) -> Self {
        let is_region = |label: &&str| {
            label.matches('-').count() >= 2 && label.ends_with(|last: char| last.is_ascii_digit())
        };
        let labels = host.split_once(".amazonaws.com").map_or("", |it| it.0).rsplit('.');
        let named = labels.take(2).find(is_region).map(String::from);
        Self {
            auth: AuthSettings { region: auth.region.clone().or(named), ..auth.clone() },
            given: None,
        }
    }

    /// It asks no metadata service, which would take seconds to fail elsewhere.
    async fn region(&self) -> Option<Region> {
        let variable =
            ["AWS_REGION", "AWS_DEFAULT_REGION"].map(std::env::var).into_iter().flatten();
        if let Some(region) = self.auth.region.clone().into_iter().chain(variable).next() {
            return Some(Region::new(region));
        }
        let provider = self
            .auth
            .profile
            .iter()
            .fold(ProfileFileRegionProvider::builder(), |builder, profile| {
                builder.profile_name(profile)
            });
        provider.profile_files(shared_files()).build().region().await
    }

    /// A new provider each time, since one would keep the files as it first read them.
    async fn load(&self) -> Result<Credentials, CredentialsError> {
        // STS needs a region, and any one gives keys for all.
        let region = self.region().await.unwrap_or(Region::from_static("us-east-1"));
        let base = match (&self.given, &self.auth.profile) {
            (Some(keys), _) => SharedCredentialsProvider::new(keys.clone()),
            // The standard chain would prefer keys in the environment to the profile named here.
            (None, Some(profile)) => {
                let context = ProviderConfig::default().with_region(Some(region.clone()));
                let provider = ProfileFileCredentialsProvider::builder().configure(&context);
                let provider = provider.profile_files(shared_files());
                SharedCredentialsProvider::new(provider.profile_name(profile).build())
            }
            (None, None) => {
                let loader = aws_config::defaults(BehaviorVersion::latest()).region(region.clone());
                let chain =
                    loader.profile_files(shared_files()).load().await.credentials_provider();
                chain.ok_or_else(CredentialsError::not_loaded_no_source)?
            }
        };
        let keys = base.provide_credentials().await?;
        let Some(role_arn) = &self.auth.role_arn else { return Ok(keys) };
        let loader = aws_config::defaults(BehaviorVersion::latest()).region(region);
        let loader = loader.credentials_provider(keys).retry_config(RetryConfig::disabled());
        let role = AssumeRoleProvider::builder(role_arn).session_name("forebay");
        let role = self.auth.external_id.iter().fold(role, |role, id| role.external_id(id));
        role.configure(&loader.load().await).build().await.provide_credentials().await
    }
}

#[async_trait]
impl Issuer<Credentials> for Chain {
    fn label(&self) -> String {
        LABEL.into()
    }

    async fn fetch(&self) -> Result<(Credentials, Option<SystemTime>), Fault> {
        // The loader's future is too large for a stack.
        let keys = Box::pin(self.load()).await.map_err(|error| fault(&error))?;
        let expiry = keys.expiry();
        Ok((keys, expiry))
    }

    fn files(&self) -> Vec<PathBuf> {
        let paths = SHARED_FILES.into_iter().filter(|_| self.given.is_none()).filter_map(path_of);
        paths.collect()
    }
}

fn path_of((_, variable, name): (EnvConfigFileKind, &str, &str)) -> Option<PathBuf> {
    let usual = || Some(std::env::home_dir()?.join(".aws").join(name));
    std::env::var_os(variable).map(PathBuf::from).or_else(usual)
}

/// The SDK itself reads neither a byte-order mark nor UTF-16, which Windows' editors write.
fn shared_files() -> EnvConfigFiles {
    let add =
        |files: aws_runtime::env_config::file::Builder, file: (EnvConfigFileKind, _, _)| match (
            path_of(file).and_then(|path| read_text(&path).ok()),
            file.0,
        ) {
            (Some(text), kind) => files.with_contents(kind, text),
            (None, EnvConfigFileKind::Config) => files.include_default_config_file(true),
            (None, _) => files.include_default_credentials_file(true),
        };
    SHARED_FILES.into_iter().fold(EnvConfigFiles::builder(), add).build()
}

fn fault(error: &CredentialsError) -> Fault {
    let halt = |text: String| Fault::halt(text).because(Cause::Credentials);
    let causes = || network::causes(error);
    if let Some(refusal) = causes().find_map(|it| it.downcast_ref::<ErrorMetadata>()) {
        let code = refusal.code().unwrap_or("no reason");
        return match code {
            "AccessDenied" => halt(format!(
                "{LABEL} refused the role ({}); check its trust policy and `auth.external_id`",
                refusal.message().unwrap_or(code)
            )),
            "no reason" | "InternalFailure" | "ServiceUnavailable" | "Throttling" => {
                Fault::retry(format!("{LABEL} failed with {code}"))
            }
            // The text of others may quote the signed request, and with it a session token.
            _ => halt(format!("{LABEL} refused to give keys ({code}); check `auth` and the keys")),
        };
    }
    let is_outage = matches!(error, CredentialsError::ProviderTimedOut(_));
    if is_outage || causes().any(|it| it.is::<ConnectorError>()) {
        return network::fault(LABEL, error);
    }
    let reason: &dyn Error = causes().last().unwrap_or(error);
    let reason = reason.to_string();
    let reason = reason.lines().next().unwrap_or_default();
    if reason.contains("could not parse profile file") {
        let files = SHARED_FILES.map(|it| path_of(it).unwrap_or_default().display().to_string());
        return halt(format!(
            "{} has a line that is neither `[PROFILE]` nor `KEY = VALUE`; correct it",
            files.join(" or ")
        ));
    }
    halt(format!(
        "there are no AWS credentials: {reason}; give keys or a `profile`, or run with a role"
    ))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::AuthType;

    #[test]
    fn the_hosts_of_msk_rds_and_glue_give_their_region() {
        for (host, region) in [
            ("b-1.a-b-1.x1.c2.kafka.eu-west-1.amazonaws.com:9098", Some("eu-west-1")),
            ("boot-ab.c1.kafka-serverless.us-gov-west-1.amazonaws.com", Some("us-gov-west-1")),
            ("my-db-1.abc.cn-north-1.rds.amazonaws.com.cn", Some("cn-north-1")),
            ("glue.ap-south-2.amazonaws.com", Some("ap-south-2")),
            ("my-db-1.example.com", None),
        ] {
            let chain = Chain::for_host(&AuthSettings::of_type(AuthType::Aws), host);
            assert_eq!(chain.auth.region.as_deref(), region, "{host}");
        }
    }
}
