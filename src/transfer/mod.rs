//! Moving ranges between memory and a store.
//!
//! Chunks travel in batches. A [`Transfer`] has *lanes*, which are streams, and a ring of staging on
//! the device for packed bytes. If the device can reach the store, some lanes have the copies
//! and the others have the kernels. Otherwise each lane has a thread, which passes batches through the
//! lane's pinned slot.
//!
//! [`Save`] is the one way into a store, and [`Transfer::fetch`] is the one way out.

mod fetch;
mod lanes;
mod options;
mod progress;
mod read;
mod restore;
mod save;
mod shape;
mod staging;
mod survey;

use std::sync::Arc;

pub(crate) use self::fetch::{Fetch, decode};
pub(crate) use self::lanes::{Needs, Transfer, Transfers, prepare};
pub(crate) use self::options::{Options, RamGauge};
pub(crate) use self::progress::{Progress, Waiter};
pub(crate) use self::read::Readers;
pub(crate) use self::restore::Restore;
pub(crate) use self::save::{Save, Saved};
pub(crate) use self::shape::Shape;
use crate::base::units::{Address, Bytes};
use crate::codec::{Code, Encoding, Task};
use crate::driver::Event;
use crate::store::Record;

pub(crate) type Events = Vec<Arc<Event>>;

/// The most device memory that the two directions of a swap take for staging.
pub(crate) const MOST_STAGING: Bytes = Bytes(2 * (Shape::RING.staging().0 + survey::KEY_ROOM.0));

/// The kernel's work for one record, which is none if the record is stored as it is.
pub(crate) fn task(record: &Record, packed: Address, plain: Address) -> Option<Task> {
    let (code, pattern) = match record.encoding {
        Encoding::Raw => return None,
        Encoding::Repeat(pattern) => (Code::NONE, pattern),
        Encoding::Packed { code, .. } => (code, [0; 4]),
    };
    Some(Task {
        chunk: plain.0 as u64,
        packed: packed.0 as u64,
        len: record.chunk.len().0 as u32,
        packed_len: record.stored_len().0 as u32,
        code,
        pattern,
    })
}

fn stored_bytes(records: &[Arc<Record>]) -> Bytes {
    records.iter().map(|record| record.stored_len()).sum()
}
