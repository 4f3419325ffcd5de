//! One reading of a batch: its rows go into the lane's windows, and then the watermark moves.

use std::sync::Arc;
use std::time::Duration;

use arrow_array::cast::AsArray;
use forebay_core::{Backlog, Batch, FIRST_DERIVED_SEQ, Fault, StageUpdate, Timestamp};

use super::event_time::{EventTime, Leaps};
use super::facts::{STAGE, WindowFacts};
use super::keys::RowKeys;
use super::layout::{Layout, micros};
use super::open::{Chunk, Full, Stats, empty_windows};
use super::output::{self, ClosedWindows, WindowRows};
use super::stored::{LoadedState, damaged};
use super::triage::{Rules, Triage, column};
use super::{Watermark, Window, WindowStage};
use crate::pipeline::{Effects, Input, Pass};
use crate::types::Field;
use crate::{Cells, Rows};

/// `idle` counts from the last message, but a source that has just connected may be about to give
/// its backlog. It must have been quiet this long, or `idle` if that is less.
const SOURCE_QUIET: Duration = Duration::from_secs(60);
/// How often, at most, a lane asks whether an unreachable source is back and quiet.
const LEAST_RECHECK: Duration = Duration::from_secs(1);

/// What a batch of several messages may add to the open windows. Finding out only at `max_state`
/// would take that much memory for each attempt, and twice as much to close them.
const MAX_GROWTH_BYTES: u64 = 32 << 20;

const UNFINISHED: &str = "this window was set aside while it was open";

pub(super) struct Run {
    stage: Arc<WindowStage>,
    batch: Batch,
    loaded: LoadedState,
    /// As the batch found them.
    facts: WindowFacts,
    /// As the batch found it.
    watermark: i64,
    event_time: EventTime,
    /// Whether the last batch left the watermark waiting for a backlog.
    was_waiting: bool,
    next_seq: u64,
    has_rows: bool,
}

impl Run {
    pub(super) fn begin(
        stage: Arc<WindowStage>,
        input: &Input<'_>,
        effects: &mut Effects,
    ) -> Result<Self, Fault> {
        let state = input.batch.stage_state(STAGE);
        let facts = WindowFacts::of(&state.summary).ok_or_else(damaged)?;
        let watermark = facts.watermark.map_or(0, Timestamp::as_micros);
        let mut loaded = stage.cache.take(&state, watermark)?;
        let event_time = loaded.header.event_time.take();
        let mut run = Self {
            loaded,
            stage: stage.clone(),
            batch: input.batch.clone(),
            facts,
            watermark,
            was_waiting: event_time.is_some(),
            event_time: event_time.unwrap_or_default(),
            next_seq: FIRST_DERIVED_SEQ + facts.closed,
            has_rows: false,
        };
        if facts.must_set_aside {
            run.set_windows_aside(effects)?;
        }
        // Without rows or a schema, the open windows' own columns are all that is known.
        let stored =
            run.loaded.open.as_ref().map(|(old, _)| old.input().cloned().collect::<Vec<_>>());
        match (stage.window(), input.fields.or(stored.as_deref())) {
            (Some((time, window)), Some(fields)) => {
                let layout = Layout::new(time, window, fields);
                let layout = layout.map_err(|_| run.edited("`by` or `aggregate` has changed"))?;
                run.adopt(layout)?;
            }
            (None, _) if stored.is_some() => return Err(run.edited("it has no `window` any more")),
            _ => {}
        }
        Ok(run)
    }

    fn edited(&self, how: &str) -> Fault {
        Fault::halt(format!(
            "this lane has {} open windows, and {how} in the config. Put it back as it was, or \
             run `forebay windows set-aside`, which keeps them as late rows and begins anew",
            self.facts.open
        ))
    }

    fn adopt(&mut self, new: Layout) -> Result<(), Fault> {
        let empty = || (new.clone(), empty_windows(&new));
        let (old, windows) = self.loaded.open.get_or_insert_with(empty);
        if let Some(what) = old.conflict_with(&new) {
            return Err(self.edited(&format!("{what} has changed")));
        }
        if old.is_widened_by(&new) {
            windows.visit_totals(&mut |totals| totals.widen(old, &new));
            windows.mark_all(true);
            self.loaded.is_base_wrong = true;
        }
        *old = new;
        Ok(())
    }

    /// Returns the rows that were taken, if some were not.
    fn add(&mut self, rows: &Rows, effects: &mut Effects) -> Result<Option<Vec<u32>>, Fault> {
        self.has_rows = true;
        let Some(windowing) = &self.stage.windowing else { return Ok(None) };
        let rules = Rules {
            config: &windowing.watermark,
            spans: self.loaded.open.as_ref().map(|(layout, _)| layout.spans),
            watermark: self.watermark,
            // A clock that is set back makes no row late.
            processing_time: self.batch.planned_at().as_micros().max(self.watermark),
        };
        let triage = Triage::new(rows, &rules);
        if let Some(name) = &windowing.watermark.column {
            let leaps = Leaps::new(&windowing.watermark, self.watermark);
            self.event_time.add(rows, &triage.taken, column(rows, name).as_primitive(), leaps);
        }
        if let (Some((layout, windows)), Some(window)) = (&mut self.loaded.open, &windowing.window)
        {
            let source = |field: &Field| Cells::new(column(rows, &field.name));
            let by: Vec<_> = layout.by.iter().map(source).collect();
            let chunk = Chunk {
                rows: &triage.taken,
                times: &triage.times,
                keys: RowKeys::new(&by, rows.batch.num_rows()),
                sources: layout.measures.iter().map(|it| it.column.as_ref().map(source)).collect(),
            };
            let (mut max_bytes, found_bytes) = (window.max_state.0, self.facts.size_bytes);
            if self.was_waiting && !windowing.watermark.waits_for_backlog {
                // The windows that piled up close with this batch, and must not keep it out.
                max_bytes += found_bytes;
            }
            if self.batch.may_shrink() {
                max_bytes = max_bytes.min(found_bytes + MAX_GROWTH_BYTES);
            }
            let added = windows.add(&chunk, self.watermark, max_bytes as usize);
            added.map_err(|Full| full(window, self.was_waiting))?;
        }
        if triage.set_aside.is_empty() {
            return Ok(None);
        }
        effects
            .set_aside(&rows.batch, triage.set_aside.iter().copied(), |row| triage.origin(row))?;
        Ok(Some(triage.taken))
    }

    fn close(&mut self, watermark: i64) -> Result<Vec<WindowRows>, Fault> {
        let Some(open) = &mut self.loaded.open else { return Ok(Vec::new()) };
        let closed = output::close(open, watermark, self.next_seq)?;
        self.next_seq += closed.iter().map(|chunk| chunk.rows.num_rows() as u64).sum::<u64>();
        Ok(closed)
    }

    /// Keeps closed windows as late rows.
    fn keep(
        &self,
        effects: &mut Effects,
        chunk: &WindowRows,
        reasons: impl IntoIterator<Item = (usize, String)>,
    ) -> Result<(), Fault> {
        let origin = |row| (chunk.first_seq + row as u64, self.batch.planned_at());
        effects.set_aside(&chunk.rows, reasons, origin)
    }

    fn set_windows_aside(&mut self, effects: &mut Effects) -> Result<(), Fault> {
        for chunk in self.close(i64::MAX)? {
            let reason = |row| match chunk.overflows.get(&row) {
                Some(overflow) => (row, format!("{UNFINISHED}; {overflow}")),
                None => (row, UNFINISHED.to_owned()),
            };
            self.keep(effects, &chunk, (0..chunk.rows.num_rows()).map(reason))?;
        }
        (self.loaded.open, self.loaded.is_base_wrong) = (None, true);
        Ok(())
    }

    fn stats(&self) -> Stats {
        self.loaded.open.as_ref().map(|(_, windows)| windows.stats()).unwrap_or_default()
    }

    /// The watermark that the rows' own times allow.
    fn follow_rows(&mut self, config: &Watermark) -> Result<i64, Fault> {
        let told =
            if config.waits_for_backlog { self.batch.backlog()? } else { Some(Backlog::NONE) };
        let backlog =
            told.unwrap_or(if self.was_waiting { Backlog::Unknown } else { Backlog::NONE });
        let mut event_time = std::mem::take(&mut self.event_time);
        let reached = event_time.end_batch(&backlog, Leaps::new(config, self.watermark));
        // Spark keeps it in milliseconds.
        let watermark_at = |time: Option<i64>| {
            let proposed = time.map_or(0, |it| it.max(0) / 1000 * 1000 - micros(config.delay));
            proposed.max(self.watermark)
        };
        let watermark = watermark_at(reached);
        if !backlog.is_empty() && watermark_at(event_time.furthest) > watermark {
            self.loaded.header.event_time = Some(event_time);
        }
        Ok(watermark)
    }

    /// How much longer the source must be quiet before `idle` can be believed.
    fn quiet_still_needed(&self, idle: Duration) -> Duration {
        idle.min(SOURCE_QUIET).saturating_sub(self.batch.source_quiet_for())
    }

    fn next_watermark(&mut self, config: &Watermark) -> Result<i64, Fault> {
        let (now, delay) = (self.batch.planned_at().as_micros(), micros(config.delay));
        let has_messages = self.has_rows
            || !self.batch.early_rejections().is_empty()
            || self.batch.read().next().is_some();
        let (quiet_since, started) =
            (&mut self.loaded.header.quiet_since_us, self.stage.started_at);
        if has_messages {
            *quiet_since = now;
        } else if started.as_micros() <= now {
            // While Forebay was down, the source may not have been quiet at all.
            *quiet_since = started.as_micros().max(*quiet_since);
        }
        let quiet_since = *quiet_since;
        if config.column.is_none() {
            return Ok((now - delay).max(self.watermark));
        }
        let by_rows = self.follow_rows(config)?;
        let is_idle =
            |idle| now >= quiet_since + micros(idle) && self.quiet_still_needed(idle).is_zero();
        if config.idle.is_some_and(is_idle)
            && let Some((_, last_end)) = self.stats().ends
        {
            return Ok(last_end.min(now - delay).max(by_rows));
        }
        Ok(by_rows)
    }

    /// When the clock alone could close a window.
    fn wake_at(&self, config: &Watermark, stats: &Stats) -> Option<Timestamp> {
        let passed = stats.ends?.0 + micros(config.delay);
        if config.column.is_none() {
            return Some(Timestamp::from_micros(passed));
        }
        let (idle, now) = (config.idle?, self.batch.planned_at().as_micros());
        let mut at = passed.max(self.loaded.header.quiet_since_us + micros(idle));
        if at <= now {
            // The time has passed, but the source has not been quiet for long enough.
            at = now + micros(self.quiet_still_needed(idle).max(LEAST_RECHECK));
        }
        Some(Timestamp::from_micros(at))
    }
}

impl Pass for Run {
    fn process(&mut self, rows: Rows, effects: &mut Effects) -> Result<Option<Rows>, Fault> {
        Ok(match self.add(&rows, effects)? {
            _ if self.stage.window().is_some() => None,
            Some(taken) => rows.take(taken),
            None => Some(rows),
        })
    }

    /// Moves the watermark, and gives the windows that have closed.
    fn finish(mut self: Box<Self>, effects: &mut Effects) -> Result<Vec<Rows>, Fault> {
        let stage = self.stage.clone();
        let config = stage.windowing.as_ref().map(|windowing| &windowing.watermark);
        let watermark = config.map_or(Ok(0), |config| self.next_watermark(config))?;
        let closed = self.close(watermark)?;
        let mut given = Vec::new();
        for chunk in &closed {
            let rows = Rows::derived(chunk.rows.clone(), chunk.first_seq);
            given.extend(rows.filter(|_, row| !chunk.overflows.contains_key(&row)));
            if !chunk.overflows.is_empty() {
                self.keep(effects, chunk, chunk.overflows.clone())?;
            }
        }
        effects.derive(Arc::new(ClosedWindows(closed)));
        let stats = self.stats();
        if let Some(time) = config.and_then(|config| self.wake_at(config, &stats)) {
            effects.wake_at(time);
        }
        let facts = WindowFacts {
            watermark: (watermark > 0).then_some(Timestamp::from_micros(watermark)),
            open: stats.open as u64,
            next_end: stats.ends.map(|(first, _)| Timestamp::from_micros(first)),
            size_bytes: stats.size_bytes as u64,
            closed: self.next_seq - FIRST_DERIVED_SEQ,
            must_set_aside: false,
            waits_for_backlog: self.loaded.header.event_time.is_some(),
        };
        let (changes, base) = stage.cache.put(self.loaded, &stats, (self.batch.mark(), watermark));
        effects.save(STAGE, StageUpdate { summary: facts.to_summary(), changes, base });
        Ok(given)
    }
}

/// A smaller batch closes its windows sooner, so the lane tries that first.
fn full(window: &Window, is_waiting: bool) -> Fault {
    let alternative = if is_waiting {
        ". They stay open because a partition or file with a backlog may have older rows; if none \
         has, set `wait_for_backlog = false` in `watermark`"
    } else {
        "; fewer keys in `by` or a shorter `delay` need less"
    };
    let message = format!(
        "the open windows would pass their limit of {}. Nothing is lost. Raise `max_state` in \
         `window`{alternative}",
        window.max_state
    );
    Fault::halt(message).too_large()
}
