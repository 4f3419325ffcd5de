//! Group commit: whatever arrived during the last sync becomes the next frame.
//!
//! What the spooler remembers changes only after a frame is durable. So a duplicate is only ever
//! matched with an original that is safe, or that shares its frame.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use forebay_spool::{Appender, FrameBuffer, Lock, Log, SpoolError};

use super::backlog::{self, FrameBacklog};
use super::codec;
use super::dedup::{IdSet, id_of};
use super::feed::Notes;
use super::shared::Shared;
use super::state::{self, INTAKE, IntakeState};
use crate::offsets::Span;
use crate::{Delivery, Identity, Incoming, Offset, Timestamp};

pub(super) struct Spooler {
    shared: Arc<Shared>,
    messages: Appender,
    ids_log: Appender,
    ids: IdSet,
    state: IntakeState,
    /// Whether `state` has changes that neither a frame nor its document holds.
    unrecorded: bool,
    has_seen_a_message: bool,
    /// By partition, the offsets since its last stored message, which `dedup` has all dropped.
    dropped: BTreeMap<String, Offset>,
    /// A write under way may outlive the consumer's handle.
    _lock: Arc<Lock>,
}

impl IntakeState {
    /// Catches up with the frames that were written after this state was saved.
    pub(super) fn catch_up(
        &mut self,
        messages: &Log,
        mut each: impl FnMut(&Notes, Timestamp),
    ) -> Result<(), SpoolError> {
        let mut reader = messages.reader(self.through_seq.max(messages.start_seq()));
        while let Some(frame) = reader.next_frame()? {
            if !frame.is_gap() {
                let notes = Notes::of(&frame)?;
                each(&notes, Timestamp::from_micros(frame.time_micros()));
                self.absorb(notes);
            }
        }
        Ok(())
    }

    fn absorb(&mut self, notes: Notes) {
        self.duplicates = self.duplicates.max(notes.duplicates);
        self.has_offsets |= !notes.spans.is_empty();
        for (stream, position) in notes.positions {
            match position {
                Some(position) => self.positions.insert(stream, position),
                None => self.positions.remove(&stream),
            };
        }
    }
}

impl Spooler {
    pub(super) fn recover(
        shared: Arc<Shared>,
        messages: Appender,
        ids_log: Appender,
        mut state: IntakeState,
        lock: Arc<Lock>,
    ) -> Result<Self, SpoolError> {
        let mut ids = IdSet::load(ids_log.log(), shared.spec.dedup.clone())?;
        state.catch_up(messages.log(), |notes, at| {
            notes.ids.iter().for_each(|id| ids.insert(*id, at));
        })?;
        let spooler = Self {
            shared,
            messages,
            ids_log,
            ids,
            state,
            unrecorded: false,
            has_seen_a_message: false,
            dropped: BTreeMap::new(),
            _lock: lock,
        };
        spooler.publish();
        Ok(spooler)
    }

    pub(super) fn state(&self) -> &IntakeState {
        &self.state
    }

    /// Makes every message of these deliveries durable, or finds that it already is.
    pub(super) fn store(
        &mut self,
        deliveries: &[Delivery],
        size_bytes: usize,
    ) -> Result<(), SpoolError> {
        let now = self.shared.platform.now();
        self.ids.expire(now);
        self.check_rule(deliveries);
        let (mut notes, fresh) = self.deduplicate(deliveries);
        notes.spans = match self.shared.spec.dedup.rule {
            Some(_) => self.bridged_spans(deliveries, &fresh),
            None => Span::all_of(fresh.iter().map(|it| it.offset.as_ref())),
        };
        // Before a lane can see the frame.
        self.shared.live.lock().has_offsets |= !notes.spans.is_empty();
        if fresh.is_empty() {
            self.unrecorded = true;
        } else {
            self.shared.vault.hold_reserve(self.shared.spec.reserve_bytes())?;
            let mut frame = FrameBuffer::with_capacity(size_bytes + size_bytes / 16);
            notes.backlog = backlog::told_by(deliveries).map(|it| FrameBacklog::new(it, &fresh));
            notes.put(&mut frame);
            for incoming in &fresh {
                let (message, defect) = (&incoming.message, incoming.defect.as_deref());
                codec::put_entry(&mut frame, |out| codec::put_message(out, message, defect));
            }
            self.messages.append(frame, fresh.len() as u64, now.as_micros())?;
        }
        // A sender that is told of a position sends only what follows it, so the position must
        // last even when `dedup` left no message to write it with.
        let must_save = fresh.is_empty() && notes.positions.values().any(Option::is_some);
        notes.ids.iter().for_each(|id| self.ids.insert(*id, now));
        self.state.absorb(notes);
        self.publish();
        self.shared.work.notify_waiters();
        if must_save { self.checkpoint() } else { Ok(()) }
    }

    /// Tells the lanes what is left after these deliveries, whose messages must be stored.
    pub(super) fn publish_backlog(&self, deliveries: &[Delivery]) {
        let Some(backlog) = backlog::told_by(deliveries) else { return };
        let caught_up_seq = backlog.is_empty().then(|| self.messages.log().end_seq());
        let mut live = self.shared.live.lock();
        (live.caught_up_seq, live.source_is_behind) = (caught_up_seq, caught_up_seq.is_none());
        if live.lanes.iter().any(|lane| lane.waits_for_backlog) {
            self.shared.work.notify_waiters();
        }
    }

    /// A misspelt `dedup` would otherwise remove nothing, and give no sign of it.
    fn check_rule(&mut self, deliveries: &[Delivery]) {
        let spec = &self.shared.spec;
        if let Some(first) = deliveries.iter().find_map(|delivery| delivery.messages.first())
            && !std::mem::replace(&mut self.has_seen_a_message, true)
            && let Some(rule) = &spec.dedup.rule
        {
            let lacks_id = id_of(first, &spec.source_address, Some(rule)).is_none();
            let warning = "the first message lacks what `dedup` names; check the name";
            self.shared.notices.source.set("dedup", lacks_id.then(|| warning.into()));
        }
    }

    /// Separates new messages from redeliveries.
    fn deduplicate<'a>(&self, deliveries: &'a [Delivery]) -> (Notes, Vec<&'a Incoming>) {
        let spec = &self.shared.spec;
        let mut notes = Notes { duplicates: self.state.duplicates, ..Notes::default() };
        let (mut fresh, mut in_frame) = (Vec::new(), HashSet::new());
        for delivery in deliveries {
            fresh.reserve(delivery.messages.len());
            for incoming in &delivery.messages {
                if !self.advances(&mut notes, &incoming.identity) {
                    notes.duplicates += 1;
                    continue;
                }
                if let Some(id) = id_of(incoming, &spec.source_address, spec.dedup.rule.as_ref()) {
                    if self.ids.contains(&id) || !in_frame.insert(id) {
                        notes.duplicates += 1;
                        continue;
                    }
                    notes.ids.push(id);
                }
                fresh.push(incoming);
            }
            notes.positions.extend(delivery.ended_streams.iter().map(|it| (it.clone(), None)));
        }
        (notes, fresh)
    }

    /// Has each stored message cover the duplicates just before it, so that they leave no hole.
    fn bridged_spans(&mut self, deliveries: &[Delivery], fresh: &[&Incoming]) -> Vec<Span> {
        let (mut fresh, mut offsets) = (fresh.iter().peekable(), Vec::new());
        for incoming in deliveries.iter().flat_map(|delivery| &delivery.messages) {
            let offset = incoming.offset.clone().map(|mut offset| {
                let before = self.dropped.remove(&offset.partition.name);
                let before = before
                    .filter(|it| it.partition == offset.partition && it.at + 1 == offset.from);
                offset.from = before.map_or(offset.from, |it| it.from);
                offset
            });
            match fresh.next_if(|it| std::ptr::eq(**it, incoming)) {
                Some(_) => offsets.push(offset),
                None if self.advances(&mut Notes::default(), &incoming.identity) => {
                    self.dropped.extend(offset.map(|it| (it.partition.name.clone(), it)));
                }
                // It was read before, and perhaps by another node.
                None => {}
            }
        }
        Span::all_of(offsets.iter().map(Option::as_ref))
    }

    /// Notes the position, unless it is at or below its stream's.
    fn advances(&self, notes: &mut Notes, identity: &Identity) -> bool {
        let Identity::Position { stream, position } = identity else { return true };
        if let Some(highest) = notes.positions.get_mut(&**stream) {
            let advances = *highest < Some(*position);
            *highest = (*highest).max(Some(*position));
            return advances;
        }
        let advances = self.state.positions.get(&**stream) < Some(position);
        if advances {
            notes.positions.insert(stream.to_string(), Some(*position));
        }
        advances
    }

    /// Whether a finished segment waits for a [`checkpoint`](Self::checkpoint).
    pub(super) fn holds_a_segment(&self) -> bool {
        self.messages.log().sealed_seq() > self.state.through_seq
    }

    /// Saves what the frames say of the source, so that they can be released.
    pub(super) fn checkpoint(&mut self) -> Result<(), SpoolError> {
        let through_seq = self.messages.log().end_seq();
        if through_seq == self.state.through_seq && !self.unrecorded {
            return Ok(());
        }
        let (vault, now) = (&self.shared.vault, self.shared.platform.now());
        vault.with_reserve(|| self.ids.save(&mut self.ids_log, now))?;
        state::save(vault, INTAKE, &IntakeState { through_seq, ..self.state.clone() })?;
        (self.state.through_seq, self.unrecorded) = (through_seq, false);
        self.publish();
        self.shared.progress.notify_waiters();
        Ok(())
    }

    /// Ends the segment, so that every message stored so far can be released once delivered.
    pub(super) fn seal(&mut self) -> Result<(), SpoolError> {
        self.messages.seal(self.shared.platform.now().as_micros())?;
        self.shared.progress.notify_waiters();
        self.checkpoint()
    }

    fn publish(&self) {
        let mut live = self.shared.live.lock();
        live.duplicates = self.state.duplicates;
        live.intake_saved_seq = self.state.through_seq;
        live.has_offsets |= self.state.has_offsets;
    }
}
