//! Page-locking memory that belongs to someone else, where it is.

use std::collections::BTreeMap;

use parking_lot::{Mutex, MutexGuard};

use crate::base::error::{Error, Result};
use crate::base::units::{Address, Span};
use crate::driver::DeviceId;
use crate::pages::directory;
use crate::runtime::core::Core;

struct Pin {
    span: Span,
    device: DeviceId,
    holders: usize,
}

/// By start. No two overlap.
#[derive(Default)]
pub(crate) struct Pins(Mutex<BTreeMap<Address, Pin>>);

impl Pins {
    /// Pins `span` through `device`, for every device. The same span may be pinned again.
    ///
    /// # Safety
    /// `span` stays mapped until it has been unpinned as often.
    pub unsafe fn pin(&self, core: &Core, device: DeviceId, span: Span) -> Result<()> {
        let refuse = |reason: &str| Err(Error::InvalidArgument(reason.into()));
        let pin = || {
            let backend = &core.device(device)?.backend;
            if directory::is_claimed(span.start) {
                return refuse("it is in a tag, whose pause would take its pages away");
            }
            let mut pins = self.0.lock();
            match pins.range_mut(..span.end).next_back().map(|(_, pin)| pin) {
                Some(pin) if pin.span == span => pin.holders += 1,
                Some(pin) if pin.span.intersect(span).is_some() => {
                    return refuse(
                        "it overlaps another storage that is pinned; pin one that covers both",
                    );
                }
                _ => {
                    // SAFETY: as the caller promises.
                    unsafe { backend.pin(span, true) }?;
                    pins.insert(span.start, Pin { span, device, holders: 1 });
                }
            }
            Ok(())
        };
        pin().map_err(|error| error.during(format!("pin {}", span.len())))
    }

    /// Whether [`Self::pin`] holds `address`.
    pub fn is_pinned(&self, address: Address) -> bool {
        self.0.lock().range(..=address).next_back().is_some_and(|(_, pin)| address < pin.span.end)
    }

    /// Undoes one [`Self::pin`]. The last waits for `users`, which may be copying.
    pub fn unpin(&self, core: &Core, start: Address, users: &[DeviceId]) -> Result<()> {
        let last = |pin: &Pin| (pin.holders == 1).then_some(pin.span);
        let mut pins = self.0.lock();
        if let Some(span) = pins.get(&start).and_then(last) {
            let wait = || users.iter().try_for_each(|&user| core.device(user)?.synchronize());
            let waited = MutexGuard::unlocked(&mut pins, wait);
            waited.map_err(|error| error.during(format!("unpin {}", span.len())))?;
        }
        let Some(pin) = pins.get_mut(&start) else { return Ok(()) };
        pin.holders -= 1;
        if pin.holders == 0 {
            core.device(pin.device)?.backend.unpin(pin.span);
            pins.remove(&start);
        }
        Ok(())
    }
}
