use serde_json::{Value, json};

use crate::StoredSchema;
use crate::fuzz::at_once;
use crate::testing::{Decoded, Log, batch, decode, drain, in_batches, spec};

fn infer(bodies: &[&str]) -> Decoded {
    decode(&spec(""), bodies)
}

#[test]
fn objects_become_structs_and_arrays_lists() {
    let decoded = infer(&[
        r#"{"id":1,"ok":true,"who":{"name":"Zoë\n"},"lines":[{"n":1,"p":2},{"p":2.5}]}"#,
        r#"{"lines":[],"who":null,"id":-2}"#,
    ]);
    assert_eq!(
        decoded.columns(),
        [
            "id bigint",
            "ok boolean",
            "who struct<name:string>",
            "lines array<struct<n:bigint,p:double>>",
            "_rescued json"
        ]
    );
    assert_eq!(
        decoded.lines,
        [
            r#"{"id":1,"ok":true,"who":{"name":"Zoë\n"},"lines":[{"n":1,"p":2.0},{"n":null,"p":2.5}],"_rescued":null}"#,
            r#"{"id":-2,"ok":null,"who":null,"lines":[],"_rescued":null}"#
        ]
    );
}

#[test]
fn a_column_that_is_all_null_has_its_stored_type_or_none() {
    let (null, text) = (r#"{"id":1,"city":null}"#, r#"{"id":2,"city":"Pune"}"#);
    let decoded = in_batches(&spec(""), &[&[null], &[text], &[null]]);
    assert_eq!(decoded[0].columns(), ["id bigint", "_rescued json"]);
    assert_eq!(decoded[1].columns(), ["id bigint", "city string", "_rescued json"]);
    assert_eq!(decoded[2].schema, decoded[1].schema);
}

#[test]
fn empty_objects_and_arrays_are_values_before_their_types_are_known() {
    let empty = r#"{"opts":{},"tags":[],"deep":{"a":[null,{}]}}"#;
    assert_eq!(
        Log::of(&spec(""), &[empty], 1).rows(),
        [json!({"opts": {}, "tags": [], "deep": {"a": [null, {}]}})]
    );
    for size in [1, 2] {
        let log = Log::of(&spec(""), &[empty, r#"{"opts":{"a":1},"tags":[null,2]}"#], size);
        assert_eq!(log.columns()[..2], ["opts struct<a:bigint>", "tags array<bigint>"]);
        let rows = log.rows();
        assert_eq!(
            [&rows[0]["opts"], &rows[0]["tags"], &rows[1]["tags"]],
            [&json!({"a": null}), &json!([]), &json!([null, 2])]
        );
    }
    assert_eq!(infer(&["{}"]).lines, [r#"{"_rescued":null}"#]);
}

#[test]
fn a_key_of_another_case_shares_its_column_until_one_object_has_both() {
    let bodies =
        [r#"{"userId":1}"#, r#"{"UserId":2}"#, r#"{"USERID":4,"userId":3}"#, r#"{"USERID":5}"#];
    for size in [1, 4] {
        assert_eq!(
            json!(Log::of(&spec(""), &bodies, size).rows()),
            json!([{"userId": 1}, {"userId": 2}, {"userId": 3, "USERID_2": 4}, {"USERID_2": 5}])
        );
    }
}

#[test]
fn names_that_collide_get_a_suffix_that_stays() {
    let first = r#"{"Id":1,"id":2,"_SEQ":3,"":4,"a\u0000b":5,"s":{"x":1,"X":2}}"#;
    let decoded = in_batches(&spec(""), &[&[first], &[r#"{"id_2":6,"id":7}"#]]);
    assert_eq!(
        decoded[0].lines,
        [r#"{"Id":1,"id_2":2,"_SEQ_2":3,"_":4,"a_b":5,"s":{"x":1,"X_2":2},"_rescued":null}"#]
    );
    assert_eq!(
        (&decoded[1].rows[0]["id_2"], &decoded[1].rows[0]["id_2_2"]),
        (&json!(7), &json!(6))
    );
}

#[test]
fn of_a_repeated_key_the_last_is_in_the_column_and_the_others_are_rescued() {
    assert_eq!(
        infer(&[r#"{"a":"x","s":{"b":[1],"b":[2]},"a":"y","a":"z"}"#]).lines,
        [r#"{"a":"z","s":{"b":[2]},"_rescued":{"$.a":"x","$.s.b":[1],"$.a#2":"y"}}"#]
    );
}

#[test]
fn a_bad_message_leaves_no_row_and_no_column() {
    let bad = [r#"[{"a":5,"l":["x"]},{"new":1,"a":1.5,"l":["y","#, r#"{"a":"no","l":["z"]} x"#];
    let decoded = infer(&[r#"{"a":1,"l":["p"]}"#, bad[0], bad[1], r#"{"l":["q"]}"#]);
    assert_eq!(
        decoded.lines,
        [r#"{"a":1,"l":["p"],"_rescued":null}"#, r#"{"a":null,"l":["q"],"_rescued":null}"#]
    );
    assert_eq!((decoded.reasons().len(), decoded.outcome.rescued), (2, 0));
}

fn long_batch(last: &[&str]) -> Vec<String> {
    let filler = format!(r#"{{"n":1,"text":"{}"}}"#, "x".repeat(300_000));
    std::iter::repeat_n(filler, 12).chain(last.iter().map(|it| it.to_string())).collect()
}

#[test]
fn only_something_new_after_the_first_chunk_makes_the_target_start_over() {
    assert_eq!(decode(&spec(""), &long_batch(&[])).starts, 1);
    assert_eq!(decode(&spec(""), &long_batch(&[r#"{"new":1,"#])).starts, 1);

    let late = long_batch(&[r#"{"n":0.5}"#, "oops", r#"{"new":true}"#]);
    let optimistic = decode(&spec(""), &late);
    assert_eq!(optimistic.columns(), ["n double", "text string", "new boolean", "_rescued json"]);
    assert_eq!((optimistic.starts, optimistic.reasons().len()), (2, 1));

    let settled = at_once(drain(spec("").pipeline(&batch(&late)).settled())).unwrap();
    assert_eq!((settled.starts, &settled.lines), (1, &optimistic.lines));
    assert_eq!(settled.outcome.state, optimistic.outcome.state);
}

#[test]
fn keys_past_the_column_limit_are_rescued() {
    let wide: Value = (0..4100).map(|id| (format!("u{id}"), json!({"n": id}))).collect();
    let decoded = in_batches(&spec(""), &[&[wide.to_string()], &[r#"{"more":1}"#.into()]]);
    assert_eq!(decoded[0].columns().len(), 4001);
    assert_eq!(decoded[0].rows[0]["_rescued"]["$.u4099"], json!({"n": 4099}));
    assert_eq!(decoded[1].rows[0]["_rescued"], json!({"$.more": 1}));
    assert_eq!(decoded[1].outcome.state, None);
}

#[test]
fn a_message_with_thousands_of_keys_costs_later_ones_nothing() {
    let wide: Value = (0..3990).map(|id| (format!("k{id}"), json!(id))).collect();
    let long = json!(vec![json!({"id": 1}); 20_000]).to_string();
    let bodies = [r#"{"id":1}"#, &long, &wide.to_string(), r#"{"id":2,"note":null}"#, &long];
    let mut stream = spec("").message_form().read(&batch(&bodies));
    let chunks = std::iter::from_fn(|| at_once(stream.next()).unwrap());
    let sent: Vec<_> = chunks.flatten().map(|it| it.message.body.unwrap()).collect();
    assert_eq!((sent.len(), stream.finish().rejections), (40_003, vec![]));
    assert_eq!(sent[20_002], r#"{"id":2,"note":null,"_rescued":null}"#);
    assert!(sent[20_003..].iter().all(|body| body == r#"{"id":1,"_rescued":null}"#));
}

#[test]
fn what_is_too_deep_for_parquet_readers_is_kept_as_json() {
    let body = format!("{}1{}", r#"{"a":"#.repeat(128), "}".repeat(128));
    let decoded = infer(&[&body]);
    assert_eq!(decoded.columns()[0], format!("a {}json{}", "struct<a:".repeat(20), ">".repeat(20)));
    assert_eq!(decoded.lines, [format!(r#"{},"_rescued":null}}"#, &body[..body.len() - 1])]);
    assert!(StoredSchema::read(&decoded.outcome.state.unwrap()).is_ok());
}

#[test]
fn rows_repeat_the_fields_around_them() {
    let body = r#"{"id":7,"job":{"steps":[{"id":1},{"id":2}],"name":"ci"},"who":{"n":"x"}}"#;
    for rows in ["$.job.steps[*]", "job.steps"] {
        let decoded = decode(&spec(&format!("rows = '{rows}'")), &[body]);
        assert_eq!(
            decoded.lines,
            [1, 2].map(|id| format!(
                r#"{{"id":{id},"id_2":7,"who":{{"n":"x"}},"job_name":"ci","_rescued":null}}"#
            ))
        );
        assert!(decoded.reasons().is_empty());
    }
}

#[test]
fn the_schema_to_paste_reads_the_same_values() {
    let body = r#"{"id":7,"l":[{"id":1,"Id":2,"a b":{"x`":[1.5],"X`":"s"},"_seq":"q"}]}"#;
    let inferring = spec("rows = '$.l[*]'");
    let inferred = decode(&inferring, &[body]);
    let stored = StoredSchema::read(inferred.outcome.state.as_ref().unwrap()).unwrap();
    let columns = inferring.columns_of(&stored).unwrap().columns_toml();
    let declared =
        spec(&format!("rows = '$.l[*]'\nunknown = 'rescue'\nschema.columns = {columns}"));
    assert_eq!(decode(&declared, &[body]).lines, inferred.lines);
    assert_eq!(declared.check_against(&stored.columns), Ok(()));
}

#[test]
fn the_stored_schema_keeps_its_golden_bytes_reads_the_first_version_and_refuses_a_newer() {
    let first = r#"{"version":1,"table":true,"columns":[{"name":"a","type":{"array":"double"}},{"name":"A_2","type":{"struct":[{"name":"b","type":"string"}]},"key":"A"}],"parents":[{"name":"id","type":"bigint","key":"$root.id"}]}"#;
    let golden = r#"{"version":2,"table":false,"columns":[{"name":"a","type":{"array":{"type":{"scalar":"double"},"seen":{"values":1}}},"seen":{"values":1}},{"name":"A_2","key":"A","type":{"struct":[{"name":"b","type":{"scalar":"string"},"seen":{"values":1}}]},"seen":{"values":1}},{"name":"id","key":"$root.id","role":"outer","type":{"scalar":"bigint"},"seen":{"values":1}}]}"#;
    let (spec, body) = (spec("rows = '$.l'"), r#"{"id":1,"l":[{"a":[0.5],"A":{"b":"x"}}]}"#);
    for state in ["", first] {
        let decoded = at_once(drain(spec.pipeline(&batch(&[body]).with_state(state)))).unwrap();
        assert_eq!(String::from_utf8(decoded.outcome.state.unwrap()).unwrap(), golden);
    }
    let newer = StoredSchema::read(br#"{"version":3,"columns":7}"#).unwrap_err();
    assert!(newer.message.contains("upgrade"), "{newer}");
}

#[test]
fn a_path_that_finds_nothing_rejects_its_message_and_an_empty_list_does_not() {
    let keys = "rows = '$.orders[*].lines'";
    let empty = [r#"{"orders":[]}"#, r#"{"orders":[{"lines":[]},{}]}"#, "[]"];
    let missing = [
        (r#"{"Orders":[]}"#, "the document has no `orders` (it has `Orders`)"),
        (r#"{"orders":null}"#, "$.orders is null"),
        (r#"{"orders":[{"id":1}]}"#, "$.orders[*] has no `lines`"),
        (r#"{"orders":[{"lines":null}]}"#, "$.orders[*].lines is null"),
        ("{\"orders\":[{\"lines\":[1]}]}\n{}", "the document has no `orders`"),
    ];
    let delivered = decode(&spec(keys), &empty);
    assert_eq!((delivered.reasons(), delivered.outcome.no_rows), (vec![], 3));
    for (body, cause) in missing {
        let refused = decode(&spec(keys), &[body]);
        assert!(
            refused.rows.is_empty() && refused.reasons()[0].contains(cause),
            "{:?}",
            refused.reasons()
        );
    }
    let skipped = decode(&spec(&format!("{keys}\nmissing_rows = 'skip'")), &missing.map(|it| it.0));
    assert_eq!((skipped.reasons(), skipped.outcome.no_rows, skipped.rows.len()), (vec![], 4, 1));
}

#[test]
fn the_key_that_a_star_walks_is_a_column_that_can_be_declared() {
    let (keys, body) = ("rows = '$.by_id.*'", r#"{"by_id":{"a7":{"n":1},"b":{"n":2}}}"#);
    let inferred = decode(&spec(keys), &[body]);
    assert_eq!(inferred.lines[1], r#"{"n":2,"by_id_key":"b","_rescued":null}"#);
    let stored = StoredSchema::read(inferred.outcome.state.as_ref().unwrap()).unwrap();
    let columns = spec(keys).columns_of(&stored).unwrap().columns_toml();
    let declared = spec(&format!("{keys}\nunknown = 'rescue'\nschema.columns = {columns}"));
    assert_eq!(decode(&declared, &[body]).lines, inferred.lines);
}

#[test]
fn a_final_bracketed_star_takes_an_object_as_one_row() {
    let bodies = [r#"{"id":1,"l":[{"sku":"a","qty":1}]}"#, r#"{"id":2,"l":{"sku":"b","qty":2}}"#];
    let declared = "schema.columns = [{ name = 'sku', type = 'string', path = '$.l[*].sku' },
        { name = 'qty', type = 'int' }, { name = 'id', type = 'int', path = '$.id' }]";
    for schema in ["", declared] {
        let rows = |path| decode(&spec(&format!("rows = '{path}'\n{schema}")), &bodies).rows;
        let found = rows("$.l[*]");
        assert_eq!(found, rows("$.l"));
        let values = found.iter().map(|row| json!([row["id"], row["sku"], row["qty"]]));
        assert_eq!(values.collect::<Vec<_>>(), [json!([1, "a", 1]), json!([2, "b", 2])]);
    }
    let values = |path, body| {
        let rows = decode(&spec(&format!("rows = '{path}'")), &[body]).rows;
        rows.iter().map(|row| row["value"].clone()).collect::<Vec<_>>()
    };
    assert_eq!(values("$.l.*", r#"{"l":{"a":1,"b":2}}"#), [1, 2]);
    assert_eq!(values("$.l[*]", r#"{"l":[[1,2],[3]]}"#), [json!([1, 2]), json!([3])]);
    assert_eq!(values("$.l[*][*]", r#"{"l":[[1,2],[3]]}"#), [1, 2, 3]);
}
