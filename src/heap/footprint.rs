//! The figures of a heap that can be read with no lock.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::HeapState;
use crate::base::stats::Usage;
use crate::base::units::{Bytes, Span};
use crate::pages::PageState;

#[derive(Clone, Copy)]
#[expect(clippy::struct_excessive_bools, reason = "they are independent facts")]
pub(crate) struct Footprint {
    /// The physical memory on the device.
    pub resident: Bytes,
    /// The most that `resident` will be after a resume.
    pub resumed: Bytes,
    /// The host RAM in a backup that could move to disk.
    pub spillable: Bytes,
    /// The heap has addresses, and so may have blocks or memory.
    pub is_in_use: bool,
    /// A resume has something to do.
    pub is_paused: bool,
    /// A pause could lose contents.
    pub is_perishable: bool,
    /// A pause is likely to free memory.
    pub can_shrink: bool,
}

#[derive(Default)]
pub(super) struct SharedFootprint([AtomicUsize; 4]);

impl SharedFootprint {
    pub fn store(&self, it: Footprint) {
        let flags = [it.is_in_use, it.is_paused, it.is_perishable, it.can_shrink].map(u8::from);
        let words =
            [it.resident.0, it.resumed.0, it.spillable.0, u32::from_ne_bytes(flags) as usize];
        self.0.iter().zip(words).for_each(|(cell, word)| cell.store(word, Relaxed));
    }

    pub fn load(&self) -> Footprint {
        let [resident, resumed, spillable, flags] =
            self.0.each_ref().map(|cell| Bytes(cell.load(Relaxed)));
        let [is_in_use, is_paused, is_perishable, can_shrink] =
            (flags.0 as u32).to_ne_bytes().map(|it| it != 0);
        Footprint { resident, resumed, spillable, is_in_use, is_paused, is_perishable, can_shrink }
    }
}

impl HeapState {
    pub(super) fn footprint(&self, usage: Usage) -> Footprint {
        let away = self.pages.bytes_that_are(PageState::Absent)
            + self.pages.bytes_that_are(PageState::Mapped);
        let must_stay_in_ram = self.kind.is_mapped() || self.offloaded.is_some();
        Footprint {
            resident: usage.resident,
            resumed: usage.resident + away,
            spillable: if must_stay_in_ram { Bytes::ZERO } else { usage.host },
            is_in_use: self.has_addresses(),
            is_paused: usage.paused > Bytes::ZERO || !self.pages.is_resident(Span::ALL),
            is_perishable: self.kind.discards() && usage.live > usage.paused,
            can_shrink: usage.resident > Bytes::ZERO && !self.growth.has_nothing_to_evict,
        }
    }
}
