//! Choosing the tags that must leave, in this process and in the rest of its group.
#![deny(unsafe_code)]

use std::collections::BTreeSet;
use std::sync::Arc;
use std::thread::ThreadId;
use std::time::Instant;

use super::Name;
use super::backoff::Horizon;
use super::budget::{Sizes, choose};
use super::managed::ManagedTag;
use super::state::State;
use crate::base::error::{Error, Result};
use crate::base::units::Bytes;
use crate::group::{Peer, Record, Stamp, Wanted};
use crate::heap::Amount;
use crate::runtime::tag::Tag;

/// A set of tags that is to be made resident.
#[derive(Clone, Copy, Default)]
pub(super) struct Demand<'a> {
    pub tags: &'a [Name],
    /// Leases within this horizon are waited for with no draining.
    pub horizon: Option<Horizon>,
    /// When the request was made, if there is one.
    pub since: Option<Instant>,
    /// The thread that is blocked until the demand is met. It cannot leave its regions meanwhile.
    pub thread: Option<ThreadId>,
}

impl Demand<'_> {
    fn is_inside(&self, tag: &Tag) -> bool {
        self.thread.is_some_and(|thread| tag.has_region_of(thread))
    }
}

/// What stands between a demand and its room, from the least to the most.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Obstacle {
    None,
    /// A tag that must leave has a lease that draining may end.
    Leases,
    /// A tag that must leave has an open region or a lease from within the horizon, or a direct
    /// pause has yet to end, or a silent member has the room.
    Stall,
    /// The plan depends on a member that is switching or has ceded a tag, and whose record is about
    /// to change.
    Switch,
}

/// The tags that must leave for a demand to fit.
pub(super) struct Plan {
    /// This process's tags, least recently used first.
    pub leaving: Vec<Arc<Tag>>,
    /// How much of them must go.
    pub amount: Amount,
    /// Other members' tags. Those that are in use are only to drain.
    pub foreign: Vec<Wanted>,
    /// The most that this process's tags take afterwards, on the fullest device.
    pub share: Bytes,
    pub obstacle: Obstacle,
    is_enough: bool,
}

/// A tag that could be evicted.
pub(super) struct Candidate<'a> {
    pub name: &'a Name,
    /// `None` for a tag of this process's.
    pub peer: Option<&'a Peer>,
    pub obstacle: Obstacle,
    resident: Sizes,
    was_draining: bool,
    last_used: Stamp,
}

impl Candidate<'_> {
    /// Idle tags go before leased ones, and those before stalling ones. Within each of these, the tags
    /// that were draining go before the least recently used, or none would ever become idle.
    fn rank(&self) -> impl Ord + use<> {
        (self.obstacle, !self.was_draining, self.last_used)
    }

    pub fn wanted(&self, down_to: Option<Bytes>) -> Option<Wanted> {
        self.peer.map(|peer| Wanted { member: peer.id.clone(), tag: self.name.clone(), down_to })
    }
}

impl<'a> State<'a> {
    /// Fails if no wait could make room for `demand`.
    pub fn plan(self, demand: Demand<'a>) -> Result<Plan> {
        let (managed, terms) = (&self.table.tags, self.table.terms);
        let removed = || Error::InvalidState("it was removed while the request waited".into());
        let tag =
            |name: &Name| managed.get(name).map(|managed| managed.tag.clone()).ok_or_else(removed);
        let tags = demand.tags.iter().map(tag).collect::<Result<Vec<_>>>()?;
        let plan = self.make_room(demand, &Sizes::needed(&tags, terms.devices, terms.budget)?);
        // The room of a tag that another thread is pausing can be neither used nor taken by an
        // eviction, but it is about to be free.
        if managed.is_any_leaving() || !plan.is_enough && managed.is_any_shrinking() {
            return Ok(Plan { obstacle: Obstacle::Stall, ..plan });
        }
        if plan.obstacle == Obstacle::Stall
            && let Some(since) = demand.since
        {
            self.peers.require_progress(self.now - since)?;
        }
        if plan.is_enough || plan.obstacle == Obstacle::Switch {
            return Ok(plan);
        }
        let others =
            || managed.resident().filter(|managed| !demand.tags.contains(&managed.tag.name));
        if let Some(own) = others().find(|managed| demand.is_inside(&managed.tag)) {
            return Err(Error::RegionOpen(own.tag.name.to_string()));
        }
        if self.peers.may_give_more()? {
            return Ok(Plan { obstacle: Obstacle::Stall, ..plan });
        }
        let own = others()
            .filter(|managed| !managed.is_evictable())
            .map(|managed| managed.tag.name.to_string());
        let holders = own.chain(self.peers.unevictable()).collect();
        Err(Error::BudgetTaken { budget: terms.budget, holders })
    }

    pub fn make_room(self, demand: Demand<'a>, needed: &Sizes) -> Plan {
        let (managed, terms) = (&self.table.tags, self.table.terms);
        let mut total = managed.resident_total().clone();
        total += needed;
        for counted in demand.tags.iter().filter_map(|name| self.counted(name)) {
            total -= &counted;
        }
        let taken = self.on_device(self.peers.taken());
        let (mut share, room) = (total.largest(), terms.budget.saturating_sub(taken.largest()));
        total += &taken;
        let amount = if terms.is_partial { total.over(terms.budget) } else { Amount::All };
        let mut excess = total.largest().saturating_sub(terms.budget);
        let is_about_to_get_room = excess > Bytes::ZERO
            && (self.peers.is_anyone(Record::is_pausing) || !self.table.takeovers.is_empty());
        let (chosen, is_enough) =
            choose(total, terms.budget, self.candidates(demand), |candidate| &candidate.resident);

        let (mut leaving, mut foreign) = (Vec::new(), Vec::new());
        for candidate in &chosen {
            let len = candidate.resident.largest();
            let kept = if terms.is_partial { len.saturating_sub(excess) } else { Bytes::ZERO };
            excess = excess.saturating_sub(len);
            share = share.saturating_sub(candidate.peer.map_or(len - kept, |_| Bytes::ZERO));
            match candidate.wanted(Some(kept).filter(|_| candidate.obstacle == Obstacle::None)) {
                Some(wanted) => foreign.push(wanted),
                None => {
                    leaving.extend(managed.get(candidate.name).map(|managed| managed.tag.clone()));
                }
            }
        }
        let worst =
            chosen.iter().map(|candidate| candidate.obstacle).max().unwrap_or(Obstacle::None);
        let is_unsettled = is_about_to_get_room
            || chosen
                .iter()
                .filter_map(|candidate| candidate.peer)
                .any(|peer| peer.record.is_switching)
            || !is_enough && self.peers.is_anyone(|record| record.is_switching);
        let obstacle = if is_unsettled { Obstacle::Switch } else { worst };
        Plan { leaving, amount, foreign, share: share.min(room), obstacle, is_enough }
    }

    /// What this member counts of a tag, or what the member that has taken it over has published.
    fn counted(self, name: &Name) -> Option<Sizes> {
        if !self.table.tags.is_ceded(name) {
            return self.table.tags.get(name).map(|managed| managed.resident.clone());
        }
        let here = self.peers.all.iter().filter(|peer| peer.is_here());
        let taken = here.flat_map(|peer| &peer.record.tags).find(|tag| tag.name == *name)?;
        Some(self.on_device(taken.bytes))
    }

    /// The tags that could be evicted, best first.
    pub fn candidates(self, demand: Demand<'a>) -> impl Iterator<Item = Candidate<'a>> {
        let mut own = self.own_candidates(demand).peekable();
        let mut foreign = self.foreign_candidates(demand).into_iter().peekable();
        std::iter::from_fn(move || {
            let is_better = |candidate: &Candidate<'_>| {
                own.peek().is_none_or(|own| candidate.rank() < own.rank())
            };
            foreign.next_if(is_better).or_else(|| own.next())
        })
    }

    /// This is lazy, so that a plan visits only as many tags as it needs.
    fn own_candidates(self, demand: Demand<'a>) -> impl Iterator<Item = Candidate<'a>> {
        let (tags, were_draining) = (&self.table.tags, &self.table.draining);
        let leased = self.table.leased_by(demand.horizon.map_or(0, |horizon| horizon.number));
        let obstacle = move |ManagedTag { tag, .. }: &ManagedTag| {
            if leased.contains(&*tag.name) || tag.has_regions() {
                Obstacle::Stall
            } else if tag.is_leased() {
                Obstacle::Leases
            } else {
                Obstacle::None
            }
        };
        let others = tags.resident().filter(|managed| !were_draining.contains(&managed.tag.name));
        let all = were_draining.iter().filter_map(|name| tags.get(name)).chain(others);
        // A lease may come or go meanwhile, and no tag must be counted twice.
        let mut seen = BTreeSet::new();
        [Obstacle::None, Obstacle::Leases, Obstacle::Stall]
            .into_iter()
            .flat_map(move |most| all.clone().map(move |managed| (most, managed)))
            .filter_map(move |(most, managed)| {
                Some((obstacle(managed), managed)).filter(|(found, _)| *found <= most)
            })
            .filter(move |(_, managed)| {
                !demand.tags.contains(&managed.tag.name)
                    && !demand.is_inside(&managed.tag)
                    && managed.can_leave()
                    && seen.insert(&managed.tag.name)
            })
            .map(move |(obstacle, managed)| Candidate {
                name: &managed.tag.name,
                peer: None,
                obstacle,
                resident: managed.resident.clone(),
                was_draining: were_draining.contains(&managed.tag.name),
                last_used: managed.last_used().into(),
            })
    }

    fn foreign_candidates(self, demand: Demand<'a>) -> Vec<Candidate<'a>> {
        let horizon = demand.horizon.map_or(Stamp::EARLIEST, |horizon| horizon.time.into());
        let peers = self.peers.listening();
        let tags = peers.flat_map(|peer| peer.record.tags.iter().map(move |tag| (peer, tag)));
        // A tag that this member has ceded is in the record of the member that has taken it over.
        let is_demanded = |peer: &Peer, name| peer.is_here() && demand.tags.contains(name);
        let mut all: Vec<_> = tags
            .filter(|(peer, tag)| !is_demanded(peer, &tag.name))
            .filter(|(_, tag)| tag.can_leave && tag.failure.is_none())
            .map(|(peer, tag)| Candidate {
                name: &tag.name,
                peer: Some(peer),
                obstacle: match tag.in_use_since {
                    Some(since) if since <= horizon => Obstacle::Stall,
                    Some(_) => Obstacle::Leases,
                    None => Obstacle::None,
                },
                resident: self.on_device(tag.bytes),
                was_draining: self.peers.has_asked_for(peer, &tag.name),
                last_used: tag.last_used,
            })
            .collect();
        all.sort_by_key(Candidate::rank);
        all
    }
}
