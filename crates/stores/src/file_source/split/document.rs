//! A file that is one message, unless it is over the size limit.

use std::io;

use super::array::{opens_array, read_elements};
use super::{Piece, View};

pub struct Document {
    position: u64,
}

impl Document {
    /// The position of a piece that is known to be the file's last.
    pub const END: u64 = u64::MAX;

    pub fn after(position: u64) -> Self {
        Self { position }
    }

    pub fn is_exhausted(&self) -> bool {
        self.position == Self::END
    }

    /// The next pieces; there may be none although more will follow.
    pub fn read(&mut self, view: &View) -> io::Result<Vec<Piece>> {
        let size_bytes = view.size_bytes;
        let (pieces, position) = if self.is_exhausted() {
            (Vec::new(), Self::END)
        // A file that was begun in pieces goes on in pieces, also under a higher limit.
        } else if self.position == 0 && size_bytes <= view.max_message_bytes as u64 {
            let body = view.read_up_to(0, view.max_message_bytes)?;
            (vec![Piece { body, position: Self::END, defect: None }], Self::END)
        } else if let Some(first) = opens_array(view)? {
            read_elements(view, self.position.max(first))?
        } else {
            (vec![view.too_large("the file", 0, size_bytes, Self::END)?], Self::END)
        };
        self.position = position;
        Ok(pieces)
    }
}
