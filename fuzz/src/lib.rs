//! What the formats' targets share. Every input is both a message and a file.
//!
//! A finding is a panic, a hang, too much memory, or a broken promise of the file splitter.

// Compiled in place, which spares this build the stores' dependencies.
#[expect(unused_imports, reason = "it exports more than the targets use")]
#[path = "../../crates/stores/src/file_source/split/mod.rs"]
mod split;

use std::io;

use bytes::Bytes;
use forebay_core::settings::Settings;
use forebay_core::text::encoding_for;
use forebay_rows::{RowSpec, Schemas};
use serde_json::{Value, json};

use self::split::{Content, Document, LinesRead, Piece, Snapshot, Writer, read_lines, read_rows};

/// One for each of these consumers, which are in payload mode. Files are looked for in `seeds`.
pub fn specs(format: &str, consumers: impl IntoIterator<Item = Value>) -> Vec<RowSpec> {
    let spec = |mut table: Value| {
        (table["mode"], table["format"]) = (json!("payload"), json!(format));
        let mut settings = Settings::from_json(table);
        settings.base_dir = concat!(env!("CARGO_MANIFEST_DIR"), "/seeds").into();
        RowSpec::parse(&settings, &Schemas::default(), "file:in").expect("a valid consumer")
    };
    consumers.into_iter().map(spec).collect()
}

pub fn decode(specs: &[RowSpec], body: &[u8]) {
    specs.iter().for_each(|spec| forebay_rows::fuzz::decode(spec, body));
}

impl Content for Bytes {
    fn read_exactly(&self, offset: u64, length: usize) -> io::Result<Bytes> {
        // It panics on a read past the end, which only a file that shrank may cause.
        Ok(self.slice(offset as usize..offset as usize + length))
    }
}

fn snapshot(content: &Bytes, read_bytes: usize) -> Snapshot<'_> {
    let size = content.len();
    Snapshot {
        content,
        name: "file",
        size_bytes: size as u64,
        is_settled: true,
        max_message_bytes: size / 2,
        max_whole_bytes: size - size / 4,
        keeps_brackets: size.is_multiple_of(2),
        encoding: encoding_for(Some(["utf-8", "shift_jis", "utf-16le"][size % 3])).expect("a label"),
        marks_utf8: size.is_multiple_of(5),
        read_bytes,
    }
}

/// Splits `file` as a tailed file, and as one over the size limit.
pub fn split(file: &[u8]) {
    check_pieces(file, |snapshot, position| tail(position, |at| read_lines(snapshot, at)));
    check_pieces(file, document_from);
}

/// Splits `file` into the rows of a table.
pub fn split_table(spec: &RowSpec, file: &[u8]) {
    let dialect = spec.csv_dialect().expect("the format is CSV");
    check_pieces(file, |snapshot, position| {
        let (size, mut table) = (file.len() + 64, None);
        let snapshot = Snapshot { max_message_bytes: size, max_whole_bytes: size, ..*snapshot };
        tail(position, |at| read_rows(&snapshot, &dialect, (&mut table, Writer::Gone), at))
    });
}

/// Positions must rise, and neither the size of reads nor a restart may change the pieces.
fn check_pieces(file: &[u8], read_from: impl Fn(&Snapshot, u64) -> Vec<Piece>) {
    let content = Bytes::copy_from_slice(file);
    let pieces = read_from(&snapshot(&content, 1 << 20), 0);
    assert!(pieces.is_sorted_by(|a, b| a.position < b.position));
    let done = pieces.len() / 2;
    let position = done.checked_sub(1).map_or(0, |last| pieces[last].position);
    assert_eq!(read_from(&snapshot(&content, 32), position), pieces[done..]);
}

fn tail(mut position: u64, mut read: impl FnMut(u64) -> io::Result<LinesRead>) -> Vec<Piece> {
    let mut pieces = Vec::new();
    loop {
        match read(position).expect("memory can be read") {
            LinesRead::Read(more, next) => {
                assert!(next > position);
                position = next;
                pieces.extend(more);
            }
            LinesRead::Exhausted => return pieces,
            _ => panic!("a settled file was not read to its end"),
        }
    }
}

fn document_from(snapshot: &Snapshot, position: u64) -> Vec<Piece> {
    let (mut document, mut pieces) = (Document::after(position), Vec::new());
    while !document.is_exhausted() {
        pieces.extend(document.read(snapshot).expect("memory can be read"));
    }
    pieces
}
