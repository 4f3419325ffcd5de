//! A target for each value of a column, all under one lane.
//!
//! Each route is an ordinary target with a schema and a mark of its own. A batch is prepared in all of
//! its routes, and then committed in one after another. The lane stores what came of each before the
//! first commit. So after a crash, a route that has the batch's mark is passed over, and its stored
//! outcome counts.

mod parts;
mod template;
mod writer;

use std::sync::Arc;

use async_trait::async_trait;
use forebay_core::settings::SettingError;
use forebay_core::{Fault, LaneContext, Made, Target, TargetTraits, Writer};
use forebay_rows::{Route, RowSpec};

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
        Ok(Arc::new(Routed { routing: self, make, example }))
    }
}

#[derive(Clone, derive_more::Deref)]
struct Routed {
    #[deref]
    routing: Routing,
    make: MakeTarget,
    /// It stands for all in a test, and is never written.
    example: Arc<dyn Target>,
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
}
