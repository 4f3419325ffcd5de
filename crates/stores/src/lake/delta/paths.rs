//! The names of the files in a table's log.

pub(super) const LOG: &str = "_delta_log";

pub(super) fn commit_name(version: u64) -> String {
    format!("{LOG}/{version:020}.json")
}

/// Of a commit, a checkpoint or the like.
pub(super) fn version_of(name: &str) -> Option<u64> {
    let (version, _) = name.strip_prefix(LOG)?.strip_prefix('/')?.split_once('.')?;
    version.parse().ok().filter(|_| version.len() == 20)
}
