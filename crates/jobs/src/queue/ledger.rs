//! The ledger on disk: an encrypted log whose frames are lists of events, and a checkpoint that
//! spares a start from reading the history.

use std::ops::Range;
use std::path::Path;
use std::time::Duration;

use forebay_core::document::Version;
use forebay_core::{Mark, Timestamp};
use forebay_spool::{
    Appender, Env, FrameBuffer, Keyring, Lock, Log, LogOptions, SpoolError, Vault,
};
use serde::{Deserialize, Serialize};

use super::JobsStatus;
use super::open_runs::{Event, OpenRuns};
use super::totals::Totals;
use crate::Run;

const VERSION: Version<1> = Version(2);
const LOG: &str = "runs";
const CHECKPOINT: &str = "runs.state";
const OPTIONS: LogOptions = LogOptions::new(4 << 20, true);

/// Every run that was queued before `first_frame` has been reported.
#[derive(Default, PartialEq, Serialize, Deserialize)]
struct Checkpoint {
    first_frame: u64,
    end_frame: u64,
    last_mark: Option<Mark>,
    /// As they stand at `end_frame`.
    #[serde(default)]
    totals: Totals,
}

/// The ledger, locked and recovered.
pub struct Ledger {
    vault: Vault,
    appender: Appender,
    checkpoint: Checkpoint,
    pub(super) open_runs: OpenRuns,
    _lock: Lock,
}

/// The ledger as it is on disk. It changes nothing, and works beside a live process.
pub struct History {
    log: Log,
    checkpoint: Checkpoint,
}

fn read_checkpoint(vault: &Vault) -> Result<Checkpoint, SpoolError> {
    Ok(VERSION.load(vault, CHECKPOINT)?.unwrap_or_default())
}

impl Ledger {
    /// Makes the folder if it is new. It blocks on the disk.
    pub fn open(dir: &Path, keys: &Keyring) -> Result<Self, SpoolError> {
        let env = Env::system();
        let lock = Vault::lock(&env, dir)?;
        let vault = Vault::open_or_create(&env, dir, keys)?;
        let checkpoint = read_checkpoint(&vault)?;
        let (log, tail) = Log::open(&vault, LOG)?;
        tail.check(&log, checkpoint.end_frame)?;
        let history = History { log, checkpoint };
        let open_runs = history.open_runs()?;
        let appender = Appender::recover(&history.log, &tail, OPTIONS)?;
        Ok(Self { vault, appender, checkpoint: history.checkpoint, open_runs, _lock: lock })
    }

    /// Sets damaged frames aside, and returns how many there were.
    pub fn repair(dir: &Path, keys: &Keyring) -> Result<u64, SpoolError> {
        let env = Env::system();
        let _lock = Vault::lock(&env, dir)?;
        let Some(vault) = Vault::open(&env, dir, keys)? else { return Ok(0) };
        let end_frame = match read_checkpoint(&vault) {
            Err(SpoolError::Damaged { .. }) => vault.remove(CHECKPOINT).map(|()| 0)?,
            other => other?.end_frame,
        };
        let found = Log::open(&vault, LOG)?.0.repair(end_frame, Timestamp::now().as_micros())?;
        Ok(found.iter().map(|damage| damage.seqs.end - damage.seqs.start).sum())
    }

    /// Stores the events durably, all or none, and returns their frame's number.
    pub(super) fn append(&mut self, events: &[Event]) -> Result<u64, SpoolError> {
        let frame = FrameBuffer::holding(&VERSION.encode(&events));
        Ok(self.appender.append(frame, 1, Timestamp::now().as_micros())?.start)
    }

    pub(super) fn has_finished_a_segment(&self) -> bool {
        self.appender.log().sealed_seq() > self.checkpoint.end_frame
    }

    /// Ends the segment, so that its history can expire.
    pub(super) fn seal(&mut self) -> Result<(), SpoolError> {
        self.appender.seal(Timestamp::now().as_micros())
    }

    /// Moves the checkpoint, and deletes the history before it that is older than `keep`.
    pub(super) fn tidy(
        &mut self,
        oldest_open_frame: Option<u64>,
        (last_mark, totals): (Option<Mark>, Totals),
        keep: Duration,
    ) -> Result<(), SpoolError> {
        let log = self.appender.log();
        let end_frame = log.end_seq();
        let checkpoint = Checkpoint {
            first_frame: oldest_open_frame.unwrap_or(end_frame),
            end_frame,
            last_mark,
            totals,
        };
        if checkpoint != self.checkpoint {
            self.vault.write_document(CHECKPOINT, &VERSION.encode(&checkpoint))?;
            self.checkpoint = checkpoint;
        }
        let expired = Timestamp::now().saturating_sub(keep).as_micros();
        while log.release_oldest(self.checkpoint.first_frame, Some(expired))? {}
        Ok(())
    }
}

impl History {
    /// `None` if no job has ever been asked for.
    pub fn open(dir: &Path, keys: &Keyring) -> Result<Option<Self>, SpoolError> {
        let Some(vault) = Vault::open(&Env::system(), dir, keys)? else { return Ok(None) };
        let read = || -> Result<_, SpoolError> {
            let checkpoint = read_checkpoint(&vault)?;
            let (log, tail) = Log::open(&vault, LOG)?;
            tail.check(&log, checkpoint.end_frame).map(|()| Some(Self { log, checkpoint }))
        };
        // A live process may be in the middle of a write.
        read().or_else(|_| read()).or_else(|_| read())
    }

    /// `is_held` says whether a run waits for a switch.
    pub fn status(&self, is_held: impl Fn(&Run) -> bool) -> Result<JobsStatus, SpoolError> {
        Ok(self.open_runs()?.status(is_held))
    }

    pub(super) fn frames(&self) -> Range<u64> {
        self.log.start_seq()..self.log.end_seq()
    }

    fn open_runs(&self) -> Result<OpenRuns, SpoolError> {
        let Checkpoint { first_frame, end_frame, last_mark, totals } = &self.checkpoint;
        let mut open_runs = OpenRuns::resuming(*last_mark, totals.clone(), *end_frame);
        let frames = self.frames();
        self.read(frames.start.max(*first_frame)..frames.end, |event, frame| match event {
            Some(event) => open_runs.apply(event, frame),
            None => open_runs.assume_all_started(),
        })?;
        Ok(open_runs)
    }

    /// The numbers rise. `each` gets `None` in place of frames that a repair set aside.
    pub(super) fn read(
        &self,
        numbers: impl IntoIterator<Item = u64>,
        mut each: impl FnMut(Option<Event>, u64),
    ) -> Result<(), SpoolError> {
        let mut reader = self.log.reader(0);
        for number in numbers {
            reader.advance_to(number);
            let Some(frame) = reader.next_frame()? else { break };
            if frame.is_gap() {
                each(None, number);
            } else {
                let events: Vec<Event> = VERSION.decode(&frame.payload()?, self.log.dir())?;
                events.into_iter().for_each(|event| each(Some(event), number));
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use forebay_spool::MasterKey;

    use super::*;
    use crate::{Ending, RunIndex, RunQuery, RunState, testing};

    const GOLDEN: &str = concat!(
        "\u{1}",
        r#"[{"batch":{"spool":1,"lane":2,"batch":3,"next_seq":4,"tag":5}},"#,
        r#"{"queued":{"id":"a","request":{"group":"G","project":"P","version":"v","environment":"e","#,
        r#""job":"J","variables":{"n":"9007199254740993"}},"is_manual":false,"request_message_id":"m","#,
        r#""enqueued_ms":1,"started_ms":null,"ending":null,"attributes":[["k","string","v"]],"#,
        r#""correlation_id":null}},{"started":{"id":"a","at_ms":2}},{"finished":{"id":"a","ending":"#,
        r#"{"error":null,"ended_ms":3,"row_count":7,"tasks":[{"kind":"execute","job":"J","component":"C","#,
        r#""outer_component":"C","succeeded":true,"row_count":7,"started_ms":2,"ended_ms":3,"#,
        r#""message":""}]}}},{"reported":{"id":"a"}}]"#
    );
    const GOLDEN_2: &str = concat!(
        "\u{2}",
        r#"[{"moved":{"name":"s","cursor":{"time":1}}},{"moved":{"name":"s","cursor":null}},"#,
        r#"{"queued":{"id":"a","request":{"group":"G","project":"P","version":"v","environment":"e","#,
        r#""job":"J","variables":{}},"is_manual":false,"request_message_id":null,"enqueued_ms":1,"#,
        r#""started_ms":null,"ending":null,"attributes":[],"correlation_id":null,"origin":"#,
        r#"{"commit":{"cursor":"t","through":{"messages":1,"rows":2}}}}},"#,
        r#"{"moved":{"name":"t","cursor":{"landed":{"messages":1,"rows":2}}}}]"#
    );

    #[test]
    fn events_keep_their_golden_bytes_and_a_newer_version_is_refused() {
        let events: Vec<Event> = VERSION.decode(GOLDEN.as_bytes(), Path::new("")).unwrap();
        assert_eq!(VERSION.encode(&events)[1..], GOLDEN.as_bytes()[1..]);
        let events: Vec<Event> = VERSION.decode(GOLDEN_2.as_bytes(), Path::new("")).unwrap();
        assert_eq!(VERSION.encode(&events), GOLDEN_2.as_bytes());
        let first = b"\x01{\"first_frame\":0,\"end_frame\":0,\"last_mark\":null}";
        assert_eq!(
            VERSION.encode(&VERSION.decode::<Checkpoint>(first, Path::new("")).unwrap())[1..],
            *br#"{"first_frame":0,"end_frame":0,"last_mark":null,"totals":{"cursors":{},"failed":0,"jobs":[]}}"#
        );
        assert!(matches!(
            VERSION.decode::<Vec<Event>>(b"\x03[]", Path::new("")),
            Err(SpoolError::NewerVersion { .. })
        ));
    }

    fn queued(id: &str) -> Event {
        Event::Queued(Run::manual(id.into(), testing::request()).into())
    }

    #[test]
    fn history_expires_but_a_run_that_is_still_open_does_not() {
        let (dir, keys) =
            (tempfile::tempdir().unwrap(), Keyring::new(MasterKey::generate(&Env::system())));
        let mut ledger = Ledger::open(dir.path(), &keys).unwrap();
        let finished = Event::Finished { id: "old".into(), ending: Ending::failure("no") };
        ledger.append(&[queued("old"), finished, Event::Reported { id: "old".into() }]).unwrap();
        ledger.seal().unwrap();
        let open_frame = ledger.append(&[queued("open")]).unwrap();
        ledger.seal().unwrap();
        for (keep, expected) in
            [(Duration::from_secs(600), &["old", "open"][..]), (Duration::ZERO, &["open"])]
        {
            ledger.tidy(Some(open_frame), Default::default(), keep).unwrap();
            let history = History::open(dir.path(), &keys).unwrap().unwrap();
            let runs = RunIndex::default().runs(&history, &RunQuery::default(), 9).unwrap();
            assert_eq!(runs.iter().map(|run| run.id.as_str()).collect::<Vec<_>>(), expected);
        }
    }

    #[test]
    fn after_a_repair_no_run_passes_for_one_that_never_started() {
        let (dir, keys) =
            (tempfile::tempdir().unwrap(), Keyring::new(MasterKey::generate(&Env::system())));
        let mut ledger = Ledger::open(dir.path(), &keys).unwrap();
        ledger.append(&[queued("a")]).unwrap();
        ledger.append(&[Event::Started { id: "a".into(), at_ms: 1 }]).unwrap();
        ledger.seal().unwrap();
        drop(ledger);
        let segment = std::fs::read_dir(dir.path().join(LOG))
            .unwrap()
            .map(|it| it.unwrap().path())
            .min()
            .unwrap();
        let mut bytes = std::fs::read(&segment).unwrap();
        *bytes.last_mut().unwrap() ^= 1;
        std::fs::write(segment, bytes).unwrap();
        assert!(matches!(Ledger::open(dir.path(), &keys), Err(SpoolError::Damaged { .. })));
        assert_eq!(Ledger::repair(dir.path(), &keys).unwrap(), 1);
        let open_runs = Ledger::open(dir.path(), &keys).unwrap().open_runs;
        assert_eq!(open_runs.run("a").unwrap().state(), RunState::Running);
    }
}
