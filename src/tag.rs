//! A name, and the heaps that pause and resume under it.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};

use parking_lot::{Mutex, MutexGuard, RwLock};

use crate::device::Device;
use crate::error::{Error, Result};
use crate::heap::{Heap, Kind};
use crate::policy::BackupKind;
use crate::stats::Counters;
use crate::transfer;
use crate::units::Bytes;

pub(crate) struct Tag {
    pub name: Arc<str>,
    pub counters: Counters,
    /// The most live bytes, or `usize::MAX`.
    limit: AtomicUsize,
    /// Held from the check against the limit until the block is counted.
    admission: Mutex<()>,
    heaps: RwLock<Vec<Arc<Heap>>>,
    is_paused: AtomicBool,
    /// A count, or `LEAVING`.
    leases: AtomicUsize,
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
pub(crate) struct Leaving<'a>(&'a Tag);

impl Drop for Leaving<'_> {
    fn drop(&mut self) {
        self.0.leases.store(0, Release);
    }
}

impl Tag {
    pub fn new(name: &str, overall: &Counters) -> Self {
        Self {
            name: name.into(),
            counters: Counters::within(overall),
            limit: AtomicUsize::new(usize::MAX),
            admission: Mutex::default(),
            heaps: RwLock::default(),
            is_paused: AtomicBool::new(false),
            leases: AtomicUsize::new(0),
        }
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
        let live = self.counters.read().usage.live;
        if live + len <= limit {
            Ok(Some(admission))
        } else {
            Err(Error::OverLimit { live, limit })
        }
    }

    /// Whether it was last paused rather than resumed. Blocks placed since are resident.
    pub fn is_paused(&self) -> bool {
        self.is_paused.load(Acquire)
    }

    pub fn set_paused(&self, is_paused: bool) {
        if is_paused && !self.is_paused() {
            self.counters.count_pause();
        }
        self.is_paused.store(is_paused, Release);
    }

    /// `None` if it is paused, or about to be.
    pub fn lease(self: &Arc<Self>) -> Option<Leased> {
        let one_more = |count| (count != LEAVING).then(|| count + 1);
        self.leases.fetch_update(Acquire, Relaxed, one_more).ok()?;
        Some(Leased(self.clone())).filter(|_| !self.is_paused())
    }

    pub fn is_leased(&self) -> bool {
        !matches!(self.leases.load(Relaxed), 0 | LEAVING)
    }

    /// For the switch whose turn it is.
    pub fn leave(&self) -> Result<Leaving<'_>> {
        match self.leases.compare_exchange(0, LEAVING, Acquire, Relaxed) {
            Ok(_) => Ok(Leaving(self)),
            Err(_) => Err(Error::Leased(self.name.to_string())),
        }
    }

    pub fn heaps(&self) -> Vec<Arc<Heap>> {
        self.heaps.read().iter().filter(|heap| !heap.is_retired()).cloned().collect()
    }

    /// Gives back the memory that no block touches.
    pub fn trim(&self) -> Result<()> {
        self.heaps().iter().try_for_each(|heap| heap.lock().trim())
    }

    /// A heap of this kind that was resident a moment ago.
    pub fn open_heap(&self, device: &Arc<Device>, kind: Kind) -> Arc<Heap> {
        let find = |heaps: &[Arc<Heap>]| {
            let mut alike = heaps.iter().filter(|h| h.kind == kind && h.device.id == device.id);
            alike.find(|heap| !heap.is_paused() && !heap.is_retired()).cloned()
        };
        if let Some(heap) = find(&self.heaps.read()) {
            return heap;
        }
        if kind.policy.backup != BackupKind::None {
            transfer::prepare(device);
        }
        let mut heaps = self.heaps.write();
        heaps.retain(|heap| !heap.is_retired());
        find(&heaps).unwrap_or_else(|| {
            let heap =
                Arc::new(Heap::new(self.name.clone(), self.counters.clone(), device.clone(), kind));
            heaps.push(heap.clone());
            heap
        })
    }
}
