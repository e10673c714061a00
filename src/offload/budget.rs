//! What a budget has to hold.
#![deny(unsafe_code)]

use super::image::Image;
use super::split::Room;
use crate::base::error::{Error, Result};
use crate::base::units::{Bytes, PAGE};
use crate::driver::{Class, Device};

#[derive(Clone, Copy)]
pub(super) struct Demand<'a> {
    pub device: &'a Device,
    /// The memory of the companions.
    pub reserved: Bytes,
    /// The largest weight.
    pub largest: Bytes,
    /// The weights of one op.
    pub at_once: Bytes,
    /// Memory that has to fit beside the working set.
    pub beside: Bytes,
}

impl<'a> Demand<'a> {
    /// That of ops which each read one weight.
    pub fn new(device: &'a Device, reserved: Bytes, largest: Bytes) -> Self {
        Self { device, reserved, largest, at_once: Bytes::ZERO, beside: Bytes::ZERO }
    }

    pub fn least_budget(self) -> Bytes {
        let working_set = self.room(Bytes::ZERO).least();
        self.reserved + (working_set + self.beside).max(Image::least_room(self.device))
    }

    /// The room that `budget` leaves for a working set, or an error that names the least budget.
    pub fn room_in(self, budget: Bytes) -> Result<Room> {
        let (room, least) = (self.room(budget.saturating_sub(self.reserved)), self.least_budget());
        if budget >= least {
            return Ok(room);
        }
        let what = if self.at_once > self.largest {
            "the weights of one op"
        } else {
            "the largest weight"
        };
        let others = format!(" and the small or writable tensors ({})", self.reserved);
        let others = if self.reserved > Bytes::ZERO { &others } else { "" };
        let saving = format!(", with room to save a change ({})", self.beside);
        let saving = if self.beside > Bytes::ZERO { &saving } else { "" };
        Err(Error::BudgetTooSmall {
            budget,
            what: format!("{what} ({}){others}{saving}", room.at_once),
            least,
        })
    }

    fn room(self, len: Bytes) -> Room {
        let at_once = self.at_once.max(self.largest);
        Room { len, at_once, needs_staging: !self.device.traits.is_host }
    }
}

/// The most memory that new heaps take for blocks of these sizes. A heap grows by up to a
/// thirty-second of its size ahead of its needs.
pub(super) fn memory_for(lens: &[Bytes], device: &Device) -> Bytes {
    let heap = |class| {
        let own = lens.iter().filter(|&&len| Class::of(len) == class);
        let len: Bytes = own.map(|len| len.round_up(device.traits.alignment)).sum();
        len.round_up(PAGE) + if len > PAGE * 32 { (len / 32).round_up(PAGE) } else { Bytes::ZERO }
    };
    heap(Class::Small) + heap(Class::Large)
}
