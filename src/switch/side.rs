//! The heaps that leave, or those that arrive, taken through each step together.

use std::sync::Arc;

use super::{Early, Options, Queued, Supply};
use crate::backend::DeviceId;
use crate::device::Device;
use crate::error::{Result, contain_panic};
use crate::heap::{Arena, State};
use crate::tag::Tag;
use crate::units::Bytes;

pub(super) struct Side<'a> {
    tags: &'a [Arc<Tag>],
    arenas: Vec<&'a mut Arena>,
    was_resident: Vec<bool>,
    was_paused: Bytes,
}

/// A side that is saved and paused.
pub(super) struct Departure {
    pub bytes: Bytes,
    pub copied: Bytes,
    /// Whether all its memory could be unmapped. The next pause tries again.
    pub vacated: Result<()>,
}

impl<'a> Side<'a> {
    pub fn new(tags: &'a [Arc<Tag>], arenas: impl Iterator<Item = &'a mut Arena>) -> Self {
        let arenas: Vec<_> = arenas.collect();
        let was_resident = arenas.iter().map(|arena| arena.state == State::Resident).collect();
        Self { tags, was_resident, was_paused: paused_bytes(&arenas), arenas }
    }

    pub fn is_empty(&self) -> bool {
        self.arenas.is_empty()
    }

    pub fn devices(&self) -> impl Iterator<Item = &Arc<Device>> {
        self.arenas.iter().flat_map(|arena| arena.users())
    }

    pub fn sum_on(&self, device: DeviceId, of: impl Fn(&Arena) -> Bytes) -> Bytes {
        self.arenas.iter().filter(|arena| arena.device.id == device).map(|arena| of(arena)).sum()
    }

    pub fn prepare_to_leave(&mut self) -> Result<()> {
        self.arenas.iter_mut().try_for_each(|arena| {
            arena.expire_holds();
            if let shared @ Bytes(1..) = arena.shared_bytes() {
                tracing::warn!("{shared} stay on {}: another process maps them", arena.device.id);
            }
            arena.unstitch()
        })
    }

    /// Saves, and gives memory to `supply`: in a swap, each extent as soon as it is saved.
    /// What is discarded goes last, so that a failure to save loses nothing.
    pub fn leave(
        &mut self,
        options: &Options,
        supply: &Supply,
        is_swap: bool,
    ) -> Result<Departure> {
        let departure = contain_panic(|| {
            self.arenas.iter_mut().for_each(|arena| arena.close(options));
            let last = self.arenas.iter().rposition(|arena| arena.saves_anything());
            let early = |index| match is_swap {
                true => Early::Give(supply),
                false if Some(index) == last => Early::Release,
                false => Early::Keep,
            };
            let saves = (0..).zip(&mut self.arenas).map(|(n, it)| it.save(options, early(n)));
            let copied = saves.sum::<Result<_>>()?;
            self.set_paused(true);
            let vacated = self.arenas.iter_mut().map(|arena| arena.vacate(supply));
            let vacated = vacated.fold(Ok(()), Result::and);
            Ok(Departure { bytes: paused_bytes(&self.arenas) - self.was_paused, copied, vacated })
        });
        supply.close(departure.is_ok());
        departure
    }

    /// Undoes a [`Self::leave`] that failed. If that fails too, the side is paused, with its data.
    pub fn stay(mut self, options: &Options) {
        let mut was_resident = self.was_resident.iter();
        self.arenas.retain(|_| was_resident.next() == Some(&true));
        let supply = Supply::closed();
        match self.provide(&supply).and_then(|()| self.restore(options, &supply, None)) {
            Ok(_) => self.arenas.into_iter().for_each(|arena| arena.open(options)),
            Err(_) => self.set_paused(true),
        }
    }

    /// Takes all memory before any copy, so that a resume with no room fails at once.
    pub fn provide(&mut self, supply: &Supply) -> Result<()> {
        self.arenas.iter_mut().try_for_each(|arena| arena.provide(supply))
    }

    /// Returns the bytes copied.
    pub fn restore(
        &mut self,
        options: &Options,
        supply: &Supply,
        queued: Option<Queued<'_>>,
    ) -> Result<Bytes> {
        let count = self.arenas.len();
        let restores = (1..).zip(&mut self.arenas).map(|(number, arena)| {
            arena.restore(options, supply, queued.filter(|_| number == count))
        });
        contain_panic(|| restores.sum())
    }

    /// Completes a resume, and returns the bytes resumed.
    pub fn open(mut self, options: &Options) -> Bytes {
        self.arenas.iter_mut().for_each(|arena| arena.open(options));
        self.set_paused(false);
        self.was_paused
    }

    /// Abandons a resume. What fails to go stays with its paused heap, until the next switch.
    pub fn retreat(&mut self) {
        for arena in &mut self.arenas {
            let _ = arena.retreat();
        }
    }

    fn set_paused(&self, is_paused: bool) {
        for tag in self.tags {
            tag.set_paused(is_paused);
        }
    }
}

fn paused_bytes(arenas: &[&mut Arena]) -> Bytes {
    arenas.iter().map(|arena| arena.usage().paused).sum()
}
