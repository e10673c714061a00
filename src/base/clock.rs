//! The passing of time, which a simulation can take over.
#![deny(unsafe_code)]

use std::time::{Duration, Instant};

use super::watch::Watcher;

pub(crate) trait Clock: Send + Sync {
    fn now(&self) -> Instant;

    /// As [`Watcher::wait`].
    fn sleep(&self, watcher: &Watcher, timeout: Duration) -> bool;
}

pub(crate) struct SystemClock;

impl Clock for SystemClock {
    fn now(&self) -> Instant {
        Instant::now()
    }

    fn sleep(&self, watcher: &Watcher, timeout: Duration) -> bool {
        watcher.wait(timeout)
    }
}
