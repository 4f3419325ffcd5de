//! Windows through the pipeline, as a target meets them. `tests/test_windows*.py` compare with Spark.

mod backlog;

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use forebay_core::{Batch, Fault, SetAsideRow, StageState, Timestamp};
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::facts::{STAGE, WindowFacts};
use crate::RowSpec;
use crate::fuzz::at_once;
use crate::testing::{Decoded, batch, drain, spec, try_spec};

const SCHEMA: &str = r#"schema.columns = [
    { name = "t", type = "timestamp", pattern = "epoch_ms" }, { name = "k", type = "string" },
    { name = "v", type = "bigint" }, { name = "d", type = "decimal(38,2)" },
    { name = "p", type = "decimal(5,2)" }, { name = "f", type = "float" },
    { name = "s", type = "string" }, { name = "list", type = "array<int>" }]"#;
const EVENT: &str = "column = 't'";
const COUNT: &str = "size = '10s', by = ['k'], aggregate = { n = 'count(*)' }";

fn keys(watermark: &str, window: &str) -> String {
    format!("{SCHEMA}\nwatermark = {{ {watermark} }}\nwindow = {{ {window} }}")
}

/// Keeps what a lane keeps.
struct Lane {
    spec: RowSpec,
    schema: Vec<u8>,
    windows: StageState,
    facts: WindowFacts,
    late: Vec<SetAsideRow>,
    now_us: i64,
    bases: usize,
    is_for_table: bool,
}

impl Lane {
    fn new(keys: &str) -> Self {
        let (schema, windows, facts, late) = Default::default();
        Self {
            spec: spec(keys),
            schema,
            windows,
            facts,
            late,
            now_us: Timestamp::now().as_micros(),
            bases: 0,
            is_for_table: false,
        }
    }

    fn prepare(&self, rows: &[Value]) -> Result<(Decoded, Vec<SetAsideRow>), Fault> {
        self.prepare_batch(batch_of(rows))
    }

    fn prepare_batch(&self, batch: Batch) -> Result<(Decoded, Vec<SetAsideRow>), Fault> {
        let late = Arc::new(Mutex::new(Vec::new()));
        let kept = late.clone();
        let keeper = Arc::new(move |before, rows| {
            kept.lock().truncate(before as usize);
            kept.lock().extend(rows);
            Ok(())
        });
        let now = Timestamp::from_micros(self.now_us);
        let batch = batch.with_state(self.schema.clone());
        let state = StageState { summary: self.facts.to_summary(), ..self.windows.clone() };
        let batch = batch.with_stages(now, [(STAGE.to_owned(), state)].into(), keeper);
        let mut pipeline = self.spec.pipeline(&batch);
        if self.is_for_table {
            let stored = crate::StoredSchema::read(&self.schema)?;
            pipeline = pipeline.for_table(stored.table().cloned().unwrap_or_default());
        }
        let decoded = at_once(drain(pipeline))?;
        assert_eq!(decoded.reasons(), [""; 0]);
        Ok((decoded, late.lock().clone()))
    }

    fn deliver(&mut self, rows: &[Value]) -> Decoded {
        self.deliver_batch(batch_of(rows))
    }

    fn deliver_batch(&mut self, batch: Batch) -> Decoded {
        let (decoded, late) = self.prepare_batch(batch).unwrap();
        let outcome = decoded.outcome.stages[STAGE].clone();
        (self.facts, self.windows.changes) =
            (WindowFacts::of(&outcome.summary).unwrap(), outcome.changes);
        if let Some(base) = outcome.base {
            self.bases += 1;
            self.windows.base = Arc::new(move || Ok(base.clone()));
        }
        self.schema = decoded.outcome.state.clone().unwrap_or(self.schema.clone());
        self.late.extend(late);
        decoded
    }

    fn fault(&self, rows: &[Value]) -> String {
        self.prepare(rows).err().expect("the batch was taken").message
    }

    fn reasons(&self) -> Vec<&str> {
        self.late.iter().map(|row| row.reason.as_str()).collect()
    }
}

fn batch_of(rows: &[Value]) -> Batch {
    batch(&Vec::from_iter(rows.iter().map(Value::to_string)))
}

fn at(ms: i64) -> Value {
    json!({"t": ms, "k": "a"})
}

fn ms(time: &Value) -> i64 {
    Timestamp::parse(time.as_str().unwrap()).unwrap().as_micros() / 1000
}

/// Start, end and key, and the values in it.
type Model = BTreeMap<(i64, i64, String), Vec<i64>>;

/// The rules at their plainest. Says whether the row is in any window.
fn add_to_model(
    model: &mut Model,
    shape: (i64, i64),
    watermark: i64,
    row: (i64, &str, i64),
) -> bool {
    let ((size, slide), (time, key, value)) = (shape, row);
    if slide > 0 {
        let starts = (time - size + 1..=time).filter(|it| it % slide == 0 && it + size > watermark);
        let add = |start| model.entry((start, start + size, key.into())).or_default().push(value);
        return starts.map(add).count() > 0;
    }
    if time + size <= watermark {
        return false;
    }
    let (mut start, mut end, mut values) = (time, time + size, vec![value]);
    let touching = model.extract_if(.., |it, _| it.2 == key && it.0 <= time + size && it.1 >= time);
    for (session, held) in touching {
        (start, end) = (start.min(session.0), end.max(session.1));
        values.extend(held);
    }
    model.insert((start, end, key.into()), values);
    true
}

#[test]
fn windows_agree_with_a_plain_model_through_restarts_and_repeated_batches() {
    let aggregate = "n = 'count(*)', sum = 'sum(v)', min = 'min(v)', max = 'max(s)'";
    // Long keys make the state large enough to need a base.
    let padding = "x".repeat(1500);
    let shapes = [(40, 40), (50, 20), (15, 0), (90, 0), (47, 9), (60, 10)];
    for (seed, shape) in shapes.into_iter().enumerate() {
        let spans = match shape {
            (gap, 0) => format!("gap = '{gap}ms'"),
            (size, slide) => format!("size = '{size}ms', slide = '{slide}ms'"),
        };
        let window = format!("{spans}, by = ['k'], aggregate = {{ {aggregate} }}");
        let keys = keys("column = 't', delay = '150ms'", &window);
        let (mut lane, mut model) = (Lane::new(&keys), Model::new());
        let (mut rng, mut watermark, mut late) = (fastrand::Rng::with_seed(seed as u64), 0, 0);
        for number in 0..60 {
            let (mut rows, mut newest) = (Vec::new(), 0);
            for _ in 0..if number % 10 == 0 { 250 } else { rng.usize(..25) } {
                let (time, value) = (number * 20 - rng.i64(0..300), rng.i64(-99..99));
                let key = format!("{}{padding}", rng.u8(..150));
                late +=
                    usize::from(!add_to_model(&mut model, shape, watermark, (time, &key, value)));
                rows.push(
                    json!({"t": time, "k": key, "v": value, "s": format!("{}", value + 200)}),
                );
                newest = newest.max(time);
            }
            watermark = watermark.max(newest - 150);
            let abandoned = (rng.u8(..4) == 0).then(|| lane.prepare(&rows).unwrap().0.lines);
            if rng.u8(..4) == 0 {
                lane.spec = spec(&keys);
            }
            let decoded = lane.deliver(&rows);
            assert!(abandoned.is_none_or(|lines| lines == decoded.lines), "a replay differs");
            let mut found: Vec<_> = decoded.rows.iter().map(summary).collect();
            found.sort_by(|a, b| a.0.cmp(&b.0));
            let expected =
                model.extract_if(.., |window, _| window.1 <= watermark).map(|(window, values)| {
                    let (sum, max) =
                        (values.iter().sum::<i64>(), values.iter().max().unwrap() + 200);
                    (window, json!([values.len(), sum, values.iter().min(), max.to_string()]))
                });
            assert!(found == expected.collect::<Vec<_>>(), "{shape:?}, batch {number}");
            assert_eq!((lane.facts.open as usize, lane.late.len()), (model.len(), late));
        }
        assert!(late > 0 && lane.bases > 1 && lane.facts.closed > 500, "{shape:?}");
    }
}

fn summary(row: &Value) -> ((i64, i64, String), Value) {
    let window =
        (ms(&row["window_start"]), ms(&row["window_end"]), row["k"].as_str().unwrap().into());
    (window, json!([row["n"], row["sum"], row["min"], row["max"]]))
}

#[test]
fn a_small_batch_stores_its_own_changes_and_not_the_whole_state() {
    let mut lane = Lane::new(&keys(EVENT, COUNT));
    lane.deliver(&Vec::from_iter((0..10_000).map(|key| json!({"t": 1, "k": key.to_string()}))));
    (0..20).for_each(|key| drop(lane.deliver(&[json!({"t": 2, "k": key.to_string()})])));
    assert!(lane.bases == 1 && lane.windows.changes.len() < 1000);
    lane.spec = spec(&keys(EVENT, COUNT));
    let rows = lane.deliver(&[at(10_000)]).rows;
    assert_eq!(rows.iter().map(|row| row["n"].as_u64().unwrap()).sum::<u64>(), 10_020);
    assert_eq!((lane.windows.base)().unwrap(), Bytes::new());
}

#[test]
fn the_memory_of_closed_sessions_is_given_up_by_one_new_reading() {
    let mut lane = Lane::new(&keys("column = 't', delay = '5s'", &COUNT.replace("size", "gap")));
    let row =
        |key: i64| json!({"t": if key % 10 == 0 { 4000 } else { 0 }, "k": format!("{key:0999}")});
    lane.deliver(&Vec::from_iter((0..3000).map(row)));
    assert_eq!((lane.deliver(&[at(15_000)]).rows.len(), lane.bases), (2700, 2));
    lane.deliver(&[at(15_001)]);
    lane.windows.base = Arc::new(|| Err(Fault::halt("the base was read again")));
    assert_eq!(lane.deliver(&[at(19_000)]).rows.len(), 300);
}

#[test]
fn a_watermark_that_is_reset_does_not_bring_closed_windows_back_from_the_base() {
    let keys = keys("column = 't', delay = '10s'", COUNT);
    let mut lane = Lane::new(&keys);
    let rows = (0..20_000).map(|key| json!({"t": key % 2 * 10_000, "k": key.to_string()}));
    lane.deliver(&Vec::from_iter(rows));
    assert_eq!(lane.deliver(&[at(20_000)]).rows.len(), 10_000);
    lane.facts.watermark = None;
    lane.deliver(&[at(1)]);
    lane.spec = spec(&keys);
    assert_eq!(lane.deliver(&[at(20_000)]).rows.len(), 1);
}

#[test]
fn results_have_sparks_types_and_decimals_are_exact() {
    let aggregate = "n = 'count(list)', sv = 'sum(v)', av = 'avg(v)', sp = 'sum(p)', ap = 'avg(p)', \
                     sf = 'sum(f)', lf = 'min(f)', sd = 'sum(d)', hi = 'max(t)'";
    let mut lane = Lane::new(&keys(EVENT, &format!("size = '1s', aggregate = {{ {aggregate} }}")));
    let big = "900000000000000000000000000000000000.01";
    let row = |t, v, p, f, d: &str| json!({"t": t, "v": v, "p": p, "f": f, "d": d});
    lane.deliver(&[row(1, i64::MAX, "-0.01", 0.5, big), row(3, i64::MAX, "-0.01", -1.5, big)]);
    lane.spec = spec(&keys(EVENT, &format!("size = '1s', aggregate = {{ {aggregate} }}")));
    let closed = lane.deliver(&[row(2, -i64::MAX, "0", 4.0, &format!("-{big}")), at(1000)]);
    let types = "n bigint, sv bigint, av double, sp decimal(15,2), ap decimal(9,6), sf double, \
                 lf float, sd decimal(38,2), hi timestamp";
    assert_eq!(closed.columns()[2..].join(", "), types);
    let results = format!(
        r#""n":0,"sv":{},"av":3.0744573456182584e+18,"sp":-0.02,"ap":-0.006667,"sf":3.0,"lf":-1.5,"sd":{big},"hi":"1970-01-01T00:00:00.003Z"}}"#,
        i64::MAX
    );
    assert!(closed.lines[0].ends_with(&results), "{}", closed.lines[0]);
}

#[test]
fn a_result_that_overflows_is_kept_with_its_exact_value() {
    let mut lane = Lane::new(&keys(EVENT, "size = '1s', by = ['k'], aggregate = { x = 'sum(v)' }"));
    let row = |key, value| json!({"t": 0, "k": key, "v": value});
    let closed = lane.deliver(&[row("big", i64::MAX), row("big", 1), row("fine", 1), at(1000)]);
    assert_eq!((closed.rows.len(), &closed.rows[0]["k"]), (1, &json!("fine")));
    assert_eq!(lane.reasons(), ["`x` is 9223372036854775808, which overflows bigint"]);
}

#[test]
fn processing_time_comes_from_the_plan_and_asks_for_a_batch_at_the_windows_end() {
    let mut lane = Lane::new(&keys("time = 'processing', delay = '1s'", COUNT));
    lane.now_us = 25_000_000;
    let wake_at = lane.deliver(&[at(0), at(0)]).outcome.wake_at;
    assert_eq!(wake_at, Some(Timestamp::from_micros(31_000_000)));
    lane.now_us = 31_000_000;
    let closed = lane.deliver(&[]);
    assert_eq!((ms(&closed.rows[0]["window_start"]), &closed.rows[0]["n"]), (20_000, &json!(2)));
    assert_eq!(closed.outcome.wake_at, None);
    lane.now_us = 5_000_000;
    lane.deliver(&[at(0)]);
    assert_eq!((lane.facts.open, lane.late.len()), (1, 0), "the clock was set back");
}

#[test]
fn idle_closes_only_windows_that_the_clock_has_passed_and_only_after_real_quiet() {
    let keys = keys("column = 't', delay = '1h', idle = '1m'", COUNT);
    let mut lane = Lane::new(&keys);
    let started_us = lane.now_us;
    lane.now_us -= 3_600_000_000;
    lane.deliver(&[at(1000)]);
    lane.now_us = started_us + 1_000_000;
    let after_downtime = lane.deliver(&[]);
    assert_eq!(after_downtime.rows.len(), 0);
    lane.now_us = after_downtime.outcome.wake_at.unwrap().as_micros();
    assert_eq!(lane.deliver(&[]).rows.len(), 1);
    assert_eq!(lane.facts.watermark, Some(Timestamp::from_micros(10_000_000)));

    let wake_at = lane.deliver(&[at(lane.now_us / 1000)]).outcome.wake_at.unwrap();
    lane.now_us += 120_000_000;
    assert_eq!(lane.deliver(&[]).rows.len(), 0, "honest rows may still come");
    lane.now_us = wake_at.as_micros();
    assert_eq!(lane.deliver(&[]).rows.len(), 1);
}

#[test]
fn extreme_times_are_set_aside() {
    for window in [COUNT, "gap = '1h', aggregate = { n = 'count(*)' }"] {
        let mut lane = Lane::new(&keys("column = 't', max_future = '1d'", window));
        lane.deliver(&[at(253_402_300_799_000), at(-62_135_596_800_000), json!({})]);
        assert_eq!(
            lane.reasons(),
            [super::triage::FUTURE, super::triage::LATE, super::triage::NO_TIME]
        );
        assert_eq!((lane.facts.open, lane.facts.watermark), (0, None));
    }
}

#[test]
fn a_row_from_a_fast_clock_counts_and_moves_the_watermark_only_to_its_arrival() {
    let mut lane = Lane::new(&keys("column = 't'", COUNT));
    let now = lane.now_us / 1000;
    lane.deliver(&[at(now + 50 * 60_000)]);
    lane.deliver(&[at(now + 1)]);
    assert_eq!((lane.reasons().len(), lane.facts.open), (0, 2));
}

#[test]
fn an_edit_that_would_mix_two_definitions_pauses_until_the_windows_are_set_aside() {
    let mut lane = Lane::new(&keys(EVENT, COUNT));
    lane.deliver(&[at(1), at(2)]);
    for (edited, named) in [
        (keys(EVENT, &COUNT.replace("10s", "5s")), "`size`"),
        (keys(EVENT, &COUNT.replace("'k'", "'s'")), "`by`"),
        (keys(EVENT, &COUNT.replace("*", "v")), "`aggregate`"),
        (keys("time = 'processing'", COUNT), "the watermark's time"),
        (SCHEMA.to_owned(), "no `window`"),
    ] {
        lane.spec = spec(&edited);
        assert!(lane.fault(&[]).contains(named), "{named}");
    }
    lane.spec = spec(&keys("column = 't', delay = '1s'", &COUNT.replace("n =", "rows =")));
    assert_eq!(lane.prepare(&[at(11_000)]).unwrap().0.rows[0]["rows"], 2);
    (lane.spec, lane.facts.must_set_aside) = (spec(SCHEMA), true);
    assert_eq!(lane.deliver(&[at(3)]).rows[0]["k"], "a");
    assert!(lane.late[0].json.ends_with(br#""k":"a","n":2}"#) && lane.facts.open == 0);
}

#[test]
fn a_result_cannot_change_its_type_in_a_table() {
    let mut lane = Lane { is_for_table: true, ..Lane::new(&keys("time = 'processing'", COUNT)) };
    lane.deliver(&[at(0)]);
    lane.now_us += 10_000_000;
    assert_eq!(lane.deliver(&[]).rows.len(), 1);
    lane.spec = spec(&keys("time = 'processing'", &COUNT.replace("count(*)", "max(s)")));
    assert!(lane.fault(&[at(0)]).contains("written as bigint, and cannot become string"));
}

#[test]
fn inferred_columns_may_come_late_in_a_batch_and_open_totals_widen_with_them() {
    let keys = "watermark.time = 'processing'\nwindow = { size = '1s', aggregate.x = 'sum(v)' }";
    let mut lane = Lane::new(keys);
    assert!(lane.fault(&[json!({"w": 1})]).contains("unknown column `v`"));
    let mut rows = vec![json!({"w": "x".repeat(600_000)}); 3];
    rows.extend([json!({"v": 1}), json!({"v": 2})]);
    lane.deliver(&rows);
    lane.deliver(&[json!({"v": 2.5}), json!({"v": "n/a"}), json!({"v": 4, "w": {"not": "text"}})]);
    lane.now_us += 1_000_000;
    assert_eq!(lane.deliver(&[]).rows[0]["x"], 9.5);
    assert!(lane.reasons().is_empty());
}

#[test]
fn without_a_window_rows_pass_unless_they_are_past_max_future() {
    let mut lane = Lane::new(&format!("{SCHEMA}\nwatermark = {{ {EVENT}, max_future = '1h' }}"));
    lane.deliver(&[at(9000)]);
    let passed = lane.deliver(&[at(1), at(253_402_300_799_000), json!({})]);
    assert_eq!((passed.rows.len(), lane.reasons()), (2, vec![super::triage::FUTURE]));
    assert_eq!(lane.facts.watermark, Some(Timestamp::from_micros(9_000_000)));
}

#[test]
fn stored_windows_keep_their_golden_bytes_and_damage_is_a_fault() {
    let aggregate = "n = 'count(*)', x = 'sum(v)', y = 'avg(f)', lo = 'min(p)', hi = 'max(s)'";
    let totals = b"\x01\x01\x05\x00\x01\0\0\0\0\0\0\xe0\x3f\x01\xc8\x01\x01\x01z";
    for (spans, stored_spans, windows) in [
        (
            "size = '1s'",
            r#"{"fixed":{"size_us":1000000,"slide_us":1000000}}"#,
            &b"\x00\x01\x03\x01\x01a"[..],
        ),
        ("gap = '1ms'", r#"{"session":{"gap_us":1000}}"#, b"\x03\x01\x01a\x01\x00\xd0\x0f"),
    ] {
        let keys = keys(EVENT, &format!("{spans}, by = ['k'], aggregate = {{ {aggregate} }}"));
        let mut lane = Lane::new(&keys);
        lane.now_us = 7;
        lane.deliver(&[json!({"t": 0, "k": "a", "v": -3, "f": 0.5, "p": 1, "s": "z"})]);
        let whole = lane.windows.changes.clone();
        let header = format!(
            r#""watermark_us":0,"quiet_since_us":7,"has_base":false,"carried_bytes":0,"layout":{{"time":"t","spans":{stored_spans},"by":[{{"name":"k","type":"string"}}],"measures":[{{"function":"count","column":null,"result":{{"name":"n","type":"bigint"}}}},"#
        );
        assert!(String::from_utf8_lossy(&whole).contains(&header), "{whole:?}");
        assert!(whole[0] == 2 && whole.ends_with(&[b"}", windows, totals].concat()), "{whole:?}");
        lane.windows.changes = whole.slice(..whole.len() - 1);
        assert!(lane.fault(&[]).contains("cannot be read"));
        lane.windows.changes = [&[3], &whole[1..]].concat().into();
        assert!(lane.fault(&[]).contains("upgrade Forebay"));
    }
}

#[test]
fn what_cannot_work_is_refused_at_its_key() {
    let count = "aggregate = { n = 'count(*)' }";
    let window = |rest: &str| keys(EVENT, &format!("size = '1m', {rest}"));
    for (keys, expected) in [
        (keys("column = 'tt'", COUNT), "watermark.column: unknown column `tt`; did you mean `t`?"),
        (
            keys("column = 'k'", COUNT),
            "watermark.column: the column `k` is string, not a timestamp",
        ),
        (keys("delay = '1s'", COUNT), "watermark: event time needs a `column`"),
        (keys("time = 'processing', idle = '1s'", COUNT), "watermark.idle: `idle` has no effect"),
        (keys("column = 't', max_future = 'no'", COUNT), "watermark.max_future: `no` is not a dur"),
        ("watermark.column = 't'".to_owned(), "watermark.column: the column `t` would not be a"),
        ("watermark.column = '_published_at'".to_owned(), "watermark.column: unknown column"),
        (format!("window = {{ {COUNT} }}"), "window: without a `watermark`"),
        (keys(EVENT, count), "window: the window has no length"),
        (window(&format!("slide = '2m', {count}")), "window.slide: a slide of 2m is larger"),
        (window(&format!("slide = '1ms', {count}")), "window.slide: each row would be in over"),
        (window(&format!("slide = 0, {count}")), "window.slide: this cannot be 0"),
        (window(&format!("gap = '1m', {count}")), "window.gap: a session has no `size`"),
        (window(&format!("by = ['list'], {count}")), "window.by.0: rows cannot be grouped"),
        (window("aggregate = {}"), "window.aggregate: the window has no output"),
        (window("aggregate.x = 'sum(k)'"), "window.aggregate.x: sum(k) cannot be taken of string"),
        (window("aggregate.x = 'sum(*)'"), "window.aggregate.x: only count takes `*`"),
        (window("aggregate.x = 'mean(v)'"), "window.aggregate.x: unknown function `mean`"),
        (window("aggregate.x = 'v'"), "window.aggregate.x: `v` is not an aggregate"),
        (
            window("by = ['k'], aggregate.K = 'min(v)'"),
            "window.aggregate.K: the window's rows already",
        ),
    ] {
        let error = try_spec(&keys).unwrap_err().to_string();
        assert!(error.starts_with(expected), "{error}");
    }
}
