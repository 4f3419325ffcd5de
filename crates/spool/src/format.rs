//! What all stored files share: a preamble with their kind and version, and checksums that need
//! no key, so that damage is never taken for a wrong key.

use std::path::Path;

use crate::SpoolError;

const VERSION: u16 = 1;
pub(crate) const PREAMBLE_BYTES: usize = 8;
const CHECKSUM_BYTES: usize = 4;

/// The version stands twice, once inverted, so that a flipped bit cannot pass for a newer one.
pub(crate) fn preamble(magic: &[u8; 4]) -> Vec<u8> {
    [&magic[..], &VERSION.to_le_bytes(), &(!VERSION).to_le_bytes()].concat()
}

pub(crate) fn push_checksum(bytes: &mut Vec<u8>) {
    bytes.extend(crc32fast::hash(bytes).to_le_bytes());
}

/// What precedes the checksum, if the checksum holds.
pub(crate) fn checksummed(bytes: &[u8]) -> Option<&[u8]> {
    let (content, checksum) = bytes.split_last_chunk::<CHECKSUM_BYTES>()?;
    (crc32fast::hash(content) == u32::from_le_bytes(*checksum)).then_some(content)
}

/// What stands between a file's preamble and its checksum.
pub(crate) fn content<'a>(
    bytes: &'a [u8],
    magic: &[u8; 4],
    path: &Path,
) -> Result<&'a [u8], SpoolError> {
    if let Some([a, b, c, d, low, high, not_low, not_high]) = bytes.first_chunk().copied() {
        let found = u16::from_le_bytes([low, high]);
        let intact = [a, b, c, d] == *magic && found == !u16::from_le_bytes([not_low, not_high]);
        if intact && found > VERSION {
            return Err(SpoolError::NewerVersion { path: path.to_owned(), found });
        }
    }
    checksummed(bytes)
        .and_then(|bytes| bytes.strip_prefix(&preamble(magic)[..]))
        .ok_or_else(|| SpoolError::damaged(path, 0, "its checksum does not match"))
}
