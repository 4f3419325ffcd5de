//! Positions in the spool and in the group's commits carry the topic's id, so that none is used for
//! a later topic of the same name. No I/O.
//!
//! A topic id of zeros is no id: the brokers have none, or not yet. It matches every id.
//!
//! They carry a load too, which rises whenever a partition is read again on purpose. So neither a
//! spool nor a target takes those records for repeats.

use std::collections::{BTreeMap, BTreeSet};

use forebay_core::Timestamp;

const NO_ID: &str = "00000000000000000000000000000000";
const METADATA_PREFIX: &str = "forebay topic ";
const METADATA_EPOCH: &str = " epoch ";
const METADATA_LOAD: &str = " load ";

/// Streams are named `GROUP/TOPIC/TOPIC_ID/PARTITION`, and then `/LOAD` unless that is 0. The
/// name does not change within an assignment.
pub(super) struct Streams {
    family: String,
    id: String,
    /// The first real id that the brokers gave, or that the spool had.
    known_id: String,
    /// The load and the last offset that the spool held, by topic id and partition, when the source
    /// was opened.
    spooled: BTreeMap<(String, i32), (u64, u64)>,
    loads: BTreeMap<i32, u64>,
}

/// What a commit's metadata says.
#[derive(Debug, Default, PartialEq)]
pub(super) struct CommitMetadata {
    /// Whether a node made the commit.
    pub is_ours: bool,
    pub is_of_older_topic: bool,
    pub load: u64,
    /// The leader epoch of the last record before the committed offset.
    pub epoch: Option<i32>,
}

fn differ(id: &str, other: &str) -> bool {
    id != other && id != NO_ID && other != NO_ID
}

impl Streams {
    pub fn new(group: &str, topic: &str, id: &str, spool: &BTreeMap<String, u64>) -> Self {
        let family = format!("{group}/{topic}/");
        let own = spool.iter().filter_map(|(stream, last)| {
            let (id, rest) = stream.strip_prefix(&family)?.split_once('/')?;
            let (partition, load) = rest.split_once('/').unwrap_or((rest, "0"));
            Some(((id.to_owned(), partition.parse().ok()?), (load.parse().ok()?, *last)))
        });
        // Of two loads of one partition, the later is kept.
        let spooled: BTreeMap<_, _> = BTreeSet::from_iter(own).into_iter().collect();
        let mut ids = std::iter::once(id).chain(spooled.keys().map(|(id, _)| id.as_str()));
        let id = ids.find(|id| *id != NO_ID).unwrap_or(NO_ID).to_owned();
        let same = spooled.iter().filter(|((of, _), _)| !differ(of, &id));
        let loads = same.map(|((_, partition), (load, _))| (*partition, *load)).collect();
        Self { family, known_id: id.clone(), id, spooled, loads }
    }

    /// The group, topic and partition in a stream's name.
    pub fn parse_name(name: &str) -> Option<(&str, &str, i32)> {
        let (start, rest) = name.rsplit_once(&format!("/{NO_ID}/"))?;
        let (group, topic) = start.rsplit_once('/')?;
        Some((group, topic, rest.split('/').next()?.parse().ok()?))
    }

    /// A stream's `TOPIC/PARTITION`, and its topic id.
    pub fn split_id(name: &str) -> Option<(String, &str)> {
        let parts: Vec<_> = name.rsplit('/').take(4).collect();
        let place = parts.iter().position(|it| it.len() == NO_ID.len())?;
        let (partition, topic) = (parts.get(place.checked_sub(1)?)?, parts.get(place + 1)?);
        (parts[place] != NO_ID).then(|| (format!("{topic}/{partition}"), parts[place]))
    }

    pub fn has_id(&self) -> bool {
        self.id != NO_ID
    }

    pub fn name(&self, partition: i32) -> String {
        self.name_under(&self.id, partition, self.load(partition))
    }

    fn name_under(&self, id: &str, partition: i32, load: u64) -> String {
        match load {
            0 => format!("{}{id}/{partition}", self.family),
            _ => format!("{}{id}/{partition}/{load}", self.family),
        }
    }

    pub fn load(&self, partition: i32) -> u64 {
        self.loads.get(&partition).copied().unwrap_or(0)
    }

    /// It is the time, so that it is past the loads of other nodes too. Returns the streams that
    /// the spool must end.
    pub fn start_load(&mut self, partition: i32, now: Timestamp) -> Vec<String> {
        let load = (self.load(partition) + 1).max(now.as_micros().unsigned_abs() / 1_000_000);
        let ended = self.forget(partition);
        self.loads.insert(partition, load);
        ended
    }

    /// Takes up a commit's load if it is a later one. Also returns the streams that the spool must end.
    pub fn follow_commit(&mut self, partition: i32, text: &str) -> (CommitMetadata, Vec<String>) {
        let metadata = self.parse_commit_metadata(text);
        let mut ended = Vec::new();
        if metadata.is_of_older_topic {
            ended.extend(self.forget_without_id(partition));
        } else if metadata.load > self.load(partition) {
            ended = self.forget(partition);
            self.loads.insert(partition, metadata.load);
        }
        (metadata, ended)
    }

    /// Whether the id that the brokers give now can be of the same topic. The first real id is
    /// kept.
    pub fn check_id(&mut self, id: &str) -> bool {
        if self.known_id == NO_ID {
            id.clone_into(&mut self.known_id);
        }
        !self.is_other_topic(id)
    }

    pub fn is_other_topic(&self, id: &str) -> bool {
        differ(&self.known_id, id)
    }

    pub fn has_positions(&self) -> bool {
        !self.spooled.is_empty()
    }

    pub fn was_recreated(&self) -> bool {
        self.spooled.keys().any(|(id, _)| differ(id, &self.id))
    }

    /// The streams of an older topic, and those without an id that one with the id has succeeded.
    pub fn outdated(&self) -> Vec<String> {
        let was_recreated = self.was_recreated();
        let outdated = self.spooled.iter().filter(|((id, partition), _)| {
            let has_successor = self.spooled.contains_key(&(self.id.clone(), *partition));
            *id != self.id && (was_recreated || has_successor)
        });
        outdated
            .map(|((id, partition), (load, _))| self.name_under(id, *partition, *load))
            .collect()
    }

    /// The offset after those that the spool has under the partition's present name.
    pub fn next_offset(&self, partition: i32) -> Option<i64> {
        self.next_under(&self.id, partition)
    }

    /// The offset after those that were spooled before the topic had an id. The spool would not
    /// recognise those records as duplicates.
    pub fn next_offset_without_id(&self, partition: i32) -> Option<i64> {
        self.next_under(NO_ID, partition).filter(|_| self.id != NO_ID && !self.was_recreated())
    }

    fn next_under(&self, id: &str, partition: i32) -> Option<i64> {
        i64::try_from(self.spooled.get(&(id.to_owned(), partition))?.1).ok()?.checked_add(1)
    }

    /// Gives up the position from before the topic had an id, and returns its stream if it had one.
    fn forget_without_id(&mut self, partition: i32) -> Option<String> {
        let (load, _) = self.spooled.remove(&(NO_ID.to_owned(), partition))?;
        Some(self.name_under(NO_ID, partition, load))
    }

    /// Gives up the partition's positions, and returns the streams that the spool must end.
    pub fn forget(&mut self, partition: i32) -> Vec<String> {
        self.spooled.remove(&(self.id.clone(), partition));
        self.forget_without_id(partition).into_iter().chain([self.name(partition)]).collect()
    }

    pub fn commit_metadata(&self, partition: i32, epoch: Option<i32>) -> String {
        let epoch = epoch.map(|epoch| format!("{METADATA_EPOCH}{epoch}")).unwrap_or_default();
        let load = self.loads.get(&partition).filter(|load| **load > 0);
        let load = load.map(|load| format!("{METADATA_LOAD}{load}")).unwrap_or_default();
        format!("{METADATA_PREFIX}{}{epoch}{load}", self.known_id)
    }

    fn parse_commit_metadata(&self, text: &str) -> CommitMetadata {
        // Python's client ends the metadata with a NUL when it copies a group's offsets.
        let text = text.trim_end_matches('\0');
        let Some(rest) = text.strip_prefix(METADATA_PREFIX) else {
            return CommitMetadata::default();
        };
        let (rest, load) = rest.split_once(METADATA_LOAD).unwrap_or((rest, ""));
        let (id, epoch) = rest.split_once(METADATA_EPOCH).unwrap_or((rest, ""));
        CommitMetadata {
            is_ours: true,
            is_of_older_topic: self.is_other_topic(id),
            load: load.parse().unwrap_or(0),
            epoch: epoch.parse().ok(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn streams(id: &str, spool: &[(&str, i32, u64)]) -> Streams {
        let stream =
            |&(id, partition, last): &(&str, i32, u64)| (format!("g/t/{id}/{partition}"), last);
        Streams::new("g", "t", id, &spool.iter().map(stream).collect())
    }

    #[test]
    fn positions_without_an_id_carry_over_and_end_once_they_are_succeeded() {
        let streams = streams("aa", &[(NO_ID, 0, 9), (NO_ID, 1, 4), ("aa", 1, 7)]);
        assert!(!streams.was_recreated());
        assert_eq!((streams.next_offset(0), streams.next_offset_without_id(0)), (None, Some(10)));
        assert_eq!(streams.outdated(), [format!("g/t/{NO_ID}/1")]);
        assert_eq!(
            streams.parse_commit_metadata(&format!("forebay topic {NO_ID}")),
            CommitMetadata { is_ours: true, ..CommitMetadata::default() }
        );
    }

    #[test]
    fn brokers_that_give_no_id_any_more_leave_the_names_as_they_were() {
        let mut streams = streams(NO_ID, &[("aa", 0, 9)]);
        assert_eq!((streams.name(0).as_str(), streams.next_offset(0)), ("g/t/aa/0", Some(10)));
        assert!(streams.outdated().is_empty() && streams.check_id(NO_ID));
    }

    #[test]
    fn an_id_that_comes_during_a_session_is_no_new_topic_but_a_second_one_is() {
        let mut streams = streams(NO_ID, &[]);
        assert!(streams.check_id("aa") && streams.check_id(NO_ID) && !streams.check_id("bb"));
        assert_eq!(streams.name(0), format!("g/t/{NO_ID}/0"));
        assert_eq!(streams.commit_metadata(0, Some(3)), "forebay topic aa epoch 3");
    }

    #[test]
    fn a_later_load_ends_the_position_and_outlasts_a_commit_that_has_none() {
        let mut first = streams("aa", &[("aa", 0, 9)]);
        assert_eq!(first.follow_commit(0, "forebay topic aa load 5").1, ["g/t/aa/0"]);
        assert_eq!((first.name(0).as_str(), first.next_offset(0)), ("g/t/aa/0/5", None));
        assert_eq!(first.commit_metadata(0, Some(3)), "forebay topic aa epoch 3 load 5");

        let spool = [("g/t/aa/0/5".to_owned(), 2), ("g/t/aa/0".to_owned(), 9)].into();
        let mut next = Streams::new("g", "t", "aa", &spool);
        assert_eq!(next.follow_commit(0, ""), Default::default());
        assert_eq!((next.name(0).as_str(), next.next_offset(0)), ("g/t/aa/0/5", Some(3)));
        assert_eq!(Streams::parse_name(&format!("a/b/t/{NO_ID}/7/5")), Some(("a/b", "t", 7)));
    }

    #[test]
    fn nothing_of_an_older_topic_is_believed() {
        let streams = streams("bb", &[(NO_ID, 0, 9), ("aa", 1, 7)]);
        assert_eq!((streams.outdated().len(), streams.next_offset_without_id(0)), (2, None));
        assert!(streams.parse_commit_metadata("forebay topic aa epoch 3").is_of_older_topic);
        assert_eq!(streams.parse_commit_metadata("forebay topic bb epoch 3").epoch, Some(3));
        assert_eq!(streams.parse_commit_metadata("another program's"), CommitMetadata::default());
    }
}
