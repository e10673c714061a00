//! The stored form of an offload's weights. It is written once, and then only read.

use std::sync::Arc;

use super::{Options, Save, Transfer};
use crate::base::error::Result;
use crate::base::policy::BackupKind;
use crate::base::units::{Address, Bytes, PAGE, Span};
use crate::codec::{CHUNK, Encoding};
use crate::driver::{Class, Device, Mapping, Memory};
use crate::store::{Backup, Placement, Record};

/// What a save takes on a GPU, besides staging of up to twice its window.
const SAVE_OVERHEAD: Bytes = Bytes::mib(6);

/// One weight of an image.
pub(crate) struct Part {
    /// The addresses that the weight's records are listed under.
    pub home: Span,
    pub records: Vec<Arc<Record>>,
    /// The bytes of the records, laid one after another.
    pub stored: Bytes,
}

pub(crate) struct Image {
    pub device: Arc<Device>,
    pub backup: Backup,
    pub parts: Vec<Part>,
}

impl Image {
    /// Every home starts at a multiple of this and is a multiple of this long, as the file's mapping needs.
    pub fn alignment() -> Bytes {
        crate::base::system::pages::page_size()
    }

    /// The least memory in which an image can be written.
    pub fn least_room(device: &Device) -> Bytes {
        if device.traits.is_host { PAGE } else { PAGE * 3 + SAVE_OVERHEAD }
    }

    /// Writes an image within `room` bytes of the device's memory. It maps one window of `homes` at a
    /// time, has `fill` put the weights there, and saves that window.
    ///
    /// # Safety
    /// The homes follow each other from the start of a reservation, which outlives the image and in
    /// which nothing else is mapped.
    pub unsafe fn write(
        device: &Arc<Device>,
        homes: &[Span],
        kind: BackupKind,
        room: Bytes,
        options: &Options,
        mut fill: impl FnMut(Span) -> Result<()>,
    ) -> Result<Self> {
        // Only a retained backup is pinned.
        let is_on_disk = kind == BackupKind::Disk;
        let placement = Placement { is_on_disk, is_retained: !is_on_disk };
        let mut backup = Backup::new(device, placement, &options.settings, &options.files)?;
        let all = Span::between(homes[0].start, homes[homes.len() - 1].end);
        let len = if device.traits.is_host {
            room.min(Bytes::mib(64))
        } else {
            ((room - SAVE_OVERHEAD) / 3).min(Bytes::mib(256))
        };
        let len = len.round_down(PAGE).min(all.len().round_up(PAGE));
        let memory = Memory::for_heap(device, len, Class::Offload)?;
        for window in all.split(len) {
            let mut mapping = Mapping::new(&memory, Span::new(window.start, len))?;
            fill(window)?;
            let later = &homes[homes.partition_point(|home| home.end <= window.start)..];
            let pieces = later.iter().map_while(|home| home.intersect(window));
            let chunks = pieces.flat_map(|piece| piece.split_aligned(CHUNK)).collect();
            // SAFETY: the window is mapped, and nothing else uses it.
            unsafe { save(device, &mut backup, window, chunks, options) }?;
            mapping.unmap()?;
        }
        if device.traits.is_host {
            let records: Vec<_> = backup.records_in(all).cloned().collect();
            // SAFETY: as the caller promises.
            unsafe { backup.store().map_read_only(&records) }?;
        }
        let part = |&home: &Span| {
            let records: Vec<_> = backup.records_in(home).cloned().collect();
            Part { home, stored: records.iter().map(|record| record.footprint()).sum(), records }
        };
        Ok(Self { device: device.clone(), parts: homes.iter().map(part).collect(), backup })
    }

    pub fn contains(&self, address: Address) -> bool {
        (self.parts[0].home.start..self.parts[self.parts.len() - 1].home.end).contains(&address)
    }
}

/// The CPU's chunks are stored as they are, because a disk is about as fast as the CPU unpacks.
///
/// # Safety
/// `window` is mapped, and nothing else uses it.
unsafe fn save(
    device: &Arc<Device>,
    backup: &mut Backup,
    window: Span,
    chunks: Vec<Span>,
    options: &Options,
) -> Result<()> {
    if device.traits.is_host {
        let raw = chunks.into_iter().map(|chunk| Record::new(chunk, Encoding::Raw, None));
        let records = backup.add(raw.collect(), Bytes::ZERO)?;
        let _claim = backup.take_claim();
        // SAFETY: as the caller promises, and no other thread has the records.
        return unsafe { backup.store().write(&records, window.as_slice()) };
    }
    let save = Save::new(device, backup, [window].into_iter().collect(), chunks, options)?;
    let mut transfer = Transfer::begin(device, save.needs)?;
    // SAFETY: as the caller promises, and the transfer is gone when we return.
    unsafe { save.run(&mut transfer, backup, &|_| ()) }?;
    transfer.finish()
}
