//! A file's [originals](forebay_rows::Rows::originals), in its footer. They are a stored format.

use std::io::{self, BufRead, BufReader, Cursor, Lines, Write};

use arrow_array::StringArray;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use parquet::file::metadata::{FileMetaData, KeyValue};

/// It ends in the version. A reader that does not know one loses only how values were spelt.
const KEY: &str = "forebay.originals.1";

/// Lines of a row's number, a tab and its JSON, in zstd and base64.
#[derive(Default)]
pub(crate) struct OriginalsWriter {
    lines: Option<zstd::Encoder<'static, Vec<u8>>>,
}

impl OriginalsWriter {
    pub(crate) fn add(&mut self, row: u64, json: &str) -> io::Result<()> {
        let lines = match &mut self.lines {
            Some(lines) => lines,
            None => self.lines.insert(zstd::Encoder::new(Vec::new(), 1)?),
        };
        lines.write_all(format!("{row}\t{json}\n").as_bytes())
    }

    pub(crate) fn finish(self) -> io::Result<Option<KeyValue>> {
        let packed = self.lines.map(zstd::Encoder::finish).transpose()?;
        Ok(packed.map(|bytes| KeyValue::new(KEY.to_owned(), BASE64_STANDARD.encode(bytes))))
    }
}

type Unpacked = BufReader<zstd::Decoder<'static, BufReader<Cursor<Vec<u8>>>>>;

pub(crate) struct OriginalsReader {
    lines: Lines<Unpacked>,
    /// A line that was read, for a row that is still to come.
    next: Option<(u64, String)>,
    row: u64,
}

impl OriginalsReader {
    pub(crate) fn of(file: &FileMetaData) -> Option<Self> {
        let text = file.key_value_metadata()?.iter().find(|it| it.key == KEY)?.value.as_ref()?;
        let packed = Cursor::new(BASE64_STANDARD.decode(text).ok()?);
        let lines = BufReader::new(zstd::Decoder::new(packed).ok()?).lines();
        Some(Self { lines, next: None, row: 0 })
    }

    /// Those of the next `count` rows.
    pub(crate) fn take(&mut self, count: usize) -> StringArray {
        let rows = self.row..self.row + count as u64;
        self.row = rows.end;
        let of_row = |row| {
            if self.next.is_none() {
                let line = self.lines.next()?.ok()?;
                let (number, json) = line.split_once('\t')?;
                self.next = Some((number.parse().ok()?, json.to_owned()));
            }
            self.next.take_if(|next| next.0 == row).map(|next| next.1)
        };
        rows.map(of_row).collect()
    }
}
