//! Loading only the lines of a weight that an op reads, through a cache on the device.
//!
//! The cache's table is in pinned memory. If the device can reach the weight's records, kernels keep the
//! table and move the bytes. Otherwise the host does, with ordinary [`Load`]s.

use std::sync::Arc;

use bytemuck::Zeroable;

use super::{Load, Path};
use crate::base::error::Result;
use crate::base::system::background;
use crate::base::units::{Address, Bytes, Span};
use crate::checkpoint::Reader;
use crate::codec::rows::{Counters, LineRecord, NONE, Slot, Step, choose_slots};
use crate::codec::{RowLoad, Selection, Task};
use crate::driver::{Device, Pinned, Stream, Work};
use crate::heap::ExternalStore;
use crate::offload::image::{Home, Image};
use crate::store::{Record, footprint, with_offsets};
use crate::transfer::task;

/// What a weight that is read by rows has on the device.
#[derive(Clone, Copy)]
pub(crate) enum Kept {
    /// Some slots, or none, of this length each.
    Slots(Span, Bytes),
    /// All its records, one after another.
    Packed(Address),
}

pub(crate) struct RowCache {
    home: Home,
    kept: Kept,
    /// The stored length of each line.
    stored: Vec<Bytes>,
    records_per_line: usize,
    counters: Span,
    slots: Span,
    steps: Span,
    records: Span,
    memory: Option<Pinned>,
    device: Arc<Device>,
}

/// Unpinning would end a graph capture, and kernels may still be using the memory.
struct Spent(Pinned, Arc<Device>);

impl Drop for Spent {
    fn drop(&mut self) {
        let _no_capture = self.1.captures.exclude();
        let _ = self.1.synchronize();
        self.0.unpin();
    }
}

impl Drop for RowCache {
    fn drop(&mut self) {
        if let Some(memory) = self.memory.take_if(|memory| memory.is_pinned()) {
            background::dispose_of(Spent(memory, self.device.clone()));
        }
    }
}

impl RowCache {
    /// With `for_kernels`, the image is pinned or the weight is kept packed.
    pub fn new(image: &Image, home: Home, kept: Kept, for_kernels: bool) -> Result<Self> {
        let backup = image.backup();
        let lines: Vec<Vec<&Record>> = home
            .all_lines()
            .map(|line| backup.records_in(line).map(|own| &**own).collect())
            .collect();
        let records_per_line =
            if for_kernels { lines.iter().map(Vec::len).max().unwrap_or_default() } else { 0 };
        // A kernel takes each record from one place, so the few that have several are copied.
        let is_copied = |record: &Record| {
            for_kernels && matches!(kept, Kept::Slots(..)) && record.places.len() > 1
        };
        let scattered = lines.iter().flatten().filter(|record| is_copied(record));
        let lens = [
            scattered.map(|record| record.footprint().0).sum(),
            size_of::<Counters>(),
            size_of::<Slot>() * kept.slots(),
            size_of::<LineRecord>() * lines.len() * records_per_line,
            size_of::<Step>() * lines.len(),
        ];
        let len = Bytes(lens.iter().sum());
        let memory = if for_kernels {
            Pinned::new(len, &image.device.backend)
        } else {
            Pinned::not_yet(len)
        }?;
        let mut next = memory.pages.span().start;
        let [mut copies, counters, slots, records, steps] = lens.map(|len| {
            let part = Span::new(next, Bytes(len));
            next = part.end;
            part
        });
        let mut earlier = Bytes::ZERO;
        // SAFETY: the memory is new.
        let rows =
            unsafe { records.as_mut_slice::<LineRecord>() }.chunks_mut(records_per_line.max(1));
        for (line, entries) in lines.iter().zip(rows) {
            let end = footprint(line).0 as u32;
            entries.fill(LineRecord { start: end, end, ..LineRecord::zeroed() });
            for (entry, (record, start)) in entries.iter_mut().zip(with_offsets(line)) {
                let stored = match (kept, backup.store().pinned()) {
                    (Kept::Packed(all), _) => all + earlier + start,
                    _ if is_copied(record) => {
                        let copy = copies.head(record.footprint());
                        copies.start = copy.end;
                        // SAFETY: the memory is new.
                        let buffer = unsafe { copy.as_mut_slice() };
                        backup.store().read(&[record], buffer, &mut Reader::default())?;
                        copy.start
                    }
                    (_, ram) => {
                        let place = ram.and_then(|ram| ram.spans_of(record, Address(0)).next());
                        place.map(|(place, _)| place.start).unwrap_or_default()
                    }
                };
                *entry = line_record(record, home, stored, start);
            }
            earlier += footprint(line);
        }
        let stored = lines.iter().map(|line| footprint(line)).collect();
        let (memory, device) = (Some(memory), image.device.clone());
        Ok(Self {
            home,
            kept,
            stored,
            records_per_line,
            counters,
            slots,
            steps,
            records,
            memory,
            device,
        })
    }

    /// Says that the slots have the first lines, and returns the loads that put those there.
    ///
    /// # Safety
    /// Nothing else is using the table, here and in the next three functions.
    pub unsafe fn reset(&self) -> impl Iterator<Item = Load> {
        // SAFETY: as the caller promises.
        let slots = unsafe { self.slots.as_mut_slice() };
        slots.iter_mut().zip(0..).for_each(|(slot, line)| *slot = Slot { used_at: 0, line });
        (0..slots.len()).map(|line| self.fill(line, line))
    }

    /// Says that the slots have nothing.
    pub unsafe fn clear(&self) {
        // SAFETY: as the caller promises.
        unsafe { self.slots.as_mut_slice() }.fill(Slot { used_at: 0, line: NONE.into() });
    }

    /// The loads that bring the whole weight to `to`, and leave the cache as it is.
    pub unsafe fn load_all(&self, to: Address) -> Vec<Load> {
        let mut slot_of = vec![NONE; self.stored.len()];
        // SAFETY: as the caller promises.
        for (slot, index) in unsafe { self.slots.as_mut_slice::<Slot>() }.iter().zip(0..) {
            slot_of.get_mut(slot.line as usize).into_iter().for_each(|own| *own = index);
        }
        let mut loads: Vec<_> =
            slot_of.into_iter().enumerate().map(|(line, slot)| self.read(line, slot, to)).collect();
        loads.dedup_by(|next, run| {
            let joins = next.path == Path::Stream && run.path == Path::Stream;
            run.home.end = if joins { next.home.end } else { run.home.end };
            joins
        });
        loads
    }

    /// The host's form of [`Self::queue`], given a copy of the indices. It returns the loads that fill
    /// slots, and those that then bring the lines to `to`.
    pub unsafe fn plan(
        &self,
        selection: &Selection,
        indices: &[u8],
        to: Address,
    ) -> [Vec<Load>; 2] {
        // SAFETY: as the caller promises.
        let (counters, slots) = unsafe {
            (&mut self.counters.as_mut_slice::<Counters>()[0], self.slots.as_mut_slice())
        };
        let wanted = self.home.lines().wanted(selection, indices);
        let (mut fills, mut reads) = (Vec::new(), Vec::new());
        for Step { line, slot, is_miss } in choose_slots(selection, &wanted, slots, counters) {
            let line = line as usize;
            reads.push(self.read(line, slot, to));
            if is_miss == 0 {
                counters.hits += 1;
                continue;
            }
            counters.misses += 1;
            counters.copied += self.stored[line].0 as u64;
            fills.extend((slot != NONE).then(|| self.fill(line, slot as usize)));
        }
        [fills, reads]
    }

    /// Queues the kernels that bring the selected lines to their places in a copy of the weight at `to`.
    ///
    /// # Safety
    /// The cache was made for kernels. All other work on it and on the destination lies before `stream`'s
    /// end, and the indices stay as they are until the kernels have run.
    pub unsafe fn queue(&self, stream: Stream, selection: Selection, to: Address) -> Result<()> {
        let (lines, raw) = (self.home.lines(), |address: Address| address.0 as u64);
        let load = RowLoad {
            selection,
            lines,
            counters: raw(self.counters.start),
            slots: raw(self.slots.start),
            steps: raw(self.steps.start),
            records: raw(self.records.start),
            cache: raw(self.slot(0)),
            to: raw(to),
            slot_len: (self.slot(1) - self.slot(0)).0 as u32,
            slot_count: self.kept.slots() as u32,
            most_steps: lines.most_in(&selection),
            records_per_line: self.records_per_line as u32,
        };
        // SAFETY: as the caller promises.
        unsafe { self.device.backend.submit(stream, Work::LoadRows(&load)) }
    }

    /// The counts of the ops that have run so far. Every line of a weight that is kept packed is a hit.
    pub fn counters(&self) -> Counters {
        // SAFETY: the memory is ours, and any values are valid, also while a kernel writes them.
        let counted = unsafe { self.counters.start.as_ptr::<Counters>().read_volatile() };
        match self.kept {
            Kept::Slots(..) => counted,
            Kept::Packed(_) => Counters { hits: counted.misses, misses: 0, copied: 0, ..counted },
        }
    }

    fn fill(&self, line: usize, slot: usize) -> Load {
        Load { home: self.home.line(line), path: Path::Cache, to: self.slot(slot) }
    }

    fn read(&self, line: usize, slot: u32, to: Address) -> Load {
        let path = match self.kept {
            Kept::Packed(all) => Path::Unpack(all + self.stored[..line].iter().copied().sum()),
            Kept::Slots(..) if slot == NONE => Path::Stream,
            Kept::Slots(..) => Path::Unpack(self.slot(slot as usize)),
        };
        let home = self.home.line(line);
        Load { home, path, to: to + (home.start - self.home.span.start) }
    }

    fn slot(&self, index: usize) -> Address {
        let Kept::Slots(all, len) = self.kept else { return Address(0) };
        all.start + len * index
    }
}

impl Kept {
    fn slots(self) -> usize {
        let Self::Slots(all, len) = self else { return 0 };
        all.len().0.checked_div(len.0).unwrap_or_default()
    }
}

fn line_record(record: &Record, home: Home, stored: Address, start: Bytes) -> LineRecord {
    let offset = Address((record.chunk.start - home.span.start).0);
    let (chunk, packed, len) = (offset.0 as u64, stored.0 as u64, record.chunk.len().0 as u32);
    let raw = Task { chunk, packed, len, packed_len: len, ..Task::zeroed() };
    let (start, end) = (start.0 as u32, (start + record.footprint()).0 as u32);
    LineRecord { task: task(record, stored, offset).unwrap_or(raw), start, end }
}
