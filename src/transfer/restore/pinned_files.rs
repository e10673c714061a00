//! Copying chunks straight from the pages of checkpoints on tmpfs, at the speed of the link.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::base::error::{Error, Result};
use crate::base::span_set::gaps;
use crate::base::units::{Address, Bytes, Span, coalesce};
use crate::driver::{Device, OwnedStream, Work};
use crate::store::{Origin, OriginFile, Piece, Record};
use crate::transfer::Batch;

/// Each piece may take a call to the driver, and more of them would take longer than the chunk's copy.
const MOST_PIECES: usize = 8;

/// Whether `record` could come this way. Pinning a file takes about as long as reading it, so a chunk
/// must have been read before.
fn suits(record: &Record) -> bool {
    record.origin.as_deref().is_some_and(|Origin { pieces, digest }| {
        digest.get().is_some()
            && pieces.len() <= MOST_PIECES
            && pieces.iter().all(|piece| piece.from.is_pinnable)
    })
}

/// Where the device can read the data of each file that a restore has tried to pin.
#[derive(Default)]
pub(super) struct PinnedFiles(FxHashMap<*const OriginFile, Option<Address>>);

impl PinnedFiles {
    /// Pins the files of `record` if it [suits](suits), and returns whether they are all pinned.
    pub fn pin(&mut self, record: &Record, device: &Arc<Device>) -> bool {
        let is_pinned = |Piece { from, .. }: &Piece| {
            self.0.entry(Arc::as_ptr(from)).or_insert_with(|| from.pin(device)).is_some()
        };
        suits(record) && pieces(record).all(is_pinned)
    }

    /// Queues the copies of a batch whose records have all been [pinned](Self::pin).
    ///
    /// # Safety
    /// The chunks are mapped until the copies have finished, and nothing else writes to them.
    pub unsafe fn copy(&self, link: &OwnedStream, batch: &Batch) -> Result<()> {
        let (mut copies, mut padding) = (Vec::new(), Vec::new());
        for record in batch {
            let place = |Piece { within, .. }: &Piece| {
                Span::new(record.chunk.start + Bytes(within.start), Bytes(within.len()))
            };
            for piece in pieces(record) {
                let data = self.0.get(&Arc::as_ptr(&piece.from)).copied().flatten();
                let data = data.ok_or_else(|| Error::Internal("a file is not pinned".into()))?;
                copies.push((place(piece), data + Bytes(piece.offset as usize)));
            }
            padding.extend(gaps(record.chunk, pieces(record).map(place)));
        }
        let copies = coalesce(copies).into_iter();
        let copies = copies.map(|(to, from)| Work::Copy(Span::new(from, to.len()), to.start));
        let mut work = copies.chain(padding.into_iter().map(|span| Work::Fill(span, 0)));
        // SAFETY: as the caller promises, and the records keep their files pinned.
        work.try_for_each(|work| unsafe { link.submit(work) })
    }
}

fn pieces(record: &Record) -> impl Iterator<Item = &Piece> {
    record.origin.iter().flat_map(|origin| &origin.pieces)
}
