//! Copying chunks straight from the pages of checkpoints on tmpfs, at the speed of the link.
#![deny(unsafe_code)]

use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::base::span_set::gaps;
use crate::base::units::{Address, Bytes, Span};
use crate::driver::Device;
use crate::store::{Origin, OriginFile, Piece, Record};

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

/// Where the device can read the data of each file that a fetch has tried to pin, by the file's address.
#[derive(Default)]
pub(super) struct PinnedFiles(FxHashMap<Address, Option<Address>>);

impl PinnedFiles {
    /// Pins the files of `record` if it [suits](suits).
    pub fn pin(&mut self, record: &Record, device: &Arc<Device>) {
        if suits(record) {
            for Piece { from, .. } in pieces(record) {
                self.0.entry(Address::of(&raw const **from)).or_insert_with(|| from.pin(device));
            }
        }
    }

    pub fn has(&self, record: &Record) -> bool {
        suits(record) && pieces(record).all(|piece| self.data_of(&piece.from).is_some())
    }

    /// Adds the `copies` that bring a record that this [has](Self::has) to `to`, and the `padding` that
    /// they leave to be zeroed.
    pub fn locate(
        &self,
        record: &Record,
        to: Address,
        copies: &mut Vec<(Span, Address)>,
        padding: &mut Vec<Span>,
    ) {
        let place =
            |Piece { within, .. }: &Piece| Span::new(to + Bytes(within.start), Bytes(within.len()));
        for piece in pieces(record) {
            let data = self.data_of(&piece.from).expect("the record's files are pinned");
            let from = Span::new(data + Bytes(piece.offset as usize), place(piece).len());
            copies.push((from, place(piece).start));
        }
        padding.extend(gaps(Span::new(to, record.chunk.len()), pieces(record).map(place)));
    }

    fn data_of(&self, file: &OriginFile) -> Option<Address> {
        *self.0.get(&Address::of(file))?
    }
}

fn pieces(record: &Record) -> impl Iterator<Item = &Piece> {
    record.origin.iter().flat_map(|origin| &origin.pieces)
}
