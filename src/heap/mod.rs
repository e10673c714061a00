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

use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::{Mutex, MutexGuard};

pub(crate) use self::arena::{Arena, State};
pub(crate) use self::exports::{Hold, Piece, Secret};
pub(crate) use self::footprint::Footprint;
use self::footprint::SharedFootprint;
pub use self::inspect::Segment;
pub use self::layout::Size;
use crate::device::{Class, Device};
use crate::directory::Territory;
use crate::error::Result;
use crate::policy::Policy;
use crate::stats::{Counters, Usage};
use crate::units::Bytes;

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
    /// The device's heaps.
    pub neighbours: &'a dyn Fn() -> Vec<Arc<Heap>>,
    /// What must stay free on the device.
    pub margin: Bytes,
}

pub(crate) struct Heap {
    pub tag: Arc<str>,
    pub device: Arc<Device>,
    pub kind: Kind,
    /// Brought up to date at each unlocking, like the flags, so that no query waits for a switch.
    pub counters: Counters,
    footprint: SharedFootprint,
    is_paused: AtomicBool,
    is_retired: AtomicBool,
    /// With what the counters were last told.
    arena: Mutex<(Arena, Usage)>,
}

impl Heap {
    pub fn new(tag: Arc<str>, counters: Counters, device: Arc<Device>, kind: Kind) -> Self {
        Self {
            tag,
            arena: Mutex::new((Arena::new(device.clone(), kind), Usage::default())),
            device,
            kind,
            counters,
            footprint: SharedFootprint::default(),
            is_paused: AtomicBool::new(false),
            is_retired: AtomicBool::new(false),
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
        self.heap.counters.update(before, usage, std::mem::take(&mut arena.activity));
        self.heap.footprint.store(arena.footprint(usage));
        self.heap.is_paused.store(arena.state == State::Paused, Relaxed);
        self.heap.is_retired.store(arena.state == State::Retired, Relaxed);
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
