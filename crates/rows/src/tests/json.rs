use serde_json::json;

use crate::testing::{decode, spec};

#[test]
fn a_document_gives_the_same_rows_however_it_was_saved() {
    let clean = r#"[{"a":"Köln 😀","n":1},{"a":"b","n":2}]"#;
    let pretty = "\r\n[\r\n\t{ \"\\u0061\" : \"K\\u00f6ln \\ud83d\\ude00\" , \"n\" : 1 } ,\r\n{\"a\":\"b\",\"n\":2}\r\n]\r\n\r\n";
    let lines = "{\"a\":\"Köln 😀\",\"n\":1}\r\n\r\n{\"a\":\"b\",\"n\":2}";
    let expected = decode(&spec(""), &[clean]).lines;
    assert_eq!(expected.len(), 2);
    for text in
        [clean, pretty, lines].into_iter().flat_map(|it| [it.to_owned(), format!("\u{FEFF}{it}")])
    {
        let encodings: [(&str, Vec<u8>); 3] = [
            ("utf-8", text.clone().into()),
            ("utf-16le", text.encode_utf16().flat_map(u16::to_le_bytes).collect()),
            ("utf-16be", text.encode_utf16().flat_map(u16::to_be_bytes).collect()),
        ];
        for (label, body) in encodings {
            let is_marked = text.starts_with('\u{FEFF}');
            let keys = if is_marked { String::new() } else { format!("encoding = '{label}'") };
            assert_eq!(decode(&spec(&keys), &[&body]).lines, expected, "{body:?}");
        }
    }
}

#[test]
fn a_body_that_is_not_json_is_rejected_with_its_cause_and_place() {
    let deep = "[".repeat(100_000);
    let cases: &[(&[u8], &str, u64)] = &[
        (b"", "the body is empty", 0),
        (b"{\"a\":", "cut short where a value should follow", 5),
        (b"{\"a\":\"x", "a closing quote", 7),
        (
            b"\xEF\xBB\xBF{\n\"a\":1,}",
            "line 2, column 7: expected a key in double quotes, found '}'; remove the comma",
            11,
        ),
        (b"{\"a\":1},{}", "expected the end of the document", 7),
        (b"{\"a\":007}", "needless 0", 5),
        (b"{\"a\":1.}", "expected a digit", 7),
        (b"{\"a\":NaN}", "no NaN", 5),
        (b"{\"a\":nul}", "expected a value", 5),
        (b"{\"a\":\"x\ny\"}", "raw line break", 7),
        (b"{\"a\":\"C:\\x\"}", "no known escape", 8),
        (b"{\"a\":\"\\ud83d!\"}", "half of a surrogate pair", 6),
        (b"{\"a\":\"\\ude00\"}", "half of a surrogate pair", 6),
        (b"{\"a\":\"caf\xE9\"}", "byte 9 is 0xE9", 9),
        (b"\xFF\xFE\"\0\x3D\xD8\"\0", "UTF-16", 4),
        (b"\xFF\xFE[\0x\0", "expected a value", 4),
        (b"{\0}\0", "encoding = \"utf-16le\"", 1),
        (b"\0[\0\"\0\xE9\0\"\0]", "encoding = \"utf-16be\"", 5),
        (b"\xFF\xFE\0\x001\0\0\0", "UTF-32", 0),
        (b"\0\0\0\0\x07\x02", "a schema registry's framing", 0),
        (b"<a/>", "format = \"xml\"", 0),
        (deep.as_bytes(), "deeper than 128", 128),
    ];
    // A schema that skips the value has to notice all the same.
    for keys in ["", "schema.columns = [{ name = 'z', type = 'int' }]"] {
        for (body, cause, offset) in cases {
            let decoded = decode(&spec(keys), &[*body, b"{\"z\":1}"]);
            let [(0, rejection)] = &decoded.outcome.rejections[..] else { panic!("{cause}") };
            assert!(rejection.reason.contains(cause), "{rejection}");
            assert_eq!(
                (rejection.byte_offset, decoded.rows.len()),
                (Some(*offset), 1),
                "{rejection}"
            );
        }
    }
}

#[test]
fn bad_and_empty_messages_do_not_hold_up_a_good_one() {
    let mut bodies = ["", r#"{"a":"#, "[]"].repeat(11);
    bodies.push(r#"{"a":1}"#);
    let decoded = decode(&spec(""), &bodies);
    assert_eq!((decoded.reasons().len(), &decoded.rows[0]["a"]), (22, &json!(1)));

    let no_rows = decode(&spec(""), &["[]"]);
    assert_eq!((no_rows.starts, no_rows.reasons().len(), no_rows.outcome.state), (0, 0, None));
}

#[test]
fn a_message_past_a_limit_is_rejected_and_the_next_one_flows() {
    let many = format!("[{}0]", "0,".repeat(1_000_000));
    let decoded = decode(&spec(""), &[&many, "1"]);
    assert!(decoded.reasons()[0].contains("more than 1000000 rows"));
    assert_eq!(decoded.rows.len(), 1);

    let repeated = format!(r#"{{"big":"{}","l":[{}0]}}"#, "x".repeat(1 << 20), "0,".repeat(300));
    let decoded = decode(&spec("rows = '$.l'"), &[&repeated, r#"{"l":[1]}"#]);
    assert!(decoded.reasons()[0].contains("more than 256MiB"));
    assert_eq!(decoded.lines, [r#"{"value":1,"_rescued":null}"#]);
}

#[test]
fn a_datacontract_string_gives_the_same_row_once_unwrapped() {
    let json = format!(r#"{{"a":"{}"}}"#, "ü".repeat(200));
    let wrap = |record: &[u8], text: &[u8], end: &[u8]| {
        let opening = b"@\x06string\x083http://schemas.microsoft.com/2003/10/Serialization/";
        [opening, record, &(text.len() as u16).to_le_bytes(), text, end].concat()
    };
    let utf16: Vec<u8> = json.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let bodies = [
        wrap(b"\x9B", json.as_bytes(), b""),
        wrap(b"\x9A", json.as_bytes(), b"\x01"),
        wrap(b"\xB9", &utf16, b""),
        json.clone().into(),
        wrap(b"\x9A", json.as_bytes(), b""),
    ];
    let unwrapped = decode(&spec("unwrap = 'datacontract'"), &bodies);
    assert_eq!(unwrapped.lines, vec![decode(&spec(""), &[&json]).lines[0].clone(); 4]);
    let western = decode(&spec("unwrap = 'datacontract'\nencoding = 'latin1'"), &bodies[..3]);
    assert_eq!(western.lines, unwrapped.lines[..3]);
    assert!(unwrapped.reasons()[0].contains("wrapper is damaged"));
    assert!(decode(&spec(""), &bodies[..1]).reasons()[0].contains("unwrap = \"datacontract\""));
}
