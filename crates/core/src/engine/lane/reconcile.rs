//! Connecting to the target, and comparing its mark with what the lane knows.

use super::Lane;
use crate::engine::state::{self, Confirmed, Gap};
use crate::engine::status::notices_of;
use crate::{Fault, LaneContext, Mark, Pending, SpoolId, Writer};

impl Lane {
    pub(super) async fn connect(&mut self) -> Result<Box<dyn Writer>, Fault> {
        self.look_ahead()?;
        if self.letters.lock().has_garbage(&self.state) {
            self.save()?;
        }
        let in_doubt = self.state.prepared().map(|(plan, _)| plan.mark);
        if let Some(mark) = in_doubt.filter(|mark| mark.spool != self.shared.spool) {
            self.resolve_forked(mark).await?;
        }
        let (writer, held) = self.recover(self.shared.spool).await?;
        self.reconcile(held)?;
        if self.state.plan.as_ref().is_some_and(|plan| plan.is_skipped) {
            self.state.abandon_plan();
            self.forget_plan();
        }
        Ok(writer)
    }

    async fn recover(&mut self, spool: SpoolId) -> Result<(Box<dyn Writer>, Option<Mark>), Fault> {
        let context = LaneContext {
            consumer: self.shared.spec.name.clone(),
            lane_name: self.spec.name.clone(),
            spool,
            lane: self.state.id,
            last_mark: self.state.last_mark,
            vault: Some(self.shared.vault.clone()),
            notices: self.shared.notices.lane(self.index).clone(),
            is_awaited: false,
        };
        let mut writer = self.spec.target.open(context).await?;
        let pending = self.state.prepared().and_then(|(plan, prepared)| {
            Some(Pending { mark: plan.mark, intent: prepared.intent.as_ref()?.0.to_vec() })
        });
        let held = writer.recover(pending.as_ref()).await?;
        Ok((writer, held))
    }

    /// Only under the old spool's id can the target tell whether it has the batch that a fork
    /// found in the middle of its commit.
    async fn resolve_forked(&mut self, mark: Mark) -> Result<(), Fault> {
        let held = self.recover(mark.spool).await.map(|(_, held)| held);
        self.spec.target.close().await;
        if held? == Some(mark) {
            self.note_committed();
        }
        self.state.plan = None;
        self.state.forget_marks_unless_of(self.shared.spool);
        self.forget_plan();
        Ok(())
    }

    fn reconcile(&mut self, held: Option<Mark>) -> Result<(), Fault> {
        let last = self.state.last_mark;
        if self.state.prepared().is_some_and(|(plan, _)| Some(plan.mark) == held) {
            self.note_committed();
        } else if let Some(held) = held
            && last.is_none_or(|last| last != held && last.batch <= held.batch)
        {
            return Err(Fault::halt(format!(
                "{} holds batch {held}, which this data folder never wrote: the folder was restored \
                 from an older copy, or a copy of it is in use. Nothing was skipped. `forebay spool \
                 fork {}` goes on under a new id, and may deliver some messages again",
                self.spec.address, self.shared.spec.name
            )));
        }
        if self.spec.target.keeps_marks() { self.check_for_gap(held) } else { Ok(()) }
    }

    /// Fails while the target lacks a batch that it once had.
    fn check_for_gap(&mut self, held: Option<Mark>) -> Result<(), Fault> {
        let (state, before) = (&self.state, self.state.gap.clone());
        let lacks = |confirmed: &Confirmed| held.is_none_or(|it| it.batch < confirmed.mark.batch);
        let gap = state.confirmed.filter(lacks).map(|Confirmed { mark, from_seq }| {
            let seqs =
                held.map_or(from_seq, |held| held.next_seq).min(mark.next_seq)..mark.next_seq;
            let since = before.as_ref().map_or_else(|| self.shared.platform.now(), |it| it.since);
            Gap { why: self.explain_gap(&seqs), seqs, held, since }
        });
        let from_seq = state.first_seq;
        if let Some(mark) = held.filter(|_| state.confirmed.is_none()) {
            self.state.confirmed = Some(Confirmed { mark, from_seq });
            self.save_soon();
        }
        if gap != before {
            self.state.gap = gap;
            self.meet_gap_with_earlier_rewind();
            self.save_soon();
        }
        let gap = self.state.gap.as_ref();
        let notices =
            notices_of(&self.state, self.shared.messages.end_seq(), self.shared.platform.wording);
        let live = &mut self.shared.live.lock().lanes[self.index];
        // A stop clears the error, and goes by the notices to say what is left.
        (live.wants_from_seq, live.status.notices) = (gap.map(|gap| gap.seqs.start), notices);
        gap.map_or(Ok(()), |gap| Err(Fault::halt(&gap.why)))
    }

    /// An operator may rewind a lane before it has seen the restored target.
    fn meet_gap_with_earlier_rewind(&mut self) {
        let (state, now) = (&mut self.state, self.shared.platform.now());
        let Some(seqs) = state.gap.as_ref().map(|gap| gap.seqs.clone()) else { return };
        if seqs.is_empty() || state.next_seq > seqs.start || state.prepared().is_some() {
            return;
        }
        let has = seqs.start - state.next_seq;
        if state.is_rewound_as_needed && state.stages.is_empty() && has > 0 {
            state.abandon_plan();
            state.next_seq = seqs.start;
            state.accepted_again = state.accepted_again.saturating_sub(has);
            let what = format!("left out rewound messages that the target has: {has}");
            state::record(&mut state.actions, now, what);
            self.planner.restart_at(seqs.start);
            self.forget_plan();
        }
        self.state.close_gap(now);
    }

    fn explain_gap(&self, seqs: &std::ops::Range<u64>) -> String {
        let command = |verb: &str| {
            format!("`forebay lane {verb} {} {} --yes`", self.shared.spec.name, self.spec.name)
        };
        let (start_seq, wording) = (self.shared.messages.start_seq(), self.shared.platform.wording);
        let has_stage_state = !self.state.stages.is_empty();
        let what = match seqs {
            _ if seqs.is_empty() => "the dead letters or rewound messages".to_owned(),
            _ if has_stage_state => {
                format!("the {}s of messages {} to {}", wording.result, seqs.start, seqs.end - 1)
            }
            _ => format!("messages {} to {}", seqs.start, seqs.end - 1),
        };
        let again = if seqs.is_empty() || start_seq >= seqs.end {
            "The spool cannot give them again".to_owned()
        } else if has_stage_state {
            wording.lost_results_help.to_owned()
        } else if start_seq > seqs.start {
            format!("{} delivers those that the spool has, from {start_seq} on", command("rewind"))
        } else {
            format!("{} delivers them again", command("rewind"))
        };
        format!(
            "{} no longer holds {what} that it was given: it was restored from an older backup, \
             dropped or replaced. {again}; {} goes on without them",
            self.spec.address,
            command("resume")
        )
    }
}
