//! Questions about tags and addresses. None of them waits for a switch.

use std::sync::Arc;

use super::{Core, Side};
use crate::base::error::Result;
use crate::base::stats::Stats;
use crate::base::units::{Address, Bytes};
use crate::driver::{Class, DeviceId};
use crate::heap::Segment;

impl Core {
    /// Every tag that has been routed to, in order.
    pub fn tags(&self) -> Vec<Arc<str>> {
        self.tags.read().keys().cloned().collect()
    }

    /// Whether `tag` was last paused rather than resumed.
    pub fn is_paused(&self, tag: &str) -> Result<bool> {
        Ok(self.find(&[tag])?.iter().all(|tag| tag.is_paused()))
    }

    /// The statistics of one tag, or of all memory.
    pub fn stats(&self, tag: Option<&str>) -> Result<Stats> {
        Ok(match tag {
            Some(tag) => self.find(&[tag])?[0].stats(),
            None => self.counters.read(),
        })
    }

    /// The physical memory that heaps have on `device`.
    pub fn held_on(&self, device: DeviceId) -> Bytes {
        self.heaps_on(device).iter().map(|heap| heap.footprint().resident).sum()
    }

    /// Starts the peaks of `tags` anew. No tags means all, and the overall peaks too.
    pub fn reset_peaks(&self, tags: &[&str]) -> Result<()> {
        for tag in self.select(Side::named_or_all(tags))? {
            tag.account.counters.reset_peaks();
        }
        if tags.is_empty() {
            self.counters.reset_peaks();
        }
        Ok(())
    }

    /// The tag that `address` belongs to.
    pub fn tag_of(&self, address: Address) -> Option<Arc<str>> {
        self.heap_at(address).map(|heap| heap.tag().clone())
    }

    /// Whether `address` lies in a segment, where another allocator places the tensors.
    pub fn is_in_segment(&self, address: Address) -> bool {
        self.heap_at(address).is_some_and(|heap| heap.kind.class == Class::Segment)
    }

    /// The resident memory on `device`, except for the segments of other allocators.
    pub fn segments(&self, device: DeviceId) -> Vec<Segment> {
        let heaps = self.heaps_on(device);
        let own = heaps.iter().filter(|heap| heap.kind.class != Class::Segment);
        own.flat_map(|heap| heap.lock().segments(heap.tag())).collect()
    }

    /// Panics if an invariant of one of `tag`'s heaps does not hold.
    pub fn check(&self, tag: &str) -> Result<()> {
        self.find(&[tag])?[0].heaps().iter().for_each(|heap| heap.lock().check());
        Ok(())
    }
}
