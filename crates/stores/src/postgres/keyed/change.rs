//! Rows as changes. Each has a tuple of binary COPY, which ends in a field of flags.

use std::ops::Range;

use bytes::BufMut;
use forebay_core::{Fault, Rejection};
use forebay_rows::Rows;
use forebay_rows::keyed::{Changes, Op, Version};

use super::keys::{KeyTexts, hashes};
use crate::key_hash::KeyHash;
use crate::postgres::encode::{Tuples, encoders, fields, put_field, write_value};
use crate::postgres::table::ColumnMapping;

/// The flags are a byte for each column, or null if all would be `GIVEN`.
const GIVEN: u8 = 0;
/// The message lacked the field, so the column gets its default.
pub(super) const ABSENT: u8 = 1;
pub(super) const UNCHANGED: u8 = 2;

#[derive(Clone)]
pub(crate) struct Change {
    pub(super) op: Op,
    pub(super) key: KeyHash,
    pub(super) version: Version,
    /// Except in an upsert, only the key's columns have values.
    pub(super) tuple: Range<usize>,
    /// The place in the mapping of the first column that it leaves as it is.
    pub(super) unchanged: Option<usize>,
}

impl Tuples {
    /// As [`Tuples::append`], for a keyed table.
    pub(crate) fn append_changes(
        &mut self,
        mapping: &ColumnMapping,
        rows: &Rows,
        changes: &Changes,
    ) -> Result<Vec<(u64, Rejection)>, Fault> {
        let (columns, encoders) = (&mapping.columns, encoders(mapping, &rows.batch)?);
        let flagged = columns.iter().enumerate().map(|(place, column)| {
            let absent = column.default().and_then(|_| rows.absent(column.field));
            (place, changes.unchanged.get(&column.field), absent)
        });
        let flagged: Vec<_> = flagged.filter(|it| it.1.is_some() || it.2.is_some()).collect();
        let (mut written, mut flags) = (Vec::new(), vec![GIVEN; columns.len()]);
        let rejections = self.append_messages(&rows.seqs, |row, out| {
            let (op, start) = (changes.ops[row], out.len());
            match op {
                Op::Upsert => mapping.check_row(&rows.batch, row)?,
                Op::Truncate => {}
                _ => mapping.check_key()?,
            }
            out.put_i16(columns.len() as i16 + 1);
            for (column, encoder) in columns.iter().zip(&encoders) {
                match op == Op::Upsert || (column.is_key && op != Op::Truncate) {
                    true => write_value(column, encoder, row, out)?,
                    false => put_field(out, None),
                }
            }
            let (mut unchanged, mut has_flags) = (None, false);
            for (place, kept, absent) in flagged.iter().filter(|_| op == Op::Upsert) {
                flags[*place] = if kept.is_some_and(|it| it.value(row)) {
                    unchanged.get_or_insert(*place);
                    UNCHANGED
                } else if absent.as_ref().is_some_and(|it| it.value(row)) {
                    ABSENT
                } else {
                    GIVEN
                };
                has_flags |= flags[*place] != GIVEN;
            }
            put_field(out, has_flags.then_some(&flags));
            written.push((row, start..out.len(), unchanged));
            Ok(())
        });
        written.retain(|it| rejections.binary_search_by_key(&rows.seqs[it.0], |it| it.0).is_err());
        let keys = if !columns.is_empty() {
            let key = columns.iter().filter(|it| it.is_key);
            let mut texts = KeyTexts::new(key.map(|it| (&it.own, &it.sent_type)));
            for (_, tuple, _) in &written {
                let values = fields(&self.bytes[tuple.clone()]).zip(columns);
                texts.push(values.filter(|(_, column)| column.is_key).map(|(value, _)| value));
            }
            texts.hashes()?
        } else {
            // The table has yet to be made, or there are only truncates.
            let key = if mapping.check_key().is_ok() { &changes.key[..] } else { &[] };
            let keys = hashes(&rows.batch, key)?;
            written.iter().map(|(row, ..)| keys[*row]).collect()
        };
        self.changes.extend(written.into_iter().zip(keys).map(|((row, tuple, unchanged), key)| {
            Change { op: changes.ops[row], key, version: changes.versions[row], tuple, unchanged }
        }));
        Ok(rejections)
    }
}

/// The flags of a tuple, for any number of columns.
fn flags(tuple: &[u8]) -> impl Iterator<Item = u8> {
    let flags = fields(tuple).last().flatten().unwrap_or_default();
    flags.iter().copied().chain(std::iter::repeat(GIVEN))
}

/// One upsert that does what the two do in turn.
pub(super) fn merged(earlier: &[u8], later: &[u8]) -> Vec<u8> {
    let (mut tuple, mut merged_flags) = (later[..2].to_vec(), Vec::new());
    let [earlier, later] = [earlier, later].map(|it| fields(it).zip(flags(it)));
    let mut columns = earlier.zip(later).peekable();
    while let Some((earlier, later)) = columns.next().filter(|_| columns.peek().is_some()) {
        let (value, flag) = if later.1 == UNCHANGED { earlier } else { later };
        put_field(&mut tuple, value);
        merged_flags.push(flag);
    }
    put_field(&mut tuple, Some(&merged_flags));
    tuple
}
