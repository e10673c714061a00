//! The fetcher, which brings records from wherever they are stored into memory.
//!
//! A resume, a load, a read of a backup and an offload all describe their work as a [`Fetch`]. On the
//! CPU, threads decode it. On a GPU, a [`Worker`] takes each batch through the same stages.

mod pinned_files;
mod schedule;
mod worker;

use std::sync::Arc;

use self::schedule::scheduled;
pub(crate) use self::worker::decode;
use self::worker::{Shared, Worker};
use super::{Events, Progress, Shape, Transfer};
use crate::base::error::Result;
use crate::base::system::parallel;
use crate::base::units::Span;
use crate::driver::Event;
use crate::store::{Decoder, Read, Store};

type Batch<'a> = &'a [Read<'a>];

#[derive(Clone, Copy)]
pub(crate) struct Fetch<'a> {
    pub store: &'a Store,
    /// In the order in which they are expected to be used.
    pub reads: &'a [Read<'a>],
    /// Each record is to arrive as it is stored, for a later [`decode`].
    pub keeps_encoding: bool,
    /// The destinations may be written only after these.
    pub after: &'a [Arc<Event>],
    /// It hears of each batch, and says which batches are being waited for.
    pub progress: Option<&'a Progress>,
}

impl<'a> Fetch<'a> {
    pub fn new(store: &'a Store, reads: &'a [Read<'a>]) -> Self {
        Self { store, reads, keeps_encoding: false, after: &[], progress: None }
    }

    fn announce(&self, batch: &[Read<'_>], event: Option<&Arc<Event>>) {
        if let Some(progress) = self.progress {
            progress.arrive(batch.iter().map(|read| read.record.chunk), event);
        }
    }
}

impl Transfer {
    /// Queues `fetch`, and returns the events behind it. It waits only if the host has a part in it.
    /// `map` is given each chunk just before that chunk's batch.
    ///
    /// # Safety
    /// Each destination is mapped by the time that `map` returns for its chunk. Once [`Fetch::after`] has
    /// passed, nothing else uses the destinations or changes the store, until the events have passed. After a
    /// failure, that holds until the transfer has been waited for.
    pub unsafe fn fetch(
        &mut self,
        fetch: Fetch<'_>,
        map: impl FnMut(Span) -> Result<()> + Send,
    ) -> Result<Events> {
        let threads = Shape::to_read(fetch.store, fetch.reads, &self.device).lanes;
        if self.device.traits.is_host {
            let batches = scheduled(Decoder::batches(fetch.reads).collect(), fetch.progress, map);
            parallel::drain(Decoder::team().take(threads), batches, |decoder, batch| {
                // SAFETY: as the caller promises.
                unsafe { decoder.decode(fetch.store, batch) }.map(|()| fetch.announce(batch, None))
            })?;
            return Ok(Events::new());
        }
        let shared = Shared::new(fetch, self)?;
        let batches = scheduled(shared.batches(), fetch.progress, map);
        let mut workers = shared.workers(threads);
        // SAFETY: as the caller promises.
        parallel::drain(&mut workers, batches, |worker, batch| unsafe { worker.send(batch) })?;
        let events = workers.into_iter().map(Worker::finish).collect::<Result<Vec<_>>>()?;
        Ok(events.concat())
    }
}
