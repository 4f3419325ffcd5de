//! Internal to Forebay: the change log, files, Postgres and HTTP.
