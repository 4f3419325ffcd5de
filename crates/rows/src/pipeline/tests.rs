//! Stages other than windows, to show that the pipeline is all that they need.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::Int64Type;
use arrow_array::{Int64Array, RecordBatch};
use arrow_schema::Schema;
use forebay_core::settings::SettingError;
use forebay_core::{Fault, Rejection, StageState, StageUpdate, Timestamp};
use serde_json::{Value, json};

use super::{Effects, Input, Pass, Rows, Stage, StageKind};
use crate::RowSpec;
use crate::fuzz::at_once;
use crate::testing::{Decoded, batch, decode, drain, spec};
use crate::types::{Field, Type};

const SCHEMA: &str = "schema.columns = [{ name = 't', type = 'timestamp', pattern = 'epoch_ms' }, \
    { name = 'n', type = 'bigint' }]";

fn numbers(rows: &Rows) -> Vec<i64> {
    rows.batch["n"].as_primitive::<Int64Type>().iter().map(Option::unwrap_or_default).collect()
}

/// Drops a row whose `n` is 0, rejects the message of a negative one, and adds a running `total`.
struct RunningTotal;

struct Adding {
    total: i64,
    output: Vec<Field>,
}

impl Stage for RunningTotal {
    fn kind(&self) -> StageKind {
        StageKind::Projection
    }

    fn output(&self, input: &[Field]) -> Result<Vec<Field>, SettingError> {
        if !input.iter().any(|field| field.name == "n") {
            return Err(SettingError::new("there is no `n`"));
        }
        Ok([input, &[Field::new("total", Type::BigInt)]].concat())
    }

    fn begin(self: Arc<Self>, input: &Input<'_>, _: &mut Effects) -> Result<Box<dyn Pass>, Fault> {
        let stored = input.batch.stage_state("total").changes;
        let total = stored[..].try_into().map_or(0, i64::from_le_bytes);
        let output = input.fields.map(|fields| self.output(fields).unwrap()).unwrap_or_default();
        Ok(Box::new(Adding { total, output }))
    }
}

impl Pass for Adding {
    fn process(&mut self, mut rows: Rows, effects: &mut Effects) -> Result<Option<Rows>, Fault> {
        let (numbers, mut totals) = (numbers(&rows), Vec::new());
        for (seq, number) in rows.seqs.iter().zip(&numbers) {
            if *number < 0 {
                effects.reject(*seq, Rejection::new("it is negative"));
            }
            self.total += number.max(&0);
            totals.push(self.total);
        }
        let schema = Schema::new(Vec::from_iter(self.output.iter().map(Field::to_arrow)));
        let columns = [rows.batch.columns(), &[Arc::new(Int64Array::from(totals))]].concat();
        rows.batch = RecordBatch::try_new(schema.into(), columns).unwrap();
        Ok(rows.filter(|_, row| numbers[row] != 0))
    }

    fn finish(self: Box<Self>, effects: &mut Effects) -> Result<Vec<Rows>, Fault> {
        let changes = self.total.to_le_bytes().to_vec().into();
        effects.save("total", StageUpdate { changes, ..StageUpdate::default() });
        Ok(Vec::new())
    }
}

/// Takes batches through a pipeline, and commits their stages' state as a lane does.
struct Lane(RowSpec, BTreeMap<String, StageState>);

impl Lane {
    fn prepare(&self, bodies: &[&str]) -> Decoded {
        let set_aside = Arc::new(|_, rows| panic!("these were set aside: {rows:?}"));
        let batch = batch(bodies).with_stages(Timestamp::now(), self.1.clone(), set_aside);
        at_once(drain(self.0.pipeline(&batch).with_origin())).unwrap()
    }

    fn commit(&mut self, bodies: &[&str]) -> Decoded {
        let decoded = self.prepare(bodies);
        for (name, StageUpdate { summary, changes, .. }) in decoded.outcome.stages.clone() {
            self.1.insert(name.into(), StageState { summary, changes, ..StageState::default() });
        }
        decoded
    }
}

fn column(decoded: &Decoded, name: &str) -> Value {
    decoded.rows.iter().map(|row| row[name].clone()).collect()
}

#[test]
fn a_stage_drops_rows_rejects_whole_messages_and_adds_a_column() {
    let mut lane = Lane(spec("").with_stage(Arc::new(RunningTotal)), BTreeMap::new());
    let decoded =
        lane.commit(&[r#"[{"n":0},{"n":2}]"#, "{", r#"[{"n":3},{"n":-1}]"#, r#"{"n":4}"#]);
    assert_eq!(column(&decoded, "n"), json!([2, 4]));
    assert_eq!(column(&decoded, "total"), json!([2, 9]));
    assert_eq!(
        (column(&decoded, "_seq"), column(&decoded, "_row")),
        (json!([0, 3]), json!([1, 0]))
    );
    assert_eq!(Vec::from_iter(decoded.outcome.rejections.iter().map(|it| it.0)), [1, 2]);
    assert_eq!(decoded.reasons()[1], "it is negative");
}

#[test]
fn a_stages_state_moves_only_with_a_commit() {
    let mut lane = Lane(spec(SCHEMA).with_stage(Arc::new(RunningTotal)), BTreeMap::new());
    lane.commit(&[r#"{"n":5}"#]);
    lane.prepare(&[r#"{"n":100}"#]);
    lane.commit(&[]);
    assert_eq!(column(&lane.commit(&[r#"{"n":1}"#]), "total"), json!([6]));
    assert_eq!(lane.0.fixed_fields().unwrap().last().unwrap().name, "total");
}

#[test]
fn a_window_gets_the_rows_and_columns_of_the_stage_before_it() {
    let keys = "watermark = { column = 't' }\n\
        window = { size = '10s', aggregate = { rows = 'count(*)', last = 'max(total)' } }";
    // `total` is declared only to get past the config's check, which this stage is no part of.
    let declared = SCHEMA.replace("}]", "}, { name = 'total', type = 'bigint' }]");
    let windowing = spec(&format!("{declared}\n{keys}")).windowing().cloned();
    let spec = spec(SCHEMA).with_stage(Arc::new(RunningTotal)).with_windowing(windowing);
    let mut lane = Lane(spec, BTreeMap::new());
    let first = lane.commit(&[r#"{"t":1,"n":5}"#, r#"{"t":2,"n":0}"#, r#"{"t":99000,"n":-1}"#]);
    assert_eq!((first.rows.len(), first.reasons()), (0, vec!["it is negative"]));
    let second = lane.commit(&[r#"{"t":3,"n":2}"#, r#"{"t":10000,"n":1}"#]);
    assert_eq!((column(&second, "rows"), column(&second, "last")), (json!([2]), json!([7])));
    assert_eq!(Vec::from_iter(second.outcome.stages.into_keys()), ["total", "windows"]);
}

#[test]
fn a_stage_starts_over_with_the_decoder_and_may_wait_for_a_column() {
    let spec = spec("").with_stage(Arc::new(RunningTotal));
    let long = |n: &str| format!(r#"{{{n}"text":"{}"}}"#, "x".repeat(1 << 20));
    let wider = decode(&spec, &[long(r#""n":1,"#), r#"{"n":2,"new":true}"#.into()]);
    assert_eq!((wider.starts, column(&wider, "total")), (2, json!([1, 3])));
    let late = decode(&spec, &[long(""), r#"{"n":2}"#.into()]);
    assert_eq!((late.starts, column(&late, "total")), (1, json!([2])));
    let fault = at_once(drain(spec.pipeline(&batch(&[r#"{"m":1}"#])))).err().unwrap();
    assert!(fault.message.contains("there is no `n`"), "{fault}");
}
