//! Text files as editors really save them, and paths as people really write them.

use std::path::Path;

use forebay_core::{settings::SettingError, text::decode_file};

/// Decodes a file, and ends every line with `\n`. The error completes a sentence that starts with
/// the file's name.
pub fn decode(bytes: &[u8]) -> Result<String, String> {
    let text = decode_file(bytes)?;
    Ok(text.trim_start_matches('\u{FEFF}').replace("\r\n", "\n").replace('\r', "\n"))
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

/// Refuses a path that would silently name another place than the one meant.
pub fn local_path(text: &str) -> Result<&Path, SettingError> {
    let has_drive = matches!(text.as_bytes(), [b'A'..=b'Z' | b'a'..=b'z', b':', b'/', ..]);
    let (problem, remedy) = if text.is_empty() {
        ("the path is empty", "name a file or a folder")
    } else if has_drive || text.contains(|it: char| it == '\\' || it.is_control()) {
        ("this looks like a Windows path", "write it with / between folders, and no drive letter")
    } else if text.starts_with("~/")
        || text.starts_with('$')
        || text.contains("/$")
        || text.contains("${")
    {
        ("`~` and variables are not expanded in a path", "write the folder in full")
    } else if text.trim() != text {
        ("the path starts or ends with a space", "remove the space")
    } else {
        return Ok(Path::new(text));
    };
    Err(SettingError::new(problem).help(remedy))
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
        let (little, big) = (wide(&marked, u16::to_le_bytes), wide(&marked, u16::to_be_bytes));
        for bytes in [text.into(), marked.into(), little, big] {
            assert_eq!(decode(&bytes).unwrap(), "a = \"Köln\"\nb = 1\n");
        }
    }

    #[test]
    fn a_legacy_encoding_is_refused_with_its_line() {
        assert!(decode(b"a = 1\nb = \"K\xF6ln\"").unwrap_err().contains("line 2"));
    }

    #[test]
    fn paths_that_would_mislead_are_refused() {
        for path in [
            "C:/data",
            "lake\\orders",
            "lake\new",
            "~/lake",
            "$HOME/lake",
            "lake/${ENV}",
            "lake/$ENV",
            " lake",
            "",
        ] {
            assert!(local_path(path).is_err(), "{path}");
        }
        assert!(local_path("../my lake/12:00").is_ok());
    }
}
