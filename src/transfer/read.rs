//! Copying from a backup into memory other than the heap that the backup belongs to.
//!
//! The bytes are decoded where they are wanted. For a GPU, a batch of records crosses the link as it
//! is stored, is unpacked beside that copy in staging memory, and is copied from there to its
//! destinations. Only that last step has to wait for the caller's stream.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use parking_lot::Mutex;

use super::{Needs, Shape, Transfer, task, with_offsets};
use crate::base::error::Result;
use crate::base::system::pages::{self, Pages};
use crate::base::system::parallel;
use crate::base::units::{Address, Bytes, Span, coalesce};
use crate::codec::{CHUNK, MAX_TASKS};
use crate::driver::{Device, DeviceId, Event, OwnedStream, Stream, Work};
use crate::store::{Part, Ram, Read, Store};

/// The staging that one lane needs: its slot's bytes, as stored and as unpacked.
const LANE_STAGING: Bytes = Bytes(2 * Shape::RING.slot.0);

/// The most unpacked bytes in a batch from a pinned store.
const PINNED_BATCH: Bytes = Bytes::mib(24);

const LANES: usize = 12;

/// Decodes `reads` to their destinations on `target`, in the order of `stream`.
///
/// # Safety
/// As for [`crate::Core::read`].
pub(crate) unsafe fn read(
    store: &Store,
    reads: &[Read<'_>],
    target: &Arc<Device>,
    stream: Stream,
    cache: &ReaderCache,
) -> Result<()> {
    if target.traits.is_host {
        // SAFETY: as the caller promises.
        return unsafe { decode(store, reads) };
    }
    let cached = cache.0.lock().remove(&target.id);
    let mut reader = cached.map_or_else(|| Reader::new(target), Ok)?;
    // SAFETY: as the caller promises.
    unsafe {
        match store.direct_for(reads) {
            Some(ram) if ram.is_pinned() => reader.queue_pinned(ram, reads, stream),
            _ => reader.read_through_slots(store, reads, stream),
        }
    }?;
    let _another_thread_s = cache.0.lock().insert(target.id, reader);
    Ok(())
}

/// The reader that each GPU has used last.
#[derive(Default)]
pub(crate) struct ReaderCache(Mutex<BTreeMap<DeviceId, Reader>>);

impl ReaderCache {
    /// Waits for the reads that are queued on `device`, and frees their staging.
    pub fn finish(&self, device: DeviceId) -> Result<()> {
        let reader = self.0.lock().remove(&device);
        reader.map_or(Ok(()), |mut reader| reader.finish())
    }

    /// Waits for the reads on every device, and frees their staging. A failure shows at the next wait for that device.
    pub fn clear(&self) {
        let _readers = std::mem::take(&mut *self.0.lock());
    }
}

/// # Safety
/// The destinations are host memory that nothing else is using.
unsafe fn decode(store: &Store, reads: &[Read<'_>]) -> Result<()> {
    let parts = reads.iter().flat_map(|read| &read.parts);
    for (from, to) in coalesce(parts.map(|part| (part.from, part.to))) {
        // New memory is faulted in much faster on huge pages.
        Span::new(to, from.len()).round_in(CHUNK).inspect(|&whole| pages::prefer_huge_pages(whole));
    }
    let buffers = (0..parallel::width().min(reads.len())).map(|_| Pages::new(CHUNK * 2));
    let buffers = buffers.collect::<Result<Vec<_>>>()?;
    parallel::drain(buffers, reads.iter().map(Ok), |buffer, read| {
        // SAFETY: as the caller promises.
        unsafe { store.decode(read, buffer.as_mut_slice()) }
    })
}

/// A GPU's streams and staging for reads. They outlive a read, so that the copies of the next one
/// follow without a gap. Dropping a reader waits for its work.
struct Reader {
    transfer: Transfer,
    staging: Span,
    /// The parts of the staging that are in use, oldest first, each until its event has passed.
    in_use: VecDeque<(Span, Event)>,
}

impl Reader {
    fn new(device: &Arc<Device>) -> Result<Self> {
        device.has_kernels();
        for lanes in [LANES, 1] {
            let transfer = Transfer::begin(device, Needs { lanes, staging: LANE_STAGING * lanes })?;
            if let Some(staging) = transfer.staging() {
                return Ok(Self { transfer, staging, in_use: VecDeque::new() });
            }
        }
        Err(device.exhausted(LANE_STAGING))
    }

    /// Waits for the reads that are queued.
    fn finish(&mut self) -> Result<()> {
        self.in_use.drain(..).try_for_each(|(_, emptied)| emptied.finish())
    }

    /// Queues everything and waits for nothing. The first lane has all the copies over the link.
    unsafe fn queue_pinned(&mut self, ram: &Ram, reads: &[Read<'_>], stream: Stream) -> Result<()> {
        let device = self.transfer.device.clone();
        let mut batches = batches(reads, PINNED_BATCH.min(self.staging.len() / 2));
        let queued = batches.try_for_each(|batch| {
            let area = self.take_staging(stored_len(batch) + plain_len(batch))?;
            let lanes = &self.transfer.lanes;
            let (link, unpacker) = (&lanes[0].stream, &lanes[lanes.len() - 1].stream);
            let places = with_offsets(batch).flat_map(|(record, offset)| {
                let start = area.start + offset;
                record.parts().map(move |(within, place)| (ram.locate(place), start + within))
            });
            // SAFETY: the area is ours until its event, and the store waits for its readers.
            unsafe {
                coalesce(places)
                    .into_iter()
                    .try_for_each(|it| link.submit(Work::Copy(it.0, it.1)))?;
                unpacker.wait_for(&link.record()?)?;
                let copies = unpack(unpacker, batch, area.start)?;
                unpacker.record()?.hold(&*device.backend, stream)?;
                let scatter = |(from, to)| device.backend.submit(stream, Work::Copy(from, to));
                copies.into_iter().try_for_each(scatter)?;
            }
            Event::new(&device.backend, stream)
                .map(|emptied| self.in_use.push_back((area, emptied)))
        });
        let copied = queued.and_then(|()| self.transfer.lanes[0].stream.record());
        // No event covers the work of a batch that failed half way.
        let copied = copied.inspect_err(|_| _ = device.backend.finish(stream))?;
        ram.add_reader(device.id, copied);
        Ok(())
    }

    /// The next `len` bytes of the staging, which is used as a ring. The link waits for them.
    fn take_staging(&mut self, len: Bytes) -> Result<Span> {
        let next = self.in_use.back().map(|(last, _)| Span::new(last.end, len));
        let area =
            next.filter(|next| next.end <= self.staging.end).unwrap_or(self.staging.head(len));
        let overlapping = self.in_use.iter().rposition(|(used, _)| used.intersect(area).is_some());
        for _ in 0..overlapping.map_or(0, |last| last + 1) {
            self.transfer.lanes[0].stream.wait_for(&self.in_use[0].1)?;
            self.in_use.pop_front();
        }
        Ok(area)
    }

    /// Each lane's thread brings batches into its pinned slot. Returns when all is done.
    unsafe fn read_through_slots(
        &mut self,
        store: &Store,
        reads: &[Read<'_>],
        stream: Stream,
    ) -> Result<()> {
        self.finish()?;
        let device = self.transfer.device.clone();
        let writable = Event::new(&device.backend, stream)?;
        let batches: Vec<_> = batches(reads, Shape::RING.slot).collect();
        let width = Shape::to_read(store, reads, &device).lanes.min(batches.len());
        let lanes =
            self.transfer.lanes.iter_mut().zip(self.staging.split(LANE_STAGING)).take(width);
        parallel::drain(lanes, batches.into_iter().map(Ok), |(lane, area), batch| {
            // The batch before this one has to leave the slot.
            lane.stream.finish()?;
            let slot = lane.slot()?;
            store.read(batch, slot)?;
            let stored = Span::of(slot).head(stored_len(batch));
            // SAFETY: the slot and the area are this lane's; the caller vouches for the rest.
            unsafe {
                if stored.non_empty().is_some() {
                    lane.stream.submit(Work::Copy(stored, area.start))?;
                }
                let copies = unpack(&lane.stream, batch, area.start)?;
                lane.stream.wait_for(&writable)?;
                copies
                    .into_iter()
                    .try_for_each(|(from, to)| lane.stream.submit(Work::Copy(from, to)))
            }
        })?;
        self.transfer.lanes[..width.min(self.transfer.lanes.len())]
            .iter()
            .try_for_each(|it| it.stream.finish())
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        let _ = self.finish();
    }
}

/// Cuts `reads` into batches that take at most `most` bytes, both as stored and as unpacked.
fn batches<'a, 'b>(mut reads: &'a [Read<'b>], most: Bytes) -> impl Iterator<Item = &'a [Read<'b>]> {
    std::iter::from_fn(move || {
        let mut len = Bytes::ZERO;
        let fits = |read: &&Read<'_>| {
            len += read.record.chunk.len().max(read.record.footprint());
            len <= most
        };
        let count = reads.iter().take(MAX_TASKS).take_while(fits).count();
        reads.split_off(..count).filter(|batch| !batch.is_empty())
    })
}

fn stored_len(batch: &[Read<'_>]) -> Bytes {
    batch.iter().map(|read| read.record.footprint()).sum()
}

fn plain_len(batch: &[Read<'_>]) -> Bytes {
    batch.iter().map(|read| read.record.chunk.len()).sum()
}

/// Queues the unpacking of a batch whose stored bytes are at `area`, into the bytes that follow
/// them. Returns the copies from there to the destinations.
///
/// # Safety
/// The area holds the batch both as stored and as unpacked, and is left alone until the copies end.
unsafe fn unpack(
    queue: &OwnedStream,
    batch: &[Read<'_>],
    area: Address,
) -> Result<Vec<(Span, Address)>> {
    let (mut tasks, mut parts) = (Vec::new(), Vec::new());
    let mut plain = area + stored_len(batch);
    for (read, (record, offset)) in batch.iter().zip(with_offsets(batch)) {
        let task = task(record, area + offset, plain);
        let chunk = if task.is_some() { plain } else { area + offset };
        let from = |part: Span| Span::new(chunk + (part.start - record.chunk.start), part.len());
        parts.extend(read.parts.iter().map(|&part| Part { from: from(part.from), ..part }));
        tasks.extend(task);
        plain = plain + record.chunk.len();
    }
    if !tasks.is_empty() {
        // SAFETY: as the caller promises.
        unsafe { queue.submit(Work::Unpack(&tasks)) }?;
    }
    // Two destinations may be neighbours from different allocations, and CUDA refuses a copy that runs
    // from one allocation into the next.
    let copies = parts.chunk_by(|a, b| a.copy == b.copy);
    Ok(copies.flat_map(|parts| coalesce(parts.iter().map(|part| (part.from, part.to)))).collect())
}
