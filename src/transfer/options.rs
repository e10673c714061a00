//! What one switch is to do about placing backups, packing and staging.

use std::cell::LazyCell;
use std::sync::Arc;

use crate::base::error::Result;
use crate::base::policy::{BackupKind, Policy};
use crate::base::settings::{Packing, Settings};
use crate::base::span_set::SpanSet;
use crate::base::system::headroom::HostRam;
use crate::base::system::pages::disk_room;
use crate::base::units::Bytes;
use crate::driver::Device;
use crate::store::{Placement, ScratchFiles};

pub(crate) type RamGauge = Arc<dyn Fn() -> HostRam + Send + Sync>;

#[derive(Clone)]
#[expect(clippy::struct_excessive_bools, reason = "they are independent options")]
pub(crate) struct Options {
    pub settings: Settings,
    pub files: Arc<ScratchFiles>,
    /// Discarded bytes come back as 0xFF.
    pub is_guarded: bool,
    pub retains_host_backups: bool,
    /// A pause does not save the blocks that start in these addresses, whatever their policy.
    pub discarded: Arc<SpanSet>,
    /// Transfers may take device memory for staging.
    pub may_stage: bool,
    /// Host RAM has run out, so automatic backups go to disk.
    pub must_spill: bool,
    pub host_ram: RamGauge,
}

impl Options {
    /// Whether a backup under `policy` is retained, or `None` if that depends on the host's room.
    pub fn retains(&self, Policy { backup, retain }: Policy) -> Option<bool> {
        match backup {
            BackupKind::Host if self.retains_host_backups => Some(true),
            BackupKind::None | BackupKind::Mapped => retain.or(Some(false)),
            _ => retain,
        }
    }

    /// Places a new backup of `len` bytes. `planned` is the RAM that this switch's other new backups
    /// will take, and it grows by what this one will.
    pub fn place(
        &self,
        policy: Policy,
        device: &Device,
        len: Bytes,
        planned: &mut Bytes,
    ) -> Placement {
        let (ram, with_this) = (LazyCell::new(|| (self.host_ram)()), *planned + len);
        let is_auto = policy.backup == BackupKind::Auto;
        let spills = is_auto
            && !device.traits.is_host
            && (self.must_spill || ram.short_of_reserve(with_this) > Bytes::ZERO);
        let is_on_disk =
            spills || policy.backup == BackupKind::Disk || is_auto && device.traits.is_host;
        // A backup that has spilled is not retained, so that the next pause tries RAM again.
        let has_ample_room = || {
            if is_on_disk {
                !spills && self.disk_room().is_some_and(|room| room >= len * 4)
            } else {
                ram.short_of_ample(with_this) == Bytes::ZERO
            }
        };
        let is_retained = self.retains(policy).unwrap_or_else(has_ample_room);
        *planned = if is_on_disk { *planned } else { with_this };
        Placement { is_on_disk, is_retained }
    }

    pub fn disk_room(&self) -> Option<Bytes> {
        disk_room(&self.settings.disk_directory())
    }

    pub fn packs_on(&self, device: &Device) -> Result<bool> {
        Ok(match self.settings.packing()? {
            Packing::Auto => !device.traits.is_host,
            packing => packing == Packing::On,
        })
    }
}
