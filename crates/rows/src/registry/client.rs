//! A client for the Confluent Schema Registry's API.
//!
//! A message is rejected only if the registry says that its schema does not exist, or the schema
//! cannot be used. Any other answer, or none, is a [`Fault`], and pauses the lane.

use std::sync::OnceLock;
use std::time::Duration;

use forebay_auth::Signer;
use forebay_core::http::{HttpClient, read_up_to};
use forebay_core::settings::{Secret, SettingError};
use forebay_core::tls::TlsSettings;
use forebay_core::{Cause, Fault, network};
use reqwest::{StatusCode, Url};
use serde::Deserialize;

use super::{Frame, Language};

const TIMEOUT: Duration = Duration::from_secs(15);
const MAX_REPLY_BYTES: usize = 8 << 20;
const MAX_REFERENCES: usize = 256;
/// No such subject, version or schema.
const NOT_FOUND_CODES: [u32; 3] = [40401, 40402, 40403];

pub struct Client {
    /// May hold a password.
    url: Url,
    /// What errors call it.
    name: String,
    /// The config's table that has its keys.
    table: &'static str,
    /// What precedes a subject in the configured context: `:.NAME:`.
    pub context: Option<String>,
    pub login: Option<(Secret, Option<Secret>)>,
    pub signer: Signer,
    pub tls: TlsSettings,
    /// Made on first use, since making one reads the system's certificates.
    client: OnceLock<reqwest::Client>,
}

pub struct Source {
    pub language: Language,
    pub schema: String,
    /// The name and text of each schema that it needs, after those which that one needs.
    pub references: Vec<(String, String)>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Entry {
    schema: String,
    schema_type: Option<Language>,
    subject: Option<String>,
    references: Option<Vec<Reference>>,
}

#[derive(Deserialize, PartialEq)]
struct Reference {
    #[serde(default)]
    name: String,
    subject: String,
    version: i64,
}

#[derive(Deserialize)]
struct Refusal {
    error_code: u32,
}

impl Client {
    pub fn new(url: &Secret, table: &'static str) -> Result<Self, SettingError> {
        let url =
            Url::parse(url.expose()).ok().filter(|it| matches!(it.scheme(), "http" | "https"));
        let url = url.ok_or_else(|| {
            SettingError::new("this is not an HTTP URL").help("write it like https://registry:8081")
        })?;
        let name = format!("the schema registry at {}", url.origin().ascii_serialization());
        let (context, login, signer, tls, client) = Default::default();
        Ok(Self { url, name, table, context, login, signer, tls, client })
    }

    pub fn has_user(&self) -> bool {
        !self.url.username().is_empty()
    }

    /// Asks for a subject that need not exist, since only the answer's form matters.
    pub async fn test(&self) -> Result<(), Fault> {
        match self.has_subject("forebay-check").await {
            // The login was taken, and it may be allowed only some subjects.
            Err(fault) if fault.cause == Some(Cause::Permissions) => Ok(()),
            answer => answer.map(drop),
        }
    }

    /// The schema that a frame names, or why there is none to be had. `subject` tells the registry
    /// which of its contexts the id is from.
    pub async fn source(
        &self,
        frame: Frame,
        subject: Option<&str>,
    ) -> Result<Result<Source, String>, Fault> {
        let (kind, id) =
            (if let Frame::Id(_) = frame { "ids" } else { "guids" }, frame.to_string());
        let subject = subject.filter(|_| kind == "ids").map(|it| self.qualified(it, None));
        let mut entry = self
            .get(&["schemas", kind, &id], subject.as_deref().or(self.context.as_deref()))
            .await?;
        // Subjects may be named after records, and not after topics.
        if entry.is_none() && subject.is_some() {
            entry = self.get(&["schemas", kind, &id], self.context.as_deref()).await?;
        }
        match entry {
            Some(entry) => self.with_references(entry).await,
            None => Ok(Err(format!("{} does not have it", self.name))),
        }
    }

    pub async fn has_subject(&self, subject: &str) -> Result<bool, Fault> {
        let path = ["subjects", &self.qualified(subject, None), "versions", "latest"];
        Ok(self.get(&path, None).await?.is_some())
    }

    /// A subject that names no context is in that of the schema which refers to it.
    fn qualified(&self, subject: &str, referrer: Option<&str>) -> String {
        let inherited = referrer.and_then(|it| Some(&it[..it.strip_prefix(":.")?.find(':')? + 3]));
        let context = inherited.or(self.context.as_deref()).filter(|_| !subject.starts_with(":."));
        [context.unwrap_or(""), subject].concat()
    }

    async fn with_references(&self, root: Entry) -> Result<Result<Source, String>, Fault> {
        let language = root.schema_type.unwrap_or_default();
        let (mut references, mut seen, mut unfinished) =
            (Vec::new(), Vec::new(), vec![(String::new(), root)]);
        while let Some((name, mut entry)) = unfinished.pop() {
            let Some(mut reference) = entry.references.as_mut().and_then(Vec::pop) else {
                references.push((name, entry.schema));
                continue;
            };
            reference.subject = self.qualified(&reference.subject, entry.subject.as_deref());
            unfinished.push((name, entry));
            // Avro's references go by the names inside them, so one schema must come only once.
            if language == Language::Avro {
                reference.name.clear();
            }
            if seen.contains(&reference) {
                continue;
            }
            if seen.len() == MAX_REFERENCES {
                return Ok(Err(format!("it refers to more than {MAX_REFERENCES} others")));
            }
            let (subject, version) = (&reference.subject, reference.version.to_string());
            let Some(entry) = self.get(&["subjects", subject, "versions", &version], None).await?
            else {
                return Ok(Err(format!("version {version} of `{subject}` is missing")));
            };
            unfinished
                .push((reference.name.clone(), Entry { subject: Some(subject.clone()), ..entry }));
            seen.push(reference);
        }
        let (_, schema) = references.pop().unwrap_or_default();
        Ok(Ok(Source { language, schema, references }))
    }

    async fn get(&self, path: &[&str], subject: Option<&str>) -> Result<Option<Entry>, Fault> {
        let mut url = self.url.clone();
        if let Ok(mut segments) = url.path_segments_mut() {
            segments.pop_if_empty().extend(path);
        }
        // Old messages may refer to a version that has since been retired.
        if path.contains(&"versions") {
            url.query_pairs_mut().append_pair("deleted", "true");
        }
        if let Some(subject) = subject {
            url.query_pairs_mut().append_pair("subject", subject);
        }
        let mut request = self.client()?.get(url);
        if let Some((username, password)) = &self.login {
            request = request.basic_auth(username.expose(), password.as_ref().map(Secret::expose));
        }
        let (reply, _) = self.signer.send(request).await?;
        let mut reply = reply.map_err(|error| self.unreachable(error))?;
        let body = read_up_to(&mut reply, MAX_REPLY_BYTES).await;
        self.understand(reply.status(), &body.map_err(|error| self.unreachable(error))?)
    }

    fn understand(&self, status: StatusCode, body: &[u8]) -> Result<Option<Entry>, Fault> {
        let (answered, table) = (format!("{} answered {status}", self.name), self.table);
        let puzzling = || {
            Fault::halt(format!("{answered}, but not as a registry does; check `{table}.registry`"))
        };
        match status.as_u16() {
            200 => serde_json::from_slice(body).map(Some).map_err(|_| puzzling()),
            404 => match serde_json::from_slice(body) {
                Ok(Refusal { error_code }) if NOT_FOUND_CODES.contains(&error_code) => Ok(None),
                _ => Err(puzzling().because(Cause::Name)),
            },
            401 if self.signer.is_set() => {
                Err(Fault::halt(format!("{answered} to the token; check `{table}.auth`"))
                    .because(Cause::Credentials))
            }
            401 => Err(Fault::halt(format!(
                "{answered}; check `{table}.username` and `{table}.password`"
            ))
            .because(Cause::Credentials)),
            403 => Err(Fault::halt(format!("{answered}; let this user read its schemas"))
                .because(Cause::Permissions)),
            408 | 429 | 500.. => Err(Fault::retry(answered)),
            _ => Err(puzzling()),
        }
    }

    fn client(&self) -> Result<&reqwest::Client, Fault> {
        if let Some(client) = self.client.get() {
            return Ok(client);
        }
        let client = HttpClient {
            label: &self.name,
            tls: (self.url.scheme() == "https").then_some(&self.tls),
            timeout: Some(TIMEOUT),
            follows_redirects: true,
            offers_http2: false,
        };
        let client = client.build()?;
        Ok(self.client.get_or_init(|| client))
    }

    fn unreachable(&self, error: reqwest::Error) -> Fault {
        network::fault(&self.name, &error.without_url())
    }
}
