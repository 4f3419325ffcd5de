//! What tells that two lanes would make the same of a chunk, so that only one need do it.

use std::collections::BTreeMap;

use bytes::Bytes;
use forebay_core::Record;
use forebay_core::settings::Settings;

/// The keys that are known to have no bearing on how a body is read.
const OTHER_KEYS: [&str; 9] =
    ["address", "name", "batch", "table", "partition_by", "where", "mask", "mask_key", "select"];

/// All other settings, as text. It may hold a secret.
pub(crate) fn reading_settings(settings: &Settings) -> String {
    let own = settings.table.iter().filter(|it| !OTHER_KEYS.contains(&it.0.as_str()));
    serde_json::to_string(&BTreeMap::from_iter(own)).expect("it is JSON")
}

/// A chunk's messages, to a lane that reads only their bodies.
#[derive(PartialEq)]
pub(crate) struct Bodies(Vec<(u64, Option<Bytes>)>);

impl Bodies {
    pub(crate) fn of(records: &[Record]) -> Self {
        Self(records.iter().map(|it| (it.seq, it.message.body.clone())).collect())
    }

    pub(crate) fn size_bytes(records: &[Record]) -> usize {
        let size_bytes = |it: &Record| it.message.body.as_ref().map_or(0, Bytes::len);
        records.iter().map(|it| size_of::<(u64, Bytes)>() + size_bytes(it)).sum()
    }
}
