//! A store in a file that has no name, so that it goes when the process does, however that ends.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use parking_lot::Mutex;
use rustix::fs::{self, FallocateFlags, OFlags};
use rustix::io::{Errno, retry_on_intr};
use rustix::process::{Resource, getrlimit};

use crate::error::{Error, MISUSE, Result};
use crate::settings::{self, Settings};
use crate::system::{chores, headroom};
use crate::units::{Address, Bytes, Span};

/// What direct I/O needs of offsets, lengths and buffers.
pub(super) const GRANULE: Bytes = Bytes::kib(4);

/// From this size, a file is emptied in the background.
const LARGE: Bytes = Bytes::mib(64);

/// The last directory that was reported to be in RAM.
static WARNED_OF: Mutex<Option<PathBuf>> = Mutex::new(None);

pub(crate) struct Disk {
    /// The most RAM that a transfer should use.
    pub buffer: Bytes,
    directory: PathBuf,
    file: File,
    end: Address,
}

impl Disk {
    pub(super) fn new(settings: &Settings) -> Result<Self> {
        let (directory, buffer) = (settings.disk_directory(), settings::disk_buffer()?);
        let file = match tempfile::tempfile_in(&directory) {
            Ok(file) => file,
            Err(source) => return Err(Error::Disk { directory, source }),
        };
        if is_in_ram(&file)
            && WARNED_OF.lock().replace(directory.clone()).as_ref() != Some(&directory)
        {
            tracing::warn!(
                target: MISUSE,
                "{} is on tmpfs, so disk backups there take RAM; \
                 set TMS_DISK_BACKUP_DIR to a directory on a disk",
                directory.display()
            );
        }
        // Where the file system refuses, the page cache serves.
        let _ = fs::fcntl_setfl(&file, OFlags::DIRECT);
        Ok(Self { buffer, directory, file, end: Address(0) })
    }

    /// Claims the space first, which finds a full disk early and lets writers run side by side.
    pub(super) fn grow(&mut self, len: Bytes) -> Result<Span> {
        chores::outwait(|| self.claim(len))
    }

    fn claim(&mut self, len: Bytes) -> Result<Span> {
        let place = Span::new(self.end, len);
        // Passing this limit would kill the process with SIGXFSZ.
        if getrlimit(Resource::Fsize).current.is_some_and(|limit| place.end.0 as u64 > limit) {
            return Err(self.failed(Errno::FBIG.into()));
        }
        if is_in_ram(&self.file) {
            headroom::require(len)?;
        }
        match self.allocate(FallocateFlags::empty(), place) {
            Ok(()) | Err(Errno::OPNOTSUPP) => self.end = place.end,
            Err(errno) => {
                let _ = self.file.set_len(self.end.0 as u64);
                return Err(self.failed(errno.into()));
            }
        }
        Ok(place)
    }

    pub(super) fn release(&self, place: Span) -> bool {
        self.allocate(FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, place).is_ok()
    }

    pub(super) fn write(&self, place: Span, bytes: &[u8]) -> Result<()> {
        self.io(|file| file.write_all_at(bytes, place.start.0 as u64))
    }

    pub(super) fn read(&self, place: Span, bytes: &mut [u8]) -> Result<()> {
        self.io(|file| file.read_exact_at(bytes, place.start.0 as u64))
    }

    pub(super) fn corrupt(&self) -> Error {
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

impl Drop for Disk {
    /// A file system can take 300 ms to free each GiB, which a resume need not wait for.
    fn drop(&mut self) {
        let is_large = self.end - Address(0) >= LARGE;
        match is_large.then(|| self.file.try_clone()) {
            Some(Ok(file)) => chores::dispose_of(Spent(file)),
            _ => empty(&self.file),
        }
    }
}

fn is_in_ram(file: &File) -> bool {
    fs::fstatfs(file).is_ok_and(|system| system.f_type == libc::TMPFS_MAGIC)
}

struct Spent(File);

impl Drop for Spent {
    fn drop(&mut self) {
        empty(&self.0);
    }
}

/// Closing is not enough: a forked child may still have the file open.
fn empty(file: &File) {
    let _ = file.set_len(0);
}
