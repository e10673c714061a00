//! All that a scheduler's decisions depend on, and what it tells its group of that.
#![deny(unsafe_code)]

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use super::Name;
use super::backoff::STEP;
use super::budget::Sizes;
use super::table::LeaseTable;
use crate::base::units::Bytes;
use crate::driver::{DeviceId, Devices};
use crate::group::{Peers, Record, Stamp, TagRecord, Wanted};

pub(super) const SHORTEST_REST: Duration = Duration::from_millis(5);

/// The longest that the scheduler sleeps with work left, and how long work rests after a failure.
const LONGEST_REST: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub(super) struct State<'a> {
    pub table: &'a LeaseTable,
    pub peers: &'a Peers,
    pub setbacks: &'a Setbacks,
    pub now: Instant,
}

/// Where a member stands in its group's queue, and what it asks of the others.
#[derive(Default)]
pub(super) struct Stance {
    pub first_in_line: Option<Instant>,
    pub wanted: Vec<Wanted>,
    /// Whether any request has been planned, rather than left behind another member's.
    pub has_planned: bool,
}

/// The work that has failed lately, and is not to be tried again yet.
#[derive(Default)]
pub(super) struct Setbacks {
    /// When work that no request waits for has failed.
    pub background: Option<Instant>,
    /// The tags whose eviction for another member has failed, with the error and its time.
    pub evictions: BTreeMap<Name, (String, Instant)>,
}

impl Setbacks {
    pub fn expire(&mut self, now: Instant) {
        self.background.take_if(|time| now - *time >= LONGEST_REST);
        self.evictions.retain(|_, (_, time)| now - *time < LONGEST_REST);
    }

    fn is_empty(&self) -> bool {
        self.background.is_none() && self.evictions.is_empty()
    }
}

impl State<'_> {
    /// The device whose budget a group would share.
    pub fn device(self) -> DeviceId {
        match self.table.terms.devices {
            Devices::One(device) => device,
            Devices::EveryCuda => DeviceId::Cuda(0),
        }
    }

    pub fn on_device(self, len: Bytes) -> Sizes {
        Sizes::on(self.device(), len)
    }

    /// Whether the scheduler has work that falls due by itself.
    pub fn has_timers(self) -> bool {
        self.table.terms.idle_timeout.is_some() || !self.setbacks.is_empty()
    }

    /// How long there is certainly nothing to do, unless the scheduler is woken.
    pub fn idle_time(self, stance: &Stance) -> Duration {
        let longest = if !stance.wanted.is_empty() || self.table.has_requests() {
            STEP
        } else if self.is_over(self.table.tags.resident_total().largest()) || self.has_timers() {
            LONGEST_REST
        } else {
            Duration::MAX
        };
        let timeout = self.table.terms.idle_timeout;
        timeout.map_or(longest, |timeout| (timeout / 4).clamp(SHORTEST_REST, longest))
    }

    pub fn record(self, stance: &Stance) -> Record {
        let Self { table, peers, .. } = self;
        // A direct pause may keep memory that it no longer counts.
        let kept = if table.tags.is_any_leaving() { peers.published.share } else { Bytes::ZERO };
        let share = table.tags.resident_total().largest().max(kept);
        let queuing_since =
            stance.first_in_line.filter(|_| !(stance.has_planned || self.is_over(share)));
        Record {
            share,
            is_switching: false,
            first_in_line: stance.first_in_line.map(Stamp::from),
            tags: self.tag_records(),
            wanted: stance.wanted.clone(),
            is_waiting: table.has_requests() || self.is_over(share),
            behind: queuing_since
                .and_then(|since| peers.ahead_of(since))
                .map(|peer| peer.id.clone()),
        }
    }

    fn is_over(self, share: Bytes) -> bool {
        share + self.peers.taken() > self.table.terms.budget
    }

    fn tag_records(self) -> Vec<TagRecord> {
        let table = self.table;
        let describe = |name: &Name| {
            let managed = table.tags.get(name)?;
            let (tag, bytes) = (&managed.tag, managed.resident.largest());
            let last_used = managed.last_used().into();
            let in_use_since = if tag.has_regions() {
                Some(Stamp::EARLIEST)
            } else {
                tag.is_leased().then_some(last_used)
            };
            let can_leave = bytes > Bytes::ZERO && managed.can_leave();
            let failure = self.setbacks.evictions.get(name).map(|(text, _)| text.clone());
            let name = name.clone();
            Some(TagRecord {
                name,
                bytes,
                leases: 0,
                waiters: 0,
                last_used,
                in_use_since,
                can_leave,
                failure,
            })
        };
        let waited_for = || table.waiters.values().flat_map(|waiter| &waiter.tags);
        let names = table.tags.resident().map(|managed| &managed.tag.name).chain(waited_for());
        let names = names.collect::<BTreeSet<_>>().into_iter();
        let mut tags: BTreeMap<_, _> =
            names.filter_map(|name| Some((name, describe(name)?))).collect();
        for name in waited_for() {
            tags.entry(name).and_modify(|tag| tag.waiters += 1);
        }
        for (name, since) in table.leases() {
            tags.entry(name).and_modify(|tag| {
                let known =
                    tag.in_use_since.filter(|&stamp| tag.leases > 0 || stamp == Stamp::EARLIEST);
                tag.in_use_since = known.into_iter().chain([since.into()]).min();
                tag.leases += 1;
            });
        }
        tags.into_values().collect()
    }
}
