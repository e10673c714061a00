//! Heaps: the blocks of one tag that share a device, a policy and a size class.
//!
//! A heap is wholly resident or wholly paused. A tag that is asked for a block while it is paused
//! opens another heap.

mod arena;
mod exports;
mod extents;
mod footprint;
mod free_list;
mod growth;
mod inspect;
mod layout;
mod loans;
mod migrate;
mod placement;
mod residence;
mod stitches;

use std::collections::BTreeMap;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use parking_lot::{Mutex, MutexGuard};

pub(crate) use self::arena::{Arena, State};
pub(crate) use self::exports::{Hold, Piece, Secret};
pub(crate) use self::footprint::Footprint;
use self::footprint::SharedFootprint;
pub use self::inspect::Segment;
pub use self::layout::Size;
use crate::backend::DeviceId;
use crate::device::{Class, Device};
use crate::directory::Territory;
use crate::error::Result;
use crate::policy::Policy;
use crate::stats::{Counters, Usage};
use crate::units::Bytes;
use crate::watch::Watchers;

/// What the blocks of one heap have in common, besides their tag and device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Kind {
    pub policy: Policy,
    pub class: Class,
}

/// What a heap that must grow can draw on.
#[derive(Clone, Copy)]
pub(crate) struct Surroundings<'a> {
    /// Reserves at least so many addresses.
    pub claim: &'a dyn Fn(Bytes) -> Result<Territory>,
    /// The device's heaps that may have memory to spare.
    pub neighbours: &'a dyn Fn() -> Vec<Arc<Heap>>,
    /// What must stay free on the device.
    pub margin: Bytes,
}

/// What a tag shares with its heaps.
pub(crate) struct Account {
    pub name: Arc<str>,
    /// Each heap updates these when it is unlocked, so that no query waits for a switch.
    pub counters: Counters,
    pub watchers: Watchers,
}

/// The heaps that have enough idle memory to give some to another, by age.
#[derive(Default)]
pub(crate) struct Donors {
    heaps: Mutex<BTreeMap<usize, Weak<Heap>>>,
    next_number: AtomicUsize,
}

impl Donors {
    pub fn on(&self, device: DeviceId) -> Vec<Arc<Heap>> {
        let heaps: Vec<_> = self.heaps.lock().values().filter_map(Weak::upgrade).collect();
        heaps.into_iter().filter(|heap| heap.device.id == device).collect()
    }
}

pub(crate) struct Heap {
    pub account: Arc<Account>,
    pub device: Arc<Device>,
    pub kind: Kind,
    donors: Arc<Donors>,
    number: usize,
    this: Weak<Self>,
    footprint: SharedFootprint,
    is_paused: AtomicBool,
    is_retired: AtomicBool,
    is_donor: AtomicBool,
    /// The arena, and its usage when the counters were last updated.
    arena: Mutex<(Arena, Usage)>,
}

impl Heap {
    pub fn new(
        account: Arc<Account>,
        donors: Arc<Donors>,
        device: Arc<Device>,
        kind: Kind,
    ) -> Arc<Self> {
        Arc::new_cyclic(|this| Self {
            account,
            arena: Mutex::new((Arena::new(device.clone(), kind), Usage::default())),
            device,
            kind,
            number: donors.next_number.fetch_add(1, Relaxed),
            donors,
            this: this.clone(),
            footprint: SharedFootprint::default(),
            is_paused: AtomicBool::new(false),
            is_retired: AtomicBool::new(false),
            is_donor: AtomicBool::new(false),
        })
    }

    pub fn tag(&self) -> &Arc<str> {
        &self.account.name
    }

    fn set_donor(&self, is_donor: bool) {
        if self.is_donor.load(Relaxed) != is_donor {
            self.is_donor.store(is_donor, Relaxed);
            let mut heaps = self.donors.heaps.lock();
            if is_donor {
                heaps.insert(self.number, self.this.clone());
            } else {
                heaps.remove(&self.number);
            }
        }
    }

    pub fn lock(&self) -> Locked<'_> {
        Locked { heap: self, guard: self.arena.lock() }
    }

    pub fn try_lock(&self) -> Option<Locked<'_>> {
        self.arena.try_lock().map(|guard| Locked { heap: self, guard })
    }

    pub fn footprint(&self) -> Footprint {
        self.footprint.load()
    }

    pub fn is_paused(&self) -> bool {
        self.is_paused.load(Relaxed)
    }

    pub fn is_retired(&self) -> bool {
        self.is_retired.load(Relaxed)
    }

    /// Says ahead of the unlocking that a resume has queued all its work.
    pub fn announce_resumed(&self) {
        self.is_paused.store(false, Relaxed);
    }
}

pub(crate) struct Locked<'a> {
    heap: &'a Heap,
    guard: MutexGuard<'a, (Arena, Usage)>,
}

impl Locked<'_> {
    pub fn publish(&mut self) {
        let (arena, published) = &mut *self.guard;
        let usage = arena.usage();
        let before = std::mem::replace(published, usage);
        self.heap.account.counters.update(before, usage, std::mem::take(&mut arena.activity));
        self.heap.footprint.store(arena.footprint(usage));
        self.heap.is_paused.store(arena.state == State::Paused, Relaxed);
        self.heap.is_retired.store(arena.state == State::Retired, Relaxed);
        self.heap.set_donor(arena.can_donate());
        if (before.resident, before.host) != (usage.resident, usage.host) {
            self.heap.account.watchers.notify(self.heap.tag());
        }
    }
}

impl Deref for Locked<'_> {
    type Target = Arena;
    fn deref(&self) -> &Arena {
        &self.guard.0
    }
}

impl DerefMut for Locked<'_> {
    fn deref_mut(&mut self) -> &mut Arena {
        &mut self.guard.0
    }
}

impl Drop for Locked<'_> {
    fn drop(&mut self) {
        self.publish();
    }
}
