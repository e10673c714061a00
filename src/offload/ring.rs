//! The ring: the memory that weights pass through when they are not resident.
//!
//! Each weight goes behind the one before it, over the oldest. A weight can be used again for as long
//! as nothing has been put over it.
#![deny(unsafe_code)]

use std::collections::BTreeMap;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::loads::Ticket;
use crate::base::units::{Address, Bytes, Span};
use crate::driver::Event;
use crate::transfer::Events;

/// A part of the ring. The slots cover the ring, without gaps.
pub(super) struct Slot {
    pub span: Span,
    weight: Option<usize>,
    /// It is `None` while the slot is only reserved for its weight.
    pub loaded: Option<Ticket>,
    /// Only the rows that the running op reads have been loaded.
    pub is_partial: bool,
    /// The events after which no work uses the slot.
    pub idle: Events,
}

impl Slot {
    /// Keeps the slot from being written until `event`, which follows the slot's load, has passed.
    pub fn use_until(&mut self, event: &Arc<Event>) {
        self.loaded.iter_mut().for_each(|loaded| loaded.precede(event));
        let loads = self.loaded.iter().flat_map(|loaded| &loaded.events);
        let is_load = |event: &Arc<Event>| loads.clone().any(|own| Arc::ptr_eq(own, event));
        self.idle.retain(|earlier| earlier.stream != event.stream && !is_load(earlier));
        self.idle.push(event.clone());
        self.loaded.take_if(|_| std::mem::take(&mut self.is_partial));
    }
}

pub(super) struct Ring {
    span: Span,
    /// Where the last weight ends.
    head: Address,
    slots: BTreeMap<Address, Slot>,
    starts: FxHashMap<usize, Address>,
}

impl Ring {
    /// An empty ring, which may be written once `idle` has passed.
    pub fn new(span: Span, idle: Events) -> Self {
        let (slots, starts) = Default::default();
        let mut ring = Self { span, head: span.start, slots, starts };
        ring.add_empty(span, idle);
        ring
    }

    pub fn span(&self) -> Span {
        self.span
    }

    pub fn slot_of(&mut self, weight: usize) -> Option<&mut Slot> {
        self.slots.get_mut(self.starts.get(&weight)?)
    }

    /// The next `len` bytes in turn, unless a weight that `stays` lies there.
    pub fn next(&self, len: Bytes, stays: impl Fn(usize) -> bool) -> Option<Span> {
        let start = if self.head + len <= self.span.end { self.head } else { self.span.start };
        Some(Span::new(start, len)).filter(|&span| self.is_free(span, &stays))
    }

    /// The same, but it skips the weights that stay.
    pub fn find(&self, len: Bytes, stays: impl Fn(usize) -> bool) -> Option<Span> {
        let mut anywhere = self.slots.keys().map(|&start| Span::new(start, len));
        self.next(len, &stays).or_else(|| anywhere.find(|&span| self.is_free(span, &stays)))
    }

    /// Forgets every weight, so that the next ones lie side by side from the start.
    pub fn clear(&mut self) {
        *self = Self::new(self.span, self.idle_after(self.span));
    }

    /// The events after which no work uses `span`.
    pub fn idle_after(&self, span: Span) -> Events {
        let mut events: Events = self.under(span).flat_map(|slot| slot.idle.clone()).collect();
        events.sort_unstable_by_key(Arc::as_ptr);
        events.dedup_by(|a, b| Arc::ptr_eq(a, b));
        events
    }

    /// Gives `span` to `weight`, in place of the weights that are there.
    pub fn reserve(&mut self, weight: usize, span: Span) {
        let idle = self.idle_after(span);
        let starts: Vec<_> = self.under(span).map(|slot| slot.span.start).collect();
        for old in starts.iter().filter_map(|start| self.slots.remove(start)).collect::<Vec<_>>() {
            old.weight.map(|weight| self.starts.remove(&weight));
            self.add_empty(Span::between(old.span.start, span.start), old.idle.clone());
            self.add_empty(Span::between(span.end, old.span.end), old.idle);
        }
        self.slots.insert(
            span.start,
            Slot { span, weight: Some(weight), loaded: None, is_partial: false, idle },
        );
        self.starts.insert(weight, span.start);
        self.head = span.end;
    }

    fn add_empty(&mut self, span: Span, idle: Events) {
        let slot = |span| Slot { span, weight: None, loaded: None, is_partial: false, idle };
        self.slots.extend(span.non_empty().map(|span| (span.start, slot(span))));
    }

    fn is_free(&self, span: Span, stays: &impl Fn(usize) -> bool) -> bool {
        span.end <= self.span.end && !self.under(span).filter_map(|slot| slot.weight).any(stays)
    }

    fn under(&self, span: Span) -> impl Iterator<Item = &Slot> {
        let below = self.slots.range(..span.end).rev().map(|(_, slot)| slot);
        below.take_while(move |slot| span.start < slot.span.end)
    }
}
