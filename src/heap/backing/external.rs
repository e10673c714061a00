//! The backing of a heap whose contents a client keeps.
//!
//! The client lists its records under *homes*, which are addresses that have no pages. The heap's blocks
//! hold only what the client can make anew from those records, so a pause saves nothing.

use std::sync::Arc;

use parking_lot::RwLockReadGuard;

use super::Backing;
use crate::base::error::Result;
use crate::base::span_set::SpanSet;
use crate::base::units::{Address, Bytes, Span};
use crate::heap::{Checkout, Heap, HeapState, Outgoing};
use crate::pages::directory::AddressRange;
use crate::store::{Backup, Holdings};
use crate::transfer::{Needs, Options};

/// A client's records.
pub(crate) trait ExternalStore: Send + Sync {
    fn backup(&self) -> RwLockReadGuard<'_, Backup>;

    /// It does not wait for a write.
    fn holdings(&self) -> Holdings;
}

/// What a client has put into the heap's blocks.
pub(crate) trait Refill: Send + Sync {
    /// Ends all of the client's work on the blocks, which are about to be unmapped.
    fn invalidate(&self);

    /// Writes the blocks anew, and returns the bytes that this has moved.
    ///
    /// # Safety
    /// All the blocks are mapped, and nothing else is using them.
    unsafe fn refill(&self) -> Result<Bytes>;
}

pub(crate) struct External {
    pub refill: Option<Arc<dyn Refill>>,
    store: Arc<dyn ExternalStore>,
    homes: Vec<AddressRange<Heap>>,
}

impl External {
    pub fn new(store: Arc<dyn ExternalStore>) -> Self {
        Self { refill: None, store, homes: Vec::new() }
    }
}

pub(super) struct Refilled;

impl Backing for Refilled {
    fn leaves_whole(&self) -> bool {
        true
    }

    fn prepare(
        &self,
        heap: &mut Outgoing<'_>,
        _: &Options,
        _: &mut Bytes,
    ) -> Result<Option<Needs>> {
        heap.checkout.end_drain()?;
        let refill = heap.checkout.heap.lock().refill();
        refill.inspect(|refill| refill.invalidate());
        Ok(None)
    }

    fn refill(&self, checkout: &Checkout, pages: &SpanSet) -> Result<Bytes> {
        let refill = checkout.heap.lock().refill().filter(|_| !pages.is_empty());
        // SAFETY: all its pages are mapped, and the client uses none of them while they are paused.
        refill.map_or(Ok(Bytes::ZERO), |refill| unsafe { refill.refill() })
    }
}

impl Heap {
    /// Reserves at least `len` bytes of addresses, for as long as the heap has its external store.
    pub fn claim_homes(&self, len: Bytes) -> Result<Span> {
        let range = self.all.directory.claim(&self.this, &self.device, len)?;
        let span = range.span();
        if let Some(external) = &mut self.lock().external {
            external.homes.push(range);
        }
        Ok(span)
    }
}

impl HeapState {
    pub(in crate::heap) fn external_store(&self) -> Option<&Arc<dyn ExternalStore>> {
        self.external.as_ref().map(|external| &external.store)
    }

    pub(in crate::heap) fn is_home(&self, address: Address) -> bool {
        let mut ranges = self.external.iter().flat_map(|external| &external.homes);
        ranges.any(|range| range.span().contains(address))
    }

    pub fn refill(&self) -> Option<Arc<dyn Refill>> {
        self.external.as_ref()?.refill.clone()
    }

    /// What the heap's backup or its external store holds.
    pub(in crate::heap) fn holdings(&self) -> Holdings {
        self.external_store().map_or_else(|| self.backup.holdings(), |store| store.holdings())
    }
}
