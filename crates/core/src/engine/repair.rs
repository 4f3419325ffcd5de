//! `spool verify` and `spool repair`: one inspection, which either only reports or also repairs.
//!
//! Repair never hides a loss. A lost message becomes a gap that each lane counts as it passes, and
//! a lost position is replaced by an earlier one, which can only deliver messages again.

use std::ops::Range;
use std::path::{Path, PathBuf};

use forebay_spool::{Keyring, Log, SpoolError, Vault};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::Platform;
use super::stages::base_document;
use super::state::{
    self, IDS_LOG, INTAKE, IntakeState, LaneEntry, LaneState, MANIFEST, MESSAGES_LOG, Manifest,
};
use crate::ranges::RangeSet;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Report {
    /// The sequence numbers that the spool holds.
    pub seqs: Range<u64>,
    /// An unacknowledged write that a crash cut short. It is no damage: a start sets it aside.
    pub torn_bytes: u64,
    /// Empty when all is well.
    pub findings: Vec<Finding>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Finding {
    pub path: PathBuf,
    pub offset: u64,
    /// What is damaged, and what repairing it costs.
    pub what: String,
    /// The sequence numbers of the messages that it took.
    pub lost_seqs: Option<Range<u64>>,
}

/// Reads and authenticates everything, and changes nothing. A wrong key and a newer version are
/// errors, and damage is a finding. Beside a live process a write under way can look like damage.
pub fn verify(platform: &Platform, dir: &Path, keys: &Keyring) -> Result<Report, SpoolError> {
    match Vault::open(&platform.env, dir, keys)? {
        Some(vault) => Inspection::run(platform, &vault, false),
        None => Ok(Report::default()),
    }
}

/// Sets aside what [`verify`] finds, so that the consumer can start, and returns those findings.
pub fn repair(platform: &Platform, dir: &Path, keys: &Keyring) -> Result<Report, SpoolError> {
    let _lock = Vault::lock(&platform.env, dir)?;
    let Some(vault) = Vault::open(&platform.env, dir, keys)? else { return Ok(Report::default()) };
    // A dry run first, so that a newer version anywhere stops it before a file is changed.
    let report = Inspection::run(platform, &vault, false)?;
    if !report.findings.is_empty() {
        Inspection::run(platform, &vault, true)?;
    }
    Ok(report)
}

/// The entries that a log holds, less its gaps. After damage it names all that follow.
fn entries_of(log: &Log) -> RangeSet {
    let mut entries = RangeSet::from(log.start_seq()..log.end_seq());
    let mut reader = log.reader(log.start_seq());
    while let Ok(Some(frame)) = reader.next_frame() {
        if frame.is_gap() {
            entries.remove(frame.seqs());
        }
    }
    entries
}

struct Inspection<'a> {
    platform: &'a Platform,
    vault: &'a Vault,
    repairs: bool,
    report: Report,
}

/// What reading a document gave.
enum Read<T> {
    Intact(T),
    Missing,
    Damaged,
}

impl<'a> Inspection<'a> {
    fn run(platform: &'a Platform, vault: &'a Vault, repairs: bool) -> Result<Report, SpoolError> {
        let mut inspection = Self { platform, vault, repairs, report: Report::default() };
        inspection.inspect().map(|()| inspection.report)
    }

    fn inspect(&mut self) -> Result<(), SpoolError> {
        let names = self.vault.names()?;
        let manifest = match self.read::<Manifest>(MANIFEST)? {
            Read::Intact(manifest) => Some(manifest),
            Read::Missing if !names.iter().any(|name| name == MESSAGES_LOG) => return Ok(()),
            Read::Missing | Read::Damaged => None,
        };
        let mut must_fork = manifest.is_none();
        let mut manifest = manifest.unwrap_or_else(|| self.rebuild_manifest(&names));
        let mut lanes = Vec::new();
        for entry in &mut manifest.lanes {
            let mut lane = match self.read::<LaneState>(&state::lane_document(entry.id))? {
                Read::Intact(lane) => Some(lane),
                Read::Missing | Read::Damaged => None,
            };
            if let Some(lane) = &mut lane {
                lane.hide_webhook_path();
                entry.name.clone_from(&lane.name);
            }
            must_fork |= lane.is_none();
            lanes.push(lane);
        }
        if must_fork {
            // A remade lane has forgotten the marks that its target holds, so the fork comes first.
            manifest.spool = Manifest::new(self.platform).spool;
            self.save(MANIFEST, &manifest)?;
        }
        let positions = lanes.iter().flatten().map(LaneState::read_to_seq);
        let read_to_seq = positions.fold(self.intake()?.through_seq, u64::max);
        let messages =
            self.log(MESSAGES_LOG, read_to_seq, "messages", "they are counted as lost")?;
        self.report.seqs = messages.start_seq()..messages.end_seq();
        self.log(IDS_LOG, 0, "remembered ids", "their redeliveries are stored again")?;
        for (entry, lane) in manifest.lanes.iter().zip(lanes) {
            self.lane(entry, lane, messages.start_seq())?;
            let noun =
                format!("rows that `{}` holds for {}", entry.name, self.platform.wording.reader);
            self.log(&state::held_log(entry.id), 0, &noun, "a query that needs them fails")?;
        }
        if self.repairs {
            for finding in &self.report.findings {
                state::record(
                    &mut manifest.actions,
                    self.platform.now(),
                    format!("repaired: {}", finding.what),
                );
            }
        }
        self.save(MANIFEST, &manifest)
    }

    fn rebuild_manifest(&mut self, names: &[String]) -> Manifest {
        self.find(
            MANIFEST,
            "the spool's id cannot be read; it gets a new one, and a batch may be delivered again",
        );
        let documents = names.iter().filter_map(|name| {
            state::lane_of(name).filter(|id| *name == state::lane_document(*id))
        });
        let lanes = documents.map(|id| LaneEntry { id, name: id.to_string() }).collect();
        Manifest { lanes, ..Manifest::new(self.platform) }
    }

    fn intake(&mut self) -> Result<IntakeState, SpoolError> {
        match self.read(INTAKE)? {
            Read::Intact(intake) => Ok(intake),
            Read::Missing => Ok(IntakeState::default()),
            Read::Damaged => {
                self.find(INTAKE, "the source's positions cannot be read; it may be read again");
                self.save(INTAKE, &IntakeState::default()).map(|()| IntakeState::default())
            }
        }
    }

    fn lane(
        &mut self,
        entry: &LaneEntry,
        found: Option<LaneState>,
        start_seq: u64,
    ) -> Result<(), SpoolError> {
        let (name, document) = (&entry.name, state::lane_document(entry.id));
        let read_to_id = found.as_ref().map_or(0, |lane| lane.needed_letters().end());
        let log_name = state::dead_log(entry.id);
        let noun = format!("dead letters of `{name}`");
        let letters =
            self.log(&log_name, read_to_id, &noun, "they are counted as lost when replayed")?;
        let mut lane = found.clone().unwrap_or_else(|| {
            self.find(&document, &format!(
                "the position of `{name}` cannot be read; it starts again at message {start_seq}, \
                 with new counts and a new spool id"
            ));
            let dead = entries_of(&letters);
            let accepted_again = dead.len();
            LaneState { dead, accepted_again, ..LaneState::new(entry.id, name, "", start_seq) }
        });
        if let Some(from_seq) = lane.holds_from_seq().filter(|seq| *seq < start_seq) {
            let lost = from_seq..lane.end_seq(start_seq).min(start_seq);
            let what = format!(
                "messages {from_seq} to {} are missing; `{name}` counts them as lost",
                lost.end - 1
            );
            self.find(MESSAGES_LOG, &what).lost_seqs = Some(lost.clone());
            lane.abandon_plan();
            lane.counts.lost += lost.end - lost.start;
            lane.next_seq = lost.end;
        }
        if lane.needed_letters().first().is_some_and(|id| id < letters.start_seq()) {
            self.find(
                &log_name,
                &format!("the oldest {noun} are missing; they are counted as lost"),
            );
            lane.abandon_plan();
            let gone = 0..letters.start_seq();
            lane.set_aside.remove(0..gone.end.min(lane.first_set_aside_id));
            lane.counts.lost +=
                lane.dead.remove(gone.clone()).len() + lane.replay.remove(gone).len();
        }
        self.set_aside_rows(&mut lane, found.is_none())?;
        self.stages(&mut lane)?;
        if found.as_ref() == Some(&lane) { Ok(()) } else { self.save(&document, &lane) }
    }

    fn set_aside_rows(&mut self, lane: &mut LaneState, is_remade: bool) -> Result<(), SpoolError> {
        let name = state::set_aside_log(lane.id);
        let noun = format!("{}s of `{}`", self.platform.wording.set_aside_row, lane.name);
        let needed = lane.needed_set_aside_entries();
        let log = self.log(&name, needed.end(), &noun, "they are lost")?;
        if is_remade {
            lane.set_aside = entries_of(&log);
        } else if needed.first().is_some_and(|entry| entry < log.start_seq()) {
            self.find(&name, &format!("the oldest {noun} are missing; they are lost"));
            lane.abandon_plan();
            lane.set_aside
                .remove(lane.first_set_aside_id..lane.first_set_aside_id + log.start_seq());
        }
        Ok(())
    }

    fn stages(&mut self, lane: &mut LaneState) -> Result<(), SpoolError> {
        let (id, name, noun) = (lane.id, lane.name.clone(), self.platform.wording.result);
        for (stage, stored) in lane.all_stages() {
            let Some(base) = stored.base else { continue };
            match stored.read_base(self.vault, stage, id) {
                Err(SpoolError::Damaged { .. }) => {
                    let open = stored.summary.open;
                    let what =
                        format!("{open} open {noun}s of `{name}` cannot be read; they are lost");
                    self.find(&base_document(stage, id, base), &what);
                    stored.discard();
                }
                read => drop(read?),
            }
        }
        Ok(())
    }

    fn log(
        &mut self,
        name: &str,
        read_to_seq: u64,
        noun: &str,
        cost: &str,
    ) -> Result<Log, SpoolError> {
        let (log, tail) = Log::open(self.vault, name)?;
        let holds_messages = name == MESSAGES_LOG;
        if holds_messages && tail.check(&log, read_to_seq).is_ok() {
            self.report.torn_bytes = tail.torn_bytes();
        }
        let found = if self.repairs {
            log.repair(read_to_seq, self.platform.now().as_micros())?
        } else {
            log.verify(read_to_seq)?
        };
        for damage in found {
            let Range { start, end } = damage.seqs;
            let what = match end - start {
                0 => format!("bytes between the {noun} are damaged; nothing is lost"),
                _ => format!("{noun} {start} to {} cannot be read; {cost}", end - 1),
            };
            let lost_seqs = (holds_messages && start < end).then_some(damage.seqs);
            self.report.findings.push(Finding {
                path: damage.path,
                offset: damage.offset,
                what,
                lost_seqs,
            });
        }
        Ok(Log::open(self.vault, name)?.0)
    }

    fn read<T: DeserializeOwned>(&self, name: &str) -> Result<Read<T>, SpoolError> {
        match state::load(self.vault, name) {
            Ok(found) => Ok(found.map_or(Read::Missing, Read::Intact)),
            Err(SpoolError::Damaged { path, .. }) => {
                if self.repairs {
                    self.vault.set_aside(&path)?;
                }
                Ok(Read::Damaged)
            }
            Err(error) => Err(error),
        }
    }

    fn save(&self, name: &str, state: &impl Serialize) -> Result<(), SpoolError> {
        if self.repairs { state::save(self.vault, name, state) } else { Ok(()) }
    }

    fn find(&mut self, name: &str, what: &str) -> &mut Finding {
        let (path, what) = (self.vault.path(name), what.to_owned());
        self.report.findings.push_mut(Finding { path, offset: 0, what, lost_seqs: None })
    }
}
