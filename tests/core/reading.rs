//! Reading paused blocks into host memory and into other blocks.

use fastrand::Rng;
use tms::driver::{PAGE, Stream};
use tms::{Bytes, Contents as Where, Policy, Span};

use crate::rig::{BACKED, Block, Contents, DISCARD, DISK, HOST, RETAINED, Rig};

on_both_backends!(
    a_paused_block_can_be_read_into_host_memory,
    any_parts_can_be_read_into_other_blocks,
    staging_is_bounded_and_reused_in_order,
    a_backup_outlives_the_reads_that_are_queued,
    a_failed_read_loses_nothing,
);

fn read_into(rig: &Rig, copies: &[(Span, tms::Address)]) -> tms::Result<()> {
    // SAFETY: the destinations are the test's own blocks.
    unsafe { rig.core.read(copies, rig.device, Stream::default()) }
}

/// A resident block that should come to hold what `source` holds.
fn target_for(rig: &Rig, source: &Block) -> Block {
    let start = rig.block("target", DISCARD, source.span().len(), Contents::Constant).start;
    Block { start, expected: source.expected.clone() }
}

fn paused_pair(rig: &Rig, policy: Policy, len: Bytes) -> (Block, Block) {
    let source = rig.block("source", policy, len, Contents::Bf16);
    rig.pause(&["source"]).unwrap();
    let target = target_for(rig, &source);
    (source, target)
}

fn a_paused_block_can_be_read_into_host_memory(rig: &Rig) {
    let blocks = BACKED.map(|policy| rig.block("a", policy, PAGE * 2 + Bytes(77), Contents::Bf16));
    let discarded = rig.block("a", DISCARD, PAGE, Contents::Noise).span();
    assert_eq!(rig.core.contents(blocks[0].span()), Where::Resident);
    rig.pause(&[]).unwrap();
    for block in &blocks {
        let tail = Span::new(block.start + Bytes(3), block.span().len() - Bytes(3));
        assert!(rig.read_backup(tail).unwrap() == block.expected[3..]);
    }
    let places =
        [blocks[0].span(), blocks[4].span(), discarded].map(|span| rig.core.contents(span));
    assert_eq!(places, [Where::Stored, Where::Mapped, Where::Discarded]);
    assert!(rig.read_backup(discarded).unwrap_err().to_string().contains("no backup"));
}

fn any_parts_can_be_read_into_other_blocks(rig: &Rig) {
    let mut rng = Rng::with_seed(12);
    for policy in BACKED {
        let sources = Contents::ALL
            .map(|contents| rig.block("source", policy, PAGE * 2 - Bytes(5), contents));
        rig.pause(&["source"]).unwrap();
        let targets = sources.each_ref().map(|source| target_for(rig, source));
        let mut copies = Vec::new();
        for (source, target) in sources.iter().zip(&targets) {
            let len = source.expected.len();
            let mut cuts = [0, rng.usize(1..len), rng.usize(1..len), len];
            cuts.sort_unstable();
            for pair in cuts.windows(2) {
                let (from, len) = (Bytes(pair[0]), Bytes(pair[1] - pair[0]));
                copies.push((Span::new(source.start + from, len), target.start + from));
            }
        }
        rng.shuffle(&mut copies);
        read_into(rig, &copies).unwrap();
        rig.check(&targets);
        assert!(rig.core.is_paused("source").unwrap());
    }
}

fn staging_is_bounded_and_reused_in_order(rig: &Rig) {
    for policy in [RETAINED, HOST, DISK] {
        let rig = rig.fresh();
        let (source, target) = paused_pair(&rig, policy, Bytes::mib(30));
        let before = rig.used();
        // There is room for one lane only, whose staging has to be used several times over.
        rig.leave_room(Bytes::mib(20));
        read_into(&rig, &[(source.span(), target.start)]).unwrap();
        rig.check([&target]);
        rig.core.finish_reads(rig.device).unwrap();
        assert_eq!(rig.used(), before);
    }
}

fn a_backup_outlives_the_reads_that_are_queued(rig: &Rig) {
    let (source, target) = paused_pair(rig, RETAINED, PAGE * 3);
    read_into(rig, &[(source.span(), target.start)]).unwrap();
    rig.free(source.start);
    assert_eq!(rig.stats("source").host, Bytes::ZERO);
    rig.check([&target]);
}

fn a_failed_read_loses_nothing(rig: &Rig) {
    for policy in [RETAINED, DISK] {
        for nth in 0.. {
            let rig = rig.fresh();
            let (source, target) = paused_pair(&rig, policy, PAGE + Bytes(100));
            let copies = [(source.span(), target.start)];
            let first = rig.probe.state().calls + nth;
            rig.probe.state().failing = first..first + 1;
            if read_into(&rig, &copies).is_ok() && rig.probe.state().calls <= first {
                rig.check([&target]);
                break;
            }
            rig.probe.state().failing = 0..0;
            read_into(&rig, &copies).unwrap();
            rig.resume(&[]).unwrap();
            rig.check([&source, &target]);
            rig.check_nothing_leaks();
        }
    }
}
