//! A heap's contents, chunk by chunk, in host RAM or on disk.

mod disk;
mod ram;
mod store;

use std::borrow::Borrow;
use std::collections::BTreeMap;
use std::sync::Arc;

use smallvec::SmallVec;

use self::disk::Disk;
pub(crate) use self::ram::Ram;
pub(crate) use self::store::Store;
use crate::codec::{CHUNK, Digest, Encoding};
use crate::device::Device;
use crate::error::Result;
use crate::policy::Policy;
use crate::settings::Settings;
use crate::span_set::SpanSet;
use crate::system::pages::Pages;
use crate::system::parallel;
use crate::units::{Address, Bytes, Span};

const SPILLING_THREADS: usize = 6;

/// How and where one chunk is stored.
pub(crate) struct Record {
    pub chunk: Span,
    pub encoding: Encoding,
    pub digest: Option<Digest>,
    /// In the store. Several, when the record fills the gaps that others have left.
    pub places: SmallVec<[Span; 1]>,
    /// `None` until the bytes are there.
    pub seal: Option<Seal>,
}

/// A checksum of the stored bytes, where something else could have changed them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Seal(u64);

impl Record {
    pub fn new(chunk: Span, encoding: Encoding, digest: Option<Digest>) -> Self {
        let seal = matches!(encoding, Encoding::Repeat(_)).then_some(Seal(0));
        Self { chunk, encoding, digest, places: SmallVec::new(), seal }
    }

    pub fn stored_len(&self) -> Bytes {
        self.encoding.stored_len(self.chunk.len())
    }

    /// The stored length, padded as the store needs it.
    pub fn footprint(&self) -> Bytes {
        self.places.iter().map(|place| place.len()).sum()
    }

    /// Each place, with its offset into the stored bytes.
    pub fn parts(&self) -> impl Iterator<Item = (Bytes, Span)> {
        self.places.iter().scan(Bytes::ZERO, |offset, &place| {
            Some((std::mem::replace(offset, *offset + place.len()), place))
        })
    }

    fn matches(&self, fresh: &Self) -> bool {
        let is_known = self.seal.is_some() && self.digest.is_some();
        is_known && (self.chunk, self.digest) == (fresh.chunk, fresh.digest)
    }
}

/// A record, and the parts of its chunk that are wanted, each with its destination.
pub(crate) struct Read<'a> {
    pub record: &'a Record,
    pub parts: SmallVec<[(Span, Address); 1]>,
}

impl Borrow<Record> for Read<'_> {
    fn borrow(&self) -> &Record {
        self.record
    }
}

pub(crate) struct Backup {
    /// Whether it outlives a resume, so that fingerprints and pinning pay.
    pub is_retained: bool,
    records: BTreeMap<Address, Record>,
    store: Store,
    /// Places that the store holds and no record uses.
    spare: SpanSet,
    held: Bytes,
}

impl Backup {
    pub fn new(device: &Arc<Device>, policy: Policy, settings: &Settings) -> Result<Self> {
        Ok(Self::empty(Store::new(device, policy, settings)?, policy.retain))
    }

    fn empty(store: Store, is_retained: bool) -> Self {
        let (records, spare) = Default::default();
        Self { is_retained, records, store, spare, held: Bytes::ZERO }
    }

    /// A copy that is not retained, with the chunks still packed.
    pub fn copy_to_disk(&self, settings: &Settings) -> Result<Self> {
        let mut copy = Self::empty(Store::Disk(Disk::new(settings)?), false);
        let sealed = self.records().filter(|record| record.seal.is_some());
        copy.revise(sealed.map(|it| Record::new(it.chunk, it.encoding, None)).collect(), |_| {
            false
        })?;
        let buffers = (0..SPILLING_THREADS).map(|_| Pages::new(CHUNK));
        let buffers = buffers.collect::<Result<Vec<_>>>()?;
        let (disk, records) = copy.unsealed();
        parallel::drain(buffers, records.into_iter().map(Ok), |buffer, record| {
            self.store.read(&[&self.records[&record.chunk.start]], buffer.as_mut_slice())?;
            disk.write(&mut [record], buffer.as_mut_slice())
        })?;
        Ok(copy)
    }

    pub fn store(&self) -> &Store {
        &self.store
    }

    pub fn records(&self) -> impl Iterator<Item = &Record> {
        self.records.values()
    }

    /// The store, and the records whose bytes it has yet to get.
    pub fn unsealed(&mut self) -> (&Store, Vec<&mut Record>) {
        (&self.store, self.records.values_mut().filter(|record| record.seal.is_none()).collect())
    }

    /// The bytes held in RAM and on disk.
    pub fn held(&self) -> (Bytes, Bytes) {
        if self.store.is_disk() { (Bytes::ZERO, self.held) } else { (self.held, Bytes::ZERO) }
    }

    pub fn retain_only(&mut self, keeps: impl Fn(Span) -> bool) {
        self.drop_records(|record| !keeps(record.chunk));
    }

    /// Makes `fresh`, which is in order, the records of every chunk but those that are `elsewhere`.
    /// One that matches its predecessor stays sealed; the others get places, which may be its.
    pub fn revise(
        &mut self,
        mut fresh: Vec<Record>,
        elsewhere: impl Fn(Span) -> bool,
    ) -> Result<()> {
        if let Store::Ram(ram) = &mut self.store {
            ram.wait_for_readers();
        }
        let budget = fresh.iter().map(|record| record.chunk.len()).sum::<Bytes>() * 51 / 50;
        self.drop_records(|old| {
            let successor = fresh.binary_search_by_key(&old.chunk.start, |new| new.chunk.start);
            !elsewhere(old.chunk) && !successor.is_ok_and(|index| old.matches(&fresh[index]))
        });
        if self.held > budget {
            self.shed(Span::ALL);
        }
        if self.held > budget && !self.spare.is_empty() {
            // Pinned memory goes back only by the segment, and survivors are spread over them.
            self.retain_only(&elsewhere);
            self.shed(Span::ALL);
        }

        fresh.retain(|record| !self.records.contains_key(&record.chunk.start));
        let granule = self.store.granule();
        let footprint = |record: &Record| record.stored_len().round_up(granule);
        let spare = self.spare.iter().map(Span::len).sum();
        let lacking = fresh.iter().map(footprint).sum::<Bytes>().saturating_sub(spare);
        for place in self.store.grow(lacking)? {
            self.held += place.len();
            self.spare.insert(place);
        }
        for mut record in fresh {
            record.places = self.take_spare(footprint(&record));
            self.records.insert(record.chunk.start, record);
        }
        Ok(())
    }

    /// Drops the records that `freed` touches and that lie wholly in `dead`.
    pub fn forget(&mut self, freed: Span, dead: Span, shed: bool) {
        let first = freed.start.round_down(CHUNK).max(dead.start);
        let touched = self.records.range(first..freed.end).map(|(_, record)| record.chunk);
        let doomed: Vec<_> = touched.filter(|chunk| chunk.end <= dead.end).collect();
        for chunk in doomed {
            for place in self.records.remove(&chunk.start).into_iter().flat_map(|r| r.places) {
                let run = self.spare.insert(place);
                if shed {
                    self.shed(run);
                }
            }
        }
    }

    /// The reads that make up `copies`, in order, or `None` if the backup lacks any of the bytes.
    pub fn reads(&self, copies: &[(Span, Address)]) -> Option<Vec<Read<'_>>> {
        let mut reads = BTreeMap::new();
        for &(span, to) in copies {
            let mut rest = span;
            while rest.non_empty().is_some() {
                let (&start, record) = self.records.range(..=rest.start).next_back()?;
                let part = record.chunk.intersect(rest).filter(|_| record.seal.is_some())?;
                let read = reads.entry(start).or_insert(Read { record, parts: SmallVec::new() });
                read.parts.push((part, to + (part.start - span.start)));
                rest.start = part.end;
            }
        }
        Some(reads.into_values().collect())
    }

    fn drop_records(&mut self, goes: impl Fn(&Record) -> bool) {
        self.records.retain(|_, record| {
            let goes = goes(record);
            for &place in record.places.iter().filter(|_| goes) {
                self.spare.insert(place);
            }
            !goes
        });
    }

    fn take_spare(&mut self, mut len: Bytes) -> SmallVec<[Span; 1]> {
        let mut places = SmallVec::new();
        while len > Bytes::ZERO {
            let Some(run) = self.spare.iter().next() else { break };
            let place = run.head(len);
            drop(self.spare.carve(run, place));
            len -= place.len();
            places.push(place);
        }
        places
    }

    /// Gives the system the spare places within `span`, as far as the store can.
    fn shed(&mut self, span: Span) {
        for run in self.spare.within(span).collect::<Vec<_>>() {
            if self.store.release(run) {
                self.spare.remove(run);
                self.held -= run.len();
            }
        }
    }
}
