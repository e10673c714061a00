//! The heap of an offload.
//!
//! Its one block is the offload's working set, which pauses and resumes like any block but is never
//! saved. The weights' own addresses, their *homes*, lie in a range that has no pages.

use std::sync::Arc;

use super::{Heap, HeapState};
use crate::base::error::Result;
use crate::base::units::Bytes;
use crate::pages::directory::AddressRange;
use crate::store::Holdings;
use crate::transfer::{Image, WorkingSet};

pub(crate) struct Offloaded {
    pub working_set: Option<Arc<WorkingSet>>,
    pub image: Arc<Image>,
    pub _homes: AddressRange<Heap>,
}

impl Heap {
    pub fn claim_homes(&self, len: Bytes) -> Result<AddressRange<Self>> {
        self.all.directory.claim(&self.this, &self.device, len)
    }
}

impl HeapState {
    pub(super) fn image(&self) -> Option<&Arc<Image>> {
        self.offloaded.as_ref().map(|it| &it.image)
    }

    pub(super) fn working_set(&self) -> Option<Arc<WorkingSet>> {
        self.offloaded.as_ref()?.working_set.clone()
    }

    /// What the heap's backup or image holds.
    pub(super) fn holdings(&self) -> Holdings {
        self.image().map_or_else(|| self.backup.holdings(), |image| image.backup.holdings())
    }
}
