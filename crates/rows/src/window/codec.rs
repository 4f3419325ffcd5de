//! The numbers and byte strings of which keys and stored windows are made.

/// LEB128.
#[inline]
pub(super) fn put_number(out: &mut Vec<u8>, number: impl Into<u128>) {
    let mut number = number.into();
    while number >= 0x80 {
        out.push(number as u8 | 0x80);
        number >>= 7;
    }
    out.push(number as u8);
}

/// Zigzag, so that a small negative number is short too.
#[inline]
pub(super) fn put_signed(out: &mut Vec<u8>, number: impl Into<i128>) {
    let number = number.into();
    put_number(out, ((number << 1) ^ (number >> 127)) as u128);
}

#[inline]
pub(super) fn put_bytes(out: &mut Vec<u8>, bytes: &[u8]) {
    put_number(out, bytes.len() as u64);
    out.extend_from_slice(bytes);
}

/// Each method gives `None` where the bytes are not what it reads.
pub(super) struct Input<'a>(pub(super) &'a [u8]);

impl<'a> Input<'a> {
    pub(super) fn array<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.0.split_off(..N)?.try_into().ok()
    }

    pub(super) fn number<T: TryFrom<u128>>(&mut self) -> Option<T> {
        let mut number = 0;
        for shift in (0..128).step_by(7) {
            let [byte] = self.array()?;
            number |= u128::from(byte & 0x7F) << shift;
            if byte < 0x80 {
                return number.try_into().ok();
            }
        }
        None
    }

    pub(super) fn signed<T: TryFrom<i128>>(&mut self) -> Option<T> {
        let number: u128 = self.number()?;
        ((number >> 1) as i128 ^ -((number & 1) as i128)).try_into().ok()
    }

    pub(super) fn bytes(&mut self) -> Option<&'a [u8]> {
        let length: usize = self.number()?;
        self.0.split_off(..length)
    }
}
