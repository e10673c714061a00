//! The thread that serves the waiting requests, and that evicts, spills and prefetches.
#![deny(unsafe_code)]

use std::collections::BTreeSet;
use std::sync::Arc;
use std::thread::ThreadId;
use std::time::{Duration, Instant};

use parking_lot::MutexGuard;

use super::backoff::STEP;
use super::budget::{Sizes, choose};
use super::managed::ManagedTag;
use super::table::LeaseTable;
use super::{Name, Names, Shared, using};
use crate::base::error::{Error, Result, contain_panic};
use crate::heap::Amount;
use crate::runtime::core::Core;
use crate::runtime::tag::Tag;

/// How long a graph capture is waited for. It may be that of the thread that is waiting.
const LONGEST_CAPTURE: Duration = Duration::from_secs(10);

const SHORTEST_REST: Duration = Duration::from_millis(5);

/// The longest that the scheduler sleeps, and how long background work rests after a failure.
const LONGEST_REST: Duration = Duration::from_secs(1);

/// A set of tags that is to be made resident.
#[derive(Clone, Copy, Default)]
struct Demand<'a> {
    tags: &'a [Name],
    /// Leases up to this number are waited for with no draining.
    horizon: u64,
    /// The thread that is blocked until the demand is met. It cannot leave its regions meanwhile.
    thread: Option<ThreadId>,
}

impl Demand<'_> {
    fn is_inside(&self, tag: &Tag) -> bool {
        self.thread.is_some_and(|thread| tag.has_region_of(thread))
    }
}

/// The tags that must leave for a demand to fit.
struct Plan {
    /// Least recently used first.
    leaving: Vec<Arc<Tag>>,
    /// How much of them must go.
    amount: Amount,
    /// No tag that must leave is in use.
    is_ready: bool,
    /// A tag that must leave has an open region or a lease from within the horizon, or a direct
    /// pause has yet to end.
    is_stalled: bool,
    is_enough: bool,
}

struct Scheduler<'a> {
    shared: &'a Shared,
    table: MutexGuard<'a, LeaseTable>,
    /// The tags that were draining in the last round. They stay the first choice for eviction, or
    /// none would ever become idle.
    were_draining: BTreeSet<Name>,
    /// Since when every switch has been refused because of a graph capture.
    refused_since: Option<Instant>,
    background_resumes_at: Instant,
}

pub(super) fn run(shared: &Shared) {
    let mut scheduler = Scheduler {
        shared,
        table: shared.table.lock(),
        were_draining: BTreeSet::new(),
        refused_since: None,
        background_resumes_at: Instant::now(),
    };
    while !scheduler.table.is_closed {
        scheduler.table.tags.refresh();
        // Backups go first, or a queue that never ends would keep them over their budget.
        if !(scheduler.spill() || scheduler.serve() || scheduler.prefetch() || scheduler.evict()) {
            scheduler.refused_since = None;
            scheduler.sleep(scheduler.idle_time());
        }
    }
}

impl Scheduler<'_> {
    /// Serves the first request that can be served, or else drains for the first that is not
    /// stalled. Behind that request, only those whose owners are in its way are looked at.
    fn serve(&mut self) -> bool {
        self.were_draining = std::mem::take(&mut self.table.draining);
        let queue =
            self.table.waiters.iter().map(|(&number, it)| (number, it.tags.clone(), it.owner));
        let (mut seen, mut is_draining) = (BTreeSet::new(), false);
        for (number, tags, owner) in queue.collect::<Vec<_>>() {
            let is_behind = is_draining && !self.table.is_in_the_way(owner);
            if is_behind || self.table.is_any_draining(&tags) || !seen.insert(tags.clone()) {
                continue;
            }
            let newest = self.table.newest();
            let Some(waiter) = self.table.waiters.get_mut(&number) else { continue };
            waiter.backoff.review(newest);
            let demand =
                Demand { tags: &tags, horizon: waiter.backoff.horizon, thread: owner.thread() };
            match self.plan(demand) {
                Ok(plan) if plan.is_ready => self.admit(demand, plan),
                Ok(plan) if plan.is_stalled => continue,
                Ok(plan) => {
                    self.drain(number, demand, &plan.leaving);
                    is_draining = true;
                    continue;
                }
                Err(error) => self.fail(&tags, error),
            }
            return true;
        }
        self.grant()
    }

    /// Drains the tags that must leave, and more of the others the longer that this takes.
    fn drain(&mut self, number: u64, demand: Demand<'_>, leaving: &[Arc<Tag>]) {
        let extra = self.table.waiters.get_mut(&number).map_or(0, |waiter| waiter.backoff.drain());
        let mut names: BTreeSet<_> = leaving.iter().map(|tag| tag.name.clone()).collect();
        let stalls = self.stalls(demand);
        let others =
            self.candidates(demand).filter(|it| !names.contains(&it.tag.name) && !stalls(it));
        let others: Vec<_> = others.take(extra).map(|it| it.tag.name.clone()).collect();
        drop(stalls);
        names.extend(others);
        names.retain(|name| self.table.tags.get(name).is_some_and(ManagedTag::has_room));
        self.table.draining.append(&mut names);
    }

    fn prefetch(&mut self) -> bool {
        if !self.table.waiters.is_empty() || self.table.tags.is_any_leaving() {
            return false;
        }
        let Some(tags) = self.table.prefetches.pop_front() else { return false };
        let demand = Demand { tags: &tags, ..Demand::default() };
        match self.plan(demand) {
            Ok(plan) if plan.is_ready => self.admit(demand, plan),
            _ => tracing::info!("there is no room to prefetch {tags:?}"),
        }
        true
    }

    /// Pauses the tags that have been idle too long, and those that growth has left no room.
    fn evict(&mut self) -> bool {
        if Instant::now() < self.background_resumes_at {
            return false;
        }
        let timeout = self.table.terms.idle_timeout.unwrap_or(Duration::MAX);
        let stale = self.table.tags.resident().take_while(|it| it.last_used().elapsed() >= timeout);
        let mut leaving: Vec<_> =
            stale.filter(|it| can_leave(it)).map(|it| it.tag.clone()).collect();
        leaving.retain(|tag| !is_in_use(tag));
        let mut amount = Amount::All;
        if leaving.is_empty() {
            Plan { leaving, amount, .. } = self.make_room(Demand::default(), &Sizes::default());
            leaving.retain(|tag| !is_in_use(tag));
        }
        !leaving.is_empty() && {
            let paused = self.switch(&leaving, amount, Demand::default());
            self.finish_background_work(paused)
        }
    }

    fn spill(&mut self) -> bool {
        let is_over = |budget| self.table.tags.spillable_total() > budget;
        if !self.table.terms.host_budget.is_some_and(is_over)
            || Instant::now() < self.background_resumes_at
        {
            return false;
        }
        let is_wanted = |tag: &Tag| {
            tag.is_leased() || self.table.waiters.values().any(|it| it.tags.contains(&tag.name))
        };
        let holders = || self.table.tags.spillable().map(|it| &it.tag);
        let coldest = holders().find(|tag| !is_wanted(tag)).or_else(|| holders().next());
        let Some(tag) = coldest.cloned() else { return false };
        let spilled = self.unlocked(|core| core.spill(&tag));
        self.table.counts.spills += usize::from(spilled.is_ok());
        self.finish_background_work(spilled)
    }

    /// Returns true so that the scheduler plans again, because the table may have changed meanwhile.
    fn finish_background_work(&mut self, result: Result<()>) -> bool {
        if let Some(error) = result.err().filter(|error| !is_a_race(error)) {
            tracing::warn!("{error}");
            self.background_resumes_at = Instant::now() + LONGEST_REST;
        }
        true
    }

    /// How long there is certainly nothing to do, unless the scheduler is woken.
    fn idle_time(&self) -> Duration {
        let longest = if self.table.waiters.is_empty() { LONGEST_REST } else { STEP };
        (self.table.terms.idle_timeout.unwrap_or(Duration::MAX) / 4).clamp(SHORTEST_REST, longest)
    }

    fn sleep(&mut self, timeout: Duration) {
        let watcher = &self.shared.watcher;
        MutexGuard::unlocked(&mut self.table, || watcher.wait(timeout));
    }

    fn plan(&self, demand: Demand<'_>) -> Result<Plan> {
        let removed = || Error::InvalidState("it was removed while the request waited".into());
        let tag =
            |name: &Name| self.table.tags.get(name).map(|it| it.tag.clone()).ok_or_else(removed);
        let tags = demand.tags.iter().map(tag).collect::<Result<Vec<_>>>()?;
        let terms = self.table.terms;
        let plan = self.make_room(demand, &Sizes::needed(&tags, terms.devices, terms.budget)?);
        // The room of a tag that another thread is pausing can be neither used nor taken by an
        // eviction, but it is about to be free.
        let managed = &self.table.tags;
        if managed.is_any_leaving() || !plan.is_enough && managed.is_any_shrinking() {
            return Ok(Plan { is_ready: false, is_stalled: true, ..plan });
        }
        if plan.is_enough {
            return Ok(plan);
        }
        let is_own =
            |it: &&ManagedTag| !demand.tags.contains(&it.tag.name) && demand.is_inside(&it.tag);
        if let Some(own) = self.table.tags.resident().find(is_own) {
            return Err(Error::RegionOpen(own.tag.name.to_string()));
        }
        let stays = |it: &&ManagedTag| !demand.tags.contains(&it.tag.name) && !it.is_evictable();
        let holders = self.table.tags.resident().filter(stays).map(|it| it.tag.name.to_string());
        Err(Error::BudgetTaken { budget: terms.budget, holders: holders.collect() })
    }

    fn make_room(&self, demand: Demand<'_>, needed: &Sizes) -> Plan {
        let mut total = self.table.tags.resident_total().clone();
        total += needed;
        for arriving in demand.tags.iter().filter_map(|name| self.table.tags.get(name)) {
            total -= &arriving.resident;
        }
        let budget = self.table.terms.budget;
        let amount = if self.table.terms.is_partial { total.over(budget) } else { Amount::All };
        let (chosen, is_enough) = choose(total, budget, self.candidates(demand), |it| &it.resident);
        Plan {
            is_ready: !chosen.iter().any(|it| is_in_use(&it.tag)),
            is_stalled: chosen.iter().copied().any(self.stalls(demand)),
            leaving: chosen.iter().map(|it| it.tag.clone()).collect(),
            amount,
            is_enough,
        }
    }

    /// The tags that could be evicted, best first: idle before leased before stalling, and within
    /// each of these, those that were draining before the least recently used.
    fn candidates<'a>(&'a self, demand: Demand<'a>) -> impl Iterator<Item = &'a ManagedTag> {
        let (tags, stalls) = (&self.table.tags, self.stalls(demand));
        let others = tags.resident().filter(|it| !self.were_draining.contains(&it.tag.name));
        let all = self.were_draining.iter().filter_map(|name| tags.get(name)).chain(others);
        // A lease may come or go meanwhile, and no tag must be counted twice.
        let mut seen = BTreeSet::new();
        let ranked = (0..3).flat_map(move |rank| all.clone().map(move |managed| (rank, managed)));
        ranked
            .filter(move |&(rank, it)| u8::from(is_in_use(&it.tag)) + u8::from(stalls(it)) <= rank)
            .map(|(_, managed)| managed)
            .filter(move |it| {
                !demand.tags.contains(&it.tag.name)
                    && !demand.is_inside(&it.tag)
                    && can_leave(it)
                    && seen.insert(&it.tag.name)
            })
    }

    /// Tells whether draining a tag is no use to `demand` for now.
    fn stalls(&self, demand: Demand<'_>) -> impl Fn(&ManagedTag) -> bool + use<'_> {
        let leased = self.table.leased_by(demand.horizon);
        move |managed| leased.contains(&*managed.tag.name) || managed.tag.has_regions()
    }

    fn admit(&mut self, demand: Demand<'_>, plan: Plan) {
        let arriving = demand.tags.iter().filter_map(|name| self.table.tags.get(name));
        let paused = arriving.filter(|managed| managed.tag.is_paused()).count();
        let refused_since = self.refused_since.take().unwrap_or_else(Instant::now);
        match self.switch(&plan.leaving, plan.amount, demand) {
            Ok(()) => {
                self.table.counts.resumes += paused;
                for name in demand.tags {
                    self.table.tags.update(name, |it| it.admitted_at = Some(it.tag.stats().pauses));
                    self.table.tags.touch(name);
                }
                self.grant();
            }
            Err(error) if is_a_race(&error) => {}
            Err(error)
                if matches!(error.cause(), Error::Capturing(_))
                    && refused_since.elapsed() < LONGEST_CAPTURE =>
            {
                self.refused_since = Some(refused_since);
                self.sleep(SHORTEST_REST);
            }
            Err(error) => {
                tracing::warn!("{error}");
                self.fail(&demand.tags.into(), error);
            }
        }
    }

    fn switch(&mut self, leaving: &[Arc<Tag>], amount: Amount, demand: Demand<'_>) -> Result<()> {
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
        let result = self.unlocked(|core| {
            core.make_room_and_resume(&pause, amount, &resume, &on_start).map(drop)
        });
        self.table.tags.set_arriving(&resume, false);
        for (tag, admitted_at) in leaving.iter().zip(admissions) {
            if tag.is_paused() {
                self.table.counts.evictions += 1;
            } else {
                self.table.tags.update(&tag.name, |managed| managed.admitted_at = admitted_at);
                // Next time another tag is tried first.
                self.table.tags.touch(&tag.name);
            }
        }
        self.grant();
        result
    }

    fn unlocked(&mut self, work: impl FnOnce(&Core) -> Result<()>) -> Result<()> {
        let core = &*self.shared.core;
        let work = || core.prelude().and_then(|()| work(core));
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

/// Whether a pause would lose nothing and free something.
fn can_leave(managed: &ManagedTag) -> bool {
    managed.is_evictable() && managed.tag.heaps().iter().any(|heap| heap.footprint().can_shrink)
}

/// Whether a tag was leased, entered or removed just after the plan. The next plan sees that.
fn is_a_race(error: &Error) -> bool {
    matches!(error.cause(), Error::Leased(_) | Error::RegionOpen(_) | Error::UnknownTag { .. })
}
