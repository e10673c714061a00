//! Keeping the tags that are in use resident, within a budget.
//!
//! A caller that finds its tags resident takes a lease and goes on. Any other request joins a queue,
//! which the scheduler's thread serves in order. That thread does all the switching, so a caller can
//! stop waiting at any moment.

mod backoff;
mod budget;
mod decide;
mod managed;
mod pass;
mod planner;
mod scheduler;
#[cfg(test)]
mod simulation;
mod state;
mod table;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::thread::{self, JoinHandle, ThreadId};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use smallvec::SmallVec;

use self::budget::Sizes;
pub use self::pass::PassLease;
use self::table::{LeaseTable, Status};
use crate::base::clock::{Clock, SystemClock};
use crate::base::error::{Error, Result};
use crate::base::system::parallel;
use crate::base::units::Bytes;
use crate::base::watch::{Completion, Watcher};
use crate::driver::Devices;
use crate::group::Group;
use crate::runtime::core::Core;
use crate::runtime::tag::Tag;

type Name = Arc<str>;
type Names = SmallVec<[Name; 1]>;

/// Who asks for a lease. An owner that holds a lease is let ahead of those who wait for that lease.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owner {
    /// A thread, which does nothing else while it waits.
    Thread(ThreadId),
    /// One of an event loop's tasks, by any number that tells it from the others.
    Task(u64),
}

impl Owner {
    /// The calling thread.
    pub fn this_thread() -> Self {
        Self::Thread(thread::current().id())
    }

    fn thread(self) -> Option<ThreadId> {
        match self {
            Self::Thread(thread) => Some(thread),
            Self::Task(_) => None,
        }
    }
}

/// How far a tag must have come back before a request for it is granted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Readiness {
    /// All its data is usable.
    Resident,
    /// It has its room, and its resume has begun. The holder waits for each part before using it.
    Arriving,
    /// The same, for a forward pass. If its tags have a lease of another kind, it is granted at once,
    /// because the holder of that lease may be waiting for the pass.
    Pass,
}

/// What a [`Residency`] keeps to.
#[derive(Clone, Copy, Debug)]
pub struct Terms {
    /// The most physical memory that its tags may have, on each device.
    pub budget: Bytes,
    /// Where the budget applies.
    pub devices: Devices,
    /// A tag that has had no lease for this long is paused.
    pub idle_timeout: Option<Duration>,
    /// Beyond this much RAM, the coldest backups move to disk.
    pub host_budget: Option<Bytes>,
    /// A request evicts only as much as it needs, rather than whole tags.
    pub is_partial: bool,
}

/// What a [`Residency`] holds and has done.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Occupancy {
    /// The physical memory of its tags, on the fullest device.
    pub resident: Bytes,
    /// Leases that are held.
    pub leases: usize,
    /// Leases that are waited for.
    pub waiting: usize,
    /// Requests whose tag was ready.
    pub hits: usize,
    /// Requests that had to wait.
    pub misses: usize,
    /// Tags resumed.
    pub resumes: usize,
    /// Tags paused.
    pub evictions: usize,
    /// Times that a tag's backups left RAM.
    pub spills: usize,
}

struct Shared {
    core: Arc<Core>,
    /// The name and the device of its group.
    group: Option<(String, String)>,
    table: Mutex<LeaseTable>,
    clock: Arc<dyn Clock>,
    /// Wakes the scheduler.
    watcher: Arc<Watcher>,
    /// Signalled when a wait may be over.
    answered: Condvar,
}

/// Decides which of the tags that it has been told of are resident.
pub struct Residency {
    shared: Arc<Shared>,
    scheduler: Mutex<Option<JoinHandle<()>>>,
}

impl Residency {
    /// Starts the scheduler's thread.
    pub fn new(core: Arc<Core>, terms: Terms) -> Result<Self> {
        Self::start(core, terms, Arc::default(), Arc::new(SystemClock), None)
    }

    /// A residency that shares its budget with all of this user's that have the same `name` and device.
    pub fn shared(core: Arc<Core>, terms: Terms, name: &str) -> Result<Self> {
        let Devices::One(device) = terms.devices else {
            return Err(Error::InvalidArgument("a shared residency has one device".into()));
        };
        let (identity, watcher) =
            (core.device(device)?.backend.identity()?, Arc::<Watcher>::default());
        let group = Group::join(name, identity, terms.budget, watcher.clone())?;
        Self::start(core, terms, watcher, Arc::new(SystemClock), Some(group))
    }

    fn start(
        core: Arc<Core>,
        terms: Terms,
        watcher: Arc<Watcher>,
        clock: Arc<dyn Clock>,
        group: Option<Group>,
    ) -> Result<Self> {
        let table = Mutex::new(LeaseTable::new(terms, watcher.clone(), clock.clone()));
        let key = group.as_ref().and_then(|group| group.key.clone());
        let shared =
            Arc::new(Shared { core, group: key, table, clock, watcher, answered: Condvar::new() });
        let own = shared.clone();
        let scheduler = parallel::named().spawn(move || scheduler::run(&own, group));
        let scheduler = scheduler.map_err(Error::system("pthread_create"))?;
        Ok(Self { shared, scheduler: Mutex::new(Some(scheduler)) })
    }

    /// Manages `tag`, as a request does. A tag with no backup is evicted only if `may_discard`.
    pub fn add(&self, tag: &str, may_discard: bool) -> Result<()> {
        self.shared.manage(&[tag], |table, _| {
            table.tags.update(tag, |managed| managed.may_discard = may_discard);
        })
    }

    /// Stops managing `tag`, which stays as it is. Its leases stay good, and waits for it fail.
    pub fn remove(&self, tag: &str) -> Result<()> {
        let mut table = self.shared.table.lock();
        if table.tags.get(tag).is_none() {
            // A tag that this residency has never heard of is not managed either.
            let unknown = |_| Error::unknown_tag(tag, table.tags.names());
            return self.shared.core.find(&[tag]).map(drop).map_err(unknown);
        }
        table.tags.remove(tag);
        let error = Error::InvalidState("it was removed while the request waited".into());
        table.fail(|wanted| wanted.iter().any(|name| &**name == tag), error.during(using(&[tag])));
        self.shared.wake_everyone();
        Ok(())
    }

    /// Asks for one lease on all of `tags`, without waiting for it.
    pub fn request(&self, tags: &[&str], owner: Owner, readiness: Readiness) -> Result<Lease> {
        self.shared.request(tags, owner, readiness)
    }

    /// Resumes `tags` once no one is waiting, if evicting idle tags makes room for them.
    pub fn prefetch(&self, tags: &[&str]) -> Result<()> {
        self.shared.manage(tags, LeaseTable::prefetch)
    }

    /// What the residency holds and has done.
    pub fn occupancy(&self) -> Occupancy {
        self.shared.table.lock().occupancy()
    }

    /// Waits for the switch under way and fails all waits, as dropping does. Tags stay as they are,
    /// and leases stay good.
    pub fn close(&self) {
        self.shared.table.lock().close();
        self.shared.wake_everyone();
        let _ = self.scheduler.lock().take().map(JoinHandle::join);
    }
}

impl Shared {
    fn wake_everyone(&self) {
        self.watcher.wake();
        self.answered.notify_all();
    }

    fn request(
        self: &Arc<Self>,
        tags: &[&str],
        owner: Owner,
        readiness: Readiness,
    ) -> Result<Lease> {
        let hit = self.table.lock().try_hit(tags, owner, readiness);
        let enqueue = || {
            if readiness == Readiness::Pass {
                self.require_fit_with_leases(tags, owner)?;
            }
            self.manage(tags, |table, names| table.enqueue(names, owner, readiness))
        };
        Ok(Lease { number: hit.map_or_else(enqueue, Ok)?, shared: self.clone() })
    }

    /// Fails if `tags` cannot fit beside what `owner` has leased. A pass has no timeout, and the leases of
    /// its own thread would never end.
    fn require_fit_with_leases(&self, tags: &[&str], owner: Owner) -> Result<()> {
        let table = self.table.lock();
        let (own, terms) = (table.leased_to(owner), table.terms);
        drop(table);
        if own.is_empty() {
            return Ok(());
        }
        let all: Vec<_> = own.iter().map(AsRef::as_ref).chain(tags.iter().copied()).collect();
        self.require_fit(&self.core.find(&all)?, terms).map_err(|error| error.during(using(&all)))
    }

    /// Fails if `tags` are too large together, even without the memory that they have cached.
    fn require_fit(&self, tags: &[Arc<Tag>], Terms { devices, budget, .. }: Terms) -> Result<()> {
        let fit = || Sizes::needed(tags, devices, budget).map(drop);
        let Err(error) = fit() else { return Ok(()) };
        // Trimming waits for the device, and is of no use to a tag whose tensors are too large.
        let live: Bytes = tags.iter().map(|tag| tag.stats().usage.live).sum();
        let heaps = tags.iter().flat_map(|tag| tag.heaps());
        if live > budget && heaps.map(|heap| heap.device.id).collect::<BTreeSet<_>>().len() == 1 {
            return Err(error);
        }
        let _ = self.core.prelude().and_then(|()| tags.iter().try_for_each(|tag| tag.trim()));
        fit()
    }

    /// Checks that the tags could ever be resident together, manages them, and then calls `write`.
    fn manage<T>(
        self: &Arc<Self>,
        names: &[&str],
        write: impl FnOnce(&mut LeaseTable, Names) -> T,
    ) -> Result<T> {
        let (tags, terms) = (self.core.find(names)?, self.table.lock().terms);
        // The scheduler evicts a tag that would come back small enough.
        if let Err(error) = self.require_fit(&tags, terms)
            && Sizes::to_compact(&tags, terms, |tag| !tag.is_perishable()).is_none()
        {
            return Err(error.during(using(names)));
        }

        // A tag that two members of a group managed would count twice.
        let is_peer = |other: &Arc<Self>| !Arc::ptr_eq(other, self) && other.group == self.group;
        let mut takeovers = Vec::new();
        for tag in tags.iter().filter(|_| self.group.is_some()) {
            if let Some(peer) = pass::manager_of(tag).filter(is_peer) {
                takeovers.push(peer.table.lock().cede(&tag.name, self.watcher.clone()));
            }
        }
        let mut table = self.table.lock();
        if table.is_closed {
            return Err(closed());
        }
        table.takeovers.append(&mut takeovers);
        for tag in &tags {
            table.tags.add(tag);
            *tag.manager.lock() = Some(Arc::<Self>::downgrade(self));
        }
        self.watcher.wake();
        Ok(write(&mut table, tags.iter().map(|tag| tag.name.clone()).collect()))
    }
}

impl Drop for Residency {
    fn drop(&mut self) {
        self.close();
    }
}

/// A place in the queue, and then a promise that the tags stay resident. Dropping it ends either.
pub struct Lease {
    shared: Arc<Shared>,
    number: u64,
}

impl Lease {
    /// Whether the tags became usable within `timeout`. If not, the place in the queue is kept.
    pub fn wait(&self, timeout: Duration) -> Result<bool> {
        let mut table = self.shared.table.lock();
        let mut deadline = None;
        loop {
            match table.status(self.number) {
                Status::Held => return Ok(true),
                Status::Failed(error) => return Err(Error::Shared(error)),
                Status::Released => {
                    return Err(Error::InvalidState("the lease has been released".into()));
                }
                Status::Waiting => {}
            }
            match *deadline.get_or_insert_with(|| Instant::now().checked_add(timeout)) {
                Some(deadline) if Instant::now() >= deadline => return Ok(false),
                Some(deadline) => _ = self.shared.answered.wait_until(&mut table, deadline),
                None => self.shared.answered.wait(&mut table),
            }
        }
    }

    /// What may be holding the request up, for the message of a timeout.
    pub fn obstacles(&self) -> String {
        let local = "other leases or open regions may be holding its room";
        match self.shared.table.lock().obstacles.as_slice() {
            [] => local.into(),
            members => format!("{local}, and in its group {}", members.join(", and ")),
        }
    }

    /// Drops `completion` once [`Self::wait`] would return at once.
    pub fn notify(&self, completion: Completion) {
        self.shared.table.lock().notify(self.number, completion);
    }

    /// Ends the lease now. GPU work that is queued already still finishes before any pause.
    pub fn release(&self) {
        if self.shared.table.lock().release(self.number) {
            self.shared.wake_everyone();
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.release();
    }
}

fn using(tags: &[impl AsRef<str>]) -> String {
    let quoted: Vec<_> = tags.iter().map(|tag| format!("{:?}", tag.as_ref())).collect();
    format!("use tag{} {}", if tags.len() == 1 { "" } else { "s" }, quoted.join(", "))
}

fn closed() -> Error {
    Error::InvalidState("the residency has been closed".into())
}
