//! Reads RFC 8259 JSON in place. Nothing is allocated for a value: a string is borrowed from the
//! body unless it has escapes, and a short number is converted while it is scanned.

use forebay_core::Rejection;

use crate::limits::{MAX_DEPTH, too_deep};
use crate::reader::{
    KeyKind, Kind, KnownKey, Read, ReadPosition, Reader, Scalar, Stop, each_field, each_item,
};
use crate::text::BodyText;

pub(crate) struct JsonReader<'a> {
    source: &'a BodyText<'a>,
    text: &'a str,
    at: usize,
    depth: u32,
    unescaped: &'a mut String,
}

impl<'a> JsonReader<'a> {
    pub(crate) fn new(source: &'a BodyText<'a>, unescaped: &'a mut String) -> Self {
        Self { source, text: &source.text, at: 0, depth: 0, unescaped }
    }

    /// After a document: whether another follows, on a later line or as `{` after `}` does.
    #[inline]
    pub(crate) fn more_documents(&mut self) -> Read<bool> {
        let end = self.at;
        self.token();
        if self.at == self.text.len() {
            return Ok(false);
        }
        let is_joined =
            self.text[..end].ends_with(['}', ']']) && matches!(self.byte(), b'{' | b'[');
        if is_joined || self.text[end..self.at].contains(['\n', '\r']) {
            return Ok(true);
        }
        Err(self.expected("the end of the document"))
    }

    /// After what must be the only document.
    pub(crate) fn finish(&mut self) -> Read {
        self.token();
        if self.at == self.text.len() {
            Ok(())
        } else {
            Err(self.expected("the end of the document"))
        }
    }

    /// Zero at the end of the text; a real zero is an error wherever it stands.
    #[inline(always)]
    fn byte(&self) -> u8 {
        self.text.as_bytes().get(self.at).copied().unwrap_or(0)
    }

    /// Passes white space, and gives the byte after it.
    #[inline(always)]
    fn token(&mut self) -> u8 {
        loop {
            let byte = self.byte();
            if byte > b' ' || !matches!(byte, b' ' | b'\n' | b'\r' | b'\t') {
                return byte;
            }
            self.at += 1;
        }
    }

    #[inline(always)]
    fn more(&mut self, closer: u8, expected: &str) -> Read<bool> {
        let token = self.token();
        if token == b',' {
            self.at += 1;
            return Ok(true);
        }
        if token != closer {
            return Err(self.expected(expected));
        }
        self.at += 1;
        self.depth -= 1;
        Ok(false)
    }

    #[inline(always)]
    fn word(&mut self, word: &str, value: Scalar<'static>) -> Read<Scalar<'static>> {
        if !self.text.as_bytes()[self.at..].starts_with(word.as_bytes()) {
            return Err(self.expected("a value"));
        }
        self.at += word.len();
        Ok(value)
    }

    /// Adds the next digits to `value`, and says how many there were.
    #[inline(always)]
    fn digits(&mut self, value: &mut i64) -> usize {
        let start = self.at;
        while let digit @ 0..=9 = self.byte().wrapping_sub(b'0') {
            *value = value.wrapping_mul(10).wrapping_add(i64::from(digit));
            self.at += 1;
        }
        self.at - start
    }

    #[inline(always)]
    fn number(&mut self) -> Read<Scalar<'a>> {
        let start = self.at;
        let negative = self.byte() == b'-';
        self.at += usize::from(negative);
        let (first, mut value, mut scale) = (self.byte(), 0, 0);
        let whole = self.digits(&mut value);
        if whole == 0 || (first == b'0' && whole > 1) {
            self.at -= whole;
            return Err(match whole {
                0 => self.expected("a value"),
                _ => self.invalid("a number starts with a needless 0; quote it if it is a code"),
            });
        }
        if self.byte() == b'.' {
            self.at += 1;
            scale = self.digits(&mut value);
            if scale == 0 {
                return Err(self.expected("a digit"));
            }
        }
        if self.byte() | 0x20 == b'e' {
            self.at += 1;
            self.at += usize::from(matches!(self.byte(), b'+' | b'-'));
            if self.digits(&mut 0) == 0 {
                return Err(self.expected("a digit"));
            }
        } else if whole + scale <= 18 && !(negative && value == 0) {
            let value = if negative { -value } else { value };
            return Ok(match scale {
                0 => Scalar::Long(value),
                _ => Scalar::Decimal { unscaled: value.into(), scale: scale as u8 },
            });
        }
        Ok(Scalar::Number(&self.text[start..self.at]))
    }

    /// Moves to the next quote, backslash or control character, eight bytes at a time.
    #[inline(always)]
    fn pass_plain_text(&mut self) {
        const ONES: u64 = u64::MAX / 255;
        let below = |word: u64, limit: u8| word.wrapping_sub(ONES * u64::from(limit)) & !word;
        let bytes = self.text.as_bytes();
        let mut at = self.at;
        while let Some(word) = bytes.get(at..).and_then(<[u8]>::first_chunk) {
            let word = u64::from_le_bytes(*word);
            // Flipping bit 1 turns the quote into 0x20 and keeps control characters below it.
            let special = below(word ^ (ONES * 2), 0x21) | below(word ^ (ONES * 0x5C), 1);
            let special = special & (ONES * 0x80);
            if special != 0 {
                self.at = at + special.trailing_zeros() as usize / 8;
                return;
            }
            at += 8;
        }
        self.at = at;
        while !matches!(self.byte(), b'"' | b'\\' | 0..0x20) {
            self.at += 1;
        }
    }

    /// Reads a string. `None` means that it had escapes, and is in `unescaped`.
    #[inline(always)]
    fn string(&mut self) -> Read<Option<&'a str>> {
        self.at += 1;
        let start = self.at;
        self.pass_plain_text();
        if self.byte() != b'"' {
            return self.unescape(start).map(|()| None);
        }
        // Unlike a range with two ends, this is inlined.
        let text = self.text.split_at(self.at).0.split_at(start).1;
        self.at += 1;
        Ok(Some(text))
    }

    #[inline(never)]
    fn unescape(&mut self, mut start: usize) -> Read {
        self.unescaped.clear();
        loop {
            self.unescaped.push_str(&self.text[start..self.at]);
            match self.byte() {
                b'"' => {
                    self.at += 1;
                    return Ok(());
                }
                b'\\' => {
                    let escaped = self.escape()?;
                    self.unescaped.push(escaped);
                }
                _ if self.at == self.text.len() => return Err(self.expected("a closing quote")),
                _ => {
                    return Err(self.invalid(
                        "a string has a raw line break or control character, which must be escaped",
                    ));
                }
            }
            start = self.at;
            self.pass_plain_text();
        }
    }

    fn escape(&mut self) -> Read<char> {
        let escaped = match self.text.as_bytes().get(self.at + 1) {
            Some(byte @ (b'"' | b'\\' | b'/')) => char::from(*byte),
            Some(b'b') => '\u{8}',
            Some(b'f') => '\u{C}',
            Some(b'n') => '\n',
            Some(b'r') => '\r',
            Some(b't') => '\t',
            Some(b'u') => return self.unicode_escape(),
            _ => return Err(self.invalid("a backslash starts no known escape; write it twice")),
        };
        self.at += 2;
        Ok(escaped)
    }

    fn unicode_escape(&mut self) -> Read<char> {
        let unit_at = |at: usize| {
            let mut digits = self.text.get(at..at + 6)?.strip_prefix("\\u")?.chars();
            digits.try_fold(0, |unit: u16, digit| Some(unit << 4 | digit.to_digit(16)? as u16))
        };
        let unit = unit_at(self.at).ok_or_else(|| self.invalid("\\u lacks its four hex digits"))?;
        let escaped = char::from_u32(unit.into())
            .or_else(|| char::decode_utf16([unit, unit_at(self.at + 6)?]).next()?.ok());
        let escaped = escaped.ok_or_else(|| {
            self.invalid("a string has half of a surrogate pair, as when an emoji is cut in two")
        })?;
        self.at += 6 * escaped.len_utf16();
        Ok(escaped)
    }

    #[cold]
    fn expected(&self, what: &str) -> Stop {
        let start = self.text.trim_start();
        if start.is_empty() {
            let reason = "the body is empty, which is not JSON; keep such messages with \
                          `mode = \"message\"`";
            return Rejection::new(reason).at_byte(0).into();
        }
        let rest = &self.text[self.text.floor_char_boundary(self.at)..];
        let Some(found) = rest.chars().next() else {
            return self.invalid(&format!("it is cut short where {what} should follow"));
        };
        let hint = match found {
            '<' if start.starts_with('<') => "; for XML, set `format = \"xml\"`",
            '\'' => "; JSON strings take double quotes",
            '/' | '#' => "; JSON has no comments",
            '}' | ']' if self.text[..self.at].trim_end().ends_with(',') => {
                "; remove the comma before it"
            }
            _ if rest.starts_with("NaN") || rest.starts_with("Infinity") => {
                "; JSON has no NaN or Infinity, so send null or a string"
            }
            _ => "",
        };
        self.invalid(&format!("expected {what}, found {found:?}{hint}"))
    }

    #[cold]
    fn invalid(&self, problem: &str) -> Stop {
        let before = &self.text[..self.text.floor_char_boundary(self.at)];
        let line = 1 + before.matches('\n').count();
        let column = 1 + before.chars().rev().take_while(|it| *it != '\n').count();
        let problem = self.source.encoding_hint().unwrap_or_else(|| problem.to_owned());
        if self.source.is_inner() {
            let reason = format!("the text is not JSON at line {line}, column {column}: {problem}");
            return Rejection::new(reason).into();
        }
        let is_binary = self.text.starts_with(|it: char| it.is_control() && !it.is_whitespace());
        let hint = if is_binary { "; if it is Protobuf or Avro, set `format`" } else { "" };
        Rejection::new(format!(
            "the body is not JSON at line {line}, column {column}: {problem}{hint}"
        ))
        .at_byte(self.source.body_offset(self.at))
        .into()
    }
}

impl Reader for JsonReader<'_> {
    #[inline(always)]
    fn place(&self) -> ReadPosition {
        ReadPosition { at: self.at, depth: self.depth }
    }

    fn seek(&mut self, place: ReadPosition) {
        (self.at, self.depth) = (place.at, place.depth);
    }

    fn byte_offset(&self, place: ReadPosition) -> Option<usize> {
        (!self.source.is_inner()).then(|| self.source.body_offset(place.at))
    }

    #[inline(always)]
    fn peek(&mut self) -> Read<Kind> {
        Ok(match self.token() {
            b'{' => Kind::Object,
            b'[' => Kind::Array,
            b'n' => Kind::Null,
            _ => Kind::Scalar,
        })
    }

    #[inline(always)]
    fn scalar(&mut self) -> Read<Scalar<'_>> {
        match self.byte() {
            b'"' => Ok(Scalar::Text(self.string()?.unwrap_or(self.unescaped))),
            b't' => self.word("true", Scalar::Bool(true)),
            b'f' => self.word("false", Scalar::Bool(false)),
            b'n' => self.word("null", Scalar::Null),
            _ => self.number(),
        }
    }

    #[inline(always)]
    fn open(&mut self) -> Read<bool> {
        if self.depth == MAX_DEPTH {
            return Err(self
                .byte_offset(self.place())
                .into_iter()
                .fold(too_deep(), Rejection::at_byte)
                .into());
        }
        // In ASCII, each closing bracket is two after its opening one.
        let closer = self.byte() + 2;
        self.at += 1;
        if self.token() == closer {
            self.at += 1;
            return Ok(false);
        }
        self.depth += 1;
        Ok(true)
    }

    #[inline(always)]
    fn more_fields(&mut self) -> Read<bool> {
        let more = self.more(b'}', "`,` or `}`")?;
        if more {
            self.token();
        }
        Ok(more)
    }

    #[inline(always)]
    fn more_items(&mut self) -> Read<bool> {
        self.more(b']', "`,` or `]`")
    }

    #[inline(always)]
    fn take_key(&mut self, expected: &KnownKey) -> bool {
        let rest = &self.text.as_bytes()[self.at..];
        let found = match rest.first_chunk() {
            Some(head) if expected.json.len() <= 16 => {
                u128::from_le_bytes(*head) & expected.head_mask == expected.head
            }
            _ => rest.starts_with(&expected.json),
        };
        if found {
            self.at += expected.json.len();
        }
        found
    }

    #[inline]
    fn key(&mut self) -> Read<(&str, KeyKind)> {
        if self.byte() != b'"' {
            return Err(self.expected("a key in double quotes"));
        }
        let key = self.string()?;
        if self.token() != b':' {
            return Err(self.expected("`:`"));
        }
        self.at += 1;
        Ok((key.unwrap_or(self.unescaped), KeyKind::Plain))
    }

    fn skip(&mut self) -> Read {
        match self.peek()? {
            Kind::Null | Kind::Scalar => self.scalar().map(drop),
            Kind::Object => each_field(self, |reader| {
                reader.key()?;
                reader.skip()
            }),
            Kind::Array => each_item(self, |reader, _| reader.skip()),
        }
    }

    fn copy_json(&mut self, out: &mut Vec<u8>) -> Read {
        let start = self.at;
        self.skip()?;
        let (mut in_string, mut escaped) = (false, false);
        out.extend(self.text.as_bytes()[start..self.at].iter().filter(|byte| {
            in_string ^= **byte == b'"' && !escaped;
            escaped = **byte == b'\\' && !escaped;
            in_string || **byte > b' '
        }));
        Ok(())
    }
}
