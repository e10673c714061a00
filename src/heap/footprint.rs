//! How much memory a heap takes. All but one of these figures can be read with no lock.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::{Heap, HeapState};
use crate::alloc::Size;
use crate::base::span_set::SpanSet;
use crate::base::stats::Usage;
use crate::base::units::{Bytes, PAGE, Span};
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
    pub fn store(&self, footprint: Footprint) {
        let flags = [
            footprint.is_in_use,
            footprint.is_paused,
            footprint.is_perishable,
            footprint.can_shrink,
        ]
        .map(u8::from);
        let words = [
            footprint.resident.0,
            footprint.resumed.0,
            footprint.spillable.0,
            u32::from_ne_bytes(flags) as usize,
        ];
        self.0.iter().zip(words).for_each(|(cell, word)| cell.store(word, Relaxed));
    }

    pub fn load(&self) -> Footprint {
        let [resident, resumed, spillable, flags] =
            self.0.each_ref().map(|cell| Bytes(cell.load(Relaxed)));
        let [is_in_use, is_paused, is_perishable, can_shrink] =
            (flags.0 as u32).to_ne_bytes().map(|byte| byte != 0);
        Footprint { resident, resumed, spillable, is_in_use, is_paused, is_perishable, can_shrink }
    }
}

impl Heap {
    /// What the heap would take after a pause and a resume. Those free the pages that no block touches,
    /// which a trim cannot do where such a page shares its extent with a block.
    pub fn compacted_len(&self) -> Bytes {
        if !self.kind.has_records() {
            return self.footprint().resumed;
        }
        let pages = |(start, size): (_, Size)| Span::new(start, size.len).round_out(PAGE);
        self.lock().addresses.blocks().map(pages).collect::<SpanSet>().len()
    }
}

impl HeapState {
    pub(super) fn footprint(&self, usage: Usage) -> Footprint {
        let away = self.pages.bytes_that_are(PageState::Absent)
            + self.pages.bytes_that_are(PageState::Mapped);
        Footprint {
            resident: usage.resident,
            resumed: usage.resident + away,
            spillable: if self.kind.has_records() { usage.host } else { Bytes::ZERO },
            is_in_use: self.has_addresses(),
            is_paused: usage.paused > Bytes::ZERO || !self.pages.is_resident(Span::ALL),
            is_perishable: self.kind.discards() && usage.live > usage.paused,
            can_shrink: usage.resident > Bytes::ZERO && !self.growth.has_nothing_to_evict,
        }
    }
}
