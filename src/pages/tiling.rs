//! Cutting the pages that a resume has to map into extents.

use std::ops::RangeInclusive;

use crate::base::span_set::SpanSet;
use crate::base::units::{Address, Bytes, PAGE, Span};

pub(crate) struct Tiling {
    unmapped: SpanSet,
    /// The addresses that no extent may cross, in order.
    cuts: Vec<Address>,
    /// The length of new extents. With none, each extent goes from one cut to the next.
    preferred: Option<Bytes>,
}

impl Tiling {
    /// Aims at 16 extents for a heap of `heap_len` bytes. A block that is larger than such an extent
    /// shares none with its neighbours, so that freeing the block frees its memory.
    pub fn new(
        unmapped: SpanSet,
        heap_len: Bytes,
        largest: Bytes,
        blocks: impl Iterator<Item = Span>,
    ) -> Self {
        let preferred = (heap_len / 16).round_up(PAGE).max(Bytes::mib(16)).min(largest);
        let large = blocks.filter(|block| block.len() >= preferred);
        let interiors = large.filter_map(|block| block.round_in(PAGE));
        let mut cuts: Vec<_> = interiors.flat_map(|span| [span.start, span.end]).collect();
        cuts.sort_unstable();
        Self { unmapped, cuts, preferred: Some(preferred) }
    }

    /// Cuts wherever no block is in the way, and nowhere else.
    pub fn around_whole_blocks(unmapped: SpanSet, blocks: impl Iterator<Item = Span>) -> Self {
        let mut pages: Vec<_> = blocks.map(|block| block.round_out(PAGE)).collect();
        pages.sort_unstable_by_key(|span| (span.start, span.end));
        let (mut cuts, mut end) = (Vec::new(), Address(0));
        for span in pages {
            cuts.extend(Some(span.start).filter(|&start| start >= end));
            end = end.max(span.end);
        }
        Self { unmapped, cuts, preferred: None }
    }

    pub fn unmapped_len(&self) -> Bytes {
        self.unmapped.len()
    }

    /// The next extent to map so as to cover `span`: where it lies if it is created anew, and the
    /// lengths that it may have otherwise.
    pub fn next_in(&self, span: Span) -> Option<(Span, RangeInclusive<Bytes>)> {
        let first = self.unmapped.within(span).next()?.start;
        let run = self.unmapped.run_at(first)?;
        let (below, above) = self.cuts.split_at(self.cuts.partition_point(|&cut| cut <= first));
        let start = below.last().map_or(run.start, |&cut| cut.max(run.start));
        let end = above.first().map_or(run.end, |&cut| cut.min(run.end));
        let Some(preferred) = self.preferred else {
            return Some((Span::between(start, end), end - start..=end - start));
        };
        // The extents come out alike in whatever order they are mapped, so that a swap can hand one
        // model's extents to another model of the same shape.
        let room = Span::between(start + preferred * ((first - start).0 / preferred.0), end);
        Some((room.head(preferred), PAGE..=room.len()))
    }

    pub fn mark_mapped(&mut self, span: Span) {
        self.unmapped.remove(span);
    }
}
