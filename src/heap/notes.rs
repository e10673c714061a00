//! What a heap knows of some of its blocks, until they are freed.
#![deny(unsafe_code)]

use std::sync::Weak;

use rustc_hash::FxHashMap;

use super::Secret;
use crate::base::span_set::SpanSet;
use crate::base::units::{Address, Span};
use crate::store::View;

#[derive(Default)]
pub(super) struct BlockNotes {
    /// The addresses to back up although the policy discards.
    pub kept: SpanSet,
    /// The live addresses that a pause has saved. A retained backup also has the bytes of freed blocks.
    pub saved: SpanSet,
    /// The secrets of the blocks that have been exported.
    pub secrets: FxHashMap<Address, Secret>,
    /// The blocks whose backups have been viewed, by their starts.
    pub views: FxHashMap<Address, (Span, Weak<View>)>,
}

impl BlockNotes {
    pub fn forget(&mut self, block: Span) {
        for set in [&mut self.kept, &mut self.saved].into_iter().filter(|set| !set.is_empty()) {
            set.remove(block);
        }
        self.secrets.remove(&block.start);
        self.views.remove(&block.start);
    }
}
