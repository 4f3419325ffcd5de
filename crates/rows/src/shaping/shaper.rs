//! Takes a chunk of messages through `where`, `mask`, `select` and their routes, in that order.

use std::collections::BTreeMap;
use std::mem::swap;
use std::ops::Range;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use forebay_core::{Batch, Fault, Outcome, Record, Rejection, blocking};
use indexmap::IndexSet;

use super::cells::{Manner, put_field};
use super::documents::{Documents, Row, ShapedRows};
use super::evaluate::{Chunk, Evaluator, Values};
use super::input::Input;
use super::route::{Route, put_input, route_text};
use super::select::{Column, Value};
use super::settings::Shaping;
use super::source::{Reading, Source};
use crate::limits::{MAX_DECODED_BYTES, too_large};
use crate::reader::{Kind, Read, Stop};
use crate::spec::Spec;
use crate::tape::Tape;
use crate::{RowSpec, TableSchema};

/// The first reason of each message that has failed, by its place in the chunk.
#[derive(Default)]
pub(super) struct Failures(BTreeMap<usize, Rejection>);

impl Failures {
    pub(super) fn add(&mut self, row: &Row, stop: Stop) {
        self.add_message(row.message, stop);
    }

    pub(super) fn add_message(&mut self, message: usize, stop: Stop) {
        let rejection = if let Stop::Reject(rejection) = stop { *rejection } else { too_large() };
        self.0.entry(message).or_insert(rejection);
    }

    #[inline]
    pub(super) fn has(&self, row: &Row) -> bool {
        self.0.contains_key(&row.message)
    }
}

/// What has become of a message.
pub(crate) enum Verdict<'a> {
    Rows(ShapedRows<'a>),
    /// It had rows, and none is left.
    Filtered,
    Rejected(&'a Rejection),
}

pub(crate) struct Shaper {
    spec: Arc<Spec>,
    shaping: Arc<Shaping>,
    /// The route whose rows are kept. Without one, all are.
    route: Option<Route>,
    batch: Batch,
    source: Source,
    evaluator: Evaluator,
    documents: Documents,
    /// Each step writes here, and then swaps it with `documents`.
    next: Documents,
    failures: Failures,
    /// For each message, its rows, and whether it had any at first.
    messages: Vec<(Range<usize>, bool)>,
    /// The routes that the batch has had, and the place there of each row's.
    pub(super) routes: IndexSet<Route>,
    row_routes: Vec<usize>,
    has_had_rows: bool,
    has_passed_rows: bool,
}

impl Shaper {
    pub(crate) fn of(spec: &RowSpec, batch: &Batch) -> Option<Self> {
        let shaping = spec.decoding.shaping.clone()?;
        let is_xml = shaping.payload().is_some_and(|it| it.rules.xml() && it.declared.is_none());
        let [documents, next] = [(); 2].map(|()| Documents { is_xml, ..Documents::default() });
        let (failures, messages, routes, row_routes, has_had_rows) = Default::default();
        Some(Self {
            spec: spec.decoding.clone(),
            route: spec.route.clone(),
            batch: batch.clone(),
            source: Source::new(shaping.unshaped.as_ref()),
            evaluator: Evaluator::new(shaping.context(batch.planned_at())),
            shaping,
            documents,
            next,
            failures,
            messages,
            routes,
            row_routes,
            has_had_rows,
            has_passed_rows: false,
        })
    }

    /// Whether it looks at more of a message than its body.
    pub(crate) fn reads_whole(&self) -> bool {
        self.shaping.inputs().any(|it| it.part.is_some())
    }

    /// Shapes a chunk that still has all its headers, and masks its records.
    pub(crate) async fn shape(&mut self, records: &mut [Record]) -> Result<(), Fault> {
        self.source.prepare(records, self.spec.reads_keys(), self.batch.notices()).await?;
        blocking(|| self.run(records));
        Ok(())
    }

    /// Of the message that is this many from the chunk's end; 1 is the last.
    pub(crate) fn verdict(&self, from_end: usize) -> Verdict<'_> {
        let message = self.messages.len() - from_end;
        match (self.failures.0.get(&message), &self.messages[message]) {
            (Some(rejection), _) => Verdict::Rejected(rejection),
            (None, (rows, true)) if rows.is_empty() => Verdict::Filtered,
            (None, (rows, _)) => Verdict::Rows(self.documents.shaped(rows.clone())),
        }
    }

    /// The places in `routes` of a message's rows.
    pub(super) fn routes_of(&self, message: usize) -> &[usize] {
        &self.row_routes[self.messages[message].0.clone()]
    }

    pub(crate) fn advise(&self, found: &TableSchema, outcome: &Outcome) {
        let notices = self.batch.notices();
        if let Some(unshaped) = &self.shaping.unshaped {
            self.source.advise(unshaped, found, outcome, notices);
        }
        if self.has_had_rows {
            notices.set("absent_fields", self.shaping.absent_fields(self.has_passed_rows));
        }
    }

    fn run(&mut self, records: &mut [Record]) {
        let (spec, shaping) = (self.spec.clone(), self.shaping.clone());
        self.documents.clear();
        self.failures.0.clear();
        let (documents, failures) = (&mut self.documents, &mut self.failures);
        self.source.read(&mut Reading {
            spec: &spec,
            shaping: &shaping,
            records,
            documents,
            failures,
        });
        self.messages.clear();
        self.messages.resize(records.len(), (0..0, false));
        self.documents.rows.iter().for_each(|row| self.messages[row.message].1 = true);
        self.has_had_rows |= !self.documents.rows.is_empty();

        if let Some(filter) = &shaping.filter {
            let chunk = Chunk { documents: &self.documents, records, spec: &spec };
            let values = self.evaluator.evaluate(filter, chunk, &mut self.failures);
            let is_true = |row| {
                values
                    .get(row)
                    .is_some_and(|(array, at)| array.is_valid(at) && array.as_boolean().value(at))
            };
            let mut rows = 0..;
            self.documents.rows.retain(|_| rows.next().is_some_and(is_true));
        }
        if shaping.is_whole_messages {
            self.documents.rows.dedup_by_key(|row| row.message);
        }
        for mask in &shaping.part_masks {
            records.iter_mut().for_each(|record| mask.apply(&shaping.masks, &mut record.message));
        }
        if !shaping.masks.all.is_empty() {
            let states = shaping.masks.start();
            self.rewrite(|from, row, _, out, shared| {
                shaping.masks.row(from, row, &states, out, shared)
            });
        }
        self.row_routes.clear();
        let mut values = Vec::new();
        for column in shaping.selection.iter().flat_map(|it| &it.columns) {
            let chunk = Chunk { documents: &self.documents, records, spec: &spec };
            let formula = if let Column::Named { value: Value::Computed(it), .. } = column {
                Some(it)
            } else {
                None
            };
            values.push(formula.map(|it| self.evaluator.evaluate(it, chunk, &mut self.failures)));
        }
        let routes = self.find_routes(records, &values);
        if let Some(selection) = &shaping.selection {
            self.rewrite(|from, row, index, out, shared| {
                selection.row(from, (row, index), &values, out, shared)
            });
        }
        self.settle(routes);
        self.has_passed_rows |= !self.documents.rows.is_empty();
    }

    /// Replaces each row by what `copy` makes of it. It is given the row's place, and the copy of the
    /// row before if the two share their outer values. A row that fails keeps its place.
    fn rewrite(
        &mut self,
        mut copy: impl FnMut(&Documents, &Row, usize, &mut Documents, Option<&Row>) -> Read<Row>,
    ) {
        let (from, out) = (&self.documents, &mut self.next);
        out.clear();
        let (mut shared, mut message_start) = (None::<Row>, 0);
        for (index, row) in from.rows.iter().enumerate() {
            let before = index
                .checked_sub(1)
                .map(|it| &from.rows[it])
                .filter(|it| it.message == row.message);
            if before.is_none() {
                message_start = out.tape.len();
            }
            shared = shared.filter(|_| before.is_some_and(|it| it.outer == row.outer));
            let copied = match self.failures.has(row) {
                true => Err(Stop::Full),
                false => copy(from, row, index, out, shared.as_ref()),
            };
            shared = match copied {
                Ok(_) if out.tape.size_bytes() > MAX_DECODED_BYTES => Err(Stop::Full),
                copied => copied,
            }
            .map_err(|stop| {
                out.tape.abandon_from(message_start);
                self.failures.add(row, stop);
            })
            .ok();
            out.rows.push(shared.clone().unwrap_or(Row { message: row.message, ..Row::default() }));
        }
        swap(&mut self.documents, &mut self.next);
    }

    /// For each row, the place of its route. `values` are those of the selected columns.
    fn find_routes(&mut self, records: &[Record], values: &[Option<Values>]) -> Vec<usize> {
        if self.shaping.routes.is_empty() {
            return Vec::new();
        }
        let (mut places, mut scratch) = (Vec::new(), Tape::default());
        let chunk = Chunk { documents: &self.documents, records, spec: &self.spec };
        let columns = self.shaping.selection.as_ref().map_or(&[][..], |it| &it.columns);
        for (index, row) in self.documents.rows.iter().enumerate() {
            let text = |(input, selected): &(Input, Option<usize>)| {
                scratch.clear();
                scratch.begin(Kind::Object)?;
                match selected.map(|it| (&columns[it], &values[it])) {
                    Some((_, Some(values))) => {
                        let value = values.get(index).ok_or(Stop::Full)?;
                        put_field(&mut scratch, "", value.0, value.1, Manner::default())?;
                    }
                    Some((Column::Named { value: Value::Copied(input), .. }, _)) => {
                        put_input(input, chunk, row, &mut scratch)?
                    }
                    _ => put_input(input, chunk, row, &mut scratch)?,
                }
                scratch.end();
                route_text(&scratch, &input.reference.to_string())
            };
            let route = if self.failures.has(row) {
                Err(Stop::Full)
            } else {
                self.shaping.routes.iter().map(text).collect()
            };
            places.push(match route {
                Ok(route) => self.routes.insert_full(Route(route)).0,
                Err(stop) => {
                    self.failures.add(row, stop);
                    0
                }
            });
        }
        places
    }

    /// Keeps the rows of sound messages that go this lane's way.
    fn settle(&mut self, routes: Vec<usize>) {
        let own = self.route.as_ref().map(|route| self.routes.get_index_of(route));
        let mut routes = routes.into_iter();
        self.documents.rows.retain(|row| {
            let route = routes.next();
            let is_kept = !self.failures.has(row) && own.is_none_or(|own| own == route);
            self.row_routes.extend(route.filter(|_| is_kept));
            is_kept
        });
        for (index, row) in self.documents.rows.iter().enumerate() {
            let rows = &mut self.messages[row.message].0;
            *rows = if rows.end == 0 { index } else { rows.start }..index + 1;
        }
    }
}
