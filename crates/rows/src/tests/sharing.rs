//! Lanes that share their decoding get what each would have got alone.

use std::sync::Arc;

use arrow_array::RecordBatch;
use forebay_core::{Batch, Outcome};
use serde_json::json;

use crate::fuzz::at_once;
use crate::testing::{batch, spec};
use crate::{RowSpec, Step};

const MESSAGES: u64 = 14_000;

#[derive(Default)]
struct Lane {
    chunks: Vec<RecordBatch>,
    outcome: Option<Outcome>,
}

/// Some are broken, one column stays young, and `late` is a misfit once `n` is established.
fn messages(late: &serde_json::Value) -> Batch {
    let body = |n: u64| match n {
        _ if n % 3001 == 3000 => "{broken".to_owned(),
        13_000 => late.to_string(),
        _ if n.is_multiple_of(97) => json!({"n": n, "rare": n, "mail": null}).to_string(),
        _ => json!({"n": n, "mail": format!("{n}@example.com"), "tags": [n % 7]}).to_string(),
    };
    batch(&Vec::from_iter((0..MESSAGES).map(body)))
}

/// Has the lanes take a step each, in an order that changes.
fn side_by_side(specs: &[RowSpec], batch: &Batch) -> Vec<Lane> {
    let mut lanes: Vec<_> = specs.iter().map(|it| (it.pipeline(batch), Lane::default())).collect();
    let (mut random, count) = (fastrand::Rng::with_seed(1), lanes.len());
    while lanes.iter().any(|it| it.1.outcome.is_none()) {
        let first = random.usize(..count);
        for place in first..first + count {
            let (pipeline, lane) = &mut lanes[place % count];
            match lane.outcome.is_none().then(|| at_once(pipeline.next()).unwrap()) {
                Some(Step::Start(_)) => lane.chunks.clear(),
                Some(Step::Rows(rows)) => lane.chunks.push(rows.batch),
                Some(Step::Done(outcome)) => lane.outcome = Some(outcome),
                None => {}
            }
        }
    }
    lanes.into_iter().map(|it| it.1).collect()
}

fn assert_as_alone(keys: &[&str], late: &serde_json::Value) -> Vec<Lane> {
    let (specs, batch) = (Vec::from_iter(keys.iter().map(|it| spec(it))), messages(late));
    let together = side_by_side(&specs, &batch.clone().with_commons(Arc::default()));
    for (keys, lane) in keys.iter().zip(&together) {
        let alone = side_by_side(&[spec(keys)], &batch.clone().with_commons(Arc::default()));
        let facts = |lane: &Lane| {
            let Outcome { rows, filtered, rescued, rejections, state, .. } =
                lane.outcome.clone().unwrap();
            (rows, filtered, rescued, rejections, state)
        };
        assert!(lane.chunks.len() > 2 && lane.chunks == alone[0].chunks, "{keys}");
        assert_eq!(facts(lane), facts(&alone[0]), "{keys}");
    }
    together
}

fn share_a_chunk(first: &Lane, second: &Lane) -> bool {
    first.chunks.iter().zip(&second.chunks).any(|(a, b)| Arc::ptr_eq(a.column(0), b.column(0)))
}

#[test]
fn lanes_with_the_same_settings_share_their_rows() {
    let declared = r#"schema = { columns = [{ name = "n", type = "int" }] }"#;
    let keys = [r#"address = "a""#, r#"address = "b""#, declared, declared];
    for late in [json!({"n": "text"}), json!({"n": 0.5, "new": true}), json!({"rare": "text"})] {
        let lanes = assert_as_alone(&keys, &late);
        assert!(share_a_chunk(&lanes[0], &lanes[1]) && share_a_chunk(&lanes[2], &lanes[3]));
        assert!(!share_a_chunk(&lanes[0], &lanes[2]));
    }
}

#[test]
fn each_lane_keeps_its_own_condition_masks_and_columns() {
    let keys = [
        "",
        r#"where = "n % 2 = 0""#,
        r#"where = "n % 2 = 1""#,
        r#"mask = { mail = "last(3)" }"#,
        r#"select = ["n"]"#,
        r#"select = ["n + 1 as next"]"#,
        r#"select = ["mail"]"#,
        r#"rows = "$.tags[*]""#,
    ];
    assert_as_alone(&keys, &json!({"n": 2, "new": true, "tags": [1]}));
}
