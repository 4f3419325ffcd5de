//! The `file:` source: one file, or the files of one folder.
//!
//! It keeps no state of its own. Every message carries its file's stream and its position, so the
//! spool's frame that holds a message also records that it was taken. Files are never written.

mod split;
mod stream;
#[cfg(test)]
mod tests;
mod tracked;
mod watcher;

use std::collections::VecDeque;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use forebay_core::text::{Encoding, UTF_8};
use forebay_core::{
    Backlog, Cause, Delivery, Fault, Identity, Incoming, Message, PartitionId, Probe, Receiver,
    Room, Source, SourceContext, blocking,
};
use forebay_rows::csv::Dialect;

use self::watcher::{Step, Watcher};

/// How often a file is looked at while it settles.
const SETTLING_POLL: Duration = Duration::from_millis(50);
/// The largest oversized message that is read whole to become a dead letter.
const MAX_WHOLE_BYTES: usize = 256 << 20;

#[derive(Debug, Clone)]
pub struct FileSource {
    path: PathBuf,
    keeps_brackets: bool,
    encoding: &'static Encoding,
    marks_utf8: bool,
    csv: Option<Arc<Dialect>>,
    /// Whether files are taken as they are at the moment.
    is_sample: bool,
    /// A watcher sets this to its consumer's limit.
    max_message_bytes: usize,
    max_whole_bytes: usize,
}

impl FileSource {
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self {
            path: path.into(),
            keeps_brackets: false,
            encoding: UTF_8,
            marks_utf8: false,
            csv: None,
            is_sample: false,
            max_message_bytes: forebay_core::DEFAULT_MAX_MESSAGE_BYTES,
            max_whole_bytes: MAX_WHOLE_BYTES,
        }
    }

    /// Gives each element of a split JSON array as an array of one, so that paths into the file
    /// find the same rows whatever its size.
    #[must_use]
    pub fn keeping_brackets(self, keeps_brackets: bool) -> Self {
        Self { keeps_brackets, ..self }
    }

    /// Sets the encoding of files that have no byte-order mark.
    ///
    /// The lines and elements of a UTF-16 or marked file are given as UTF-8. A target that takes
    /// rows would decode them again as `encoding`, so with `takes_rows` each starts with a mark.
    #[must_use]
    pub fn with_encoding(self, encoding: &'static Encoding, takes_rows: bool) -> Self {
        Self { encoding, marks_utf8: takes_rows && encoding != UTF_8, ..self }
    }

    /// With a dialect, every file is a table, whose rows are taken as they are added.
    #[must_use]
    pub fn with_csv(self, csv: Option<Arc<Dialect>>) -> Self {
        Self { csv, ..self }
    }

    /// The first `count` messages as they are now, unusable ones included.
    pub fn sample(&self, context: &SourceContext, count: usize) -> Result<Vec<Incoming>, Fault> {
        let mut watcher = self.watcher(context)?.without_settling();
        let mut messages = Vec::new();
        while messages.len() < count {
            let Step::Read(read) = blocking(|| watcher.step(Instant::now()))? else { break };
            messages.extend(read);
        }
        messages.truncate(count);
        Ok(messages)
    }

    fn watcher(&self, context: &SourceContext) -> Result<Watcher, Fault> {
        blocking(|| Watcher::new(self, context))
    }
}

#[async_trait]
impl Source for FileSource {
    fn identifies_messages(&self) -> bool {
        true
    }

    async fn open(&self, context: SourceContext) -> Result<Box<dyn Receiver>, Fault> {
        let watcher = self.watcher(&context)?;
        context.set_more_coming(true);
        let (ready, told) = (VecDeque::new(), Backlog::Unknown);
        Ok(Box::new(FileReceiver { watcher, ready, told, rest_until: None, context }))
    }

    async fn test(&self) -> Result<(), Fault> {
        self.watcher(&SourceContext::new("test")).map(drop)
    }

    async fn peek(&self, count: usize) -> Result<Vec<Message>, Fault> {
        let mut messages = Vec::new();
        for incoming in self.sample(&SourceContext::new("peek"), count)? {
            match incoming.defect {
                None => messages.push(incoming.message),
                Some(defect) if messages.is_empty() => return Err(Fault::halt(defect)),
                Some(_) => {}
            }
        }
        Ok(messages)
    }
}

struct FileReceiver {
    watcher: Watcher,
    /// Messages that were read and did not fit into a delivery yet.
    ready: VecDeque<Incoming>,
    /// The backlog in the last delivery.
    told: Backlog,
    rest_until: Option<tokio::time::Instant>,
    context: SourceContext,
}

impl FileReceiver {
    fn rest(&mut self, span: Duration) {
        self.rest_until = Some(tokio::time::Instant::now() + span);
    }

    fn deliver(&mut self, room: Room) -> Delivery {
        let messages = room.take(&mut self.ready);
        self.told = self.watcher.backlog();
        if let Some(Identity::Position { stream, .. }) = self.ready.front().map(|it| &it.identity) {
            self.told.insert(PartitionId::of(stream));
        }
        Delivery::unacknowledged(messages).with_backlog(self.told.clone())
    }
}

#[async_trait]
impl Receiver for FileReceiver {
    async fn receive(&mut self, room: Room) -> Result<Delivery, Fault> {
        while self.ready.is_empty() {
            if let Some(until) = self.rest_until {
                tokio::time::sleep_until(until).await;
                self.rest_until = None;
            }
            let step = blocking(|| self.watcher.step(Instant::now()))?;
            let is_told = matches!(step, Step::Idle(_)) && self.told.is_empty();
            self.context.set_more_coming(!is_told);
            match step {
                Step::Read(read) => {
                    self.ready = read.into();
                    break;
                }
                Step::Ended(ended_streams) => {
                    return Ok(Delivery { ended_streams, ..Delivery::unacknowledged(Vec::new()) });
                }
                Step::Settling => {
                    self.rest(SETTLING_POLL);
                    break;
                }
                Step::Idle(span) if is_told => self.rest(span),
                // The next pass follows at once, so that `--until-idle` need not wait for a rest.
                Step::Idle(_) => break,
            }
        }
        Ok(self.deliver(room))
    }

    async fn probe(&mut self) -> Result<Probe, Fault> {
        Ok(Probe::Idle)
    }
}

fn unreadable(path: &Path, error: &io::Error) -> Fault {
    let path = path.display();
    match error.kind() {
        io::ErrorKind::NotFound => {
            Fault::halt(format!("{path} does not exist; create it, or correct the address"))
                .because(Cause::Name)
        }
        io::ErrorKind::PermissionDenied => {
            Fault::halt(format!("{path} may not be read; give Forebay's user read access to it"))
                .because(Cause::Permissions)
        }
        _ => Fault::retry(format!("cannot read {path}: {error}")),
    }
}
