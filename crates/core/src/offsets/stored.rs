//! What a target stores. It is JSON, and a stored format.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::ranges::Ranges;
use crate::document::newer_version;
use crate::{Fault, SpoolId, Timestamp};

const VERSION: u32 = 1;

/// The source offsets that one table or change log has. The default has none.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Offsets {
    version: u32,
    /// By the lane's name, since two lanes may each put their own rows of a message into one table.
    pub(super) lanes: BTreeMap<String, StoredLane>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct StoredLane {
    /// Who committed last, when, and the digest of the settings that made its rows.
    pub(super) spool: SpoolId,
    pub(super) at: Timestamp,
    pub(super) settings: u32,
    pub(super) partitions: Ranges,
}

impl Default for Offsets {
    fn default() -> Self {
        Self { version: VERSION, lanes: BTreeMap::new() }
    }
}

impl Offsets {
    /// Reads what [`to_text`](Self::to_text) wrote. `place` is for errors.
    pub fn parse(text: &str, place: &str) -> Result<Self, Fault> {
        if let Some(version) = newer_version(text.as_bytes(), VERSION) {
            return Err(Fault::halt(format!(
                "the offsets in {place} have version {version}, of a newer Forebay; upgrade this node"
            )));
        }
        serde_json::from_str(text).map_err(|error| {
            Fault::halt(format!(
                "the offsets in {place} cannot be read ({error}); restore or remove them"
            ))
        })
    }

    pub fn to_text(&self) -> String {
        serde_json::to_string(self).expect("text and numbers are JSON")
    }
}
