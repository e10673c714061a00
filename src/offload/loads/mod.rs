//! Bringing weights from the image into the working set, through the core's fetcher.

mod loader;
mod row_cache;
mod working_set;

pub(super) use self::loader::{Loader, Ticket, keep_last};
pub(super) use self::row_cache::{Kept, RowCache};
pub(super) use self::working_set::{Load, Path, WorkingSet};
