//! Finding the heap that an address belongs to.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use parking_lot::RwLock;
use rustc_hash::FxHashMap;

use crate::base::error::{Error, Result};
use crate::base::units::{Address, Bytes, Span};
use crate::driver::{Device, RESERVATION_UNIT, Reservation};

/// A bit for each unit of a 48-bit address space. Every `free` in the process asks it.
static CLAIMED: [AtomicU64; 4096] = [const { AtomicU64::new(0) }; 4096];

/// Whether `address` belongs to a heap, in this process or in the one that it was forked from.
pub fn is_claimed(address: Address) -> bool {
    bit(unit_of(address)).is_some_and(|(word, mask)| word.load(Relaxed) & mask != 0)
}

fn unit_of(address: Address) -> usize {
    address.0 / RESERVATION_UNIT.0
}

fn units(span: Span) -> std::ops::Range<usize> {
    unit_of(span.start)..unit_of(span.end)
}

fn bit(unit: usize) -> Option<(&'static AtomicU64, u64)> {
    Some((CLAIMED.get(unit / 64)?, 1 << (unit % 64)))
}

pub(crate) struct Directory<Heap>(RwLock<FxHashMap<usize, Weak<Heap>>>);

impl<Heap> Directory<Heap> {
    pub fn new() -> Arc<Self> {
        Arc::new(Self(RwLock::default()))
    }

    /// The addresses that all heaps have reserved.
    pub fn reserved(&self) -> Bytes {
        RESERVATION_UNIT * self.0.read().len()
    }

    pub fn heap_at(&self, address: Address) -> Option<Arc<Heap>> {
        self.0.read().get(&unit_of(address))?.upgrade()
    }

    /// Reserves at least `len` bytes of addresses for `heap`.
    pub fn claim(
        self: &Arc<Self>,
        heap: &Weak<Heap>,
        device: &Device,
        len: Bytes,
    ) -> Result<AddressRange<Heap>> {
        let mut reservation = Reservation::new(device, len)?;
        // After a fork, the kernel may reuse device addresses that inherited tensors still name.
        while reservation.span().split(RESERVATION_UNIT).any(|unit| is_claimed(unit.start)) {
            let other = Reservation::new(device, len)?;
            std::mem::forget(std::mem::replace(&mut reservation, other));
        }
        let units = units(reservation.span());
        if bit(units.end - 1).is_none() {
            return Err(Error::Internal("the system gave addresses wider than 48 bits".into()));
        }
        self.0.write().extend(units.clone().map(|unit| (unit, heap.clone())));
        for (word, mask) in units.filter_map(bit) {
            word.fetch_or(mask, Relaxed);
        }
        Ok(AddressRange { directory: self.clone(), reservation })
    }
}

/// A reservation that is listed in the directory.
pub(crate) struct AddressRange<Heap> {
    directory: Arc<Directory<Heap>>,
    reservation: Reservation,
}

impl<Heap> AddressRange<Heap> {
    pub fn span(&self) -> Span {
        self.reservation.span()
    }
}

impl<Heap> Drop for AddressRange<Heap> {
    fn drop(&mut self) {
        let mut heaps = self.directory.0.write();
        for unit in units(self.span()) {
            heaps.remove(&unit);
        }
        for (word, mask) in units(self.span()).filter_map(bit) {
            word.fetch_and(!mask, Relaxed);
        }
    }
}
