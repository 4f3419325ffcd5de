//! Sends the lanes' dead letters on to the consumer's target for them.
//!
//! They go before their batch is committed, and so before its offsets are covered and its messages
//! acknowledged. A crash between the two can repeat them, and cannot lose them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use tokio::sync::Mutex;

use super::AckMode;
use super::shared::Shared;
use crate::batch::{Detail, Frames};
use crate::{
    Batch, Fault, Header, LaneContext, LaneId, Mark, Outcome, Preprocessor, Record, Rejection,
    Target, Writer,
};

/// In the marks of the target. It is a stored format.
const LANE: LaneId = LaneId(0xDEAD_1E77);
const HEADER_PREFIX: &str = "forebay-error-";

/// All lanes take turns on one writer.
#[derive(Default)]
pub(super) struct Forwarder(Mutex<Option<Connection>>);

struct Connection {
    writer: Box<dyn Writer>,
    /// The last batch that the target has.
    held: Option<Mark>,
    /// The letters of that batch which it refused, if that is known.
    refused: Option<BTreeSet<u64>>,
}

impl Forwarder {
    /// Returns the letters that the target cannot take, and that the lane has to keep.
    pub(super) async fn send(
        &self,
        shared: &Shared,
        lane: &str,
        batch: &Batch,
        rejections: &BTreeMap<u64, Rejection>,
    ) -> Result<BTreeSet<u64>, Fault> {
        let (address, target) = shared.spec.dead_letters_to.as_ref().expect("the lane has looked");
        let sent = async {
            let mut slot = self.0.lock().await;
            // It is put back only after a success, so that a call that is dropped leaves none.
            let mut connection = match slot.take() {
                Some(connection) => connection,
                None => Connection::open(shared, address, &**target).await?,
            };
            let letters = letters(shared, lane, batch, rejections);
            let refused = connection.send(shared, letters).await?;
            *slot = Some(connection);
            Ok(refused)
        };
        sent.await.map_err(|fault: Fault| Fault {
            message: format!("cannot send dead letters to {address}: {fault}"),
            ..fault
        })
    }

    pub(super) async fn close(&self, target: &dyn Target) {
        self.0.lock().await.take();
        target.close().await;
    }
}

impl Connection {
    async fn open(shared: &Shared, address: &str, target: &dyn Target) -> Result<Self, Fault> {
        let context = LaneContext {
            consumer: shared.spec.name.clone(),
            lane_name: address.to_owned(),
            spool: shared.spool,
            lane: LANE,
            notices: shared.notices.source.clone(),
            is_awaited: true,
            ..LaneContext::default()
        };
        let mut writer = target.open(context).await?;
        let refused = (shared.spec.ack == AckMode::Delivered).then(BTreeSet::new);
        Ok(Self { held: writer.recover(None).await?, writer, refused })
    }

    async fn send(&mut self, shared: &Shared, mut letters: Batch) -> Result<BTreeSet<u64>, Fault> {
        let Mark { next_seq, tag, .. } = letters.mark;
        // The lane's batch is being prepared again, and its letters have gone already.
        let is_repeat = self.held.is_some_and(|held| (held.next_seq, held.tag) == (next_seq, tag));
        if let Some(refused) = self.refused.as_ref().filter(|_| is_repeat) {
            return Ok(refused.clone());
        }
        letters.mark.batch = self.held.map_or(1, |held| held.batch + 1);
        let Outcome { rejections, leaves_no_mark, .. } = self.writer.prepare(&letters).await?;
        if let Some((seq, why)) =
            rejections.first().filter(|_| shared.spec.ack == AckMode::Delivered)
        {
            return Err(Fault::halt(format!(
                "it refuses that of message {seq}, which this disk may not outlast: {why}. Mend that \
                 target, or name another in `dead_letters_to`"
            )));
        }
        self.writer.commit().await?;
        let refused: BTreeSet<_> = rejections.into_iter().map(|(seq, _)| seq).collect();
        if !leaves_no_mark {
            (self.held, self.refused) = (Some(letters.mark), Some(refused.clone()));
        }
        Ok(refused)
    }
}

/// The rejected messages as they came, each with its reason in headers.
fn letters(
    shared: &Shared,
    lane: &str,
    batch: &Batch,
    rejections: &BTreeMap<u64, Rejection>,
) -> Batch {
    let (feed, rejections) = (batch.feed.clone(), Arc::new(rejections.clone()));
    let chosen = Detail::Chosen(rejections.keys().copied().collect());
    let mut digest = crc32fast::Hasher::new_with_initial(batch.mark.tag);
    rejections.keys().for_each(|seq| digest.update(&seq.to_le_bytes()));
    let mark = Mark { lane: LANE, tag: digest.finalize(), ..batch.mark };
    let names = [shared.spec.name.clone(), shared.spec.source_address.clone(), lane.to_owned()];
    let letter = move |mut record: Record| {
        let Rejection { reason, column, .. } = rejections.get(&record.seq)?;
        let all = ["consumer", "source", "target"].into_iter().zip(&names);
        let all = all.chain([("reason", reason)]).chain(column.iter().map(|it| ("column", it)));
        let headers = &mut record.message.headers;
        headers.retain(|header| !header.name.starts_with(HEADER_PREFIX));
        headers.extend(all.map(|(it, text)| Header::new(format!("{HEADER_PREFIX}{it}"), &**text)));
        Some(Record { defect: None, ..record })
    };
    let feed = move |_| -> Frames {
        let letter = letter.clone();
        Box::new(
            feed(chosen.clone()).map(move |it| Ok(it?.into_iter().filter_map(&letter).collect())),
        )
    };
    Batch {
        planned_at: shared.platform.now(),
        feed: Arc::new(feed),
        preprocessor: Preprocessor { max_message_bytes: usize::MAX, ..Preprocessor::default() },
        notices: shared.notices.source.clone(),
        turn: batch.turn.clone(),
        ..Batch::of_records(mark, Vec::new())
    }
}
