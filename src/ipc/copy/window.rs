//! Memory that both processes map, on a GPU or on the host.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use rustix::fs::{MemfdFlags, ftruncate, memfd_create};

use crate::base::error::{Error, Result};
use crate::base::system::pages::FilePages;
use crate::base::units::{Bytes, PAGE, Span};
use crate::driver::{Device, Memory, Place, Scratch};

/// The owner fills some slots while the reader empties another.
pub(super) const SLOTS: usize = 4;

/// A GPU switches between the two processes for each slot, so it needs longer ones than the host.
const LONGEST_SLOT: Bytes = Bytes::mib(128);
const LONGEST_HOST_SLOT: Bytes = Bytes::mib(16);

/// What a window leaves free on a GPU, for the least staging of a read.
const LEAST_FREE: Bytes = Bytes::mib(32);

enum Mapped {
    Host(FilePages),
    Device(Scratch),
}

pub(super) struct Window {
    pub device: Arc<Device>,
    pub slot: Bytes,
    mapped: Mapped,
}

impl Window {
    /// A window for `total` bytes, of which it takes about an eighth at most, and its descriptor.
    pub fn create(device: &Arc<Device>, total: Bytes) -> Result<(Self, OwnedFd)> {
        let wanted = (total / (8 * SLOTS)).round_up(PAGE).max(PAGE);
        if device.traits.is_host {
            let slot = wanted.min(LONGEST_HOST_SLOT);
            let file = memfd_create("tms", MemfdFlags::CLOEXEC);
            let file = file.map_err(Error::system("memfd_create"))?;
            ftruncate(&file, (slot * SLOTS).0 as u64).map_err(Error::system("ftruncate"))?;
            return Ok((Self::import(device, file.as_fd(), slot)?, file));
        }
        let spare = device.backend.available().saturating_sub(LEAST_FREE) / 2;
        let slot = wanted.min(LONGEST_SLOT).min((spare / SLOTS).round_down(PAGE));
        if slot == Bytes::ZERO {
            return Err(device.exhausted(LEAST_FREE + PAGE * SLOTS * 2));
        }
        let memory = Memory::uncounted(device, slot * SLOTS, Place::Device)?;
        let descriptor = memory.export()?;
        let mapped = Mapped::Device(Scratch::of(memory)?);
        Ok((Self { device: device.clone(), slot, mapped }, descriptor))
    }

    pub fn import(device: &Arc<Device>, descriptor: BorrowedFd<'_>, slot: Bytes) -> Result<Self> {
        let mapped = if device.traits.is_host {
            Mapped::Host(FilePages::writable(descriptor, slot * SLOTS)?)
        } else {
            Mapped::Device(Scratch::of(Memory::import(device, descriptor, slot * SLOTS)?)?)
        };
        Ok(Self { device: device.clone(), slot, mapped })
    }

    /// The slot that has the turn of this number.
    pub fn slot(&self, turn: usize) -> Span {
        let all = match &self.mapped {
            Mapped::Host(pages) => pages.span(),
            Mapped::Device(scratch) => scratch.mapping.span(),
        };
        Span::new(all.start + self.slot * (turn % SLOTS), self.slot)
    }
}
