//! The running values of aggregates, a column each. A *slot* is one window of one key.
//!
//! Sums of integers and decimals have 256 bits, which no stream can fill. So a result is exact
//! whatever the order of its rows, and only the final value can be too large for its column.

use std::cmp::Ordering;
use std::sync::Arc;

use arrow_array::types::{Decimal256Type, DecimalType};
use arrow_array::{ArrayRef, Float64Array};
use arrow_buffer::i256;

use super::Function;
use super::codec::{Input, put_bytes, put_number, put_signed};
use super::layout::{Layout, Measure};
use super::scalar::{Pair, bytes_column, is_bytes, ordinal_column, ordinal_of};
use crate::Cells;
use crate::types::Type;

#[derive(Clone)]
pub(super) struct Totals(Vec<Total>);

#[derive(Clone)]
struct Total {
    /// Of the values that were not null.
    counts: Vec<u64>,
    values: Values,
}

#[derive(Clone)]
enum Values {
    Count,
    ExactSum(Vec<i256>),
    FloatSum(Vec<f64>),
    /// A value replaces the one held if it compares like this.
    Extreme(Ordering, Vec<i128>),
    ExtremeBytes {
        wins: Ordering,
        held: Vec<Vec<u8>>,
        size_bytes: usize,
    },
}

impl Totals {
    pub(super) fn new(layout: &Layout) -> Self {
        Self(layout.measures.iter().map(Total::new).collect())
    }

    pub(super) fn grow_to(&mut self, slots: usize) {
        for Total { counts, values } in &mut self.0 {
            counts.resize(slots, 0);
            match values {
                Values::Count => {}
                Values::ExactSum(sums) => sums.resize(slots, i256::ZERO),
                Values::FloatSum(sums) => sums.resize(slots, 0.0),
                Values::Extreme(_, held) => held.resize(slots, 0),
                Values::ExtremeBytes { held, .. } => held.resize(slots, Vec::new()),
            }
        }
    }

    /// Converts the running values of each aggregate whose column has become a wider number.
    pub(super) fn widen(&mut self, old: &Layout, new: &Layout) {
        for (total, (old, new)) in self.0.iter_mut().zip(old.measures.iter().zip(&new.measures)) {
            if let (Some(from), Some(to), true) = (&old.column, &new.column, old.widens_to(new)) {
                total.values.widen(&from.kind, &to.kind);
            }
        }
    }

    /// `sources` has each aggregate's column, and `None` for `count(*)`.
    pub(super) fn add(&mut self, sources: &[Option<Cells<'_>>], pairs: &[Pair]) {
        for (total, source) in self.0.iter_mut().zip(sources) {
            match source {
                Some(source) => total.add(source, pairs),
                None => pairs.iter().for_each(|(_, slot)| total.counts[*slot as usize] += 1),
            }
        }
    }

    /// Adds the slot `from` to `into`, and leaves it empty.
    pub(super) fn merge(&mut self, into: usize, from: usize) {
        for Total { counts, values } in &mut self.0 {
            let (was_empty, added) = (counts[into] == 0, std::mem::take(&mut counts[from]));
            counts[into] += added;
            match values {
                _ if added == 0 => {}
                Values::Count => {}
                Values::ExactSum(sums) => sums[into] = sums[into].wrapping_add(sums[from]),
                Values::FloatSum(sums) => sums[into] += sums[from],
                Values::Extreme(wins, held) => {
                    if was_empty || held[from].cmp(&held[into]) == *wins {
                        held[into] = held[from];
                    }
                }
                Values::ExtremeBytes { wins, held, size_bytes } => {
                    if was_empty || held[from].cmp(&held[into]) == *wins {
                        held.swap(into, from);
                    }
                    *size_bytes -= std::mem::take(&mut held[from]).len();
                }
            }
        }
    }

    /// Adds the slot `from` of totals with the same layout to `into`.
    pub(super) fn add_slot(&mut self, into: usize, other: &Self, from: usize) {
        for (Total { counts, values }, other) in self.0.iter_mut().zip(&other.0) {
            let (was_empty, added) = (counts[into] == 0, other.counts[from]);
            counts[into] += added;
            match (values, &other.values) {
                _ if added == 0 => {}
                (Values::ExactSum(sums), Values::ExactSum(more)) => {
                    sums[into] = sums[into].wrapping_add(more[from]);
                }
                (Values::FloatSum(sums), Values::FloatSum(more)) => sums[into] += more[from],
                (Values::Extreme(wins, held), Values::Extreme(_, more))
                    if was_empty || more[from].cmp(&held[into]) == *wins =>
                {
                    held[into] = more[from];
                }
                (
                    Values::ExtremeBytes { wins, held, size_bytes },
                    Values::ExtremeBytes { held: more, .. },
                ) if was_empty || more[from].cmp(&held[into]) == *wins => {
                    replace(&mut held[into], &more[from], size_bytes);
                }
                _ => {}
            }
        }
    }

    /// Frees what a slot that is no longer used holds beyond its fixed size.
    pub(super) fn release(&mut self, slot: usize) {
        for total in &mut self.0 {
            if let Values::ExtremeBytes { held, size_bytes, .. } = &mut total.values {
                *size_bytes -= std::mem::take(&mut held[slot]).len();
            }
        }
    }

    pub(super) fn size_bytes(&self, slots: usize) -> usize {
        let size = |total: &Total| match &total.values {
            Values::Count => 0,
            Values::ExactSum(_) => slots * size_of::<i256>(),
            Values::FloatSum(_) => slots * size_of::<f64>(),
            Values::Extreme(..) => slots * size_of::<i128>(),
            Values::ExtremeBytes { size_bytes, .. } => slots * size_of::<Vec<u8>>() + size_bytes,
        };
        self.0.iter().map(|total| slots * size_of::<u64>() + size(total)).sum()
    }

    pub(super) fn write(&self, slot: usize, out: &mut Vec<u8>) {
        for Total { counts, values } in &self.0 {
            put_number(out, counts[slot]);
            match values {
                Values::Count => {}
                Values::ExactSum(sums) => {
                    // The high half is stored as its difference from the low half's sign.
                    let (low, high) = sums[slot].to_parts();
                    put_signed(out, low as i128);
                    put_signed(out, high - (low as i128 >> 127));
                }
                Values::FloatSum(sums) => out.extend(sums[slot].to_le_bytes()),
                Values::Extreme(_, held) => put_signed(out, held[slot]),
                Values::ExtremeBytes { held, .. } => put_bytes(out, &held[slot]),
            }
        }
    }

    /// Replaces a slot with what [`write`](Self::write) wrote.
    pub(super) fn read(&mut self, slot: usize, input: &mut Input<'_>) -> Option<()> {
        for Total { counts, values } in &mut self.0 {
            counts[slot] = input.number()?;
            match values {
                Values::Count => {}
                Values::ExactSum(sums) => {
                    let (low, high): (i128, i128) = (input.signed()?, input.signed()?);
                    sums[slot] = i256::from_parts(low as u128, high.checked_add(low >> 127)?);
                }
                Values::FloatSum(sums) => sums[slot] = f64::from_le_bytes(input.array()?),
                Values::Extreme(_, held) => held[slot] = input.signed()?,
                Values::ExtremeBytes { held, size_bytes, .. } => {
                    replace(&mut held[slot], input.bytes()?, size_bytes);
                }
            }
        }
        Some(())
    }
}

impl Values {
    /// A float is held as a double already.
    fn widen(&mut self, from: &Type, to: &Type) {
        let factor = 10_i128.pow((scale_of(to) - scale_of(from)).into());
        match (&mut *self, from, to) {
            (_, Type::Float, _) => {}
            (Self::ExactSum(sums), _, Type::Double) => {
                *self = Self::FloatSum(sums.iter().map(|sum| sum.as_i128() as f64).collect());
            }
            (Self::ExactSum(sums), ..) => {
                sums.iter_mut().for_each(|sum| *sum = sum.wrapping_mul(i256::from_i128(factor)));
            }
            (Self::Extreme(_, held), _, Type::Double) => {
                held.iter_mut().for_each(|value| *value = ordinal_of(*value as f64));
            }
            (Self::Extreme(_, held), ..) => {
                held.iter_mut().for_each(|it| *it = it.saturating_mul(factor))
            }
            _ => {}
        }
    }
}

fn scale_of(kind: &Type) -> u8 {
    if let Type::Decimal { scale, .. } = kind { *scale } else { 0 }
}

fn replace(held: &mut Vec<u8>, value: &[u8], size_bytes: &mut usize) {
    *size_bytes = *size_bytes - held.len() + value.len();
    value.clone_into(held);
}

impl Total {
    fn new(measure: &Measure) -> Self {
        let wins =
            if measure.function == Function::Min { Ordering::Less } else { Ordering::Greater };
        let values = match (measure.function, measure.column.as_ref().map(|it| &it.kind)) {
            (Function::Count, _) | (_, None) => Values::Count,
            (Function::Sum | Function::Avg, Some(Type::Float | Type::Double)) => {
                Values::FloatSum(Vec::new())
            }
            (Function::Sum | Function::Avg, _) => Values::ExactSum(Vec::new()),
            (_, Some(kind)) if is_bytes(kind) => {
                Values::ExtremeBytes { wins, held: Vec::new(), size_bytes: 0 }
            }
            _ => Values::Extreme(wins, Vec::new()),
        };
        Self { counts: Vec::new(), values }
    }

    fn add(&mut self, source: &Cells<'_>, pairs: &[Pair]) {
        let counts = &mut self.counts;
        let mut count = |slot: usize| {
            counts[slot] += 1;
            counts[slot]
        };
        match &mut self.values {
            Values::Count => source.each(pairs, |_, slot| _ = count(slot)),
            Values::ExactSum(sums) => source.each(pairs, |row, slot| {
                count(slot);
                sums[slot] = sums[slot].wrapping_add(i256::from_i128(source.ordinal(row)));
            }),
            Values::FloatSum(sums) => source.each(pairs, |row, slot| {
                count(slot);
                sums[slot] += source.float(row);
            }),
            Values::Extreme(wins, held) => source.each(pairs, |row, slot| {
                let value = source.ordinal(row);
                if count(slot) == 1 || value.cmp(&held[slot]) == *wins {
                    held[slot] = value;
                }
            }),
            Values::ExtremeBytes { wins, held, size_bytes } => source.each(pairs, |row, slot| {
                let value = source.bytes(row);
                if count(slot) == 1 || value.cmp(&held[slot][..]) == *wins {
                    replace(&mut held[slot], value, size_bytes);
                }
            }),
        }
    }

    fn bytes(&self, slot: usize) -> Option<&[u8]> {
        let Values::ExtremeBytes { held, .. } = &self.values else { return None };
        (self.counts[slot] > 0).then(|| &held[slot][..])
    }

    fn float(&self, slot: usize, is_average: bool) -> Option<f64> {
        let sum = match &self.values {
            Values::FloatSum(sums) => sums[slot],
            // Fewer than 2^64 values of 64 bits.
            Values::ExactSum(sums) => sums[slot].as_i128() as f64,
            _ => return None,
        };
        let count = self.counts[slot];
        (count > 0).then(|| if is_average { sum / count as f64 } else { sum })
    }
}

/// One aggregate's results for these slots. A result that does not fit its column is null, and
/// `too_large` is given its place and its exact value. `None` if the state is damaged.
pub(super) fn results<'a>(
    index: usize,
    measure: &Measure,
    slots: impl Iterator<Item = (&'a Totals, usize)>,
    mut too_large: impl FnMut(usize, String),
) -> Option<ArrayRef> {
    let (output, slots) = (&measure.result, slots.map(|(totals, slot)| (&totals.0[index], slot)));
    if is_bytes(&output.kind) {
        return bytes_column(output, slots.map(|(total, slot)| total.bytes(slot)));
    }
    let is_average = measure.function == Function::Avg;
    if output.kind == Type::Double && (is_average || measure.function == Function::Sum) {
        let values = slots.map(|(total, slot)| total.float(slot, is_average));
        return Some(Arc::new(values.collect::<Float64Array>()));
    }
    let (scale, input_scale) =
        (scale_of(&output.kind), measure.column.as_ref().map_or(0, |it| scale_of(&it.kind)));
    let values = slots.enumerate().map(|(place, (total, slot))| match &total.values {
        Values::Count => Some(total.counts[slot].into()),
        _ if total.counts[slot] == 0 => None,
        Values::Extreme(_, held) => Some(held[slot]),
        Values::ExactSum(sums) => {
            let exact = match is_average {
                true => average(sums[slot], total.counts[slot], scale - input_scale),
                false => sums[slot],
            };
            let fitting = exact.to_i128().filter(|value| fits(*value, &output.kind));
            if fitting.is_none() {
                too_large(place, Decimal256Type::format_decimal(exact, 76, scale as i8));
            }
            fitting
        }
        Values::FloatSum(_) | Values::ExtremeBytes { .. } => unreachable!("these were taken above"),
    });
    Some(ordinal_column(output, values))
}

/// With `more_places` further digits, the last rounded half away from zero.
fn average(sum: i256, count: u64, more_places: u8) -> i256 {
    let count = i256::from_i128(count.into());
    let twice =
        sum.wrapping_abs().wrapping_mul(i256::from_i128(2 * 10i128.pow(more_places.into())));
    let rounded = twice.wrapping_add(count).wrapping_div(count.wrapping_add(count));
    if sum.is_negative() { rounded.wrapping_neg() } else { rounded }
}

fn fits(value: i128, kind: &Type) -> bool {
    match kind {
        Type::Decimal { precision, .. } => value.unsigned_abs() < 10u128.pow((*precision).into()),
        _ => i64::try_from(value).is_ok(),
    }
}
