//! What tumbling, sliding and session windows have in common while they are open.

use super::codec::Input;
use super::fixed::FixedWindows;
use super::keys::RowKeys;
use super::layout::{Layout, Spans};
use super::sessions::Sessions;
use super::totals::Totals;
use crate::Cells;

/// Rows to add. Times are microseconds.
pub(super) struct Chunk<'a> {
    /// The rows that are not late.
    pub(super) rows: &'a [u32],
    pub(super) times: &'a [i64],
    pub(super) keys: RowKeys,
    pub(super) sources: Vec<Option<Cells<'a>>>,
}

/// One window of one key, as it leaves.
pub(super) struct Closed<'a> {
    pub(super) start: i64,
    pub(super) end: i64,
    pub(super) key: &'a [u8],
    pub(super) totals: &'a Totals,
    pub(super) slot: usize,
}

/// The windows have passed the size that they were allowed, and are of no further use.
pub(super) struct Full;

#[derive(Clone, Copy, Default)]
pub(super) struct Stats {
    pub(super) open: usize,
    /// Those that differ from the stored base.
    pub(super) changed: usize,
    pub(super) size_bytes: usize,
    /// The earliest and the latest end.
    pub(super) ends: Option<(i64, i64)>,
    /// Whether closed windows hold on to so much memory that reading the rest anew pays.
    pub(super) is_wasteful: bool,
}

pub(super) trait OpenWindows: Send {
    /// Adds each row to those of its windows that end after the watermark.
    fn add(&mut self, chunk: &Chunk<'_>, watermark: i64, max_bytes: usize) -> Result<(), Full>;

    /// Shows the windows that end at or before the watermark, earliest first, and forgets them.
    fn close(&mut self, watermark: i64, show: &mut dyn FnMut(&[Closed<'_>]));

    fn stats(&self) -> Stats;

    fn mark_all(&mut self, is_changed: bool);

    fn visit_totals(&mut self, visit: &mut dyn FnMut(&mut Totals));

    fn write_changed(&self, out: &mut Vec<u8>);

    /// Takes in what was written, in place of what it held for the same keys. Windows only ever
    /// grow, so a closed one needs no record: it ends at or before the watermark, and is left out.
    fn read(&mut self, input: Input<'_>, watermark: i64, is_changed: bool) -> Option<()>;
}

impl Spans {
    /// The end of the last window that a row of this time is in by itself.
    #[inline]
    pub(super) fn last_end(self, time: i64) -> i64 {
        match self {
            Self::Fixed { size_us, slide_us } => {
                time.saturating_sub(time.rem_euclid(slide_us)) + size_us
            }
            Self::Session { gap_us } => time + gap_us,
        }
    }
}

pub(super) fn empty_windows(layout: &Layout) -> Box<dyn OpenWindows> {
    let totals = Totals::new(layout);
    match layout.spans {
        Spans::Fixed { size_us, slide_us } => {
            Box::new(FixedWindows::new(size_us, slide_us, totals))
        }
        Spans::Session { gap_us } => Box::new(Sessions::new(gap_us, totals)),
    }
}
