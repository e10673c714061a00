//! Passing room from one member of a group to another, with both copying at once.
//!
//! The member that gives way evicts in steps, and publishes its smaller share after each. The member
//! that asked fills whatever room is free. Each step is a whole switch within a share that has been
//! claimed, so neither member ever waits for the other in the middle of one.

use std::slice;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::MutexGuard;

use super::Scheduler;
use crate::base::error::Result;
use crate::base::units::{Bytes, PAGE};
use crate::driver::DeviceId;
use crate::heap::Amount;
use crate::residency::Name;
use crate::residency::budget::Sizes;
use crate::residency::planner::Demand;
use crate::runtime::tag::Tag;

/// A resume cuts a heap into 16 extents, so a step of a twentieth takes one of them.
const MOST_STEPS: usize = 20;

/// A step costs a GPU about 3 ms, and copying this much takes three times as long.
const LEAST_GPU_STEP: Bytes = Bytes::mib(512);

/// Each step waits for the device. If that takes longer than this, the rest goes in one step.
const LONGEST_WAIT: Duration = Duration::from_millis(5);

impl Scheduler<'_> {
    /// Evicts `tag` until it has at most `kept` bytes on the group's `device`.
    pub(super) fn evict_in_steps(
        &mut self,
        tag: &Arc<Tag>,
        device: DeviceId,
        kept: Bytes,
    ) -> Result<()> {
        let (devices, evictions) = (self.table.terms.devices, self.table.counts.evictions);
        let resident = || Sizes::resident(tag, devices);
        let least_step = if device == DeviceId::Cpu { PAGE } else { LEAST_GPU_STEP };
        let mut level = resident().largest();
        let step = (level / MOST_STEPS).max(least_step);
        loop {
            level = level.min(resident().largest()).saturating_sub(step);
            if level <= kept || !self.may_step(tag, device) {
                level = kept;
            }
            let amount = if level > Bytes::ZERO { resident().over(level) } else { Amount::All };
            let evicted = self.switch(slice::from_ref(tag), amount, Demand::default(), Bytes::ZERO);
            // All the steps count as one eviction.
            self.table.counts.evictions = self.table.counts.evictions.min(evictions + 1);
            if evicted.is_err() || level == kept {
                return evicted;
            }
            self.table.tags.refresh();
        }
    }

    /// A tag that discards something goes at once, so that a failure to save the rest loses nothing.
    fn may_step(&mut self, tag: &Tag, device: DeviceId) -> bool {
        let (core, start) = (&self.shared.core, Instant::now());
        !tag.heaps().iter().any(|heap| heap.footprint().is_perishable)
            && MutexGuard::unlocked(&mut self.table, || core.device(device)?.synchronize()).is_ok()
            && start.elapsed() <= LONGEST_WAIT
    }

    /// While others are evicting for `names`, restores as much of one as the budget has room for.
    pub(super) fn preload(&mut self, names: &[Name]) -> bool {
        let Some(membership) = &self.membership else { return false };
        if self.failed_at.is_some() || membership.wanted.iter().all(|it| it.down_to.is_none()) {
            return false;
        }
        let (device, share) = (membership.device, self.table.tags.resident_total().largest());
        let room = self.table.terms.budget.saturating_sub(share + membership.group.taken());
        let part = names.iter().find_map(|name| {
            // If the request fails, others must be able to take the room back.
            let heaps = self.table.tags.get(name).filter(|it| it.is_evictable())?.tag.heaps();
            let here = heaps.iter().filter(|heap| heap.device.id == device);
            let len = here.map(|heap| heap.preloadable(room).len()).sum::<Bytes>().min(room);
            (len > Bytes::ZERO).then_some((name, len))
        });
        let Some((name, len)) = part else { return false };
        let loaded = self.unlocked(share + len, |core| core.preload(name, device, len));
        self.finish_background_work(loaded)
    }
}
