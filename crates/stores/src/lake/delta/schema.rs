//! A Delta table's protocol and schema, as its log spells them.

use std::collections::BTreeSet;

use forebay_rows::parse_type;
use forebay_rows::types::Type;
use iceberg::spec::Transform;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::lake::columns::{Column, Flavor, Kind, Limit};
use crate::lake::format::{DEFAULT_KEEP, KEY_PROPERTY, Layout, RECORD_PROPERTY};
use crate::lake::partition::{PartitionField, Partitioning};

const ID: &str = "delta.columnMapping.id";
const STORED_NAME: &str = "delta.columnMapping.physicalName";
const LAST_ID: &str = "delta.columnMapping.maxColumnId";
/// On a column that only holds a partition's value, its entry of `partition_by`.
const PARTITION_NOTE: &str = "forebay.partition";
const NTZ: &str = "timestampNtz";
const VECTORS: &str = "deletionVectors";
const ENABLE_VECTORS: &str = "delta.enableDeletionVectors";

/// What each writer version before 7 adds.
const LEGACY_FEATURES: [(i32, &str); 7] = [
    (2, "appendOnly"),
    (2, "invariants"),
    (3, "checkConstraints"),
    (4, "changeDataFeed"),
    (4, "generatedColumns"),
    (5, "columnMapping"),
    (6, "identityColumns"),
];
/// We honour these, or they ask nothing of us, or they are refused where they are used.
const OTHER_FEATURES: [&str; 10] = [
    "allowColumnDefaults",
    "clustering",
    VECTORS,
    "domainMetadata",
    NTZ,
    "typeWidening",
    "typeWidening-preview",
    "v2Checkpoint",
    "vacuumProtocolCheck",
    "variantType",
];
/// The start of a key in a column's metadata, and what it makes of the column.
const REFUSED_NOTES: [(&str, &str); 4] = [
    ("delta.invariants", "an invariant on"),
    ("delta.generationExpression", "the generated column"),
    ("delta.identity.", "the identity column"),
    ("CURRENT_DEFAULT", "a default value for"),
];

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Protocol {
    min_reader_version: i32,
    min_writer_version: i32,
    #[serde(skip_serializing_if = "Option::is_none")]
    reader_features: Option<BTreeSet<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    writer_features: Option<BTreeSet<String>>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Metadata {
    id: String,
    schema_string: String,
    partition_columns: Vec<String>,
    configuration: Map<String, Value>,
    #[serde(flatten)]
    others: Map<String, Value>,
}

impl Protocol {
    /// What every reader takes.
    pub(super) const OLDEST: Self = Self {
        min_reader_version: 1,
        min_writer_version: 2,
        reader_features: None,
        writer_features: None,
    };

    /// The error is what the table has.
    pub(super) fn check(&self) -> Result<(), String> {
        if self.min_writer_version > 7 {
            return Err(format!("the writer version {}", self.min_writer_version));
        }
        let is_known = |name: &&String| {
            OTHER_FEATURES.contains(&name.as_str())
                || LEGACY_FEATURES.iter().any(|it| it.1 == *name)
        };
        let unknown = self.writer_features.iter().flatten().find(|it| !is_known(it));
        unknown.map_or(Ok(()), |name| Err(format!("the feature `{name}`")))
    }

    /// The same, with what this layout needs.
    pub(super) fn for_layout(&self, layout: &Layout) -> Self {
        let is_local_time = |it: &Column| it.kind == Kind::Scalar(Type::TimestampNtz);
        let has_local_time = layout.columns.iter().any(|it| it.has(&is_local_time));
        let needed = [(NTZ, has_local_time), (VECTORS, layout.key.is_some())];
        needed.iter().filter(|it| it.1).fold(self.clone(), |protocol, it| protocol.with(it.0))
    }

    fn with(&self, feature: &str) -> Self {
        let implied = LEGACY_FEATURES
            .iter()
            .filter(|it| it.0 <= self.min_writer_version)
            .map(|it| it.1.to_owned());
        let mut writers = self.writer_features.clone().unwrap_or_else(|| implied.collect());
        let implied = (self.min_reader_version == 2).then(|| "columnMapping".to_owned());
        let mut readers =
            self.reader_features.clone().unwrap_or_else(|| implied.into_iter().collect());
        writers.insert(feature.to_owned());
        readers.insert(feature.to_owned());
        Self {
            min_reader_version: 3,
            min_writer_version: 7,
            reader_features: Some(readers),
            writer_features: Some(writers),
        }
    }
}

impl Metadata {
    pub(super) fn new(layout: &Layout, created_ms: i64) -> Self {
        let others = [
            ("format", json!({"provider": "parquet", "options": {}})),
            ("createdTime", json!(created_ms)),
        ];
        let mut empty = Self {
            id: layout.table_id.clone(),
            schema_string: String::new(),
            partition_columns: layout
                .partitioning
                .fields
                .iter()
                .filter_map(|it| it.column.clone())
                .collect(),
            configuration: Map::new(),
            others: others.into_iter().map(|(key, value)| (key.to_owned(), value)).collect(),
        };
        empty.change(None, layout);
        empty
    }

    pub(super) fn change(&mut self, base: Option<&Layout>, layout: &Layout) {
        let mut columns = layout.columns.clone();
        for column in columns.iter_mut().filter(|it| layout.partitioning.derives(&it.name)) {
            let field = layout.partitioning.field_of(&column.name).expect("it is derived");
            column.notes.insert(PARTITION_NOTE.into(), field.to_string().into());
        }
        self.schema_string = struct_of(&columns).to_string();
        let mut set =
            |key: &str, value: String| self.configuration.insert(key.to_owned(), value.into());
        layout.record.iter().for_each(|it| _ = set(RECORD_PROPERTY, it.clone()));
        if let Some(key) =
            layout.key.as_ref().filter(|it| base.is_none_or(|base| base.key.as_ref() != Some(it)))
        {
            set(KEY_PROPERTY, json!(key).to_string());
            set(ENABLE_VECTORS, "true".to_owned());
        }
        if layout.flavor == Flavor::MappedDelta {
            set(LAST_ID, layout.last_id.to_string());
        }
        if base.is_none_or(|it| it.keep_snapshots != layout.keep_snapshots) {
            for key in ["delta.deletedFileRetentionDuration", "delta.logRetentionDuration"] {
                set(key, format!("interval {} seconds", layout.keep_snapshots.as_secs()));
            }
        }
    }

    /// The error is what the table has that we cannot honour.
    pub(super) fn layout(&self, keep: Option<std::time::Duration>) -> Result<Layout, String> {
        let property = |key: &str| self.configuration.get(key).and_then(Value::as_str);
        if let Some(name) =
            self.configuration.keys().find_map(|it| it.strip_prefix("delta.constraints."))
        {
            return Err(format!("the constraint `{name}`"));
        }
        let is_mapped = property("delta.columnMapping.mode").is_some_and(|it| it != "none");
        let schema: Value =
            serde_json::from_str(&self.schema_string).map_err(|_| "a damaged schema")?;
        let columns = fields_of(&schema, is_mapped)?;
        let partition_field = |name: &String| {
            let column =
                Column::at(&columns, std::slice::from_ref(name)).ok_or("a damaged schema")?;
            let noted = column
                .notes
                .get(PARTITION_NOTE)
                .and_then(|it| PartitionField::parse(it.as_str()?).ok());
            let plain = PartitionField {
                source: vec![column.name.clone()],
                transform: Transform::Identity,
                column: None,
            };
            Ok::<_, String>(PartitionField {
                column: Some(column.name.clone()),
                ..noted.unwrap_or(plain)
            })
        };
        let fields =
            self.partition_columns.iter().map(partition_field).collect::<Result<_, _>>()?;
        let partitioning = Partitioning { spec_id: 0, fields };
        if let Some((field, _)) = partitioning.misfit(&columns) {
            return Err(format!("the partition `{field}`"));
        }
        let key = property(KEY_PROPERTY).and_then(|it| serde_json::from_str(it).ok());
        let switch = |key: &str| property(key).map(|it| it.eq_ignore_ascii_case("true"));
        let forbids_deletes = if switch("delta.appendOnly") == Some(true) {
            Some("`delta.appendOnly` on; turn it off")
        } else if !switch(ENABLE_VECTORS).unwrap_or(key.is_none()) {
            Some("`delta.enableDeletionVectors` off; turn it on")
        } else {
            None
        };
        Ok(Layout {
            table_id: self.id.clone(),
            flavor: if is_mapped { Flavor::MappedDelta } else { Flavor::Delta },
            columns,
            last_id: property(LAST_ID).and_then(|it| it.parse().ok()).unwrap_or(0),
            partitioning,
            reserved_names: Vec::new(),
            record: property(RECORD_PROPERTY).map(str::to_owned),
            key,
            forbids_deletes,
            keep_snapshots: keep.unwrap_or(DEFAULT_KEEP),
        })
    }
}

fn fields_of(schema: &Value, is_mapped: bool) -> Result<Vec<Column>, String> {
    let field = |field: &Value| {
        let name = field["name"].as_str().unwrap_or_default();
        let mut column = column_of((name, name), &field["type"], &field["nullable"], is_mapped)?;
        column.notes = field["metadata"].as_object().cloned().unwrap_or_default();
        let is_used = |start: &str| column.notes.keys().any(|it| it.starts_with(start));
        if let Some((_, what)) = REFUSED_NOTES.iter().find(|it| is_used(it.0)) {
            return Err(format!("{what} `{name}`"));
        }
        let text = |key: &str| column.notes.get(key).and_then(Value::as_str);
        if let Some(bounded) = text("__CHAR_VARCHAR_TYPE_STRING") {
            let length = bounded
                .trim_start_matches("var")
                .strip_prefix("char(")
                .and_then(|it| it.strip_suffix(')')?.parse().ok());
            column.limit = Some(Limit::Characters(
                length.ok_or_else(|| format!("the type {bounded} in `{name}`"))?,
            ));
        }
        if is_mapped {
            column.stored_name = text(STORED_NAME).unwrap_or(name).to_owned();
            column.id = column.notes.get(ID).and_then(Value::as_i64).map(|it| it as i32);
        }
        Ok(column)
    };
    schema["fields"].as_array().into_iter().flatten().map(field).collect()
}

/// `field` is the nearest name that a user would know.
fn column_of(
    (name, field): (&str, &str),
    kind: &Value,
    is_nullable: &Value,
    is_mapped: bool,
) -> Result<Column, String> {
    let part = |name, key: &str, is_nullable: &str| {
        column_of((name, field), &kind[key], &kind[is_nullable], is_mapped)
    };
    let unknown = || format!("the type {kind} in `{field}`");
    let (own, limit) = match kind.as_str().or(kind["type"].as_str()).unwrap_or_default() {
        "struct" => (Kind::Struct(fields_of(kind, is_mapped)?), None),
        "array" => (Kind::Array(Box::new(part("element", "elementType", "containsNull")?)), None),
        "map" if kind["keyType"] == "string" => (
            Kind::Map(Box::new([
                Column::map_key(),
                part("value", "valueType", "valueContainsNull")?,
            ])),
            None,
        ),
        "byte" => (Kind::Scalar(Type::Int), Some(Limit::Bits(8))),
        "short" => (Kind::Scalar(Type::Int), Some(Limit::Bits(16))),
        "integer" => (Kind::Scalar(Type::Int), None),
        "long" => (Kind::Scalar(Type::BigInt), None),
        "map" | "json" => return Err(unknown()),
        other => (Kind::Scalar(parse_type(other).map_err(|_| unknown())?), None),
    };
    Ok(Column { is_required: is_nullable == false, limit, ..Column::new(name, own) })
}

fn struct_of(columns: &[Column]) -> Value {
    let field = |column: &Column| {
        let mut notes = column.notes.clone();
        if let Some(id) = column.id {
            notes.extend([
                (ID.to_owned(), id.into()),
                (STORED_NAME.to_owned(), column.stored_name.clone().into()),
            ]);
        }
        json!({"name": column.name, "type": type_of(column), "nullable": !column.is_required, "metadata": notes})
    };
    json!({"type": "struct", "fields": columns.iter().map(field).collect::<Value>()})
}

fn type_of(column: &Column) -> Value {
    match (&column.kind, column.limit) {
        (_, Some(Limit::Bits(8))) => "byte".into(),
        (_, Some(Limit::Bits(_))) => "short".into(),
        (Kind::Scalar(Type::Int), _) => "integer".into(),
        (Kind::Scalar(Type::BigInt), _) => "long".into(),
        (Kind::Scalar(other), _) => other.to_string().into(),
        (Kind::Array(item), _) => {
            json!({"type": "array", "elementType": type_of(item), "containsNull": !item.is_required})
        }
        (Kind::Map(pair), _) => {
            json!({"type": "map", "keyType": "string", "valueType": type_of(&pair[1]), "valueContainsNull": !pair[1].is_required})
        }
        (Kind::Struct(fields), _) => struct_of(fields),
    }
}
