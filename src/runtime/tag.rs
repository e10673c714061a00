//! A name, and the heaps that pause and resume under it.

use std::any::Any;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicUsize};
use std::sync::{Arc, Weak};
use std::thread::{self, ThreadId};

use parking_lot::{Condvar, Mutex, MutexGuard, RwLock};

use crate::base::error::{Error, Result};
use crate::base::policy::Policy;
use crate::base::settings;
use crate::base::stats::{Counters, Stats};
use crate::base::units::Bytes;
use crate::base::watch::Watchers;
use crate::driver::Device;
use crate::heap::{Account, Heap, Heaps, Kind};
use crate::transfer;

/// A client that decides when tags are resident.
pub(crate) trait Manager: Any + Send + Sync {
    fn manages(&self, tag: &str) -> bool;
}

pub(crate) struct Tag {
    pub name: Arc<str>,
    pub account: Arc<Account>,
    /// The most live bytes, or `usize::MAX`.
    limit: AtomicUsize,
    /// Held from the check against the limit until the block is counted.
    admission: Mutex<()>,
    heaps: RwLock<Vec<Arc<Heap>>>,
    /// The last policy with a backup that a region of this tag has had, or else the one that discards.
    pub policy: Mutex<Option<Policy>>,
    /// The residency that was last told of this tag.
    pub manager: Mutex<Option<Weak<dyn Manager>>>,
    /// Why the last resume failed, if it did.
    pub failed_resume: Mutex<Option<Arc<Error>>>,
    is_paused: AtomicBool,
    is_removed: AtomicBool,
    /// A count, or `LEAVING`.
    leases: AtomicUsize,
    regions: Mutex<Regions>,
    eviction_ended: Condvar,
    /// A bit for each [`Mistake`] that has been reported.
    reported: AtomicU8,
}

/// A misuse that is reported once for each tag.
#[derive(Clone, Copy)]
pub(crate) enum Mistake {
    RetainedNothing,
    CpuBackupInRam,
    PausedUnused,
}

/// A thread in a region may be writing to new tensors, so regions and evictions exclude each other.
#[derive(Default)]
struct Regions {
    /// The thread of each region that is open.
    threads: Vec<ThreadId>,
    evictions: usize,
}

/// Keeps residencies from evicting a tag.
pub(crate) struct OpenRegion(Arc<Tag>, ThreadId);

impl Drop for OpenRegion {
    fn drop(&mut self) {
        let mut regions = self.0.regions.lock();
        let index = regions.threads.iter().rposition(|&thread| thread == self.1);
        index.map(|index| regions.threads.swap_remove(index));
        drop(regions);
        self.0.account.watchers.notify(&self.0.name);
    }
}

/// Makes new regions of a tag wait.
pub(crate) struct Eviction(Arc<Tag>);

impl Drop for Eviction {
    fn drop(&mut self) {
        self.0.regions.lock().evictions -= 1;
        self.0.eviction_ended.notify_all();
    }
}

/// A pause is under way, so there is no lease and there can be none.
const LEAVING: usize = usize::MAX;

/// Keeps a tag resident.
pub(crate) struct Leased(Arc<Tag>);

impl Drop for Leased {
    fn drop(&mut self) {
        self.0.leases.fetch_sub(1, Release);
    }
}

/// Keeps a tag from being leased.
pub(crate) struct Leaving(Arc<Tag>);

impl Drop for Leaving {
    fn drop(&mut self) {
        self.0.leases.store(0, Release);
        self.0.account.watchers.notify(&self.0.name);
    }
}

impl Tag {
    pub fn new(name: &str, overall: &Counters) -> Self {
        let (name, counters) = (Arc::<str>::from(name), Counters::within(overall));
        Self {
            account: Arc::new(Account {
                name: name.clone(),
                counters,
                watchers: Watchers::default(),
                closings: AtomicUsize::new(0),
            }),
            name,
            limit: AtomicUsize::new(usize::MAX),
            admission: Mutex::default(),
            heaps: RwLock::default(),
            policy: Mutex::default(),
            manager: Mutex::default(),
            failed_resume: Mutex::default(),
            is_paused: AtomicBool::new(false),
            is_removed: AtomicBool::new(false),
            leases: AtomicUsize::new(0),
            regions: Mutex::default(),
            eviction_ended: Condvar::new(),
            reported: AtomicU8::new(0),
        }
    }

    pub fn stats(&self) -> Stats {
        self.account.counters.read()
    }

    /// True only at the first call for each kind of mistake.
    pub fn is_new(&self, mistake: Mistake) -> bool {
        let bit = 1 << mistake as u8;
        self.reported.fetch_or(bit, Relaxed) & bit == 0
    }

    pub fn set_limit(&self, limit: Option<Bytes>) {
        self.limit.store(limit.unwrap_or(Bytes::MAX).0, Relaxed);
    }

    /// Checks that `len` more bytes are within the limit, for as long as the result is held.
    pub fn admit(&self, len: Bytes) -> Result<Option<MutexGuard<'_, ()>>> {
        let limit = Bytes(self.limit.load(Relaxed));
        if limit == Bytes::MAX {
            return Ok(None);
        }
        let admission = self.admission.lock();
        let live = self.stats().usage.live;
        if live + len <= limit {
            Ok(Some(admission))
        } else {
            Err(Error::OverLimit { live, limit })
        }
    }

    /// Whether the tag's last switch was a pause. Blocks that were allocated since are resident.
    pub fn is_paused(&self) -> bool {
        self.is_paused.load(Acquire)
    }

    pub fn set_paused(&self, is_paused: bool) {
        if is_paused && !self.is_paused() {
            self.account.counters.count_pause();
        }
        self.is_paused.store(is_paused, Release);
    }

    /// Keeps the tag from being paused, unless a pause is under way. The tag may be paused already.
    pub fn lease(self: &Arc<Self>) -> Option<Leased> {
        let one_more = |count| (count != LEAVING).then(|| count + 1);
        self.leases.fetch_update(Acquire, Relaxed, one_more).ok()?;
        Some(Leased(self.clone())).filter(|_| !self.is_removed())
    }

    pub fn is_leased(&self) -> bool {
        !matches!(self.leases.load(Relaxed), 0 | LEAVING)
    }

    pub fn is_leaving(&self) -> bool {
        self.leases.load(Acquire) == LEAVING
    }

    /// Blocks new leases during a pause, and fails if the tag is leased. The caller has the tag's turn.
    pub fn leave(self: &Arc<Self>) -> Result<Leaving> {
        match self.leases.compare_exchange(0, LEAVING, Acquire, Relaxed) {
            Ok(_) => Ok(Leaving(self.clone())),
            Err(_) => Err(Error::Leased(self.name.to_string())),
        }
    }

    /// Waits for any eviction that is under way.
    pub fn open_region(self: &Arc<Self>) -> OpenRegion {
        let (mut regions, thread) = (self.regions.lock(), thread::current().id());
        self.eviction_ended.wait_while(&mut regions, |regions| regions.evictions > 0);
        regions.threads.push(thread);
        OpenRegion(self.clone(), thread)
    }

    pub fn has_regions(&self) -> bool {
        !self.regions.lock().threads.is_empty()
    }

    pub fn has_region_of(&self, thread: ThreadId) -> bool {
        self.regions.lock().threads.contains(&thread)
    }

    /// `None` if the tag has an open region.
    pub fn begin_eviction(self: &Arc<Self>) -> Option<Eviction> {
        self.regions.lock().evictions += 1;
        Some(Eviction(self.clone())).filter(|_| !self.has_regions())
    }

    pub fn current_manager(&self) -> Option<Arc<dyn Manager>> {
        let last = self.manager.lock().clone()?;
        last.upgrade().filter(|manager| manager.manages(&self.name))
    }

    pub fn is_removed(&self) -> bool {
        self.is_removed.load(Acquire)
    }

    /// Gives everything back, and takes no more blocks. The caller holds the tag's turn.
    pub fn remove(self: &Arc<Self>) -> Result<()> {
        let _leaving = self.leave()?;
        if self.has_regions() {
            return Err(Error::RegionOpen(self.name.to_string()));
        }
        if let live @ Bytes(1..) = self.stats().usage.live {
            return Err(Error::NotEmpty(live));
        }
        self.trim()?;
        let mut heaps = self.heaps.write();
        heaps.retain(|heap| !heap.lock().close());
        if !heaps.is_empty() {
            return Err(Error::InvalidState(
                "another thread or process is using its memory".into(),
            ));
        }
        self.is_removed.store(true, Release);
        self.account.watchers.notify(&self.name);
        Ok(())
    }

    /// The heaps that hold anything.
    pub fn heaps(&self) -> Vec<Arc<Heap>> {
        self.heaps.read().iter().filter(|heap| heap.footprint().is_in_use).cloned().collect()
    }

    /// Whether a pause could lose contents.
    pub fn is_perishable(&self) -> bool {
        self.heaps().iter().any(|heap| heap.footprint().is_perishable)
    }

    /// Gives back the memory that no block touches.
    pub fn trim(&self) -> Result<()> {
        self.heaps().iter().try_for_each(|heap| heap.check_out().trim())
    }

    /// The heap of this kind, or `None` if the tag has been removed.
    pub fn open_heap(
        &self,
        device: &Arc<Device>,
        kind: Kind,
        all: &Arc<Heaps>,
    ) -> Option<Arc<Heap>> {
        let find = |heaps: &[Arc<Heap>]| {
            heaps.iter().find(|heap| heap.kind == kind && heap.device.id == device.id).cloned()
        };
        if let Some(heap) = find(&self.heaps.read()) {
            return Some(heap);
        }
        if !kind.discards() {
            transfer::prepare(device);
        }
        if !device.traits.is_host && !self.name.is_empty() {
            settings::stop_nccl_registration();
        }
        let mut heaps = self.heaps.write();
        (!self.is_removed()).then(|| {
            find(&heaps).unwrap_or_else(|| {
                let heap = Heap::new(self.account.clone(), all.clone(), device.clone(), kind);
                heaps.push(heap.clone());
                heap
            })
        })
    }
}
