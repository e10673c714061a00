//! Reading what a swap has saved of a heap, while the swap still has the checkout.

use std::sync::Arc;

use parking_lot::{Condvar, Mutex};

use super::Heap;
use crate::base::error::Result;
use crate::base::units::{Address, Span};
use crate::driver::{Device, Stream};
use crate::pages::PageState;
use crate::store::Backup;
use crate::transfer::Readers;

#[derive(Default)]
struct Saved {
    /// It shares its records and its RAM with the heap's backup.
    mirror: Option<Backup>,
    /// Every chunk below this address is in the backup.
    below: Address,
}

/// How far a heap's save has come. It is empty unless the heap is leaving.
#[derive(Default)]
pub(super) struct Departing {
    saved: Mutex<Option<Saved>>,
    advanced: Condvar,
}

impl Departing {
    pub fn begin(&self) {
        *self.saved.lock() = Some(Saved::default());
    }

    /// Says that the records of `backup` are final and sealed up to `below`.
    pub fn advance(&self, backup: &Backup, below: Address) {
        if let Some(saved) = self.saved.lock().as_mut().filter(|saved| below > saved.below) {
            backup.mirror_into(&mut saved.mirror, Span::between(saved.below, below));
            saved.below = below;
            self.advanced.notify_all();
        }
    }

    /// Waits for the reads that are queued, because the next save may write to their places.
    pub fn end(&self) {
        let saved = self.saved.lock().take();
        self.advanced.notify_all();
        if let Some(mut mirror) = saved.and_then(|saved| saved.mirror) {
            mirror.wait_for_readers();
        }
    }
}

impl Heap {
    /// Copies each span's contents, wherever they are, to its address on `target`. If the heap is
    /// leaving for pinned RAM, this waits only until those spans are saved.
    ///
    /// # Safety
    /// As for [`crate::Core::read`].
    pub unsafe fn read(
        self: &Arc<Self>,
        copies: &[(Span, Address)],
        target: &Arc<Device>,
        stream: Stream,
        readers: &Readers,
    ) -> Result<()> {
        let end = copies.iter().map(|(span, _)| span.end).max().unwrap_or_default();
        let mut saved = self.departing.saved.lock();
        let is_early =
            |saved: &mut Option<Saved>| saved.as_ref().is_some_and(|so_far| so_far.below < end);
        self.departing.advanced.wait_while(&mut saved, is_early);
        // The record of a page that stays is from an earlier pause.
        let stays = |&(span, _): &(Span, Address)| {
            !self.lock().pages.select(span, |state| state == PageState::Resident).is_empty()
        };
        // The host would decode under the lock, and so hold the save up.
        if let Some(mirror) = saved.as_ref().and_then(|saved| saved.mirror.as_ref())
            && !(target.traits.is_host || copies.iter().any(stays))
            && let Some(reads) = mirror.reads(copies)
        {
            // SAFETY: as the caller promises.
            return unsafe { readers.read(mirror.store(), &reads, target, stream) };
        }
        drop(saved);
        // SAFETY: as the caller promises.
        unsafe { self.check_out().read(copies, target, stream, readers) }
    }
}
