//! Internal to Forebay: schemas and the decoders that turn payloads into rows.
