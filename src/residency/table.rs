//! Who holds a lease, and who is waiting for one.
#![deny(unsafe_code)]

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::{Arc, Weak};
use std::time::Instant;

use smallvec::SmallVec;

use super::backoff::DrainBackoff;
use super::managed::ManagedTags;
use super::{Name, Names, Occupancy, Owner, Readiness, Terms, closed};
use crate::base::clock::Clock;
use crate::base::error::Error;
use crate::base::watch::{Completion, Watcher};
use crate::runtime::tag::{Leased, Tag};

/// A request that has not been granted.
pub(super) struct Waiter {
    pub tags: Names,
    pub owner: Owner,
    pub since: Instant,
    readiness: Readiness,
    pub backoff: DrainBackoff,
    completions: Vec<Completion>,
}

struct Holder {
    tags: Names,
    owner: Owner,
    since: Instant,
    _leases: SmallVec<[Leased; 1]>,
    /// The lease was granted while one of its tags was draining.
    is_reentrant: bool,
    is_pass: bool,
}

/// What has become of a request.
pub(super) enum Status {
    Waiting,
    Held,
    Failed(Arc<Error>),
    Released,
}

/// Lasts from when a member cedes a tag until it has published a record that does not count it.
/// Its end wakes the member that has taken the tag over.
pub(super) struct Takeover(Arc<Watcher>);

impl Drop for Takeover {
    fn drop(&mut self) {
        self.0.wake();
    }
}

/// Requests are numbered in the order in which they were made.
pub(super) struct LeaseTable {
    pub terms: Terms,
    pub is_closed: bool,
    pub tags: ManagedTags,
    /// The tags whose room is wanted. They take leases only from owners that
    /// [are in the way](Self::is_in_the_way).
    pub draining: BTreeSet<Name>,
    /// The takeovers of this member's tags that its record does not show yet.
    pub unpublished: Vec<Arc<Takeover>>,
    /// This member's takeovers that had not ended before its last look. Their tags may count twice.
    pub takeovers: Vec<Weak<Takeover>>,
    /// Oldest first.
    pub prefetches: VecDeque<Names>,
    /// Only the counts of events are kept here.
    pub counts: Occupancy,
    /// The scheduler is to be woken when a lease begins or ends, so that it can tell its group.
    pub reports_next_use: bool,
    /// The other members of the group that may be holding requests up.
    pub obstacles: Vec<String>,
    watcher: Arc<Watcher>,
    pub waiters: BTreeMap<u64, Waiter>,
    holders: BTreeMap<u64, Holder>,
    failures: BTreeMap<u64, Arc<Error>>,
    newest: u64,
}

impl LeaseTable {
    pub fn new(terms: Terms, watcher: Arc<Watcher>, clock: Arc<dyn Clock>) -> Self {
        let (draining, prefetches, counts, waiters, holders, failures) = Default::default();
        let tags = ManagedTags::new(terms.devices, watcher.clone(), clock);
        Self {
            terms,
            is_closed: false,
            tags,
            draining,
            unpublished: Vec::new(),
            takeovers: Vec::new(),
            prefetches,
            counts,
            reports_next_use: false,
            obstacles: Vec::new(),
            watcher,
            waiters,
            holders,
            failures,
            newest: 0,
        }
    }

    /// The number of a new lease, if all of `tags` take one now.
    pub fn try_hit(&mut self, tags: &[&str], owner: Owner, readiness: Readiness) -> Option<u64> {
        let holder = self.lease(tags, owner, readiness)?;
        self.counts.hits += usize::from(!self.is_inside_a_lease(tags, readiness));
        self.newest += 1;
        self.holders.insert(self.newest, holder);
        self.report_use();
        Some(self.newest)
    }

    pub fn enqueue(&mut self, tags: Names, owner: Owner, readiness: Readiness) -> u64 {
        let (since, completions) = (self.tags.clock.now(), Vec::new());
        let backoff = DrainBackoff::new(self.newest, since);
        self.counts.misses += 1;
        self.newest += 1;
        self.waiters
            .insert(self.newest, Waiter { tags, owner, since, readiness, backoff, completions });
        self.newest
    }

    pub fn prefetch(&mut self, tags: Names) {
        tags.iter().for_each(|name| self.tags.touch(name));
        if !self.prefetches.contains(&tags) {
            self.prefetches.push_back(tags);
        }
    }

    pub fn status(&self, number: u64) -> Status {
        if self.holders.contains_key(&number) {
            Status::Held
        } else if self.waiters.contains_key(&number) {
            Status::Waiting
        } else {
            self.failures.get(&number).cloned().map_or(Status::Released, Status::Failed)
        }
    }

    /// Drops `completion` when the request is no longer waiting.
    pub fn notify(&mut self, number: u64, completion: Completion) {
        self.waiters.entry(number).and_modify(|waiter| waiter.completions.push(completion));
    }

    /// Returns whether the release may have helped or ended a wait.
    pub fn release(&mut self, number: u64) -> bool {
        let is_anyone_waiting = !self.waiters.is_empty();
        if let Some(holder) = self.holders.remove(&number) {
            holder.tags.iter().for_each(|name| self.tags.touch(name));
        } else if self.waiters.remove(&number).is_none() {
            self.failures.remove(&number);
        }
        self.report_use();
        is_anyone_waiting
    }

    /// Each tag of each lease, with the time at which the lease began.
    pub fn leases(&self) -> impl Iterator<Item = (&Name, Instant)> {
        self.holders.values().flat_map(|holder| holder.tags.iter().map(|name| (name, holder.since)))
    }

    /// No request has a higher number.
    pub fn newest(&self) -> u64 {
        self.newest
    }

    /// The tags that have a lease whose number is at most `horizon`.
    pub fn leased_by(&self, horizon: u64) -> BTreeSet<&str> {
        self.holders
            .range(..=horizon)
            .flat_map(|(_, holder)| &holder.tags)
            .map(AsRef::as_ref)
            .collect()
    }

    /// The managed tags on which `owner` holds a lease.
    pub fn leased_to(&self, owner: Owner) -> Vec<Name> {
        let own = self
            .holders
            .values()
            .filter(|holder| holder.owner == owner)
            .flat_map(|holder| &holder.tags);
        own.filter(|name| self.tags.get(name).is_some()).cloned().collect()
    }

    /// Whether `owner` holds a lease on one of the `draining` tags, so that making it wait helps no one.
    /// Reentrant leases do not count, or one could follow another for ever.
    pub fn is_in_the_way(&self, owner: Owner, draining: &BTreeSet<Name>) -> bool {
        let mut own =
            self.holders.values().filter(|holder| holder.owner == owner && !holder.is_reentrant);
        own.any(|holder| holder.tags.iter().any(|name| draining.contains(name)))
    }

    /// Whether any request or prefetch is waiting.
    pub fn has_requests(&self) -> bool {
        !(self.waiters.is_empty() && self.prefetches.is_empty())
    }

    pub fn is_waited_for(&self, tag: &Tag) -> bool {
        is_waited_for(&self.waiters, &tag.name)
    }

    /// Leaves `tag` to the member that `taker` wakes.
    pub fn cede(&mut self, tag: &Name, taker: Arc<Watcher>) -> Weak<Takeover> {
        let takeover = Arc::new(Takeover(taker));
        self.tags.cede(tag);
        self.unpublished.extend((!self.is_closed).then(|| takeover.clone()));
        self.watcher.wake();
        Arc::downgrade(&takeover)
    }

    /// Stops managing the ceded tags that no request waits for. Their leases stay good.
    pub fn remove_ceded(&mut self) {
        self.tags.remove_ceded(|name| is_waited_for(&self.waiters, name));
    }

    /// Gives a lease to every waiter whose tags take one, and says whether any waiter got one.
    pub fn grant(&mut self) -> bool {
        let lease = |(&number, waiter): (_, &Waiter)| {
            Some((number, self.lease(&waiter.tags, waiter.owner, waiter.readiness)?))
        };
        let granted: Vec<_> = self.waiters.iter().filter_map(lease).collect();
        let is_any = !granted.is_empty();
        for (number, holder) in granted {
            self.holders.insert(number, holder);
            self.waiters.remove(&number);
        }
        is_any
    }

    /// Ends the waits for the sets of tags that are `chosen`.
    pub fn fail(&mut self, chosen: impl Fn(&Names) -> bool, error: Error) {
        let error = Arc::new(error);
        self.waiters.retain(|&number, waiter| {
            let fails = chosen(&waiter.tags);
            self.failures.extend(fails.then(|| (number, error.clone())));
            !fails
        });
    }

    pub fn close(&mut self) {
        self.is_closed = true;
        self.unpublished.clear();
        self.fail(|_| true, closed());
    }

    pub fn occupancy(&mut self) -> Occupancy {
        self.tags.refresh();
        Occupancy {
            resident: self.tags.resident_total().largest(),
            leases: self.holders.len(),
            waiting: self.waiters.len(),
            ..self.counts
        }
    }

    /// Whether the request is a pass over tags that all have a lease of another kind.
    fn is_inside_a_lease(&self, tags: &[impl AsRef<str>], readiness: Readiness) -> bool {
        let leased = || {
            self.holders.values().filter(|holder| !holder.is_pass).flat_map(|holder| &holder.tags)
        };
        readiness == Readiness::Pass
            && tags.iter().all(|name| leased().any(|other| &**other == name.as_ref()))
    }

    fn report_use(&mut self) {
        if std::mem::take(&mut self.reports_next_use) {
            self.watcher.wake();
        }
    }

    /// Leases all of `tags`, or none.
    fn lease(
        &self,
        tags: &[impl AsRef<str>],
        owner: Owner,
        readiness: Readiness,
    ) -> Option<Holder> {
        let is_reentrant = tags.iter().any(|name| self.draining.contains(name.as_ref()));
        let is_inside = self.is_inside_a_lease(tags, readiness);
        if self.is_closed
            || (is_reentrant && !is_inside && !self.is_in_the_way(owner, &self.draining))
        {
            return None;
        }
        let (mut names, mut leases) = (Names::new(), SmallVec::new());
        for name in tags {
            let managed = self.tags.get(name.as_ref())?;
            let is_early = is_inside || readiness != Readiness::Resident && managed.is_arriving;
            let lease =
                (is_early || managed.admitted_at.is_some()).then(|| managed.tag.lease())??;
            // Only with the lease in hand is the tag sure not to be paused.
            leases.push(
                Some(lease)
                    .filter(|_| is_early || managed.has_room() && !managed.tag.is_paused())?,
            );
            names.push(managed.tag.name.clone());
        }
        let (since, is_pass) = (self.tags.clock.now(), readiness == Readiness::Pass);
        Some(Holder { tags: names, owner, since, _leases: leases, is_reentrant, is_pass })
    }
}

fn is_waited_for(waiters: &BTreeMap<u64, Waiter>, tag: &Name) -> bool {
    waiters.values().any(|waiter| waiter.tags.contains(tag))
}
