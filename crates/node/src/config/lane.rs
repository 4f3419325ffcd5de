//! One entry of a consumer's `to`. A key that shapes rows may stand here, where it replaces the
//! consumer's.

use std::{num::NonZeroU64, sync::Arc};

use forebay_core::settings::{self, SettingError, Settings};
use forebay_core::{BatchPolicy, HeaderFilter};
use forebay_jobs::JobCallKeys;
use forebay_rows::Mode;
use globset::{GlobBuilder, GlobSetBuilder};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::address::Address;
use super::document::under;
use super::key::Key;
use super::keys::{BatchKeys, TargetKeys};

/// The keys that have an effect only in payload mode.
pub(super) const PAYLOAD_KEYS: [&str; 9] =
    ["rows", "missing_rows", "schema", "unknown", "json", "xml", "csv", "avro", "protobuf"];
const SHAPING_KEYS: [&str; 3] = ["where", "mask", "select"];
/// The keys of a keyed target. The others have an effect only beside the first.
const KEYED_KEYS: [&str; 4] = ["key", "version", "delete_when", "partial"];
pub(super) const WINDOW_KEYS: [&str; 2] = ["window", "watermark"];

#[derive(Clone)]
pub struct LaneConfig {
    pub name: String,
    pub address: Address,
    pub mode: Mode,
    pub batch: Option<BatchPolicy>,
    pub max_routes: Option<usize>,
    pub run_job: Option<JobCallKeys>,
    /// The keys that shape its rows: its own, and those that it takes from the consumer.
    pub(super) rows: Settings,
    /// The fields that the consumer masks, and that its own `mask` leaves in clear.
    pub unmasked: Vec<String>,
    own_keys: Vec<String>,
    consumer_path: Vec<String>,
    pub(super) headers: Option<HeaderFilter>,
}

/// What a target takes from its consumer.
pub(super) struct Inherited<'a> {
    pub path: &'a [&'a str],
    pub table: &'a Settings,
    pub batch: Option<BatchKeys>,
    pub ignores_header_case: bool,
}

impl LaneConfig {
    pub(super) fn read(mut address: Address, consumer: &Inherited) -> Result<Self, SettingError> {
        let TargetKeys { name, batch, max_routes, run_job } = address.take()?;
        if address.options.table.contains_key("encoding") {
            let error = SettingError::new("all targets get the same bytes, in one encoding");
            return Err(address.locate(error.help("move it to the consumer").at("encoding")));
        }
        let row_keys = Key::table("RowSettings").names();
        let (own, mut rows) = (address.take_keys(&row_keys), consumer.table.clone());
        // The consumer's paths and columns are for its own format.
        let format = rows.table.get("format").cloned().unwrap_or("json".into());
        let has_other_format = own.get("format").is_some_and(|own| *own != format);
        let is_binary = own
            .get("format")
            .is_some_and(|own| own == "bytes" || own == "avro" || own == "protobuf");
        rows.table.retain(|key, _| {
            (row_keys.contains(&key.as_str()) || key == "encoding" && !is_binary)
                && !(has_other_format && PAYLOAD_KEYS.contains(&key.as_str()))
        });
        let key = own.get("key").or(rows.table.get("key"));
        if key.is_none_or(|it| it.as_array().is_some_and(Vec::is_empty)) {
            rows.table.retain(|key, value| !is_keyed_key(key, value));
        }
        let own_keys = own.keys().cloned().collect();
        let masked = rows.table.get("mask").and_then(Value::as_object).into_iter().flatten();
        let is_left_out =
            |field: &String| own.get("mask").is_some_and(|it| it.get(field).is_none());
        let unmasked = masked.map(|(field, _)| field.clone()).filter(is_left_out).collect();
        rows.table.extend(own);
        let mut lane = Self {
            name: name.unwrap_or_else(|| address.shown.clone()),
            address,
            mode: Mode::default(),
            batch: batch.or(consumer.batch).map(policy),
            max_routes: max_routes.map(usize::from),
            run_job,
            unmasked,
            rows,
            own_keys,
            consumer_path: consumer.path.iter().map(ToString::to_string).collect(),
            headers: None,
        };
        lane.mode = lane.row_key("mode")?.unwrap_or_default();
        if let Some(globs) = lane.row_key::<Vec<String>>("headers")? {
            let filter = header_filter(&globs, consumer.ignores_header_case);
            lane.headers = Some(filter.map_err(|error| lane.locate(error.at("headers")))?);
        }
        lane.check_own_keys().map(|()| lane)
    }

    fn row_key<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>, SettingError> {
        let value = self.rows.table.get(key).unwrap_or(&Value::Null);
        settings::parse(value).map_err(|error| self.locate(error.at(key)))
    }

    /// Refuses a key that its mode ignores, since the target would get fields that were not chosen.
    fn check_own_keys(&self) -> Result<(), SettingError> {
        let is_unused = |key: &&String| {
            PAYLOAD_KEYS.contains(&key.as_str()) && self.mode != Mode::Payload
                || WINDOW_KEYS.contains(&key.as_str()) && self.mode == Mode::Passthrough
        };
        let Some(key) = self.own_keys.iter().find(is_unused) else { return Ok(()) };
        let problem = format!("`{key}` has no effect, and `{}` would get whole bodies", self.name);
        let error = SettingError::new(problem).help("add mode = \"payload\" to this target");
        Err(self.locate(error.at(key)))
    }

    /// Whether its rows are shaped by this key, its own or the consumer's.
    pub fn has(&self, key: &str) -> bool {
        self.rows.table.contains_key(key)
    }

    pub fn format(&self) -> &str {
        self.rows.table.get("format").and_then(Value::as_str).unwrap_or("json")
    }

    pub fn shapes_rows(&self) -> bool {
        SHAPING_KEYS.iter().any(|key| self.has(key))
    }

    pub fn has_own(&self, key: &str) -> bool {
        self.own_keys.iter().any(|own| own == key)
    }

    /// The table from which its decoder reads its keys.
    pub fn row_settings(&self) -> Settings {
        let mut settings = self.rows.clone();
        settings.table.insert("mode".into(), self.mode.into_str().into());
        settings
    }

    /// The same target with its rows as they are read, in payload mode and without these keys.
    #[must_use]
    pub fn unshaped(&self, without: &[&str]) -> Self {
        let (mut lane, keys) = (
            Self { mode: Mode::Payload, ..self.clone() },
            [without, &SHAPING_KEYS, &WINDOW_KEYS].concat(),
        );
        lane.rows
            .table
            .retain(|key, value| !(keys.contains(&key.as_str()) || is_keyed_key(key, value)));
        lane.address.name = lane.address.name.replace(['{', '}'], "");
        lane.max_routes = None;
        lane
    }

    /// The name of its schema under `[schemas]`, if it uses one.
    pub fn schema_name(&self) -> Option<&str> {
        self.rows.table.get("schema")?.as_str()
    }

    /// The table in which a key that shapes its rows is written: its own, or the consumer's.
    pub fn table_of(&self, key: &str) -> &[String] {
        if self.has_own(key) { &self.address.path } else { &self.consumer_path }
    }

    /// Places an error about a key that shapes its rows in the config.
    pub fn locate(&self, error: SettingError) -> SettingError {
        if error.path.first().is_some_and(|key| key == "address") {
            return self.address.locate(SettingError { path: Vec::new(), ..error });
        }
        under(self.table_of(error.path.first().map_or("", String::as_str)), error)
    }
}

/// Whether only a keyed target takes this from its consumer.
pub(super) fn is_keyed_key(key: &str, value: &Value) -> bool {
    KEYED_KEYS.contains(&key) || key == "tombstones" && value == "delete"
}

/// A limit that is not given does not apply, so `ttl` alone delivers at that interval.
fn policy(keys: BatchKeys) -> BatchPolicy {
    BatchPolicy {
        messages: keys.messages.map_or(u64::MAX, NonZeroU64::get),
        bytes: keys.bytes.map_or(u64::MAX, |size| size.0.max(1)),
        ttl: keys.ttl.0,
    }
}

fn header_filter(globs: &[String], ignore_case: bool) -> Result<HeaderFilter, SettingError> {
    let invalid = |error: globset::Error| {
        SettingError::new(error.to_string()).help("write a header's name, or a glob such as x-*")
    };
    let mut set = GlobSetBuilder::new();
    for (index, glob) in globs.iter().enumerate() {
        let glob = GlobBuilder::new(glob).case_insensitive(ignore_case).build();
        set.add(glob.map_err(|error| invalid(error).at(index))?);
    }
    let set = set.build().map_err(invalid)?;
    Ok(HeaderFilter::Matching(Arc::new(move |name| set.is_match(name))))
}
