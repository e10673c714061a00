//! What holds a backup's bytes.

use std::borrow::Borrow;
use std::sync::Arc;

use xxhash_rust::xxh3::xxh3_64;

use super::disk::Disk;
use super::ram::{self, Ram};
use super::{Part, Placement, Read, Record, ScratchFiles, Seal};
use crate::base::error::Result;
use crate::base::settings::Settings;
use crate::base::system::pages::page_size;
use crate::base::units::{Address, Bytes, Span, coalesce};
use crate::checkpoint::Reader;
use crate::codec::{CHUNK, Encoding};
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

    /// The same, if all of `records` are in the store itself.
    pub fn direct_for(&self, records: &[impl Borrow<Record>]) -> Option<&Ram> {
        self.direct().filter(|_| records.iter().all(|record| record.borrow().origin.is_none()))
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
                // SAFETY: as the caller promises, and no one reads a record before it is sealed.
                Self::Ram(ram) => unsafe { ram.write(place, bytes) },
                Self::Disk(disk) => disk.file.write(place, bytes)?,
            }
        }
        let mut rest = buffer;
        for record in records {
            let bytes;
            (bytes, rest) = rest.split_at(record.footprint().0);
            record.seal.get_or_init(|| self.seal(bytes));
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
    /// checkpoint.
    pub fn read(&self, records: &[impl Borrow<Record>], buffer: &mut [u8]) -> Result<()> {
        for (place, offset) in layout(records) {
            let bytes = &mut buffer[offset.0..][..place.len().0];
            match self {
                // SAFETY: the place belongs to a sealed record, which no one writes to.
                Self::Ram(ram) => unsafe { ram.read(place, bytes) },
                Self::Disk(disk) => disk.file.read(place, bytes)?,
            }
        }
        let (mut rest, mut reader) = (buffer, Reader::default());
        for record in records.iter().map(Borrow::borrow) {
            let bytes;
            (bytes, rest) = rest.split_at_mut(record.footprint().0);
            if let Some(origin) = &record.origin {
                origin.read(&mut reader, &mut bytes[..record.chunk.len().0])?;
            } else if let Self::Disk(disk) = self
                && record.seal.get() != Some(&self.seal(bytes))
            {
                return Err(disk.file.corrupt());
            }
        }
        Ok(())
    }

    /// Writes the wanted parts of one record to their destinations. `buffer` has room for two chunks.
    ///
    /// # Safety
    /// The destinations are host memory that nothing else is using.
    pub unsafe fn decode(
        &self,
        Read { record, parts }: &Read<'_>,
        buffer: &mut [u8],
    ) -> Result<()> {
        let (stored, plain) = buffer.split_at_mut(CHUNK.0);
        let (stored, len) = (self.bytes_of(record, stored)?, record.chunk.len().0);
        // SAFETY: as the caller promises.
        let destination =
            |to: Address, len| unsafe { std::slice::from_raw_parts_mut(to.as_ptr(), len) };
        let unpack = |plain: &mut [u8]| {
            record.encoding.decode(bytemuck::cast_slice(stored), bytemuck::cast_slice_mut(plain));
        };
        let plain = match parts[..] {
            [Part { from, to, .. }] if from == record.chunk && to.0.is_multiple_of(4) => {
                unpack(destination(to, len));
                return Ok(());
            }
            _ if record.encoding == Encoding::Raw => stored,
            _ => {
                unpack(&mut plain[..len]);
                plain
            }
        };
        for &Part { from, to, .. } in parts {
            let from = &plain[(from.start - record.chunk.start).0..][..from.len().0];
            destination(to, from.len()).copy_from_slice(from);
        }
        Ok(())
    }

    /// The stored bytes of `record`: where they lie if they are in one piece of RAM, and otherwise
    /// as read into `buffer`.
    fn bytes_of<'a>(&'a self, record: &'a Record, buffer: &'a mut [u8]) -> Result<&'a [u8]> {
        if let (Self::Ram(ram), &[place]) = (self, &record.places[..]) {
            let span = ram.locate(place);
            // SAFETY: the place belongs to a sealed record, which no one writes to.
            return Ok(unsafe { std::slice::from_raw_parts(span.start.as_ptr(), span.len().0) });
        }
        self.read(&[record], buffer).map(|()| &*buffer)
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
    let mut end = Address(0);
    coalesce(records.iter().map(Borrow::borrow).flat_map(|record: &Record| {
        let start = end;
        end = start + record.footprint();
        record.parts().map(move |(within, place)| (place, start + within))
    }))
}
