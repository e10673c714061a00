//! The page table, which says where the contents of each of a heap's pages are.

use std::collections::BTreeMap;

use rangemap::RangeMap;

use super::Extent;
use crate::base::span_set::{SpanSet, gaps};
use crate::base::units::{Address, Bytes, Span};
use crate::driver::{Mapping, Place};

/// Only a resident page can take a new block. `Saving` and `Loading` last only while a switch runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PageState {
    /// The contents are in the page's extent.
    Resident,
    /// The contents are in the page's extent, and are being copied to the backup.
    Saving,
    /// The page has no extent. The contents are in the backup, or were discarded.
    Absent,
    /// The page has an extent, but the contents are in the backup until the copy is confirmed.
    Loading,
    /// A failure has left an extent mapped, which the next switch deals with. The contents are in the
    /// backup, or were discarded.
    Failed,
    /// The contents are in the page's extent, which has moved to host RAM.
    Mapped,
}

impl PageState {
    pub fn is_in_backup(self) -> bool {
        matches!(self, Self::Absent | Self::Loading | Self::Failed)
    }
}

#[derive(Default)]
pub(crate) struct PageTable {
    extents: BTreeMap<Address, Extent>,
    /// The pages that are not resident.
    states: RangeMap<Address, PageState>,
    /// The bytes of the extents in each [`Place`].
    by_place: [Bytes; 2],
    /// The bytes of `states` in each [`PageState`].
    by_state: [Bytes; 6],
}

impl PageTable {
    pub fn set_state(&mut self, pages: Span, state: PageState) {
        for (part, old) in listed(&self.states, pages) {
            self.by_state[old as usize] -= part.len();
        }
        if state == PageState::Resident {
            self.states.remove(pages.range());
        } else {
            self.states.insert(pages.range(), state);
            self.by_state[state as usize] += pages.len();
        }
    }

    /// Changes the state of the pages within `span` that are in state `from`.
    pub fn change_state(&mut self, span: Span, from: PageState, to: PageState) {
        for run in self.select(span, |state| state == from).iter() {
            self.set_state(run, to);
        }
    }

    /// The parts of `span` whose state is `chosen`. Pages that hold nothing count as resident.
    pub fn select(&self, span: Span, chosen: impl Fn(PageState) -> bool) -> SpanSet {
        let others = listed(&self.states, span);
        let resident = gaps(span, listed(&self.states, span).map(|(part, _)| part));
        let all = others.chain(resident.map(|part| (part, PageState::Resident)));
        all.filter(|&(_, state)| chosen(state)).map(|(part, _)| part).collect()
    }

    pub fn is_resident(&self, span: Span) -> bool {
        self.states.is_empty() || !self.states.overlaps(&span.range())
    }

    pub fn state_at(&self, address: Address) -> PageState {
        self.states.get(&address).copied().unwrap_or(PageState::Resident)
    }

    /// The bytes of the pages in `state`. Resident pages are not counted.
    pub fn bytes_that_are(&self, state: PageState) -> Bytes {
        self.by_state[state as usize]
    }

    pub fn bytes_in(&self, place: Place) -> Bytes {
        self.by_place[place as usize]
    }

    pub fn extent_count(&self) -> usize {
        self.extents.len()
    }

    /// The extents that start within `span`, in order.
    pub fn extents(&self, span: Span) -> impl Iterator<Item = &Extent> {
        self.extents.range(span.range()).map(|(_, extent)| extent)
    }

    /// The extents that overlap `span`.
    pub fn extents_under(&self, span: Span) -> impl Iterator<Item = &Extent> {
        let start = self.extent_at(span.start).map_or(span.start, |first| first.span().start);
        self.extents(Span { start, ..span })
    }

    pub fn extent_at(&self, address: Address) -> Option<&Extent> {
        let (_, last) = self.extents.range(..=address).next_back()?;
        (address < last.span().end).then_some(last)
    }

    pub fn insert(&mut self, extent: Extent) {
        for place in [Place::Device, Place::Host] {
            self.by_place[place as usize] += extent.bytes_in(place);
        }
        self.extents.insert(extent.span().start, extent);
    }

    pub fn remove(&mut self, start: Address) -> Option<Extent> {
        let extent = self.extents.remove(&start)?;
        for place in [Place::Device, Place::Host] {
            self.by_place[place as usize] -= extent.bytes_in(place);
        }
        Some(extent)
    }

    /// Lets `change` change the extent at `start`, if there is one, and keeps the totals right.
    pub fn edit<T>(&mut self, start: Address, change: impl FnOnce(&mut Extent) -> T) -> Option<T> {
        let mut extent = self.remove(start)?;
        let result = change(&mut extent);
        self.insert(extent);
        Some(result)
    }

    /// Exchanges the mapping of the extent at `start` with `other`, which maps the same memory.
    pub fn exchange_mapping(&mut self, start: Address, other: &mut Mapping) {
        self.edit(start, |extent| std::mem::swap(&mut extent.mapping, other));
    }

    /// Notices the extents that other processes have let go. An extent counts as shared until this
    /// is called, so that a pause never gives up an extent that it has not saved.
    pub fn expire_holds(&mut self) {
        for extent in self.extents.values_mut() {
            extent.hold.take_if(|hold| std::sync::Arc::strong_count(hold) == 1);
        }
    }
}

fn listed(
    states: &RangeMap<Address, PageState>,
    span: Span,
) -> impl Iterator<Item = (Span, PageState)> {
    let clip = move |(run, &state): (&std::ops::Range<_>, _)| {
        Some((Span::between(run.start, run.end).intersect(span)?, state))
    };
    states.overlapping(span.range()).filter_map(clip)
}
