//! Blocks that other processes may map. An extent that one of them maps stays where it is.

use std::os::fd::OwnedFd;

use super::HeapState;
use crate::base::error::{Error, Result};
use crate::base::units::{Address, Span};
use crate::pages::Hold;

/// Shows that its bearer was given the block, and not an earlier one at the same address.
pub(crate) type Secret = [u64; 2];

/// One extent, on its way to another process.
pub(crate) struct Piece {
    pub span: Span,
    pub descriptor: OwnedFd,
    pub hold: Hold,
}

impl HeapState {
    /// The block around `address` and its secret, which is `fresh` unless it has one.
    pub fn export(&mut self, address: Address, fresh: Secret) -> Result<(Span, Secret)> {
        let block = self.addresses.block_around(address);
        let block = block.ok_or_else(|| Error::InvalidArgument("it has been freed".into()))?;
        self.require_resident(block)?;
        Ok((block, *self.secrets.entry(block.start).or_insert(fresh)))
    }

    /// The extent at `address`, which lies in the exported block at `start`.
    pub fn hand_out(&mut self, start: Address, secret: Secret, address: Address) -> Result<Piece> {
        let gone = || Error::InvalidState("it has been freed".into());
        let block = self.addresses.block_around(start).filter(|block| block.contains(address));
        let block = block.filter(|_| self.secrets.get(&start) == Some(&secret)).ok_or_else(gone)?;
        self.require_resident(block)?;
        let extent = self.pages.extent_at(address).ok_or_else(gone)?;
        let (span, descriptor) = (extent.span(), extent.memory.export()?);
        let hold = self.pages.edit(span.start, |it| it.hold.get_or_insert_default().clone());
        Ok(Piece { span, descriptor, hold: hold.ok_or_else(gone)? })
    }

    fn require_resident(&self, block: Span) -> Result<()> {
        if self.is_paused(block) || !self.pages.is_resident(block) {
            return Err(Error::InvalidState("its tag is paused".into()));
        }
        Ok(())
    }
}
