//! Making tags known, checking what is asked of them, and forgetting them.

use std::sync::Arc;

use super::{Core, Route};
use crate::backend::{DeviceId, Devices};
use crate::error::{Error, MISUSE, Result};
use crate::policy::{BackupKind, Policy};
use crate::settings::Packing;
use crate::tag::{Mistake, Tag};
use crate::units::Bytes;

impl Core {
    /// A route into `tag`, which is known from now on.
    pub fn route(&self, tag: &str, policy: Policy) -> Result<Route> {
        if tag.is_empty() {
            return Err(Error::InvalidArgument("a tag must not be empty".into()));
        }
        let mut tags = self.tags.write();
        let new = || Arc::new(Tag::new(tag, &self.counters));
        let known = tags.entry(tag.into()).or_insert_with(new);
        if known.is_removed() {
            *known = new();
        }
        Ok(Route { tag: known.clone(), policy })
    }

    /// The route of memory that no pause takes.
    pub fn untagged(&self) -> Route {
        Route { tag: self.untagged.clone(), policy: Policy::default() }
    }

    /// Warns if the policy of `route` cannot do on `devices` what it is chosen for.
    pub fn review(&self, Route { tag, policy }: &Route, devices: Devices) {
        let name = &tag.name;
        if policy.retain
            && policy.backup == BackupKind::None
            && tag.is_new(Mistake::RetainedNothing)
        {
            tracing::warn!(
                target: MISUSE,
                "tag {name:?} has retain=True but no backup, so a pause discards its contents; \
                 add backup=\"host\" or backup=\"disk\""
            );
        }
        let stays_in_ram = || match policy.backup {
            BackupKind::Host => self.settings().packing().ok() != Some(Packing::On),
            kind => kind == BackupKind::Mapped,
        };
        if devices.cover(DeviceId::Cpu) && stays_in_ram() && tag.is_new(Mistake::CpuBackupInRam) {
            tracing::warn!(
                target: MISUSE,
                "tag {name:?} has CPU tensors with backup={:?}, so a pause frees no RAM; \
                 use backup=\"disk\"",
                policy.backup.name()
            );
        }
    }

    /// The policy of the first tensors in `tag` that have a backup, if any have.
    pub fn backup_of_tag(&self, tag: &str) -> Option<Policy> {
        let heaps = self.tags.read().get(tag)?.heaps();
        let backed = heaps.iter().filter(|heap| heap.kind.policy.backup != BackupKind::None);
        backed.filter(|heap| !heap.lock().is_empty()).map(|heap| heap.kind.policy).next()
    }

    /// Refuses blocks that would take the live bytes of `tag`, known from now on, over `limit`.
    pub fn set_limit(&self, tag: &str, limit: Option<Bytes>) -> Result<()> {
        let unknown = self.find(&[tag]).err();
        self.route(tag, Policy::default())?.tag.set_limit(limit);
        if let Some(error) = unknown {
            tracing::warn!(target: MISUSE, "a limit is set on {error}");
        }
        Ok(())
    }

    /// Forgets a tag that has no tensors, and gives back all that it holds.
    pub fn remove(&self, name: &str) -> Result<()> {
        let tag = self.find(&[name])?.remove(0);
        let turn = self.turns.join(vec![tag.name.clone()]);
        turn.wait();
        self.ipc.catch_up();
        tag.remove().map_err(|error| error.during(format!("remove tag {name:?}")))?;
        let mut tags = self.tags.write();
        if tags.get(name).is_some_and(|known| known.is_removed()) {
            tags.remove(name);
        }
        Ok(())
    }
}
