//! Finds the schema that wrote each message: in a registry by its id, or on Pub/Sub by its revision.
//!
//! Parsing never waits. Schemas are fetched beforehand, in [`Writers::prepare`], so that an outage
//! pauses the lane before any message has been judged.

mod client;
mod frame;
mod settings;

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use forebay_core::{Cause, Fault, Message, Notices, Record, Rejection, SchemaRevisions, Value};
use parking_lot::Mutex;
use serde::Deserialize;

use self::client::{Client, Source};
pub(crate) use self::frame::Frame;
use self::frame::Side;
pub(crate) use self::settings::{JsonSettings, with_registry_keys};
use crate::envelope::topic_of;
use crate::json::JsonTypes;
use crate::protobuf::ProtoFile;
use crate::{avro, protobuf};

/// A cache of more schemas than this is emptied.
const MAX_CACHED_SCHEMAS: usize = 1000;
const REVISIONS_NOTICE: &str = "schema_revisions";

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize, derive_more::Display)]
#[serde(rename_all = "UPPERCASE")]
pub(crate) enum Language {
    #[default]
    Avro,
    Protobuf,
    #[display("JSON Schema")]
    Json,
}

impl Language {
    /// Its `format`, and the name of that format's table.
    fn format(self) -> &'static str {
        match self {
            Self::Avro => "avro",
            Self::Protobuf => "protobuf",
            Self::Json => "json",
        }
    }
}

/// Where one lane's schemas come from, and those that it has fetched.
#[derive(Default)]
pub(crate) struct Registry {
    language: Language,
    client: Option<Client>,
    decodes_keys: bool,
    pub(crate) revisions: OnceLock<Arc<dyn SchemaRevisions>>,
    pub(crate) reading: avro::Reading,
    /// Whether the config has a schema for a message whose revision may not be fetched.
    pub(crate) has_schema_file: bool,
    cache: Mutex<HashMap<Name, Schema>>,
}

impl Registry {
    pub(crate) async fn test(&self) -> Result<(), Fault> {
        match &self.client {
            Some(client) => client.test().await,
            None => Ok(()),
        }
    }
}

#[derive(Clone, PartialEq, Eq, Hash)]
enum Name {
    /// An id may mean another schema in another context, which the topic's subject tells.
    Registered {
        frame: Frame,
        side: Side,
        topic: Option<String>,
    },
    Revision(String),
}

#[derive(Clone)]
enum Schema {
    Avro(Arc<avro::Plan>),
    Protobuf(Arc<ProtoFile>),
    Json(Arc<JsonTypes>),
}

#[derive(Clone)]
pub(crate) enum Writer {
    Avro(Arc<avro::Plan>),
    Protobuf(Arc<protobuf::Plan>),
    Json(Arc<JsonTypes>),
}

/// How a body or a key was written.
#[derive(Clone)]
pub(crate) struct Written {
    pub(crate) writer: Writer,
    /// `None` for a revision, whose datum may be JSON.
    pub(crate) frame: Option<Frame>,
    pub(crate) datum_at: usize,
}

/// One batch's answers. A refusal is kept only here, so that a replay asks again.
#[derive(Clone)]
pub(crate) struct Writers {
    pub(crate) registry: Arc<Registry>,
    /// The latest last. `None` for a revision that may not be fetched.
    asked: Vec<(Name, Result<Option<Schema>, Rejection>)>,
    has_key_subject: HashMap<String, bool>,
    /// For the messages of the present chunk.
    by_seq: HashMap<u64, Result<Written, Rejection>, ahash::RandomState>,
}

impl Writers {
    pub(crate) fn new(registry: Registry) -> Self {
        let (asked, has_key_subject, by_seq) = Default::default();
        Self { registry: Arc::new(registry), asked, has_key_subject, by_seq }
    }

    pub(crate) fn has_client(&self) -> bool {
        self.registry.client.is_some()
    }

    /// Whether it looks at messages' headers.
    pub(crate) fn is_active(&self) -> bool {
        self.has_client() || self.registry.revisions.get().is_some()
    }

    pub(crate) async fn prepare(
        &mut self,
        records: &[Record],
        notices: &Notices,
    ) -> Result<(), Fault> {
        self.by_seq.clear();
        for Record { seq, message, .. } in records {
            let Some(body) = &message.body else { continue };
            let written = match self.framed(message, body, Side::Value).await? {
                None => self.revised(message, notices).await?,
                framed => framed,
            };
            self.by_seq.extend(written.map(|it| (*seq, it)));
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn of(&self, record: &Record) -> Result<Option<&Written>, Rejection> {
        self.by_seq.get(&record.seq).map(|it| it.as_ref().map_err(Clone::clone)).transpose()
    }

    /// `None` for a key that no schema of the registry wrote.
    pub(crate) async fn of_key(&mut self, message: &Message) -> Result<Option<Written>, Fault> {
        let Some((key, client)) = message.key.as_ref().zip(self.registry.client.as_ref()) else {
            return Ok(None);
        };
        if !self.registry.decodes_keys {
            return Ok(None);
        }
        if Frame::in_header(message, Side::Key).is_none() {
            if !key.starts_with(&[0, 0]) {
                return Ok(None);
            }
            // A 64-bit number or a UUID can start as a frame does, unless the topic's keys have a schema.
            if let (8 | 16, Some(topic)) = (key.len(), topic_of(message)) {
                if !self.has_key_subject.contains_key(topic) {
                    self.has_key_subject
                        .insert(topic.into(), client.has_subject(&format!("{topic}-key")).await?);
                }
                if !self.has_key_subject[topic] {
                    return Ok(None);
                }
            }
        }
        Ok(self.framed(message, key, Side::Key).await?.and_then(Result::ok))
    }

    async fn framed(
        &mut self,
        message: &Message,
        bytes: &[u8],
        side: Side,
    ) -> Result<Option<Result<Written, Rejection>>, Fault> {
        let in_header = Frame::in_header(message, side);
        let Some((frame, mut rest)) =
            in_header.or_else(|| Frame::of(bytes)).filter(|_| self.has_client())
        else {
            return Ok(None);
        };
        let topic = topic_of(message);
        let is_it = |name: &Name| matches!(name, Name::Registered { frame: own, side: own_side, topic: own_topic } if (*own, *own_side, own_topic.as_deref()) == (frame, side, topic));
        let schema = self
            .schema(is_it, || Name::Registered { frame, side, topic: topic.map(Into::into) })
            .await?;
        let writer =
            schema.and_then(|it| it.map(|schema| schema.writer(&mut rest)).transpose()).transpose();
        let datum_at = if in_header.is_some() { 0 } else { bytes.len() - rest.len() };
        Ok(writer.map(|it| it.map(|writer| Written { writer, frame: Some(frame), datum_at })))
    }

    async fn revised(
        &mut self,
        message: &Message,
        notices: &Notices,
    ) -> Result<Option<Result<Written, Rejection>>, Fault> {
        let attributes = (
            message.header("googclient_schemaname"),
            message.header("googclient_schemarevisionid"),
        );
        let ((Some(Value::Text(schema)), Some(Value::Text(revision))), Some(_)) =
            (attributes, self.registry.revisions.get())
        else {
            return Ok(None);
        };
        let name = Name::Revision(format!("{schema}@{revision}"));
        let schema = self.schema(|it| *it == name, || name.clone()).await?;
        if matches!(schema, Ok(None)) {
            notices.raise(
                REVISIONS_NOTICE,
                "Pub/Sub does not give the messages' schema, so every revision is read with \
                 `schema_file`; give the account the permission pubsub.schemas.get",
            );
        }
        // Pub/Sub's schemas have one message.
        let writer = schema
            .and_then(|it| it.map(|schema| schema.writer(&mut &[0][..])).transpose())
            .transpose();
        Ok(writer.map(|it| it.map(|writer| Written { writer, frame: None, datum_at: 0 })))
    }

    async fn schema(
        &mut self,
        is_it: impl Fn(&Name) -> bool,
        name: impl Fn() -> Name,
    ) -> Result<Result<Option<Schema>, Rejection>, Fault> {
        if let Some((_, answer)) = self.asked.iter().rfind(|it| is_it(&it.0)) {
            return Ok(answer.clone());
        }
        let (name, registry) = (name(), &self.registry);
        let cached = registry.cache.lock().get(&name).cloned();
        let answer = if cached.is_some() { Ok(cached) } else { registry.fetch(&name).await? };
        if self.asked.len() >= MAX_CACHED_SCHEMAS {
            self.asked.clear();
        }
        self.asked.push((name, answer.clone()));
        Ok(answer)
    }
}

impl Schema {
    fn writer(self, indexes: &mut &[u8]) -> Result<Writer, Rejection> {
        Ok(match self {
            Self::Avro(plan) => Writer::Avro(plan),
            Self::Protobuf(file) => Writer::Protobuf(file.plan(indexes)?),
            Self::Json(types) => Writer::Json(types),
        })
    }
}

impl Registry {
    async fn fetch(&self, name: &Name) -> Result<Result<Option<Schema>, Rejection>, Fault> {
        let (source, shown, side) = match (name, &self.client, self.revisions.get()) {
            (Name::Registered { frame, side, topic }, Some(client), _) => {
                let subject = topic.as_ref().map(|topic| format!("{topic}-{side}"));
                (client.source(*frame, subject.as_deref()).await?, frame.to_string(), *side)
            }
            (Name::Revision(name), _, Some(revisions)) => match revisions.fetch(name).await {
                Ok(Some(found)) => {
                    let language =
                        if found.is_protobuf { Language::Protobuf } else { Language::Avro };
                    (
                        Ok(Source { language, schema: found.definition, references: Vec::new() }),
                        name.clone(),
                        Side::Value,
                    )
                }
                Ok(None) if self.has_schema_file => return Ok(Ok(None)),
                Err(fault) if self.has_schema_file && fault.cause == Some(Cause::Permissions) => {
                    return Ok(Ok(None));
                }
                Ok(None) => (
                    Err("Pub/Sub no longer has it; set `schema_file`".into()),
                    name.clone(),
                    Side::Value,
                ),
                Err(fault) => return Err(fault),
            },
            _ => return Ok(Ok(None)),
        };
        let schema = source.and_then(|source| self.compile(&source, side)).inspect(|schema| {
            let mut cache = self.cache.lock();
            if cache.len() >= MAX_CACHED_SCHEMAS {
                cache.clear();
            }
            cache.insert(name.clone(), schema.clone());
        });
        Ok(schema
            .map(Some)
            .map_err(|why| Rejection::new(format!("its schema, {shown}, cannot be used: {why}"))))
    }

    /// A key may be in any language.
    fn compile(&self, source: &Source, side: Side) -> Result<Schema, String> {
        let Source { language, schema, references } = source;
        if side == Side::Value && *language != self.language {
            return Err(format!(
                "it is {language}, not {}; set `format = \"{}\"`",
                self.language,
                language.format()
            ));
        }
        Ok(match language {
            Language::Avro => {
                let texts = references.iter().map(|it| &it.1).chain([schema]);
                let schemas =
                    texts.map(|it| avro::read_json(it.as_bytes())).collect::<Result<_, _>>()?;
                let mut reading = self.reading.clone();
                reading.reader.take_if(|_| side != Side::Value);
                Schema::Avro(Arc::new(avro::Plan::new(schemas, &reading)?))
            }
            Language::Protobuf => Schema::Protobuf(Arc::new(ProtoFile::new(schema, references)?)),
            Language::Json => {
                let types = JsonTypes::of_json_schema(schema, references, self.reading.is_debezium);
                Schema::Json(Arc::new(types?))
            }
        })
    }
}
