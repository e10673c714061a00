//! Copying from a backup into memory other than the heap that the backup belongs to.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::fetch::Fetch;
use super::{Needs, Shape, Transfer};
use crate::base::error::Result;
use crate::driver::{Device, DeviceId, Event, Stream};
use crate::store::{Read, Store};

/// The transfer that each GPU has last read with. It outlives its read, so that the copies of the next
/// read follow without a gap.
#[derive(Default)]
pub(crate) struct Readers(Mutex<BTreeMap<DeviceId, Transfer>>);

impl Readers {
    /// Decodes `reads` to their destinations on `target`, in the order of `stream`.
    ///
    /// # Safety
    /// As for [`crate::Core::read`].
    pub unsafe fn read(
        &self,
        store: &Store,
        reads: &[Read<'_>],
        target: &Arc<Device>,
        stream: Stream,
    ) -> Result<()> {
        if target.traits.is_host {
            // SAFETY: as the caller promises.
            return unsafe { store.decode(reads) };
        }
        let cached = self.0.lock().remove(&target.id);
        let mut transfer = cached.map_or_else(|| begin(target), Ok)?;
        let writable = [Event::new(&target.backend, stream)?.into()];
        let fetch = Fetch { after: &writable, ..Fetch::new(store, reads) };
        // SAFETY: the caller vouches for the destinations, and the store waits for its readers.
        for written in unsafe { transfer.fetch(fetch, |_| Ok(())) }? {
            written.hold(&*target.backend, stream)?;
        }
        if let Some(ram) = store.pinned() {
            ram.add_reader(target.id, transfer.lanes[0].stream.record()?);
        }
        let _another_thread_s = self.0.lock().insert(target.id, transfer);
        Ok(())
    }

    /// Waits for the reads that are queued on `device`, and frees their staging.
    pub fn finish(&self, device: DeviceId) -> Result<()> {
        let transfer = self.0.lock().remove(&device);
        transfer.map_or(Ok(()), |mut transfer| transfer.finish())
    }

    /// The same for every device. A failure shows at the next wait for that device.
    pub fn clear(&self) {
        let _transfers = std::mem::take(&mut *self.0.lock());
    }
}

fn begin(device: &Arc<Device>) -> Result<Transfer> {
    device.has_kernels();
    let least = Shape { lanes: 2, ..Shape::RING };
    for shape in [Shape::RING, least] {
        let needs = Needs { lanes: shape.lanes, staging: shape.staging(), has_key: false };
        let transfer = Transfer::begin(device, needs)?;
        if transfer.staging.is_some() {
            return Ok(transfer);
        }
    }
    Err(device.exhausted(least.staging()))
}
