//! The part of a heap's blocks that is paused.
#![deny(unsafe_code)]

use crate::alloc::{AddressAllocator, Size};
use crate::base::span_set::SpanSet;
use crate::base::units::{Bytes, Span};

/// A number of blocks and their total size.
#[derive(Clone, Copy, Default)]
pub(super) struct Tally {
    pub blocks: usize,
    pub size: Size,
}

impl Tally {
    pub fn one(size: Size) -> Self {
        Self { blocks: 1, size }
    }

    pub fn minus(self, other: Self) -> Self {
        let len = self.size.len - other.size.len;
        let requested = self.size.requested - other.size.requested;
        Self { blocks: self.blocks - other.blocks, size: Size { len, requested } }
    }
}

/// The live addresses that a pause has taken and that no resume has brought back. This is what the
/// user sees. The page table says where the bytes are, which may differ during a switch.
#[derive(Default)]
pub(super) struct Paused {
    spans: SpanSet,
    len: Bytes,
    /// The blocks that are at least partly paused. Torch's statistics leave these out.
    blocks: Tally,
}

impl Paused {
    pub fn spans(&self) -> &SpanSet {
        &self.spans
    }

    pub fn len(&self) -> Bytes {
        self.len
    }

    pub fn blocks(&self) -> Tally {
        self.blocks
    }

    /// Takes note of a block that is freed, and says whether any of it was paused.
    pub fn remove_block(&mut self, block: Span, size: Size) -> bool {
        let was_paused = self.len > Bytes::ZERO && self.spans.intersects(block);
        if was_paused {
            self.len -= self.spans.remove(block).into_iter().map(Span::len).sum();
            self.blocks = self.blocks.minus(Tally::one(size));
        }
        was_paused
    }

    pub fn change(&mut self, addresses: &AddressAllocator, change: impl FnOnce(&mut SpanSet)) {
        change(&mut self.spans);
        self.len = self.spans.len();
        self.blocks = Tally::default();
        if self.len == addresses.total().len {
            self.blocks = Tally { blocks: addresses.blocks().len(), size: addresses.total() };
        } else if self.len > Bytes::ZERO {
            let is_paused =
                |&(start, size): &(_, Size)| self.spans.intersects(Span::new(start, size.len));
            for (_, size) in addresses.blocks().filter(is_paused) {
                self.blocks.blocks += 1;
                self.blocks.size.len += size.len;
                self.blocks.size.requested += size.requested;
            }
        }
    }
}
