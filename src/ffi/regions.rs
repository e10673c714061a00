//! The bridge's calls for routes and regions.

use super::boundary::enter;
use super::bridge;
use crate::base::error::{MISUSE, Result};
use crate::base::policy::{BackupKind, Policy};
use crate::base::units::Address;
use crate::driver::DeviceId;
use crate::process;
use crate::process::regions::{self, Region};
pub(super) use crate::process::regions::{
    are_any_open as are_any_regions_open, close as close_region, current as current_regions,
    is_open as is_region_open, join as join_region, set_suspended as set_region_suspended,
};
use crate::runtime::core::Route;

pub(super) fn parse_backup(name: &str) -> Result<bridge::Backup> {
    enter(|_| name.parse::<BackupKind>()).map(Into::into)
}

pub(super) fn route(tag: &str, policy: bridge::Policy) -> Result<Box<Route>> {
    enter(|core| core.route(tag, policy.into())).map(Box::new)
}

pub(super) fn side_route(tag: &str, policy: bridge::Policy) -> Result<Box<Route>> {
    enter(|core| core.side_route(tag, policy.into())).map(Box::new)
}

pub(super) fn backup_at(address: usize) -> bridge::Policy {
    process::core().backup_at(Address(address)).unwrap_or_default().into()
}

pub(super) fn policy_for(
    tag: &str,
    address: usize,
    has_backup: bool,
    asked: bridge::Policy,
) -> bridge::Policy {
    let (Policy { backup, retain }, address) =
        (asked.into(), (address != 0).then_some(Address(address)));
    process::core().policy_for(tag, address, has_backup.then_some(backup), retain).into()
}

fn region(route: &Route, devices: bridge::Devices) -> Region {
    process::core().review(route, devices.into());
    Region { route: route.clone(), devices: devices.into() }
}

pub(super) fn enter_region(route: &Route, devices: bridge::Devices) -> u64 {
    regions::enter(Some(region(route, devices)))
}

pub(super) fn enter_outside() -> u64 {
    regions::enter(None)
}

pub(super) fn exit_region() -> Result<()> {
    enter(|_| regions::exit())
}

pub(super) fn capture_all(route: &Route, devices: bridge::Devices) {
    regions::set_everywhere(Some(region(route, devices)));
}

pub(super) fn stop_capture() {
    regions::set_everywhere(None);
}

pub(super) fn launch() -> Result<bridge::Launch> {
    let launch = enter(|_| process::launch())?;
    Ok(bridge::Launch { captures_all: launch.captures_all, policy: launch.policy.into() })
}

pub(super) fn check_variables() {
    for problem in process::core().settings().problems() {
        tracing::warn!(target: MISUSE, "{problem}");
    }
}

pub(super) fn is_routed(device: i16) -> bool {
    regions::route(DeviceId::from_index(device), |_| ()).is_some()
}

impl From<BackupKind> for bridge::Backup {
    fn from(kind: BackupKind) -> Self {
        match kind {
            BackupKind::None => Self::None,
            BackupKind::Host => Self::Host,
            BackupKind::Disk => Self::Disk,
            BackupKind::Mapped => Self::Mapped,
            BackupKind::Auto => Self::Auto,
        }
    }
}

impl From<Policy> for bridge::Policy {
    fn from(Policy { backup, retain }: Policy) -> Self {
        let retain = match retain {
            Some(true) => bridge::Retain::Yes,
            Some(false) => bridge::Retain::No,
            None => bridge::Retain::Auto,
        };
        Self { backup: backup.into(), retain }
    }
}

impl From<bridge::Policy> for Policy {
    fn from(bridge::Policy { backup, retain }: bridge::Policy) -> Self {
        let retain = (retain != bridge::Retain::Auto).then_some(retain == bridge::Retain::Yes);
        Self { backup: backup.into(), retain }
    }
}

impl From<bridge::Backup> for BackupKind {
    fn from(backup: bridge::Backup) -> Self {
        match backup {
            bridge::Backup::Host => Self::Host,
            bridge::Backup::Disk => Self::Disk,
            bridge::Backup::Mapped => Self::Mapped,
            bridge::Backup::None => Self::None,
            _ => Self::Auto,
        }
    }
}
