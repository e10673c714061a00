//! How one chunk of a heap is stored.

use std::borrow::Borrow;
use std::sync::OnceLock;

use smallvec::SmallVec;

use super::Origin;
use crate::base::system::pages::page_size;
use crate::base::units::{Address, Bytes, Span, coalesce};
use crate::codec::{Digest, Encoding, MAX_TASKS, Pattern};

/// How and where one chunk is stored.
pub(crate) struct Record {
    pub chunk: Span,
    pub encoding: Encoding,
    pub digest: Option<Digest>,
    /// Where the bytes are in the store. A record that fills gaps has several places.
    pub places: SmallVec<[Span; 1]>,
    /// A chunk that is read from a checkpoint has this in place of places.
    pub origin: Option<Box<Origin>>,
    /// It is set once the bytes are in the store.
    pub(super) seal: OnceLock<Seal>,
}

/// A checksum of the stored bytes if they are on disk, where another program could change them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Seal(pub u64);

impl Record {
    pub fn new(chunk: Span, encoding: Encoding, digest: Option<Digest>) -> Self {
        let is_stored = matches!(encoding, Encoding::Repeat(_));
        let seal = if is_stored { Seal(0).into() } else { OnceLock::new() };
        Self { chunk, encoding, digest, places: SmallVec::new(), origin: None, seal }
    }

    pub fn from_checkpoint(chunk: Span, origin: Origin) -> Self {
        Self {
            origin: Some(origin.into()),
            seal: Seal(0).into(),
            ..Self::new(chunk, Encoding::Raw, None)
        }
    }

    pub fn is_packed(&self) -> bool {
        matches!(self.encoding, Encoding::Packed { .. })
    }

    pub fn stored_len(&self) -> Bytes {
        self.encoding.stored_len(self.chunk.len())
    }

    pub(super) fn len_in_checkpoint(&self) -> Bytes {
        self.origin.as_ref().map_or(Bytes::ZERO, |_| self.chunk.len())
    }

    /// The stored length, padded as the store needs it.
    pub fn footprint(&self) -> Bytes {
        match self.origin {
            Some(_) => self.chunk.len().round_up(page_size()),
            None => self.places.iter().map(|place| place.len()).sum(),
        }
    }

    /// Each place, with its offset into the stored bytes.
    pub fn parts(&self) -> impl Iterator<Item = (Bytes, Span)> {
        self.places.iter().scan(Bytes::ZERO, |offset, &place| {
            Some((std::mem::replace(offset, *offset + place.len()), place))
        })
    }

    pub fn is_sealed(&self) -> bool {
        self.seal.get().is_some()
    }

    pub(super) fn matches(&self, fresh: &Self) -> bool {
        let digest =
            self.origin.as_ref().map_or(self.digest, |origin| origin.digest.get().copied());
        self.is_sealed() && digest.is_some() && (self.chunk, digest) == (fresh.chunk, fresh.digest)
    }
}

/// A record, and the parts of its chunk that are wanted.
pub(crate) struct Read<'a> {
    pub record: &'a Record,
    pub parts: SmallVec<[Part; 1]>,
}

#[derive(Clone, Copy)]
pub(crate) struct Part {
    pub from: Span,
    pub to: Address,
    /// The number of the caller's copy that this is a part of.
    pub copy: usize,
}

impl Part {
    /// The same part, once the bytes of its `chunk` lie at `start`.
    pub fn moved(self, chunk: Span, start: Address) -> Self {
        Self { from: Span::new(start + (self.from.start - chunk.start), self.from.len()), ..self }
    }

    /// The fewest copies that bring `parts`. Two destinations may be neighbours from different
    /// allocations, and CUDA refuses a copy that runs from one allocation into the next.
    pub fn copies(parts: &[Self]) -> impl Iterator<Item = (Span, Address)> {
        let runs = parts.chunk_by(|a, b| a.copy == b.copy);
        runs.flat_map(|run| coalesce(run.iter().map(|part| (part.from, part.to))))
    }
}

impl<'a> Read<'a> {
    pub fn all_of(record: &'a Record, to: Address) -> Self {
        Self { record, parts: [Part { from: record.chunk, to, copy: 0 }].into() }
    }

    /// The destination, if it takes the whole chunk and is aligned as unpacking needs.
    pub fn whole(&self) -> Option<Address> {
        let [Part { from, to, .. }] = self.parts[..] else { return None };
        (from == self.record.chunk && to.0.is_multiple_of(size_of::<Pattern>())).then_some(to)
    }
}

impl Borrow<Record> for Read<'_> {
    fn borrow(&self) -> &Record {
        self.record
    }
}

/// Cuts `items` into batches for one kernel launch. A batch of several items has a `size` of at most `most`.
pub(crate) fn batches<T>(
    mut items: &[T],
    most: Bytes,
    size: impl Fn(&T) -> Bytes,
) -> impl Iterator<Item = &[T]> {
    std::iter::from_fn(move || {
        let mut total = Bytes::ZERO;
        let fits = |item: &&T| {
            total += size(item);
            total <= most
        };
        items.split_off(..items.iter().take(MAX_TASKS).take_while(fits).count().max(1))
    })
}

/// Each record with its offset into a buffer that has their stored bytes one after another.
pub(crate) fn with_offsets(
    batch: &[impl Borrow<Record>],
) -> impl Iterator<Item = (&Record, Bytes)> {
    batch.iter().map(Borrow::borrow).scan(Bytes::ZERO, |offset, record: &Record| {
        Some((record, std::mem::replace(offset, *offset + record.footprint())))
    })
}

/// The length of that buffer.
pub(crate) fn footprint(batch: &[impl Borrow<Record>]) -> Bytes {
    batch.iter().map(|record| record.borrow().footprint()).sum()
}
