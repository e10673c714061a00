//! Running weights in less memory than they take.
//!
//! Every weight is written into an *image*, in host RAM or on disk. The budget goes to
//! the *working set*, which a [`Split`] divides among resident weights, packed weights, a ring and
//! staging. The host brackets each op with [`Offload::acquire`] and [`Offload::release`].

mod budget;
mod changes;
mod elastic;
mod forecast;
mod image;
mod loads;
mod pipeline;
mod rebuild;
mod ring;
mod split;
mod weight;
mod weights;

use std::sync::Arc;

use parking_lot::Mutex;

use self::budget::{Demand, memory_for};
use self::elastic::Elastic;
use self::forecast::Forecast;
use self::image::Image;
use self::pipeline::{Pipeline, Traffic};
use self::weight::Tier;
pub use self::weights::Source;
use self::weights::{Weights, home_len};
use crate::base::error::{Error, Result};
use crate::base::policy::{BackupKind, Policy};
use crate::base::units::{Address, Bytes, Span};
use crate::codec::{Picks, Selection};
use crate::driver::{DeviceId, Memory, Stream};
use crate::heap::Heap;
use crate::runtime::core::{Core, Route};

/// The split is first reviewed when the uses add up to this many times the weights' size.
const FIRST_REVIEW: usize = 4;

/// What an offload may use.
pub struct OffloadTerms<'a> {
    /// The most memory on `device`. With none, the offload takes what is free, and gives way.
    pub budget: Option<Bytes>,
    /// Where the weights are used.
    pub device: DeviceId,
    /// Where the image goes. For `Auto` that is host RAM, unless the device is the CPU, the tag's
    /// backups go to disk, or the host has too little RAM.
    pub backup: BackupKind,
    /// The sizes of the ordinary blocks that come with the weights, and that the budget covers too.
    pub companions: &'a [Bytes],
}

/// The figures of an offload, under their public names.
pub type OffloadStats = [(&'static str, usize); 14];

/// Weights that run in less memory than they take. Its owner makes one call at a time, and does not
/// pause its tag between [`Self::acquire`] and [`Self::release`].
pub struct Offload {
    core: Arc<Core>,
    route: Route,
    heap: Arc<Heap>,
    image: Arc<Image>,
    /// The weights that are to be removed when no pipeline exists.
    forgotten: Mutex<Vec<usize>>,
    /// Each CUDA graph that uses the working set holds a clone of this.
    graphs: Arc<()>,
    state: Mutex<State>,
}

struct State {
    budget: Bytes,
    /// It is there if the budget follows the free memory.
    elastic: Option<Elastic>,
    /// The part of the budget that the companions take.
    reserved: Bytes,
    /// The most that one op has wanted at once, if the ring was too small for it.
    least_ring: Bytes,
    weights: Weights,
    /// The weights of the ops that are running, innermost last.
    held: Vec<usize>,
    /// Where those ops have them.
    held_at: Vec<Address>,
    forecast: Forecast,
    traffic: Traffic,
    /// The bytes of all uses so far, and the figure at which the split is next reviewed.
    used: Bytes,
    next_review: Bytes,
    /// The figure of `used` before which a weight that is read in a new way changes no split.
    next_correction: Bytes,
    /// During a run of changes: the figure of `used` at which the run counts as over.
    changing_until: Option<Bytes>,
    /// The memory of the working set.
    blocks: Vec<Span>,
    pipeline: Option<Pipeline>,
    /// The memory for storing what the next op writes, which is kept from that op's own allocations.
    room_to_store: Option<Memory>,
}

impl State {
    fn taken(&self) -> Bytes {
        self.blocks.iter().map(|block| block.len()).sum()
    }
}

impl Offload {
    /// Writes the image of `sources`, which get numbers from 0. The working set is made by
    /// [`Self::resize`] or at the first use.
    ///
    /// # Safety
    /// The sources stay where they are during this call, and nothing is writing to them.
    pub unsafe fn new(
        core: &Arc<Core>,
        tag: &str,
        sources: &[Source],
        terms: &OffloadTerms<'_>,
    ) -> Result<Arc<Self>> {
        let lens = || sources.iter().map(|source| home_len(source.span.len()));
        let total: Bytes = lens().sum();
        let create = || {
            if lens().min().is_none_or(|len| len == Bytes::ZERO) {
                return Err(Error::InvalidArgument("there is no weight, or an empty one".into()));
            }
            let device = core.device(terms.device)?;
            let reserved = memory_for(terms.companions, device);
            let demand = Demand::new(device, reserved, lens().max().unwrap_or_default());
            let (budget, elastic) = Elastic::choose(terms.budget, demand, || device.room());
            let room = demand.room_in(budget)?;
            let policy =
                Policy { backup: backup_for(core, tag, terms, total)?, retain: Some(true) };
            let route = core.route(tag, policy)?;
            let _turn = core.take_turn(&route.tag);
            let (heap, image, weights) = Weights::new(core, &route, device)?;
            let state = Mutex::new(State {
                budget,
                elastic,
                reserved,
                least_ring: Bytes::ZERO,
                weights,
                held: Vec::new(),
                held_at: Vec::new(),
                forecast: Forecast::new(sources.len()),
                traffic: Traffic::default(),
                used: Bytes::ZERO,
                next_review: total * FIRST_REVIEW,
                next_correction: Bytes::ZERO,
                changing_until: None,
                blocks: Vec::new(),
                pipeline: None,
                room_to_store: None,
            });
            let (forgotten, graphs) = Default::default();
            let offload = Self { core: core.clone(), route, heap, image, forgotten, graphs, state };
            // SAFETY: as the caller promises.
            unsafe { offload.state.lock().weights.add(core, sources, room.len) }?;
            let offload = Arc::new(offload);
            let mut yielders = core.yielders.lock();
            yielders.retain(|yielder| yielder.strong_count() > 0);
            yielders.push(Arc::<Self>::downgrade(&offload));
            Ok(offload)
        };
        create().map_err(|error| error.during(format!("offload {total} into tag {tag:?}")))
    }

    /// The address at which [`Core::read`] finds a weight. It never changes.
    pub fn home(&self, weight: usize) -> Address {
        self.state.lock().weights.all[weight].home.span.start
    }

    /// Makes `weights`, which are distinct, usable by the next work on `stream`, and returns where they
    /// are for now. If this succeeds, the caller queues that work and calls [`Self::release`].
    pub fn acquire(&self, weights: &[usize], stream: Stream) -> Result<Vec<Address>> {
        // SAFETY: there are no indices.
        unsafe { self.acquire_rows(weights, None, stream) }
    }

    /// The same for work that reads only a selection from one of the weights. The other bytes at that
    /// weight's address may then be anything.
    ///
    /// # Safety
    /// The indices are on the offload's device. They are ready at `stream`'s end, and stay as they are
    /// until the work has run.
    pub unsafe fn acquire_rows(
        &self,
        weights: &[usize],
        selected: Option<(usize, Selection)>,
        stream: Stream,
    ) -> Result<Vec<Address>> {
        // SAFETY: as the caller promises.
        let acquired =
            unsafe { self.try_acquire(&mut self.state.lock(), weights, selected, stream) };
        acquired.map_err(|error| self.failed(error, "use a weight"))
    }

    /// Ends the innermost [`Self::acquire`], which was for `count` weights.
    pub fn release(&self, count: usize, stream: Stream) -> Result<()> {
        let State { held, held_at, pipeline, forecast, traffic, changing_until, .. } =
            &mut *self.state.lock();
        let released = held.split_off(held.len() - count);
        held_at.truncate(held.len());
        let Some(pipeline) = pipeline else { return Ok(()) };
        pipeline.release(&released, stream).map_err(|error| self.failed(error, "use a weight"))?;
        if changing_until.is_none() {
            pipeline.prefetch(forecast, held, traffic);
        }
        Ok(())
    }

    /// Makes the working set anew for `budget`, or for the free memory. If that fails, the old budget holds.
    pub fn resize(&self, budget: Option<Bytes>) -> Result<()> {
        let state = &mut *self.state.lock();
        let demand = self.demand(state, state.least_ring);
        let (budget, elastic) = Elastic::choose(budget, demand, || self.room(state));
        let before = std::mem::replace(&mut state.elastic, elastic);
        state.changing_until = None;
        let resized = self.rebuild(state, budget, state.least_ring);
        let resized = resized.inspect_err(|_| state.elastic = before);
        resized.map_err(|error| self.failed(error, "change the budget"))
    }

    /// The budget, unless it follows the free memory.
    pub fn budget(&self) -> Option<Bytes> {
        let state = self.state.lock();
        state.elastic.is_none().then_some(state.budget)
    }

    /// Gives the working set back, until the next use.
    pub fn unload(&self) -> Result<()> {
        let (state, _turn) = (&mut *self.state.lock(), self.core.take_turn(&self.route.tag));
        let unloaded = self.quiesce(state).and_then(|()| self.free_blocks(state));
        unloaded.map_err(|error| self.failed(error, "give back the memory"))
    }

    /// How the weights are split, and what their loads have done.
    pub fn stats(&self) -> OffloadStats {
        let state = self.state.lock();
        let split = state.pipeline.as_ref().map(|pipeline| &pipeline.split);
        let (mut resident, mut packed, mut cached, mut streamed) = (0, 0, 0, 0);
        for (index, weight) in state.weights.all.iter().enumerate() {
            let tier = split.map_or(Tier::Streamed, |split| split.tiers[index]);
            match tier {
                Tier::Resident => resident += weight.plain.0,
                Tier::Packed => packed += weight.plain.0,
                Tier::Cached(_) | Tier::Streamed => {
                    streamed += weight.plain.0;
                    cached += weight.len_in(tier).0;
                }
            }
        }
        let mut traffic = state.traffic;
        state.pipeline.iter().for_each(|pipeline| pipeline.add_row_loads(&mut traffic));
        [
            ("budget_bytes", state.budget.0),
            ("device_bytes", (self.heap.footprint().resident + state.reserved).0),
            ("resident_bytes", resident),
            ("packed_bytes", packed),
            ("streamed_bytes", streamed),
            ("cache_bytes", cached),
            ("ordinary_bytes", state.reserved.0),
            ("ring_bytes", split.map_or(0, |split| split.ring.0)),
            ("staging_bytes", split.map_or(0, |split| split.staging.0)),
            ("loads", traffic.loads),
            ("misses", traffic.misses),
            ("row_hits", traffic.row_hits),
            ("row_misses", traffic.row_misses),
            ("bytes_copied", traffic.copied.0),
        ]
    }

    /// # Safety
    /// As for [`Self::acquire_rows`].
    unsafe fn try_acquire(
        &self,
        state: &mut State,
        weights: &[usize],
        selected: Option<(usize, Selection)>,
        stream: Stream,
    ) -> Result<Vec<Address>> {
        if self.heap.footprint().is_paused {
            self.core
                .resume_of(state.weights.all[weights[0]].home.span.start)
                .map(|resume| resume.wait())
                .transpose()?;
            self.require_resident()?;
        }
        if weights.iter().any(|&weight| state.weights.all[weight].plain == Bytes::ZERO) {
            return Err(Error::InvalidState("an earlier write to it could not be stored".into()));
        }
        let all = &mut state.weights.all;
        let selected = selected.filter(|(weight, selection)| all[*weight].takes(selection));
        let selection_of = |weight| selected.filter(|own| own.0 == weight).map(|own| own.1);
        // A run of changes says nothing about a step.
        if state.changing_until.is_none() {
            for &weight in weights {
                let share = selection_of(weight).map(|selection| all[weight].share_of(&selection));
                all[weight].usage.count(share);
            }
        }
        if state.held.is_empty() {
            self.adapt(state, weights)?;
        }
        let State { held, held_at, pipeline, forecast, traffic, .. } = state;
        let gone =
            || Error::InvalidState("it has given way during the op that this one is in".into());
        let pipeline = pipeline.as_mut().ok_or_else(gone)?;
        if held.is_empty() && pipeline.begin_op(stream, &self.graphs)? {
            forecast.restart();
        }
        let misses = traffic.misses;
        // SAFETY: as the caller promises.
        let addresses = unsafe { pipeline.acquire(weights, selected, held, stream, traffic) }?;
        if traffic.misses > misses {
            // The loads may have gone over weights that were expected.
            forecast.restart();
        }
        held.extend(weights);
        held_at.extend(&addresses);
        // One pass can read many slices of a stack.
        let used = |&weight: &usize| match selection_of(weight) {
            Some(slice) if slice.picks == Picks::First && state.changing_until.is_none() => {
                Bytes(slice.len as usize)
            }
            _ => state.weights.all[weight].plain,
        };
        state.used += weights.iter().map(used).sum();
        if state.changing_until.is_some() {
            return Ok(addresses);
        }
        for &weight in weights {
            forecast.observe(weight, weight == weights[0], selection_of(weight).is_some());
        }
        if self.image.device.traits.is_host {
            // The op is about to keep this thread busy, and the next weights can be read meanwhile.
            pipeline.prefetch(forecast, held, traffic);
        }
        Ok(addresses)
    }

    fn require_resident(&self) -> Result<()> {
        if self.heap.footprint().is_paused {
            return Err(Error::InvalidState("the tag is paused; resume it first".into()));
        }
        Ok(())
    }

    fn failed(&self, error: Error, action: &str) -> Error {
        error.during(format!("{action} of the offload in tag {:?}", self.route.tag()))
    }
}

impl Drop for Offload {
    fn drop(&mut self) {
        let state = &mut *self.state.lock();
        self.end_pipeline(state);
        let _image = self.heap.lock().external.take();
        // A trim waits for the device. What fails to go now stays idle, for the next trim.
        let _ = self.free_blocks(state);
    }
}

fn backup_for(core: &Core, tag: &str, terms: &OffloadTerms<'_>, len: Bytes) -> Result<BackupKind> {
    let is_cpu = terms.device == DeviceId::Cpu;
    let refuse = |reason: &str| Err(Error::InvalidArgument(reason.into()));
    match terms.backup {
        BackupKind::Host if is_cpu => {
            refuse(r#"on the CPU the budget is RAM, so the backup must be "disk""#)
        }
        kind @ (BackupKind::Host | BackupKind::Disk) => Ok(kind),
        BackupKind::None | BackupKind::Mapped => {
            refuse(r#"the backup must be "host" or "disk", or else "auto""#)
        }
        BackupKind::Auto if is_cpu || core.backs_up_to_disk(tag) => Ok(BackupKind::Disk),
        BackupKind::Auto if core.has_host_room(len)? => Ok(BackupKind::Host),
        BackupKind::Auto => {
            tracing::warn!("the host has no room for {len} of weights, so they stream from disk");
            Ok(BackupKind::Disk)
        }
    }
}
