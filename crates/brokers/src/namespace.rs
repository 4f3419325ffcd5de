//! A namespace of Service Bus or Event Hubs, by its connection string or by its name and `auth`.
//!
//! No error quotes the string, which holds the key.

// Event Hubs sends the string whole, and reads only the endpoint.
#![cfg_attr(not(feature = "amqp"), allow(dead_code))]

use forebay_auth::AuthSettings;
use forebay_core::settings::{Secret, SettingError};
use url::Url;

const REMEDY: &str = "copy it from Shared access policies in the Azure portal; it reads \
    Endpoint=sb://NAMESPACE.servicebus.windows.net/;SharedAccessKeyName=…;SharedAccessKey=…";

/// For a namespace that has local authentication turned off.
pub(crate) const USE_ENTRA: &str =
    "replace `connection_string` by `namespace` and `auth = { type = \"azure\" }`";

#[derive(Debug)]
pub(crate) struct Namespace {
    pub host: String,
    pub port: Option<u16>,
    pub credential: Credential,
    /// The one queue, topic or hub that the string is for.
    pub entity_path: Option<String>,
    /// Microsoft's emulator has no TLS.
    pub is_emulator: bool,
}

#[derive(Debug)]
pub(crate) enum Credential {
    Key {
        name: String,
        key: Secret,
    },
    /// A token that someone else has signed.
    Signature(Secret),
    Entra(Box<AuthSettings>),
}

impl Namespace {
    /// The arguments are the connection's keys of the same names.
    pub fn new(
        connection_string: Option<&Secret>,
        namespace: Option<&str>,
        auth: Option<AuthSettings>,
    ) -> Result<Self, SettingError> {
        let missing = |key| {
            SettingError::new(format!("the key `{key}` is missing"))
                .help("give `connection_string`, or `namespace` and `auth = { type = \"azure\" }`")
        };
        match (connection_string, namespace, auth) {
            (Some(text), None, None) => {
                Self::parse(text.expose()).map_err(|error| error.at("connection_string"))
            }
            (None, Some(name), Some(auth)) => Self::named(name, auth),
            (Some(_), _, Some(_)) => Err(AuthSettings::conflict("`connection_string`")),
            (Some(_), Some(_), None) => {
                let error = SettingError::new("`connection_string` names the namespace already");
                Err(error.help("remove one of them").at("namespace"))
            }
            (None, Some(_), None) => Err(missing("auth")),
            (None, None, Some(_)) => Err(missing("namespace")),
            (None, None, None) => Err(missing("connection_string")),
        }
    }

    /// The portal shows a namespace by its name, by its host, and as `https://HOST:443/`.
    fn named(name: &str, auth: AuthSettings) -> Result<Self, SettingError> {
        let text = match name.trim() {
            url if url.contains("://") => url.to_owned(),
            host if host.contains(['.', ':']) => format!("sb://{host}"),
            name => format!("sb://{name}.servicebus.windows.net"),
        };
        let url = Url::parse(&text).ok().filter(|it| matches!(it.path(), "" | "/"));
        let is_host = |host: &&str| {
            !host.starts_with('.')
                && host.chars().all(|it| it.is_alphanumeric() || ".-".contains(it))
        };
        let url = url.filter(|_| !text.contains(['@', '?', '#']));
        let place = url.and_then(|it| Some((it.host_str().filter(is_host)?.to_owned(), it.port())));
        let (host, port) = place.ok_or_else(|| {
            SettingError::new("this is not a namespace")
                .help("write its name, or its host, such as acme.servicebus.windows.net")
                .at("namespace")
        })?;
        let credential = Credential::Entra(auth.into());
        Ok(Self { host, port, credential, entity_path: None, is_emulator: false })
    }

    fn parse(text: &str) -> Result<Self, SettingError> {
        let part = |wanted: &str| {
            let mut parts = text.split(';').filter_map(|part| part.split_once('='));
            let found = parts.find(|(name, _)| name.trim().eq_ignore_ascii_case(wanted));
            let value = found.map(|(_, value)| value.trim()).filter(|value| !value.is_empty());
            value.ok_or_else(|| SettingError::new(format!("`{wanted}` is missing")).help(REMEDY))
        };
        let endpoint = Url::parse(part("Endpoint")?).ok().filter(|url| url.scheme() == "sb");
        if part("TransportType").is_ok_and(|it| it.to_lowercase().contains("websocket")) {
            return Err(SettingError::new("Forebay cannot connect over WebSockets").help(
                "remove `TransportType`, and open port 5671 for Service Bus or 9093 for Event Hubs",
            ));
        }
        if part("Authentication").is_ok() {
            return Err(SettingError::new("`Authentication` is not read here").help(USE_ENTRA));
        }
        let credential = match part("SharedAccessSignature") {
            Ok(token) => Credential::Signature(Secret::new(token)),
            Err(_) => Credential::Key {
                name: part("SharedAccessKeyName")?.to_owned(),
                key: Secret::new(part("SharedAccessKey")?),
            },
        };
        let (host, port) = endpoint
            .and_then(|url| Some((url.host_str()?.to_owned(), url.port())))
            .ok_or_else(|| SettingError::new("`Endpoint` is not an sb:// address").help(REMEDY))?;
        let emulator = part("UseDevelopmentEmulator");
        Ok(Self {
            host,
            port,
            credential,
            entity_path: part("EntityPath").ok().map(str::to_owned),
            is_emulator: emulator.is_ok_and(|value| value.eq_ignore_ascii_case("true")),
        })
    }

    /// Refuses a `tls` table for the emulator, where it would be ignored.
    pub fn check_tls(&self, has_tls: bool) -> Result<(), SettingError> {
        if self.is_emulator && has_tls {
            let error =
                SettingError::new("`tls` is set, but `UseDevelopmentEmulator` turns TLS off");
            return Err(error.help("remove one of them").at("tls"));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PARTS: [&str; 3] =
        ["Endpoint=sb://acme.example/", "SharedAccessKeyName=root", "SharedAccessKey=hunter2="];

    #[test]
    fn parts_are_read_in_any_order_and_case_and_a_key_keeps_its_padding() {
        let text = format!(" entitypath=orders; {};{};{};\r\n", PARTS[2], PARTS[1], PARTS[0]);
        let read = Namespace::parse(&text).unwrap();
        assert_eq!((read.host.as_str(), read.port), ("acme.example", None));
        assert_eq!(read.entity_path.as_deref(), Some("orders"));
        let Credential::Key { name, key } = read.credential else { panic!("it has a key") };
        assert_eq!((name.as_str(), key.expose()), ("root", "hunter2="));
    }

    #[test]
    fn a_missing_part_is_named_and_the_key_is_not_shown() {
        for missing in PARTS {
            let rest: Vec<&str> = PARTS.into_iter().filter(|part| *part != missing).collect();
            let error = Namespace::parse(&rest.join(";")).unwrap_err().to_string();
            let name = missing.split('=').next().unwrap();
            assert!(error.starts_with(&format!("`{name}` is missing")), "{error}");
            assert!(!error.contains("hunter2"));
        }
    }

    #[test]
    fn websockets_are_refused_and_plain_amqp_is_not() {
        let with = |kind| Namespace::parse(&format!("{};TransportType={kind}", PARTS.join(";")));
        assert!(with("AmqpWebSockets").unwrap_err().to_string().contains("open port 5671"));
        assert!(with("Amqp").is_ok());
    }

    #[test]
    fn a_namespace_is_read_in_each_form_that_the_portal_shows() {
        let named = |name: &str| Namespace::named(name, AuthSettings::default());
        let host = "acme.servicebus.windows.net";
        for name in [" acme", host, &format!("https://{host}:443/"), &format!("sb://{host}/")] {
            assert_eq!(named(name).map(|it| (it.host, it.port)).unwrap(), (host.into(), None));
        }
        for name in ["", "a b", "acme/orders", &PARTS.join(";")] {
            assert!(!named(name).unwrap_err().to_string().contains("hunter2"), "{name}");
        }
    }
}
