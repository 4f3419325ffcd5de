//! Two nodes on one topic and one table, through crashes, power cuts and lost disks.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use forebay_core::engine::{AckMode, Consumer, LaneCommand, LaneSpec};
use forebay_core::{BatchPolicy, Preprocessor};
use tokio::time::sleep;

use crate::group::{Partition, Table, Topic};
use crate::random_faults::setting;
use crate::rig::{Rig, checked, seconds};
use crate::world::World;

const REJECTS_EVERY: usize = 7;

struct Cluster {
    world: World,
    topic: Topic,
    table: Table,
    ack: AckMode,
    /// The target of dead letters. A disk that does not last needs one.
    letters: Option<Table>,
    published: usize,
}

impl Cluster {
    fn new(world: &World) -> Self {
        let ack = world.pick(&[AckMode::Spooled, AckMode::Delivered]);
        let letters = (ack == AckMode::Delivered || world.chance(0.3)).then(|| Table::new(world));
        let (topic, table) = (Topic::new(world, world.chance(0.6)), Table::new(world));
        table.content.lock().rejects_every = Some(REJECTS_EVERY);
        Self { world: world.clone(), topic, table, ack, letters, published: 0 }
    }

    /// With an empty disk.
    fn new_node(&self) -> Rig {
        let (world, mut node) = (&self.world, Rig::new(self.world.below(usize::MAX) as u64));
        let ttl = Duration::from_millis(world.pick(&[0, 100, 700]));
        node.spec.lanes.push(LaneSpec {
            name: "table".into(),
            address: "db:table".into(),
            target: Arc::new(self.table.clone()),
            batch: Some(BatchPolicy { messages: world.pick(&[2, 5, 1000]), bytes: 1 << 20, ttl }),
            preprocessor: Preprocessor::default(),
            shared_as: Some(forebay_core::engine::SharedLane { name: "table".into(), settings: 0 }),
        });
        (node.spec.source, node.spec.ack) = (Arc::new(self.topic.clone()), self.ack);
        node.spec.dead_letters_to =
            self.letters.clone().map(|it| ("db:dead".into(), Arc::new(it) as _));
        node
    }

    /// Leaves a node down, or brings it back.
    async fn upset(&self, (node, running): &mut (Rig, Option<Consumer>)) {
        let world = &self.world;
        match running.take() {
            Some(consumer) if world.chance(0.2) => drop(checked(consumer.stop().await)),
            crashed => drop(crashed),
        }
        // Its tasks end at their next turn.
        sleep(Duration::from_millis(1)).await;
        if self.ack == AckMode::Delivered && world.chance(0.5) {
            *node = self.new_node();
        } else if world.chance(0.5) {
            node.disk.cut_power();
        }
        *running = world.chance(0.7).then(|| node.start().unwrap());
    }

    async fn play(&mut self) {
        let world = self.world.clone();
        world.lock().service_fault_rate = world.pick(&[0.001, 0.03]);
        let start = |node: Rig| {
            let running = node.start().unwrap();
            (node, Some(running))
        };
        let mut nodes = [self.new_node(), self.new_node()].map(start);
        for _ in 0..20 {
            for _ in 0..world.below(6) {
                self.topic.publish(self.published);
                self.published += 1;
            }
            sleep(Duration::from_millis(world.pick(&[1, 30, 200, 1000]))).await;
            if world.chance(0.4) {
                self.upset(&mut nodes[world.below(2)]).await;
            }
        }
        world.lock().service_fault_rate = 0.0;
        let running = nodes.map(|(node, running)| running.unwrap_or_else(|| node.start().unwrap()));
        self.settle(&running).await;
        self.table.content.lock().rejects_every = None;
        for consumer in &running {
            consumer.execute("table", LaneCommand::ReplayDeadLetters(None)).await.unwrap();
        }
        self.settle(&running).await;
    }

    async fn settle(&self, running: &[Consumer]) {
        for _ in 0..100 {
            sleep(seconds(1)).await;
            let is_idle = |it: &Consumer| {
                checked(it.status()).targets[0].pending == 0 && it.quiet_for() >= Some(seconds(1))
            };
            if running.iter().all(is_idle)
                && self.topic.partitions.lock().iter().all(Partition::is_committed)
            {
                return;
            }
        }
        panic!("it does not drain: {:#?}", Vec::from_iter(running.iter().map(Consumer::status)));
    }

    /// The messages that are nowhere, and how many rows of the table are repeats.
    fn losses_and_repeats(&self) -> (Vec<usize>, usize) {
        let numbers = self.table.content.lock().numbers.clone();
        let mut arrived = BTreeSet::from_iter(numbers.iter().copied());
        let repeats = numbers.len() - arrived.len();
        for number in self.letters.iter().flat_map(|it| it.content.lock().numbers.clone()) {
            assert!(number.is_multiple_of(REJECTS_EVERY), "{number} is no dead letter");
            arrived.insert(number);
        }
        ((0..self.published).filter(|it| !arrived.contains(it)).collect(), repeats)
    }
}

fn play(seed: u64, lacks_compare_and_swap: bool) -> (Vec<usize>, usize) {
    let rig = Rig::new(seed);
    let mut cluster = Cluster::new(&rig.world);
    cluster.table.content.lock().lacks_compare_and_swap = lacks_compare_and_swap;
    rig.live(cluster.play()).unwrap();
    cluster.losses_and_repeats()
}

#[test]
fn no_seed_loses_or_repeats_a_message_on_two_nodes() {
    let first = setting("FOREBAY_SIM_FIRST_SEED", 0);
    for seed in first..first + setting("FOREBAY_SIM_SEEDS", 3000).div_ceil(6) {
        assert_eq!(play(seed, false), (vec![], 0), "run again with FOREBAY_SIM_FIRST_SEED={seed}");
    }
}

#[test]
fn without_the_compare_and_swap_a_seed_repeats_messages() {
    let seed = (0..50).find(|seed| play(*seed, true).1 > 0).expect("no seed needs it");
    assert_eq!(play(seed, false), (vec![], 0));
}
