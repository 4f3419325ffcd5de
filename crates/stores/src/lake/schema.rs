//! How a table's columns and a lane's rows are brought to agree.
//!
//! The table's [record](RECORD_PROPERTY) lists the columns that Forebay made. Any other, and any that
//! has been altered since, is a user's, and is never changed except by further fields.

use std::collections::HashSet;
use std::time::Duration;

use forebay_core::Fault;
use forebay_core::document::newer_version;
use forebay_rows::types::{Field, Type};
use forebay_rows::{
    Hold, Role, RowSpec, Shape, StoredSchema, TableLimits, TableSchema, is_reserved,
};
use iceberg::spec::Transform;
use serde::{Deserialize, Serialize};

use super::columns::{Column, Flavor, place_of};
use super::format::{DEFAULT_KEEP, Layout, RECORD_PROPERTY, VERSION_COLUMN};
use super::partition::Partitioning;

const RECORD_VERSION: u32 = 1;
pub(super) const RESCUED: &str = "_rescued";
const PARTITIONED: &str =
    "the table is partitioned by it; correct the sender, or convert the value with `select`";
const USERS: &str =
    "another program made or altered it; change its type in the table, and replay this message";

/// It is a stored format.
#[derive(Serialize, Deserialize)]
struct Record {
    version: u32,
    columns: TableSchema,
}

/// What the config asks of a table.
pub(super) struct Wanted {
    pub(super) label: String,
    pub(super) flavor: Flavor,
    pub(super) spec: RowSpec,
    /// Empty for whatever the table has.
    pub(super) partitioning: Partitioning,
    pub(super) keep_snapshots: Option<Duration>,
    pub(super) keeps_originals: bool,
}

impl Wanted {
    /// The table's columns that Forebay made.
    fn own_columns(&self, layout: &Layout) -> Result<TableSchema, Fault> {
        let text = layout.record.as_deref().unwrap_or_default();
        if let Some(version) = newer_version(text.as_bytes(), RECORD_VERSION) {
            return Err(Fault::halt(format!(
                "`{RECORD_PROPERTY}` of {} has format {version}, from a newer Forebay; upgrade this one",
                self.label
            )));
        }
        let recorded = serde_json::from_str(text).map(|it: Record| it.columns).unwrap_or_default();
        let unaltered = |column: &Column| {
            let shape = recorded.column(&column.name).filter(|it| it.name == column.name)?;
            let is_as_made = Column::of("", &shape.kind()).row_type() == column.row_type();
            let is_constrained =
                column.has(&|it| it.limit.is_some() || (it.is_required && it.name != "key"));
            (is_as_made && !is_constrained).then(|| shape.clone())
        };
        Ok(layout.columns.iter().filter_map(unaltered).collect())
    }

    /// The schema that a batch starts from.
    pub(super) fn adopt(
        &self,
        layout: Option<&Layout>,
        lane: &StoredSchema,
    ) -> Result<TableSchema, Fault> {
        let mut shapes: Vec<_> = match layout {
            Some(layout) => {
                self.check_partitioning(layout)?;
                let own = self.own_columns(layout)?;
                let columns = layout.row_columns().filter(|it| it.name != RESCUED);
                let shape = |it: &Column| {
                    own.column(&it.name).cloned().unwrap_or_else(|| self.users_column(it))
                };
                columns.map(shape).collect()
            }
            None => self.time_columns().iter().map(|it| self.users_column(it)).collect(),
        };
        // Inference gives a field another name where a column that is not the payload's has its own.
        shapes.extend(self.derived_names(layout).into_iter().map(|name| {
            // The version is in the files, and a rewrite gives it this type.
            let kind = if name == VERSION_COLUMN { Type::Binary } else { Type::String };
            let mut shape = Shape::new(&name, &kind);
            shape.role = Role::Other;
            shape
        }));
        let mut schema: TableSchema = shapes.into_iter().collect();
        if let Some(remembered) = lane.table().filter(|_| layout.is_some()) {
            schema.recall(remembered);
        }
        for field in layout.iter().flat_map(|it| &it.partitioning.fields) {
            schema
                .column_mut(&field.source[0])
                .into_iter()
                .for_each(|it| it.hold(&Hold::Frozen(PARTITIONED.into())));
        }
        let partitions = self.partitioning.fields.iter().map(|it| it.source.join("."));
        let scalars = partitions.chain(self.spec.keyed_columns().cloned()).collect();
        schema.limits = TableLimits {
            scalars,
            keeps_originals: self.keeps_originals,
            ..TableLimits::default()
        };
        Ok(schema)
    }

    /// Of the columns that no row fills: the version, and those that hold Delta's partitions.
    fn derived_names(&self, layout: Option<&Layout>) -> Vec<String> {
        let fields = &layout.map_or(&self.partitioning, |it| &it.partitioning).fields;
        let derived = fields.iter().filter(|it| self.flavor != Flavor::Iceberg && !it.is_plain());
        let version = layout.and_then(Layout::version_column).map(|_| VERSION_COLUMN.to_owned());
        derived.map(|it| it.column.clone().unwrap_or_else(|| it.label())).chain(version).collect()
    }

    /// A column of `partition_by` whose type these fields do not show, so that no table can be made.
    pub(super) fn unknown_partition(&self, fields: &[Field]) -> Option<&str> {
        let columns =
            [self.time_columns(), fields.iter().map(|it| Column::of(&it.name, &it.kind)).collect()]
                .concat();
        let sources = self.partitioning.fields.iter().map(|it| &it.source);
        let mut unknown =
            sources.filter(|it| !is_reserved(&it[0]) && Column::at(&columns, it).is_none());
        unknown.next()?.last().map(String::as_str)
    }

    fn users_column(&self, column: &Column) -> Shape {
        let mut shape = Shape::new(&column.name, &column.row_type());
        shape.role = if is_reserved(&column.name) { Role::Other } else { Role::Unbound };
        // Only inference fits each value to its column. Types that are given must fit as a whole.
        let fits_values = self.spec.is_inferred() && !self.spec.is_reshaped();
        shape.hold(&if fits_values { Hold::UserMade } else { Hold::Frozen(USERS.into()) });
        shape
    }

    /// Inference leaves a time as text, so a new table gets `timestamp` for what `day()` reads.
    fn time_columns(&self) -> Vec<Column> {
        let spec = &self.spec;
        if !spec.is_inferred() || spec.is_reshaped() || spec.has_types() {
            return Vec::new();
        }
        let mut seen = HashSet::new();
        let fields =
            self.partitioning.fields.iter().filter(|it| it.is_of_time() && it.source.len() == 1);
        let names = fields
            .map(|it| &it.source[0])
            .filter(|it| !is_reserved(it) && seen.insert(it.to_lowercase()));
        names.map(|name| Column::of(name, &Type::Timestamp)).collect()
    }

    fn check_partitioning(&self, layout: &Layout) -> Result<(), Fault> {
        let [wanted, own] = [&self.partitioning, &layout.partitioning].map(Partitioning::entries);
        if wanted.is_empty() || wanted.join("\n").to_lowercase() == own.join("\n").to_lowercase() {
            return Ok(());
        }
        Err(Fault::halt(format!(
            "{} is partitioned by {own:?}, and `partition_by` says {wanted:?}; remove that key to \
             follow the table, or deliver to a new one",
            self.label
        )))
    }

    /// A new table for rows with these fields.
    pub(super) fn first_layout(
        &self,
        needed: &TableSchema,
        fields: &[Field],
    ) -> Result<Layout, Fault> {
        let (mut columns, mut partitioning) = (self.time_columns(), self.partitioning.clone());
        let mut users: Vec<_> = columns.iter().map(|it| it.name.clone()).collect();
        users.extend(self.derived_names(None));
        columns.retain(|own| fields.iter().all(|it| it.name != own.name));
        columns.splice(0..0, fields.iter().map(|it| Column::of(&it.name, &it.kind)));
        if let Some((field, kind)) = partitioning.misfit(&columns) {
            let why = match kind {
                Some(kind) => format!(
                    "that column is {}; give it another type with `schema` or `select`",
                    kind.brief()
                ),
                None => "the rows lack that column; add it with `metadata`".to_owned(),
            };
            return Err(Fault::halt(format!(
                "{} cannot be partitioned by `{field}`, since {why}, or change `partition_by`",
                self.label
            )));
        }
        for field in partitioning.fields.iter_mut().filter(|_| self.flavor != Flavor::Iceberg) {
            let source = Column::at(&columns, &field.source).expect("it was checked");
            if field.is_plain() {
                field.column = Some(source.name.clone());
                continue;
            }
            let (name, kind) =
                (field.label(), field.value_type(&source.row_type()).expect("it was checked"));
            if place_of(&columns, &name).is_some() {
                return Err(self.name_taken(&name));
            }
            columns.push(Column::of(&name, &kind));
            field.column = Some(name);
        }
        let mut last_id = 0;
        Column::identify(&mut columns, self.flavor, &[], &mut last_id);
        Ok(Layout {
            table_id: uuid::Uuid::new_v4().to_string(),
            flavor: self.flavor,
            columns,
            last_id,
            partitioning,
            reserved_names: Vec::new(),
            record: Some(record(needed, |name| !users.iter().any(|it| it == name))),
            key: None,
            forbids_deletes: None,
            keep_snapshots: self.keep_snapshots.unwrap_or(DEFAULT_KEEP),
        })
    }

    /// What a table must become for rows with these fields, and the columns whose types change.
    pub(super) fn next_layout(
        &self,
        base: &Layout,
        needed: &TableSchema,
        fields: &[Field],
    ) -> Result<(Layout, Vec<String>), Fault> {
        let (mut layout, own, mut retyped) = (base.clone(), self.own_columns(base)?, Vec::new());
        for Field { name, kind, .. } in fields {
            let Some(place) = place_of(&base.columns, name) else {
                layout.columns.push(Column::of(name, kind));
                continue;
            };
            let column = &mut layout.columns[place];
            if base.partitioning.derives(&column.name) {
                return Err(self.name_taken(name));
            }
            let mut live =
                base.partitioning.fields.iter().filter(|it| it.transform != Transform::Void);
            let is_source = live.any(|it| it.source[0] == column.name);
            let may_change = own.column(name).is_some() && !is_source;
            match (column.take(kind, may_change), may_change) {
                (false, _) => {}
                (true, true) => retyped.push(column.name.clone()),
                (true, false) => {
                    let why = if is_source {
                        "a table is never partitioned anew"
                    } else {
                        "another program made or altered it"
                    };
                    return Err(Fault::halt(format!(
                        "column `{name}` of {} is {}, the rows have {}, and {why}; give the rows that \
                         type with `schema` or `select`",
                        self.label,
                        column.row_type().brief(),
                        kind.brief()
                    )));
                }
            }
        }
        Column::identify(
            &mut layout.columns,
            base.flavor,
            &base.reserved_names,
            &mut layout.last_id,
        );
        let is_ours =
            |name: &str| own.column(name).is_some() || place_of(&base.columns, name).is_none();
        let has_own = needed.columns().iter().any(|it| is_ours(&it.name));
        layout.record = has_own.then(|| record(needed, is_ours)).or(layout.record);
        layout.keep_snapshots = self.keep_snapshots.unwrap_or(base.keep_snapshots);
        Ok((layout, retyped))
    }

    fn name_taken(&self, name: &str) -> Fault {
        Fault::halt(format!(
            "the rows have `{name}`, and {} needs that name for a partition; rename it with `select`",
            self.label
        ))
    }
}

fn record(needed: &TableSchema, is_ours: impl Fn(&str) -> bool) -> String {
    let columns: TableSchema =
        needed.columns().iter().filter(|it| is_ours(&it.name)).cloned().collect();
    serde_json::to_string(&Record { version: RECORD_VERSION, columns: columns.bare() })
        .expect("a schema is plain data")
}
