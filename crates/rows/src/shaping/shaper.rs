//! Takes a chunk of messages through `where`, `mask`, `select` and their routes, in that order.

use std::collections::VecDeque;
use std::mem::swap;
use std::ops::Range;
use std::sync::Arc;

use forebay_core::{Batch, Chunks, Fault, Outcome, Record, Rejection};
use indexmap::IndexSet;

use super::cells::{Manner, put_field};
use super::changes::{Gap, KeyFiller, MessageKeys};
use super::documents::{Documents, Row, ShapedRows};
use super::evaluate::{Chunk, Evaluator, Values};
use super::failures::Failures;
use super::input::Input;
use super::route::{Route, put_input, route_text};
use super::select::{Column, Selection, Value};
use super::settings::Shaping;
use super::shared::SharedDocuments;
use super::source::{Reading, Source};
use crate::debezium::Fact;
use crate::envelope::Part;
use crate::keyed::{Facts, Lineage};
use crate::limits::{fits, max_decoded_bytes};
use crate::reader::{Kind, Read, Stop};
use crate::spec::Spec;
use crate::tape::Tape;
use crate::{RowSpec, StoredSchema, TableSchema};

/// What has become of a message.
pub(crate) enum Verdict<'a> {
    Rows(ShapedRows<'a>),
    /// It had rows, and none is left.
    Filtered,
    Rejected(&'a Rejection),
}

/// What is left of the chunk at hand.
#[derive(Default)]
struct Work {
    documents: Documents,
    failures: Failures,
    facts: Vec<Facts>,
    keys: MessageKeys,
}

impl Work {
    fn reading<'a>(
        &'a mut self,
        spec: &'a Spec,
        shaping: &'a Shaping,
        records: &'a [Record],
    ) -> Reading<'a> {
        let Self { documents, failures, facts, keys } = self;
        Reading { spec, shaping, records, documents, failures, facts, keys }
    }
}

pub(crate) struct Shaper {
    spec: Arc<Spec>,
    shaping: Arc<Shaping>,
    /// The route whose rows are kept. Without one, all are.
    route: Option<Route>,
    batch: Batch,
    /// Prepared messages for which the last chunk had no room.
    deferred: VecDeque<Record>,
    source: Source,
    shared: Option<SharedDocuments>,
    evaluator: Evaluator,
    work: Work,
    /// Each step writes here, and then swaps it with the work's documents.
    next: Documents,
    filler: KeyFiller,
    /// That of the keyed table that gets the rows, and whether the table is new.
    lineage: Option<(Lineage, bool)>,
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
        let (filler, messages, routes, row_routes, has_had_rows) = Default::default();
        let source = Source::new(shaping.unshaped.as_ref());
        Some(Self {
            spec: spec.decoding.clone(),
            route: spec.route.clone(),
            batch: batch.clone(),
            shared: SharedDocuments::join(&spec.decoding, &shaping, &source, batch),
            deferred: VecDeque::new(),
            source,
            evaluator: Evaluator::new(shaping.context(batch.planned_at())),
            shaping,
            work: Work { documents, ..Work::default() },
            next,
            filler,
            lineage: None,
            messages,
            routes,
            row_routes,
            has_had_rows,
            has_passed_rows: false,
        })
    }

    /// Keeps out the changes that are not for the table with this schema.
    pub(crate) fn for_table(mut self, table: &TableSchema, is_first_batch: bool) -> Self {
        if self.shaping.payload().is_some_and(|it| it.is_keyed && it.has_changes) {
            let is_new = table.columns().is_empty();
            let stored =
                StoredSchema::read(self.batch.state()).ok().filter(|_| !is_new && !is_first_batch);
            self.lineage = Some((stored.map(|it| it.lineage).unwrap_or_default(), is_new));
        }
        self
    }

    pub(crate) fn lineage(&self) -> Option<&Lineage> {
        self.lineage.as_ref().map(|it| &it.0)
    }

    /// Leaves the rows unread where the envelope alone says where they go.
    pub(super) fn find_only_routes(&mut self) {
        let is_of_message = |it: &(Input, Option<usize>)| it.0.part.is_some() && it.1.is_none();
        if let Source::Events(events, _) = &mut self.source {
            events.skips_rows =
                self.shaping.filter.is_none() && self.shaping.routes.iter().all(is_of_message);
        }
    }

    /// Whether it looks at more of a message than its body.
    pub(crate) fn reads_whole(&self) -> bool {
        self.shaping.inputs().any(|it| it.part.is_some())
    }

    /// The next records to [`shape`](Self::shape). They must have all the headers that it reads.
    pub(crate) async fn next_chunk(
        &mut self,
        chunks: &mut Chunks,
    ) -> Result<Option<Vec<Record>>, Fault> {
        if self.deferred.is_empty() {
            let Some(mut records) = chunks.next().transpose()? else { return Ok(None) };
            self.prepare(&mut records).await?;
            return Ok(Some(records));
        }
        let shaped = self.messages.len();
        self.work.keys.pass(shaped);
        // Little more than there was room for, since the work on a deferred message is lost.
        let count = self.deferred.len().min(shaped + shaped / 4 + 1);
        Ok(Some(self.deferred.drain(..count).collect()))
    }

    async fn prepare(&mut self, records: &mut [Record]) -> Result<(), Fault> {
        if let Some(parser) = self.source.parser() {
            if self.shaping.payload().is_some_and(|it| it.has_changes) {
                self.work.keys.prepare(records, parser).await?;
            }
            parser.prepare(records, self.spec.reads_keys(), self.batch.notices()).await?;
        }
        Ok(())
    }

    /// Shapes and masks as many of the records as there is room for, and takes back the rest.
    pub(crate) fn shape(&mut self, records: &mut Vec<Record>) {
        let mut unmasked = Vec::new();
        if !self.shaping.part_masks.is_empty() {
            unmasked.extend(records.iter().map(|it| it.message.clone()));
        }
        self.batch.decoding().run(|| {
            let count = self.read(records);
            self.run(&mut records[..count]);
        });
        let count = self.messages.len();
        for mut record in records.drain(count..).rev() {
            // It will be masked in its turn, and `where` must see it as it came.
            record.message = unmasked.pop().unwrap_or(record.message);
            self.deferred.push_front(record);
        }
    }

    /// Of the message that is this many from the chunk's end; 1 is the last.
    pub(crate) fn verdict(&self, from_end: usize) -> Verdict<'_> {
        let message = self.messages.len() - from_end;
        match (self.work.failures.reason(message), &self.messages[message]) {
            (Some(rejection), _) => Verdict::Rejected(rejection),
            (None, (rows, true)) if rows.is_empty() => Verdict::Filtered,
            (None, (rows, _)) => Verdict::Rows(
                self.work.documents.shaped(rows.clone(), self.work.facts.get(message)),
            ),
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
        let has_rows = !matches!(&self.source, Source::Events(events, _) if events.skips_rows);
        let changes = shaping.changes.as_ref().filter(|_| has_rows);
        let keyed = changes.filter(|it| it.keying.is_some());
        self.store_facts(records);
        let reading = &mut self.work.reading(&spec, &shaping, records);
        if let Some(rules) = keyed.filter(|_| shaping.payload().is_some_and(|it| it.has_changes)) {
            self.filler.fill(reading, rules);
        }
        self.messages.clear();
        self.messages.resize(records.len(), (0..0, false));
        reading.documents.rows.iter().for_each(|row| self.messages[row.message].1 = true);
        self.has_had_rows |= has_rows && !reading.documents.rows.is_empty();

        if let Some(rules) = keyed {
            rules.filter(reading, &mut self.evaluator);
        } else if let Some(filter) = &shaping.filter {
            let chunk = Chunk { documents: reading.documents, records, spec: &spec };
            let values = self.evaluator.evaluate(filter, chunk, &|_| true, reading.failures);
            let mut rows = 0..;
            reading
                .documents
                .rows
                .retain(|_| rows.next().and_then(|it| values.truth(it)) == Some(true));
        }
        if shaping.is_whole_messages {
            reading.documents.rows.dedup_by_key(|row| row.message);
        } else if let Some(rules) = changes {
            rules.check_required(reading);
            rules.follow_unchanged(reading);
        }
        for mask in &shaping.part_masks {
            records.iter_mut().for_each(|record| mask.apply(&shaping.masks, &mut record.message));
        }
        if has_rows && !shaping.masks.all.is_empty() {
            let states = shaping.masks.start();
            self.rewrite(|from, row, _, out, shared| {
                shaping.masks.row(from, row, &states, out, shared)
            });
        }
        let routes = if has_rows { self.select(records) } else { self.find_routes(records, &[]) };
        if let Some(rules) = keyed {
            rules.narrow(&mut self.work.reading(&spec, &shaping, records));
        }
        self.settle(routes);
        self.messages.truncate(self.work.failures.first_deferred().unwrap_or(records.len()));
        self.has_passed_rows |= !self.work.documents.rows.is_empty();
    }

    /// Says how many it has read.
    fn read(&mut self, records: &[Record]) -> usize {
        self.work.documents.clear();
        self.work.failures = Failures::default();
        self.work.facts.clear();
        if self.shaping.changes.is_some() {
            self.work.facts.resize_with(records.len(), Facts::default);
        }
        let reading = &mut self.work.reading(&self.spec, &self.shaping, records);
        match &self.shared {
            Some(shared) => shared.take_or_read(&mut self.source, reading),
            None => self.source.read(reading),
        }
        let count = reading.records.len();
        self.work.facts.truncate(count);
        count
    }

    fn store_facts(&self, records: &mut [Record]) {
        let is_read = |fact: &Fact| {
            let part = Part::Change(*fact);
            self.shaping.reads(part) || self.spec.parts.iter().any(|it| it.1 == part)
        };
        for fact in Fact::ALL.into_iter().filter(is_read) {
            for (record, facts) in records.iter_mut().zip(&self.work.facts) {
                fact.store(facts, &mut record.message);
            }
        }
    }

    /// Gives the rows' routes, which may go by what is selected.
    fn select(&mut self, records: &[Record]) -> Vec<Option<usize>> {
        let shaping = self.shaping.clone();
        let Some(selection) = &shaping.selection else { return self.find_routes(records, &[]) };
        let values = self.compute(selection, records);
        let routes = self.find_routes(records, &values);
        let facts = std::mem::take(&mut self.work.facts);
        self.rewrite(|from, row, index, out, shared| {
            let gap = |name: &str, value: &Value| gap(&shaping, (name, value), (from, row), &facts);
            selection.row(from, (row, index), &values, gap, out, shared)
        });
        self.work.facts = facts;
        routes
    }

    /// The values of each selected column that is an expression.
    fn compute(&mut self, selection: &Selection, records: &[Record]) -> Vec<Option<Values>> {
        let Work { documents, failures, facts, .. } = &mut self.work;
        let mut sound = documents.rows.iter().filter(|it| !failures.has(it)).map(|it| it.message);
        let first = sound.next().unwrap_or_default();
        let is_alone = sound.all(|it| it == first);
        let (mut values, mut size_bytes) = (Vec::new(), 0);
        for (place, column) in selection.columns.iter().enumerate() {
            let Column::Named { name, value: value @ Value::Computed(formula), .. } = column else {
                values.push(None);
                continue;
            };
            let is_route = self.shaping.routes.iter().any(|it| it.1 == Some(place));
            let is_wanted = |row: usize| {
                let row = (&*documents, &documents.rows[row]);
                is_route || matches!(gap(&self.shaping, (name, value), row, facts), Ok(None))
            };
            let chunk = Chunk { documents, records, spec: &self.spec };
            let computed = self.evaluator.evaluate(formula, chunk, &is_wanted, failures);
            size_bytes += computed.size_bytes();
            values.push(Some(computed));
            if is_alone {
                if !fits(size_bytes, max_decoded_bytes()) {
                    failures.add_message(first, Stop::Full);
                }
            } else if !failures.has_room(first + 1, size_bytes) {
                // An array does not tell whose its bytes are, so the first message goes by itself.
                drop(values);
                return self.compute(selection, records);
            }
        }
        values
    }

    /// Replaces each row by what `copy` makes of it. It is given the row's place, and the copy of the
    /// row before if the two share their outer values. A row that fails keeps its place.
    fn rewrite(
        &mut self,
        mut copy: impl FnMut(&Documents, &Row, usize, &mut Documents, Option<&Row>) -> Read<Row>,
    ) {
        let (from, out) = (&self.work.documents, &mut self.next);
        out.clear();
        let (mut shared, mut message_start) = (None::<Row>, 0);
        for (index, row) in from.rows.iter().enumerate() {
            let before = index
                .checked_sub(1)
                .map(|it| &from.rows[it])
                .filter(|it| it.message == row.message);
            if before.is_none() {
                if !self.work.failures.has_room(row.message, out.tape.size_bytes()) {
                    break;
                }
                message_start = out.tape.len();
                out.tape.begin_message();
            }
            shared = shared.filter(|_| before.is_some_and(|it| it.outer == row.outer));
            let copied = match self.work.failures.has(row) {
                true => Err(Stop::Full),
                false => copy(from, row, index, out, shared.as_ref()),
            };
            shared = copied
                .and_then(|row| out.tape.check_copy().map(|()| row))
                .map_err(|stop| {
                    out.tape.abandon_from(message_start);
                    self.work.failures.add(row, stop);
                })
                .ok();
            out.rows.push(shared.clone().unwrap_or(Row { message: row.message, ..Row::default() }));
        }
        swap(&mut self.work.documents, &mut self.next);
        self.next.clear();
    }

    /// For each row, the place of its route. `values` are those of the selected columns.
    fn find_routes(&mut self, records: &[Record], values: &[Option<Values>]) -> Vec<Option<usize>> {
        if self.shaping.routes.is_empty() {
            return Vec::new();
        }
        let is_debezium = self.shaping.changes.as_ref().is_some_and(|it| it.is_debezium);
        let (mut places, mut scratch) = (Vec::new(), Tape::default());
        let chunk = Chunk { documents: &self.work.documents, records, spec: &self.spec };
        let columns = self.shaping.selection.as_ref().map_or(&[][..], |it| &it.columns);
        for (index, row) in self.work.documents.rows.iter().enumerate() {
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
            let route = if self.work.failures.has(row) {
                Err(Stop::Full)
            } else {
                self.shaping.routes.iter().map(text).collect()
            };
            places.push(match route {
                Ok(route) => Some(self.routes.insert_full(Route(route)).0),
                // The delete before Debezium's tombstone has had what the route needs.
                Err(_) if is_debezium && records[row.message].message.body.is_none() => {
                    self.messages[row.message].1 = false;
                    None
                }
                Err(stop) => {
                    self.work.failures.add(row, stop);
                    None
                }
            });
        }
        places
    }

    /// Keeps the rows of sound messages that go this lane's way.
    fn settle(&mut self, routes: Vec<Option<usize>>) {
        let own = self.route.as_ref().map(|route| self.routes.get_index_of(route));
        let (mut routes, Work { documents, failures, facts, .. }) =
            (routes.into_iter(), &mut self.work);
        self.row_routes.clear();
        documents.rows.retain(|row| {
            let route = routes.next();
            let mut is_kept = !failures.has(row)
                && route.is_none_or(|it| it.is_some() && own.is_none_or(|own| own == it));
            if is_kept
                && let Some(((lineage, is_new), rules)) =
                    self.lineage.as_mut().zip(self.shaping.changes.as_ref())
            {
                let admitted = lineage.admit(&facts[row.message], &rules.sharing, *is_new);
                is_kept = admitted.map_err(|it| failures.add(row, it.into())).unwrap_or(false);
                self.messages[row.message].1 = is_kept;
            }
            self.row_routes.extend(route.flatten().filter(|_| is_kept));
            is_kept
        });
        for (index, row) in self.work.documents.rows.iter().enumerate() {
            let rows = &mut self.messages[row.message].0;
            *rows = if rows.end == 0 { index } else { rows.start }..index + 1;
        }
    }
}

/// Only a change can lack a selected column's value.
fn gap(
    shaping: &Shaping,
    column: (&str, &Value),
    (documents, row): (&Documents, &Row),
    facts: &[Facts],
) -> Read<Option<Gap>> {
    let rules = shaping.changes.as_ref();
    rules.map_or(Ok(None), |it| it.gap(column, (documents, row), &facts[row.message]))
}
