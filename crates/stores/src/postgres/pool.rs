//! The connections that all lanes to one database share. A lane has one only during a batch.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock, Weak};

use forebay_core::settings::Settings;
use forebay_core::{Fault, LaneContext};
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::{Postgres, Session};

/// By the settings of the connection, since each target is made from them anew.
static POOLS: LazyLock<Mutex<HashMap<String, Weak<Pool>>>> = LazyLock::new(Mutex::default);

pub(super) struct Pool {
    idle: Mutex<Vec<Session>>,
    permits: Arc<Semaphore>,
    /// One more, for a writer that the holders of all the others may be waiting for.
    reserve: Arc<Semaphore>,
}

/// Dropping it closes the connection, which ends its transaction.
#[derive(derive_more::Deref)]
pub(super) struct Lease {
    #[deref]
    session: Arc<Session>,
    pool: Arc<Pool>,
    _permit: OwnedSemaphorePermit,
}

impl Pool {
    pub(super) fn of(settings: &Settings, max_connections: usize) -> Arc<Self> {
        let (mut pools, key) = (POOLS.lock(), serde_json::json!(settings.table).to_string());
        pools.retain(|_, pool| pool.strong_count() > 0);
        pools.get(&key).and_then(Weak::upgrade).unwrap_or_else(|| {
            let [permits, reserve] = [max_connections, 1].map(|it| Arc::new(Semaphore::new(it)));
            let pool = Arc::new(Self { idle: Mutex::default(), permits, reserve });
            pools.insert(key, Arc::downgrade(&pool));
            pool
        })
    }

    pub(super) async fn lease(
        self: &Arc<Self>,
        postgres: &Postgres,
        lane: &LaneContext,
    ) -> Result<Lease, Fault> {
        let permits = if lane.is_awaited { &self.reserve } else { &self.permits };
        let permit = permits.clone().acquire_owned().await.expect("it is never closed");
        let idle = std::iter::from_fn(|| self.idle.lock().pop()).find(|it| !it.is_closed());
        let mut session = match idle {
            Some(session) => session,
            None => postgres.connect().await?,
        };
        session.report_to(&lane.notices);
        Ok(Lease { session: Arc::new(session), pool: self.clone(), _permit: permit })
    }

    pub(super) fn is_exhausted(&self) -> bool {
        self.permits.available_permits() == 0
    }
}

impl Lease {
    /// No transaction may be open.
    pub(super) fn give_back(self) {
        self.pool.idle.lock().extend(Arc::into_inner(self.session));
    }
}
