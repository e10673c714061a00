//! The lease that a forward pass takes by itself.

use std::any::Any;
use std::sync::Arc;
use std::time::Duration;

use super::{Lease, Owner, Readiness, Shared};
use crate::base::error::Result;
use crate::runtime::core::Core;
use crate::runtime::tag::{Leased, Manager, Tag};

/// Keeps tags from being paused. A tag that a residency manages first gets its room from that residency.
pub struct PassLease {
    managed: Vec<Lease>,
    _unmanaged: Vec<Leased>,
}

impl PassLease {
    /// Asks for the lease. It waits only for the pauses of tags that no residency manages.
    pub fn request(core: &Core, tags: &[&str]) -> Result<Self> {
        // A tag may have been removed, or belong to the process that forked this one.
        let tags: Vec<_> = tags.iter().filter_map(|&name| core.find(&[name]).ok()?.pop()).collect();
        let (mut groups, mut unmanaged) = (Vec::<(Arc<Shared>, Vec<&str>)>::new(), Vec::new());
        for tag in &tags {
            let Some(manager) = manager_of(tag) else {
                unmanaged.push(core.lease(tag)?);
                continue;
            };
            match groups.iter_mut().find(|(known, _)| Arc::ptr_eq(known, &manager)) {
                Some((_, names)) => names.push(&tag.name),
                None => groups.push((manager, vec![&tag.name])),
            }
        }
        let request = |(manager, names): (Arc<Shared>, Vec<_>)| {
            manager.request(&names, Owner::this_thread(), Readiness::Pass)
        };
        let managed = groups.into_iter().map(request).collect::<Result<_>>()?;
        Ok(Self { managed, _unmanaged: unmanaged })
    }

    /// Whether each residency has granted its part within `timeout`.
    pub fn wait(&self, timeout: Duration) -> Result<bool> {
        self.managed.iter().try_fold(true, |so_far, lease| Ok(so_far && lease.wait(timeout)?))
    }
}

impl Manager for Shared {
    fn manages(&self, tag: &str) -> bool {
        let table = self.table.lock();
        !table.is_closed && table.tags.get(tag).is_some()
    }
}

pub(super) fn manager_of(tag: &Tag) -> Option<Arc<Shared>> {
    let manager: Arc<dyn Any + Send + Sync> = tag.current_manager()?;
    manager.downcast().ok()
}
