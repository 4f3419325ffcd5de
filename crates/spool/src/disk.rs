//! The disk and the source of randomness, and the few durable operations built on them.

use std::fs::{self, File, OpenOptions, TryLockError};
use std::io;
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Arc;

use rustix::buffer::spare_capacity;

use crate::SpoolError;
use crate::error::{During, if_found};

/// The two syncs track their caller, so that the simulator can leave out each call in turn.
pub trait Disk: Send + Sync {
    /// Creates an empty file, or empties the one that is there.
    fn create(&self, path: &Path) -> io::Result<Arc<dyn DiskFile>>;
    fn open(&self, path: &Path, writable: bool) -> io::Result<Arc<dyn DiskFile>>;
    fn list(&self, dir: &Path) -> io::Result<Vec<FileEntry>>;
    /// Succeeds if the folder exists.
    fn create_dir(&self, dir: &Path) -> io::Result<()>;
    fn rename(&self, from: &Path, to: &Path) -> io::Result<()>;
    /// Removes a file, or a folder with all that it holds.
    fn remove(&self, path: &Path) -> io::Result<()>;
    #[track_caller]
    fn sync_dir(&self, dir: &Path) -> io::Result<()>;
    /// `None` when another process holds the lock.
    fn lock(&self, dir: &Path) -> io::Result<Option<Lock>>;
    /// Of the file system that holds the folder.
    fn space(&self, dir: &Path) -> io::Result<DiskSpace>;
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct DiskSpace {
    /// What a user other than root may still write.
    pub free_bytes: u64,
    pub total_bytes: u64,
}

impl DiskSpace {
    pub const UNLIMITED: Self = Self { free_bytes: u64::MAX, total_bytes: u64::MAX };
}

pub trait DiskFile: Send + Sync {
    fn size_bytes(&self) -> io::Result<u64>;
    /// Gives exactly this many bytes, or fails with `UnexpectedEof`.
    fn read_at(&self, size_bytes: usize, offset: u64) -> io::Result<Vec<u8>>;
    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()>;
    fn truncate(&self, size_bytes: u64) -> io::Result<()>;
    /// Grows the file with zeros whose blocks are taken now.
    fn allocate(&self, size_bytes: u64) -> io::Result<()>;
    #[track_caller]
    fn sync(&self) -> io::Result<()>;
}

pub struct FileEntry {
    pub name: String,
    pub size_bytes: u64,
}

/// Held until it is dropped or the process dies.
pub type Lock = Box<dyn Send + Sync>;

pub trait Entropy: Send + Sync {
    fn fill(&self, bytes: &mut [u8]);
}

#[derive(Clone)]
pub struct Env {
    pub disk: Arc<dyn Disk>,
    pub entropy: Arc<dyn Entropy>,
}

pub(crate) const TEMPORARY_SUFFIX: &str = "tmp";

impl Env {
    /// The machine's own disk and randomness.
    pub fn system() -> Self {
        Self { disk: Arc::new(System), entropy: Arc::new(System) }
    }

    pub fn random<const N: usize>(&self) -> [u8; N] {
        let mut bytes = [0; N];
        self.entropy.fill(&mut bytes);
        bytes
    }

    /// Makes a file appear whole and durably, or not at all. After an error either may be so.
    pub(crate) fn install(
        &self,
        path: &Path,
        fill: impl FnOnce(&dyn DiskFile) -> io::Result<()>,
    ) -> Result<Arc<dyn DiskFile>, SpoolError> {
        let temporary = path.with_added_extension(TEMPORARY_SUFFIX);
        let file = self.disk.create(&temporary).during("create", &temporary)?;
        if let Err(error) = fill(&*file).and_then(|()| file.sync()) {
            // On a full disk the space matters more than a second error.
            let _ = self.disk.remove(&temporary);
            return Err(error).during("write", path);
        }
        self.disk.rename(&temporary, path).during("replace", path)?;
        let dir = parent(path);
        self.disk.sync_dir(dir).during("sync", dir)?;
        Ok(file)
    }

    /// Makes sure that a folder exists durably, and so does every name now in it: a process that
    /// was killed may have left renames that only the page cache holds.
    pub(crate) fn settle_dir(&self, dir: &Path) -> Result<(), SpoolError> {
        self.disk.create_dir(dir).during("create", dir)?;
        self.disk.sync_dir(parent(dir)).during("sync", parent(dir))?;
        self.disk.sync_dir(dir).during("sync", dir)
    }

    pub(crate) fn read_whole(&self, path: &Path) -> Result<Option<Vec<u8>>, SpoolError> {
        let file = self.disk.open(path, false);
        let read = file.and_then(|file| file.read_at(file.size_bytes()? as usize, 0));
        if_found(read.during("read", path))
    }

    pub(crate) fn list_if_present(&self, dir: &Path) -> Result<Vec<FileEntry>, SpoolError> {
        if_found(self.disk.list(dir).during("list", dir)).map(Option::unwrap_or_default)
    }

    pub(crate) fn remove_if_present(&self, path: &Path) -> Result<(), SpoolError> {
        if_found(self.disk.remove(path).during("remove", path)).map(drop)
    }
}

fn parent(path: &Path) -> &Path {
    path.parent().filter(|dir| !dir.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

struct System;

impl Entropy for System {
    fn fill(&self, bytes: &mut [u8]) {
        // The cipher library's own generator takes tens of milliseconds to seed itself.
        getrandom::fill(bytes).expect("the system gives random bytes");
    }
}

impl Disk for System {
    fn create(&self, path: &Path) -> io::Result<Arc<dyn DiskFile>> {
        let mut options = OpenOptions::new();
        Ok(Arc::new(options.write(true).create(true).truncate(true).mode(0o600).open(path)?))
    }

    fn open(&self, path: &Path, writable: bool) -> io::Result<Arc<dyn DiskFile>> {
        Ok(Arc::new(OpenOptions::new().read(true).write(writable).open(path)?))
    }

    fn list(&self, dir: &Path) -> io::Result<Vec<FileEntry>> {
        let mut entries = Vec::new();
        for entry in fs::read_dir(dir)? {
            let entry = entry?;
            let name = entry.file_name().to_string_lossy().into_owned();
            match entry.metadata() {
                Ok(metadata) => entries.push(FileEntry { name, size_bytes: metadata.len() }),
                // A running process removed it meanwhile.
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                Err(error) => return Err(error),
            }
        }
        Ok(entries)
    }

    fn create_dir(&self, dir: &Path) -> io::Result<()> {
        match fs::DirBuilder::new().mode(0o700).create(dir) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
            other => other,
        }
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        fs::rename(from, to)
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) }
    }

    fn sync_dir(&self, dir: &Path) -> io::Result<()> {
        File::open(dir)?.sync_all()
    }

    fn lock(&self, dir: &Path) -> io::Result<Option<Lock>> {
        let handle = File::open(dir)?;
        match handle.try_lock() {
            Ok(()) => Ok(Some(Box::new(FolderLock(handle)))),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(error),
        }
    }

    fn space(&self, dir: &Path) -> io::Result<DiskSpace> {
        let stats = rustix::fs::statvfs(dir)?;
        let bytes = |blocks: u64| blocks.saturating_mul(stats.f_frsize);
        Ok(DiskSpace { free_bytes: bytes(stats.f_bavail), total_bytes: bytes(stats.f_blocks) })
    }
}

/// Unlocks by hand, since a child process between fork and exec shares the descriptor.
struct FolderLock(File);

impl Drop for FolderLock {
    fn drop(&mut self) {
        let _ = self.0.unlock();
    }
}

impl DiskFile for File {
    fn size_bytes(&self) -> io::Result<u64> {
        Ok(self.metadata()?.len())
    }

    /// The standard library can read only into a buffer that was zeroed first.
    fn read_at(&self, size_bytes: usize, offset: u64) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(size_bytes);
        while bytes.len() < size_bytes {
            let from = offset + bytes.len() as u64;
            let read = || rustix::io::pread(self, spare_capacity(&mut bytes), from);
            if rustix::io::retry_on_intr(read)? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
        bytes.truncate(size_bytes);
        Ok(bytes)
    }

    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        self.write_all_at(bytes, offset)
    }

    fn truncate(&self, size_bytes: u64) -> io::Result<()> {
        self.set_len(size_bytes)
    }

    fn allocate(&self, size_bytes: u64) -> io::Result<()> {
        match rustix::fs::fallocate(self, rustix::fs::FallocateFlags::empty(), 0, size_bytes) {
            Err(rustix::io::Errno::OPNOTSUPP) => self.set_len(size_bytes),
            other => Ok(other?),
        }
    }

    fn sync(&self) -> io::Result<()> {
        self.sync_data()
    }
}
