//! Giving a heap more addresses and more memory.

use std::sync::atomic::Ordering::Relaxed;

use super::placement::{GRAIN, enough, succeeded_or_full};
use super::{HeapContext, HeapState};
use crate::alloc::Site;
use crate::base::error::{Error, Result};
use crate::base::units::{Bytes, Span};
use crate::driver::{Class, Memory, PAGE, Place};
use crate::pages::{Extent, Supply};

/// The most by which a heap grows ahead of its needs.
const LONGEST_STEP: Bytes = Bytes::mib(128);

/// A block this large is a cache or a buffer that stays, whatever its neighbours do.
const HUGE: Bytes = Bytes::gib(4);

/// Once all heaps have reserved this much, new heaps start small so that addresses do not run out.
const CROWDED: Bytes = Bytes::gib(8 << 10);

/// What a heap remembers, in order to decide how to grow.
#[derive(Default)]
pub(super) struct Growth {
    /// Blocks of differing sizes have come and gone, so the heap grows in extents that stitch well.
    pub is_fine_grained: bool,
    /// The most bytes in use since memory was last given up.
    pub peak: Bytes,
    /// The memory that other heaps have taken.
    pub owed: Bytes,
    /// A pause has taken all that it could, and the heap has not grown since.
    pub has_nothing_to_evict: bool,
}

impl Growth {
    pub fn restart(&mut self, in_use: Bytes) {
        (self.peak, self.owed) = (in_use, Bytes::ZERO);
    }
}

impl HeapState {
    pub(super) fn find_site(&mut self, len: Bytes, context: HeapContext<'_>) -> Result<Site> {
        self.with_space(len, context, |state| state.addresses.site(context.stream, len))
    }

    /// The lowest `len` vacant bytes.
    pub(super) fn find_vacancy(&mut self, len: Bytes, context: HeapContext<'_>) -> Result<Span> {
        self.with_space(len, context, |state| state.addresses.vacancy(len))
    }

    pub(super) fn take_aside(&mut self, len: Bytes, context: HeapContext<'_>) -> Result<Span> {
        self.with_space(len, context, |state| state.addresses.take_aside(len))
    }

    /// Runs `find`, and again with more addresses if it must.
    fn with_space<T>(
        &mut self,
        len: Bytes,
        context: HeapContext<'_>,
        find: impl Fn(&mut Self) -> Option<T>,
    ) -> Result<T> {
        if let Some(found) = find(self) {
            return Ok(found);
        }
        // Runs cannot merge across reservations, so large blocks may start with plenty.
        let directory = &context.heap.all.directory;
        let is_roomy = self.kind.class == Class::Large && directory.reserved() < CROWDED;
        let claimed: Bytes = self.ranges.iter().map(|known| known.span().len()).sum();
        let wanted = (len.max(claimed) * 4).max(if is_roomy {
            self.traits().first_reservation
        } else {
            Bytes::ZERO
        });
        let range = directory.claim(&context.heap.this, &self.device, wanted)?;
        // The last page stays out, so that no block or extent spans two reservations.
        self.addresses.add_space(range.span().head(range.span().len() - PAGE));
        self.ranges.push(range);
        find(self).ok_or_else(|| Error::Internal("a reservation is too small".into()))
    }

    pub(super) fn grow(&mut self, site: &Site, context: HeapContext<'_>) -> Result<()> {
        let (len, missing) = (site.block.len(), site.missing);
        let (grain, step) = if self.growth.is_fine_grained && len < HUGE {
            (GRAIN, missing.len().round_up(GRAIN))
        } else if len >= GRAIN {
            // The block gets its own extents, so that freeing it frees them. Its last page is an
            // extent by itself, which the next block shares.
            let edge = site.block.end.round_down(PAGE).clamp(missing.start, missing.end);
            let parts = [Span::between(missing.start, edge), Span::between(edge, missing.end)];
            return self.back(&parts, Bytes::MAX, context);
        } else {
            let step = (self.pages.bytes_in(Place::Device) / 32).round_up(PAGE).min(LONGEST_STEP);
            (Bytes::MAX, step.max(missing.len()))
        };
        let ample = Span::between(missing.start, site.bound).head(step);
        if ample == missing || !succeeded_or_full(self.back(&[ample], grain, context))? {
            self.back(&[missing], grain, context)?;
        }
        Ok(())
    }

    /// Maps memory behind all of `spans`, or none of them, in extents of at most `grain`.
    pub(super) fn back(
        &mut self,
        spans: &[Span],
        grain: Bytes,
        context: HeapContext<'_>,
    ) -> Result<()> {
        let wanted: Bytes = spans.iter().map(|span| span.len()).sum();
        let is_whole = context.heap.has_whole_blocks();
        let grain = grain.min(if is_whole { wanted } else { self.traits().largest_extent });
        let supply = Supply::closed();
        let lacking = wanted.saturating_sub(self.collect(wanted, &supply, context)?);
        // A few extents can simply be tried. Trying many would take all of the device's memory
        // before it failed, and on the CPU it would never fail.
        if lacking > (grain * 8).min(Bytes::gib(1))
            || lacking > self.device.ledger.lock().allowance()
        {
            self.device.require(lacking)?;
        }
        let margin = Bytes(context.heap.all.margin.load(Relaxed));
        let keeps_margin =
            margin > Bytes::ZERO && !context.is_replacing && self.traits().has_handles;
        if lacking > Bytes::ZERO && keeps_margin {
            let available = self.device.backend.available().saturating_sub(margin);
            if lacking > available {
                return Err(Error::OutOfMemory { device: self.device.id, wanted, available });
            }
        }
        let mut extents = Vec::new();
        for &(mut rest) in spans {
            while rest.non_empty().is_some() {
                let memory = supply.take(
                    &self.device,
                    self.kind.class,
                    grain.min(rest.len()),
                    if is_whole { rest.len() } else { PAGE }..=rest.len(),
                )?;
                let extent = Extent::new(memory, rest.start)?;
                rest.start = extent.span().end;
                extents.push(extent);
            }
        }
        for extent in extents {
            self.growth.has_nothing_to_evict = false;
            self.addresses.back(Some(context.stream), extent.span());
            self.pages.insert(extent);
        }
        Ok(())
    }

    /// Has other heaps give `supply` up to about `wanted` of their idle memory, and says how much.
    ///
    /// A heap may grow back by what was taken from it without taking from others. Two tags that
    /// take turns would otherwise move the same memory at every step.
    fn collect(
        &mut self,
        wanted: Bytes,
        supply: &Supply,
        context: HeapContext<'_>,
    ) -> Result<Bytes> {
        let owed = self.growth.owed;
        self.growth.owed = owed.saturating_sub(wanted);
        let mut collected = Bytes::ZERO;
        if self.kind.class != Class::Large || wanted <= owed || context.is_replacing {
            return Ok(collected);
        }
        for neighbour in context.heap.all.donors_on(self.device.id) {
            // Our own lock is held, so we wait for no other.
            if let Some(mut state) = neighbour.try_lock().filter(|_| collected < wanted) {
                collected += state.surrender(wanted - collected, supply, context)?;
            }
        }
        Ok(collected)
    }

    /// Unmaps the idle extents within `span`, which no queued work may be using.
    pub(super) fn release_idle(&mut self, span: Span, mut sink: impl FnMut(Memory)) -> Result<()> {
        let own = self.pages.extents(span).filter(|extent| !extent.is_shared()).map(Extent::span);
        for span in own.filter(|&span| self.addresses.is_idle_for_anyone(span)).collect::<Vec<_>>()
        {
            self.pages.edit(span.start, |extent| extent.mapping.unmap()).transpose()?;
            self.addresses.unback(span);
            if let Some(extent) = self.pages.remove(span.start) {
                sink(extent.memory);
            }
        }
        Ok(())
    }

    pub(super) fn idle_bytes(&self) -> Bytes {
        self.pages.bytes_in(Place::Device).saturating_sub(self.bytes_in_use())
    }

    pub(super) fn can_donate(&self) -> bool {
        let is_able = !self.is_checked_out() && self.kind.class == Class::Large;
        is_able && self.idle_bytes() >= GRAIN * 2
    }

    fn surrender(
        &mut self,
        wanted: Bytes,
        supply: &Supply,
        context: HeapContext<'_>,
    ) -> Result<Bytes> {
        let spare = |state: &Self| -> Vec<_> {
            let idle = state.addresses.owners().flat_map(|owner| state.spare_extents(owner));
            idle.filter(|span| !state.pages.extent_at(span.start).is_some_and(Extent::is_shared))
                .collect()
        };
        if !self.can_donate() || spare(self).into_iter().map(Span::len).sum::<Bytes>() < GRAIN * 2 {
            return Ok(Bytes::ZERO);
        }
        if !self.try_settle(context)? {
            return Ok(Bytes::ZERO);
        }
        let mut given = Bytes::ZERO;
        for span in enough(spare(self).into_iter(), wanted) {
            self.release_idle(span, |memory| supply.give(memory))?;
            given += span.len();
        }
        self.growth.owed += given;
        self.growth.peak = self.bytes_in_use();
        Ok(given)
    }
}
