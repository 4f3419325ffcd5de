use proptest::prelude::*;
use serde_json::{Value, json};

use crate::testing::{decode, spec, try_spec};

const SCHEMA: &str = "schema.columns = [{ name = 'order_id', type = 'int' }, \
                      { name = 'name', type = 'string' }, { name = 'total', type = 'decimal(9,2)' }]";

fn rows(keys: &str, body: impl AsRef<[u8]>) -> Result<Value, String> {
    let mut decoded = decode(&spec(&format!("format = 'csv'\n{keys}")), &[body]);
    if let Some(reason) = decoded.reasons().first() {
        return Err((*reason).to_owned());
    }
    decoded.rows.iter_mut().for_each(|row| _ = row.as_object_mut().unwrap().remove("_rescued"));
    Ok(decoded.rows.into())
}

#[test]
fn a_table_as_people_save_it_gives_the_rows_of_a_clean_one() {
    let clean = "order_id,name,total\n007,\"Smith, Ann\",9.50\n8,\"a\nb\",\n";
    let expected = json!([
        {"order_id": "007", "name": "Smith, Ann", "total": "9.50"},
        {"order_id": "8", "name": "a\nb", "total": null},
    ]);
    let semicolons = "order_id;name;total\n007;Smith, Ann;9.50\n8;\"a\nb\";\n";
    let mut bodies = vec![
        "order_id, name, total\n007, \"Smith, Ann\", 9.50\n8, \"a\nb\", \n".to_owned(),
        " order_id ,name , total\r\n007,\"Smith, Ann\",9.50\r\n\r\n,,\r\n8,\"a\nb\",".to_owned(),
        "order_id,name,total\r007,\"Smith, Ann\",9.50\rorder_id,name,total\r8,\"a\nb\",\r"
            .to_owned(),
        format!("sep=;\n{semicolons}"),
        format!("Region;North;\nDate;2025-03-01;\n;;\n{semicolons}"),
        format!("Orders;;\n;;\n{semicolons}"),
    ];
    for table in [clean, semicolons, &semicolons.replace(';', "\t"), &semicolons.replace(';', "|")]
    {
        let above = [
            "",
            "\u{FEFF}",
            "\n\n",
            "Orders\n",
            "Orders of March\nExported today\n\n",
            "Orders, March\n\n",
            "Orders, March 2025\n",
        ];
        bodies.extend(above.map(|above| format!("{above}{table}")));
    }
    for body in &bodies {
        assert_eq!(rows("", body), Ok(expected.clone()), "{body:?}");
        assert_eq!(rows(SCHEMA, body), rows(SCHEMA, clean), "{body:?}");
    }
    let other_names = clean.replace("order_id,name,total", "Order ID,NAME,Total");
    assert_eq!(
        rows(SCHEMA, other_names).unwrap()[0],
        json!({"order_id": 7, "name": "Smith, Ann", "total": 9.5})
    );
}

#[test]
fn a_doubt_names_the_key_that_settles_it() {
    for (keys, body, key) in [
        ("", "1,Ann,9.5\n2,Bob,3\n", "csv.header"),
        ("", "Ann,York", "csv.header"),
        (SCHEMA, "Ann,York,x\nBob,Lund,y\n", "csv.header"),
        ("", "a;b,c\nx;y,z\n", "csv.delimiter"),
        ("csv.header = false", "1;Ann;9,5\n", "csv.delimiter"),
        ("", "name\nSmith, Ann\nDoe, Bob\n", "csv.skip_lines"),
        ("", "a,b\nname,city,land\nAnn,York,GB\nBob,Lund,SE\n", "csv.skip_lines"),
        ("", "genres\nAction|Comedy\nDrama|Crime\n", "csv.skip_lines"),
        ("", "name,,\nann,x,y\nbob,z,w\n", "csv.skip_lines"),
        ("", "id,,\n1,x,y\n2,z,w\n", "csv.skip_lines"),
        ("", "Orders, March\nid,total\n1,2\n", "csv.skip_lines"),
        ("", "name,city\nann,rome\n\nbob,oslo,no\ncy,york,gb\ndi,lund,se\n", "csv."),
        ("", &format!("{}b\n{}2\n", "a,".repeat(4000), "1,".repeat(4000)), "more than 4000 cells"),
        ("", "a,b\n1,2,\n", "csv.trailing_delimiter"),
        (SCHEMA, "order_id,name,total\n1,a,NULL\n", "csv.nulls"),
        ("mask.mail = 'null'", "mail,n,Mail\na,1,b", "twice"),
        ("", "{\"a\": 1, \"b\": 2}\n{\"a\": 1, \"b\": 2}", "format = \"json\""),
        (SCHEMA, "order_id;name;total\n1;a;9,5\n", "decimal_comma"),
    ] {
        let reason = rows(keys, body).unwrap_err();
        assert!(reason.contains(key), "{body:?}: {reason}");
    }
}

#[test]
fn each_key_does_what_it_says() {
    for (keys, body, row) in [
        ("csv.header = false", "1,a", json!({"column_1": "1", "column_2": "a"})),
        (
            &format!("csv.header = false\n{SCHEMA}"),
            "1,a, 2 ",
            json!({"order_id": 1, "name": "a", "total": 2.0}),
        ),
        ("csv.header = true", "land,2024\nSE,5", json!({"land": "SE", "2024": "5"})),
        ("csv.skip_lines = 0", "a,\nx,y", json!({"a": "x", "column_2": "y"})),
        ("csv.trailing_delimiter = true", "a,b\n1,2,", json!({"a": "1", "b": "2"})),
        ("", "word\nword", json!({"word": "word"})),
        ("mask.card_no = 'last(1)'", "Card No.,n\n123,1", json!({"card_no": "**3", "n": "1"})),
        (
            "schema.columns = [{ name = 'a', type = 'boolean' }, { name = 'b', type = 'boolean' }]",
            "a,b\nt,No",
            json!({"a": true, "b": false}),
        ),
        ("csv.skip_lines = 1", "a,b\nc,d\n1,2", json!({"c": "1", "d": "2"})),
        ("csv.delimiter = ';'", "name\nSmith, Ann", json!({"name": "Smith, Ann"})),
        ("csv.quote = ''", "a\tb\n\"x\" y\t5\"", json!({"a": "\"x\" y", "b": "5\""})),
        (
            "csv.escape = '\\'",
            "a,b\n\"x\\\"y\\\\\",\"C:\\z\"",
            json!({"a": "x\"y\\", "b": "C:\\z"}),
        ),
        ("csv.nulls = ['NULL']", "a,b,c\nNULL,\"NULL\",\"\"", json!({"b": "NULL", "c": ""})),
        ("", "a,A,\n1,2,3", json!({"a": "1", "A_2": "2", "column_3": "3"})),
        (
            SCHEMA,
            "order_id,name,total\n\"\",\"\",\"\"",
            json!({"order_id": null, "name": "", "total": null}),
        ),
    ] {
        assert_eq!(rows(keys, body), Ok(json!([row])), "{keys}");
    }
    assert!(try_spec("format = 'csv'\ncsv.delimiter = ';;'").is_err());
}

#[test]
fn a_bad_row_names_its_line_and_shifts_nothing() {
    for (row, problem) in [
        ("3,c", "line 5: the row has 2 cells, and the header has 3"),
        ("3,c,d,5", "line 5: the row has 4 cells"),
        ("3,\"c,5", "line 5: a quote opens a cell and none closes it"),
        ("3,\"c\"d,5", "line 5: text follows the quote"),
        ("x,c,5", "line 5: column `order_id`"),
    ] {
        let reason = rows(
            SCHEMA,
            format!("order_id,name,total\r\n1,\"a\r\nb\",2\r\n\r\n{row}\r\n4,d,6\r\n"),
        )
        .unwrap_err();
        assert!(reason.starts_with(problem), "{reason}");
    }
}

#[test]
fn a_decimal_comma_takes_thousands_only_in_threes() {
    let keys = "schema.columns = [{ name = 'a', type = 'decimal(12,2)', decimal_comma = true }]";
    let read = |cell: &str| {
        rows(keys, format!("a;b\n{cell};x")).ok().map(|it| it[0]["a"].as_f64().unwrap())
    };
    for (cell, value) in
        [("9,5", 9.5), ("-1.234,50", -1234.5), ("1\u{A0}234\u{A0}567", 1_234_567.0), (",5", 0.5)]
    {
        assert_eq!(read(cell), Some(value), "{cell}");
    }
    for cell in ["9.5", "0.125", "1,234.50", "1234.567", "1,2,3"] {
        assert_eq!(read(cell), None, "{cell}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 200, rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn any_text_comes_back_from_its_quotes(
        table in prop::collection::vec(["[ ,;\"\r\né1a\\\\]{0,6}", "[ ,;\"\r\né1a\\\\]{0,6}"], 1..6),
        delimiter in "[,;\t|]",
    ) {
        let line = |row: &[String; 2]| row.each_ref().map(|it| format!("\"{}\"", it.replace('"', "\"\""))).join(&delimiter);
        let body = format!("x{delimiter}y\n{}", table.iter().map(line).collect::<Vec<_>>().join("\n"));
        let expected: Value = table.iter().map(|[x, y]| json!({"x": x, "y": y})).collect();
        prop_assert_eq!(rows("", body), Ok(expected));
    }
}
