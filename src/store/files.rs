//! The files that disk backups are kept in.
//!
//! A file has no name, so it goes when the process does, however the process ends. A backup gets a
//! file of its own if it can, because freeing space stalls a file's other users. Beyond a few
//! files, backups share them, so that thousands of tags need only a few descriptors.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use rustix::fs::{self, FallocateFlags, OFlags};
use rustix::io::{Errno, retry_on_intr};
use rustix::mm::{MapFlags, ProtFlags, mmap};
use rustix::process::{Resource, getrlimit};

use crate::base::error::{Error, MISUSE, Result};
use crate::base::span_set::SpanSet;
use crate::base::system::claims::Claim;
use crate::base::system::pages::is_on_tmpfs;
use crate::base::system::read_limit::ReadLimit;
use crate::base::units::{Address, Bytes, Span};

const MOST_FILES_IN_A_DIRECTORY: usize = 32;

/// A core's open files.
#[derive(Default)]
pub(crate) struct ScratchFiles {
    open: Mutex<Vec<Weak<ScratchFile>>>,
    /// The last directory that was reported to be in RAM.
    reported: Mutex<Option<PathBuf>>,
}

impl ScratchFiles {
    /// A new file in `directory`, or else the open one that the fewest backups share.
    pub(super) fn get(&self, directory: &Path) -> Result<Arc<ScratchFile>> {
        let mut open = self.open.lock();
        open.retain(|file| file.strong_count() > 0);
        let mut here: Vec<_> = open.iter().filter_map(Weak::upgrade).collect();
        here.retain(|file| file.directory == directory);
        let is_full = here.len() >= MOST_FILES_IN_A_DIRECTORY;
        if let Some(file) = here.into_iter().min_by_key(Arc::strong_count).filter(|_| is_full) {
            return Ok(file);
        }
        let file = Arc::new(ScratchFile::new(directory)?);
        open.push(Arc::downgrade(&file));
        if is_on_tmpfs(&file.file)
            && self.reported.lock().replace(directory.into()).as_deref() != Some(directory)
        {
            tracing::warn!(
                target: MISUSE,
                "{} is on tmpfs, so disk backups there take RAM; \
                 set TMS_DISK_BACKUP_DIR to a directory on a disk",
                directory.display()
            );
        }
        Ok(file)
    }
}

/// A writable mapping of a new file of `len` bytes, which lasts until it is unmapped.
pub(crate) fn map_scratch(directory: &Path, len: Bytes) -> Result<Address> {
    let failed = |source: io::Error| Error::Disk { directory: directory.into(), source };
    let file = tempfile::tempfile_in(directory).map_err(failed)?;
    // A write to a mapping kills the process if the disk turns out to be full.
    require_within_size_limit(len.0)
        .and_then(|()| {
            retry_on_intr(|| fs::fallocate(&file, FallocateFlags::empty(), 0, len.0 as u64))
        })
        .map_err(|errno| failed(errno.into()))?;
    let access = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: the kernel picks an unused address.
    let start = unsafe { mmap(std::ptr::null_mut(), len.0, access, MapFlags::SHARED, &file, 0) };
    start.map(|start| Address::of(start)).map_err(Error::system("mmap"))
}

/// Passing this limit would kill the process with SIGXFSZ.
fn require_within_size_limit(end: usize) -> rustix::io::Result<()> {
    let is_beyond = getrlimit(Resource::Fsize).current.is_some_and(|limit| end as u64 > limit);
    if is_beyond { Err(Errno::FBIG) } else { Ok(()) }
}

pub(super) struct ScratchFile {
    directory: PathBuf,
    file: File,
    /// The offsets that no backup has.
    free: Mutex<SpanSet>,
    reads: ReadLimit,
}

impl ScratchFile {
    fn new(directory: &Path) -> Result<Self> {
        let file = tempfile::tempfile_in(directory);
        let file = file.map_err(|source| Error::Disk { directory: directory.into(), source })?;
        // If the file system refuses direct I/O, the page cache is used.
        let _ = fs::fcntl_setfl(&file, OFlags::DIRECT);
        let free = Mutex::new([Span::new(Address(0), Bytes(1 << 60))].into_iter().collect());
        Ok(Self { directory: directory.into(), file, free, reads: ReadLimit::default() })
    }

    /// Claims space before it is written, which finds a full disk early and lets writers run side by
    /// side.
    pub fn claim(&self, len: Bytes) -> Result<Vec<Span>> {
        let _ram = is_on_tmpfs(&self.file).then(|| Claim::new(len)).transpose()?;
        let places: Vec<_> = self.free.lock().take_lowest(len);
        let claim = |&place: &Span| {
            require_within_size_limit(place.end.0)?;
            match self.allocate(FallocateFlags::empty(), place) {
                Err(Errno::OPNOTSUPP) => Ok(()),
                result => result,
            }
        };
        if let Err(errno) = places.iter().try_for_each(claim) {
            for place in places {
                self.release(place);
            }
            return Err(self.failed(errno.into()));
        }
        Ok(places)
    }

    /// If the file system cannot punch a hole, the space is at least used again.
    pub fn release(&self, place: Span) {
        let _ = self.allocate(FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, place);
        self.free.lock().insert(place);
    }

    pub fn write(&self, place: Span, bytes: &[u8]) -> Result<()> {
        self.io(|file| file.write_all_at(bytes, place.start.0 as u64))
    }

    pub fn read(&self, place: Span, bytes: &mut [u8]) -> Result<()> {
        self.reads.run(|| self.io(|file| file.read_exact_at(bytes, place.start.0 as u64)))
    }

    /// # Safety
    /// The caller has reserved the addresses from `at`, and does not read them after it has
    /// released `place`.
    pub unsafe fn map_read_only(&self, place: Span, at: Address) -> Result<()> {
        let (flags, offset) = (MapFlags::SHARED | MapFlags::FIXED, place.start.0 as u64);
        // SAFETY: as the caller promises.
        unsafe { mmap(at.as_ptr(), place.len().0, ProtFlags::READ, flags, &self.file, offset) }
            .map(drop)
            .map_err(Error::system("mmap"))
    }

    pub fn corrupt(&self) -> Error {
        Error::Corrupt { directory: self.directory.clone() }
    }

    fn io(&self, mut call: impl FnMut(&File) -> io::Result<()>) -> Result<()> {
        let mut result = call(&self.file);
        // Some file systems accept direct I/O, and then refuse our alignment.
        if result.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::InvalidInput) {
            let _ = fs::fcntl_setfl(&self.file, OFlags::empty());
            result = call(&self.file);
        }
        result.map_err(|error| match error.kind() {
            io::ErrorKind::UnexpectedEof => self.corrupt(),
            _ => self.failed(error),
        })
    }

    fn allocate(&self, mode: FallocateFlags, place: Span) -> rustix::io::Result<()> {
        let (start, len) = (place.start.0 as u64, place.len().0 as u64);
        retry_on_intr(|| fs::fallocate(&self.file, mode, start, len))
    }

    fn failed(&self, source: io::Error) -> Error {
        Error::Disk { directory: self.directory.clone(), source }
    }
}

impl Drop for ScratchFile {
    /// Closing is not enough, because a forked child may still have the file open.
    fn drop(&mut self) {
        let _ = self.file.set_len(0);
    }
}
