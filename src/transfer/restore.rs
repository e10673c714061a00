//! Copying from a backup into its own heap.

use std::sync::Arc;

use super::fetch::Fetch;
use super::{Needs, Options, Progress, Shape, Transfer, stored_bytes};
use crate::base::error::Result;
use crate::base::units::{Bytes, Span};
use crate::driver::Device;
use crate::store::{Read, Record, Store};

pub(crate) struct Restore {
    /// In the order in which they are expected to be used.
    records: Vec<Arc<Record>>,
    pub needs: Needs,
    /// Whether the host has a part in each copy.
    pub is_paced_by_host: bool,
}

impl Restore {
    pub fn new(
        device: &Device,
        store: &Store,
        records: Vec<Arc<Record>>,
        options: &Options,
    ) -> Self {
        let mut needs = Needs::ONE_LANE;
        let is_in_files = records.iter().any(|record| record.origin.is_some());
        if !device.traits.is_host {
            let shape = Shape::to_read(store, &records, device);
            let stages = options.may_stage && records.iter().any(|record| record.is_packed());
            let staging = if stages { shape.staging() } else { Bytes::ZERO };
            let has_key = options.may_stage && is_in_files && device.has_kernels();
            needs = Needs { lanes: shape.lanes, staging, has_key };
        }
        Self { records, needs, is_paced_by_host: is_in_files || store.direct().is_none() }
    }

    pub fn chunks(&self) -> impl Iterator<Item = Span> {
        self.records.iter().map(|record| record.chunk)
    }

    /// Queues the copies, tells `progress` of each, and returns the bytes that they move.
    ///
    /// # Safety
    /// Once `map` has been called with a chunk, that chunk is mapped. The chunks and the store stay as
    /// they are, and nothing else writes to them, until `transfer` ends.
    pub unsafe fn queue(
        &self,
        transfer: &mut Transfer,
        store: &Store,
        progress: &Progress,
        map: impl FnMut(Span) -> Result<()> + Send,
    ) -> Result<Bytes> {
        let reads = self.records.iter().map(|record| Read::all_of(record, record.chunk.start));
        let reads: Vec<_> = reads.collect();
        let fetch = Fetch { progress: Some(progress), ..Fetch::new(store, &reads) };
        // SAFETY: as the caller promises.
        unsafe { transfer.fetch(fetch, map) }.map(|_| stored_bytes(&self.records))
    }
}
