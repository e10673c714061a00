//! One open file of a checkpoint.

use std::fs;
use std::io::ErrorKind;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{Advice, fadvise};

use super::direct::CacheFiller;
use super::header::Header;
use super::packed::{self, Table};
use crate::base::error::{Error, Result};
use crate::base::system::pages::is_on_tmpfs;
use crate::base::system::writes::{Notifier, WriteDetector};
use crate::base::units::Bytes;

/// What the open files of a core share.
#[derive(Default)]
pub(crate) struct Files {
    notifier: Notifier,
    cache_filler: Arc<CacheFiller>,
}

/// A safetensors file. A packed one stands for the file that it was packed from.
pub struct File {
    path: PathBuf,
    pub(super) descriptor: fs::File,
    writes: WriteDetector,
    pub(super) data: Data,
    pub(super) cache_filler: Arc<CacheFiller>,
}

pub(super) enum Data {
    /// It starts at this offset.
    Plain(u64),
    Packed(Table),
}

impl File {
    /// Reads nothing but the header.
    pub(super) fn open(path: &Path, files: &Files) -> Result<(Arc<Self>, Header)> {
        let descriptor = open_regular(path)?;
        let writes = WriteDetector::new(&descriptor, &files.notifier).map_err(Error::file(path))?;
        let header = Header::read(&descriptor, writes.len(), path)?;
        // This doubles the kernel's readahead, and a file system may ignore it.
        let _ = fadvise(&descriptor, 0, None, Advice::Sequential);
        let data = Data::Plain(header.data_start());
        let cache_filler = files.cache_filler.clone();
        let mut file = Self { path: path.into(), descriptor, writes, data, cache_filler };
        if !packed::is_container(&header) {
            return Ok((file.into(), header));
        }
        let (table, header) = Table::read(&file, &header)?;
        file.data = Data::Packed(table);
        Ok((file.into(), header))
    }

    pub(super) fn path(&self) -> &Path {
        &self.path
    }

    pub(super) fn len(&self) -> u64 {
        self.writes.len()
    }

    pub(crate) fn is_packed(&self) -> bool {
        matches!(self.data, Data::Packed(_))
    }

    /// Whether the file has not been written since it was opened.
    pub fn is_unchanged(&self) -> bool {
        self.writes.is_unchanged(&self.descriptor)
    }

    /// Whether a process has the file open or mapped for writing, and so could change it unseen.
    pub fn has_writer(&self) -> bool {
        self.writes.has_writer(&self.descriptor)
    }

    /// The descriptor and the offsets of the data, if all the data is in RAM as it is to be loaded.
    pub(crate) fn data_in_ram(&self) -> Option<(BorrowedFd<'_>, Range<u64>)> {
        let (&Data::Plain(start), len) = (&self.data, self.writes.len()) else { return None };
        let has_no_holes =
            self.descriptor.metadata().is_ok_and(|metadata| metadata.blocks() * 512 >= len);
        (has_no_holes && is_on_tmpfs(&self.descriptor))
            .then(|| (self.descriptor.as_fd(), start..len))
    }

    /// Where the `len` bytes at this offset in a plain file are among its data, if they are data.
    pub(super) fn offset_in_data(&self, offset: u64, len: Bytes) -> Option<u64> {
        let Data::Plain(start) = self.data else { return None };
        offset.checked_sub(start).filter(|_| offset + len.0 as u64 <= self.writes.len())
    }

    /// The error for a file whose contents are not what they were.
    pub fn changed(&self) -> Error {
        Error::CheckpointChanged(self.path.clone())
    }

    /// Fills `bytes` from this offset in the file itself.
    pub(super) fn read_stored(&self, offset: u64, bytes: &mut [u8]) -> Result<()> {
        self.descriptor.read_exact_at(bytes, offset).map_err(|error| match error.kind() {
            ErrorKind::UnexpectedEof => self.changed(),
            _ => Error::file(&self.path)(error),
        })
    }
}

/// Opening a pipe would wait for a writer.
pub(super) fn open_regular(path: &Path) -> Result<fs::File> {
    if !fs::metadata(path).map_err(Error::file(path))?.is_file() {
        return Err(Error::bad_checkpoint(path, "is not a regular file"));
    }
    fs::File::open(path).map_err(Error::file(path))
}
