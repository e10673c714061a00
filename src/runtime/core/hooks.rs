//! The ways in which the core calls the layers above it.

use super::Shortage;
use crate::base::error::Result;
use crate::base::units::{Address, Bytes, Span};
use crate::driver::{Device, DeviceId, Stream};
use crate::heap::Account;

/// The framework whose tensors the core serves. It is called with no lock held but the turns of tags.
pub trait Host: Send + Sync {
    /// Empties its own caches on a device that has run out.
    fn reclaim(&self, _device: DeviceId) {}

    /// Runs the program's own callbacks, and returns whether one asks for another attempt.
    fn rescue(&self, _: &Shortage) -> bool {
        false
    }

    /// Brings its accounts up to date, ahead of a change that it has not asked for.
    fn settle(&self) {}

    /// The answer of [`crate::Core::closed`] for the tag may have changed.
    fn reseal(&self, _tag: &str) {}

    /// [`crate::Core::is_any_arriving`] has become true.
    fn expect_arrivals(&self) {}
}

impl Host for () {}

/// A client that shares memory with other processes.
pub(crate) trait Sharer: Send + Sync {
    /// Takes note of all that those processes have let go by now. No heap is locked.
    fn catch_up(&self);

    /// Lets `peer` reach the memory that they have on `device`.
    fn share(&self, device: &Device, peer: DeviceId) -> Result<()>;
}

/// A client that holds memory which it can do without. It is called with no lock held but turns.
pub(crate) trait Yielder: Send + Sync {
    /// Returns whether it has freed any memory on `device`. `wanted` is what has been lacking.
    fn give_way(&self, device: DeviceId, wanted: Bytes) -> bool;
}

/// Something that has happened to a tag's memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Change {
    Allocate(Span, DeviceId, Stream),
    Free(Address),
    RecordStream(Address, DeviceId, Stream),
    Trim(DeviceId),
    Pause,
    Resume,
}

/// A client that hears of every change. A heap may be locked, so it must not call the core.
pub(crate) trait Tracer: Send + Sync {
    fn is_on(&self) -> bool;

    /// The account has the change in it already.
    fn record(&self, change: Change, account: &Account);
}
