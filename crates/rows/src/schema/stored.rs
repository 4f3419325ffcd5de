//! What a lane remembers of its columns. Its bytes are a stored format.
//!
//! For a target that owns its schema this is only a memory of it, with the counts of its values.

use std::collections::BTreeMap;

use forebay_core::document::newer_version;
use forebay_core::{Fault, Mark};
use serde::{Deserialize, Serialize};

use super::{ColumnSettings, ROOT, SchemaSettings, TableSchema};
use crate::Route;
use crate::envelope::is_envelope_column;
use crate::infer::{Role, Shape};
use crate::keyed::Lineage;
use crate::types::Field;

const VERSION: u32 = 2;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct StoredSchema {
    version: u32,
    /// Whether `columns` went to a change log, a table or Spark, which keep their types.
    table: bool,
    /// The decoder's columns.
    pub columns: TableSchema,
    /// The target's columns, where a stage such as a window makes others of the decoder's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    output: Option<TableSchema>,
    #[serde(default, skip_serializing_if = "Lineage::is_empty")]
    pub(crate) lineage: Lineage,
    /// In place of all that, for an address with `{columns}`: each route, by its name.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub routes: BTreeMap<String, RouteState>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct RouteState {
    pub route: Route,
    /// The last batch that had a message for it.
    pub mark: Mark,
    /// A stored schema as text, since most batches do not read it.
    pub schema: String,
}

#[derive(Deserialize)]
struct FirstVersion {
    #[serde(default)]
    table: bool,
    #[serde(default)]
    columns: Vec<Field>,
    #[serde(default)]
    parents: Vec<Field>,
    /// Columns and fields that only other modes and earlier schemas had.
    #[serde(default)]
    earlier: Vec<Field>,
}

impl From<FirstVersion> for StoredSchema {
    fn from(FirstVersion { table, columns, parents, earlier }: FirstVersion) -> Self {
        let shape = |field: &Field, role| Shape { role, ..Shape::of_field(field) };
        let own = columns.iter().map(|field| shape(field, Role::Own));
        let mut columns: TableSchema =
            own.chain(parents.iter().map(|it| shape(it, Role::Outer))).collect();
        let earlier = earlier.iter().map(|field| match field {
            _ if is_envelope_column(field) => {
                Shape { is_declared: true, ..shape(field, Role::Other) }
            }
            _ if field.key().starts_with(ROOT) => shape(field, Role::Outer),
            _ => shape(field, Role::Own),
        });
        columns.join(&earlier.collect(), false);
        Self { version: 1, table, columns, ..Self::default() }
    }
}

impl StoredSchema {
    pub(crate) fn new(table: bool, columns: TableSchema, output: Option<TableSchema>) -> Self {
        Self { version: VERSION, table, columns, output, ..Self::default() }
    }

    pub fn of_routes(routes: BTreeMap<String, RouteState>) -> Self {
        Self { routes, ..Self::default() }
    }

    /// Reads a lane's state. An empty one has no columns.
    pub fn read(state: &[u8]) -> Result<Self, Fault> {
        if state.is_empty() {
            return Ok(Self::default());
        }
        // Every batch reads this, so only a state that is in doubt is parsed again.
        let why = match serde_json::from_slice::<Self>(state) {
            Ok(stored) if stored.version == VERSION => return Ok(stored),
            parsed => parsed.err().map(|why| why.to_string()).unwrap_or_default(),
        };
        if let Some(newer) = newer_version(state, VERSION) {
            return Err(Fault::halt(format!(
                "the lane's stored schema has version {newer}, and this Forebay reads up to \
                 {VERSION}; upgrade Forebay"
            )));
        }
        let first = serde_json::from_slice::<FirstVersion>(state).ok();
        let first = first.filter(|_| newer_version(state, 1).is_none()).map(Self::from);
        first.ok_or_else(|| Fault::halt(format!("the lane's stored schema cannot be read: {why}")))
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let stored = Self { version: VERSION, ..self.clone() };
        serde_json::to_vec(&stored).expect("a schema is plain data")
    }

    /// Whether a release stored it that kept no schema in its targets.
    pub fn is_first_version(&self) -> bool {
        self.version == 1
    }

    /// The columns that the lane's change log or table had after its last batch.
    pub fn table(&self) -> Option<&TableSchema> {
        self.output.as_ref().or(self.table.then_some(&self.columns))
    }

    pub fn table_mut(&mut self) -> Option<&mut TableSchema> {
        self.output.as_mut().or(self.table.then_some(&mut self.columns))
    }

    /// The payload's columns as a schema that could be declared; `None` if there are none.
    pub(crate) fn to_settings(&self, xml: bool) -> Option<SchemaSettings> {
        let of_role = |role| self.columns.columns().iter().filter(move |it| it.role == role);
        let columns = of_role(Role::Own).chain(of_role(Role::Outer));
        let columns: Vec<_> = columns.map(|it| ColumnSettings::of_inferred(it, xml)).collect();
        (!columns.is_empty()).then_some(SchemaSettings { columns })
    }
}
