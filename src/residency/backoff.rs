//! For how long a request may turn other requests away.
//!
//! A busy tag becomes idle only if it stops taking leases, which is called *draining*. But a lease
//! may last for good, and draining then gains nothing. So a request first waits for the leases that
//! are older than it. It then drains the tags in its way for one period. If they are not idle by
//! then, they serve again until those leases have ended too, and the next period is twice as long.
#![deny(unsafe_code)]

use std::time::{Duration, Instant};

/// After each step of a period, one more tag drains, because the first may be under a long lease.
pub(super) const STEP: Duration = Duration::from_millis(100);

const FIRST_PERIOD: Duration = Duration::from_millis(500);

/// The leases that are waited for with no draining.
#[derive(Clone, Copy)]
pub(super) struct Horizon {
    /// This process's leases up to this number.
    pub number: u64,
    /// Other processes' leases that began up to this time.
    pub time: Instant,
}

#[derive(Clone, Copy)]
pub(super) struct DrainBackoff {
    pub horizon: Horizon,
    period: Duration,
    began: Option<Instant>,
}

impl DrainBackoff {
    /// `newest` is the number of the newest request.
    pub fn new(newest: u64, now: Instant) -> Self {
        Self { horizon: Horizon { number: newest, time: now }, period: FIRST_PERIOD, began: None }
    }

    /// The backoff once a period that has run out has ended.
    pub fn reviewed(self, newest: u64, now: Instant) -> Self {
        match self.began {
            Some(began) if now - began >= self.period => {
                Self { period: self.period.saturating_mul(2), ..Self::new(newest, now) }
            }
            _ => self,
        }
    }

    /// Begins a period or goes on with one, and returns how many extra tags should drain by now.
    pub fn drain(&mut self, now: Instant) -> usize {
        ((now - *self.began.get_or_insert(now)).as_nanos() / STEP.as_nanos()) as usize
    }
}
