//! Many topics as one source. Each is read by a member of its own in the one group, so all that holds
//! for a single topic's offsets, gaps and re-creation holds for each.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use forebay_core::settings::SettingError;
use forebay_core::{
    Backlog, Delivery, Fault, Lag, Message, Probe, Receiver, Room, Source, SourceContext, Timestamp,
};
use futures::future::{join_all, try_join_all};
use regex::Regex;
use tokio::sync::{Notify, mpsc};
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::cluster::{Cluster, Topic};
use super::on_thread;
use super::source::{GroupLag, JOIN_TIMEOUT, KafkaReceiver, KafkaSource, MAX_IN_FLIGHT};

/// Each takes threads and connections of its own.
const MAX_TOPICS: usize = 500;
const LIST_EVERY: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub(super) enum Choice {
    Named(BTreeSet<String>),
    Matching(Regex),
}

impl Choice {
    pub fn new(
        cluster: &Arc<Cluster>,
        topics: Option<&[String]>,
        pattern: Option<&str>,
    ) -> Result<Option<Self>, SettingError> {
        match (topics, pattern) {
            (Some(_), _) | (_, Some(_)) if cluster.property("group.instance.id").is_some() => {
                Err(SettingError::new(
                    "the members that read many topics cannot share one `group.instance.id`",
                )
                .help("remove it from the connection's `options`"))
            }
            (Some(_), Some(_)) => Err(SettingError::new("`topics` names the topics already")
                .help("remove one of the two")
                .at("topic_pattern")),
            (Some([]), None) => Err(SettingError::new("this names no topic").at("topics")),
            (Some(names), None) => {
                for (index, name) in names.iter().enumerate() {
                    Topic::new(cluster, name).map_err(|error| error.at(index).at("topics"))?;
                }
                Ok(Some(Self::Named(names.iter().cloned().collect())))
            }
            (None, Some(pattern)) => {
                let whole =
                    Regex::new(pattern).and_then(|_| Regex::new(&format!("^(?:{pattern})$")));
                whole.map(|it| Some(Self::Matching(it))).map_err(|error| {
                    let why = error.to_string();
                    let why = why.lines().last().unwrap_or_default().trim_start_matches("error: ");
                    SettingError::new(format!("this is not a regular expression: {why}"))
                        .help(r"write it like 'shop\..*'")
                        .at("topic_pattern")
                })
            }
            (None, None) => Ok(None),
        }
    }
}

#[derive(Clone)]
pub(super) struct KafkaTopics {
    /// It has the options, and its topic's name is only a label.
    pub like: KafkaSource,
    pub choice: Choice,
}

impl KafkaTopics {
    async fn names(&self) -> Result<BTreeSet<String>, Fault> {
        let names = match &self.choice {
            Choice::Named(names) => names.clone(),
            Choice::Matching(pattern) => {
                let cluster = Arc::clone(&self.like.topic.cluster);
                on_thread(move || cluster.topics())
                    .await?
                    .into_iter()
                    .filter(|it| pattern.is_match(it))
                    .collect()
            }
        };
        if names.len() > MAX_TOPICS {
            return Err(Fault::halt(format!(
                "the source has {} topics, and reads up to {MAX_TOPICS}; share them among several consumers",
                names.len()
            )));
        }
        Ok(names)
    }

    async fn sources(&self) -> Result<Vec<KafkaSource>, Fault> {
        Ok(self.names().await?.iter().map(|name| self.like.of_topic(name)).collect())
    }
}

#[async_trait]
impl Source for KafkaTopics {
    fn identifies_messages(&self) -> bool {
        true
    }

    fn max_in_flight(&self) -> usize {
        MAX_IN_FLIGHT
    }

    async fn open(&self, context: SourceContext) -> Result<Box<dyn Receiver>, Fault> {
        context.set_more_coming(true);
        let ((found, listings), mut listing) = (mpsc::channel(1), JoinSet::new());
        if let Choice::Matching(_) = self.choice {
            let topics = self.clone();
            listing.spawn(async move {
                loop {
                    tokio::time::sleep(LIST_EVERY).await;
                    _ = found.send(topics.names().await).await;
                }
            });
        }
        let (like, (members, changed, next, lag)) = (self.like.clone(), Default::default());
        let mut receiver = TopicsReceiver {
            like,
            context,
            members,
            changed,
            next,
            lag,
            listings,
            _listing: listing,
        };
        receiver.follow(self.names().await?)?;
        let joined = async {
            while !receiver
                .members
                .values()
                .map(KafkaReceiver::has_joined)
                .try_fold(true, |all, it| it.map(|it| all && it))?
            {
                receiver.changed.notified().await;
            }
            Ok(())
        };
        timeout(JOIN_TIMEOUT, joined).await.unwrap_or(Ok::<_, Fault>(()))?;
        Ok(Box::new(receiver))
    }

    async fn test(&self) -> Result<(), Fault> {
        for sources in self.sources().await?.chunks(16) {
            try_join_all(sources.iter().map(Source::test)).await?;
        }
        Ok(())
    }

    async fn peek(&self, count: usize) -> Result<Vec<Message>, Fault> {
        let (sources, mut messages) = (self.sources().await?, Vec::new());
        for (index, source) in sources.iter().enumerate() {
            let share = (count - messages.len()).div_ceil(sources.len() - index);
            if share > 0 {
                messages.extend(source.peek(share).await?);
            }
        }
        Ok(messages)
    }

    fn shares_offsets(&self) -> bool {
        true
    }

    async fn read_at(&self, partition: &str, offset: u64) -> Result<Option<Message>, Fault> {
        self.like.read_at(partition, offset).await
    }

    fn split_id<'a>(&self, partition: &'a str) -> Option<(String, &'a str)> {
        self.like.split_id(partition)
    }

    async fn reread(
        &self,
        context: &SourceContext,
        since: Option<Timestamp>,
    ) -> Result<u64, Fault> {
        let mut count = 0;
        for sources in self.sources().await?.chunks(16) {
            let counts = try_join_all(sources.iter().map(|it| it.reread(context, since))).await?;
            count += counts.into_iter().sum::<u64>();
        }
        Ok(count)
    }
}

struct TopicsReceiver {
    like: KafkaSource,
    context: SourceContext,
    members: BTreeMap<String, KafkaReceiver>,
    changed: Arc<Notify>,
    /// The place of the member whose turn it is.
    next: usize,
    lag: GroupLag,
    listings: mpsc::Receiver<Result<BTreeSet<String>, Fault>>,
    /// Dropping it ends the task.
    _listing: JoinSet<()>,
}

impl TopicsReceiver {
    /// Starts reading the topics that are new. One that has gone fails its member, and is not there
    /// when the source is opened again.
    fn follow(&mut self, names: BTreeSet<String>) -> Result<(), Fault> {
        let message = "no topic matches `topic_pattern` so far; it must match a whole name";
        self.context.notices.set("no_topics", names.is_empty().then(|| message.to_owned()));
        let mut context = self.context.clone();
        context.max_in_flight_bytes =
            (context.max_in_flight_bytes / names.len().max(1)).max(1 << 20);
        for name in names {
            if !self.members.contains_key(&name) {
                let member =
                    self.like.of_topic(&name).start(context.clone(), self.changed.clone())?;
                self.lag.0.lock().push(member.shared.clone());
                self.members.insert(name, member);
            }
        }
        Ok(())
    }

    fn take(&mut self, room: Room) -> Result<Option<Delivery>, Fault> {
        let count = self.members.len();
        let mut members: Vec<_> = self.members.values_mut().collect();
        let mut taken = None;
        for turn in self.next..self.next + count {
            taken = members[turn % count].take(room)?;
            if taken.is_some() {
                self.next = turn % count + 1;
                break;
            }
        }
        self.context.set_more_coming(members.iter().any(|it| it.is_more_coming));
        let join = |all: Backlog, member: &&mut KafkaReceiver| match (all, &member.told) {
            (Backlog::Partitions(all), Backlog::Partitions(own)) => {
                all.union(own).copied().collect()
            }
            _ => Backlog::Unknown,
        };
        Ok(taken.map(|it| it.with_backlog(members.iter().fold(Backlog::NONE, join))))
    }
}

#[async_trait]
impl Receiver for TopicsReceiver {
    async fn receive(&mut self, room: Room) -> Result<Delivery, Fault> {
        loop {
            while let Ok(names) = self.listings.try_recv() {
                self.follow(names?)?;
            }
            if let Some(delivery) = self.take(room)? {
                return Ok(delivery);
            }
            tokio::select! {
                () = self.changed.notified() => {}
                Some(names) = self.listings.recv() => self.follow(names?)?,
            }
        }
    }

    async fn probe(&mut self) -> Result<Probe, Fault> {
        self.members.values().try_for_each(|it| it.has_joined().map(drop)).map(|()| Probe::Idle)
    }

    fn lag(&self) -> Option<Box<dyn Lag>> {
        Some(Box::new(self.lag.clone()))
    }

    async fn close(self: Box<Self>) {
        join_all(self.members.into_values().map(|member| Box::new(member).close())).await;
    }
}
