//! The state behind a heap's lock, and how blocks enter and leave it.

use std::sync::Arc;

use super::growth::Growth;
use super::notes::BlockNotes;
use super::order::UseOrder;
use super::paused::{Paused, Tally};
use super::stream_uses::StreamUses;
use super::{External, Heap, HeapContext, Kind};
use crate::alloc::{AddressAllocator, Size};
use crate::base::error::{Error, Result};
use crate::base::span_set::SpanSet;
use crate::base::stats::Activity;
use crate::base::units::{Address, Bytes, PAGE, Span};
use crate::driver::{self, Class, Device, HeapTraits, Ledger, Meter, Stream};
use crate::pages::directory::AddressRange;
use crate::pages::{PageState, PageTable, Stitches};
use crate::store::{Backup, Holdings};

/// A paused heap reuses the free parts of its pages, rather than grow, once they add up to this.
const MOST_UNUSED_WHILE_PAUSED: Bytes = Bytes(2 * PAGE.0);

/// Where a heap's backup is.
pub(super) enum BackupSlot {
    Here(Option<Backup>),
    /// A [`super::Checkout`] has it.
    CheckedOut(Holdings),
}

pub(crate) struct HeapState {
    pub(super) device: Arc<Device>,
    pub(super) kind: Kind,
    pub(super) addresses: AddressAllocator,
    pub(super) stream_uses: StreamUses,
    /// Freed blocks that touch pages which are not resident. A switch may be copying those pages, so
    /// the addresses stay taken until the next check-in.
    pub(super) freed: Vec<(Stream, Span)>,
    /// The checkout is reading blocks that may be freed meanwhile, so all blocks go to [`Self::freed`].
    pub(super) defers_frees: bool,
    pub(super) paused: Paused,
    pub(super) notes: BlockNotes,
    pub(super) order: UseOrder,
    pub(super) backup: BackupSlot,
    pub external: Option<External>,
    pub(super) growth: Growth,
    /// The guard was on at the last pause, so discarded bytes come back as 0xFF.
    pub(super) is_guarded: bool,
    /// The heap's tag has been removed.
    pub(super) is_closed: bool,
    /// What has happened since the heap was last unlocked.
    pub(super) activity: Activity,
    // These three are dropped in this order.
    pub(super) stitches: Stitches,
    pub(super) pages: PageTable,
    pub(super) ranges: Vec<AddressRange<Heap>>,
}

impl HeapState {
    pub(super) fn new(device: Arc<Device>, kind: Kind) -> Self {
        Self {
            device,
            kind,
            addresses: AddressAllocator::default(),
            stream_uses: StreamUses::default(),
            freed: Vec::new(),
            defers_frees: false,
            paused: Paused::default(),
            notes: BlockNotes::default(),
            order: UseOrder::default(),
            backup: BackupSlot::Here(None),
            external: None,
            growth: Growth::default(),
            is_guarded: false,
            is_closed: false,
            activity: Activity::default(),
            stitches: Stitches::default(),
            pages: PageTable::default(),
            ranges: Vec::new(),
        }
    }

    pub(super) fn traits(&self) -> HeapTraits {
        self.device.traits.heap
    }

    pub(super) fn allocate(
        &mut self,
        requested: Bytes,
        context: HeapContext<'_>,
    ) -> Result<Address> {
        let size = Size { len: requested.round_up(self.device.traits.alignment), requested };
        // A segment's user is about to count it, and the peak must not see it twice.
        self.count_segment(size, Ledger::remove);
        let room = self.find_room(size.len, context);
        let start = room.inspect_err(|_| self.count_segment(size, Ledger::add))?.start;
        self.addresses.place(context.stream, start, size);
        self.count(Tally::one(size), Ledger::add);
        self.growth.peak = self.growth.peak.max(self.bytes_in_use());
        self.activity.allocations += 1;
        Ok(start)
    }

    pub(super) fn free(&mut self, start: Address) -> Option<Size> {
        let (size, stream) = self.addresses.remove(start)?;
        let block = Span::new(start, size.len);
        self.notes.forget(block);
        self.count_segment(size, Ledger::add);
        if !self.paused.remove_block(block, size) {
            self.count(Tally::one(size), Ledger::remove);
        }
        if !self.pages.is_resident(block) {
            let has_any =
                |chosen: fn(PageState) -> bool| !self.pages.select(block, chosen).is_empty();
            if !has_any(|state| state != PageState::Absent) {
                self.stream_uses.cancel(start);
            } else if has_any(|state| matches!(state, PageState::Mapped | PageState::Failed)) {
                // Withheld addresses belong to no stream, and this stream may still be using them.
                self.stream_uses.record(start, &self.device, stream);
            }
        }
        if !self.stream_uses.defer(stream, block) {
            self.recycle(stream, block);
        }
        self.activity.frees += 1;
        Some(size)
    }

    /// Keeps the block at `start`, once freed, from reuse until `stream` is done with it.
    pub fn record_stream(&mut self, start: Address, device: &Arc<Device>, stream: Stream) {
        let is_foreign = |own| device.id != self.device.id || stream != own;
        if self.addresses.stream_of(start).is_some_and(is_foreign) {
            self.stream_uses.record(start, device, stream);
        }
    }

    /// Has the next pause back `span` up whatever the policy.
    pub fn keep(&mut self, span: Span) -> Result<()> {
        let span = span.round_out(self.device.traits.alignment);
        if !self.kind.discards() || self.notes.kept.covers(span) {
            return Ok(());
        }
        if self.is_paused(span) {
            return Err(Error::InvalidState("it is paused, and was discarded already".into()));
        }
        self.notes.kept.insert(span);
        Ok(())
    }

    /// Says that `spans` are used first, in this order.
    pub fn set_order(&mut self, spans: &[Span]) {
        self.order.prepend(spans);
    }

    /// Makes a heap that holds nothing refuse new blocks, and says whether it did.
    pub fn close(&mut self) -> bool {
        self.is_closed = !self.has_addresses();
        self.is_closed
    }

    pub(super) fn has_addresses(&self) -> bool {
        !self.ranges.is_empty() || self.external.is_some()
    }

    pub fn is_empty(&self) -> bool {
        self.addresses.blocks().len() == 0
    }

    /// The devices whose queued work may touch this heap.
    pub fn users(&self) -> Vec<Arc<Device>> {
        let all = [&self.device].into_iter().chain(self.stream_uses.devices());
        driver::distinct(all).into_iter().cloned().collect()
    }

    pub(super) fn is_checked_out(&self) -> bool {
        matches!(self.backup, BackupSlot::CheckedOut(..))
    }

    pub(super) fn has_backup_to_free(&self) -> bool {
        !self.freed.is_empty()
            || (self.is_empty() && matches!(self.backup, BackupSlot::Here(Some(_))))
    }

    pub(super) fn bytes_in_use(&self) -> Bytes {
        self.addresses.total().len - self.paused.len()
    }

    /// A free place in a page that is not resident, if a small block had better go there than into a
    /// new page. Otherwise a program that allocates a little in each pause would hold a page for each.
    pub(super) fn hole_for(&self, stream: Stream, len: Bytes) -> Option<Span> {
        if self.paused.len() == Bytes::ZERO || len >= PAGE {
            return None;
        }
        let len = len.round_up(self.device.traits.alignment);
        let must_grow =
            [Some(stream), None].iter().all(|&found| self.addresses.fit(found, len).is_none());
        let is_wasteful = must_grow && self.addresses.withheld().len() >= MOST_UNUSED_WHILE_PAUSED;
        self.addresses.withheld_fit(len).filter(|_| is_wasteful)
    }

    /// Changes which addresses are paused, and keeps torch's statistics in step.
    pub(super) fn change_paused(&mut self, change: impl FnOnce(&mut SpanSet)) {
        let before = self.paused.blocks();
        self.paused.change(&self.addresses, change);
        match self.paused.blocks() {
            now if now.blocks >= before.blocks => self.count(now.minus(before), Ledger::remove),
            now => self.count(before.minus(now), Ledger::add),
        }
        self.growth.restart(self.bytes_in_use());
    }

    /// Makes `pages` resident, and their free parts usable.
    pub(super) fn make_resident(&mut self, pages: &SpanSet) {
        for run in pages.iter() {
            self.pages.set_state(run, PageState::Resident);
            self.addresses.release(run);
        }
    }

    /// Forgets the absent pages within `span` that no block touches.
    pub(super) fn vacate(&mut self, span: Span) {
        for run in self.pages.select(span, |state| state == PageState::Absent).iter() {
            for pages in self.addresses.vacate(run) {
                self.pages.set_state(pages, PageState::Resident);
            }
        }
    }

    /// Takes back the addresses of [`Self::freed`], for a caller that has checked the heap out.
    /// Returns each part that was not resident, with the run of dead addresses around it.
    pub(super) fn recycle_freed(&mut self) -> Vec<(Span, Span)> {
        let mut dead = Vec::new();
        for (stream, block) in std::mem::take(&mut self.freed) {
            let resident = self.pages.select(block, |state| state == PageState::Resident);
            resident.iter().for_each(|part| self.recycle(stream, part));
            dead.extend(resident.gaps(block).map(|part| (part, self.addresses.withhold(part))));
            self.vacate(block.round_out(PAGE));
        }
        dead
    }

    pub(super) fn recycle(&mut self, stream: Stream, block: Span) {
        if self.defers_frees || !self.pages.is_resident(block) {
            return self.freed.push((stream, block));
        }
        let run = self.addresses.recycle(Some(stream), block);
        if !self.stitches.is_empty() {
            self.stitches.release(stream, block, &mut self.addresses, &mut self.pages);
        } else if run.len() >= self.traits().longest_idle {
            // What fails to go now stays idle, for the next trim.
            let _ = self.counting_calls(|state| state.release_idle(run, drop));
        }
    }

    pub(super) fn counting_calls<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> T {
        let before = driver::memory_calls();
        let result = work(self);
        self.activity.driver_calls += driver::memory_calls() - before;
        result
    }

    fn count(
        &self,
        Tally { blocks, size }: Tally,
        enter: impl Fn(&mut Ledger, Class, Meter, usize),
    ) {
        if self.kind.class != Class::Segment {
            let mut ledger = self.device.ledger.lock();
            enter(&mut ledger, self.kind.class, Meter::Blocks, blocks);
            enter(&mut ledger, self.kind.class, Meter::Allocated, size.len.0);
            enter(&mut ledger, self.kind.class, Meter::Requested, size.requested.0);
        }
    }

    fn count_segment(&self, size: Size, enter: impl Fn(&mut Ledger, Class, Meter, usize)) {
        if self.kind.class == Class::Segment {
            enter(&mut self.device.ledger.lock(), Class::Segment, Meter::Reserved, size.len.0);
        }
    }
}
