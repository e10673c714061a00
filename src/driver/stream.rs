//! Streams and events, each given back when dropped.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use super::{Backend, Device, Pinned, RawEvent, Stream, Work};
use crate::base::error::Result;
use crate::base::units::{Bytes, Span};

/// A stream of the core's own.
pub(crate) struct OwnedStream {
    backend: Arc<dyn Backend>,
    stream: Stream,
}

impl OwnedStream {
    pub fn new(backend: &Arc<dyn Backend>) -> Result<Self> {
        Ok(Self { stream: backend.create_stream()?, backend: backend.clone() })
    }

    pub fn id(&self) -> Stream {
        self.stream
    }

    /// # Safety
    /// As for [`Backend::submit`].
    pub unsafe fn submit(&self, work: Work<'_>) -> Result<()> {
        // SAFETY: as the caller promises.
        unsafe { self.backend.submit(self.stream, work) }
    }

    pub fn finish(&self) -> Result<()> {
        self.backend.finish(self.stream)
    }

    pub fn wait_for(&self, event: &Event) -> Result<()> {
        event.hold(&*self.backend, self.stream)
    }

    pub fn record(&self) -> Result<Event> {
        Event::new(&self.backend, self.stream)
    }
}

impl Drop for OwnedStream {
    fn drop(&mut self) {
        self.backend.destroy_stream(self.stream);
    }
}

/// The end of a stream, as it was when the event was made.
pub(crate) struct Event {
    backend: Arc<dyn Backend>,
    raw: RawEvent,
    pub stream: Stream,
}

impl Event {
    pub fn new(backend: &Arc<dyn Backend>, stream: Stream) -> Result<Self> {
        Ok(Self { raw: backend.record(stream)?, backend: backend.clone(), stream })
    }

    pub fn has_passed(&self) -> Result<bool> {
        self.backend.has_passed(&self.raw)
    }

    pub fn finish(&self) -> Result<()> {
        self.backend.finish_before(&self.raw)
    }

    /// Whether the stream had nothing to do. Even then, the device takes a moment to say so.
    pub fn passes_at_once(&self) -> Result<bool> {
        let start = Instant::now();
        while !self.has_passed()? {
            if start.elapsed() > Duration::from_micros(100) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Holds later work on `stream`, which belongs to `owner`, until the event has passed.
    pub fn hold(&self, owner: &dyn Backend, stream: Stream) -> Result<()> {
        // The CPU's work is done by the time that it is submitted.
        if self.backend.traits().is_host { Ok(()) } else { owner.wait(stream, &self.raw) }
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        self.backend.destroy_event(std::mem::replace(&mut self.raw, RawEvent(0)));
    }
}

/// A stream for copies, with a slot of pinned host memory if it has ever needed one.
///
/// Lanes are kept between transfers, because unpinning stalls every thread that uses the device.
pub(crate) struct Lane {
    pub stream: OwnedStream,
    slot: OnceLock<Pinned>,
}

impl Lane {
    pub const SLOT: Bytes = Bytes::mib(10);

    pub fn new(device: &Device) -> Result<Self> {
        Ok(Self { stream: OwnedStream::new(&device.backend)?, slot: OnceLock::new() })
    }

    pub fn has_slot(&self) -> bool {
        self.slot.get().is_some()
    }

    pub fn slot(&self) -> Result<Span> {
        let slot = match self.slot.get() {
            Some(slot) => slot,
            None => Pinned::new(Self::SLOT, &self.stream.backend)
                .map(|new| self.slot.get_or_init(|| new))?,
        };
        Ok(slot.pages.span())
    }
}
