//! Reusing idle memory that lies scattered, or with another stream or tag.

use tms::driver::{Stream, Work};
use tms::{Activity, Address, Bytes, Span};

use crate::rig::{Block, CUDA, Contents, DISCARD, HOST, RETAINED, Rig};

on_both_backends!(holes_serve_a_larger_block);

const PIECE: Bytes = Bytes::mib(16);

fn activity(rig: &Rig, tag: &str) -> Activity {
    rig.core.stats(Some(tag)).unwrap().activity
}

/// Leaves `holes` holes of one piece each, and returns the blocks between them.
fn perforate(rig: &Rig, policy: tms::Policy, holes: usize) -> Vec<Block> {
    rig.free(rig.allocate("a", policy, PIECE * 2 * holes).unwrap());
    let pairs = (0..holes).map(|_| {
        (
            rig.allocate("a", policy, PIECE).unwrap(),
            rig.block("a", policy, PIECE, Contents::Constant),
        )
    });
    let (gone, kept): (Vec<_>, _) = pairs.collect();
    for start in gone {
        rig.free(start);
    }
    kept
}

fn holes_serve_a_larger_block(rig: &Rig) {
    let kept = perforate(rig, HOST, 4);
    let large = rig.block("a", HOST, PIECE * 4, Contents::Noise);
    assert_eq!(rig.probe.state().peak, PIECE * 8);
    rig.check(kept.iter().chain([&large]));
}

#[test]
fn idle_memory_moves_between_tags() {
    let rig = Rig::new(CUDA);
    let take_and_free = |tag| {
        let blocks = [(); 3].map(|()| rig.allocate(tag, DISCARD, Bytes::mib(30)).unwrap());
        for start in blocks {
            rig.free(start);
        }
    };
    take_and_free("a");
    take_and_free("b");
    assert!(rig.probe.state().peak <= Bytes::mib(120));

    // Two tags that keep taking turns stop trading.
    for tag in ["a", "b", "a", "b"] {
        take_and_free(tag);
    }
    let calls = rig.probe.state().calls;
    take_and_free("a");
    take_and_free("b");
    assert_eq!(rig.probe.state().calls, calls);
}

#[test]
fn a_step_that_repeats_makes_no_calls() {
    let rig = Rig::new(CUDA);
    let kept = perforate(&rig, HOST, 6);
    let step = || {
        for lens in [[40, 50], [20, 70]] {
            let blocks = lens.map(|len| rig.block("a", HOST, Bytes::mib(len), Contents::Noise));
            rig.check(&blocks);
            for block in blocks {
                rig.free(block.start);
            }
        }
    };
    step();
    step();
    let (calls, before) = (rig.probe.state().calls, activity(&rig, "a"));
    step();
    assert_eq!(rig.probe.state().calls, calls);
    assert_eq!(activity(&rig, "a").driver_calls, before.driver_calls);
    assert!(before.stitches >= 2 && before.stitch_nanos > 0 && before.driver_calls > 0);
    assert!(rig.used() <= PIECE * 13);
    rig.check(&kept);
}

#[test]
fn a_stitched_block_survives_trims_pauses_and_swaps() {
    for step in 0..3 {
        let rig = Rig::new(CUDA);
        let other = rig.block("b", HOST, PIECE * 3, Contents::Constant);
        rig.pause(&["b"]).unwrap();
        let kept = perforate(&rig, RETAINED, 4);
        let stitched = rig.block("a", RETAINED, Bytes::mib(37), Contents::Noise);
        assert_eq!(activity(&rig, "a").stitches, 1);
        match step {
            0 => rig.core.trim(CUDA).unwrap(),
            1 => drop(rig.pause(&["a"]).unwrap()),
            _ => drop(rig.swap(&["a"], &["b"]).unwrap()),
        }
        assert_eq!(rig.stats("a").resident, PIECE * [7, 0, 0][step]);
        let held = rig.probe.state().held;
        assert_eq!(held.mappings, held.handles);
        rig.resume(&[]).unwrap();
        rig.check(kept.iter().chain([&stitched, &other]));
        rig.check_nothing_leaks();
    }
}

#[test]
fn a_trim_waits_for_work_on_a_freed_stitch() {
    let rig = Rig::new(CUDA);
    let kept = perforate(&rig, HOST, 3);
    let stitched = Span::new(rig.allocate("a", HOST, PIECE * 3).unwrap(), PIECE * 3);
    // SAFETY: freeing is ordered after it on the stream.
    unsafe { rig.probe.inner.submit(Stream::default(), Work::Fill(stitched, 7)) }.unwrap();
    rig.free(stitched.start);
    rig.core.trim(CUDA).unwrap();
    assert_eq!(rig.used(), PIECE * 3);
    rig.check(&kept);
}

#[test]
fn a_stream_takes_anothers_memory_after_its_work() {
    let rig = Rig::new(CUDA);
    let route = rig.route("a", DISCARD);
    let streams = [(); 4].map(|()| rig.probe.inner.create_stream().unwrap());
    let mut last = Span::new(Address(0), Bytes::ZERO);
    for (byte, stream) in (1..).zip(streams) {
        last = Span::new(rig.core.allocate(&route, CUDA, stream, PIECE * 4).unwrap(), PIECE * 4);
        for _ in 0..5 - byte {
            // SAFETY: freeing is ordered after it on the stream.
            unsafe { rig.probe.inner.submit(stream, Work::Fill(last, byte)) }.unwrap();
        }
        rig.free(last.start);
    }
    assert_eq!((rig.used(), activity(&rig, "a").stream_waits), (PIECE * 4, 3));
    for stream in streams.into_iter().rev() {
        rig.probe.inner.finish(stream).unwrap();
    }
    assert!(rig.read(last).iter().all(|&byte| byte == 4));
}

#[test]
fn stitches_that_never_repeat_are_let_go() {
    let rig = Rig::new(CUDA);
    let mut rng = fastrand::Rng::with_seed(1);
    let mut blocks = Vec::new();
    for round in 0..3000 {
        blocks.push(rig.allocate("a", DISCARD, Bytes(rng.usize(1 << 20..160 << 20))).unwrap());
        if blocks.len() > 12 {
            rig.free(blocks.swap_remove(rng.usize(..blocks.len())));
        }
        if round % 50 == 0 {
            rig.probe.inner.synchronize().unwrap();
        }
    }
    let stats = rig.core.stats(None).unwrap();
    assert!(stats.activity.stitches > 200, "{stats:?}");
    assert!(stats.peak_resident <= stats.peak_live * 115 / 100, "{stats:?}");
    assert!(rig.probe.state().held.mappings < 1500);
}

#[test]
fn each_call_of_a_stitch_may_fail() {
    for nth in 0.. {
        let rig = Rig::new(CUDA);
        let kept = perforate(&rig, HOST, 2);
        let first = rig.probe.state().calls + nth;
        rig.probe.state().failing = first..first + 1;
        let stitched = rig.allocate("a", HOST, PIECE * 3);
        let trimmed = rig.core.trim(CUDA).and_then(|()| rig.pause(&[]));
        let was_reached = rig.probe.state().calls > first;
        rig.probe.state().failing = 0..0;
        assert!(was_reached || (stitched.is_ok() && trimmed.is_ok()));
        rig.resume(&[]).unwrap();
        let block = rig.block("a", HOST, PIECE * 3, Contents::Constant);
        rig.check(kept.iter().chain([&block]));
        rig.check_nothing_leaks();
        if !was_reached || nth == 16 {
            break;
        }
    }
}

#[test]
fn an_allocation_never_waits_for_another_stream() {
    let rig = Rig::new(CUDA);
    let busy = rig.probe.inner.create_stream().unwrap();
    rig.free(rig.core.allocate(&rig.route("a", DISCARD), CUDA, busy, PIECE * 8).unwrap());
    rig.probe.state().events_hang = true;
    rig.allocate("b", DISCARD, PIECE * 4).unwrap();
    assert_eq!(rig.used(), PIECE * 12);

    rig.probe.state().events_hang = false;
    rig.core.allocate(&rig.route("c", DISCARD), CUDA, busy, PIECE * 8).unwrap();
    assert_eq!(rig.used(), PIECE * 12);
}
