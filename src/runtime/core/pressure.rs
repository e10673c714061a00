//! Giving host RAM back when the host runs short of it.
//!
//! The kernel cannot reclaim a backup, and kills a process instead. So while there are backups that
//! could leave RAM, a thread looks at the host's room a few times a second.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};
use std::thread;
use std::time::Duration;

use super::Core;
use crate::base::error::{Error, Result, contain_panic};
use crate::base::policy::BackupKind;
use crate::base::system::headroom::HostRam;
use crate::base::system::{background, parallel};
use crate::base::units::Bytes;
use crate::driver::DeviceId;
use crate::heap::Heap;
use crate::transfer::Options;

const INTERVAL: Duration = Duration::from_millis(100);

/// How long the thread rests after a backup has failed to move to disk.
const AFTER_FAILURE: Duration = Duration::from_secs(10);

impl Core {
    /// Has the core place its backups by what `gauge` says of the host's RAM.
    pub fn set_ram_gauge(&self, gauge: impl Fn() -> HostRam + Send + Sync + 'static) {
        *self.ram_gauge.lock() = Arc::new(gauge);
    }

    /// Gives up retained backups until the host has ample room for the new backups of `leaving`.
    pub(super) fn make_host_room(&self, leaving: &[Arc<Heap>], options: &Options) {
        let needs_ram = |heap: &&Arc<Heap>| match heap.kind.policy.backup {
            BackupKind::Auto => !heap.device.traits.is_host,
            kind => kind == BackupKind::Host,
        };
        let footprints = leaving.iter().filter(needs_ram).map(|heap| heap.footprint());
        let new = footprints
            .filter(|footprint| footprint.spillable == Bytes::ZERO)
            .map(|footprint| footprint.resident)
            .sum();
        if new > Bytes::ZERO {
            self.give_up_backups((options.host_ram)().short_of_ample(new), false, leaving, options);
        }
    }

    /// Whether RAM can take `len` more, once retained backups have given way to it.
    pub(crate) fn has_host_room(&self, len: Bytes) -> Result<bool> {
        let options = self.options()?;
        self.give_up_backups((options.host_ram)().short_of_ample(len), false, &[], &options);
        Ok((options.host_ram)().short_of_reserve(len) == Bytes::ZERO)
    }

    /// Gives up the retained backups that stand in the way of what has failed with `error`, and
    /// returns whether there were any.
    pub(super) fn give_way(&self, error: &Error) -> bool {
        let is_on_disk = match error.cause() {
            Error::Disk { .. } => true,
            Error::OutOfHostMemory { .. } | Error::OutOfMemory { device: DeviceId::Cpu, .. } => {
                false
            }
            _ => return false,
        };
        let give_up = |options| self.give_up_backups(Bytes::MAX, is_on_disk, &[], &options);
        self.options().is_ok_and(|options| give_up(options) > Bytes::ZERO)
    }

    /// Starts the thread, unless it is running or none of `heaps` has a backup that could leave RAM.
    pub(super) fn watch_pressure(self: &Arc<Self>, mut heaps: impl Iterator<Item = Arc<Heap>>) {
        if heaps.any(|heap| could_leave_ram(&heap)) && !self.is_watching_pressure.swap(true, SeqCst)
        {
            let core = Arc::downgrade(self);
            if parallel::named().spawn(move || watch(&core)).is_err() {
                self.is_watching_pressure.store(false, SeqCst);
            }
        }
    }

    /// Frees `wanted` bytes if it can, from heaps other than `spared`, and returns what it has freed.
    fn give_up_backups(
        &self,
        wanted: Bytes,
        is_on_disk: bool,
        spared: &[Arc<Heap>],
        options: &Options,
    ) -> Bytes {
        let mut freed = Bytes::ZERO;
        if wanted == Bytes::ZERO {
            return freed;
        }
        for heap in self.tagged_heaps() {
            if freed < wanted && !spared.iter().any(|other| Arc::ptr_eq(other, &heap)) {
                freed += heap.give_up_backup(is_on_disk, options);
            }
        }
        if freed > Bytes::ZERO {
            tracing::info!(
                "the host is short of room, so {freed} of retained backups are given up"
            );
            background::wait(Duration::from_secs(2));
        }
        freed
    }

    /// Gives up retained backups, and if that is not enough, moves one tag's automatic backups to disk.
    fn relieve_pressure(&self) -> Result<()> {
        let options = self.options()?;
        let ram = (options.host_ram)();
        if self.give_up_backups(ram.short_of_ample(Bytes::ZERO), false, &[], &options) > Bytes::ZERO
            || ram.short_of_reserve(Bytes::ZERO) == Bytes::ZERO
        {
            return Ok(());
        }
        let room = options.disk_room().unwrap_or_default();
        let can_spill = |heap: &Arc<Heap>| {
            let footprint = heap.footprint();
            heap.kind.policy.backup == BackupKind::Auto
                && footprint.is_paused
                && (Bytes(1)..room).contains(&footprint.spillable)
        };
        let largest =
            self.tagged_heaps().filter(can_spill).max_by_key(|heap| heap.footprint().spillable);
        let Some(heap) = largest else { return Ok(()) };
        let _turn = self.take_turn(&self.find(&[heap.tag()])?[0]);
        self.require_running()?;
        tracing::warn!(
            "the host is short of RAM, so a backup of tag {:?} moves to disk",
            heap.tag()
        );
        heap.check_out().spill(&options)?;
        background::wait(Duration::from_secs(2));
        Ok(())
    }

    fn tagged_heaps(&self) -> impl Iterator<Item = Arc<Heap>> {
        self.all_tags().into_iter().flat_map(|tag| tag.heaps())
    }
}

fn could_leave_ram(heap: &Heap) -> bool {
    let policy = heap.kind.policy;
    heap.footprint().spillable > Bytes::ZERO
        && (policy.backup == BackupKind::Auto || policy.retain.is_none())
}

fn watch(core: &Weak<Core>) {
    while let Some(core) = core.upgrade().filter(|core| core.require_running().is_ok()) {
        if !core.tagged_heaps().any(|heap| could_leave_ram(&heap)) {
            core.is_watching_pressure.store(false, SeqCst);
            // A switch that has ended since that look has counted on this thread.
            return core.watch_pressure(core.tagged_heaps());
        }
        let relieved = contain_panic(|| core.relieve_pressure());
        let rest = relieved.map_or_else(
            |error| {
                tracing::warn!("cannot free host RAM: {error}");
                AFTER_FAILURE
            },
            |()| INTERVAL,
        );
        drop(core);
        thread::sleep(rest);
    }
}
