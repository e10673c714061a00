//! Letting work start on the parts of a resume that have arrived.
//!
//! A range *arrives* when its copy has been queued, with an event behind it. A waiter blocks until
//! its pages have arrived, and then has its stream wait for their events. A stream is never made to
//! wait for the host: any driver call that waits for the device could then wait for ever.
#![deny(unsafe_code)]

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::{Condvar, Mutex};

use crate::base::error::{Error, Result};
use crate::base::span_set::SpanSet;
use crate::base::units::{Address, Bytes, PAGE, Span};
use crate::driver::{Device, Event, Stream};

/// Who is to wait for the device's part of a resume.
#[derive(Clone, Copy)]
pub(crate) enum Waiter<'a> {
    Thread,
    Stream(&'a Device, Stream),
}

#[derive(Default)]
enum Stage {
    /// The resume is waiting for its turn, or for another attempt.
    #[default]
    Waiting,
    Running,
    Ended(std::result::Result<(), Arc<Error>>),
}

#[derive(Default)]
struct State {
    stage: Stage,
    /// The addresses that have yet to arrive.
    outstanding: SpanSet,
    /// The event behind each run that has arrived, by the run's start, with its end and its number.
    events: BTreeMap<Address, (Address, usize, Arc<Event>)>,
    /// The pages that a wait has reported usable. A failure must not take these away again.
    granted: SpanSet,
    /// The pages that waiters have had to wait for, oldest first.
    awaited: Vec<Span>,
}

#[derive(Default)]
pub(crate) struct Progress {
    state: Mutex<State>,
    advanced: Condvar,
    is_cancelled: AtomicBool,
    /// The resume is part of a swap in the background, and the devices have room for a copy's staging too.
    pub may_be_followed: AtomicBool,
}

impl Progress {
    /// Begins an attempt that will bring `outstanding`. Every other address is usable already.
    pub fn begin(&self, outstanding: SpanSet) {
        let mut state = self.state.lock();
        (state.stage, state.outstanding) = (Stage::Running, outstanding);
        self.advanced.notify_all();
    }

    /// Says that `spans` are usable after `event`, or at once.
    pub fn arrive(&self, spans: impl IntoIterator<Item = Span>, event: Option<&Arc<Event>>) {
        let runs: SpanSet = spans.into_iter().collect();
        let mut state = self.state.lock();
        for run in runs.iter() {
            state.outstanding.remove(run);
            let number = state.events.len();
            state.events.extend(event.cloned().map(|event| (run.start, (run.end, number, event))));
        }
        self.advanced.notify_all();
    }

    /// Ends an attempt that has failed, and returns the pages that a wait has reported usable.
    pub fn abandon(&self) -> SpanSet {
        let mut state = self.state.lock();
        let awaited = std::mem::take(&mut state.awaited);
        let ended = std::mem::replace(&mut *state, State { awaited, ..State::default() });
        drop(state);
        ended.granted
    }

    pub fn end(&self, result: std::result::Result<(), Arc<Error>>) {
        let ended = State { stage: Stage::Ended(result), ..State::default() };
        let _running = std::mem::replace(&mut *self.state.lock(), ended);
        self.advanced.notify_all();
    }

    /// Makes the resume fail before its next batch, if it has one left.
    pub fn cancel(&self) {
        self.is_cancelled.store(true, Relaxed);
    }

    pub fn require_uncancelled(&self) -> Result<()> {
        if self.is_cancelled.load(Relaxed) { Err(Error::Cancelled) } else { Ok(()) }
    }

    /// The pages that have been waited for since the caller last asked.
    pub(super) fn awaited_since(&self, seen: &mut usize) -> Vec<Span> {
        let awaited = &self.state.lock().awaited;
        awaited[std::mem::replace(seen, awaited.len())..].to_vec()
    }

    /// The bytes that have yet to arrive, if the resume has begun and has not ended.
    pub fn outstanding(&self) -> Option<Bytes> {
        let state = self.state.lock();
        matches!(state.stage, Stage::Running).then(|| state.outstanding.len())
    }

    pub fn has_ended(&self) -> bool {
        matches!(self.state.lock().stage, Stage::Ended(_))
    }

    pub fn granted(&self) -> SpanSet {
        self.state.lock().granted.iter().collect()
    }

    pub fn is_granted(&self, span: Span) -> bool {
        self.state.lock().granted.covers(span)
    }

    pub fn wait_for_end(&self) -> Result<()> {
        let mut state = self.state.lock();
        loop {
            match &state.stage {
                Stage::Ended(result) => return result.clone().map_err(Error::Shared),
                _ => self.advanced.wait(&mut state),
            }
        }
    }

    /// Holds `waiter` until `spans` are usable. Their copies go ahead of those not yet queued.
    pub fn wait_for(&self, spans: &[Span], waiter: Waiter<'_>) -> Result<()> {
        let pages: Vec<_> = spans
            .iter()
            .filter_map(|span| span.non_empty())
            .map(|span| span.round_out(PAGE))
            .collect();
        self.wait(&pages, true, waiter)
    }

    /// Holds `waiter` until everything is usable.
    pub fn wait_for_all(&self, waiter: Waiter<'_>) -> Result<()> {
        self.wait(&[Span::ALL], false, waiter)
    }

    fn wait(&self, pages: &[Span], mut is_urgent: bool, waiter: Waiter<'_>) -> Result<()> {
        let mut state = self.state.lock();
        loop {
            match &state.stage {
                Stage::Ended(result) => return result.clone().map_err(Error::Shared),
                Stage::Running if pages.iter().all(|&span| !state.outstanding.intersects(span)) => {
                    break;
                }
                _ if std::mem::take(&mut is_urgent) => state.awaited.extend(pages),
                _ => self.advanced.wait(&mut state),
            }
        }
        state.granted.extend(pages.iter().copied());
        let events = state.last_events(pages);
        drop(state);
        events.iter().try_for_each(|event| match waiter {
            Waiter::Thread => event.finish(),
            Waiter::Stream(device, stream) => event.hold(&*device.backend, stream),
        })
    }
}

impl State {
    /// Of the events behind `pages`, the last on each stream.
    fn last_events(&self, pages: &[Span]) -> Vec<Arc<Event>> {
        let mut last = BTreeMap::new();
        for span in pages {
            let below = self.events.range(..span.end).rev().map(|(_, entry)| entry);
            for (_, number, event) in below.take_while(|(end, ..)| span.start < *end) {
                let known = last.entry(event.stream.0).or_insert((number, event));
                *known = std::cmp::max_by_key(*known, (number, event), |numbered| numbered.0);
            }
        }
        last.into_values().map(|(_, event)| event.clone()).collect()
    }
}
