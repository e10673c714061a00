//! Reading tensors without resuming them.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::Core;
use crate::backend::{DeviceId, Stream};
use crate::error::{Error, Result};
use crate::policy::Policy;
use crate::units::{Address, Bytes, Span};

/// Where the contents of some addresses are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Contents {
    /// At those addresses, which are resident or in no tag.
    Resident,
    /// At those addresses, although their tag is paused.
    Mapped,
    /// In a backup.
    Stored,
    /// Nowhere, because a pause has discarded them.
    Discarded,
}

impl Core {
    /// Where the contents of `span`, which lies within one block, are.
    pub fn contents(&self, span: Span) -> Contents {
        match self.directory.heap_at(span.start).filter(|heap| heap.is_paused()) {
            None => Contents::Resident,
            Some(_) if self.paused_tag_of(span.start).is_none() => Contents::Mapped,
            Some(heap) if heap.lock().has_contents(span) => Contents::Stored,
            Some(_) => Contents::Discarded,
        }
    }

    /// The policy under which the contents at `address` survive a pause, if they do.
    pub fn backup_at(&self, address: Address) -> Option<Policy> {
        self.directory.heap_at(address)?.lock().backup_at(address)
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
            let heap = self.directory.heap_at(copy.0.start);
            let heap =
                heap.ok_or_else(|| Error::InvalidArgument("the tensor is in no tag".into()))?;
            by_heap.entry(Arc::as_ptr(&heap)).or_insert((heap, Vec::new())).1.push(copy);
        }
        by_heap.values().try_for_each(|(heap, copies)| {
            // SAFETY: as the caller promises.
            let read = || unsafe { heap.lock().read(copies, self.device(device)?, stream) };
            self.with_room(true, read).map_err(|error| {
                let len: Bytes = copies.iter().map(|(span, _)| span.len()).sum();
                error.during(format!("read {len} of tag {:?}", heap.tag()))
            })
        })
    }

    /// Waits for the reads that are queued on `device`, and frees their staging.
    pub fn finish_reads(&self, device: DeviceId) -> Result<()> {
        self.opened(device).map_or(Ok(()), |device| device.finish_reads())
    }

    /// A failure here also shows at the caller's next wait for that device.
    pub(super) fn free_read_staging(&self) {
        for device in self.devices.iter().filter_map(|slot| slot.get()) {
            let _ = device.finish_reads();
        }
    }
}
