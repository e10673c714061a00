//! Bringing the parts of an [`Image`] into memory on its device.

mod queued;
mod threaded;

use std::sync::{Arc, OnceLock};

use parking_lot::RwLock;

use self::queued::Queued;
use self::threaded::Threaded;
use super::{Batch, Image, task, with_offsets};
use crate::base::error::{Error, Result};
use crate::base::units::{Address, Bytes, Span, coalesce};
use crate::codec::CHUNK;
use crate::driver::{Device, Event, Stream, Work};
use crate::store::Ram;

pub(crate) type Events = Vec<Arc<Event>>;

type JobResult = OnceLock<std::result::Result<(), Arc<Error>>>;

/// What to do with one part.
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
    pub part: usize,
    pub path: Path,
    pub to: Address,
}

/// The memory that an offload has on its device. All of it can be made anew from the image, so a
/// pause saves none of it.
pub(crate) struct WorkingSet {
    pub image: Arc<Image>,
    /// Where stored bytes wait to be decoded. The CPU has none.
    pub staging: Span,
    /// The loads of the parts that stay on the device.
    pub lasting: Vec<Load>,
    /// How often the memory has been given up. A thread holds this for reading while it loads.
    pub generation: RwLock<u64>,
}

impl WorkingSet {
    /// Waits for the load that a thread is running, and cancels those that have not begun.
    pub fn invalidate(&self) {
        *self.generation.write() += 1;
    }

    /// Runs the lasting loads, and returns the bytes that they have moved.
    ///
    /// # Safety
    /// The working set is mapped, and nothing else is using it.
    pub unsafe fn fill(self: &Arc<Self>) -> Result<Bytes> {
        let mut loads = self.lasting.iter();
        if self.pinned_store().is_some() {
            let mut queued = Queued::new(self)?;
            // SAFETY: as the caller promises, and `queued` waits for its work when it is dropped.
            loads.try_for_each(|&load| unsafe { queued.start(load, &[]) }.map(drop))?;
            queued.finish()?;
        } else {
            // SAFETY: as the caller promises.
            loads.try_for_each(|&load| unsafe { threaded::run(self, load) })?;
        }
        Ok(self.lasting.iter().map(|load| self.image.parts[load.part].stored).sum())
    }

    /// Queues on `stream` itself the decoding of a part that is cached at `from`.
    ///
    /// # Safety
    /// The working set is mapped, and all other work on the destination lies before `stream`'s end.
    pub unsafe fn unpack_on(
        &self,
        stream: Stream,
        part: usize,
        from: Address,
        to: Address,
    ) -> Result<Ticket> {
        let (device, part) = (&self.image.device, &self.image.parts[part]);
        for (batch, offset) in batches(&part.records, Bytes::MAX) {
            // SAFETY: as the caller promises.
            unsafe { decode(device, stream, batch, from + offset, part.home, to) }?;
        }
        Ok(Ticket { within: Some(stream), ..Ticket::default() })
    }

    fn pinned_store(&self) -> Option<&Ram> {
        self.image.backup.store().direct().filter(|_| !self.image.device.traits.is_host)
    }

    /// Cuts the staging into at most `most` slots that each hold any record.
    fn slots(&self, most: usize) -> impl Iterator<Item = Span> + use<> {
        let count = (self.staging.len().0 / CHUNK.0).clamp(1, most);
        self.staging.split((self.staging.len() / count).round_down(Image::alignment())).take(count)
    }
}

/// Says when a load has finished.
#[derive(Clone, Default)]
pub(crate) struct Ticket {
    pub events: Events,
    job: Option<Arc<JobResult>>,
    /// The stream that the load is on, if no event follows the load yet.
    within: Option<Stream>,
}

impl Ticket {
    pub fn behind(events: Events) -> Self {
        Self { events, ..Self::default() }
    }

    /// Holds later work on `stream` until the load has finished.
    pub fn hold(&self, device: &Device, stream: Stream) -> Result<()> {
        self.job.iter().try_for_each(|job| job.wait().clone()).map_err(Error::Shared)?;
        if let Some(other) = self.within.filter(|&it| it != stream) {
            Event::new(&device.backend, other)?.hold(&*device.backend, stream)?;
        }
        let mut elsewhere = self.events.iter().filter(|event| event.stream != stream);
        elsewhere.try_for_each(|event| event.hold(&*device.backend, stream))
    }

    /// Takes note of an event that is later than the load.
    pub fn precede(&mut self, event: &Arc<Event>) {
        self.events.extend(self.within.take_if(|it| *it == event.stream).map(|_| event.clone()));
    }
}

/// Runs loads in the background. Dropping a loader waits for them.
pub(crate) enum Loader {
    /// The device does all the work, so a load can be part of a CUDA graph.
    Queued(Queued),
    /// A thread reads the store.
    Threaded(Threaded),
}

impl Loader {
    /// `streams` says whether any load will need the store.
    pub fn new(set: &Arc<WorkingSet>, streams: bool) -> Result<Self> {
        if set.image.device.traits.is_host || (streams && set.pinned_store().is_none()) {
            Threaded::new(set).map(Self::Threaded)
        } else {
            Queued::new(set).map(Self::Queued)
        }
    }

    /// Starts a load that writes to its destination only `after` these events.
    ///
    /// # Safety
    /// The destination lies in the working set. Once the events have passed, only this loader's
    /// earlier jobs use it. The set stays mapped until the device has been waited for and the set
    /// has been [invalidated](WorkingSet::invalidate).
    pub unsafe fn start(&mut self, load: Load, after: Events) -> Result<Ticket> {
        match self {
            // SAFETY: as the caller promises.
            Self::Queued(queued) => unsafe { queued.start(load, &after) },
            // SAFETY: as the caller promises.
            Self::Threaded(threaded) => unsafe { threaded.start(load, after) },
        }
    }

    /// Waits for the loads that have been queued. A thread's loads need no wait, since they run in order.
    pub fn finish(&self) -> Result<()> {
        if let Self::Queued(queued) = self { queued.finish() } else { Ok(()) }
    }

    /// Makes the staging wait for `events`, in place of the loads that last used it.
    pub fn restart(&mut self, events: &Events) {
        if let Self::Queued(queued) = self {
            queued.restart(events);
        }
    }

    /// Whether the loader's streams are part of a graph capture.
    pub fn is_captured(&self) -> Result<bool> {
        if let Self::Queued(queued) = self { queued.is_captured() } else { Ok(false) }
    }
}

/// The batches of a part, each with its offset into the part's stored bytes.
fn batches(records: &Batch, slot: Bytes) -> impl Iterator<Item = (&Batch, Bytes)> {
    super::batches(records, slot).scan(Bytes::ZERO, |offset, batch| {
        Some((batch, std::mem::replace(offset, *offset + footprint(batch))))
    })
}

fn footprint(batch: &Batch) -> Bytes {
    batch.iter().map(|record| record.footprint()).sum()
}

/// Queues the decoding of a batch of the part at `home`, from `stored` into the part's copy at `to`.
///
/// # Safety
/// Both places are left alone until the work has finished.
unsafe fn decode(
    device: &Device,
    stream: Stream,
    batch: &Batch,
    stored: Address,
    home: Span,
    to: Address,
) -> Result<()> {
    let (mut tasks, mut copies) = (Vec::new(), Vec::new());
    for (record, offset) in with_offsets(batch) {
        let plain = to + (record.chunk.start - home.start);
        match task(record, stored + offset, plain) {
            Some(task) => tasks.push(task),
            None => copies.push((Span::new(stored + offset, record.chunk.len()), plain)),
        }
    }
    let unpack = (!tasks.is_empty()).then_some(Work::Unpack(&tasks));
    let copies = coalesce(copies).into_iter().map(|(from, to)| Work::Copy(from, to));
    // SAFETY: as the caller promises.
    copies.chain(unpack).try_for_each(|work| unsafe { device.backend.submit(stream, work) })
}
