//! The config's keys for rows.

use forebay_core::access::plain_keys;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::Deserialize;
use serde_json::{Map, Value};
use strum::IntoStaticStr;

use crate::infer::Syntax;
use crate::keyed::KeyedKeys;
use crate::schema::SchemaSettings;
use crate::shaping::ShapingKeys;
use crate::window::{WatermarkSettings, WindowSettings};

/// What a target is given.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize, JsonSchema, IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "lowercase", const_into_str)]
pub enum Mode {
    /// Each message as it came.
    #[default]
    Passthrough,
    /// A row for each message, with its body as one column.
    Message,
    /// The rows that are in the body.
    Payload,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(crate) enum FormatName {
    #[default]
    Json,
    Xml,
    Csv,
    Tsv,
    Avro,
    Protobuf,
    String,
    Bytes,
}

impl FormatName {
    pub(crate) fn is_text(self) -> bool {
        !(self.has_schema() || self == Self::Bytes)
    }

    pub(crate) fn syntax(self) -> Syntax {
        match self {
            Self::Xml => Syntax::Xml,
            Self::Csv | Self::Tsv => Syntax::Csv,
            _ => Syntax::Json,
        }
    }

    pub(crate) fn is_csv(self) -> bool {
        matches!(self, Self::Csv | Self::Tsv)
    }

    /// Whether only its writer's schema tells what its bytes mean.
    pub(crate) fn has_schema(self) -> bool {
        matches!(self, Self::Avro | Self::Protobuf)
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Unknown {
    #[default]
    Ignore,
    Rescue,
    Reject,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Tombstones {
    Skip,
    Row,
    Reject,
    Delete,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(crate) enum MissingRows {
    #[default]
    Reject,
    Skip,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema, IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case", const_into_str)]
pub(crate) enum Metadata {
    MessageId,
    Key,
    PublishedAt,
    ReceivedAt,
    Source,
    Topic,
    Partition,
    Offset,
}

/// The keys that shape rows. They stand on a consumer, or on one of its targets.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
#[schemars(transform = plain_keys)]
pub struct RowSettings {
    pub(super) mode: Mode,
    /// How bodies are written.
    pub(super) format: FormatName,
    // The source's bytes have one encoding, so only the consumer has this key.
    #[schemars(skip)]
    pub(super) encoding: Option<String>,
    /// Where the rows are in a document: JSONPath, or for XML a path of element names.
    pub(super) rows: Option<String>,
    /// What becomes of a message in which `rows` finds nothing or null. The default is `reject`.
    pub(super) missing_rows: Option<MissingRows>,
    /// The name of a schema under `[schemas]`, or `{ columns = […] }`. Without it, one is inferred.
    #[schemars(schema_with = "name_or_schema")]
    pub(super) schema: Option<Value>,
    /// What happens to fields that the schema has no column for.
    pub(super) unknown: Option<Unknown>,
    /// The zone of times that name none, such as `Europe/Berlin`. The default is UTC.
    pub(super) time_zone: Option<String>,
    /// Facts about each message to add as columns.
    pub(super) metadata: Vec<Metadata>,
    /// The names or globs of the headers to forward.
    pub(super) headers: Vec<String>,
    /// The broker's properties to keep in `_properties`, by name, or `*` for all.
    pub(super) properties: Vec<String>,
    /// The registry whose JSON Schemas give the `json` format its types.
    #[schemars(with = "Option<crate::registry::JsonSettings>")]
    pub(super) json: Option<Map<String, Value>>,
    /// Options of the `csv` and `tsv` formats.
    #[schemars(with = "Option<crate::csv::CsvSettings>")]
    pub(super) csv: Option<Map<String, Value>>,
    /// Options of the `xml` format.
    #[schemars(with = "Option<crate::xml::XmlSettings>")]
    pub(super) xml: Option<Map<String, Value>>,
    /// Where the `avro` format finds the writer's schema.
    #[schemars(with = "Option<crate::avro::AvroSettings>")]
    pub(super) avro: Option<Map<String, Value>>,
    /// Where the `protobuf` format finds the message's type.
    #[schemars(with = "Option<crate::protobuf::ProtobufSettings>")]
    pub(super) protobuf: Option<Map<String, Value>>,
    /// What a message with no body gives in payload mode. `delete` is for a target with a `key`.
    pub(super) tombstones: Option<Tombstones>,
    /// The envelope to take off each message before it is read, or a list with the outermost first.
    #[schemars(schema_with = "crate::unwrap::Wrapper::one_or_list")]
    pub(super) unwrap: Option<Value>,
    #[serde(flatten)]
    pub(super) shaping: ShapingKeys,
    #[serde(flatten)]
    pub(super) keyed: KeyedKeys,
    pub(super) watermark: Option<WatermarkSettings>,
    pub(super) window: Option<WindowSettings>,
}

fn name_or_schema(generator: &mut SchemaGenerator) -> Schema {
    json_schema!({"anyOf": [{"type": "string"}, generator.subschema_for::<SchemaSettings>()]})
}
