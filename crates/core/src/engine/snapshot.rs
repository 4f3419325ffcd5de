//! A consumer's folder as it is on disk. Nothing here changes a file or takes a lock.

use std::ops::Range;
use std::path::Path;

use bytes::Bytes;
use forebay_spool::{Keyring, Log, SpoolError, Tail, Vault};

use super::dead::Letters;
use super::feed::SpooledRecords;
use super::notices::NoticeState;
use super::state::{self, INTAKE, IntakeState, LaneState, MANIFEST, MESSAGES_LOG, Manifest};
use super::{
    AdminError, ConsumerStatus, DeadLetter, LanePhase, LaneStatus, Platform, SpoolStatus, Wording,
};
use crate::batch::Detail;
use crate::{Record, SourceContext, Timestamp, notice};

/// A live process may release or extend a file while it is read, which can look like damage.
const ATTEMPTS: usize = 4;

pub struct Snapshot {
    pub(super) manifest: Manifest,
    pub(super) intake: IntakeState,
    pub(super) lanes: Vec<StoredLane>,
    pub(super) messages: Log,
    pub(super) notices: NoticeState,
    pub(super) tail: Tail,
    wording: &'static Wording,
}

pub(super) struct StoredLane {
    pub(super) state: LaneState,
    pub(super) dead_log: Log,
    pub(super) dead_tail: Tail,
    pub(super) set_aside_log: Log,
    pub(super) set_aside_tail: Tail,
}

impl StoredLane {
    pub(super) fn open(vault: &Vault, state: LaneState) -> Result<Self, SpoolError> {
        let (dead_log, dead_tail) = Log::open(vault, &state::dead_log(state.id))?;
        dead_tail.check(&dead_log, state.needed_letters().end())?;
        let (set_aside_log, set_aside_tail) = Log::open(vault, &state::set_aside_log(state.id))?;
        set_aside_tail.check(&set_aside_log, state.needed_set_aside_entries().end())?;
        Ok(Self { state, dead_log, dead_tail, set_aside_log, set_aside_tail })
    }
}

impl Snapshot {
    /// `None` if the consumer has never run. Beside a live process it is up to 200 ms behind.
    pub fn open(
        platform: &Platform,
        dir: &Path,
        keys: &Keyring,
    ) -> Result<Option<Self>, SpoolError> {
        let Some(vault) = Vault::open(&platform.env, dir, keys)? else { return Ok(None) };
        let read = || Self::of(platform, &vault);
        (1..ATTEMPTS).find_map(|_| read().ok()).map_or_else(read, Ok)
    }

    /// Positions are read before the logs that they point into, which only grow meanwhile.
    pub(super) fn of(platform: &Platform, vault: &Vault) -> Result<Option<Self>, SpoolError> {
        let missing = |name: &str| SpoolError::damaged(&vault.path(name), 0, "it is missing");
        let Some(manifest) = state::load::<Manifest>(vault, MANIFEST)? else {
            let has_messages = vault.names()?.iter().any(|name| name == MESSAGES_LOG);
            return if has_messages { Err(missing(MANIFEST)) } else { Ok(None) };
        };
        let intake: IntakeState = state::load(vault, INTAKE)?.unwrap_or_default();
        let mut lanes = Vec::new();
        for entry in &manifest.lanes {
            let name = state::lane_document(entry.id);
            let mut state: LaneState = state::load(vault, &name)?.ok_or_else(|| missing(&name))?;
            state.forget_marks_unless_of(manifest.spool);
            state.hide_webhook_path();
            lanes.push(StoredLane::open(vault, state)?);
        }
        let (messages, tail) = Log::open(vault, MESSAGES_LOG)?;
        let positions = lanes.iter().map(|lane| lane.state.read_to_seq());
        tail.check(&messages, positions.fold(intake.through_seq, u64::max))?;
        let (notices, wording) = (NoticeState::load(vault), platform.wording);
        Ok(Some(Self { manifest, intake, lanes, messages, notices, tail, wording }))
    }

    /// The counts of a stopped consumer.
    pub fn status(&self) -> Result<ConsumerStatus, SpoolError> {
        let mut intake = self.intake.clone();
        intake.catch_up(&self.messages, |_, _| ())?;
        let (end_seq, now) = (self.messages.end_seq(), Timestamp::now());
        let mut targets = Vec::new();
        for StoredLane { state, .. } in &self.lanes {
            let mut status = LaneStatus::of(state, end_seq, LanePhase::Stopped, self.wording);
            status.oldest_pending_at = state.oldest_pending_at(&self.messages)?;
            status.notices.extend(notice::current(&self.notices.of_lane(state), now));
            targets.push(status);
        }
        let logs = self.lanes.iter().flat_map(|lane| [&lane.dead_log, &lane.set_aside_log]);
        let spool = SpoolStatus {
            id: self.manifest.spool.to_string(),
            size_bytes: logs.chain([&self.messages]).map(Log::size_bytes).sum(),
            actions: self.manifest.actions.clone(),
            ..SpoolStatus::default()
        };
        Ok(ConsumerStatus {
            received: end_seq + intake.duplicates,
            duplicates: intake.duplicates,
            spool: spool.behind(&targets),
            targets,
            notices: notice::current(&self.notices.source, now),
            ..ConsumerStatus::default()
        })
    }

    /// What its source would be opened with, as far as that is stored.
    pub fn source_context(&self, consumer: &str) -> Result<SourceContext, SpoolError> {
        let (mut intake, mut context) = (self.intake.clone(), SourceContext::new(consumer));
        intake.catch_up(&self.messages, |_, _| ())?;
        context.positions = intake.positions;
        context.first_name = self.manifest.owner.first_name.clone().unwrap_or(context.first_name);
        Ok(context)
    }

    pub fn lane_names(&self) -> Vec<String> {
        self.lanes.iter().map(|lane| lane.state.name.clone()).collect()
    }

    /// A lane's dead letters whose ids lie in `ids`, oldest first, read as they are asked for.
    pub fn dead_letters(
        &self,
        lane: &str,
        ids: Range<u64>,
    ) -> Result<impl Iterator<Item = Result<DeadLetter, SpoolError>> + use<>, AdminError> {
        let lane = self.lane(lane)?;
        Ok(Letters::new(&lane.dead_log, &lane.state.dead.clone().remove(ids)).one_by_one())
    }

    /// The ids of all its dead letters, as runs.
    pub fn dead_letter_ids(&self, lane: &str) -> Result<Vec<Range<u64>>, AdminError> {
        Ok(self.lane(lane)?.state.dead.runs().collect())
    }

    /// The same as [`dead_letters`](Self::dead_letters), for its set-aside rows. The body of each is the row as JSON.
    pub fn set_aside_rows(
        &self,
        lane: &str,
        ids: Range<u64>,
    ) -> Result<impl Iterator<Item = Result<DeadLetter, SpoolError>> + use<>, AdminError> {
        let lane = self.lane(lane)?;
        let (mut ids, first_id) =
            (lane.state.set_aside.clone().remove(ids), lane.state.first_set_aside_id);
        let later = Letters::new(&lane.set_aside_log, &ids.counted_from(first_id)).one_by_one();
        let numbered = move |row: DeadLetter| DeadLetter { id: row.id + first_id, ..row };
        let earlier = Letters::new(&lane.dead_log, &ids.remove(0..first_id)).one_by_one();
        Ok(earlier.chain(later.map(move |row| row.map(numbered))))
    }

    /// What the lane's target keeps between batches, such as an inferred schema.
    pub fn target_state(&self, lane: &str) -> Result<Bytes, AdminError> {
        Ok(self.lane(lane)?.state.target_state.0.clone())
    }

    /// The last `count` messages that the spool still holds, delivered or not, oldest first.
    pub fn newest_records(&self, count: usize) -> Result<Vec<Record>, SpoolError> {
        let end_seq = self.messages.end_seq();
        let from_seq = end_seq.saturating_sub(count as u64).max(self.messages.start_seq());
        let (reader, decrypter) = (self.messages.reader(from_seq), Default::default());
        let frames =
            SpooledRecords { reader, end_seq, decrypter, detail: Detail::Whole, offsets: None };
        Ok(frames.collect::<Result<Vec<_>, _>>()?.concat())
    }

    fn lane(&self, name: &str) -> Result<&StoredLane, AdminError> {
        let lane = self.lanes.iter().find(|lane| lane.state.name == name);
        lane.ok_or_else(|| AdminError::no_such_lane(name, self.lane_names()))
    }
}

impl LaneState {
    pub(super) fn oldest_pending_at(
        &self,
        messages: &Log,
    ) -> Result<Option<Timestamp>, SpoolError> {
        let Some(seq) = self.holds_from_seq() else { return Ok(None) };
        Ok(messages.reader(seq).frame()?.map(|frame| Timestamp::from_micros(frame.time_micros())))
    }
}
