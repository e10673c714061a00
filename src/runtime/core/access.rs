//! Which addresses may be used now, and keeping that so for the length of a call.
//!
//! The host seals the tensors at *closed* addresses, where a touch would fault or give wrong contents.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::thread;

use parking_lot::Mutex;

use super::Core;
use crate::base::span_set::SpanSet;
use crate::base::units::{Address, Span};
use crate::heap::{Contents, Heap};
use crate::runtime::tag::{OpenRegion, Tag};
use crate::runtime::turns::{Intent, Turn};
use crate::switching::Pending;
use crate::transfer::Waiter;

/// What [`Core::closed`] says of a tag.
#[derive(Default)]
pub struct Closed {
    /// All the addresses that the tag has reserved.
    pub ranges: Vec<Span>,
    /// Those of them that must not be touched, in order.
    pub spans: Vec<Span>,
}

/// The tags that one pause has closed: none, those that are not leased, or all of them.
#[derive(Default)]
pub(super) struct Closing(Mutex<Vec<Arc<Tag>>>);

/// Keeps tags as they are, paused or resident. Their switches wait until it is dropped.
pub struct Hold {
    turn: Turn,
    /// Residencies pass over a tag with an open region, rather than wait for its turn.
    _regions: Vec<OpenRegion>,
    /// The swap that [`Core::hold_for_copy`] has not waited for, and the held tags that it switches.
    pub swap: Option<(Arc<Pending>, Vec<Arc<str>>)>,
}

impl Hold {
    /// Whether a switch is waiting for it.
    pub(crate) fn is_awaited(&self) -> bool {
        self.turn.is_awaited()
    }
}

impl Core {
    /// Whether a resume has been asked for and has not ended.
    pub fn is_any_arriving(&self) -> bool {
        Arc::strong_count(&self.arrivals) > 1
    }

    /// The addresses of `tag` that must not be touched now.
    pub fn closed(&self, tag: &str) -> Closed {
        let (mut ranges, mut spans) = (Vec::new(), SpanSet::default());
        let heaps = self.tags.read().get(tag).map(|tag| tag.heaps()).unwrap_or_default();
        let granted =
            self.current_resume(tag).map(|pending| pending.progress.granted()).unwrap_or_default();
        for heap in heaps {
            let state = heap.lock();
            ranges.extend(state.ranges());
            if is_closing(&heap) {
                spans.extend(state.ranges());
            } else {
                spans.extend(state.away().flat_map(|run| granted.gaps(run)));
            }
        }
        Closed { ranges, spans: spans.iter().collect() }
    }

    /// The tag that `span` belongs to, if any of it must not be touched now.
    pub fn paused_tag_of(&self, span: Span) -> Option<Arc<str>> {
        let heap = self.heap_at(span.start)?;
        // The granted pages are read before the heap, because a resume clears them only after it has
        // marked the heap resident.
        let is_granted = || {
            self.current_resume(heap.tag()).is_some_and(|pending| pending.progress.is_granted(span))
        };
        let is_away =
            || matches!(heap.lock().contents(span), Contents::Stored | Contents::Discarded);
        let is_closed =
            is_closing(&heap) || heap.footprint().is_paused && !is_granted() && is_away();
        is_closed.then(|| heap.tag().clone())
    }

    /// The resume that is bringing `address` back, if there is one and this thread can wait for it.
    pub fn resume_of(&self, address: Address) -> Option<Arc<Pending>> {
        let heap =
            self.heap_at(address).filter(|heap| heap.footprint().is_paused || is_closing(heap))?;
        match self.turns.last_switch(heap.tag())? {
            Intent::Resume(pending) if !self.turns.is_held_here(heap.tag()) => Some(pending),
            _ => None,
        }
    }

    /// Waits for the switches of `tags` and of the tags that have `addresses`, and holds later ones back.
    pub fn hold(&self, tags: &[&str], addresses: &[Address]) -> Hold {
        let hold = self.queue_hold(tags, addresses);
        hold.turn.wait();
        hold
    }

    /// The same for a copy, except that a swap from the sources' tags to the targets' need only have
    /// begun. The caller then [waits for](Self::wait_for) each target, and [reads](Self::read) the sources.
    pub fn hold_for_copy(&self, sources: &[Address], targets: &[Address]) -> Hold {
        let mut hold = self.queue_hold(&[], &[sources, targets].concat());
        hold.swap = self.begun_swap(&hold.turn, sources, targets);
        if hold.swap.is_none() {
            hold.turn.wait();
        }
        hold
    }

    fn begun_swap(
        &self,
        turn: &Turn,
        sources: &[Address],
        targets: &[Address],
    ) -> Option<(Arc<Pending>, Vec<Arc<str>>)> {
        let intents = turn.sole_predecessor()?;
        let pending = intents.values().find_map(|intent| match intent {
            Intent::Resume(pending) => Some(pending.clone()),
            _ => None,
        })?;
        let fits = |addresses: &[Address], is_expected: fn(&Intent) -> bool| {
            addresses.iter().filter_map(|&address| self.heap_at(address)).all(|heap| {
                let intent = intents.get(heap.tag());
                intent.is_none_or(|intent| heap.kind.has_records() && is_expected(intent))
            })
        };
        let may_go_on = fits(sources, |intent| matches!(intent, Intent::Pause))
            && fits(targets, |intent| matches!(intent, Intent::Resume(_)))
            && pending.progress.wait_for(&[], Waiter::Thread).is_ok()
            && pending.progress.may_be_followed.load(Relaxed);
        may_go_on.then(|| (pending, intents.into_keys().collect()))
    }

    fn queue_hold(&self, tags: &[&str], addresses: &[Address]) -> Hold {
        let owners = addresses.iter().filter_map(|&address| self.tag_of(address));
        let names: BTreeSet<_> = owners.chain(tags.iter().map(|&name| name.into())).collect();
        let known = |name: &Arc<str>| self.tags.read().get(name).cloned();
        let unheld = names.iter().filter(|name| !self.turns.is_held_here(name));
        let tags: Vec<_> = unheld.filter_map(known).collect();
        let regions = tags.iter().map(Tag::open_region).collect();
        let intent = Intent::Hold(thread::current().id());
        let turn = self.turns.join(tags.iter().map(|tag| (tag.name.clone(), intent.clone())));
        Hold { turn, _regions: regions, swap: None }
    }

    /// Makes `tags` the ones that `closing` keeps wholly closed, ahead of a pause.
    pub(super) fn set_closing(&self, closing: &Closing, tags: &[Arc<Tag>]) {
        let old = std::mem::replace(&mut *closing.0.lock(), tags.to_vec());
        if old.len() == tags.len() {
            return;
        }
        for tag in tags {
            tag.account.closings.fetch_add(1, Release);
        }
        for tag in &old {
            tag.account.closings.fetch_sub(1, Release);
        }
        for tag in if tags.is_empty() { &old } else { tags } {
            self.host().reseal(&tag.name);
        }
    }

    /// Counts a resume as under way, for as long as the result is held.
    pub(super) fn expect_arrival(&self) -> Arc<()> {
        let arrival = self.arrivals.clone();
        self.host().expect_arrivals();
        arrival
    }

    fn current_resume(&self, tag: &str) -> Option<Arc<Pending>> {
        match self.turns.current(tag)? {
            Intent::Resume(pending) => Some(pending),
            _ => None,
        }
    }
}

/// A mapped backup stays usable, so a pause does not close it.
fn is_closing(heap: &Heap) -> bool {
    heap.account.closings.load(Acquire) > 0 && !heap.kind.stays_mapped()
}
