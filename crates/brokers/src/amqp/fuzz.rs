//! The entry point for a fuzzer.

use bytes::{Bytes, BytesMut};
use fe2o3_amqp_types::definitions::Role;
use fe2o3_amqp_types::messaging::{Source, Target};
use fe2o3_amqp_types::performatives::{Attach, Performative};
use fe2o3_amqp_types::sasl::{SaslMechanisms, SaslOutcome};
use forebay_core::{Assurance, Outgoing, Room};

use super::faults::ErrorContext;
use super::settings::Flavour;
use super::state::{Purpose, State};
use super::{frames, login, message, session};

/// Reads the bytes as a message's sections, and as the frames that a broker sends to a consumer.
pub fn amqp(bytes: &[u8]) {
    pass_on(Bytes::copy_from_slice(bytes));
    _ = frames::take::<SaslMechanisms>(&mut bytes.into());
    _ = frames::take::<SaslOutcome>(&mut bytes.into());

    let error_context = ErrorContext { label: "the broker".into(), address: "q".into() };
    let mut state = State::new(error_context, 512, &login::begin());
    state.inbox.max_payload_bytes = 1024;
    state.attach(Purpose::Consume, session::receiver(Source::default(), Target::default()));
    let Ok(Some((Performative::Attach(own), _))) = frames::take(&mut state.out[..].into()) else {
        panic!("our own attach cannot be read");
    };
    state.on_frame(Performative::Attach(Attach { role: Role::Sender, ..own }), Bytes::new());
    state.grant(100);
    let mut input = BytesMut::from(bytes);
    while let Ok(Some((performative, payload))) = frames::take(&mut input) {
        state.on_frame(performative, payload);
        let payloads = state.inbox.take(Room { messages: 2, bytes: 1024 }).unwrap_or_default();
        state.accept(payloads.len());
        state.grant(100);
        payloads.into_iter().for_each(pass_on);
    }
}

fn pass_on(payload: Bytes) {
    let outgoing = Outgoing { message: message::incoming(payload).message, origin: None };
    message::encode(&mut Vec::new(), &outgoing, Flavour::Plain, Assurance::Persistent);
}
