//! The virtual-memory core of tms: give memory back, and take it again at the same addresses.
//!
//! It knows nothing of torch. [`Core`] is the way in, and `docs/architecture.md` is the map.

// The layers, from the bottom. Each imports only from those before it, as `tests/layers.rs` checks.
// The blank lines keep rustfmt from sorting them.

mod base;

pub mod codec;

pub mod checkpoint;

pub mod driver;

mod alloc;

mod store;

mod pages;

mod transfer;

mod heap;

mod switching;

mod runtime;

mod loading;

mod ipc;

mod trace;

mod offload;

mod group;

mod residency;

mod process;

mod ffi;

pub use crate::alloc::Size;
pub use crate::base::error::{Error, Result};
pub use crate::base::policy::{BackupKind, Policy};
pub use crate::base::settings::{Packing, Settings};
pub use crate::base::stats::{Activity, Stats, Usage};
pub use crate::base::system::headroom::HostRam;
pub use crate::base::units::{Address, Bytes, Span};
pub use crate::base::watch::Completion;
pub use crate::driver::{Class, Gauge, Ledger, Meter};
pub use crate::heap::{Amount, Contents, Segment};
pub use crate::ipc::{Export, Import, Ipc, RemoteBlocks};
pub use crate::loading::{Destination, overwrite};
pub use crate::offload::{Offload, OffloadStats, OffloadTerms, Source};
pub use crate::process::unordered;
pub use crate::residency::{Lease, Occupancy, Owner, PassLease, Readiness, Residency, Terms};
pub use crate::runtime::core::{Closed, Core, Freed, Hold, Host, Route, Shortage, Side, Switch};
pub use crate::store::View;
pub use crate::switching::{Pending, Report};
pub use crate::trace::{Ending, Recorder, Replay, replay, timeline};
