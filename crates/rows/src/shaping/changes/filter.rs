//! `where` and `delete_when` for a keyed target. A delete lacks the fields that `where` reads, and
//! must get through all the same.

use forebay_core::Rejection;

use super::rules::ChangeRules;
use crate::keyed::{Facts, Op};
use crate::shaping::documents::{Row, is_alike};
use crate::shaping::evaluate::{Chunk, Evaluator, Formula};
use crate::shaping::source::Reading;

/// A condition's value for each row. `None` is null.
type Truths = Vec<Option<bool>>;

impl ChangeRules {
    pub(in crate::shaping) fn filter(&self, reading: &mut Reading<'_>, evaluator: &mut Evaluator) {
        let shaping = reading.shaping;
        if shaping.filter.is_none() && self.delete_when.is_none() {
            return;
        }
        let mut evaluate =
            |formula, reading: &mut Reading<'_>, is_wanted: &dyn Fn(usize) -> bool| {
                truths(formula, reading, evaluator, is_wanted)
            };
        let mut chosen = vec![Some(true); reading.documents.rows.len()];
        for formula in &self.message_filters {
            let own = evaluate(Some(formula), reading, &|_| true);
            chosen.iter_mut().zip(own).for_each(|(all, own)| *all = and(*all, own));
        }
        let ops: Vec<Op> = reading.documents.rows.iter().map(|it| it.op).collect();
        let is_open = |row: usize| ops[row] == Op::Upsert && chosen[row] != Some(false);
        let passes = evaluate(shaping.filter.as_ref(), reading, &is_open);
        let may_delete = |row: usize| is_open(row) && passes[row] != Some(false);
        let deletes = self.delete_when.as_ref().map(|it| evaluate(Some(it), reading, &may_delete));

        let mut kept: Vec<Row> = Vec::new();
        for (index, mut row) in reading.documents.rows.drain(..).enumerate() {
            let is_deleted = deletes.as_ref().is_some_and(|it| it[index] == Some(true));
            let is_chosen = chosen[index] == Some(true);
            let op = match row.op {
                Op::Upsert if is_deleted => Some(Op::Delete),
                Op::Upsert if is_open(index) && passes[index] == Some(true) => Some(Op::Upsert),
                Op::Upsert => {
                    (is_chosen && reading.facts[row.message].replaces).then_some(Op::Delete)
                }
                // A tombstone may lack a header that the other messages have.
                op => (is_chosen || chosen[index].is_none() && !self.is_debezium).then_some(op),
            };
            if let Some(op) = op {
                row.op = op;
                kept.push(row);
            }
        }
        reading.documents.rows = kept;
    }
}

fn and(one: Option<bool>, other: Option<bool>) -> Option<bool> {
    if other == Some(false) || one == Some(true) { other } else { one }
}

/// With no formula, all are true.
fn truths(
    formula: Option<&Formula>,
    reading: &mut Reading<'_>,
    evaluator: &mut Evaluator,
    is_wanted: &dyn Fn(usize) -> bool,
) -> Truths {
    let Reading { spec, records, documents, failures, facts, .. } = reading;
    let Some(formula) = formula else { return vec![Some(true); documents.rows.len()] };
    for (_, row) in documents.rows.iter().enumerate().filter(|it| is_wanted(it.0)) {
        if let Some(rejection) = reads_unchanged(formula, &facts[row.message]) {
            failures.add(row, rejection.into());
        }
    }
    let values =
        evaluator.evaluate(formula, Chunk { documents, records, spec }, is_wanted, failures);
    (0..documents.rows.len()).map(|row| values.truth(row)).collect()
}

fn reads_unchanged(formula: &Formula, facts: &Facts) -> Option<Rejection> {
    let inputs = || formula.inputs.iter().filter(|it| it.part.is_none());
    let is_read = |name: &&String| inputs().any(|it| is_alike(&it.reference.column, name));
    let name = facts.unchanged.iter().find(is_read)?;
    Some(super::gaps::unavailable(formula.key, name))
}
