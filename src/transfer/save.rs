//! Copying from a heap into its backup.
//!
//! A save surveys its chunks, plans their places in the store, and then copies those that have
//! changed. The first save of a heap plans everything at once, so that it finds a full disk before it
//! copies. A save into a retained backup works in parts instead: the first part is copied and
//! released while the device surveys the others.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use parking_lot::Mutex;

use super::survey::{KEY_ROOM, Survey};
use super::{
    Batch, HostEnd, Needs, Options, Shape, Transfer, batches, crossings, stored_bytes, tasks,
};
use crate::base::error::Result;
use crate::base::span_set::SpanSet;
use crate::base::system::parallel;
use crate::base::units::{Address, Bytes, PAGE, Span};
use crate::codec::{ChunkSummary, Encoding};
use crate::driver::{Device, Event, Lane, Work};
use crate::store::{Backup, Ram, Record, Store};

/// How many batches stay queued, so that the link has 20 ms of work while memory is being released.
const AHEAD: usize = 32;

const MOST_PARTS: usize = 16;
const LEAST_PART: Bytes = Bytes::mib(16);

/// How far a save has come.
#[derive(Clone, Copy)]
pub(crate) struct Saved {
    /// Every chunk below this address is in the store.
    pub below: Address,
    /// The save has the store and the buffers that it needs, so it is unlikely to fail.
    pub has_all_buffers: bool,
}

pub(crate) struct Save {
    /// The pages whose records are to be replaced.
    pages: SpanSet,
    /// The chunks within those pages that are to be stored, in order.
    chunks: Vec<Span>,
    shape: Shape,
    packs: bool,
    is_in_parts: bool,
    pub needs: Needs,
}

impl Save {
    pub fn new(
        device: &Device,
        backup: &Backup,
        pages: SpanSet,
        chunks: Vec<Span>,
        options: &Options,
    ) -> Result<Self> {
        let len = chunks.iter().map(|chunk| chunk.len()).sum();
        let (shape, packs) = (Shape::of(backup.store(), device, len), options.packs_on(device)?);
        let is_warm = backup.held_for(&pages) >= len / 2 && !backup.is_oversized(&pages, len);
        let is_in_parts = is_warm && link_to(backup.store(), device).is_some();
        let slots = if packs { shape.staging() } else { Bytes::ZERO };
        let key = if device.traits.is_host { Bytes::ZERO } else { KEY_ROOM };
        let stages = options.may_stage && (packs || backup.is_retained) && device.has_kernels();
        let staging = if stages && !chunks.is_empty() { slots + key } else { Bytes::ZERO };
        let needs = Needs { lanes: shape.lanes + usize::from(is_in_parts), staging };
        Ok(Self { pages, chunks, shape, packs, is_in_parts, needs })
    }

    /// Returns the bytes copied. Without kernels or staging, every chunk is copied as it is.
    ///
    /// # Safety
    /// Each chunk stays mapped until `on_saved` has reported it saved, or else until `transfer` ends.
    pub unsafe fn run(
        &self,
        transfer: &mut Transfer,
        backup: &mut Backup,
        on_saved: &(impl Fn(Saved) + Sync),
    ) -> Result<Bytes> {
        let (shape, parts) = (transfer.reshape(self.shape)?, self.parts());
        let chunks: Vec<_> = parts.iter().map(|&(_, chunks)| chunks).collect();
        let (mut surveys, mut key) = (Vec::new(), None);
        if !self.chunks.is_empty() && transfer.device.has_kernels() {
            key = if backup.is_retained
                && (self.needs.staging > Bytes::ZERO || transfer.device.traits.is_host)
            {
                transfer.key()?
            } else {
                None
            };
            let packs =
                self.packs && self.needs.staging > Bytes::ZERO && transfer.staging().is_some();
            // SAFETY: as the caller promises, and the surveys end with this call.
            surveys = unsafe { transfer.survey(&chunks, key, packs) }?;
        }

        let (mut link, mut copied) = (Link::new(transfer, shape), Bytes::ZERO);
        for (index, &(span, chunks)) in parts.iter().enumerate() {
            let summaries = surveys.get(index).map(Survey::summaries).transpose()?;
            let fresh = records(backup, chunks, summaries, key.is_some());
            let (unsaved, _claim) = (self.plan(backup, span, fresh)?, backup.take_claim());
            copied += stored_bytes(&unsaved);
            let store = backup.store();
            let lanes = &transfer.lanes[..shape.lanes];
            let has_all_buffers =
                store.direct().is_some() || (!store.is_disk() && lanes.iter().all(Lane::has_slot));
            let report = |below| on_saved(Saved { below, has_all_buffers });
            if let Some(ram) = link_to(store, &transfer.device) {
                for batch in batches(&unsaved, shape.slot) {
                    // SAFETY: as the caller promises.
                    unsafe { link.send(lanes, ram, batch) }?;
                    link.retire(store, AHEAD)?.inspect(|&unfinished| report(unfinished));
                }
                report(link.retire(store, AHEAD)?.unwrap_or(span.end));
            } else {
                link.retire(store, 0)?;
                let report = |unfinished: Option<_>| report(unfinished.unwrap_or(span.end));
                // SAFETY: as the caller promises.
                unsafe { save_on_threads(transfer, shape, store, &unsaved, report) }?;
            }
        }
        while let Some(count) = link.queued.len().checked_sub(1) {
            let below = link.retire(backup.store(), count)?.unwrap_or(Span::ALL.end);
            on_saved(Saved { below, has_all_buffers: true });
        }
        Ok(copied)
    }

    /// Cuts the address space between pages, and gives the chunks in each part.
    fn parts(&self) -> Vec<(Span, &[Span])> {
        let len: Bytes = self.chunks.iter().map(|chunk| chunk.len()).sum();
        let count = if self.is_in_parts { (len.0 / LEAST_PART.0).clamp(1, MOST_PARTS) } else { 1 };
        let (mut parts, mut start, mut rest) = (Vec::new(), Span::ALL.start, &self.chunks[..]);
        while let Some(next) = rest.get(self.chunks.len().div_ceil(count)) {
            let end = next.start.round_up(PAGE);
            let (own, later) = rest.split_at(rest.partition_point(|chunk| chunk.start < end));
            if later.is_empty() {
                break;
            }
            parts.push((Span::between(start, end), own));
            (start, rest) = (end, later);
        }
        parts.push((Span::between(start, Span::ALL.end), rest));
        parts
    }

    /// Makes `fresh` the records of one part, and returns those whose bytes have to be copied.
    fn plan(
        &self,
        backup: &mut Backup,
        part: Span,
        fresh: Vec<Record>,
    ) -> Result<Vec<Arc<Record>>> {
        self.pages.within(part).for_each(|run| backup.remove_changed(run, &fresh));
        if part == Span::ALL {
            backup.shrink(&self.pages, fresh.iter().map(|record| record.chunk.len()).sum());
            return backup.add(fresh, Bytes::ZERO);
        }
        // Packed sizes drift from save to save, and pinning a little more for each part would be slow.
        backup.add(fresh, PAGE)
    }
}

fn records(
    backup: &Backup,
    chunks: &[Span],
    summaries: Option<&[ChunkSummary]>,
    has_digests: bool,
) -> Vec<Record> {
    let record = |(index, &chunk): (usize, &Span)| match summaries.map(|all| all[index]) {
        Some(it) if backup.place_in_view(chunk).is_none() => {
            Record::new(chunk, it.encoding(chunk.len()), has_digests.then_some(it.digest))
        }
        _ => Record::new(chunk, Encoding::Raw, None),
    };
    chunks.iter().enumerate().map(record).collect()
}

/// The store, if a GPU can copy straight into it.
fn link_to<'a>(store: &'a Store, device: &Device) -> Option<&'a Ram> {
    store.direct().filter(|_| !device.traits.is_host)
}

/// Batches on their way from a GPU into a pinned store.
///
/// The first lane has all the copies, and the others pack. So batches finish in order, and the link
/// stays busy while the host releases memory.
struct Link {
    /// Each slot of staging, and the event after which it is empty.
    slots: Vec<(Option<Address>, Option<Arc<Event>>)>,
    sent: usize,
    queued: VecDeque<(Arc<Event>, Box<Batch>)>,
}

impl Link {
    fn new(transfer: &Transfer, shape: Shape) -> Self {
        let slots = transfer.slots(shape).map(|slot| (slot, None)).collect();
        Self { slots, sent: 0, queued: VecDeque::new() }
    }

    /// # Safety
    /// As for [`Save::run`].
    unsafe fn send(&mut self, lanes: &[Lane], ram: &Ram, batch: &Batch) -> Result<()> {
        let (link, packer) = (&lanes[0], super::kernel_lane(lanes, self.sent));
        let (slot, emptied) = &mut self.slots[self.sent % lanes.len()];
        emptied.iter().try_for_each(|emptied| packer.stream.wait_for(emptied))?;
        // SAFETY: the caller vouches for the chunks, and the packer has waited for the slot.
        unsafe {
            pack(packer, *slot, batch)?;
            link.stream.wait_for(&packer.stream.record()?)?;
            copy_out(link, *slot, HostEnd::Store(ram), batch)?;
        }
        self.queued.push_back((emptied.insert(link.stream.record()?.into()).clone(), batch.into()));
        self.sent += 1;
        Ok(())
    }

    /// Seals the batches that have arrived, and waits until at most `most` are left. Returns the
    /// start of the first that is left.
    fn retire(&mut self, store: &Store, most: usize) -> Result<Option<Address>> {
        while let Some((copied, batch)) = self.queued.front() {
            if self.queued.len() <= most && !copied.has_passed()? {
                return Ok(Some(batch[0].chunk.start));
            }
            copied.finish()?;
            store.seal_direct(batch);
            self.queued.pop_front();
        }
        Ok(None)
    }
}

/// Gives each lane a thread. `report` is told the start of the first batch that is unfinished.
///
/// # Safety
/// As for [`Save::run`].
unsafe fn save_on_threads(
    transfer: &mut Transfer,
    shape: Shape,
    store: &Store,
    records: &Batch,
    report: impl Fn(Option<Address>) + Sync,
) -> Result<()> {
    let slot_len = if store.direct().is_some() { shape.slot } else { shape.through_slots().slot };
    let batches: Vec<_> = batches(records, slot_len).collect();
    let unfinished: BTreeSet<_> = batches.iter().map(|batch| batch[0].chunk.start).collect();
    report(unfinished.first().copied());
    let (unfinished, slots) = (Mutex::new(unfinished), transfer.slots(shape));
    let lanes = transfer.lanes.iter_mut().zip(slots).take(batches.len());
    parallel::drain(lanes, batches.into_iter().map(Ok), |(lane, staging), batch| {
        // SAFETY: the caller vouches for the chunks. Each batch and each slot goes to one thread.
        unsafe { save_batch(lane, *staging, store, batch) }?;
        unfinished.lock().remove(&batch[0].chunk.start);
        let first = unfinished.lock().first().copied();
        report(first);
        Ok(())
    })
}

/// # Safety
/// As for [`copy_out`].
unsafe fn save_batch(
    lane: &mut Lane,
    staging: Option<Address>,
    store: &Store,
    batch: &Batch,
) -> Result<()> {
    let host = match store.direct() {
        Some(ram) => HostEnd::Store(ram),
        None => HostEnd::Slot(Address::of(lane.slot()?.as_mut_ptr())),
    };
    // SAFETY: as the caller promises.
    unsafe { pack(lane, staging, batch).and_then(|()| copy_out(lane, staging, host, batch)) }?;
    lane.stream.finish()?;
    match host {
        HostEnd::Store(_) => store.seal_direct(batch),
        // SAFETY: each batch goes to one thread.
        HostEnd::Slot(_) => unsafe { store.write(batch, lane.slot()?) }?,
    }
    Ok(())
}

/// # Safety
/// As for [`copy_out`].
unsafe fn pack(lane: &Lane, staging: Option<Address>, batch: &Batch) -> Result<()> {
    match &*staging.map(|slot| tasks(batch, slot)).unwrap_or_default() {
        [] => Ok(()),
        // SAFETY: as the caller promises.
        tasks => unsafe { lane.stream.submit(Work::Pack(tasks)) },
    }
}

/// # Safety
/// The batch's chunks are mapped, and its slots and places are its own, until the work has run.
unsafe fn copy_out(
    lane: &Lane,
    staging: Option<Address>,
    host: HostEnd<'_>,
    batch: &Batch,
) -> Result<()> {
    crossings(batch, staging, host).into_iter().try_for_each(|(from, to)| {
        // SAFETY: as the caller promises.
        unsafe { lane.stream.submit(Work::Copy(from, to)) }
    })
}
