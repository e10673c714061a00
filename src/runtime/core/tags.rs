//! Making tags known, checking what is asked of them, and forgetting them.

use std::sync::Arc;

use super::{Core, Route};
use crate::base::error::{Error, MISUSE, Result};
use crate::base::policy::{BackupKind, Policy};
use crate::base::settings::Packing;
use crate::base::units::Bytes;
use crate::driver::{DeviceId, Devices};
use crate::runtime::tag::{Mistake, Tag};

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
        if policy.backup != BackupKind::None {
            *known.backup.lock() = Some(policy);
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

    /// The last policy with a backup that a route into `tag` has had, even if its blocks are gone.
    pub fn backup_of_tag(&self, tag: &str) -> Option<Policy> {
        *self.tags.read().get(tag)?.backup.lock()
    }

    /// Refuses blocks that would take the live bytes of `tag`, known from now on, over `limit`.
    pub fn set_limit(&self, tag: &str, limit: Option<Bytes>) -> Result<()> {
        let tags = self.tags.read();
        // A program may set a limit for each of thousands of new tags, so few names are compared.
        let others = tags.keys().take(100).map(AsRef::as_ref);
        let unknown = (!tags.contains_key(tag)).then(|| Error::unknown_tag(tag, others));
        drop(tags);
        self.route(tag, Policy::default())?.tag.set_limit(limit);
        if let Some(error) = unknown {
            tracing::warn!(target: MISUSE, "a limit is set on {error}");
        }
        Ok(())
    }

    /// Forgets a tag that has no tensors, and gives back all that it holds.
    pub fn remove(&self, name: &str) -> Result<()> {
        let tag = self.find(&[name])?.remove(0);
        let _turn = self.take_turn(&tag);
        self.ipc.catch_up();
        tag.remove().map_err(|error| error.during(format!("remove tag {name:?}")))?;
        let mut tags = self.tags.write();
        if tags.get(name).is_some_and(|known| known.is_removed()) {
            tags.remove(name);
        }
        Ok(())
    }
}
