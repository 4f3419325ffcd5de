//! Text files as editors really save them.

#[derive(Clone, Copy)]
pub enum Encoding {
    Utf8,
    Utf16Le,
    Utf16Be,
    Utf32,
}

impl Encoding {
    /// What a byte-order mark at the start of `bytes` says, and the bytes after it.
    pub fn of_mark(bytes: &[u8]) -> Option<(Self, &[u8])> {
        match bytes {
            [0xEF, 0xBB, 0xBF, rest @ ..] => Some((Self::Utf8, rest)),
            [0xFF, 0xFE, 0, 0, rest @ ..] | [0, 0, 0xFE, 0xFF, rest @ ..] => {
                Some((Self::Utf32, rest))
            }
            [0xFF, 0xFE, rest @ ..] => Some((Self::Utf16Le, rest)),
            [0xFE, 0xFF, rest @ ..] => Some((Self::Utf16Be, rest)),
            _ => None,
        }
    }
}

/// Decodes UTF-8 or UTF-16, with or without a byte-order mark, and ends every line with `\n`.
/// The error completes a sentence that starts with the file's name.
pub fn decode(bytes: &[u8]) -> Result<String, String> {
    let encoding = match (Encoding::of_mark(bytes), bytes) {
        (Some((marked, _)), _) => marked,
        (None, [1..=255, 0, ..]) => Encoding::Utf16Le,
        (None, [0, 1..=255, ..]) => Encoding::Utf16Be,
        (None, _) => Encoding::Utf8,
    };
    let text = match encoding {
        Encoding::Utf32 => return Err("is saved as UTF-32; save it as UTF-8".into()),
        Encoding::Utf16Le => utf16(bytes, u16::from_le_bytes)?,
        Encoding::Utf16Be => utf16(bytes, u16::from_be_bytes)?,
        Encoding::Utf8 => String::from_utf8(bytes.to_vec()).map_err(|error| {
            let valid = &bytes[..error.utf8_error().valid_up_to()];
            let line = 1 + valid.iter().filter(|byte| **byte == b'\n').count();
            format!("has a character on line {line} that is not UTF-8; save the file as UTF-8")
        })?,
    };
    Ok(text.trim_start_matches('\u{FEFF}').replace("\r\n", "\n").replace('\r', "\n"))
}

fn utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Result<String, String> {
    let (pairs, rest) = bytes.as_chunks();
    let text = char::decode_utf16(pairs.iter().copied().map(unit)).collect::<Result<String, _>>();
    text.ok().filter(|_| rest.is_empty()).ok_or("is damaged UTF-16; save it as UTF-8".into())
}

/// The remedy for a line that is not TOML, when an editor or a habit is the likely cause.
pub fn syntax_remedy(line: &str, complaint: &str) -> Option<String> {
    let is_hidden = |it: &char| {
        let is_zero_width = matches!(it, '\u{200B}'..='\u{200F}' | '\u{2060}' | '\u{FEFF}');
        is_zero_width || (it.is_whitespace() || it.is_control()) && !matches!(it, ' ' | '\t')
    };
    Some(if line.contains(['“', '”', '„', '‘', '’', '«', '»']) {
        "this line has curly quotes; replace them with straight ones (\")".into()
    } else if let Some(hidden) = line.chars().find(is_hidden) {
        format!("this line has the invisible character U+{:04X}; type it again", u32::from(hidden))
    } else if line.contains('\\') {
        "a backslash starts an escape; write paths with /, and other text in single quotes".into()
    } else if complaint.contains("duplicate") {
        "remove or rename one of the two".into()
    } else if complaint.contains("string") || complaint.contains("number") {
        "put text, sizes and durations between two straight quotes, as in ttl = \"10s\"".into()
    } else if !line.contains('=') && !line.trim_start().starts_with('[') {
        "write `key = value`, or start a comment with #".into()
    } else {
        return None;
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_usual_encoding_and_line_end_reads_the_same() {
        let text = "a = \"Köln\"\r\nb = 1\r";
        let marked = format!("\u{FEFF}{text}");
        let wide = |text: &str, unit: fn(u16) -> [u8; 2]| -> Vec<u8> {
            text.encode_utf16().flat_map(unit).collect()
        };
        for text in [text, &marked] {
            for bytes in [text.into(), wide(text, u16::to_le_bytes), wide(text, u16::to_be_bytes)] {
                assert_eq!(decode(&bytes).unwrap(), "a = \"Köln\"\nb = 1\n");
            }
        }
    }

    #[test]
    fn a_legacy_encoding_is_refused_with_its_line() {
        assert!(decode(b"a = 1\nb = \"K\xF6ln\"").unwrap_err().contains("line 2"));
    }
}
