//! An Iceberg table's schema, partitions and properties, to and from our layout.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use forebay_core::Fault;
use forebay_rows::types::Type as RowType;
use iceberg::spec::{
    ListType, MapType, NestedField, NestedFieldRef, PrimitiveType, Schema, StructType,
    TableMetadata, Transform, Type,
};
use serde_json::{Value, json};

use crate::lake::columns::{Column, Flavor, Kind};
use crate::lake::format::{DEFAULT_KEEP, KEY_PROPERTY, Layout, RECORD_PROPERTY};
use crate::lake::partition::{PartitionField, Partitioning};
use crate::lake::statistics::primitive_type;

const KEEP_PROPERTY: &str = "history.expire.max-snapshot-age-ms";
/// Starts the comment of a column that could not have its field's name. It is a stored format.
const FILLED_FROM: &str = "Forebay fills it from the field ";
const FIRST_PARTITION_ID: i32 = 1000;

pub(super) fn invalid(error: iceberg::Error) -> Fault {
    Fault::halt(format!("cannot read or write a table's metadata: {error}"))
}

/// The error is what the table has that we cannot honour.
pub(super) fn layout_of(metadata: &TableMetadata) -> Result<Layout, String> {
    let property = |key: &str| metadata.properties().get(key);
    if property("encryption.key-id").is_some() {
        return Err("encrypted files".into());
    }
    let columns = columns_of(metadata.current_schema().as_struct())?;
    let spec = metadata.default_partition_spec();
    let field = |it: &iceberg::spec::PartitionField| {
        let source = path_to(&columns, it.source_id)
            .ok_or_else(|| format!("the partition `{}`", it.name))?;
        Ok::<_, String>(PartitionField { source, transform: it.transform, column: None })
    };
    let partitioning = Partitioning {
        spec_id: spec.spec_id(),
        fields: spec.fields().iter().map(field).collect::<Result<_, _>>()?,
    };
    if let Some((field, _)) = partitioning.misfit(&columns) {
        return Err(format!("the partition `{field}`"));
    }
    Ok(Layout {
        table_id: metadata.uuid().to_string(),
        flavor: Flavor::Iceberg,
        columns,
        last_id: metadata.last_column_id(),
        partitioning,
        reserved_names: spec.fields().iter().map(|it| it.name.clone()).collect(),
        record: property(RECORD_PROPERTY).cloned(),
        key: property(KEY_PROPERTY).and_then(|it| serde_json::from_str(it).ok()),
        forbids_deletes: None,
        keep_snapshots: property(KEEP_PROPERTY)
            .and_then(|it| it.parse().ok())
            .map_or(DEFAULT_KEEP, Duration::from_millis),
    })
}

fn path_to(columns: &[Column], id: i32) -> Option<Vec<String>> {
    columns.iter().find_map(|column| {
        let rest = match &column.kind {
            _ if column.id == Some(id) => Vec::new(),
            Kind::Struct(fields) => path_to(fields, id)?,
            _ => return None,
        };
        Some([vec![column.name.clone()], rest].concat())
    })
}

fn columns_of(fields: &StructType) -> Result<Vec<Column>, String> {
    fields.fields().iter().map(|it| column_of(it, &it.name)).collect()
}

/// `name` is the nearest that a user would know.
fn column_of(field: &NestedField, name: &str) -> Result<Column, String> {
    let unknown = || format!("the type {} in `{name}`", field.field_type);
    let kind = match &*field.field_type {
        Type::Struct(fields) => Kind::Struct(columns_of(fields)?),
        Type::List(list) => Kind::Array(Box::new(column_of(&list.element_field, name)?)),
        Type::Map(map) if *map.key_field.field_type == Type::Primitive(PrimitiveType::String) => {
            Kind::Map(Box::new([
                column_of(&map.key_field, name)?,
                column_of(&map.value_field, name)?,
            ]))
        }
        Type::Primitive(kind) => Kind::Scalar(match *kind {
            PrimitiveType::Boolean => RowType::Boolean,
            PrimitiveType::Int => RowType::Int,
            PrimitiveType::Long => RowType::BigInt,
            PrimitiveType::Float => RowType::Float,
            PrimitiveType::Double => RowType::Double,
            PrimitiveType::Decimal { precision, scale } => {
                RowType::Decimal { precision: precision as u8, scale: scale as u8 }
            }
            PrimitiveType::String => RowType::String,
            PrimitiveType::Binary => RowType::Binary,
            PrimitiveType::Date => RowType::Date,
            PrimitiveType::Timestamptz => RowType::Timestamp,
            PrimitiveType::Timestamp => RowType::TimestampNtz,
            _ => return Err(unknown()),
        }),
        Type::Map(_) => return Err(format!("a map whose keys are not strings in `{name}`")),
        Type::Variant(_) => return Err(unknown()),
    };
    let source = field.doc.as_ref().and_then(|it| it.strip_prefix(FILLED_FROM));
    let doc = field.doc.iter().filter(|_| source.is_none());
    Ok(Column {
        stored_name: field.name.clone(),
        id: Some(field.id),
        is_required: field.required,
        notes: doc.map(|it| ("doc".to_owned(), it.clone().into())).collect(),
        ..Column::new(source.unwrap_or(&field.name), kind)
    })
}

fn field_of(column: &Column) -> NestedFieldRef {
    let kind = match &column.kind {
        Kind::Scalar(kind) => Type::Primitive(primitive_type(kind).expect("it has no parts")),
        Kind::Array(item) => Type::List(ListType::new(field_of(item))),
        Kind::Map(pair) => Type::Map(MapType::new(field_of(&pair[0]), field_of(&pair[1]))),
        Kind::Struct(fields) => {
            Type::Struct(StructType::new(fields.iter().map(field_of).collect()))
        }
    };
    let field = NestedField::new(
        column.id.expect("it has been identified"),
        &column.stored_name,
        kind,
        column.is_required,
    );
    let doc = match column.name == column.stored_name {
        true => column.notes.get("doc").and_then(Value::as_str).map(str::to_owned),
        false => Some(format!("{FILLED_FROM}{}", column.name)),
    };
    Arc::new(NestedField { doc, ..field })
}

pub(super) fn schema_of(columns: &[Column], id: i32, key_ids: Vec<i32>) -> Result<Schema, Fault> {
    let builder = Schema::builder().with_fields(columns.iter().map(field_of));
    builder.with_schema_id(id).with_identifier_field_ids(key_ids).build().map_err(invalid)
}

/// Those in which `layout` differs from `base`.
pub(super) fn properties(base: Option<&Layout>, layout: &Layout) -> HashMap<String, String> {
    let mut properties: HashMap<_, _> =
        layout.record.iter().map(|it| (RECORD_PROPERTY.to_owned(), it.clone())).collect();
    properties.extend(layout.key.iter().map(|it| (KEY_PROPERTY.to_owned(), json!(it).to_string())));
    if base.is_none_or(|it| it.keep_snapshots != layout.keep_snapshots) {
        properties.insert(KEEP_PROPERTY.to_owned(), layout.keep_snapshots.as_millis().to_string());
    }
    properties
}

/// The request that makes a table.
pub(super) fn creation(name: &str, layout: &Layout) -> Result<Value, Fault> {
    let partition = |(field, id): (&PartitionField, i32)| {
        let source = Column::at(&layout.columns, &field.source).and_then(|it| it.id);
        // Only the partition that is a column's own value may have that column's name.
        let mut name = field.label();
        let is_own = field.transform == Transform::Identity;
        while layout.columns.iter().any(|it| it.stored_name == name && !(is_own && it.id == source))
        {
            name.push('_');
        }
        json!({"source-id": source, "field-id": id, "name": name, "transform": field.transform})
    };
    let partitions: Value =
        layout.partitioning.fields.iter().zip(FIRST_PARTITION_ID..).map(partition).collect();
    let mut properties = properties(None, layout);
    for (key, value) in
        [("format-version", "2"), ("write.metadata.delete-after-commit.enabled", "true")]
    {
        properties.insert(key.to_owned(), value.to_owned());
    }
    Ok(json!({
        "name": name,
        "schema": schema_of(&layout.columns, 0, Vec::new())?,
        "partition-spec": {"spec-id": 0, "fields": partitions},
        "properties": properties,
    }))
}
