//! One `[consumers.NAME]` table.

use std::{sync::Arc, time::Duration};

use forebay_core::connector::NameKind;
use forebay_core::engine::AdminError;
use forebay_core::settings::{self, SettingError, Settings, refuse_unknown_keys};
use forebay_core::text::{Encoding, encoding_for};
use forebay_core::units::ByteSize;
use forebay_core::{DEFAULT_MAX_MESSAGE_BYTES, HeaderFilter, Preprocessor};
use forebay_rows::Mode;
use serde_json::Value;

use super::address::Address;
use super::dead_letters;
use super::document::{Document, under};
use super::key::Key;
use super::keys::{AckWhen, ConsumerKeys, DedupKeys, IntakeKeys, SourceKeys, SpoolKeys};
use super::lane::{Inherited, LaneConfig, PAYLOAD_KEYS, WINDOW_KEYS, is_keyed_key};
use super::trigger::{self, TRIGGER, table_path};
use crate::Failure;

/// The keys that can leave a part of the payload out.
const NARROWING_KEYS: [&str; 3] = ["rows", "schema", "unknown"];
const DEFAULT_SPOOL: ByteSize = ByteSize(10 << 30);
const SMALLEST_SPOOL: ByteSize = ByteSize(1 << 20);

#[derive(Clone)]
pub struct ConsumerConfig {
    pub name: String,
    pub enabled: bool,
    pub from: Address,
    pub source_limits: SourceKeys,
    pub lanes: Vec<LaneConfig>,
    pub dead_letters_to: Option<LaneConfig>,
    pub spool: SpoolKeys,
    pub ack: AckWhen,
    pub dedup: DedupKeys,
    pub watchdog: Option<Duration>,
    pub max_message_bytes: usize,
    pub encoding: &'static Encoding,
    pub engine: Option<String>,
    table: Settings,
    gunzip: bool,
}

impl ConsumerConfig {
    pub(super) fn read(document: &Document, name: &str) -> Result<Self, SettingError> {
        let path = table_path(name);
        let here = |error| under(&path, error);
        let mut table = document.settings(settings::parse(&document.resolved(&path)?)?);
        if name == TRIGGER {
            trigger::as_consumer(&mut table).map_err(here)?;
        }
        let known = refuse_unknown_keys(&table.table, &Key::table("Consumer").names());
        known.map_err(point_to_source).map_err(here)?;
        let mut intake: IntakeKeys = table.parse().map_err(here)?;
        let keys: ConsumerKeys = table.parse().map_err(here)?;
        check_limits(&intake, &keys).map_err(here)?;
        let mut from = Address::read(document, &[&path[..], &["from"]].concat(), &intake.from)?;
        // HTTP does not keep the case of header names, so they are stored in lower case.
        let ignores_header_case = from.built_in_name_kind() == Some(NameKind::Route);
        if ignores_header_case {
            intake.dedup.header = intake.dedup.header.map(|name| name.to_lowercase());
        }
        let inherited =
            Inherited { path: &path, table: &table, batch: keys.batch, ignores_header_case };
        let max_message_bytes = keys.max_message_size.map(|size| size.0 as usize);
        let mut consumer = Self {
            name: name.to_owned(),
            enabled: intake.enabled.unwrap_or(true),
            source_limits: from.take()?,
            from,
            lanes: read_lanes(document, &keys.to, &inherited)?,
            dead_letters_to: dead_letters::read(document, &path, keys.dead_letters_to.as_ref())?,
            table,
            spool: intake.spool,
            ack: keys.ack,
            dedup: intake.dedup,
            watchdog: intake.watchdog.map(|span| span.0),
            max_message_bytes: max_message_bytes.unwrap_or(DEFAULT_MAX_MESSAGE_BYTES),
            encoding: encoding_for(keys.encoding.as_deref()).map_err(here)?,
            engine: keys.engine,
            gunzip: intake.decompress.is_some(),
        };
        consumer.assign_windows().and_then(|()| consumer.check_mode()).map_err(here)?;
        dead_letters::check_masks(&consumer, keys.dead_letters_unmasked).map_err(here)?;
        Ok(consumer)
    }

    /// Its source's, its targets' and that of its dead letters.
    pub fn addresses(&self) -> impl Iterator<Item = &Address> {
        let targets = self.lanes.iter().chain(&self.dead_letters_to).map(|lane| &lane.address);
        targets.chain([&self.from])
    }

    pub fn spool_max_bytes(&self) -> u64 {
        self.spool.max_size.unwrap_or(DEFAULT_SPOOL).0
    }

    /// What a lane does to each message first.
    pub fn preprocessor(&self, lane: &LaneConfig) -> Preprocessor {
        let headers = lane.headers.clone().unwrap_or_else(|| match lane.mode {
            Mode::Payload => HeaderFilter::Matching(Arc::new(|_| false)),
            Mode::Passthrough | Mode::Message => HeaderFilter::All,
        });
        Preprocessor { max_message_bytes: self.max_message_bytes, gunzip: self.gunzip, headers }
    }

    pub fn has_mode(&self, mode: Mode) -> bool {
        self.lanes.iter().any(|lane| lane.mode == mode)
    }

    /// The target with this name, or else the first that takes rows.
    pub fn lane(&self, name: Option<&str>) -> Result<&LaneConfig, Failure> {
        let lanes = &self.lanes;
        let Some(name) = name else {
            let in_mode = |mode| lanes.iter().find(|lane| lane.mode == mode);
            return Ok(in_mode(Mode::Payload).or(in_mode(Mode::Message)).unwrap_or(&lanes[0]));
        };
        let names = || lanes.iter().map(|lane| lane.name.clone()).collect();
        let lane = lanes.iter().find(|lane| lane.name == name);
        lane.ok_or_else(|| AdminError::no_such_lane(name, names()).into())
    }

    fn first_of<'a>(&self, keys: &[&'a str]) -> Option<&'a str> {
        keys.iter().copied().find(|key| self.table.table.contains_key(*key))
    }

    /// The consumer's `watermark` and `window` apply to its targets in payload mode, or else to
    /// those in message mode. A target with either key of its own takes the other from there too.
    fn assign_windows(&mut self) -> Result<(), SettingError> {
        let mode = if self.has_mode(Mode::Payload) { Mode::Payload } else { Mode::Message };
        if let Some(key) = self.first_of(&WINDOW_KEYS).filter(|_| !self.has_mode(mode)) {
            let error = SettingError::new(format!("`{key}` has no output: no target takes rows"));
            return Err(error.help("add mode = \"payload\"").at(key));
        }
        for lane in &mut self.lanes {
            if lane.mode != mode && !WINDOW_KEYS.iter().any(|key| lane.has_own(key)) {
                lane.rows.table.retain(|key, _| !WINDOW_KEYS.contains(&key.as_str()));
            }
        }
        if self.ack == AckWhen::Delivered && self.lanes.iter().any(|lane| lane.has("window")) {
            return Err(SettingError::new("open windows live on this disk, so it has to last")
                .help("remove `ack`, or `window`")
                .at("ack"));
        }
        Ok(())
    }

    /// Whether the consumer has this key of payload mode, and no target takes it from there.
    fn is_unused(&self, key: &str) -> bool {
        let takes_it =
            |lane: &LaneConfig| lane.mode == Mode::Payload && lane.has(key) && !lane.has_own(key);
        self.table.table.contains_key(key) && !self.lanes.iter().any(takes_it)
    }

    /// Refuses chosen columns without a `mode`: whole bodies would expose the fields not chosen.
    fn check_mode(&self) -> Result<(), SettingError> {
        let key = NARROWING_KEYS.into_iter().find(|key| self.is_unused(key));
        let forgotten = self.lanes.iter().find(|lane| !lane.has("mode"));
        let Some((key, lane)) = key.zip(forgotten) else { return Ok(()) };
        let problem = format!("`{key}` has no effect, and `{}` would get whole bodies", lane.name);
        Err(SettingError::new(problem)
            .help("add mode = \"payload\", or mode = \"passthrough\" if whole bodies are meant")
            .at(key))
    }

    /// Refuses a key for keyed targets where none is keyed, since deletes would go unheeded.
    pub fn check_keyed_keys(&self) -> Result<(), SettingError> {
        let found = self.table.table.iter().find(|(key, value)| is_keyed_key(key, value));
        match found.filter(|_| !self.lanes.iter().any(|lane| lane.has("key"))) {
            Some((key, _)) => {
                let error =
                    SettingError::new(format!("`{key}` has no effect: no target has a `key`"));
                Err(self.locate(error.help("give a target a `key`, or remove it").at(key)))
            }
            None => Ok(()),
        }
    }

    /// Names each key that no target uses. They are not refused, since `preview` may use them.
    pub fn warnings(&self) -> impl Iterator<Item = String> {
        let why = match self.has_mode(Mode::Payload) {
            true => "replace it; remove it",
            false => "get whole bodies; add mode = \"payload\"",
        };
        let name = &self.name;
        PAYLOAD_KEYS.into_iter().filter(|key| self.is_unused(key)).map(move |key| {
            format!("`{key}` has no effect in the consumer `{name}`, whose targets all {why}")
        })
    }

    /// Places an error about one of this consumer's keys in the config.
    pub fn locate(&self, error: SettingError) -> SettingError {
        under(&table_path(&self.name), error)
    }
}

fn check_limits(intake: &IntakeKeys, keys: &ConsumerKeys) -> Result<(), SettingError> {
    let refuse = |path: &[&str], problem: &str, remedy: &str| {
        Err(under(path, SettingError::new(problem).help(remedy)))
    };
    let IntakeKeys { dedup, spool, watchdog, .. } = intake;
    if dedup.header.is_some() && dedup.property.is_some() {
        return refuse(&["dedup"], "a message has one id", "keep `header` or `property`");
    }
    if spool.max_size.is_some_and(|size| size < SMALLEST_SPOOL) {
        let remedy = format!("give it at least \"{SMALLEST_SPOOL}\"; a bare number is bytes");
        return refuse(&["spool", "max_size"], "the spool is too small", &remedy);
    }
    if keys.max_message_size.is_some_and(|size| !(1..=1 << 30).contains(&size.0)) {
        let remedy = "write a size from \"1B\" to \"1GiB\"";
        return refuse(&["max_message_size"], "the size is out of range", remedy);
    }
    let spans = [(&["watchdog"][..], *watchdog), (&["dedup", "window"], dedup.window)];
    match spans.iter().find(|(_, span)| span.is_some_and(|span| span.0.is_zero())) {
        Some((path, _)) => refuse(path, "this cannot be 0", "remove it to get the default"),
        None => Ok(()),
    }
}

fn point_to_source(error: SettingError) -> SettingError {
    match &error.path[..] {
        [key] if Key::table("SourceKeys").names().contains(&key.as_str()) => {
            let remedy = format!("it is the source's: from = {{ address = \"…\", {key} = … }}");
            error.help(remedy)
        }
        _ => error,
    }
}

fn read_lanes(
    document: &Document,
    to: &Value,
    consumer: &Inherited,
) -> Result<Vec<LaneConfig>, SettingError> {
    let path = [consumer.path, &["to"]].concat();
    let Some(entries) = to.as_array().filter(|entries| !entries.is_empty()) else {
        let error = SettingError::new("this must list one target or more");
        return Err(under(&path, error.help("write to = [\"changelog:lake\"]")));
    };
    let mut lanes: Vec<LaneConfig> = Vec::new();
    for (index, entry) in entries.iter().enumerate() {
        let address = Address::read(document, &[&path[..], &[&index.to_string()]].concat(), entry)?;
        let lane = LaneConfig::read(address, consumer)?;
        if lane.name.is_empty() || lanes.iter().any(|other| other.name == lane.name) {
            let problem = format!("`{}` cannot tell this target from the others", lane.name);
            let error = SettingError::new(problem).help("give it a `name` of its own");
            return Err(lane.address.locate(error));
        }
        lanes.push(lane);
    }
    Ok(lanes)
}
