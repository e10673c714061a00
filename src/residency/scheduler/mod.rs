//! The thread that serves the waiting requests, and that evicts, spills and prefetches.
#![deny(unsafe_code)]

mod background;
mod handover;
mod peers;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::MutexGuard;

use super::backoff::STEP;
use super::managed::ManagedTag;
use super::membership::Membership;
use super::planner::{Demand, Obstacle, Plan, Planner};
use super::table::LeaseTable;
use super::{Name, Names, Shared, using};
use crate::base::error::{Error, MISUSE, Result, contain_panic};
use crate::base::units::Bytes;
use crate::heap::Amount;
use crate::runtime::core::Core;
use crate::runtime::tag::Tag;

/// How long a graph capture is waited for. It may be that of the thread that is waiting.
const LONGEST_CAPTURE: Duration = Duration::from_secs(10);

/// How long a full device is waited for in a group. A member's share returns when it dies, but the
/// driver frees its memory a little later.
const LONGEST_CLEAN_UP: Duration = Duration::from_secs(5);

const SHORTEST_REST: Duration = Duration::from_millis(5);

/// The longest that the scheduler sleeps with work left, and how long background work rests after a
/// failure.
const LONGEST_REST: Duration = Duration::from_secs(1);

struct Scheduler<'a> {
    shared: &'a Shared,
    table: MutexGuard<'a, LeaseTable>,
    membership: Option<Membership>,
    /// The tags that were draining in the last round.
    were_draining: BTreeSet<Name>,
    /// Since when every switch has been refused for a reason that passes by itself.
    refused_since: Option<Instant>,
    /// When background work failed, if that was lately.
    failed_at: Option<Instant>,
}

/// Serves until the residency is closed. A panic closes it, so that no request waits for ever.
pub(super) fn run(shared: &Shared, membership: Option<Membership>) {
    let served = contain_panic(|| {
        serve_until_closed(shared, membership);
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

fn serve_until_closed(shared: &Shared, membership: Option<Membership>) {
    let (were_draining, refused_since, failed_at) = Default::default();
    let table = shared.table.lock();
    let mut it = Scheduler { shared, table, membership, were_draining, refused_since, failed_at };
    while !it.table.is_closed {
        it.exchange(None);
        it.table.tags.refresh();
        it.failed_at.take_if(|time| time.elapsed() >= LONGEST_REST);
        if let Some(membership) = &mut it.membership {
            membership.failures.retain(|_, (_, time)| time.elapsed() < LONGEST_REST);
        }
        // Backups go first, or a queue that never ends would keep them over their budget.
        if !(it.spill() || it.give_way() || it.serve() || it.prefetch() || it.evict()) {
            it.refused_since = None;
            it.rest();
        }
    }
}

impl Scheduler<'_> {
    /// Serves the first request that can be served, or else drains for the first that is not
    /// stalled. Behind that request, only those whose owners are in its way are looked at.
    fn serve(&mut self) -> bool {
        self.begin_round();
        let queue =
            self.table.waiters.iter().map(|(&number, it)| (number, it.tags.clone(), it.owner));
        let (mut seen, mut is_draining) = (BTreeSet::new(), false);
        for (number, tags, owner) in queue.collect::<Vec<_>>() {
            let since = self.table.waiters[&number].since;
            let is_later = self.membership.as_ref().is_some_and(|it| it.is_anyone_ahead_of(since));
            if (is_draining || is_later) && !self.table.is_in_the_way(owner) {
                self.stand_in_line(since);
                continue;
            }
            self.membership.iter_mut().for_each(|it| it.has_planned = true);
            if self.table.is_any_draining(&tags) || !seen.insert(tags.clone()) {
                continue;
            }
            let newest = self.table.newest();
            let Some(waiter) = self.table.waiters.get_mut(&number) else { continue };
            waiter.backoff.review(newest);
            let horizon = Some(waiter.backoff.horizon);
            let demand =
                Demand { tags: &tags, horizon, since: Some(since), thread: owner.thread() };
            match self.planner().plan(demand) {
                Ok(plan) if plan.obstacle == Obstacle::Stall => continue,
                Ok(plan) if plan.obstacle > Obstacle::None || !plan.foreign.is_empty() => {
                    self.stand_in_line(since);
                    self.drain(number, demand, plan);
                    // Two requests that both preloaded could evict each other's parts for ever.
                    let is_first = !(std::mem::replace(&mut is_draining, true) || is_later);
                    if !(is_first && self.preload(&tags)) {
                        continue;
                    }
                }
                Ok(plan) => {
                    self.stand_in_line(since);
                    self.admit(demand, plan);
                }
                Err(error) => self.fail(&tags, error),
            }
            return true;
        }
        self.grant()
    }

    /// Ends this process's draining, and begins what the other members ask for.
    fn begin_round(&mut self) {
        self.were_draining = std::mem::take(&mut self.table.draining);
        if let Some(membership) = &mut self.membership {
            (membership.first_in_line, membership.wanted, membership.has_planned) =
                Default::default();
            let names = membership.group.wanted_here().map(|wanted| wanted.tag.clone()).collect();
            self.drain_here(names);
        }
    }

    /// Drains the tags that must leave, and more of the others the longer that this takes. Once all
    /// that must leave are idle, it has the other members evict theirs.
    fn drain(&mut self, number: u64, demand: Demand<'_>, mut plan: Plan) {
        if plan.obstacle == Obstacle::Switch {
            self.drain_here(self.were_draining.clone());
            return self.ask_again();
        }
        let mut names: BTreeSet<_> = plan.leaving.iter().map(|tag| tag.name.clone()).collect();
        if plan.obstacle == Obstacle::Leases {
            let extra = self.table.waiters.get_mut(&number).map_or(0, |it| it.backoff.drain());
            plan.foreign.iter_mut().for_each(|wanted| wanted.down_to = None);
            let candidates = self.planner().candidates(demand);
            let others = candidates.filter(|it| it.obstacle < Obstacle::Stall).filter(|it| {
                it.wanted(None).map_or(!names.contains(it.name), |it| !plan.foreign.contains(&it))
            });
            for (name, wanted) in
                others.take(extra).map(|it| (it.name.clone(), it.wanted(None))).collect::<Vec<_>>()
            {
                match wanted {
                    Some(wanted) => plan.foreign.push(wanted),
                    None => _ = names.insert(name),
                }
            }
        }
        self.drain_here(names);
        self.ask(plan.foreign);
    }

    fn drain_here(&mut self, mut names: BTreeSet<Name>) {
        names.retain(|name| self.table.tags.get(name).is_some_and(ManagedTag::has_room));
        self.table.draining.append(&mut names);
    }

    /// Sleeps until there may be something to do.
    fn rest(&mut self) {
        match self.tell_group() {
            Some(timeout) => _ = self.sleep(timeout),
            None => self.wait_in_line(self.idle_time()),
        }
    }

    /// How long there is certainly nothing to do, unless the scheduler is woken.
    fn idle_time(&self) -> Duration {
        let (table, membership) = (&*self.table, self.membership.as_ref());
        let taken = membership.map_or(Bytes::ZERO, |it| it.group.taken());
        let is_over = table.tags.resident_total().largest() + taken > table.terms.budget;
        let has_failed =
            self.failed_at.is_some() || membership.is_some_and(|it| !it.failures.is_empty());
        let is_asking = membership.is_some_and(|it| !it.wanted.is_empty());
        let longest = if is_asking || table.has_requests() {
            STEP
        } else if is_over || has_failed || table.terms.idle_timeout.is_some() {
            LONGEST_REST
        } else {
            Duration::MAX
        };
        table.terms.idle_timeout.map_or(longest, |it| (it / 4).clamp(SHORTEST_REST, longest))
    }

    /// Returns whether the scheduler was woken.
    fn sleep(&mut self, timeout: Duration) -> bool {
        let watcher = &self.shared.watcher;
        MutexGuard::unlocked(&mut self.table, || watcher.wait(timeout))
    }

    fn planner(&self) -> Planner<'_> {
        let (were_draining, membership) = (&self.were_draining, self.membership.as_ref());
        Planner { table: &self.table, were_draining, membership }
    }

    /// Returns false if the demand is to be planned again.
    fn admit(&mut self, demand: Demand<'_>, plan: Plan) -> bool {
        let arriving = demand.tags.iter().filter_map(|name| self.table.tags.get(name));
        let paused = arriving.filter(|managed| managed.tag.is_paused()).count();
        let refused_since = self.refused_since.take();
        match self.switch(&plan.leaving, plan.amount, demand, plan.share) {
            Ok(()) => {
                self.table.counts.resumes += paused;
                for name in demand.tags {
                    self.table.tags.update(name, |it| it.admitted_at = Some(it.tag.stats().pauses));
                    self.table.tags.touch(name);
                }
                self.grant();
            }
            Err(error) if is_a_race(&error) || self.outwaits(&error, refused_since) => {
                return false;
            }
            Err(error) => {
                if demand.since.is_some() {
                    tracing::warn!("{error}");
                } else {
                    tracing::warn!(target: MISUSE, "a prefetch has failed: {error}");
                }
                self.fail(&demand.tags.into(), error);
            }
        }
        true
    }

    /// Sleeps a little if `error` should pass by itself, and returns whether to try again.
    fn outwaits(&mut self, error: &Error, refused_since: Option<Instant>) -> bool {
        let since = refused_since.unwrap_or_else(Instant::now);
        let patience = match error.cause() {
            Error::Capturing(_) => LONGEST_CAPTURE,
            Error::OutOfMemory { .. } if self.membership.is_some() => LONGEST_CLEAN_UP,
            _ => Duration::ZERO,
        };
        since.elapsed() < patience && {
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
        demand: Demand<'_>,
        share: Bytes,
    ) -> Result<()> {
        let begin = |tag: &Arc<Tag>| {
            tag.begin_eviction().ok_or_else(|| Error::RegionOpen(tag.name.to_string()))
        };
        let _evictions = leaving.iter().map(begin).collect::<Result<Vec<_>>>()?;
        let mut admissions = Vec::new();
        for tag in leaving {
            self.table.tags.update(&tag.name, |it| admissions.push(it.admitted_at.take()));
        }
        self.grant();
        let pause: Vec<_> = leaving.iter().map(|tag| &*tag.name).collect();
        let resume: Vec<_> = demand.tags.iter().map(AsRef::as_ref).collect();
        let shared = self.shared;
        let on_start = || {
            let mut table = shared.table.lock();
            table.tags.set_arriving(&resume, true);
            table.grant().then(|| shared.answered.notify_all());
        };
        let result = self.unlocked(share, |core| {
            core.make_room_and_resume(&pause, amount, &resume, &on_start).map(drop)
        });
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
        let claim = self.membership.as_mut().zip(record);
        let work = || {
            claim.map_or(Ok(()), |(membership, record)| membership.claim(record, share, budget))?;
            core.prelude().and_then(|()| work(core))
        };
        MutexGuard::unlocked(&mut self.table, || contain_panic(work))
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
}

fn is_in_use(tag: &Tag) -> bool {
    tag.is_leased() || tag.has_regions()
}

/// Whether a tag was leased, entered or removed just after the plan, or another member took the room.
/// The next plan sees that.
fn is_a_race(error: &Error) -> bool {
    use Error::{Leased, RegionOpen, RoomTaken, UnknownTag};
    matches!(error.cause(), Leased(_) | RegionOpen(_) | UnknownTag { .. } | RoomTaken)
}
