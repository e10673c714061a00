//! The loads of weights that have a [`RowCache`].
//!
//! Such a weight takes its whole length in the ring, because its op computes addresses as it always does.
//! A row load writes only the selected lines there, on the op's own stream.

use super::{Epoch, Pipeline};
use crate::base::error::Result;
use crate::base::units::{Address, Bytes, Span};
use crate::codec::Selection;
use crate::driver::Stream;
use crate::offload::loads::{Load, RowCache, Ticket};
use crate::offload::weight::Tier;
use crate::transfer::{Events, Transfer};

/// The work on one cache since the ring was last emptied.
#[derive(Default)]
pub(super) struct CacheUse {
    /// The last row load that kernels did.
    pub changed: Ticket,
    /// The ends of the loads of the whole weight since then.
    pub reads: Events,
}

impl Pipeline {
    /// Whether an op with `selection` gets just those rows of `weight`. The answer is also the guess for
    /// the next weights with as many lines, since a pass gives all its layers the same number of tokens.
    pub(super) fn loads_rows(&mut self, weight: usize, selection: &Selection) -> bool {
        let is_few = self.weights[weight].is_few(selection);
        self.picks_many.insert(self.weights[weight].home.lines().count, !is_few);
        is_few && self.can_load_rows(weight)
    }

    /// The same for the next op that selects rows of `weight`, whose selection is not known yet.
    pub(super) fn may_load_rows(&self, weight: usize) -> bool {
        let lines = self.weights[weight].home.lines().count;
        self.can_load_rows(weight) && self.picks_many.get(&lines) != Some(&true)
    }

    /// Holds later work on `stream` until the selected lines of `weight` are in its slot at `to`.
    ///
    /// # Safety
    /// The slot is idle after `idle`. The indices are ready at `stream`'s end, and last as long as its work.
    pub(super) unsafe fn load_rows(
        &mut self,
        weight: usize,
        selection: Selection,
        (to, idle): (Address, Events),
        stream: Stream,
    ) -> Result<()> {
        let (cache, device) = (&self.set.caches[&weight], &self.set.image.device);
        if self.loader.is_queued() {
            let uses = self.cache_uses.entry(weight).or_default();
            uses.changed.hold(device, stream)?;
            Ticket::behind([idle, std::mem::take(&mut uses.reads)].concat())
                .hold(device, stream)?;
            uses.changed = Ticket::within(stream);
            // SAFETY: as the caller promises, and the stream has waited for the cache's other uses.
            let queued = unsafe { cache.queue(stream, selection, to) };
            // The table may list lines that have not been brought.
            if queued.is_err() && device.backend.finish(stream).is_ok() {
                // SAFETY: all work on the table has finished.
                unsafe { cache.clear() };
            }
            return queued;
        }
        let mut indices = vec![0_u8; selection.len_of_indices()];
        if !indices.is_empty() {
            let from = Span::new(Address(selection.indices as usize), Bytes(indices.len()));
            device.backend.finish(stream)?;
            // SAFETY: as the caller promises.
            unsafe { Transfer::copy(device, &[(from, Address::of(indices.as_mut_ptr()))]) }?;
        }
        // SAFETY: only this thread uses the table, and the loader's thread runs all loads in their order.
        unsafe {
            let stages = cache.plan(&selection, &indices, to).into_iter();
            let mut stages = stages.filter(|loads| !loads.is_empty());
            let run = |loads| self.loader.start(loads, idle.clone())?.hold(device, stream);
            stages.try_for_each(run).inspect_err(|_| cache.clear())
        }
    }

    /// The loads that bring all of `weight` to `to`, if they can take some lines from its cache. They
    /// begin `after` these events. The host has to know what is in the cache, which rules out a capture.
    pub(super) fn loads_through_cache(
        &self,
        weight: usize,
        to: Address,
        after: &Events,
    ) -> Result<Option<Vec<Load>>> {
        let has_slots = matches!(self.split.tiers[weight], Tier::Cached(_));
        let Some(cache) = self.cache(weight).filter(|_| has_slots) else { return Ok(None) };
        match self.epoch {
            Epoch::Eager(_) => {}
            // These events follow the replays, and the row loads of earlier ops.
            Epoch::BetweenReplays => Ticket::behind(after.clone()).finish()?,
            Epoch::Capture(_) | Epoch::Unknown => return Ok(None),
        }
        self.cache_uses.get(&weight).map_or(Ok(()), |uses| uses.changed.finish())?;
        // SAFETY: the kernels that change the table have finished.
        Ok(Some(unsafe { cache.load_all(to) }))
    }

    fn can_load_rows(&self, weight: usize) -> bool {
        self.cache(weight).is_some() && (!self.loader.is_queued() || self.device().has_kernels())
    }

    fn cache(&self, weight: usize) -> Option<&RowCache> {
        self.set.caches.get(&weight)
    }
}
