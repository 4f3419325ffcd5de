//! A row's key as a fixed number of bytes. It is a stored format.

use arrow_array::RecordBatch;
use forebay_core::Fault;
use forebay_rows::{Cells, JsonWriter, Scalar};
use twox_hash::XxHash3_128;

use crate::cell::to_text;
use crate::columns::place_of;

/// It is the same for a value in a narrow column and in the wider one that this becomes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct KeyHash(pub(crate) [u8; 16]);

impl KeyHash {
    /// One for each row. The order and the case of `key`'s names make no difference.
    pub(crate) fn of_rows(rows: &RecordBatch, key: &[String]) -> Result<Vec<Self>, Fault> {
        let mut names: Vec<_> = key.iter().collect();
        names.sort_by_key(|it| it.to_lowercase());
        let column = |name: &&String| {
            let place = place_of(rows.schema_ref().fields(), name);
            let place =
                place.ok_or_else(|| Fault::halt(format!("the key `{name}` is no column")))?;
            let array = rows.column(place);
            Ok((Cells::new(array), JsonWriter::of_column(rows.schema_ref().field(place), array)?))
        };
        let columns = names.iter().map(column).collect::<Result<Vec<_>, Fault>>()?;
        let mut text = Vec::new();
        let hash = |row: usize| {
            text.clear();
            for (cells, nested) in &columns {
                match cells.get(row) {
                    Some(cell) => spell(cell, &mut text),
                    None => nested.write_row(row, &mut text),
                }
                // No text has this byte.
                text.push(0xFF);
            }
            Self(XxHash3_128::oneshot(&text).to_be_bytes())
        };
        Ok((0..rows.num_rows()).map(hash).collect())
    }
}

fn spell(cell: Scalar<'_>, out: &mut Vec<u8>) {
    match cell {
        Scalar::Null => out.push(0xFE),
        Scalar::Int(value) => out.extend(itoa::Buffer::new().format(value).as_bytes()),
        Scalar::Long(value) => out.extend(itoa::Buffer::new().format(value).as_bytes()),
        Scalar::Float(value) => out.extend((value + 0.0).to_string().as_bytes()),
        Scalar::Double(value) => out.extend((value + 0.0).to_string().as_bytes()),
        Scalar::Decimal { scale: 1.., .. } => {
            let text = to_text(cell).unwrap_or_default();
            out.extend(text.trim_end_matches('0').trim_end_matches('.').as_bytes());
        }
        _ => match to_text(cell) {
            Some(text) => out.extend(text.as_bytes()),
            None => out.extend(format!("{cell:?}").as_bytes()),
        },
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow_array::{ArrayRef, Decimal128Array, Float64Array, Int32Array, StringArray};

    use super::*;

    fn hash(columns: &[(&str, ArrayRef)]) -> KeyHash {
        let key: Vec<_> = columns.iter().map(|it| it.0.to_owned()).collect();
        let rows = RecordBatch::try_from_iter(columns.iter().cloned()).expect("they are even");
        KeyHash::of_rows(&rows, &key).expect("it has the key")[0]
    }

    fn text(value: &str) -> ArrayRef {
        Arc::new(StringArray::from(vec![value]))
    }

    #[test]
    fn a_key_is_the_same_in_a_wider_column() {
        let decimal = Decimal128Array::from(vec![12000]).with_precision_and_scale(9, 2);
        let forms: [ArrayRef; 3] = [
            Arc::new(Int32Array::from(vec![120])),
            Arc::new(decimal.expect("it is a decimal")),
            Arc::new(Float64Array::from(vec![120.0])),
        ];
        let golden = KeyHash(XxHash3_128::oneshot(b"120\xFF").to_be_bytes());
        for form in forms.into_iter().chain([text("120")]) {
            assert_eq!(hash(&[("id", form)]), golden);
        }
    }

    #[test]
    fn the_parts_of_a_key_stay_apart_in_any_order() {
        let own = hash(&[("a", text("1")), ("b", text("23"))]);
        assert_eq!(own, hash(&[("B", text("23")), ("a", text("1"))]));
        assert_ne!(own, hash(&[("a", text("12")), ("b", text("3"))]));
    }
}
