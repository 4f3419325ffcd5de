//! Keeps a credential fresh: one request at a time, ahead of its expiry, and with back-off.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use forebay_core::{Cause, Fault, network};
use parking_lot::Mutex;
use tokio::time::Instant;

const FETCH_TIMEOUT: Duration = Duration::from_secs(15);
/// For a credential that does not say when it expires.
const RENEW_UNDATED_AFTER: Duration = Duration::from_secs(300);
/// A credential is given up this long before it expires, or a tenth of its life if that is less.
const EXPIRY_MARGIN: Duration = Duration::from_secs(30);
/// Keeps the sums of times in range, whatever an issuer claims.
const LONGEST_LIFE: Duration = Duration::from_secs(366 * 86_400);
const FIRST_BACKOFF: Duration = Duration::from_millis(500);
const LONGEST_BACKOFF: Duration = Duration::from_secs(10);
/// How often files are compared, and a live connection asks for its token.
pub(crate) const CHECK_EVERY: Duration = Duration::from_secs(1);

#[async_trait]
pub(crate) trait Issuer<T>: Send + Sync + 'static {
    /// What errors call it.
    fn label(&self) -> String;

    /// A new credential, and when it expires.
    async fn fetch(&self) -> Result<(T, Option<SystemTime>), Fault>;

    /// The files that `fetch` reads.
    fn files(&self) -> Vec<PathBuf>;

    /// The service has refused what `fetch` gave, so a cache behind it has to go too.
    fn forget(&self) {}
}

/// A credential that renews itself as it is used. Clones share it.
#[derive(Clone, derive_more::Debug)]
#[debug("{}", _0.issuer.label())]
pub struct Renewed<T: 'static>(Arc<Shared<T>>);

struct Shared<T> {
    issuer: Box<dyn Issuer<T>>,
    state: Mutex<State<T>>,
    fetching: Arc<tokio::sync::Mutex<()>>,
}

struct State<T> {
    current: Option<(T, Option<Instant>)>,
    next_fetch_at: Instant,
    /// The last fault, and the wait after it.
    failure: Option<(Fault, Duration)>,
    /// A hash of the files as they were last fetched from, and when they were last compared.
    files: Option<(u64, Instant)>,
}

impl<T: Clone> State<T> {
    fn usable(&self) -> Option<T> {
        let (value, usable_until) = self.current.as_ref()?;
        usable_until.is_none_or(|until| Instant::now() < until).then(|| value.clone())
    }

    fn is_due(&self) -> bool {
        Instant::now() >= self.next_fetch_at || self.failure.is_none() && self.usable().is_none()
    }
}

impl<T: Clone + PartialEq + Send + Sync + 'static> Renewed<T> {
    pub(crate) fn new(issuer: impl Issuer<T>) -> Self {
        let state =
            State { current: None, next_fetch_at: Instant::now(), failure: None, files: None };
        let (issuer, state) = (Box::new(issuer), Mutex::new(state));
        Self(Arc::new(Shared { issuer, state, fetching: Arc::default() }))
    }

    /// It waits for the issuer only if nothing usable is at hand, or a file has changed.
    pub async fn get(&self) -> Result<T, Fault> {
        let usable = (!self.have_files_changed()).then(|| self.0.state.lock().usable()).flatten();
        let Some(value) = usable else {
            let _turn = self.0.fetching.lock().await;
            return self.renew_if_due().await;
        };
        let is_due = self.0.state.lock().is_due();
        if is_due && let Ok(turn) = self.0.fetching.clone().try_lock_owned() {
            let this = self.clone();
            tokio::spawn(async move { (this.renew_if_due().await.is_ok(), turn) });
        }
        Ok(value)
    }

    /// For a live connection: waits until there is another credential than `held`, or none.
    pub async fn after(&self, held: &T) -> Result<T, Fault> {
        loop {
            tokio::time::sleep(CHECK_EVERY).await;
            let value = self.get().await?;
            if value != *held {
                return Ok(value);
            }
        }
    }

    /// What is wrong with the issuer, if that is why there is no usable credential.
    pub fn outage(&self) -> Option<Fault> {
        let state = self.0.state.lock();
        state.failure.as_ref().filter(|_| state.usable().is_none()).map(|it| it.0.clone())
    }

    /// After the service has refused it, so that the next use gets another.
    pub fn forget(&self) {
        self.0.state.lock().current = None;
        self.0.issuer.forget();
    }

    fn have_files_changed(&self) -> bool {
        let mut state = self.0.state.lock();
        let Some((hash, compared_at)) = &mut state.files else { return false };
        if compared_at.elapsed() < CHECK_EVERY {
            return false;
        }
        *compared_at = Instant::now();
        let has_changed = *hash != self.hash_files();
        if has_changed {
            state.next_fetch_at = Instant::now();
            self.0.issuer.forget();
        }
        has_changed
    }

    /// By content, since a mounted secret is swapped in by a link and may keep its time and size.
    fn hash_files(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        self.0.issuer.files().iter().for_each(|path| std::fs::read(path).ok().hash(&mut hasher));
        hasher.finish()
    }

    async fn renew_if_due(&self) -> Result<T, Fault> {
        let Shared { issuer, state, .. } = &*self.0;
        if !state.lock().is_due() {
            let state = state.lock();
            let failure = || state.failure.as_ref().map(|it| Err(it.0.clone()));
            if let Some(known) = state.usable().map(Ok).or_else(failure) {
                return known;
            }
        }
        let (label, hash) = (issuer.label(), self.hash_files());
        let fetched = network::within(FETCH_TIMEOUT, &label, issuer.fetch()).await.flatten();
        let fetched = fetched.and_then(|(value, expiry)| Ok((value, life_until(expiry, &label)?)));
        let (mut state, now) = (state.lock(), Instant::now());
        state.files = Some((hash, now));
        match fetched {
            Ok((value, life)) => {
                let usable_until = life.map(|life| now + life - EXPIRY_MARGIN.min(life / 10));
                state.next_fetch_at = now + life.map_or(RENEW_UNDATED_AFTER, |life| life / 2);
                (state.current, state.failure) = (Some((value.clone(), usable_until)), None);
                Ok(value)
            }
            Err(fault) => {
                let (usable, last_wait) = (state.usable(), state.failure.take().map(|it| it.1));
                if usable.is_some() && last_wait.is_none() {
                    tracing::warn!("cannot renew a credential that is still valid: {fault}");
                }
                let wait = last_wait.map_or(FIRST_BACKOFF, |it| LONGEST_BACKOFF.min(it * 2));
                (state.next_fetch_at, state.failure) = (now + wait, Some((fault.clone(), wait)));
                usable.ok_or(fault)
            }
        }
    }
}

fn life_until(expiry: Option<SystemTime>, label: &str) -> Result<Option<Duration>, Fault> {
    let life = expiry.map(|it| it.duration_since(SystemTime::now())).transpose();
    life.map(|life| life.map(|it| it.min(LONGEST_LIFE))).map_err(|_| {
        Fault::halt(format!(
            "{label} gives a credential that has expired; have it renewed, or check this \
             machine's clock"
        ))
        .because(Cause::Credentials)
    })
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};

    use tokio::time::sleep;

    use super::*;

    /// Numbers its credentials, which live for 100 s.
    #[derive(Default)]
    struct Counter {
        requests: AtomicU32,
        is_down: AtomicBool,
        is_silent: AtomicBool,
    }

    #[async_trait]
    impl Issuer<u32> for Arc<Counter> {
        fn label(&self) -> String {
            "the issuer".into()
        }

        async fn fetch(&self) -> Result<(u32, Option<SystemTime>), Fault> {
            let number = self.requests.fetch_add(1, Relaxed) + 1;
            sleep(Duration::from_millis(if self.is_silent.load(Relaxed) { 1 << 30 } else { 1 }))
                .await;
            if self.is_down.load(Relaxed) {
                return Err(Fault::retry("down"));
            }
            Ok((number, Some(SystemTime::now() + Duration::from_secs(100))))
        }

        fn files(&self) -> Vec<PathBuf> {
            Vec::new()
        }
    }

    fn counted() -> (Arc<Counter>, Renewed<u32>) {
        let issuer = Arc::<Counter>::default();
        (issuer.clone(), Renewed::new(issuer))
    }

    #[tokio::test(start_paused = true)]
    async fn many_users_share_one_credential_which_is_renewed_at_half_its_life() {
        let ((issuer, renewed), start) = (counted(), Instant::now());
        assert_eq!(tokio::join!(renewed.get(), renewed.get()), (Ok(1), Ok(1)));
        assert_eq!(renewed.after(&1).await, Ok(2));
        assert!((50..53).contains(&start.elapsed().as_secs()));
        renewed.forget();
        assert_eq!((renewed.get().await, issuer.requests.load(Relaxed)), (Ok(3), 3));
    }

    #[tokio::test(start_paused = true)]
    async fn an_outage_shows_only_at_the_expiry_and_is_retried_with_back_off() {
        let ((issuer, renewed), start) = (counted(), Instant::now());
        renewed.get().await.unwrap();
        issuer.is_down.store(true, Relaxed);
        assert_eq!(renewed.after(&1).await, Err(Fault::retry("down")));
        assert!((90..92).contains(&start.elapsed().as_secs()));
        assert_eq!(renewed.outage(), Some(Fault::retry("down")));
        assert!((6..10).contains(&issuer.requests.load(Relaxed)));

        issuer.is_down.store(false, Relaxed);
        sleep(LONGEST_BACKOFF).await;
        assert!(renewed.get().await.is_ok() && renewed.outage().is_none());
    }

    #[tokio::test(start_paused = true)]
    async fn a_silent_issuer_holds_up_nobody_who_has_a_credential() {
        let (issuer, renewed) = counted();
        renewed.get().await.unwrap();
        issuer.is_silent.store(true, Relaxed);
        sleep(Duration::from_secs(60)).await;
        let asked_at = Instant::now();
        assert_eq!((renewed.get().await, asked_at.elapsed()), (Ok(1), Duration::ZERO));
        let fault = renewed.after(&1).await.unwrap_err();
        assert!(fault.message.starts_with("the issuer did not answer"), "{fault}");
    }
}
