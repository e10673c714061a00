//! The backing of an offload's heap.
//!
//! Its one block is the offload's working set, which pauses and resumes like any block but is never
//! saved. The weights' own addresses, their *homes*, lie in a range that has no pages.

use std::sync::Arc;

use super::Backing;
use crate::base::error::Result;
use crate::base::span_set::SpanSet;
use crate::base::units::Bytes;
use crate::heap::{Checkout, Heap, HeapState, Outgoing};
use crate::pages::directory::AddressRange;
use crate::store::Holdings;
use crate::transfer::{self, Needs, Options, WorkingSet};

pub(crate) struct Offloaded {
    pub working_set: Option<Arc<WorkingSet>>,
    pub image: Arc<transfer::Image>,
    pub _homes: AddressRange<Heap>,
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
    pub fn claim_homes(&self, len: Bytes) -> Result<AddressRange<Self>> {
        self.all.directory.claim(&self.this, &self.device, len)
    }
}

impl HeapState {
    pub(in crate::heap) fn image(&self) -> Option<&Arc<transfer::Image>> {
        self.offloaded.as_ref().map(|offloaded| &offloaded.image)
    }

    pub(in crate::heap) fn working_set(&self) -> Option<Arc<WorkingSet>> {
        self.offloaded.as_ref()?.working_set.clone()
    }

    /// What the heap's backup or image holds.
    pub(in crate::heap) fn holdings(&self) -> Holdings {
        self.image().map_or_else(|| self.backup.holdings(), |image| image.backup.holdings())
    }
}
