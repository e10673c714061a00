//! What the scheduler asks of the other members of its group, and does for them. None of it has any
//! effect outside a group.

use std::time::{Duration, Instant};

use parking_lot::MutexGuard;

use super::{SHORTEST_REST, Scheduler, is_a_race, is_in_use};
use crate::group::{Record, Wanted};
use crate::residency::backoff::STEP;
use crate::residency::membership::Membership;

impl Scheduler<'_> {
    pub(super) fn stand_in_line(&mut self, since: Instant) {
        self.membership.iter_mut().for_each(|it| _ = it.first_in_line.get_or_insert(since));
    }

    pub(super) fn ask(&mut self, mut wanted: Vec<Wanted>) {
        self.membership.iter_mut().for_each(|it| it.wanted.append(&mut wanted));
    }

    pub(super) fn ask_again(&mut self) {
        self.membership.iter_mut().for_each(|it| it.wanted.clone_from(&it.group.record().wanted));
    }

    /// Evicts an idle tag whose room another member has asked for.
    pub(super) fn give_way(&mut self) -> bool {
        let Some(membership) = &self.membership else { return false };
        let eviction =
            membership.group.wanted_here().find_map(|Wanted { tag, down_to, .. }| {
                let (managed, kept) = (self.table.tags.get(tag)?, (*down_to)?);
                let is_due = managed.resident.largest() > kept
                    && managed.can_leave()
                    && !membership.failures.contains_key(tag);
                (is_due && !is_in_use(&managed.tag)).then(|| (managed.tag.clone(), kept))
            });
        let Some((tag, kept)) = eviction else { return false };
        let (device, refused_since) = (membership.device, self.refused_since.take());
        if let Err(error) = self.evict_in_steps(&tag, device, kept)
            && !(is_a_race(&error) || self.outwaits(&error, refused_since))
            && let Some(membership) = &mut self.membership
        {
            tracing::warn!("{error}");
            membership.failures.insert(tag.name.clone(), (error.to_string(), Instant::now()));
        }
        true
    }

    /// Publishes this member's record if it has changed, and then returns how long to rest.
    pub(super) fn tell_group(&mut self) -> Option<Duration> {
        let (membership, record) = self.membership.as_ref().zip(self.record())?;
        let was_stale = membership.group.is_stale();
        let is_new = was_stale || record != *membership.group.record();
        self.table.obstacles = membership.obstacles();
        // While no one waits, a stream of hits is published only once in each short rest.
        self.table.reports_next_use = !is_new || membership.is_anyone(|it| it.is_waiting);
        let rest = if was_stale { STEP } else { SHORTEST_REST };
        is_new.then(|| if self.exchange(Some(record)) { Duration::ZERO } else { rest })
    }

    /// Sleeps for `period`, and again for as long as this member is only queuing. Its next round comes
    /// after as many periods as there are peers, so that all rounds together grow as the group does.
    pub(super) fn wait_in_line(&mut self, period: Duration) {
        let has_timers = self.table.terms.idle_timeout.is_some() || self.failed_at.is_some();
        let membership =
            self.membership.as_ref().filter(|it| !has_timers && it.failures.is_empty());
        for _ in 0..=membership.map_or(0, |it| it.group.peers().len()) {
            let is_woken = self.sleep(period);
            let Some(Membership { group, .. }) = &mut self.membership else { return };
            if is_woken || !MutexGuard::unlocked(&mut self.table, || group.is_still_behind()) {
                return;
            }
        }
    }

    pub(super) fn record(&self) -> Option<Record> {
        self.membership.as_ref().map(|it| it.record(&self.table))
    }

    /// Publishes `record`, reads the other members', and returns whether any of those has changed. A
    /// failure here cannot break the budget, because a claim would fail too.
    pub(super) fn exchange(&mut self, record: Option<Record>) -> bool {
        let Some(Membership { group, .. }) = &mut self.membership else { return false };
        let exchange = || record.map_or(Ok(()), |it| group.publish(it)).and_then(|()| group.look());
        let has_changed = MutexGuard::unlocked(&mut self.table, exchange);
        has_changed.inspect_err(|error| tracing::warn!("{error}")).unwrap_or(false)
    }
}
