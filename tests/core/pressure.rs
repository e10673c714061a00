//! Automatic backups, on a host whose room for them changes.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use tms::driver::DeviceId;
use tms::{Bytes, HostRam, Policy};

use crate::rig::{Block, CUDA, Contents, RETAINED, Rig, eventually};

const LEN: Bytes = Bytes::mib(8);
const TOTAL: Bytes = Bytes::mib(400);

/// A host whose RAM is taken by the core's backups and by another program.
struct Host {
    rig: Rig,
    others: Arc<AtomicUsize>,
}

impl Host {
    fn new() -> Self {
        let (rig, others) = (Rig::new(CUDA), Arc::<AtomicUsize>::default());
        let (core, taken) = (Arc::downgrade(&rig.core), others.clone());
        rig.core.set_ram_gauge(move || {
            let own = core.upgrade().map_or(0, |core| core.stats(None).unwrap().usage.host.0);
            HostRam {
                available: Bytes(TOTAL.0.saturating_sub(own + taken.load(Relaxed))),
                total: TOTAL,
            }
        });
        Self { rig, others }
    }

    /// Leaves `mib` for the backups and for the reserve, which is 20 MiB. Ample room is 80 MiB.
    fn leave(&self, mib: usize) {
        self.others.store(TOTAL.0 - Bytes::mib(mib).0, Relaxed);
    }

    /// A resident block that has been paused once.
    fn cycled(&self, tag: &str, policy: Policy) -> Block {
        let block = self.rig.block(tag, policy, LEN, Contents::Noise);
        self.rig.pause(&[tag]).unwrap();
        self.rig.resume(&[tag]).unwrap();
        block
    }

    fn place_of(&self, tag: &str) -> (bool, bool) {
        let usage = self.rig.stats(tag);
        (usage.host > Bytes::ZERO, usage.disk > Bytes::ZERO)
    }
}

const IN_RAM: (bool, bool) = (true, false);
const ON_DISK: (bool, bool) = (false, true);
const NOWHERE: (bool, bool) = (false, false);

#[test]
fn the_room_decides_where_a_backup_goes_and_whether_it_stays() {
    for (room, paused, resumed) in
        [(200, IN_RAM, IN_RAM), (50, IN_RAM, NOWHERE), (25, ON_DISK, NOWHERE)]
    {
        let host = Host::new();
        host.leave(room);
        let block = host.rig.block("a", Policy::AUTO, LEN, Contents::Noise);
        host.rig.pause(&[]).unwrap();
        assert_eq!(host.place_of("a"), paused);
        host.rig.resume(&[]).unwrap();
        assert_eq!(host.place_of("a"), resumed);
        host.rig.check([&block]);
    }
}

#[test]
fn the_backups_of_one_pause_share_the_room() {
    let host = Host::new();
    host.leave(32);
    let blocks = ["a", "b"].map(|tag| host.rig.block(tag, Policy::AUTO, LEN, Contents::Noise));
    host.rig.pause(&[]).unwrap();
    assert_eq!([host.place_of("a"), host.place_of("b")], [IN_RAM, ON_DISK]);
    host.rig.resume(&[]).unwrap();
    host.rig.check(&blocks);
}

#[test]
fn a_pause_takes_the_room_of_a_resident_tag_s_backup() {
    let host = Host::new();
    host.leave(92);
    let blocks = [host.cycled("a", Policy::AUTO), host.cycled("b", Policy::AUTO)];
    assert_eq!([host.place_of("a"), host.place_of("b")], [NOWHERE, IN_RAM]);
    host.rig.pause(&["a"]).unwrap();
    host.rig.resume(&["a"]).unwrap();
    host.rig.check(&blocks);
}

#[test]
fn pressure_from_elsewhere_takes_retained_backups_and_then_spills() {
    let host = Host::new();
    let blocks = [("resident", Policy::AUTO), ("paused", Policy::AUTO), ("chosen", RETAINED)]
        .map(|(tag, policy)| host.cycled(tag, policy));
    host.rig.pause(&["paused"]).unwrap();
    host.leave(60);
    eventually(|| host.place_of("resident") == NOWHERE);
    assert_eq!(host.place_of("paused"), IN_RAM);
    host.leave(20);
    eventually(|| host.place_of("paused") == ON_DISK);
    assert_eq!(host.place_of("chosen"), IN_RAM);
    host.rig.resume(&[]).unwrap();
    host.rig.check(&blocks);
}

#[test]
fn a_cpu_tag_goes_to_disk() {
    let host = Host { rig: Rig::new(DeviceId::Cpu), others: Arc::default() };
    let block = host.cycled("a", Policy::AUTO);
    assert_eq!(host.place_of("a"), ON_DISK);
    host.rig.check([&block]);
}
