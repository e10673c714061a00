//! What holds a backup's bytes.

use std::borrow::Borrow;
use std::sync::Arc;

use xxhash_rust::xxh3::xxh3_64;

use super::disk::Disk;
use super::origin::fingerprint;
use super::ram::{self, Ram};
use super::{Placement, Record, ScratchFiles, Seal, with_offsets};
use crate::base::error::Result;
use crate::base::settings::Settings;
use crate::base::system::pages::page_size;
use crate::base::units::{Address, Bytes, Span, coalesce};
use crate::checkpoint::Reader;
use crate::driver::Device;

pub(crate) enum Store {
    Ram(Ram),
    Disk(Disk),
}

impl Store {
    pub(super) fn new(
        device: &Arc<Device>,
        placement: Placement,
        settings: &Settings,
        files: &ScratchFiles,
    ) -> Result<Self> {
        Ok(if placement.is_on_disk {
            Self::Disk(Disk::new(settings, files)?)
        } else {
            Self::Ram(Ram::new(device, placement.is_retained))
        })
    }

    pub fn is_disk(&self) -> bool {
        matches!(self, Self::Disk(_))
    }

    /// The store, if the device can copy to and from it with no buffer in between.
    pub fn direct(&self) -> Option<&Ram> {
        match self {
            Self::Ram(ram) if ram.is_reachable() => Some(ram),
            _ => None,
        }
    }

    /// The store, if it is RAM that GPUs can copy to and from.
    pub fn pinned(&self) -> Option<&Ram> {
        self.direct().filter(|ram| ram.is_pinned())
    }

    /// Every place starts at a multiple of this, and is a multiple of this long. Direct I/O and
    /// `mmap` need whole pages of the host's, which have 64 KiB on some ARM servers.
    pub(super) fn granule(&self) -> Bytes {
        if self.is_disk() { page_size() } else { ram::GRANULE }
    }

    pub(super) fn grow(&mut self, len: Bytes) -> Result<Vec<Span>> {
        match self {
            Self::Ram(ram) => ram.grow(len),
            Self::Disk(disk) => disk.grow(len),
        }
    }

    /// Gives `place` up for good, if it can.
    pub(super) fn release(&mut self, place: Span) -> bool {
        match self {
            Self::Ram(ram) => ram.release(place),
            Self::Disk(disk) => {
                disk.release(place);
                true
            }
        }
    }

    /// Stores and seals `records`, whose footprints lie one after another in `buffer`.
    ///
    /// # Safety
    /// No other thread is writing any of these records.
    pub unsafe fn write(&self, records: &[Arc<Record>], buffer: &[u8]) -> Result<()> {
        for (place, offset) in layout(records) {
            let bytes = &buffer[offset.0..][..place.len().0];
            match self {
                Self::Ram(ram) => {
                    // SAFETY: as the caller promises, and no one reads a record before it is sealed.
                    unsafe { ram.locate(place).as_mut_slice() }.copy_from_slice(bytes);
                }
                Self::Disk(disk) => disk.file.write(place, bytes)?,
            }
        }
        for (record, offset) in with_offsets(records) {
            record.seal.get_or_init(|| self.seal(&buffer[offset.0..][..record.footprint().0]));
        }
        Ok(())
    }

    /// Seals `records`, which were copied straight into a [`Self::direct`] store.
    pub fn seal_direct(&self, records: &[Arc<Record>]) {
        for record in records {
            record.seal.get_or_init(|| self.seal(&[]));
        }
    }

    /// The inverse of [`Self::write`], which checks the seals. It also reads the records that are in a
    /// checkpoint, and checks their fingerprints.
    pub fn read(
        &self,
        records: &[impl Borrow<Record>],
        buffer: &mut [u8],
        files: &mut Reader,
    ) -> Result<()> {
        self.read_unverified(records, buffer, files)?;
        with_offsets(records).try_for_each(|(record, offset)| match &record.origin {
            Some(origin) => {
                origin.verify(fingerprint(&buffer[offset.0..][..record.chunk.len().0])?)
            }
            None => Ok(()),
        })
    }

    /// The same, except that the caller has each chunk from a checkpoint [verified](super::Origin::verify).
    pub fn read_unverified(
        &self,
        records: &[impl Borrow<Record>],
        buffer: &mut [u8],
        files: &mut Reader,
    ) -> Result<()> {
        for (place, offset) in layout(records) {
            let bytes = &mut buffer[offset.0..][..place.len().0];
            match self {
                // SAFETY: the place belongs to a sealed record, which no one writes to.
                Self::Ram(ram) => bytes.copy_from_slice(unsafe { ram.locate(place).as_slice() }),
                Self::Disk(disk) => disk.file.read(place, bytes)?,
            }
        }
        for (record, offset) in with_offsets(records) {
            let bytes = &mut buffer[offset.0..][..record.footprint().0];
            if let Some(origin) = &record.origin {
                origin.read(files, &mut bytes[..record.chunk.len().0])?;
            } else if let Self::Disk(disk) = self
                && record.seal.get() != Some(&self.seal(bytes))
            {
                return Err(disk.file.corrupt());
            }
        }
        Ok(())
    }

    /// The stored bytes of `record`, if they are in one piece of RAM.
    pub(super) fn in_place(&self, record: &Record) -> Option<&[u8]> {
        let (Self::Ram(ram), &[place]) = (self, &record.places[..]) else { return None };
        // SAFETY: the place belongs to a sealed record, which no one writes to.
        Some(unsafe { ram.locate(place).as_slice() })
    }

    /// Makes raw `records` on disk readable at their chunks' addresses, through the page cache.
    ///
    /// # Safety
    /// The caller has reserved those addresses, and does not read them once the store is gone.
    pub unsafe fn map_read_only(&self, records: &[Arc<Record>]) -> Result<()> {
        let Self::Disk(disk) = self else { return Ok(()) };
        let places = records.iter().flat_map(|record| {
            record.parts().map(|(offset, place)| (place, record.chunk.start + offset))
        });
        // SAFETY: as the caller promises.
        coalesce(places)
            .into_iter()
            .try_for_each(|(place, at)| unsafe { disk.file.map_read_only(place, at) })
    }

    fn seal(&self, bytes: &[u8]) -> Seal {
        Seal(if self.is_disk() && !bytes.is_empty() { xxh3_64(bytes) } else { 0 })
    }
}

/// The records' places, each with its offset into a buffer that has them one after another.
fn layout(records: &[impl Borrow<Record>]) -> Vec<(Span, Address)> {
    coalesce(with_offsets(records).flat_map(|(record, offset)| {
        record.parts().map(move |(within, place)| (place, Address(0) + offset + within))
    }))
}
