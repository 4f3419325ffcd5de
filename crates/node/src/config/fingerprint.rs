//! Numbers by which a reload tells what has changed, and nodes that they differ.

use std::hash::{DefaultHasher, Hash, Hasher};

use serde_json::Value;

use super::{Config, ConsumerConfig, Key, LaneConfig, table_path};

impl Config {
    /// Changes with anything that the consumer is made from, the values of references included.
    /// Another build may give another number.
    pub fn fingerprint(&self, consumer: &ConsumerConfig) -> u64 {
        let resolved = |path: &[&str]| self.document.resolved(path).unwrap_or_default();
        let mut table = resolved(&table_path(&consumer.name));
        let write_out_schema = |table: &mut Value| {
            if let Some(name) = table["schema"].as_str() {
                table["schema"] = resolved(&["schemas", name]);
            }
        };
        write_out_schema(&mut table);
        let targets = table.get_mut("to").and_then(Value::as_array_mut);
        targets.into_iter().flatten().for_each(write_out_schema);
        let mut hasher = DefaultHasher::new();
        self.hash(&Key::table("Consumer"), &table, &mut hasher);
        for name in consumer.addresses().map(|address| &address.prefix).chain(&consumer.engine) {
            self.hash(&self.connection_key(name), &resolved(&["connections", name]), &mut hasher);
        }
        hasher.finish()
    }

    /// The same on every node whose lane makes the same rows. It covers no secret, since it is
    /// stored in the target.
    pub fn row_digest(&self, lane: &LaneConfig) -> u32 {
        let mut keys = lane.row_settings().table;
        keys.retain(|key, _| {
            !["mask_key", "avro", "protobuf", "json", "registry"].contains(&key.as_str())
        });
        if let Some(name) = lane.schema_name() {
            keys["schema"] = self.document.resolved(&["schemas", name]).unwrap_or_default();
        }
        let mut keys = Value::from(keys);
        keys.sort_all_objects();
        crc32fast::hash(keys.to_string().as_bytes())
    }

    /// Changes with the keys of `[server]` that are read only at the start.
    pub fn server_fingerprint(&self) -> u64 {
        let mut table = self.document.resolved(&["server"]).unwrap_or_default();
        if let Some(table) = table.as_object_mut() {
            table.shift_remove("files_root");
        }
        table.sort_all_objects();
        let mut hasher = DefaultHasher::new();
        self.hash(&Key::table("Server"), &table, &mut hasher);
        hasher.finish()
    }

    /// Adds a table, and the size and time of each certificate, key and schema file that it names.
    fn hash(&self, key: &Key, table: &Value, hasher: &mut DefaultHasher) {
        // As text, since the order of keys may decide that of columns.
        table.to_string().hash(hasher);
        for (_, path) in key.files(table) {
            let file = std::fs::metadata(self.document.base_dir().join(path)).ok();
            file.map(|file| (file.len(), file.modified().ok())).hash(hasher);
        }
    }
}
