//! The `auth` table, which has one form everywhere.

use std::collections::BTreeMap;
use std::path::PathBuf;

use forebay_core::access::Access;
use forebay_core::connector::has_keys;
use forebay_core::settings::{Secret, SettingError, Settings};
use forebay_core::tls::TlsSettings;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;

use crate::oauth::ClientCredentials;
use crate::token::{GivenToken, Rotating};
use crate::{Audience, Tokens};

/// How to sign in. Each key says which types take it.
#[derive(Debug, Clone, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(transform = Access::Table)]
pub struct AuthSettings {
    /// The way to sign in.
    #[schemars(transform = Access::Host)]
    pub r#type: AuthType,
    /// `oauth`: the issuer's token endpoint.
    #[schemars(transform = Access::Url)]
    pub(crate) token_url: Option<Secret>,
    /// `azure`: the directory's id. Default: `AZURE_TENANT_ID`.
    #[schemars(transform = Access::Host)]
    pub(crate) tenant_id: Option<String>,
    /// `oauth`, `azure`: the client, application or managed identity.
    #[schemars(transform = Access::Host)]
    pub(crate) client_id: Option<String>,
    /// `oauth`, `azure`: its secret. A file is read again when it changes.
    #[schemars(transform = Access::Secret, with = "Option<Secret>")]
    pub(crate) client_secret: Option<Rotating>,
    /// `oauth`, `azure`: the scopes to ask for, with spaces between them.
    #[schemars(transform = Access::Host)]
    pub(crate) scope: Option<String>,
    /// `oauth`: the API that the token is for, where the issuer asks for it.
    #[schemars(transform = Access::Host)]
    pub(crate) audience: Option<String>,
    /// `oauth`, `azure`: the certificates for the issuer.
    pub(crate) tls: Option<TlsSettings>,
    /// `token`: a bearer token. A file is read again when it changes.
    #[schemars(transform = Access::Secret, with = "Option<Secret>")]
    pub(crate) token: Option<Rotating>,
    /// For Confluent Cloud's Kafka and registry: `logicalCluster` and `identityPoolId`.
    #[serde(default)]
    #[schemars(transform = Access::Plain)]
    pub extensions: BTreeMap<String, String>,
    /// `aws`: by default, the region in the host's name, or that of the environment or profile.
    #[schemars(transform = Access::HostLabel)]
    pub region: Option<String>,
    /// `aws`: a profile in the shared AWS files.
    #[schemars(transform = Access::Host)]
    pub profile: Option<String>,
    /// `aws`: a role to assume.
    #[schemars(transform = Access::Host)]
    pub role_arn: Option<String>,
    /// `aws`: what the role's trust policy asks for.
    #[schemars(transform = Access::Host)]
    pub(crate) external_id: Option<String>,
    /// `aws`: a catalog's service, such as `glue` or `s3tables`, if its host does not name it.
    #[schemars(transform = Access::HostLabel)]
    pub(crate) signing_name: Option<String>,
    /// `google`: a key or a federation config. Default: Google's default credentials.
    #[schemars(transform = Access::CredentialFile)]
    pub credentials_file: Option<PathBuf>,
}

#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize, JsonSchema, derive_more::Display,
)]
#[serde(rename_all = "lowercase")]
#[display(rename_all = "lowercase")]
#[schemars(inline)]
pub enum AuthType {
    Oauth,
    #[default]
    Token,
    Aws,
    Azure,
    Google,
}

/// Whether a table's `auth` signs in as the machine, and not with a secret of its own.
pub fn uses_machine_credentials(table: &Value) -> bool {
    let auth = &table["auth"];
    match auth["type"].as_str() {
        None | Some("oauth" | "token") => false,
        Some("azure") => !has_keys(auth, &["client_secret"]),
        Some(_) => true,
    }
}

impl AuthSettings {
    pub fn of_type(r#type: AuthType) -> Self {
        Self { r#type, ..Self::default() }
    }

    /// Whether it signs in to a cloud's own service, which always has TLS.
    pub fn is_cloud(&self) -> bool {
        matches!(self.r#type, AuthType::Aws | AuthType::Azure | AuthType::Google)
    }

    /// `table` is the one that has `auth`. Nothing is fetched before the first use.
    pub fn tokens(&self, audience: Audience, table: &Settings) -> Result<Tokens, SettingError> {
        self.check(audience)?;
        let tokens = match self.r#type {
            AuthType::Oauth => ClientCredentials::new(self, table).map(Tokens::new),
            AuthType::Token => {
                self.required("token", &self.token).map(|it| Tokens::new(GivenToken(it.clone())))
            }
            #[cfg(feature = "aws")]
            AuthType::Aws => crate::aws::Presigner::new(self, audience).map(Tokens::new),
            #[cfg(feature = "azure")]
            AuthType::Azure => crate::azure::Entra::new(self, audience, table).map(Tokens::new),
            #[cfg(feature = "google")]
            AuthType::Google => crate::google::Google::new(self, audience, table).map(Tokens::new),
            #[allow(unreachable_patterns, reason = "a build may have every cloud")]
            cloud => Err(SettingError::new(format!("this build cannot sign in to `{cloud}`"))
                .help(format!("build it with the feature `{cloud}`"))
                .at("type")),
        };
        tokens.map_err(|error| error.at("auth"))
    }

    /// Refuses a type that the service does not take, and a key that would be ignored.
    pub(crate) fn check(&self, audience: Audience) -> Result<(), SettingError> {
        use AuthType::{Aws, Azure, Google, Oauth, Token};
        let (kind, types) = (self.r#type, audience.types());
        if !types.contains(&kind) {
            let types = Vec::from_iter(types.iter().map(AuthType::to_string)).join("` or `");
            let error = SettingError::new(format!("this service has no sign-in by `{kind}`"));
            return Err(error.help(format!("write `{types}`")).at("type").at("auth"));
        }
        let is_confluent = matches!(audience, Audience::Kafka { .. } | Audience::Registry);
        let is_catalog = matches!(audience, Audience::Catalog { .. });
        let keys = [
            ("token_url", self.token_url.is_some(), kind == Oauth),
            ("tenant_id", self.tenant_id.is_some(), kind == Azure),
            ("client_id", self.client_id.is_some(), matches!(kind, Oauth | Azure)),
            ("client_secret", self.client_secret.is_some(), matches!(kind, Oauth | Azure)),
            ("scope", self.scope.is_some(), matches!(kind, Oauth | Azure)),
            ("audience", self.audience.is_some(), kind == Oauth),
            ("tls", self.tls.is_some(), matches!(kind, Oauth | Azure)),
            ("token", self.token.is_some(), kind == Token),
            ("extensions", !self.extensions.is_empty(), is_confluent && kind != Aws),
            ("region", self.region.is_some(), kind == Aws),
            ("profile", self.profile.is_some(), kind == Aws),
            ("role_arn", self.role_arn.is_some(), kind == Aws),
            ("external_id", self.external_id.is_some(), self.role_arn.is_some()),
            ("signing_name", self.signing_name.is_some(), is_catalog && kind == Aws),
            ("credentials_file", self.credentials_file.is_some(), kind == Google),
        ];
        if let Some((key, ..)) = keys.iter().find(|(_, is_set, has_use)| *is_set && !has_use) {
            let error = SettingError::new(format!("`{key}` has no use here with `{kind}`"));
            return Err(error.help("remove it; docs/auth.md lists the keys").at(key).at("auth"));
        }
        // These are the rules of RFC 7628.
        let is_legal = |(name, value): &(&String, &String)| {
            name.bytes().all(|it| it.is_ascii_alphabetic())
                && !matches!(name.as_str(), "" | "auth")
                && value.bytes().all(|it| it.is_ascii_graphic() || it == b' ')
        };
        self.extensions.iter().find(|it| !is_legal(it)).map_or(Ok(()), |(name, _)| {
            let error = SettingError::new("an extension has a name of letters, and ASCII text");
            let help = r#"write { logicalCluster = "lkc-…", identityPoolId = "pool-…" }"#;
            Err(error.help(help).at(name).at("extensions").at("auth"))
        })
    }

    pub(crate) fn required<'a, T>(
        &self,
        key: &str,
        value: &'a Option<T>,
    ) -> Result<&'a T, SettingError> {
        value.as_ref().ok_or_else(|| {
            SettingError::new(format!("the key `{key}` is missing"))
                .help(format!("add `{key}`, which `type = \"{}\"` needs here", self.r#type))
        })
    }

    /// The error for a table that has `auth` and another login too.
    pub fn conflict(other: &str) -> SettingError {
        SettingError::new(format!("both `auth` and {other} are given"))
            .help("remove one of them")
            .at("auth")
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn error(auth: Value, audience: Audience) -> String {
        let table = Settings::from_json(auth);
        let tokens = table.parse().and_then(|it: AuthSettings| it.tokens(audience, &table));
        tokens.err().unwrap().to_string()
    }

    #[test]
    fn a_wrong_table_is_refused_at_its_key() {
        let kafka = Audience::Kafka { broker: "a:1" };
        for (auth, audience, expected) in [
            (json!({"type": "aws"}), Audience::RabbitMq, "auth.type: this service has no"),
            (json!({"type": "token"}), kafka, "auth: the key `token` is missing"),
            (json!({"type": "token", "scope": "x"}), kafka, "auth.scope: `scope` has no use"),
            (json!({"type": "aws", "external_id": "x"}), kafka, "auth.external_id: "),
            (json!({"type": "token", "extensions": {"a_b": ""}}), kafka, "auth.extensions.a_b: "),
            (json!({"type": "oauth", "token_url": "hunter2"}), kafka, "auth.token_url: "),
            (json!({"type": "token", "token": ["hunter2"]}), kafka, "token: write a string"),
            // The API's guard would not take this for a reference.
            (json!({"type": "token", "token": {"file": "a", "b": 1}}), kafka, "token: write a"),
        ] {
            let error = error(auth, audience);
            assert!(error.starts_with(expected) && !error.contains("hunter2"), "{error}");
        }
    }

    #[test]
    fn only_a_secret_in_the_table_keeps_the_machines_identity_out() {
        let uses = |auth: Value| uses_machine_credentials(&json!({"auth": auth}));
        assert!(uses(json!({"type": "aws"})) && uses(json!({"type": "google"})));
        assert!(uses(json!({"type": "azure", "client_id": "a", "client_secret": ""})));
        assert!(!uses(json!({"type": "azure", "client_secret": {"secret": "1"}})));
        assert!(!uses(json!({"type": "oauth"})) && !uses(Value::Null));
    }
}
