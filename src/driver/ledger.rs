//! A device's totals, in the shape of torch's memory statistics.
#![deny(unsafe_code)]

use crate::base::units::Bytes;

/// The kinds of block, which are kept in separate heaps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Class {
    /// Under 1 MiB. In a heap of their own, these blocks cannot pin the space between large blocks.
    Small,
    /// Any other tensor.
    Large,
    /// A segment for another allocator, which counts the segment and the blocks in it.
    Segment,
    /// A block that a client fills, and fills again after each pause, from a store of its own.
    External,
}

impl Class {
    pub(crate) fn of(len: Bytes) -> Self {
        if len < Bytes::mib(1) { Self::Small } else { Self::Large }
    }
}

/// What a [`Gauge`] measures.
#[derive(Clone, Copy, Debug)]
pub enum Meter {
    /// Resident blocks.
    Blocks,
    /// Their bytes.
    Allocated,
    /// Their bytes before rounding.
    Requested,
    /// Pieces of physical memory.
    Extents,
    /// Their bytes, less the size of [`Class::Segment`] blocks. It is negative while those are paused.
    Reserved,
}

/// A quantity and its history.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[expect(missing_docs, reason = "the names say it")]
pub struct Gauge {
    pub current: i64,
    pub peak: i64,
    pub added: i64,
    pub removed: i64,
}

/// Every [`Meter`] of one device, and the limit on [`Meter::Reserved`].
#[derive(Clone, Debug, Default)]
pub struct Ledger {
    /// By meter, and then for all blocks, small ones and the others.
    pub gauges: [[Gauge; 3]; 5],
    /// The most that may be reserved.
    pub limit: Option<Bytes>,
}

impl Ledger {
    /// The gauge for all classes together.
    pub fn total(&self, meter: Meter) -> Gauge {
        self.gauges[meter as usize][0]
    }

    /// Starts every peak anew from the present value.
    pub fn reset_peaks(&mut self) {
        self.gauges.as_flattened_mut().iter_mut().for_each(|gauge| gauge.peak = gauge.current);
    }

    /// Zeroes what was added and removed.
    pub fn reset_history(&mut self) {
        for gauge in self.gauges.as_flattened_mut() {
            (gauge.added, gauge.removed) = (0, 0);
        }
    }

    /// Splits `allowed` bytes between the heaps and another allocator that holds `others`. It limits
    /// the heaps to what the other allocator has left, and returns what the heaps have left for it.
    pub fn split_limit(&mut self, allowed: Option<Bytes>, others: Bytes) -> Bytes {
        self.limit = allowed;
        let left = self.allowance();
        self.limit = allowed.map(|allowed| allowed.saturating_sub(others));
        left
    }

    pub(crate) fn allowance(&self) -> Bytes {
        let reserved = self.total(Meter::Reserved).current as isize;
        let left = |limit: Bytes| Bytes(limit.0.saturating_add_signed(-reserved));
        self.limit.map_or(Bytes::MAX, left)
    }

    pub(crate) fn add(&mut self, class: Class, meter: Meter, amount: usize) {
        for gauge in self.gauges_of(class, meter) {
            gauge.current += amount.cast_signed() as i64;
            gauge.added += amount.cast_signed() as i64;
            gauge.peak = gauge.peak.max(gauge.current);
        }
    }

    pub(crate) fn remove(&mut self, class: Class, meter: Meter, amount: usize) {
        for gauge in self.gauges_of(class, meter) {
            gauge.current -= amount.cast_signed() as i64;
            gauge.removed += amount.cast_signed() as i64;
        }
    }

    fn gauges_of(&mut self, class: Class, meter: Meter) -> [&mut Gauge; 2] {
        let [all, small, large] = &mut self.gauges[meter as usize];
        [all, if class == Class::Small { small } else { large }]
    }
}
