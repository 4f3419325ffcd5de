//! A reader's place in a RabbitMQ stream, over either version of AMQP.
//!
//! - A stream has no id. So the stored position names a checksum of the message at its offset, and
//!   reading starts at that message, to tell the stream from one that was made again.
//! - AMQP gets nothing for three kinds of offset: the record that starts a segment, the offsets
//!   that other consumers store in the stream, and messages in compressed sub-batches. It cannot
//!   tell them apart. Only the first kind comes without clients of the stream protocol, and takes
//!   one offset, so a longer jump halts the source.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use forebay_core::{
    Fault, Identity, Incoming, Message, Offset, Room, SourceContext, SourcePartition,
};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use crate::gap::OnGap;

/// The header or annotation that holds a message's offset.
pub(crate) const OFFSET: &str = "x-stream-offset";
/// How long a message that exists may take to come. The broker counts a stream every 5 s.
pub(crate) const FIRST_MESSAGE_TIMEOUT: Duration = Duration::from_secs(6);
pub(crate) const ONE: Room = Room { messages: 1, bytes: usize::MAX };
const VERSION: &str = "rabbitmq-stream-1";
/// Looking for a gap takes a new connection, so for `TRUST` after a look, jumps of up to this many
/// offsets go without one.
const SHORT_JUMP: u64 = 100;
const TRUST: Duration = Duration::from_secs(2);
/// No stream in real use has shorter segments. The default is 500 MB.
const SHORTEST_SEGMENT_BYTES: usize = 1 << 20;
const HIDDEN: &str = "hidden_offsets";
const COMPRESSED: &str = "compressed sub-batches, which RabbitMQ does not pass to AMQP; have the \
                          publishers stop compressing, and read what they compressed with a client \
                          of the stream protocol";

/// Where a reader starts.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Start {
    First,
    /// The newest chunk that holds messages, be they compressed or not.
    Last,
    At(u64),
}

/// Looks at a stream without moving its reader.
#[async_trait]
pub(crate) trait Inspect: Sync {
    /// The first message that a new reader gets, and its offset. `None` if none comes in time.
    async fn message_from(&self, start: Start) -> Result<Option<(u64, Message)>, Fault>;

    async fn offset_from(&self, start: Start) -> Result<Option<u64>, Fault> {
        Ok(self.message_from(start).await?.map(|(offset, _)| offset))
    }

    async fn message_at(&self, offset: u64) -> Result<Option<Message>, Fault> {
        let found = self.message_from(Start::At(offset)).await?;
        Ok(found.filter(|it| it.0 == offset).map(|(_, message)| message))
    }

    /// How many offsets the stream holds. It may be five seconds old, and is 0 if unknown.
    async fn length(&self) -> Result<u64, Fault>;
}

/// Finds the offset that the broker put on a message.
type OffsetOf = fn(&Message) -> Option<u64>;

fn checksum(message: &Message) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(&message.published_at.map_or(0, |it| it.as_micros()).to_be_bytes());
    hasher.update(message.id.as_deref().unwrap_or_default().as_bytes());
    hasher.update(message.body.as_deref().unwrap_or_default());
    hasher.finalize()
}

/// The last message that was read.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
struct Position {
    /// How many times the stream was found to be a new one.
    generation: u32,
    checksum: u32,
    offset: u64,
}

impl Position {
    fn name(&self, stream: &str) -> String {
        format!("{VERSION} {} {:08x} {stream}", self.generation, self.checksum)
    }

    fn parse(name: &str, offset: u64, stream: &str) -> Option<Self> {
        let [version, generation, checksum, of] = name.splitn(4, ' ').collect::<Vec<_>>()[..]
        else {
            return None;
        };
        let generation = generation.parse().ok()?;
        let checksum = u32::from_str_radix(checksum, 16).ok()?;
        (version == VERSION && of == stream).then_some(Self { generation, checksum, offset })
    }
}

pub(crate) struct Cursor {
    stream: String,
    on_gap: OnGap,
    on_hidden_offsets: OnGap,
    offset_of: OffsetOf,
    context: SourceContext,
    /// The last position that was handed over or found in the spool.
    stored: Option<Position>,
    generation: u32,
    /// `None` until a new consumer has its first message.
    next_offset: Option<u64>,
    looked_at: Option<Instant>,
    /// What was read since the last jump, if there was one.
    bytes_since_jump: Option<usize>,
    /// The offset after the last message that was handed over, unless some since then are gone.
    covered_to: Option<u64>,
    /// For the lag.
    pub handed_over_to: Arc<Mutex<Option<u64>>>,
}

impl Cursor {
    /// At the end of what the spool has of the stream.
    pub fn new(
        context: &SourceContext,
        stream: String,
        on_gap: OnGap,
        on_hidden_offsets: Option<OnGap>,
        offset_of: OffsetOf,
    ) -> Self {
        let all = context.positions.iter();
        let all = all.filter_map(|(name, offset)| Position::parse(name, *offset, &stream));
        let stored = all.max_by_key(|it| (it.generation, it.offset));
        Self {
            stream,
            on_gap,
            on_hidden_offsets: on_hidden_offsets.unwrap_or(on_gap),
            offset_of,
            context: context.clone(),
            stored,
            generation: stored.map_or(0, |it| it.generation),
            next_offset: stored.map(|it| it.offset + 1),
            looked_at: None,
            bytes_since_jump: None,
            covered_to: stored.map(|it| it.offset + 1),
            handed_over_to: Arc::new(stored.map(|it| it.offset + 1).into()),
        }
    }

    /// A reader starts at the last message that was read.
    pub fn start(&self) -> Start {
        self.stored_offset().map_or(Start::First, Start::At)
    }

    pub fn stored_offset(&self) -> Option<u64> {
        self.stored.map(|it| it.offset)
    }

    #[cfg(feature = "rabbitmq")]
    pub fn next_offset(&self) -> Option<u64> {
        self.next_offset
    }

    pub fn is_at(&self, message: &Message) -> bool {
        self.stored.is_some_and(|it| it.checksum == checksum(message))
    }

    /// The stream is another one now, and is read from its first message.
    pub fn start_over(&mut self) {
        let (stream, offset) = (&self.stream, self.stored_offset().unwrap_or(0));
        let notice = format!(
            "the stream `{stream}` no longer holds the message that was read at offset {offset}, \
             so it was made again; reading it from its first message"
        );
        self.context.notices.record("new_stream", notice);
        (self.generation, self.next_offset, self.covered_to) = (self.generation + 1, Some(0), None);
    }

    /// A message that cannot be read hides its offset. `None` from a broker that took the stream's
    /// arguments for an ordinary queue.
    fn offset_or_guess(&self, incoming: &Incoming) -> Option<u64> {
        let guess = incoming.defect.as_ref().map(|_| self.next_offset.unwrap_or(0));
        (self.offset_of)(&incoming.message).or(guess)
    }

    /// The offset at which the stream now starts.
    pub async fn first_offset(&self, stream: &impl Inspect) -> Result<u64, Fault> {
        let name = &self.stream;
        let silent = || Fault::retry(format!("the stream `{name}` did not send its first message"));
        stream.offset_from(Start::First).await?.ok_or_else(silent)
    }

    /// Halts if the stream's newest messages are compressed. No jump shows those, as nothing
    /// comes after them.
    pub async fn check_end(&self, stream: &impl Inspect) -> Result<(), Fault> {
        // A stream with no message may hold a segment's first record. The second count is new, in
        // case the first was of a stream that has since been deleted.
        if stream.length().await? <= 1
            || stream.offset_from(Start::Last).await?.is_some()
            || stream.length().await? <= 1
        {
            return Ok(());
        }
        let hidden = format!(
            "the stream `{}` does not send its newest messages, so they are in {COMPRESSED}",
            self.stream
        );
        if self.on_gap == OnGap::Halt {
            let remedy = "To go on without them, set `on_gap = \"skip\"` on the source";
            return Err(Fault::halt(format!("{hidden}. {remedy}")));
        }
        self.context.notices.record(HIDDEN, hidden);
        Ok(())
    }

    /// Lets the next message through, unless some before it cannot be read.
    pub async fn check_next(
        &mut self,
        next: &Incoming,
        stream: &impl Inspect,
    ) -> Result<(), Fault> {
        match (self.next_offset, self.offset_or_guess(next)) {
            (None, Some(first)) => self.check_start(first, stream).await,
            (Some(expected), Some(offset)) if self.is_trusting() && offset == expected + 1 => {
                self.jump(offset, 0)
            }
            (_, Some(offset)) if self.is_jump(next) => {
                let first_offset = self.first_offset(stream).await?;
                self.looked_at = Some(Instant::now());
                self.jump(offset, first_offset)
            }
            _ => Ok(()),
        }
    }

    /// Retention or compression may keep the offsets before the `first` message from a new
    /// consumer. After retention, the stream reaches as far past it as its length says.
    async fn check_start(&mut self, first: u64, stream: &impl Inspect) -> Result<(), Fault> {
        if first > 1 && self.on_hidden_offsets == OnGap::Halt {
            // It can take some seconds, in which the source is not idle.
            self.context.set_more_coming(true);
            let mut length = stream.length().await?;
            if length == 0 {
                sleep(FIRST_MESSAGE_TIMEOUT).await;
                length = stream.length().await?;
            }
            // The record that starts a segment may stand at either end.
            let last = first + length.saturating_sub(3);
            if stream.offset_from(Start::At(last)).await?.is_none_or(|offset| offset < last) {
                return Err(self.hidden_fault(&format!(
                    "holds {length} offsets, but sends nothing before offset {first} or from {last} on"
                )));
            }
            self.context.set_more_coming(false);
        }
        self.next_offset = Some(first);
        Ok(())
    }

    fn hidden_fault(&self, what: &str) -> Fault {
        Fault::halt(format!(
            "the stream `{}` {what}. The missing offsets may be messages in {COMPRESSED}. If no \
             publisher compresses, they are what other consumers have stored there: set \
             `on_hidden_offsets = \"skip\"` on the source to go on",
            self.stream
        ))
    }

    fn is_trusting(&self) -> bool {
        self.looked_at.is_some_and(|at| at.elapsed() < TRUST)
    }

    /// Whether the message cannot follow the last one without a look at the stream.
    fn is_jump(&self, incoming: &Incoming) -> bool {
        let allowed = match self.on_hidden_offsets {
            OnGap::Skip if self.is_trusting() => SHORT_JUMP,
            _ => 0,
        };
        let offsets = self.offset_or_guess(incoming).zip(self.next_offset);
        offsets.is_some_and(|(offset, next)| !(next..=next + allowed).contains(&offset))
    }

    /// Moves on to `offset`, or halts. The stream now starts at `first_offset`.
    fn jump(&mut self, offset: u64, first_offset: u64) -> Result<(), Fault> {
        let (stream, next) = (&self.stream, self.next_offset.unwrap_or(offset));
        if offset < next {
            return Err(Fault::retry(format!(
                "the stream `{stream}` went back to offset {offset}"
            )));
        }
        self.covered_to = self.covered_to.filter(|_| first_offset <= next);
        if first_offset == next + 1 {
            let doubt = format!(
                "retention has deleted all of the stream `{stream}` before offset {first_offset}. \
                 Offset {next} was not read, and is most likely the record that starts a segment"
            );
            self.context.notices.record("gap", doubt);
        } else if first_offset > next {
            let gap = format!(
                "the stream `{stream}` has a gap: retention deleted offsets {next} to {} before \
                 they were read",
                offset - 1
            );
            if self.on_gap == OnGap::Halt {
                let remedy = "to go on after it, set `on_gap = \"skip\"` on the source";
                return Err(Fault::halt(format!("{gap}; {remedy}")));
            }
            self.context.notices.record("gap", format!("{gap}; going on, as `on_gap` says"));
        } else {
            self.pass_hidden(next, offset - 1)?;
        }
        (self.next_offset, self.bytes_since_jump) = (Some(offset), Some(0));
        Ok(())
    }

    /// For offsets that the stream holds and did not send.
    fn pass_hidden(&self, first: u64, last: u64) -> Result<(), Fault> {
        let what = match first == last {
            true => format!("sent nothing for offset {first}"),
            false => format!("sent nothing for offsets {first} to {last}"),
        };
        let is_doubtful = match self.on_hidden_offsets {
            OnGap::Halt if last > first => return Err(self.hidden_fault(&what)),
            OnGap::Halt => self.bytes_since_jump.is_some_and(|it| it < SHORTEST_SEGMENT_BYTES),
            OnGap::Skip => last - first >= SHORT_JUMP,
        };
        // Each new text is logged, and there may be a jump after every message.
        let is_told = || self.context.notices.list().iter().any(|it| it.kind == HIDDEN);
        if is_doubtful && !is_told() {
            let doubt = format!(
                "the stream `{}` {what}. That is right where other consumers store their offsets \
                 or a segment starts. Otherwise there are {COMPRESSED}",
                self.stream
            );
            self.context.notices.record(HIDDEN, doubt);
        }
        Ok(())
    }

    /// Takes the messages before the next jump and gives each its position. Also returns the stream
    /// name that the spool no longer needs.
    pub fn advance(&mut self, taken: &mut VecDeque<Incoming>) -> (Vec<Incoming>, Vec<String>) {
        let (mut messages, mut offsets) = (Vec::new(), Vec::new());
        while let Some(incoming) = taken.pop_front_if(|it| !self.is_jump(it)) {
            let offset = self.offset_or_guess(&incoming);
            self.next_offset = offset.map(|offset| offset + 1);
            if let Some(bytes) = &mut self.bytes_since_jump {
                *bytes += incoming.message.size_bytes();
            }
            messages.push(incoming);
            offsets.extend(offset);
        }
        let last = messages.last().zip(offsets.last()).filter(|_| offsets.len() == messages.len());
        let Some((last, &offset)) = last else { return (messages, Vec::new()) };
        let (generation, checksum) = (self.generation, checksum(&last.message));
        let position = Position { generation, checksum, offset };
        let stream: Arc<str> = position.name(&self.stream).into();
        // As a group does in Kafka, the consumer's name keeps its offsets apart from another's.
        let (name, epoch) =
            (format!("{}/{}", self.context.first_name, self.stream), generation.into());
        let partition =
            Arc::new(SourcePartition { name, has_id: false, epoch, is_reset: false, load: 0 });
        *self.handed_over_to.lock() = Some(offset + 1);
        for (incoming, position) in messages.iter_mut().zip(offsets) {
            let from =
                self.covered_to.replace(position + 1).map_or(position, |it| it.min(position));
            incoming.offset = Some(Offset { partition: partition.clone(), from, at: position });
            incoming.identity = Identity::Position { stream: stream.clone(), position };
        }
        let earlier = self.stored.replace(position).map(|it| it.name(&self.stream));
        (messages, earlier.into_iter().filter(|name| **name != *stream).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at_offset_10(on_hidden_offsets: Option<OnGap>) -> Cursor {
        let context = SourceContext::new("c");
        let cursor = Cursor::new(&context, "s".into(), OnGap::Halt, on_hidden_offsets, |_| None);
        Cursor { next_offset: Some(10), ..cursor }
    }

    #[test]
    fn a_jump_of_two_offsets_halts_and_leaves_the_cursor_where_it_was() {
        let mut cursor = at_offset_10(None);
        assert!(cursor.jump(12, 0).unwrap_err().message.contains("nothing for offsets 10 to 11"));
        assert_eq!(cursor.next_offset, Some(10));
    }

    #[test]
    fn a_single_offset_is_a_notice_if_it_is_too_near_the_last_to_start_a_segment() {
        let mut cursor = at_offset_10(None);
        cursor.jump(11, 0).unwrap();
        cursor.bytes_since_jump = Some(SHORTEST_SEGMENT_BYTES);
        cursor.jump(12, 0).unwrap();
        assert!(cursor.context.notices.list().is_empty());
        cursor.jump(13, 0).unwrap();
        assert!(cursor.context.notices.list()[0].message.contains("nothing for offset 12."));
    }

    #[test]
    fn where_hidden_offsets_are_skipped_only_a_long_jump_is_a_notice() {
        let mut cursor = at_offset_10(Some(OnGap::Skip));
        cursor.jump(110, 0).unwrap();
        assert!(cursor.context.notices.list().is_empty());
        cursor.jump(211, 0).unwrap();
        assert!(
            cursor.context.notices.list()[0].message.contains("nothing for offsets 110 to 210")
        );
        assert!(cursor.jump(300, 250).unwrap_err().message.contains("has a gap"));
    }

    #[test]
    fn a_position_of_the_first_format_still_reads_and_only_for_its_stream() {
        let name = "rabbitmq-stream-1 2 000000ff my stream";
        let position = Position::parse(name, 7, "my stream").unwrap();
        assert_eq!(position, Position { generation: 2, checksum: 255, offset: 7 });
        assert_eq!(position.name("my stream"), name);
        assert_eq!(Position::parse(name, 7, "my"), None);
        assert_eq!(checksum(&Message::new("x")), 0xb8d7_eda0);
    }
}
