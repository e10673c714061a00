//! Physical memory on its way from the heaps that leave to the heaps that arrive.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::Arc;

use parking_lot::{Condvar, Mutex};

use crate::base::error::{Error, Result};
use crate::base::units::Bytes;
use crate::driver::{Class, Device, DeviceId, Memory};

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

/// Memory that no heap has taken is released when the supply is dropped.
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

    /// A supply that nothing is given to, so that its takers never wait.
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
