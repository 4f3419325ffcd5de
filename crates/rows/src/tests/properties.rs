use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Map, Value, json};

use crate::schema::{Path, PathStep};
use crate::testing::in_batches;
use crate::testing::{decode, spec};
use crate::types::{Field, Type};
use crate::{StoredSchema, fuzz};

/// Few keys and many types, so that messages clash.
fn values() -> impl Strategy<Value = Value> {
    let scalar = prop_oneof![
        Just(Value::Null),
        any::<bool>().prop_map(Value::from),
        (-3..3).prop_map(Value::from),
        any::<i64>().prop_map(Value::from),
        any::<u64>().prop_map(Value::from),
        (-99_999..99_999).prop_map(|cents| Value::from(f64::from(cents) / 100.0)),
        any::<f64>().prop_map(Value::from),
        ".{0,12}".prop_map(Value::from),
    ];
    scalar.prop_recursive(4, 24, 4, |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..4).prop_map(Value::from),
            objects(inner)
        ]
    })
}

fn objects(values: impl Strategy<Value = Value>) -> impl Strategy<Value = Value> {
    let keys = prop::sample::select(
        &["a", "A", "a_2", "b", "", "_seq", "x.y", "it's\n", "a rather long key"][..],
    );
    prop::collection::vec((keys, values), 0..5).prop_map(Value::from_iter)
}

/// A row's value as its document had it: under its keys, not its column names.
fn with_keys(value: &Value, kind: &Type) -> Value {
    match (value, kind) {
        (Value::Array(items), Type::Array(item)) => {
            items.iter().map(|it| with_keys(it, item)).collect()
        }
        (Value::Object(row), Type::Struct(fields)) => {
            let present =
                fields.iter().filter_map(|field: &Field| Some((field, row.get(&field.name)?)));
            present.map(|(field, value)| (field.key(), with_keys(value, &field.kind))).collect()
        }
        _ => value.clone(),
    }
}

fn restore(row: &Value, kind: &Type) -> Value {
    let mut document = with_keys(row, kind);
    for (path, value) in row["_rescued"].as_object().unwrap_or(&Map::new()) {
        let place = Path::parse(path, false).unwrap().steps.iter().fold(
            &mut document,
            |at, step| match step {
                PathStep::Key(key) => &mut at[key],
                PathStep::Index(index) => &mut at[index],
                PathStep::Any => panic!("{path} names no one value"),
            },
        );
        assert_eq!(*place, Value::Null, "{path} is in a column too");
        *place = value.clone();
    }
    document
}

/// Every scalar with its path. Numbers are compared by their shortest digits, not by their type.
fn leaves(value: &Value, path: &str) -> Vec<String> {
    let mut found: Vec<String> = match value {
        Value::Null => Vec::new(),
        Value::Array(items) => items
            .iter()
            .enumerate()
            .flat_map(|(at, it)| leaves(it, &format!("{path}[{at}]")))
            .collect(),
        Value::Object(fields) => {
            fields.iter().flat_map(|(key, it)| leaves(it, &format!("{path}.{key:?}"))).collect()
        }
        Value::Number(number) if number.is_f64() => {
            vec![format!("{path} = {}", number.as_f64().unwrap() + 0.0)]
        }
        _ => vec![format!("{path} = {value}")],
    };
    found.sort();
    found
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 300,
        rng_seed: RngSeed::Fixed(3),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn every_value_survives_in_its_column_or_rescued_whatever_the_batches(
        batches in prop::collection::vec(prop::collection::vec((objects(values()), any::<bool>()), 1..5), 1..5),
    ) {
        // Each message is preceded by a copy that is cut short, which must leave nothing behind.
        let bodies: Vec<Vec<Vec<u8>>> = batches.iter().map(|batch| {
            batch.iter().flat_map(|(document, pretty)| {
                let body = if *pretty { format!("{document:#}") } else { document.to_string() };
                [body.as_bytes()[..body.len() - 1].to_vec(), body.into_bytes()]
            }).collect()
        }).collect();
        let decoded = in_batches(&spec(""), &bodies.iter().map(Vec::as_slice).collect::<Vec<_>>());
        let mut stored = StoredSchema::default();
        for (batch, decoded) in batches.iter().zip(&decoded) {
            if let Some(state) = &decoded.outcome.state {
                let grown = StoredSchema::read(state).unwrap();
                prop_assert_eq!(stored.check(&grown.columns), Ok(()));
                prop_assert!(grown.earlier.is_empty(), "a column or field was lost");
                stored = grown;
            }
            prop_assert_eq!((decoded.rows.len(), decoded.reasons().len()), (batch.len(), batch.len()));
            for ((document, _), row) in batch.iter().zip(&decoded.rows) {
                let restored = restore(row, &Type::Struct(stored.columns.clone()));
                prop_assert_eq!(leaves(&restored, "$"), leaves(document, "$"));
            }
        }
    }

    #[test]
    fn any_double_in_its_shortest_form_fits_an_inferred_column(bits in any::<[u64; 20]>()) {
        let doubles: Vec<f64> = bits.into_iter().map(f64::from_bits).filter(|it| it.is_finite()).collect();
        let decoded = decode(&spec(""), &[json!(doubles).to_string()]);
        let read: Vec<_> = decoded.rows.iter().filter_map(|row| row["value"].as_f64()).collect();
        prop_assert_eq!(read, doubles);
    }

    #[test]
    fn damaged_json_gets_the_verdict_that_serde_gives(
        document in values(),
        edits in prop::collection::vec((any::<prop::sample::Index>(), prop::sample::select(&b"\"\\{}[],:0-.eu \x01\xFF"[..])), 0..3),
    ) {
        let mut body = document.to_string().into_bytes();
        for (at, byte) in edits {
            *at.get_mut(&mut body) = byte;
        }
        fuzz::json(&body);
    }
}
