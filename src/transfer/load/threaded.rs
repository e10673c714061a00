//! Loads from a store that the device cannot reach, which a thread runs one after another.

use std::sync::{Arc, OnceLock, mpsc};

use super::{Events, Load, Path, Ticket, WorkingSet, batches, decode, footprint};
use crate::base::error::{Error, Result, contain_panic};
use crate::base::system::parallel;
use crate::base::units::{Bytes, Span};
use crate::driver::{Lane, Work};
use crate::transfer::{Needs, Transfer};

/// How many reads are in flight at once.
const READERS: usize = 4;

type Job = Box<dyn FnOnce(&WorkingSet) + Send>;

pub(crate) struct Threaded {
    set: Arc<WorkingSet>,
    jobs: mpsc::Sender<Job>,
}

impl Threaded {
    pub(super) fn new(set: &Arc<WorkingSet>) -> Result<Self> {
        let ((jobs, queue), own) = (mpsc::channel::<Job>(), set.clone());
        let work = move || queue.into_iter().for_each(|job| job(&own));
        parallel::named().spawn(work).map_err(Error::system("pthread_create"))?;
        Ok(Self { set: set.clone(), jobs })
    }

    /// # Safety
    /// As for [`super::Loader::start`].
    pub(super) unsafe fn start(&self, load: Load, after: Events) -> Result<Ticket> {
        let (result, asked_in) = (Arc::new(OnceLock::new()), *self.set.generation.read());
        let ticket = Ticket { job: Some(result.clone()), ..Ticket::default() };
        let job = move |set: &WorkingSet| {
            let attempt = || {
                let generation = set.generation.read();
                if *generation != asked_in {
                    return Err(Error::InvalidState("its tag was paused meanwhile".into()));
                }
                after.iter().try_for_each(|event| event.finish())?;
                // SAFETY: as the caller promises, and the set cannot be invalidated meanwhile.
                unsafe { run(set, load) }
            };
            result.get_or_init(|| contain_panic(attempt).map_err(Arc::new));
        };
        self.jobs.send(Box::new(job)).map_err(|_| Error::Internal("a thread vanished".into()))?;
        Ok(ticket)
    }
}

impl Drop for Threaded {
    fn drop(&mut self) {
        self.set.invalidate();
    }
}

/// Runs a load to its end.
///
/// # Safety
/// The working set is mapped, and nothing else is using the load's destination or the staging.
pub(super) unsafe fn run(set: &WorkingSet, Load { part, path, to }: Load) -> Result<()> {
    let (image, part) = (&set.image, &set.image.parts[part]);
    let store = image.backup.store();
    if image.device.traits.is_host {
        // The CPU's records are raw, so they are read straight into their places.
        let batches: Vec<_> = batches(&part.records, Lane::SLOT).collect();
        return parallel::for_each(READERS, batches.into_iter(), |(batch, offset)| {
            let (start, len) = ((to + offset).as_ptr(), footprint(batch).0);
            // SAFETY: as the caller promises, and no two batches overlap.
            store.read(batch, unsafe { std::slice::from_raw_parts_mut(start, len) })
        });
    }
    let slots: Vec<_> = set.slots(READERS).collect();
    let needs = Needs { lanes: slots.len(), staging: Bytes::ZERO };
    let mut transfer = Transfer::begin(&image.device, needs)?;
    let batches: Vec<_> = batches(&part.records, slots[0].len().min(Lane::SLOT)).collect();
    let lanes = transfer.lanes.iter_mut().zip(slots).take(batches.len());
    parallel::drain(lanes, batches.into_iter().map(Ok), |(lane, slot), (batch, offset)| {
        let stored = match path {
            Path::Stream => slot.start,
            Path::Cache => to + offset,
            Path::Unpack(from) => from + offset,
        };
        if !matches!(path, Path::Unpack(_)) && footprint(batch) > Bytes::ZERO {
            // The batch before this one has to leave the lane's pinned slot.
            lane.stream.finish()?;
            let pinned = lane.slot()?;
            store.read(batch, pinned)?;
            let copy = Work::Copy(Span::of(pinned).head(footprint(batch)), stored);
            // SAFETY: as the caller promises, and the transfer is gone when we return.
            unsafe { lane.stream.submit(copy) }?;
        }
        if path == Path::Cache {
            return Ok(());
        }
        // SAFETY: as above.
        unsafe { decode(&image.device, lane.stream.id(), batch, stored, part.home, to) }
    })?;
    transfer.finish()
}
