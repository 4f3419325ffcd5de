//! A chunk that grows large in any step is shaped in parts, and each message keeps what is its own.

use forebay_core::settings::Settings;
use forebay_core::{Batch, Mark, Message};
use serde_json::json;

use crate::fuzz::at_once;
use crate::testing::{Keyed, drain, spec};
use crate::{RowSpec, Schemas};

const MESSAGES: usize = 20;

/// All are in one chunk, and take over 16 MiB as tokens. Only the key says which is which.
fn messages() -> Vec<Message> {
    let body = json!({"lists": vec![[[0; 0]]; 9000], "lane": "a"}).to_string();
    let message = |id| Message::new(body.clone()).with_key(json!({"id": id}).to_string());
    (0..MESSAGES).map(message).collect()
}

#[test]
fn rows_get_the_keys_of_their_own_messages() {
    let keys = "key = 'auto'\nwhere = 'len(lists) > 0'\nselect = ['id', 'len(lists) as n']";
    let expected = (0..MESSAGES).map(|id| format!("Upsert {{id:{id},n:9000}}"));
    assert_eq!(Keyed::new(spec(keys)).take(messages()), Vec::from_iter(expected));
}

#[test]
fn a_router_gives_each_message_back_as_it_came() {
    let parts = routed("where = 'len(lists) > 0'\nmask._key = 'null'", messages());
    assert_eq!(parts.len(), 2);
    assert_eq!(parts.concat(), messages());
}

/// Each takes a MiB once its note stands beside every item.
fn notes() -> Vec<Message> {
    let body = json!({"note": "x".repeat(1 << 14), "lane": "a", "items": vec![json!({}); 64]});
    let message = |id| Message::new(body.to_string()).with_key(format!("key{id:02}"));
    (0..MESSAGES).map(message).collect()
}

#[test]
fn each_step_ends_a_chunk_that_grows_in_it() {
    let short = r#"select = ["lane", "left(note, 1) as a"]"#;
    let copied = "select = ['lane', 'note as a']";
    for keys in ["where = 'length(note) > 0'", short, copied] {
        let parts = routed(&format!("rows = 'items'\n{keys}"), notes());
        assert_eq!(Vec::from_iter(parts.iter().map(Vec::len)), [16, 4], "{keys}");
        assert_eq!(parts.concat(), notes(), "{keys}");
    }
}

#[test]
fn computed_columns_count_together() {
    let mut messages = notes();
    messages.truncate(9);
    let keys = "rows = 'items'\nselect = ['lane', 'upper(note) as a', 'lower(note) as b']";
    let parts = routed(keys, messages.clone());
    assert_eq!(Vec::from_iter(parts.iter().map(Vec::len)), [1, 2, 3, 3]);
    assert_eq!(parts.concat(), messages);
}

#[test]
fn a_deferred_message_is_filtered_as_it_came_and_masked_once() {
    let keys = r#"rows = 'items'
        where = "_key like 'key%'"
        mask._key = 'last(2)'
        select = ['_key as k', 'length(note) as n']"#;
    let batch = Batch::in_memory(Mark::default(), notes());
    let rows = at_once(drain(spec(keys).pipeline(&batch))).unwrap().rows;
    let row = |at| json!({"k": format!("***{:02}", at / 64), "n": 1 << 14, "_rescued": null});
    assert_eq!(rows, Vec::from_iter((0..MESSAGES * 64).map(row)));
}

#[test]
fn a_tombstone_among_deferred_events_deletes_its_own_row() {
    let event = |id| {
        let source = json!({"connector": "postgresql", "table": "t", "lsn": id});
        let after = json!({"id": id, "lists": vec![[[0; 0]]; 12_000]});
        let body = json!({"before": null, "after": after, "source": source, "op": "c"});
        let message = if id % 4 == 3 { Message::default() } else { Message::new(body.to_string()) };
        message.with_key(json!({"id": id}).to_string())
    };
    let change = |id| match id % 4 {
        3 => format!("Delete {{id:{id}}}"),
        _ => format!("Upsert {{id:{id},n:12000}}"),
    };
    let declared = "schema.columns = [
        {name = 'id', type = 'int'}, {name = 'lists', type = 'array<array<array<int>>>'}]";
    for schema in ["", declared] {
        let keys = "unwrap = 'debezium'\nkey = 'auto'\nselect = ['id', 'len(lists) as n']";
        let mut target = Keyed::new(spec(&format!("{keys}\n{schema}")));
        let changes = target.take(Vec::from_iter((0..MESSAGES).map(event)));
        assert_eq!(changes, Vec::from_iter((0..MESSAGES).map(change)), "{schema}");
    }
}

/// The parts in which a router by `lane` gives the messages back.
fn routed(keys: &str, messages: Vec<Message>) -> Vec<Vec<Message>> {
    let keys = Settings::from_json(toml::from_str(&format!("mode = 'payload'\n{keys}")).unwrap());
    let spec = RowSpec::parse_routed(&keys, &Schemas::default(), "", &["lane".into()]).unwrap();
    let mut router = spec.router(&Batch::in_memory(Mark::default(), messages));
    let parts = std::iter::from_fn(|| at_once(router.next_chunk()).unwrap());
    parts.map(|part| part.into_iter().map(|it| it.0.message).collect()).collect()
}
