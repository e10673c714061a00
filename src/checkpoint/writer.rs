//! Writing a safetensors file, plain or packed, so that it appears whole or not at all.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::process::{Resource, getrlimit};
use tempfile::NamedTempFile;

use super::header::{Header, PREFIX};
use super::packed::{self, BLOCK, CONTAINER_HEADER, Row};
use super::{File, Files, Reader, Tensor};
use crate::base::error::{Error, Result};
use crate::base::system::parallel;
use crate::base::system::writes::write_back;

/// How much data is packed, or converted, at a time.
const BATCH: usize = 32 * BLOCK;

/// The most that may be on its way to the disk, which bounds the wait at the end of a file.
const MOST_UNSYNCED: u64 = 128 << 20;

/// A file that takes its name when it is finished, and is deleted if it is dropped before.
pub struct Writer {
    path: PathBuf,
    file: NamedTempFile,
    end: u64,
    /// The data that has yet to come.
    missing: u64,
    packing: Option<Packing>,
}

struct Packing {
    json: Vec<u8>,
    rows: Vec<Row>,
    /// The data that is not packed yet.
    pending: Vec<u8>,
}

impl Writer {
    /// Begins a file of `tensors`, whose offsets follow each other, with `notes` as its metadata.
    pub fn create(
        path: &Path,
        tensors: &[Tensor],
        notes: impl IntoIterator<Item = (String, String)>,
        is_packed: bool,
    ) -> Result<Self> {
        // Transformers wants to be told which framework has written a file.
        let notes = [("format".into(), "pt".into())].into_iter().chain(notes).collect();
        let json = Header::write(tensors, notes)?;
        Self::with_header(
            path,
            json,
            tensors.iter().map(|tensor| tensor.len.0 as u64).sum(),
            is_packed,
        )
    }

    fn with_header(path: &Path, json: Vec<u8>, data_len: u64, is_packed: bool) -> Result<Self> {
        let old = fs::metadata(path).ok();
        if old.as_ref().is_some_and(|old| !old.is_file()) {
            return Err(Error::bad_checkpoint(
                path,
                "is not a regular file, and cannot be replaced",
            ));
        }
        let create = || {
            let mut builder = tempfile::Builder::new();
            let file = builder.prefix(".tms-").permissions(Permissions::from_mode(0o666));
            let file = file.tempfile_in(folder_of(path))?;
            old.map_or(Ok(()), |old| file.as_file().set_permissions(old.permissions()))
                .map(|()| file)
        };
        let file = create().map_err(Error::file(path))?;
        let mut writer = Self { path: path.into(), file, end: 0, missing: data_len, packing: None };
        let own = if is_packed { &[b' '; CONTAINER_HEADER] } else { &json[..] };
        writer.append(&(own.len() as u64).to_le_bytes())?;
        writer.append(own)?;
        if is_packed {
            writer.append(&json)?;
            writer.packing = Some(Packing { json, rows: Vec::new(), pending: Vec::new() });
        }
        Ok(writer)
    }

    /// Adds the next bytes of the tensors' data.
    pub fn write(&mut self, mut data: &[u8]) -> Result<()> {
        let left = self.missing.checked_sub(data.len() as u64);
        self.missing =
            left.ok_or_else(|| Error::Internal("a file was given too much data".into()))?;
        if self.packing.is_none() {
            return self.append(data);
        }
        while let Some(Packing { pending, .. }) = self.packing.as_mut().filter(|_| !data.is_empty())
        {
            let part;
            (part, data) = data.split_at(data.len().min(BATCH - pending.len()));
            pending.extend(part);
            if pending.len() == BATCH {
                self.pack_pending()?;
            }
        }
        Ok(())
    }

    /// Makes the file durable, and then gives it its name.
    pub fn finish(mut self) -> Result<()> {
        if self.missing > 0 {
            return Err(Error::Internal("a file was given too little data".into()));
        }
        self.pack_pending()?;
        if let Some(Packing { json, rows, .. }) = self.packing.take() {
            self.append(bytemuck::cast_slice(&rows))?;
            self.end = PREFIX;
            self.append(&packed::container_header(&json, &rows)?)?;
        }
        let commit = || {
            self.file.as_file().sync_all()?;
            self.file.persist(&self.path)?;
            fs::File::open(folder_of(&self.path))?.sync_all()
        };
        commit().map_err(Error::file(&self.path))
    }

    fn pack_pending(&mut self) -> Result<()> {
        let Some(Packing { pending, rows, .. }) = &mut self.packing else { return Ok(()) };
        let mut blocks = vec![None; pending.len().div_ceil(BLOCK)];
        parallel::for_each(
            parallel::width(),
            pending.chunks(BLOCK).zip(&mut blocks),
            |(plain, block)| {
                *block = Some(packed::pack(plain));
                Ok(())
            },
        )?;
        pending.clear();
        for (row, stored) in blocks.iter_mut().flatten() {
            row.end = rows.last().map_or(0, |last| last.end) + size_of_val(&stored[..]) as u64;
            rows.push(*row);
        }
        blocks
            .iter()
            .flatten()
            .try_for_each(|(_, stored)| self.append(bytemuck::cast_slice(stored)))
    }

    fn append(&mut self, bytes: &[u8]) -> Result<()> {
        let end = self.end + bytes.len() as u64;
        // Passing this limit would kill the process with SIGXFSZ.
        if getrlimit(Resource::Fsize).current.is_some_and(|limit| end > limit) {
            return Err(Error::file(&self.path)(io::ErrorKind::FileTooLarge.into()));
        }
        self.file.as_file().write_all_at(bytes, self.end).map_err(Error::file(&self.path))?;
        let start = std::mem::replace(&mut self.end, end);
        if start / BATCH as u64 != end / BATCH as u64 {
            write_back(self.file.as_file(), end.saturating_sub(MOST_UNSYNCED))
                .map_err(Error::file(&self.path))?;
        }
        Ok(())
    }
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|path| !path.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Writes a file again, packed or plain, in steps. Unpacking gives back every byte of the original.
pub struct Conversion {
    source: Arc<File>,
    len: u64,
    /// It is `None` once the file is finished.
    writer: Option<Writer>,
    buffer: Vec<u8>,
}

impl Conversion {
    /// Reads the header of `source`, and begins `target`.
    pub fn new(source: &Path, target: &Path, is_packed: bool) -> Result<Self> {
        let (source, header) = File::open(source, &Files::default())?;
        let len = header.data_len();
        let writer = Writer::with_header(target, header.json, len, is_packed)?;
        fs::metadata(source.path())
            .and_then(|original| writer.file.as_file().set_permissions(original.permissions()))
            .map_err(Error::file(target))?;
        Ok(Self { source, len, writer: Some(writer), buffer: vec![0; BATCH.min(len as usize)] })
    }

    /// Converts one batch or finishes the file, and returns whether there is more to do.
    pub fn step(&mut self) -> Result<bool> {
        let Some(mut writer) = self.writer.take() else { return Ok(false) };
        if writer.missing == 0 {
            self.source.is_unchanged().then_some(()).ok_or_else(|| self.source.changed())?;
            return writer.finish().map(|()| false);
        }
        let start = self.len - writer.missing;
        let batch = &mut self.buffer[..BATCH.min(writer.missing as usize)];
        let blocks = batch.chunks_mut(BLOCK).enumerate();
        parallel::for_each(parallel::width(), blocks, |(index, block)| {
            Reader::default().read(&self.source, start + (index * BLOCK) as u64, block)
        })?;
        writer.write(batch)?;
        self.writer = Some(writer);
        Ok(true)
    }
}
