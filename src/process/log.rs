//! Keeps the core's `tracing` events until the host takes them.
//!
//! Events are raised with locks held, so they cannot be handed to Python there and then.

use std::collections::VecDeque;
use std::fmt::{Debug, Write};
use std::time::SystemTime;

use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Level, Metadata, Subscriber};

use crate::base::error::MISUSE;

/// The log keeps this many of the newest entries.
const MOST: usize = 1024;

pub(crate) struct Entry {
    pub level: Level,
    pub is_misuse: bool,
    pub time: SystemTime,
    pub message: String,
}

pub(super) type Log = VecDeque<Entry>;

pub(crate) fn take() -> Log {
    std::mem::take(&mut *super::current().log.lock())
}

pub(super) struct Keeper;

impl Subscriber for Keeper {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event()
    }

    fn event(&self, event: &Event<'_>) {
        let mut message = String::new();
        event.record(&mut |_: &Field, value: &dyn Debug| _ = write!(message, "{value:?}"));
        let mut log = super::current().log.lock();
        if log.len() == MOST {
            log.pop_front();
        }
        let (level, is_misuse) = (*event.metadata().level(), event.metadata().target() == MISUSE);
        log.push_back(Entry { level, is_misuse, time: SystemTime::now(), message });
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

#[cfg(test)]
mod tests {
    use crate::base::error::log_panic;

    #[test]
    fn a_panic_during_a_free_is_logged() {
        crate::process::core();
        assert_eq!(log_panic(|| panic!("a broken heap")), None::<()>);
        let mut entries = super::take();
        entries.retain(|entry| entry.message.ends_with("a broken heap"));
        assert!(entries.iter().any(|entry| entry.message.contains(file!())));
        assert!(entries.iter().any(|entry| entry.message.contains("was not freed")));
    }
}
