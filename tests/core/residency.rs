//! Budgets, leases and the line for them.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use fastrand::Rng;
use tms::driver::{Devices, PAGE};
use tms::{Bytes, Error, Lease, Owner, Policy, Readiness, Residency, Terms};

use crate::rig::{Block, CUDA, Contents, DISCARD, DISK, HOST, RETAINED, Rig, eventually};

on_both_backends!(
    the_least_recently_used_makes_room,
    a_leased_tag_is_never_paused,
    requests_share_one_resume,
    a_direct_pause_gives_the_room_up,
    what_can_never_fit_is_refused,
    freed_blocks_do_not_make_a_tag_too_large,
    only_its_owner_lets_a_tag_be_discarded,
    a_prefetch_evicts_only_the_idle,
    idle_tags_are_paused,
    the_coldest_backups_move_to_disk,
    a_failed_switch_reaches_those_who_wait,
    closing_ends_waits_but_not_leases,
    several_tags_come_together_or_not_at_all,
    a_removed_tag_is_left_alone,
    a_completion_is_dropped_however_a_wait_ends,
    a_request_waits_for_the_room_that_a_direct_pause_frees,
    many_threads_stay_within_the_budget,
);

pub const MODEL: Bytes = Bytes::mib(4);
pub const LONG: Duration = Duration::from_secs(60);
pub const SHORT: Duration = Duration::from_millis(30);

fn terms(rig: &Rig, budget: Bytes) -> Terms {
    Terms {
        budget,
        devices: Devices::One(rig.device),
        idle_timeout: None,
        host_budget: None,
        is_partial: false,
    }
}

pub fn open(rig: &Rig, budget: Bytes) -> Residency {
    Residency::new(rig.core.clone(), terms(rig, budget)).unwrap()
}

pub fn model(rig: &Rig, tag: &str, policy: Policy, len: Bytes) -> Block {
    let block = rig.block(tag, policy, len, Contents::Bf16);
    rig.pause(&[tag]).unwrap();
    block
}

/// Paused tags, each named by one of `letters`.
pub fn models(rig: &Rig, letters: &str) -> Vec<Block> {
    letters.chars().map(|tag| model(rig, &tag.to_string(), RETAINED, MODEL)).collect()
}

pub fn request(residency: &Residency, tag: &str) -> tms::Result<Lease> {
    residency.request(&[tag], Owner::this_thread(), Readiness::Resident)
}

#[track_caller]
pub fn lease(residency: &Residency, tag: &str) -> Lease {
    let lease = request(residency, tag).unwrap();
    assert!(lease.wait(LONG).unwrap());
    lease
}

pub fn resident(rig: &Rig) -> String {
    let tags = rig.core.tags();
    tags.iter().filter(|tag| !rig.core.is_paused(tag).unwrap()).map(AsRef::as_ref).collect()
}

fn the_least_recently_used_makes_room(rig: &Rig) {
    let blocks = models(rig, "abc");
    model(rig, "X", HOST, MODEL * 2);
    let residency = open(rig, MODEL * 2);
    for (tag, expected) in [("a", "a"), ("b", "ab"), ("a", "ab"), ("c", "ac"), ("X", "X")] {
        drop(lease(&residency, tag));
        assert_eq!(resident(rig), expected);
    }
    let counts = residency.occupancy();
    assert_eq!((counts.hits, counts.misses, counts.resumes, counts.evictions), (1, 4, 4, 3));
    let _leases = ["a", "b"].map(|tag| lease(&residency, tag));
    rig.check(&blocks[..2]);
}

fn a_leased_tag_is_never_paused(rig: &Rig) {
    let blocks = models(rig, "ab");
    let residency = open(rig, MODEL);
    let held = lease(&residency, "a");
    for refused in [rig.pause(&[]), rig.pause(&["a"]), rig.swap(&["a"], &["b"])] {
        assert!(matches!(refused.unwrap_err().cause(), Error::Leased(tag) if tag == "a"));
    }
    let waiting = request(&residency, "b").unwrap();
    assert!(!waiting.wait(SHORT).unwrap());
    rig.check(&blocks[..1]);
    drop(held);
    assert!(waiting.wait(LONG).unwrap());
    drop(waiting);

    rig.pause(&[]).unwrap();
    let _held = lease(&residency, "b");
    rig.check(&blocks[1..]);
}

fn requests_share_one_resume(rig: &Rig) {
    models(rig, "abc");
    let residency = open(rig, MODEL);
    let held = lease(&residency, "a");
    let line = ["b", "c", "b", "b"].map(|tag| request(&residency, tag).unwrap());
    drop(held);
    assert!([0, 2, 3].iter().all(|&index| line[index].wait(LONG).unwrap()));
    assert_eq!((residency.occupancy().resumes, residency.occupancy().waiting), (2, 1));
}

fn a_direct_pause_gives_the_room_up(rig: &Rig) {
    models(rig, "ab");
    let residency = open(rig, MODEL);
    drop(lease(&residency, "a"));
    rig.pause(&["a"]).unwrap();
    let _held = lease(&residency, "b");
    rig.resume(&["a"]).unwrap();
    assert!(!request(&residency, "a").unwrap().wait(SHORT).unwrap());
}

fn what_can_never_fit_is_refused(rig: &Rig) {
    models(rig, "a");
    let parts = [MODEL, PAGE].map(|len| rig.block("X", HOST, len, Contents::Noise));
    let residency = open(rig, MODEL);
    let is_refused = || {
        let asked = request(&residency, "X");
        asked.is_err_and(|error| matches!(error.cause(), Error::LargerThanBudget { .. }))
    };
    drop(lease(&residency, "a"));
    assert!(is_refused());
    rig.pause(&["X"]).unwrap();
    assert!(is_refused());
    assert!(matches!(request(&residency, "z"), Err(Error::UnknownTag { .. })));
    assert_eq!(resident(rig), "a");

    rig.free(parts[1].start);
    let _held = lease(&residency, "X");
    rig.check(&parts[..1]);
}

/// Returns the block that is left. On a GPU it shares its extent with the freed one, so a trim is of no use.
fn half_freed(rig: &Rig, tag: &str, policy: Policy) -> Block {
    let [freed, kept] = [(); 2].map(|()| model(rig, tag, policy, MODEL));
    rig.resume(&[tag]).unwrap();
    rig.free(freed.start);
    rig.write(&kept);
    kept
}

fn freed_blocks_do_not_make_a_tag_too_large(rig: &Rig) {
    let kept = half_freed(rig, "a", HOST);
    let residency = open(rig, MODEL);
    let _held = lease(&residency, "a");
    assert_eq!(rig.stats("a").resident, MODEL);
    rig.check([&kept]);
}

#[test]
fn a_tag_is_not_paused_to_shrink_it_if_that_is_unsafe_or_in_vain() {
    let rig = &Rig::new(CUDA);
    let blocks = [half_freed(rig, "a", HOST), half_freed(rig, "b", DISCARD)];
    let is_refused = |budget, tag| {
        let residency = open(rig, budget);
        let answer = request(&residency, tag).and_then(|lease| lease.wait(LONG));
        answer.is_err_and(|error| matches!(error.cause(), Error::LargerThanBudget { .. }))
    };
    assert!(is_refused(PAGE, "a") && is_refused(MODEL, "b"));
    let _open_region = rig.core.hold(&["a"], &[]);
    assert!(is_refused(MODEL, "a"));
    assert_eq!(resident(rig), "ab");
    rig.check(&blocks);
}

fn only_its_owner_lets_a_tag_be_discarded(rig: &Rig) {
    models(rig, "a");
    let cache = [HOST, DISCARD].map(|policy| rig.block("k", policy, PAGE, Contents::Noise));
    let residency = open(rig, MODEL);
    drop(lease(&residency, "k"));
    let error = request(&residency, "a").unwrap().wait(LONG).unwrap_err();
    assert!(matches!(error.cause(), Error::BudgetTaken { holders, .. } if holders == &["k"]));
    rig.check(&cache);
    residency.add("k", true).unwrap();
    drop(lease(&residency, "a"));
    assert_eq!(resident(rig), "a");
}

fn a_prefetch_evicts_only_the_idle(rig: &Rig) {
    models(rig, "abc");
    model(rig, "X", HOST, MODEL * 2);
    let residency = open(rig, MODEL * 2);
    let _held = lease(&residency, "a");
    drop(lease(&residency, "b"));
    residency.prefetch(&["X"]).unwrap();
    residency.prefetch(&["c"]).unwrap();
    eventually(|| residency.occupancy().resumes == 3);
    assert_eq!(resident(rig), "ac");
    assert!(request(&residency, "c").unwrap().wait(Duration::ZERO).unwrap());
}

fn idle_tags_are_paused(rig: &Rig) {
    models(rig, "ab");
    rig.block("k", DISCARD, PAGE, Contents::Noise);
    let terms = Terms { idle_timeout: Some(SHORT), ..terms(rig, MODEL * 3) };
    let residency = Residency::new(rig.core.clone(), terms).unwrap();
    let _held = lease(&residency, "a");
    drop(["k", "b"].map(|tag| lease(&residency, tag)));
    eventually(|| rig.core.is_paused("b").unwrap());
    assert_eq!(resident(rig), "ak");
}

fn the_coldest_backups_move_to_disk(rig: &Rig) {
    let blocks = models(rig, "abc");
    let each = rig.stats("a").host;
    let terms = Terms { host_budget: Some(each * 5 / 2), ..terms(rig, MODEL) };
    let residency = Residency::new(rig.core.clone(), terms).unwrap();
    let on_disk = || ["a", "b", "c"].map(|tag| rig.stats(tag).disk > Bytes::ZERO);
    for tag in ["a", "b", "c"] {
        drop(lease(&residency, tag));
    }
    eventually(|| residency.occupancy().spills == 1);
    assert_eq!((on_disk(), rig.stats("a").host), ([true, false, false], Bytes::ZERO));
    assert!(rig.stats("a").disk < MODEL * 3 / 4);

    // A tag that is used again goes back to RAM.
    for index in [0, 2, 1, 0] {
        let _held = lease(&residency, ["a", "b", "c"][index]);
        rig.check([&blocks[index]]);
    }
    drop(lease(&residency, "b"));
    eventually(|| on_disk() == [false, false, true]);
}

fn a_failed_switch_reaches_those_who_wait(rig: &Rig) {
    let blocks = [model(rig, "a", DISK, MODEL), model(rig, "b", HOST, MODEL)];
    let residency = open(rig, MODEL);
    drop(lease(&residency, "a"));
    rig.core.configure(|settings| settings.disk_directory = Some("/no/such/folder".into()));
    let error = request(&residency, "b").unwrap().wait(LONG).unwrap_err();
    assert!(matches!(error.cause(), Error::Disk { .. }));
    assert!(request(&residency, "a").unwrap().wait(Duration::ZERO).unwrap());
    rig.core.configure(|settings| settings.disk_directory = None);
    for (tag, block) in ["b", "a"].into_iter().zip(blocks.iter().rev()) {
        let _held = lease(&residency, tag);
        rig.check([block]);
    }
}

fn closing_ends_waits_but_not_leases(rig: &Rig) {
    models(rig, "ab");
    let residency = open(rig, MODEL);
    let (held, waiting) = (lease(&residency, "a"), request(&residency, "b").unwrap());
    residency.close();
    assert!(waiting.wait(LONG).is_err() && request(&residency, "a").is_err());
    drop(residency);
    assert!(rig.pause(&[]).is_err());
    drop(held);
    rig.pause(&[]).unwrap();
}

fn several_tags_come_together_or_not_at_all(rig: &Rig) {
    let blocks = models(rig, "abc");
    let residency = open(rig, MODEL * 2);
    let ask = |tags: &[&str]| residency.request(tags, Owner::Task(1), Readiness::Resident);
    assert!(
        ask(&["a", "b", "c"])
            .is_err_and(|error| matches!(error.cause(), Error::LargerThanBudget { .. }))
    );
    let held = lease(&residency, "c");
    let both = ask(&["a", "b", "a"]).unwrap();
    assert!(!both.wait(SHORT).unwrap());
    assert_eq!(resident(rig), "c");
    drop(held);
    assert!(both.wait(LONG).unwrap());
    rig.check(&blocks[..2]);
    assert!(["a", "b"].iter().all(|tag| rig.pause(&[tag]).is_err()));
}

fn a_removed_tag_is_left_alone(rig: &Rig) {
    let blocks = models(rig, "abc");
    let residency = open(rig, MODEL);
    let (held, waiting) = (lease(&residency, "a"), request(&residency, "b").unwrap());
    residency.remove("b").unwrap();
    assert!(waiting.wait(LONG).unwrap_err().to_string().contains("removed"));
    residency.remove("a").unwrap();
    assert!(rig.pause(&["a"]).is_err());
    drop((held, lease(&residency, "c")));
    assert_eq!(resident(rig), "ac");
    rig.check([&blocks[0], &blocks[2]]);
}

fn a_completion_is_dropped_however_a_wait_ends(rig: &Rig) {
    models(rig, "abcd");
    let residency = open(rig, MODEL);
    let (held, token) = (lease(&residency, "a"), Arc::new(()));
    let [granted, released, failed] = ["b", "c", "d"].map(|tag| request(&residency, tag).unwrap());
    for lease in [&held, &granted, &released, &failed] {
        lease.notify(Box::new(token.clone()));
    }
    let waiting = || Arc::strong_count(&token) - 1;
    assert_eq!(waiting(), 3);
    released.release();
    residency.remove("d").unwrap();
    assert_eq!(waiting(), 1);
    drop(held);
    eventually(|| waiting() == 0);
    assert!(granted.wait(Duration::ZERO).unwrap());
}

fn a_request_waits_for_the_room_that_a_direct_pause_frees(rig: &Rig) {
    // The pause stops before it has unmapped anything, and then with one of its two pages unmapped.
    for unmapped in [0, 1] {
        let rig = &rig.fresh();
        rig.probe.state().lacks_kernels = true;
        let block = model(rig, "b", RETAINED, PAGE);
        let _pages = [HOST, DISCARD].map(|policy| rig.allocate("a", policy, PAGE).unwrap());
        let residency = open(rig, PAGE * 2);
        residency.add("a", true).unwrap();
        rig.leave_room(PAGE * 100);
        thread::scope(|scope| {
            let stalled = rig.probe.stall("unmap", unmapped);
            scope.spawn(|| rig.pause(&["a"]).unwrap());
            stalled.wait_until_reached();
            let asked = request(&residency, "b").unwrap();
            assert!(!asked.wait(SHORT * 5).unwrap());
            drop(stalled);
            assert!(asked.wait(LONG).unwrap());
            rig.check([&block]);
        });
        assert_eq!(rig.probe.state().peak, PAGE * 2);
    }
}

fn many_threads_stay_within_the_budget(rig: &Rig) {
    // With no kernels there is no staging, so the device holds nothing but tags.
    rig.probe.state().lacks_kernels = true;
    let sizes = [1, 2, 1, 3, 2, 1].map(|pages| PAGE * pages);
    let tags = ["a", "b", "c", "d", "e", "f"];
    let policies = [RETAINED, HOST, DISK].repeat(2);
    let blocks: Vec<_> =
        (0..6).map(|index| model(rig, tags[index], policies[index], sizes[index])).collect();
    rig.leave_room(PAGE * 100);
    let terms = Terms { host_budget: Some(PAGE * 3), ..terms(rig, PAGE * 4) };
    let residency = Residency::new(rig.core.clone(), terms).unwrap();
    let client = |seed| {
        let mut rng = Rng::with_seed(seed);
        for _ in 0..60 {
            let index = rng.usize(..6).min(rng.usize(..6));
            let asked = request(&residency, tags[index]).unwrap();
            match rng.u8(..10) {
                0 => residency.prefetch(&[tags[rng.usize(..6)]]).unwrap(),
                1 => drop(rig.pause(&[tags[rng.usize(..6)]])),
                _ => {
                    assert!(asked.wait(LONG).unwrap());
                    rig.check([&blocks[index]]);
                }
            }
        }
    };
    thread::scope(|scope| (0..6).for_each(|seed| drop(scope.spawn(move || client(seed)))));
    assert_eq!(rig.probe.state().peak, terms.budget);
    assert!(residency.occupancy().evictions > 10);
}
