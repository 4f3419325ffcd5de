//! A folder on a local or mounted disk.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use forebay_core::{Cause, Fault, Notices, Timestamp, blocking};

use super::{Entry, Folder, Move, Revision, Upload, name_taken};

/// Starts the name of a file that `put_new` has not finished.
pub(crate) const DRAFT_PREFIX: &str = ".forebay-";

pub struct LocalFolder {
    root: PathBuf,
}

/// Says what could not be done to `path`, and whether it can pass by itself.
pub(crate) fn disk_fault(action: &str, path: &Path, error: &io::Error) -> Fault {
    let what = format!("cannot {action} {}: {error}", path.display());
    match error.kind() {
        _ if lacks_room(error) => Fault::halt(format!("{what}; make room there")),
        ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem => {
            Fault::halt(format!("{what}; give Forebay's user access, or choose another path"))
                .because(Cause::Permissions)
        }
        ErrorKind::NotADirectory
        | ErrorKind::IsADirectory
        | ErrorKind::AlreadyExists
        | ErrorKind::InvalidFilename => {
            Fault::halt(format!("{what}; correct the path")).because(Cause::Name)
        }
        _ => Fault::retry(what),
    }
}

fn lacks_room(error: &io::Error) -> bool {
    matches!(
        error.kind(),
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded | ErrorKind::FileTooLarge
    )
}

/// Like [`disk_fault`], for a batch of which nothing is delivered yet, and that may thus shrink.
pub(crate) fn staging_fault(action: &str, path: &Path, error: &io::Error) -> Fault {
    let fault = disk_fault(action, path, error);
    if lacks_room(error) { fault.too_large() } else { fault }
}

/// Fails unless the disk of `file` could take `size_bytes` more, and then the small writes that
/// commit a batch. A commit that finds the disk full is too late to make its batch smaller.
pub(crate) fn require_room(file: &File, size_bytes: u64) -> io::Result<()> {
    const COMMIT_BYTES: u64 = 64 << 10;
    // Some mounted file systems do not tell their size.
    let Some(disk) = rustix::fs::fstatvfs(file).ok().filter(|disk| disk.f_blocks > 0) else {
        return Ok(());
    };
    let blocks = if rustix::process::geteuid().is_root() { disk.f_bfree } else { disk.f_bavail };
    if blocks.saturating_mul(disk.f_frsize) < size_bytes + COMMIT_BYTES {
        return Err(rustix::io::Errno::NOSPC.into());
    }
    Ok(())
}

pub(crate) fn if_present<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

fn parent_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

impl LocalFolder {
    pub fn new(root: impl Into<PathBuf>) -> Self {
        Self { root: root.into() }
    }

    /// Makes the folders above `path` that are missing, each durably.
    pub(crate) fn make_parents(path: &Path) -> io::Result<()> {
        let parent = parent_of(path);
        if parent.is_dir() {
            return Ok(());
        }
        Self::make_parents(parent)?;
        match fs::create_dir(parent) {
            Err(_) if parent.is_dir() => {}
            made => made?,
        }
        Self::sync_parent(parent)
    }

    pub(crate) fn sync_parent(path: &Path) -> io::Result<()> {
        File::open(parent_of(path))?.sync_all()
    }

    /// Checks that a file could be made in `folder`, or in the nearest one above it that exists.
    pub(crate) fn test_folder(folder: &Path) -> Result<(), Fault> {
        let existing = folder.ancestors().find(|it| it.exists()).unwrap_or(Path::new("."));
        let probe = tempfile::tempfile_in(existing);
        probe.map(drop).map_err(|error| disk_fault("write in", existing, &error))
    }

    fn at<T>(
        &self,
        action: &str,
        name: &str,
        work: impl FnOnce(&Path) -> io::Result<T>,
    ) -> Result<T, Fault> {
        let path = self.root.join(name);
        blocking(|| work(&path)).map_err(|error| disk_fault(action, &path, &error))
    }

    fn publish_one(&self, Move { staged, name }: &Move) -> Result<(), Fault> {
        let staged = self.root.join(staged);
        let published = self.at("publish", name, |path| {
            let Some(ours) = if_present(staged.metadata())? else { return Ok(true) };
            // Only one commit can own a name, so only a node that finishes the same commit can take
            // it between the check and the move.
            let moved = match if_present(path.symlink_metadata())? {
                Some(theirs) if theirs.len() != ours.len() => return Ok(false),
                Some(_) => fs::remove_file(&staged),
                None => Self::make_parents(path).and_then(|()| fs::rename(&staged, path)),
            };
            moved.or_else(
                |error| if staged.exists() || !path.exists() { Err(error) } else { Ok(()) },
            )?;
            Ok(true)
        })?;
        if published { Ok(()) } else { Err(name_taken(&self.location(), name)) }
    }
}

fn walk(folder: &Path, prefix: &str, found: &mut Vec<Entry>) -> io::Result<()> {
    let Some(entries) = if_present(fs::read_dir(folder))? else { return Ok(()) };
    for entry in entries {
        let entry = entry?;
        let Ok(file_name) = entry.file_name().into_string() else { continue };
        let name = format!("{prefix}{file_name}");
        if entry.file_type()?.is_dir() {
            walk(&entry.path(), &format!("{name}/"), found)?;
        } else if let Some(metadata) = if_present(entry.path().metadata())? {
            let modified = Timestamp::from_micros(metadata.mtime().saturating_mul(1_000_000));
            found.push(Entry { name, size_bytes: metadata.len(), modified });
        }
    }
    Ok(())
}

#[async_trait]
impl Folder for LocalFolder {
    fn location(&self) -> String {
        self.root.display().to_string()
    }

    fn reporting_to(self: Arc<Self>, _: &Notices) -> Arc<dyn Folder> {
        self
    }

    async fn exists(&self, name: &str) -> Result<bool, Fault> {
        self.at("read", name, |path| match path.try_exists() {
            Err(error) if error.kind() == ErrorKind::NotADirectory => Ok(false),
            found => found,
        })
    }

    async fn list(&self, under: &str) -> Result<Vec<Entry>, Fault> {
        let prefix = if under.is_empty() { String::new() } else { format!("{under}/") };
        let mut found = Vec::new();
        self.at("list", under, |path| walk(path, &prefix, &mut found))?;
        Ok(found)
    }

    async fn read(&self, name: &str) -> Result<Option<(Bytes, Revision)>, Fault> {
        let content = self.at("read", name, |path| if_present(fs::read(path)))?;
        Ok(content.map(Bytes::from).map(|content| (content.clone(), Revision::Content(content))))
    }

    async fn read_tail(&self, name: &str, size_bytes: u64) -> Result<Option<Bytes>, Fault> {
        self.at("read", name, |path| {
            let Some(mut file) = if_present(File::open(path))? else { return Ok(None) };
            file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(size_bytes)))?;
            let mut tail = Vec::new();
            file.read_to_end(&mut tail).map(|_| Some(tail.into()))
        })
    }

    async fn read_ranges(
        &self,
        name: &str,
        ranges: &[Range<u64>],
    ) -> Result<Option<Vec<Bytes>>, Fault> {
        self.at("read", name, |path| {
            let Some(mut file) = if_present(File::open(path))? else { return Ok(None) };
            let end = file.metadata()?.len();
            let read = |range: &Range<u64>| {
                let mut part = vec![0; range.end.min(end).saturating_sub(range.start) as usize];
                file.seek(SeekFrom::Start(range.start))?;
                file.read_exact(&mut part).map(|()| part.into())
            };
            ranges.iter().map(read).collect::<io::Result<_>>().map(Some)
        })
    }

    fn local_path(&self, name: &str) -> Option<PathBuf> {
        Some(self.root.join(name))
    }

    async fn swap(
        &self,
        name: &str,
        content: Bytes,
        expected: Option<&Revision>,
    ) -> Result<Option<Revision>, Fault> {
        let swapped = self.at("write", name, |path| {
            // A folder that was moved away must not be silently created again.
            if expected.is_some() && !path.try_exists()? {
                return Ok(false);
            }
            Self::make_parents(path)?;
            let _lock = match Lock::take(&path.with_extension("lock")) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(false),
                lock => lock?,
            };
            match (if_present(fs::read(path))?, expected) {
                (None, None) => {}
                (Some(found), Some(Revision::Content(expected))) if found == *expected => {}
                _ => return Ok(false),
            }
            let draft = path.with_extension("draft");
            let mut file = File::create(&draft)?;
            file.write_all(&content)?;
            file.sync_data()?;
            fs::rename(draft, path)?;
            Self::sync_parent(path).map(|()| true)
        })?;
        Ok(swapped.then_some(Revision::Content(content)))
    }

    async fn put_new(&self, name: &str, content: Bytes) -> Result<bool, Fault> {
        self.at("write", name, |path| {
            Self::make_parents(path)?;
            let mut draft = tempfile::Builder::new()
                .prefix(DRAFT_PREFIX)
                .permissions(fs::Permissions::from_mode(0o666))
                .tempfile_in(parent_of(path))?;
            draft.write_all(&content)?;
            draft.as_file().sync_data()?;
            match draft.persist_noclobber(path).map_err(|it| it.error) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(false),
                moved => moved.and_then(|_| Self::sync_parent(path)).map(|()| true),
            }
        })
    }

    #[cfg(feature = "lake")]
    fn client(&self) -> Result<super::Client, Fault> {
        let open = |path: &Path| Ok(object_store::local::LocalFileSystem::new_with_prefix(path)?);
        let store = Arc::new(self.at("open", "", open)?.with_fsync(true));
        Ok(super::Client { store, secrets: Arc::default() })
    }

    async fn create(&self, name: &str) -> Result<Box<dyn Upload>, Fault> {
        let path = self.root.join(name);
        let file = blocking(|| {
            // The folder itself must not be silently made again.
            if self.root.is_dir() {
                Self::make_parents(&path)?;
            }
            File::create_new(&path)
        });
        let file = file.map_err(|error| staging_fault("create", &path, &error))?;
        Ok(Box::new(LocalUpload { file, path, replaces: None }))
    }

    async fn overwrite(&self, name: &str, draft: &str) -> Result<Box<dyn Upload>, Fault> {
        let file = self.at("create", draft, |path| {
            Self::make_parents(path).and_then(|()| File::create_new(path))
        })?;
        Ok(Box::new(LocalUpload {
            file,
            path: self.root.join(draft),
            replaces: Some(self.root.join(name)),
        }))
    }

    async fn publish(&self, moves: &[Move]) -> Result<(), Fault> {
        blocking(|| moves.iter().try_for_each(|one| self.publish_one(one)))?;
        // Files that were moved earlier count too, since that writer may have died unsynced.
        let folders: BTreeSet<&str> = moves
            .iter()
            .flat_map(|one| one.name.match_indices('/').map(|(end, _)| &one.name[..end]))
            .chain([""])
            .collect();
        folders.into_iter().try_for_each(|name| {
            self.at("sync", name, |path| {
                if_present(File::open(path))?.map_or(Ok(()), |folder| folder.sync_all())
            })
        })
    }

    async fn remove(&self, name: &str) -> Result<(), Fault> {
        self.at("remove", name, |path| if_present(fs::remove_file(path)).map(drop))
    }

    async fn test_writing(&self) -> Result<(), Fault> {
        blocking(|| Self::test_folder(&self.root))
    }
}

/// Unlocks by hand, since a job's command shares the descriptor between its fork and its exec.
struct Lock(File);

impl Lock {
    fn take(path: &Path) -> io::Result<Self> {
        let file = File::create(path)?;
        file.try_lock()?;
        Ok(Self(file))
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        let _ = self.0.unlock();
    }
}

struct LocalUpload {
    file: File,
    path: PathBuf,
    replaces: Option<PathBuf>,
}

#[async_trait]
impl Upload for LocalUpload {
    async fn write(&mut self, bytes: Vec<u8>) -> Result<(), Fault> {
        blocking(|| self.file.write_all(&bytes))
            .map_err(|error| staging_fault("write", &self.path, &error))
    }

    async fn finish(self: Box<Self>) -> Result<(), Fault> {
        let finish = || {
            self.file.sync_data()?;
            if let Some(old) = &self.replaces {
                self.file.set_permissions(old.metadata()?.permissions())?;
                return fs::rename(&self.path, old).and_then(|()| LocalFolder::sync_parent(old));
            }
            LocalFolder::sync_parent(&self.path)?;
            require_room(&self.file, 0)
        };
        blocking(finish).map_err(|error| staging_fault("write", &self.path, &error))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lock_ends_with_its_owner_although_a_child_shares_the_descriptor() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("head.lock");
        let lock = Lock::take(&path).unwrap();
        assert!(Lock::take(&path).is_err());
        let _inherited = lock.0.try_clone().unwrap();
        drop(lock);
        assert!(Lock::take(&path).is_ok());
    }
}
