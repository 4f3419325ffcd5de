//! In every format, no value is lost to a null, and neither order nor batches change a young table.

use std::collections::BTreeMap;

use apache_avro::types::Value as Avro;
use proptest::prelude::*;
use proptest::test_runner::{RngSeed, TestCaseResult};
use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::table::Digits;
use crate::testing::{Log, spec};
use crate::types::Type;

/// A message's body, and the text of each of its values.
type Message = (Vec<u8>, Vec<String>);

/// A value as text in which its fields are in order. A struct's null fields are left out.
fn canonical(json: &RawValue, kind: &Type) -> String {
    let (text, inner) = (json.get(), |kind: &Type| match kind {
        Type::Array(item) | Type::Map(item) => (**item).clone(),
        _ => Type::Json,
    });
    if let Ok(items) = serde_json::from_str::<Vec<&RawValue>>(text) {
        return format!(
            "{:?}",
            items.iter().map(|it| canonical(it, &inner(kind))).collect::<Vec<_>>()
        );
    }
    let Ok(object) = serde_json::from_str::<BTreeMap<String, &RawValue>>(text) else {
        return text.to_owned();
    };
    let field = |(name, value): (String, &RawValue)| match kind {
        Type::Struct(_) if value.get() == "null" => None,
        Type::Struct(fields) => {
            let kind = fields.iter().find(|it| it.name == name).map_or(&Type::Json, |it| &it.kind);
            Some((name, canonical(value, kind)))
        }
        _ => Some((name, canonical(value, &inner(kind)))),
    };
    format!("{:?}", object.into_iter().filter_map(field).collect::<Vec<_>>())
}

fn sorted(kind: &Type) -> String {
    match kind {
        Type::Array(item) => format!("[{}]", sorted(item)),
        Type::Struct(fields) => format!(
            "{:?}",
            BTreeMap::from_iter(fields.iter().map(|it| (&it.name, sorted(&it.kind))))
        ),
        other => other.to_string(),
    }
}

/// Each scalar, and each empty list. Numbers are spelt by their values.
fn leaves(json: &RawValue, found: &mut Vec<String>) {
    let text = json.get();
    if let Ok(items) = serde_json::from_str::<Vec<&RawValue>>(text) {
        found.extend(items.is_empty().then(|| "[]".to_owned()));
        items.into_iter().for_each(|it| leaves(it, found));
    } else if let Ok(object) = serde_json::from_str::<BTreeMap<String, &RawValue>>(text) {
        object.into_values().for_each(|it| leaves(it, found));
    } else if text != "null" {
        let text = text.trim_matches('"');
        let number = |it: Digits| {
            format!("{} {:?} {}", it.is_negative, Vec::from_iter(it.digits()), it.exponent)
        };
        found.push(Digits::parse(text).map_or(text.to_owned(), number));
    }
}

fn leaves_of(json: &str) -> Vec<String> {
    let mut found = Vec::new();
    leaves(serde_json::from_str(json).unwrap(), &mut found);
    found.sort();
    found
}

/// The table's type, and the row of each message.
fn table(
    keys: &str,
    messages: &[Message],
    order: &[usize],
    batch_size: usize,
) -> (String, Vec<String>) {
    let bodies: Vec<_> = order.iter().map(|at| &messages[*at].0).collect();
    let log = Log::of(&spec(keys), &bodies, batch_size);
    assert_eq!(log.reasons, [""; 0]);
    let kind = Type::Struct(log.schema.columns().iter().map(|it| it.field()).collect());
    let mut rows = vec![String::new(); order.len()];
    for (line, at) in log.lines().iter().zip(order) {
        assert!(line.ends_with(r#""_rescued":null}"#), "{line}");
        assert_eq!(leaves_of(line), messages[*at].1, "{line}");
        rows[*at] = canonical(serde_json::from_str(line).unwrap(), &kind);
    }
    (sorted(&kind), rows)
}

fn check(
    keys: &str,
    (messages, order, batch_size): (Vec<Message>, Vec<usize>, usize),
) -> TestCaseResult {
    let at_once = table(keys, &messages, &Vec::from_iter(0..messages.len()), messages.len());
    prop_assert_eq!(&table(keys, &messages, &order, batch_size), &at_once);
    prop_assert_eq!(&table(keys, &messages, &order, 1), &at_once);
    Ok(())
}

fn deliveries(
    message: impl Strategy<Value = Message>,
) -> impl Strategy<Value = (Vec<Message>, Vec<usize>, usize)> {
    prop::collection::vec(message, 2..7).prop_flat_map(|messages| {
        let order = Just(Vec::from_iter(0..messages.len())).prop_shuffle();
        (Just(messages), order, 2..4usize)
    })
}

/// Few keys and many types, so that messages clash.
fn json_message() -> impl Strategy<Value = Message> {
    let object = |values: BoxedStrategy<String>| {
        prop::collection::btree_map(prop::sample::select(&["a", "b", "c d"][..]), values, 0..3)
            .prop_map(|fields| {
                let fields: Vec<_> =
                    fields.iter().map(|(key, value)| format!("{key:?}:{value}")).collect();
                format!("{{{}}}", fields.join(","))
            })
    };
    let texts = "null true false 0 -7 3.0 1.50 0.1 2E3 1e30 9007199254740993 18446744073709551615 \"x\" \"7\" \"true\"";
    let scalar = prop::sample::select(texts.split(' ').map(String::from).collect::<Vec<_>>());
    let value = scalar.prop_recursive(3, 12, 3, move |inner| {
        let list =
            prop::collection::vec(inner.clone(), 0..3).prop_map(|it| format!("[{}]", it.join(",")));
        prop_oneof![list, object(inner)]
    });
    object(value.boxed()).prop_map(|body| (body.clone().into(), leaves_of(&body)))
}

fn xml_message() -> impl Strategy<Value = Message> {
    let (name, attribute) = (
        || prop::sample::select(&["a", "b"][..]),
        || prop::sample::select(&["", "", " k='?'"][..]),
    );
    let wrap = |(name, attribute, content)| format!("<{name}{attribute}>{content}</{name}>");
    let children =
        |inner| prop::collection::vec(inner, 1..4).prop_map(|it: Vec<String>| it.join("\n"));
    let leaf = (name(), attribute(), Just("?".to_owned())).prop_map(wrap);
    let element = leaf.prop_recursive(2, 8, 3, move |inner| {
        (name(), attribute(), children(inner)).prop_map(wrap)
    });
    children(element.boxed()).prop_map(|template| {
        let count = template.matches('?').count();
        let texts: Vec<String> = (0..count).map(|at| format!("v{at}")).collect();
        let body = texts.iter().fold(template, |body, text| body.replacen('?', text, 1));
        (format!("<r>{body}</r>").into(), leaves_of(&json!(texts).to_string()))
    })
}

/// Each message has a schema of its own.
fn avro_message() -> impl Strategy<Value = Message> {
    let decimal = |precision: u8, scale: u8| json!({"type": "bytes", "logicalType": "decimal", "precision": precision, "scale": scale});
    let scalar = prop::sample::select(vec![
        (json!("int"), Avro::Int(-7), json!(-7)),
        (json!("long"), Avro::Long(3_000_000_000), json!(3_000_000_000_i64)),
        (json!("long"), Avro::Long(i64::MAX), json!(i64::MAX)),
        (json!("float"), Avro::Float(48.5), json!(48.5)),
        (json!("double"), Avro::Double(48.858_370_123), json!(48.858_370_123)),
        (json!("double"), Avro::Double(3.0), json!(3)),
        (json!("string"), Avro::String("x".into()), json!("x")),
        (json!("boolean"), Avro::Boolean(true), json!(true)),
        (json!(["null", "int"]), Avro::Union(0, Avro::Null.into()), Value::Null),
        (decimal(4, 2), Avro::Decimal(apache_avro::Decimal::new([125]).unwrap()), json!(1.25)),
        (decimal(9, 1), Avro::Decimal(apache_avro::Decimal::new([125]).unwrap()), json!(12.5)),
        (json!({"type": "int", "logicalType": "date"}), Avro::Date(1), json!("1970-01-02")),
    ]);
    let record = |fields: BTreeMap<&str, (Value, Avro, Value)>| {
        let schema = fields.iter().map(|(name, it)| json!({"name": name, "type": it.0}));
        let schema = json!({"type": "record", "name": "R?", "fields": Vec::from_iter(schema)});
        let values = fields.iter().map(|(name, it)| ((*name).to_owned(), it.1.clone()));
        (schema, Avro::Record(values.collect()), fields.into_values().map(|it| it.2).collect())
    };
    let fields =
        |values| prop::collection::btree_map(prop::sample::select(&["a", "b"][..]), values, 1..3);
    let value = scalar.prop_recursive(2, 6, 2, move |inner| {
        let list = inner.clone().prop_map(|(schema, value, json)| {
            (json!({"type": "array", "items": schema}), Avro::Array(vec![value]), json!([json]))
        });
        prop_oneof![list, fields(inner).prop_map(record)]
    });
    fields(value.boxed()).prop_map(record).prop_map(
        |(schema, value, json): (Value, Avro, Value)| {
            let schema =
                (0..20).fold(schema.to_string(), |text, at| text.replacen('?', &at.to_string(), 1));
            let schema = apache_avro::Schema::parse_str(&schema).unwrap();
            let mut writer = apache_avro::Writer::new(&schema, Vec::new()).unwrap();
            writer.append_value(value).unwrap();
            (writer.into_inner().unwrap(), leaves_of(&json.to_string()))
        },
    )
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 400,
        rng_seed: RngSeed::Fixed(17),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn json(delivery in deliveries(json_message())) {
        check("", delivery)?;
    }

    #[test]
    fn xml(delivery in deliveries(xml_message())) {
        check("format = 'xml'", delivery)?;
    }

    #[test]
    fn avro(delivery in deliveries(avro_message())) {
        check("format = 'avro'", delivery)?;
    }
}
