//! Loads that are queued on streams, with no wait on the host.
//!
//! One stream has all the copies over the link, and the others take turns to unpack. A stream is
//! given work only behind an event, and all its work lies before a ticket's events. So during a graph
//! capture each stream joins the capture by itself, and none is left dangling when the capture ends.

use std::sync::Arc;

use super::{Batch, Events, Load, Path, Ticket, WorkingSet, batches, decode};
use crate::base::error::{Error, Result};
use crate::base::units::{Address, Bytes, Span, coalesce};
use crate::driver::{Event, OwnedStream, Work};
use crate::transfer::with_offsets;

/// One launch alone reaches only about half of a large GPU's bandwidth.
const UNPACKERS: usize = 4;

const SLOTS: usize = 4;

pub(crate) struct Queued {
    set: Arc<WorkingSet>,
    link: OwnedStream,
    /// The next to be used comes first.
    unpackers: Vec<OwnedStream>,
    /// Each slot of staging, and the events after which it is empty. The next to be used comes first.
    slots: Vec<(Span, Events)>,
}

impl Queued {
    pub(super) fn new(set: &Arc<WorkingSet>) -> Result<Self> {
        let stream = || OwnedStream::new(&set.image.device.backend);
        Ok(Self {
            set: set.clone(),
            link: stream()?,
            unpackers: (0..UNPACKERS).map(|_| stream()).collect::<Result<_>>()?,
            slots: set.slots(SLOTS).map(|slot| (slot, Events::new())).collect(),
        })
    }

    /// # Safety
    /// As for [`super::Loader::start`].
    pub(super) unsafe fn start(&mut self, load: Load, after: &[Arc<Event>]) -> Result<Ticket> {
        let (image, mut events) = (self.set.image.clone(), Events::new());
        let part = &image.parts[load.part];
        let most = if load.path == Path::Stream { self.slots[0].0.len() } else { Bytes::MAX };
        for (number, (batch, offset)) in batches(&part.records, most).enumerate() {
            let unpacker = &self.unpackers[0];
            let stored = match load.path {
                Path::Cache => {
                    // SAFETY: as the caller promises.
                    events = vec![unsafe { self.bring(batch, load.to + offset, after) }?.into()];
                    continue;
                }
                Path::Stream => {
                    let (slot, emptied) = &self.slots[0];
                    // SAFETY: the slot is ours once it has been emptied.
                    unpacker.wait_for(&unsafe { self.bring(batch, slot.start, emptied) }?)?;
                    slot.start
                }
                Path::Unpack(from) => from + offset,
            };
            if number < UNPACKERS {
                after.iter().try_for_each(|event| unpacker.wait_for(event))?;
            }
            // SAFETY: as the caller promises.
            unsafe { decode(&image.device, unpacker.id(), batch, stored, part.home, load.to) }?;
            let decoded = Arc::new(unpacker.record()?);
            events.retain(|earlier| earlier.stream != decoded.stream);
            events.push(decoded.clone());
            self.unpackers.rotate_left(1);
            if load.path == Path::Stream {
                self.slots[0].1 = vec![decoded];
                self.slots.rotate_left(1);
            }
        }
        Ok(Ticket::behind(events))
    }

    /// Queues the copies of a batch's stored bytes over the link, and returns the event behind them.
    ///
    /// # Safety
    /// Once `after` has passed, nothing else uses the destination until the copies have finished.
    unsafe fn bring(&self, batch: &Batch, to: Address, after: &[Arc<Event>]) -> Result<Event> {
        let ram = self.set.pinned_store();
        let ram = ram.ok_or_else(|| Error::Internal("the store is not pinned".into()))?;
        after.iter().try_for_each(|event| self.link.wait_for(event))?;
        let places = with_offsets(batch).flat_map(|(record, offset)| {
            record.parts().map(move |(within, place)| (ram.locate(place), to + offset + within))
        });
        for (from, to) in coalesce(places) {
            // SAFETY: as the caller promises, and the image never changes.
            unsafe { self.link.submit(Work::Copy(from, to)) }?;
        }
        self.link.record()
    }

    pub(super) fn restart(&mut self, events: &Events) {
        self.slots.iter_mut().for_each(|(_, emptied)| emptied.clone_from(events));
    }

    pub(super) fn finish(&self) -> Result<()> {
        self.streams().map(OwnedStream::finish).fold(Ok(()), Result::and)
    }

    pub(super) fn is_captured(&self) -> Result<bool> {
        let backend = &self.set.image.device.backend;
        self.streams().try_fold(false, |any, it| Ok(any || backend.capture_on(it.id())?.is_some()))
    }

    fn streams(&self) -> impl Iterator<Item = &OwnedStream> {
        [&self.link].into_iter().chain(&self.unpackers)
    }
}

impl Drop for Queued {
    fn drop(&mut self) {
        let _ = self.finish();
    }
}
