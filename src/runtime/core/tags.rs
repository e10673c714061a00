//! Making tags known, checking what is asked of them, and forgetting them.

use std::sync::Arc;

use super::{Core, Route};
use crate::base::error::{Error, MISUSE, Result};
use crate::base::policy::{BackupKind, Policy};
use crate::base::settings::Packing;
use crate::base::units::{Address, Bytes};
use crate::driver::{DeviceId, Devices};
use crate::runtime::tag::{Mistake, Tag};

impl Core {
    /// Makes `tag` known, without choosing a policy for it.
    pub fn declare(&self, tag: &str) -> Result<()> {
        self.named(tag).map(drop)
    }

    /// A route into `tag`, which is known from now on. A policy with a backup becomes the tag's own.
    pub fn route(&self, tag: &str, policy: Policy) -> Result<Route> {
        let route = self.side_route(tag, policy)?;
        if !policy.discards() {
            *route.tag.policy.lock() = Some(policy);
        }
        Ok(route)
    }

    /// The same for a policy that no one has chosen. It becomes the tag's own only if the tag has none.
    pub fn side_route(&self, tag: &str, policy: Policy) -> Result<Route> {
        let tag = self.named(tag)?;
        tag.policy.lock().get_or_insert(policy);
        Ok(Route { tag, policy })
    }

    /// The policy for memory that is to be in `tag`, and that is now at `address` if it exists.
    ///
    /// What the caller has not chosen is never taken away. Memory that is in the tag keeps its policy.
    /// Other memory gets the tag's backup, or else keeps its own. Only new memory is discarded
    /// unasked, in a tag that has never been asked for anything else.
    pub fn policy_for(
        &self,
        tag: &str,
        address: Option<Address>,
        backup: Option<BackupKind>,
        retain: Option<bool>,
    ) -> Policy {
        let (own, of_tag) =
            (address.and_then(|address| self.backup_at(address)), self.policy_of_tag(tag));
        let heap =
            address.and_then(|address| self.heap_at(address)).filter(|heap| &**heap.tag() == tag);
        let usual = match heap {
            Some(heap) => own.or(Some(heap.kind.policy)),
            None => of_tag
                .filter(|policy| !policy.discards())
                .or(own)
                .or(of_tag.filter(|_| address.is_none())),
        };
        usual.unwrap_or(Policy::AUTO).with(backup, retain)
    }

    fn named(&self, tag: &str) -> Result<Arc<Tag>> {
        if tag.is_empty() {
            return Err(Error::InvalidArgument("a tag must not be empty".into()));
        }
        let mut tags = self.tags.write();
        let new = || Arc::new(Tag::new(tag, &self.counters));
        let known = tags.entry(tag.into()).or_insert_with(new);
        if known.is_removed() {
            *known = new();
        }
        Ok(known.clone())
    }

    /// The route of memory that no pause takes.
    pub fn untagged(&self) -> Route {
        Route { tag: self.untagged.clone(), policy: Policy::default() }
    }

    /// Warns if the policy of `route` cannot do on `devices` what it is chosen for.
    pub fn review(&self, Route { tag, policy }: &Route, devices: Devices) {
        let name = &tag.name;
        if policy.retain == Some(true) && policy.discards() && tag.is_new(Mistake::RetainedNothing)
        {
            tracing::warn!(
                target: MISUSE,
                "tag {name:?} has retain=True but no backup, so a pause discards its contents; \
                 leave backup=None out"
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

    /// Whether the last backup that was chosen for `tag` is on disk, even if its blocks are gone.
    pub(crate) fn backs_up_to_disk(&self, tag: &str) -> bool {
        self.policy_of_tag(tag).is_some_and(|policy| policy.backup == BackupKind::Disk)
    }

    fn policy_of_tag(&self, tag: &str) -> Option<Policy> {
        *self.tags.read().get(tag)?.policy.lock()
    }

    /// Refuses blocks that would take the live bytes of `tag`, known from now on, over `limit`.
    pub fn set_limit(&self, tag: &str, limit: Option<Bytes>) -> Result<()> {
        let tags = self.tags.read();
        // A program may set a limit for each of thousands of new tags, so few names are compared.
        let others = tags.keys().take(100).map(AsRef::as_ref);
        let unknown = (!tags.contains_key(tag)).then(|| Error::unknown_tag(tag, others));
        drop(tags);
        self.named(tag)?.set_limit(limit);
        if let Some(error) = unknown {
            tracing::warn!(target: MISUSE, "a limit is set on {error}");
        }
        Ok(())
    }

    /// Forgets a tag that has no tensors, and gives back all that it holds.
    pub fn remove(&self, name: &str) -> Result<()> {
        let tag = self.find(&[name])?.remove(0);
        let _turn = self.take_turn(&tag);
        self.catch_up();
        tag.remove().map_err(|error| error.during(format!("remove tag {name:?}")))?;
        let mut tags = self.tags.write();
        if tags.get(name).is_some_and(|known| known.is_removed()) {
            tags.remove(name);
        }
        Ok(())
    }
}
