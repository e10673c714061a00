//! Tags, regions and their switches. This is the lowest layer that calls back into the host.

pub mod core;
pub(crate) mod tag;
mod turns;
