//! Heaps. A heap has the blocks of one tag that share a device, a policy and a size class.
//!
//! It joins an address allocator to a page table, in a [`HeapState`] behind a lock that is only ever
//! held briefly. Work that copies or waits takes a [`Checkout`] instead, which excludes only other
//! such work. So allocating, freeing and queries go on during a switch.

mod backing;
mod checkout;
mod departing;
mod exports;
mod footprint;
mod growth;
mod incoming;
mod inspect;
mod invariants;
mod loading;
mod notes;
mod order;
mod outgoing;
mod overwrite;
mod paused;
mod placement;
mod state;
mod stream_uses;
mod views;

use std::collections::BTreeMap;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use parking_lot::{Condvar, Mutex, MutexGuard};

pub(crate) use self::backing::{External, ExternalStore, Refill};
pub(crate) use self::checkout::Checkout;
use self::departing::Departing;
pub(crate) use self::exports::{Piece, Secret};
use self::footprint::{Footprint, SharedFootprint};
pub(crate) use self::incoming::Incoming;
pub use self::inspect::{Contents, Segment};
pub use self::outgoing::Amount;
pub(crate) use self::outgoing::{EarlyRelease, Outgoing};
pub(crate) use self::overwrite::overwrite;
pub(crate) use self::state::HeapState;
use crate::alloc::Size;
use crate::base::error::{Error, Result};
use crate::base::policy::Policy;
use crate::base::stats::{Counters, Usage};
use crate::base::units::{Address, Bytes};
use crate::base::watch::Watchers;
use crate::driver::{Class, Device, DeviceId, Stream};
use crate::pages::directory::Directory;
use crate::transfer::Options;

/// What the blocks of one heap have in common, besides their tag and device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Kind {
    pub policy: Policy,
    pub class: Class,
}

impl Kind {
    pub fn discards(self) -> bool {
        self.policy.discards()
    }

    /// Whether the contents of paused blocks are records in a store.
    pub fn has_records(self) -> bool {
        self.backing().has_records()
    }

    /// Whether kernels may use the blocks while they are paused.
    pub fn stays_mapped(self) -> bool {
        self.backing().stays_mapped()
    }
}

/// What a tag shares with its heaps.
pub(crate) struct Account {
    pub name: Arc<str>,
    /// Each heap updates these when it is unlocked.
    pub counters: Counters,
    pub watchers: Watchers,
    /// How many pauses have been begun, and have yet to say which blocks they take.
    pub closings: AtomicUsize,
}

/// What all the heaps of a core share.
pub(crate) struct Heaps {
    pub directory: Arc<Directory<Heap>>,
    /// The bytes that an allocation must leave free on a GPU.
    pub margin: AtomicUsize,
    /// Each block on a GPU lies within one extent, as RDMA registration needs.
    pub whole_blocks: AtomicBool,
    /// The heaps that have enough idle memory to give some to another heap, oldest first.
    donors: Mutex<BTreeMap<usize, Weak<Heap>>>,
    next_number: AtomicUsize,
}

impl Default for Heaps {
    fn default() -> Self {
        let (margin, whole_blocks, donors, next_number) = Default::default();
        Self { directory: Directory::new(), margin, whole_blocks, donors, next_number }
    }
}

impl Heaps {
    fn donors_on(&self, device: DeviceId) -> Vec<Arc<Heap>> {
        let heaps: Vec<_> = self.donors.lock().values().filter_map(Weak::upgrade).collect();
        heaps.into_iter().filter(|heap| heap.device.id == device).collect()
    }
}

/// What one attempt at an allocation may do.
#[derive(Clone, Copy)]
struct HeapContext<'a> {
    heap: &'a Heap,
    stream: Stream,
    /// The attempt may fail with [`Error::StreamBusy`], so that its caller waits for the stream.
    may_wait: bool,
    /// The heap is replacing its own memory, so it ignores other heaps and the margin.
    is_replacing: bool,
}

pub(crate) struct Heap {
    pub account: Arc<Account>,
    pub device: Arc<Device>,
    pub kind: Kind,
    all: Arc<Heaps>,
    number: usize,
    this: Weak<Self>,
    footprint: SharedFootprint,
    is_donor: AtomicBool,
    /// The state, and its usage when the counters were last updated.
    state: Mutex<(HeapState, Usage)>,
    checked_in: Condvar,
    departing: Departing,
}

impl Heap {
    pub fn new(
        account: Arc<Account>,
        all: Arc<Heaps>,
        device: Arc<Device>,
        kind: Kind,
    ) -> Arc<Self> {
        Arc::new_cyclic(|this| Self {
            account,
            state: Mutex::new((HeapState::new(device.clone(), kind), Usage::default())),
            device,
            kind,
            number: all.next_number.fetch_add(1, Relaxed),
            all,
            this: this.clone(),
            footprint: SharedFootprint::default(),
            is_donor: AtomicBool::new(false),
            checked_in: Condvar::new(),
            departing: Departing::default(),
        })
    }

    pub fn tag(&self) -> &Arc<str> {
        &self.account.name
    }

    /// Whether no block may span two extents.
    fn has_whole_blocks(&self) -> bool {
        self.all.whole_blocks.load(Relaxed) && self.device.traits.heap.has_handles
    }

    pub fn footprint(&self) -> Footprint {
        self.footprint.load()
    }

    pub fn lock(&self) -> Locked<'_> {
        Locked { heap: self, guard: self.state.lock() }
    }

    fn try_lock(&self) -> Option<Locked<'_>> {
        self.state.try_lock().map(|guard| Locked { heap: self, guard })
    }

    /// Places a resident block, and returns it with the heap still locked. It returns `None` if the
    /// heap has been closed.
    pub fn allocate(
        self: &Arc<Self>,
        stream: Stream,
        len: Bytes,
        options: impl FnOnce() -> Result<Options>,
    ) -> Result<Option<(Address, Locked<'_>)>> {
        // During a resume the stream may be waiting for a copy, and an allocation must not.
        let mut may_wait = Arc::strong_count(&self.device.resumes) == 1;
        let mut state = self.lock();
        if may_wait && !self.has_whole_blocks() && state.hole_for(stream, len).is_some() {
            drop(state);
            // If reopening the page fails, the heap grows instead.
            let reopened = self
                .try_check_out()
                .map(|mut checkout| checkout.reopen_hole(stream, len, &options()?));
            reopened
                .and_then(Result::err)
                .inspect(|error| tracing::info!("a paused page is not reused: {error}"));
            state = self.lock();
        }
        while !state.is_closed {
            match state
                .allocate(len, HeapContext { heap: self, stream, may_wait, is_replacing: false })
            {
                Err(Error::StreamBusy) => may_wait = false,
                placed => return placed.map(|start| Some((start, state))),
            }
            MutexGuard::unlocked(&mut state.guard, || self.device.backend.finish(stream))?;
        }
        Ok(None)
    }

    /// Frees the block at `start`, if there is one. `freed` is called before the heap is unlocked.
    pub fn free(
        self: &Arc<Self>,
        start: Address,
        freed: impl FnOnce(&mut Locked<'_>),
    ) -> Option<Size> {
        let mut state = self.lock();
        let size = state.free(start)?;
        freed(&mut state);
        if state.has_backup_to_free() {
            drop(state);
            // A check-in frees the unused backup. If another thread has the checkout, that
            // thread's check-in frees the backup.
            drop(self.try_check_out());
        }
        Some(size)
    }

    fn set_donor(&self, is_donor: bool) {
        if self.is_donor.load(Relaxed) != is_donor {
            self.is_donor.store(is_donor, Relaxed);
            let mut donors = self.all.donors.lock();
            if is_donor {
                donors.insert(self.number, self.this.clone());
            } else {
                donors.remove(&self.number);
            }
        }
    }
}

/// A heap's state. Unlocking publishes its figures, which can then be read with no lock.
pub(crate) struct Locked<'a> {
    heap: &'a Heap,
    guard: MutexGuard<'a, (HeapState, Usage)>,
}

impl Locked<'_> {
    pub fn publish(&mut self) {
        let (state, published) = &mut *self.guard;
        let usage = state.usage();
        let before = std::mem::replace(published, usage);
        self.heap.account.counters.update(before, usage, std::mem::take(&mut state.activity));
        self.heap.footprint.store(state.footprint(usage));
        self.heap.set_donor(state.can_donate());
        if (before.resident, before.host) != (usage.resident, usage.host) {
            self.heap.account.watchers.notify(self.heap.tag());
        }
    }
}

impl Deref for Locked<'_> {
    type Target = HeapState;
    fn deref(&self) -> &HeapState {
        &self.guard.0
    }
}

impl DerefMut for Locked<'_> {
    fn deref_mut(&mut self) -> &mut HeapState {
        &mut self.guard.0
    }
}

impl Drop for Locked<'_> {
    fn drop(&mut self) {
        self.publish();
    }
}
