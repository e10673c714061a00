//! Records that the host writes, with no help from the heap's device, and that may replace others.

use std::sync::Arc;

use super::{Backup, Record};
use crate::base::error::Result;
use crate::base::system::pages::Pages;
use crate::base::system::parallel;
use crate::base::units::{Bytes, Span};
use crate::codec::{CHUNK, Encoding};

impl Backup {
    /// Raw records with places in the store. The caller inserts or releases each of them.
    pub fn reserve(&mut self, chunks: &[Span]) -> Result<Vec<Arc<Record>>> {
        let granule = self.store.granule();
        let footprint = |chunk: &Span| chunk.len().round_up(granule);
        self.make_room(chunks.iter().map(footprint).sum(), Bytes::ZERO)?;
        let record = |chunk: &Span| {
            let places = self.spare.take_lowest(footprint(chunk));
            Arc::new(Record { places, ..Record::new(*chunk, Encoding::Raw, None) })
        };
        Ok(chunks.iter().map(record).collect())
    }

    /// Stores the bytes of reserved records. `fill` is given a chunk, zeros to overwrite with its bytes,
    /// and scratch space for two chunks.
    pub fn write(
        &self,
        records: &[Arc<Record>],
        fill: impl Fn(Span, &mut [u8], &mut [u8]) -> Result<()> + Sync,
    ) -> Result<()> {
        let buffers = (0..parallel::width().min(records.len())).map(|_| Pages::new(CHUNK * 3));
        let buffers = buffers.collect::<Result<Vec<_>>>()?;
        parallel::drain(buffers, records.chunks(1).map(Ok), |buffer, one| {
            let (bytes, scratch) = buffer.as_mut_slice().split_at_mut(CHUNK.0);
            bytes.fill(0);
            fill(one[0].chunk, &mut bytes[..one[0].chunk.len().0], scratch)?;
            // SAFETY: each record goes to one thread.
            unsafe { self.store.write(one, bytes) }
        })
    }

    /// Frees the places of records that were reserved or taken.
    pub fn release(&mut self, records: &[Arc<Record>]) {
        self.spare.extend(records.iter().flat_map(|record| record.places.clone()));
        self.shed(Span::ALL);
    }
}
