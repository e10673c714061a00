//! The thread that carries out a residency's [decisions](decide), and keeps its group informed.
#![deny(unsafe_code)]

use std::slice;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::MutexGuard;

use super::backoff::STEP;
use super::budget::Sizes;
use super::decide::{Action, Review, decide};
use super::planner::Plan;
use super::state::{SHORTEST_REST, Setbacks, Stance, State};
use super::table::LeaseTable;
use super::{Name, Names, Shared, using};
use crate::base::error::{Error, MISUSE, Result, contain_panic};
use crate::base::units::{Bytes, PAGE};
use crate::driver::DeviceId;
use crate::group::{Group, Peers, Record};
use crate::heap::Amount;
use crate::runtime::core::{Core, Switch};
use crate::runtime::tag::Tag;

/// How long a graph capture is waited for. It may be that of the thread that is waiting.
const LONGEST_CAPTURE: Duration = Duration::from_secs(10);

/// How long a full device is waited for in a group. A member's share returns when it dies, but the
/// driver frees its memory a little later.
const LONGEST_CLEAN_UP: Duration = Duration::from_secs(5);

/// A resume cuts a heap into 16 extents, so an eviction's step of a twentieth takes one of them.
const MOST_STEPS: usize = 20;

/// A step costs a GPU about 3 ms, and copying this much takes three times as long.
const LEAST_GPU_STEP: Bytes = Bytes::mib(512);

/// Each step waits for the device. If that takes longer than this, the rest goes in one step.
const LONGEST_WAIT: Duration = Duration::from_millis(5);

struct Scheduler<'a> {
    shared: &'a Shared,
    table: MutexGuard<'a, LeaseTable>,
    group: Option<Group>,
    no_peers: Peers,
    stance: Stance,
    setbacks: Setbacks,
    /// Since when every switch has been refused for a reason that passes by itself.
    refused_since: Option<Instant>,
}

/// Serves until the residency is closed. A panic closes it, so that no request waits for ever.
pub(super) fn run(shared: &Shared, group: Option<Group>) {
    let served = contain_panic(|| {
        let (table, (no_peers, stance, setbacks)) = (shared.table.lock(), Default::default());
        let mut scheduler =
            Scheduler { shared, table, group, no_peers, stance, setbacks, refused_since: None };
        while !scheduler.table.is_closed {
            scheduler.step();
        }
        Ok(())
    });
    if let Err(error) = served {
        tracing::warn!(target: MISUSE, "a residency has closed because of an {error}");
        let mut table = shared.table.lock();
        table.fail(|_| true, error);
        table.close();
        shared.answered.notify_all();
    }
}

impl Scheduler<'_> {
    fn step(&mut self) {
        self.table.takeovers.retain(|takeover| takeover.strong_count() > 0);
        self.exchange(None);
        self.table.remove_ceded();
        self.table.tags.refresh();
        if !self.table.unpublished.is_empty() {
            let _takeovers = std::mem::take(&mut self.table.unpublished);
            self.exchange(self.record());
            return;
        }
        self.setbacks.expire(self.now());
        let (action, review) = decide(self.state());
        if let Some(Review { draining, stance, backoffs }) = review {
            (self.table.draining, self.stance) = (draining, stance);
            for (number, backoff) in backoffs {
                self.table.waiters.entry(number).and_modify(|waiter| waiter.backoff = backoff);
            }
        }
        match action {
            // A lease that the end of a draining has let through changes what there is to do.
            Action::Evict(..) | Action::Rest if self.grant() => {}
            Action::Rest => self.rest(),
            Action::Admit(tags, plan) => _ = self.admit(&tags, plan, false),
            Action::Refuse(tags, error) => self.fail(&tags, error),
            Action::GiveWay(tag, kept) => self.give_way(&tag, kept),
            Action::Prefetch(plan) => self.prefetch(plan),
            Action::Evict(tags, amount) => {
                let evicted = self.switch(&tags, amount, &[], Bytes::ZERO);
                self.note_setback(evicted);
            }
            Action::Spill(tag) => {
                let spilled = self.unlocked(Bytes::ZERO, |core| core.spill(&tag.name));
                self.table.counts.spills += usize::from(spilled.is_ok());
                self.note_setback(spilled);
            }
            Action::Preload(name, len) => {
                let (device, share) =
                    (self.state().device(), self.table.tags.resident_total().largest());
                let loaded = self.unlocked(share + len, |core| core.preload(&name, device, len));
                self.note_setback(loaded);
            }
        }
    }

    fn state(&self) -> State<'_> {
        let peers = self.group.as_ref().map_or(&self.no_peers, |group| &group.peers);
        State { table: &self.table, peers, setbacks: &self.setbacks, now: self.now() }
    }

    fn now(&self) -> Instant {
        self.shared.clock.now()
    }

    /// Returns false if the tags are to be planned again.
    fn admit(&mut self, tags: &Names, plan: Plan, is_prefetch: bool) -> bool {
        let arriving = tags.iter().filter_map(|name| self.table.tags.get(name));
        let paused = arriving.filter(|managed| managed.tag.is_paused()).count();
        let refused_since = self.refused_since.take();
        match self.switch(&plan.leaving, plan.amount, tags, plan.share) {
            Ok(()) => {
                self.table.counts.resumes += paused;
                for name in tags {
                    self.table.tags.update(name, |managed| {
                        managed.admitted_at = Some(managed.tag.stats().pauses);
                    });
                    self.table.tags.touch(name);
                }
                self.grant();
            }
            Err(error) if is_a_race(&error) || self.outwaits(&error, refused_since) => {
                return false;
            }
            Err(error) => {
                if is_prefetch {
                    tracing::warn!(target: MISUSE, "a prefetch has failed: {error}");
                } else {
                    tracing::warn!("{error}");
                }
                self.fail(tags, error);
            }
        }
        true
    }

    fn prefetch(&mut self, plan: Option<Plan>) {
        let Some(tags) = self.table.prefetches.pop_front() else { return };
        match plan.map(|plan| self.admit(&tags, plan, true)) {
            Some(true) => {}
            Some(false) => self.table.prefetches.push_front(tags),
            None => tracing::info!("there is no room to prefetch {tags:?}"),
        }
    }

    fn give_way(&mut self, tag: &Arc<Tag>, kept: Bytes) {
        let refused_since = self.refused_since.take();
        if let Err(error) = self.evict_in_steps(tag, kept)
            && !(is_a_race(&error) || self.outwaits(&error, refused_since))
        {
            tracing::warn!("{error}");
            self.setbacks.evictions.insert(tag.name.clone(), (error.to_string(), self.now()));
        }
    }

    /// Evicts `tag` until it has at most `kept` bytes, and publishes the smaller share after each step.
    /// The member that has asked fills the room meanwhile, so both copy at once. Each step is a whole
    /// switch, so neither member ever waits for the other in the middle of one.
    fn evict_in_steps(&mut self, tag: &Arc<Tag>, kept: Bytes) -> Result<()> {
        let (devices, evictions) = (self.table.terms.devices, self.table.counts.evictions);
        let (device, resident) = (self.state().device(), || Sizes::resident(tag, devices));
        let least_step = if device == DeviceId::Cpu { PAGE } else { LEAST_GPU_STEP };
        let mut level = resident().largest();
        let step = (level / MOST_STEPS).max(least_step);
        loop {
            level = level.min(resident().largest()).saturating_sub(step);
            if level <= kept || !self.may_step(tag, device) {
                level = kept;
            }
            let amount = if level > Bytes::ZERO { resident().over(level) } else { Amount::All };
            let evicted = self.switch(slice::from_ref(tag), amount, &[], Bytes::ZERO);
            // All the steps count as one eviction.
            self.table.counts.evictions = self.table.counts.evictions.min(evictions + 1);
            if evicted.is_err() || level == kept {
                return evicted;
            }
            self.table.tags.refresh();
        }
    }

    /// A tag that discards something goes at once, so that a failure to save the rest loses nothing.
    fn may_step(&mut self, tag: &Tag, device: DeviceId) -> bool {
        let (core, start) = (&self.shared.core, self.now());
        !tag.is_perishable()
            && MutexGuard::unlocked(&mut self.table, || core.device(device)?.synchronize()).is_ok()
            && self.now() - start <= LONGEST_WAIT
    }

    /// Sleeps a little if `error` should pass by itself, and returns whether to try again.
    fn outwaits(&mut self, error: &Error, refused_since: Option<Instant>) -> bool {
        let since = refused_since.unwrap_or_else(|| self.now());
        let patience = match error.cause() {
            Error::Capturing(_) => LONGEST_CAPTURE,
            Error::OutOfMemory { .. } if self.group.is_some() => LONGEST_CLEAN_UP,
            _ => Duration::ZERO,
        };
        self.now() - since < patience && {
            self.refused_since = Some(since);
            self.sleep(SHORTEST_REST);
            true
        }
    }

    /// `share` is the most that this process's tags take afterwards, if they may grow.
    fn switch(
        &mut self,
        leaving: &[Arc<Tag>],
        amount: Amount,
        arriving: &[Name],
        share: Bytes,
    ) -> Result<()> {
        let begin = |tag: &Arc<Tag>| {
            tag.begin_eviction().ok_or_else(|| Error::RegionOpen(tag.name.to_string()))
        };
        let _evictions = leaving.iter().map(begin).collect::<Result<Vec<_>>>()?;
        let mut admissions = Vec::new();
        for tag in leaving {
            self.table
                .tags
                .update(&tag.name, |managed| admissions.push(managed.admitted_at.take()));
        }
        self.grant();
        let pause: Vec<_> = leaving.iter().map(|tag| &*tag.name).collect();
        let resume: Vec<_> = arriving.iter().map(AsRef::as_ref).collect();
        let shared = self.shared;
        let on_start = || {
            let mut table = shared.table.lock();
            table.tags.set_arriving(&resume, true);
            table.grant().then(|| shared.answered.notify_all());
        };
        let switch = Switch { amount, ..Switch::swap(&pause, &resume) };
        let result = self.unlocked(share, |core| core.switch_and_tell(switch, &on_start).map(drop));
        self.table.tags.set_arriving(&resume, false);
        for (tag, admitted_at) in leaving.iter().zip(admissions) {
            if tag.is_paused() {
                self.table.counts.evictions += 1;
            } else {
                self.table.tags.update(&tag.name, |managed| managed.admitted_at = admitted_at);
                // Next time another tag is tried first.
                if !matches!(result, Err(Error::RoomTaken)) {
                    self.table.tags.touch(&tag.name);
                }
            }
        }
        self.grant();
        result
    }

    /// Claims `share` from the group, and does `work`.
    fn unlocked(
        &mut self,
        share: Bytes,
        work: impl FnOnce(&Arc<Core>) -> Result<()>,
    ) -> Result<()> {
        let (core, budget, record) = (&self.shared.core, self.table.terms.budget, self.record());
        let claim = self.group.as_mut().zip(record);
        let work = || {
            claim.map_or(Ok(()), |(group, record)| group.claim(record, share, budget))?;
            core.prelude().and_then(|()| work(core))
        };
        MutexGuard::unlocked(&mut self.table, || contain_panic(work))
    }

    fn note_setback(&mut self, result: Result<()>) {
        if let Some(error) = result.err().filter(|error| !is_a_race(error)) {
            tracing::warn!("{error}");
            self.setbacks.background = Some(self.now());
        }
    }

    fn grant(&mut self) -> bool {
        let is_any = self.table.grant();
        if is_any {
            self.shared.answered.notify_all();
        }
        is_any
    }

    fn fail(&mut self, tags: &Names, error: Error) {
        self.table.fail(|wanted| wanted == tags, error.during(using(tags)));
        self.shared.answered.notify_all();
    }

    /// Sleeps until there may be something to do.
    fn rest(&mut self) {
        self.refused_since = None;
        if let Some(timeout) = self.tell_group() {
            self.sleep(timeout);
            return;
        }
        // A member that is only queuing has its next round after as many periods as it has peers, so that
        // all rounds together grow as the group does.
        let state = self.state();
        let period = state.idle_time(&self.stance);
        for _ in 0..=if state.has_timers() { 0 } else { state.peers.all.len() } {
            let is_woken = self.sleep(period);
            let Some(group) = &mut self.group else { return };
            if is_woken || !MutexGuard::unlocked(&mut self.table, || group.is_still_behind()) {
                return;
            }
        }
    }

    /// Returns whether the scheduler was woken.
    fn sleep(&mut self, timeout: Duration) -> bool {
        let Shared { clock, watcher, .. } = self.shared;
        MutexGuard::unlocked(&mut self.table, || clock.sleep(watcher, timeout))
    }

    /// Publishes this member's record if it has changed, and then returns how long to rest.
    fn tell_group(&mut self) -> Option<Duration> {
        let (group, record) = self.group.as_ref().zip(self.record())?;
        let was_stale = group.is_stale();
        let is_new = was_stale || record != group.peers.published;
        self.table.obstacles = group.peers.obstacles();
        // While no one waits, a stream of hits is published only once in each short rest.
        self.table.reports_next_use = !is_new || group.peers.is_anyone(|record| record.is_waiting);
        let rest = if was_stale { STEP } else { SHORTEST_REST };
        is_new.then(|| if self.exchange(Some(record)) { Duration::ZERO } else { rest })
    }

    fn record(&self) -> Option<Record> {
        self.group.is_some().then(|| self.state().record(&self.stance))
    }

    /// Publishes `record`, reads the other members', and returns whether any of those has changed. A
    /// failure here cannot break the budget, because a claim would fail too.
    fn exchange(&mut self, record: Option<Record>) -> bool {
        let Some(group) = &mut self.group else { return false };
        let exchange =
            || record.map_or(Ok(()), |record| group.publish(record)).and_then(|()| group.look());
        let has_changed = MutexGuard::unlocked(&mut self.table, exchange);
        has_changed.inspect_err(|error| tracing::warn!("{error}")).unwrap_or(false)
    }
}

/// Whether a tag was leased, entered or removed just after the plan, or another member took the room.
/// The next plan sees that.
fn is_a_race(error: &Error) -> bool {
    use Error::{Leased, RegionOpen, RoomTaken, UnknownTag};
    matches!(error.cause(), Leased(_) | RegionOpen(_) | UnknownTag { .. } | RoomTaken)
}
