//! CSV and TSV. Each row is a document whose fields are text, or null where a cell is empty.
//!
//! A message is a whole table. The `file:` source makes one of each row, with the header before it.

mod cells;
mod layout;
mod settings;
#[cfg(test)]
mod tests;

use std::collections::{HashMap, HashSet};
use std::fmt::Write;
use std::sync::Arc;

use forebay_core::Rejection;
use forebay_core::text::Encoding;

use self::cells::Cell;
pub use self::cells::{Flaw, Punctuation, count_lines, line_end, next_line};
pub use self::layout::Layout;
use self::layout::{WHICH_HEADER, shown};
pub(crate) use self::settings::CsvSettings;
pub use self::settings::Dialect;
use crate::format::{Body, Visitor};
use crate::limits::MAX_COLUMNS;
use crate::reader::{KeyKind, Kind, Read, Scalar, Stop};
use crate::tape::Tape;
use crate::text::BodyText;

const LINE: &str = " line ";

/// The id of the message that holds one row of a file.
pub fn row_id(file_name: &str, line: u64) -> String {
    [file_name, LINE, itoa::Buffer::new().format(line)].concat()
}

fn is_row_id(id: &str) -> bool {
    let name = id.trim_end_matches(|it: char| it.is_ascii_digit());
    name.len() < id.len() && name.ends_with(LINE)
}

#[derive(Clone)]
pub(crate) struct CsvParser {
    pub(crate) dialect: Arc<Dialect>,
    encoding: &'static Encoding,
    latest: Option<Table>,
    unescaped: Vec<u8>,
}

#[derive(Clone)]
struct Table {
    layout: Layout,
    /// The text up to the first row. A body that starts with it has the same layout.
    start: String,
    names: Vec<String>,
    /// Whether the header has a space after each delimiter, and so the rows have.
    is_padded: bool,
}

impl CsvParser {
    pub(crate) fn new(dialect: Dialect, encoding: &'static Encoding) -> Self {
        Self { dialect: Arc::new(dialect), encoding, latest: None, unescaped: Vec::new() }
    }

    pub(crate) fn parse(
        &mut self,
        body: Body<'_>,
        tape: &mut Tape,
        visitor: &mut impl Visitor,
    ) -> Read {
        let row_id = body.record.message.id.as_deref().filter(|it| is_row_id(it));
        let read = self.parse_rows(body.bytes, row_id.is_some(), tape, visitor);
        read.map_err(|stop| match (row_id, body.record.message.property("file")) {
            (Some(id), _) => stop.within(id),
            (None, Some(file)) => stop.within(&file.to_text()),
            (None, None) => stop,
        })
    }

    fn parse_rows(
        &mut self,
        body: &[u8],
        is_file_row: bool,
        tape: &mut Tape,
        visitor: &mut impl Visitor,
    ) -> Read {
        let source = BodyText::decode(body, self.encoding)?;
        if let Some(hint) = source.encoding_hint() {
            return Err(Rejection::new(format!("the body has zero bytes; {hint}")).into());
        }
        let (text, bytes) = (&source.text[..], source.text.as_bytes());
        let is_known = |it: &Table| {
            it.layout.header.is_some() && it.start.ends_with('\n') && text.starts_with(&it.start)
        };
        if !self.latest.as_ref().is_some_and(is_known) {
            self.latest = Some(Table::new(text, is_file_row, &self.dialect)?);
        }
        let table = self.latest.as_ref().expect("it has just been set");
        let mut at = table.layout.rows_at;
        let header = &bytes[table.layout.header.clone().unwrap_or_default()];
        if self.dialect.header.is_none()
            && self.dialect.names.is_empty()
            && bytes[at..].trim_ascii().is_empty()
        {
            return Err(Rejection::new(format!(
                "the body is one line, with no row below it; {WHICH_HEADER}"
            ))
            .into());
        }
        while at < bytes.len() {
            let mut end = line_end(bytes, at);
            if !table.layout.skips(&bytes[at..end], header) {
                let row = table.read_row((text, at), &self.dialect, tape, &mut self.unescaped);
                let read = row.and_then(|end| visitor.document(&mut tape.reader()).map(|()| end));
                end = read
                    .map_err(|stop| if is_file_row { stop } else { on_line(stop, &source, at) })?;
            }
            at = next_line(bytes, end);
        }
        Ok(())
    }
}

#[cold]
fn on_line(stop: Stop, source: &BodyText<'_>, at: usize) -> Stop {
    let Stop::Reject(rejection) = stop else { return stop };
    let line = 1 + count_lines(&source.text.as_bytes()[..at], 0);
    Stop::from(rejection.at_byte(source.body_offset(at))).within(&format!("line {line}"))
}

impl Table {
    fn new(text: &str, is_file_row: bool, dialect: &Dialect) -> Result<Self, Rejection> {
        let layout = match is_file_row {
            true => Some(Layout::of_file_row(text.as_bytes(), dialect)),
            false => Layout::find(text.as_bytes(), dialect)
                .map_err(|why| Rejection::new(format!("the body cannot be read as CSV: {why}")))?,
        };
        let layout = layout.ok_or_else(|| {
            Rejection::new(
                "the body is empty, which is not CSV; keep such messages with `mode = \"message\"`",
            )
        })?;
        let (mut names, mut is_padded) = (Vec::new(), false);
        if let Some(header) = &layout.header {
            let (punctuation, mut unescaped) = (layout.punctuation, Vec::new());
            is_padded = layout.cells > 1;
            _ = punctuation.row(text.as_bytes(), header.start, MAX_COLUMNS, |cell| {
                is_padded &= names.is_empty()
                    || text[cell.range.start..].starts_with(' ')
                    || text[..cell.range.start].ends_with(" \"");
                names.push(cell_text(text, &cell, punctuation, &mut unescaped).trim().to_owned());
            });
        } else {
            names.clone_from(&dialect.names);
        }
        names.resize(layout.cells, String::new());
        let (start, names) = (text[..layout.rows_at].to_owned(), usable_names(names, dialect)?);
        Ok(Self { layout, start, names, is_padded })
    }

    /// Puts a row on the tape, and says where it ends.
    #[inline]
    fn read_row(
        &self,
        (text, at): (&str, usize),
        dialect: &Dialect,
        tape: &mut Tape,
        unescaped: &mut Vec<u8>,
    ) -> Read<usize> {
        let (punctuation, mut names) = (self.layout.punctuation, self.names.iter());
        let mut ends_empty = false;
        tape.clear();
        tape.begin(Kind::Object)?;
        let row = punctuation.row(text.as_bytes(), at, 2 * MAX_COLUMNS, |cell| {
            let Some(name) = names.next() else { return ends_empty = cell.range.is_empty() };
            let mut value = cell_text(text, &cell, punctuation, unescaped);
            if self.is_padded && !cell.is_quoted {
                value = value.trim_ascii();
            }
            let is_null =
                !cell.is_quoted && (value.is_empty() || dialect.nulls.iter().any(|it| it == value));
            tape.key(name, KeyKind::Plain);
            tape.scalar(if is_null { Scalar::Null } else { Scalar::Text(value) });
        });
        tape.end();
        match row {
            Ok(row) if row.cells == self.names.len() => Ok(row.end),
            // A comma too many in a row whose last cell is empty looks the same.
            Ok(row) if row.cells == self.names.len() + 1 && ends_empty => {
                let problem = self.layout.problem(Ok(row.cells));
                let remedy =
                    "if each row ends with a delimiter, set `csv.trailing_delimiter = true`";
                let refusal = || Rejection::new(format!("{problem}; {remedy}")).into();
                dialect.trailing_delimiter.then_some(row.end).ok_or_else(refusal)
            }
            row => Err(Rejection::new(self.layout.problem(row.map(|it| it.cells))).into()),
        }
    }
}

impl Layout {
    /// What is wrong with a row that has a flaw, or so many cells.
    #[cold]
    pub fn problem(&self, row: Result<usize, Flaw>) -> String {
        let (delimiter, wanted) = (shown(self.punctuation.delimiter), self.cells);
        let model = if self.header.is_some() { "the header has" } else { "it should have" };
        let cells = |count: usize| format!("{count} cell{}", if count == 1 { "" } else { "s" });
        match row {
            Ok(count) if count > wanted => format!(
                "the row has {}, and {model} {wanted}; put a cell that holds {delimiter} in quotes, or check `csv.delimiter`",
                cells(count)
            ),
            Ok(count) => format!(
                "the row has {}, and {model} {wanted}; add the missing ones, or check `csv.delimiter`",
                cells(count)
            ),
            Err(Flaw::Endless) => format!("the row has thousands of cells, and {model} {wanted}"),
            Err(Flaw::Unclosed) => "a quote opens a cell and none closes it; close it, or set `csv.quote = \"\"` if cells are never quoted".into(),
            Err(Flaw::TextAfterQuote) => "text follows the quote that closes a cell; write a quote inside a cell twice, or set `csv.escape` or `csv.quote`".into(),
        }
    }
}

#[inline]
fn cell_text<'a>(
    text: &'a str,
    cell: &Cell,
    punctuation: Punctuation,
    unescaped: &'a mut Vec<u8>,
) -> &'a str {
    if !cell.has_escapes {
        return &text[cell.range.clone()];
    }
    punctuation.unescape(&text.as_bytes()[cell.range.clone()], unescaped);
    simdutf8::basic::from_utf8(unescaped).expect("only ASCII was taken out")
}

/// Gives each cell a name of its own. `Order ID` takes the spelling of a declared or masked
/// `order_id`.
fn usable_names(mut names: Vec<String>, dialect: &Dialect) -> Result<Vec<String>, Rejection> {
    let bare = |name: &str| name.to_lowercase().replace(|it: char| !it.is_alphanumeric(), "");
    let is_inferred = dialect.names.is_empty();
    let wanted = if is_inferred { &dialect.masked } else { &dialect.names };
    let present: HashSet<_> = names.iter().map(|it| it.to_lowercase()).collect();
    let absent = wanted.iter().filter(|it| !present.contains(&it.to_lowercase()));
    let mut absent: HashMap<_, _> =
        absent.map(|it| (bare(it), it)).filter(|it| !it.0.is_empty()).collect();
    let wanted: HashSet<_> = wanted.iter().map(|it| it.to_lowercase()).collect();
    let masked: HashSet<_> = dialect.masked.iter().map(|it| bare(it)).collect();
    let mut taken = HashSet::new();
    for (index, name) in names.iter_mut().enumerate() {
        if name.is_empty() {
            *name = format!("column_{}", index + 1);
        } else if !wanted.contains(&name.to_lowercase())
            && let Some(own) = absent.remove(&bare(name))
        {
            name.clone_from(own);
        }
        if is_inferred && taken.contains(&name.to_lowercase()) && masked.contains(&bare(name)) {
            return Err(Rejection::new(format!(
                "the header has the masked `{name}` twice; rename one, or declare a `schema`"
            )));
        }
        while !taken.insert(name.to_lowercase()) {
            _ = write!(name, "_{}", index + 1);
        }
    }
    Ok(names)
}
