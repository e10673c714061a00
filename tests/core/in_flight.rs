//! What can be done while a switch is running. The back end holds each switch at a chosen call.

use std::thread;

use tms::driver::{PAGE, Stream};
use tms::{Bytes, Owner, Pending, Policy, Readiness, Span};

use crate::residency::{LONG, MODEL, SHORT, models, open, request};
use crate::rig::{BACKED, Block, CUDA, Contents, DISCARD, DISK, MAPPED, RETAINED, Rig};

on_both_backends!(
    blocks_and_queries_never_wait_for_a_copy,
    a_resume_follows_the_order_of_use,
    a_block_that_is_waited_for_goes_first,
    a_stream_is_held_for_a_tag_of_any_parts,
    a_swap_can_be_overlapped,
    waking_joins_a_resume_or_starts_one,
    an_early_lease_comes_before_the_data,
    a_resume_that_is_not_confirmed_keeps_its_backup,
    a_failure_keeps_what_was_written_after_a_wait,
    a_capture_waits_for_a_pause_that_has_begun,
);

const LAYER: Bytes = Bytes::mib(16);

/// The blocks of a paused tag that takes many batches to resume.
fn layers(rig: &Rig, tag: &str) -> Vec<Block> {
    let blocks = (0..10).map(|_| rig.block(tag, DISK, LAYER, Contents::Noise)).collect();
    rig.pause(&[tag]).unwrap();
    blocks
}

/// Waits for `block` on a new stream, and checks it there.
fn use_early(rig: &Rig, pending: &Pending, block: &Block) {
    let stream = rig.new_stream();
    rig.core.wait_for(pending, Some(&[block.span()]), Some((rig.device, stream))).unwrap();
    assert_eq!(rig.core.paused_tag_of(block.span()), None);
    rig.check_on(stream, [block]);
}

fn blocks_and_queries_never_wait_for_a_copy(rig: &Rig) {
    for (policy, pauses) in BACKED[..4].iter().flat_map(|&policy| [(policy, true), (policy, false)])
    {
        let rig = &rig.fresh();
        let [kept, doomed] = [0; 2].map(|_| rig.block("a", policy, PAGE * 2, Contents::Bf16));
        if !pauses {
            rig.pause(&["a"]).unwrap();
        }
        let new = thread::scope(|scope| {
            // The CPU restores with no call to its back end but those that map its pages.
            let (call, allowed) =
                if pauses || rig.device == CUDA { ("submit", 0) } else { ("map", 2) };
            let stalled = rig.probe.stall(call, allowed);
            scope.spawn(|| if pauses { rig.pause(&[]) } else { rig.resume(&[]) }.unwrap());
            stalled.wait_until_reached();
            rig.free(doomed.start);
            assert_eq!(rig.stats("a").live, PAGE * 2);
            assert_eq!(rig.core.paused_tag_of(kept.span()).as_deref(), Some("a"));
            rig.core.trim_all().unwrap();
            assert!(rig.core.held_on(rig.device) >= PAGE * 2);
            assert!(rig.core.segments(rig.device).iter().all(|segment| segment.blocks.is_empty()));
            rig.block("a", policy, PAGE * 2, Contents::Noise)
        });
        rig.check([&new]);
        rig.resume(&[]).unwrap();
        rig.check([&kept, &new]);
        rig.pause(&[]).unwrap();
        rig.resume(&[]).unwrap();
        assert_eq!(rig.stats("a").resident, PAGE * 4);
    }
}

/// The numbers of `blocks`, in the order in which a resume has last given them memory.
fn order_of_arrival(rig: &Rig, blocks: &[Block]) -> Vec<usize> {
    let mapped = rig.probe.state().mapped.clone();
    let mut numbers: Vec<_> = (0..blocks.len()).collect();
    numbers.sort_by_key(|&number| mapped.iter().rposition(|&start| start == blocks[number].start));
    numbers
}

fn a_resume_follows_the_order_of_use(rig: &Rig) {
    let blocks = layers(rig, "a");
    rig.core.set_order(&[blocks[3].span()]);
    rig.core.set_order(&[blocks[9].span(), blocks[7].span()]);
    rig.resume(&["a"]).unwrap();
    assert_eq!(order_of_arrival(rig, &blocks), [9, 7, 3, 0, 1, 2, 4, 5, 6, 8]);
    rig.check(&blocks);
}

fn a_block_that_is_waited_for_goes_first(rig: &Rig) {
    let blocks = layers(rig, "a");
    let stalled = rig.probe.stall("map", 0);
    let pending = rig.resume_async(&["a"]).unwrap();
    stalled.wait_until_reached();
    thread::scope(|scope| {
        scope.spawn(|| rig.core.wait_for(&pending, Some(&[blocks[9].span()]), None).unwrap());
        thread::sleep(SHORT * 10);
        drop(stalled);
    });
    rig.check(&blocks[9..]);
    pending.wait().unwrap();
    assert!(order_of_arrival(rig, &blocks)[..3].contains(&9));
    rig.check(&blocks);
}

fn a_stream_is_held_for_a_tag_of_any_parts(rig: &Rig) {
    let kept = [PAGE * 3, Bytes(5000)].map(|len| rig.block("a", RETAINED, len, Contents::Bf16));
    let _scratch = [PAGE, Bytes(9)].map(|len| rig.block("a", DISCARD, len, Contents::Noise));
    let other = rig.block("b", RETAINED, PAGE, Contents::Fp32);
    rig.pause(&[]).unwrap();
    let (_stalled, stream) = (rig.probe.stall("finish", 0), rig.new_stream());
    let pending = rig.resume_async(&[]).unwrap();
    rig.core.wait_for(&pending, None, Some((rig.device, stream))).unwrap();
    assert!(!pending.is_done());
    rig.check_on(stream, kept.iter().chain([&other]));
}

fn a_swap_can_be_overlapped(rig: &Rig) {
    let arriving = [0; 3].map(|_| rig.block("in", RETAINED, LAYER, Contents::Noise));
    rig.pause(&[]).unwrap();
    let leaving = [0; 3].map(|_| rig.block("out", RETAINED, LAYER, Contents::Noise));
    rig.core.set_order(&[arriving[2].span(), arriving[0].span()]);
    rig.leave_room(Bytes::ZERO);
    let pending = rig.swap_async(&["out"], &["in"]).unwrap();
    for index in [2, 0, 1] {
        use_early(rig, &pending, &arriving[index]);
    }
    pending.wait().unwrap();
    rig.swap(&["in"], &["out"]).unwrap();
    rig.check(&leaving);
}

fn waking_joins_a_resume_or_starts_one(rig: &Rig) {
    let blocks = models(rig, "ab");
    let stalled = rig.probe.stall("finish", 0);
    let first = rig.resume_async(&["a"]).unwrap();
    let both = rig.core.wake(&["a", "b"]).unwrap();
    assert!(both.len() == 2 && std::sync::Arc::ptr_eq(&both[0], &first));
    use_early(rig, &both[1], &blocks[1]);
    drop(stalled);
    assert!(both.iter().all(|pending| pending.wait().unwrap().bytes == MODEL));
    assert!(rig.core.wake(&["a", "b"]).unwrap().is_empty());
}

fn an_early_lease_comes_before_the_data(rig: &Rig) {
    let blocks = models(rig, "a");
    let residency = open(rig, MODEL);
    let stalled = rig.probe.stall("finish", 0);
    let patient = request(&residency, "a").unwrap();
    let early = residency.request(&["a"], Owner::this_thread(), Readiness::Arriving).unwrap();
    assert!(early.wait(LONG).unwrap() && !patient.wait(SHORT).unwrap());
    use_early(rig, &rig.core.wake(&["a"]).unwrap()[0], &blocks[0]);
    drop(stalled);
    assert!(patient.wait(LONG).unwrap());
    assert_eq!(residency.occupancy().resumes, 1);
}

/// Fails the call at which the background thread is stalled, and all later calls until it ends.
fn fail_from_here(rig: &Rig, stalled: impl Sized, pending: &Pending) {
    rig.probe.state().failing = 0..usize::MAX;
    drop(stalled);
    assert!(pending.wait().is_err());
    rig.probe.state().failing = 0..0;
}

fn a_resume_that_is_not_confirmed_keeps_its_backup(rig: &Rig) {
    let block = rig.block("a", DISK, PAGE, Contents::Noise);
    rig.pause(&[]).unwrap();
    let stalled = rig.probe.stall("finish", 0);
    let pending = rig.resume_async(&[]).unwrap();
    stalled.wait_until_reached();
    use_early(rig, &pending, &block);
    // This stands for a copy that did not complete.
    rig.write(&Block { start: block.start, expected: vec![0; PAGE.0] });
    fail_from_here(rig, stalled, &pending);
    assert!(rig.core.is_paused("a").unwrap());
    rig.resume(&[]).unwrap();
    rig.check([&block]);
}

fn a_failure_keeps_what_was_written_after_a_wait(rig: &Rig) {
    let mut blocks = [Bytes(5000), PAGE].map(|len| rig.block("a", DISK, len, Contents::Noise));
    rig.pause(&[]).unwrap();
    // The small block's heap comes first, with one page.
    let stalled = rig.probe.stall("map", 1);
    let pending = rig.resume_async(&[]).unwrap();
    stalled.wait_until_reached();
    use_early(rig, &pending, &blocks[0]);
    blocks[0].expected.reverse();
    rig.write(&blocks[0]);
    let next = rig.probe.state().calls;
    rig.probe.state().failing = next..next + 1;
    drop(stalled);
    assert!(rig.core.wait_for(&pending, Some(&[blocks[1].span()]), None).is_err());
    assert_eq!((rig.core.is_paused("a").unwrap(), rig.stats("a").paused), (true, PAGE));
    rig.resume(&[]).unwrap();
    rig.check(&blocks);
}

fn a_capture_waits_for_a_pause_that_has_begun(rig: &Rig) {
    rig.block("a", RETAINED, PAGE, Contents::Noise);
    thread::scope(|scope| {
        let stalled = rig.probe.stall("submit", 0);
        scope.spawn(|| rig.pause(&[]).unwrap());
        stalled.wait_until_reached();
        let capture = scope.spawn(|| rig.core.begin_capture(rig.device).unwrap());
        thread::sleep(SHORT);
        assert!(!capture.is_finished());
    });
    assert!(rig.core.is_paused("a").unwrap());
}

/// A trainer whose retained backup is out of date, and a paused generator of the same shape.
fn trainer_and_generator(rig: &Rig) -> ([Block; 3], [Block; 3]) {
    let targets = [0; 3].map(|_| rig.block("generator", DISCARD, LAYER, Contents::Noise));
    let mut sources = [0; 3].map(|_| rig.block("trainer", RETAINED, LAYER, Contents::Noise));
    rig.pause(&[]).unwrap();
    rig.resume(&["trainer"]).unwrap();
    for source in &mut sources {
        source.expected.reverse();
        rig.write(source);
    }
    (sources, targets)
}

#[test]
fn a_copy_follows_a_swap_block_by_block() {
    let rig = &Rig::new(CUDA);
    let (sources, targets) = trainer_and_generator(rig);
    // The first block leaves, and the second does not.
    let stalled = rig.probe.stall("unmap", 1);
    let pending = rig.swap_async(&["trainer"], &["generator"]).unwrap();
    let [from, to] = [&sources, &targets].map(|side| side.each_ref().map(|block| block.start));
    let (hold, stream) = (rig.core.hold_for_copy(&from, &to), rig.new_stream());
    let copy = |index: usize| {
        let (source, target) = (&sources[index], &targets[index]);
        rig.core.wait_for(&pending, Some(&[target.span()]), Some((CUDA, stream))).unwrap();
        // SAFETY: the target has arrived, and is held.
        unsafe { rig.core.read(&[(source.span(), target.start)], CUDA, stream) }.unwrap();
        rig.check_on(stream, [&Block { start: target.start, expected: source.expected.clone() }]);
    };
    copy(0);
    assert!(hold.swap.is_some() && !pending.is_done());
    drop(stalled);
    (1..3).for_each(copy);
    drop(hold);
    rig.swap(&["generator"], &["trainer"]).unwrap();
    rig.check(&sources);
}

#[test]
fn a_swap_that_fails_under_a_copy_loses_nothing() {
    let rig = &Rig::new(CUDA);
    let (sources, targets) = trainer_and_generator(rig);
    let stalled = rig.probe.stall("unmap", 1);
    let pending = rig.swap_async(&["trainer"], &["generator"]).unwrap();
    let hold = rig.core.hold_for_copy(&[sources[0].start], &[targets[0].start]);
    rig.core.wait_for(&pending, Some(&[targets[0].span()]), None).unwrap();
    let (copy, stream) = ((sources[0].span(), targets[0].start), rig.new_stream());
    // SAFETY: the target has arrived, and is held.
    unsafe { rig.core.read(&[copy], CUDA, stream) }.unwrap();
    fail_from_here(rig, stalled, &pending);
    assert!(rig.core.wait_for(&pending, Some(&[targets[2].span()]), None).is_err());
    rig.check_on(stream, [&Block { start: copy.1, expected: sources[0].expected.clone() }]);
    drop(hold);
    rig.resume(&["trainer"]).unwrap();
    rig.check(&sources);
}

#[test]
fn a_copy_waits_for_a_swap_on_a_full_card_or_in_the_other_direction() {
    for is_full in [false, true] {
        let rig = &Rig::new(CUDA);
        let (sources, targets) = trainer_and_generator(rig);
        let mut sides = [[targets[0].start], [sources[0].start]];
        if is_full {
            rig.leave_room(Bytes::ZERO);
            sides.reverse();
        }
        let pending = rig.swap_async(&["trainer"], &["generator"]).unwrap();
        assert!(rig.core.hold_for_copy(&sides[0], &sides[1]).swap.is_none() && pending.is_done());
    }
}

#[test]
fn a_mapped_block_has_moved_before_a_background_resume_returns() {
    let rig = &Rig::new(CUDA);
    let [mut mapped, other] =
        [MAPPED, RETAINED].map(|policy| rig.block("a", policy, PAGE, Contents::Noise));
    rig.pause(&[]).unwrap();
    let stalled = rig.probe.stall("create", 0);
    let pending = rig.resume_async(&[]).unwrap();
    assert_eq!(rig.stats("a").resident, PAGE);
    mapped.expected.reverse();
    rig.write(&mapped);
    drop(stalled);
    assert_eq!(pending.wait().unwrap().bytes, PAGE * 2);
    rig.check([&mapped, &other]);
}

#[test]
fn a_block_that_takes_a_freed_block_s_place_as_a_pause_begins_is_saved() {
    let (rig, len) = (&Rig::new(CUDA), PAGE * 8);
    let [doomed, _kept] = [0; 2].map(|_| rig.block("a", RETAINED, len, Contents::Noise));
    let other = rig.block("b", DISK, PAGE, Contents::Noise);
    rig.core.record_stream(doomed.start, rig.device, rig.new_stream()).unwrap();
    thread::scope(|scope| {
        let stalled = rig.probe.stall("submit", 0);
        scope.spawn(|| rig.pause(&["a"]).unwrap());
        stalled.wait_until_reached();
        rig.free(doomed.start);
    });
    // This allocation finds that the other stream is done, and leaves the addresses for a checkout.
    rig.probe.inner.synchronize().unwrap();
    rig.block("a", RETAINED, len, Contents::Noise);

    // The pause checks "a" out, and then waits for "b", which a read has checked out.
    let new = thread::scope(|scope| {
        let stalled = rig.probe.stall("submit", 0);
        scope.spawn(|| rig.read_backup(other.span()).unwrap());
        stalled.wait_until_reached();
        scope.spawn(|| rig.pause(&["a", "b"]).unwrap());
        thread::sleep(SHORT * 4);
        rig.block("a", RETAINED, len, Contents::Bf16)
    });
    assert_eq!(new.start, doomed.start);
    rig.resume(&[]).unwrap();
    rig.check([&new]);
}

/// Many small records make more batches than there are slots, with little data.
#[test]
fn a_slot_of_staging_is_not_reused_before_it_is_empty() {
    let (rig, policy) = (&Rig::new(CUDA), Policy { retain: Some(true), ..DISCARD });
    let ballast = rig.block("a", policy, Bytes::mib(256), Contents::Constant);
    let whole = rig.block("a", policy, PAGE * 4, Contents::Bf16);
    let piece = |(index, bytes): (usize, &[u8])| Block {
        start: whole.start + Bytes::kib(16) * index,
        expected: bytes[..8192].to_vec(),
    };
    let pieces: Vec<_> = whole.expected.chunks(16 << 10).enumerate().map(piece).collect();
    let spans: Vec<Span> = pieces.iter().chain([&ballast]).map(Block::span).collect();
    for span in spans {
        rig.core.keep(span).unwrap();
    }
    rig.pause(&[]).unwrap();
    rig.resume(&[]).unwrap();
    rig.check_on(Stream::default(), &pieces);
}
