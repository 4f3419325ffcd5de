use std::collections::BTreeMap;
use std::fs;
use std::io::Write;

use forebay_core::{FaultKind, Identity};
use tempfile::TempDir;

use super::*;

mod tables;

/// A folder, and the engine's part: it stores positions, and refuses one that does not rise.
struct Fixture {
    folder: TempDir,
    source: FileSource,
    context: SourceContext,
    watcher: Option<Watcher>,
    now: Instant,
}

impl Fixture {
    fn new() -> Self {
        let folder = TempDir::new().unwrap();
        let source = FileSource::new(folder.path());
        Self {
            folder,
            source,
            context: SourceContext::new("c"),
            watcher: None,
            now: Instant::now(),
        }
    }

    fn with_limits(max_message_bytes: usize, max_whole_bytes: usize) -> Self {
        let mut fixture = Self::new();
        fixture.source.max_whole_bytes = max_whole_bytes;
        fixture.context.max_message_bytes = max_message_bytes;
        fixture
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::write(self.path(name), content).unwrap();
    }

    fn append(&self, name: &str, content: &str) {
        let mut file = fs::File::options().append(true).open(self.path(name)).unwrap();
        file.write_all(content.as_bytes()).unwrap();
    }

    fn rename(&self, from: &str, to: &str) {
        fs::rename(self.path(from), self.path(to)).unwrap();
    }

    fn restart(&mut self) {
        self.watcher = None;
    }

    /// Takes up to `most` messages while `span` passes. A defect is shown as `!reason`.
    fn take(&mut self, most: usize, span: Duration) -> Vec<String> {
        let watcher =
            self.watcher.get_or_insert_with(|| Watcher::new(&self.source, &self.context).unwrap());
        let (mut taken, until) = (Vec::new(), self.now + span);
        while self.now <= until && taken.len() < most {
            match watcher.step(self.now).unwrap() {
                Step::Read(read) => {
                    for incoming in read.into_iter().take(most - taken.len()) {
                        taken.push(store(&mut self.context.positions, incoming));
                    }
                }
                Step::Ended(ended) => {
                    self.context.positions.retain(|name, _| !ended.contains(name))
                }
                Step::Settling | Step::Idle(_) => self.now += Duration::from_millis(100),
            }
        }
        taken
    }

    fn drain(&mut self) -> Vec<String> {
        self.take(usize::MAX, Duration::from_secs(3))
    }

    /// Drains with a restart after every message.
    fn drain_with_crashes(&mut self) -> Vec<String> {
        std::iter::from_fn(|| {
            self.restart();
            self.take(1, Duration::from_secs(3)).pop()
        })
        .collect()
    }
}

fn store(positions: &mut BTreeMap<String, u64>, incoming: Incoming) -> String {
    let Identity::Position { stream, position } = incoming.identity else { panic!("no position") };
    assert!(positions.insert(stream.to_string(), position) < Some(position), "a duplicate");
    match incoming.defect {
        Some(defect) => format!("!{defect}"),
        None => String::from_utf8_lossy(&incoming.message.body.unwrap()).into_owned(),
    }
}

fn messages_of(name: &str, content: impl AsRef<[u8]>, max_message_bytes: usize) -> Vec<String> {
    messages_within(name, content, max_message_bytes, MAX_WHOLE_BYTES)
}

/// What one file gives, which must be the same with and without crashes.
fn messages_within(
    name: &str,
    content: impl AsRef<[u8]>,
    max_message_bytes: usize,
    max_whole_bytes: usize,
) -> Vec<String> {
    let [mut calm, mut crashing] =
        [(); 2].map(|()| Fixture::with_limits(max_message_bytes, max_whole_bytes));
    calm.write(name, &content);
    crashing.write(name, &content);
    let messages = calm.drain();
    assert_eq!(crashing.drain_with_crashes(), messages);
    messages
}

fn utf16(text: &str, to_bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
    text.encode_utf16().flat_map(to_bytes).collect()
}

const NONE: [&str; 0] = [];

#[test]
fn lines_are_the_same_however_the_file_was_saved() {
    // U+0A0D and U+010A hold the bytes of CR and LF in UTF-16.
    let lines = [r#"{"a":"é😀"}"#, "{\"b\":\"\u{0A0D}\u{010A}\"}", &"7".repeat(3000)];
    let marked = format!("\u{FEFF}{}\r\n", lines.join("\r\n"));
    for content in [
        (lines.join("\n") + "\n").into_bytes(),
        lines.join("\r").into_bytes(),
        format!("\n{}\n\n", lines.join("\n \t\n\n\u{FEFF}")).into_bytes(),
        marked.clone().into_bytes(),
        utf16(&marked, u16::to_le_bytes),
        utf16(&marked, u16::to_be_bytes),
    ] {
        assert_eq!(messages_of("a.JSONL", content, 1 << 20), lines);
    }
}

#[test]
fn utf16_with_no_mark_is_cut_only_if_its_encoding_is_given() {
    let content = utf16("12\n3\n", u16::to_le_bytes);
    assert_eq!(messages_of("a.jsonl", &content, 100), ["1\x002\0\n\x003\0\n\0"]);
    assert_eq!(bodies_in("utf-16le", "a.jsonl", &content), [&b"12"[..], b"3"]);
}

/// The bodies of a file that is over the size limit, read in this encoding.
fn bodies_in(label: &str, name: &str, content: &[u8]) -> Vec<bytes::Bytes> {
    let mut fixture = Fixture::with_limits(8, MAX_WHOLE_BYTES);
    fixture.write(name, content);
    let encoding = forebay_core::text::encoding_for(Some(label)).unwrap();
    fixture.source = fixture.source.with_encoding(encoding, false);
    let messages = fixture.source.sample(&fixture.context, usize::MAX).unwrap();
    messages.into_iter().map(|it| it.message.body.unwrap()).collect()
}

#[test]
fn a_trail_byte_is_never_taken_for_punctuation() {
    // Each string has a character whose second byte is a backslash or a quote.
    for (label, element) in [
        ("shift_jis", &b"\"\x83\x5D\x95\x5C\""[..]),
        ("big5", b"\"\xB3\x5C\""),
        ("gbk", b"\"\x81\x5C\""),
        ("iso-2022-jp", b"\"\x1B$B\x24\x22\x1B(B\""),
    ] {
        // Reads of 64 bytes end at every place in an element.
        for padding in 0..element.len() {
            let elements = [element; 20].join(&b',');
            let content = [b"[", " ".repeat(padding).as_bytes(), &elements, b"]"].concat();
            assert_eq!(bodies_in(label, "a.json", &content), [element; 20], "{label}");
        }
    }
}

#[test]
fn a_line_position_keeps_its_golden_value() {
    let mut fixture = Fixture::new();
    fixture.write("a.jsonl", "12345678\n");
    fixture.drain();
    let checksum = u64::from(crc32fast::hash(b"12345678\n") >> 12);
    assert_eq!(fixture.context.positions.into_values().collect::<Vec<_>>(), [9 << 20 | checksum]);
}

#[test]
fn a_line_that_is_not_in_the_files_encoding_costs_only_itself() {
    let mut content = utf16("\u{FEFF}1\n", u16::to_le_bytes);
    content.extend([0x00, 0xD8, b'\n', 0, b'2', 0]);
    let messages = messages_of("a.jsonl", content, 100);
    assert!(messages[1].starts_with("!a.jsonl: the line at byte 6 is not UTF-16"), "{messages:?}");
    assert_eq!([&messages[0], &messages[2]], ["1", "2"]);
}

#[test]
fn a_pretty_printed_document_among_lines_is_one_dead_letter() {
    let content = "{\r\n  \"a\": [\r\n    1\r\n  ]\r\n}\r\n{\n{\"b\":2}\n";
    let messages = messages_of("a.jsonl", content, 100);
    assert!(messages[0].starts_with("!a.jsonl: the JSON at byte 0 is pretty-printed"));
    assert_eq!(messages[1..], ["{", "{\"b\":2}"]);
}

#[test]
fn a_line_element_or_file_over_the_limit_is_given_whole() {
    let long = "9".repeat(70_000);
    assert_eq!(messages_of("a.jsonl", format!("1\n{long}\n2\n"), 20), ["1", &long, "2"]);
    assert_eq!(messages_of("a.json", format!("[1,{long},2]"), 20), ["1", &long, "2"]);
    assert_eq!(messages_within("a.xml", &long, 20, long.len()), [&*long]);
    assert_eq!(messages_within("a.jsonl", &long, long.len(), 20), [&*long]);
}

#[test]
fn a_line_too_large_to_hold_is_a_dead_letter_and_the_next_one_flows() {
    let messages = messages_within("a.ndjson", format!("1\n{}\n2\n", "x".repeat(5000)), 1024, 4999);
    assert!(messages[1].contains("byte 2 has 5000 bytes, more than the size limit of 1KiB"));
    assert_eq!([&messages[0], &messages[2]], ["1", "2"]);
}

#[test]
fn an_appended_file_goes_on_also_after_a_restart() {
    let mut fixture = Fixture::new();
    fixture.write("a.jsonl", "1\n2\n");
    assert_eq!(fixture.drain(), ["1", "2"]);
    fixture.append("a.jsonl", "3\n");
    assert_eq!(fixture.drain(), ["3"]);
    fixture.restart();
    fixture.append("a.jsonl", "3\n");
    assert_eq!(fixture.drain(), ["3"]);
}

#[test]
fn nothing_unfinished_is_taken_until_it_has_been_unchanged_for_a_second() {
    let (mut fixture, moment) = (Fixture::new(), Duration::from_millis(600));
    fixture.write("a.jsonl", "1\n{\"a\":");
    fixture.write("b.json", "[1,");
    assert_eq!(fixture.take(9, moment), ["1"]);
    fixture.append("a.jsonl", "2}");
    fixture.append("b.json", "2]");
    assert_eq!(fixture.take(9, moment), NONE);
    assert_eq!(fixture.drain(), ["{\"a\":2}", "[1,2]"]);
}

#[test]
fn a_file_that_keeps_changing_does_not_hold_back_the_next() {
    let mut fixture = Fixture::new();
    fixture.write("a.json", "");
    fixture.write("b.json", "b");
    let mut taken = Vec::new();
    for _ in 0..6 {
        fixture.append("a.json", " ");
        taken.extend(fixture.take(9, Duration::from_millis(300)));
    }
    assert_eq!(taken, ["b"]);
}

#[test]
fn a_folder_is_read_in_name_order_without_hidden_and_temporary_files() {
    let mut fixture = Fixture::new();
    for name in ["c.xml", "b.jsonl", ".hidden", "a.json", "d.json.tmp"] {
        fixture.write(name, name);
    }
    fs::create_dir(fixture.path("inner")).unwrap();
    assert_eq!(fixture.drain_with_crashes(), ["a.json", "b.jsonl", "c.xml"]);
    fixture.rename("d.json.tmp", "0.json");
    assert_eq!(fixture.drain(), ["d.json.tmp"]);
}

#[test]
fn a_replaced_or_rewritten_file_is_new() {
    for (name, restarts) in [("a.jsonl", false), ("a.jsonl", true), ("a", false), ("a", true)] {
        let mut fixture = Fixture::new();
        let mut whole_content_is_taken = |content: &str, in_place: bool| {
            if restarts {
                fixture.restart();
            }
            fixture.write(if in_place { name } else { "new.tmp" }, content);
            if !in_place {
                fixture.rename("new.tmp", name);
            }
            assert_eq!(fixture.drain().join("\n").trim(), content.trim(), "{name}");
            assert_eq!(fixture.context.positions.len(), 1, "the old position is dropped");
        };
        whole_content_is_taken("same\nold\n", true);
        whole_content_is_taken("same\nlonger\n", true);
        whole_content_is_taken("same\n", true);
        whole_content_is_taken("same\n", false);
    }
}

#[test]
fn a_renamed_file_is_not_read_again() {
    let mut fixture = Fixture::new();
    fixture.write("a.jsonl", "1\n2\n");
    fixture.write("b.json", "b");
    fixture.drain();
    fixture.restart();
    fixture.append("a.jsonl", "3\n4\n");
    fixture.rename("a.jsonl", "a.jsonl.1");
    fixture.rename("b.json", "b.done");
    assert_eq!(fixture.drain(), ["3", "4"]);
}

#[test]
fn the_last_lines_of_a_rotated_or_deleted_file_come_before_its_successors() {
    let mut fixture = Fixture::new();
    fixture.source = FileSource::new(fixture.path("a.jsonl"));
    fixture.write("a.jsonl", "1\n");
    assert_eq!(fixture.drain(), ["1"]);
    fixture.append("a.jsonl", "2\n");
    fs::remove_file(fixture.path("a.jsonl")).unwrap();
    fixture.write("a.jsonl", "3\n");
    assert_eq!(fixture.drain(), ["2", "3"]);
    assert_eq!(fixture.context.positions.len(), 1);
}

#[test]
fn a_file_that_was_rotated_during_a_stop_is_read_to_its_end_first() {
    let whole = &["2", "3", "4"][..];
    for (rotated, expected) in
        [("a.jsonl.1", whole), ("a-2026-03-01.jsonl", whole), ("a-eu.jsonl", &["4"])]
    {
        let mut fixture = Fixture::new();
        fixture.source = FileSource::new(fixture.path("a.jsonl"));
        fixture.write("a.jsonl", "1\n");
        fixture.write("a.jsonl.2", "never read\n");
        assert_eq!(fixture.drain(), ["1"]);
        fixture.restart();
        fixture.append("a.jsonl", "2\n3\n");
        fixture.rename("a.jsonl", rotated);
        fixture.write("a.jsonl", "4\n");
        assert_eq!(fixture.drain_with_crashes(), expected, "{rotated}");
        assert_eq!(fixture.context.positions.len(), 1);
    }
}

#[test]
fn a_folder_that_is_empty_for_a_while_is_not_read_again() {
    let mut fixture = Fixture::new();
    fixture.write("a.json", "a");
    fixture.drain();
    fixture.rename("a.json", ".away");
    fixture.drain();
    fixture.restart();
    fixture.drain();
    fixture.rename(".away", "a.json");
    assert_eq!(fixture.drain(), NONE);
}

#[test]
fn a_json_array_over_the_limit_is_split_by_element() {
    let long = format!("\"{}\"", "x".repeat(80));
    let elements = [r#"{"a":"],\"\\","b":[1,{}]}"#, &long, "null", "\"é\""];
    let content = format!("\u{FEFF} [\r\n  {},\n [1, 2]\n]\n", elements.join(",\r\n  "));
    let expected = [&elements[..], &["[1, 2]"]].concat();
    assert_eq!(messages_of("a.json", &content, 100), expected);
    assert_eq!(messages_of("a.json", utf16(&content, u16::to_be_bytes), 200), expected);
    assert_eq!(messages_of("a.json", &content, 1000), [content]);
}

/// A container of Avro strings, with a block for each of `blocks`.
fn container(blocks: &[(u8, &str)]) -> String {
    const SYNC: &str = "0123456789abcdef";
    let mut text = format!("Obj\x01\x02\x16avro.schema\x10\"string\"\0{SYNC}");
    for (count, records) in blocks {
        let [count, size] = [*count, records.len() as u8].map(|it| char::from(it * 2));
        text += &format!("{count}{size}{records}{SYNC}");
    }
    text
}

#[test]
fn an_avro_container_over_the_limit_is_split_by_record_and_a_bad_block_costs_only_itself() {
    let blocks = [(2, "\x02a\x04bb"), (0, ""), (2, "\x02c\x7Ed"), (1, "\x02e")];
    let mut messages = messages_of("a.avro", container(&blocks) + "\x02\x20cut", 100);
    assert!(messages.remove(5).contains("cut short"), "{messages:?}");
    assert!(messages.remove(3).contains("records before the damage (1)"));
    assert_eq!(messages, ["\x02a", "\x04bb", "\x02c", "\x02e"].map(|it| container(&[(1, it)])));
}

#[test]
fn what_cannot_be_split_is_a_dead_letter_that_says_why() {
    let long = "9".repeat(40);
    for (content, before, reason) in [
        (format!("<a>{long}</a>"), 0, "the file has 47 bytes, more than the size limit of 20B"),
        (format!("[1,{long}]"), 1, "element at byte 3 has 40 bytes"),
        (format!("[1,2,\"{long}"), 2, "ends inside its JSON array, in the element at byte 5"),
        (format!("[1] {long}"), 1, "more after the JSON array, at byte 4"),
    ] {
        let messages = messages_within("a.json", content, 20, 30);
        assert_eq!(messages.len(), before + 1, "{messages:?}");
        assert!(messages[before].contains(reason), "{messages:?}");
    }
}

#[tokio::test]
async fn a_missing_path_and_a_newer_stream_name_halt() {
    let mut fixture = Fixture::new();
    let missing = FileSource::new(fixture.path("nowhere")).test().await.unwrap_err();
    assert_eq!((missing.kind, missing.cause), (FaultKind::Halt, Some(Cause::Name)));
    fixture.context.positions.insert("file2:anything".into(), 1);
    let newer = fixture.source.open(fixture.context).await.err().unwrap();
    assert!(newer.message.contains("upgrade Forebay"), "{newer}");
}

#[tokio::test]
async fn peek_gives_the_first_messages_and_a_delivery_keeps_to_its_room() {
    let fixture = Fixture::new();
    fixture.write("a.jsonl", "1\n2\n3\n4\n5");
    let source = &fixture.source;
    assert_eq!(source.peek(2).await.unwrap(), [Message::new("1"), Message::new("2")]);
    assert_eq!(source.peek(9).await.unwrap().len(), 5);
    let mut receiver = source.open(fixture.context.clone()).await.unwrap();
    for (messages, bytes, expected) in [(1, 99, 1), (9, 2, 2), (9, 99, 1)] {
        let delivery = receiver.receive(Room { messages, bytes }).await.unwrap();
        assert_eq!(delivery.messages.len(), expected);
    }
}
