//! What a REST catalog answers.

use std::collections::HashMap;

use serde::Deserialize;
use serde_json::value::RawValue;

/// The reply to a load or a commit.
#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(super) struct TableReply {
    pub(super) metadata: Box<RawValue>,
    pub(super) config: Option<HashMap<String, String>>,
    pub(super) storage_credentials: Option<Vec<Vended>>,
}

#[derive(Deserialize)]
pub(super) struct Vended {
    pub(super) prefix: String,
    pub(super) config: HashMap<String, String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct ConfigReply {
    pub(super) defaults: HashMap<String, String>,
    pub(super) overrides: HashMap<String, String>,
}
