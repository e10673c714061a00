//! Costs follow the bytes that a tag holds, and not what has happened to it.

use tms::driver::PAGE;
use tms::{Bytes, Contents as Where};

use crate::rig::{Contents, DISK, MAPPED, RETAINED, Rig};

on_both_backends!(a_little_in_each_pause_takes_few_pages, a_save_in_parts_follows_every_change);

fn a_little_in_each_pause_takes_few_pages(rig: &Rig) {
    for policy in [DISK, RETAINED, MAPPED] {
        let rig = &rig.fresh();
        let mut blocks = Vec::new();
        rig.route("a", policy);
        for _ in 0..30 {
            let paused = rig.stats("a").paused;
            blocks.push(rig.block("a", policy, Bytes(1024), Contents::Noise));
            assert_eq!(rig.stats("a").paused, paused);
            assert!(blocks.len() == 1 || rig.core.contents(blocks[0].span()) != Where::Resident);
            assert!(rig.read_backup(blocks[0].span()).unwrap() == blocks[0].expected);
            rig.resume(&[]).unwrap();
            rig.pause(&[]).unwrap();
        }
        rig.resume(&[]).unwrap();
        rig.check(&blocks);
        assert!(rig.stats("a").resident <= PAGE * 3);
        assert_eq!(rig.probe.state().held.reservations, 1);
    }
}

fn a_save_in_parts_follows_every_change(rig: &Rig) {
    let mut blocks = [0; 4].map(|_| rig.block("a", RETAINED, Bytes::mib(17), Contents::Noise));
    rig.pause(&[]).unwrap();
    let held = rig.stats("a").host;
    for (index, contents) in [(0, Contents::Noise), (3, Contents::Constant), (3, Contents::Noise)] {
        rig.resume(&[]).unwrap();
        rig.check(&blocks);
        blocks[index].expected = contents.generate(17 << 20, index as u64);
        rig.write(&blocks[index]);
        assert!(rig.pause(&[]).unwrap().copied <= Bytes::mib(18));
        assert_eq!(rig.stats("a").host, held);
    }
    rig.resume(&[]).unwrap();
    rig.check(&blocks);
}
