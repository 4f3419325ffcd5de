//! The bytes of one segment file: a header, then frames back to back. Integers are little-endian.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::{Buf, BufMut, Bytes};

use crate::error::During;
use crate::keys::{Cipher, NONCE_BYTES, TAG_BYTES};
use crate::{DiskFile, Env, SpoolError, Vault, format};

const SEGMENT_MAGIC: &[u8; 4] = b"FBSG";
const FRAME_MAGIC: &[u8; 4] = b"FBFR";
const SALT_BYTES: usize = 32;
pub(crate) const SEGMENT_HEADER_BYTES: u64 = 60;
pub(crate) const FRAME_HEADER_BYTES: usize = 52;
/// The part of a frame's header that the cipher authenticates.
const FRAME_FIELDS_BYTES: usize = 32;
const SEARCH_BYTES: u64 = 1 << 18;

/// A segment as its file name describes it. Neither number ever wraps or repeats.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct SegmentName {
    pub(crate) number: u64,
    pub(crate) first_seq: u64,
}

impl SegmentName {
    pub(crate) fn parse(name: &str) -> Option<Self> {
        let (number, first_seq) = name.strip_suffix(".seg")?.split_once('-')?;
        Some(Self { number: number.parse().ok()?, first_seq: first_seq.parse().ok()? })
    }

    pub(crate) fn path_in(self, dir: &Path) -> PathBuf {
        dir.join(format!("{:020}-{:020}.seg", self.number, self.first_seq))
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct FrameFields {
    pub(crate) first_seq: u64,
    pub(crate) count: u64,
    pub(crate) time_micros: i64,
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct FrameHeader {
    pub(crate) fields: FrameFields,
    /// With the tag. A frame that holds a tag alone is a gap that `repair` left.
    sealed_bytes: u32,
    nonce: [u8; NONCE_BYTES],
    sealed_checksum: u32,
}

impl FrameHeader {
    fn associated_data(fields: FrameFields, sealed_bytes: u32) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(FRAME_HEADER_BYTES);
        bytes.put_slice(FRAME_MAGIC);
        bytes.put_u32_le(sealed_bytes);
        bytes.put_u64_le(fields.first_seq);
        bytes.put_u64_le(fields.count);
        bytes.put_i64_le(fields.time_micros);
        debug_assert_eq!(bytes.len(), FRAME_FIELDS_BYTES);
        bytes
    }

    fn parse(bytes: &[u8]) -> Option<Self> {
        let bytes = bytes.get(..FRAME_HEADER_BYTES).filter(|it| it.starts_with(FRAME_MAGIC))?;
        let mut bytes = &format::checksummed(bytes)?[FRAME_MAGIC.len()..];
        let sealed_bytes = bytes.get_u32_le();
        let (first_seq, count) = (bytes.get_u64_le(), bytes.get_u64_le());
        let fields = FrameFields { first_seq, count, time_micros: bytes.get_i64_le() };
        let (nonce, mut bytes) = bytes.split_first_chunk()?;
        (count > 0 && first_seq.checked_add(count).is_some() && sealed_bytes as usize >= TAG_BYTES)
            .then(|| Self {
                fields,
                sealed_bytes,
                nonce: *nonce,
                sealed_checksum: bytes.get_u32_le(),
            })
    }

    pub(crate) fn end_seq(&self) -> u64 {
        self.fields.first_seq + self.fields.count
    }

    pub(crate) fn payload_bytes(&self) -> u64 {
        u64::from(self.sealed_bytes) - TAG_BYTES as u64
    }

    pub(crate) fn stored_bytes(&self) -> u64 {
        FRAME_HEADER_BYTES as u64 + u64::from(self.sealed_bytes)
    }
}

/// The header and key of a segment that is about to be written.
pub(crate) struct NewSegment {
    pub(crate) header: Vec<u8>,
    cipher: Cipher,
    env: Env,
}

impl NewSegment {
    pub(crate) fn new(vault: &Vault, first_seq: u64, created_micros: i64) -> Self {
        let salt: [u8; SALT_BYTES] = vault.env().random();
        let mut header = format::preamble(SEGMENT_MAGIC);
        header.put_u64_le(first_seq);
        header.put_i64_le(created_micros);
        header.put_slice(&salt);
        format::push_checksum(&mut header);
        debug_assert_eq!(header.len() as u64, SEGMENT_HEADER_BYTES);
        Self { header, cipher: vault.segment_cipher(&salt), env: vault.env().clone() }
    }

    /// Turns room for a header, followed by a payload, into a frame.
    pub(crate) fn seal_frame(&self, fields: FrameFields, frame: &mut Vec<u8>) -> io::Result<()> {
        let sealed_bytes = u32::try_from(frame.len() - FRAME_HEADER_BYTES + TAG_BYTES)
            .map_err(|_| io::Error::other("one frame cannot hold 4 GiB"))?;
        let nonce = self.env.random();
        let mut header = FrameHeader::associated_data(fields, sealed_bytes);
        self.cipher.seal(nonce, &header, frame, FRAME_HEADER_BYTES);
        header.put_slice(&nonce);
        header.put_u32_le(crc32fast::hash(&frame[FRAME_HEADER_BYTES..]));
        format::push_checksum(&mut header);
        frame[..FRAME_HEADER_BYTES].copy_from_slice(&header);
        Ok(())
    }
}

/// A segment's file, read by checksums alone. `None` stands for bytes that are not valid.
pub(crate) struct SegmentFile {
    pub(crate) path: PathBuf,
    pub(crate) file: Arc<dyn DiskFile>,
}

impl SegmentFile {
    pub(crate) fn open(env: &Env, path: PathBuf, writable: bool) -> Result<Self, SpoolError> {
        Ok(Self { file: env.disk.open(&path, writable).during("open", &path)?, path })
    }

    pub(crate) fn size_bytes(&self) -> Result<u64, SpoolError> {
        self.file.size_bytes().during("read", &self.path)
    }

    pub(crate) fn read(&self, offset: u64, length: u64) -> Result<Option<Vec<u8>>, SpoolError> {
        match self.file.read_at(length as usize, offset) {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Ok(None),
            other => other.during("read", &self.path).map(Some),
        }
    }

    pub(crate) fn header_at(&self, offset: u64) -> Result<Option<FrameHeader>, SpoolError> {
        let bytes = self.read(offset, FRAME_HEADER_BYTES as u64)?;
        Ok(bytes.and_then(|bytes| FrameHeader::parse(&bytes)))
    }

    pub(crate) fn unchecked_payload(
        &self,
        offset: u64,
        header: &FrameHeader,
    ) -> Result<Option<Vec<u8>>, SpoolError> {
        self.read(offset + FRAME_HEADER_BYTES as u64, header.sealed_bytes.into())
    }

    pub(crate) fn sealed_payload(
        &self,
        offset: u64,
        header: &FrameHeader,
    ) -> Result<Option<Vec<u8>>, SpoolError> {
        let sealed = self.unchecked_payload(offset, header)?;
        Ok(sealed.filter(|sealed| crc32fast::hash(sealed) == header.sealed_checksum))
    }

    /// The first valid frame header at or after `from`. Ciphertext does not hold one by chance.
    pub(crate) fn find_header(&self, from: u64) -> Result<Option<(u64, FrameHeader)>, SpoolError> {
        let size_bytes = self.size_bytes()?;
        for start in (from..size_bytes).step_by(SEARCH_BYTES as usize) {
            let length = (size_bytes - start).min(SEARCH_BYTES + FRAME_HEADER_BYTES as u64);
            let piece = self.read(start, length)?.unwrap_or_default();
            let found = memchr::memmem::find_iter(&piece, FRAME_MAGIC)
                .find_map(|at| Some((start + at as u64, FrameHeader::parse(&piece[at..])?)));
            if found.is_some() {
                return Ok(found);
            }
        }
        Ok(None)
    }

    /// Where the zeros that preallocation left begin, at `from` or later.
    pub(crate) fn written_end(&self, from: u64) -> Result<u64, SpoolError> {
        let zeros = vec![0; SEARCH_BYTES as usize];
        let mut end = self.size_bytes()?;
        while end > from {
            let start = end.saturating_sub(SEARCH_BYTES).max(from);
            let piece = self.read(start, end - start)?.unwrap_or_default();
            if piece != zeros[..piece.len()] {
                let last = piece.iter().rposition(|byte| *byte != 0).unwrap_or_default();
                return Ok(start + last as u64 + 1);
            }
            end = start;
        }
        Ok(from)
    }

    pub(crate) fn damaged(&self, offset: u64, what: impl Into<String>) -> SpoolError {
        SpoolError::damaged(&self.path, offset, what)
    }
}

/// What a segment's header gives.
pub(crate) struct SegmentKey {
    cipher: Cipher,
    pub(crate) created_micros: i64,
}

impl SegmentKey {
    pub(crate) fn read(
        vault: &Vault,
        segment: &SegmentFile,
        name: SegmentName,
    ) -> Result<Self, SpoolError> {
        let header = segment.read(0, SEGMENT_HEADER_BYTES)?.unwrap_or_default();
        let mut content = format::content(&header, SEGMENT_MAGIC, &segment.path)?;
        if content.get_u64_le() != name.first_seq {
            return Err(segment.damaged(0, "its name does not match its header"));
        }
        let created_micros = content.get_i64_le();
        Ok(Self { cipher: vault.segment_cipher(content), created_micros })
    }

    pub(crate) fn open_frame(&self, header: &FrameHeader, sealed: Vec<u8>) -> Option<Bytes> {
        let associated = FrameHeader::associated_data(header.fields, header.sealed_bytes);
        self.cipher.open(header.nonce, &associated, sealed).map(Bytes::from)
    }
}
