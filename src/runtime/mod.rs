//! Tags, regions, residency, offloads, sharing and traces. Only this layer calls back into the host.

pub mod core;
pub(crate) mod group;
pub mod ipc;
pub mod offload;
pub mod process;
pub mod replay;
pub mod residency;
mod tag;
pub mod trace;
mod turns;
