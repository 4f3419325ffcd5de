//! The JSON Schema of the whole config. The reference and the manager's forms are read from it.

use std::sync::LazyLock;

use forebay_rows::{RowSettings, SchemaSettings};
use schemars::generate::SchemaSettings as Dialect;
use schemars::transform::RecursiveTransform;
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde_json::{Map, Value, json};

use super::keys::{self, BUILT_IN_ENDS, Ends, Key};
use super::server::ServerKeys;
use crate::wiring;

/// Draft 7, which TOML editors know best. Any string may be a reference.
pub fn json_schema() -> Value {
    let mut schema = PLAIN.clone();
    allow_references(&mut schema);
    let of_kind =
        |kind: &str| json!({"required": [kind], "properties": {kind: {"type": "string"}}});
    schema["definitions"]["Reference"] = json!({
        "description": "Stands for a string: an environment variable, a file's content, or a secret that the manager stored.",
        "type": "object",
        "maxProperties": 1,
        "anyOf": (["env", "file", "secret"].map(of_kind)),
    });
    schema
}

/// The schema as if there were no references.
static PLAIN: LazyLock<Value> = LazyLock::new(plain);

fn plain() -> Value {
    let dialect = Dialect::draft07().with_transform(RecursiveTransform(without_null));
    let mut generator = dialect.into_generator();
    let mut own = Map::new();
    let mut connections = Vec::new();
    for Ends { kind, .. } in connection_ends() {
        let mut schema =
            wiring::connection_schema(kind, &mut generator).map_or(json!({}), Value::from);
        schema["properties"]["type"] = json!({"const": kind});
        own.insert(format!("connection.{kind}"), schema);
        let is_kind = json!({"required": ["type"], "properties": {"type": {"const": kind}}});
        connections.push(json!({"if": is_kind, "then": named(&format!("connection.{kind}"))}));
    }
    let kinds = json!({"type": {"enum": wiring::connection_kinds()}});
    own.insert(
        "Connection".into(),
        json!({"type": "object", "required": ["type"], "properties": kinds, "allOf": connections}),
    );
    own.extend(consumer_definitions(&mut generator));
    own.insert("Server".into(), ServerKeys::json_schema(&mut generator).into());
    own.insert("Schema".into(), SchemaSettings::json_schema(&mut generator).into());
    own.insert("Trigger".into(), table(&[keys::LISTENER, keys::TRIGGER].concat()));
    own.insert("ResultTopic".into(), table(keys::RESULT_TOPIC));
    own.insert("Project".into(), table(keys::PROJECT));
    generator.definitions_mut().extend(own);

    let mut root = table(keys::TOP);
    let by_name = |name| json!({"type": "object", "additionalProperties": named(name)});
    for (key, schema) in [
        ("server", named("Server")),
        ("connections", by_name("Connection")),
        ("consumers", by_name("Consumer")),
        ("schemas", by_name("Schema")),
        ("trigger", named("Trigger")),
        ("projects", json!({"type": "array", "items": named("Project")})),
    ] {
        root["properties"][key] = schema;
    }
    root["$schema"] = "http://json-schema.org/draft-07/schema#".into();
    root["title"] = "forebay.toml".into();
    root["definitions"] = generator.take_definitions(true).into();
    root
}

fn consumer_definitions(generator: &mut SchemaGenerator) -> Map<String, Value> {
    let mut consumer = table(&[keys::LISTENER, keys::CONSUMER].concat());
    let rows = Value::from(RowSettings::json_schema(generator));
    for (key, schema) in rows["properties"].as_object().into_iter().flatten() {
        if consumer["properties"].get(key).is_none() {
            consumer["properties"][key] = schema.clone();
        }
    }
    // Which options apply depends on a connection's type, which a schema cannot look up.
    let address = |every: &[Key], side: fn(&Ends) -> Option<&'static [Key]>| {
        let all = connection_ends().map(|it| side(&it)).chain(BUILT_IN_ENDS.iter().map(side));
        let options = all.flatten().flatten().map(|(key, kind, meaning)| {
            (if key.contains('.') { *key } else { key.trim_end_matches('!') }, *kind, *meaning)
        });
        let own = [("address!", "string", "`CONNECTION:NAME`, or a built-in prefix and a name.")];
        let keys: Vec<Key> = own.into_iter().chain(every.iter().copied()).chain(options).collect();
        json!({"anyOf": [{"type": "string"}, table(&keys)]})
    };
    let definitions = [
        ("Consumer", consumer),
        ("Batch", table(keys::BATCH)),
        ("Source", address(keys::EVERY_SOURCE, |it| it.source)),
        ("Target", address(&[keys::EVERY_TARGET, keys::ENGINE_TARGET].concat(), |it| it.target)),
        ("Targets", json!({"type": "array", "minItems": 1, "items": named("Target")})),
        ("SchemaChoice", json!({"anyOf": [{"type": "string"}, named("Schema")]})),
    ];
    definitions.into_iter().map(|(name, schema)| (name.to_owned(), schema)).collect()
}

pub fn connection_ends() -> impl Iterator<Item = Ends> {
    wiring::connection_kinds().into_iter().map(keys::ends_of_connection)
}

fn named(definition: &str) -> Value {
    json!({"$ref": format!("#/definitions/{definition}")})
}

fn table(keys: &[Key]) -> Value {
    let mut root = json!({"type": "object", "additionalProperties": false, "properties": {}});
    for (written, kind, meaning) in keys {
        let path = written.trim_end_matches('!');
        let (parent, key) = match path.split_once('.') {
            Some((outer, key)) => (&mut root["properties"][outer], key),
            None => (&mut root, path),
        };
        parent["additionalProperties"] = false.into();
        parent["properties"][key] = match *kind {
            "list" => json!({"type": "array", "items": {"type": "string"}}),
            "map" => json!({"type": "object", "additionalProperties": {"type": "string"}}),
            "duration" => json!({"allOf": [named("Duration")]}),
            "size" => json!({"allOf": [named("Size")]}),
            kind if kind.starts_with('#') => json!({"allOf": [named(&kind[1..])]}),
            kind if kind.contains('|') => {
                json!({"type": "string", "enum": kind.split_terminator('|').collect::<Vec<_>>()})
            }
            kind => json!({"type": kind}),
        };
        parent["properties"][key]["description"] = (*meaning).into();
        if written.ends_with('!') {
            let others = parent["required"].as_array().into_iter().flatten().cloned();
            parent["required"] = others.chain([key.into()]).collect();
        }
    }
    root
}

/// TOML has no null.
fn without_null(schema: &mut Schema) {
    schema.as_object_mut().into_iter().for_each(|it| it.retain(|_, value| !value.is_null()));
    if let Some(Value::Array(types)) = schema.get_mut("type") {
        types.retain(|it| it != "null");
        if let [only] = &types[..] {
            let only = only.clone();
            schema.insert("type".into(), only);
        }
    }
    if let Some(Value::Array(choices)) = schema.get_mut("anyOf") {
        choices.retain(|it| it["type"] != "null");
    }
}

fn allow_references(schema: &mut Value) {
    let is_text = |it: &Value| {
        it == "string" || it.as_array().is_some_and(|it| it.contains(&"string".into()))
    };
    match schema {
        Value::Object(own) if own.get("type").is_some_and(is_text) => {
            let description = own.shift_remove("description");
            *schema = json!({"anyOf": [schema.take(), named("Reference")]});
            description.into_iter().for_each(|it| schema["description"] = it);
        }
        Value::Object(own) => own.values_mut().for_each(allow_references),
        Value::Array(items) => items.iter_mut().for_each(allow_references),
        _ => {}
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Text,
    Duration,
    Size,
    Integer,
    Boolean,
    Choice,
    List,
    Map,
    /// Its fields follow.
    Table,
    /// What the description says.
    Other,
}

/// One key of a table, or of a table within it.
pub struct Field {
    pub path: Vec<String>,
    pub kind: Kind,
    /// Within its own table.
    pub is_required: bool,
    pub description: String,
    pub choices: Vec<String>,
}

/// The fields of one of the schema's definitions.
pub fn fields_of(definition: &str) -> Vec<Field> {
    fields(&PLAIN["definitions"][definition], &[])
}

pub fn fields_of_keys(keys: &[Key]) -> Vec<Field> {
    fields(&table(keys), &[])
}

fn fields(table: &Value, outer: &[String]) -> Vec<Field> {
    let mut all = Vec::new();
    for (key, written) in table["properties"].as_object().into_iter().flatten() {
        let (name, schema) = definition(written);
        let choices = choices(schema);
        let kind = match (name, schema["type"].as_str()) {
            _ if schema.get("const").is_some() => continue,
            _ if !choices.is_empty() => Kind::Choice,
            ("Duration", _) => Kind::Duration,
            ("Size", _) => Kind::Size,
            (_, Some("string")) => Kind::Text,
            (_, Some("integer")) => Kind::Integer,
            (_, Some("boolean")) => Kind::Boolean,
            (_, Some("array")) => Kind::List,
            (_, Some("object")) if schema.get("properties").is_some() => Kind::Table,
            (_, Some("object")) => Kind::Map,
            _ => Kind::Other,
        };
        let description = written["description"].as_str().or(schema["description"].as_str());
        let path = [outer, std::slice::from_ref(key)].concat();
        let inner = fields(schema, &path);
        all.push(Field {
            path,
            kind,
            is_required: table["required"]
                .as_array()
                .is_some_and(|it| it.iter().any(|it| it == key)),
            description: description.unwrap_or("").replace('\n', " "),
            choices,
        });
        all.extend(inner);
    }
    all
}

/// What a schema stands for, and the name of that definition if it is one.
fn definition(schema: &Value) -> (&str, &Value) {
    let only = |key: &str| schema[key].as_array().filter(|it| it.len() == 1).map(|it| &it[0]);
    match (
        schema["$ref"].as_str().and_then(|it| it.rsplit('/').next()),
        only("allOf").or(only("anyOf")),
    ) {
        (Some(name), _) => (name, &PLAIN["definitions"][name]),
        (None, Some(only)) => definition(only),
        (None, None) => ("", schema),
    }
}

fn choices(schema: &Value) -> Vec<String> {
    let words = schema["enum"].as_array().into_iter().flatten().chain(schema.get("const"));
    let described = schema["oneOf"].as_array().into_iter().flatten().flat_map(choices);
    words.filter_map(Value::as_str).map(String::from).chain(described).collect()
}
