//! The memory beneath a heap's addresses: the page table, its extents, and stitches.

pub mod directory;
mod extent;
mod stitches;
mod supply;
mod table;
mod tiling;

pub(crate) use self::extent::{Extent, Hold};
pub(crate) use self::stitches::Stitches;
pub(crate) use self::supply::Supply;
pub(crate) use self::table::{PageState, PageTable};
pub(crate) use self::tiling::Tiling;
