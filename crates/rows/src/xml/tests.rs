use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use crate::testing::{Decoded, Log, decode, rows_in_batches, spec, try_spec};

fn read(keys: &str, bodies: &[impl AsRef<[u8]>]) -> Decoded {
    decode(&spec(&format!("format = 'xml'\n{keys}")), bodies)
}

/// The one row of one document, in which nothing was rescued.
fn row(body: impl AsRef<[u8]>) -> Value {
    let mut decoded = read("", &[body]);
    assert_eq!(decoded.reasons(), [""; 0]);
    let mut row = decoded.rows.remove(0);
    assert_eq!(row.as_object_mut().unwrap().remove("_rescued").unwrap_or_default(), Value::Null);
    row
}

fn rescued(row: &Value) -> Value {
    row.get("_rescued").cloned().unwrap_or_default()
}

/// Why a document is rejected. The good one after it must not be.
fn reason(body: impl AsRef<[u8]>) -> String {
    let decoded = read("", &[body.as_ref(), b"<r><good>1</good></r>"]);
    assert_eq!(decoded.columns(), ["good string", "_rescued json"]);
    assert_eq!(decoded.rows.len(), 1);
    decoded.reasons().concat()
}

#[test]
fn codes_that_resemble_numbers_stay_text() {
    let body = "<r n='007'><zip>00501</zip><sku>12E3</sku><ok>true</ok></r>";
    assert_eq!(row(body), json!({"@n": "007", "zip": "00501", "sku": "12E3", "ok": "true"}));
}

#[test]
fn text_is_what_the_document_means() {
    let body = "<?xml version='1.0'?>\r\n<!-- c --><r>\r\n <a> x\r\ny\rz&#13;</a>\n \
                <b>&lt;&#233;&#x1F600;<![CDATA[<&amp;>\r\n]]><!-- c --><?p i?>!</b>\n \
                <c k='1&amp;\n2&#10;'>t</c><d>one <e>2</e> <e>3</e> four</d><f /><g k='/>'></g ></r>\n";
    let expected = json!({
        "a": " x\ny\nz\r",
        "b": "<é😀<&amp;>\n!",
        "c": {"@k": "1& 2\n", "#text": "t"},
        "d": {"e": ["2", "3"], "#text": "one 2 3 four"},
        "f": "",
        "g": {"@k": "/>"},
    });
    assert_eq!(row(body), expected);
}

#[test]
fn nil_is_null_by_its_namespace_and_keeps_other_attributes() {
    let nil = "<r xmlns:i='http://www.w3.org/2001/XMLSchema-instance'>\
               <a i:nil='true'/><b u='kg' i:nil='1'/><c nil='true'/></r>";
    let rows = read("", &["<r><a>1</a><b u='g'>2</b></r>", nil]).rows;
    assert_eq!(rows[1]["a"], Value::Null);
    assert_eq!([&rows[1]["b"]["@u"], &rows[1]["b"]["#text"]], [&json!("kg"), &Value::Null]);
    assert_eq!(rows[1]["c"], json!({"@nil": "true"}));
}

const ORDERS: [&str; 3] = [
    "<o><id>1</id><line>a</line></o>",
    "<o><line>b</line><id>2</id><line>c</line></o>",
    "<o><id>3</id></o>",
];

#[test]
fn an_element_known_to_repeat_is_a_list_also_where_it_occurs_once() {
    let declared = "schema = { columns = [{ name = 'line', type = 'array<string>' }] }";
    for (keys, batch_size) in [("xml.lists = ['line']", 1), (declared, 1), ("", 3)] {
        let spec = spec(&format!("format = 'xml'\n{keys}"));
        let rows = rows_in_batches(&spec, &ORDERS, batch_size);
        let lines: Vec<&Value> = rows.iter().map(|row| &row["line"]).collect();
        assert_eq!(json!(lines), json!([["a"], ["b", "c"], null]), "{keys}");
    }
}

#[test]
fn an_unexpected_repeat_never_overwrites_its_sibling() {
    let rows = Log::of(&spec("format = 'xml'"), &ORDERS, 1).rows();
    assert_eq!([&rows[0]["line"], &rows[1]["line"]], [&json!(["a"]), &json!(["b", "c"])]);
    let declared = read("schema = { columns = [{ name = 'line', type = 'string' }] }", &ORDERS);
    assert!(declared.reasons().concat().contains("more than once"), "{:?}", declared.reasons());
}

#[test]
fn prefixes_do_not_matter_and_a_namesake_from_another_namespace_stays_distinct() {
    let bodies = [
        r#"<a:o xmlns:a="urn:x"><a:id>1</a:id></a:o>"#,
        r#"<o xmlns="urn:x"><id>2</id></o>"#,
        r#"<o xmlns="urn:x" xmlns:y="urn:y"><id>3</id><y:id>y</y:id></o>"#,
        r#"<o xmlns="urn:x"><id xmlns="urn:y">y</id><b:id xmlns:b="urn:x">4</b:id></o>"#,
    ];
    let rows = read("", &bodies).rows;
    assert_eq!(
        json!(rows.iter().map(|it| &it["id"]).collect::<Vec<_>>()),
        json!(["1", "2", "3", "4"])
    );
    let stranger = json!({"$['{urn:y}id']": "y"});
    assert_eq!(
        json!(rows.iter().map(rescued).collect::<Vec<_>>()),
        json!([null, null, stranger, stranger])
    );
}

#[test]
fn of_two_attributes_with_one_local_name_the_unprefixed_one_has_the_column() {
    let rows = read("", &[r#"<o xmlns:y="urn:y" y:id="y" id="1"/>"#]).rows;
    assert_eq!(
        (&rows[0]["@id"], rescued(&rows[0])),
        (&json!("1"), json!({"$['@{urn:y}id']": "y"}))
    );
}

#[test]
fn a_document_is_read_as_its_mark_says_or_else_as_it_declares() {
    let declaring =
        |label: &str| format!("<?xml version='1.0' encoding = \"{label}\"?><r><a>é</a></r>");
    let utf16 = |text: String, to_bytes: fn(u16) -> [u8; 2]| -> Vec<u8> {
        text.encode_utf16().flat_map(to_bytes).collect()
    };
    for body in [
        declaring("ISO-8859-1").chars().map(|it| it as u8).collect(),
        declaring("utf-16").into_bytes(),
        format!("\u{FEFF}{}", declaring("windows-1251")).into_bytes(),
        utf16(format!("\u{FEFF}{}", declaring("UTF-16")), u16::to_le_bytes),
        utf16(format!("\u{FEFF}{}", declaring("UTF-8")), u16::to_be_bytes),
    ] {
        assert_eq!(row(body), json!({"a": "é"}));
    }
    let japanese = b"<?xml version='1.0' encoding='Shift_JIS'?><r><a>\x93\xFA\x96\x7B</a></r>";
    assert_eq!(row(japanese), json!({"a": "日本"}));
}

#[test]
fn undecodable_bytes_are_rejected_and_not_replaced() {
    for (body, expected) in [
        (&b"<r><a>\xE9</a></r>"[..], "not UTF-8"),
        (b"<?xml version='1.0' encoding='US-ASCII'?><r>\xE9</r>", "not UTF-8"),
        (b"<?xml version='1.0' encoding='Shift_JIS'?><r>\x93</r>", "not Shift_JIS"),
        (b"\xFF\xFE<\0r\0>\0\0\xD8<\0/\0r\0>\0", "not UTF-16LE"),
        (b"\xFF\xFE\0\0<\0\0\0r\0\0\0", "UTF-32"),
        (b"<\0r\0/\0>\0", "encoding = \"utf-16le\""),
        (b"<?xml version='1.0' encoding='klingon'?><r/>", "`klingon`"),
    ] {
        assert!(reason(body).contains(expected), "{}", reason(body));
    }
}

#[test]
fn a_document_type_is_skipped_and_its_entities_are_never_expanded() {
    let doctype = r#"<!DOCTYPE r SYSTEM "r.dtd" [<!ENTITY a "x>"><!ENTITY b "&a;&a;">]>"#;
    assert_eq!(row(format!("{doctype}<r><v>1</v></r>")), json!({"v": "1"}));
    for root in ["<r><v>&b;</v></r>", "<r v='&b;'/>"] {
        assert!(reason(format!("{doctype}{root}")).contains("in place of `&b;`"));
    }
}

#[test]
fn a_bad_document_says_what_and_where_and_leaves_nothing_behind() {
    let bindings: String = (0..600).map(|n| format!(" xmlns:p{n}='u'")).collect();
    for (body, expected) in [
        ("<r>\n<a>1</b></r>", "XML line 2: it is not well-formed: expected `</a>`"),
        ("<r><a>1</a>", "cut short"),
        ("<r><a>1</a></r><r/>", "second root"),
        ("<r><a>1</a></r>x", "outside the root"),
        (r#"{"a": 1}"#, "change `format`"),
        ("", "no element"),
        ("<r><a>1 < 2</a></r>", "write < as &lt;"),
        ("<r><a>R&D</a></r>", "not well-formed"),
        ("<r a='1' b='2' a='3'/>", "`a` is repeated"),
        ("<r><#text>1</#text></r>", "no valid name"),
        ("<r @a='1'/>", "not a name"),
        ("<r a='>", "cut short"),
        ("<r/></r>", "closes nothing"),
        ("<r><!-- c", "not well-formed"),
        (&"<a>".repeat(100_000), "deeper than 128"),
        (&format!("<r{bindings}/>"), "512 namespaces"),
    ] {
        assert!(reason(body).contains(expected), "{expected}: {}", reason(body));
    }
    let marked = read("", &["\u{FEFF}<r><a></b></r>"]);
    assert_eq!(marked.outcome.rejections[0].1.byte_offset, Some(9));
}

#[test]
fn far_dates_fit_and_a_time_with_no_offset_is_in_the_consumers_zone() {
    let keys = "time_zone = 'Asia/Tokyo'\nschema.columns = [{ name = 't', type = 'timestamp' }]";
    let times = ["9999-12-31T23:59:59Z", "0001-01-01T00:00:00Z", "\n 2025-03-30T02:30:00 "];
    let rows = read(keys, &times.map(|time| format!("<r><t>{time}</t></r>"))).rows;
    let read: Vec<&Value> = rows.iter().map(|row| &row["t"]).collect();
    assert_eq!(json!(read), json!([times[0], times[1], "2025-03-29T17:30:00Z"]));
}

#[test]
fn a_path_among_the_lists_is_refused() {
    let error = try_spec("format = 'xml'\nxml.lists = ['a', '/o/line']").unwrap_err();
    assert_eq!(error.path, ["xml", "lists", "1"]);
}

#[test]
fn mixed_content_reads_in_order_inferred_or_declared() {
    let body = "<r><p>Do <b>not</b> ship <i>before <u>Friday</u></i>.</p></r>";
    assert_eq!(row(body)["p"]["#text"], "Do not ship before Friday.");
    assert_eq!(row(body)["p"]["i"], json!({"u": "Friday", "#text": "before Friday"}));
    let declared = read("schema.columns = [{ name = 'p', type = 'string' }]", &[body]);
    assert_eq!(declared.rows, [json!({"p": "Do not ship before Friday."})]);
}

#[test]
fn an_empty_element_settles_nothing() {
    let bodies = ["<o><ship/></o>", "<o><ship><city>Lyon</city></ship></o>"];
    for size in [1, 2] {
        let rows = Log::of(&spec("format = 'xml'"), &bodies, size).rows();
        assert_eq!(json!(rows), json!([{"ship": {"city": null}}, {"ship": {"city": "Lyon"}}]));
    }
}

#[test]
fn rows_repeat_the_values_around_them_and_a_schema_can_say_the_same() {
    let keys = "rows = '/inv/lines/line'";
    let body = "<inv v='2'><id>7</id><note>a</note><lines n='1'><line><id>1</id></line></lines><note>b</note></inv>";
    let inferred = read(keys, &[body]);
    let expected = json!({"id": "1", "@v": "2", "id_2": "7", "note": ["a", "b"], "lines_@n": "1", "_rescued": null});
    assert_eq!(inferred.rows, [expected]);
    let stored = crate::StoredSchema::read(inferred.outcome.state.as_ref().unwrap()).unwrap();
    let columns = spec("format = 'xml'").columns_of(&stored).unwrap().columns_toml();
    assert_eq!(
        read(&format!("{keys}\nunknown = 'rescue'\nschema.columns = {columns}"), &[body]).rows,
        inferred.rows
    );
}

#[test]
fn a_parent_without_rows_is_an_empty_list_and_a_missing_parent_is_rejected() {
    let bodies = ["<o><lines/></o>", "<o><lines><x/></lines></o>", "<o/>", "<p><lines/></p>"];
    let decoded = read("rows = '/o/lines/line'", &bodies);
    assert_eq!((decoded.outcome.no_rows, decoded.reasons().len()), (2, 2));
    assert!(decoded.reasons()[1].contains("the document has no `o`"), "{:?}", decoded.reasons());
}

/// Elements with few names, so that their shapes clash. Each `?` stands for a value.
fn element() -> impl Strategy<Value = String> {
    let name = || prop::sample::select(vec!["a", "b", "A", "y:a"]);
    let attributes = || prop::sample::select(vec!["", "", " k='?'", " y:k='?' k='?'"]);
    let wrap = |(name, attributes, content)| format!("<{name}{attributes}>{content}</{name}>");
    let text = prop::sample::select(vec!["?".to_owned(), String::new()]);
    (name(), attributes(), text).prop_map(wrap).prop_recursive(3, 12, 3, move |inner| {
        let content = (prop::collection::vec(inner, 1..4), prop::sample::select(vec!["", "\n"]));
        let content = content.prop_map(|(children, text)| children.concat() + text);
        (name(), attributes(), content).prop_map(wrap)
    })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn every_value_survives_once_whatever_the_batch_boundaries(
        documents in prop::collection::vec(prop::collection::vec(element(), 1..4), 1..6),
        batch_size in 1..6usize,
    ) {
        let number = |(at, part): (usize, &str)| format!("«{at}»{part}");
        let bodies: Vec<String> = documents.iter().map(|children| {
            let template = format!("</id>{}</r>", children.concat());
            "<r xmlns:y='urn:y'><id>".to_owned() + &template.split('?').enumerate().map(number).collect::<String>()
        }).collect();
        let rows = Log::of(&spec("format = 'xml'"), &bodies, batch_size).rows();
        prop_assert_eq!(rows.len(), bodies.len());
        for (body, row) in bodies.iter().zip(rows) {
            let row = row.to_string();
            for at in 0..body.matches('«').count() {
                prop_assert_eq!(row.matches(&format!("«{at}»")).count(), 1, "{} gave {}", body, row);
            }
        }
    }
}
