//! What the core needs from the operating system.

pub(crate) mod background;
pub(crate) mod claims;
pub(crate) mod headroom;
pub(crate) mod mappings;
mod numa;
pub(crate) mod pages;
pub(crate) mod parallel;
pub(crate) mod random;
pub(crate) mod read_limit;
pub(crate) mod writes;
