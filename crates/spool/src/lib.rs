//! Internal to Forebay: the encrypted log on disk.
