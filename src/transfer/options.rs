//! What one switch is to do about packing, retaining and staging.

use std::sync::Arc;

use crate::base::error::Result;
use crate::base::policy::{BackupKind, Policy};
use crate::base::settings::{Packing, Settings};
use crate::base::span_set::SpanSet;
use crate::driver::Device;
use crate::store::ScratchFiles;

#[derive(Clone)]
pub(crate) struct Options {
    pub settings: Settings,
    pub files: Arc<ScratchFiles>,
    /// Discarded bytes come back as 0xFF.
    pub is_guarded: bool,
    pub retains_host_backups: bool,
    /// A pause does not save the blocks that start in these addresses, whatever their policy.
    pub discarded: Option<Arc<SpanSet>>,
    /// Transfers may take device memory for staging.
    pub may_stage: bool,
}

impl Options {
    pub fn apply_to(&self, Policy { backup, retain }: Policy) -> Policy {
        Policy {
            backup,
            retain: retain || (self.retains_host_backups && backup == BackupKind::Host),
        }
    }

    pub fn packs_on(&self, device: &Device) -> Result<bool> {
        Ok(match self.settings.packing()? {
            Packing::Auto => !device.traits.is_host,
            packing => packing == Packing::On,
        })
    }
}
