//! A lane's windows between batches. Their bytes are a stored format.
//!
//! Each checkpoint carries the windows that differ from the base. The base is written again once
//! carrying them has cost about as much as that would.

use bytes::Bytes;
use forebay_core::{Fault, Mark, StageState};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::codec::{Input, put_bytes};
use super::event_time::EventTime;
use super::layout::Layout;
use super::open::{OpenWindows, Stats, empty_windows};

/// Version 1 has no `event_time` in its header.
const VERSION: u8 = 2;
/// Windows or changes up to this size always go in the checkpoint, and need no base.
const SMALL_BYTES: usize = 128 << 10;
/// A batch writes its changes up to three times: as planned, as committed, and with the next plan.
const WRITES_A_CHANGE: usize = 3;

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Header {
    /// The batch that wrote this. It makes the bytes unique, so the cache can compare them.
    mark: String,
    /// Windows that end at or before it are closed, whatever the base says.
    watermark_us: i64,
    /// When the last batch with a message was planned.
    pub(super) quiet_since_us: i64,
    has_base: bool,
    /// The size of all changes since the base was written.
    carried_bytes: usize,
    /// There is one while a window is open.
    layout: Option<Layout>,
    /// There is one while the watermark waits for a backlog.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) event_time: Option<EventTime>,
}

#[derive(Default)]
pub(super) struct LoadedState {
    pub(super) header: Header,
    pub(super) open: Option<(Layout, Box<dyn OpenWindows>)>,
    /// The base must be rewritten: it has narrower numbers, or windows that are gone but end after
    /// the watermark.
    pub(super) is_base_wrong: bool,
}

/// The windows as the last prepared batch left them, which nearly always is the last committed.
#[derive(Default)]
pub(super) struct StateCache(Mutex<Option<(Bytes, LoadedState)>>);

pub(super) fn damaged() -> Fault {
    Fault::halt("the lane's stored windows cannot be read; please report it")
}

fn content(bytes: &[u8]) -> Result<Input<'_>, Fault> {
    match bytes.split_first() {
        Some((1..=VERSION, content)) => Ok(Input(content)),
        Some((newer, _)) if *newer > VERSION => Err(Fault::halt(format!(
            "the lane's stored windows have version {newer}, and this Forebay reads up to \
             {VERSION}; upgrade Forebay"
        ))),
        _ => Err(damaged()),
    }
}

impl StateCache {
    /// A reading that fails drops the windows that it took, and the next one reads them from disk.
    pub(super) fn take(&self, state: &StageState, watermark_us: i64) -> Result<LoadedState, Fault> {
        let mut loaded = match self.0.lock().take() {
            Some((changes, loaded)) if changes == state.changes => loaded,
            _ => LoadedState::read(state)?,
        };
        loaded.is_base_wrong = watermark_us < loaded.header.watermark_us;
        // After a reset or before a rewind, the times so far say nothing of the rows to come.
        if loaded.is_base_wrong || state.summary.must_set_aside {
            loaded.header.event_time = None;
        }
        Ok(loaded)
    }

    /// Returns the changes to store, and the base if it is to be replaced.
    pub(super) fn put(
        &self,
        mut loaded: LoadedState,
        stats: &Stats,
        (mark, watermark_us): (Mark, i64),
    ) -> (Bytes, Option<Bytes>) {
        loaded.open.take_if(|_| stats.open == 0);
        let base = loaded.new_base(stats);
        let header = &mut loaded.header;
        (header.mark, header.watermark_us) = (mark.to_string(), watermark_us);
        header.layout = loaded.open.as_ref().map(|(layout, _)| layout.clone());
        let mut changes = vec![VERSION];
        put_bytes(&mut changes, &serde_json::to_vec(header).expect("a header is plain data"));
        if let Some((_, windows)) = &loaded.open {
            windows.write_changed(&mut changes);
        }
        let changes = Bytes::from(changes);
        *self.0.lock() = (!stats.is_wasteful).then(|| (changes.clone(), loaded));
        (changes, base)
    }
}

impl LoadedState {
    fn read(state: &StageState) -> Result<Self, Fault> {
        if state.changes.is_empty() {
            return Ok(Self::default());
        }
        let mut changes = content(&state.changes)?;
        let header = changes.bytes().and_then(|json| serde_json::from_slice(json).ok());
        let header: Header = header.ok_or_else(damaged)?;
        let Some(layout) = header.layout.clone() else {
            return Ok(Self { header, ..Self::default() });
        };
        let mut windows = empty_windows(&layout);
        if header.has_base {
            let base = (state.base)()?;
            windows.read(content(&base)?, header.watermark_us, false).ok_or_else(damaged)?;
        }
        windows.read(changes, header.watermark_us, true).ok_or_else(damaged)?;
        Ok(Self { header, open: Some((layout, windows)), is_base_wrong: false })
    }

    fn new_base(&mut self, stats: &Stats) -> Option<Bytes> {
        let header = &mut self.header;
        let large = self.open.as_mut().filter(|_| stats.size_bytes > SMALL_BYTES);
        let Some((_, windows)) = large else {
            if let Some((_, windows)) = &mut self.open {
                windows.mark_all(true);
            }
            header.carried_bytes = 0;
            return std::mem::take(&mut header.has_base).then(Bytes::new);
        };
        let changed_bytes = stats.size_bytes / stats.open * stats.changed;
        header.carried_bytes += changed_bytes;
        let is_due = changed_bytes > SMALL_BYTES
            && header.carried_bytes * WRITES_A_CHANGE >= stats.size_bytes;
        // Reading a base full of closed windows would bring the waste back.
        if !is_due && !self.is_base_wrong && !stats.is_wasteful {
            return None;
        }
        let mut base = vec![VERSION];
        windows.mark_all(true);
        windows.write_changed(&mut base);
        windows.mark_all(false);
        (header.has_base, header.carried_bytes) = (true, 0);
        Some(base.into())
    }
}
