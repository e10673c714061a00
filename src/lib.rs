//! The virtual-memory core of tms: give memory back, and take it again at the same addresses.
//!
//! It knows nothing of torch. [`Core`] is the way in; `docs/architecture.md` is the map.

pub mod backend;
mod backup;
mod bridge;
pub mod codec;
mod core;
mod device;
mod directory;
mod error;
mod heap;
mod ipc;
mod policy;
mod process;
mod residency;
mod settings;
mod span_set;
mod stats;
mod switch;
mod system;
mod tag;
pub mod trace;
mod transfer;
mod units;
mod watch;

pub use crate::core::{Contents, Core, Freed, Route};
pub use crate::device::{Class, Gauge, Ledger, Meter};
pub use crate::error::{Error, Result};
pub use crate::heap::{Segment, Size};
pub use crate::ipc::{Export, Import};
pub use crate::policy::{BackupKind, Policy};
pub use crate::residency::{Lease, Occupancy, Owner, Residency, Terms};
pub use crate::settings::{Packing, Settings};
pub use crate::stats::{Activity, Stats, Usage};
pub use crate::switch::{Pending, Report};
pub use crate::units::{Address, Bytes, Span};
pub use crate::watch::Completion;
