//! Moving ranges between a heap's pages and its store.
//!
//! Chunks travel in batches, and a batch goes down one *lane*. A lane is a stream with a slot of
//! device staging for packed bytes. If the device cannot reach the store, the lane also has a pinned
//! slot on the host, and a thread that fills or empties that slot. The steps of one lane follow each
//! other, and the other lanes keep the link busy meanwhile. If the device can reach the store, one
//! lane has all the copies and the others have the kernels.

mod image;
mod lanes;
pub(crate) mod load;
mod options;
mod progress;
mod read;
mod restore;
mod save;
mod schedule;
mod shape;
mod survey;

use std::borrow::Borrow;
use std::sync::Arc;

pub(crate) use self::image::Image;
pub(crate) use self::lanes::{Needs, Transfer, Transfers, prepare};
pub(crate) use self::options::{Options, RamGauge};
pub(crate) use self::progress::{Progress, Waiter};
pub(crate) use self::read::{ReaderCache, read};
pub(crate) use self::restore::Restore;
pub(crate) use self::save::{Save, Saved};
use self::shape::Shape;
use crate::base::units::{Address, Bytes, Span, coalesce};
use crate::codec::{Code, Encoding, MAX_TASKS, Task};
use crate::driver::Lane;
use crate::store::{Ram, Record};

type Batch = [Arc<Record>];

/// The most device memory that the two directions of a swap take for staging.
pub(crate) const MOST_STAGING: Bytes = Bytes(2 * Shape::RING.staging().0 + survey::KEY_ROOM.0);

/// Cuts `records` into batches that each fit a slot and one kernel launch.
fn batches<T: Borrow<Record>>(mut records: &[T], slot: Bytes) -> impl Iterator<Item = &[T]> {
    std::iter::from_fn(move || {
        let fits = |&(record, offset): &(&Record, Bytes)| offset + record.footprint() <= slot;
        let count = with_offsets(records).take(MAX_TASKS).take_while(fits).count();
        records.split_off(..count).filter(|batch| !batch.is_empty())
    })
}

/// The lane for the kernel of the batch with this number, when the first lane has all the copies.
fn kernel_lane(lanes: &[Lane], number: usize) -> &Lane {
    number.checked_rem(lanes.len() - 1).map_or(&lanes[0], |turn| &lanes[1 + turn])
}

/// Each record with its offset into a slot.
fn with_offsets(batch: &[impl Borrow<Record>]) -> impl Iterator<Item = (&Record, Bytes)> {
    batch.iter().map(Borrow::borrow).scan(Bytes::ZERO, |offset, record: &Record| {
        Some((record, std::mem::replace(offset, *offset + record.footprint())))
    })
}

/// The copies that carry a batch over the link, as pairs of device and host addresses. Raw chunks
/// need no staging; with no `staging`, packed ones stay on the host.
fn crossings(
    batch: &[impl Borrow<Record>],
    staging: Option<Address>,
    host: HostEnd<'_>,
) -> Vec<(Span, Address)> {
    let mut crossings = Vec::new();
    for (record, offset) in with_offsets(batch) {
        let start = match (record.encoding, staging) {
            (Encoding::Raw, _) => record.chunk.start,
            (Encoding::Packed { .. }, Some(staging)) => staging + offset,
            _ => continue,
        };
        match host {
            HostEnd::Slot(slot) => {
                crossings.push((Span::new(start, record.stored_len()), slot + offset));
            }
            HostEnd::Store(store) => crossings.extend(record.parts().map(|(within, place)| {
                (Span::new(start + within, place.len()), store.locate(place).start)
            })),
        }
    }
    coalesce(crossings)
}

#[derive(Clone, Copy)]
enum HostEnd<'a> {
    Slot(Address),
    Store(&'a Ram),
}

/// The kernel's work for a batch whose packed bytes are in `slot`.
fn tasks(batch: &[impl Borrow<Record>], slot: Address) -> Vec<Task> {
    let tasks = with_offsets(batch).map(|(it, offset)| task(it, slot + offset, it.chunk.start));
    tasks.flatten().collect()
}

/// The kernel's work for one record, which is none if the record is stored as it is.
fn task(record: &Record, packed: Address, plain: Address) -> Option<Task> {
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

fn stored_bytes(records: &[impl Borrow<Record>]) -> Bytes {
    records.iter().map(|record| record.borrow().stored_len()).sum()
}
