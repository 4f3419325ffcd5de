use std::ops::Range;

use async_trait::async_trait;
use futures::executor::block_on;

use super::*;
use crate::{Fault, Message, Notices, Receiver, Record, Source, SourceContext, SpoolId, Timestamp};

/// A partition whose record at each offset has this text and the offset.
struct Stream(&'static str);

fn record(text: &str, offset: u64) -> Message {
    Message::new(format!("{text} {offset}"))
}

#[async_trait]
impl Source for Stream {
    fn identifies_messages(&self) -> bool {
        true
    }

    async fn open(&self, _: SourceContext) -> Result<Box<dyn Receiver>, Fault> {
        Err(Fault::halt("it is only looked at"))
    }

    async fn test(&self) -> Result<(), Fault> {
        Ok(())
    }

    async fn peek(&self, _: usize) -> Result<Vec<Message>, Fault> {
        Ok(Vec::new())
    }

    async fn read_at(&self, _: &str, offset: u64) -> Result<Option<Message>, Fault> {
        Ok(Some(record(self.0, offset)))
    }
}

#[derive(Clone)]
struct Node {
    spool: u64,
    /// What its messages say, and what the source's say now.
    texts: (&'static str, &'static str),
    partition: SourcePartition,
    stored: LaneOffsets,
    notices: Notices,
}

impl Node {
    fn new(spool: u64, has_id: bool) -> Self {
        let partition =
            SourcePartition { name: "p".into(), has_id, epoch: 0, is_reset: false, load: 0 };
        let (stored, notices) = Default::default();
        Self { spool, texts: ("old", "old"), partition, stored, notices }
    }

    /// The offsets that the target lacks of records that follow `from`, and their claim.
    fn prepare(
        &self,
        held: &Offsets,
        from: u64,
        at: &[u64],
    ) -> (Vec<u64>, Arc<BatchOffsets>, Option<Claim>) {
        let scope = Scope {
            lane: "lane".into(),
            spool: SpoolId(self.spool),
            settings: 1,
            started_at: Timestamp::from_micros(0),
            now: Timestamp::from_micros(5),
            again_below_seq: 0,
            source: Arc::new(Stream(self.texts.1)),
            refuted: Verdicts::default(),
            notices: self.notices.clone(),
        };
        let (batch, partition) =
            (BatchOffsets::new(scope, &self.stored), Arc::new(self.partition.clone()));
        let froms = [from].into_iter().chain(at.iter().map(|at| at + 1));
        let offset = |(from, &at)| Offset { partition: partition.clone(), from, at };
        let offsets: Vec<_> = froms.zip(at).map(offset).collect();
        let mut spans = Span::all_of(offsets.iter().map(Some));
        spans[0].checksum =
            at.last().filter(|_| !partition.has_id).map(|at| checksum(&record(self.texts.0, *at)));
        batch.note(spans);
        let filter = block_on(batch.filter("", held, || Ok(()))).unwrap();
        let empty = |seq| Record::new(seq, Timestamp::from_micros(0), Message::default(), None);
        let mut records: Vec<_> = (0..at.len() as u64).map(empty).collect();
        filter.leave_out(&batch, &mut records);
        let claim = filter.claim(&batch);
        (records.iter().map(|it| at[it.seq as usize]).collect(), batch, claim)
    }

    fn deliver(&mut self, held: &mut Offsets, offsets: Range<u64>) -> Vec<u64> {
        let (lacking, batch, claim) = self.prepare(held, offsets.start, &Vec::from_iter(offsets));
        *held = claim.map_or_else(|| held.clone(), |claim| claim.add_to(held).unwrap());
        self.stored = batch.after_commit(false);
        lacking
    }

    fn notice_kinds(&self) -> Vec<String> {
        self.notices.list().into_iter().map(|it| it.kind).collect()
    }
}

fn ranges(held: &Offsets) -> Vec<Range<u64>> {
    held.lanes["lane"].partitions.epochs().flat_map(|(_, it)| it.ranges.runs()).collect()
}

#[test]
fn offsets_keep_their_golden_text_and_a_newer_version_is_refused() {
    let mut held = Offsets::default();
    Node::new(7, false).deliver(&mut held, 2..5);
    let golden = concat!(
        r#"{"version":1,"lanes":{"lane":{"spool":7,"at":5,"settings":1,"partitions":"#,
        r#"{"p":[{"epochs":[0,0],"ranges":[[2,5]],"spool":7,"last":[4,2651348302]}]}}}}"#
    );
    assert_eq!(held.to_text(), golden);
    assert_eq!(Offsets::parse(golden, "t"), Ok(held));
    assert!(Offsets::parse(r#"{"version":2}"#, "t").unwrap_err().message.contains("newer Forebay"));
}

#[test]
fn a_node_that_returns_with_older_offsets_delivers_those_that_nobody_has() {
    let (mut held, mut returning) = (Offsets::default(), Node::new(1, true));
    Node::new(2, true).deliver(&mut held, 8..20);
    assert_eq!(returning.deliver(&mut held, 5..10), [5, 6, 7]);
    assert_eq!(ranges(&held), vec![5..20; 1]);
}

#[test]
fn a_claim_fails_only_if_another_node_has_taken_one_of_its_offsets() {
    for has_id in [true, false] {
        let (mut held, mut other) = (Offsets::default(), Node::new(2, has_id));
        let claim = Node::new(1, has_id).prepare(&held, 0, &[0, 1, 2]).2.unwrap();
        other.deliver(&mut held, 3..6);
        assert!(claim.add_to(&held).is_ok());
        other.deliver(&mut held, 2..3);
        assert!(claim.add_to(&held).unwrap_err().is_overtaken);
    }
}

#[test]
fn a_record_of_another_leader_epoch_at_the_same_offset_is_delivered() {
    let (mut held, mut node) = (Offsets::default(), Node::new(1, true));
    node.deliver(&mut held, 0..10);
    node.partition.epoch = 1;
    assert_eq!(node.deliver(&mut held, 8..11), [8, 9, 10]);
}

#[test]
fn without_an_id_offsets_are_believed_only_while_the_source_has_both_nodes_records() {
    let mut held = Offsets::default();
    Node::new(1, false).deliver(&mut held, 0..10);
    let delivered = |texts| {
        let mut node = Node { texts, ..Node::new(2, false) };
        (node.deliver(&mut held.clone(), 8..11), node.notice_kinds())
    };
    assert_eq!(delivered(("old", "old")), (vec![10], vec![]));
    assert_eq!(delivered(("new", "new")), (vec![8, 9, 10], vec!["other_records".to_owned()]));
    assert_eq!(delivered(("older", "old")).0, [8, 9, 10]);
}

#[test]
fn without_an_id_a_node_finds_its_later_epoch_in_its_own_earlier_one() {
    let (mut held, mut first, mut second) =
        (Offsets::default(), Node::new(1, false), Node::new(2, false));
    first.deliver(&mut held, 0..10);
    (first.partition.epoch, second.partition.epoch) = (1, 1);
    second.deliver(&mut held, 10..20);
    assert_eq!(first.deliver(&mut held, 15..21), [20]);
}

#[test]
fn a_link_outlasts_the_records_that_showed_it() {
    let (mut held, mut node) = (Offsets::default(), Node::new(2, false));
    Node::new(1, false).deliver(&mut held, 0..10);
    node.deliver(&mut held, 0..3);
    node.texts.1 = "gone";
    assert_eq!(node.deliver(&mut held, 3..11), [10]);
    assert_eq!(ranges(&held), vec![0..11; 1]);
}

/// Three nodes take turns on a compacted topic. A third of their batches write nothing, and leaders
/// change now and then.
#[test]
fn the_offsets_stay_small_over_a_million_commits() {
    let (mut rng, mut held) = (fastrand::Rng::with_seed(1), Offsets::default());
    let mut nodes = [1, 2, 3].map(|spool| Node::new(spool, true));
    let (mut next, mut owner, mut epoch, mut commits, mut most_bytes) = (0, 0, 0, 0, 0);
    while commits < 1_000_000 {
        owner = if rng.u32(..1000) == 0 { rng.usize(..3) } else { owner };
        epoch += u64::from(rng.u32(..5000) == 0);
        let (node, at, is_empty) = (&mut nodes[owner], next + rng.u64(..50), rng.u32(..3) == 0);
        node.partition.epoch = epoch;
        let (lacking, batch, claim) = node.prepare(&held, next, &[at]);
        assert_eq!(lacking, [at]);
        (node.stored, next) = (batch.after_commit(is_empty), at + 1);
        if !is_empty {
            (held, commits) = (claim.unwrap().add_to(&held).unwrap(), commits + 1);
        }
        if commits % 100 == 1 {
            most_bytes = held.to_text().len().max(most_bytes);
        }
    }
    assert!(most_bytes < 500, "{most_bytes} bytes");
    assert_eq!(ranges(&held)[0].start, 0, "nothing was forgotten");
}

#[test]
fn holes_that_are_never_filled_cost_only_the_oldest_ranges() {
    let (mut held, mut node) = (Offsets::default(), Node::new(1, true));
    (0..1000).for_each(|step| drop(node.deliver(&mut held, step * 10..step * 10 + 5)));
    assert_eq!((ranges(&held).len(), ranges(&held).pop()), (256, Some(9990..9995)));
    assert_eq!(node.deliver(&mut held, 9984..9991), [9985, 9986, 9987, 9988, 9989]);
}
