//! The calls to a REST catalog.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::time::{Duration, Instant};

use chrono::DateTime;
use forebay_auth::{Audience, AuthSettings, Signer};
use forebay_core::access::Access;
use forebay_core::http::{HttpClient, read_up_to};
use forebay_core::redact::without_secrets;
use forebay_core::settings::{Secret, SettingError, Settings};
use forebay_core::tls::TlsSettings;
use forebay_core::{Cause, Fault, Timestamp, network};
use iceberg::{TableRequirement, TableUpdate};
use parking_lot::Mutex;
use reqwest::header::DATE;
use reqwest::{Client, Method, StatusCode};
use schemars::JsonSchema;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::sync::OnceCell;
use url::{Host, Url};

use super::replies::{ConfigReply, TableReply};
use super::storage::Storage;
use crate::folder::STORE_OPTIONS;

const TIMEOUT: Duration = Duration::from_secs(60);
const MAX_SKEW: Duration = Duration::from_secs(10);
const MAX_REPLY_BYTES: usize = 256 << 20;
const SHOWN_BYTES: usize = 400;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct CatalogSettings {
    /// The REST catalog, without `/v1`.
    #[schemars(transform = Access::Url)]
    url: String,
    /// Which of the catalog's warehouses to use, if it has several.
    #[schemars(transform = Access::Host)]
    warehouse: Option<String>,
    /// How to sign in.
    auth: Option<AuthSettings>,
    /// The certificates for an `https://` catalog.
    #[serde(default)]
    tls: TlsSettings,
    /// Settings of the object store's client, beside those that the catalog vends.
    #[serde(default)]
    #[schemars(transform = &STORE_OPTIONS)]
    options: BTreeMap<String, Secret>,
    /// Reach the object store as the machine that Forebay runs on when there are no credentials.
    #[serde(default)]
    #[schemars(transform = Access::Shown)]
    instance_credentials: bool,
}

#[derive(Clone)]
pub(super) struct TableName {
    namespace: Vec<String>,
    pub(super) table: String,
}

impl TableName {
    pub(super) fn parse(text: &str) -> Result<Self, SettingError> {
        let mut namespace: Vec<_> = text.split('.').map(str::to_owned).collect();
        let is_usable =
            |it: &String| !it.is_empty() && !it.contains(|it: char| it.is_control() || it == '/');
        if namespace.len() < 2 || !namespace.iter().all(is_usable) {
            return Err(SettingError::new(format!("`{text}` cannot name an Iceberg table"))
                .help("write its namespace and its name, as in shop.orders"));
        }
        Ok(Self { table: namespace.pop().expect("there are two"), namespace })
    }
}

impl fmt::Display for TableName {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}.{}", self.namespace.join("."), self.table)
    }
}

pub(super) struct Catalog {
    url: Url,
    label: String,
    warehouse: Option<String>,
    signer: Signer,
    tls: TlsSettings,
    pub(super) storage: Storage,
    session: OnceCell<Session>,
    /// The date of its last reply, and when that came.
    clock: Mutex<Option<(Timestamp, Instant)>>,
}

struct Session {
    client: Client,
    /// With the prefix that the catalog has asked for.
    base: Url,
    properties: HashMap<String, String>,
}

/// What is no fault of a request.
enum Reply<T> {
    Done(T),
    NotFound,
    Conflict,
}

fn below<'a>(url: &Url, segments: impl IntoIterator<Item = &'a str>) -> Url {
    let mut url = url.clone();
    url.path_segments_mut().expect("it has a host").pop_if_empty().extend(segments);
    url
}

impl Catalog {
    /// Reads the connection's table, and does not connect.
    pub(super) fn new(settings: &Settings) -> Result<Self, SettingError> {
        let CatalogSettings { url, warehouse, auth, tls, options, instance_credentials } =
            settings.parse()?;
        let is_plain = |it: &Url| {
            ["http", "https"].contains(&it.scheme())
                && it.password().is_none()
                && it.query().is_none()
        };
        let url = Url::parse(&url).ok().filter(is_plain).ok_or_else(|| {
            SettingError::new("this is not a catalog's URL")
                .help("write it like https://catalog.example.com; a token goes in `auth`")
                .at("url")
        })?;
        let is_local = match url.host() {
            Some(Host::Ipv4(address)) => address.is_loopback(),
            Some(Host::Ipv6(address)) => address.is_loopback(),
            host => host == Some(Host::Domain("localhost")),
        };
        let audience = Audience::Catalog { host: url.host_str().unwrap_or_default() };
        let signer = Signer::new(auth.as_ref(), audience, settings)?;
        let (keys, region) = signer.aws().unzip();
        let storage =
            Storage { options, instance_credentials, is_local, keys, region: region.flatten() };
        Ok(Self {
            label: format!("the catalog {}", url.origin().ascii_serialization()),
            url,
            warehouse,
            signer,
            tls: tls.checked(settings).map_err(|it| it.at("tls"))?,
            storage,
            session: OnceCell::new(),
            clock: Mutex::default(),
        })
    }

    /// Our time, unless the catalog's differs. It would take a snapshot from the future, and then
    /// refuse every commit until that time has come.
    pub(super) fn now(&self) -> Timestamp {
        let (ours, clock) = (Timestamp::now(), *self.clock.lock());
        let theirs = clock.map(|(date, seen)| date.saturating_add(seen.elapsed()));
        theirs.filter(|it| it.since(ours).max(ours.since(*it)) > MAX_SKEW).unwrap_or(ours)
    }

    async fn session(&self) -> Result<&Session, Fault> {
        let connect = async {
            let tls = (self.url.scheme() == "https").then_some(&self.tls);
            let client = HttpClient {
                label: &self.label,
                tls,
                timeout: Some(TIMEOUT),
                ..HttpClient::default()
            }
            .build()?;
            let mut url = below(&self.url, ["v1", "config"]);
            self.warehouse
                .iter()
                .for_each(|it| _ = url.query_pairs_mut().append_pair("warehouse", it));
            let Reply::Done(ConfigReply { defaults: mut properties, overrides }) =
                self.call(&client, url, None).await?
            else {
                let remedy = "check `url`, which ends before `/v1`, and `warehouse`";
                return Err(Fault::halt(format!("{} has no such warehouse; {remedy}", self.label))
                    .because(Cause::Name));
            };
            properties.extend(overrides);
            let prefix = properties.get("prefix").map_or("", |it| it.trim_matches('/'));
            let mut base = below(&self.url, ["v1"]);
            // It comes encoded, and may have several segments.
            base.set_path(&format!("{}/{prefix}", base.path()));
            Ok(Session { client, base, properties })
        };
        self.session.get_or_try_init(|| connect).await
    }

    async fn call<T: DeserializeOwned>(
        &self,
        client: &Client,
        url: Url,
        body: Option<&Value>,
    ) -> Result<Reply<T>, Fault> {
        let mut request =
            client.request(if body.is_some() { Method::POST } else { Method::GET }, url);
        request = request.header("X-Iceberg-Access-Delegation", "vended-credentials");
        request = body.into_iter().fold(request, |request, it| request.json(it));
        let unreachable = |error: reqwest::Error| network::fault(&self.label, &error);
        let (reply, secrets) = self.signer.send(request).await?;
        let mut reply = reply.map_err(unreachable)?;
        let date = reply
            .headers()
            .get(DATE)
            .and_then(|it| DateTime::parse_from_rfc2822(it.to_str().ok()?).ok());
        *self.clock.lock() =
            date.map(|it| (Timestamp::from_micros(it.timestamp_micros()), Instant::now()));
        let content = read_up_to(&mut reply, MAX_REPLY_BYTES).await.map_err(unreachable)?;
        match reply.status() {
            StatusCode::NOT_FOUND => Ok(Reply::NotFound),
            StatusCode::CONFLICT => Ok(Reply::Conflict),
            // serde's own words could quote a credential in the reply.
            status if status.is_success() => {
                serde_json::from_slice(&content).map(Reply::Done).map_err(|_| {
                    Fault::halt(format!(
                        "{} does not answer as a REST catalog does; check `url`",
                        self.label
                    ))
                })
            }
            status => Err(self.refused(status, &content, &secrets)),
        }
    }

    fn refused(&self, status: StatusCode, content: &[u8], secrets: &[String]) -> Fault {
        let reply: Value = serde_json::from_slice(content).unwrap_or_default();
        // AWS's gateway words a refusal in its own form.
        let said = [&reply["error"], &reply].into_iter().find_map(|it| it["message"].as_str());
        let detail = without_secrets(said.unwrap_or("it gave no reason"), secrets);
        let what = format!(
            "{} answered {status}: {}",
            self.label,
            &detail[..detail.floor_char_boundary(SHOWN_BYTES)]
        );
        match status.as_u16() {
            401 | 419 => Fault::halt(format!("{what}; check `auth`")).because(Cause::Credentials),
            403 if ["signature", "security token"]
                .iter()
                .any(|it| detail.to_lowercase().contains(it)) =>
            {
                Fault::halt(format!("{what}; check the keys, region and `signing_name` of `auth`"))
                    .because(Cause::Credentials)
            }
            403 => Fault::halt(format!("{what}; allow it to create, read and write the table"))
                .because(Cause::Permissions),
            408 | 429 | 500.. => Fault::retry(what),
            _ => Fault::halt(what),
        }
    }

    async fn ask<T: DeserializeOwned>(
        &self,
        path: &[&str],
        body: Option<&Value>,
    ) -> Result<Reply<T>, Fault> {
        let Session { client, base, .. } = self.session().await?;
        self.call(client, below(base, path.iter().copied()), body).await
    }

    async fn ask_table(
        &self,
        name: &TableName,
        body: Option<&Value>,
    ) -> Result<Option<TableReply>, Fault> {
        let namespace = name.namespace.join("\u{1F}");
        Ok(match self.ask(&["namespaces", &namespace, "tables", &name.table], body).await? {
            Reply::Done(reply) => Some(reply),
            Reply::NotFound | Reply::Conflict => None,
        })
    }

    pub(super) async fn test(&self) -> Result<(), Fault> {
        self.session().await.map(drop)
    }

    /// The reply's `config` starts from the catalog's own.
    pub(super) async fn load(&self, name: &TableName) -> Result<Option<TableReply>, Fault> {
        let mut config = self.session().await?.properties.clone();
        Ok(self.ask_table(name, None).await?.map(|reply| {
            config.extend(reply.config.into_iter().flatten());
            TableReply { config: Some(config), ..reply }
        }))
    }

    /// `None` if a requirement does not hold.
    pub(super) async fn commit(
        &self,
        name: &TableName,
        requirements: &[TableRequirement],
        updates: &[TableUpdate],
    ) -> Result<Option<TableReply>, Fault> {
        let identifier = json!({"namespace": name.namespace, "name": name.table});
        let body =
            json!({"identifier": identifier, "requirements": requirements, "updates": updates});
        self.ask_table(name, Some(&body)).await
    }

    /// Makes its namespaces too if they are missing. It is no fault if another writer was quicker.
    pub(super) async fn create(&self, name: &TableName, request: Value) -> Result<(), Fault> {
        for depth in 1..=name.namespace.len() {
            let namespace = &name.namespace[..depth];
            if let Reply::NotFound =
                self.ask::<Value>(&["namespaces", &namespace.join("\u{1F}")], None).await?
            {
                self.ask::<Value>(
                    &["namespaces"],
                    Some(&json!({"namespace": namespace, "properties": {}})),
                )
                .await?;
            }
        }
        match self
            .ask::<Value>(&["namespaces", &name.namespace.join("\u{1F}"), "tables"], Some(&request))
            .await?
        {
            Reply::NotFound => Err(Fault::halt(format!(
                "{} has not made the namespace of {name}; create it",
                self.label
            ))
            .because(Cause::Name)),
            Reply::Done(_) | Reply::Conflict => Ok(()),
        }
    }
}
