//! A scheduler's side of a group: what it tells the other members, and what it makes of their records.
#![deny(unsafe_code)]

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use super::Name;
use super::budget::Sizes;
use super::table::LeaseTable;
use crate::base::error::{Error, Result};
use crate::base::units::Bytes;
use crate::driver::DeviceId;
use crate::group::{Group, Peer, Record, Stamp, TagRecord, UNRESPONSIVE, Wanted};

pub(super) struct Membership {
    pub group: Group,
    pub device: DeviceId,
    /// These three are decided anew in each of the scheduler's rounds.
    pub first_in_line: Option<Instant>,
    pub wanted: Vec<Wanted>,
    /// Whether any request has been planned, rather than left behind another member's.
    pub has_planned: bool,
    /// The tags whose eviction for another member has failed lately, with the error and its time.
    pub failures: BTreeMap<Name, (String, Instant)>,
}

impl Membership {
    pub fn new(group: Group, device: DeviceId) -> Self {
        let (first_in_line, wanted, has_planned, failures) = Default::default();
        Self { group, device, first_in_line, wanted, has_planned, failures }
    }

    /// The part of the budget that the other members have.
    pub fn taken(&self) -> Sizes {
        Sizes::on(self.device, self.group.taken())
    }

    /// Whether the record of any peer that is listening passes `test`.
    pub fn is_anyone(&self, test: impl Fn(&Record) -> bool) -> bool {
        self.group.listening().any(|peer| test(&peer.record))
    }

    /// Whether another member is serving a request that was made before `time`.
    pub fn is_anyone_ahead_of(&self, time: Instant) -> bool {
        self.is_anyone(|it| it.first_in_line.is_some_and(|first| first < time.into()))
    }

    /// The member whose request was the last to be made before this member's first.
    fn member_ahead(&self) -> Option<&Peer> {
        let own = Stamp::from(self.first_in_line?);
        let is_ahead = |peer: &&Peer| peer.record.first_in_line.is_some_and(|first| first < own);
        self.group.listening().filter(is_ahead).max_by_key(|peer| peer.record.first_in_line)
    }

    pub fn has_asked_for(&self, peer: &Peer, tag: &Name) -> bool {
        self.group.record().wanted.iter().any(|it| it.member == *peer.id() && it.tag == *tag)
    }

    /// The peers that have a share of the budget.
    fn holders(&self) -> impl Iterator<Item = &Peer> {
        self.group.peers().iter().filter(|peer| peer.record.share > Bytes::ZERO)
    }

    /// Whether a silent member has room that it may still give. It fails if all such members are
    /// unresponsive.
    pub fn may_give_more(&self) -> Result<bool> {
        let hopes = self.holders().filter(|peer| peer.is_silent()).map(Peer::require_responsive);
        hopes.reduce(Result::or).transpose().map(|hope| hope.is_some())
    }

    /// Fails if a request has been stalled for long while an unresponsive member has room. The leases
    /// that it waits for instead may be its own thread's, and so may never end.
    pub fn require_progress(&self, since: Instant) -> Result<()> {
        self.holders()
            .filter(|_| since.elapsed() > UNRESPONSIVE)
            .try_for_each(Peer::require_responsive)
    }

    /// The other members' tags that cannot be evicted, for an error message.
    pub fn unevictable(&self) -> impl Iterator<Item = String> {
        self.group.peers().iter().flat_map(|Peer { pid, record, .. }| {
            let resident = record.tags.iter().filter(|tag| tag.bytes > Bytes::ZERO);
            resident.filter_map(move |TagRecord { name, can_leave, failure, .. }| match failure {
                Some(failure) => Some(format!("{name} of process {pid} ({failure})")),
                None => (!can_leave).then(|| format!("{name} of process {pid}")),
            })
        })
    }

    /// Who in the group may be holding up a request, for an error message.
    pub fn obstacles(&self) -> Vec<String> {
        let describe = |peer: &Peer| match &peer.record {
            _ if peer.is_silent() => Some(format!("process {} does not respond", peer.pid)),
            Record { share: Bytes::ZERO, first_in_line: None, .. } => None,
            Record { share: Bytes::ZERO, .. } => Some(format!("process {} is waiting", peer.pid)),
            Record { share, .. } => Some(format!("process {} has {share}", peer.pid)),
        };
        self.group.peers().iter().filter_map(describe).collect()
    }

    pub fn record(&self, table: &LeaseTable) -> Record {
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
            let failure = self.failures.get(name).map(|(text, _)| text.clone());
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
        let names = table.tags.resident().map(|it| &it.tag.name).chain(waited_for());
        let names = names.collect::<BTreeSet<_>>().into_iter();
        let mut tags: BTreeMap<_, _> = names.filter_map(|it| Some((it, describe(it)?))).collect();
        for name in waited_for() {
            tags.entry(name).and_modify(|tag| tag.waiters += 1);
        }
        for (name, since) in table.leases() {
            tags.entry(name).and_modify(|tag| {
                let known = tag.in_use_since.filter(|&it| tag.leases > 0 || it == Stamp::EARLIEST);
                tag.in_use_since = known.into_iter().chain([since.into()]).min();
                tag.leases += 1;
            });
        }
        // A direct pause may keep memory that it no longer counts.
        let kept =
            if table.tags.is_any_leaving() { self.group.record().share } else { Bytes::ZERO };
        let share = table.tags.resident_total().largest().max(kept);
        let is_over = share + self.group.taken() > table.terms.budget;
        let only_queues = !(self.has_planned || is_over);
        Record {
            share,
            is_switching: false,
            first_in_line: self.first_in_line.map(Stamp::from),
            tags: tags.into_values().collect(),
            wanted: self.wanted.clone(),
            is_waiting: table.has_requests() || is_over,
            behind: self.member_ahead().filter(|_| only_queues).map(|peer| peer.id().clone()),
        }
    }

    /// Announces a switch that leaves this member with up to `share`. It fails unless the budget still
    /// has room for that.
    pub fn claim(&mut self, record: Record, share: Bytes, budget: Bytes) -> Result<()> {
        let grows = share > record.share;
        let record = Record { share: share.max(record.share), is_switching: true, ..record };
        match self.group.publish(record).and_then(|()| self.group.look()) {
            _ if !grows => Ok(()),
            Ok(_) if share + self.group.taken() > budget => Err(Error::RoomTaken),
            announced => announced.map(drop),
        }
    }
}
