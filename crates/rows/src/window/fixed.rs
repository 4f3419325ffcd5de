//! Tumbling and sliding windows. Each has a table of its own, which is dropped whole as it closes.

use std::collections::BTreeMap;

use super::codec::{Input, put_bytes, put_number, put_signed};
use super::keys::{Key, KeyTable};
use super::open::{Chunk, Closed, Full, OpenWindows, Stats};
use super::totals::Totals;

/// What a window costs before it has a key.
const WINDOW_BYTES: usize = 512;
/// Up to this many windows for each row, adding it to each is quicker than sorting.
const FEW_OVERLAPS: i64 = 4;

pub(super) struct FixedWindows {
    size_us: i64,
    slide_us: i64,
    no_totals: Totals,
    by_start: BTreeMap<i64, Window>,
}

/// A key's number is its slot.
struct Window {
    keys: KeyTable,
    totals: Totals,
    is_changed: Vec<bool>,
}

impl Window {
    fn new(totals: &Totals) -> Self {
        Self { keys: KeyTable::default(), totals: totals.clone(), is_changed: Vec::new() }
    }

    fn make_slots(&mut self) {
        self.totals.grow_to(self.keys.len());
        self.is_changed.resize(self.keys.len(), false);
    }

    fn add_rows(&mut self, chunk: &Chunk<'_>, rows: impl Iterator<Item = u32>) {
        let pairs = Vec::from_iter(rows.map(|row| (row, self.keys.number(chunk.keys.get(row)))));
        self.make_slots();
        pairs.iter().for_each(|(_, slot)| self.is_changed[*slot as usize] = true);
        self.totals.add(&chunk.sources, &pairs);
    }

    fn add_window(&mut self, other: &Self) {
        let number = |slot| self.keys.number(Key::new(other.keys.get(slot))) as usize;
        let slots = Vec::from_iter((0..other.keys.len()).map(number));
        self.make_slots();
        for (from, into) in slots.into_iter().enumerate() {
            self.is_changed[into] = true;
            self.totals.add_slot(into, &other.totals, from);
        }
    }

    fn size_bytes(&self) -> usize {
        WINDOW_BYTES + self.keys.size_bytes() + self.totals.size_bytes(self.keys.len())
    }

    fn changed_slots(&self) -> impl Iterator<Item = usize> {
        (0..self.keys.len()).filter(|slot| self.is_changed[*slot])
    }
}

impl FixedWindows {
    pub(super) fn new(size_us: i64, slide_us: i64, no_totals: Totals) -> Self {
        Self { size_us, slide_us, no_totals, by_start: BTreeMap::new() }
    }

    /// The chunk's rows by the start of their last window.
    fn sort_rows(&self, chunk: &Chunk<'_>) -> BTreeMap<i64, Vec<u32>> {
        let (mut by_start, mut rest) = (BTreeMap::<i64, Vec<u32>>::new(), chunk.rows);
        // Neighbours mostly share a window, so they are taken in runs.
        while let Some(first) = rest.first().map(|row| chunk.times[*row as usize]) {
            let start = first - first.rem_euclid(self.slide_us);
            let is_near =
                |row: &&u32| (start..start + self.slide_us).contains(&chunk.times[**row as usize]);
            let run;
            (run, rest) = rest.split_at(rest.iter().take_while(is_near).count());
            by_start.entry(start).or_default().extend_from_slice(run);
        }
        by_start
    }

    /// Lets `add` change the window at `start`, and takes what that grows by from `free_bytes`.
    fn change(
        &mut self,
        start: i64,
        free_bytes: &mut usize,
        add: impl FnOnce(&mut Window),
    ) -> Result<(), Full> {
        let before = self.by_start.get(&start).map_or(0, Window::size_bytes);
        let window = self.by_start.entry(start).or_insert_with(|| Window::new(&self.no_totals));
        add(window);
        *free_bytes =
            free_bytes.saturating_add(before).checked_sub(window.size_bytes()).ok_or(Full)?;
        Ok(())
    }

    fn add_to_each(
        &mut self,
        chunk: &Chunk<'_>,
        watermark: i64,
        free_bytes: &mut usize,
    ) -> Result<(), Full> {
        let (size_us, slide_us) = (self.size_us, self.slide_us);
        for (last_start, rows) in self.sort_rows(chunk) {
            let earliest = rows.iter().map(|row| chunk.times[*row as usize]).min().unwrap_or(0);
            let starts = (0..).map(|back| last_start - back * slide_us);
            for start in starts.take_while(|start| start + size_us > watermark.max(earliest)) {
                let within =
                    rows.iter().filter(|row| chunk.times[**row as usize] < start + size_us);
                self.change(start, free_bytes, |window| window.add_rows(chunk, within.copied()))?;
            }
        }
        Ok(())
    }

    /// Adds each row twice, however many windows it is in. Time is cut into blocks of one window's
    /// size, so a window is the end of one block and the beginning of the next. Running totals
    /// through a block, backwards and then forwards, give every such part.
    fn add_by_blocks(
        &mut self,
        chunk: &Chunk<'_>,
        watermark: i64,
        free_bytes: &mut usize,
    ) -> Result<(), Full> {
        let (size_us, slide_us) = (self.size_us, self.slide_us);
        let time = |row: &u32| chunk.times[*row as usize];
        let start_at_or_before = |time: i64| time - time.rem_euclid(slide_us);
        let mut rows = chunk.rows.to_vec();
        rows.sort_by_key(time);
        for block in
            rows.chunk_by(|a, b| time(a).div_euclid(size_us) == time(b).div_euclid(size_us))
        {
            let (earliest, latest) = (time(&block[0]), time(&block[block.len() - 1]));
            let block_start = earliest - earliest.rem_euclid(size_us);

            let (mut running, mut rest) = (Window::new(&self.no_totals), block);
            let starts = (0..).map(|back| start_at_or_before(latest) - back * slide_us);
            for start in starts.take_while(|it| *it >= block_start && it + size_us > watermark) {
                let within;
                (rest, within) = rest.split_at(rest.partition_point(|row| time(row) < start));
                running.add_rows(chunk, within.iter().copied());
                self.change(start, free_bytes, |window| window.add_window(&running))?;
            }

            let (mut running, mut rest) = (Window::new(&self.no_totals), block);
            let closed = start_at_or_before(earliest.max(watermark) - size_us);
            for start in (1..).map(|on| closed + on * slide_us).take_while(|it| *it < block_start) {
                let within;
                (within, rest) =
                    rest.split_at(rest.partition_point(|row| time(row) < start + size_us));
                running.add_rows(chunk, within.iter().copied());
                self.change(start, free_bytes, |window| window.add_window(&running))?;
            }
        }
        Ok(())
    }
}

impl OpenWindows for FixedWindows {
    fn add(&mut self, chunk: &Chunk<'_>, watermark: i64, max_bytes: usize) -> Result<(), Full> {
        let size_bytes: usize = self.by_start.values().map(Window::size_bytes).sum();
        let free_bytes = &mut max_bytes.saturating_sub(size_bytes);
        match self.size_us / self.slide_us {
            ..=FEW_OVERLAPS => self.add_to_each(chunk, watermark, free_bytes),
            _ => self.add_by_blocks(chunk, watermark, free_bytes),
        }
    }

    fn close(&mut self, watermark: i64, show: &mut dyn FnMut(&[Closed<'_>])) {
        let open = self.by_start.split_off(&(watermark - self.size_us + 1));
        let (ended, size_us) = (std::mem::replace(&mut self.by_start, open), self.size_us);
        let closed = ended.iter().flat_map(|(&start, Window { keys, totals, .. })| {
            let end = start + size_us;
            (0..keys.len()).map(move |slot| Closed {
                start,
                end,
                key: keys.get(slot),
                totals,
                slot,
            })
        });
        show(&closed.collect::<Vec<_>>());
    }

    fn stats(&self) -> Stats {
        let (windows, mut ends) =
            (self.by_start.values(), self.by_start.keys().map(|it| it + self.size_us));
        Stats {
            open: windows.clone().map(|window| window.keys.len()).sum(),
            changed: windows.clone().map(|window| window.changed_slots().count()).sum(),
            size_bytes: windows.map(Window::size_bytes).sum(),
            ends: ends.clone().next().zip(ends.next_back()),
            is_wasteful: false,
        }
    }

    fn mark_all(&mut self, is_changed: bool) {
        self.by_start.values_mut().for_each(|window| window.is_changed.fill(is_changed));
    }

    fn visit_totals(&mut self, visit: &mut dyn FnMut(&mut Totals)) {
        visit(&mut self.no_totals);
        self.by_start.values_mut().for_each(|window| visit(&mut window.totals));
    }

    fn write_changed(&self, out: &mut Vec<u8>) {
        for (start, window) in &self.by_start {
            let count = window.changed_slots().count();
            if count > 0 {
                put_signed(out, *start);
                put_number(out, count as u64);
            }
            for slot in window.changed_slots() {
                put_bytes(out, window.keys.get(slot));
                window.totals.write(slot, out);
            }
        }
    }

    fn read(&mut self, mut input: Input<'_>, watermark: i64, is_changed: bool) -> Option<()> {
        while !input.0.is_empty() {
            let start: i64 = input.signed()?;
            let window = self.by_start.entry(start).or_insert_with(|| Window::new(&self.no_totals));
            for _ in 0..input.number::<usize>()? {
                let slot = window.keys.number(Key::new(input.bytes()?)) as usize;
                window.make_slots();
                window.is_changed[slot] = is_changed;
                window.totals.read(slot, &mut input)?;
            }
            if start + self.size_us <= watermark {
                self.by_start.remove(&start);
            }
        }
        Some(())
    }
}
