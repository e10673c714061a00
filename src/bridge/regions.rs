//! The bridge's calls for routes and regions.

use super::boundary::enter;
use super::ffi;
use crate::backend::DeviceId;
use crate::core::Route;
use crate::error::{MISUSE, Result};
use crate::policy::{BackupKind, Policy};
use crate::process;
use crate::process::regions::{self, Region};
pub(super) use crate::process::regions::{
    are_any_open as are_any_regions_open, close as close_region, current as current_regions,
    is_open as is_region_open, join as join_region, set_suspended as set_region_suspended,
};
use crate::units::Address;

pub(super) fn parse_backup(name: &str) -> Result<ffi::Backup> {
    enter(|_| name.parse::<BackupKind>()).map(Into::into)
}

pub(super) fn route(tag: &str, ffi::Policy { backup, retain }: ffi::Policy) -> Result<Box<Route>> {
    let backup = match backup {
        ffi::Backup::Host => BackupKind::Host,
        ffi::Backup::Disk => BackupKind::Disk,
        ffi::Backup::Mapped => BackupKind::Mapped,
        _ => BackupKind::None,
    };
    enter(|core| core.route(tag, Policy { backup, retain })).map(Box::new)
}

pub(super) fn backup_at(address: usize) -> ffi::Policy {
    process::core().backup_at(Address(address)).unwrap_or_default().into()
}

pub(super) fn backup_of_tag(tag: &str) -> ffi::Policy {
    process::core().backup_of_tag(tag).unwrap_or_default().into()
}

fn region(route: &Route, devices: ffi::Devices) -> Region {
    process::core().review(route, devices.into());
    Region { route: route.clone(), devices: devices.into() }
}

pub(super) fn enter_region(route: &Route, devices: ffi::Devices) -> u64 {
    regions::enter(Some(region(route, devices)))
}

pub(super) fn enter_outside() -> u64 {
    regions::enter(None)
}

pub(super) fn exit_region() -> Result<()> {
    enter(|_| regions::exit())
}

pub(super) fn capture_all(route: &Route, devices: ffi::Devices) {
    regions::set_everywhere(Some(region(route, devices)));
}

pub(super) fn stop_capture() {
    regions::set_everywhere(None);
}

pub(super) fn launch() -> Result<ffi::Launch> {
    let launch = enter(|_| process::launch())?;
    Ok(ffi::Launch { captures_all: launch.captures_all, backup: launch.backup.name().into() })
}

pub(super) fn check_variables() {
    for problem in process::core().settings().problems() {
        tracing::warn!(target: MISUSE, "{problem}");
    }
}

pub(super) fn is_routed(device: i16) -> bool {
    regions::route(DeviceId::from_index(device), |_| ()).is_some()
}

impl From<BackupKind> for ffi::Backup {
    fn from(kind: BackupKind) -> Self {
        match kind {
            BackupKind::None => Self::None,
            BackupKind::Host => Self::Host,
            BackupKind::Disk => Self::Disk,
            BackupKind::Mapped => Self::Mapped,
        }
    }
}

impl From<Policy> for ffi::Policy {
    fn from(Policy { backup, retain }: Policy) -> Self {
        Self { backup: backup.into(), retain }
    }
}
