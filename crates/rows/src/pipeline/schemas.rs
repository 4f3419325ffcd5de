//! Which schema a batch starts from, and what it leaves to its target and its lane.

use arrow_array::RecordBatch;
use arrow_schema::Schema;
use forebay_core::{Batch, Fault};

use crate::decoder::{Decoder, Options};
use crate::envelope::{Part, RESCUED};
use crate::infer::{Role, Shape};
use crate::schema::Admit;
use crate::types::Type;
use crate::{Recast, RowSpec, StoredSchema, TableSchema};

const PINNED: &str = "Spark has been given the column with that type; declare a `schema` that \
                      reads the value under a new name, or add another target";

pub(super) struct BatchSchemas {
    /// What the decoder starts from.
    input: TableSchema,
    /// The target's schema as it was found, and as the rows need it.
    table: Option<(TableSchema, TableSchema)>,
    is_inferred: bool,
    is_reshaped: bool,
    is_pinned: bool,
    /// Brings columns whose types are given to the target's, where those are wider.
    recast: Option<Recast>,
}

impl BatchSchemas {
    pub(super) fn open(
        spec: &RowSpec,
        batch: &Batch,
        table: Option<TableSchema>,
        &Options { is_reshaped, is_pinned, .. }: &Options,
    ) -> Result<Self, Fault> {
        if let Some(table) = &table {
            spec.check_against(table).map_err(|it| Fault::halt(it.to_string()))?;
        }
        let input = match &table {
            Some(table) if !is_reshaped => table.clone(),
            _ if is_pinned => {
                let mut pinned = StoredSchema::read(batch.state())?.columns;
                pinned.freeze(PINNED);
                pinned
            }
            _ => spec.columns_in(&StoredSchema::read(batch.state())?),
        };
        let (table, is_inferred) = (table.map(|it| (it.clone(), it)), spec.is_inferred());
        Ok(Self { input, table, is_inferred, is_reshaped, is_pinned, recast: None })
    }

    pub(super) fn decoder_schema(&self) -> TableSchema {
        self.input.clone()
    }

    pub(super) fn table(&self) -> Option<&TableSchema> {
        self.table.as_ref().map(|(_, needed)| needed)
    }

    /// Finds what the target needs for rows of this schema.
    pub(super) fn start(&mut self, decoder: &Decoder, rows: &Schema) -> Result<(), Fault> {
        let Some((found, needed)) = &mut self.table else { return Ok(()) };
        if self.is_reshaped {
            let fields = rows.fields().iter().filter(|it| it.name() != RESCUED);
            let shapes =
                fields.filter_map(|it| Some(Shape::new(it.name(), &Type::from_arrow(it)?)));
            let how = if self.is_inferred { Admit::Inferred } else { Admit::Declared };
            *needed = found.clone();
            let admitted =
                needed.admit(shapes.map(|it| Shape { role: Role::Other, ..it }), how, false);
            admitted.map_err(|it| Fault::halt(it.to_string()))?;
        } else {
            *needed = decoder.schema();
        }
        let is_given = self.is_reshaped || !self.is_inferred;
        let recast = || Recast::new(rows, true, needed, needed);
        self.recast = (is_given && !needed.limits.is_flat).then(recast).flatten();
        Ok(())
    }

    pub(super) fn conform(&mut self, rows: RecordBatch) -> Result<RecordBatch, Fault> {
        match &mut self.recast {
            Some(recast) => Ok(recast.apply(&rows, None)?.0),
            None => Ok(rows),
        }
    }

    /// Gives the lane's new state, if it has one, and shows each widening in status.
    pub(super) fn close(
        &mut self,
        decoder: &Decoder,
        batch: &Batch,
        has_rows: bool,
    ) -> Option<Vec<u8>> {
        let columns = decoder.schema();
        let mut widenings = Vec::new();
        match &mut self.table {
            Some((found, needed)) => {
                if !has_rows {
                    needed.clone_from(found);
                } else if !self.is_reshaped {
                    needed.clone_from(&columns);
                }
                widenings = found.widenings(needed);
            }
            None if self.is_inferred => widenings = self.input.widenings(&columns),
            None => {}
        }
        widenings.iter().for_each(|widening| widening.record(batch.notices()));
        let mut state = match (self.table(), self.is_reshaped) {
            (Some(table), true) => StoredSchema::new(false, columns, Some(table.clone())),
            (Some(table), false) => StoredSchema::new(true, table.clone(), None),
            (None, _) => StoredSchema::new(self.is_pinned, columns, None),
        };
        state.lineage = decoder.lineage().cloned().unwrap_or_default();
        let is_empty = state.columns.columns().is_empty() && batch.state().is_empty();
        Some(state.to_bytes()).filter(|state| !is_empty && state != batch.state())
    }
}

impl RowSpec {
    /// The decoder's columns where no target keeps them, so that nothing holds those of an earlier
    /// config to their types.
    pub fn columns_in(&self, stored: &StoredSchema) -> TableSchema {
        let declared: TableSchema = self.declared_shapes().collect();
        let is_current = |column: &&Shape| match column.role {
            Role::Own | Role::Outer => {
                let given =
                    self.typed_columns().find(|it| it.name == column.name).map(|it| it.kind);
                self.is_inferred() && given == column.is_declared.then(|| column.kind())
            }
            Role::Unbound => {
                declared.column(&column.name).is_some_and(|it| it.kind() == column.kind())
            }
            Role::Other => self
                .decoding
                .parts
                .iter()
                .any(|(field, part)| *part == Part::KeyText && field.name == column.name),
        };
        stored.columns.columns().iter().filter(is_current).cloned().collect()
    }
}
