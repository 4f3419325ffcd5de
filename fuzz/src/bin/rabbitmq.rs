//! AMQP 0-9-1: the frames of deliveries and returns.
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| forebay_brokers::fuzz::rabbitmq(input));
