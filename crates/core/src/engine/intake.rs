//! Listening: connect, receive, spool, acknowledge, and start again after any fault.
//!
//! A broker may drop a message that is given back too often. So before intake pauses or closes, it
//! drains the receiver: what is on its way is stored and acknowledged, even past the quota.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::mpsc::unbounded_channel;
use tokio::time::{Instant, sleep, timeout};

use super::session::{CALL_TIMEOUT, Inflow, Limit, Session, timely};
use super::shared::{STOP_GRACE, Shared, wait_after, within_grace};
use super::space::{DISK_RECHECK, Space};
use super::spooler::Spooler;
use super::{AckMode, ErrorStatus, SourcePhase};
use crate::prefetch::Prefetch;
use crate::{Fault, Lag, Probe, Receiver, SourceContext, blocking, wait_until};

/// How long the source stays open while the spool is full. Then other nodes may take its share.
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// How long a source that is about to be closed may take to hand over more.
const CLOSING_SILENCE: Duration = Duration::from_secs(2);
const LAG_INTERVAL: Duration = Duration::from_secs(5);

pub(super) async fn run(shared: Arc<Shared>, spooler: Spooler) {
    let intake = Intake { shared, spooler: Arc::new(Mutex::new(spooler)) };
    let shared = &intake.shared;
    let mut backoff = shared.platform.backoff();
    while !shared.stop_intake.is_cancelled() {
        let (started, end_seq) = (Instant::now(), shared.messages.end_seq());
        let ended = intake.session().await;
        if shared.messages.end_seq() > end_seq || started.elapsed() > LONGEST_PAUSE {
            backoff.reset();
        }
        if let Err(fault) = ended {
            intake.report(SourcePhase::Disconnected, &fault);
            shared.stop_intake.run_until_cancelled(sleep(wait_after(&fault, &mut backoff))).await;
        }
    }
    if shared.live.lock().halted_by.is_none()
        && let Err(fault) = intake.seal()
    {
        tracing::warn!(consumer = shared.spec.name, "the next start has more to recover: {fault}");
    }
    shared.live.lock().has_intake_ended = true;
}

struct Intake {
    shared: Arc<Shared>,
    spooler: Arc<Mutex<Spooler>>,
}

impl Intake {
    async fn session(&self) -> Result<(), Fault> {
        let stop = &self.shared.stop_intake;
        let Some(opened) = stop.run_until_cancelled(self.open()).await else { return Ok(()) };
        let (mut receiver, context) = opened?;
        let session = Arc::new(Session::new(self.shared.clone(), context));
        let (to_spool, received) = unbounded_channel();
        let (to_ack, stored) = unbounded_channel();
        // A task of its own, since it blocks on the disk.
        let spooling = tokio::spawn(session.clone().spool(self.spooler.clone(), received, to_ack));
        let measuring = session.closing.run_until_cancelled(self.follow_lag(receiver.lag()));
        let receiving = async {
            let mut inflow = Inflow { receiver: &mut *receiver, to_spool };
            let listening = self.listen(&session, &mut inflow);
            let ended = session.closing.run_until_cancelled(listening).await;
            session.closing.cancel();
            ended.unwrap_or(Ok(()))
        };
        let acking = async {
            let acked = within_grace(&session.closing, session.acknowledge(stored)).await;
            session.note(acked.unwrap_or(Ok(())))
        };
        let (received, acked, _) = futures::join!(receiving, acking, measuring);
        let spooled =
            spooling.await.unwrap_or_else(|it| std::panic::resume_unwind(it.into_panic()));
        let _ = timeout(STOP_GRACE, receiver.close()).await;
        let mut live = self.shared.live.lock();
        (live.unspooled, live.intake_waits_for_lanes, live.lag) = (0, false, None);
        spooled.and(received).and(acked)
    }

    async fn open(&self) -> Result<(Box<dyn Receiver>, SourceContext), Fault> {
        let (shared, spec) = (&self.shared, &self.shared.spec);
        self.wait_for_space().await?;
        let space = blocking(|| shared.space());
        let prefetch =
            Prefetch::new(spec.max_in_flight, space.room_bytes(), space.prefetch_bytes());
        let context = SourceContext {
            prefetch: Arc::new(prefetch.into()),
            max_in_flight: spec.max_in_flight,
            max_message_bytes: spec.max_message_bytes,
            needs_even_partitions: spec.needs_even_partitions,
            positions: self.spooler.lock().state().positions.clone(),
            spool_full: shared.spool_full.clone(),
            first_name: shared.first_name.clone(),
            notices: shared.notices.source.clone(),
            ..SourceContext::new(&spec.name)
        };
        shared.live.lock().more_coming = context.more_coming.clone();
        let receiver = timely("opened", spec.source.open(context.clone())).await?;
        if shared.live.lock().source_phase != SourcePhase::Listening {
            tracing::info!(consumer = spec.name, "listening to {}", spec.source_address);
        }
        self.mark_listening();
        Ok((receiver, SourceContext { positions: Default::default(), ..context }))
    }

    async fn follow_lag(&self, lag: Option<Box<dyn Lag>>) {
        let Some(mut lag) = lag else { return };
        loop {
            let measured = timeout(CALL_TIMEOUT, lag.measure()).await.ok().flatten();
            self.shared.live.lock().lag = measured;
            if measured.is_some() {
                let warning =
                    self.shared.spec.warning_if_shared.clone().filter(|_| lag.is_shared());
                self.shared.notices.source.set("several_nodes", warning);
            }
            sleep(LAG_INTERVAL).await;
        }
    }

    /// Receives until there is a reason to close, and then takes what is still on its way.
    async fn listen(&self, session: &Session, inflow: &mut Inflow<'_>) -> Result<(), Fault> {
        let (shared, stop) = (&self.shared, &self.shared.stop_intake);
        stop.run_until_cancelled(self.receive(session, inflow)).await.transpose()?;
        if shared.spec.ack == AckMode::Delivered && stop.is_cancelled() {
            let acked = wait_until(&session.acked, || session.in_flight.lock().messages == 0);
            shared.stop_acks.run_until_cancelled(acked).await;
        }
        // With `ack = "delivered"` it might be stored and not acknowledged, and so come twice.
        if shared.spec.ack == AckMode::Delivered || shared.live.lock().halted_by.is_some() {
            return Ok(());
        }
        let drained = within_grace(stop, session.drain(inflow, CLOSING_SILENCE));
        if let Some(Err(fault)) = drained.await {
            tracing::debug!(consumer = shared.spec.name, "the broker takes the rest back: {fault}");
        }
        Ok(())
    }

    /// Ends without a fault when the source should just be opened again.
    async fn receive(&self, session: &Session, inflow: &mut Inflow<'_>) -> Result<(), Fault> {
        let shared = &self.shared;
        loop {
            let room = session.wait_for_room(Limit::Space).await;
            if room.bytes == 0 {
                if !self.pause(session, inflow).await? {
                    return Ok(());
                }
                continue;
            }
            let Ok(delivery) = timeout(shared.spec.watchdog, inflow.receiver.receive(room)).await
            else {
                // While we hold messages, the broker may be waiting for us.
                if session.in_flight.lock().messages == 0
                    && timely("probed", inflow.receiver.probe()).await? == Probe::Reopen
                {
                    return Ok(());
                }
                continue;
            };
            session.admit(delivery?, inflow).await;
        }
    }

    /// Stores what is on its way and waits for space. Says whether the session goes on.
    async fn pause(&self, session: &Session, inflow: &mut Inflow<'_>) -> Result<bool, Fault> {
        let shared = &self.shared;
        // The disk was last measured when something was stored, which may be long ago.
        if session.measure().room_bytes() > 0 {
            return Ok(true);
        }
        shared.set_spool_full(true);
        self.report_shortage(blocking(|| shared.space()));
        let mut is_drained = session.drain(inflow, CALL_TIMEOUT).await?;
        wait_until(&session.acked, || session.in_flight.lock().unspooled_bytes == 0).await;
        loop {
            if let Ok(space) = timeout(LONGEST_PAUSE, self.wait_for_space()).await {
                space?;
                session.measure();
                self.mark_listening();
                return Ok(true);
            }
            is_drained = is_drained || session.drain(inflow, CALL_TIMEOUT).await?;
            // Closing would give back whatever is not acknowledged.
            if is_drained && session.in_flight.lock().messages == 0 {
                return Ok(false);
            }
        }
    }

    /// Returns once the quota and the disk have room, and pauses intake until they do.
    async fn wait_for_space(&self) -> Result<(), Fault> {
        let shared = &self.shared;
        if shared.is_spool_full() || blocking(|| shared.space()).shortage(false).is_some() {
            shared.set_spool_full(true);
            self.seal()?;
            loop {
                let freed = shared.progress.notified();
                if !self.report_shortage(blocking(|| shared.space())) {
                    break;
                }
                let _ = timeout(DISK_RECHECK, freed).await;
            }
        }
        // Receiving what cannot be stored would spend the broker's delivery attempts.
        let reserved = blocking(|| {
            shared.vault.hold_reserve(shared.spec.reserve_bytes())?;
            let probe_bytes = 2 * shared.spec.segment_bytes();
            shared.vault.check_space(probe_bytes.min(shared.space().headroom_bytes() / 2).max(1))
        });
        shared.set_spool_full(reserved.as_ref().is_err_and(|error| error.is_disk_full()));
        reserved.map_err(|error| shared.fault_of(error))
    }

    /// Says whether there is a shortage.
    fn report_shortage(&self, space: Space) -> bool {
        let Some(shortage) = space.shortage(true) else { return false };
        self.report(SourcePhase::Paused, &self.shared.why_paused(shortage));
        true
    }

    fn seal(&self) -> Result<(), Fault> {
        blocking(|| self.spooler.lock().seal()).map_err(|error| self.shared.fault_of(error))
    }

    fn mark_listening(&self) {
        let mut live = self.shared.live.lock();
        (live.source_phase, live.source_error) = (SourcePhase::Listening, None);
        live.quiet_since.get_or_insert_with(Instant::now);
    }

    fn report(&self, phase: SourcePhase, fault: &Fault) {
        let (shared, spec) = (&self.shared, &self.shared.spec);
        let mut live = shared.live.lock();
        live.source_phase = if shared.is_spool_full() { SourcePhase::Paused } else { phase };
        live.quiet_since = None;
        if ErrorStatus::note(&mut live.source_error, fault, shared.platform.now()) {
            tracing::warn!(
                consumer = spec.name,
                "not listening to {}: {fault}",
                spec.source_address
            );
        }
    }
}
