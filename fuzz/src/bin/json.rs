//! JSON messages, files of them, and the same bytes as a column's type and path.
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    forebay_rows::fuzz::json(input);
    forebay_rows::fuzz::schema(input);
    forebay_fuzz::split(input);
});
