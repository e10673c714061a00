//! Mapped backups: each extent trades places with a twin in host RAM, at the same addresses.
//!
//! The CPU's extents are in host RAM already, so there nothing moves.

use super::Arena;
use super::extents::Extent;
use crate::backend::Place;
use crate::device::{Mapping, Memory, Reservation};
use crate::error::Result;
use crate::switch::Supply;
use crate::system::headroom;
use crate::transfer::Crew;
use crate::units::{Bytes, Span};

impl Arena {
    pub(super) fn migrate_out(&mut self) -> Result<Bytes> {
        self.release_free(Span::ALL)?;
        headroom::require(self.twinless_bytes(Place::Host))?;
        let device = self.device.clone();
        self.make_twins(Place::Host, |len| Memory::uncounted(&device, len, Place::Host))?;
        self.migrate(Place::Host)
    }

    pub(super) fn migrate_in(&mut self, supply: &Supply) -> Result<Bytes> {
        self.provide_twins(supply)?;
        self.migrate(Place::Device)
    }

    pub(super) fn provide_twins(&mut self, supply: &Supply) -> Result<()> {
        self.release_free(Span::ALL)?;
        let (device, class) = (self.device.clone(), self.kind.class);
        self.make_twins(Place::Device, |len| supply.take(&device, class, len, len..=len))
    }

    pub(super) fn bytes_away(&self) -> Bytes {
        self.twinless_bytes(Place::Device)
    }

    /// Hands `sink` every twin, but for the host's under a policy that retains.
    pub(super) fn drop_twins(&mut self, sink: impl FnMut(Memory)) {
        let goes = |twin: &mut Memory| twin.place == Place::Device || !self.kind.policy.retain;
        self.extents.edit(|extents| {
            extents.into_iter().filter_map(|extent| extent.twin.take_if(goes)).for_each(sink);
        });
    }

    fn must_move(&self, to: Place) -> impl Fn(&Extent) -> bool + use<> {
        let is_host = self.device.traits.is_host;
        move |extent| !is_host && extent.memory.place != to && !extent.is_shared()
    }

    fn twinless_bytes(&self, to: Place) -> Bytes {
        let must_move = self.must_move(to);
        let twinless = self.extents.within(Span::ALL).filter(|e| must_move(e) && e.twin.is_none());
        twinless.map(|extent| extent.memory.len).sum()
    }

    fn make_twins(&mut self, to: Place, create: impl Fn(Bytes) -> Result<Memory>) -> Result<()> {
        let must_move = self.must_move(to);
        self.extents.edit(|extents| {
            for extent in extents.into_iter().filter(|e| must_move(e) && e.twin.is_none()) {
                extent.twin = Some(create(extent.memory.len)?);
            }
            Ok(())
        })
    }

    fn migrate(&mut self, to: Place) -> Result<Bytes> {
        let (device, must_move) = (self.device.clone(), self.must_move(to));
        self.extents.edit(|extents| {
            let mut copied = Bytes::ZERO;
            for extent in extents {
                // An earlier failure may have left it unmapped.
                extent.mapping.map(&extent.memory)?;
                let moves = must_move(extent);
                let Some(twin) = extent.twin.as_mut().filter(|_| moves) else { continue };
                let aside = Reservation::new(&device, twin.len)?;
                let mut window = Mapping::new(twin, aside.span().head(twin.len))?;
                // SAFETY: both are mapped, and the switch has waited for the work on them.
                unsafe { Crew::copy(&device, &[(extent.mapping.span(), window.span().start)]) }?;
                window.unmap()?;
                extent.mapping.unmap()?;
                std::mem::swap(&mut extent.memory, twin);
                extent.mapping.map(&extent.memory)?;
                copied += extent.memory.len;
            }
            Ok(copied)
        })
    }
}
