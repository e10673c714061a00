//! Making the working set anew, when the budget, the weights or the way that ops use them has changed.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::budget::Demand;
use super::forecast::Forecast;
use super::pipeline::Pipeline;
use super::split::Split;
use super::{Offload, State, elastic};
use crate::base::error::{Error, Result};
use crate::base::units::{Bytes, Span};
use crate::driver::Class;
use crate::heap::Refill;

impl Offload {
    /// Changes the split if the ring cannot hold `weights` at once, if one of them is read in another way
    /// than was assumed, or if the uses so far call for a much better split. A pipeline's denoiser, for
    /// example, is used far more than its text encoder.
    pub(super) fn adapt(&self, state: &mut State, weights: &[usize]) -> Result<()> {
        let is_over = |until: &mut Bytes| state.used > *until && self.can_rebuild();
        let has_ended = state.changing_until.take_if(is_over).is_some();
        if has_ended {
            self.end_pipeline(state);
        }
        let has_moved = state.changing_until.is_none() && self.follow_free_memory(state);
        let is_misjudged = |&weight: &usize| {
            let mut pipeline = state.pipeline.iter();
            pipeline.any(|pipeline| pipeline.has_misjudged(weight, state.weights.all[weight]))
        };
        // The weights change their ways one after another, so a pass makes at most one correction.
        let corrects = state.used >= state.next_correction
            && weights.iter().any(is_misjudged)
            && self.can_rebuild();
        if corrects {
            state.next_correction = state.used + state.weights.total();
        }
        if has_moved || corrects || state.pipeline.is_none() {
            self.rebuild(state, state.budget, state.least_ring)?;
        }
        if state.used >= state.next_review && state.changing_until.is_none() {
            state.next_review = Bytes(state.used.0.saturating_mul(2));
            let cost = |split: &Split| split.cost(&state.weights.all);
            let best = cost(&self.split(state, state.budget, state.least_ring)?);
            let pays = state
                .pipeline
                .as_ref()
                .is_some_and(|pipeline| best < cost(&pipeline.split) / 4 * 3);
            if pays && self.can_rebuild() {
                self.rebuild(state, state.budget, state.least_ring)?;
            }
        }
        let Some(pipeline) = &state.pipeline else { return Ok(()) };
        let (passing, ring) = (pipeline.ring_len_of(weights), pipeline.split.ring);
        let at_once = state.weights.len_of(weights);
        // The ring should also hold the next op's weights, so that they load while this op runs.
        let is_tight = weights.len() > 1 && passing * 2 > ring && at_once > state.least_ring;
        let may_grow = || {
            state.changing_until.is_none()
                && self.can_rebuild()
                && self.split(state, state.budget, at_once).is_ok()
        };
        if passing > ring || (is_tight && may_grow()) {
            state.provide_for(self.demand(state, at_once));
            self.rebuild(state, state.budget, at_once)?;
        }
        Ok(())
    }

    pub(super) fn demand(&self, state: &State, at_once: Bytes) -> Demand<'_> {
        Demand {
            at_once,
            ..Demand::new(&self.image.device, state.reserved, state.weights.largest())
        }
    }

    pub(super) fn split(&self, state: &State, budget: Bytes, least_ring: Bytes) -> Result<Split> {
        let room = self.demand(state, least_ring).room_in(budget)?;
        if state.changing_until.is_some() {
            return Ok(Split::least(&state.weights.all, room));
        }
        Ok(Split::choose(&state.weights.all, room, least_ring))
    }

    pub(super) fn rebuild(
        &self,
        state: &mut State,
        budget: Bytes,
        least_ring: Bytes,
    ) -> Result<()> {
        // A budget that is too small leaves the working set as it is.
        self.demand(state, least_ring).room_in(budget)?;
        let _turn = self.core.take_turn(&self.route.tag);
        let had_pipeline = state.pipeline.is_some();
        self.quiesce(state)?;
        match self.split(state, budget, least_ring).and_then(|split| self.build(state, split)) {
            Ok(()) => (state.budget, state.least_ring) = (budget, least_ring),
            Err(error) if had_pipeline => {
                self.try_to_build(state);
                return Err(error);
            }
            Err(error) => return Err(error),
        }
        Ok(())
    }

    /// Makes the working set for the present budget. If that fails, the next use tries again.
    pub(super) fn try_to_build(&self, state: &mut State) {
        let split = self.split(state, state.budget, state.least_ring);
        let _ = split.and_then(|split| self.build(state, split));
    }

    /// Waits for all work on the working set, ends the pipeline, and removes the weights that have
    /// been forgotten. The caller has the tag's turn.
    pub(super) fn quiesce(&self, state: &mut State) -> Result<()> {
        self.require_resident()?;
        if !state.held.is_empty() {
            return Err(Error::InvalidState("an op is using its weights".into()));
        }
        self.image.device.synchronize()?;
        // The driver lets go of a destroyed graph's objects on a thread of its own.
        let deadline = Instant::now() + Duration::from_millis(500);
        while self.has_graphs() && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(1));
        }
        if self.has_graphs() {
            return Err(Error::InvalidState(
                "a CUDA graph depends on its memory. Delete the graph first, and capture it again \
                 afterwards"
                    .into(),
            ));
        }
        self.end_pipeline(state);
        let forgotten = std::mem::take(&mut *self.forgotten.lock());
        if !forgotten.is_empty() {
            state.weights.remove(forgotten);
            state.forecast = Forecast::new(state.weights.all.len());
        }
        Ok(())
    }

    /// The caller has the tag's turn, and has ended any earlier pipeline.
    pub(super) fn build(&self, state: &mut State, split: Split) -> Result<()> {
        let count = if state.elastic.is_some() { elastic::BLOCKS } else { 1 };
        let is_changing = state.changing_until.is_some();
        let lens = split.blocks(&state.weights.all, if is_changing { 1 } else { count });
        if !state.blocks.iter().map(|block| block.len()).eq(lens.iter().copied()) {
            self.free_blocks(state)?;
            let (device, stream) = (self.image.device.id, self.image.device.idle_stream()?.id());
            for len in lens {
                let start = self.core.place(&self.route, device, stream, Class::External, len);
                let start = start.inspect_err(|_| _ = self.free_blocks(state))?;
                state.blocks.push(Span::new(start, len));
            }
        }
        self.image.device.synchronize()?;
        let pipeline =
            Pipeline::new(&self.image, &state.weights.all, split, &state.blocks, !is_changing)?;
        // SAFETY: the blocks are resident and ours, and the turn keeps them so.
        state.traffic.copied += unsafe { pipeline.set.refill() }?;
        if let Some(external) = &mut self.heap.lock().external {
            external.refill = Some(pipeline.set.clone());
        }
        state.pipeline = Some(pipeline);
        Ok(())
    }

    pub(super) fn end_pipeline(&self, state: &mut State) {
        let _set = self.heap.lock().external.as_mut().and_then(|external| external.refill.take());
        state.pipeline.iter().for_each(|pipeline| pipeline.add_row_loads(&mut state.traffic));
        (state.pipeline, state.room_to_store) = (None, None);
    }

    pub(super) fn free_blocks(&self, state: &mut State) -> Result<()> {
        state.blocks.drain(..).for_each(|block| _ = self.core.free(block.start));
        self.heap.check_out().trim()
    }

    pub(super) fn can_rebuild(&self) -> bool {
        !self.has_graphs() && !self.image.device.captures.is_capturing()
    }

    fn has_graphs(&self) -> bool {
        Arc::strong_count(&self.graphs) > 1
    }
}
