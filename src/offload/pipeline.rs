//! One split at work: loading weights into the ring ahead of the ops that use them.
//!
//! Outside a graph, a packed weight only reserves its slot ahead of time, and is unpacked on the stream of
//! its op. The events that a stream of its own would need cost the host more than the overlap gains.
//!
//! In a CUDA graph, a load depends only on the last op that used its slot, so it runs as early as it
//! can without any forecast. A graph starts from an empty ring, because it may be replayed after
//! anything. The host cannot see replays. So while a graph exists, an op outside the graph trusts
//! nothing that is in the ring, and leaves no load running behind it.

use std::sync::Arc;

use parking_lot::RwLock;
use rustc_hash::FxHashMap;

use super::forecast::Forecast;
use super::ring::Ring;
use super::split::{Split, Tier, Weight};
use crate::base::error::{Error, Result};
use crate::base::units::{Address, Bytes, Span};
use crate::driver::{Device, Event, Stream};
use crate::transfer::{Events, Image, Load, Loader, Path, Ticket, WorkingSet};

/// What the loads have done.
#[derive(Clone, Copy, Default)]
pub(super) struct Traffic {
    pub loads: usize,
    /// The loads that began only when an op wanted their weight.
    pub misses: usize,
    /// The bytes that have come from the image.
    pub copied: Bytes,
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
}

impl Pipeline {
    /// Lays `split` out in its [blocks](Split::blocks). The caller fills the working set.
    pub fn new(
        image: &Arc<Image>,
        weights: &[Weight],
        split: Split,
        blocks: &[Span],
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
        for ((weight, &tier), span) in weights.iter().zip(&split.tiers).zip(kept) {
            let path = if tier == Tier::Packed { Path::Cache } else { Path::Stream };
            let home = weight.span().non_empty().filter(|_| tier != Tier::Streamed);
            lasting.extend(home.map(|home| Load { home, path, to: span.start }));
        }
        let (image, generation) = (image.clone(), RwLock::default());
        let set = Arc::new(WorkingSet { image, staging, lasting, generation });
        Ok(Self {
            loader: Loader::new(&set, split.tiers.contains(&Tier::Streamed))?,
            ring: Ring::new(ring, Events::new()),
            split,
            set,
            weights: weights.into(),
            addresses,
            epoch: Epoch::Unknown,
            last_ops: FxHashMap::default(),
        })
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
        self.loader.restart(&idle);
        (self.ring, self.epoch) = (Ring::new(self.ring.span(), idle), epoch);
        Ok(true)
    }

    /// Makes `wanted` usable on `stream`, and returns their addresses. `outer` are the weights of the
    /// ops that this op runs inside.
    pub fn acquire(
        &mut self,
        wanted: &[usize],
        outer: &[usize],
        stream: Stream,
        traffic: &mut Traffic,
    ) -> Result<Vec<Address>> {
        if self.epoch == Epoch::Unknown {
            // The ring cannot be emptied while an outer op is using it.
            return Err(Error::InvalidState("the load of another weight has failed".into()));
        }
        let mut fits = self.load_missing(wanted, outer, traffic)?;
        if !fits && outer.is_empty() {
            self.ring.clear();
            fits = self.load_missing(wanted, outer, traffic)?;
        }
        if !fits {
            return Err(Error::InvalidState(
                "an op that has other offloaded weights is running, and the ring has no room beside \
                 them. Pass all the weights to that op as arguments"
                    .into(),
            ));
        }
        let addresses = wanted.iter().map(|&weight| self.make_usable(weight, stream));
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
        let done =
            Arc::new(Event::new(&backend, stream).inspect_err(|_| _ = backend.finish(stream))?);
        for &weight in weights {
            self.ring.slot_of(weight).into_iter().for_each(|slot| slot.use_until(&done));
        }
        if !matches!(self.epoch, Epoch::Capture(_)) {
            self.last_ops.insert(stream, done);
        }
        Ok(())
    }

    /// Starts the loads that `forecast` foresees, for as long as the ring has room beside `held`.
    pub fn prefetch(&mut self, forecast: &mut Forecast, held: &[usize], traffic: &mut Traffic) {
        while matches!(self.epoch, Epoch::Eager(_))
            && let Some(weight) = forecast.next()
        {
            if self.is_missing(weight) {
                let stays = |other| forecast.expects(other) || held.contains(&other);
                let Some(span) = self.ring.next(self.len_of(weight), stays) else { return };
                // A failure is reported when an op wants the weight, if it fails then too.
                if self.load(weight, span, traffic).is_err() {
                    return;
                }
            }
            forecast.expect(weight);
        }
    }

    /// Holds later work on `stream` until `weight`, which is not missing, is at the address returned.
    fn make_usable(&mut self, weight: usize, stream: Stream) -> Result<Address> {
        let (kept_at, device) = (self.addresses[weight], &self.set.image.device);
        let Some(slot) = self.ring.slot_of(weight) else { return Ok(kept_at) };
        if let Some(loaded) = &slot.loaded {
            loaded.hold(device, stream)?;
        } else {
            Ticket::behind(std::mem::take(&mut slot.idle)).hold(device, stream)?;
            // SAFETY: as in `load`.
            unsafe {
                self.set.unpack_on(stream, self.weights[weight].span(), kept_at, slot.span.start)
            }?;
            slot.loaded = Some(Ticket::within(stream));
        }
        Ok(slot.span.start)
    }

    /// Returns false if the ring has no room for a weight.
    fn load_missing(
        &mut self,
        wanted: &[usize],
        outer: &[usize],
        traffic: &mut Traffic,
    ) -> Result<bool> {
        for &weight in wanted {
            if self.is_missing(weight) {
                let stays = |other| wanted.contains(&other) || outer.contains(&other);
                let Some(span) = self.ring.find(self.len_of(weight), stays) else {
                    return Ok(false);
                };
                self.load(weight, span, traffic)?;
                traffic.misses += 1;
            }
        }
        Ok(true)
    }

    fn load(&mut self, weight: usize, span: Span, traffic: &mut Traffic) -> Result<()> {
        let is_packed = self.split.tiers[weight] == Tier::Packed;
        let is_eager = !matches!(self.epoch, Epoch::Capture(_));
        if is_packed && is_eager && self.loader.is_queued() {
            self.ring.insert(weight, span, None);
        } else {
            let path = if is_packed { Path::Unpack(self.addresses[weight]) } else { Path::Stream };
            let (load, after) = (
                Load { home: self.weights[weight].span(), path, to: span.start },
                self.ring.idle_after(span),
            );
            // SAFETY: the span is the ring's, and the events follow all other work on it. A pause and
            // the end of a pipeline both wait for the device and invalidate the set before they unmap it.
            let started = unsafe { self.loader.start(load, after) };
            self.ring.insert(
                weight,
                span,
                Some(started.inspect_err(|_| self.epoch = Epoch::Unknown)?),
            );
        }
        traffic.loads += 1;
        traffic.copied += if is_packed { Bytes::ZERO } else { self.weights[weight].stored };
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
