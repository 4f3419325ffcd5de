//! Gives each row of a chunk its time, and finds those that cannot go into a window.

use std::borrow::Cow;
use std::cell::OnceCell;

use arrow_array::cast::AsArray;
use arrow_array::types::TimestampMicrosecondType;
use arrow_array::{Array, ArrayRef};
use forebay_core::Timestamp;

use super::Watermark;
use super::layout::{Spans, micros};
use crate::Rows;

/// Later times could overflow once a window's length is added. It is 146,000 years away.
const LAST_TIME_US: i64 = i64::MAX / 2;

pub(super) const LATE: &str = "the watermark had passed its window";
pub(super) const NO_TIME: &str = "it has no event time";
pub(super) const FUTURE: &str = "its event time is too far in the future";

pub(super) struct Triage<'a> {
    rows: &'a Rows,
    received: OnceCell<Vec<Timestamp>>,
    pub(super) times: Cow<'a, [i64]>,
    pub(super) taken: Vec<u32>,
    pub(super) set_aside: Vec<(usize, &'static str)>,
}

/// What a batch's rows are judged by.
pub(super) struct Rules<'a> {
    pub(super) config: &'a Watermark,
    /// `None` where rows pass unchanged, and so cannot be late.
    pub(super) spans: Option<Spans>,
    pub(super) watermark: i64,
    pub(super) processing_time: i64,
}

/// The column was there when the rows' schema was checked.
pub(super) fn column<'a>(rows: &'a Rows, name: &str) -> &'a ArrayRef {
    rows.batch.column_by_name(name).expect("the rows have the columns of their schema")
}

impl<'a> Triage<'a> {
    pub(super) fn new(rows: &'a Rows, rules: &Rules<'_>) -> Self {
        let (count, config) = (rows.batch.num_rows(), rules.config);
        let event = config.column.as_ref().map(|name| column(rows, name));
        let event = event.map(|it| it.as_primitive::<TimestampMicrosecondType>());
        let times = match event {
            Some(event) => Cow::Borrowed(&event.values()[..]),
            None => Cow::Owned(vec![rules.processing_time; count]),
        };
        let (received, set_aside, taken) = (OnceCell::new(), Vec::new(), Vec::with_capacity(count));
        let mut triage = Self { rows, received, times, taken, set_aside };
        let max_future = config.max_future.map(micros);
        let first_arrival = rows.records.iter().map(|it| it.received_at.as_micros()).min();
        let least_limit = max_future.map_or(LAST_TIME_US, |it| first_arrival.unwrap_or(0) + it);
        for row in 0..count {
            let time = event.is_none_or(|it| it.is_valid(row)).then(|| triage.times[row]);
            // Only a row past the earliest message's limit needs its own arrival time looked up.
            let is_future = |time: i64| {
                time > least_limit
                    && max_future.is_none_or(|it| time > triage.origin(row).1.as_micros() + it)
            };
            let reason = match (time, rules.spans) {
                (None, Some(_)) => NO_TIME,
                (Some(time), spans)
                    if is_future(time) && (spans.is_some() || max_future.is_some()) =>
                {
                    FUTURE
                }
                // The first test spares most rows a division.
                (Some(time), Some(spans))
                    if time < rules.watermark && spans.last_end(time) <= rules.watermark =>
                {
                    LATE
                }
                _ => {
                    triage.taken.push(row as u32);
                    continue;
                }
            };
            triage.set_aside.push((row, reason));
        }
        triage
    }

    /// The sequence number of a row's message, and when it was received.
    pub(super) fn origin(&self, row: usize) -> (u64, Timestamp) {
        let received = self.received.get_or_init(|| {
            let mut records = self.rows.records.iter().peekable();
            let time_of = |seq: &u64| {
                while records.next_if(|record| record.seq != *seq).is_some() {}
                records.peek().expect("every row comes from a record").received_at
            };
            self.rows.seqs.iter().map(time_of).collect()
        });
        (self.rows.seqs[row], received[row])
    }
}
