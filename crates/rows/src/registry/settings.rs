//! The keys for a registry, which each format's table has beside its own.

use forebay_auth::{Audience, AuthSettings, Signer};
use forebay_core::settings::{SettingError, Settings};

use super::client::Client;
use super::{Language, Registry};

/// Declares a format's table. serde cannot refuse unknown keys beside a flattened struct.
macro_rules! with_registry_keys {
    (pub struct $name:ident { $($own:tt)* }) => {
        #[derive(serde::Deserialize, schemars::JsonSchema)]
        #[serde(deny_unknown_fields)]
        #[schemars(transform = forebay_core::access::Access::Scope)]
        #[allow(dead_code, reason = "`Registry::new` reads the keys that the tables share")]
        pub struct $name {
            $($own)*
            /// The URL of a Confluent-compatible schema registry.
            #[schemars(transform = forebay_core::access::Access::Url)]
            registry: Option<forebay_core::settings::Secret>,
            /// The registry's user or API key.
            #[schemars(transform = forebay_core::access::Access::Secret)]
            username: Option<forebay_core::settings::Secret>,
            /// The registry's password or API secret.
            #[schemars(transform = forebay_core::access::Access::Secret)]
            password: Option<forebay_core::settings::Secret>,
            /// Signs in to the registry with a token, in the place of `username`.
            auth: Option<forebay_auth::AuthSettings>,
            /// The certificates for an `https://` registry.
            #[serde(default)]
            tls: forebay_core::tls::TlsSettings,
            /// The registry's context that holds the schemas. By default the topic's subject finds it.
            #[schemars(transform = forebay_core::access::Access::Plain)]
            context: Option<String>,
            /// `false` leaves `_key` as it came, even if a schema of the registry wrote it.
            #[schemars(transform = forebay_core::access::Access::Plain)]
            decode_keys: Option<bool>,
        }
    };
}
pub(crate) use with_registry_keys;

with_registry_keys! {
    pub struct JsonSettings {}
}

const KEYS: [&str; 7] =
    ["registry", "username", "password", "auth", "tls", "context", "decode_keys"];

impl Registry {
    /// Reads these keys from a format's table, and ignores its own.
    pub(crate) fn new(options: &Settings, language: Language) -> Result<Self, SettingError> {
        let mut own = options.clone();
        own.table.retain(|key, _| KEYS.contains(&key.as_str()));
        let settings: JsonSettings = own.parse()?;
        let needs = |key: &str, other: &str| {
            let error = SettingError::new(format!("`{key}` has no use without `{other}`"));
            Err(error.help(format!("add `{other}`, or remove it")).at(key))
        };
        let mut registry =
            Self { language, decodes_keys: settings.decode_keys != Some(false), ..Self::default() };
        let Some(url) = &settings.registry else {
            return own.table.keys().next().map_or(Ok(registry), |key| needs(key, "registry"));
        };
        if settings.password.is_some() && settings.username.is_none() {
            return needs("password", "username");
        }
        let mut client =
            Client::new(url, language.format()).map_err(|error| error.at("registry"))?;
        if settings.auth.is_some() && (settings.username.is_some() || client.has_user()) {
            return Err(AuthSettings::conflict("a user"));
        }
        client.signer = Signer::new(settings.auth.as_ref(), Audience::Registry, options)?;
        client.login = settings.username.map(|name| (name, settings.password));
        client.tls = settings.tls.checked(options)?;
        client.context = settings.context.map(|it| format!(":.{}:", it.trim_matches([':', '.'])));
        registry.client = Some(client);
        Ok(registry)
    }
}
