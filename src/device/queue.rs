//! Streams and events, each given back when dropped.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::backend::{Backend, Event, Stream, Work};
use crate::error::Result;

/// A stream of the core's own.
pub(crate) struct Queue {
    backend: Arc<dyn Backend>,
    stream: Stream,
}

impl Queue {
    pub fn new(backend: &Arc<dyn Backend>) -> Result<Self> {
        Ok(Self { stream: backend.create_stream()?, backend: backend.clone() })
    }

    pub fn stream(&self) -> Stream {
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

    pub fn wait_for(&self, marker: &Marker) -> Result<()> {
        marker.hold(&*self.backend, self.stream)
    }

    pub fn mark(&self) -> Result<Marker> {
        Marker::new(&self.backend, self.stream)
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        self.backend.destroy_stream(self.stream);
    }
}

/// The end of a stream, as it was when this was made.
pub(crate) struct Marker {
    backend: Arc<dyn Backend>,
    event: Event,
}

impl Marker {
    pub fn new(backend: &Arc<dyn Backend>, stream: Stream) -> Result<Self> {
        Ok(Self { event: backend.record(stream)?, backend: backend.clone() })
    }

    pub fn has_passed(&self) -> Result<bool> {
        self.backend.has_passed(self.event)
    }

    pub fn finish(&self) -> Result<()> {
        self.backend.finish_before(self.event)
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

    /// Holds later work on `stream`, which belongs to `owner`, until this has passed.
    pub fn hold(&self, owner: &dyn Backend, stream: Stream) -> Result<()> {
        owner.wait(stream, self.event)
    }
}

impl Drop for Marker {
    fn drop(&mut self) {
        self.backend.destroy_event(self.event);
    }
}
