//! A consumer's folder, locked and recovered.
//!
//! Everything is read and checked before anything is written, so a wrong key, a newer version or
//! damage changes no file.

use std::path::Path;

use forebay_spool::{Appender, Keyring, Lock, Log, LogOptions, SpoolError, Vault};

use super::letters::LetterLogs;
use super::snapshot::StoredLane;
use super::state::{self, IDS_LOG, IntakeState, LaneState, MANIFEST, Manifest};
use super::{Platform, Snapshot};
use crate::SpoolId;

/// For the ids and dead letters, which are written seldom.
const SIDE_LOG: LogOptions = LogOptions::new(4 << 20, false);

pub struct LockedSpool {
    pub(super) lock: Lock,
    pub(super) platform: Platform,
    pub(super) vault: Vault,
    pub(super) manifest: Manifest,
    pub(super) intake: IntakeState,
    pub(super) messages: Appender,
    pub(super) ids: Appender,
    pub(super) lanes: Vec<OpenLane>,
}

pub(super) struct OpenLane {
    pub(super) state: LaneState,
    pub(super) letters: LetterLogs,
}

impl OpenLane {
    pub(super) fn recover(lane: StoredLane) -> Result<Self, SpoolError> {
        let StoredLane { mut state, dead_log, dead_tail, set_aside_log, set_aside_tail } = lane;
        if state.first_set_aside_id == state::no_set_aside_log() {
            state.first_set_aside_id = dead_log.end_seq();
        }
        let dead = Appender::recover(&dead_log, &dead_tail, SIDE_LOG)?;
        let set_aside = Appender::recover(&set_aside_log, &set_aside_tail, SIDE_LOG)?;
        Ok(Self { letters: LetterLogs::new(&state, dead, set_aside), state })
    }
}

impl LockedSpool {
    /// Makes the folder if it is new; its parent must exist. It blocks on the disk.
    pub fn open(platform: &Platform, dir: &Path, keys: &Keyring) -> Result<Self, SpoolError> {
        let lock = Vault::lock(&platform.env, dir)?;
        let vault = Vault::open_or_create(&platform.env, dir, keys)?;
        let Snapshot { manifest, intake, lanes, messages, tail, .. } = loop {
            match Snapshot::of(platform, &vault)? {
                Some(snapshot) => break snapshot,
                None => state::save(&vault, MANIFEST, &Manifest::new(platform))?,
            }
        };
        let (ids, ids_tail) = Log::open(&vault, IDS_LOG)?;
        ids_tail.check(&ids, 0)?;
        lanes.iter().try_for_each(|lane| check_starts(lane, &messages))?;

        vault.mend_key_copies(keys)?;
        if tail.torn_bytes() > 0 {
            tracing::warn!(
                "set aside {} bytes of a write to {} that a crash cut short; none of it had been \
                 acknowledged",
                tail.torn_bytes(),
                messages.dir().display()
            );
        }
        Ok(Self {
            messages: Appender::recover(&messages, &tail, SIDE_LOG)?,
            ids: Appender::recover(&ids, &ids_tail, SIDE_LOG)?,
            lanes: lanes.into_iter().map(OpenLane::recover).collect::<Result<_, _>>()?,
            platform: platform.clone(),
            lock,
            vault,
            manifest,
            intake,
        })
    }
}

impl Manifest {
    pub(super) fn new(platform: &Platform) -> Self {
        let spool = SpoolId(u64::from_le_bytes(platform.env.random()));
        Self { spool, lanes: Vec::new(), actions: Vec::new(), owner: Default::default() }
    }
}

/// Fails if a log no longer reaches back to what the lane needs.
fn check_starts(lane: &StoredLane, messages: &Log) -> Result<(), SpoolError> {
    let needs = [
        (messages, lane.state.holds_from_seq()),
        (&lane.dead_log, lane.state.needed_letters().first()),
        (&lane.set_aside_log, lane.state.needed_set_aside_entries().first()),
    ];
    for (log, needed) in needs {
        if let Some(needed) = needed.filter(|needed| *needed < log.start_seq()) {
            let (name, last) = (&lane.state.name, log.start_seq() - 1);
            let what = format!("entries {needed} to {last}, which `{name}` needs, are missing");
            return Err(SpoolError::damaged(log.dir(), 0, what));
        }
    }
    Ok(())
}
