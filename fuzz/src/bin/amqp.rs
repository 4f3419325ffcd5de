//! AMQP 1.0: frames, a session's answers to them, and a message's sections.
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| forebay_brokers::fuzz::amqp(input));
