//! What a consumer's keys say about its rows. Everything is checked here, before any message.

mod changes;
mod keys;
mod payload;

use std::sync::Arc;

use forebay_core::settings::{SettingError, Settings};
use forebay_core::text::Encoding;
use forebay_core::{Batch, Chunks, MessageForm, Passthrough, SchemaRevisions};

pub(crate) use self::keys::{FormatName, Metadata, MissingRows, Tombstones, Unknown};
pub use self::keys::{Mode, RowSettings};
pub(crate) use self::payload::PayloadSpec;
use crate::StoredSchema;
use crate::advice::Advice;
use crate::csv::Dialect;
use crate::debezium::Fact;
use crate::envelope::Part;
use crate::format::{Format, Grammar};
use crate::infer::{Role, Shape};
use crate::keyed::{Key, KeyedKeys, Keying};
use crate::pipeline::{Pipeline, Stage, StageKind};
use crate::schema::{Admit, Conflict, Declared, SchemaSettings, Schemas, TableSchema};
use crate::shaping::{Filtered, Route, Router, Shaping, ShapingKeys};
use crate::sharing::reading_settings;
use crate::types::{Field, Type};
use crate::unwrap::{Unwrapper, Wrapper};
use crate::window::{WindowStage, Windowing};

/// How one lane's messages become rows. Clones share everything.
#[derive(Clone, derive_more::Debug)]
#[debug("RowSpec({:?})", self.mode())]
pub struct RowSpec {
    pub(crate) decoding: Arc<Spec>,
    /// The route whose rows it gives, of a target that has many.
    pub(crate) route: Option<Route>,
    before_window: Vec<Arc<dyn Stage>>,
    /// There is one even without a `watermark`, since a removed one may have left state behind.
    window: Arc<WindowStage>,
}

pub(crate) struct Spec {
    pub(crate) mode: Mode,
    /// The columns that come from the message and not from inside its body.
    pub(crate) parts: Vec<(Field, Part)>,
    pub(crate) source: String,
    /// `None` if messages are taken as they came.
    unwrapper: Option<Arc<Unwrapper>>,
    pub(crate) encoding: &'static Encoding,
    /// The payload's columns, as they are after any shaping.
    pub(crate) payload: Option<Arc<PayloadSpec>>,
    pub(crate) shaping: Option<Arc<Shaping>>,
    pub(crate) keying: Option<Keying>,
    pub(crate) properties: Vec<String>,
    pub(crate) has_row_path: bool,
    /// Whether that path ends as one to the row in a Debezium event does.
    pub(crate) reads_after: bool,
    /// Whether messages may be a change log's rows, which bring their types.
    pub(crate) reads_types: bool,
    pub(crate) advice: Advice,
    /// Equal for lanes that read a body alike, before any shaping.
    pub(crate) reading_settings: String,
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
        table.parse::<KeyedKeys>()?;
        let keys: RowSettings = table.parse()?;
        let keying = Keying::new(&keys.keyed)?;
        // Checked in every mode, since another target of the consumer may come to use them.
        let is_payload = keys.mode == Mode::Payload;
        let body_keying = keying.as_ref().filter(|_| is_payload);
        let payload = Arc::new(PayloadSpec::new(&keys, body_keying, table, schemas)?);
        changes::check(&keys, keying.as_ref(), &payload)?;
        let mut decoding = Spec::new(&keys, keys.mode, keying.clone(), &payload, source);
        decoding.reading_settings = reading_settings(table);
        decoding.check_part_names()?;
        if is_payload && payload.has_changes
            || !(keys.shaping.is_empty() && route_columns.is_empty())
        {
            let unshaped = Spec::new(&keys, Mode::Payload, body_keying.cloned(), &payload, source);
            let unshaped = Self::new(unshaped, None);
            let (own, zone) = ((keys.mode, &decoding.parts[..]), payload.rules.zone.to_string());
            let (shaping, shaped) =
                Shaping::new(&keys.shaping, own, unshaped, route_columns, &zone)?;
            decoding.payload = payload.shaped(&shaped, keys.mode)?.map(Arc::new);
            if keys.mode == Mode::Passthrough {
                decoding.unwrapper = Some(payload.unwrapper(
                    (keys.format, source),
                    shaping.payload().is_some(),
                    true,
                ));
            }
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
        spec.check_stages()?;
        changes::check_columns(&spec)?;
        Ok(spec)
    }

    fn new(decoding: Spec, windowing: Option<Windowing>) -> Self {
        let (decoding, window) = (Arc::new(decoding), WindowStage::new(windowing));
        Self { decoding, route: None, before_window: Vec::new(), window }
    }

    /// Only the rows of one route.
    #[must_use]
    pub fn for_route(&self, route: &Route) -> Self {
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
    fn check_stages(&self) -> Result<(), SettingError> {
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
            Some(name) if !self.has_types() => {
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
        self.decoding.reads_types || payload.is_some_and(|it| it.format.has_types())
    }

    /// Whether a broker that keeps schemas may have those of its messages.
    pub fn takes_revisions(&self) -> bool {
        self.decoding
            .format()
            .is_some_and(|it| matches!(it.grammar, Grammar::Avro(_) | Grammar::Protobuf(_)))
    }

    /// Checks that its schema registry, if it has one, answers and takes the login.
    pub async fn test_registry(&self) -> Result<(), forebay_core::Fault> {
        match self.decoding.format() {
            Some(format) => format.writers.registry.test().await,
            None => Ok(()),
        }
    }

    pub fn use_revisions(&self, revisions: Arc<dyn SchemaRevisions>) {
        self.decoding.format().map(|it| it.writers.registry.revisions.set(revisions));
    }

    /// How files are cut into rows, if bodies are CSV with no envelope.
    pub fn csv_dialect(&self) -> Option<Arc<Dialect>> {
        self.decoding.unwrapper.as_ref().filter(|it| it.wrappers.is_empty())?;
        if let Grammar::Csv(csv) = &self.decoding.format()?.grammar {
            Some(csv.dialect.clone())
        } else {
            None
        }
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

    /// Set for a keyed target, whose rows all have their [`changes`](crate::Rows::changes).
    pub fn key(&self) -> Option<&Key> {
        self.decoding.keying.as_ref().map(|it| &it.key)
    }

    /// Those that `key` and `version` name.
    pub fn keyed_columns(&self) -> impl Iterator<Item = &String> {
        self.decoding.keying.iter().flat_map(|it| it.key.columns().iter().chain(&it.version))
    }

    pub fn mode(&self) -> Mode {
        self.decoding.mode
    }

    /// A body that is read as `text`, whatever `encoding` or an XML declaration says.
    pub fn body_of(&self, text: &str) -> Vec<u8> {
        let mark = self.decoding.unwrapper.as_ref().map(|it| it.text_mark);
        [mark.unwrap_or_default(), text.as_bytes()].concat()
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
    fn new(
        keys: &RowSettings,
        mode: Mode,
        keying: Option<Keying>,
        payload: &Arc<PayloadSpec>,
        source: &str,
    ) -> Self {
        // A keyed table is to equal its source, so it gets nothing more unless that is asked for.
        let is_given = |(name, part): &(&str, Part)| match (part, &keying) {
            (Part::Change(_), Some(keying)) => keying.names(name),
            (Part::Change(fact), None) => matches!(fact, Fact::Op | Fact::ChangedAt),
            _ => true,
        };
        let parts = match mode {
            Mode::Passthrough => Part::passthrough(),
            Mode::Message => Part::message(keys.format == FormatName::Bytes, &keys.metadata),
            Mode::Payload => Part::beside_payload(
                &keys.metadata,
                !keys.headers.is_empty(),
                !keys.properties.is_empty(),
                payload.envelope_parts().into_iter().filter(is_given),
            ),
        };
        Self {
            mode,
            parts,
            source: source.to_owned(),
            unwrapper: (mode != Mode::Passthrough)
                .then(|| payload.unwrapper((keys.format, source), true, mode == Mode::Payload)),
            encoding: payload.encoding,
            payload: (mode == Mode::Payload).then(|| payload.clone()),
            shaping: None,
            keying,
            properties: if keys.properties.is_empty() {
                vec!["*".to_owned()]
            } else {
                keys.properties.clone()
            },
            has_row_path: keys.rows.is_some(),
            reads_after: keys.rows.as_ref().is_some_and(|it| it.ends_with("after")),
            reads_types: false,
            advice: Advice::default(),
            reading_settings: String::new(),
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

    /// The same messages, out of their envelopes. A passthrough target gets them back as they came.
    pub(crate) fn opened(&self, chunks: Chunks) -> Chunks {
        match self.unwrapper.clone() {
            Some(it) if self.mode == Mode::Passthrough => chunks.opened_by(it).keeping_originals(),
            Some(it) => chunks.opened_by(it),
            None => chunks,
        }
    }

    /// How bodies are parsed, if they are.
    fn format(&self) -> Option<&Format> {
        let payload = self.shaping.as_ref().map_or(self.payload.as_deref(), |it| it.payload());
        payload.map(|it| &it.format)
    }

    /// Whether making rows takes more of a message than its body, such as any of its headers.
    pub(crate) fn reads_whole(&self) -> bool {
        let has_events = |it: &Unwrapper| it.wrappers.contains(&Wrapper::CloudEvents);
        self.keying.is_some()
            || self.format().is_some_and(Format::reads_whole)
            || self.unwrapper.as_deref().is_some_and(has_events)
    }

    /// Whether a column or an expression of payload mode has the message's key.
    pub(crate) fn reads_keys(&self) -> bool {
        let is_named = self.shaping.as_ref().is_some_and(|it| it.reads(Part::KeyText));
        self.mode != Mode::Message
            && (is_named || self.parts.iter().any(|it| it.1 == Part::KeyText))
    }

    fn declared(&self) -> Option<&Declared> {
        self.payload.as_ref()?.declared.as_ref()
    }

    pub(crate) fn part_fields(&self) -> Vec<Field> {
        self.parts.iter().map(|(field, _)| field.clone()).collect()
    }
}
