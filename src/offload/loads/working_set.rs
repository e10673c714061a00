//! Bringing the weights of an [`Image`] into memory on its device.

use std::sync::Arc;

use parking_lot::RwLock;
use rustc_hash::FxHashMap;

use super::RowCache;
use crate::base::error::Result;
use crate::base::units::{Address, Bytes, Span};
use crate::driver::{Event, Stream};
use crate::heap::{ExternalStore, Refill};
use crate::offload::image::Image;
use crate::store::{Backup, Read, batches, footprint};
use crate::transfer::{Events, Fetch, Needs, Shape, Transfer, decode};

/// What to do with one weight, or with some of its lines.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Path {
    /// Bring it from the store, and decode it.
    Stream,
    /// Bring it from the store, and leave it as it is stored.
    Cache,
    /// Decode what an earlier [`Self::Cache`] has put at this address.
    Unpack(Address),
}

#[derive(Clone, Copy)]
pub(crate) struct Load {
    pub home: Span,
    pub path: Path,
    pub to: Address,
}

/// The memory that an offload has on its device. All of it can be made anew from the image, so a
/// pause saves none of it.
pub(crate) struct WorkingSet {
    pub image: Arc<Image>,
    /// Where stored bytes wait to be decoded. The CPU has none.
    pub staging: Span,
    /// The loads of the weights that stay on the device.
    pub lasting: Vec<Load>,
    /// Each weight that is not resident and that ops read by rows has one of these, under its number.
    pub caches: FxHashMap<usize, RowCache>,
    /// How often the memory has been given up. A thread holds this for reading while it loads.
    pub generation: RwLock<u64>,
}

impl Refill for WorkingSet {
    /// Waits for the load that a thread is running, and cancels those that have not begun.
    fn invalidate(&self) {
        *self.generation.write() += 1;
    }

    /// Runs the lasting loads and fills the caches.
    unsafe fn refill(&self) -> Result<Bytes> {
        // SAFETY: as the caller promises.
        let lines = self.caches.values().flat_map(|cache| unsafe { cache.reset() });
        let loads: Vec<_> = self.lasting.iter().copied().chain(lines).collect();
        // SAFETY: as the caller promises.
        unsafe { self.run(&loads) }.map(|()| self.copied_by(&loads))
    }
}

impl WorkingSet {
    /// The bytes that `loads` take from the image.
    pub fn copied_by(&self, loads: &[Load]) -> Bytes {
        let from_image = loads.iter().filter(|load| !matches!(load.path, Path::Unpack(_)));
        from_image.map(|load| self.image.stored_len(load.home)).sum()
    }

    /// Runs `loads` to their end.
    ///
    /// # Safety
    /// The working set is mapped, and nothing else is using the destinations or the staging.
    pub(super) unsafe fn run(&self, loads: &[Load]) -> Result<()> {
        let needs = Needs { lanes: 1 + Shape::UNPACK_LANES, ..Needs::default() };
        let mut transfer = Transfer::begin(&self.image.device, needs)?;
        transfer.stage_in(self.staging, Events::new());
        for &load in loads {
            // SAFETY: as the caller promises, and the transfer is gone when we return.
            unsafe { self.queue(&mut transfer, load, &[]) }?;
        }
        transfer.finish()
    }

    /// Queues a load that writes to its destination only `after` these events, and returns the events
    /// behind it.
    ///
    /// A lane gets work only behind an event, and all its work lies before the returned events. So during
    /// a graph capture each lane joins the capture by itself, and none is left dangling at its end.
    ///
    /// # Safety
    /// As for [`Transfer::fetch`].
    pub(super) unsafe fn queue(
        &self,
        transfer: &mut Transfer,
        load: Load,
        after: &[Arc<Event>],
    ) -> Result<Events> {
        let backup = self.image.backup();
        let reads = reads(&backup, load);
        let Path::Unpack(from) = load.path else {
            let (store, keeps_encoding) = (backup.store(), load.path == Path::Cache);
            let fetch = Fetch { keeps_encoding, after, ..Fetch::new(store, &reads) };
            // SAFETY: as the caller promises, and the image changes only while no load runs.
            return unsafe { transfer.fetch(fetch, |_| Ok(())) };
        };
        let unpack = |(batch, stored)| {
            let stream = &transfer.unpack_lane().stream;
            after.iter().try_for_each(|event| stream.wait_for(event))?;
            // SAFETY: as the caller promises.
            unsafe { decode(&self.image.device, stream.id(), batch, stored, |_| false) }?;
            stream.record().map(Arc::new)
        };
        launches(&reads, from).map(unpack).collect()
    }

    /// Queues on `stream` itself the decoding of a weight that is cached at `from`.
    ///
    /// # Safety
    /// The working set is mapped, and all other work on the destination lies before `stream`'s end.
    pub unsafe fn unpack_on(
        &self,
        stream: Stream,
        home: Span,
        from: Address,
        to: Address,
    ) -> Result<()> {
        let backup = self.image.backup();
        let reads = reads(&backup, Load { home, path: Path::Unpack(from), to });
        // SAFETY: as the caller promises.
        launches(&reads, from).try_for_each(|(batch, stored)| unsafe {
            decode(&self.image.device, stream, batch, stored, |_| false)
        })
    }
}

fn reads(backup: &Backup, Load { home, path, to }: Load) -> Vec<Read<'_>> {
    let mut stored = Bytes::ZERO;
    let records = backup.records_in(home).map(|record| {
        let offset = if path == Path::Cache { stored } else { record.chunk.start - home.start };
        stored += record.footprint();
        Read::all_of(record, to + offset)
    });
    records.collect()
}

/// The records of each kernel launch, with the address at which the first of them is cached.
fn launches<'a>(
    reads: &'a [Read<'a>],
    cached_at: Address,
) -> impl Iterator<Item = (&'a [Read<'a>], Address)> {
    batches(reads, Bytes::MAX, |_| Bytes::ZERO).scan(cached_at, |stored, batch| {
        Some((batch, std::mem::replace(stored, *stored + footprint(batch))))
    })
}
