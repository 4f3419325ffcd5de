//! What a consumer's keys say about its rows. Everything is checked here, before any message.

use std::borrow::Cow;
use std::sync::Arc;

use forebay_core::access::plain_keys;
use forebay_core::settings::{self, SettingError, Settings};
use forebay_core::text::{self, Encoding, UTF_8, UTF8_MARK};
use forebay_core::{Batch, MessageForm, Passthrough, Record, Rejection};
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::Deserialize;
use serde_json::{Map, Value};
use strum::IntoStaticStr;

use crate::StoredSchema;
use crate::advice::Advice;
use crate::envelope::{Part, RESCUED};
use crate::format::Format;
use crate::infer::{Role, Shape, Syntax};
use crate::pipeline::{Pipeline, Stage, StageKind};
use crate::schema::{
    Admit, ColumnSettings, Conflict, Declared, Path, PathStep, SchemaSettings, Schemas, TableSchema,
};
use crate::shaping::{Filtered, Router, Shaped, Shaping, ShapingKeys};
use crate::table::{Route, Rules, VALUE, Zone};
use crate::types::{Field, Type};
use crate::window::{WatermarkSettings, WindowSettings, WindowStage, Windowing};
use crate::xml::XmlParser;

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
    Avro,
    String,
    Bytes,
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

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Wrapper {
    DataContract,
}

/// The keys that shape rows. They stand on a consumer, or on one of its targets.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
#[schemars(transform = plain_keys)]
pub struct RowSettings {
    mode: Mode,
    /// How bodies are written.
    format: FormatName,
    // The source's bytes have one encoding, so only the consumer has this key.
    #[schemars(skip)]
    encoding: Option<String>,
    /// Where the rows are in a document: JSONPath, or for XML a path of element names.
    rows: Option<String>,
    /// What becomes of a message in which `rows` finds nothing or null. The default is `reject`.
    missing_rows: Option<MissingRows>,
    /// The name of a schema under `[schemas]`, or `{ columns = […] }`. Without it, one is inferred.
    #[schemars(schema_with = "name_or_schema")]
    schema: Option<Value>,
    /// What happens to fields that the schema has no column for.
    unknown: Option<Unknown>,
    /// The zone of times that name none, such as `Europe/Berlin`. The default is UTC.
    time_zone: Option<String>,
    /// Facts about each message to add as columns.
    metadata: Vec<Metadata>,
    /// The names or globs of the headers to forward.
    headers: Vec<String>,
    /// The broker's properties to keep in `_properties`, by name, or `*` for all.
    properties: Vec<String>,
    /// Options of the `xml` format.
    #[schemars(with = "Option<crate::xml::XmlSettings>")]
    xml: Option<Map<String, Value>>,
    /// Where the `avro` format finds the writer's schema.
    #[schemars(with = "Option<crate::avro::AvroSettings>")]
    avro: Option<Map<String, Value>>,
    /// What a message with no body gives in payload mode.
    tombstones: Option<Tombstones>,
    /// A wrapper to take off each body before it is read.
    unwrap: Option<Wrapper>,
    #[serde(flatten)]
    shaping: ShapingKeys,
    watermark: Option<WatermarkSettings>,
    window: Option<WindowSettings>,
}

fn name_or_schema(generator: &mut SchemaGenerator) -> Schema {
    json_schema!({"anyOf": [{"type": "string"}, generator.subschema_for::<SchemaSettings>()]})
}

/// How one lane's messages become rows. Clones share everything.
#[derive(Clone, derive_more::Debug)]
#[debug("RowSpec({:?})", self.mode())]
pub struct RowSpec {
    pub(crate) decoding: Arc<Spec>,
    /// The route whose rows it gives, of a target that has many.
    pub(crate) route: Option<crate::Route>,
    before_window: Vec<Arc<dyn Stage>>,
    /// There is one even without a `watermark`, since a removed one may have left state behind.
    window: Arc<WindowStage>,
}

pub(crate) struct Spec {
    pub(crate) mode: Mode,
    /// The columns that come from the message and not from inside its body.
    pub(crate) parts: Vec<(Field, Part)>,
    pub(crate) source: String,
    pub(crate) unwraps: bool,
    pub(crate) encoding: &'static Encoding,
    /// What must precede text that is UTF-8 already, so that it is not decoded again.
    pub(crate) text_mark: &'static [u8],
    /// The payload's columns, as they are after any shaping.
    pub(crate) payload: Option<Arc<PayloadSpec>>,
    pub(crate) shaping: Option<Arc<Shaping>>,
    pub(crate) properties: Vec<String>,
    pub(crate) has_row_path: bool,
    /// Whether messages may be a change log's rows, which bring their types.
    pub(crate) reads_types: bool,
    pub(crate) advice: Advice,
}

pub(crate) struct PayloadSpec {
    pub(crate) format: Format,
    encoding: &'static Encoding,
    pub(crate) rows: Vec<PathStep>,
    /// Whether `rows` ends in `[*]`, which takes an object as one row. `.*` walks its values.
    pub(crate) ends_in_items: bool,
    pub(crate) declared: Option<Declared>,
    /// The declared columns' paths, by the step of `rows` at which they start.
    pub(crate) routes: Vec<Route>,
    pub(crate) rules: Rules,
    pub(crate) tombstones: Tombstones,
    pub(crate) missing_rows: MissingRows,
}

impl RowSpec {
    /// Reads the keys of [`RowSettings`] from a table, and ignores any others.
    /// `source` is the consumer's address, for the `_source` column.
    pub fn parse(table: &Settings, schemas: &Schemas, source: &str) -> Result<Self, SettingError> {
        Self::parse_routed(table, schemas, source, &[])
    }

    /// The same for a target whose address has these `{columns}`.
    pub fn parse_routed(
        table: &Settings,
        schemas: &Schemas,
        source: &str,
        route_columns: &[String],
    ) -> Result<Self, SettingError> {
        // A flattened key's error would not say where it is.
        table.parse::<ShapingKeys>()?;
        let keys: RowSettings = table.parse()?;
        // Checked in every mode, since another target of the consumer may come to use them.
        let payload = Arc::new(PayloadSpec::new(&keys, table, schemas)?);
        let mut decoding = Spec::new(&keys, keys.mode, &payload, source);
        decoding.check_part_names()?;
        if !(keys.shaping.is_empty() && route_columns.is_empty()) {
            let unshaped = Self::new(Spec::new(&keys, Mode::Payload, &payload, source), None);
            let (own, zone) = ((keys.mode, &decoding.parts[..]), payload.rules.zone.to_string());
            let (shaping, shaped) =
                Shaping::new(&keys.shaping, own, unshaped, route_columns, &zone)?;
            decoding.payload = payload.shaped(&shaped, keys.mode)?.map(Arc::new);
            (decoding.parts, decoding.shaping) = (shaped.parts, Some(Arc::new(shaping)));
        }
        let windowing = Windowing::new(keys.watermark.as_ref(), keys.window.as_ref())?;
        let windowing = windowing.filter(|_| keys.mode != Mode::Passthrough);
        if windowing.is_some() && !route_columns.is_empty() {
            return Err(SettingError::new(
                "an address with a `{column}` cannot have a watermark or window",
            )
            .help("give each window a target with its own `where`, or use `partition_by`")
            .at("watermark"));
        }
        let spec = Self::new(decoding, windowing);
        spec.check_stages(keys.format)?;
        Ok(spec)
    }

    fn new(decoding: Spec, windowing: Option<Windowing>) -> Self {
        let (decoding, window) = (Arc::new(decoding), WindowStage::new(windowing));
        Self { decoding, route: None, before_window: Vec::new(), window }
    }

    /// Only the rows of one route.
    #[must_use]
    pub fn for_route(&self, route: &crate::Route) -> Self {
        Self { route: Some(route.clone()), ..self.clone() }
    }

    /// # Panics
    /// Unless it was [parsed](Self::parse_routed) with route columns.
    pub fn router(&self, batch: &Batch) -> Router {
        Router::new(self, batch)
    }

    /// The columns of `select` that have given types among inferred ones.
    pub(crate) fn typed_columns(&self) -> impl Iterator<Item = Field> {
        let shaping = self.decoding.shaping.iter().filter(|_| self.is_inferred());
        shaping.flat_map(|it| it.typed_columns())
    }

    /// Inferred columns are checked when the first rows come.
    fn check_stages(&self, format: FormatName) -> Result<(), SettingError> {
        if let Some(fields) = self.known_fields() {
            return self.output(fields).map(drop);
        }
        let Some(windowing) = self.windowing() else { return Ok(()) };
        let fields = self.decoding.part_fields();
        match &windowing.watermark.column {
            Some(name) if name.starts_with('_') => {
                windowing.watermark.check(&fields).map_err(|it| {
                    it.help("add \"published_at\" or \"received_at\" to the consumer's `metadata`")
                })
            }
            Some(name) if self.decoding.shaping.as_ref().is_some_and(|it| it.computes(name)) => Ok(()),
            Some(name) if format != FormatName::Avro => {
                Err(SettingError::new(format!("the column `{name}` would not be a timestamp"))
                    .help("times are not inferred from text; declare it in a `schema`, or cast it in `select`")
                    .at("column")
                    .at("watermark"))
            }
            _ => Ok(()),
        }
    }

    /// The same rows, from a change log. Without a schema they keep the types that they have there.
    #[must_use]
    pub fn replayed(mut self) -> Self {
        let reads_types = self.is_inferred();
        Arc::get_mut(&mut self.decoding).expect("it has just been made").reads_types = reads_types;
        self
    }

    /// Whether its messages give their values' types.
    pub fn has_types(&self) -> bool {
        let payload = self.decoding.payload.as_ref();
        self.decoding.reads_types || payload.is_some_and(|it| matches!(it.format, Format::Avro(_)))
    }

    pub fn is_xml(&self) -> bool {
        self.decoding.payload.as_ref().is_some_and(|payload| payload.rules.xml())
    }

    /// Whether a stage, such as a window, makes other columns of the decoder's.
    pub fn is_reshaped(&self) -> bool {
        self.stages().iter().any(|stage| stage.kind() != StageKind::Filter)
    }

    pub fn is_inferred(&self) -> bool {
        self.decoding.payload.is_some() && self.decoding.declared().is_none()
    }

    /// The columns that stages may read, unless some are inferred.
    pub(crate) fn known_fields(&self) -> Option<Vec<Field>> {
        if self.is_inferred() {
            return None;
        }
        let own = self.decoding.declared().map(|declared| declared.fields.clone());
        Some([own.unwrap_or_default(), self.decoding.part_fields()].concat())
    }

    /// The watermark and window that this lane's rows go through.
    pub fn windowing(&self) -> Option<&Windowing> {
        self.window.windowing.as_ref()
    }

    /// The same rows as they are before any watermark or window.
    #[must_use]
    pub fn without_windowing(&self) -> Self {
        self.clone().with_windowing(None)
    }

    /// The same rows as they are after the watermark, and before any window.
    #[must_use]
    pub fn without_window(&self) -> Self {
        let windowing = self.windowing().map(|it| Windowing { window: None, ..it.clone() });
        self.clone().with_windowing(windowing)
    }

    pub(crate) fn with_windowing(self, windowing: Option<Windowing>) -> Self {
        Self { window: WindowStage::new(windowing), ..self }
    }

    /// Adds a stage after those that it has, and before any watermark.
    #[must_use]
    pub fn with_stage(mut self, stage: Arc<dyn Stage>) -> Self {
        self.before_window.push(stage);
        self
    }

    fn stages(&self) -> Vec<Arc<dyn Stage>> {
        let mut stages = self.before_window.clone();
        stages.push(self.window.clone());
        stages
    }

    /// The columns that the stages make of rows with these columns.
    fn output(&self, fields: Vec<Field>) -> Result<Vec<Field>, SettingError> {
        self.stages().iter().try_fold(fields, |fields, stage| stage.output(&fields))
    }

    pub fn mode(&self) -> Mode {
        self.decoding.mode
    }

    /// A body that is read as `text`, whatever `encoding` or an XML declaration says.
    pub fn body_of(&self, text: &str) -> Vec<u8> {
        [self.decoding.text_mark, text.as_bytes()].concat()
    }

    pub fn pipeline(&self, batch: &Batch) -> Pipeline {
        let stages =
            if self.window.is_needed(batch) { self.stages() } else { self.before_window.clone() };
        Pipeline::new(self, stages, batch)
    }

    /// The form for targets that carry messages.
    pub fn message_form(&self) -> Arc<dyn MessageForm> {
        match self.mode() {
            Mode::Passthrough if self.decoding.shaping.is_some() => {
                Arc::new(Filtered(self.clone()))
            }
            Mode::Passthrough => Arc::new(Passthrough),
            Mode::Message | Mode::Payload => Arc::new(self.clone()),
        }
    }

    /// Every column that the target gets but the origin's, unless some are inferred.
    pub fn fixed_fields(&self) -> Option<Vec<Field>> {
        let mut fields = self.known_fields()?;
        fields.extend(self.decoding.payload.as_ref().and_then(|payload| payload.rescued_field()));
        self.output(fields).ok()
    }

    /// The names of the target's columns, if the last stage that changes them settles them.
    pub fn stage_columns(&self) -> Option<Vec<String>> {
        let stage = self.stages().into_iter().rfind(|stage| stage.kind() != StageKind::Filter)?;
        Some(stage.column_names()?.into_iter().map(String::from).collect())
    }

    /// The payload's columns, unless they are inferred.
    pub fn declared_schema(&self) -> Option<&SchemaSettings> {
        self.decoding.declared().map(|declared| &declared.settings)
    }

    /// The payload's columns as a lane with this state has them, in the form that declares them.
    pub fn columns_of(&self, stored: &StoredSchema) -> Option<SchemaSettings> {
        self.decoding.payload.as_ref()?;
        self.declared_schema().cloned().or_else(|| stored.to_settings(self.is_xml()))
    }

    pub(crate) fn declared_shapes(&self) -> impl Iterator<Item = Shape> {
        let fields = self.decoding.declared().into_iter().flat_map(|declared| &declared.fields);
        fields.map(|it| Shape { role: Role::Unbound, is_declared: true, ..Shape::of_field(it) })
    }

    /// The columns of a table whose types the config settles.
    fn given_shapes(&self, table: &TableSchema) -> Vec<Shape> {
        let other = |field: &Field| Shape { role: Role::Other, ..Shape::of_field(field) };
        if self.is_reshaped() {
            return self.fixed_fields().iter().flatten().map(other).collect();
        }
        let has_binary =
            |name: &str| table.column(name).is_some_and(|it| it.kind() == Type::Binary);
        let parts = self.decoding.parts.iter();
        let parts =
            parts.filter(|(field, part)| !(*part == Part::KeyText && has_binary(&field.name)));
        let typed =
            self.typed_columns().map(|it| Shape { is_declared: true, ..Shape::of_field(&it) });
        self.declared_shapes().chain(typed).chain(parts.map(|(field, _)| other(field))).collect()
    }

    /// Says why a change log or table with this schema cannot take these rows.
    pub fn check_against(&self, table: &TableSchema) -> Result<(), Conflict> {
        let given = self.given_shapes(table);
        let mut own: TableSchema =
            given.iter().filter_map(|it| table.column(&it.name)).cloned().collect();
        own.limits.is_flat = table.limits.is_flat;
        own.admit(given, Admit::Declared, self.is_xml())
    }

    /// Widens the columns of a table that the config has given a wider type.
    pub fn widen_to_declared(&self, table: &mut TableSchema) -> Result<(), Conflict> {
        for shape in self.given_shapes(table) {
            if table.column(&shape.name).is_some()
                && table.clone().admit([shape.clone()], Admit::Declared, self.is_xml()).is_err()
            {
                table.admit([shape], Admit::Exactly, self.is_xml())?;
            }
        }
        Ok(())
    }
}

impl Spec {
    fn new(keys: &RowSettings, mode: Mode, payload: &Arc<PayloadSpec>, source: &str) -> Self {
        let parts = match mode {
            Mode::Passthrough => Part::passthrough(),
            Mode::Message => Part::message(keys.format == FormatName::Bytes, &keys.metadata),
            Mode::Payload => Part::beside_payload(
                &keys.metadata,
                !keys.headers.is_empty(),
                !keys.properties.is_empty(),
            ),
        };
        let reads_xml = mode == Mode::Payload && keys.format == FormatName::Xml;
        Self {
            mode,
            parts,
            source: source.to_owned(),
            unwraps: keys.unwrap.is_some() && mode != Mode::Passthrough,
            encoding: payload.encoding,
            text_mark: if reads_xml || payload.encoding != UTF_8 { UTF8_MARK } else { &[] },
            payload: (mode == Mode::Payload).then(|| payload.clone()),
            shaping: None,
            properties: if keys.properties.is_empty() {
                vec!["*".to_owned()]
            } else {
                keys.properties.clone()
            },
            has_row_path: keys.rows.is_some(),
            reads_types: false,
            advice: Advice::default(),
        }
    }

    fn check_part_names(&self) -> Result<(), SettingError> {
        let mut fields = self.declared().into_iter().flat_map(|it| &it.fields);
        let Some(field) = fields
            .find(|it| self.parts.iter().any(|part| part.0.name.eq_ignore_ascii_case(&it.name)))
        else {
            return Ok(());
        };
        let error = SettingError::new(format!("the schema has a column `{}` too", field.name));
        Err(error.help("rename that column").at("metadata"))
    }

    /// A message's body, without any wrapper.
    pub(crate) fn body<'a>(&self, record: &'a Record) -> Result<Option<Cow<'a, [u8]>>, Rejection> {
        let body = record.message.body.as_deref();
        match self.unwraps {
            true => body.map(|body| crate::datacontract::unwrap(body, self.text_mark)).transpose(),
            false => Ok(body.map(Cow::Borrowed)),
        }
    }

    fn declared(&self) -> Option<&Declared> {
        self.payload.as_ref()?.declared.as_ref()
    }

    pub(crate) fn part_fields(&self) -> Vec<Field> {
        self.parts.iter().map(|(field, _)| field.clone()).collect()
    }
}

impl PayloadSpec {
    pub(crate) fn rescued_field(&self) -> Option<Field> {
        let rescues = matches!(self.rules.declared, None | Some(Unknown::Rescue));
        rescues.then(|| Field::new(RESCUED, Type::Json))
    }

    /// How the documents that shaping leaves become columns. `None` if they have none.
    fn shaped(&self, shaped: &Shaped, mode: Mode) -> Result<Option<Self>, SettingError> {
        let column = |field: &Field| ColumnSettings {
            nullable: (!field.nullable).then_some(false),
            ..ColumnSettings::new(&field.name, &field.kind, None)
        };
        let (mut rules, mut declared, mut routes) = (self.rules, None, Vec::new());
        match &shaped.fields {
            None => {}
            Some(fields) if fields.is_empty() && mode != Mode::Payload => return Ok(None),
            Some(fields) if fields.is_empty() => {
                return Err(SettingError::new("no column of the schema is left").at("schema"));
            }
            Some(fields) => {
                let settings = SchemaSettings { columns: fields.iter().map(column).collect() };
                let schema = Declared::new(settings)
                    .map_err(|it| SettingError::new(it.message).at("select"))?;
                let rescues =
                    mode == Mode::Payload && shaped.keeps_rescued && self.rescued_field().is_some();
                rules.declared = Some(if rescues { Unknown::Rescue } else { Unknown::Ignore });
                (rules.syntax, routes) = (Syntax::Typed, schema.routes(&[], false)?);
                declared = Some(schema);
            }
        }
        Ok(Some(Self {
            format: self.format.clone(),
            rows: Vec::new(),
            declared,
            routes,
            rules,
            ..*self
        }))
    }

    fn new(keys: &RowSettings, table: &Settings, schemas: &Schemas) -> Result<Self, SettingError> {
        let xml = keys.format == FormatName::Xml;
        let whole_body = match keys.format {
            FormatName::String => Some(Type::String),
            FormatName::Bytes => Some(Type::Binary),
            _ => None,
        };
        check_relevance(keys, whole_body.is_some())?;
        let encoding = text::encoding_for(keys.encoding.as_deref())?;
        let rows = match &keys.rows {
            Some(text) => row_path(text, xml).map_err(|error| error.at("rows"))?,
            None if xml => vec![PathStep::Any],
            None => Vec::new(),
        };
        let in_schema = |error| locate_in_schema(error, keys.schema.as_ref());
        let schema = keys.schema.as_ref().map(|it| schema_settings(it, schemas)).transpose();
        let mut schema = schema.map_err(|error| error.at("schema"))?;
        if let Some(kind) = &whole_body {
            schema = Some(whole_body_schema(schema, kind).map_err(in_schema)?);
        }
        let declared = schema.map(Declared::new).transpose().map_err(in_schema)?;
        let routes = match &declared {
            Some(_) if whole_body.is_some() => vec![Route::to_column(0)],
            Some(declared) => declared.routes(&rows, xml).map_err(in_schema)?,
            None => Vec::new(),
        };
        let zone = keys.time_zone.as_deref().map(zone).transpose()?.unwrap_or_default();
        let default_tombstones = whole_body.map_or(Tombstones::Skip, |_| Tombstones::Row);
        Ok(Self {
            format: payload_format(keys, table, declared.as_ref(), encoding)?,
            encoding,
            rules: Rules {
                declared: declared.as_ref().map(|_| keys.unknown.unwrap_or_default()),
                syntax: if xml { Syntax::Xml } else { Syntax::Json },
                zone,
            },
            tombstones: keys.tombstones.unwrap_or(default_tombstones),
            missing_rows: keys.missing_rows.unwrap_or_default(),
            ends_in_items: rows.last() == Some(&PathStep::Any)
                && keys.rows.as_ref().is_some_and(|text| text.ends_with(']')),
            rows,
            declared,
            routes,
        })
    }
}

fn payload_format(
    keys: &RowSettings,
    table: &Settings,
    declared: Option<&Declared>,
    encoding: &'static Encoding,
) -> Result<Format, SettingError> {
    let options = |own: &Option<Map<String, Value>>| Settings {
        table: own.clone().unwrap_or_default(),
        base_dir: table.base_dir.clone(),
    };
    Ok(match keys.format {
        FormatName::Json => Format::Json(encoding),
        FormatName::String => Format::String(encoding),
        FormatName::Bytes => Format::Bytes,
        FormatName::Xml => {
            let configured = keys.encoding.as_ref().map(|_| encoding);
            Format::Xml(XmlParser::new(&options(&keys.xml), configured).map_err(|it| it.at("xml"))?)
        }
        FormatName::Avro => {
            // Columns that pick or convert values say nothing of how the record was written.
            let is_plain = |it: &ColumnSettings| it.path.is_none() && it.pattern.is_none();
            let record = declared
                .filter(|it| keys.rows.is_none() && it.settings.columns.iter().all(is_plain));
            let parser = crate::avro::parser(&options(&keys.avro), record.map(|it| &it.fields[..]));
            Format::Avro(parser.map_err(|it| it.at("avro"))?)
        }
    })
}

/// Refuses a key that would have no effect.
fn check_relevance(keys: &RowSettings, is_whole_body: bool) -> Result<(), SettingError> {
    let (key, remedy) = if keys.xml.is_some() && keys.format != FormatName::Xml {
        ("xml", "set `format = \"xml\"`")
    } else if keys.avro.is_some() && keys.format != FormatName::Avro {
        ("avro", "set `format = \"avro\"`")
    } else if keys.encoding.is_some() && matches!(keys.format, FormatName::Avro | FormatName::Bytes)
    {
        ("encoding", "set `format` to \"json\", \"xml\" or \"string\"")
    } else if keys.rows.is_some() && is_whole_body {
        ("rows", "set `format` to \"json\", \"xml\" or \"avro\"")
    } else if keys.missing_rows.is_some() && keys.rows.is_none() {
        ("missing_rows", "set `rows`")
    } else if keys.unknown.is_some_and(|it| it != Unknown::Rescue) && keys.schema.is_none() {
        ("unknown", "declare a `schema`")
    } else {
        return Ok(());
    };
    let error = SettingError::new(format!("`{key}` has no effect here"));
    Err(error.help(format!("{remedy}, or remove it")).at(key))
}

fn row_path(text: &str, xml: bool) -> Result<Vec<PathStep>, SettingError> {
    let path = Path::parse(text, xml)?;
    if xml && path.above_row.is_some() {
        return Err(SettingError::new("the path to the rows does not start at the root element")
            .help("write all of it, as in `/Invoice/InvoiceLine`"));
    }
    if path.is_key {
        return Err(SettingError::new("a key cannot be a row").help("remove the `~`"));
    }
    Ok(path.steps)
}

fn schema_settings(value: &Value, schemas: &Schemas) -> Result<SchemaSettings, SettingError> {
    match value {
        Value::String(name) => schemas.get(name).cloned(),
        Value::Object(_) => settings::parse(value),
        _ => Err(SettingError::new("this is neither a schema's name nor a schema")
            .help("write `schema = \"NAME\"` or `schema = { columns = [ … ] }`")),
    }
}

/// A fault in a named schema is shown at the consumer that cannot use it.
fn locate_in_schema(error: SettingError, schema: Option<&Value>) -> SettingError {
    let Some(Value::String(name)) = schema else { return error.at("schema") };
    let message = format!("in schemas.{name}.{}: {}", error.path.join("."), error.message);
    SettingError { path: vec!["schema".to_owned()], message, ..error }
}

fn whole_body_schema(
    declared: Option<SchemaSettings>,
    kind: &Type,
) -> Result<SchemaSettings, SettingError> {
    match declared {
        None => Ok(SchemaSettings { columns: vec![ColumnSettings::new(VALUE, kind, None)] }),
        Some(schema) if schema.columns.len() == 1 => Ok(schema),
        Some(_) => Err(SettingError::new("this format gives one column, the whole body")
            .help("declare exactly one, or change `format`")
            .at("columns")),
    }
}

fn zone(text: &str) -> Result<Zone, SettingError> {
    Zone::parse(text).ok_or_else(|| {
        let known = chrono_tz::TZ_VARIANTS.iter().map(|zone| zone.name());
        let city = format!("/{}", text.to_lowercase().replace(' ', "_"));
        let of_city = known.clone().find(|name| name.to_lowercase().ends_with(&city));
        let example = of_city.or_else(|| settings::nearest(text, known)).unwrap_or("Europe/Berlin");
        SettingError::new(format!("unknown time zone `{text}`"))
            .help(format!("write a name such as `{example}`, or an offset such as `+02:00`"))
            .at("time_zone")
    })
}
