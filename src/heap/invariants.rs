//! What always holds of a heap. A debug build checks it at the end of each checkout.
#![deny(unsafe_code)]

use super::state::HeapState;
use crate::base::span_set::SpanSet;
use crate::base::units::{Bytes, PAGE, Span};
use crate::pages::PageState;

impl HeapState {
    /// Panics with the first invariant that does not hold.
    pub fn check(&self) {
        let (addresses, pages) = (&self.addresses, &self.pages);
        let spans = || addresses.blocks().map(|(start, size)| Span::new(start, size.len));
        let (blocks, idle): (SpanSet, SpanSet) = (spans().collect(), addresses.idle().collect());
        let in_state = |chosen: fn(PageState) -> bool| pages.select(Span::ALL, chosen);
        let is_live = |set: &SpanSet| set.iter().all(|run| blocks.covers(run));

        let free = addresses.vacant().iter().chain(addresses.withheld().iter());
        let freed = self.freed.iter().map(|&(_, block)| block);
        let all: Vec<_> = spans().chain(addresses.idle()).chain(free).chain(freed).collect();
        let (sum, union) = (all.iter().map(|span| span.len()), SpanSet::from_iter(all.clone()));
        assert_eq!(union.len(), sum.sum::<Bytes>(), "an address has two uses");
        assert_eq!(addresses.total().len, blocks.len(), "the total is not that of the blocks");
        let is_whole = |run: Span| run.round_out(PAGE) == run;
        assert!(addresses.vacant().iter().all(is_whole), "a part of a page is vacant");

        assert!(is_live(self.paused.spans()), "an address is paused but in no block");
        assert!(is_live(&self.notes.saved), "an address is saved but in no block");
        assert_eq!(self.paused.len(), self.paused.spans().len(), "the paused total is wrong");

        let unusable = in_state(|state| !matches!(state, PageState::Resident | PageState::Mapped));
        assert!(!idle.iter().any(|run| unusable.intersects(run)), "an idle address is not usable");
        let absent = in_state(|state| state == PageState::Absent);
        let has_memory = |run: Span| pages.extents_under(run).next().is_some();
        assert!(!absent.iter().any(has_memory), "an absent page has an extent");
        if !self.is_checked_out() {
            let moving = in_state(|state| matches!(state, PageState::Saving | PageState::Loading));
            assert!(moving.is_empty(), "a page is on its way with no switch running");
            let mut away = absent.iter().flat_map(|run| blocks.within(run));
            assert!(away.all(|part| self.paused.spans().covers(part)), "a block has no memory");
        }
    }
}
