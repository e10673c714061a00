//! The backing of an offload's heap.
//!
//! Its blocks are the offload's working set, which pauses and resumes like any memory but is never
//! saved. The weights' own addresses, their *homes*, lie in ranges that have no pages.

use std::sync::Arc;

use super::Backing;
use crate::base::error::Result;
use crate::base::span_set::SpanSet;
use crate::base::units::{Address, Bytes, Span};
use crate::heap::{Checkout, Heap, HeapState, Outgoing};
use crate::pages::directory::AddressRange;
use crate::store::Holdings;
use crate::transfer::{self, Needs, Options, WorkingSet};

pub(crate) struct Offloaded {
    pub working_set: Option<Arc<WorkingSet>>,
    pub image: Arc<transfer::Image>,
    homes: Vec<AddressRange<Heap>>,
}

impl Offloaded {
    pub fn new(image: Arc<transfer::Image>) -> Self {
        Self { working_set: None, image, homes: Vec::new() }
    }
}

pub(super) struct Image;

impl Backing for Image {
    fn prepare(
        &self,
        heap: &mut Outgoing<'_>,
        _: &Options,
        _: &mut Bytes,
    ) -> Result<Option<Needs>> {
        heap.checkout.end_drain()?;
        let working_set = heap.checkout.heap.lock().working_set();
        working_set.inspect(|set| set.invalidate());
        Ok(None)
    }

    fn refill(&self, checkout: &Checkout, pages: &SpanSet) -> Result<Bytes> {
        let working_set = checkout.heap.lock().working_set().filter(|_| !pages.is_empty());
        // SAFETY: all its pages are mapped, and an offload uses none of them while it is paused.
        working_set.map_or(Ok(Bytes::ZERO), |set| unsafe { set.fill() })
    }
}

impl Heap {
    /// Reserves at least `len` bytes of addresses, for as long as the heap has its image.
    pub fn claim_homes(&self, len: Bytes) -> Result<Span> {
        let range = self.all.directory.claim(&self.this, &self.device, len)?;
        let span = range.span();
        if let Some(offloaded) = &mut self.lock().offloaded {
            offloaded.homes.push(range);
        }
        Ok(span)
    }
}

impl HeapState {
    pub(in crate::heap) fn image(&self) -> Option<&Arc<transfer::Image>> {
        self.offloaded.as_ref().map(|offloaded| &offloaded.image)
    }

    pub(in crate::heap) fn is_home(&self, address: Address) -> bool {
        let mut ranges = self.offloaded.iter().flat_map(|offloaded| &offloaded.homes);
        ranges.any(|range| range.span().contains(address))
    }

    pub fn working_set(&self) -> Option<Arc<WorkingSet>> {
        self.offloaded.as_ref()?.working_set.clone()
    }

    /// What the heap's backup or image holds.
    pub(in crate::heap) fn holdings(&self) -> Holdings {
        self.image().map_or_else(|| self.backup.holdings(), |image| image.holdings())
    }
}
