//! Blocks that other processes may map or copy. An extent that one of them maps stays where it is.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use super::{Checkout, Contents, Heap, HeapState};
use crate::base::error::{Error, Result};
use crate::base::units::{Address, PAGE, Span};
use crate::pages::{Hold, PageState};
use crate::transfer::Options;

/// Shows that its bearer was given the block, and not an earlier one at the same address.
pub(crate) type Secret = [u64; 2];

/// One extent, on its way to another process.
pub(crate) struct Piece {
    pub span: Span,
    pub descriptor: OwnedFd,
    pub hold: Hold,
}

impl Heap {
    /// The extent at `address`, which lies in the exported block at `start`.
    ///
    /// A pause may come between the sending and the receiving. The block's pages are then restored,
    /// which leaves things as if the receiver had come first.
    pub fn hand_out(
        self: &Arc<Self>,
        (start, secret): (Address, Secret),
        address: Address,
        options: &Options,
    ) -> Result<Piece> {
        let mut state = self.lock();
        let block = state.exported(start, secret, address)?;
        if state.pages.is_resident(block) {
            return state.hand_out(address);
        }
        drop(state);
        let mut checkout = self.check_out();
        let block = self.lock().exported(start, secret, address)?;
        if !self.lock().pages.is_resident(block) {
            if self.kind.stays_mapped() || self.has_whole_blocks() {
                return Err(Error::InvalidState("its tag is paused".into()));
            }
            checkout.load_pages(block, options)?;
        }
        self.lock().hand_out(address)
    }
}

impl Checkout {
    /// Fails unless the exported `blocks` have their contents. Their memory then stays as it is until
    /// the check-in, even if they are freed.
    pub fn keep_exported(&self, mut blocks: impl Iterator<Item = (Span, Secret)>) -> Result<()> {
        let mut state = self.heap.lock();
        state.defers_frees = true;
        blocks.try_for_each(|(block, secret)| {
            let found = state.exported(block.start, secret, block.start)?;
            if found == block { Ok(()) } else { Err(gone()) }
        })
    }

    /// The chunks of `blocks` whose contents are at their addresses, where they could be written to.
    pub fn chunks_in_memory(&self, blocks: impl Iterator<Item = Span>) -> Result<Vec<Span>> {
        let mut chunks = Vec::new();
        for block in blocks {
            let away = self.heap.lock().pages.select(block, PageState::is_in_backup);
            for run in away.gaps(block) {
                self.heap.kind.backing().expose(self, run)?;
                chunks.extend(run.split_aligned(PAGE));
            }
        }
        Ok(chunks)
    }
}

impl HeapState {
    /// The block around `address` and its secret, which is `fresh` unless it has one.
    pub fn export(&mut self, address: Address, fresh: Secret) -> Result<(Span, Secret)> {
        let block = self.addresses.block_around(address);
        let block = block.ok_or_else(|| Error::InvalidArgument("it has been freed".into()))?;
        self.require_contents(block)?;
        Ok((block, *self.notes.secrets.entry(block.start).or_insert(fresh)))
    }

    /// The exported block at `start`, which must have `address` in it.
    fn exported(&self, start: Address, secret: Secret, address: Address) -> Result<Span> {
        let block = self.addresses.block_around(start).filter(|block| block.contains(address));
        let block =
            block.filter(|_| self.notes.secrets.get(&start) == Some(&secret)).ok_or_else(gone)?;
        self.require_contents(block).map(|()| block)
    }

    fn hand_out(&mut self, address: Address) -> Result<Piece> {
        let extent = self.pages.extent_at(address).ok_or_else(gone)?;
        let (span, descriptor) = (extent.span(), extent.memory.export()?);
        let hold =
            self.pages.edit(span.start, |extent| extent.hold.get_or_insert_default().clone());
        Ok(Piece { span, descriptor, hold: hold.ok_or_else(gone)? })
    }

    fn require_contents(&self, block: Span) -> Result<()> {
        if self.contents(block) == Contents::Discarded {
            return Err(Error::InvalidState("its tag is paused, and has no backup".into()));
        }
        Ok(())
    }
}

fn gone() -> Error {
    Error::InvalidState("it has been freed".into())
}
