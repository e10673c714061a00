//! What the core needs from the operating system.

pub(crate) mod background;
pub(crate) mod headroom;
pub(crate) mod pages;
pub(crate) mod parallel;
pub(crate) mod random;
