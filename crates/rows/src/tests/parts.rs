//! A chunk whose documents take much is shaped in parts, and each message keeps what is its own.

use forebay_core::{Batch, Mark, Message};
use serde_json::json;

use crate::fuzz::at_once;
use crate::testing::{Keyed, spec};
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
    let keys = toml::from_str("mode = 'payload'\nwhere = 'len(lists) > 0'\nmask._key = 'null'");
    let keys = forebay_core::settings::Settings::from_json(keys.unwrap());
    let spec = RowSpec::parse_routed(&keys, &Schemas::default(), "", &["lane".into()]).unwrap();
    let mut router = spec.router(&Batch::in_memory(Mark::default(), messages()));
    let parts = Vec::from_iter(std::iter::from_fn(|| at_once(router.next_chunk()).unwrap()));
    assert_eq!(parts.len(), 2);
    assert!(parts.into_iter().flatten().map(|it| it.0.message).eq(messages()));
}
