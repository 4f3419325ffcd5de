//! Internal to Forebay: a connector for each broker.
