//! Keeping CUDA graph captures apart from the calls that would invalidate them.
//!
//! Waiting for a device, and unpinning host memory, end any capture on that device. Work that makes
//! such calls first takes a [`NoCapture`], which fails during a capture. A capture that begins
//! meanwhile waits for that work to end. So no capture can begin between the check and the call.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::Arc;

use parking_lot::{Condvar, Mutex};

use super::{Device, DeviceId};
use crate::base::error::{Error, Result};

#[derive(Default)]
struct Counts {
    captures: usize,
    exclusions: usize,
}

#[derive(Default)]
pub(crate) struct CaptureGate {
    counts: Mutex<Counts>,
    changed: Condvar,
}

impl CaptureGate {
    /// Waits for the work that excludes captures, and lets no more of it start.
    pub fn begin(&self) {
        let mut counts = self.counts.lock();
        counts.captures += 1;
        self.changed.wait_while(&mut counts, |counts| counts.exclusions > 0);
    }

    pub fn end(&self) {
        let mut counts = self.counts.lock();
        counts.captures = counts.captures.saturating_sub(1);
        self.changed.notify_all();
    }

    pub fn is_capturing(&self) -> bool {
        self.counts.lock().captures > 0
    }

    /// Waits until there is no capture, and keeps it so for as long as the result is held.
    pub fn exclude(self: &Arc<Self>) -> Exclusion {
        let mut counts = self.counts.lock();
        self.changed.wait_while(&mut counts, |counts| counts.captures > 0);
        counts.exclusions += 1;
        Exclusion(self.clone())
    }

    fn try_exclude(self: &Arc<Self>) -> Option<Exclusion> {
        let mut counts = self.counts.lock();
        (counts.captures == 0).then(|| {
            counts.exclusions += 1;
            Exclusion(self.clone())
        })
    }
}

pub(crate) struct Exclusion(Arc<CaptureGate>);

impl Drop for Exclusion {
    fn drop(&mut self) {
        self.0.counts.lock().exclusions -= 1;
        self.0.changed.notify_all();
    }
}

/// Some devices on which, and on whose peers, no capture can run for now.
#[derive(Default)]
pub(crate) struct NoCapture {
    devices: BTreeMap<DeviceId, Arc<Device>>,
    exclusions: BTreeMap<DeviceId, Exclusion>,
}

impl NoCapture {
    /// Covers `devices` too, and then waits for all work on all the devices that are covered.
    pub fn synchronize(&mut self, devices: impl IntoIterator<Item = Arc<Device>>) -> Result<()> {
        for device in devices {
            for (id, gate) in device.gates() {
                if let Entry::Vacant(entry) = self.exclusions.entry(id) {
                    entry.insert(gate.try_exclude().ok_or(Error::Capturing(id))?);
                }
            }
            self.devices.insert(device.id, device);
        }
        self.devices.values().try_for_each(|device| device.backend.synchronize())
    }
}
