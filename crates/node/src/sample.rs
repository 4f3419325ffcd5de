//! Messages to try a config on, and their rows. Nothing here acknowledges or stores anything.

use forebay_core::{Batch, Mark, Message, Outcome, Record, Timestamp, engine::Snapshot};
use forebay_rows::{Pipeline, RowSpec, Rows, Step};

use crate::{Failure, config::Config};

pub const FROM_SPOOL_OR_SOURCE: usize = 10;

/// The newest messages in a consumer's spool, if it has any.
pub fn spooled(
    config: &Config,
    consumer: &str,
    count: usize,
) -> Result<Option<Vec<Record>>, Failure> {
    let records = config.folder.snapshot(consumer)?.map(|it| it.newest_records(count));
    Ok(records.transpose()?.filter(|records| !records.is_empty()))
}

/// The warning for a source where a peek counts as a delivery.
pub fn cost_of_peek(from: &str) -> String {
    format!(
        "a peek at {from} counts as a delivery: its messages come again as redelivered, and one \
         step nearer to the broker's own dead-letter limit"
    )
}

pub fn numbered(messages: impl IntoIterator<Item = (Message, Option<String>)>) -> Vec<Record> {
    let received_at = Timestamp::now();
    let number = |(seq, (message, defect))| Record::new(seq, received_at, message, defect);
    (1..).zip(messages).map(number).collect()
}

/// What a lane remembers of its columns; empty if it has delivered no row.
pub fn lane_state(snapshot: Option<&Snapshot>, lane: &str) -> Vec<u8> {
    snapshot.and_then(|snapshot| snapshot.target_state(lane).ok()).unwrap_or_default().into()
}

pub fn batch_of(records: Vec<Record>) -> Batch {
    Batch::of_records(Mark::default(), records)
}

/// Decodes a batch as a lane would, up to any window. The outcome has all that would be dead letters.
pub async fn decode(
    spec: &RowSpec,
    batch: &Batch,
    on_rows: impl FnMut(Rows) -> Result<(), Failure>,
) -> Result<Outcome, Failure> {
    drain(&mut spec.without_windowing().pipeline(batch).settled(), batch, on_rows).await
}

/// Takes all the rows of a settled pipeline.
pub async fn drain(
    pipeline: &mut Pipeline,
    batch: &Batch,
    mut on_rows: impl FnMut(Rows) -> Result<(), Failure>,
) -> Result<Outcome, Failure> {
    loop {
        match pipeline.next().await? {
            Step::Start(_) => {}
            Step::Rows(rows) => on_rows(rows)?,
            Step::Done(mut outcome) => {
                outcome.rejections.extend(batch.early_rejections());
                outcome.rejections.sort_by_key(|(seq, _)| *seq);
                return Ok(outcome);
            }
        }
    }
}
