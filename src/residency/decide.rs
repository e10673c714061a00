//! What a scheduler does next. Deciding changes nothing and reads no clock.
#![deny(unsafe_code)]

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use super::backoff::DrainBackoff;
use super::budget::Sizes;
use super::managed::ManagedTag;
use super::planner::{Demand, Obstacle, Plan};
use super::state::{Stance, State};
use super::{Name, Names};
use crate::base::error::Error;
use crate::base::units::Bytes;
use crate::group::Wanted;
use crate::heap::Amount;
use crate::runtime::tag::Tag;

pub(super) enum Action {
    /// Move the tag's backups to disk.
    Spill(Arc<Tag>),
    /// Evict the tag for another member, until it has at most this much memory.
    GiveWay(Arc<Tag>, Bytes),
    /// Make the tags of a request resident.
    Admit(Names, Plan),
    /// Fail the requests for the tags.
    Refuse(Names, Error),
    /// Restore this much of a tag, while other members are evicting for the rest.
    Preload(Name, Bytes),
    /// Carry out the oldest prefetch, or drop it if it has no plan.
    Prefetch(Option<Plan>),
    /// Pause this much of the tags, which no one has asked for.
    Evict(Vec<Arc<Tag>>, Amount),
    Rest,
}

/// What holds for the queue until its next review.
#[derive(Default)]
pub(super) struct Review {
    /// The tags that are to take no new leases.
    pub draining: BTreeSet<Name>,
    pub stance: Stance,
    /// The new backoff of each request that was planned, by its number.
    pub backoffs: Vec<(u64, DrainBackoff)>,
}

/// The next action, and the review of the queue unless the action has come before that.
pub(super) fn decide(state: State<'_>) -> (Action, Option<Review>) {
    // Backups go first, or a queue that never ends would keep them over their budget.
    if let Some(action) = spill(state).or_else(|| give_way(state)) {
        return (action, None);
    }
    let mut round = Round { state, review: Review::default() };
    round.drain_here(state.peers.wanted_here().map(|wanted| wanted.tag.clone()));
    let action = round.serve().or_else(|| round.prefetch()).or_else(|| round.evict());
    (action.unwrap_or(Action::Rest), Some(round.review))
}

fn spill(State { table, setbacks, .. }: State<'_>) -> Option<Action> {
    if table.tags.spillable_total() <= table.terms.host_budget? || setbacks.background.is_some() {
        return None;
    }
    let holders = || table.tags.spillable().map(|managed| &managed.tag);
    let coldest = holders().find(|tag| !tag.is_leased() && !table.is_waited_for(tag));
    coldest.or_else(|| holders().next()).cloned().map(Action::Spill)
}

/// Evicts an idle tag whose room another member has asked for.
fn give_way(State { table, peers, setbacks, .. }: State<'_>) -> Option<Action> {
    peers.wanted_here().find_map(|Wanted { tag, down_to, .. }| {
        let (managed, kept) = (table.tags.get(tag)?, (*down_to)?);
        let is_due = managed.resident.largest() > kept
            && managed.can_leave()
            && !setbacks.evictions.contains_key(tag);
        (is_due && !is_in_use(&managed.tag)).then(|| Action::GiveWay(managed.tag.clone(), kept))
    })
}

/// One walk through the queue. The table still has the tags that were draining before it.
struct Round<'a> {
    state: State<'a>,
    review: Review,
}

impl Round<'_> {
    /// Serves the first request that can be served, or else drains for the first that is not
    /// stalled. Behind that request, only those whose owners are in its way are looked at.
    fn serve(&mut self) -> Option<Action> {
        let State { table, peers, now, .. } = self.state;
        let (mut seen, mut is_draining) = (BTreeSet::new(), false);
        for (&number, waiter) in &table.waiters {
            let Review { draining, stance, .. } = &mut self.review;
            let (tags, since) = (&waiter.tags, waiter.since);
            let is_behind = is_draining || peers.ahead_of(since).is_some();
            if is_behind && !table.is_in_the_way(waiter.owner, draining) {
                stance.first_in_line.get_or_insert(since);
                continue;
            }
            stance.has_planned = true;
            if tags.iter().any(|name| draining.contains(name)) || !seen.insert(tags) {
                continue;
            }
            let mut backoff = waiter.backoff.reviewed(table.newest(), now);
            let (horizon, thread) = (Some(backoff.horizon), waiter.owner.thread());
            let demand = Demand { tags, horizon, since: Some(since), thread };
            let plan = match self.state.plan(demand) {
                Ok(plan) => plan,
                Err(error) => return Some(self.compact_or_refuse(tags, error)),
            };
            let mut action = None;
            if plan.obstacle != Obstacle::Stall {
                stance.first_in_line.get_or_insert(since);
                if plan.obstacle == Obstacle::None && plan.foreign.is_empty() {
                    action = Some(Action::Admit(tags.clone(), plan));
                } else {
                    self.drain(demand, plan, &mut backoff);
                    is_draining = true;
                    // Two requests that both preloaded could evict each other's parts for ever.
                    if !is_behind {
                        action = self.preload(tags);
                    }
                }
            }
            self.review.backoffs.push((number, backoff));
            if action.is_some() {
                return action;
            }
        }
        None
    }

    /// Tags that are too large only because of the blocks that they have freed come back smaller.
    fn compact_or_refuse(&self, names: &Names, error: Error) -> Action {
        let State { table, setbacks, .. } = self.state;
        let tags = names.iter().filter_map(|name| table.tags.get(name));
        let tags: Vec<_> = tags.map(|managed| managed.tag.clone()).collect();
        let may_leave = |tag: &Tag| {
            table.tags.get(&tag.name).is_some_and(ManagedTag::can_leave) && !is_in_use(tag)
        };
        if matches!(error, Error::LargerThanBudget { .. })
            && setbacks.background.is_none()
            && let Some(leaving) = Sizes::to_compact(&tags, table.terms, may_leave)
        {
            return Action::Evict(leaving, Amount::All);
        }
        Action::Refuse(names.clone(), error)
    }

    /// Drains the tags that must leave, and more of the others the longer that this takes. Once all
    /// that must leave are idle, it has the other members evict theirs.
    fn drain(&mut self, demand: Demand<'_>, mut plan: Plan, backoff: &mut DrainBackoff) {
        if plan.obstacle == Obstacle::Switch {
            self.drain_here(self.state.table.draining.iter().cloned());
            return self.ask_again();
        }
        let mut own: BTreeSet<_> = plan.leaving.iter().map(|tag| tag.name.clone()).collect();
        if plan.obstacle == Obstacle::Leases {
            plan.foreign.iter_mut().for_each(|wanted| wanted.down_to = None);
            let mut candidates =
                self.state.candidates(demand).filter(|other| other.obstacle < Obstacle::Stall);
            let mut extra = backoff.drain(self.state.now);
            while extra > 0
                && let Some(candidate) = candidates.next()
            {
                extra -= match candidate.wanted(None) {
                    None => usize::from(own.insert(candidate.name.clone())),
                    Some(wanted) if plan.foreign.contains(&wanted) => 0,
                    Some(wanted) => {
                        plan.foreign.push(wanted);
                        1
                    }
                };
            }
        }
        self.drain_here(own);
        self.review.stance.wanted.append(&mut plan.foreign);
    }

    fn drain_here(&mut self, names: impl IntoIterator<Item = Name>) {
        let has_room =
            |name: &Name| self.state.table.tags.get(name).is_some_and(ManagedTag::has_room);
        self.review.draining.extend(names.into_iter().filter(has_room));
    }

    fn ask_again(&mut self) {
        self.review.stance.wanted.clone_from(&self.state.peers.published.wanted);
    }

    /// While others are evicting for `names`, restores as much of one as the budget has room for.
    fn preload(&self, names: &[Name]) -> Option<Action> {
        let State { table, peers, setbacks, .. } = self.state;
        let is_getting_room =
            self.review.stance.wanted.iter().any(|wanted| wanted.down_to.is_some());
        if setbacks.background.is_some() || !is_getting_room {
            return None;
        }
        let room = table
            .terms
            .budget
            .saturating_sub(table.tags.resident_total().largest() + peers.taken());
        names.iter().find_map(|name| {
            // If the request fails, others must be able to take the room back.
            let heaps = table.tags.get(name).filter(|managed| managed.is_evictable())?.tag.heaps();
            let here = heaps.iter().filter(|heap| heap.device.id == self.state.device());
            let len = here.map(|heap| heap.preloadable(room).len()).sum::<Bytes>().min(room);
            (len > Bytes::ZERO).then(|| Action::Preload(name.clone(), len))
        })
    }

    fn prefetch(&mut self) -> Option<Action> {
        let State { table, peers, now, .. } = self.state;
        let tags = table.prefetches.front()?;
        if peers.ahead_of(now).is_some() || !table.waiters.is_empty() || table.tags.is_any_leaving()
        {
            return None;
        }
        match self.state.plan(Demand { tags, ..Demand::default() }) {
            Ok(plan) if plan.obstacle == Obstacle::Switch => self.ask_again(),
            Ok(plan) if plan.obstacle == Obstacle::None && !plan.foreign.is_empty() => {
                self.review.stance.wanted.extend(plan.foreign);
            }
            plan => {
                return Some(Action::Prefetch(
                    plan.ok().filter(|plan| plan.obstacle == Obstacle::None),
                ));
            }
        }
        None
    }

    /// Pauses the tags that have been idle too long, and those that growth has left no room.
    fn evict(&mut self) -> Option<Action> {
        let State { table, setbacks, now, .. } = self.state;
        if setbacks.background.is_some() {
            return None;
        }
        let timeout = table.terms.idle_timeout.unwrap_or(Duration::MAX);
        let stale =
            table.tags.resident().take_while(|managed| now - managed.last_used() >= timeout);
        let mut stale: Vec<_> = stale
            .filter(|managed| managed.can_leave())
            .map(|managed| managed.tag.clone())
            .collect();
        stale.retain(|tag| !is_in_use(tag) && !table.is_waited_for(tag));
        if !stale.is_empty() {
            return Some(Action::Evict(stale, Amount::All));
        }
        let Plan { mut leaving, amount, mut foreign, obstacle, .. } =
            self.state.make_room(Demand::default(), &self.state.on_device(Bytes::ZERO));
        if obstacle == Obstacle::Switch {
            return None;
        }
        foreign.retain(|wanted| wanted.down_to.is_some());
        leaving.retain(|tag| foreign.is_empty() && !is_in_use(tag));
        self.review.stance.wanted.extend(foreign);
        (!leaving.is_empty()).then_some(Action::Evict(leaving, amount))
    }
}

fn is_in_use(tag: &Tag) -> bool {
    tag.is_leased() || tag.has_regions()
}
