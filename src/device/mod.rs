//! One device as the rest of the core sees it: a back end, its accounts and its owned resources.

mod ledger;
mod memory;
mod queue;

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

pub use self::ledger::{Class, Gauge, Ledger, Meter};
pub(crate) use self::memory::{Mapping, Memory, Pinned, Reservation, Scratch, memory_calls};
pub(crate) use self::queue::{Marker, Queue};
use crate::backend::{Backend, DeviceId, Traits};
use crate::error::{Error, Result};
use crate::transfer::{Lane, Reader};
use crate::units::Bytes;

pub(crate) struct Device {
    pub id: DeviceId,
    pub backend: Arc<dyn Backend>,
    pub traits: Traits,
    pub ledger: Mutex<Ledger>,
    /// Lanes that no transfer is using.
    pub lanes: Mutex<Vec<Lane>>,
    /// The staging of the last read from a backup, until [`Self::finish_reads`].
    pub reader: Mutex<Option<Reader>>,
    /// Graph captures under way. Waiting for the device would invalidate them.
    captures: Arc<Mutex<usize>>,
    /// Those of this device and of its peers, which a wait covers too.
    gates: Mutex<BTreeMap<DeviceId, Arc<Mutex<usize>>>>,
    has_kernels: OnceLock<bool>,
    idle_queue: OnceLock<Queue>,
}

impl Device {
    pub fn new(id: DeviceId, backend: Arc<dyn Backend>) -> Self {
        let captures = Arc::<Mutex<usize>>::default();
        Self {
            gates: Mutex::new([(id, captures.clone())].into()),
            id,
            traits: backend.traits(),
            backend,
            ledger: Mutex::default(),
            lanes: Mutex::default(),
            reader: Mutex::default(),
            captures,
            has_kernels: OnceLock::new(),
            idle_queue: OnceLock::new(),
        }
    }

    /// Loads the kernels, the first time.
    pub fn has_kernels(&self) -> bool {
        *self.has_kernels.get_or_init(|| {
            let warn =
                |error: &Error| tracing::warn!("{} will copy backups whole: {error}", self.id);
            self.backend.load_kernels().inspect_err(warn).is_ok()
        })
    }

    /// A stream that runs nothing, to own blocks that any stream may use.
    pub fn idle_queue(&self) -> Result<&Queue> {
        match self.idle_queue.get() {
            Some(queue) => Ok(queue),
            None => Queue::new(&self.backend).map(|queue| self.idle_queue.get_or_init(|| queue)),
        }
    }

    /// Waits for the reads from backups that are queued, and frees their staging.
    pub fn finish_reads(&self) -> Result<()> {
        let reader = self.reader.lock().take();
        reader.map_or(Ok(()), |mut reader| reader.finish())
    }

    /// How much more memory the heaps could take.
    pub fn room(&self) -> Bytes {
        let allowance = self.ledger.lock().allowance();
        allowance.min(self.backend.available())
    }

    pub fn exhausted(&self, wanted: Bytes) -> Error {
        Error::OutOfMemory { device: self.id, wanted, available: self.room() }
    }

    pub fn require(&self, wanted: Bytes) -> Result<()> {
        if wanted <= self.room() { Ok(()) } else { Err(self.exhausted(wanted)) }
    }

    pub fn begin_capture(&self) {
        *self.captures.lock() += 1;
    }

    pub fn end_capture(&self) {
        let mut captures = self.captures.lock();
        *captures = captures.saturating_sub(1);
    }

    /// Whether a capture may be under way. This never waits, so a busy gate counts as one.
    pub fn may_be_capturing(&self) -> bool {
        self.captures.try_lock().is_none_or(|captures| *captures > 0)
    }

    /// Waits for all queued work. No capture can begin meanwhile.
    pub fn synchronize(&self) -> Result<()> {
        let gates = self.gates.lock().clone();
        let held: Vec<_> = gates.iter().map(|(&id, captures)| (id, captures.lock())).collect();
        match held.iter().find(|(_, captures)| **captures > 0) {
            Some(&(id, _)) => Err(Error::Capturing(id)),
            None => self.backend.synchronize(),
        }
    }

    pub fn add_peer(&self, peer: &Self) {
        self.gates.lock().insert(peer.id, peer.captures.clone());
    }
}

/// Waits for each of `devices` once.
pub(crate) fn synchronize_all<'a>(devices: impl Iterator<Item = &'a Arc<Device>>) -> Result<()> {
    distinct(devices).into_iter().try_for_each(|device| device.synchronize())
}

pub(crate) fn distinct<'a>(devices: impl Iterator<Item = &'a Arc<Device>>) -> Vec<&'a Arc<Device>> {
    let mut devices: Vec<_> = devices.collect();
    devices.sort_by_key(|device| device.id);
    devices.dedup_by_key(|device| device.id);
    devices
}
