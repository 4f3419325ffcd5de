//! A file that is one message, unless it is over the size limit and can be split.

use std::io;

use forebay_rows::avro::Splitter;

use super::array::{opens_array, read_elements};
use super::container::Container;
use super::text::FileEncoding;
use super::{Piece, Snapshot};

pub struct Document {
    position: u64,
    container: Option<Container>,
}

impl Document {
    /// The position of a piece that is known to be the file's last.
    pub const END: u64 = u64::MAX;

    pub fn after(position: u64) -> Self {
        Self { position, container: None }
    }

    pub fn is_exhausted(&self) -> bool {
        self.position == Self::END
    }

    /// The next pieces; there may be none although more will follow.
    pub fn read(&mut self, snapshot: &Snapshot) -> io::Result<Vec<Piece>> {
        if self.is_exhausted() {
            return Ok(Vec::new());
        }
        if let Some(container) = &mut self.container {
            let pieces = container.read(snapshot)?;
            if container.is_exhausted(snapshot) {
                self.position = Self::END;
            }
            return Ok(pieces);
        }
        // A file that was begun in pieces goes on in pieces, also under a higher limit.
        let last = if self.position == 0 && snapshot.size_bytes <= snapshot.max_message_bytes as u64
        {
            Self::whole(snapshot)?
        } else if let Some(first) = opens_array(snapshot)? {
            let (pieces, position) = read_elements(snapshot, self.position.max(first))?;
            self.position = position;
            return Ok(pieces);
        } else if self.position > 0 && FileEncoding::of(snapshot)?.cannot_be_cut {
            // Given whole, it would repeat the elements that were taken under another encoding.
            return Err(io::Error::other("it was begun as UTF-16 or UTF-32; set `encoding`"));
        } else if Splitter::is_container(&snapshot.read_up_to(0, 4)?) {
            match Container::after(snapshot, self.position)? {
                Ok(container) => {
                    self.container = Some(container);
                    return Ok(Vec::new());
                }
                Err(dead_letter) => dead_letter,
            }
        } else if snapshot.size_bytes <= snapshot.max_whole_bytes as u64 {
            Self::whole(snapshot)?
        } else {
            snapshot.too_large("the file", 0, snapshot.size_bytes, Self::END)?
        };
        self.position = Self::END;
        Ok(vec![last])
    }

    fn whole(snapshot: &Snapshot) -> io::Result<Piece> {
        let body = snapshot.read_up_to(0, snapshot.max_whole_bytes)?;
        Ok(Piece::new(body, Self::END))
    }
}
