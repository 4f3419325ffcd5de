//! The end of the newest segment, which is the only place that a crash can have torn.
//!
//! At most one frame is ever unsynced. So bytes that are not a frame are a torn write only if no
//! frame follows them and nobody has read past them. Anything else is damage.

use crate::error::During;
use crate::segment::{SEGMENT_HEADER_BYTES, SegmentKey, SegmentName};
use crate::{Log, SpoolError};

/// What [`Log::open`] found at the log's end.
#[derive(Default)]
pub struct Tail(pub(crate) Option<Scan>);

pub(crate) struct Scan {
    name: SegmentName,
    pub(crate) end_seq: u64,
    /// Where the last valid frame starts, and where it ends.
    last_frame_at: u64,
    pub(crate) valid_bytes: u64,
    stray_bytes: u64,
    damage: Option<&'static str>,
}

impl Scan {
    pub(crate) fn of(log: &Log, name: SegmentName) -> Result<Self, SpoolError> {
        let file = log.open_file(name, false)?;
        let mut scan = Self {
            name,
            end_seq: name.first_seq,
            last_frame_at: SEGMENT_HEADER_BYTES,
            valid_bytes: SEGMENT_HEADER_BYTES,
            stray_bytes: 0,
            damage: None,
        };
        match SegmentKey::read(log.vault(), &file, name) {
            Err(SpoolError::Damaged { .. }) => {
                return Ok(Self {
                    valid_bytes: 0,
                    damage: Some("its header is not valid"),
                    ..scan
                });
            }
            other => other?,
        };
        while let Some(header) = file.header_at(scan.valid_bytes)?
            && header.fields.first_seq == scan.end_seq
            && file.sealed_payload(scan.valid_bytes, &header)?.is_some()
        {
            scan.end_seq = header.end_seq();
            scan.last_frame_at = scan.valid_bytes;
            scan.valid_bytes += header.stored_bytes();
        }
        scan.stray_bytes = file.written_end(scan.valid_bytes)? - scan.valid_bytes;
        if scan.stray_bytes > 0 && file.find_header(scan.valid_bytes + 1)?.is_some() {
            scan.damage = Some("a frame is not valid, and a later one is");
        }
        Ok(scan)
    }
}

impl Tail {
    /// How many bytes follow the last valid frame.
    pub fn torn_bytes(&self) -> u64 {
        self.0.as_ref().map_or(0, |scan| scan.stray_bytes)
    }

    /// Fails if the end is damaged, or comes before `read_to_seq`, which a saved position reached.
    pub fn check(&self, log: &Log, read_to_seq: u64) -> Result<(), SpoolError> {
        let (path, offset) = match &self.0 {
            Some(scan) => (scan.name.path_in(log.dir()), scan.valid_bytes),
            None => (log.dir().to_owned(), 0),
        };
        if let Some(what) = self.0.as_ref().and_then(|scan| scan.damage) {
            return Err(SpoolError::damaged(&path, offset, what));
        }
        let end_seq = log.end_seq();
        if read_to_seq > end_seq {
            let what = format!(
                "it ends at entry {end_seq}, but a saved position is at {read_to_seq}, so its end \
                 was lost or an older copy was restored"
            );
            return Err(SpoolError::damaged(&path, offset, what));
        }
        Ok(())
    }

    /// Sets a torn write aside, and makes all before it durable.
    pub(crate) fn settle(&self, log: &Log) -> Result<(), SpoolError> {
        let Some(scan) = &self.0 else { return Ok(()) };
        let segment = log.open_file(scan.name, true)?;
        if scan.stray_bytes > 0 {
            let torn = segment.read(scan.valid_bytes, scan.stray_bytes)?.unwrap_or_default();
            // One name, so that torn writes do not pile up. A full disk must not stop recovery.
            let kept =
                log.vault().env().install(&log.dir().join("torn"), |to| to.write_at(&torn, 0));
            if let Err(error) = kept
                && !error.is_disk_full()
            {
                return Err(error);
            }
        }
        // The last frame may be in the page cache alone, even marked clean after a failed sync.
        let last_frame_bytes = scan.valid_bytes - scan.last_frame_at;
        let last_frame = segment.read(scan.last_frame_at, last_frame_bytes)?.unwrap_or_default();
        let file = &segment.file;
        file.truncate(scan.valid_bytes)
            .and_then(|()| file.write_at(&last_frame, scan.last_frame_at))
            .and_then(|()| file.sync())
            .during("recover", &segment.path)
    }
}
