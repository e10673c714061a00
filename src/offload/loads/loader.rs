//! Running a working set's loads in the background.

use std::sync::{Arc, OnceLock, mpsc};

use super::{Load, WorkingSet};
use crate::base::error::{Error, Result, contain_panic};
use crate::base::system::parallel;
use crate::driver::{Device, Event, Lane, Stream};
use crate::heap::{ExternalStore, Refill};
use crate::offload::image::Image;
use crate::transfer::{Events, Shape, Transfer};

type Job = Box<dyn FnOnce(&WorkingSet) + Send>;
type JobResult = OnceLock<std::result::Result<(), Arc<Error>>>;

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

    /// The ticket of a load that has just been queued on `stream`.
    pub fn within(stream: Stream) -> Self {
        Self { within: Some(stream), ..Self::default() }
    }

    /// Holds later work on `stream` until the load has finished.
    pub fn hold(&self, device: &Device, stream: Stream) -> Result<()> {
        self.job.iter().try_for_each(|job| job.wait().clone()).map_err(Error::Shared)?;
        if let Some(other) = self.within.filter(|&other| other != stream) {
            Event::new(&device.backend, other)?.hold(&*device.backend, stream)?;
        }
        let mut elsewhere = self.events.iter().filter(|event| event.stream != stream);
        elsewhere.try_for_each(|event| event.hold(&*device.backend, stream))
    }

    /// Waits on the host for the events.
    pub fn finish(&self) -> Result<()> {
        self.events.iter().try_for_each(|event| event.finish())
    }

    /// Takes note of an event that is later than the load.
    pub fn precede(&mut self, event: &Arc<Event>) {
        self.events.extend(self.within.take_if(|own| *own == event.stream).map(|_| event.clone()));
    }
}

/// Adds `later` events, each in place of an earlier one on its stream.
pub(crate) fn keep_last(events: &mut Events, later: Events) {
    for event in later {
        events.retain(|earlier| earlier.stream != event.stream);
        events.push(event);
    }
}

/// Dropping a loader waits for its loads.
pub(crate) struct Loader {
    set: Arc<WorkingSet>,
    engine: Engine,
}

enum Engine {
    /// The device does all the work, so a load can be part of a CUDA graph.
    Queued(Box<Transfer>),
    /// A thread runs the loads one after another, because the host has a part in them.
    Threaded(mpsc::Sender<Job>),
}

impl Loader {
    /// Whether loads can do without the host. `streams` says whether any load will need the store.
    pub fn can_queue(image: &Image, streams: bool) -> bool {
        !image.device.traits.is_host && (!streams || image.backup().store().pinned().is_some())
    }

    pub fn new(set: &Arc<WorkingSet>, is_queued: bool) -> Result<Self> {
        let device = &set.image.device;
        let engine = if is_queued {
            // The device's own lanes have pinned slots, which switches need and these loads do not.
            let lanes =
                (0..=Shape::UNPACK_LANES).map(|_| Lane::new(device)).collect::<Result<_>>()?;
            let mut transfer = Box::new(Transfer::on(device, lanes));
            transfer.stage_in(set.staging, Events::new());
            Engine::Queued(transfer)
        } else {
            let ((jobs, queue), own) = (mpsc::channel::<Job>(), set.clone());
            let work = move || queue.into_iter().for_each(|job| job(&own));
            parallel::named().spawn(work).map_err(Error::system("pthread_create"))?;
            Engine::Threaded(jobs)
        };
        Ok(Self { set: set.clone(), engine })
    }

    /// Whether loads take nothing but work on streams.
    pub fn is_queued(&self) -> bool {
        matches!(self.engine, Engine::Queued(_))
    }

    /// Starts loads that write to their destinations only `after` these events.
    ///
    /// # Safety
    /// The destinations lie in the working set. Once the events have passed, only this loader's
    /// earlier jobs use them. The set stays mapped until the device has been waited for and the set
    /// has been [invalidated](WorkingSet::invalidate).
    pub unsafe fn start(&mut self, loads: Vec<Load>, after: Events) -> Result<Ticket> {
        let jobs = match &mut self.engine {
            Engine::Queued(transfer) => {
                let mut events = Events::new();
                for load in loads {
                    // SAFETY: as the caller promises.
                    keep_last(&mut events, unsafe { self.set.queue(transfer, load, &after) }?);
                }
                return Ok(Ticket::behind(events));
            }
            Engine::Threaded(jobs) => jobs,
        };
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
                unsafe { set.run(&loads) }
            };
            result.get_or_init(|| contain_panic(attempt).map_err(Arc::new));
        };
        jobs.send(Box::new(job)).map_err(|_| Error::Internal("a thread vanished".into()))?;
        Ok(ticket)
    }

    /// Waits for the loads that have been queued. A thread's loads need no wait, since they run in order.
    pub fn finish(&self) -> Result<()> {
        self.streams().map(|stream| self.device().backend.finish(stream)).fold(Ok(()), Result::and)
    }

    /// Makes the staging wait for `events`, in place of the loads that last used it.
    pub fn restart(&mut self, events: &Events) {
        if let Engine::Queued(transfer) = &mut self.engine {
            transfer.stage_in(self.set.staging, events.clone());
        }
    }

    /// Whether the loader's streams are part of a graph capture.
    pub fn is_captured(&self) -> Result<bool> {
        let backend = &self.device().backend;
        self.streams()
            .try_fold(false, |any, stream| Ok(any || backend.capture_on(stream)?.is_some()))
    }

    fn streams(&self) -> impl Iterator<Item = Stream> {
        let lanes =
            if let Engine::Queued(transfer) = &self.engine { &transfer.lanes[..] } else { &[] };
        lanes.iter().map(|lane| lane.stream.id())
    }

    fn device(&self) -> &Device {
        &self.set.image.device
    }
}

impl Drop for Loader {
    fn drop(&mut self) {
        self.set.invalidate();
        let _ = self.finish();
        if let Engine::Queued(transfer) = &mut self.engine {
            transfer.lanes.clear();
        }
    }
}
