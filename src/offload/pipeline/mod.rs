//! One split at work: loading weights into the ring ahead of the ops that use them.
//!
//! Outside a graph, a packed weight only reserves its slot ahead of time, and is unpacked on the stream of
//! its op. The events that a stream of its own would need cost the host more than the overlap gains.
//!
//! In a CUDA graph, a load depends only on the last op that used its slot, so it runs as early as it
//! can without any forecast. A graph starts from an empty ring, because it may be replayed after
//! anything. The host cannot see replays. So while a graph exists, an op outside the graph trusts
//! nothing that is in the ring, and leaves no load running behind it.

mod rows;

use std::sync::Arc;

use parking_lot::RwLock;
use rustc_hash::FxHashMap;

use self::rows::CacheUse;
use super::forecast::Forecast;
use super::image::Image;
use super::loads::{Kept, Load, Loader, Path, RowCache, Ticket, WorkingSet, keep_last};
use super::ring::Ring;
use super::split::Split;
use super::weight::{Tier, Weight};
use crate::base::error::{Error, Result};
use crate::base::units::{Address, Bytes, Span};
use crate::codec::Selection;
use crate::driver::{Device, Event, Stream};
use crate::transfer::Events;

/// What the loads have done.
#[derive(Clone, Copy, Default)]
pub(super) struct Traffic {
    pub loads: usize,
    /// The loads that began only when an op wanted their weight.
    pub misses: usize,
    /// The bytes that have come from the image.
    pub copied: Bytes,
    /// The lines that row loads have found on the device, and those that they have not.
    pub row_hits: usize,
    pub row_misses: usize,
}

/// Who has used the ring since it was last emptied.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Epoch {
    /// Ops that ran at once, since this generation of the working set began.
    Eager(u64),
    /// One op that ran at once, while a graph exists.
    BetweenReplays,
    /// The ops of the capture with this id.
    Capture(u64),
    /// Nothing is known, because the ring is new or a load has failed.
    Unknown,
}

pub(super) struct Pipeline {
    pub split: Split,
    pub set: Arc<WorkingSet>,
    weights: Vec<Weight>,
    /// Where each weight that is not streamed lies.
    addresses: Vec<Address>,
    loader: Loader,
    ring: Ring,
    epoch: Epoch,
    /// The end of the last op on each stream, not counting captured ops.
    last_ops: FxHashMap<Stream, Arc<Event>>,
    cache_uses: FxHashMap<usize, CacheUse>,
    /// For each number of lines, whether the last selection from a weight of that many was of most of them.
    picks_many: FxHashMap<u32, bool>,
}

impl Pipeline {
    /// Lays `split` out in its [blocks](Split::blocks). The caller fills the working set.
    /// Without `loads_rows`, each op gets whole weights.
    pub fn new(
        image: &Arc<Image>,
        weights: &[Weight],
        split: Split,
        blocks: &[Span],
        loads_rows: bool,
    ) -> Result<Self> {
        let (mut rest, mut later) = (blocks[0], blocks[1..].iter());
        let mut place = |len| {
            while rest.len() < len {
                rest = *later.next().expect("the blocks hold all the parts");
            }
            let part = Span::new(rest.start, len);
            rest.start = part.end;
            part
        };
        let parts: Vec<_> = split.parts(weights).map(&mut place).collect();
        let [staging, ref kept @ .., ring] = parts[..] else { unreachable!("both are parts") };
        let (addresses, mut lasting) = (kept.iter().map(|span| span.start).collect(), Vec::new());
        let streams =
            split.tiers.iter().any(|tier| matches!(tier, Tier::Cached(_) | Tier::Streamed));
        let is_queued = Loader::can_queue(image, streams);
        let for_kernels = is_queued && image.device.has_kernels();
        let mut caches = FxHashMap::default();
        for (number, ((weight, &tier), &span)) in
            weights.iter().zip(&split.tiers).zip(kept).enumerate()
        {
            let Some(home) = weight.span().non_empty() else { continue };
            let (path, kept) = match tier {
                Tier::Resident => (Some(Path::Stream), None),
                Tier::Packed => (Some(Path::Cache), Some(Kept::Packed(span.start))),
                Tier::Cached(_) | Tier::Streamed => {
                    (None, Some(Kept::Slots(span, weight.slot_len)))
                }
            };
            lasting.extend(path.map(|path| Load { home, path, to: span.start }));
            if let Some(kept) = kept.filter(|_| loads_rows && weight.usage.has_selections) {
                caches.insert(number, RowCache::new(image, weight.home, kept, for_kernels)?);
            }
        }
        let (image, generation) = (image.clone(), RwLock::default());
        let set = Arc::new(WorkingSet { image, staging, lasting, caches, generation });
        Ok(Self {
            loader: Loader::new(&set, is_queued)?,
            ring: Ring::new(ring, Events::new()),
            split,
            set,
            weights: weights.into(),
            addresses,
            epoch: Epoch::Unknown,
            last_ops: FxHashMap::default(),
            cache_uses: FxHashMap::default(),
            picks_many: FxHashMap::default(),
        })
    }

    /// Adds what the caches have counted.
    pub fn add_row_loads(&self, traffic: &mut Traffic) {
        for counters in self.set.caches.values().map(RowCache::counters) {
            traffic.row_hits += counters.hits as usize;
            traffic.row_misses += counters.misses as usize;
            traffic.copied += Bytes(counters.copied as usize);
        }
    }

    /// Whether the split took `weight` to be read in another way than it now seems to be.
    pub fn has_misjudged(&self, number: usize, weight: Weight) -> bool {
        self.weights[number].usage.is_sparse != weight.usage.is_sparse
            && self.split.ring > Bytes::ZERO
    }

    /// The room that `weights` take in the ring.
    pub fn ring_len_of(&self, weights: &[usize]) -> Bytes {
        self.passing(weights).map(|weight| self.len_of(weight)).sum()
    }

    /// Gets ready for an op on `stream`, and says whether it has emptied the ring. Each graph that
    /// uses the working set holds a clone of `graphs`.
    pub fn begin_op(&mut self, stream: Stream, graphs: &Arc<()>) -> Result<bool> {
        let backend = &self.set.image.device.backend;
        let epoch = match backend.capture_on(stream)? {
            Some(id) => Epoch::Capture(id),
            None if Arc::strong_count(graphs) > 1 => Epoch::BetweenReplays,
            None => Epoch::Eager(*self.set.generation.read()),
        };
        if epoch == self.epoch && epoch != Epoch::BetweenReplays {
            return Ok(false);
        }
        match self.epoch {
            Epoch::Capture(_) if self.loader.is_captured()? => {
                return Err(Error::Capturing(self.device().id));
            }
            Epoch::Eager(_) | Epoch::Unknown => self.loader.finish()?,
            _ => {}
        }
        let mut idle = vec![Arc::new(Event::new(backend, stream)?)];
        if !matches!(epoch, Epoch::Capture(_)) {
            idle.extend(self.last_ops.values().cloned());
        } else if !self.loader.is_queued() {
            return Err(Error::InvalidState(
                "its weights stream from a disk or from memory that is not pinned, which a CUDA \
                 graph cannot do. Raise the budget, or offload with backup=\"host\""
                    .into(),
            ));
        } else {
            backend.attach_to_capture(stream, graphs.clone())?;
        }
        if matches!(epoch, Epoch::Eager(_)) && !self.set.caches.is_empty() {
            // The host may now read the caches' tables, which earlier ops may have yet to change.
            self.last_ops.values().try_for_each(|event| event.finish())?;
        }
        self.loader.restart(&idle);
        self.cache_uses.clear();
        (self.ring, self.epoch) = (Ring::new(self.ring.span(), idle), epoch);
        Ok(true)
    }

    /// Makes `wanted` usable on `stream`, and returns their addresses. `outer` are the weights of the
    /// ops that this op runs inside.
    ///
    /// # Safety
    /// As for [`super::Offload::acquire_rows`].
    pub unsafe fn acquire(
        &mut self,
        wanted: &[usize],
        selected: Option<(usize, Selection)>,
        outer: &[usize],
        stream: Stream,
        traffic: &mut Traffic,
    ) -> Result<Vec<Address>> {
        if self.epoch == Epoch::Unknown {
            // The ring cannot be emptied while an outer op is using it.
            return Err(Error::InvalidState("the load of another weight has failed".into()));
        }
        let mut fits = self.reserve_missing(wanted, outer, traffic);
        if !fits && outer.is_empty() {
            self.ring.clear();
            fits = self.reserve_missing(wanted, outer, traffic);
        }
        if !fits {
            return Err(Error::InvalidState(
                "an op that has other offloaded weights is running, and the ring has no room beside \
                 them. Pass all the weights to that op as arguments"
                    .into(),
            ));
        }
        let selected = selected.filter(|(weight, selection)| self.loads_rows(*weight, selection));
        let selection_of = |weight| selected.filter(|own| own.0 == weight).map(|own| own.1);
        for &weight in wanted.iter().filter(|&&weight| selection_of(weight).is_none()) {
            self.begin_load(weight, traffic)?;
        }
        // SAFETY: as the caller promises.
        let addresses = wanted
            .iter()
            .map(|&weight| unsafe { self.make_usable(weight, selection_of(weight), stream) });
        addresses.collect::<Result<_>>().inspect_err(|_| {
            // No event follows what has been queued on the stream.
            let _ = self.device().backend.finish(stream);
            self.epoch = Epoch::Unknown;
        })
    }

    /// Lets the slots of `weights` be used again once the work on `stream` so far has finished.
    pub fn release(&mut self, weights: &[usize], stream: Stream) -> Result<()> {
        if self.passing(weights).next().is_none() {
            return Ok(());
        }
        let backend = self.device().backend.clone();
        // With no event, only a wait keeps the next load from overwriting what the op reads.
        let done = Arc::new(Event::new(&backend, stream).inspect_err(|_| {
            let _ = backend.finish(stream);
            self.epoch = Epoch::Unknown;
        })?);
        for &weight in weights {
            self.ring.slot_of(weight).into_iter().for_each(|slot| slot.use_until(&done));
            self.cache_uses.entry(weight).and_modify(|uses| uses.changed.precede(&done));
        }
        if !matches!(self.epoch, Epoch::Capture(_)) {
            self.last_ops.insert(stream, done);
        }
        Ok(())
    }

    /// Starts the loads that `forecast` foresees, for as long as the ring has room beside `held`.
    pub fn prefetch(&mut self, forecast: &mut Forecast, held: &[usize], traffic: &mut Traffic) {
        while matches!(self.epoch, Epoch::Eager(_))
            && let Some((weight, by_rows)) = forecast.next()
        {
            if self.is_missing(weight) {
                let stays = |other| forecast.expects(other) || held.contains(&other);
                let Some(span) = self.ring.next(self.len_of(weight), stays) else { return };
                self.ring.reserve(weight, span);
                traffic.loads += 1;
            }
            // A failure is reported when an op wants the weight, if it fails then too.
            if !(by_rows && self.may_load_rows(weight)) && self.begin_load(weight, traffic).is_err()
            {
                return;
            }
            forecast.expect(weight);
        }
    }

    /// Holds later work on `stream` until `weight`, which is not missing, is at the address returned.
    ///
    /// # Safety
    /// As for [`Self::acquire`].
    unsafe fn make_usable(
        &mut self,
        weight: usize,
        selection: Option<Selection>,
        stream: Stream,
    ) -> Result<Address> {
        let (kept_at, device) = (self.addresses[weight], &self.set.image.device);
        let Some(slot) = self.ring.slot_of(weight) else { return Ok(kept_at) };
        let to = slot.span.start;
        if let Some(loaded) = &slot.loaded {
            return loaded.hold(device, stream).map(|()| to);
        }
        let idle = slot.idle.clone();
        (slot.loaded, slot.is_partial) = (Some(Ticket::within(stream)), selection.is_some());
        // SAFETY: as the caller promises, and as in `begin_load`.
        unsafe {
            if let Some(selection) = selection {
                self.load_rows(weight, selection, (to, idle), stream)?;
            } else {
                Ticket::behind(idle).hold(device, stream)?;
                self.set.unpack_on(stream, self.weights[weight].span(), kept_at, to)?;
            }
        }
        // The stream has waited for the slot's earlier uses.
        self.ring.slot_of(weight).into_iter().for_each(|slot| slot.idle.clear());
        Ok(to)
    }

    /// Returns false if the ring has no room for a weight.
    fn reserve_missing(
        &mut self,
        wanted: &[usize],
        outer: &[usize],
        traffic: &mut Traffic,
    ) -> bool {
        for &weight in wanted {
            if self.is_missing(weight) {
                let stays = |other| wanted.contains(&other) || outer.contains(&other);
                let Some(span) = self.ring.find(self.len_of(weight), stays) else { return false };
                self.ring.reserve(weight, span);
                traffic.loads += 1;
                traffic.misses += 1;
            }
        }
        true
    }

    /// Starts to load all of `weight` if its slot is only reserved, unless its op's stream is to unpack it.
    fn begin_load(&mut self, weight: usize, traffic: &mut Traffic) -> Result<()> {
        let is_packed = self.split.tiers[weight] == Tier::Packed;
        let is_eager = !matches!(self.epoch, Epoch::Capture(_));
        let is_left_to_op = is_packed && is_eager && self.loader.is_queued();
        let slot = self.ring.slot_of(weight).filter(|slot| slot.loaded.is_none() && !is_left_to_op);
        let Some((to, after)) = slot.map(|slot| (slot.span.start, slot.idle.clone())) else {
            return Ok(());
        };
        let path = if is_packed { Path::Unpack(self.addresses[weight]) } else { Path::Stream };
        let through_cache = self.loads_through_cache(weight, to, &after)?;
        let copied = match &through_cache {
            Some(loads) => self.set.copied_by(loads),
            None if is_packed => Bytes::ZERO,
            None => self.weights[weight].stored,
        };
        let reads_cache = through_cache.is_some();
        let loads = through_cache
            .unwrap_or_else(|| vec![Load { home: self.weights[weight].span(), path, to }]);
        // SAFETY: the span is the ring's, and the events follow all other work on it. A pause and
        // the end of a pipeline both wait for the device and invalidate the set before they unmap it.
        let started = unsafe { self.loader.start(loads, after) };
        let ticket = started.inspect_err(|_| self.epoch = Epoch::Unknown)?;
        if reads_cache {
            keep_last(&mut self.cache_uses.entry(weight).or_default().reads, ticket.events.clone());
        }
        if let Some(slot) = self.ring.slot_of(weight) {
            (slot.idle, slot.loaded) = (ticket.events.clone(), Some(ticket));
        }
        traffic.copied += copied;
        Ok(())
    }

    fn is_missing(&mut self, weight: usize) -> bool {
        self.split.tiers[weight] != Tier::Resident && self.ring.slot_of(weight).is_none()
    }

    /// Those of `weights` that pass through the ring.
    fn passing(&self, weights: &[usize]) -> impl Iterator<Item = usize> {
        weights.iter().copied().filter(|&weight| self.split.tiers[weight] != Tier::Resident)
    }

    fn len_of(&self, weight: usize) -> Bytes {
        self.weights[weight].plain
    }

    fn device(&self) -> &Device {
        &self.set.image.device
    }
}
