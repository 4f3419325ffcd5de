//! How a body is read in payload mode.

use std::sync::Arc;

use forebay_core::settings::{self, SettingError, Settings};
use forebay_core::text::{self, Encoding, UTF_8, UTF8_MARK};
use serde_json::{Map, Value};

use super::keys::{FormatName, MissingRows, Mode, RowSettings, Tombstones, Unknown};
use crate::csv::{CsvParser, Dialect};
use crate::embedded::Reach;
use crate::envelope::{Part, RESCUED};
use crate::format::{Format, Grammar};
use crate::infer::Syntax;
use crate::json::JsonParser;
use crate::keyed::{Key, Keying};
use crate::registry::{JsonSettings, Language, Registry, Writers};
use crate::schema::{ColumnSettings, Declared, Path, PathStep, SchemaSettings, Schemas};
use crate::shaping::Shaped;
use crate::table::{Route, Rules, VALUE, Zone};
use crate::types::{Field, Type};
use crate::unwrap::{Unwrapper, Wrapper};
use crate::xml::XmlParser;

pub(crate) struct PayloadSpec {
    pub(crate) format: Format,
    pub(crate) wrappers: Vec<Wrapper>,
    pub(super) encoding: &'static Encoding,
    pub(crate) rows: Vec<PathStep>,
    /// Whether `rows` ends in `[*]`, which takes an object as one row. `.*` walks its values.
    pub(crate) ends_in_items: bool,
    pub(crate) declared: Option<Declared>,
    /// The declared columns' paths, by the step of `rows` at which they start.
    pub(crate) routes: Vec<Route>,
    pub(crate) rules: Rules,
    pub(crate) tombstones: Tombstones,
    pub(crate) missing_rows: MissingRows,
    pub(crate) is_keyed: bool,
    /// Whether it takes shaping to tell which rows are deletes, or what their key is.
    pub(crate) has_changes: bool,
}

impl PayloadSpec {
    pub(crate) fn is_debezium(&self) -> bool {
        self.format.is_debezium
    }

    /// The columns that its envelopes offer.
    pub(crate) fn envelope_parts(&self) -> Vec<(&'static str, Part)> {
        let events =
            Part::events().into_iter().filter(|_| self.wrappers.contains(&Wrapper::CloudEvents));
        events.chain(Part::changes().into_iter().filter(|_| self.is_debezium())).collect()
    }

    pub(crate) fn rescued_field(&self) -> Option<Field> {
        let rescues = matches!(self.rules.declared, None | Some(Unknown::Rescue));
        rescues.then(|| Field::new(RESCUED, Type::Json))
    }

    /// With `reads_body`, the body is made text or a column; with `parses`, it is read as documents.
    pub(super) fn unwrapper(
        &self,
        (format, source): (FormatName, &str),
        reads_body: bool,
        parses: bool,
    ) -> Arc<Unwrapper> {
        let needs_mark = (parses && format == FormatName::Xml) || self.encoding != UTF_8;
        Arc::new(Unwrapper {
            wrappers: self.wrappers.clone(),
            format,
            gunzips: reads_body && format != FormatName::Bytes,
            parses,
            is_from_http: source.starts_with("inbox:"),
            encoding: self.encoding,
            text_mark: if needs_mark { UTF8_MARK } else { &[] },
        })
    }

    /// How the documents that shaping leaves become columns. `None` if they have none.
    pub(super) fn shaped(&self, shaped: &Shaped, mode: Mode) -> Result<Option<Self>, SettingError> {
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
            wrappers: self.wrappers.clone(),
            rows: Vec::new(),
            declared,
            routes,
            rules,
            ..*self
        }))
    }

    pub(super) fn new(
        keys: &RowSettings,
        keying: Option<&Keying>,
        table: &Settings,
        schemas: &Schemas,
    ) -> Result<Self, SettingError> {
        let xml = keys.format == FormatName::Xml;
        let whole_body = match keys.format {
            FormatName::String => Some(Type::String),
            FormatName::Bytes => Some(Type::Binary),
            _ => None,
        };
        check_relevance(keys, whole_body.is_some())?;
        let encoding = text::encoding_for(keys.encoding.as_deref())?;
        let rows = row_path(keys.rows.as_deref(), xml).map_err(|error| error.at("rows"))?;
        let in_schema = |error| locate_in_schema(error, keys.schema.as_ref());
        let schema = keys.schema.as_ref().map(|it| schema_settings(it, schemas)).transpose();
        let mut schema = schema.map_err(|error| error.at("schema"))?;
        if let Some(kind) = &whole_body {
            schema = Some(whole_body_schema(schema, kind).map_err(in_schema)?);
        }
        let mut declared = schema.map(Declared::new).transpose().map_err(in_schema)?;
        let routes = match &declared {
            Some(_) if whole_body.is_some() => vec![Route::to_column(0)],
            Some(declared) => declared.routes(&rows, xml).map_err(in_schema)?,
            None => Vec::new(),
        };
        let zone = keys.time_zone.as_deref().map(zone).transpose()?.unwrap_or_default();
        let wrappers =
            Wrapper::list(keys.unwrap.as_ref(), keys.format).map_err(|it| it.at("unwrap"))?;
        let (grammar, registry) = grammar(keys, table, declared.as_ref(), (encoding, &wrappers))?;
        let is_debezium = wrappers.contains(&Wrapper::Debezium);
        let tombstones = tombstones(keys, keying, is_debezium);
        let has_changes = is_debezium
            || tombstones == Tombstones::Delete
            || keying.is_some_and(|it| it.key == Key::Auto || it.delete_when.is_some());
        // A delete has only its key, so shaping sees to `nullable = false`.
        let fields = declared.iter_mut().filter(|_| has_changes).flat_map(|it| &mut it.fields);
        fields.for_each(|it| it.nullable = true);
        let ends_in_items = rows.last() == Some(&PathStep::Any)
            && keys.rows.as_ref().is_some_and(|text| text.ends_with(']'));
        let reach = Arc::new(Reach {
            rows: rows.clone(),
            ends_in_items,
            enters_rows: !xml && !routes.last().is_some_and(Route::takes_bare_value),
            columns: declared.iter().flat_map(|it| it.outer_paths(&rows, xml)).collect(),
        });
        Ok(Self {
            format: Format { grammar, writers: Writers::new(registry), reach, is_debezium },
            wrappers,
            encoding,
            rules: Rules {
                declared: declared.as_ref().map(|_| keys.unknown.unwrap_or_default()),
                syntax: keys.format.syntax(),
                zone,
            },
            tombstones,
            is_keyed: keying.is_some(),
            has_changes,
            missing_rows: keys.missing_rows.unwrap_or_default(),
            ends_in_items,
            rows,
            declared,
            routes,
        })
    }
}

fn tombstones(keys: &RowSettings, keying: Option<&Keying>, is_debezium: bool) -> Tombstones {
    keys.tombstones.unwrap_or(match keying {
        Some(keying) if is_debezium || keying.key == Key::Auto => Tombstones::Delete,
        _ if matches!(keys.format, FormatName::String | FormatName::Bytes) => Tombstones::Row,
        // The message's key may be another than the table's.
        Some(_) if keys.window.is_none() => Tombstones::Reject,
        _ => Tombstones::Skip,
    })
}

fn grammar(
    keys: &RowSettings,
    table: &Settings,
    declared: Option<&Declared>,
    (encoding, wrappers): (&'static Encoding, &[Wrapper]),
) -> Result<(Grammar, Registry), SettingError> {
    let options = |own: &Option<Map<String, Value>>| Settings {
        table: own.clone().unwrap_or_default(),
        base_dir: table.base_dir.clone(),
    };
    let [is_connect, is_debezium] =
        [Wrapper::Connect, Wrapper::Debezium].map(|it| wrappers.contains(&it));
    let alone = |grammar| (grammar, Registry::default());
    Ok(match keys.format {
        FormatName::Json => {
            let options = options(&keys.json);
            let registry =
                options.parse().and_then(|_: JsonSettings| Registry::new(&options, Language::Json));
            let mut registry = registry.map_err(|it| it.at("json"))?;
            registry.reading.is_debezium = is_debezium;
            (Grammar::Json(JsonParser::new(encoding, is_connect)), registry)
        }
        FormatName::String => alone(Grammar::String(encoding)),
        FormatName::Bytes => alone(Grammar::Bytes),
        FormatName::Xml => {
            let configured = keys.encoding.as_ref().map(|_| encoding);
            alone(Grammar::Xml(
                XmlParser::new(&options(&keys.xml), configured).map_err(|it| it.at("xml"))?,
            ))
        }
        FormatName::Csv | FormatName::Tsv => {
            let names = declared.map(Declared::first_keys).unwrap_or_default();
            let is_tsv = keys.format == FormatName::Tsv;
            let dialect =
                Dialect::new(&options(&keys.csv), is_tsv, (names, keys.shaping.masked_keys()));
            alone(Grammar::Csv(CsvParser::new(dialect.map_err(|it| it.at("csv"))?, encoding)))
        }
        FormatName::Avro => {
            // Columns that pick or convert values say nothing of how the record was written.
            let is_plain = |it: &ColumnSettings| it.path.is_none() && it.pattern.is_none();
            let record = declared.filter(|it| {
                keys.rows.is_none() && !is_debezium && it.settings.columns.iter().all(is_plain)
            });
            let parser = crate::avro::parser(
                &options(&keys.avro),
                record.map(|it| &it.fields[..]),
                is_debezium,
            );
            parser.map(|it| (Grammar::Avro(it.0), it.1)).map_err(|it| it.at("avro"))?
        }
        FormatName::Protobuf => {
            let parser = crate::protobuf::parser(&options(&keys.protobuf));
            parser.map(|it| (Grammar::Protobuf(it.0), it.1)).map_err(|it| it.at("protobuf"))?
        }
    })
}

/// Refuses a key that would have no effect.
fn check_relevance(keys: &RowSettings, is_whole_body: bool) -> Result<(), SettingError> {
    let (key, remedy) = if keys.xml.is_some() && keys.format != FormatName::Xml {
        ("xml", "set `format = \"xml\"`")
    } else if keys.json.is_some() && keys.format != FormatName::Json {
        ("json", "set `format = \"json\"`")
    } else if keys.csv.is_some() && !keys.format.is_csv() {
        ("csv", "set `format = \"csv\"`")
    } else if keys.avro.is_some() && keys.format != FormatName::Avro {
        ("avro", "set `format = \"avro\"`")
    } else if keys.protobuf.is_some() && keys.format != FormatName::Protobuf {
        ("protobuf", "set `format = \"protobuf\"`")
    } else if keys.encoding.is_some() && !keys.format.is_text() {
        ("encoding", "set `format` to \"json\", \"xml\", \"csv\" or \"string\"")
    } else if keys.rows.is_some() && is_whole_body {
        ("rows", "set `format` to \"json\", \"xml\", \"avro\" or \"protobuf\"")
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

fn row_path(text: Option<&str>, xml: bool) -> Result<Vec<PathStep>, SettingError> {
    let Some(text) = text else { return Ok(if xml { vec![PathStep::Any] } else { Vec::new() }) };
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
