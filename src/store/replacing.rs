//! Records that the host writes, with no help from the heap's device, and that may replace others.

use std::sync::Arc;

use super::{Backup, Decoder, Record};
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
    /// and its thread's decoder.
    pub fn write(
        &self,
        records: &[Arc<Record>],
        fill: impl Fn(Span, &mut [u8], &mut Decoder) -> Result<()> + Sync,
    ) -> Result<()> {
        let team = Decoder::team().take(parallel::width().min(records.len()));
        let team =
            team.map(|decoder| Ok((decoder, Pages::new(CHUNK)?))).collect::<Result<Vec<_>>>()?;
        parallel::drain(team, records.chunks(1).map(Ok), |(decoder, buffer), one| {
            let bytes = buffer.as_mut_slice();
            bytes.fill(0);
            fill(one[0].chunk, &mut bytes[..one[0].chunk.len().0], decoder)?;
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
