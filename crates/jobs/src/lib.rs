//! Internal to Forebay: projects, job graphs and the run ledger.
