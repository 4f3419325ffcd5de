//! How a running lane takes an operator's command.
//!
//! The lane ends its batch as it would for a stop, and drops its writer. It then applies the
//! command and starts again, as it would after a restart. So a command means the same here as on a
//! stopped consumer, and the source and the other lanes notice nothing.

use tokio::sync::mpsc::UnboundedReceiver;
use tokio::sync::oneshot;

use super::Lane;
use crate::blocking;
use crate::engine::shared::LiveLane;
use crate::engine::{AdminError, LaneCommand};

pub(in crate::engine) struct Request {
    pub(in crate::engine) command: LaneCommand,
    pub(in crate::engine) reply: oneshot::Sender<Result<u64, AdminError>>,
}

impl Lane {
    /// Returns `None` once the consumer stops.
    pub(super) async fn deliver_until_asked(
        &mut self,
        requests: &mut UnboundedReceiver<Request>,
    ) -> Option<Request> {
        let stop_lanes = self.shared.stop_lanes.clone();
        let stop = stop_lanes.child_token();
        let listen = async {
            let request = stop.run_until_cancelled(requests.recv()).await.flatten();
            stop.cancel();
            request
        };
        let (request, ()) = futures::join!(listen, self.deliver_until(&stop));
        // A consumer that has halted for damage must not change its folder.
        request.filter(|_| !stop_lanes.is_cancelled())
    }

    pub(super) fn execute(&mut self, command: &LaneCommand) -> Result<u64, AdminError> {
        self.note_taken();
        let (shared, mut state) = (self.shared.clone(), self.state.clone());
        let count = blocking(|| {
            // Otherwise the messages that a rewind has just found could be released under it.
            let _no_release = shared.release_lock.lock();
            let count = command.apply(&mut state, &shared.messages, &shared.platform)?;
            let lane = &mut shared.live.lock().lanes[self.index];
            lane.holds_from_seq = lane.holds_from_seq.min(state.holds_from_seq());
            Ok::<_, AdminError>(count)
        })?;
        if count > 0
            && matches!(command, LaneCommand::EditStage { .. } | LaneCommand::EditTargetState(_))
            && let Some(plan) = state.plan.as_mut().filter(|plan| plan.prepared.is_none())
        {
            // The batch may now give other rows. A target that remembers how far it got under the
            // old mark would leave some of them out.
            plan.mark.tag = u32::from_le_bytes(shared.platform.env.random());
        }
        // A failed write may still have reached the disk, so the old state is then written again.
        self.save_soon();
        blocking(|| state.save(&shared.vault))?;

        let logs = self.letters.lock().logs();
        let (end_seq, wording) = (shared.messages.end_seq(), shared.platform.wording);
        shared.live.lock().lanes[self.index] = LiveLane::new(&state, logs, end_seq, wording);
        *self = Self::new(shared, self.index, self.spec.clone(), state, self.letters.clone());
        self.forget_plan();
        if let Err(fault) = self.release_unneeded() {
            self.pause(&fault);
        }
        Ok(count)
    }
}
