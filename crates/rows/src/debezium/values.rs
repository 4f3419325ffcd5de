//! The values that Debezium makes up where the database's log has none.

use crate::reader::{Kind, Read, Reader, Scalar, each_field, each_item};
use crate::write_bare;

/// Stands for a large value that an update did not change.
pub(crate) const PLACEHOLDER: &str = "__debezium_unavailable_value";
const IN_BASE64: &str = "X19kZWJleml1bV91bmF2YWlsYWJsZV92YWx1ZQ==";
const IN_HEX: &str = "5f5f646562657a69756d5f756e617661696c61626c655f76616c7565";
const IN_HSTORE: &str = r#"{"__debezium_unavailable_value":"__debezium_unavailable_value"}"#;
/// The name-based UUID of its bytes.
const IN_UUID: &str = "b68a35a7-17ad-35b3-af2a-ae46edb4545a";

#[inline]
fn spells_placeholder(value: Scalar<'_>) -> bool {
    match value {
        Scalar::Text(text) => matches!(text, PLACEHOLDER | IN_BASE64 | IN_HEX | IN_HSTORE),
        Scalar::Bytes(bytes) => bytes == PLACEHOLDER.as_bytes(),
        _ => false,
    }
}

/// Passes a value, and says whether it is the placeholder in the form for any type.
#[inline]
pub(super) fn is_placeholder(reader: &mut impl Reader) -> Read<bool> {
    match reader.peek()? {
        Kind::Null | Kind::Scalar => reader.scalar().map(spells_placeholder),
        Kind::Array => is_placeholder_list(reader),
        Kind::Object => {
            let (mut count, mut is_it) = (0, false);
            each_field(reader, |reader| {
                (count, is_it) = (count + 1, reader.key()?.0 == PLACEHOLDER);
                reader.skip()
            })?;
            Ok(count == 1 && is_it)
        }
    }
}

/// A list of numbers has the placeholder's bytes, and any other has it as its one item.
fn is_placeholder_list(reader: &mut impl Reader) -> Read<bool> {
    let (mut count, mut codes, mut is_it) = (0, 0, false);
    each_item(reader, |reader, index| {
        count += 1;
        if reader.peek()? != Kind::Scalar {
            return reader.skip();
        }
        let item = reader.scalar()?;
        is_it = spells_placeholder(item) || item == Scalar::Text(IN_UUID);
        if let Some(&code) = PLACEHOLDER.as_bytes().get(index) {
            let forms = [Scalar::Int(code.into()), Scalar::Long(code.into())];
            codes += usize::from(forms.contains(&item));
        }
        Ok(())
    })?;
    Ok(count == 1 && is_it || count == PLACEHOLDER.len() && codes == count)
}

/// Passes a value, and says whether it is null or its type's zero. That is what a `before` that
/// knows only the key has in a `NOT NULL` column.
pub(crate) fn is_blank(reader: &mut impl Reader) -> Read<bool> {
    let mut is_all_blank = true;
    match reader.peek()? {
        Kind::Null | Kind::Scalar => return reader.scalar().map(is_zero),
        Kind::Array => each_item(reader, |reader, _| {
            is_all_blank = false;
            reader.skip()
        })?,
        Kind::Object => each_field(reader, |reader| {
            reader.key()?;
            is_all_blank &= is_blank(reader)?;
            Ok(())
        })?,
    }
    Ok(is_all_blank)
}

fn is_zero(value: Scalar<'_>) -> bool {
    let spells_zero = |text: &[u8]| {
        let rest = text.strip_prefix(b"1970-01-01").unwrap_or(text);
        matches!(text, b"{}" | b"AA==") || rest.iter().all(|it| b"0.:-TZ".contains(it))
    };
    match value {
        Scalar::Null => true,
        Scalar::Bool(value) => !value,
        Scalar::Int(value) => value == 0,
        Scalar::Long(value) => value == 0,
        Scalar::Bytes(bytes) => bytes.iter().all(|it| *it == 0),
        // A lone letter or dash is someone's own code.
        Scalar::Text(text) => {
            (text.is_empty() || text.starts_with(['0', '1', '{', 'A']))
                && spells_zero(text.as_bytes())
        }
        _ => {
            let mut text = Vec::new();
            write_bare(value, &mut text);
            spells_zero(&text)
        }
    }
}
