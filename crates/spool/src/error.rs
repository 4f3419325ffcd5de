//! Every error names the file, and the remedy where there is one.

use std::io;
use std::path::{Path, PathBuf};

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum SpoolError {
    #[error("cannot {action} {}: {source}", path.display())]
    Io { action: &'static str, path: PathBuf, source: io::Error },

    #[error(
        "wrong key: {} was encrypted with another one. Restore the key file or FOREBAY_KEY that \
         this data was written with; no file was changed",
        path.display()
    )]
    WrongKey { path: PathBuf },

    #[error(
        "{} has format version {found}, which is newer than this Forebay reads. Upgrade Forebay; \
         no file was changed",
        path.display()
    )]
    NewerVersion { path: PathBuf, found: u16 },

    #[error(
        "{} is damaged at byte {offset}: {what}. `forebay spool verify` shows the extent, and \
         `forebay spool repair` sets it aside",
        path.display()
    )]
    Damaged { path: PathBuf, offset: u64, what: String },

    #[error(
        "the wrapped key in {} is missing or damaged, and so is its copy. Nothing there can be \
         read without it: restore the file `key` from a backup, or move the folder away",
        path.display()
    )]
    KeyLost { path: PathBuf },

    #[error("{} is in use by another Forebay process; stop that one first", path.display())]
    Locked { path: PathBuf },

    #[error("{0}")]
    BadKey(String),
}

impl SpoolError {
    pub fn damaged(path: &Path, offset: u64, what: impl Into<String>) -> Self {
        Self::Damaged { path: path.to_owned(), offset, what: what.into() }
    }

    pub fn is_disk_full(&self) -> bool {
        matches!(self.io_kind(), Some(io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded))
    }

    pub fn is_not_found(&self) -> bool {
        self.io_kind() == Some(io::ErrorKind::NotFound)
    }

    fn io_kind(&self) -> Option<io::ErrorKind> {
        if let Self::Io { source, .. } = self { Some(source.kind()) } else { None }
    }
}

pub(crate) trait During<T> {
    fn during(self, action: &'static str, path: &Path) -> Result<T, SpoolError>;
}

impl<T> During<T> for io::Result<T> {
    fn during(self, action: &'static str, path: &Path) -> Result<T, SpoolError> {
        self.map_err(|source| SpoolError::Io { action, path: path.to_owned(), source })
    }
}

/// Turns "no such file" into `None`.
pub(crate) fn if_found<T>(result: Result<T, SpoolError>) -> Result<Option<T>, SpoolError> {
    match result {
        Err(error) if error.is_not_found() => Ok(None),
        other => other.map(Some),
    }
}
