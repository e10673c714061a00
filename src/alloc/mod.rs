//! The address allocator: where blocks go, and which stream may reuse them.
//!
//! It is plain arithmetic on addresses, and knows nothing of the memory behind them. Every address
//! of a heap is in one of four sets:
//!
//! - *Vacant* addresses are whole pages that hold nothing. The heap grows into them.
//! - *Idle* addresses are free and ready for a block of their owner's.
//! - *Withheld* addresses are free, but may not be used until the heap releases them.
//! - *Taken* addresses are all the others, such as those of blocks.
#![deny(unsafe_code, clippy::unwrap_used)]

mod free_list;

use rustc_hash::FxHashMap;

use self::free_list::FreeList;
use crate::base::ids::Stream;
use crate::base::span_set::SpanSet;
use crate::base::units::{Address, Bytes, PAGE, Span};

/// One allocation, or the sum of many.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Size {
    /// The bytes that it takes.
    pub len: Bytes,
    /// The bytes that were asked for.
    pub requested: Bytes,
}

/// The stream whose queued work may still be using some idle addresses, if there is one.
pub(crate) type Owner = Option<Stream>;

/// A place for a block that fits no idle run.
pub(crate) struct Site {
    pub block: Span,
    /// The vacant pages beneath it.
    pub missing: Span,
    /// The end of the vacant run that they begin.
    pub bound: Address,
}

#[derive(Default)]
pub(crate) struct AddressAllocator {
    vacant: SpanSet,
    idle: FxHashMap<Owner, FreeList>,
    withheld: FreeList,
    blocks: FxHashMap<Address, (Size, Stream)>,
    total: Size,
}

impl AddressAllocator {
    pub fn add_space(&mut self, span: Span) {
        self.vacant.insert(span);
    }

    /// The idle runs of `owner` that hold `len`, shortest first.
    pub fn idle_runs(&self, owner: Owner, len: Bytes) -> impl Iterator<Item = Span> {
        self.idle.get(&owner).into_iter().flat_map(move |list| list.holding(len))
    }

    /// Room for `len` bytes at the start of the shortest idle run of `owner` that holds them.
    pub fn fit(&self, owner: Owner, len: Bytes) -> Option<Span> {
        Some(self.idle.get(&owner)?.holding(len).next()?.head(len))
    }

    pub fn owners(&self) -> impl Iterator<Item = Owner> {
        self.idle.keys().copied()
    }

    /// Puts a block where [`Self::fit`] found room.
    pub fn place(&mut self, stream: Stream, start: Address, size: Size) {
        self.take_idle(Some(stream), Span::new(start, size.len));
        self.add_block(stream, start, size);
    }

    /// Puts blocks side by side from the start of the vacant `pages`, and withholds the rest of those.
    pub fn place_all(&mut self, stream: Stream, pages: Span, sizes: &[Size]) -> Vec<Address> {
        self.vacant.remove(pages);
        let (mut starts, mut rest) = (Vec::new(), pages);
        for &size in sizes {
            self.add_block(stream, rest.start, size);
            starts.push(rest.start);
            rest.start = rest.start + size.len;
        }
        rest.non_empty().map(|rest| self.withhold(rest));
        starts
    }

    fn add_block(&mut self, stream: Stream, start: Address, size: Size) {
        self.blocks.insert(start, (size, stream));
        self.total.len += size.len;
        self.total.requested += size.requested;
    }

    /// The lowest vacant run that holds `len`, with the help of the idle runs on either side.
    pub fn site(&self, stream: Stream, len: Bytes) -> Option<Site> {
        let idle_at = |address| self.idle.get(&Some(stream))?.run_at(address);
        self.vacant.iter().find_map(|run| {
            let start = idle_at(Address(run.start.0 - 1)).map_or(run.start, |idle| idle.start);
            let end = idle_at(run.end).map_or(run.end, |idle| idle.end);
            let block = Span::new(start, len);
            let missing = block.round_out(PAGE).intersect(run)?;
            (block.end <= end).then_some(Site { block, missing, bound: run.end })
        })
    }

    /// The lowest `len` vacant bytes.
    pub fn vacancy(&self, len: Bytes) -> Option<Span> {
        self.vacant.iter().find(|run| run.len() >= len).map(|run| run.head(len))
    }

    /// Takes `len` vacant bytes far from where the heap grows, with a vacant page on either side.
    pub fn take_aside(&mut self, len: Bytes) -> Option<Span> {
        let run = self.vacant.iter().filter(|run| run.len() >= len + PAGE * 2).last()?;
        let span = Span::new(Address(run.end.0 - PAGE.0 - len.0), len);
        self.vacant.remove(span);
        Some(span)
    }

    /// Forgets a block. Its addresses stay taken until they are recycled or abandoned.
    pub fn remove(&mut self, start: Address) -> Option<(Size, Stream)> {
        let (size, stream) = self.blocks.remove(&start)?;
        self.total.len -= size.len;
        self.total.requested -= size.requested;
        Some((size, stream))
    }

    /// Makes taken addresses idle, and returns the idle run that they became part of.
    pub fn recycle(&mut self, owner: Owner, span: Span) -> Span {
        self.idle.entry(owner).or_default().insert(span)
    }

    /// Takes `span` if all of it is idle and belongs to `owner`, and says whether it did.
    pub fn take_idle(&mut self, owner: Owner, span: Span) -> bool {
        self.idle.get_mut(&owner).is_some_and(|list| list.take(span))
    }

    /// Makes taken pages vacant.
    pub fn abandon(&mut self, span: Span) {
        self.vacant.insert(span);
    }

    /// Makes the vacant parts of `span` idle, now that there is memory behind them.
    pub fn back(&mut self, owner: Owner, span: Span) {
        for part in self.vacant.remove(span) {
            self.recycle(owner, part);
        }
    }

    /// Makes idle pages vacant, now that their memory is gone.
    pub fn unback(&mut self, span: Span) {
        if self.idle.values_mut().any(|list| list.take(span)) {
            self.vacant.insert(span);
        }
    }

    /// Withholds taken addresses, and returns the withheld run that they became part of.
    pub fn withhold(&mut self, span: Span) -> Span {
        self.withheld.insert(span)
    }

    /// Withholds every idle address.
    pub fn withhold_idle(&mut self) {
        for list in std::mem::take(&mut self.idle).values() {
            for run in list.runs().iter() {
                self.withheld.insert(run);
            }
        }
    }

    /// Makes the withheld parts of `span` idle. No stream may still be using them.
    pub fn release(&mut self, span: Span) {
        for part in self.withheld().within(span).collect::<Vec<_>>() {
            self.withheld.take(part);
            self.recycle(None, part);
        }
    }

    /// Makes the pages within `span` that are wholly withheld vacant, and returns them.
    pub fn vacate(&mut self, span: Span) -> Vec<Span> {
        let pages: Vec<_> =
            self.withheld().within(span).filter_map(|span| span.round_in(PAGE)).collect();
        for &run in &pages {
            self.withheld.take(run);
            self.vacant.insert(run);
        }
        pages
    }

    pub fn withheld(&self) -> &SpanSet {
        self.withheld.runs()
    }

    /// Room for `len` bytes at the start of the shortest withheld run that holds them.
    pub fn withheld_fit(&self, len: Bytes) -> Option<Span> {
        Some(self.withheld.holding(len).next()?.head(len))
    }

    /// Gives `to` all that `from` owns.
    pub fn transfer(&mut self, from: Owner, to: Owner) {
        let list = self.idle.remove(&from).unwrap_or_default();
        for run in list.holding(Bytes::ZERO) {
            self.recycle(to, run);
        }
    }

    pub fn is_idle(&self, owner: Owner, span: Span) -> bool {
        self.idle.get(&owner).is_some_and(|list| list.covers(span))
    }

    pub fn is_idle_for_anyone(&self, span: Span) -> bool {
        self.idle.values().any(|list| list.covers(span))
    }

    /// The idle runs of all owners.
    pub fn idle(&self) -> impl Iterator<Item = Span> {
        self.idle.values().flat_map(|list| list.runs().iter())
    }

    pub fn vacant(&self) -> &SpanSet {
        &self.vacant
    }

    /// The block that holds `address`. The search is quick only for the start of a block.
    pub fn block_around(&self, address: Address) -> Option<Span> {
        let exact = self.blocks.get(&address).map(|&(size, _)| Span::new(address, size.len));
        let mut all = self.blocks().map(|(start, size)| Span::new(start, size.len));
        exact.or_else(|| all.find(|block| block.contains(address)))
    }

    pub fn blocks(&self) -> impl ExactSizeIterator<Item = (Address, Size)> {
        self.blocks.iter().map(|(&start, &(size, _))| (start, size))
    }

    /// The stream that the block at `start` was allocated for.
    pub fn stream_of(&self, start: Address) -> Option<Stream> {
        self.blocks.get(&start).map(|&(_, stream)| stream)
    }

    pub fn total(&self) -> Size {
        self.total
    }
}
