//! A batch whose chunks are decoded side by side gives what small batches would have given.

use serde_json::{Value, json};

use crate::limits::CHUNK_BYTES;
use crate::testing::{Decoded, decode, in_batches, spec};

const MESSAGES: usize = 30_000;
/// A batch of this many is one chunk.
const FEW: usize = 1000;

/// Some are broken, some have a value to rescue, and `rare` stays young.
fn messages(odd: impl Fn(usize) -> Option<Value>) -> Vec<String> {
    let body = |n: usize| match odd(n) {
        Some(value) => value.to_string(),
        None if n % 4001 == 4000 => "{broken".to_owned(),
        None if n % 2003 == 2002 => json!({"n": "n/a"}).to_string(),
        None if n.is_multiple_of(97) => json!({"n": n, "rare": n, "mail": null}).to_string(),
        None => json!({"n": n, "mail": format!("{n}@example.com"), "tags": [n % 7]}).to_string(),
    };
    (0..MESSAGES).map(body).collect()
}

fn assert_as_in_small_batches(keys: &str, bodies: &[String]) -> Decoded {
    let whole = decode(&spec(keys), bodies);
    let parts = in_batches(&spec(keys), &Vec::from_iter(bodies.chunks(FEW)));
    // An early batch lacks the columns that come later.
    let values = |row: &Value| {
        let fields = row.as_object().unwrap().iter().filter(|it| !it.1.is_null());
        Value::from_iter(fields.map(|(name, value)| (name.clone(), value.clone())))
    };
    let expected = parts.iter().flat_map(|it| &it.rows).map(values);
    assert!(whole.rows.iter().map(values).eq(expected), "{keys}");
    assert_eq!(whole.reasons(), Vec::from_iter(parts.iter().flat_map(Decoded::reasons)));
    assert_eq!(whole.outcome.rescued, parts.iter().map(|it| it.outcome.rescued).sum::<u64>());
    assert_eq!(whole.columns(), parts.last().unwrap().columns());
    whole
}

#[test]
fn rejections_and_rescued_values_keep_their_places() {
    let inferred = assert_as_in_small_batches("", &messages(|_| None));
    assert_eq!((inferred.rows.len(), inferred.outcome.rescued), (MESSAGES - 7, 14));
    let declared = "schema.columns = [{ name = 'n', type = 'bigint' }]";
    assert_eq!(assert_as_in_small_batches(declared, &messages(|_| None)).reasons().len(), 21);
}

#[test]
fn a_late_field_starts_the_batch_over_once() {
    let late = |n| (n == 21_000 || n == 27_000).then(|| json!({"n": n, format!("new{n}"): true}));
    let whole = assert_as_in_small_batches("", &messages(late));
    assert_eq!((whole.starts, whole.rows.len()), (2, MESSAGES - 7));
}

#[test]
fn a_chunk_is_taken_under_the_rules_that_the_one_before_has_left() {
    // Text widens a young column, which starts the batch over, and is a misfit in an established one.
    for (at, expected) in [(9000, ("n string", 8, 2)), (13_000, ("n bigint", 9, 1))] {
        let mut bodies = messages(|n| (n == at).then(|| json!({"n": "text"})));
        // A twin stops here, and the decoder goes on in its columns.
        bodies[at - 1] = "{broken".to_owned();
        let whole = decode(&spec(""), &bodies);
        assert_eq!((whole.columns()[0].as_str(), whole.reasons().len(), whole.starts), expected);
    }
}

#[test]
fn a_message_that_is_too_large_for_a_twin_is_written_by_the_decoder() {
    let items = CHUNK_BYTES / 8 + 1;
    let large = |n| (n == 22_000).then(|| json!({"n": n, "tags": vec![1; items]}));
    let whole = assert_as_in_small_batches("", &messages(large));
    let row = whole.rows.iter().find(|it| it["n"] == 22_000).unwrap();
    assert_eq!(row["tags"].as_array().unwrap().len(), items);
}
