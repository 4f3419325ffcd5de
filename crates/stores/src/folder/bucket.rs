//! A folder in S3, GCS or Azure Blob.

use std::error::Error as _;
use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use forebay_core::redact::{describe, without_secrets};
use forebay_core::{Cause, Fault, Notices, Timestamp, network};
use futures::{StreamExt, TryStreamExt, stream};
use object_store::buffered::BufWriter;
use object_store::path::Path;
use object_store::{Error, ObjectStore, ObjectStoreExt, PutMode, UpdateVersion};
use tokio::io::AsyncWriteExt;

use super::{Entry, Folder, Move, Revision, Upload, name_taken};
use crate::waiting::StallDetector;

/// The smallest part that every store takes.
const PART_BYTES: usize = 5 << 20;
const CONCURRENT_COPIES: usize = 8;

#[derive(Clone)]
pub(super) struct Bucket {
    pub(super) client: Arc<dyn ObjectStore>,
    pub(super) prefix: Path,
    pub(super) location: String,
    pub(super) secrets: Arc<[String]>,
    pub(super) stall_detector: StallDetector,
}

fn if_present<T>(result: Result<T, Error>) -> Result<Option<T>, Error> {
    match result {
        Err(Error::NotFound { .. }) => Ok(None),
        other => other.map(Some),
    }
}

impl Bucket {
    /// Parsed, not built from parts: that would escape the `%` of a partition's name again.
    fn path(&self, name: &str) -> Result<Path, Fault> {
        let whole = format!("{}/{name}", self.prefix);
        Path::parse(whole.trim_matches('/')).map_err(|error| self.fault("name", &error.into()))
    }

    pub(super) fn fault(&self, action: &str, error: &Error) -> Fault {
        if let Some(of_issuer) = network::causes(error).find_map(|it| it.downcast_ref::<Fault>()) {
            return of_issuer.clone();
        }
        let detail = describe(error);
        // What S3 adds to a refusal quotes the signed request, and with it a session token.
        let quotes = ["<StringToSign", "<CanonicalRequest", "<Token-0"];
        let end = quotes.iter().filter_map(|it| detail.find(it)).min().unwrap_or(detail.len());
        let detail = without_secrets(&detail[..end], &self.secrets);
        let what = format!("cannot {action} {}: {detail}", self.location);
        let says = |words: &[&str]| words.iter().any(|word| detail.contains(word));
        // A failed listing is always `Generic`, so its text is all that there is to go by.
        if says(&["InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken", "401 Unauth"]) {
            Fault::halt(format!("{what}; check the credentials")).because(Cause::Credentials)
        } else if says(&["403 Forbidden"]) {
            Fault::halt(format!("{what}; allow it to list, read, write and delete there"))
                .because(Cause::Permissions)
        } else if says(&["NoSuchBucket", "ContainerNotFound", "bucket does not exist"]) {
            Fault::halt(format!("{what}; create the bucket, or correct `url`")).because(Cause::Name)
        } else if says(&["400 Bad Request", "501 Not Impl", "incorrectly configured region"])
            || error.source().is_none()
        {
            Fault::halt(format!("{what}; check the connection's `options`"))
        } else {
            Fault::retry(what).because(network::cause(error))
        }
    }

    /// Awaits a request, unless the store goes silent.
    pub(super) async fn wait<T>(&self, request: impl Future<Output = T>) -> Result<T, Fault> {
        let probe = self.path("_forebay/probe")?;
        self.stall_detector.wait(request, || self.client.head(&probe)).await
    }

    async fn size_of(&self, path: &Path) -> Result<Option<u64>, Fault> {
        let found = if_present(self.wait(self.client.head(path)).await?);
        Ok(found.map_err(|error| self.fault("read", &error))?.map(|meta| meta.size))
    }

    async fn publish_one(&self, one: &Move) -> Result<(), Fault> {
        let (staged, path) = (self.path(&one.staged)?, self.path(&one.name)?);
        let (ours, mut theirs) = tokio::try_join!(self.size_of(&staged), self.size_of(&path))?;
        if ours.is_none() {
            return Ok(());
        }
        // Azure shows a copy as an empty blob while it is under way, and for good if it was
        // aborted. It refuses a second copy, with a conflict, only in the first case.
        if matches!(theirs, None | Some(0)) {
            match self.wait(self.client.copy(&staged, &path)).await? {
                // Another node may be finishing the same commit.
                Ok(()) | Err(Error::AlreadyExists { .. } | Error::NotFound { .. }) => {}
                Err(error) => return Err(self.fault("copy in", &error)),
            }
            theirs = self.size_of(&path).await?;
        }
        match theirs {
            _ if theirs == ours => self.remove(&one.staged).await,
            None | Some(0) => Err(Fault::retry(format!("{} is still being copied", one.name))),
            Some(_) => Err(name_taken(&self.location, &one.name)),
        }
    }
}

#[async_trait]
impl Folder for Bucket {
    fn location(&self) -> String {
        self.location.clone()
    }

    fn reporting_to(self: Arc<Self>, notices: &Notices) -> Arc<dyn Folder> {
        Arc::new(Self {
            stall_detector: self.stall_detector.reporting_to(notices),
            ..Self::clone(&self)
        })
    }

    async fn exists(&self, name: &str) -> Result<bool, Fault> {
        Ok(self.size_of(&self.path(name)?).await?.is_some())
    }

    async fn list(&self, under: &str) -> Result<Vec<Entry>, Fault> {
        let listing = self.client.list(Some(&self.path(under)?)).map_ok(|meta| {
            let name = &meta.location.as_ref()[self.prefix.as_ref().len()..];
            let modified = Timestamp::from_micros(meta.last_modified.timestamp_micros());
            Entry { name: name.trim_start_matches('/').to_owned(), size_bytes: meta.size, modified }
        });
        self.wait(listing.try_collect()).await?.map_err(|error| self.fault("list", &error))
    }

    async fn read(&self, name: &str) -> Result<Option<(Bytes, Revision)>, Fault> {
        let fault = |error| self.fault("read", &error);
        let found = self.wait(self.client.get(&self.path(name)?)).await?;
        let Some(found) = if_present(found).map_err(fault)? else { return Ok(None) };
        let tag =
            UpdateVersion { e_tag: found.meta.e_tag.clone(), version: found.meta.version.clone() };
        Ok(Some((self.wait(found.bytes()).await?.map_err(fault)?, Revision::Tag(tag))))
    }

    async fn read_tail(&self, name: &str, size_bytes: u64) -> Result<Option<Bytes>, Fault> {
        let path = self.path(name)?;
        // Azure takes no range from the end.
        let Some(end) = self.size_of(&path).await?.filter(|end| *end > 0) else { return Ok(None) };
        let tail =
            self.wait(self.client.get_range(&path, end.saturating_sub(size_bytes)..end)).await?;
        if_present(tail).map_err(|error| self.fault("read", &error))
    }

    async fn read_ranges(
        &self,
        name: &str,
        ranges: &[Range<u64>],
    ) -> Result<Option<Vec<Bytes>>, Fault> {
        let parts = self.wait(self.client.get_ranges(&self.path(name)?, ranges)).await?;
        if_present(parts).map_err(|error| self.fault("read", &error))
    }

    async fn swap(
        &self,
        name: &str,
        content: Bytes,
        expected: Option<&Revision>,
    ) -> Result<Option<Revision>, Fault> {
        let mode = match expected {
            Some(Revision::Tag(tag)) => PutMode::Update(tag.clone()),
            Some(Revision::Content(_)) | None => PutMode::Create,
        };
        let path = self.path(name)?;
        match self.wait(self.client.put_opts(&path, content.into(), mode.into())).await? {
            Ok(written) => Ok(Some(Revision::Tag(written.into()))),
            Err(Error::Precondition { .. } | Error::AlreadyExists { .. }) => Ok(None),
            Err(error) => Err(self.fault("write to", &error)),
        }
    }

    #[cfg(feature = "lake")]
    fn client(&self) -> Result<super::Client, Fault> {
        let store =
            object_store::prefix::PrefixStore::new(self.client.clone(), self.prefix.clone());
        Ok(super::Client { store: Arc::new(store), secrets: self.secrets.clone() })
    }

    async fn create(&self, name: &str) -> Result<Box<dyn Upload>, Fault> {
        let parts = BufWriter::with_capacity(self.client.clone(), self.path(name)?, PART_BYTES);
        Ok(Box::new(BucketUpload { parts: parts.with_max_concurrency(2), bucket: self.clone() }))
    }

    async fn overwrite(&self, name: &str, _draft: &str) -> Result<Box<dyn Upload>, Fault> {
        self.create(name).await
    }

    async fn publish(&self, moves: &[Move]) -> Result<(), Fault> {
        let copies: Vec<_> = moves.iter().map(|one| self.publish_one(one)).collect();
        stream::iter(copies).buffer_unordered(CONCURRENT_COPIES).try_collect().await
    }

    async fn remove(&self, name: &str) -> Result<(), Fault> {
        let removed = if_present(self.wait(self.client.delete(&self.path(name)?)).await?);
        removed.map(drop).map_err(|error| self.fault("delete in", &error))
    }

    async fn test_writing(&self) -> Result<(), Fault> {
        let name = format!("_forebay/probe-{:016x}", fastrand::u64(..));
        let first = self.swap(&name, Bytes::from_static(b"1"), None).await?;
        let second = self.swap(&name, Bytes::from_static(b"2"), first.as_ref()).await?;
        let stale = self.swap(&name, Bytes::from_static(b"3"), first.as_ref()).await?;
        self.remove(&name).await?;
        if second.is_some() && stale.is_none() {
            return Ok(());
        }
        Err(Fault::halt(format!(
            "{} ignores conditional writes, which exactly-once delivery needs; upgrade the store",
            self.location
        )))
    }
}

struct BucketUpload {
    parts: BufWriter,
    bucket: Bucket,
}

#[async_trait]
impl Upload for BucketUpload {
    async fn write(&mut self, bytes: Vec<u8>) -> Result<(), Fault> {
        let written = self.bucket.wait(self.parts.put(bytes.into())).await?;
        written.map_err(|error| self.bucket.fault("write to", &error))
    }

    async fn finish(mut self: Box<Self>) -> Result<(), Fault> {
        self.bucket.wait(self.parts.shutdown()).await?.map_err(|error| {
            self.bucket.fault("write to", &Error::Generic { store: "upload", source: error.into() })
        })
    }
}
