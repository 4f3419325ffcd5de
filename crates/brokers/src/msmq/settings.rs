//! The connection's table, and the names and URLs of queues.

use std::net::{IpAddr, SocketAddr};

use forebay_core::access::Access;
use forebay_core::settings::{SettingError, Settings};
use forebay_core::tls::{ServerTls, TlsSettings};
use ipnet::IpNet;
use percent_encoding::percent_decode_str;
use schemars::JsonSchema;
use serde::Deserialize;
use url::Url;

use super::warnings::sanitized;

/// MSMQ over HTTP. Give `url` to send, `listen` to receive, and both for transactional queues.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct MsmqSettings {
    /// The machine to send to, such as `https://host`.
    #[schemars(transform = Access::Url)]
    url: Option<String>,
    /// The files for HTTPS to other machines.
    #[serde(default)]
    tls: TlsSettings,
    /// The address and port to receive on, such as `0.0.0.0:8080`.
    #[schemars(transform = Access::Host)]
    listen: Option<String>,
    /// The files that make the listener speak HTTPS.
    listen_tls: Option<ServerTls>,
    /// The addresses or networks that may send to the listener, such as `10.1.0.0/16`.
    #[serde(default)]
    #[schemars(transform = Access::Host)]
    allow_from: Vec<String>,
    /// The hosts that receipts may go to: `host` for ports 80 and 443, or `host:port`.
    #[serde(default)]
    #[schemars(transform = Access::Host)]
    receipt_hosts: Vec<String>,
    /// How other machines reach the listener, for their receipts. By default, as `listen` says.
    #[schemars(transform = Access::Url)]
    public_url: Option<String>,
}

pub(super) struct Msmq {
    pub url: Option<Url>,
    pub tls: TlsSettings,
    pub listen: Option<Listen>,
    receipt_hosts: Vec<(String, Option<u16>)>,
}

#[derive(Clone, PartialEq)]
pub(super) struct Listen {
    pub address: SocketAddr,
    /// With paths that do not depend on the config's folder.
    pub tls: Option<ServerTls>,
    allow_from: Vec<IpNet>,
    public_url: Option<Url>,
}

impl Msmq {
    pub fn new(settings: &Settings) -> Result<Self, SettingError> {
        let table: MsmqSettings = settings.parse()?;
        if table.url.is_none() && table.listen.is_none() {
            return Err(SettingError::new("this connection can neither send nor receive")
                .help("give `url` to send, `listen` to receive, or both"));
        }
        let listeners = ["listen_tls", "allow_from", "receipt_hosts", "public_url"];
        let idle = listeners.into_iter().find(|key| settings.table.contains_key(*key));
        if let Some(key) = idle.filter(|_| table.listen.is_none()) {
            return Err(SettingError::new("this is for a listener").help("add `listen`").at(key));
        }
        let hosts = "write a name or an address, and a port unless it is 80 or 443";
        Ok(Self {
            url: machine_url(table.url.as_deref(), "url")?,
            tls: table.tls.checked(settings)?,
            listen: Listen::new(&table, settings)?,
            receipt_hosts: each(&table.receipt_hosts, "receipt_hosts", hosts, host_and_port)?,
        })
    }

    /// The URL that a sender named for receipts, if they may go there.
    pub fn receipt_url(&self, text: &str) -> Result<Url, String> {
        let url =
            Url::parse(text).ok().filter(|url| is_web(url) && queue_in(url.as_str()).is_some());
        let url = url.ok_or("the address for receipts is not the URL of an MSMQ queue")?;
        let host = url.host_str().unwrap_or_default();
        let port = url.port_or_known_default();
        let allows = |(allowed, allowed_port): &(String, Option<u16>)| {
            allowed == host && allowed_port.map_or(url.port().is_none(), |it| Some(it) == port)
        };
        if self.receipt_hosts.iter().any(allows) {
            return Ok(url);
        }
        let entry = url.port().map_or_else(|| host.to_owned(), |port| format!("{host}:{port}"));
        Err(format!("`{}` is not among the connection's `receipt_hosts`", sanitized(&entry)))
    }
}

impl Listen {
    fn new(table: &MsmqSettings, settings: &Settings) -> Result<Option<Self>, SettingError> {
        let Some(address) = &table.listen else { return Ok(None) };
        let address: SocketAddr = address.parse().map_err(|_| {
            let error = SettingError::new("this is not an address and a port");
            error.help("write it like \"127.0.0.1:8080\" or \"0.0.0.0:8080\"").at("listen")
        })?;
        let tls = table.listen_tls.as_ref().map(|tls| ServerTls {
            cert_file: settings.resolve(&tls.cert_file),
            key_file: settings.resolve(&tls.key_file),
            client_ca_file: tls.client_ca_file.as_ref().map(|path| settings.resolve(path)),
        });
        let network =
            |text: &str| text.parse().ok().or(text.parse::<IpAddr>().ok().map(IpNet::from));
        let networks = "write an address or a network, like \"10.1.2.3\" or \"10.1.0.0/16\"";
        let allow_from = each(&table.allow_from, "allow_from", networks, network)?;
        let checks_certificates = tls.as_ref().is_some_and(|tls| tls.client_ca_file.is_some());
        if !address.ip().is_loopback() && allow_from.is_empty() && !checks_certificates {
            return Err(SettingError::new("SRMP has no passwords, so anyone could send here")
                .help("name the senders in `allow_from`, or give `listen_tls` a `client_ca_file`")
                .at("listen"));
        }
        let public_url = machine_url(table.public_url.as_deref(), "public_url")?;
        let listen = Self { address, tls, allow_from, public_url };
        listen.server_config().map(|_| Some(listen))
    }

    /// Reads the files.
    pub fn server_config(&self) -> Result<Option<rustls::ServerConfig>, SettingError> {
        let config = self.tls.as_ref().map(|tls| tls.server_config(&Settings::default()));
        config.transpose().map_err(|mut error| {
            error.path.retain(|key| key != "tls");
            error.at("listen_tls")
        })
    }

    pub fn allows(&self, sender: IpAddr) -> bool {
        let sender = sender.to_canonical();
        self.allow_from.is_empty() || self.allow_from.iter().any(|it| it.contains(&sender))
    }

    /// How others reach it once it is bound to `address`; `None` if there is no telling.
    pub fn public_url(&self, address: SocketAddr) -> Option<Url> {
        let scheme = if self.tls.is_some() { "https" } else { "http" };
        let own = Url::parse(&format!("{scheme}://{address}")).ok();
        self.public_url.clone().or(own.filter(|_| !address.ip().is_unspecified()))
    }

    /// The same on a port that the system picks, unless `public_url` leads to this one.
    pub fn on_any_port(&self) -> Self {
        let mut listen = self.clone();
        if self.public_url.is_none() {
            listen.address.set_port(0);
        }
        listen
    }

    pub fn has_public_url(&self) -> bool {
        self.public_url(self.address).is_some()
    }
}

fn each<T>(
    texts: &[String],
    key: &str,
    help: &str,
    read: impl Fn(&str) -> Option<T>,
) -> Result<Vec<T>, SettingError> {
    let error = |index| SettingError::new("this entry cannot be read").help(help).at(index).at(key);
    texts.iter().enumerate().map(|(index, text)| read(text).ok_or_else(|| error(index))).collect()
}

fn host_and_port(text: &str) -> Option<(String, Option<u16>)> {
    let (host, port) = match text.rsplit_once(':').filter(|_| !text.ends_with(']')) {
        Some((host, port)) => (host, Some(port.parse().ok()?)),
        None => (text, None),
    };
    Some((url::Host::parse(host).ok().filter(|_| !host.contains('*'))?.to_string(), port))
}

fn is_web(url: &Url) -> bool {
    matches!(url.scheme(), "http" | "https")
        && url.username().is_empty()
        && url.password().is_none()
}

fn machine_url(text: Option<&str>, key: &str) -> Result<Option<Url>, SettingError> {
    let Some(text) = text else { return Ok(None) };
    let url = Url::parse(text).ok().filter(|url| {
        let path = url.path().trim_matches('/').to_ascii_lowercase();
        is_web(url) && matches!(&path[..], "" | "msmq") && url.query().or(url.fragment()).is_none()
    });
    url.map(Some).ok_or_else(|| {
        SettingError::new("this is not a machine's URL")
            .help("write it like \"https://host:port\", with no queue, user or password")
            .at(key)
    })
}

/// The name in an address, with a slash for a backslash.
pub(super) fn queue_name(name: &str) -> Result<String, SettingError> {
    let name = name.replace('\\', "/");
    let own = match name.split_once('/') {
        Some((kind, own)) if kind.eq_ignore_ascii_case("private$") => own,
        _ => &name,
    };
    let is_illegal = |it: char| it.is_control() || "/;+,\"?#".contains(it);
    if own.trim_matches('.').is_empty() || own.contains(is_illegal) {
        return Err(SettingError::new("this is not the name of an MSMQ queue")
            .help("write it like private$/orders, or as the bare name of a public queue"));
    }
    Ok(name)
}

pub(super) fn queue_url(machine: &Url, queue: &str) -> Url {
    let mut url = machine.clone();
    url.set_path(&format!("/msmq/{}", queue.replace('%', "%25")));
    url
}

/// The queue that a URL names, in lower case.
pub(super) fn queue_in(url: &str) -> Option<String> {
    let url = Url::parse(url).ok().filter(is_web)?;
    let path = percent_decode_str(url.path()).decode_utf8().ok()?.to_lowercase();
    queue_name(path.replace('\\', "/").strip_prefix("/msmq/")?).ok()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn receipts_go_only_to_a_queue_on_a_listed_host_and_port() {
        let table = json!({"listen": "127.0.0.1:1", "receipt_hosts": ["App1", "[::1]:8080"]});
        let msmq = Msmq::new(&Settings::from_json(table)).unwrap();
        for allowed in [
            r"http://APP1/MSMQ/PRIVATE$\order_queue$",
            "https://app1:443/msmq/private$/r?SenderStream=Ab",
            "http://[::1]:8080/msmq/r",
        ] {
            assert!(msmq.receipt_url(allowed).is_ok(), "{allowed}");
        }
        for refused in [
            "http://app1:8080/msmq/r",
            "http://[::1]/msmq/r",
            "http://app1.invalid/msmq/r",
            "http://app1@other.invalid/msmq/r",
            "http://app1/admin",
            "http://app1/msmq/../admin",
            "http://app1/msmq/..%2Fadmin",
            "ftp://app1/msmq/r",
        ] {
            assert!(msmq.receipt_url(refused).is_err(), "{refused}");
        }
    }

    #[test]
    fn a_queue_is_found_in_its_own_url_whatever_its_name() {
        let machine = Url::parse("http://host/MSMQ/").unwrap();
        for name in ["private$/a b", "private$/100%", "private$/köln", "public.one"] {
            assert_eq!(queue_in(queue_url(&machine, name).as_str()).as_deref(), Some(name));
        }
    }
}
