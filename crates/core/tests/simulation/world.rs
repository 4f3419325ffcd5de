//! What every fake shares: the seeded randomness, the clock, and whether the process is alive.

use std::collections::BTreeSet;
use std::panic::Location;
use std::sync::Arc;
use std::time::Duration;

use forebay_core::Timestamp;
use forebay_spool::Entropy;
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::Notify;
use tokio::time::Instant;

pub type SyncSite = &'static Location<'static>;

#[derive(Clone)]
pub struct World(Arc<(Mutex<Chance>, Notify)>);

pub struct Chance {
    pub rng: fastrand::Rng,
    /// How likely each call to a service, and each write or sync, is to fail.
    pub service_fault_rate: f64,
    pub disk_fault_rate: f64,
    /// The process dies at the I/O that brings this to zero.
    pub steps_to_live: Option<u32>,
    /// How likely it is to die just before a folder's sync, where a rename is at its most exposed.
    pub exposed_death_rate: f64,
    pub is_dead: bool,
    pub sync_sites: BTreeSet<SyncSite>,
    /// A sync in the production code that does nothing in this world.
    pub skipped_sync: Option<SyncSite>,
    pub wall_micros: i64,
    pub booted: Option<Instant>,
}

impl World {
    pub fn new(seed: u64) -> Self {
        let chance = Chance {
            rng: fastrand::Rng::with_seed(seed),
            service_fault_rate: 0.0,
            disk_fault_rate: 0.0,
            steps_to_live: None,
            exposed_death_rate: 0.0,
            is_dead: false,
            sync_sites: BTreeSet::new(),
            skipped_sync: None,
            wall_micros: 1_800_000_000_000_000,
            booted: None,
        };
        Self(Arc::new((Mutex::new(chance), Notify::new())))
    }

    pub fn lock(&self) -> MutexGuard<'_, Chance> {
        self.0.0.lock()
    }

    pub fn chance(&self, probability: f64) -> bool {
        probability > 0.0 && self.lock().rng.f64() < probability
    }

    pub fn below(&self, bound: usize) -> usize {
        self.lock().rng.usize(..bound)
    }

    pub fn pick<T: Copy>(&self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    pub fn now(&self) -> Timestamp {
        let chance = self.lock();
        let uptime = chance.booted.map_or(0, |booted| booted.elapsed().as_micros() as i64);
        Timestamp::from_micros(chance.wall_micros + uptime)
    }

    /// Counts one I/O, and says whether the process lives to do it.
    pub fn step(&self) -> bool {
        let mut chance = self.lock();
        match &mut chance.steps_to_live {
            Some(0) => chance.is_dead = true,
            Some(steps) => *steps -= 1,
            None => {}
        }
        if chance.is_dead {
            self.0.1.notify_waiters();
        }
        !chance.is_dead
    }

    pub async fn death(&self) {
        let died = self.0.1.notified();
        if !self.lock().is_dead {
            died.await;
        }
    }

    /// One way of a trip over the network. A dead process never gets there; `false` is a fault.
    pub async fn travel(&self) -> bool {
        let rate = self.lock().service_fault_rate;
        if rate > 0.0 && self.chance(0.5) {
            tokio::time::sleep(Duration::from_millis(self.pick(&[1, 2, 5, 150]))).await;
        }
        if !self.step() {
            std::future::pending::<()>().await;
        }
        !self.chance(rate)
    }
}

impl Entropy for World {
    fn fill(&self, bytes: &mut [u8]) {
        self.lock().rng.fill(bytes);
    }
}
