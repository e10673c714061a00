//! Writing to weights, adding them and removing them.
//!
//! Changes come in runs, such as a load of a state dict, and each needs room in the budget to write
//! the image. So the first change shrinks the working set to the least that works, and it grows again
//! only after the run.

use super::budget::{Demand, memory_for};
use super::image::Image;
use super::weights::home_len;
use super::{Offload, Source, State};
use crate::base::error::{Error, Result};
use crate::base::units::{Address, Bytes};
use crate::driver::{Class, Memory};

/// A run of changes is over when ops have read the working set's size divided by this, with no change
/// in between. So filling the working set again costs at most this many times those reads.
const READS_AFTER_A_RUN: usize = 4;

impl Offload {
    /// Lets the next op write to any of `weights`, which are all that it will acquire. The caller then
    /// calls [`Self::store`] for each that was written, before it releases them.
    pub fn prepare_write(&self, weights: &[usize]) -> Result<()> {
        let state = &mut *self.state.lock();
        let at_once = state.weights.len_of(weights);
        let (device, beside) = (&self.image.device, Image::least_room(&self.image.device));
        let mut prepare = || {
            let demand = Demand { beside, ..self.demand(state, at_once) };
            state.provide_for(demand);
            demand.room_in(state.budget)?;
            let _turn = self.core.take_turn(&self.route.tag);
            self.quiesce(state)?;
            state.least_ring = Bytes::ZERO;
            Self::note_change(state);
            let split = self.split(state, state.budget, at_once)?;
            if state.taken() != split.len {
                self.free_blocks(state)?;
            }
            let room =
                self.core.with_room(true, || Memory::for_heap(device, beside, Class::External))?;
            self.build(state, split)?;
            state.room_to_store = (!weights.is_empty()).then_some(room);
            Ok(())
        };
        prepare().map_err(|error| self.failed(error, "write to a weight"))
    }

    /// Makes what an op has left at `address` the contents of `weight`. If that fails, those bytes stay
    /// there until the weight is released, and it cannot be used again.
    ///
    /// # Safety
    /// [`Self::acquire`] has returned `address` for `weight`, which has not been released.
    pub unsafe fn store(&self, weight: usize, address: Address) -> Result<()> {
        let (state, _turn) = (&mut *self.state.lock(), self.core.take_turn(&self.route.tag));
        self.end_pipeline(state);
        let room = Self::spare_room(state);
        let stored = self.image.device.synchronize().and_then(|()| {
            // SAFETY: the working set stays mapped, and the op has finished.
            unsafe { state.weights.replace(&self.core, weight, address, room) }
        });
        stored.map_err(|error| self.failed(error, "store a weight"))
    }

    /// Makes room for new weights of at most `largest` bytes, and for `companions` in place of the
    /// earlier ones. It changes nothing if they do not fit the budget.
    pub fn make_room(&self, largest: Bytes, companions: &[Bytes]) -> Result<()> {
        let (state, device) = (&mut *self.state.lock(), &self.image.device);
        let reserved = memory_for(companions, device);
        if largest == Bytes::ZERO && reserved <= state.reserved {
            state.reserved = reserved;
            return Ok(());
        }
        let mut make = || {
            let largest = state.weights.largest().max(home_len(largest));
            let beside = reserved.saturating_sub(state.reserved) + Image::least_room(device);
            state.provide_for(Demand { beside, ..Demand::new(device, state.reserved, largest) });
            Demand::new(device, reserved, largest).room_in(state.budget)?;
            let _turn = self.core.take_turn(&self.route.tag);
            self.quiesce(state)?;
            (state.reserved, state.least_ring) = (reserved, Bytes::ZERO);
            Self::note_change(state);
            self.free_blocks(state)
        };
        make().map_err(|error| self.failed(error, "change the tensors"))
    }

    /// Adds all of `sources` or none, straight after [`Self::make_room`], and returns their numbers.
    ///
    /// # Safety
    /// The sources stay where they are during this call, and nothing is writing to them.
    pub unsafe fn add(&self, sources: &[Source]) -> Result<Vec<usize>> {
        let (state, _turn) = (&mut *self.state.lock(), self.core.take_turn(&self.route.tag));
        if !state.blocks.is_empty() {
            return Err(Error::Internal("no room has been made for new weights".into()));
        }
        let room = Self::spare_room(state);
        // SAFETY: as the caller promises.
        let added = unsafe { state.weights.add(&self.core, sources, room) };
        state.forecast = super::Forecast::new(state.weights.all.len());
        self.try_to_build(state);
        added.map_err(|error| self.failed(error, "add weights"))
    }

    /// Says that `weight` will not be used again. Its memory goes when the working set is next made.
    /// Any thread may call this at any time.
    pub fn forget(&self, weight: usize) {
        self.forgotten.lock().push(weight);
    }

    fn note_change(state: &mut State) {
        let reads = state.weights.total().min(state.budget) / READS_AFTER_A_RUN;
        // Each change may read its own weight, however large that is.
        state.changing_until = Some(state.used + reads + state.weights.largest());
    }

    /// What the budget has beside the working set and the companions.
    fn spare_room(state: &State) -> Bytes {
        state.budget - state.reserved - state.taken()
    }
}
