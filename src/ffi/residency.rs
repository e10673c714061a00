//! The bridge's calls for budgets and leases.

use std::time::Duration;

use super::boundary::{enter, enter_quietly, figures};
use super::bridge;
use crate::base::error::Result;
use crate::base::units::Bytes;
use crate::group;
use crate::process::{self, Owned, completions};
use crate::residency::{self, Owner, Readiness, Terms};

pub(super) struct Residency(Owned<residency::Residency>);

pub(super) struct Lease(Owned<residency::Lease>);

pub(super) struct PassLease(Owned<residency::PassLease>);

impl From<bridge::Terms> for Terms {
    fn from(terms: bridge::Terms) -> Self {
        Self {
            budget: Bytes(terms.budget),
            devices: terms.devices.into(),
            idle_timeout: Duration::try_from_secs_f64(terms.idle_seconds).ok(),
            host_budget: (terms.host_budget != usize::MAX).then_some(Bytes(terms.host_budget)),
            is_partial: terms.is_partial,
        }
    }
}

pub(super) fn open_residency(terms: bridge::Terms) -> Result<Box<Residency>> {
    enter(|core| residency::Residency::new(core.clone(), terms.into())).map(owned)
}

pub(super) fn join_residency(terms: bridge::Terms, group: &str) -> Result<Box<Residency>> {
    enter(|core| residency::Residency::shared(core.clone(), terms.into(), group)).map(owned)
}

#[expect(clippy::unnecessary_box_returns, reason = "the bridge passes it as a box")]
fn owned(residency: residency::Residency) -> Box<Residency> {
    process::watch_exit_again();
    Box::new(Residency(Owned::new(residency)))
}

pub(super) fn describe_groups() -> Result<String> {
    enter(|_| group::describe_groups())
}

pub(super) fn evict_groups(name: &str) -> Result<String> {
    enter(|_| group::evict_groups(name))
}

impl Residency {
    pub(super) fn add(&self, tag: &str, may_discard: bool) -> Result<()> {
        enter(|_| self.0.get()?.add(tag, may_discard))
    }

    pub(super) fn remove(&self, tag: &str) -> Result<()> {
        enter(|_| self.0.get()?.remove(tag))
    }

    pub(super) fn request(&self, tags: &[&str], task: u64, is_early: bool) -> Result<Box<Lease>> {
        let owner = if task == 0 { Owner::this_thread() } else { Owner::Task(task) };
        let readiness = if is_early { Readiness::Arriving } else { Readiness::Resident };
        enter(|_| self.0.get()?.request(tags, owner, readiness))
            .map(|lease| Box::new(Lease(Owned::new(lease))))
    }

    pub(super) fn prefetch(&self, tags: &[&str]) -> Result<()> {
        enter(|_| self.0.get()?.prefetch(tags))
    }

    pub(super) fn occupancy(&self) -> Result<Vec<bridge::Figure>> {
        let now = enter(|_| Ok(self.0.get()?.occupancy()))?;
        Ok(figures([
            ("resident_bytes", now.resident.0),
            ("leases", now.leases),
            ("waiting", now.waiting),
            ("hits", now.hits),
            ("misses", now.misses),
            ("resumes", now.resumes),
            ("evictions", now.evictions),
            ("spills", now.spills),
        ]))
    }

    pub(super) fn close(&self) {
        enter_quietly(|_| self.0.get().map(residency::Residency::close));
    }
}

impl Lease {
    pub(super) fn wait(&self, seconds: f64) -> Result<bool> {
        enter(|_| self.0.get()?.wait(timeout(seconds)))
    }

    pub(super) fn notify(&self, token: i64) -> Result<()> {
        enter(|_| self.0.get().map(|lease| lease.notify(completions::posting(token))))
    }

    pub(super) fn obstacles(&self) -> Result<String> {
        enter(|_| Ok(self.0.get()?.obstacles()))
    }

    pub(super) fn release(&self) {
        enter_quietly(|_| self.0.get().map(residency::Lease::release));
    }
}

pub(super) fn request_pass(tags: &[&str]) -> Result<Box<PassLease>> {
    enter(|core| residency::PassLease::request(core, tags))
        .map(|lease| Box::new(PassLease(Owned::new(lease))))
}

impl PassLease {
    pub(super) fn wait(&self, seconds: f64) -> Result<bool> {
        enter(|_| self.0.get()?.wait(timeout(seconds)))
    }
}

fn timeout(seconds: f64) -> Duration {
    Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)
}
