//! The device memory in which stored bytes wait between the link and a kernel.
#![deny(unsafe_code)]

use std::sync::Arc;

use parking_lot::Mutex;
use rangemap::RangeMap;

use super::Events;
use crate::base::error::Result;
use crate::base::units::{Address, Bytes, Span};
use crate::driver::{Event, OwnedStream};

const ALIGNMENT: Bytes = Bytes(128);

/// Hands its areas out in a circle. Streams wait for an area, and the host never waits for the device.
pub(super) struct StagingRing {
    span: Span,
    state: Mutex<State>,
}

struct State {
    next: Address,
    uses: RangeMap<Address, LastUse>,
}

/// The events after which an area is free. Its borrower holds the lock until it knows them.
#[derive(Clone, Default)]
struct LastUse(Arc<Mutex<Events>>);

impl PartialEq for LastUse {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for LastUse {}

impl StagingRing {
    /// Any use of `span` waits for `free`.
    pub fn new(span: Span, free: Events) -> Self {
        let uses = [(span.range(), LastUse(Arc::new(free.into())))].into_iter().collect();
        Self { span, state: Mutex::new(State { next: span.start, uses }) }
    }

    pub fn len(&self) -> Bytes {
        self.span.len()
    }

    /// Has `stream` wait until `len` bytes are free, and lets `queue` queue work on them that begins on
    /// that stream. `queue` returns the event behind all its work.
    pub fn lend(
        &self,
        len: Bytes,
        stream: &OwnedStream,
        queue: impl FnOnce(Address) -> Result<Arc<Event>>,
    ) -> Result<Arc<Event>> {
        assert!(len <= self.len(), "a batch is larger than the staging");
        // Batches of about one size then get the same areas in each lap, and each waits for only one other.
        let share = self.len() / (1 << (self.len().0 / len.0).ilog2());
        let (len, mut state) = (share.round_down(ALIGNMENT).max(len), self.state.lock());
        let fits = state.next + len <= self.span.end;
        let area = Span::new(if fits { state.next } else { self.span.start }, len);
        let earlier: Vec<_> =
            state.uses.overlapping(area.range()).map(|(_, last)| last.clone()).collect();
        let own = LastUse::default();
        let mut free = own.0.lock();
        state.uses.insert(area.range(), own.clone());
        state.next = area.end;
        drop(state);

        free.extend(earlier.iter().flat_map(|last| last.0.lock().clone()));
        free.iter().try_for_each(|event| stream.wait_for(event))?;
        // No event covers work that has failed half way, so the next borrower could not wait for it.
        let done = queue(area.start).inspect_err(|_| _ = stream.finish())?;
        *free = vec![done.clone()];
        Ok(done)
    }
}
