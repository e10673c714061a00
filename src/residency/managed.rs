//! The tags that a residency manages, with running totals and in the order of their last use.
//!
//! A tag reports each change of its size to the watcher, so no step here visits every tag.
#![deny(unsafe_code)]

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Instant;

use rustc_hash::FxHashMap;

use super::Name;
use super::budget::Sizes;
use crate::base::clock::Clock;
use crate::base::units::Bytes;
use crate::base::watch::Watcher;
use crate::driver::Devices;
use crate::runtime::tag::Tag;

pub(super) struct ManagedTag {
    pub tag: Arc<Tag>,
    pub may_discard: bool,
    /// The tag's count of pauses when it was given room in the budget, or `None` if it has no room.
    pub admitted_at: Option<usize>,
    /// The scheduler has given the tag room, and is resuming it.
    pub is_arriving: bool,
    pub resident: Sizes,
    /// The host RAM in backups that could move to disk.
    spillable: Bytes,
    last_used: Instant,
}

impl ManagedTag {
    /// False after a direct pause, even if a direct resume has followed.
    pub fn has_room(&self) -> bool {
        self.admitted_at == Some(self.tag.stats().pauses)
    }

    pub fn is_evictable(&self) -> bool {
        self.may_discard || !self.tag.is_perishable()
    }

    /// Whether a pause would lose nothing and free something.
    pub fn can_leave(&self) -> bool {
        self.is_evictable() && self.tag.heaps().iter().any(|heap| heap.footprint().can_shrink)
    }

    pub fn last_used(&self) -> Instant {
        self.last_used
    }
}

type LruList = BTreeSet<(Instant, Name)>;

pub(super) struct ManagedTags {
    devices: Devices,
    watcher: Arc<Watcher>,
    pub clock: Arc<dyn Clock>,
    by_name: FxHashMap<Name, ManagedTag>,
    resident: LruList,
    spillable: LruList,
    resident_total: Sizes,
    spillable_total: Bytes,
    /// The tags that were being paused when they were last measured.
    leaving: BTreeSet<Name>,
    /// The tags that another member of the group has taken over. That member counts their memory.
    ceded: BTreeSet<Name>,
}

impl ManagedTags {
    pub fn new(devices: Devices, watcher: Arc<Watcher>, clock: Arc<dyn Clock>) -> Self {
        let (by_name, resident, spillable, resident_total, spillable_total, leaving, ceded) =
            Default::default();
        Self {
            devices,
            watcher,
            clock,
            by_name,
            resident,
            spillable,
            resident_total,
            spillable_total,
            leaving,
            ceded,
        }
    }

    pub fn get(&self, name: &str) -> Option<&ManagedTag> {
        self.by_name.get(name)
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.by_name.keys().map(AsRef::as_ref)
    }

    /// Does nothing if the tag is managed already, and has not been ceded.
    pub fn add(&mut self, tag: &Arc<Tag>) {
        if self.ceded.remove(&tag.name) {
            self.measure(&tag.name);
        }
        if self.get(&tag.name).is_some_and(|known| Arc::ptr_eq(&known.tag, tag)) {
            return;
        }
        self.remove(&tag.name);
        tag.account.watchers.add(&self.watcher);
        let (resident, spillable) = Default::default();
        let (may_discard, admitted_at, last_used) = (false, None, self.clock.now());
        let new = ManagedTag {
            tag: tag.clone(),
            may_discard,
            admitted_at,
            is_arriving: false,
            resident,
            spillable,
            last_used,
        };
        self.by_name.insert(tag.name.clone(), new);
        self.measure(&tag.name);
    }

    pub fn remove(&mut self, name: &str) {
        self.update(name, |managed| (managed.resident, managed.spillable) = Default::default());
        self.leaving.remove(name);
        self.by_name
            .remove(name)
            .inspect(|managed| managed.tag.account.watchers.remove(&self.watcher));
    }

    pub fn cede(&mut self, name: &Name) {
        self.ceded.insert(name.clone());
        self.measure(name);
    }

    /// Stops managing the ceded tags, except those that a request is still waiting for.
    pub fn remove_ceded(&mut self, is_wanted: impl Fn(&Name) -> bool) {
        for name in std::mem::take(&mut self.ceded) {
            if is_wanted(&name) {
                self.ceded.insert(name);
            } else {
                self.remove(&name);
            }
        }
    }

    pub fn is_ceded(&self, name: &str) -> bool {
        self.ceded.contains(name)
    }

    /// Marks the tag as the most recently used.
    pub fn touch(&mut self, name: &str) {
        let Some(managed) = self.by_name.get_mut(name) else { return };
        let before = std::mem::replace(&mut managed.last_used, self.clock.now());
        let key = (before, managed.tag.name.clone());
        for list in [&mut self.resident, &mut self.spillable] {
            if let Some((_, name)) = list.take(&key) {
                list.insert((managed.last_used, name));
            }
        }
    }

    pub fn set_arriving(&mut self, names: &[&str], is_arriving: bool) {
        for name in names {
            self.update(name, |managed| managed.is_arriving = is_arriving);
        }
    }

    /// Lets `change` change a tag, if it is managed, and keeps the lists and totals in step.
    pub fn update(&mut self, name: &str, change: impl FnOnce(&mut ManagedTag)) {
        let Some(managed) = self.by_name.get_mut(name) else { return };
        self.resident_total -= &managed.resident;
        self.spillable_total -= managed.spillable;
        change(managed);
        self.resident_total += &managed.resident;
        self.spillable_total += managed.spillable;
        let lists = [&mut self.resident, &mut self.spillable];
        for (list, len) in lists.into_iter().zip([managed.resident.largest(), managed.spillable]) {
            let key = (managed.last_used, managed.tag.name.clone());
            let _ = if len > Bytes::ZERO { list.insert(key) } else { list.remove(&key) };
        }
    }

    /// Takes note of the tags that have changed, and drops those that the core has forgotten.
    pub fn refresh(&mut self) {
        for name in self.watcher.take_changed() {
            if self.get(&name).is_some_and(|managed| managed.tag.is_removed()) {
                self.remove(&name);
            }
            self.measure(&name);
        }
    }

    /// The tags that have device memory, least recently used first.
    pub fn resident(&self) -> impl Iterator<Item = &ManagedTag> + Clone {
        self.resident.iter().map(|(_, name)| &self.by_name[name])
    }

    /// The tags that have backups in RAM, least recently used first.
    pub fn spillable(&self) -> impl Iterator<Item = &ManagedTag> {
        self.spillable.iter().map(|(_, name)| &self.by_name[name])
    }

    /// Whether the totals may be too low. A pause stops counting memory when it unmaps it, but may
    /// keep that memory from the driver until it ends.
    pub fn is_any_leaving(&self) -> bool {
        !self.leaving.is_empty()
    }

    /// Whether a tag that counts as resident is being paused, or has shrunk since the last refresh.
    pub fn is_any_shrinking(&self) -> bool {
        self.resident().any(|managed| {
            managed.tag.is_leaving()
                || managed.resident.exceeds(&Sizes::resident(&managed.tag, self.devices))
        })
    }

    pub fn resident_total(&self) -> &Sizes {
        &self.resident_total
    }

    pub fn spillable_total(&self) -> Bytes {
        self.spillable_total
    }

    fn measure(&mut self, name: &str) {
        let (devices, is_ceded) = (self.devices, self.ceded.contains(name));
        self.update(name, |managed| {
            managed.resident =
                if is_ceded { Sizes::default() } else { Sizes::resident(&managed.tag, devices) };
            managed.spillable =
                managed.tag.heaps().iter().map(|heap| heap.footprint().spillable).sum();
        });
        match self.by_name.get(name).filter(|managed| managed.tag.is_leaving()) {
            Some(managed) => self.leaving.insert(managed.tag.name.clone()),
            None => self.leaving.remove(name),
        };
    }
}
