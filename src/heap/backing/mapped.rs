//! Mapped backups, in which each extent trades places with a twin in host RAM.
//!
//! The CPU's extents are in host RAM already, so only the state of their pages changes.

use super::Backing;
use crate::base::error::{Error, Result};
use crate::base::span_set::SpanSet;
use crate::base::system::claims::Claim;
use crate::base::units::{Bytes, Span};
use crate::driver::{Mapping, Memory, Place, Reservation};
use crate::heap::{Checkout, EarlyRelease, Incoming, Outgoing};
use crate::pages::{Extent, PageState, Supply};
use crate::transfer::{Needs, Options, Transfer, Transfers};

pub(super) struct Mapped;

impl Backing for Mapped {
    fn stays_mapped(&self) -> bool {
        true
    }

    fn prepare(
        &self,
        heap: &mut Outgoing<'_>,
        _: &Options,
        _: &mut Bytes,
    ) -> Result<Option<Needs>> {
        let Outgoing { checkout, extents, live, .. } = heap;
        checkout.release_dead_extents()?;
        let is_mapped =
            |span: &Span| checkout.heap.lock().pages.state_at(span.start) == PageState::Mapped;
        extents.retain(|span| live.intersects(*span) || is_mapped(span));
        checkout.end_drain().map(|()| Some(Needs::default()))
    }

    fn save(
        &self,
        heap: &mut Outgoing<'_>,
        _: &mut Transfers,
        _: EarlyRelease,
        _: &Supply,
    ) -> Result<Bytes> {
        heap.checkout.move_to_host(heap.extents.make_contiguous())
    }

    fn evict(&self, heap: &mut Outgoing<'_>, supply: &Supply) -> Result<()> {
        heap.checkout.take_twins().into_iter().for_each(|memory| supply.give(memory));
        Ok(())
    }

    fn taken(&self, heap: &Outgoing<'_>) -> SpanSet {
        heap.extents.iter().copied().filter(|&extent| heap.live.intersects(extent)).collect()
    }

    fn shortfall(&self, checkout: &Checkout, pages: &SpanSet) -> Bytes {
        checkout
            .twinless(&checkout.extents_in(pages), Place::Device)
            .into_iter()
            .map(Span::len)
            .sum()
    }

    fn provide(&self, checkout: &Checkout, pages: &SpanSet, supply: &Supply) -> Result<()> {
        let (heap, twinless) =
            (&checkout.heap, checkout.twinless(&checkout.extents_in(pages), Place::Device));
        checkout
            .add_twins(&twinless, |len| supply.take(&heap.device, heap.kind.class, len, len..=len))
    }

    fn refill(&self, checkout: &Checkout, pages: &SpanSet) -> Result<Bytes> {
        checkout
            .extents_in(pages)
            .into_iter()
            .map(|span| checkout.exchange(span, Place::Device))
            .sum()
    }

    fn confirm(&self, checkout: &Checkout) {
        drop(checkout.take_twins());
    }

    fn give_back(&self, heap: &Incoming<'_>, granted: &SpanSet, _: &SpanSet) {
        let mut unused = heap.checkout.extents_in(&heap.pages);
        unused.retain(|&extent| !granted.intersects(extent));
        // An extent that fails to move stays usable on the device, until the next switch.
        let _ = heap.checkout.move_to_host(&unused);
        drop(heap.checkout.take_twins());
    }

    fn expose(&self, checkout: &Checkout, span: Span) -> Result<()> {
        checkout.remap(span)
    }
}

impl Checkout {
    fn extents_in(&self, pages: &SpanSet) -> Vec<Span> {
        let state = self.heap.lock();
        pages.iter().flat_map(|run| state.pages.extents(run)).map(Extent::span).collect()
    }

    /// Returns the bytes copied. The device's memory stays, as twins.
    fn move_to_host(&self, extents: &[Span]) -> Result<Bytes> {
        let twinless = self.twinless(extents, Place::Host);
        let claim = Claim::new(twinless.iter().map(|span| span.len()).sum())?;
        self.add_twins(&twinless, |len| Memory::uncounted(&self.heap.device, len, Place::Host))?;
        drop(claim);
        let moves = extents.iter().map(|&span| {
            let copied = self.exchange(span, Place::Host);
            self.heap.lock().pages.set_state(span, PageState::Mapped);
            copied
        });
        moves.sum()
    }

    /// Takes every twin, except those in host RAM that the policy retains.
    fn take_twins(&self) -> Vec<Memory> {
        let goes = |twin: &mut Memory| {
            twin.place == Place::Device || self.heap.kind.policy.retain != Some(true)
        };
        let mut state = self.heap.lock();
        let with_twins = state.pages.extents(Span::ALL).filter(|extent| extent.twin.is_some());
        let starts: Vec<_> = with_twins.map(|extent| extent.span().start).collect();
        starts
            .into_iter()
            .filter_map(|start| state.pages.edit(start, |extent| extent.twin.take_if(goes))?)
            .collect()
    }

    /// Maps the extents under `span` that an earlier failure has left unmapped.
    fn remap(&self, span: Span) -> Result<()> {
        let extents: Vec<_> =
            self.heap.lock().pages.extents_under(span).map(Extent::span).collect();
        extents
            .into_iter()
            .try_for_each(|span| self.edit(span, |extent| extent.mapping.map(&extent.memory)))
    }

    /// The extents that have no memory in `place`.
    fn twinless(&self, extents: &[Span], place: Place) -> Vec<Span> {
        let state = self.heap.lock();
        let lacks =
            |extent: &Extent| state.traits().has_twins && extent.bytes_in(place) == Bytes::ZERO;
        extents
            .iter()
            .copied()
            .filter(|span| state.pages.extent_at(span.start).is_some_and(lacks))
            .collect()
    }

    fn add_twins(&self, extents: &[Span], create: impl Fn(Bytes) -> Result<Memory>) -> Result<()> {
        for span in extents {
            let twin = create(span.len())?;
            self.heap.lock().pages.edit(span.start, |extent| extent.twin = Some(twin));
        }
        Ok(())
    }

    /// Copies an extent into its twin, if that is in `to`, and maps the twin in its place.
    fn exchange(&self, span: Span, to: Place) -> Result<Bytes> {
        self.remap(span)?;
        let twin = self.edit(span, |extent| Ok(extent.twin.take_if(|twin| twin.place == to)))?;
        let Some(twin) = twin else { return Ok(Bytes::ZERO) };
        let aside = Reservation::new(&self.heap.device, twin.len)?;
        let mut window = Mapping::new(&twin, aside.span().head(twin.len))?;
        // SAFETY: both are mapped, and the switch has waited for the work on them.
        unsafe { Transfer::copy(&self.heap.device, &[(span, window.span().start)]) }?;
        window.unmap()?;
        self.edit(span, |extent| {
            extent.mapping.unmap()?;
            extent.twin = Some(std::mem::replace(&mut extent.memory, twin));
            extent.mapping.map(&extent.memory).map(|()| span.len())
        })
    }

    fn edit<T>(&self, span: Span, change: impl FnOnce(&mut Extent) -> Result<T>) -> Result<T> {
        let changed = self.heap.lock().pages.edit(span.start, change);
        changed.unwrap_or_else(|| Err(Error::Internal("an extent has vanished".into())))
    }
}
