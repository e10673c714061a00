//! A store in host RAM.
//!
//! `cudaMallocHost` takes 400 ms for each GiB. Touching huge pages from every core and then
//! registering them takes a tenth of that, and a backup that is used once is not pinned at all.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::Record;
use crate::base::error::Result;
use crate::base::system::claims::Claim;
use crate::base::system::{background, parallel};
use crate::base::units::{Address, Bytes, Span};
use crate::driver::{Device, DeviceId, Event, Pinned};

pub(super) const GRANULE: Bytes = Bytes(128);

/// Segments are small enough to share out among threads, and for a shrinking backup to free some.
const SEGMENT: Bytes = Bytes::mib(128);

#[derive(Clone)]
struct Segment {
    /// It is shared only with a [`super::View`] or a mirror.
    memory: Arc<Pinned>,
    /// What has not been released.
    held: Bytes,
}

pub(crate) struct Ram {
    pub(super) device: Arc<Device>,
    pins: bool,
    segments: BTreeMap<Address, Segment>,
    next: Address,
    /// The claim to the newest segments, while their pages are untouched.
    pub(super) claim: Option<Claim>,
    /// For each device, the end of the queued copies that read from the segments.
    readers: Mutex<BTreeMap<DeviceId, Arc<Event>>>,
}

impl Ram {
    pub(super) fn new(device: &Arc<Device>, is_retained: bool) -> Self {
        let pins = is_retained && !device.traits.is_host;
        let (segments, readers) = Default::default();
        Self { device: device.clone(), pins, segments, next: Address(0), claim: None, readers }
    }

    /// Shares the segments that `other` has. A store's places never move to another segment.
    pub(super) fn mirror(&mut self, other: &Self) {
        let known = std::mem::replace(&mut self.next, other.next);
        self.segments.extend(other.segments.range(known..).map(|(&key, new)| (key, new.clone())));
    }

    pub(super) fn is_reachable(&self) -> bool {
        self.device.traits.is_host || self.is_pinned()
    }

    pub fn is_pinned(&self) -> bool {
        self.pins && self.segments.values().all(|segment| segment.memory.is_pinned())
    }

    /// Keeps the stored bytes as they are until `copied` has passed.
    pub fn add_reader(&self, device: DeviceId, copied: Event) {
        self.readers.lock().insert(device, Arc::new(copied));
    }

    pub(super) fn wait_for_readers(&mut self) {
        for copied in std::mem::take(self.readers.get_mut()).into_values() {
            // A device that fails to answer runs no more copies.
            let _ = copied.finish();
        }
    }

    pub(super) fn grow(&mut self, len: Bytes) -> Result<Vec<Span>> {
        let claim = background::outwait(|| Claim::new(len))?;
        let lens: Vec<_> = Span::new(Address(0), len).split(SEGMENT).map(Span::len).collect();
        let mut pieces =
            lens.iter().map(|&len| Pinned::not_yet(len)).collect::<Result<Vec<_>>>()?;
        if self.pins {
            parallel::for_each(parallel::width(), pieces.iter_mut(), |memory| {
                if let Err(error) = memory.pin(&self.device.backend) {
                    tracing::warn!("a retained backup is not pinned, and will be slower: {error}");
                }
                Ok(())
            })?;
        } else {
            self.claim = Some(claim);
        }
        Ok(pieces.into_iter().zip(lens).map(|(memory, len)| self.add(memory.into(), len)).collect())
    }

    /// Makes the first `len` bytes of `memory` a segment, and returns their place.
    pub(super) fn add(&mut self, memory: Arc<Pinned>, len: Bytes) -> Span {
        let place = Span::new(self.next, len);
        self.segments.insert(place.start, Segment { memory, held: len });
        // The gap keeps any place from spanning two segments.
        self.next = place.end.round_up(SEGMENT) + SEGMENT;
        place
    }

    pub(super) fn release(&mut self, place: Span) -> bool {
        let span = self.locate(place);
        let Some((&key, segment)) = self.segments.range_mut(..=place.start).next_back() else {
            return false;
        };
        if segment.held == place.len() {
            let segment = self.segments.remove(&key);
            self.dispose_of(segment.into_iter().collect());
        } else if let Some(memory) =
            Arc::get_mut(&mut segment.memory).filter(|memory| !memory.is_pinned())
        {
            memory.pages.discard(span);
            segment.held -= place.len();
        } else {
            return false;
        }
        true
    }

    /// Unpinning waits for the device, and so for any copy that is running. It is done in the
    /// background, so that freeing a tensor never waits.
    fn dispose_of(&mut self, segments: Vec<Segment>) {
        let is_pinned = segments.iter().any(|segment| segment.memory.is_pinned());
        let readers = self.readers.get_mut().values().cloned().collect();
        let spent = Spent { segments, readers, pinned_by: is_pinned.then(|| self.device.clone()) };
        if is_pinned {
            background::dispose_of(spent);
        }
    }

    /// Where `place` is in the process.
    pub(super) fn locate(&self, place: Span) -> Span {
        let (&key, segment) =
            self.segments.range(..=place.start).next_back().expect("each place is in a segment");
        Span::new(segment.memory.pages.span().start + (place.start - key), place.len())
    }

    /// Where each part of `record` is in the process, with its address in a copy at `start`.
    pub fn spans_of(
        &self,
        record: &Record,
        start: Address,
    ) -> impl Iterator<Item = (Span, Address)> {
        record.parts().map(move |(within, place)| (self.locate(place), start + within))
    }
}

impl Drop for Ram {
    fn drop(&mut self) {
        let segments = std::mem::take(&mut self.segments);
        self.dispose_of(segments.into_values().collect());
    }
}

/// Segments that are given back when this is dropped.
struct Spent {
    segments: Vec<Segment>,
    readers: Vec<Arc<Event>>,
    /// The device that has pinned them, if one has.
    pinned_by: Option<Arc<Device>>,
}

impl Drop for Spent {
    /// The kernel takes 3 ms to free each GiB, and does so on the thread that asks.
    fn drop(&mut self) {
        for copied in &self.readers {
            let _ = copied.finish();
        }
        let _no_capture = self.pinned_by.as_ref().map(|device| device.captures.exclude());
        let _ = parallel::for_each(parallel::width(), self.segments.drain(..), |segment| {
            drop(segment);
            Ok(())
        });
    }
}
