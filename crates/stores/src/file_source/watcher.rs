//! Finds the files and decides which is read next.
//!
//! Work goes in passes. A pass lists the files and reads them in name order, each up to the size
//! that it had in the listing, and waits at most one settling time in all. So neither a file that
//! keeps growing nor a steady arrival of new ones can hold back the rest.

use std::collections::{HashMap, VecDeque};
use std::ffi::OsStr;
use std::fs::{self, Metadata};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use forebay_core::{Backlog, Fault, Incoming, Notices, PartitionId, SourceContext};

use super::stream::{FileId, ReadMode, Stream};
use super::tracked::{Progress, TrackedFile};
use super::{FileSource, unreadable};
use crate::folder::if_present;

const SETTLING_TIME: Duration = Duration::from_secs(1);
/// A listing can miss a file that is being renamed, so one absence does not end its stream.
const ABSENCE: Duration = Duration::from_secs(1);
const SHORTEST_REST: Duration = Duration::from_millis(100);
const LONGEST_REST: Duration = Duration::from_secs(5);
/// An idle watcher waits this many times as long as its listing took.
const REST_PER_LISTING: u32 = 200;
/// Tailed files stay open, so that their last lines are read also after they are moved or deleted.
const MAX_OPEN_FILES: usize = 32;
/// With more files the backlog is reported as unknown, since each frame stores the list.
const MAX_BACKLOG_FILES: usize = 64;

pub enum Step {
    /// May be empty, after a stretch of blank lines.
    Read(Vec<Incoming>),
    Ended(Vec<String>),
    Settling,
    /// Nothing is left. Step again after this long.
    Idle(Duration),
}

pub struct Watcher {
    source: FileSource,
    settling_time: Duration,
    files: HashMap<FileId, TrackedFile>,
    /// The spool's positions for files that no listing has shown yet.
    stored: HashMap<FileId, Vec<(Stream, u64)>>,
    /// Tailed files that are open, the longest unread first.
    open: VecDeque<FileId>,
    pass: VecDeque<FileId>,
    /// Whether a pass has begun and `Idle` has not yet been returned for it.
    in_pass: bool,
    first_listed_at: Option<Instant>,
    listing_time: Duration,
    ended: Vec<String>,
    /// Held until the pass is over, so that one unreadable file does not stop the others.
    fault: Option<Fault>,
    notices: Notices,
}

impl Watcher {
    pub fn new(source: &FileSource, context: &SourceContext) -> Result<Self, Fault> {
        let path = &source.path;
        let fault = |error| unreadable(path, &error);
        let metadata = fs::metadata(path).map_err(fault)?;
        if metadata.is_dir() {
            fs::read_dir(path).map_err(fault)?;
        } else if metadata.is_file() {
            fs::File::open(path).map_err(fault)?;
        } else {
            return Err(Fault::halt(format!(
                "{} is a pipe or a device, which cannot be read again after a crash; name a file \
                 or a folder",
                path.display()
            )));
        }
        let mut stored = HashMap::<_, Vec<_>>::new();
        for (name, position) in &context.positions {
            if let Some(stream) = Stream::parse(name) {
                stored.entry(stream.file).or_default().push((stream, *position));
            } else if Stream::is_of_a_newer_version(name) {
                return Err(Fault::halt(format!(
                    "a newer version of Forebay recorded how much of {} was read; upgrade Forebay",
                    path.display()
                )));
            }
        }
        Ok(Self {
            source: FileSource { max_message_bytes: context.max_message_bytes, ..source.clone() },
            settling_time: SETTLING_TIME,
            files: HashMap::new(),
            stored,
            open: VecDeque::new(),
            pass: VecDeque::new(),
            in_pass: false,
            first_listed_at: None,
            listing_time: Duration::ZERO,
            ended: Vec::new(),
            fault: None,
            notices: context.notices.clone(),
        })
    }

    /// Takes files as they are at the moment.
    pub fn without_settling(self) -> Self {
        let source = FileSource { is_sample: true, ..self.source };
        Self { settling_time: Duration::ZERO, source, ..self }
    }

    /// Does one read's worth of work.
    pub fn step(&mut self, now: Instant) -> Result<Step, Fault> {
        let mut has_listed = false;
        loop {
            if !self.ended.is_empty() {
                return Ok(Step::Ended(std::mem::take(&mut self.ended)));
            }
            if let Some(&id) = self.pass.front() {
                match self.read(id, now) {
                    Some(step) => return Ok(step),
                    None => continue,
                }
            }
            if let Some(fault) = self.fault.take() {
                return Err(fault);
            }
            if has_listed && self.files.values().any(TrackedFile::has_more) {
                return Ok(Step::Settling);
            }
            // Resting after a pass lets a slow writer's lines gather.
            if std::mem::take(&mut self.in_pass) && !self.files.values().any(TrackedFile::has_more)
            {
                self.notices.set("pending_row", self.pending_row());
                let rest = self.listing_time * REST_PER_LISTING;
                return Ok(Step::Idle(rest.clamp(SHORTEST_REST, LONGEST_REST)));
            }
            self.begin_pass(now)?;
            has_listed = true;
        }
    }

    fn pending_row(&self) -> Option<String> {
        let path = self.files.values().filter(|it| it.has_pending_row).map(|it| &it.path).min()?;
        Some(format!(
            "the last row of {} may be unfinished; it is read once its line ends, or the file has \
             been unchanged for a minute",
            path.display()
        ))
    }

    /// The files that this pass has yet to read to their end.
    pub fn backlog(&self) -> Backlog {
        if self.pass.len() > MAX_BACKLOG_FILES || self.fault.is_some() {
            return Backlog::Unknown;
        }
        let unread = self.pass.iter().filter_map(|id| self.files.get(id));
        unread.filter(|it| it.has_unread()).map(|it| PartitionId::of(&it.stream_name())).collect()
    }

    /// Reads from the first file of the pass. `None` means that there is nothing to report yet.
    fn read(&mut self, id: FileId, now: Instant) -> Option<Step> {
        let file = self.files.get_mut(&id)?;
        let is_settled = now.duration_since(file.changed_at) >= self.settling_time;
        match file.read(is_settled, &self.source) {
            Ok(Progress::Read(read)) => return Some(Step::Read(read)),
            Ok(Progress::Settling) => return Some(Step::Settling),
            Ok(Progress::Restarted { ended }) => {
                self.ended.push(ended);
                return None;
            }
            Ok(Progress::Done) => {}
            Err(error) => {
                self.fault.get_or_insert(unreadable(&file.path, &error));
            }
        }
        self.pass.pop_front();
        self.open.retain(|open| *open != id);
        if file.is_tailed() {
            self.open.push_back(id);
        } else {
            file.close();
        }
        if self.open.len() > MAX_OPEN_FILES {
            self.files.get_mut(&self.open.pop_front()?)?.close();
        }
        None
    }

    fn begin_pass(&mut self, now: Instant) -> Result<(), Fault> {
        let started = Instant::now();
        let listed = list(&self.source.path)?;
        // An empty folder may be a volume that is not mounted, so it ends no stream.
        let may_end_streams = !listed.is_empty();
        self.files.values_mut().for_each(|file| file.is_listed = false);
        for (path, metadata) in listed {
            let id = FileId::of(&metadata);
            let file = self.files.entry(id).or_insert_with(|| {
                let stored = self.stored.remove(&id).unwrap_or_default();
                TrackedFile::new((&path, &metadata), &self.source, &stored, &mut self.ended, now)
            });
            self.ended.extend(file.listed(path, &metadata, now));
        }
        if self.first_listed_at.is_none() {
            self.find_rotated(now)?;
        }
        self.files.retain(|_, file| {
            if file.is_listed {
                return true;
            }
            file.unlisted(now);
            if file.has_more() || now.duration_since(file.active_at) < ABSENCE {
                return true;
            }
            file.close();
            if may_end_streams {
                self.ended.push(file.stream_name());
            }
            !may_end_streams
        });
        let first_listed_at = *self.first_listed_at.get_or_insert(now);
        if may_end_streams && now.duration_since(first_listed_at) >= ABSENCE {
            let gone = self.stored.drain().flat_map(|(_, streams)| streams);
            self.ended.extend(gone.map(|(stream, _)| stream.to_string()));
        }
        let mut due: Vec<_> = self.files.iter().filter(|(_, file)| file.has_more()).collect();
        // A file that was moved away is older than the one that took its name.
        due.sort_by(|(_, a), (_, b)| (a.is_listed, &a.path).cmp(&(b.is_listed, &b.path)));
        self.pass = due.into_iter().map(|(id, _)| *id).collect();
        self.in_pass = true;
        self.listing_time = started.elapsed();
        Ok(())
    }

    /// Opens a tailed file that was rotated away from the source's path while nothing watched it.
    fn find_rotated(&mut self, now: Instant) -> Result<(), Fault> {
        let source = &self.source.path;
        let is_tailed = |it: &(Stream, u64)| matches!(it.0.read_mode, ReadMode::Lines { .. });
        if source.is_dir() || !self.stored.values().flatten().any(is_tailed) {
            return Ok(());
        }
        let folder = source.parent().filter(|it| *it != Path::new("")).unwrap_or(Path::new("."));
        let fault = |error| unreadable(folder, &error);
        for entry in fs::read_dir(folder).map_err(fault)? {
            let path = entry.map_err(fault)?.path();
            if is_rotation_of(source, &path)
                && let Some(metadata) = metadata_if_present(&path)?
                && let id = FileId::of(&metadata)
                && let Some(stored) = self.stored.remove(&id)
            {
                let mut file = TrackedFile::new(
                    (&path, &metadata),
                    &self.source,
                    &stored,
                    &mut self.ended,
                    now,
                );
                file.open_unlisted().map_err(|error| unreadable(&path, &error))?;
                self.files.insert(id, file);
            }
        }
        Ok(())
    }
}

/// The file at `path`, or the files directly in it. A path may be missing for a while, as during
/// the rotation of a log.
fn list(path: &Path) -> Result<Vec<(PathBuf, Metadata)>, Fault> {
    let Some(metadata) = metadata_if_present(path)? else { return Ok(Vec::new()) };
    if metadata.is_file() {
        return Ok(vec![(path.to_owned(), metadata)]);
    }
    let mut files = Vec::new();
    let fault = |error| unreadable(path, &error);
    for entry in fs::read_dir(path).map_err(fault)? {
        let entry = entry.map_err(fault)?;
        let name = entry.file_name().to_string_lossy().to_ascii_lowercase();
        if name.starts_with('.') || name.ends_with(".tmp") {
            continue;
        }
        let path = entry.path();
        files.extend(metadata_if_present(&path)?.filter(Metadata::is_file).map(|it| (path, it)));
    }
    Ok(files)
}

/// Whether `path` is named like `a.jsonl.1` or `a-2026-03-01.jsonl` for the source `a.jsonl`. A file
/// of another name may be one that the config named before.
fn is_rotation_of(source: &Path, path: &Path) -> bool {
    let after = |start: Option<&OsStr>| {
        path.file_name()?.to_str()?.strip_prefix(start?.to_str()?)?.strip_prefix(['.', '-', '_'])
    };
    after(source.file_name()).is_some()
        || after(source.file_stem())
            .is_some_and(|it| it.starts_with(|it: char| it.is_ascii_digit()))
}

fn metadata_if_present(path: &Path) -> Result<Option<Metadata>, Fault> {
    if_present(fs::metadata(path)).map_err(|error| unreadable(path, &error))
}
