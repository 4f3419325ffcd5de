//! Cuts an Avro container into records. Each becomes a container, so it keeps its schema.
//!
//! A position is the offset of a block, followed by how many of its records have been taken.

use std::io;

use forebay_core::Rejection;
use forebay_rows::avro::{OpenBlock, Splitter};

use super::{Document, MAX_PIECES_PER_READ, Piece, Snapshot};

const COUNT_BITS: u32 = 24;
/// The count that stands for all records of a block.
const ALL: u64 = (1 << COUNT_BITS) - 1;

pub struct Container {
    splitter: Splitter,
    block: Option<Block>,
    next_offset: u64,
    /// What comes at or before this position was taken by an earlier run.
    taken: u64,
}

struct Block {
    records: OpenBlock,
    offset: u64,
    count: u64,
}

impl Container {
    /// Gives the file's one dead letter if its header cannot be used.
    pub fn after(snapshot: &Snapshot, position: u64) -> io::Result<Result<Self, Piece>> {
        if snapshot.size_bytes >> (u64::BITS - COUNT_BITS) != 0 {
            return snapshot.too_large("the file", 0, snapshot.size_bytes, Document::END).map(Err);
        }
        match Splitter::new(&snapshot.read_up_to(0, Splitter::HEAD_BYTES)?) {
            Ok(splitter) => {
                let next_offset = (position >> COUNT_BITS).max(splitter.header_bytes as u64);
                Ok(Ok(Self { splitter, block: None, next_offset, taken: position }))
            }
            Err(why) => {
                snapshot.excerpt(0, snapshot.size_bytes, Document::END, &why.reason).map(Err)
            }
        }
    }

    pub fn is_exhausted(&self, snapshot: &Snapshot) -> bool {
        self.block.is_none() && self.next_offset >= snapshot.size_bytes
    }

    pub fn read(&mut self, snapshot: &Snapshot) -> io::Result<Vec<Piece>> {
        let mut pieces = match self.block.take() {
            Some(block) => self.read_records(snapshot, block)?,
            None if self.is_exhausted(snapshot) => Vec::new(),
            None => self.open_block(snapshot)?.into_iter().collect(),
        };
        pieces.retain(|piece| piece.position > self.taken);
        Ok(pieces)
    }

    fn open_block(&mut self, snapshot: &Snapshot) -> io::Result<Option<Piece>> {
        let offset = self.next_offset;
        // If a block does not end where its header says, the rest of the file is skipped.
        self.next_offset = snapshot.size_bytes;
        let head = snapshot.read_up_to(offset, Splitter::BLOCK_HEAD_BYTES)?;
        let opened = match Splitter::block_bytes(&head) {
            Ok(size_bytes) => {
                let block = snapshot.read_up_to(offset, size_bytes)?;
                if self.splitter.ends_in_sync(&block) {
                    self.next_offset = offset + block.len() as u64;
                }
                self.splitter.open(&block)
            }
            Err(why) => Err(why),
        };
        match opened {
            Ok(records) => self.block = Some(Block { records, offset, count: 0 }),
            Err(why) => return self.damaged(snapshot, offset, 0, &why).map(Some),
        }
        Ok(None)
    }

    fn read_records(&mut self, snapshot: &Snapshot, mut block: Block) -> io::Result<Vec<Piece>> {
        let (mut pieces, mut size_bytes) = (Vec::new(), 0);
        while size_bytes < snapshot.read_bytes && pieces.len() < MAX_PIECES_PER_READ {
            let record = match block.count + 1 {
                ALL => Err(Rejection::new("a block has more than 16 million records")),
                _ => self.splitter.next(&mut block.records),
            };
            match record {
                Ok(Some(record)) => {
                    block.count += 1;
                    size_bytes += record.len();
                    let position = block.offset << COUNT_BITS | block.count;
                    pieces.push(Piece::new(record.into(), position));
                }
                Ok(None) => return Ok(pieces),
                Err(why) => {
                    pieces.push(self.damaged(snapshot, block.offset, block.count, &why)?);
                    return Ok(pieces);
                }
            }
        }
        self.block = Some(block);
        Ok(pieces)
    }

    fn damaged(
        &self,
        snapshot: &Snapshot,
        offset: u64,
        read: u64,
        why: &Rejection,
    ) -> io::Result<Piece> {
        let end = self.next_offset;
        let reason = format!(
            "{why}; bytes {offset} to {end} were skipped, but for the records before the damage ({read})"
        );
        snapshot.excerpt(offset, end, offset << COUNT_BITS | ALL, &reason)
    }
}
