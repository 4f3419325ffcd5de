//! Container files: a header with the schema, then blocks of records, each compressed by itself.

use std::io::Read;

use forebay_core::{Rejection, memory};

use super::binary::Skipper;
use super::cursor::{Cursor, Malformed, write_length};
use super::plan::{Plan, Reading};
use super::schema;
use crate::limits::{CHUNK_BYTES, fits};

pub const MAGIC: &[u8] = b"Obj\x01";
/// For a block, both as it is stored and decompressed. Writers make them of about 64 KiB.
pub const MAX_BLOCK_BYTES: usize = 64 << 20;
const SYNC_BYTES: usize = 16;

type Sync = [u8; SYNC_BYTES];

pub struct Header<'a> {
    pub schema: &'a [u8],
    pub blocks: Blocks,
}

impl<'a> Header<'a> {
    pub fn read(cursor: &mut Cursor<'a>) -> Result<Self, Rejection> {
        let (mut schema, mut codec) = (None, &b"null"[..]);
        let mut read = || -> Result<Sync, Malformed> {
            cursor.take(MAGIC.len())?;
            cursor.items(|cursor| {
                match (cursor.bytes()?, cursor.bytes()?) {
                    (b"avro.schema", value) => schema = Some(value),
                    (b"avro.codec", value) => codec = value,
                    _ => {}
                }
                Ok::<_, Malformed>(())
            })?;
            cursor.array()
        };
        let damaged =
            |why| Rejection::new(format!("the Avro container's header is damaged: {why}"));
        let sync = read().map_err(|malformed| damaged(*malformed.0))?;
        let schema = schema.ok_or_else(|| damaged("it has no schema"))?;
        Ok(Self { schema, blocks: Blocks { codec: Codec::named(codec)?, sync } })
    }

    pub fn plan(&self, reading: &Reading) -> Result<Plan, Rejection> {
        schema::read_json(self.schema).and_then(|it| Plan::new(vec![it], reading)).map_err(|why| {
            Rejection::new(format!("the schema in the Avro container cannot be used: {why}"))
        })
    }
}

#[derive(Clone, Copy)]
pub struct Blocks {
    codec: Codec,
    sync: Sync,
}

impl Blocks {
    /// The next block's count of records, and their bytes, which may be put in `buffer`.
    pub fn read<'a: 'b, 'b>(
        &self,
        cursor: &mut Cursor<'a>,
        buffer: &'b mut Vec<u8>,
    ) -> Result<(usize, &'b [u8]), Rejection> {
        let mut read = || Ok((cursor.length()?, cursor.bytes()?, cursor.array()?));
        let (count, stored, sync): (_, _, Sync) = read().map_err(|Malformed(why)| {
            Rejection::new(format!("the Avro container is cut short or damaged: {why}"))
        })?;
        if sync != self.sync {
            return Err(Rejection::new(
                "the Avro container is damaged: a block has no sync marker",
            ));
        }
        Ok((count, self.codec.decompress(stored, buffer)?))
    }
}

#[derive(Clone, Copy)]
enum Codec {
    Null,
    Deflate,
    Snappy,
    Zstandard,
    Bzip2,
    Xz,
}

impl Codec {
    fn named(name: &[u8]) -> Result<Self, Rejection> {
        Ok(match name {
            b"null" => Self::Null,
            b"deflate" => Self::Deflate,
            b"snappy" => Self::Snappy,
            b"zstandard" => Self::Zstandard,
            b"bzip2" => Self::Bzip2,
            b"xz" => Self::Xz,
            _ => {
                return Err(Rejection::new(format!(
                    "the Avro codec `{}` is not a standard one; write the container with null, \
                     deflate, snappy, zstandard, bzip2 or xz",
                    name[..name.len().min(40)].escape_ascii()
                )));
            }
        })
    }

    fn decompress<'a>(self, stored: &'a [u8], out: &'a mut Vec<u8>) -> Result<&'a [u8], Rejection> {
        const XZ_MEMORY_BYTES: u64 = 128 << 20;
        out.clear();
        let mut drain = |mut reader: Box<dyn Read + 'a>| {
            (&mut reader).take(CHUNK_BYTES as u64 + 1).read_to_end(out)?;
            if out.len() > CHUNK_BYTES && memory::may_be_large() {
                reader.take((MAX_BLOCK_BYTES - CHUNK_BYTES) as u64).read_to_end(out)?;
            }
            Ok(out.len())
        };
        let size_bytes = match self {
            Self::Null => return Ok(stored),
            Self::Deflate => drain(Box::new(flate2::bufread::DeflateDecoder::new(stored))),
            Self::Bzip2 => drain(Box::new(bzip2::bufread::MultiBzDecoder::new(stored))),
            Self::Zstandard => {
                zstd::Decoder::with_buffer(stored).and_then(|it| drain(Box::new(it)))
            }
            Self::Xz => liblzma::stream::Stream::new_stream_decoder(XZ_MEMORY_BYTES, 0)
                .map_err(std::io::Error::other)
                .and_then(|it| {
                    drain(Box::new(liblzma::bufread::XzDecoder::new_stream(stored, it)))
                }),
            Self::Snappy => unsnap(stored, out),
        };
        match size_bytes {
            Ok(size_bytes) if fits(size_bytes, MAX_BLOCK_BYTES) => Ok(out),
            Ok(_) => Err(Rejection::new(
                "a block of the Avro container decompresses to more than 64 MiB; write it with a \
                 smaller sync interval",
            )),
            Err(error) => Err(Rejection::new(format!(
                "a block of the Avro container is damaged and does not decompress: {error}"
            ))),
        }
    }
}

/// Gives the decompressed size, and does nothing more if that is over the limit.
fn unsnap(stored: &[u8], out: &mut Vec<u8>) -> std::io::Result<usize> {
    /// Snappy's longest copy, of 64 bytes, takes 3.
    const MAX_RATIO: usize = 22;
    let (compressed, checksum) =
        stored.split_last_chunk().ok_or(std::io::ErrorKind::UnexpectedEof)?;
    let size_bytes = snap::raw::decompress_len(compressed)?;
    if fits(size_bytes, MAX_BLOCK_BYTES) {
        out.resize(size_bytes.min(compressed.len() * MAX_RATIO), 0);
        snap::raw::Decoder::new().decompress(compressed, out)?;
        if crc32fast::hash(out) != u32::from_be_bytes(*checksum) {
            return Err(std::io::Error::other("its checksum is wrong"));
        }
    }
    Ok(size_bytes)
}

/// Makes a container of each record of a large one, for the `file:` source.
pub struct Splitter {
    plan: Plan,
    blocks: Blocks,
    /// The header for a single record: the same schema, with no codec.
    new_header: Vec<u8>,
    /// Where the first block starts.
    pub header_bytes: usize,
}

/// A block's records, and how many of them have been taken.
pub struct OpenBlock {
    bytes: Vec<u8>,
    taken_bytes: usize,
    records_left: usize,
    values_left: usize,
}

impl Splitter {
    /// Enough of a file's start to hold any header that can be used.
    pub const HEAD_BYTES: usize = 5 << 20;
    /// Enough of a block's start for [`block_bytes`](Self::block_bytes).
    pub const BLOCK_HEAD_BYTES: usize = 20;
    const MAX_VALUES_PER_BYTE: usize = 32;

    pub fn is_container(head: &[u8]) -> bool {
        head.starts_with(MAGIC)
    }

    pub fn new(head: &[u8]) -> Result<Self, Rejection> {
        let mut cursor = Cursor::new(head);
        let header = Header::read(&mut cursor)?;
        let mut new_header = [MAGIC, b"\x02\x16avro.schema"].concat();
        write_length(header.schema.len(), &mut new_header);
        new_header.extend([header.schema, &[0], &header.blocks.sync].concat());
        let header_bytes = head.len() - cursor.rest.len();
        Ok(Self {
            plan: header.plan(&Reading::default())?,
            blocks: header.blocks,
            new_header,
            header_bytes,
        })
    }

    /// The whole size of the block that starts with these bytes.
    pub fn block_bytes(head: &[u8]) -> Result<usize, Rejection> {
        let mut cursor = Cursor::new(head);
        match cursor.length().and_then(|_| cursor.length()) {
            Ok(stored @ ..=MAX_BLOCK_BYTES) => {
                Ok(head.len() - cursor.rest.len() + stored + SYNC_BYTES)
            }
            _ => Err(Rejection::new("a block of the Avro container is damaged, or over 64 MiB")),
        }
    }

    /// Whether these bytes end as a block does, so that another can follow.
    pub fn ends_in_sync(&self, block: &[u8]) -> bool {
        block.ends_with(&self.blocks.sync)
    }

    pub fn open(&self, block: &[u8]) -> Result<OpenBlock, Rejection> {
        let mut buffer = Vec::new();
        let (records_left, bytes) = self.blocks.read(&mut Cursor::new(block), &mut buffer)?;
        let values_left = (bytes.len() + 128) * Self::MAX_VALUES_PER_BYTE;
        Ok(OpenBlock { bytes: bytes.to_vec(), taken_bytes: 0, records_left, values_left })
    }

    /// The block's next record, as a container of its own.
    pub fn next(&self, block: &mut OpenBlock) -> Result<Option<Vec<u8>>, Rejection> {
        let unread = &block.bytes[block.taken_bytes..];
        let mut cursor = Cursor::new(unread);
        if block.records_left == 0 {
            return check_block_is_used_up(&cursor).map(|()| None);
        }
        let mut skipper = Skipper { plan: &self.plan, values_left: block.values_left };
        skipper.skip(self.plan.root, 0, &mut cursor)?;
        let record = &unread[..unread.len() - cursor.rest.len()];
        block.taken_bytes += record.len();
        (block.records_left, block.values_left) = (block.records_left - 1, skipper.values_left);

        let mut container = Vec::with_capacity(self.new_header.len() + record.len() + 32);
        container.extend(&self.new_header);
        write_length(1, &mut container);
        write_length(record.len(), &mut container);
        container.extend(record);
        container.extend(self.blocks.sync);
        Ok(Some(container))
    }
}

pub fn check_block_is_used_up(cursor: &Cursor) -> Result<(), Rejection> {
    match cursor.rest.len() {
        0 => Ok(()),
        left => Err(Rejection::new(format!(
            "the Avro container is damaged: bytes are left over ({left}) after a block's records"
        ))),
    }
}
