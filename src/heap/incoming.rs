//! One heap's part in a resume.
//!
//! The steps are [`Incoming::new`], [`Incoming::queue`], a wait for the copies, and then either
//! [`Incoming::confirm`] or [`Incoming::roll_back`]. The backup stays whole until `confirm`.

use super::backing::Backing;
use super::{Checkout, Heap};
use crate::base::error::Result;
use crate::base::span_set::SpanSet;
use crate::base::units::{Bytes, PAGE, Span};
use crate::driver::NoCapture;
use crate::pages::{Extent, PageState, Supply, Tiling};
use crate::store::Backup;
use crate::transfer::{Needs, Options, Progress, Restore, Transfers};

pub(crate) struct Incoming<'a> {
    pub(super) checkout: &'a mut Checkout,
    /// The pages to bring back.
    pub(super) pages: SpanSet,
    tiling: Tiling,
    /// The extents that this resume has mapped.
    mapped: Vec<Span>,
    restore: Option<Restore>,
    /// A client writes the pages anew.
    is_refilled: bool,
    /// The discarded addresses that the guard wants filled with 0xFF.
    poisoned: Vec<Span>,
}

impl Heap {
    /// The first `len` bytes of the absent pages that can come back ahead of their resume.
    pub fn preloadable(&self, mut len: Bytes) -> SpanSet {
        if !self.kind.has_records() || self.has_whole_blocks() {
            return SpanSet::default();
        }
        let absent = self.lock().pages.select(Span::ALL, |state| state == PageState::Absent);
        let take = |run: Span| {
            let part = run.head(len.round_down(PAGE));
            len -= part.len();
            part.non_empty()
        };
        absent.iter().map_while(take).collect()
    }
}

impl Checkout {
    /// Restores up to `len` bytes of pages, and returns how many. Their blocks stay paused.
    pub fn preload(&mut self, len: Bytes, options: &Options) -> Result<Bytes> {
        let pages = self.heap.preloadable(len);
        let incoming = Incoming::new(self, &pages, options);
        incoming.require_room()?;
        incoming.load().map(|()| pages.len())
    }

    /// Waits for the kernels that may be using the heap although it is paused.
    pub fn drain_paused(&mut self, no_capture: &mut NoCapture) -> Result<()> {
        if !self.heap.kind.stays_mapped() {
            return Ok(());
        }
        let (users, ()) = self.begin_drain(|_| ());
        no_capture.synchronize(users)?;
        self.release_dead_extents().and(self.end_drain())
    }

    /// Drops a backup that no page depends on, unless it is to be retained.
    pub(super) fn drop_spent_backup(&mut self, options: &Options) {
        let is_needed = self.is_backup_needed();
        let retains = options.retains(self.heap.kind.policy).unwrap_or(true);
        // The setting may have been turned on since the pause.
        let is_kept = |backup: &Backup| {
            backup.is_retained || options.retains_host_backups && !backup.store().is_disk()
        };
        self.backup.take_if(|backup| !(is_needed || retains && is_kept(backup)));
    }
}

impl<'a> Incoming<'a> {
    /// Plans to bring back the pages of `within` that are not resident.
    pub fn new(checkout: &'a mut Checkout, within: &SpanSet, options: &Options) -> Self {
        let (heap, state) = (&checkout.heap, checkout.heap.lock());
        let select = |chosen: fn(PageState) -> bool| -> SpanSet {
            let parts = within.iter().map(|span| state.pages.select(span, chosen));
            parts.flat_map(|set| set.iter().collect::<Vec<_>>()).collect()
        };
        let pages = select(|state| state != PageState::Resident);
        let heap_len = state.footprint(state.usage()).resumed;
        let blocks = state.addresses.blocks().map(|(start, size)| Span::new(start, size.len));
        let largest = state.traits().largest_extent;
        let absent = select(|state| state == PageState::Absent);
        let tiling = if heap.has_whole_blocks() {
            Tiling::around_whole_blocks(absent, blocks)
        } else {
            Tiling::new(absent, heap_len, largest, blocks)
        };

        let stored = pages
            .iter()
            .flat_map(|run| checkout.backup.iter().flat_map(move |backup| backup.records_in(run)));
        let mut records: Vec<_> =
            stored.filter(|record| state.is_paused(record.chunk)).cloned().collect();
        records.sort_by_cached_key(|record| state.order.rank(record.chunk.round_out(PAGE)));
        let mut poisoned = Vec::new();
        if heap.kind.discards() && (state.is_guarded || options.is_guarded) {
            let saved: SpanSet = records.iter().map(|record| record.chunk).collect();
            let live = pages.iter().flat_map(|run| state.paused.spans().within(run));
            poisoned.extend(live.flat_map(|run| saved.gaps(run)));
        }
        let is_refilled = state.refill().is_some() && !pages.is_empty();
        drop(state);
        let backup = checkout.backup.as_ref().filter(|_| !records.is_empty());
        let restore =
            backup.map(|backup| Restore::new(&heap.device, backup.store(), records, options));
        Self { checkout, pages, tiling, mapped: Vec::new(), restore, is_refilled, poisoned }
    }

    pub fn heap(&self) -> &Heap {
        &self.checkout.heap
    }

    fn backing(&self) -> &'static dyn Backing {
        self.heap().kind.backing()
    }

    /// The device memory that has to be found.
    pub fn shortfall(&self) -> Bytes {
        self.tiling.unmapped_len() + self.backing().shortfall(self.checkout, &self.pages)
    }

    /// The CPU has no other way to find out that it is full.
    pub(super) fn require_room(&self) -> Result<()> {
        self.heap().device.require(self.shortfall())
    }

    pub fn needs(&self) -> Needs {
        let to_poison = if self.poisoned.is_empty() { Needs::default() } else { Needs::ONE_LANE };
        self.restore.as_ref().map_or(to_poison, |restore| restore.needs)
    }

    /// Whether any contents come from a backup.
    pub fn has_contents(&self) -> bool {
        self.restore.is_some() || self.is_refilled
    }

    /// Whether it has so few pages that it hardly delays the heaps after it.
    pub fn is_tiny(&self) -> bool {
        self.pages.len() <= PAGE * 2
    }

    /// Whether [`Self::queue`] takes as long as the copies, because the host has a part in each.
    pub fn is_paced_by_host(&self) -> bool {
        self.is_refilled || self.restore.as_ref().is_some_and(|restore| restore.is_paced_by_host)
    }

    /// The addresses whose arrival [`Self::queue`] will announce.
    pub fn outstanding(&self) -> impl Iterator<Item = Span> {
        let chunks = || self.restore.iter().flat_map(Restore::chunks);
        let with_contents: SpanSet = chunks().map(|chunk| chunk.round_out(PAGE)).collect();
        let others: Vec<_> = self.pages.iter().flat_map(|run| with_contents.gaps(run)).collect();
        chunks().chain(others).chain(self.poisoned.iter().copied())
    }

    /// Takes all the memory now, rather than as the copies come to need it.
    pub fn provide(&mut self, supply: &Supply) -> Result<()> {
        self.backing().provide(self.checkout, &self.pages, supply)?;
        map(self.checkout, &mut self.tiling, &mut self.mapped, Span::ALL, supply)
    }

    /// Queues the copies, tells `progress` of each, and returns the bytes that they move.
    pub fn queue(
        &mut self,
        transfers: &mut Transfers,
        supply: &Supply,
        progress: &Progress,
    ) -> Result<Bytes> {
        let mut copied = Bytes::ZERO;
        if let Some((restore, backup)) = self.restore.as_ref().zip(self.checkout.backup.as_ref()) {
            let transfer = transfers.on(&self.checkout.heap.device)?;
            let map = |chunk| map(self.checkout, &mut self.tiling, &mut self.mapped, chunk, supply);
            // SAFETY: the pages are not resident, so they take no new block and only we unmap them.
            // The plan ends the transfer before it calls `confirm` or `roll_back`.
            copied += unsafe { restore.queue(transfer, backup.store(), progress, map) }?;
        }
        if self.backing().has_records() && self.poisoned.is_empty() {
            // In a swap the memory comes slowly, and a copy may be waiting to fill it.
            while let Some((next, _)) = self.tiling.next_in(Span::ALL) {
                map(self.checkout, &mut self.tiling, &mut self.mapped, next.head(PAGE), supply)?;
                progress.arrive(self.mapped.last().copied(), None);
            }
        }
        self.provide(supply)?;
        copied += self.backing().refill(self.checkout, &self.pages)?;
        if !self.poisoned.is_empty() {
            // SAFETY: as above.
            let filled = unsafe { transfers.on(&self.heap().device)?.fill(&self.poisoned, 0xFF) }?;
            progress.arrive(self.poisoned.iter().copied(), Some(&filled.into()));
        }
        progress.arrive(self.pages.iter(), None);
        Ok(copied)
    }

    /// Completes a resume whose copies have all finished, and returns the bytes that were paused.
    pub fn confirm(self, options: &Options) -> Bytes {
        self.backing().confirm(self.checkout);
        let mut state = self.checkout.heap.lock();
        let bytes = state.paused.len();
        state.make_resident(&self.pages);
        state.change_paused(|paused| *paused = SpanSet::default());
        (state.is_guarded, state.growth.has_nothing_to_evict) = (false, false);
        drop(state);
        self.checkout.drop_spent_backup(options);
        bytes
    }

    /// Gives back what a failed resume has taken, except for the pages that are `granted`. Kernels
    /// may be using those. They become resident if their copies are known to have finished.
    pub fn roll_back(self, granted: &SpanSet, have_copies_finished: bool) {
        let mut arrived = SpanSet::default();
        if have_copies_finished {
            arrived.extend(self.pages.iter().flat_map(|run| granted.within(run)));
        }
        self.backing().give_back(&self, granted, &arrived);
    }

    pub(super) fn unmap_all_but(&self, granted: &SpanSet, arrived: &SpanSet) {
        for &span in self.mapped.iter().filter(|&&span| !granted.intersects(span)) {
            // An extent that fails to unmap stays, until the next switch.
            let _ = self.checkout.unmap(span);
        }
        let mut state = self.checkout.heap.lock();
        state.make_resident(arrived);
        state.change_paused(|paused| arrived.iter().for_each(|run| drop(paused.remove(run))));
        state.pages.change_state(Span::ALL, PageState::Loading, PageState::Failed);
        state.growth.has_nothing_to_evict = false;
    }

    /// Restores the pages without reporting progress. Their blocks stay marked as paused.
    pub(super) fn load(self) -> Result<()> {
        Self::load_all(vec![self], &Progress::default())
    }

    /// The same for several heaps, all or none.
    pub(super) fn load_all(mut heaps: Vec<Self>, progress: &Progress) -> Result<()> {
        let supply = Supply::closed();
        let mut load = || {
            heaps.iter_mut().try_for_each(|heap| heap.provide(&supply))?;
            let needs = heaps.iter().map(|heap| (&heap.heap().device, heap.needs()));
            let mut transfers = Transfers::begin(needs)?;
            let queue = |heap: &mut Self| heap.queue(&mut transfers, &supply, progress).map(drop);
            heaps.iter_mut().try_for_each(queue).and(transfers.finish())
        };
        let result = load();
        for incoming in heaps {
            if result.is_err() {
                incoming.roll_back(&SpanSet::default(), false);
                continue;
            }
            incoming.backing().confirm(incoming.checkout);
            let mut state = incoming.checkout.heap.lock();
            state.make_resident(&incoming.pages);
            state.growth.has_nothing_to_evict = false;
        }
        result
    }
}

/// Puts memory behind the absent pages that `span` touches.
fn map(
    checkout: &Checkout,
    tiling: &mut Tiling,
    mapped: &mut Vec<Span>,
    span: Span,
    supply: &Supply,
) -> Result<()> {
    let heap = &checkout.heap;
    while let Some((wanted, usable)) = tiling.next_in(span) {
        let memory = supply.take(&heap.device, heap.kind.class, wanted.len(), usable)?;
        let extent = Extent::new(memory, wanted.start)?;
        tiling.mark_mapped(extent.span());
        mapped.push(extent.span());
        let mut state = heap.lock();
        state.pages.set_state(extent.span(), PageState::Loading);
        state.pages.insert(extent);
    }
    Ok(())
}
