//! How one chunk of a heap is stored.

use std::borrow::Borrow;
use std::sync::OnceLock;

use smallvec::SmallVec;

use super::Origin;
use crate::base::system::pages::page_size;
use crate::base::units::{Address, Bytes, Span};
use crate::codec::{Digest, Encoding};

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
        let digest = self.origin.as_ref().map_or(self.digest, |it| it.digest.get().copied());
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

impl Borrow<Record> for Read<'_> {
    fn borrow(&self) -> &Record {
        self.record
    }
}
