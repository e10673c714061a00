//! What happens when memory runs out.
//!
//! Any attempt is repeated once retained backups, caches and clients have given way. An allocation or a
//! resume that the program has asked for is then repeated for as long as its callbacks ask for that.

use std::collections::BTreeSet;
use std::sync::{Arc, Weak};

use super::{Core, Side, Switch};
use crate::base::error::{Error, Result};
use crate::base::units::Bytes;
use crate::driver::DeviceId;
use crate::switching::Report;

/// A callback that always asks for another attempt must not hang its caller.
const MOST_ATTEMPTS: usize = 64;

/// The memory that an attempt has not got.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Shortage {
    /// Empty if the memory was for no tag.
    pub tag: String,
    /// The device that has run out.
    pub device: DeviceId,
    /// What the attempt has asked for.
    pub len: Bytes,
}

impl Core {
    /// Gives back the memory that the host and the heaps have cached, as far as that can be done now.
    pub(crate) fn reclaim(&self, device: DeviceId) {
        self.host().reclaim(device);
        let _ = self.trim_all();
    }

    /// Has a client that can do without its memory on `device` free it, and returns whether one did.
    pub fn ask_for_room(&self, device: DeviceId, wanted: Bytes) -> bool {
        let yielders = self.yielders.lock().clone();
        yielders.iter().filter_map(Weak::upgrade).any(|yielder| yielder.give_way(device, wanted))
    }

    /// Runs `attempt`, and again each time that there is a new cache to empty. Others' caches go
    /// first, because trimming ours may have to wait for a switch.
    pub(crate) fn with_room<T>(
        &self,
        reclaim: bool,
        mut attempt: impl FnMut() -> Result<T>,
    ) -> Result<T> {
        let (mut emptied, mut trimmed) = (BTreeSet::new(), BTreeSet::new());
        let mut has_given_way = false;
        loop {
            let result = attempt();
            if !has_given_way && result.as_ref().is_err_and(|error| self.give_way(error)) {
                has_given_way = true;
                continue;
            }
            let Some(device) = result.as_ref().err().and_then(Error::exhausted_device) else {
                return result;
            };
            if reclaim && self.host.get().is_some() && emptied.insert(device) {
                self.host().reclaim(device);
            } else if trimmed.insert(device) {
                // A failed trim is ignored, because the next attempt reports the shortage.
                let _ = self.trim(device);
            } else {
                let wanted = match result.as_ref().map_err(Error::cause) {
                    Err(&Error::OutOfMemory { wanted, .. }) => wanted,
                    _ => Bytes::ZERO,
                };
                if !(reclaim && self.ask_for_room(device, wanted)) {
                    return result;
                }
            }
        }
    }

    /// Runs `attempt`, and again each time that it runs out of memory and the host makes room.
    /// `shortage` is given the device that has run out. The host may call the core meanwhile.
    pub fn with_rescue<T>(
        &self,
        shortage: impl Fn(DeviceId) -> Shortage,
        mut attempt: impl FnMut() -> Result<T>,
    ) -> Result<T> {
        let mut failures = 0;
        loop {
            let error = match attempt() {
                Err(error) if error.cause().is_out_of_memory() => error,
                result => return result,
            };
            failures += 1;
            let device = error.exhausted_device().unwrap_or(DeviceId::Cpu);
            if !self.should_retry(&shortage(device), failures) {
                return Err(error);
            }
            self.host().settle();
        }
    }

    /// [`Self::switch`], with the same rescue if the switch resumes any tag.
    pub fn switch_with_rescue(self: &Arc<Self>, switch: Switch<'_>) -> Result<Report> {
        if matches!(switch.resume, Side::Named([])) {
            return self.switch(switch);
        }
        let shortage = |device| {
            let mut tags = self.select(switch.resume).unwrap_or_default();
            tags.retain(|tag| tag.is_paused());
            let len = tags.iter().map(|tag| tag.stats().usage.paused).sum();
            Shortage { tag: tags.first().map_or("", |tag| &tag.name).into(), device, len }
        };
        self.with_rescue(shortage, || self.switch(switch.clone()))
    }

    /// Has the host make room, and returns whether another attempt is to follow these `failures`.
    pub(crate) fn should_retry(&self, shortage: &Shortage, failures: usize) -> bool {
        failures < MOST_ATTEMPTS && self.host().rescue(shortage)
    }
}
