//! Allocating and freeing.

use std::sync::Arc;

use super::{Change, Core};
use crate::alloc::Size;
use crate::base::error::{Error, Result};
use crate::base::policy::Policy;
use crate::base::units::{Address, Bytes, Span};
use crate::driver::{Class, Device, DeviceId, Stream};
use crate::heap::{Heap, Kind, Locked};
use crate::runtime::tag::Tag;
use crate::runtime::turns::Intent;
use crate::transfer;

/// More than any device has, and small enough to reserve addresses for.
const ABSURD: Bytes = Bytes(1 << 43);

/// Where new blocks go: a tag, and what a pause does with their contents.
#[derive(Clone)]
pub struct Route {
    pub(crate) tag: Arc<Tag>,
    pub(super) policy: Policy,
}

impl PartialEq for Route {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.tag, &other.tag) && self.policy == other.policy
    }
}

impl Route {
    /// Whether a pause keeps the contents of this route's blocks.
    pub fn has_backup(&self) -> bool {
        !self.policy.discards()
    }

    /// Empty for [`Core::untagged`].
    pub fn tag(&self) -> &str {
        &self.tag.name
    }

    pub(crate) fn policy(&self) -> Policy {
        self.policy
    }
}

/// What [`Core::free`] found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Freed {
    /// A block, which is now free.
    Block(DeviceId, Size),
    /// Part of a segment, which is for its allocator to free.
    InSegment,
    /// No block.
    Nothing,
}

impl Core {
    /// A resident block of `len` bytes, for use on `stream`.
    pub fn allocate(
        &self,
        route: &Route,
        device: DeviceId,
        stream: Stream,
        len: Bytes,
    ) -> Result<Address> {
        self.place(route, device, stream, Class::of(len), len)
    }

    /// What a block of `len` bytes takes on `device`.
    pub fn rounded(&self, device: DeviceId, len: Bytes) -> Result<Bytes> {
        Ok(len.round_up(self.device(device)?.traits.alignment))
    }

    /// A block for another allocator to cut up. That allocator may hold its locks: the reclaimer
    /// is not called. It frees a segment only when no stream is using it.
    pub fn allocate_segment(&self, route: &Route, device: DeviceId, len: Bytes) -> Result<Address> {
        self.place(route, device, Stream::default(), Class::Segment, len)
    }

    /// Frees the block at `start`, resident or paused.
    pub fn free(&self, start: Address) -> Freed {
        match self.heap_at(start) {
            Some(heap) if heap.kind.class == Class::Segment => Freed::InSegment,
            Some(heap) => {
                let size = self.free_in(&heap, start);
                size.map_or(Freed::Nothing, |size| Freed::Block(heap.device.id, size))
            }
            None => Freed::Nothing,
        }
    }

    /// Undoes [`Self::allocate_segment`].
    pub fn free_segment(&self, start: Address) {
        self.heap_at(start).inspect(|heap| _ = self.free_in(heap, start));
    }

    /// Whether the block at `address` is where `route` would put it.
    pub fn is_on_route(&self, address: Address, route: &Route) -> bool {
        let heap = self.heap_at(address);
        heap.is_some_and(|heap| *heap.tag() == route.tag.name && heap.kind.policy == route.policy)
    }

    /// Keeps the block at `start`, once freed, from reuse until `stream` is done with it.
    pub fn record_stream(&self, start: Address, device: DeviceId, stream: Stream) -> Result<()> {
        let device = self.device(device)?;
        if let Some(heap) = self.heap_at(start) {
            heap.lock().record_stream(start, device, stream);
            self.trace(Change::RecordStream(start, device.id, stream), &heap.account);
        }
        Ok(())
    }

    /// Has pauses back `span` up although its route discards. Memory in no tag is ignored.
    pub fn keep(&self, span: Span) -> Result<()> {
        let heap = span.non_empty().and_then(|span| self.heap_at(span.start));
        let Some(heap) = heap else { return Ok(()) };
        transfer::prepare(&heap.device);
        let kept = heap.lock().keep(span);
        kept.map_err(|error| error.during(format!("keep {} of tag {:?}", span.len(), heap.tag())))
    }

    /// Gives back the memory on `device` that no block touches. Does nothing during a capture.
    pub fn trim(&self, device: DeviceId) -> Result<()> {
        self.trim_heaps(device, self.heaps_on(device))
    }

    /// [`Self::trim`] for every device in use. It skips the tags that are being switched.
    pub fn trim_all(&self) -> Result<()> {
        self.devices.iter().filter_map(|slot| slot.get()).try_for_each(|device| {
            let mut heaps = self.heaps_on(device.id);
            heaps.retain(|heap| self.turns.last_switch(heap.tag()).is_none_or(Intent::has_ended));
            self.trim_heaps(device.id, heaps)
        })
    }

    fn trim_heaps(&self, device: DeviceId, heaps: Vec<Arc<Heap>>) -> Result<()> {
        self.catch_up();
        self.readers.clear();
        let trim = |heap: Arc<Heap>| {
            let trimmed = heap.check_out().trim();
            self.trace(Change::Trim(device), &heap.account);
            trimmed
        };
        match heaps.into_iter().try_for_each(trim) {
            Err(Error::Capturing(_)) => Ok(()),
            result => result,
        }
    }

    pub(crate) fn place(
        &self,
        route: &Route,
        device: DeviceId,
        stream: Stream,
        class: Class,
        len: Bytes,
    ) -> Result<Address> {
        let kind = Kind { policy: route.policy, class };
        let attempt = || self.try_place(&route.tag, self.device(device)?, stream, kind, len);
        self.with_room(class != Class::Segment, attempt).map_err(|error| {
            let name = &route.tag.name;
            let tag = if name.is_empty() { String::new() } else { format!(" in tag {name:?}") };
            error.during(format!("allocate {len}{tag}"))
        })
    }

    fn try_place(
        &self,
        tag: &Arc<Tag>,
        device: &Arc<Device>,
        stream: Stream,
        kind: Kind,
        len: Bytes,
    ) -> Result<Address> {
        if len == Bytes::ZERO {
            return Err(Error::InvalidArgument("a block must not be empty".into()));
        } else if len > ABSURD {
            return Err(device.exhausted(len));
        }
        let _admission = tag.admit(len.round_up(device.traits.alignment))?;
        loop {
            let Some(heap) = tag.open_heap(device, kind, &self.heaps) else {
                // The route is older than the tag's removal, so the tag starts anew.
                let route = self.route(&tag.name, kind.policy)?;
                return self.try_place(&route.tag, device, stream, kind, len);
            };
            if let Some((start, mut state)) = heap.allocate(stream, len, || self.options())? {
                let change = Change::Allocate(Span::new(start, len), device.id, stream);
                self.trace_in_order(change, &heap, &mut state);
                return Ok(start);
            }
        }
    }

    fn free_in(&self, heap: &Arc<Heap>, start: Address) -> Option<Size> {
        heap.free(start, |state| self.trace_in_order(Change::Free(start), heap, state))
    }

    /// Traces under the heap's lock, so that a free is heard of before its address is used again.
    fn trace_in_order(&self, change: Change, heap: &Heap, state: &mut Locked<'_>) {
        if let Some(tracer) = self.tracer() {
            state.publish();
            tracer.record(change, &heap.account);
        }
    }
}
