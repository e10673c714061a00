//! The order in which a heap's blocks are expected to be used.
#![deny(unsafe_code)]

use rangemap::RangeMap;

use crate::base::units::{Address, Span};

/// A resume restores the lowest ranks first, and a partial pause takes the highest first. The order
/// is only a guess, so it may name addresses that have been freed since.
#[derive(Default)]
pub(super) struct UseOrder {
    ranks: RangeMap<Address, i64>,
    lowest: i64,
}

impl UseOrder {
    /// Puts `spans`, in their order, ahead of everything else.
    pub fn prepend(&mut self, spans: &[Span]) {
        for span in spans.iter().rev().filter_map(|span| span.non_empty()) {
            self.lowest -= 1;
            self.ranks.insert(span.range(), self.lowest);
        }
    }

    /// When any part of `span` is first used. Addresses with no rank come last.
    pub fn rank(&self, span: Span) -> i64 {
        self.ranks.overlapping(span.range()).map(|(_, &rank)| rank).min().unwrap_or(0)
    }
}
