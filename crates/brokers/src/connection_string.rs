//! The connection string that the Azure portal shows for Service Bus and Event Hubs.
//!
//! No error quotes the string, which holds the key.

// Event Hubs sends the string whole, and reads only the endpoint.
#![cfg_attr(not(feature = "amqp"), allow(dead_code))]

use forebay_core::settings::{Secret, SettingError};
use url::Url;

const REMEDY: &str = "copy it from Shared access policies in the Azure portal; it reads \
    Endpoint=sb://NAMESPACE.servicebus.windows.net/;SharedAccessKeyName=…;SharedAccessKey=…";

#[derive(Debug)]
pub(crate) struct ConnectionString {
    pub host: String,
    pub port: Option<u16>,
    pub credential: Credential,
    /// The one queue, topic or hub that the string is for.
    pub entity_path: Option<String>,
    /// Microsoft's emulator has no TLS.
    pub is_emulator: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Credential {
    Key {
        name: String,
        key: Secret,
    },
    /// A token that someone else has signed.
    Signature(Secret),
}

impl ConnectionString {
    pub fn parse(text: &str) -> Result<Self, SettingError> {
        let part = |wanted: &str| {
            let mut parts = text.split(';').filter_map(|part| part.split_once('='));
            let found = parts.find(|(name, _)| name.trim().eq_ignore_ascii_case(wanted));
            let value = found.map(|(_, value)| value.trim()).filter(|value| !value.is_empty());
            value.ok_or_else(|| SettingError::new(format!("`{wanted}` is missing")).help(REMEDY))
        };
        let endpoint = Url::parse(part("Endpoint")?).ok().filter(|url| url.scheme() == "sb");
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
}

#[cfg(test)]
mod tests {
    use super::*;

    const PARTS: [&str; 3] =
        ["Endpoint=sb://acme.example/", "SharedAccessKeyName=root", "SharedAccessKey=hunter2="];

    #[test]
    fn parts_are_read_in_any_order_and_case_and_a_key_keeps_its_padding() {
        let text = format!(" entitypath=orders; {};{};{};\r\n", PARTS[2], PARTS[1], PARTS[0]);
        let read = ConnectionString::parse(&text).unwrap();
        assert_eq!((read.host.as_str(), read.port), ("acme.example", None));
        assert_eq!(read.entity_path.as_deref(), Some("orders"));
        let key = Secret::new("hunter2=");
        assert_eq!(read.credential, Credential::Key { name: "root".into(), key });
    }

    #[test]
    fn a_missing_part_is_named_and_the_key_is_not_shown() {
        for missing in PARTS {
            let rest: Vec<&str> = PARTS.into_iter().filter(|part| *part != missing).collect();
            let error = ConnectionString::parse(&rest.join(";")).unwrap_err().to_string();
            let name = missing.split('=').next().unwrap();
            assert!(error.starts_with(&format!("`{name}` is missing")), "{error}");
            assert!(!error.contains("hunter2"));
        }
    }
}
