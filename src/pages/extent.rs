//! One piece of physical memory, mapped at a heap's addresses.
//!
//! The driver charges by the piece, not by the byte, and cannot free part of a piece. So a few large
//! extents switch fast, and many small extents return freed memory sooner.

use std::sync::Arc;

use crate::base::error::Result;
use crate::base::units::{Address, Bytes, Span};
use crate::driver::{Mapping, Memory, Place};

/// Keeps an extent in place for as long as there is a copy of the hold outside the heap.
pub(crate) type Hold = Arc<()>;

pub(crate) struct Extent {
    pub mapping: Mapping,
    pub memory: Memory,
    /// Memory of the same size in the other [`Place`], for a mapped backup.
    pub twin: Option<Memory>,
    pub hold: Option<Hold>,
}

impl Extent {
    pub fn new(memory: Memory, start: Address) -> Result<Self> {
        let mapping = Mapping::new(&memory, Span::new(start, memory.len))?;
        Ok(Self { mapping, memory, twin: None, hold: None })
    }

    pub fn span(&self) -> Span {
        self.mapping.span()
    }

    /// Whether another process maps the extent.
    pub fn is_shared(&self) -> bool {
        self.hold.is_some()
    }

    pub fn bytes_in(&self, place: Place) -> Bytes {
        let all = [&self.memory].into_iter().chain(&self.twin);
        all.filter(|memory| memory.place == place).map(|memory| memory.len).sum()
    }
}
