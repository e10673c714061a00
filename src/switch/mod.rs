//! Pause, resume and swap: one procedure, with some heaps leaving and some arriving.

mod pending;
mod side;
mod supply;
mod turns;

use std::sync::Arc;
use std::time::Duration;

pub use self::pending::Pending;
use self::side::Side;
pub(crate) use self::supply::{Early, Supply};
pub(crate) use self::turns::{Turn, Turns};
use crate::device::{self, Device, Marker};
use crate::error::Result;
use crate::heap::{Arena, Heap, State};
use crate::policy::{BackupKind, Policy};
use crate::settings::{Packing, Settings};
use crate::system::parallel;
use crate::tag::Tag;
use crate::transfer::MOST_STAGING;
use crate::units::Bytes;

/// What a pause, a resume or a swap did.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Report {
    /// The live bytes that were paused or resumed.
    pub bytes: Bytes,
    /// The bytes that went to or came from backups.
    pub copied: Bytes,
    /// How long it took.
    pub duration: Duration,
}

#[derive(Clone)]
pub(crate) struct Options {
    pub settings: Settings,
    pub is_guarded: bool,
    pub retains_host_backups: bool,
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

/// Told of markers behind which a resume will be complete.
pub(crate) type Queued<'a> = &'a (dyn Fn(Vec<Marker>) + Sync);

/// Pauses some tags and resumes others. The caller holds a [`Turn`] for them all.
///
/// If saving fails, nothing changes. If only resuming does, the tags that were to be paused are.
pub(crate) fn run(
    pause: &[Arc<Tag>],
    resume: &[Arc<Tag>],
    mut options: Options,
    queued: Option<Queued<'_>>,
    report: &mut Report,
) -> Result<()> {
    let is_paused = |arena: &Arena| arena.state == State::Paused;
    let (leaving, arriving) = (heaps(pause, Arena::can_leave), heaps(resume, is_paused));
    // Kernels may be using a mapped heap although it is paused.
    let mapped = arriving.iter().filter(|heap| heap.kind.policy.backup == BackupKind::Mapped);
    let busy = leaving.iter().chain(mapped).map(|heap| &heap.device);
    // The long wait happens before the locks are taken, so that it holds up no `free`.
    device::synchronize_all(busy.clone())?;
    let mut locks: Vec<_> = leaving.iter().chain(&arriving).map(|heap| heap.lock()).collect();
    let mut arenas = locks.iter_mut().map(|lock| &mut **lock);
    let outgoing = arenas.by_ref().take(leaving.len()).filter(|arena| arena.can_leave());
    let mut outgoing = Side::new(pause, outgoing);
    let mut incoming = Side::new(resume, arenas.filter(|arena| is_paused(arena)));
    device::synchronize_all(busy.chain(outgoing.devices()))?;
    outgoing.prepare_to_leave()?;

    let announce = |markers| {
        for heap in &arriving {
            heap.announce_resumed();
        }
        queued.inspect(|queued| queued(markers));
    };
    let announce = queued.map(|_| &announce as Queued<'_>);
    let supply = budget(&outgoing, &incoming, &mut options)?;
    let (departure, restored) = if outgoing.is_empty() || incoming.is_empty() {
        let departure = outgoing.leave(&options, &supply, false);
        let provided = incoming.provide(&supply);
        (departure, provided.and_then(|()| incoming.restore(&options, &supply, announce)))
    } else {
        parallel::join(
            || outgoing.leave(&options, &supply, true),
            || incoming.restore(&options, &supply, announce),
        )
    };
    drop(supply);

    let departure = departure.inspect_err(|_| {
        incoming.retreat();
        outgoing.stay(&options);
    })?;
    report.bytes += departure.bytes;
    report.copied += departure.copied;
    report.copied += departure.vacated.and(restored).inspect_err(|_| incoming.retreat())?;
    report.bytes += incoming.open(&options);
    Ok(())
}

/// In one order for both sides of a swap, so that like extents are handed to like.
fn heaps(tags: &[Arc<Tag>], chosen: impl Fn(&Arena) -> bool) -> Vec<Arc<Heap>> {
    let all = tags.iter().flat_map(|tag| tag.heaps());
    let mut heaps: Vec<_> = all.filter(|heap| chosen(&heap.lock())).collect();
    heaps.sort_by_key(|heap| (heap.device.id, heap.kind.class));
    heaps
}

/// Checks that the incoming heaps will fit, and lets them create only what the outgoing ones will
/// not hand over. So a swap never holds more than the larger side.
fn budget(outgoing: &Side<'_>, incoming: &Side<'_>, options: &mut Options) -> Result<Supply> {
    let mut credits = Vec::new();
    for device in device::distinct(incoming.devices()) {
        // A plain resume on a GPU finds out by trying.
        if outgoing.is_empty() && !device.traits.is_host {
            continue;
        }
        let freed =
            outgoing.sum_on(device.id, |arena| arena.usage().resident - arena.shared_bytes());
        let extra = incoming.sum_on(device.id, Arena::shortfall).saturating_sub(freed);
        if extra > Bytes::ZERO {
            device.require(extra)?;
            options.may_stage &= extra + MOST_STAGING <= device.backend.available();
        }
        credits.push((device.id, extra));
    }
    Ok(Supply::new(credits))
}
