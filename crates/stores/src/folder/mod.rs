//! The few things that a change log or a lake table needs from a local folder or a bucket.
//!
//! Names are relative and separated by `/`. Whatever a call reports as done survives a power cut.

#[cfg(feature = "cloud")]
mod bucket;
#[cfg(feature = "cloud")]
mod credentials;
mod local;
#[cfg(feature = "cloud")]
mod store;

use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use forebay_core::{Fault, Notices, Timestamp};
#[cfg(feature = "lake")]
pub(crate) use local::DRAFT_PREFIX;
pub use local::LocalFolder;
pub(crate) use local::{disk_fault, if_present, require_room, staging_fault};
#[cfg(feature = "cloud")]
pub use store::STORE;
#[cfg(feature = "lake")]
pub(crate) use store::{OPTIONS as STORE_OPTIONS, check_endpoint, open as open_store};

#[async_trait]
pub trait Folder: Send + Sync {
    /// Where it is, for messages. It holds no secret.
    fn location(&self) -> String;

    /// The same folder, which shows its long waits among `notices`.
    fn reporting_to(self: Arc<Self>, notices: &Notices) -> Arc<dyn Folder>;

    async fn exists(&self, name: &str) -> Result<bool, Fault>;

    /// Every file under the subfolder `under` (empty for all), in no order.
    async fn list(&self, under: &str) -> Result<Vec<Entry>, Fault>;

    async fn read(&self, name: &str) -> Result<Option<(Bytes, Revision)>, Fault>;

    /// The last `size_bytes` of a file, or all of a smaller one.
    async fn read_tail(&self, name: &str, size_bytes: u64) -> Result<Option<Bytes>, Fault>;

    async fn read_ranges(
        &self,
        name: &str,
        ranges: &[Range<u64>],
    ) -> Result<Option<Vec<Bytes>>, Fault>;

    /// The file's path, if it can be read in parts without loading it.
    fn local_path(&self, _name: &str) -> Option<PathBuf> {
        None
    }

    /// Writes a small file whole, if it is still at `expected` (`None`: absent). Returns its new
    /// revision, or `None` when someone else got there first.
    async fn swap(
        &self,
        name: &str,
        content: Bytes,
        expected: Option<&Revision>,
    ) -> Result<Option<Revision>, Fault>;

    /// Writes a small file whole, unless its name is taken, whichever program took it.
    async fn put_new(&self, name: &str, content: Bytes) -> Result<bool, Fault> {
        Ok(self.swap(name, content, None).await?.is_some())
    }

    /// For a library that reaches the files itself.
    #[cfg(feature = "lake")]
    fn client(&self) -> Result<Client, Fault>;

    async fn create(&self, name: &str) -> Result<Box<dyn Upload>, Fault>;

    /// Replaces a file in one step, as the upload finishes. A disk writes it at `draft` first.
    async fn overwrite(&self, name: &str, draft: &str) -> Result<Box<dyn Upload>, Fault>;

    /// Moves each file that is still at `staged` to its `name`, and replaces nothing.
    async fn publish(&self, moves: &[Move]) -> Result<(), Fault>;

    /// Removes a file if it is there.
    async fn remove(&self, name: &str) -> Result<(), Fault>;

    /// Checks that files could be written, and leaves nothing behind.
    async fn test_writing(&self) -> Result<(), Fault>;
}

#[cfg(feature = "lake")]
pub struct Client {
    /// Its root is the folder.
    pub store: Arc<dyn object_store::ObjectStore>,
    /// What its errors must not show.
    pub secrets: Arc<[String]>,
}

/// A file that is being written. Dropping it may leave a part of it.
#[async_trait]
pub trait Upload: Send {
    async fn write(&mut self, bytes: Vec<u8>) -> Result<(), Fault>;

    async fn finish(self: Box<Self>) -> Result<(), Fault>;
}

#[derive(Debug, Clone)]
pub struct Entry {
    pub name: String,
    pub size_bytes: u64,
    pub modified: Timestamp,
}

#[derive(Debug, Clone, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Move {
    pub staged: String,
    pub name: String,
}

/// Tells one state of a file from another.
#[derive(Debug, Clone)]
pub enum Revision {
    Content(Bytes),
    #[cfg(feature = "cloud")]
    Tag(object_store::UpdateVersion),
}

fn name_taken(location: &str, name: &str) -> Fault {
    Fault::halt(format!(
        "{location}/{name} exists with other content, and is never replaced; move it away"
    ))
}
