//! The consumers of one `forebay run`.

use std::sync::Arc;

use crate::server::Inbox;

pub struct Node;

impl Node {
    pub fn is_ready(&self) -> bool {
        false
    }

    pub fn status(&self) -> serde_json::Value {
        serde_json::Value::Null
    }

    pub fn inbox(&self, _name: &str) -> Option<Arc<Inbox>> {
        None
    }
}
