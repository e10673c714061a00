//! One device as the rest of the core sees it: a back end, its accounts and its owned resources.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::capture::CaptureGate;
use super::{Backend, DeviceId, Lane, Ledger, NoCapture, OwnedStream, Pinned, Traits};
use crate::base::error::{Error, MISUSE, Result};
use crate::base::units::Bytes;

pub(crate) struct Device {
    pub id: DeviceId,
    pub backend: Arc<dyn Backend>,
    pub traits: Traits,
    pub ledger: Mutex<Ledger>,
    pub captures: Arc<CaptureGate>,
    /// The lanes that no transfer is using.
    pub idle_lanes: Mutex<Vec<Lane>>,
    /// The host memory that the last survey used, unless another survey has taken it.
    pub idle_survey_buffer: Mutex<Option<Pinned>>,
    /// Each resume holds a clone of this while it copies to the device.
    pub resumes: Arc<()>,
    /// The capture gates of the devices that can reach this device's memory.
    peers: Mutex<BTreeMap<DeviceId, Arc<CaptureGate>>>,
    /// When the driver should have wiped the memory that has been released.
    wiped_at: Mutex<Instant>,
    has_kernels: OnceLock<bool>,
    idle_stream: OnceLock<OwnedStream>,
}

impl Device {
    pub fn new(id: DeviceId, backend: Arc<dyn Backend>) -> Self {
        Self {
            id,
            traits: backend.traits(),
            backend,
            ledger: Mutex::default(),
            captures: Arc::default(),
            idle_lanes: Mutex::default(),
            idle_survey_buffer: Mutex::default(),
            resumes: Arc::default(),
            peers: Mutex::default(),
            wiped_at: Instant::now().into(),
            has_kernels: OnceLock::new(),
            idle_stream: OnceLock::new(),
        }
    }

    /// Loads the kernels, the first time.
    pub fn has_kernels(&self) -> bool {
        *self.has_kernels.get_or_init(|| {
            let warn = |error: &Error| {
                let cause = if let Error::NoDriver(lack) = error { lack } else { &error.to_string() };
                tracing::warn!(target: MISUSE, "{} will copy backups whole, which is slower: {cause}", self.id);
            };
            self.backend.load_kernels().inspect_err(warn).is_ok()
        })
    }

    /// For how much longer copies to the device would wait for the wiping of released memory.
    pub fn wipe_left(&self) -> Duration {
        self.wiped_at.lock().saturating_duration_since(Instant::now())
    }

    pub(super) fn expect_wipe(&self, len: Bytes) {
        let mut wiped_at = self.wiped_at.lock();
        let mibs = (len.0 / Bytes::mib(1).0) as u32;
        *wiped_at = Instant::now().max(*wiped_at) + self.traits.wipe_per_gib * mibs / 1024;
    }

    /// A stream that runs nothing, to own blocks that any stream may use.
    pub fn idle_stream(&self) -> Result<&OwnedStream> {
        match self.idle_stream.get() {
            Some(stream) => Ok(stream),
            None => OwnedStream::new(&self.backend)
                .map(|stream| self.idle_stream.get_or_init(|| stream)),
        }
    }

    /// The device whose streams can copy between this device and `other`.
    pub fn engine_with<'a>(self: &'a Arc<Self>, other: &'a Arc<Self>) -> &'a Arc<Self> {
        if self.traits.is_host { other } else { self }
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

    /// Waits for all queued work on this device and its peers. It fails during a graph capture.
    pub fn synchronize(self: &Arc<Self>) -> Result<()> {
        NoCapture::default().synchronize([self.clone()])
    }

    pub fn add_peer(&self, peer: &Self) {
        self.peers.lock().insert(peer.id, peer.captures.clone());
    }

    /// The gates of all the devices that a wait for this device also waits for.
    pub(super) fn gates(&self) -> BTreeMap<DeviceId, Arc<CaptureGate>> {
        let mut gates = self.peers.lock().clone();
        gates.insert(self.id, self.captures.clone());
        gates
    }
}

pub(crate) fn distinct<'a>(devices: impl Iterator<Item = &'a Arc<Device>>) -> Vec<&'a Arc<Device>> {
    let mut devices: Vec<_> = devices.collect();
    devices.sort_by_key(|device| device.id);
    devices.dedup_by_key(|device| device.id);
    devices
}
