//! Blocks that begin their life paused, with their contents in a checkpoint or in the heap's backup.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::{Checkout, HeapContext};
use crate::alloc::Size;
use crate::base::error::{Error, Result};
use crate::base::system::pages::Pages;
use crate::base::system::parallel;
use crate::base::units::{Bytes, PAGE, Span};
use crate::checkpoint::{Location, Reader};
use crate::codec::CHUNK;
use crate::driver::Stream;
use crate::pages::PageState;
use crate::store::{Backup, Origin, OriginFile, Piece, Record};
use crate::transfer::Options;

impl Checkout {
    /// Places a paused block for each of `lens`, of which none is zero, one after another. The blocks
    /// take no memory, and the caller gives them their contents or frees them.
    pub fn place_paused(&mut self, lens: &[Bytes], stream: Stream) -> Result<Vec<Span>> {
        self.forget_freed();
        self.detach_freed_views();
        let heap = &self.heap;
        let alignment = heap.device.traits.alignment;
        let size = |&requested: &Bytes| Size { len: requested.round_up(alignment), requested };
        let sizes: Vec<_> = lens.iter().map(size).collect();
        let len: Bytes = sizes.iter().map(|size| size.len).sum();

        let mut guard = heap.lock();
        let state = &mut *guard;
        if state.is_closed {
            return Err(Error::InvalidState("the tag has been removed".into()));
        }
        let context = HeapContext { heap, stream, may_wait: false, is_replacing: false };
        let pages = state.find_vacancy(len.round_up(PAGE), context)?;
        let starts = state.addresses.place_all(stream, pages, &sizes);
        state.pages.set_state(pages, PageState::Absent);
        state.paused.change(&state.addresses, |paused| _ = paused.insert(pages.head(len)));
        state.activity.allocations += sizes.len();
        drop(guard);

        // A retained backup may still have the records of pages that were trimmed from here.
        self.backup.iter_mut().for_each(|backup| drop(backup.remove(pages, |_| true)));
        Ok(starts.into_iter().zip(lens).map(|(start, &len)| Span::new(start, len)).collect())
    }

    /// Makes files the backup of new `blocks`. It reads no data unless a file is open for writing.
    pub fn back_with_files(
        &mut self,
        blocks: &[Span],
        locations: &[Location],
        options: &Options,
    ) -> Result<()> {
        let (mut origins, mut files) = (BTreeMap::<_, Origin>::new(), BTreeMap::new());
        for (block, (file, offset)) in blocks.iter().zip(locations) {
            let new = || Arc::new(OriginFile::new(file, &self.heap.device));
            let from = files.entry(Arc::as_ptr(file)).or_insert_with(new);
            for part in block.split_aligned(CHUNK) {
                let chunk = part.start.round_down(CHUNK);
                origins.entry(chunk).or_default().pieces.push(Piece {
                    from: from.clone(),
                    offset: offset + (part.start - block.start).0 as u64,
                    within: (part.start - chunk).0..(part.end - chunk).0,
                });
            }
        }
        let chunks = self.chunks_of(blocks).into_iter().zip(origins.into_values());
        let records = records_in_files(chunks);
        self.backup_with_room(Bytes::ZERO, options)?.insert(records);
        Ok(())
    }

    /// Writes `contents` into the backup of new `blocks`.
    pub fn back_with_copies(
        &mut self,
        blocks: &[Span],
        contents: &[&[u8]],
        options: &Options,
    ) -> Result<()> {
        let chunks = self.chunks_of(blocks);
        let backup = self.backup_with_room(blocks.iter().map(|span| span.len()).sum(), options)?;
        let (records, _claim) = (backup.reserve(&chunks)?, backup.take_claim());
        backup.insert(records.iter().cloned());
        backup.write(&records, |chunk, bytes, _| {
            for index in blocks.partition_point(|span| span.end <= chunk.start)..blocks.len() {
                let Some(part) = blocks[index].intersect(chunk) else { break };
                let source = &contents[index][(part.start - blocks[index].start).0..];
                bytes[(part.start - chunk.start).0..][..part.len().0]
                    .copy_from_slice(&source[..part.len().0]);
            }
            Ok(())
        })
    }

    /// The chunks of blocks that follow each other.
    fn chunks_of(&self, blocks: &[Span]) -> Vec<Span> {
        let all = blocks.first().zip(blocks.last()).map(|(a, b)| Span::between(a.start, b.end));
        let all = all.map(|all| all.round_out(self.heap.device.traits.alignment));
        all.into_iter().flat_map(|all| all.split_aligned(CHUNK)).collect()
    }

    /// The heap's backup, which is made or spilled as a pause that adds `len` bytes to it would.
    pub(super) fn backup_with_room(
        &mut self,
        len: Bytes,
        options: &Options,
    ) -> Result<&mut Backup> {
        let (policy, device) = (self.heap.kind.policy, self.heap.device.clone());
        let placement = options.place(policy, &device, len, &mut Bytes::default());
        if placement.is_on_disk && len > Bytes::ZERO {
            self.spill(options)?;
        }
        let new = || Backup::new(&device, placement, &options.settings, &options.files);
        let backup = self.backup.take().map_or_else(new, Ok)?;
        Ok(self.backup.insert(backup))
    }
}

pub(super) fn records_in_files(chunks: impl Iterator<Item = (Span, Origin)>) -> Vec<Arc<Record>> {
    let record = |(chunk, origin)| Arc::new(Record::from_checkpoint(chunk, origin));
    let records: Vec<_> = chunks.map(record).collect();
    let files = records.iter().flat_map(|record| &record.origin).flat_map(|origin| origin.files());
    let files: BTreeMap<_, _> = files.map(|file| (Arc::as_ptr(file), file)).collect();
    if files.values().any(|file| file.has_writer()) {
        // A chunk that cannot be read now gets no fingerprint, and its resume reports the file.
        let _ = fingerprint(&records);
    }
    records
}

/// A writer may change its file at any time and leave no trace, so only fingerprints can vouch for it.
fn fingerprint(records: &[Arc<Record>]) -> Result<()> {
    let workers = (0..parallel::width()).map(|_| Ok((Reader::default(), Pages::new(CHUNK)?)));
    let workers = workers.collect::<Result<Vec<_>>>()?;
    parallel::drain(workers, records.iter().map(Ok), |(reader, buffer), record| {
        let chunk = &mut buffer.as_mut_slice()[..record.chunk.len().0];
        record.origin.iter().try_for_each(|origin| origin.fingerprint(reader, chunk))
    })
}
