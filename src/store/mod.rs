//! Where absent bytes live: a heap's contents, chunk by chunk, in host RAM, on disk or in a checkpoint.

mod decoder;
mod disk;
mod files;
mod medium;
mod origin;
mod origin_file;
mod ram;
mod record;
mod replacing;
mod view;

use std::collections::BTreeMap;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

pub(crate) use self::decoder::Decoder;
use self::disk::Disk;
pub(crate) use self::files::{ScratchFiles, map_scratch};
pub(crate) use self::medium::Store;
pub(crate) use self::origin::{Origin, Piece};
pub(crate) use self::origin_file::OriginFile;
pub(crate) use self::ram::Ram;
use self::record::Seal;
pub(crate) use self::record::{Part, Read, Record, batches, footprint, with_offsets};
use self::view::Attached;
pub use self::view::View;
use crate::base::error::Result;
use crate::base::settings::Settings;
use crate::base::span_set::SpanSet;
use crate::base::system::claims::Claim;
use crate::base::system::pages::Pages;
use crate::base::system::parallel;
use crate::base::units::{Address, Bytes, Span};
use crate::checkpoint::Reader;
use crate::codec::CHUNK;
use crate::driver::Device;

const SPILLING_THREADS: usize = 6;

/// What a policy comes to for one new backup.
#[derive(Clone, Copy)]
pub(crate) struct Placement {
    pub is_on_disk: bool,
    pub is_retained: bool,
}

/// How many bytes a backup has in each place.
#[derive(Clone, Copy, Default)]
pub(crate) struct Holdings {
    pub in_ram: Bytes,
    pub on_disk: Bytes,
    pub in_checkpoints: Bytes,
}

/// The records of one heap's chunks, and the store that has their bytes.
pub(crate) struct Backup {
    /// Whether the backup outlives a resume, so that fingerprints and pinning are worth their cost.
    pub is_retained: bool,
    records: BTreeMap<Address, Arc<Record>>,
    store: Store,
    /// Places that the store holds and no record uses.
    spare: SpanSet,
    /// The viewed blocks, by their starts.
    views: BTreeMap<Address, Attached>,
    held: Bytes,
    /// The total length of the chunks that have an [`Origin`].
    in_checkpoints: Bytes,
}

impl Backup {
    pub fn new(
        device: &Arc<Device>,
        placement: Placement,
        settings: &Settings,
        files: &ScratchFiles,
    ) -> Result<Self> {
        Ok(Self::empty(Store::new(device, placement, settings, files)?, placement.is_retained))
    }

    fn empty(store: Store, is_retained: bool) -> Self {
        let (records, spare, views, held, in_checkpoints) = Default::default();
        Self { is_retained, records, store, spare, views, held, in_checkpoints }
    }

    /// A copy of the records within `pages`, whose chunks are still packed. The copy shares all the
    /// records that are in a checkpoint, and is retained only if there are some.
    pub fn copy_to_disk(
        &self,
        pages: &SpanSet,
        settings: &Settings,
        files: &ScratchFiles,
    ) -> Result<Self> {
        let mut copy = Self::empty(Store::Disk(Disk::new(settings, files)?), false);
        copy.insert(self.records.values().filter(|record| record.origin.is_some()).cloned());
        let wanted = pages.iter().flat_map(|run| self.records_in(run));
        let unsaved = copy.add(
            wanted.map(|record| Record::new(record.chunk, record.encoding, None)).collect(),
            Bytes::ZERO,
        )?;
        let buffers = (0..SPILLING_THREADS).map(|_| Pages::new(CHUNK));
        let buffers = buffers.collect::<Result<Vec<_>>>()?;
        parallel::drain(buffers, unsaved.into_iter().map(Ok), |buffer, record| {
            let old = [&*self.records[&record.chunk.start]];
            self.store.read(&old, buffer.as_mut_slice(), &mut Reader::default())?;
            // SAFETY: each record goes to one thread.
            unsafe { copy.store.write(&[record], buffer.as_mut_slice()) }
        })?;
        Ok(copy)
    }

    /// Shares the records within `span` with a backup that is only read, if they are in pinned RAM.
    pub fn mirror_into(&self, mirror: &mut Option<Self>, span: Span) {
        let Some(ram) = self.store.pinned() else { return };
        let new = || Self::empty(Store::Ram(Ram::new(&ram.device, true)), true);
        let mirror = mirror.get_or_insert_with(new);
        if let Store::Ram(shared) = &mut mirror.store {
            shared.mirror(ram);
        }
        // The host reads a checkpoint's records itself, which takes too long for a mirror's lock.
        mirror.insert(self.records_in(span).filter(|record| record.origin.is_none()).cloned());
    }

    pub fn wait_for_readers(&mut self) {
        if let Store::Ram(ram) = &mut self.store {
            ram.wait_for_readers();
        }
    }

    pub fn store(&self) -> &Store {
        &self.store
    }

    pub fn is_empty(&self) -> bool {
        self.records.is_empty()
    }

    /// The records that start within `span`, in order.
    pub fn records_in(&self, span: Span) -> impl Iterator<Item = &Arc<Record>> {
        self.records.range(span.range()).map(|(_, record)| record)
    }

    fn records_outside(&self, pages: &SpanSet) -> impl Iterator<Item = &Arc<Record>> {
        pages.gaps(Span::ALL).flat_map(|gap| self.records_in(gap))
    }

    /// The bytes that the store holds, whether or not records use them.
    pub fn held(&self) -> Bytes {
        self.held
    }

    pub fn holdings(&self) -> Holdings {
        let on_disk = if self.store.is_disk() { self.held } else { Bytes::ZERO };
        Holdings { in_ram: self.held - on_disk, on_disk, in_checkpoints: self.in_checkpoints }
    }

    /// The bytes that the store holds for the records within `pages`, or for none.
    pub fn held_for(&self, pages: &SpanSet) -> Bytes {
        let places = self.records_outside(pages).flat_map(|record| &record.places);
        self.held - places.map(|place| place.len()).sum()
    }

    /// Drops the records that start within `span` and are `chosen`. Their places become spare.
    pub fn remove(&mut self, span: Span, chosen: impl Fn(&Record) -> bool) -> Vec<Span> {
        let mut removed = self.take(span, chosen);
        removed.retain(|record| self.place_in_view(record.chunk).is_none());
        let places = removed.iter().flat_map(|record| record.places.clone());
        places.map(|place| self.spare.insert(place)).collect()
    }

    /// The same, except that the records keep their places.
    pub fn take(&mut self, span: Span, chosen: impl Fn(&Record) -> bool) -> Vec<Arc<Record>> {
        let taken: Vec<_> =
            self.records_in(span).filter(|record| chosen(record)).cloned().collect();
        for record in &taken {
            self.records.remove(&record.chunk.start);
            self.in_checkpoints -= record.len_in_checkpoint();
        }
        taken
    }

    /// Drops the records within `span` that do not match one of `fresh`, which is in order.
    pub fn remove_changed(&mut self, span: Span, fresh: &[Record]) {
        self.remove(span, |old| {
            let successor = fresh.binary_search_by_key(&old.chunk.start, |new| new.chunk.start);
            !successor.is_ok_and(|index| old.matches(&fresh[index]))
        });
    }

    /// Whether the store holds more than it would need for `len` raw bytes in `pages`, and for the
    /// records that it has elsewhere.
    pub fn is_oversized(&self, pages: &SpanSet, len: Bytes) -> bool {
        let elsewhere = self.records_outside(pages).map(|record| record.chunk.len()).sum();
        self.held > (len + elsewhere) * 51 / 50
    }

    /// Gives spare places back if the store [is oversized](Self::is_oversized). That may drop the
    /// records within `pages`.
    pub fn shrink(&mut self, pages: &SpanSet, len: Bytes) {
        if self.is_oversized(pages, len) {
            self.shed(Span::ALL);
            if self.is_oversized(pages, len) && !self.spare.is_empty() {
                // Pinned memory goes back only by the segment, and each segment may be partly used.
                pages
                    .iter()
                    .for_each(|run| drop(self.remove(run, |record| record.origin.is_none())));
                self.shed(Span::ALL);
            }
        }
    }

    /// Finds places for those of `fresh` that are not here already, and returns the records whose
    /// bytes the store has yet to get. If the store has to grow, it grows by `slack` more.
    pub fn add(&mut self, mut fresh: Vec<Record>, slack: Bytes) -> Result<Vec<Arc<Record>>> {
        fresh.retain(|record| !self.records.contains_key(&record.chunk.start));
        let granule = self.store.granule();
        let footprint = |record: &Record| record.stored_len().round_up(granule);
        let unviewed = fresh.iter().filter(|record| self.place_in_view(record.chunk).is_none());
        self.make_room(unviewed.map(footprint).sum(), slack)?;
        let placed = fresh.into_iter().map(|mut record| {
            record.places = match self.place_in_view(record.chunk) {
                Some(place) => [place].into(),
                None => self.spare.take_lowest(footprint(&record)),
            };
            let record = Arc::new(record);
            self.records.insert(record.chunk.start, record.clone());
            record
        });
        Ok(placed.filter(|record| !record.is_sealed()).collect())
    }

    /// Makes `len` bytes of places spare and writable.
    fn make_room(&mut self, len: Bytes, slack: Bytes) -> Result<()> {
        self.wait_for_readers();
        if let lacking @ Bytes(1..) = len.saturating_sub(self.spare.len()) {
            for place in self.store.grow(lacking + slack)? {
                self.held += place.len();
                self.spare.insert(place);
            }
        }
        Ok(())
    }

    /// The claim to the RAM that the store has grown by. Hold it until the records are written.
    pub fn take_claim(&mut self) -> Option<Claim> {
        let Store::Ram(ram) = &mut self.store else { return None };
        ram.claim.take()
    }

    /// Adds records that have their places or an [`Origin`], in addresses that have no records.
    pub fn insert(&mut self, records: impl IntoIterator<Item = Arc<Record>>) {
        for record in records {
            self.is_retained |= record.origin.is_some();
            self.in_checkpoints += record.len_in_checkpoint();
            self.records.insert(record.chunk.start, record);
        }
    }

    /// Drops the records within `pages` whose files have been written to. A save of those pages then
    /// keeps their chunks itself, and nothing is lost.
    pub fn distrust_changed_files(&mut self, pages: &SpanSet) {
        let origins =
            pages.iter().flat_map(|run| self.records_in(run)).flat_map(|record| &record.origin);
        let mut verdicts = FxHashMap::default();
        for file in origins.flat_map(|origin| origin.files()) {
            verdicts.entry(Arc::as_ptr(file)).or_insert_with(|| file.is_unchanged());
        }
        if verdicts.values().all(|&is_unchanged| is_unchanged) {
            return;
        }
        let is_stale = |record: &Record| {
            record
                .origin
                .iter()
                .flat_map(|origin| origin.files())
                .any(|file| !verdicts[&Arc::as_ptr(file)])
        };
        pages.iter().for_each(|run| drop(self.remove(run, is_stale)));
    }

    /// Frees the records that `freed` touches and that lie wholly in `dead`, which includes `freed`.
    pub fn forget(&mut self, freed: Span, dead: Span) {
        self.detach(freed, |_, _| true);
        let touched = Span::between(freed.start.round_down(CHUNK).max(dead.start), freed.end);
        for run in self.remove(touched, |record| record.chunk.end <= dead.end).into_iter().rev() {
            self.shed(run);
        }
    }

    /// The reads that make up `copies`, in order, or `None` if the backup lacks any of the bytes.
    pub fn reads(&self, copies: &[(Span, Address)]) -> Option<Vec<Read<'_>>> {
        let mut reads = BTreeMap::new();
        for (copy, &(span, to)) in copies.iter().enumerate() {
            let mut rest = span;
            while rest.non_empty().is_some() {
                let (&start, record) = self.records.range(..=rest.start).next_back()?;
                let part = record.chunk.intersect(rest).filter(|_| record.is_sealed())?;
                let read = reads.entry(start).or_insert(Read { record, parts: SmallVec::new() });
                read.parts.push(Part { from: part, to: to + (part.start - span.start), copy });
                rest.start = part.end;
            }
        }
        Some(reads.into_values().collect())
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
