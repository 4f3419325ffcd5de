//! `forebay reread`: loading a topic again on purpose.

use forebay_core::units::counted;
use forebay_core::{SourceContext, Timestamp, blocking};

use super::{FirstNames, Node};
use crate::Failure;
use crate::data::DataFolder;
use crate::plan::ConsumerPlan;

impl DataFolder {
    /// For a consumer that does not run.
    pub(super) async fn reread(
        &self,
        plan: &ConsumerPlan,
        since: Option<Timestamp>,
    ) -> Result<String, Failure> {
        let name = &plan.config.name;
        let context = blocking(|| match self.snapshot(name)? {
            Some(snapshot) => Ok::<_, Failure>(snapshot.source_context(name)?),
            None => Ok(SourceContext::new(name)),
        })?;
        let count = plan.source.reread(&context, since).await.map_err(Failure::runtime)?;
        Ok(format!(
            "`{name}` reads up to {} of {} again, on whichever nodes run it, and delivers them to every target.",
            counted(count, "message"),
            plan.config.from.shown
        ))
    }
}

impl Node {
    pub(super) async fn reread(
        &self,
        name: &str,
        since: Option<Timestamp>,
    ) -> Result<String, Failure> {
        let plan = self.replan(name)?;
        let is_wanted = self.with_slot(name, |slot| slot.is_wanted);
        self.stop(name).await;
        let outcome = self.folder.reread(&plan, since).await;
        if is_wanted && let Err(failure) = self.start(plan, FirstNames::default()).await {
            tracing::error!("{failure}");
        }
        outcome
    }
}
