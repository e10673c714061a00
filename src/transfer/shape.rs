//! How many lanes a transfer takes, and how much goes down one at a time.

use std::borrow::Borrow;

use crate::base::system::parallel;
use crate::base::units::Bytes;
use crate::driver::{Device, Lane, PAGE};
use crate::store::{Origin, Record, Store};

#[derive(Clone, Copy)]
pub(crate) struct Shape {
    pub lanes: usize,
    /// The most stored bytes in one batch.
    pub slot: Bytes,
}

impl Shape {
    /// Two lanes copy, one packs or unpacks, and one surveys. One batch takes the link about 0.5 ms. With
    /// fewer slots the link sometimes waits for a kernel, and a resume takes 3% longer.
    pub const DIRECT: Self = Self { lanes: 4, slot: Bytes::mib(28) };
    /// Each lane's thread copies to or from pageable memory, at a few GB/s. Half a slot holds three
    /// packed chunks of bf16 weights. More lanes copy no faster, and a first load has to pin their slots.
    pub const RING: Self = Self { lanes: 14, slot: Lane::SLOT };

    /// The lanes that unpack what is on the device already. One launch reaches only half of a large
    /// GPU's bandwidth.
    pub const UNPACK_LANES: usize = 4;

    /// For moving `len` bytes to or from `store`.
    pub fn of(store: &Store, device: &Device, len: Bytes) -> Self {
        let shape = if let Store::Disk(disk) = store {
            let lanes = (disk.buffer.0 / Self::RING.slot.0).clamp(1, Self::RING.lanes);
            Self { lanes, ..Self::RING }
        } else if store.pinned().is_some() && !device.traits.is_host {
            Self::DIRECT
        } else {
            Self::on_cores(Self::RING.lanes)
        };
        shape.for_len(len)
    }

    /// For bringing `records` from `store`, or from the checkpoints that they are in.
    pub fn to_read(store: &Store, records: &[impl Borrow<Record>], device: &Device) -> Self {
        let records = || records.iter().map(Borrow::borrow);
        let len = records().map(|record: &Record| record.chunk.len()).sum();
        let origins = || records().filter_map(|record: &Record| record.origin.as_deref());
        if origins().flat_map(Origin::files).any(|file| file.is_packed()) {
            // The threads unpack such a file, which every further core speeds up.
            Self::on_cores(usize::MAX).for_len(len)
        } else if origins().next().is_some() {
            Self::on_cores(Self::RING.lanes).for_len(len)
        } else {
            Self::of(store, device, len)
        }
    }

    fn on_cores(most: usize) -> Self {
        Self { lanes: parallel::width().clamp(2, most), ..Self::RING }
    }

    fn for_len(self, len: Bytes) -> Self {
        Self {
            lanes: len.0.div_ceil(self.slot.0).clamp(1, self.lanes),
            slot: self.slot.min(len.round_up(PAGE) + PAGE),
        }
    }

    /// Lanes beyond those of the ring share its staging.
    pub const fn staging(self) -> Bytes {
        let lanes = if self.lanes < Self::RING.lanes { self.lanes } else { Self::RING.lanes };
        Bytes(self.slot.0 * lanes)
    }
}
