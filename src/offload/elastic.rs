//! A budget that follows the free memory.
//!
//! The offload takes all but a *margin* of it. Nothing tells it how much the activations need, so the
//! margin grows each time that it has had to give way, and is reset when that has not happened for long.
#![deny(unsafe_code)]

use std::time::Duration;

use super::budget::Demand;
use super::weight::Tier;
use super::{Offload, State};
use crate::base::error::{Error, Result};
use crate::base::units::{Bytes, Span};
use crate::driver::{Device, DeviceId};
use crate::runtime::core::Yielder;

/// How many blocks the working set is cut into. An op keeps only the blocks that have its weights.
pub(super) const BLOCKS: usize = 16;

/// The least and the most passes without a shortage before the margin is reset. The wait doubles each
/// time, so that a need that keeps coming back costs little.
const PATIENCE: (usize, usize) = (4, 1024);

/// How long a thread that is short of memory waits for another thread's call on the offload.
const LONGEST_WAIT: Duration = Duration::from_secs(2);

pub(super) struct Elastic {
    least_margin: Bytes,
    margin: Bytes,
    /// The bytes of all uses at which the free memory is next looked at.
    next_look: Bytes,
    /// The passes since the last shortage or reset, if there has ever been a shortage.
    calm_passes: Option<usize>,
    patience: usize,
}

impl Elastic {
    /// The budget to begin with, which follows the free memory if none is `given`.
    pub fn choose(
        given: Option<Bytes>,
        demand: Demand<'_>,
        room: impl FnOnce() -> Bytes,
    ) -> (Bytes, Option<Self>) {
        if let Some(budget) = given {
            return (budget, None);
        }
        let room = room();
        let elastic = Self::new(demand.device, room);
        (elastic.budget_in(room).max(demand.least_budget()), Some(elastic))
    }

    /// `room` is all that the offload could have. The margin is for memory whose lack tms does not hear
    /// of: on a GPU that of libraries and kernels, and on the CPU nearly all.
    fn new(device: &Device, room: Bytes) -> Self {
        let margin = if device.traits.is_host {
            room / 4
        } else {
            (room / 16).clamp(Bytes::mib(256), Bytes::gib(1))
        };
        let (next_look, calm_passes) = Default::default();
        Self { least_margin: margin, margin, next_look, calm_passes, patience: PATIENCE.0 }
    }

    fn budget_in(&self, room: Bytes) -> Bytes {
        room.saturating_sub(self.margin)
    }
}

impl Yielder for Offload {
    fn give_way(&self, device: DeviceId, wanted: Bytes) -> bool {
        // It has no working set while it asks for memory itself, and so never waits for its own lock.
        let has_working_set = || self.heap.lock().refill().is_some();
        let warn = |error: &Error| tracing::warn!("{error}");
        device == self.image.device.id
            && has_working_set()
            && self.free_unheld_blocks(wanted).inspect_err(warn).unwrap_or(false)
    }
}

impl Offload {
    /// If the budget follows the free memory, frees all of the working set that no running op has, and
    /// returns whether there was any. The next op makes a smaller one.
    fn free_unheld_blocks(&self, wanted: Bytes) -> Result<bool> {
        let Some(mut state) = self.state.try_lock_for(LONGEST_WAIT) else { return Ok(false) };
        let state = &mut *state;
        let is_held = |block: &Span| state.held_at.iter().any(|&address| block.contains(address));
        let (kept, freed): (Vec<_>, Vec<_>) = state.blocks.iter().copied().partition(is_held);
        if state.elastic.is_none() || freed.is_empty() || !self.can_rebuild() {
            return Ok(false);
        }
        let room_to_store = state.room_to_store.take();
        self.end_pipeline(state);
        state.room_to_store = room_to_store;
        self.image.device.synchronize()?;
        if let Some(elastic) = state.elastic.as_mut().filter(|_| !self.heap.footprint().is_paused) {
            let grown = elastic.margin - elastic.least_margin;
            elastic.margin += wanted.max(grown).max(state.budget / BLOCKS).min(state.budget);
            elastic.calm_passes = Some(0);
        }
        state.blocks = freed;
        let given = self.free_blocks(state);
        state.blocks = kept;
        given.map(|()| true)
    }

    /// All that the offload has and could take.
    pub(super) fn room(&self, state: &State) -> Bytes {
        self.image.device.room() + state.reserved + state.taken()
    }

    /// Moves the budget with the free memory, and returns whether that calls for a new working set.
    pub(super) fn follow_free_memory(&self, state: &mut State) -> bool {
        let is_due =
            |elastic: &Elastic| state.pipeline.is_none() || state.used >= elastic.next_look;
        if !state.elastic.as_ref().is_some_and(is_due) || !self.can_rebuild() {
            return false;
        }
        let split = state.pipeline.as_ref().map(|pipeline| &pipeline.split);
        let is_whole =
            split.is_some_and(|split| split.tiers.iter().all(|&tier| tier == Tier::Resident));
        let Some(mut elastic) = state.elastic.take() else { return false };
        elastic.next_look = state.used + state.weights.total();
        elastic.calm_passes = elastic.calm_passes.map(|passes| passes + 1);
        if !is_whole && elastic.calm_passes > Some(elastic.patience) {
            // What the shortage was for may have been freed since, into an allocator's cache.
            self.core.reclaim(self.image.device.id);
            (elastic.margin, elastic.calm_passes) = (elastic.least_margin, Some(0));
            elastic.patience = (elastic.patience * 2).min(PATIENCE.1);
        }
        let (room, own) = (self.room(state), state.reserved + state.taken());
        let (budget, is_short) = (elastic.budget_in(room), room - own < elastic.least_margin / 2);
        state.elastic = Some(elastic);
        let least = self.demand(state, state.least_ring).least_budget();
        // A residency has admitted the tag at its present size.
        let is_managed = self.route.tag.current_manager().is_some();
        let budget = if is_managed { budget.min(state.budget) } else { budget }.max(least);
        // Making the working set anew costs as much as filling it, so small changes are not followed.
        let is_worth_it = if budget > own {
            !is_whole && budget > state.budget + state.budget / 8
        } else {
            is_short && budget < state.budget
        };
        if is_worth_it || state.pipeline.is_none() {
            state.budget = budget;
        }
        is_worth_it
    }
}

impl State {
    /// Raises a budget that follows the free memory to at least what `demand` needs.
    pub(super) fn provide_for(&mut self, demand: Demand<'_>) {
        if self.elastic.is_some() {
            self.budget = self.budget.max(demand.least_budget());
        }
    }
}
