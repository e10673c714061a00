//! Scattered idle extents, mapped side by side to make room for one block.
//!
//! A stitch unmaps nothing, and so waits for nothing. Each of its extents is mapped twice, and is
//! *active* at one of the two addresses while the address allocator holds the other as taken. An extent goes
//! home as soon as it is idle, so a step that repeats meets the same layout again, and finds the
//! same stitches ready.

use std::collections::BTreeMap;

use rustc_hash::FxHashSet;

use super::PageTable;
use crate::alloc::AddressAllocator;
use crate::base::error::Result;
use crate::base::units::{Address, Bytes, Span};
use crate::driver::{Device, Event, Mapping, Stream};

struct Patch {
    home: Span,
    here: Span,
    /// The mapping at whichever of the two addresses is not active.
    dormant: Mapping,
}

impl Patch {
    fn is_away(&self) -> bool {
        self.dormant.span() == self.home
    }

    /// Makes the other address the active one, if the extent is idle and `stream`'s.
    fn flip(
        &mut self,
        stream: Stream,
        addresses: &mut AddressAllocator,
        pages: &mut PageTable,
    ) -> bool {
        let active = if self.is_away() { self.here } else { self.home };
        let is_idle = addresses.take_idle(Some(stream), active);
        if is_idle {
            addresses.recycle(Some(stream), self.dormant.span());
            pages.exchange_mapping(active.start, &mut self.dormant);
        }
        is_idle
    }
}

struct Stitch {
    span: Span,
    patches: Vec<Patch>,
    /// The streams whose queued work may still use a dormant mapping.
    users: FxHashSet<Stream>,
    last_used: u64,
}

impl Stitch {
    /// How many patches hold `len`.
    fn count_for(&self, len: Bytes) -> usize {
        self.patches.partition_point(|patch| patch.here.start < self.span.start + len)
    }
}

#[derive(Default)]
pub(crate) struct Stitches {
    by_start: BTreeMap<Address, Stitch>,
    /// The stitches that are to be unmapped once their events have passed.
    retired: Vec<(Stitch, Vec<Event>)>,
    clock: u64,
}

impl Stitches {
    pub fn is_empty(&self) -> bool {
        self.by_start.is_empty() && self.retired.is_empty()
    }

    pub fn contains(&self, address: Address) -> bool {
        let last = self.by_start.range(..=address).next_back();
        last.is_some_and(|(_, stitch)| address < stitch.span.end)
    }

    pub fn users(&self) -> impl Iterator<Item = Stream> {
        let all = self.by_start.values().chain(self.retired.iter().map(|(stitch, _)| stitch));
        all.flat_map(|stitch| stitch.users.iter().copied())
    }

    pub fn dormant_spans(&self) -> impl Iterator<Item = Span> {
        self.by_start.values().flat_map(|stitch| &stitch.patches).map(|patch| patch.dormant.span())
    }

    /// Maps the extents at `homes` one after another over `span`, which the caller has taken.
    pub fn create(&mut self, span: Span, homes: &[Span], pages: &PageTable) -> Result<()> {
        let mut next = span.start;
        let patches = homes.iter().flat_map(|&home| pages.extents(home)).map(|extent| {
            let here = Span::new(next, extent.memory.len);
            next = here.end;
            Ok(Patch { home: extent.span(), here, dormant: Mapping::new(&extent.memory, here)? })
        });
        let patches = patches.collect::<Result<_>>()?;
        let stitch = Stitch { span, patches, users: FxHashSet::default(), last_used: self.clock };
        self.by_start.insert(span.start, stitch);
        Ok(())
    }

    /// Makes an idle run of at least `len` out of a stitch whose extents are idle, if there is one.
    pub fn activate(
        &mut self,
        stream: Stream,
        len: Bytes,
        addresses: &mut AddressAllocator,
        pages: &mut PageTable,
    ) -> bool {
        let is_ready = |stitch: &&mut Stitch| {
            let mut needed = stitch.patches[..stitch.count_for(len)].iter();
            stitch.span.len() >= len
                && needed.all(|patch| addresses.is_idle(Some(stream), patch.home))
        };
        let ready = self.by_start.values_mut().filter(is_ready);
        let Some(stitch) = ready.min_by_key(|stitch| stitch.span.len()) else { return false };
        self.clock += 1;
        stitch.last_used = self.clock;
        stitch.users.insert(stream);
        let count = stitch.count_for(len);
        for patch in &mut stitch.patches[..count] {
            patch.flip(stream, addresses, pages);
        }
        true
    }

    /// Sends home the extents that freeing `block` has left idle.
    pub fn release(
        &mut self,
        stream: Stream,
        block: Span,
        addresses: &mut AddressAllocator,
        pages: &mut PageTable,
    ) {
        let below = self.by_start.range_mut(..block.end).rev().map(|(_, stitch)| stitch);
        for stitch in below.take_while(|stitch| block.start < stitch.span.end) {
            stitch.users.insert(stream);
            for patch in stitch.patches.iter_mut().filter(|patch| patch.is_away()) {
                patch.flip(stream, addresses, pages);
            }
        }
    }

    /// Retires the least recently used stitches until at most `most` patches are left, and unmaps
    /// those that were retired earlier if the device is done with them.
    pub fn prune(
        &mut self,
        most: usize,
        device: &Device,
        addresses: &mut AddressAllocator,
    ) -> Result<()> {
        let has_passed = |event: &Event| event.has_passed().unwrap_or(false);
        self.unmap_retired(addresses, |events| events.iter().all(has_passed))?;
        while self.dormant_spans().count() > most && !device.captures.is_capturing() {
            let unused =
                self.by_start.values().filter(|stitch| !stitch.patches.iter().any(Patch::is_away));
            let Some(oldest) = unused.min_by_key(|stitch| stitch.last_used) else { break };
            let events = oldest.users.iter().map(|&user| Event::new(&device.backend, user));
            let (start, events) = (oldest.span.start, events.collect::<Result<_>>()?);
            self.retire(start, events);
        }
        Ok(())
    }

    /// Leaves every extent mapped once, where it is active. The caller has waited for the device.
    pub fn dissolve(&mut self, addresses: &mut AddressAllocator) -> Result<()> {
        while let Some((&start, _)) = self.by_start.first_key_value() {
            self.retire(start, Vec::new());
        }
        self.unmap_retired(addresses, |_| true)
    }

    /// Takes back stitches that could not be dissolved.
    pub fn append(&mut self, mut other: Self) {
        self.by_start.append(&mut other.by_start);
        self.retired.append(&mut other.retired);
    }

    fn retire(&mut self, start: Address, events: Vec<Event>) {
        self.retired.extend(self.by_start.remove(&start).map(|stitch| (stitch, events)));
    }

    fn unmap_retired(
        &mut self,
        addresses: &mut AddressAllocator,
        is_due: impl Fn(&[Event]) -> bool,
    ) -> Result<()> {
        for (stitch, _) in self.retired.iter_mut().filter(|(_, events)| is_due(events)) {
            while let Some(patch) = stitch.patches.last_mut() {
                patch.dormant.unmap()?;
                addresses.abandon(patch.dormant.span());
                stitch.patches.pop();
            }
        }
        self.retired.retain(|(stitch, _)| !stitch.patches.is_empty());
        Ok(())
    }
}
