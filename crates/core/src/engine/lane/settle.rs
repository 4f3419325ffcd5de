//! Storing what a prepared batch leaves behind: dead letters, set-aside rows and stages' state.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use forebay_spool::SpoolError;
use parking_lot::Mutex;

use super::Lane;
use crate::batch::Detail;
use crate::engine::dead::Encoded;
use crate::engine::letters::{LetterLog, LetterLogs};
use crate::engine::shared::{Shared, wait_after};
use crate::engine::stages::StoredStages;
use crate::engine::state::{Blob, Counts, Plan, Prepared};
use crate::units::ByteSize;
use crate::{
    Batch, DerivedRows, FIRST_DERIVED_SEQ, Fault, Guarantee, Outcome, Rejection, SetAsideRow,
    SetAsideWriter, blocking,
};

/// Stores one plan's letters, within the quota and the disk.
#[derive(Clone)]
pub(super) struct LetterWriter {
    shared: Arc<Shared>,
    logs: Arc<Mutex<LetterLogs>>,
    /// Whether the plan may give way to a smaller one when its letters find no room on the disk.
    may_shrink: bool,
    /// The same for room in the quota.
    obeys_quota: bool,
}

impl LetterWriter {
    pub(super) fn set_aside_writer(&self) -> SetAsideWriter {
        let writer = self.clone();
        Arc::new(move |before, rows| {
            // An earlier reading of the batch has stored these.
            let stored = writer.logs.lock().planned_set_aside.len().saturating_sub(before) as usize;
            let rows = Encoded::of_rows(rows.into_iter().skip(stored));
            let ids = writer.append(|logs| &mut logs.set_aside, rows)?;
            writer.logs.lock().planned_set_aside.insert(ids);
            Ok(())
        })
    }

    /// Sets aside the derived rows that were rejected.
    fn append_rejected(
        &self,
        derived: &dyn DerivedRows,
        rejections: BTreeMap<u64, Rejection>,
    ) -> Result<Range<u64>, Fault> {
        let (received_at, mut rows) = (self.shared.platform.now(), Vec::new());
        for (seq, rejection) in rejections {
            let (reason, json) = derived.rejected(seq, &rejection)?;
            rows.push(SetAsideRow { seq, received_at, reason, json });
        }
        self.append(|logs| &mut logs.set_aside, Encoded::of_rows(rows.into_iter()))
    }

    fn append(
        &self,
        log_of: fn(&mut LetterLogs) -> &mut LetterLog,
        letters: Encoded,
    ) -> Result<Range<u64>, Fault> {
        let shared = &self.shared;
        let size_bytes = shared.dead_letter_bytes() + letters.payload.len() as u64;
        if self.obeys_quota && letters.count > 0 && size_bytes > max_letter_bytes(shared) {
            return Err(no_room_for_letters(shared).too_large());
        }
        let ids =
            log_of(&mut self.logs.lock()).append(&shared.vault, &letters, shared.platform.now());
        ids.map_err(|error| self.fault_of(error))
    }

    fn fault_of(&self, error: SpoolError) -> Fault {
        let is_too_large = self.may_shrink && error.is_disk_full();
        let fault = self.shared.fault_of(error);
        if is_too_large { fault.too_large() } else { fault }
    }
}

/// A little under the quota, since the last letter is stored whatever its size.
pub(super) fn max_letter_bytes(shared: &Shared) -> u64 {
    shared.spec.spool_max_bytes - shared.spec.spool_max_bytes / 32
}

pub(super) fn no_room_for_letters(shared: &Shared) -> Fault {
    Fault::halt(format!(
        "dead letters and {}s fill the `spool.max_size` of {}; replay or drop them, or raise it",
        shared.platform.wording.set_aside_row,
        ByteSize(shared.spec.spool_max_bytes)
    ))
}

impl Lane {
    pub(super) fn letter_writer(&self, plan: &Plan) -> LetterWriter {
        let is_unseen = self.guarantee == Guarantee::ExactlyOnce && self.may_replan(plan);
        let may_repeat = self.guarantee == Guarantee::AtLeastOnce && self.state.stages.is_empty();
        LetterWriter {
            shared: self.shared.clone(),
            logs: self.letters.clone(),
            may_shrink: is_unseen || may_repeat,
            // A replay frees as much as it stores, and is how a full quota is emptied.
            obeys_quota: is_unseen && plan.replay.is_empty() && self.size_of(plan) > 1,
        }
    }

    /// Stores the batch's dead letters, and works out what committing it will mean.
    pub(super) async fn settle(
        &mut self,
        plan: &Plan,
        batch: &Batch,
        outcome: Outcome,
    ) -> Result<Prepared, Fault> {
        let read_progress = std::mem::take(&mut *batch.read_progress.lock());
        let Some(stored) = read_progress.stored_count else {
            return Err(Fault::halt("the target did not read its whole batch; this is a bug"));
        };
        let mut rejections = read_progress.rejections;
        for (seq, rejection) in outcome.rejections {
            rejections.entry(seq).or_insert(rejection);
        }
        let (writer, refused) =
            (self.letter_writer(plan), rejections.split_off(&FIRST_DERIVED_SEQ));
        let forwarded = self.forward(batch, &mut rejections).await?;
        let mut set_aside = self.letters.lock().planned_set_aside.clone();
        if let Some(derived) = &outcome.derived_rows {
            set_aside.insert(writer.append_rejected(&**derived, refused)?);
        }
        let mut stages = StoredStages::new();
        for (name, update) in outcome.stages {
            self.has_stale_base |= update.base.is_some();
            let stored = blocking(|| self.state.store_update(&self.shared.vault, name, update));
            stages.insert(name.to_owned(), stored.map_err(|error| writer.fault_of(error))?);
        }
        let dead = match &plan.prepared {
            _ if rejections.is_empty() => 0..0,
            Some(earlier) if rejections == self.written_rejections => earlier.dead.clone(),
            _ => write_dead_letters(&writer, batch, &rejections)?,
        };
        self.written_rejections = rejections;
        let counts = Counts {
            delivered: stored - (dead.end - dead.start) - forwarded,
            discarded: 0,
            lost: self.size_of(plan) - stored,
            rows: outcome.rows,
            rescued: outcome.rescued,
            no_rows: outcome.no_rows,
            filtered: outcome.filtered,
            stale: outcome.stale,
            duplicates: batch.offsets.as_ref().map_or(0, |it| it.left_out()),
            forwarded,
            set_aside: set_aside.len(),
        };
        let target_state = outcome.state.map(|state| Blob(state.into()));
        let intent = Some(Blob(outcome.intent.into()));
        let Outcome { held, leaves_no_mark, wake_at, .. } = outcome;
        Ok(Prepared {
            counts,
            dead,
            set_aside,
            stages,
            target_state,
            intent,
            held,
            leaves_no_mark,
            offsets: batch.offsets.as_ref().map(|it| it.after_commit(leaves_no_mark)),
            wake_at,
        })
    }

    /// Sends dead letters on, if the consumer has a target for them. It takes them out of
    /// `rejections`, and returns their count.
    async fn forward(
        &mut self,
        batch: &Batch,
        rejections: &mut BTreeMap<u64, Rejection>,
    ) -> Result<u64, Fault> {
        let (shared, count) = (self.shared.clone(), rejections.len());
        while shared.spec.dead_letters_to.is_some() && !rejections.is_empty() {
            match shared.forwarder.send(&shared, &self.spec.name, batch, rejections).await {
                Ok(refused) => {
                    rejections.retain(|seq, _| refused.contains(seq));
                    break;
                }
                // This target has the other messages by now, and would get them with each attempt.
                Err(fault) if self.guarantee != Guarantee::ExactlyOnce => {
                    self.pause(&fault);
                    tokio::time::sleep(wait_after(&fault, &mut self.backoff)).await;
                }
                Err(fault) => return Err(fault),
            }
        }
        Ok((count - rejections.len()) as u64)
    }
}

fn write_dead_letters(
    writer: &LetterWriter,
    batch: &Batch,
    rejections: &BTreeMap<u64, Rejection>,
) -> Result<Range<u64>, Fault> {
    let end_id = || writer.logs.lock().dead_log().end_seq();
    let first_id = end_id();
    for records in (batch.feed)(Detail::Chosen(rejections.keys().copied().collect())) {
        let records = records?;
        let letters = records.iter().filter_map(|it| Some((it, rejections.get(&it.seq)?)));
        writer.append(|logs| &mut logs.dead, Encoded::of(letters))?;
    }
    Ok(first_id..end_id())
}
