//! A topic and a table that several nodes share. No node ever learns that it has lost a partition,
//! so each reads on from where the group stood when it connected.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use forebay_core::{
    Batch, BatchPolicy, Claim, Delivery, Fault, Guarantee, Identity, Incoming, LaneContext, Mark,
    Message, Offset, Offsets, OnAck, Outcome, Pending, Receiver, Rejection, Room, Source,
    SourceContext, SourcePartition, Target, TargetTraits, Writer,
};
use parking_lot::Mutex;

use crate::broker::message;
use crate::world::World;

const PARTITIONS: usize = 2;

#[derive(Clone)]
pub struct Topic {
    world: World,
    has_id: bool,
    pub partitions: Arc<Mutex<[Partition; PARTITIONS]>>,
}

#[derive(Default)]
pub struct Partition {
    /// By offset, the leader epoch and the message's number. Some offsets have none.
    records: BTreeMap<u64, (u64, usize)>,
    epoch: u64,
    committed: u64,
}

impl Partition {
    fn end(&self) -> u64 {
        self.records.last_key_value().map_or(0, |(offset, _)| offset + 1)
    }

    pub fn is_committed(&self) -> bool {
        self.committed == self.end()
    }
}

async fn travel(world: &World) -> Result<(), Fault> {
    if world.travel().await { Ok(()) } else { Err(Fault::retry("the service is away")) }
}

impl Topic {
    pub fn new(world: &World, has_id: bool) -> Self {
        Self { world: world.clone(), has_id, partitions: Arc::default() }
    }

    pub fn publish(&self, number: usize) {
        let partition = &mut self.partitions.lock()[self.world.below(PARTITIONS)];
        partition.epoch += u64::from(self.has_id && self.world.chance(0.1));
        let offset = partition.end() + self.world.pick(&[0, 0, 0, 3]);
        partition.records.insert(offset, (partition.epoch, number));
    }
}

#[async_trait]
impl Source for Topic {
    fn identifies_messages(&self) -> bool {
        true
    }

    async fn open(&self, _: SourceContext) -> Result<Box<dyn Receiver>, Fault> {
        travel(&self.world).await?;
        let next = self.partitions.lock().each_ref().map(|partition| partition.committed);
        Ok(Box::new(Member { topic: self.clone(), next }))
    }

    async fn test(&self) -> Result<(), Fault> {
        Ok(())
    }

    async fn peek(&self, _: usize) -> Result<Vec<Message>, Fault> {
        Ok(Vec::new())
    }

    async fn read_at(&self, partition: &str, offset: u64) -> Result<Option<Message>, Fault> {
        travel(&self.world).await?;
        let records = &self.partitions.lock()[partition.parse::<usize>().unwrap()].records;
        Ok(records.get(&offset).map(|(_, number)| message(*number)))
    }
}

struct Member {
    topic: Topic,
    next: [u64; PARTITIONS],
}

impl Member {
    fn take(&mut self, index: usize, count: usize) -> Vec<Incoming> {
        let (Topic { has_id, partitions, .. }, name) = (&self.topic, index.to_string());
        let (partition, next) = (&partitions.lock()[index], &mut self.next[index]);
        let records = partition.records.range(*next..).take(count);
        let incoming = records.map(|(&at, &(epoch, number))| {
            let source = SourcePartition {
                name: name.clone(),
                has_id: *has_id,
                epoch,
                is_reset: false,
                load: 0,
            };
            let offset =
                Offset { partition: source.into(), from: std::mem::replace(next, at + 1), at };
            let identity = Identity::Position { stream: name.as_str().into(), position: at };
            Incoming { offset: Some(offset), ..Incoming::new(message(number), identity) }
        });
        incoming.collect()
    }
}

#[async_trait]
impl Receiver for Member {
    async fn receive(&mut self, room: Room) -> Result<Delivery, Fault> {
        let world = self.topic.world.clone();
        loop {
            travel(&world).await?;
            let index = world.below(PARTITIONS);
            let messages = self.take(index, room.messages.min(1 + world.below(6)));
            if !messages.is_empty() {
                let (partitions, next) = (self.topic.partitions.clone(), self.next[index]);
                let commit = move || {
                    let committed = &mut partitions.lock()[index].committed;
                    *committed = next.max(*committed);
                    Ok(())
                };
                return Ok(Delivery::new(messages, OnAck(commit)));
            }
            tokio::time::sleep(Duration::from_millis(40)).await;
        }
    }
}

#[derive(Clone)]
pub struct Table {
    world: World,
    pub content: Arc<Mutex<Content>>,
}

#[derive(Default)]
pub struct Content {
    pub numbers: Vec<usize>,
    pub offsets: Offsets,
    marks: Vec<Mark>,
    /// Messages whose number it divides are rejected.
    pub rejects_every: Option<usize>,
    /// A commit then overwrites the offsets, whatever has become of them since its batch began.
    pub lacks_compare_and_swap: bool,
}

impl Table {
    pub fn new(world: &World) -> Self {
        Self { world: world.clone(), content: Arc::default() }
    }
}

#[async_trait]
impl Target for Table {
    fn traits(&self) -> TargetTraits {
        let default_batch = BatchPolicy::AS_SOON_AS_POSSIBLE;
        TargetTraits { guarantee: Guarantee::ExactlyOnce, default_batch }
    }

    fn keeps_marks(&self) -> bool {
        true
    }

    async fn open(&self, lane: LaneContext) -> Result<Box<dyn Writer>, Fault> {
        travel(&self.world).await?;
        Ok(Box::new(Transaction { table: self.clone(), lane, staged: None }))
    }

    async fn test(&self) -> Result<(), Fault> {
        Ok(())
    }
}

struct Transaction {
    table: Table,
    lane: LaneContext,
    staged: Option<(Mark, Vec<usize>, Offsets, Option<Claim>)>,
}

#[async_trait]
impl Writer for Transaction {
    async fn recover(&mut self, _: Option<&Pending>) -> Result<Option<Mark>, Fault> {
        travel(&self.table.world).await?;
        let is_own = |mark: &&Mark| (mark.spool, mark.lane) == (self.lane.spool, self.lane.lane);
        Ok(self.table.content.lock().marks.iter().rfind(is_own).copied())
    }

    async fn prepare(&mut self, batch: &Batch) -> Result<Outcome, Fault> {
        travel(&self.table.world).await?;
        let held = self.table.content.lock().offsets.clone();
        let (batch, mut outcome) = (batch.without(&held).await?, Outcome::default());
        let (mut numbers, rejects_every) = (Vec::new(), self.table.content.lock().rejects_every);
        for record in batch.read_bodies().collect::<Result<Vec<_>, _>>()?.concat() {
            let body = std::str::from_utf8(record.message.body.as_deref().unwrap()).unwrap();
            match body.split(' ').next().unwrap().parse::<usize>().unwrap() {
                number if rejects_every.is_some_and(|every| number.is_multiple_of(every)) => {
                    outcome.rejections.push((record.seq, Rejection::new("it does not fit")));
                }
                number => numbers.push(number),
            }
        }
        outcome.rows = numbers.len() as u64;
        outcome.leaves_no_mark = numbers.is_empty() && outcome.rejections.is_empty();
        self.staged =
            (!outcome.leaves_no_mark).then(|| (batch.mark(), numbers, held, batch.claim()));
        Ok(outcome)
    }

    async fn commit(&mut self) -> Result<(), Fault> {
        let Some((mark, numbers, began_with, claim)) = self.staged.take() else { return Ok(()) };
        travel(&self.table.world).await?;
        {
            let content = &mut *self.table.content.lock();
            let held = if content.lacks_compare_and_swap { &began_with } else { &content.offsets };
            if let Some(claim) = claim {
                content.offsets = claim.add_to(held)?;
            }
            content.marks.push(mark);
            content.numbers.extend(numbers);
        }
        travel(&self.table.world).await
    }
}
