//! Every back-end call fails in turn: no byte is lost, nothing leaks, and a retry succeeds.

use std::cell::RefCell;

use tms::driver::PAGE;
use tms::{Bytes, Policy};

use crate::loading::Checkpoint;
use crate::rig::{Block, Contents, DISCARD, DISK, HOST, MAPPED, RETAINED, Rig};

on_both_backends!(
    in_allocate,
    in_pause,
    in_resume,
    in_a_resume_from_a_checkpoint,
    in_a_load_into_paused_blocks,
    in_swap,
    in_a_swap_that_cannot_be_undone,
    in_a_background_resume,
    in_a_wait_for_a_block,
    in_a_partial_pause,
    in_a_preload,
    in_a_save_in_parts
);

const POLICIES: [Policy; 5] = [DISCARD, HOST, RETAINED, DISK, MAPPED];

/// Runs `step` on a fresh `scene` once for each call that it makes, with `burst` calls failing
/// from that one on. `verify` is told whether the step failed.
fn fail_each_call(
    rig: &Rig,
    burst: usize,
    scene: impl Fn(&Rig) -> Vec<Block>,
    step: impl Fn(&Rig) -> tms::Result<()>,
    verify: impl Fn(&Rig, &[Block], bool),
) {
    let mut failures = 0;
    for nth in 0.. {
        let rig = rig.fresh();
        let blocks = scene(&rig);
        let first = rig.probe.state().calls + nth;
        rig.probe.state().failing = first..first.saturating_add(burst);
        let result = step(&rig);
        let was_reached = rig.probe.state().calls > first;
        rig.probe.state().failing = 0..0;
        if let Err(error) = &result {
            assert!(error.to_string().contains("an injected fault"), "{error}");
            failures += 1;
        }
        verify(&rig, &blocks, result.is_err());
        step(&rig).unwrap();
        rig.resume(&[]).unwrap();
        rig.check(&blocks);
        if burst == 1 {
            rig.check_nothing_leaks();
        }
        if !was_reached {
            break;
        }
    }
    assert!(failures >= 2, "only {failures} faults showed");
}

/// The blocks that must survive. Several extents, with every encoding among them.
fn fill(rig: &Rig, tag: &str, policy: Policy) -> Vec<Block> {
    let parts =
        [(PAGE / 2, Contents::Bf16), (PAGE, Contents::Constant), (Bytes(900), Contents::Noise)];
    let mut blocks = Vec::from(parts.map(|(len, contents)| rig.block(tag, policy, len, contents)));
    if policy == DISCARD {
        blocks.truncate(1);
        rig.core.keep(blocks[0].span()).unwrap();
    }
    blocks
}

/// Wholly resident with its data, or wholly paused.
#[track_caller]
fn check_whole(rig: &Rig, tag: &str, blocks: &[Block]) {
    let stats = rig.stats(tag);
    if rig.core.is_paused(tag).unwrap() {
        assert_eq!(stats.paused, stats.live);
    } else {
        assert_eq!(stats.paused, Bytes::ZERO);
        rig.check(blocks.iter().filter(|b| rig.core.tag_of(b.start).as_deref() == Some(tag)));
    }
}

fn in_allocate(rig: &Rig) {
    let step = |rig: &Rig| rig.allocate("b", HOST, PAGE * 8 + Bytes(1)).map(drop);
    fail_each_call(
        rig,
        1,
        |rig| fill(rig, "a", MAPPED),
        step,
        |rig, _, failed| {
            assert_eq!(rig.stats("b").resident == Bytes::ZERO, failed);
        },
    );
}

fn in_pause(rig: &Rig) {
    for policy in POLICIES {
        let step = |rig: &Rig| rig.pause(&[]).map(drop);
        let scene = |rig: &Rig| {
            [fill(rig, "a", policy), fill(rig, "b", HOST)].into_iter().flatten().collect()
        };
        fail_each_call(rig, 1, scene, step, |rig, blocks, _| {
            assert_eq!(rig.core.is_paused("a").unwrap(), rig.core.is_paused("b").unwrap());
            check_whole(rig, "a", blocks);
        });
    }
}

fn resume(rig: &Rig) -> tms::Result<()> {
    rig.resume(&[]).map(drop)
}

fn check_resume(rig: &Rig, blocks: &[Block], failed: bool) {
    assert_eq!(rig.core.is_paused("a").unwrap(), failed);
    assert_eq!(rig.stats("a").resident == Bytes::ZERO, failed);
    check_whole(rig, "a", blocks);
}

fn in_resume(rig: &Rig) {
    for policy in POLICIES {
        let scene = |rig: &Rig| {
            let mut blocks = fill(rig, "a", policy);
            blocks.push(rig.block("a", HOST, Bytes(5000), Contents::Fp32));
            rig.pause(&[]).unwrap();
            blocks
        };
        fail_each_call(rig, 1, scene, resume, check_resume);
    }
}

fn in_a_resume_from_a_checkpoint(rig: &Rig) {
    let checkpoint = Checkpoint::new();
    for is_first in [true, false] {
        let scene = |rig: &Rig| {
            let mut blocks = checkpoint.place(rig, "a");
            if !is_first {
                rig.resume(&[]).unwrap();
                blocks[1].expected.fill(7);
                rig.write(&blocks[1]);
                rig.pause(&[]).unwrap();
            }
            blocks
        };
        fail_each_call(rig, 1, scene, resume, check_resume);
    }
}

fn in_a_load_into_paused_blocks(rig: &Rig) {
    let (checkpoint, copies, old) = (Checkpoint::new(), RefCell::default(), RefCell::default());
    let scene = |rig: &Rig| {
        let mut blocks = fill(rig, "a", RETAINED);
        let like = |len| rig.block("a", RETAINED, Bytes(len), Contents::Bf16);
        old.replace(Vec::from(Checkpoint::LENS.map(like)));
        let sources = checkpoint.place(rig, "a");
        let starts: Vec<_> = old.borrow().iter().map(|block| block.start).collect();
        copies.replace(sources.iter().map(Block::span).zip(starts.clone()).collect::<Vec<_>>());
        blocks
            .extend(sources.into_iter().zip(starts).map(|(block, start)| Block { start, ..block }));
        blocks
    };
    let step = |rig: &Rig| tms::overwrite(&rig.core, "a", copies.borrow().clone(), true)?.wait();
    let verify = |rig: &Rig, _: &[Block], has_failed: bool| {
        rig.resume(&[]).unwrap();
        if has_failed {
            rig.check(old.borrow().iter());
        }
        rig.pause(&[]).unwrap();
    };
    fail_each_call(rig, 1, scene, |rig| step(rig).map(drop), verify);
}

fn swap_with_faults(rig: &Rig, policy: Policy, burst: usize) {
    let scene = |rig: &Rig| {
        let mut blocks = fill(rig, "in", policy);
        rig.pause(&[]).unwrap();
        blocks.extend(fill(rig, "out", policy));
        // Enough for several batches, so that extents change hands in the middle of the save.
        blocks.extend((0..5).map(|_| rig.block("out", HOST, PAGE, Contents::Noise)));
        blocks
    };
    let step = |rig: &Rig| rig.swap(&["out"], &["in"]).map(drop);
    fail_each_call(rig, burst, scene, step, |rig, blocks, failed| {
        assert_eq!(rig.core.is_paused("in").unwrap(), failed);
        check_whole(rig, "in", blocks);
        if burst == 1 {
            check_whole(rig, "out", blocks);
        }
        check_unpaused(rig, blocks, failed);
        assert!(
            blocks.iter().all(|block| rig.read_backup(block.span()).unwrap() == block.expected)
        );
    });
}

fn in_swap(rig: &Rig) {
    for policy in [DISCARD, RETAINED, MAPPED] {
        swap_with_faults(rig, policy, 1);
    }
}

fn in_a_swap_that_cannot_be_undone(rig: &Rig) {
    for policy in [HOST, MAPPED] {
        swap_with_faults(rig, policy, usize::MAX);
    }
}

fn paused_scene(policy: Policy) -> impl Fn(&Rig) -> Vec<Block> {
    move |rig| {
        let blocks = fill(rig, "a", policy);
        rig.pause(&[]).unwrap();
        blocks
    }
}

fn in_a_background_resume(rig: &Rig) {
    for policy in [RETAINED, DISK, MAPPED] {
        let step = |rig: &Rig| rig.resume_async(&[])?.wait().map(drop);
        fail_each_call(rig, 1, paused_scene(policy), step, |rig, blocks, failed| {
            assert_eq!(rig.core.is_paused("a").unwrap(), failed);
            check_whole(rig, "a", blocks);
        });
    }
}

/// Whatever is not paused afterwards has its contents.
fn check_unpaused(rig: &Rig, blocks: &[Block], _failed: bool) {
    rig.check(blocks.iter().filter(|block| rig.core.paused_tag_of(block.span()).is_none()));
}

fn in_a_wait_for_a_block(rig: &Rig) {
    for policy in [RETAINED, DISK] {
        let first = std::cell::Cell::new(None);
        let scene = |rig: &Rig| {
            let blocks = paused_scene(policy)(rig);
            first.set(Some(blocks[2].span()));
            blocks
        };
        let step = |rig: &Rig| {
            let (pending, stream) = (rig.resume_async(&[])?, tms::driver::Stream::default());
            let waited = rig.core.wait_for(
                &pending,
                Some(first.get().as_slice()),
                Some((rig.device, stream)),
            );
            pending.wait().and(waited)
        };
        fail_each_call(rig, 1, scene, step, check_unpaused);
    }
}

fn in_a_partial_pause(rig: &Rig) {
    for policy in [RETAINED, DISK, MAPPED] {
        let step = |rig: &Rig| rig.pause_part(&["a"], PAGE).map(drop);
        fail_each_call(rig, 1, |rig| fill(rig, "a", policy), step, check_unpaused);
    }
}

fn in_a_preload(rig: &Rig) {
    for policy in [HOST, RETAINED, DISK] {
        let scene = |rig: &Rig| {
            let blocks = fill(rig, "a", policy);
            rig.pause(&["a"]).unwrap();
            blocks
        };
        let step = |rig: &Rig| rig.core.preload("a", rig.device, PAGE * 2);
        fail_each_call(rig, 1, scene, step, |rig, blocks, failed| {
            check_whole(rig, "a", blocks);
            assert!(failed || rig.stats("a").resident == PAGE * 2);
        });
    }
}

/// A later part fails after the extents of an earlier part have been released.
fn in_a_save_in_parts(rig: &Rig) {
    let scene = |rig: &Rig| {
        rig.probe.state().lacks_kernels = true;
        let blocks = [0; 2].map(|_| rig.block("a", RETAINED, Bytes::mib(18), Contents::Noise));
        rig.pause(&[]).and_then(|_| rig.resume(&[])).unwrap();
        blocks.into()
    };
    let step = |rig: &Rig| rig.pause(&[]).map(drop);
    fail_each_call(rig, 1, scene, step, |rig, blocks, _| check_whole(rig, "a", blocks));
}
