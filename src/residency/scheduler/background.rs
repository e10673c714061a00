//! The work that no request waits for: prefetching, evicting and spilling.

use std::time::{Duration, Instant};

use super::{Scheduler, is_a_race, is_in_use};
use crate::base::error::Result;
use crate::base::units::Bytes;
use crate::heap::Amount;
use crate::residency::budget::Sizes;
use crate::residency::planner::{Demand, Obstacle, Plan};
use crate::runtime::tag::Tag;

impl Scheduler<'_> {
    pub(super) fn prefetch(&mut self) -> bool {
        let is_wanted =
            self.membership.as_ref().is_some_and(|it| it.is_anyone_ahead_of(Instant::now()));
        if is_wanted || !self.table.waiters.is_empty() || self.table.tags.is_any_leaving() {
            return false;
        }
        let Some(tags) = self.table.prefetches.front().cloned() else { return false };
        let demand = Demand { tags: &tags, ..Demand::default() };
        match self.planner().plan(demand) {
            Ok(plan) if plan.obstacle == Obstacle::Switch => self.ask_again(),
            Ok(plan) if plan.obstacle == Obstacle::None && !plan.foreign.is_empty() => {
                self.ask(plan.foreign);
            }
            plan => {
                self.table.prefetches.pop_front();
                match plan {
                    Ok(plan) if plan.obstacle == Obstacle::None => {
                        if !self.admit(demand, plan) {
                            self.table.prefetches.push_front(tags);
                        }
                    }
                    _ => tracing::info!("there is no room to prefetch {tags:?}"),
                }
                return true;
            }
        }
        false
    }

    /// Pauses the tags that have been idle too long, and those that growth has left no room.
    pub(super) fn evict(&mut self) -> bool {
        if self.failed_at.is_some() {
            return false;
        }
        let timeout = self.table.terms.idle_timeout.unwrap_or(Duration::MAX);
        let stale = self.table.tags.resident().take_while(|it| it.last_used().elapsed() >= timeout);
        let mut leaving: Vec<_> =
            stale.filter(|it| it.can_leave()).map(|it| it.tag.clone()).collect();
        leaving.retain(|tag| !is_in_use(tag) && !self.is_waited_for(tag));
        let mut amount = Amount::All;
        if leaving.is_empty() {
            let mut plan = self.planner().make_room(Demand::default(), &Sizes::default());
            plan.foreign.retain(|wanted| wanted.down_to.is_some());
            if plan.obstacle == Obstacle::Switch {
                return false;
            } else if !plan.foreign.is_empty() {
                self.ask(plan.foreign);
                return false;
            }
            Plan { leaving, amount, .. } = plan;
            leaving.retain(|tag| !is_in_use(tag));
        }
        !leaving.is_empty() && {
            let paused = self.switch(&leaving, amount, Demand::default(), Bytes::ZERO);
            self.finish_background_work(paused)
        }
    }

    pub(super) fn spill(&mut self) -> bool {
        let is_over = |budget| self.table.tags.spillable_total() > budget;
        if !self.table.terms.host_budget.is_some_and(is_over) || self.failed_at.is_some() {
            return false;
        }
        let is_wanted = |tag: &Tag| tag.is_leased() || self.is_waited_for(tag);
        let holders = || self.table.tags.spillable().map(|it| &it.tag);
        let coldest = holders().find(|tag| !is_wanted(tag)).or_else(|| holders().next());
        let Some(tag) = coldest.cloned() else { return false };
        let spilled = self.unlocked(Bytes::ZERO, |core| core.spill(&tag.name));
        self.table.counts.spills += usize::from(spilled.is_ok());
        self.finish_background_work(spilled)
    }

    fn is_waited_for(&self, tag: &Tag) -> bool {
        self.table.waiters.values().any(|it| it.tags.contains(&tag.name))
    }

    /// Returns true so that the scheduler plans again, because the table may have changed meanwhile.
    pub(super) fn finish_background_work(&mut self, result: Result<()>) -> bool {
        if let Some(error) = result.err().filter(|error| !is_a_race(error)) {
            tracing::warn!("{error}");
            self.failed_at = Some(Instant::now());
        }
        true
    }
}
