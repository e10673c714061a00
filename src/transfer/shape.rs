//! How many lanes a transfer takes, and how much goes down one at a time.

use crate::base::system::parallel;
use crate::base::units::Bytes;
use crate::driver::{Device, Lane, PAGE};
use crate::store::Store;

#[derive(Clone, Copy)]
pub(super) struct Shape {
    pub lanes: usize,
    /// The most stored bytes in one batch.
    pub slot: Bytes,
}

impl Shape {
    /// A kernel takes 0.45 ms whatever the batch, which is about as long as one copy of this size.
    /// With fewer slots the link sometimes waits for a kernel, and a resume takes 3% longer.
    const DIRECT: Self = Self { lanes: 4, slot: Bytes::mib(28) };
    /// Each lane's thread copies to or from pageable memory, at a few GB/s.
    pub const RING: Self = Self { lanes: 14, slot: Lane::SLOT };
    const DISK: Self = Self { lanes: 6, ..Self::RING };

    /// For moving `len` bytes to or from `store`.
    pub fn of(store: &Store, device: &Device, len: Bytes) -> Self {
        let shape = if let Store::Disk(disk) = store {
            let lanes = (disk.buffer.0 / Self::DISK.slot.0).clamp(1, Self::DISK.lanes);
            Self { lanes, ..Self::DISK }
        } else if store.direct().is_some() && !device.traits.is_host {
            Self::DIRECT
        } else {
            Self { lanes: parallel::width().clamp(2, Self::RING.lanes), ..Self::RING }
        };
        Self {
            lanes: len.0.div_ceil(shape.slot.0).clamp(1, shape.lanes),
            slot: shape.slot.min(len.round_up(PAGE) + PAGE),
        }
    }

    /// The same lanes, for batches that have to pass through their pinned slots.
    pub fn through_slots(self) -> Self {
        Self { slot: self.slot.min(Lane::SLOT), ..self }
    }

    pub const fn staging(self) -> Bytes {
        Bytes(self.slot.0 * self.lanes)
    }
}
