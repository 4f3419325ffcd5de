//! Rows that are changes: Debezium's events, tombstones, `delete_when`, and keys that come from the
//! message's key.
//!
//! A delete is a row like any other until its key has been through `mask` and `select`. So it has
//! the key that the row which it deletes was given.

mod events;
mod filter;
mod gaps;
mod key_fields;
mod message_key;
mod rules;

pub(super) use self::events::Events;
pub(super) use self::gaps::Gap;
pub(super) use self::key_fields::KeyFiller;
pub(super) use self::message_key::MessageKeys;
pub(super) use self::rules::ChangeRules;
