use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use crate::fuzz;
use crate::testing::{Log, decode, spec};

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

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 300,
        rng_seed: RngSeed::Fixed(3),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_document_gives_a_row_and_one_that_is_cut_short_leaves_nothing_behind(
        documents in prop::collection::vec(objects(values()), 1..8),
        batch_size in 1..6usize,
    ) {
        let whole: Vec<Vec<u8>> = documents.iter().map(|it| format!("{it:#}").into()).collect();
        let with_cuts: Vec<_> = whole.iter().flat_map(|it| [&it[..it.len() - 1], it]).collect();
        let [clean, cut] = [Log::of(&spec(""), &whole, batch_size), Log::of(&spec(""), &with_cuts, 2 * batch_size)];
        prop_assert_eq!((clean.lines().len(), cut.reasons.len()), (whole.len(), whole.len()));
        prop_assert_eq!((clean.columns(), clean.lines()), (cut.columns(), cut.lines()));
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
