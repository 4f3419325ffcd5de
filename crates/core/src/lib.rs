//! Internal to Forebay: messages, connector traits, the engine and the publisher.
