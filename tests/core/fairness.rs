//! No request waits for longer than it must, whatever leases others hold.

use std::thread;
use std::time::{Duration, Instant};

use tms::{Lease, Residency};

use crate::residency::{LONG, MODEL, SHORT, lease, model, models, open, request, resident};
use crate::rig::{Contents, HOST, Rig, eventually};

on_both_backends!(
    a_stream_of_hits_cannot_starve_a_miss,
    a_long_lease_does_not_hold_up_the_line,
    a_tag_that_is_leased_for_good_keeps_serving,
    a_holder_goes_ahead_of_those_who_wait_for_it,
    one_thread_s_overlapping_leases_cannot_starve_a_miss,
    a_stalled_request_lets_others_by,
    a_late_lease_for_good_ends_the_draining,
    a_graph_capture_is_waited_for,
);

/// A request from a thread that holds no lease.
fn request_elsewhere(residency: &Residency, tag: &str) -> Lease {
    thread::scope(|scope| scope.spawn(|| request(residency, tag).unwrap()).join().unwrap())
}

fn is_a_hit(residency: &Residency, tag: &str) -> bool {
    request_elsewhere(residency, tag).wait(Duration::ZERO).unwrap()
}

/// Until `miss` is served, asks for each lease before the last one ends, so that its tag is never
/// idle. Returns the last request.
fn keep_busy(mut held: Lease, miss: &Lease, request: impl Fn() -> Lease) -> Lease {
    let start = Instant::now();
    while !miss.wait(Duration::ZERO).unwrap() {
        assert!(start.elapsed() < LONG);
        held = request();
    }
    held
}

fn a_stream_of_hits_cannot_starve_a_miss(rig: &Rig) {
    models(rig, "ab");
    let residency = open(rig, MODEL);
    let held = lease(&residency, "a");
    let miss = request_elsewhere(&residency, "b");
    let last = keep_busy(held, &miss, || request_elsewhere(&residency, "a"));
    assert!(!last.wait(SHORT).unwrap());
}

fn a_long_lease_does_not_hold_up_the_line(rig: &Rig) {
    models(rig, "abc");
    let residency = open(rig, MODEL * 2);
    let (short, held) = (lease(&residency, "a"), lease(&residency, "b"));
    let miss = request_elsewhere(&residency, "c");
    let _long = lease(&residency, "a");
    drop(short);
    keep_busy(held, &miss, || request_elsewhere(&residency, "b"));
    assert_eq!(resident(rig), "ac");
}

fn a_tag_that_is_leased_for_good_keeps_serving(rig: &Rig) {
    models(rig, "ab");
    model(rig, "X", HOST, MODEL * 2);
    let residency = open(rig, MODEL * 2);
    let _for_good = lease(&residency, "a");
    drop(lease(&residency, "b"));
    let large = request_elsewhere(&residency, "X");
    assert!(!large.wait(SHORT * 8).unwrap());
    assert!(is_a_hit(&residency, "a") && is_a_hit(&residency, "b"));
}

fn a_holder_goes_ahead_of_those_who_wait_for_it(rig: &Rig) {
    models(rig, "ab");
    model(rig, "X", HOST, MODEL * 2);
    let residency = open(rig, MODEL * 2);
    let old = lease(&residency, "a");
    let large = request_elsewhere(&residency, "X");
    let outer = lease(&residency, "a");
    drop(old);
    eventually(|| !is_a_hit(&residency, "a"));
    let inner = ["a", "b"].map(|tag| lease(&residency, tag));
    drop((outer, inner));
    assert!(large.wait(LONG).unwrap());
}

fn one_thread_s_overlapping_leases_cannot_starve_a_miss(rig: &Rig) {
    models(rig, "abc");
    let residency = open(rig, MODEL * 2);
    let (_for_good, held) = (lease(&residency, "a"), lease(&residency, "b"));
    let miss = request_elsewhere(&residency, "c");
    keep_busy(held, &miss, || request(&residency, "b").unwrap());
    assert_eq!(resident(rig), "ac");
}

fn a_stalled_request_lets_others_by(rig: &Rig) {
    models(rig, "abc");
    model(rig, "X", HOST, MODEL * 2);
    let residency = open(rig, MODEL * 2);
    let in_the_way = lease(&residency, "a");
    let large = request_elsewhere(&residency, "X");
    rig.block("n", HOST, MODEL, Contents::Noise);
    assert!(request_elsewhere(&residency, "n").wait(LONG).unwrap());

    let held = request_elsewhere(&residency, "b");
    assert!(held.wait(LONG).unwrap());
    let miss = request(&residency, "c").unwrap();
    drop(keep_busy(held, &miss, || request_elsewhere(&residency, "b")));
    drop((miss, in_the_way));
    assert!(large.wait(LONG).unwrap());
}

fn a_late_lease_for_good_ends_the_draining(rig: &Rig) {
    models(rig, "ab");
    let residency = open(rig, MODEL);
    let old = lease(&residency, "a");
    let miss = request_elsewhere(&residency, "b");
    let late = lease(&residency, "a");
    drop(old);
    eventually(|| !is_a_hit(&residency, "a"));
    eventually(|| is_a_hit(&residency, "a"));
    drop(late);
    assert!(miss.wait(LONG).unwrap());
}

fn a_graph_capture_is_waited_for(rig: &Rig) {
    models(rig, "ab");
    let residency = open(rig, MODEL);
    drop(lease(&residency, "a"));
    rig.core.begin_capture(rig.device).unwrap();
    let miss = request(&residency, "b").unwrap();
    assert!(!miss.wait(SHORT).unwrap());
    rig.core.end_capture(rig.device);
    assert!(miss.wait(LONG).unwrap());
}
