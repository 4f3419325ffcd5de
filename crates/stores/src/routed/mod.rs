//! A target for each value of a column, all under one lane.
//!
//! Each route is an ordinary target with a schema and a mark of its own. A batch is prepared in all of
//! its routes, and then committed in one after another. The lane stores what came of each before the
//! first commit. So after a crash, a route that has the batch's mark is passed over, and its stored
//! outcome counts.

mod parts;
mod template;
mod writer;

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
use forebay_core::settings::SettingError;
use forebay_core::{Fault, LaneContext, Made, TableStatus, Target, TargetTraits, Writer};
use forebay_rows::{Route, RowSpec};
use parking_lot::Mutex;

pub use self::parts::{Part, Parts};
pub use self::template::{Naming, Template};
use self::writer::RoutedWriter;

/// A batch is held in memory while it is shared out.
const BATCH_BYTES: u64 = 64 << 20;
const BATCH_MESSAGES: u64 = 200_000;

/// Makes the target that has this name in the template's place.
pub type MakeTarget = Arc<dyn Fn(&str, RowSpec) -> Made<dyn Target> + Send + Sync>;

/// Where a lane's rows go.
#[derive(Clone)]
pub struct Routing {
    pub template: Template,
    pub spec: RowSpec,
    pub max_routes: Option<usize>,
}

impl Routing {
    pub fn target(self, make: MakeTarget) -> Made<dyn Target> {
        let route = Route(vec!["x".to_owned(); self.template.columns.len()]);
        let name = self.template.fill(&route).map_err(SettingError::new)?;
        let example = make(&name, self.spec.for_route(&route))?;
        Ok(Arc::new(Routed { routing: self, make, example, routes: Arc::default() }))
    }
}

#[derive(Clone, derive_more::Deref)]
struct Routed {
    #[deref]
    routing: Routing,
    make: MakeTarget,
    /// It stands for all in a test, and is never written.
    example: Arc<dyn Target>,
    /// Those that have been written, by name. They outlive their writers.
    routes: Arc<Mutex<BTreeMap<String, Arc<dyn Target>>>>,
}

impl Routed {
    fn route(&self, name: &str, route: &Route) -> Result<Arc<dyn Target>, Fault> {
        let mut routes = self.routes.lock();
        if !routes.contains_key(name) {
            let target = (self.make)(name, self.spec.for_route(route));
            routes.insert(name.to_owned(), target.map_err(|it| Fault::halt(it.to_string()))?);
        }
        Ok(routes[name].clone())
    }
}

#[async_trait]
impl Target for Routed {
    fn traits(&self) -> TargetTraits {
        let mut traits = self.example.traits();
        traits.default_batch.bytes = traits.default_batch.bytes.min(BATCH_BYTES);
        traits.default_batch.messages = traits.default_batch.messages.min(BATCH_MESSAGES);
        traits
    }

    async fn open(&self, lane: LaneContext) -> Result<Box<dyn Writer>, Fault> {
        Ok(Box::new(RoutedWriter::new(self.clone(), lane)))
    }

    async fn test(&self) -> Result<(), Fault> {
        self.example.test().await
    }

    fn keeps_offsets(&self) -> bool {
        self.example.keeps_offsets()
    }

    fn table_status(&self) -> Option<TableStatus> {
        self.routes.lock().values().filter_map(|it| it.table_status()).reduce(TableStatus::plus)
    }

    async fn close(&self) {
        let routes = self.routes.lock().clone();
        futures::future::join_all(routes.values().map(|it| it.close())).await;
    }
}
