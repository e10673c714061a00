//! Reading tensors without resuming them.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::Core;
use crate::base::error::{Error, Result};
use crate::base::policy::Policy;
use crate::base::units::{Address, Bytes, Span};
use crate::driver::{DeviceId, Stream};
use crate::heap::Contents;
use crate::store::View;

impl Core {
    /// Where the contents of `span`, which lies within one block, are.
    pub fn contents(&self, span: Span) -> Contents {
        self.heap_at(span.start).map_or(Contents::Resident, |heap| heap.lock().contents(span))
    }

    /// The policy under which the contents at `address` survive a pause, if they do.
    pub fn backup_at(&self, address: Address) -> Option<Policy> {
        self.heap_at(address)?.lock().backup_at(address)
    }

    /// Copies the contents of each span, which lies within one block of a tag, to its address on
    /// `device`. On a GPU the copies are in the order of `stream`, and may not have run yet.
    ///
    /// # Safety
    /// The destinations stay mapped, and only `stream` uses them, until the copies have run.
    pub unsafe fn read(
        &self,
        copies: &[(Span, Address)],
        device: DeviceId,
        stream: Stream,
    ) -> Result<()> {
        let mut by_heap = BTreeMap::new();
        for &copy in copies {
            let heap = self.heap_at(copy.0.start);
            let heap =
                heap.ok_or_else(|| Error::InvalidArgument("the tensor is in no tag".into()))?;
            by_heap.entry(Arc::as_ptr(&heap)).or_insert((heap, Vec::new())).1.push(copy);
        }
        by_heap.values().try_for_each(|(heap, copies)| {
            // SAFETY: as the caller promises.
            let read = || unsafe { heap.read(copies, self.device(device)?, stream, &self.readers) };
            self.with_room(true, read).map_err(|error| {
                let len: Bytes = copies.iter().map(|(span, _)| span.len()).sum();
                error.during(format!("read {len} of tag {:?}", heap.tag()))
            })
        })
    }

    /// The host backup of the block at `start`, to be read in place. From now on that block's backup
    /// is not packed. It is `None` unless a backup in RAM has the whole block.
    pub fn view(&self, start: Address) -> Result<Option<Arc<View>>> {
        let Some(heap) = self.heap_at(start) else { return Ok(None) };
        let view = heap.check_out().view(start);
        view.map_err(|error| error.during(format!("view a backup of tag {:?}", heap.tag())))
    }

    /// Waits for the reads that are queued on `device`, and frees their staging.
    pub fn finish_reads(&self, device: DeviceId) -> Result<()> {
        self.readers.finish(device)
    }
}
