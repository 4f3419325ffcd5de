//! The process's one memory budget, `memory_limit`.
//!
//! Ordinary work takes little, since a batch is read in small chunks. A large message is held
//! whole, and takes many times its size on its way to a target. So the budget bounds what one
//! message may become, and makes lanes take turns with large ones.

use std::cell::RefCell;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::runtime::{Handle, RuntimeFlavor};
use tokio::sync::{Semaphore, SemaphorePermit};

use crate::blocking;
use crate::units::ByteSize;

/// Below this, a message or a frame is part of ordinary work.
pub(crate) const LARGE_BYTES: u64 = 6 << 20;
/// How many times its size a message may take while it is decoded and encoded.
const GROWTH: u64 = 12;
/// A large message counts as this much at least, since many small values grow far more than text.
const LEAST_BYTES: u64 = 32 << 20;
/// What a message counts as once it has grown in decoding, and nothing tells where that will end.
const UNKNOWN_BYTES: u64 = 64 << 20;
/// A target that hangs in its turn holds up the others for this long, and no longer.
const LONGEST_TURN: Duration = Duration::from_secs(120);

static BUDGET: OnceLock<Budget> = OnceLock::new();

thread_local! {
    static PRESENT: RefCell<Option<Decoding>> = const { RefCell::new(None) };
}

struct Budget {
    limit_bytes: u64,
    /// Half of the limit, in MiB.
    for_large: Semaphore,
    turns_ended: AtomicU64,
}

/// The first call counts. Without one there is no limit.
pub fn set_limit(limit_bytes: u64) {
    BUDGET.get_or_init(|| Budget::new(limit_bytes));
}

pub fn limit_bytes() -> Option<u64> {
    BUDGET.get().map(|it| it.limit_bytes)
}

/// The most that a message's body may take, or its rows.
pub fn max_message_bytes() -> usize {
    share(8)
}

/// The most that a document may take as tokens, which are not copied on their way.
pub fn max_document_bytes() -> usize {
    share(3)
}

/// The most that lanes may keep for each other, of one kind of work.
pub(crate) fn max_shared_bytes() -> usize {
    share(16)
}

fn share(parts: u64) -> usize {
    BUDGET.get().and_then(|it| (it.limit_bytes / parts).try_into().ok()).unwrap_or(usize::MAX)
}

/// Ends the reason of a message that is over [`max_message_bytes`].
pub fn message_remedy() -> String {
    remedy("an eighth")
}

/// The same for [`max_document_bytes`].
pub fn document_remedy() -> String {
    remedy("a third")
}

fn remedy(share: &str) -> String {
    let limit = ByteSize(limit_bytes().unwrap_or(0));
    format!(
        "does not fit the `memory_limit` of {limit}, of which it may take {share}; raise the \
         limit, restart Forebay and replay it"
    )
}

/// What a thread does when a message grows large only as it is decoded.
#[derive(Clone)]
pub struct Decoding {
    turn: Option<Arc<Turn>>,
}

impl Decoding {
    /// For work that runs beside more of its kind, in which no message may grow large. A message
    /// that it rejects may be sound.
    pub const FRUGAL: Self = Self { turn: None };

    pub(crate) fn in_turn(turn: Arc<Turn>) -> Self {
        Self { turn: Some(turn) }
    }

    /// [`blocking`], for work that asks whether a message [`may_be_large`].
    pub fn run<T>(self, work: impl FnOnce() -> T) -> T {
        struct Restore(Option<Decoding>);

        impl Drop for Restore {
            fn drop(&mut self) {
                PRESENT.set(self.0.take());
            }
        }

        blocking(|| {
            let _restore = Restore(PRESENT.replace(Some(self)));
            work()
        })
    }
}

/// Waits for the turn of the batch that this thread is [`Decoding`], unless it has that already.
#[cold]
pub fn may_be_large() -> bool {
    if has_turn() {
        return true;
    }
    let Some(decoding) = PRESENT.with_borrow(Clone::clone) else { return true };
    decoding.turn.inspect(|turn| turn.cover_now(UNKNOWN_BYTES)).is_some()
}

/// Whether other lanes may be waiting for the batch that this thread is decoding.
pub(crate) fn has_turn() -> bool {
    PRESENT.with_borrow(|it| it.iter().flat_map(|it| &it.turn).any(|it| it.is_taken.load(Relaxed)))
}

impl Budget {
    fn new(limit_bytes: u64) -> Self {
        let for_large = Semaphore::new(Self::half_in_mib(limit_bytes) as usize);
        Self { limit_bytes, for_large, turns_ended: 0.into() }
    }

    fn half_in_mib(limit_bytes: u64) -> u32 {
        (limit_bytes >> 21).clamp(1, 1 << 24) as u32
    }

    async fn turn(&self, size_bytes: u64) -> Option<Permit<'_>> {
        let grown_bytes = size_bytes.max(LEAST_BYTES).saturating_mul(GROWTH);
        let wanted = (grown_bytes >> 20).try_into().unwrap_or(u32::MAX);
        let mut waiting =
            pin!(self.for_large.acquire_many(wanted.min(Self::half_in_mib(self.limit_bytes))));
        loop {
            let ended = self.turns_ended.load(Relaxed);
            match tokio::time::timeout(LONGEST_TURN, &mut waiting).await {
                Ok(permit) => return Some(Permit { budget: self, _held: permit.ok()? }),
                Err(_) if self.turns_ended.load(Relaxed) == ended => return None,
                Err(_) => {}
            }
        }
    }
}

struct Permit<'a> {
    budget: &'a Budget,
    _held: SemaphorePermit<'a>,
}

impl Drop for Permit<'_> {
    fn drop(&mut self) {
        self.budget.turns_ended.fetch_add(1, Relaxed);
    }
}

/// One batch's turn with large messages. It is taken once at most, so no lane waits while it holds
/// one.
#[derive(Default)]
pub(crate) struct Turn {
    is_taken: AtomicBool,
    permit: Mutex<Option<Permit<'static>>>,
}

/// Ends a turn when it is dropped, although a target may have kept the batch.
#[derive(Default, derive_more::Deref)]
pub(crate) struct OwnTurn(Arc<Turn>);

impl Drop for OwnTurn {
    fn drop(&mut self) {
        self.0.is_taken.store(true, Relaxed);
        self.0.permit.lock().take();
    }
}

impl Turn {
    /// Waits until there is memory for a message of this size.
    pub(crate) async fn cover(&self, size_bytes: u64) {
        if let Some(budget) = BUDGET.get()
            && size_bytes >= LARGE_BYTES
            && !self.is_taken.swap(true, Relaxed)
        {
            let permit = budget.turn(size_bytes).await;
            *self.permit.lock() = permit;
        }
    }

    /// The same for a size that shows only in reading, as that of a compressed body does.
    #[inline]
    pub(crate) fn cover_now(&self, size_bytes: u64) {
        if size_bytes >= LARGE_BYTES
            && let Ok(runtime) = Handle::try_current()
            && runtime.runtime_flavor() == RuntimeFlavor::MultiThread
        {
            blocking(|| runtime.block_on(self.cover(size_bytes)));
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn large_messages_share_half_of_the_limit() {
        let budget = Budget::new(2 << 30);
        let (first, second) = (budget.turn(10 << 20).await, budget.turn(10 << 20).await);
        assert!(first.is_some() && second.is_some());
        assert!(budget.turn(10 << 20).now_or_never().is_none());
        let mut huge = pin!(budget.turn(90 << 20));
        drop(first);
        assert!((&mut huge).now_or_never().is_none());
        drop(second);
        assert!(huge.await.is_some());
    }

    #[tokio::test(flavor = "multi_thread")]
    async fn a_message_that_grows_takes_its_turn_unless_the_work_is_frugal() {
        // So large that it bounds nothing in the other tests of this process.
        set_limit(1 << 50);
        let turn = OwnTurn::default();
        Decoding::in_turn(turn.clone()).run(|| {
            assert!(!Decoding::FRUGAL.run(may_be_large));
            assert!(!has_turn());
            assert!(may_be_large() && has_turn());
        });
        assert!(turn.permit.lock().is_some());
        assert!(!has_turn());
    }

    #[tokio::test(start_paused = true)]
    async fn a_turn_that_never_ends_holds_up_others_for_a_while() {
        let (budget, began) = (Budget::new(512 << 20), tokio::time::Instant::now());
        let _stuck = budget.turn(30 << 20).await;
        assert!(budget.turn(30 << 20).await.is_none());
        assert_eq!(began.elapsed(), LONGEST_TURN);
    }
}
