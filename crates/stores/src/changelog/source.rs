//! Replays a change log, and then follows it as it grows.
//!
//! Each lane that wrote to the log is a stream. A row's position is its batch's number and its
//! place in that batch, so a restart goes on at the row where it stopped.

use std::collections::{BTreeMap, VecDeque};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use forebay_core::access::Access;
use forebay_core::settings::{Secret, SettingError};
use forebay_core::{
    Backlog, Cause, Delivery, Fault, Identity, Incoming, Made, Message, PartitionId, Probe,
    Receiver, Room, Source, SourceContext, blocking,
};
use futures::FutureExt;
use futures::future::BoxFuture;
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::time::Instant;

use super::head::{Reached, heads};
use super::{BatchReader, ChangeLog, FileName, PrivateKey, Since};
use crate::{Folder, Request};

const POLL: Duration = Duration::from_secs(1);
/// Files that were copied in move no head, and only a full listing finds them.
const FULL_LISTING: Duration = Duration::from_secs(60);
/// A large log is listed less often: for moved heads, and for copied files, only after so many
/// times what the last listing took.
const RESTS_AFTER_LISTING: (u32, u32) = (4, 200);

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct SourceOptions {
    /// A time or a file's name to start at. Default: the start.
    #[schemars(transform = Access::Plain)]
    since: Option<String>,
    /// For an encrypted log.
    #[schemars(transform = Access::Table)]
    pgp: Option<PgpOptions>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(inline)]
struct PgpOptions {
    /// The file of the key.
    #[schemars(transform = Access::PrivateKeyPath)]
    private_key: PathBuf,
    /// The key's passphrase.
    #[schemars(transform = Access::Secret)]
    passphrase: Option<Secret>,
}

/// The source `changelog:PATH`, or a folder of a `store` connection.
pub(crate) fn source(folder: Arc<dyn Folder>, from: &Request) -> Made<dyn Source> {
    let (options, with_types) = (from.options, from.reads_payloads);
    let SourceOptions { since, pgp } = options.parse()?;
    let since = since.map(|since| since.parse()).transpose();
    let since = since.map_err(|error: String| SettingError::new(error).at("since"))?;
    let key = pgp.map(|pgp| PrivateKey::read(&options.resolve(pgp.private_key), pgp.passphrase));
    let key = key.transpose().map_err(|error| error.at("private_key").at("pgp"))?;
    Ok(Arc::new(LogSource {
        log: ChangeLog::new(folder, key),
        since: since.unwrap_or_default(),
        with_types,
    }))
}

#[derive(Clone)]
struct LogSource {
    log: ChangeLog,
    since: Since,
    /// Whether rows bring their columns' types.
    with_types: bool,
}

impl LogSource {
    async fn cursor(&self, positions: BTreeMap<String, u64>) -> Result<Cursor, Fault> {
        if let Some(path) = self.log.folder.local_path("").filter(|path| !path.is_dir()) {
            let message = format!("there is no change log at {}; correct the path", path.display());
            return Err(Fault::halt(message).because(Cause::Name));
        }
        let mut cursor = Cursor {
            source: self.clone(),
            positions,
            batches: VecDeque::new(),
            last_positions: BTreeMap::new(),
            reading: None,
            heads: BTreeMap::new(),
            listed_at: Instant::now(),
            listing_took: Duration::ZERO,
        };
        cursor.list().await?;
        Ok(cursor)
    }
}

#[async_trait]
impl Source for LogSource {
    fn identifies_messages(&self) -> bool {
        true
    }

    async fn open(&self, mut context: SourceContext) -> Result<Box<dyn Receiver>, Fault> {
        let source = Self { log: self.log.reporting_to(&context.notices), ..*self };
        let cursor = source.cursor(std::mem::take(&mut context.positions)).await?;
        context.set_more_coming(true);
        let step = next_step(cursor, &context);
        let (ready, backlog) = (VecDeque::new(), Backlog::Unknown);
        Ok(Box::new(LogReceiver { context, step, ready, backlog }))
    }

    async fn test(&self) -> Result<(), Fault> {
        self.peek(1).await.map(drop)
    }

    async fn peek(&self, count: usize) -> Result<Vec<Message>, Fault> {
        let mut cursor = self.cursor(BTreeMap::new()).await?;
        let mut messages = Vec::new();
        while messages.len() < count && cursor.has_more() {
            messages.extend(cursor.advance().await?.into_iter().map(|it| it.message));
        }
        messages.truncate(count);
        Ok(messages)
    }
}

struct Cursor {
    source: LogSource,
    /// For each stream, the last position that has been given.
    positions: BTreeMap<String, u64>,
    batches: VecDeque<Unread>,
    /// For each stream of `batches`, where its last one ends.
    last_positions: BTreeMap<String, u64>,
    reading: Option<OpenBatch>,
    /// For each stream, a batch below which all have been found.
    heads: BTreeMap<String, u64>,
    listed_at: Instant,
    listing_took: Duration,
}

struct Unread {
    stream: String,
    batch: u64,
    files: Vec<String>,
}

impl Unread {
    fn last_position(&self) -> u64 {
        self.batch << 32 | u64::from(u32::MAX)
    }
}

struct OpenBatch {
    stream: Arc<str>,
    rows: BatchReader,
    /// The position of the next row.
    position: u64,
}

impl Cursor {
    fn has_more(&self) -> bool {
        self.reading.is_some() || !self.batches.is_empty()
    }

    fn backlog(&self) -> Backlog {
        let behind =
            self.last_positions.iter().filter(|(it, last)| self.positions.get(*it) < Some(last));
        behind.map(|(stream, _)| PartitionId::of(stream)).collect()
    }

    async fn list(&mut self) -> Result<(), Fault> {
        let unread = self.positions.iter().map(|(it, at)| (it.clone(), at.saturating_add(1) >> 32));
        let (LogSource { log, since, .. }, began) = (&self.source, Instant::now());
        let listed = log.replayable_batches(*since, &unread.collect()).await?;
        (self.listed_at, self.listing_took) = (Instant::now(), began.elapsed());
        self.queue(listed.iter().map(|it| Unread {
            stream: it.stream(),
            batch: it.mark.batch,
            files: it.file_names(),
        }));
        Ok(())
    }

    fn queue(&mut self, found: impl IntoIterator<Item = Unread>) {
        let is_new = |it: &Unread| Some(&it.last_position()) > self.positions.get(&it.stream);
        self.batches = found.into_iter().filter(is_new).collect();
        self.last_positions =
            self.batches.iter().map(|it| (it.stream.clone(), it.last_position())).collect();
    }

    /// The new batches in their order, if the heads name them all.
    fn named_by(&self, heads: &BTreeMap<String, Reached>) -> Option<Vec<Unread>> {
        let mut named = Vec::new();
        for (stream, head) in heads {
            let batch = *self.heads.get(stream)?;
            if head.unsettled == batch {
                continue;
            }
            // Only a listing applies `since`, which a stream that has been read is past.
            if head.unsettled != batch + 1 || !self.positions.contains_key(stream) {
                return None;
            }
            let mut files = head.last_files.clone();
            files.sort();
            let time = FileName::parse(files.first()?)?.time;
            named.push((time, Unread { stream: stream.clone(), batch, files }));
        }
        named.sort_by_key(|(time, _)| *time);
        Some(named.into_iter().map(|(_, unread)| unread).collect())
    }

    async fn follow(&mut self) -> Result<(), Fault> {
        let heads = heads(&*self.source.log.folder).await?;
        let (rested, (short, long)) = (self.listed_at.elapsed(), RESTS_AFTER_LISTING);
        match self.named_by(&heads) {
            Some(named) if rested < FULL_LISTING.max(self.listing_took * long) => self.queue(named),
            _ if rested < self.listing_took * short => return Ok(()),
            _ => self.list().await?,
        }
        self.heads = heads.into_iter().map(|(stream, it)| (stream, it.unsettled)).collect();
        Ok(())
    }

    /// Does one step of work, which may give no message.
    async fn advance(&mut self) -> Result<Vec<Incoming>, Fault> {
        if self.reading.is_some() {
            return self.read_chunk();
        }
        if let Some(Unread { stream, batch, files }) = self.batches.pop_front() {
            if batch > u32::MAX.into() {
                let message = format!("batch {batch} of {stream} is beyond what can be replayed");
                return Err(Fault::halt(message));
            }
            let rows = self.source.log.read_files(&files).await?;
            self.reading = Some(OpenBatch { stream: stream.into(), rows, position: batch << 32 });
            return Ok(Vec::new());
        }
        tokio::time::sleep(POLL).await;
        self.follow().await.map(|()| Vec::new())
    }

    fn read_chunk(&mut self) -> Result<Vec<Incoming>, Fault> {
        let Some(reading) = &mut self.reading else { return Ok(Vec::new()) };
        let Some(rows) = reading.rows.next_chunk()? else {
            let end = reading.position | u64::from(u32::MAX);
            self.positions.insert(reading.stream.to_string(), end);
            self.reading = None;
            return Ok(Vec::new());
        };
        let positions = reading.position..;
        reading.position += rows.num_rows() as u64;
        let given = self.positions.get(&*reading.stream).copied();
        let wanted = self.source.since.wanted(&rows);
        let messages = blocking(|| forebay_rows::to_messages(&rows, self.source.with_types))?
            .into_iter()
            .zip(positions);
        let incoming = messages.zip(&wanted).filter_map(|((message, position), wanted)| {
            let identity = Identity::Position { stream: reading.stream.clone(), position };
            (wanted == Some(true) && Some(position) > given)
                .then(|| Incoming::new(message, identity))
        });
        Ok(incoming.collect())
    }
}

type Step = BoxFuture<'static, (Cursor, Result<Vec<Incoming>, Fault>)>;

struct LogReceiver {
    context: SourceContext,
    /// Kept between calls, so that dropping `receive` loses no work.
    step: Step,
    ready: VecDeque<Incoming>,
    /// As of the last step. It includes the stream of `ready`, whose batch ends a step later.
    backlog: Backlog,
}

fn next_step(mut cursor: Cursor, context: &SourceContext) -> Step {
    let context = context.clone();
    let step = async move {
        context.set_more_coming(cursor.has_more());
        let messages = cursor.advance().await;
        (cursor, messages)
    };
    step.boxed()
}

#[async_trait]
impl Receiver for LogReceiver {
    async fn receive(&mut self, room: Room) -> Result<Delivery, Fault> {
        while self.ready.is_empty() {
            // Skipping to a position can take long, and must not hold up a stop.
            tokio::task::coop::consume_budget().await;
            let (cursor, messages) = (&mut self.step).await;
            let earlier = std::mem::replace(&mut self.backlog, cursor.backlog());
            self.step = next_step(cursor, &self.context);
            self.ready = messages?.into();
            if self.backlog != earlier {
                break;
            }
        }
        let messages = room.take(&mut self.ready);
        Ok(Delivery::unacknowledged(messages).with_backlog(self.backlog.clone()))
    }

    async fn probe(&mut self) -> Result<Probe, Fault> {
        Ok(Probe::Idle)
    }
}
