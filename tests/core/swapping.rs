//! Handing memory from one tag to another.

use tms::driver::PAGE;
use tms::{Bytes, Error};

use crate::rig::{BACKED, Block, Contents, DISCARD, DISK, HOST, RETAINED, Rig};

on_both_backends!(
    two_tags_share_the_room_of_the_larger,
    like_tags_trade_their_memory,
    a_swap_of_like_tags_does_not_ask_how_much_memory_is_free,
    a_swap_that_cannot_fit_changes_nothing,
    a_failed_save_keeps_even_discarded_data,
    a_tag_cannot_be_on_both_sides,
);

fn model(rig: &Rig, tag: &str, policy: tms::Policy, mib: &[usize]) -> Vec<Block> {
    let sizes = mib.iter().map(|&len| Bytes::mib(len)).chain([Bytes(999)]);
    sizes.map(|len| rig.block(tag, policy, len, Contents::Bf16)).collect()
}

fn two_tags_share_the_room_of_the_larger(rig: &Rig) {
    // The CPU's mapped backups never give memory up.
    let gives = |policy: &tms::Policy| {
        !rig.probe.inner.traits().is_host || policy.backup != tms::BackupKind::Mapped
    };
    for policy in BACKED.into_iter().filter(gives) {
        let rig = rig.fresh();
        let large = model(&rig, "large", policy, &[18, 3, 5]);
        let room = rig.used();
        rig.pause(&[]).unwrap();
        let small = model(&rig, "small", policy, &[1, 17]);
        rig.probe.state().capacity = Some(room);
        for _ in 0..2 {
            let report = rig.swap(&["small"], &["large"]).unwrap();
            assert_eq!(report.bytes, rig.core.stats(None).unwrap().usage.live);
            assert_eq!(rig.stats("small").resident, Bytes::ZERO);
            rig.check(&large);
            rig.swap(&["large"], &["small"]).unwrap();
            rig.check(&small);
        }
        rig.check_nothing_leaks();
    }
}

fn like_tags_trade_their_memory(rig: &Rig) {
    rig.probe.state().lacks_kernels = true;
    let first = model(rig, "a", RETAINED, &[16, 16, 4]);
    rig.pause(&[]).unwrap();
    model(rig, "b", RETAINED, &[16, 16, 4]);
    let creations = rig.probe.state().creations;
    rig.swap(&["b"], &["a"]).unwrap();
    assert_eq!(rig.probe.state().creations, creations);
    rig.check(&first);
}

fn a_swap_of_like_tags_does_not_ask_how_much_memory_is_free(rig: &Rig) {
    let first = model(rig, "a", RETAINED, &[16, 4]);
    rig.pause(&[]).unwrap();
    model(rig, "b", RETAINED, &[16, 4]);
    let queries = rig.probe.state().free_memory_queries;
    rig.swap(&["b"], &["a"]).unwrap();
    assert_eq!(rig.probe.state().free_memory_queries, queries);
    rig.check(&first);
}

fn a_swap_that_cannot_fit_changes_nothing(rig: &Rig) {
    model(rig, "large", HOST, &[8]);
    rig.pause(&[]).unwrap();
    let small = model(rig, "small", DISCARD, &[2]);
    rig.leave_room(PAGE);
    let error = rig.swap(&["small"], &["large"]).unwrap_err();
    assert_eq!(error.exhausted_device(), Some(rig.device));
    assert!(rig.core.is_paused("large").unwrap() && !rig.core.is_paused("small").unwrap());
    rig.check(&small);
}

fn a_failed_save_keeps_even_discarded_data(rig: &Rig) {
    let incoming = model(rig, "in", HOST, &[20]);
    rig.pause(&[]).unwrap();
    let outgoing =
        [DISCARD, HOST, DISK].map(|policy| rig.block("out", policy, PAGE * 8, Contents::Noise));
    rig.leave_room(Bytes::ZERO);
    rig.core.configure(|settings| settings.disk_directory = Some("/no/such/folder".into()));
    let error = rig.swap(&["out"], &["in"]).unwrap_err();
    assert!(matches!(error.cause(), Error::Disk { .. }));
    assert_eq!(rig.stats("in").resident, Bytes::ZERO);
    rig.check(&outgoing);

    rig.core.configure(|settings| settings.disk_directory = None);
    rig.swap(&["out"], &["in"]).unwrap();
    rig.check(&incoming);
}

fn a_tag_cannot_be_on_both_sides(rig: &Rig) {
    rig.route("a", HOST);
    assert!(matches!(rig.swap(&["a"], &["a"]), Err(Error::InvalidArgument(_))));
}
