//! One consumer in a simulated world. Each life of its process gets a runtime of its own, so that
//! nothing survives a crash but the disk and the services.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use forebay_core::engine::{
    AdminError, Consumer, ConsumerSpec, ConsumerStatus, Env, Keyring, LaneCommand, LanePhase,
    LaneSpec, LockedSpool, MasterKey, Platform, Snapshot, SpoolError, Wording,
};
use forebay_core::{Guarantee, Preprocessor};
use forebay_spool::Vault;
use tokio::time::{Instant, sleep};

use crate::broker::Broker;
use crate::disk::SimDisk;
use crate::target::Sink;
use crate::world::World;

pub const DIR: &str = "/orders";

const WORDING: Wording = Wording {
    result: "total",
    set_aside_command: "totals set-aside",
    lost_results_help: "Add them up again",
    set_aside_row: "stray row",
    set_aside_rows_command: "stray-rows",
    reader: "the reader",
};

pub struct Rig {
    pub world: World,
    pub disk: SimDisk,
    pub broker: Broker,
    pub platform: Platform,
    pub keys: Keyring,
    pub spec: ConsumerSpec,
}

impl Rig {
    pub fn new(seed: u64) -> Self {
        let world = World::new(seed);
        let (disk, broker) = (SimDisk::new(&world), Broker::new(&world));
        let env = Env { disk: Arc::new(disk.clone()), entropy: Arc::new(world.clone()) };
        let keys = Keyring::new(MasterKey::generate(&env));
        let clock = world.clone();
        let platform = Platform { env, clock: Arc::new(move || clock.now()), wording: &WORDING };
        let mut spec = ConsumerSpec::new("orders", "bus:orders", Arc::new(broker.clone()));
        (spec.spool_max_bytes, spec.spool_keep) = (1 << 18, Duration::ZERO);
        Self { world, disk, broker, platform, keys, spec }
    }

    /// A rig with one exactly-once target, `lake`.
    pub fn with_lake() -> (Self, Sink) {
        let mut rig = Self::new(1);
        let lake = rig.add_lane("lake", Guarantee::ExactlyOnce);
        (rig, lake)
    }

    pub fn add_lane(&mut self, name: &str, guarantee: Guarantee) -> Sink {
        let sink = Sink::new(&self.world, guarantee);
        self.spec.lanes.push(LaneSpec {
            name: name.to_owned(),
            address: format!("sink:{name}"),
            target: Arc::new(sink.clone()),
            batch: None,
            preprocessor: Preprocessor::default(),
            shared_as: None,
        });
        sink
    }

    pub fn open(&self) -> Result<LockedSpool, SpoolError> {
        LockedSpool::open(&self.platform, Path::new(DIR), &self.keys)
    }

    pub fn rewrap(&self, keys: &Keyring) -> Result<(), SpoolError> {
        let vault = Vault::open(&self.platform.env, Path::new(DIR), keys)?;
        vault.map_or(Ok(()), |vault| vault.rewrap(keys))
    }

    pub fn start(&self) -> Result<Consumer, SpoolError> {
        Consumer::start(self.open()?, self.spec.clone())
    }

    pub fn snapshot(&self) -> Snapshot {
        Snapshot::open(&self.platform, Path::new(DIR), &self.keys).unwrap().unwrap()
    }

    /// Runs one life of the process, which ends with `body` as by `kill -9`. `None` if the world
    /// killed it first.
    pub fn live<T>(&self, body: impl Future<Output = T>) -> Option<T> {
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        let runtime = runtime.enable_time().start_paused(true).build().unwrap();
        let result = runtime.block_on(async {
            self.world.lock().booted = Some(Instant::now());
            let result = tokio::select! {
                biased;
                () = self.world.death() => None,
                result = body => Some(result),
            };
            let now = self.world.now();
            let mut chance = self.world.lock();
            (chance.wall_micros, chance.booted) = (now.as_micros(), None);
            result.filter(|_| !chance.is_dead)
        });
        drop(runtime);
        let mut chance = self.world.lock();
        (chance.is_dead, chance.steps_to_live, chance.exposed_death_rate) = (false, None, 0.0);
        result
    }

    /// Starts the consumer, lets it run, and then kills it. Returns its last status.
    pub fn run_and_kill(&self, span: Duration) -> ConsumerStatus {
        let run = self.live(async {
            let consumer = self.start().unwrap();
            sleep(span).await;
            checked(consumer.status())
        });
        run.unwrap()
    }

    /// Starts the consumer, and stops it once everything is acknowledged and delivered.
    pub fn drain(&self) -> ConsumerStatus {
        let run = self.live(async {
            let consumer = self.start().unwrap();
            let drained = self.wait_until_drained(&consumer).await;
            assert!(drained, "it is stuck: {:#?}", consumer.status());
            checked(consumer.stop().await)
        });
        run.unwrap()
    }

    pub async fn wait_until_drained(&self, consumer: &Consumer) -> bool {
        let (deadline, mut pause) =
            (Instant::now() + Duration::from_secs(3600), Duration::from_millis(50));
        while Instant::now() < deadline {
            sleep(pause).await;
            pause = pause.mul_f64(1.5);
            let status = checked(consumer.status());
            let mut lanes = status.targets.iter().filter(|lane| lane.state != LanePhase::Removed);
            if self.broker.is_drained() && lanes.all(|it| it.pending == 0 && it.error.is_none()) {
                return true;
            }
        }
        false
    }

    /// The segments of the messages log, oldest first.
    pub fn segments(&self) -> Vec<PathBuf> {
        let files = self.disk.image.lock().files().into_keys();
        let in_log = files.filter(|path| path.starts_with(Path::new(DIR).join("messages")));
        in_log.filter(|path| path.extension().is_some_and(|it| it == "seg")).collect()
    }

    /// Spools `count` more messages, a frame each, with the target down, and kills the process.
    pub fn spool_one_by_one(&self, sink: &Sink, count: usize) {
        sink.lock().is_down = true;
        self.live(async {
            let _consumer = self.start().unwrap();
            for _ in 0..count {
                self.broker.publish(1);
                sleep(Duration::from_millis(10)).await;
            }
        });
        sink.lock().is_down = false;
    }
}

/// Gives a running lane a command amid faults. Only the disk or a halt may make it fail.
pub async fn execute_live(consumer: &Consumer, lane: &str, command: LaneCommand) {
    if let Err(AdminError::Refused(why)) = consumer.execute(lane, command).await {
        assert!(consumer.status().error.is_some(), "it was refused: {why}");
    }
}

pub fn checked(status: ConsumerStatus) -> ConsumerStatus {
    for lane in &status.targets {
        let settled =
            lane.delivered + lane.dead_letters + lane.forwarded + lane.discarded + lane.lost;
        assert_eq!(lane.accepted, settled + lane.pending, "the counts do not add up: {lane:#?}");
    }
    status
}

pub fn numbers(range: std::ops::Range<usize>) -> Vec<usize> {
    range.collect()
}

pub fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}
