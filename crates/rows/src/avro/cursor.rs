//! The primitives of Avro's binary encoding. No length is trusted before its bytes are there.

use forebay_core::Rejection;

/// What is wrong with the bytes. It is small, since every read returns one.
#[derive(Debug, Clone, Copy)]
pub struct Malformed(pub &'static &'static str);

const ENDS_EARLY: Malformed = Malformed(&"the data ends in the middle of a value");

impl From<Malformed> for Rejection {
    #[cold]
    fn from(malformed: Malformed) -> Self {
        Self::new(*malformed.0)
    }
}

pub struct Cursor<'a> {
    pub rest: &'a [u8],
}

impl<'a> Cursor<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self { rest: bytes }
    }

    #[inline]
    pub fn take(&mut self, length: usize) -> Result<&'a [u8], Malformed> {
        self.rest.split_off(..length).ok_or(ENDS_EARLY)
    }

    #[inline]
    pub fn array<const N: usize>(&mut self) -> Result<[u8; N], Malformed> {
        let (array, rest) = self.rest.split_first_chunk().ok_or(ENDS_EARLY)?;
        self.rest = rest;
        Ok(*array)
    }

    #[inline]
    pub fn long(&mut self) -> Result<i64, Malformed> {
        let mut zigzag = 0u64;
        for shift in (0..u64::BITS).step_by(7) {
            let [byte] = self.array()?;
            if shift == 63 && byte > 1 {
                break;
            }
            zigzag |= u64::from(byte & 0x7F) << shift;
            if byte < 0x80 {
                return Ok((zigzag >> 1) as i64 ^ -((zigzag & 1) as i64));
            }
        }
        Err(Malformed(&"a number has more than 64 bits"))
    }

    #[inline]
    pub fn length(&mut self) -> Result<usize, Malformed> {
        usize::try_from(self.long()?).map_err(|_| Malformed(&"a length or an index is negative"))
    }

    #[inline]
    pub fn bytes(&mut self) -> Result<&'a [u8], Malformed> {
        let length = self.length()?;
        self.take(length)
    }

    #[inline]
    pub fn string(&mut self) -> Result<&'a str, Malformed> {
        simdutf8::basic::from_utf8(self.bytes()?).map_err(|_| Malformed(&"a string is not UTF-8"))
    }

    /// One of an enum's symbols or a union's branches.
    #[inline]
    pub fn choice<'c, T>(&mut self, choices: &'c [T]) -> Result<&'c T, Malformed> {
        choices
            .get(self.length()?)
            .ok_or(Malformed(&"an index is past the end of its enum or union"))
    }

    /// Calls `item` for each item of an array or a map.
    #[inline]
    pub fn items<E: From<Malformed>>(
        &mut self,
        mut item: impl FnMut(&mut Self) -> Result<(), E>,
    ) -> Result<(), E> {
        loop {
            let count = self.long()?;
            if count == 0 {
                return Ok(());
            }
            // A negative count is followed by the block's size, for readers that would skip it.
            if count < 0 {
                self.length()?;
            }
            (0..count.unsigned_abs()).try_for_each(|_| item(self))?;
        }
    }
}

pub fn write_length(length: usize, out: &mut Vec<u8>) {
    let mut zigzag = (length as u64) << 1;
    while zigzag >= 0x80 {
        out.push(zigzag as u8 | 0x80);
        zigzag >>= 7;
    }
    out.push(zigzag as u8);
}
