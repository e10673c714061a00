//! The core's public face.

mod access;
mod blocks;
mod hooks;
mod overlap;
mod pressure;
mod queries;
mod reads;
mod room;
mod switching;
mod tags;

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use parking_lot::{Mutex, RwLock};
use rustc_hash::FxHashSet;

pub use self::access::{Closed, Hold};
pub use self::blocks::{Freed, Route};
pub use self::hooks::Host;
pub(crate) use self::hooks::{Change, Sharer, Tracer, Yielder};
pub use self::room::Shortage;
pub(crate) use self::switching::heaps_of;
pub use self::switching::{Side, Switch};
use crate::base::error::{Error, Result};
use crate::base::settings::Settings;
use crate::base::stats::Counters;
use crate::base::system::background;
use crate::base::system::headroom::HostRam;
use crate::base::units::{Address, Bytes};
use crate::checkpoint;
use crate::driver::{self, Backend, Device, DeviceId, Ledger};
use crate::heap::{Account, Heap, Heaps};
use crate::runtime::tag::Tag;
use crate::runtime::turns::Turns;
use crate::store::ScratchFiles;
use crate::transfer::{RamGauge, Readers};

type Opener = Box<dyn Fn(DeviceId) -> Result<Arc<dyn Backend>> + Send + Sync>;

/// Tags, their heaps and the devices beneath them. A process needs one.
pub struct Core {
    open: Opener,
    /// The CPU, then each CUDA device.
    devices: Box<[OnceLock<Arc<Device>>]>,
    tags: RwLock<BTreeMap<Arc<str>, Arc<Tag>>>,
    /// For memory that is shared out like any other, but that no pause takes.
    untagged: Arc<Tag>,
    counters: Counters,
    pub(crate) heaps: Arc<Heaps>,
    files: Arc<ScratchFiles>,
    pub(crate) checkpoints: checkpoint::Files,
    readers: Readers,
    turns: Arc<Turns>,
    settings: Mutex<Settings>,
    host: OnceLock<Box<dyn Host>>,
    pub(crate) sharer: OnceLock<Weak<dyn Sharer>>,
    pub(crate) tracer: OnceLock<Arc<dyn Tracer>>,
    pub(crate) yielders: Mutex<Vec<Weak<dyn Yielder>>>,
    /// Each resume that is under way has a clone.
    arrivals: Arc<()>,
    ram_gauge: Mutex<RamGauge>,
    is_watching_pressure: AtomicBool,
    guards: AtomicUsize,
    is_shut_down: AtomicBool,
}

impl Default for Core {
    fn default() -> Self {
        Self::with_backends(driver::open)
    }
}

impl Core {
    /// A core that gets each device's back end from `open`, when it first needs it.
    pub fn with_backends(
        open: impl Fn(DeviceId) -> Result<Arc<dyn Backend>> + Send + Sync + 'static,
    ) -> Self {
        let counters = Counters::overall();
        Self {
            untagged: Arc::new(Tag::new("", &counters)),
            counters,
            open: Box::new(open),
            devices: (0..=256).map(|_| OnceLock::new()).collect(),
            tags: RwLock::default(),
            heaps: Arc::default(),
            files: Arc::default(),
            checkpoints: checkpoint::Files::default(),
            readers: Readers::default(),
            turns: Arc::default(),
            settings: Mutex::default(),
            host: OnceLock::new(),
            sharer: OnceLock::new(),
            tracer: OnceLock::new(),
            yielders: Mutex::default(),
            arrivals: Arc::default(),
            ram_gauge: Mutex::new(Arc::new(HostRam::read)),
            is_watching_pressure: AtomicBool::new(false),
            guards: AtomicUsize::new(0),
            is_shut_down: AtomicBool::new(false),
        }
    }

    /// Changes the settings, for switches that begin from now on.
    pub fn configure(&self, change: impl FnOnce(&mut Settings)) {
        change(&mut self.settings.lock());
    }

    pub(crate) fn settings(&self) -> Settings {
        self.settings.lock().clone()
    }

    /// From now on, whether each new or resumed block on a GPU lies in one physical allocation.
    pub fn set_whole_blocks(&self, is_on: bool) {
        self.heaps.whole_blocks.store(is_on, Relaxed);
    }

    /// Has allocations, but not resumes, run out rather than leave a GPU less than `margin` free.
    pub fn set_margin(&self, margin: Bytes) {
        self.heaps.margin.store(margin.0, Relaxed);
    }

    /// Sets the framework whose tensors the core serves. Only the first call counts.
    pub fn set_host(&self, host: impl Host + 'static) {
        let _ = self.host.set(Box::new(host));
    }

    fn host(&self) -> &dyn Host {
        self.host.get().map_or(&(), AsRef::as_ref)
    }

    /// Comes before work that the host has not asked for.
    pub(crate) fn prelude(&self) -> Result<()> {
        self.require_running().map(|()| self.host().settle())
    }

    /// Takes back the memory that other processes no longer need.
    fn catch_up(&self) {
        self.sharer.get().and_then(Weak::upgrade).inspect(|sharer| sharer.catch_up());
    }

    fn tracer(&self) -> Option<&dyn Tracer> {
        self.tracer.get().map(AsRef::as_ref).filter(|tracer| tracer.is_on())
    }

    pub(crate) fn trace(&self, change: Change, account: &Account) {
        self.tracer().inspect(|tracer| tracer.record(change, account));
    }

    /// Stops the core's own threads from starting work, and waits for the work that is under way.
    pub fn shut_down(&self) {
        self.is_shut_down.store(true, Relaxed);
        self.turns.wait_until_empty();
        background::wait(Duration::from_secs(2));
    }

    pub(crate) fn require_running(&self) -> Result<()> {
        if self.is_shut_down.load(Relaxed) {
            return Err(Error::InvalidState("the process is exiting".into()));
        }
        Ok(())
    }

    /// While any guard is up, discarded bytes come back as 0xFF.
    pub fn raise_guard(&self) {
        self.guards.fetch_add(1, Relaxed);
    }

    /// Undoes one [`Self::raise_guard`].
    pub fn lower_guard(&self) {
        let _ = self.guards.fetch_update(Relaxed, Relaxed, |guards| guards.checked_sub(1));
    }

    /// Waits for any pause on `device`. Until [`Self::end_capture`], it then refuses whatever would
    /// invalidate a graph capture there.
    pub fn begin_capture(&self, device: DeviceId) -> Result<()> {
        self.device(device).map(|device| device.captures.begin())
    }

    /// Undoes one [`Self::begin_capture`].
    pub fn end_capture(&self, device: DeviceId) {
        self.opened(device).inspect(|device| device.captures.end());
    }

    /// Lets `peer` reach all memory on `device`, from now on.
    pub fn share(&self, device: DeviceId, peer: DeviceId) -> Result<()> {
        self.device(device)?.add_peer(self.device(peer)?);
        let backend = &self.device(device)?.backend;
        // This first call covers the extents that appear while we go through the others.
        backend.share(peer, &[])?;
        if let Some(sharer) = self.sharer.get().and_then(Weak::upgrade) {
            sharer.share(self.device(device)?, peer)?;
        }
        self.heaps_on(device).iter().try_for_each(|heap| {
            let _no_switch = heap.check_out();
            backend.share(peer, &heap.lock().mapped_spans())
        })
    }

    /// Lets `visit` read or change a device's ledger. It must not call the core.
    pub fn ledger<T>(&self, device: DeviceId, visit: impl FnOnce(&mut Ledger) -> T) -> Result<T> {
        Ok(visit(&mut self.device(device)?.ledger.lock()))
    }

    pub(crate) fn heap_at(&self, address: Address) -> Option<Arc<Heap>> {
        self.heaps.directory.heap_at(address)
    }

    fn slot(&self, id: DeviceId) -> &OnceLock<Arc<Device>> {
        match id {
            DeviceId::Cpu => &self.devices[0],
            DeviceId::Cuda(index) => &self.devices[1 + usize::from(index)],
        }
    }

    fn opened(&self, id: DeviceId) -> Option<&Arc<Device>> {
        self.slot(id).get()
    }

    pub(crate) fn device(&self, id: DeviceId) -> Result<&Arc<Device>> {
        if let Some(device) = self.opened(id) {
            return Ok(device);
        }
        let backend = (self.open)(id)?;
        Ok(self.slot(id).get_or_init(|| Arc::new(Device::new(id, backend))))
    }

    fn select(&self, side: Side<'_>) -> Result<Vec<Arc<Tag>>> {
        if let Side::Named(names) = side { self.find(names) } else { Ok(self.all_tags()) }
    }

    /// The named tags in their order, without repeats.
    pub(crate) fn find(&self, names: &[&str]) -> Result<Vec<Arc<Tag>>> {
        let mut seen = FxHashSet::default();
        let tags = self.tags.read();
        let find = |name: &str| {
            let unknown = || Error::unknown_tag(name, tags.keys().map(AsRef::as_ref));
            tags.get(name).cloned().ok_or_else(unknown)
        };
        names.iter().copied().filter(|&name| seen.insert(name)).map(find).collect()
    }

    pub(crate) fn all_tags(&self) -> Vec<Arc<Tag>> {
        self.tags.read().values().cloned().collect()
    }

    fn heaps_on(&self, device: DeviceId) -> Vec<Arc<Heap>> {
        let all =
            self.all_tags().into_iter().chain([self.untagged.clone()]).flat_map(|tag| tag.heaps());
        all.filter(|heap| heap.device.id == device).collect()
    }
}
