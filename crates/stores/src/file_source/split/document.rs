//! A file that is one message, unless it is over the size limit and can be split.

use std::io;

use forebay_rows::avro::Splitter;

use super::array::{opens_array, read_elements};
use super::container::Container;
use super::{Piece, View};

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
    pub fn read(&mut self, view: &View) -> io::Result<Vec<Piece>> {
        if self.is_exhausted() {
            return Ok(Vec::new());
        }
        if let Some(container) = &mut self.container {
            let pieces = container.read(view)?;
            if container.is_exhausted(view) {
                self.position = Self::END;
            }
            return Ok(pieces);
        }
        // A file that was begun in pieces goes on in pieces, also under a higher limit.
        let last = if self.position == 0 && view.size_bytes <= view.max_message_bytes as u64 {
            Self::whole(view)?
        } else if let Some(first) = opens_array(view)? {
            let (pieces, position) = read_elements(view, self.position.max(first))?;
            self.position = position;
            return Ok(pieces);
        } else if Splitter::is_container(&view.read_up_to(0, 4)?) {
            match Container::after(view, self.position)? {
                Ok(container) => {
                    self.container = Some(container);
                    return Ok(Vec::new());
                }
                Err(dead_letter) => dead_letter,
            }
        } else if view.size_bytes <= view.max_whole_bytes as u64 {
            Self::whole(view)?
        } else {
            view.too_large("the file", 0, view.size_bytes, Self::END)?
        };
        self.position = Self::END;
        Ok(vec![last])
    }

    fn whole(view: &View) -> io::Result<Piece> {
        let body = view.read_up_to(0, view.max_whole_bytes)?;
        Ok(Piece { body, position: Self::END, defect: None })
    }
}
