//! Giving a heap more addresses and more memory.

use super::extents::Extent;
use super::layout::Site;
use super::placement::{GRAIN, enough, succeeded_or_full};
use super::{Arena, State, Surroundings};
use crate::backend::{PAGE, Place, Stream};
use crate::device::Class;
use crate::error::{Error, Result};
use crate::switch::Supply;
use crate::units::{Bytes, Span};

/// The most by which a heap grows ahead of its needs.
const LONGEST_STEP: Bytes = Bytes::mib(128);

/// A block this large is a cache or a buffer that stays, whatever its neighbours do.
const HUGE: Bytes = Bytes::gib(4);

impl Arena {
    pub(super) fn find_site(
        &mut self,
        stream: Stream,
        len: Bytes,
        around: &Surroundings<'_>,
    ) -> Result<Site> {
        self.with_space(len, around, |arena| arena.layout.site(stream, len))
    }

    /// The lowest `len` vacant bytes.
    pub(super) fn find_vacancy(&mut self, len: Bytes, around: &Surroundings<'_>) -> Result<Span> {
        self.with_space(len, around, |arena| arena.layout.vacancy(len))
    }

    pub(super) fn take_aside(&mut self, len: Bytes, around: &Surroundings<'_>) -> Result<Span> {
        self.with_space(len, around, |arena| arena.layout.take_aside(len))
    }

    /// Runs `find`, and again with more addresses if it must.
    fn with_space<T>(
        &mut self,
        len: Bytes,
        around: &Surroundings<'_>,
        find: impl Fn(&mut Self) -> Option<T>,
    ) -> Result<T> {
        if let Some(found) = find(self) {
            return Ok(found);
        }
        // Runs cannot merge across reservations, so a GPU's large blocks start with plenty.
        let is_roomy = self.kind.class == Class::Large && !self.device.traits.is_host;
        let claimed: Bytes = self.territories.iter().map(|known| known.span().len()).sum();
        let wanted = (len.max(claimed) * 4).max(Bytes::gib(if is_roomy { 64 } else { 1 }));
        let territory = (around.claim)(wanted)?;
        // The last page stays out, so that no block or extent spans two reservations.
        self.layout.add_space(territory.span().head(territory.span().len() - PAGE));
        self.territories.push(territory);
        find(self).ok_or_else(|| Error::Internal("a reservation is too small".into()))
    }

    pub(super) fn grow(
        &mut self,
        stream: Stream,
        site: &Site,
        around: &Surroundings<'_>,
    ) -> Result<()> {
        let (len, missing) = (site.block.len(), site.missing);
        let (grain, step) = if self.is_fine_grained && len < HUGE {
            (GRAIN, missing.len().round_up(GRAIN))
        } else if len >= GRAIN {
            // Extents of its own, so that freeing it frees them. The next block shares the edge.
            let edge = site.block.end.round_down(PAGE).clamp(missing.start, missing.end);
            let parts = [Span::between(missing.start, edge), Span::between(edge, missing.end)];
            return self.back(stream, &parts, Bytes::MAX, around);
        } else {
            let step = (self.extents.bytes_in(Place::Device) / 32).round_up(PAGE).min(LONGEST_STEP);
            (Bytes::MAX, step.max(missing.len()))
        };
        let ample = Span::between(missing.start, site.bound).head(step);
        if ample == missing || !succeeded_or_full(self.back(stream, &[ample], grain, around))? {
            self.back(stream, &[missing], grain, around)?;
        }
        Ok(())
    }

    /// Maps memory behind all of `spans`, or none of them, in extents of at most `grain`.
    pub(super) fn back(
        &mut self,
        stream: Stream,
        spans: &[Span],
        grain: Bytes,
        around: &Surroundings<'_>,
    ) -> Result<()> {
        let wanted: Bytes = spans.iter().map(|span| span.len()).sum();
        let grain = grain.min(self.device.traits.largest_extent);
        let supply = Supply::closed();
        let lacking = wanted.saturating_sub(self.collect(stream, wanted, &supply, around)?);
        // A few extents can simply be tried. More would hog the device before they failed, and the
        // CPU's never fail.
        if lacking > (grain * 8).min(Bytes::gib(1))
            || lacking > self.device.ledger.lock().allowance()
        {
            self.device.require(lacking)?;
        }
        if lacking > Bytes::ZERO && around.margin > Bytes::ZERO {
            let available = self.device.backend.available().saturating_sub(around.margin);
            if lacking > available {
                return Err(Error::OutOfMemory { device: self.device.id, wanted, available });
            }
        }
        let take = supply.source(&self.device, self.kind.class);
        let mut extents = Vec::new();
        for &(mut rest) in spans {
            while rest.non_empty().is_some() {
                let memory = take(grain.min(rest.len()), rest.len())?;
                let extent = Extent::new(memory, rest.start, false)?;
                rest.start = extent.span().end;
                extents.push(extent);
            }
        }
        for extent in extents {
            self.layout.back(Some(stream), extent.span());
            self.extents.insert(extent);
        }
        Ok(())
    }

    /// Has other heaps give `supply` up to about `wanted` of their idle memory, and says how much.
    ///
    /// A heap may grow back by what was taken from it without taking from others. Two tags that
    /// take turns would otherwise move the same memory at every step.
    fn collect(
        &mut self,
        stream: Stream,
        wanted: Bytes,
        supply: &Supply,
        around: &Surroundings<'_>,
    ) -> Result<Bytes> {
        let owed = self.owed;
        self.owed = owed.saturating_sub(wanted);
        let mut collected = Bytes::ZERO;
        if self.kind.class != Class::Large || wanted <= owed {
            return Ok(collected);
        }
        for neighbour in (around.neighbours)() {
            // Our own lock is held, so we wait for no other.
            if let Some(mut arena) = neighbour.try_lock().filter(|_| collected < wanted) {
                collected += arena.surrender(stream, wanted - collected, supply)?;
            }
        }
        Ok(collected)
    }

    pub(super) fn can_donate(&self) -> bool {
        let is_able = self.state == State::Resident && self.kind.class == Class::Large;
        is_able && self.idle_bytes() >= GRAIN * 2
    }

    fn surrender(&mut self, stream: Stream, wanted: Bytes, supply: &Supply) -> Result<Bytes> {
        let spare = |arena: &Self| -> Vec<_> {
            let idle = arena.layout.owners().flat_map(|owner| arena.spare_extents(owner));
            idle.filter(|span| !arena.extents.is_shared(span.start)).collect()
        };
        if !self.can_donate() || spare(self).into_iter().map(Span::len).sum::<Bytes>() < GRAIN * 2 {
            return Ok(Bytes::ZERO);
        }
        if !self.try_settle(stream)? {
            return Ok(Bytes::ZERO);
        }
        let mut given = Bytes::ZERO;
        for span in enough(spare(self).into_iter(), wanted) {
            self.extents.remove(span, |_| true, |extent| supply.give(extent.memory))?;
            self.layout.unback(span);
            given += span.len();
        }
        self.owed += given;
        self.peak = self.layout.total().len;
        Ok(given)
    }
}
