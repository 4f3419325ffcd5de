//! The data folder:
//!
//! - `consumers/NAME/` is all that the engine stores for a consumer;
//! - `stopped/NAME` is an empty file that `forebay stop` leaves;
//! - `jobs/` is the run ledger, and `server/` holds the generated token;
//! - `secrets/` holds those that were entered in the manager;
//! - `control.sock` is there while a `run` is.
//!
//! Whoever changes anything holds the lock on the folder itself.

pub(crate) mod control;
mod keys;
mod token;

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use forebay_core::engine::{ConsumerState, ErrorStatus, LockedSpool, Platform, Snapshot, Wording};
use forebay_core::{Fault, Timestamp};
use forebay_rows::ConsumerStatus;

use self::control::Channel;
pub use self::control::Listener;
use crate::Failure;

const CONSUMERS: &str = "consumers";
const STOPPED: &str = "stopped";
/// How long to wait for another command to finish, or for a `run` to start listening.
const LONGEST_WAIT: Duration = Duration::from_secs(60);
const LOCK_POLL: Duration = Duration::from_millis(50);

#[derive(Clone, PartialEq, Eq)]
pub struct DataFolder {
    pub dir: PathBuf,
    pub key_file: PathBuf,
}

pub enum Access {
    /// This process holds the folder until the lock is dropped.
    Held(File),
    /// A `run` holds it, and takes requests.
    Live(Channel),
}

impl DataFolder {
    pub(crate) fn spool_dir(&self, consumer: &str) -> PathBuf {
        self.dir.join(CONSUMERS).join(consumer)
    }

    pub fn ledger_dir(&self) -> PathBuf {
        self.dir.join("jobs")
    }

    pub(crate) fn secrets_dir(&self) -> PathBuf {
        self.dir.join("secrets")
    }

    /// Makes the folder if need be, and takes its lock or reaches the `run` that has it.
    pub async fn access(&self) -> Result<Access, Failure> {
        let folder =
            make_private_dir(&self.dir.join(CONSUMERS)).and_then(|()| File::open(&self.dir));
        let folder = folder.map_err(|error| self.unusable(&error))?;
        let (began, mut has_said_so) = (Instant::now(), false);
        while began.elapsed() < LONGEST_WAIT {
            match folder.try_lock() {
                Ok(()) => return Ok(Access::Held(folder)),
                Err(TryLockError::Error(error)) => return Err(self.unusable(&error)),
                Err(TryLockError::WouldBlock) => {}
            }
            if let Some(channel) = Channel::connect(&self.dir).await? {
                return Ok(Access::Live(channel));
            }
            if began.elapsed() > Duration::from_secs(2) && !has_said_so {
                has_said_so = true;
                tracing::warn!("waiting for the command that holds {}", self.dir.display());
            }
            tokio::time::sleep(LOCK_POLL).await;
        }
        Err(self.in_use())
    }

    pub fn in_use(&self) -> Failure {
        Failure::runtime(format!(
            "{} is already in use by another Forebay process; stop that one, or give this one \
             another `data_dir`",
            self.dir.display()
        ))
    }

    /// The consumers that have stored anything, whether or not the config still names them.
    pub fn spooled_consumers(&self) -> Result<Vec<String>, Failure> {
        let list = || -> io::Result<Vec<String>> {
            let mut names = Vec::new();
            for entry in fs::read_dir(self.dir.join(CONSUMERS))? {
                let entry = entry?;
                if entry.path().is_dir() && fs::read_dir(entry.path())?.next().is_some() {
                    names.push(entry.file_name().to_string_lossy().into_owned());
                }
            }
            names.sort();
            Ok(names)
        };
        match list() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
            listed => listed.map_err(|error| self.unusable(&error)),
        }
    }

    /// The key is read each time, since a rotation may have changed it.
    pub(crate) fn open_spool(&self, consumer: &str) -> Result<LockedSpool, Failure> {
        Ok(LockedSpool::open(&platform(), &self.spool_dir(consumer), &self.keys_for(consumer)?)?)
    }

    pub(crate) fn has_files(&self, consumer: &str) -> bool {
        fs::read_dir(self.spool_dir(consumer)).is_ok_and(|mut it| it.next().is_some())
    }

    /// `None`, with no need of a key, if the consumer has never run.
    pub fn snapshot(&self, consumer: &str) -> Result<Option<Snapshot>, Failure> {
        let is_own_folder = Path::new(consumer).file_name().is_some_and(|it| it == consumer);
        // Listing them all is slow with many consumers, but tells why a folder cannot be read.
        if !(is_own_folder && self.has_files(consumer)
            || self.spooled_consumers()?.iter().any(|it| it == consumer))
        {
            return Ok(None);
        }
        Ok(Snapshot::open(&platform(), &self.spool_dir(consumer), &self.keys()?)?)
    }

    /// The status of a consumer that does not run.
    pub fn stored_status(&self, consumer: &str) -> ConsumerStatus {
        let stored =
            self.snapshot(consumer).and_then(|it| Ok(it.map(|it| it.status()).transpose()?));
        let mut status = ConsumerStatus::default();
        match stored {
            Ok(stored) => status = stored.map_or(status, |it| it.with_stages_as()),
            Err(failure) => mark_halted(&mut status, &failure),
        }
        status
    }

    pub fn is_stopped(&self, consumer: &str) -> bool {
        self.dir.join(STOPPED).join(consumer).exists()
    }

    pub fn set_stopped(&self, consumer: &str, stopped: bool) -> Result<(), Failure> {
        if stopped == self.is_stopped(consumer) {
            return Ok(());
        }
        let markers = self.dir.join(STOPPED);
        let set = || {
            make_private_dir(&markers)?;
            let marker = markers.join(consumer);
            match stopped {
                true => File::create(marker)?.sync_all()?,
                false => fs::remove_file(marker)?,
            }
            File::open(&markers)?.sync_all()
        };
        set().map_err(|error| self.unusable(&error))
    }

    pub(crate) fn unusable(&self, error: &io::Error) -> Failure {
        let dir = self.dir.display();
        Failure::runtime(format!("cannot use the data folder {dir}: {error}; check `data_dir`"))
    }
}

pub(crate) fn mark_halted(status: &mut ConsumerStatus, failure: &Failure) {
    status.state = ConsumerState::Halted;
    status.error = Some(ErrorStatus::of(&Fault::halt(failure.to_string()), Timestamp::now()));
}

/// The real disk and clock, and the program's words for what the engine knows only in general.
pub(crate) fn platform() -> Platform {
    Platform::system(&Wording {
        result: "window",
        set_aside_command: "forebay windows set-aside",
        lost_results_help: "docs/windows.md says how to make windows again",
        set_aside_row: "late row",
        set_aside_rows_command: "forebay late-rows",
        reader: "Spark",
    })
}

/// Makes a folder and those above it, for the owner alone, so that they outlast a power cut.
pub(crate) fn make_private_dir(dir: &Path) -> io::Result<()> {
    let dir = std::path::absolute(dir)?;
    let missing = dir.ancestors().take_while(|folder| !folder.is_dir()).count();
    DirBuilder::new().recursive(true).mode(0o700).create(&dir)?;
    dir.ancestors().skip(1).take(missing).try_for_each(|parent| File::open(parent)?.sync_all())
}
