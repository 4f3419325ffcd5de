//! The wire format: numbered fields whose values are numbers or bytes.

use forebay_core::Rejection;
use prost::encoding::{WireType, decode_key, decode_varint};
use prost_reflect::Kind;

#[derive(Clone, Copy)]
pub(super) enum Raw<'a> {
    Varint(u64),
    Fixed32(u32),
    Fixed64(u64),
    Bytes(&'a [u8]),
    Group(&'a [u8]),
}

impl Raw<'_> {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Varint(_) => "a varint",
            Self::Fixed32(_) => "a 32-bit value",
            Self::Fixed64(_) => "a 64-bit value",
            Self::Bytes(_) => "bytes",
            Self::Group(_) => "a group",
        }
    }
}

#[cold]
fn cut_short() -> Rejection {
    Rejection::new("it ends in the middle of a field")
}

#[inline]
pub(super) fn field<'a>(input: &mut &'a [u8]) -> Result<(u32, Raw<'a>), Rejection> {
    let (number, wire_type) = key(input)?;
    let raw = if wire_type == WireType::StartGroup {
        group(input, number)?
    } else {
        value(input, wire_type)?
    };
    Ok((number, raw))
}

#[inline]
fn key(input: &mut &[u8]) -> Result<(u32, WireType), Rejection> {
    decode_key(input).map_err(|_| Rejection::new("a field has no valid number and type"))
}

#[inline]
pub(super) fn value<'a>(input: &mut &'a [u8], wire_type: WireType) -> Result<Raw<'a>, Rejection> {
    fn fixed<const N: usize>(input: &mut &[u8]) -> Option<[u8; N]> {
        input.split_off(..N)?.try_into().ok()
    }
    let raw = match wire_type {
        WireType::Varint => decode_varint(input).ok().map(Raw::Varint),
        WireType::ThirtyTwoBit => fixed(input).map(u32::from_le_bytes).map(Raw::Fixed32),
        WireType::SixtyFourBit => fixed(input).map(u64::from_le_bytes).map(Raw::Fixed64),
        WireType::LengthDelimited => {
            let length = decode_varint(input).ok().and_then(|it| usize::try_from(it).ok());
            length.and_then(|length| input.split_off(..length)).map(Raw::Bytes)
        }
        WireType::StartGroup | WireType::EndGroup => return Err(stray_group_end()),
    };
    raw.ok_or_else(cut_short)
}

fn stray_group_end() -> Rejection {
    Rejection::new("a group ends that has not begun")
}

#[cold]
fn group<'a>(input: &mut &'a [u8], number: u32) -> Result<Raw<'a>, Rejection> {
    let (start, mut depth) = (*input, 0_usize);
    loop {
        let inside = &start[..start.len() - input.len()];
        match key(input)? {
            (_, WireType::StartGroup) => depth += 1,
            (_, WireType::EndGroup) if depth > 0 => depth -= 1,
            (own, WireType::EndGroup) if own == number => return Ok(Raw::Group(inside)),
            (_, wire_type) => _ = value(input, wire_type)?,
        }
    }
}

/// How the items of a packed list of this kind are written.
pub(super) fn packed_type(kind: &Kind) -> Option<WireType> {
    match kind {
        Kind::String | Kind::Bytes | Kind::Message(_) => None,
        Kind::Float | Kind::Fixed32 | Kind::Sfixed32 => Some(WireType::ThirtyTwoBit),
        Kind::Double | Kind::Fixed64 | Kind::Sfixed64 => Some(WireType::SixtyFourBit),
        _ => Some(WireType::Varint),
    }
}
