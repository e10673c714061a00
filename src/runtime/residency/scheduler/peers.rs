//! What the scheduler asks of the other members of its group, and does for them. None of it has any
//! effect outside a group.

use std::time::{Duration, Instant};

use parking_lot::MutexGuard;

use super::{SHORTEST_REST, Scheduler, is_a_race, is_in_use};
use crate::runtime::group::{Record, Wanted};
use crate::runtime::residency::backoff::STEP;
use crate::runtime::residency::sharing::Sharing;

impl Scheduler<'_> {
    pub(super) fn stand_in_line(&mut self, since: Instant) {
        self.sharing.iter_mut().for_each(|it| _ = it.first_in_line.get_or_insert(since));
    }

    pub(super) fn ask(&mut self, mut wanted: Vec<Wanted>) {
        self.sharing.iter_mut().for_each(|it| it.wanted.append(&mut wanted));
    }

    pub(super) fn ask_again(&mut self) {
        self.sharing.iter_mut().for_each(|it| it.wanted.clone_from(&it.group.record().wanted));
    }

    /// Evicts an idle tag whose room another member has asked for.
    pub(super) fn give_way(&mut self) -> bool {
        let Some(sharing) = &self.sharing else { return false };
        let eviction = sharing.group.wanted_here().find_map(|Wanted { tag, down_to, .. }| {
            let (managed, kept) = (self.table.tags.get(tag)?, (*down_to)?);
            let is_due = managed.resident.largest() > kept
                && managed.can_leave()
                && !sharing.failures.contains_key(tag);
            (is_due && !is_in_use(&managed.tag)).then(|| (managed.tag.clone(), kept))
        });
        let Some((tag, kept)) = eviction else { return false };
        let (device, refused_since) = (sharing.device, self.refused_since.take());
        if let Err(error) = self.evict_in_steps(&tag, device, kept)
            && !(is_a_race(&error) || self.outwaits(&error, refused_since))
            && let Some(sharing) = &mut self.sharing
        {
            tracing::warn!("{error}");
            sharing.failures.insert(tag.name.clone(), (error.to_string(), Instant::now()));
        }
        true
    }

    /// Publishes this member's record if it has changed, and then returns how long to rest.
    pub(super) fn tell_group(&mut self) -> Option<Duration> {
        let (sharing, record) = self.sharing.as_ref().zip(self.record())?;
        let was_stale = sharing.group.is_stale();
        let is_new = was_stale || record != *sharing.group.record();
        self.table.obstacles = sharing.obstacles();
        // While no one waits, a stream of hits is published only once in each short rest.
        self.table.reports_next_use = !is_new || sharing.is_anyone(|it| it.is_waiting);
        let rest = if was_stale { STEP } else { SHORTEST_REST };
        is_new.then(|| if self.exchange(Some(record)) { Duration::ZERO } else { rest })
    }

    /// Sleeps for `period`, and again for as long as this member is only queuing. Its next round comes
    /// after as many periods as there are peers, so that all rounds together grow as the group does.
    pub(super) fn wait_in_line(&mut self, period: Duration) {
        let has_timers = self.table.terms.idle_timeout.is_some() || self.failed_at.is_some();
        let sharing = self.sharing.as_ref().filter(|it| !has_timers && it.failures.is_empty());
        for _ in 0..=sharing.map_or(0, |it| it.group.peers().len()) {
            let is_woken = self.sleep(period);
            let Some(Sharing { group, .. }) = &mut self.sharing else { return };
            if is_woken || !MutexGuard::unlocked(&mut self.table, || group.is_still_behind()) {
                return;
            }
        }
    }

    pub(super) fn record(&self) -> Option<Record> {
        self.sharing.as_ref().map(|it| it.record(&self.table))
    }

    /// Publishes `record`, reads the other members', and returns whether any of those has changed. A
    /// failure here cannot break the budget, because a claim would fail too.
    pub(super) fn exchange(&mut self, record: Option<Record>) -> bool {
        let Some(Sharing { group, .. }) = &mut self.sharing else { return false };
        let exchange = || record.map_or(Ok(()), |it| group.publish(it)).and_then(|()| group.look());
        let has_changed = MutexGuard::unlocked(&mut self.table, exchange);
        has_changed.inspect_err(|error| tracing::warn!("{error}")).unwrap_or(false)
    }
}
