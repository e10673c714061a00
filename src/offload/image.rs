//! The stored form of an offload's weights.
//!
//! Each weight's records are listed under its *home*, a span of addresses that has no device memory.

use std::sync::Arc;

use parking_lot::{Mutex, RwLock, RwLockReadGuard};

use crate::base::error::Result;
use crate::base::policy::BackupKind;
use crate::base::span_set::SpanSet;
use crate::base::system::pages::Pages;
use crate::base::units::{Address, Bytes, PAGE, Span};
use crate::codec::rows::{Lines, MAX_LINES};
use crate::codec::{CHUNK, Encoding};
use crate::driver::{Class, Device, Mapping, Memory};
use crate::heap::ExternalStore;
use crate::store::{Backup, Holdings, Placement, Record};
use crate::transfer::{Options, Save, Transfer};

/// What a save takes on a GPU, besides staging of up to twice its window.
const SAVE_OVERHEAD: Bytes = Bytes::mib(6);

/// Puts the contents of a span of homes at an address on the image's device.
pub(crate) type Fill<'a> = &'a dyn Fn(Span, Address) -> Result<()>;

/// A GPU takes about as long for one chunk as for a hundred. So the rows of a stack, of which an op
/// reads few, are stored in small chunks.
const CHUNK_OF_STACK: Bytes = Bytes::kib(512);

/// Where a weight is listed, and how it is cut into lines.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Home {
    pub span: Span,
    /// The length of each row if the weight is a *stack* of large rows, such as a layer's experts.
    /// Its lines are then whole rows, and otherwise they are whole pages.
    pub row: Option<Bytes>,
}

impl Home {
    const LEAST_ROW: Bytes = Bytes::kib(256);

    /// `row` is the distance between the weight's matrices, or zero.
    pub fn new(span: Span, row: Bytes) -> Self {
        let is_stack = row >= Self::LEAST_ROW
            && row.0.is_multiple_of(Image::alignment().0)
            && row * 4 <= span.len();
        Self { span, row: is_stack.then_some(row) }
    }

    pub fn lines(self) -> Lines {
        let start = self.span.start;
        let (unit, phase) =
            self.row.map_or((CHUNK, start - start.round_down(CHUNK)), |row| (row, Bytes::ZERO));
        let all = (phase + self.span.len()).0;
        let len = unit.0 * all.div_ceil(unit.0 * MAX_LINES).max(1);
        Lines { len: len as u64, phase: phase.0 as u32, count: all.div_ceil(len) as u32 }
    }

    pub fn line(self, index: usize) -> Span {
        let Lines { len, phase, .. } = self.lines();
        let edge = |line: usize| (Bytes(len as usize) * line).saturating_sub(Bytes(phase as usize));
        Span::between(
            self.span.start + edge(index),
            self.span.end.min(self.span.start + edge(index + 1)),
        )
    }

    pub fn all_lines(self) -> impl Iterator<Item = Span> {
        (0..self.lines().count as usize).map(move |index| self.line(index))
    }
}

pub(crate) struct Image {
    pub device: Arc<Device>,
    backup: RwLock<Backup>,
    /// A copy of the backup's figures, so that a query need not wait for a write.
    holdings: Mutex<Holdings>,
}

impl Image {
    /// How far a write may map beyond the last home that it writes.
    pub const LARGEST_WINDOW: Bytes = Bytes::mib(256);

    /// Every home starts at a multiple of this and is a multiple of this long, as the file's mapping needs.
    pub fn alignment() -> Bytes {
        crate::base::system::pages::page_size()
    }

    /// The least memory in which an image can be written.
    pub fn least_room(device: &Device) -> Bytes {
        if device.traits.is_host { PAGE } else { PAGE * 3 + SAVE_OVERHEAD }
    }

    pub fn new(device: &Arc<Device>, kind: BackupKind, options: &Options) -> Result<Self> {
        // Only a retained backup is pinned.
        let is_on_disk = kind == BackupKind::Disk;
        let placement = Placement { is_on_disk, is_retained: !is_on_disk };
        let backup = Backup::new(device, placement, &options.settings, &options.files)?.into();
        Ok(Self { device: device.clone(), backup, holdings: Mutex::default() })
    }

    /// The bytes of a weight's records, laid one after another.
    pub fn stored_len(&self, home: Span) -> Bytes {
        self.backup().records_in(home).map(|record| record.footprint()).sum()
    }

    /// Stores new contents for `homes`, one window at a time and within `room` bytes of the device's
    /// memory. If it fails, they have no contents.
    ///
    /// # Safety
    /// The homes follow each other in a reservation that only this image uses, and that outlives it.
    /// No load from the image is running.
    pub unsafe fn write(
        &self,
        homes: &[Home],
        room: Bytes,
        options: &Options,
        fill: Fill<'_>,
    ) -> Result<()> {
        let all = Span::between(homes[0].span.start, homes[homes.len() - 1].span.end);
        let written = self.change(|backup| {
            backup.remove(all, |_| true);
            // SAFETY: as the caller promises.
            unsafe {
                if self.device.traits.is_host {
                    write_raw(backup, all, homes, room, fill)
                } else {
                    write_packed(&self.device, backup, all, homes, room, options, fill)
                }
            }
        });
        written.inspect_err(|_| self.remove([all]))
    }

    /// Drops the contents of `homes`, and gives their space back as far as the store can.
    pub fn remove(&self, homes: impl IntoIterator<Item = Span>) {
        self.change(|backup| {
            homes.into_iter().for_each(|home| backup.forget(home, home));
            backup.shrink(&SpanSet::default(), Bytes::ZERO);
        });
    }

    fn change<T>(&self, change: impl FnOnce(&mut Backup) -> T) -> T {
        let mut backup = self.backup.write();
        let result = change(&mut backup);
        *self.holdings.lock() = backup.holdings();
        result
    }
}

impl ExternalStore for Image {
    fn backup(&self) -> RwLockReadGuard<'_, Backup> {
        self.backup.read_recursive()
    }

    fn holdings(&self) -> Holdings {
        *self.holdings.lock()
    }
}

/// The chunks of `homes` within `window`. No chunk has parts of two lines.
fn chunks_in(homes: &[Home], window: Span) -> impl Iterator<Item = Span> {
    let later = &homes[homes.partition_point(|home| home.span.end <= window.start)..];
    later.iter().take_while(move |home| home.span.start < window.end).flat_map(move |home| {
        let most = if home.row.is_some() { CHUNK_OF_STACK } else { CHUNK };
        let lines = home.all_lines().filter_map(move |line| line.intersect(window));
        lines.flat_map(move |line| line.split_aligned(most))
    })
}

/// The CPU's chunks are stored as they are, because a disk is about as fast as the CPU unpacks. The
/// file is then mapped at the homes.
///
/// # Safety
/// As for [`Image::write`].
unsafe fn write_raw(
    backup: &mut Backup,
    all: Span,
    homes: &[Home],
    room: Bytes,
    fill: Fill<'_>,
) -> Result<()> {
    let len = room.min(Bytes::mib(64)).round_down(PAGE).min(all.len());
    let mut buffer = Pages::new(len)?;
    for window in all.split(len) {
        fill(window, buffer.span().start)?;
        let raw = chunks_in(homes, window).map(|chunk| Record::new(chunk, Encoding::Raw, None));
        let records = backup.add(raw.collect(), Bytes::ZERO)?;
        let _claim = backup.take_claim();
        // SAFETY: no other thread has the records.
        unsafe { backup.store().write(&records, buffer.as_mut_slice()) }?;
    }
    let records: Vec<_> = backup.records_in(all).cloned().collect();
    // SAFETY: as the caller promises.
    unsafe { backup.store().map_read_only(&records) }
}

/// A save lists each chunk under the address that it reads, so each window is mapped at its homes.
///
/// # Safety
/// As for [`Image::write`].
unsafe fn write_packed(
    device: &Arc<Device>,
    backup: &mut Backup,
    all: Span,
    homes: &[Home],
    room: Bytes,
    options: &Options,
    fill: Fill<'_>,
) -> Result<()> {
    let pages = all.round_out(PAGE);
    let len = ((room - SAVE_OVERHEAD) / 3).min(Image::LARGEST_WINDOW);
    let len = len.round_down(PAGE).min(pages.len());
    let memory = Memory::for_heap(device, len, Class::External)?;
    for mapped in pages.split(len) {
        let mut mapping = Mapping::new(&memory, Span::new(mapped.start, len))?;
        let window = Span::between(mapped.start.max(all.start), mapped.end.min(all.end));
        fill(window, window.start)?;
        let chunks = chunks_in(homes, window).collect();
        let save = Save::new(device, backup, [window].into_iter().collect(), chunks, options)?;
        let mut transfer = Transfer::begin(device, save.needs)?;
        // SAFETY: the window is mapped until the transfer has finished.
        unsafe { save.run(&mut transfer, backup, &|_| ()) }?;
        transfer.finish()?;
        mapping.unmap()?;
    }
    Ok(())
}
