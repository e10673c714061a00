//! The arithmetic of a budget: how much memory must go, and whose.
#![deny(unsafe_code)]

use std::collections::BTreeMap;
use std::ops::{AddAssign, SubAssign};
use std::sync::Arc;

use super::Terms;
use crate::base::error::{Error, Result};
use crate::base::units::Bytes;
use crate::driver::{DeviceId, Devices};
use crate::heap::{Amount, Heap};
use crate::runtime::tag::Tag;

/// Bytes on each device.
#[derive(Clone, Default)]
pub(super) struct Sizes(BTreeMap<DeviceId, Bytes>);

impl Sizes {
    pub fn on(device: DeviceId, len: Bytes) -> Self {
        Self([(device, len)].into())
    }

    pub fn resident(tag: &Tag, devices: Devices) -> Self {
        Self::of(tag, devices, |heap| heap.footprint().resident)
    }

    /// What `tags` take once they are resumed. It fails if that is more than `budget`, and for a tag
    /// that lies wholly on other devices, which the budget would let pass in silence.
    pub fn needed(tags: &[Arc<Tag>], devices: Devices, budget: Bytes) -> Result<Self> {
        let mut needed = Self::default();
        for tag in tags {
            let sizes = Self::of(tag, devices, |heap| heap.footprint().resumed);
            if let Some(heap) = tag.heaps().first().filter(|_| sizes.0.is_empty()) {
                return Err(Error::InvalidArgument(format!(
                    "it is on {}, which this residency does not cover",
                    heap.device.id
                )));
            }
            needed += &sizes;
        }
        match needed.0.iter().find(|&(_, &len)| len > budget) {
            Some((&device, &wanted)) => Err(Error::LargerThanBudget { device, wanted, budget }),
            None => Ok(needed),
        }
    }

    /// Those of `tags` that a pause would shrink and that `may_leave`, if all would then fit in `budget`.
    pub fn to_compact(
        tags: &[Arc<Tag>],
        Terms { devices, budget, .. }: Terms,
        may_leave: impl Fn(&Tag) -> bool,
    ) -> Option<Vec<Arc<Tag>>> {
        let (mut total, mut shrinking) = (Self::default(), Vec::new());
        for tag in tags {
            let resumed = Self::of(tag, devices, |heap| heap.footprint().resumed);
            let compacted = Self::of(tag, devices, Heap::compacted_len);
            let shrinks = may_leave(tag) && resumed.exceeds(&compacted);
            total += if shrinks { &compacted } else { &resumed };
            shrinking.extend(shrinks.then(|| tag.clone()));
        }
        (total.largest() <= budget && !shrinking.is_empty()).then_some(shrinking)
    }

    fn of(tag: &Tag, devices: Devices, size: impl Fn(&Heap) -> Bytes) -> Self {
        let mut sizes = Self::default();
        for heap in tag.heaps().iter().filter(|heap| devices.cover(heap.device.id)) {
            *sizes.0.entry(heap.device.id).or_default() += size(heap);
        }
        sizes
    }

    pub fn largest(&self) -> Bytes {
        self.0.values().copied().max().unwrap_or_default()
    }

    /// Whether these sizes are larger than `other` on any device.
    pub fn exceeds(&self, other: &Self) -> bool {
        self.0.iter().any(|(device, &len)| len > other.0.get(device).copied().unwrap_or_default())
    }

    /// By how much these sizes exceed `budget` on each device.
    pub fn over(&self, budget: Bytes) -> Amount {
        Amount::ByDevice(
            self.0.iter().map(|(&device, len)| (device, len.saturating_sub(budget))).collect(),
        )
    }

    /// By how much these sizes exceed `budget`, summed over the devices.
    fn excess(&self, budget: Bytes) -> Bytes {
        self.0.values().map(|len| len.saturating_sub(budget)).sum()
    }
}

impl AddAssign<&Self> for Sizes {
    fn add_assign(&mut self, other: &Self) {
        other.0.iter().for_each(|(&device, &len)| *self.0.entry(device).or_default() += len);
    }
}

impl SubAssign<&Self> for Sizes {
    /// It stops at zero, because a peer's record may show a tag that has shrunk since.
    fn sub_assign(&mut self, other: &Self) {
        for (&device, &len) in &other.0 {
            self.0.entry(device).and_modify(|own| *own = own.saturating_sub(len));
        }
    }
}

/// Takes the earliest `candidates` whose leaving brings `total`, which includes them, closest to
/// `budget`, and leaves out any of them that could stay. Also says whether that meets the budget.
pub(super) fn choose<T>(
    mut total: Sizes,
    budget: Bytes,
    mut candidates: impl Iterator<Item = T>,
    sizes: impl Fn(&T) -> &Sizes,
) -> (Vec<T>, bool) {
    let mut taken = Vec::new();
    while total.excess(budget) > Bytes::ZERO
        && let Some(candidate) = candidates.next()
    {
        total -= sizes(&candidate);
        taken.push(candidate);
    }
    let least = total.excess(budget);
    let must_leave = |candidate: &T| {
        total += sizes(candidate);
        let must_leave = total.excess(budget) > least;
        if must_leave {
            total -= sizes(candidate);
        }
        must_leave
    };
    let mut chosen: Vec<_> = taken.into_iter().rev().filter(must_leave).collect();
    chosen.reverse();
    (chosen, least == Bytes::ZERO)
}
