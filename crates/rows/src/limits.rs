//! The bounds on what one message, or one schema, may cost.

use forebay_core::{Rejection, memory};

/// Objects and arrays inside one another, in a document.
pub(crate) const MAX_DEPTH: u32 = 128;

/// Structs, arrays and maps inside one another, in a column. Parquet readers refuse deep schemas,
/// so inference keeps what lies deeper as `json`.
pub(crate) const MAX_TYPE_DEPTH: usize = 20;

/// Leaf columns of a schema, those inside structs included.
pub(crate) const MAX_COLUMNS: usize = 4000;

/// An object with more keys than this in all, or with more that look like ids, becomes a map.
pub(crate) const MAX_FIELDS: usize = 500;
pub(crate) const MAX_DATA_KEYS: usize = 64;

/// A column with this many values is established, and does not change its kind unaided.
pub(crate) const YOUNG_VALUES: u64 = 10_000;

/// Past this many columns with no value, rows are written without them.
pub(crate) const MAX_EMPTY_COLUMNS: usize = 100;

/// A chunk of rows ends with the message that takes it past this size.
pub(crate) const CHUNK_BYTES: usize = 8 << 20;

/// A longer key is rescued rather than made a column.
pub(crate) const MAX_KEY_BYTES: usize = 255;

pub(crate) const MAX_ROWS_A_MESSAGE: usize = 1_000_000;

/// What one message's rows may take in memory. Repeated parent fields and the nulls of a wide
/// schema can make that far more than its body.
const MAX_DECODED_BYTES: usize = 256 << 20;

pub(crate) fn max_decoded_bytes() -> usize {
    MAX_DECODED_BYTES.min(memory::max_message_bytes())
}

/// The same for a document that is held as tokens.
pub(crate) fn max_tape_bytes() -> usize {
    MAX_DECODED_BYTES.min(memory::max_document_bytes())
}

/// Whether it is `memory_limit` that sets [`max_tape_bytes`].
pub(crate) fn budget_limits_tapes() -> bool {
    memory::max_document_bytes() < MAX_DECODED_BYTES
}

/// Whether a message may go on now that it takes this much. Past a chunk's size it first waits for
/// its lane's turn.
#[inline(always)]
pub(crate) fn fits(size_bytes: usize, limit_bytes: usize) -> bool {
    size_bytes <= limit_bytes && (size_bytes <= CHUNK_BYTES || memory::may_be_large())
}

/// For a document that does not fit `memory_limit` as tokens.
pub(crate) fn document_too_large() -> Rejection {
    Rejection::new(format!("what the message decodes to {}", memory::document_remedy()))
}

/// For one that is over [`max_tape_bytes`].
pub(crate) fn tape_too_large() -> Rejection {
    if budget_limits_tapes() { document_too_large() } else { over_the_ceiling() }
}

pub(crate) fn too_deep() -> Rejection {
    Rejection::new(format!(
        "the document is nested deeper than {MAX_DEPTH} levels; keep it whole with `mode = \"message\"`"
    ))
}

pub(crate) fn too_many_rows() -> Rejection {
    Rejection::new(format!(
        "the message gives more than {MAX_ROWS_A_MESSAGE} rows; send it in smaller parts"
    ))
}

pub(crate) fn too_large() -> Rejection {
    if max_decoded_bytes() < MAX_DECODED_BYTES {
        return Rejection::new(format!("what the message decodes to {}", memory::message_remedy()));
    }
    over_the_ceiling()
}

fn over_the_ceiling() -> Rejection {
    Rejection::new(format!(
        "the message's rows would take more than {}MiB; send it in smaller parts, or declare a \
         schema with fewer columns",
        MAX_DECODED_BYTES >> 20
    ))
}
