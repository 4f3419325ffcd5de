//! A consumer's `avro` table.

use std::path::PathBuf;
use std::sync::Arc;

use forebay_core::access::Access;
use forebay_core::settings::{SettingError, Settings};
use serde_json::Value;

use super::plan::{Plan, Reading};
use super::{AvroParser, GivenSchema, SINGLE_OBJECT_MAGIC, Schemas, columns, schema};
use crate::registry::{Language, Registry, with_registry_keys};
use crate::types::Field;

with_registry_keys! {
    pub struct AvroSettings {
        /// An `.avsc` file: the writer's schema for a bare datum, and the reader's for all others.
        #[schemars(transform = Access::Path)]
        schema_file: Option<PathBuf>,
    }
}

pub fn parser(
    options: &Settings,
    declared: Option<&[Field]>,
    is_debezium: bool,
) -> Result<(AvroParser, Registry), SettingError> {
    let settings: AvroSettings = options.parse()?;
    let (mut registry, mut schemas) = (Registry::new(options, Language::Avro)?, Schemas::default());
    schemas.reading.is_debezium = is_debezium;
    if let Some(path) = &settings.schema_file {
        let path = options.resolve(path);
        let unusable = |why| {
            SettingError::new(format!("{} cannot be used as an Avro schema: {why}", path.display()))
                .at("schema_file")
        };
        let bytes = std::fs::read(&path).map_err(|error| error.to_string());
        let schema = bytes.and_then(|bytes| schema::read_json(&bytes)).map_err(unusable)?;
        let given = given(schema.clone(), "`avro.schema_file`", &schemas.reading);
        schemas.given = Some(given.map_err(unusable)?);
        schemas.reading.reader = Some(schema);
    } else if let (Some(columns), None) = (declared, &settings.registry) {
        let given = given(columns::schema_of(columns), "the consumer's `schema`", &schemas.reading);
        schemas.given = Some(given.map_err(SettingError::new)?);
    }
    registry.reading = schemas.reading.clone();
    registry.has_schema_file = schemas.given.is_some();
    Ok((AvroParser { schemas: Arc::new(schemas), ..AvroParser::default() }, registry))
}

fn given(schema: Value, origin: &'static str, reading: &Reading) -> Result<GivenSchema, String> {
    let plan = Plan::new(vec![schema.clone()], reading)?;
    let single_object_prefix = [SINGLE_OBJECT_MAGIC, &schema::fingerprint(schema)?].concat();
    Ok(GivenSchema { plan, single_object_prefix, origin })
}
