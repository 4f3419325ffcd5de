//! The values that say where a row goes.

use forebay_core::Rejection;
use serde::{Deserialize, Serialize};

use super::documents::{Found, Row};
use super::evaluate::Chunk;
use super::input::Input;
use crate::reader::{KeyKind, Kind, Read, Reader, Scalar};
use crate::table::TEXT;
use crate::tape::Tape;
use crate::write_bare;

/// The text of each `{column}` in an address. None is empty.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Route(pub Vec<String>);

/// Adds an input's value to an open object.
pub(super) fn put_input(input: &Input, chunk: Chunk<'_>, row: &Row, tape: &mut Tape) -> Read {
    let record = &chunk.records[row.message];
    match input.part_of(record, chunk.spec) {
        Some(part) => {
            tape.key("", KeyKind::Plain);
            input.put_part(part, record, chunk.spec, tape)
        }
        None => match input.find(chunk.documents, row)? {
            Found::Many(items) if items.len() == 1 && chunk.documents.is_xml => {
                chunk.documents.copy_field("", &Found::One(items[0]), tape)
            }
            found => chunk.documents.copy_field("", &found, tape),
        },
    }
}

/// The text of the one field of a document.
pub(super) fn route_text(tape: &Tape, name: &str) -> Read<String> {
    let (mut fields, mut text) = (tape.fields_at(0).map(|it| it.1), Vec::new());
    let problem = match (fields.next(), fields.next()) {
        (None, _) => "is missing",
        (Some(mut at), None) => {
            if tape.reader_at(at).peek()? == Kind::Object {
                at = tape.fields_at(at).find(|it| it.0.0 == TEXT).map_or(at, |it| it.1);
            }
            let mut reader = tape.reader_at(at);
            match reader.peek()? {
                Kind::Null => "is null",
                Kind::Object | Kind::Array => "is not a single value",
                Kind::Scalar => match reader.scalar()? {
                    Scalar::Text("") => "is empty",
                    value => {
                        write_bare(value, &mut text);
                        return Ok(String::from_utf8_lossy(&text).into_owned());
                    }
                },
            }
        }
        _ => "is not a single value",
    };
    Err(Rejection::new(format!(
        "the message has no route, since `{name}` {problem}; `select` can give it another value"
    ))
    .into())
}
