//! Copying from a heap into its backup.
//!
//! A save surveys its chunks, plans their places in the store, and then copies those that have
//! changed. The first save of a heap plans everything at once, so that it finds a full disk before it
//! copies. A save into a retained backup works in parts instead: the first part is copied and
//! released while the device surveys the others.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use parking_lot::Mutex;

use super::lanes::kernel_lane;
use super::survey::Survey;
use super::{Needs, Options, Shape, Transfer, stored_bytes, task};
use crate::base::error::Result;
use crate::base::span_set::SpanSet;
use crate::base::system::parallel;
use crate::base::units::{Address, Bytes, PAGE, Span, coalesce};
use crate::codec::{ChunkSummary, Encoding};
use crate::driver::{Device, Event, Lane, Work};
use crate::store::{Backup, Record, Store, batches, footprint, with_offsets};

type Batch = [Arc<Record>];

/// How many batches stay queued, so that the link has 20 ms of work while memory is being released.
const AHEAD: usize = 32;

const MOST_PARTS: usize = 16;
const LEAST_PART: Bytes = Bytes::mib(16);

/// How far a save has come.
#[derive(Clone, Copy)]
pub(crate) struct Saved<'a> {
    pub backup: &'a Backup,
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
        let is_in_parts = is_warm && backup.store().pinned().is_some();
        let stages = options.may_stage && !chunks.is_empty() && device.has_kernels();
        let needs = Needs {
            lanes: shape.lanes + usize::from(is_in_parts),
            staging: if stages && packs { shape.staging() } else { Bytes::ZERO },
            has_key: stages && backup.is_retained && !device.traits.is_host,
        };
        Ok(Self { pages, chunks, shape, is_in_parts, needs })
    }

    /// Returns the bytes copied. Without kernels or staging, every chunk is copied as it is.
    ///
    /// # Safety
    /// Each chunk stays mapped until `on_saved` has reported it saved, or else until `transfer` ends.
    pub unsafe fn run(
        &self,
        transfer: &mut Transfer,
        backup: &mut Backup,
        on_saved: &(impl Fn(Saved<'_>) + Sync),
    ) -> Result<Bytes> {
        let parts = self.parts();
        let chunks: Vec<_> = parts.iter().map(|&(_, chunks)| chunks).collect();
        let (mut surveys, mut key) = (Vec::new(), None);
        if !self.chunks.is_empty() && transfer.device.has_kernels() {
            key = if backup.is_retained { transfer.key()? } else { None };
            let packs = self.needs.staging > Bytes::ZERO && transfer.staging.is_some();
            // SAFETY: as the caller promises, and the surveys end with this call.
            surveys = unsafe { transfer.survey(&chunks, key, packs) }?;
        }

        let lanes = &transfer.lanes[..self.shape.lanes.min(transfer.lanes.len())];
        let (mut link, mut copied) = (Link::default(), Bytes::ZERO);
        for (index, &(span, chunks)) in parts.iter().enumerate() {
            let summaries = surveys.get(index).map(Survey::summaries).transpose()?;
            let fresh = records(backup, chunks, summaries, key.is_some());
            let (unsaved, _claim) = (self.plan(backup, span, fresh)?, backup.take_claim());
            copied += stored_bytes(&unsaved);
            let (backup, store) = (&*backup, backup.store());
            let has_all_buffers =
                store.direct().is_some() || (!store.is_disk() && lanes.iter().all(Lane::has_slot));
            let report = |below| on_saved(Saved { backup, below, has_all_buffers });
            if store.pinned().is_some() {
                for batch in batches(&unsaved, self.shape.slot, |record| record.footprint()) {
                    // SAFETY: as the caller promises.
                    let copied = unsafe { send(transfer, lanes, store, batch) }?;
                    link.queued.push_back((copied, batch.into()));
                    link.retire(store, AHEAD)?.inspect(|&unfinished| report(unfinished));
                }
                report(link.retire(store, AHEAD)?.unwrap_or(span.end));
            } else {
                link.retire(store, 0)?;
                let report = |unfinished: Option<_>| report(unfinished.unwrap_or(span.end));
                // SAFETY: as the caller promises.
                unsafe { self.send_on_threads(transfer, lanes, store, &unsaved, report) }?;
            }
        }
        while let Some(count) = link.queued.len().checked_sub(1) {
            let below = link.retire(backup.store(), count)?.unwrap_or(Span::ALL.end);
            on_saved(Saved { backup, below, has_all_buffers: true });
        }
        Ok(copied)
    }

    /// Gives each lane a thread. `report` is told the start of the first batch that is unfinished.
    ///
    /// # Safety
    /// As for [`Self::run`].
    unsafe fn send_on_threads(
        &self,
        transfer: &Transfer,
        lanes: &[Lane],
        store: &Store,
        records: &Batch,
        report: impl Fn(Option<Address>) + Sync,
    ) -> Result<()> {
        let most = self.shape.slot.min(Lane::SLOT);
        let batches: Vec<_> = batches(records, most, |record| record.footprint()).collect();
        let unfinished: BTreeSet<_> = batches.iter().map(|batch| batch[0].chunk.start).collect();
        report(unfinished.first().copied());
        let (unfinished, lanes) = (Mutex::new(unfinished), lanes.chunks(1).take(batches.len()));
        parallel::drain(lanes, batches.into_iter().map(Ok), |lane, batch| {
            // SAFETY: the caller vouches for the chunks. Each batch and each lane goes to one thread.
            unsafe {
                send(transfer, lane, store, batch)?.finish()?;
                match store.direct() {
                    Some(_) => store.seal_direct(batch),
                    None => store.write(batch, lane[0].slot()?.as_slice())?,
                }
            }
            unfinished.lock().remove(&batch[0].chunk.start);
            let first = unfinished.lock().first().copied();
            report(first);
            Ok(())
        })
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
        Some(summary) if backup.place_in_view(chunk).is_none() => {
            Record::new(chunk, summary.encoding(chunk.len()), has_digests.then_some(summary.digest))
        }
        _ => Record::new(chunk, Encoding::Raw, None),
    };
    chunks.iter().enumerate().map(record).collect()
}

/// Batches on their way from a GPU into a pinned store. They finish in order, and the link stays busy
/// while the host releases memory.
#[derive(Default)]
struct Link {
    queued: VecDeque<(Arc<Event>, Box<Batch>)>,
}

impl Link {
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

/// Queues the packing of a batch, and its copies, on `lanes`. They go to the store, or to the first
/// lane's slot if the device cannot reach the store. Returns the event behind them.
///
/// # Safety
/// The batch's chunks are mapped, and its places and that slot are its own, until the event has passed.
unsafe fn send(
    transfer: &Transfer,
    lanes: &[Lane],
    store: &Store,
    batch: &Batch,
) -> Result<Arc<Event>> {
    let link = &transfer.copy_lane(lanes)?.stream;
    let packer = &kernel_lane(lanes).stream;
    let slot = store.direct().is_none().then(|| lanes[0].slot()).transpose()?;
    let queue = |staging: Address| {
        let (mut tasks, mut copies) = (Vec::new(), Vec::new());
        for (record, offset) in with_offsets(batch).filter(|(record, _)| record.stored_len().0 > 0)
        {
            let from = if record.is_packed() { staging + offset } else { record.chunk.start };
            tasks.extend(task(record, from, record.chunk.start));
            let slot = slot.map(|slot| (Span::new(slot.start + offset, record.stored_len()), from));
            copies.extend(store.direct().into_iter().flat_map(|ram| ram.spans_of(record, from)));
            copies.extend(slot);
        }
        if !tasks.is_empty() {
            // SAFETY: the caller vouches for the chunks, and the packer has waited for the staging.
            unsafe { packer.submit(Work::Pack(&tasks)) }?;
            link.wait_for(&packer.record()?)?;
        }
        for (to, from) in coalesce(copies) {
            // SAFETY: as the caller promises.
            unsafe { link.submit(Work::Copy(Span::new(from, to.len()), to.start)) }?;
        }
        link.record().map(Arc::new)
    };
    match transfer.staging.as_ref().filter(|_| batch.iter().any(|record| record.is_packed())) {
        Some(ring) => ring.lend(footprint(batch), packer, queue),
        None => queue(Address::default()),
    }
}
