//! Pause and resume.

use tms::driver::{PAGE, Work};
use tms::{Bytes, Error, Span, Usage};

use crate::rig::{BACKED, Block, Contents, DISCARD, HOST, MAPPED, RETAINED, RETAINED_DISK, Rig};

on_both_backends!(
    every_kind_of_backup_restores_every_kind_of_contents,
    switching_twice_is_harmless,
    an_unknown_tag_lists_the_known_ones,
    pause_waits_for_queued_work,
    a_paused_tag_serves_resident_blocks,
    blocks_freed_while_paused_are_not_resumed,
    resume_without_room_leaves_the_tag_paused,
    a_full_device_pauses_and_resumes,
    memory_goes_during_a_save_that_cannot_run_short,
    a_capture_refuses_a_pause,
    kept_blocks_survive_and_a_guard_poisons_the_rest,
    a_mapped_backup_stays_usable,
    a_background_resume_keeps_its_place_in_line,
    a_stream_can_wait_for_a_background_resume,
);

fn every_kind_of_backup_restores_every_kind_of_contents(rig: &Rig) {
    for policy in BACKED {
        let rig = rig.fresh();
        let sizes = [1, 700, 300_000, 2_500_001].map(Bytes);
        let block = |contents| sizes.map(|len| rig.block("a", policy, len, contents));
        let blocks = Contents::ALL.map(block);
        let live = rig.stats("a").live;
        for _ in 0..2 {
            assert_eq!(rig.pause(&["a"]).unwrap().bytes, live);
            let stats = rig.stats("a");
            assert_eq!((stats.paused, stats.resident), (live, Bytes::ZERO), "{policy:?}");
            assert_eq!(rig.resume(&["a"]).unwrap().bytes, live);
            rig.check(blocks.as_flattened());
        }
        rig.check_nothing_leaks();
    }
}

fn switching_twice_is_harmless(rig: &Rig) {
    let block = rig.block("a", HOST, PAGE, Contents::Noise);
    assert_eq!(rig.resume(&["a"]).unwrap().bytes, Bytes::ZERO);
    assert_eq!(rig.pause(&["a", "a"]).unwrap().bytes, PAGE);
    assert_eq!(rig.pause(&[]).unwrap().bytes, Bytes::ZERO);
    assert!(rig.core.is_paused("a").unwrap());
    assert_eq!(rig.resume(&[]).unwrap().bytes, PAGE);
    assert!(!rig.core.is_paused("a").unwrap());
    rig.check([&block]);
}

fn an_unknown_tag_lists_the_known_ones(rig: &Rig) {
    rig.block("known", HOST, PAGE, Contents::Noise);
    let error = rig.pause(&["known", "other"]).unwrap_err();
    assert_eq!(error.to_string(), r#"unknown tag "other"; the nearest known tags are ["known"]"#);
    assert!(!rig.core.is_paused("known").unwrap());
}

fn pause_waits_for_queued_work(rig: &Rig) {
    let mut block = rig.block("a", HOST, PAGE * 4, Contents::Noise);
    let stream = rig.probe.inner.create_stream().unwrap();
    for byte in 0..=200 {
        // SAFETY: the pause waits for it.
        unsafe { rig.probe.inner.submit(stream, Work::Fill(block.span(), byte)) }.unwrap();
    }
    rig.pause(&[]).unwrap();
    rig.resume(&[]).unwrap();
    block.expected.fill(200);
    rig.check([&block]);
}

fn a_paused_tag_serves_resident_blocks(rig: &Rig) {
    let old = rig.block("a", HOST, PAGE, Contents::Noise);
    rig.free(rig.allocate("a", HOST, PAGE).unwrap());
    rig.pause(&[]).unwrap();
    let new = rig.block("a", HOST, PAGE, Contents::Bf16);
    rig.check([&new]);
    assert_eq!(rig.core.paused_tag_of(new.span()), None);
    assert_eq!(rig.core.paused_tag_of(old.span()).as_deref(), Some("a"));

    assert_eq!(rig.pause(&[]).unwrap().bytes, PAGE);
    assert_eq!(rig.used(), Bytes::ZERO);
    rig.resume(&[]).unwrap();
    rig.check([&old, &new]);
}

fn blocks_freed_while_paused_are_not_resumed(rig: &Rig) {
    for policy in BACKED {
        let rig = rig.fresh();
        let [gone, stays] = [16, 2].map(|n| rig.block("a", policy, Bytes::mib(n), Contents::Noise));
        rig.pause(&[]).unwrap();
        rig.free(gone.start);
        rig.core.trim(rig.device).unwrap();
        let Usage { host, disk, .. } = rig.stats("a");
        // Pinned memory goes back by the segment.
        assert!(policy == RETAINED || host + disk == PAGE, "{policy:?} holds {host} and {disk}");
        rig.resume(&[]).unwrap();
        assert_eq!(rig.used(), PAGE);
        rig.check([&stays]);

        rig.pause(&[]).unwrap();
        assert!(rig.stats("a").host <= PAGE);
        rig.free(stays.start);
        rig.resume(&[]).unwrap();
        assert_eq!(rig.stats("a"), Usage::default(), "{policy:?}");
    }
}

fn resume_without_room_leaves_the_tag_paused(rig: &Rig) {
    let blocks = [DISCARD, HOST].map(|policy| rig.block("a", policy, PAGE * 10, Contents::Bf16));
    rig.pause(&[]).unwrap();
    rig.leave_room(PAGE * 19);
    assert_eq!(rig.resume(&[]).unwrap_err().exhausted_device(), Some(rig.device));
    assert!(rig.core.is_paused("a").unwrap());
    assert_eq!(rig.used(), Bytes::ZERO);

    rig.leave_room(PAGE * 20);
    rig.resume(&[]).unwrap();
    rig.check([&blocks[1]]);
}

fn a_full_device_pauses_and_resumes(rig: &Rig) {
    for policy in BACKED {
        let rig = rig.fresh();
        let block = rig.block("a", policy, PAGE * 5, Contents::Bf16);
        // Packed while there is room, and unpacked when there is none.
        rig.pause(&[]).unwrap();
        rig.probe.state().capacity = Some(PAGE * 5);
        for _ in 0..2 {
            rig.resume(&[]).unwrap();
            rig.check([&block]);
            rig.pause(&[]).unwrap();
        }
    }
}

fn memory_goes_during_a_save_that_cannot_run_short(rig: &Rig) {
    let len = Bytes::mib(16);
    for (policy, later, gone) in
        [(RETAINED, DISCARD, 1), (RETAINED, RETAINED_DISK, 0), (RETAINED_DISK, DISCARD, 0)]
    {
        let rig = rig.fresh();
        rig.core.configure(|settings| settings.packing = Some(tms::Packing::Off));
        let mut blocks = [("a", policy), ("a", policy), ("b", later)]
            .map(|(tag, policy)| rig.block(tag, policy, len, Contents::Noise));
        rig.pause(&[]).unwrap();
        rig.resume(&[]).unwrap();
        blocks[1].expected[0] ^= 1;
        rig.write(&blocks[1]);
        rig.pause(&["a", "b"]).unwrap();
        assert_eq!(rig.probe.state().used_at_last_submit.0 / len.0, 3 - gone);
        rig.resume(&[]).unwrap();
        rig.check(&blocks[..2]);
    }
}

fn a_capture_refuses_a_pause(rig: &Rig) {
    let block = rig.block("a", HOST, PAGE, Contents::Noise);
    rig.core.begin_capture(rig.device).unwrap();
    let calls = rig.probe.state().calls;
    assert!(matches!(rig.pause(&[]).unwrap_err().cause(), Error::Capturing(_)));
    rig.core.trim(rig.device).unwrap();
    assert_eq!(rig.probe.state().calls, calls);
    rig.check([&block]);
    rig.core.end_capture(rig.device);
    rig.pause(&[]).unwrap();
}

fn kept_blocks_survive_and_a_guard_poisons_the_rest(rig: &Rig) {
    let [mut before, kept, mut after] =
        [5120, 1024, 5120].map(|len| rig.block("a", DISCARD, Bytes(len), Contents::Noise));
    rig.core.keep(kept.span()).unwrap();
    rig.core.raise_guard();
    assert_eq!(rig.pause(&[]).unwrap().copied, Bytes(1024));
    rig.core.lower_guard();
    assert!(rig.core.keep(after.span()).is_err());
    rig.resume(&[]).unwrap();
    before.expected.fill(0xFF);
    after.expected.fill(0xFF);
    rig.check([&before, &kept, &after]);

    // The next block at its address has not asked to be kept.
    rig.free(kept.start);
    assert_eq!(rig.block("a", DISCARD, Bytes(1024), Contents::Noise).start, kept.start);
    assert_eq!(rig.pause(&[]).unwrap().copied, Bytes::ZERO);
}

fn a_mapped_backup_stays_usable(rig: &Rig) {
    let mut block = rig.block("a", MAPPED, PAGE * 3, Contents::Noise);
    rig.pause(&[]).unwrap();
    assert_eq!(rig.stats("a").host, PAGE * 3);
    assert_eq!(rig.core.paused_tag_of(block.span()), None);
    rig.check([&block]);
    block.expected.reverse();
    rig.write(&block);
    rig.resume(&[]).unwrap();
    rig.check([&block]);
    assert_eq!(rig.stats("a").host, Bytes::ZERO);
}

fn a_background_resume_keeps_its_place_in_line(rig: &Rig) {
    let block = rig.block("a", HOST, PAGE * 3, Contents::Noise);
    rig.pause(&[]).unwrap();
    for _ in 0..10 {
        let pending = rig.resume_async(&["a"]).unwrap();
        assert_eq!(rig.pause(&["a"]).unwrap().bytes, PAGE * 3);
        assert!(pending.is_done());
    }
    rig.leave_room(PAGE);
    let failed = rig.resume_async(&[]).unwrap();
    for _ in 0..2 {
        assert_eq!(failed.wait().unwrap_err().exhausted_device(), Some(rig.device));
    }
    rig.leave_room(PAGE * 3);
    assert_eq!(rig.resume_async(&[]).unwrap().wait().unwrap().bytes, PAGE * 3);
    rig.check([&block]);
}

fn a_stream_can_wait_for_a_background_resume(rig: &Rig) {
    let Block { start, expected } = rig.block("a", RETAINED, PAGE * 20, Contents::Bf16);
    rig.pause(&[]).unwrap();
    let stream = rig.probe.inner.create_stream().unwrap();
    let pending = rig.resume_async(&[]).unwrap();
    rig.core.wait_for(&pending, None, Some((rig.device, stream))).unwrap();
    assert_eq!(rig.core.paused_tag_of(tms::Span::new(start, Bytes(1))), None);
    assert!(rig.read_on(stream, Span::new(start, PAGE * 20)) == expected);
    pending.wait().unwrap();
}
