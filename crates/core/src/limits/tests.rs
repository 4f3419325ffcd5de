use super::*;
use crate::value::tests::one_of_each_type;

fn is_plain_text(bytes: &[u8]) -> bool {
    !bytes.is_empty() && str::from_utf8(bytes).is_ok_and(|text| !text.contains(char::is_control))
}

/// The strictest of each rule that a real broker has.
fn strict() -> Limits {
    Limits {
        takes_body: is_plain_text,
        empty_body: EmptyBody::Refused,
        tombstones: false,
        takes_key: |_| false,
        max_headers: 10,
        max_header_value_bytes: 200,
        repeated_headers: false,
        takes_header_name: |name| !name.is_empty() && !name.starts_with("AWS."),
        takes_header_value: |it| matches!(it, Value::Text(text) if is_plain_text(text.as_bytes())),
        ..Limits::new("Strict", 10_000)
    }
}

/// Repeats and order, but no types.
fn untyped() -> Limits {
    Limits {
        empty_body: EmptyBody::NeedsHeader,
        takes_header_value: |value| matches!(value, Value::Text(_) | Value::Null),
        ..Limits::new("Untyped", 100_000)
    }
}

fn adapted(limits: &Limits, mut message: Message) -> Message {
    limits.adapt(&mut message).unwrap();
    message
}

#[test]
fn an_ordinary_message_is_not_touched() {
    let mut message = Message::new("{}").with_header("trace", "1").with_property("partition", 3);
    message.id = Some("m-1".into());
    assert_eq!(adapted(&strict(), message.clone()), message);
}

#[test]
fn a_note_keeps_its_golden_text() {
    let message = Message::new(vec![0xFF])
        .with_key(vec![0xFF, 0])
        .with_header("tries", 3)
        .with_header("tries", "é")
        .with_property("content_type", "a/b");
    let note = concat!(
        r#"{"v":1,"body":"base64","key_base64":"/wA=","types":{"tries":["int32"]},"#,
        r#""headers":[["tries","string","\u00e9"]],"properties":[["content_type","string","a/b"]]}"#
    );
    let mut sent = Message::new("/w==").with_header("tries", "3").with_header(note::HEADER, note);
    assert_eq!(adapted(&strict(), message.clone()), sent);
    restore(&mut sent);
    assert_eq!(sent, message);
}

fn random_message(random: &mut fastrand::Rng) -> Message {
    let blobs = [None, Some(&b""[..]), Some(b"-"), Some(b"text"), Some(b"\xFF\0"), Some(b"\x01")];
    let names = ["a", "b", "c", "", "AWS.x", "forebay-encoding", "forebay-encoding-2", "😀"];
    let mut values = one_of_each_type();
    values.extend([r#"{"v":1,"key":"k"}"#.into(), "".into(), "x".repeat(300).into()]);
    let mut blob = || random.choice(blobs).unwrap().map(Bytes::from_static);
    let mut message = Message { body: blob(), key: blob(), ..Message::default() };
    for at in 0..random.usize(..14) {
        let name = random.choice(names).filter(|_| random.bool());
        let name = name.map_or_else(|| format!("h{at}"), str::to_owned);
        message = message.with_header(name, random.choice(&values).unwrap().clone());
    }
    if random.bool() { message.with_property("reply_to", "q") } else { message }
}

#[test]
fn whatever_is_adapted_fits_and_is_restored_exactly() {
    let mut random = fastrand::Rng::with_seed(28);
    let mut restored = 0;
    for limits in [strict(), untyped()].iter().cycle().take(4000) {
        let mut original = random_message(&mut random);
        let mut sent = original.clone();
        if limits.adapt(&mut sent).is_err() {
            assert_eq!(sent, original);
            continue;
        }
        let mut disguised = sent.clone();
        for header in &mut disguised.headers {
            header.name = header.name.replace(note::HEADER, "note");
        }
        assert!(limits.fits(&disguised), "{sent:?}");
        if !limits.repeated_headers {
            random.shuffle(&mut sent.headers);
        }
        restore(&mut sent);
        for message in [&mut sent, &mut original] {
            message.headers.sort_by(|a, b| a.name.cmp(&b.name));
        }
        assert_eq!(sent, original);
        restored += 1;
    }
    assert!(restored > 3900, "{restored}");
}

#[test]
fn a_rejection_names_the_limit_and_the_header() {
    let reason = |limits: Limits, mut message| limits.adapt(&mut message).unwrap_err().reason;
    let long_header = || Message::new("x").with_header("stack", "y".repeat(3000));
    let too_many = reason(strict(), long_header());
    assert!(too_many.starts_with("Strict takes at most 10 headers of 200 bytes"), "{too_many}");
    assert!(too_many.contains("`stack`"), "{too_many}");

    let block = reason(Limits { max_header_block_bytes: Some(99), ..untyped() }, long_header());
    assert!(block.starts_with("the header block is 3005 bytes, and Untyped takes at most 99"));

    let grown = reason(strict(), Message::new(vec![0xFF; 9000]));
    assert!(grown.contains("once encoded, and Strict takes at most 10000"), "{grown}");
}

#[test]
fn the_size_limit_is_exact() {
    assert!(strict().adapt(&mut Message::new("x".repeat(10_000))).is_ok());
    assert!(strict().adapt(&mut Message::new("x".repeat(10_001))).is_err());
}

#[test]
fn a_damaged_or_newer_note_leaves_the_message_as_it_came() {
    let notes = [
        r#"{"v":2,"key":"k"}"#,
        r#"{"v":1,"key":"k","body":"base64"}"#,
        r#"{"v":1,"body":"null"}"#,
        r#"{"v":1,"types":{"a":["int32"]}}"#,
        r#"{"v":1"#,
    ];
    for text in notes {
        let came =
            Message::new("not base64!").with_header("a", "x").with_header(note::HEADER, text);
        let mut message = came.clone();
        restore(&mut message);
        assert_eq!(adapted(&strict(), message), came);
    }
}

#[test]
fn a_header_that_reads_as_a_note_is_not_applied_at_the_other_end() {
    let message = Message::new("").with_header(note::HEADER, r#"{"v":1,"body":"null"}"#);
    let mut sent = adapted(&untyped(), message.clone());
    restore(&mut sent);
    assert_eq!(sent, message);
}
