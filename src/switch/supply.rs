//! Physical memory on its way from the heaps that leave to the heaps that arrive.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::Arc;

use parking_lot::{Condvar, Mutex};

use crate::backend::{DeviceId, PAGE};
use crate::device::{Class, Device, Memory};
use crate::error::{Error, Result};
use crate::units::Bytes;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Givers {
    Giving,
    Done,
    Failed,
}

struct Stock {
    handed: Vec<Memory>,
    /// What takers may create on each device while the givers are still at work.
    credits: BTreeMap<DeviceId, Bytes>,
    givers: Givers,
}

/// What becomes of an extent that is saved, while the rest of its heap is still being copied.
#[derive(Clone, Copy)]
pub(crate) enum Early<'a> {
    Keep,
    Give(&'a Supply),
    /// Unless the save could still run short of something, and so have to take it back.
    ///
    /// The driver wipes what is released, at 2 ms a GiB, and copies *to* the device wait for that.
    /// During a save they have nothing to do; after it, they may be the next resume's.
    Release,
}

/// What no one takes is released when this is dropped.
pub(crate) struct Supply {
    stock: Mutex<Stock>,
    changed: Condvar,
}

impl Supply {
    pub fn new(credits: Vec<(DeviceId, Bytes)>) -> Self {
        let credits = credits.into_iter().collect();
        let stock = Stock { handed: Vec::new(), credits, givers: Givers::Giving };
        Self { stock: Mutex::new(stock), changed: Condvar::new() }
    }

    /// One whose takers never wait.
    pub fn closed() -> Self {
        let supply = Self::new(Vec::new());
        supply.close(true);
        supply
    }

    pub fn give(&self, memory: Memory) {
        if memory.account.is_some() {
            self.stock.lock().handed.push(memory);
            self.changed.notify_all();
        }
    }

    /// Says that nothing more will be given.
    pub fn close(&self, succeeded: bool) {
        self.stock.lock().givers = if succeeded { Givers::Done } else { Givers::Failed };
        self.changed.notify_all();
    }

    /// [`Self::take`] for a heap that can use any length up to some most.
    pub fn source(
        &self,
        device: &Arc<Device>,
        class: Class,
    ) -> impl Fn(Bytes, Bytes) -> Result<Memory> + use<'_> {
        let device = device.clone();
        move |wanted, most| self.take(&device, class, wanted, PAGE..=most)
    }

    /// Handed memory with a `usable` length, or else `wanted` bytes of new memory.
    pub fn take(
        &self,
        device: &Arc<Device>,
        class: Class,
        wanted: Bytes,
        usable: RangeInclusive<Bytes>,
    ) -> Result<Memory> {
        let is_local = |memory: &Memory| memory.device.id == device.id;
        let fits = |m: &Memory| is_local(m) && m.account == Some(class) && usable.contains(&m.len);
        let mut guard = self.stock.lock();
        loop {
            let Stock { handed, credits, givers } = &mut *guard;
            let credit = credits.entry(device.id).or_default();
            if *givers == Givers::Failed {
                return Err(Error::InvalidState("the pause that was to make room failed".into()));
            } else if let Some(index) = handed.iter().position(fits) {
                return Ok(handed.remove(index));
            } else if *credit >= wanted {
                *credit -= wanted;
                match Memory::for_heap(device, wanted, class) {
                    // Someone else took the room that we counted on.
                    Err(error) if error.exhausted_device().is_some() => *credit = Bytes::ZERO,
                    result => return result,
                }
            } else if let Some(misfit) = handed.iter().position(is_local) {
                *credit += handed.remove(misfit).len;
            } else if *givers == Givers::Done {
                return Memory::for_heap(device, wanted, class);
            } else {
                self.changed.wait(&mut guard);
            }
        }
    }
}
