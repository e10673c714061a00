//! Pausing part of a tag, and evicting only what a request needs.

use tms::driver::Devices;
use tms::{Bytes, Contents as Where, Meter, Policy, Residency, Terms};

use crate::residency::lease;
use crate::rig::{BACKED, Block, Contents, DISCARD, RETAINED, Rig};

on_both_backends!(
    a_part_goes_and_the_rest_stays_usable,
    what_is_used_last_goes_first,
    earlier_tags_and_discarded_blocks_go_first,
    a_miss_moves_only_what_does_not_fit,
);

const LAYER: Bytes = Bytes::mib(16);

fn layers(rig: &Rig, tag: &str, policy: Policy) -> [Block; 4] {
    [0; 4].map(|_| rig.block(tag, policy, LAYER, Contents::Noise))
}

fn paused(rig: &Rig, blocks: &[Block]) -> Vec<bool> {
    blocks.iter().map(|block| rig.core.contents(block.span()) != Where::Resident).collect()
}

fn a_part_goes_and_the_rest_stays_usable(rig: &Rig) {
    for policy in BACKED {
        let rig = &rig.fresh();
        let mut blocks = layers(rig, "a", policy);
        assert_eq!(rig.pause_part(&["a"], Bytes::ZERO).unwrap().bytes, Bytes::ZERO);
        assert!(!rig.core.is_paused("a").unwrap());
        for count in 1..=2 {
            assert_eq!(rig.pause_part(&["a"], LAYER - Bytes(1)).unwrap().bytes, LAYER);
            assert_eq!(rig.stats("a").resident, LAYER * (4 - count));
        }
        let allocated =
            rig.core.ledger(rig.device, |ledger| ledger.total(Meter::Allocated).current);
        assert_eq!(allocated.unwrap(), 32 << 20);
        assert_eq!(paused(rig, &blocks), [false, false, true, true]);
        assert!(
            blocks.iter().all(|block| rig.read_backup(block.span()).unwrap() == block.expected)
        );
        blocks[0].expected.reverse();
        rig.write(&blocks[0]);
        assert_eq!(rig.resume(&[]).unwrap().bytes, LAYER * 2);
        rig.check(&blocks);
    }
}

fn what_is_used_last_goes_first(rig: &Rig) {
    let blocks = layers(rig, "a", RETAINED);
    rig.core.set_order(&[3, 0, 2].map(|index| blocks[index].span()));
    rig.pause_part(&["a"], LAYER * 2).unwrap();
    assert_eq!(paused(rig, &blocks), [false, true, true, false]);
}

fn earlier_tags_and_discarded_blocks_go_first(rig: &Rig) {
    let policies = [("b", RETAINED), ("b", DISCARD), ("a", RETAINED)];
    let blocks = policies.map(|(tag, policy)| rig.block(tag, policy, LAYER, Contents::Noise));
    rig.pause_part(&["b", "a"], LAYER).unwrap();
    assert_eq!(paused(rig, &blocks), [false, true, false]);
    assert!(!rig.core.is_paused("a").unwrap());
    assert_eq!(rig.pause_part(&["b", "a"], Bytes::gib(1)).unwrap().bytes, LAYER * 2);
}

fn a_miss_moves_only_what_does_not_fit(rig: &Rig) {
    rig.probe.state().lacks_kernels = true;
    let models = ["a", "b", "c"].map(|tag| {
        let blocks = layers(rig, tag, RETAINED);
        rig.pause(&[tag]).map(|_| (tag, blocks)).unwrap()
    });
    let (budget, devices) = (LAYER * 11, Devices::One(rig.device));
    let terms = Terms { budget, devices, idle_timeout: None, host_budget: None, is_partial: true };
    let residency = Residency::new(rig.core.clone(), terms).unwrap();
    rig.leave_room(Bytes::gib(1));
    for (turn, (tag, blocks)) in models.iter().cycle().take(9).enumerate() {
        assert_eq!(rig.stats(tag).paused, LAYER * if turn < 3 { 4 } else { 1 });
        let _lease = lease(&residency, tag);
        rig.check(blocks);
    }
    assert_eq!(rig.probe.state().peak, budget);
}
