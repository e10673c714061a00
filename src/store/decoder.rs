//! Decoding records into host memory.

use super::{Part, Read, Record, Store, batches, with_offsets};
use crate::base::error::Result;
use crate::base::system::pages::{self, LazyPages};
use crate::base::system::parallel;
use crate::base::units::{Bytes, Span, coalesce};
use crate::checkpoint::Reader;
use crate::codec::{CHUNK, Encoding};

const BATCH: Bytes = Bytes(3 * CHUNK.0);

/// One thread's buffers.
pub(crate) struct Decoder {
    /// The stored bytes of a batch that cannot be decoded from where it is.
    stored: LazyPages,
    /// A chunk that cannot be unpacked at its destination.
    chunk: LazyPages,
    files: Reader,
}

impl Store {
    /// Writes the wanted parts of `reads` to their destinations, on every core.
    ///
    /// # Safety
    /// The destinations are host memory that nothing else is using.
    pub unsafe fn decode(&self, reads: &[Read<'_>]) -> Result<()> {
        let parts = reads.iter().flat_map(|read| &read.parts);
        for (from, to) in coalesce(parts.map(|part| (part.from, part.to))) {
            // New memory is faulted in much faster on huge pages.
            Span::new(to, from.len()).round_in(CHUNK).inspect(|&all| pages::prefer_huge_pages(all));
        }
        let most = if reads.len() > 4 * parallel::width() { BATCH } else { CHUNK };
        let batches: Vec<_> = batches(reads, most, room_for).collect();
        let team = Decoder::team().take(parallel::width().min(batches.len()));
        // SAFETY: as the caller promises.
        parallel::drain(team, batches.into_iter().map(Ok), |decoder, batch| unsafe {
            decoder.decode(self, batch)
        })
    }
}

impl Decoder {
    /// The decoders for threads that work together.
    pub fn team() -> impl Iterator<Item = Self> {
        Reader::team().map(|files| Self {
            stored: LazyPages::default(),
            chunk: LazyPages::default(),
            files,
        })
    }

    pub fn batches<'a>(reads: &'a [Read<'a>]) -> impl Iterator<Item = &'a [Read<'a>]> {
        batches(reads, BATCH, room_for)
    }

    /// Writes the wanted parts of one of [`Self::batches`] to their destinations.
    ///
    /// # Safety
    /// The destinations are host memory that nothing else is using.
    pub unsafe fn decode(&mut self, store: &Store, batch: &[Read<'_>]) -> Result<()> {
        if let Some(destination) = as_stored(batch) {
            // SAFETY: as the caller promises.
            return store.read(batch, unsafe { destination.as_mut_slice() }, &mut self.files);
        }
        let mut buffer: &mut [u8] = &mut [];
        if !batch.iter().all(|read| store.in_place(read.record).is_some()) {
            buffer = self.stored.get(BATCH)?;
            store.read(batch, buffer, &mut self.files)?;
        }
        for (read, (record, offset)) in batch.iter().zip(with_offsets(batch)) {
            let in_buffer = || &buffer[offset.0..][..record.footprint().0];
            let stored = store.in_place(record).unwrap_or_else(in_buffer);
            let unpack = |plain: &mut [u8]| {
                record
                    .encoding
                    .decode(bytemuck::cast_slice(stored), bytemuck::cast_slice_mut(plain));
            };
            if let Some(to) = read.whole() {
                // SAFETY: as the caller promises.
                unpack(unsafe { Span::new(to, record.chunk.len()).as_mut_slice() });
                continue;
            }
            let plain = if record.encoding == Encoding::Raw {
                stored
            } else {
                let chunk = &mut self.chunk.get(CHUNK)?[..record.chunk.len().0];
                unpack(chunk);
                chunk
            };
            for &Part { from, to, .. } in &read.parts {
                let part = &plain[(from.start - record.chunk.start).0..][..from.len().0];
                // SAFETY: as the caller promises.
                unsafe { Span::new(to, from.len()).as_mut_slice() }.copy_from_slice(part);
            }
        }
        Ok(())
    }
}

fn room_for(Read { record, .. }: &Read<'_>) -> Bytes {
    record.footprint().max(record.chunk.len())
}

/// The batch's destination, if that is to hold exactly what the store has, and is aligned for direct I/O.
fn as_stored(batch: &[Read<'_>]) -> Option<Span> {
    let start = batch[0].whole().filter(|to| to.0.is_multiple_of(pages::page_size().0))?;
    let is_plain = |record: &Record| {
        record.encoding == Encoding::Raw && record.footprint() == record.chunk.len()
    };
    let end = batch.iter().try_fold(start, |to, read| {
        (read.whole() == Some(to) && is_plain(read.record)).then(|| to + read.record.chunk.len())
    })?;
    Some(Span::between(start, end))
}
