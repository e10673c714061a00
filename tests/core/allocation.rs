//! Placing, reusing and giving back blocks.

use std::sync::mpsc::{Receiver, Sender, channel};

use tms::driver::{PAGE, Stream};
use tms::{Bytes, Error, Freed, Meter, Shortage, Switch};

use crate::rig::{Contents, DISCARD, HOST, OnAnyCall, Rig};

on_both_backends!(
    a_freed_block_is_reused_without_the_driver,
    a_lent_block_waits_for_its_borrower,
    a_tiny_tag_costs_one_page,
    trimming_returns_what_no_block_touches,
    sixty_then_seventy_percent_fit,
    running_out_takes_nothing_and_asks_the_reclaimer,
    a_host_that_always_asks_for_a_retry_gets_the_error_in_the_end,
    a_resume_tells_the_host_what_it_lacks,
    absurd_sizes_are_out_of_memory,
    the_limit_applies,
    the_ledger_follows_blocks_and_pauses,
    a_segment_is_freed_only_by_its_borrower,
    driver_calls_grow_slower_than_blocks,
);

fn a_freed_block_is_reused_without_the_driver(rig: &Rig) {
    let first = rig.allocate("a", DISCARD, Bytes::mib(3)).unwrap();
    rig.free(first);
    let calls = rig.probe.state().calls;
    assert_eq!(rig.allocate("a", DISCARD, Bytes::mib(2)).unwrap(), first);
    assert_eq!(rig.probe.state().calls, calls);
}

fn a_lent_block_waits_for_its_borrower(rig: &Rig) {
    let allocate = || {
        let route = rig.route("a", DISCARD);
        rig.core.allocate(&route, rig.device, Stream(64), PAGE).unwrap()
    };
    let lent = allocate();
    rig.core.record_stream(lent, rig.device, Stream::default()).unwrap();
    // A loan lasts as long as its block.
    rig.pause(&[]).unwrap();
    rig.resume(&[]).unwrap();
    rig.probe.state().events_hang = true;
    rig.free(lent);
    assert_ne!(allocate(), lent);

    rig.probe.state().events_hang = false;
    rig.probe.inner.synchronize().unwrap();
    assert_eq!(allocate(), lent);
    assert_eq!(rig.probe.state().held.events, 0);
}

fn a_tiny_tag_costs_one_page(rig: &Rig) {
    for tag in 0..100 {
        rig.allocate(&tag.to_string(), HOST, Bytes(4)).unwrap();
    }
    assert_eq!(rig.used(), PAGE * 100);
}

fn trimming_returns_what_no_block_touches(rig: &Rig) {
    let sizes = [Bytes::mib(3), Bytes::mib(21), Bytes::mib(1)];
    let [before, gone, after] = sizes.map(|len| rig.block("a", HOST, len, Contents::Noise));
    rig.free(gone.start);
    rig.core.trim(rig.device).unwrap();
    assert_eq!(rig.used(), Bytes::mib(6));
    rig.check([&before, &after]);

    rig.free(before.start);
    rig.free(after.start);
    rig.core.trim(rig.device).unwrap();
    assert_eq!(rig.probe.state().held.reservations, 0);
    assert_eq!(rig.core.tag_of(before.start), None);
}

fn sixty_then_seventy_percent_fit(rig: &Rig) {
    rig.leave_room(Bytes::mib(40));
    for (tag, len) in [("a", 24), ("a", 28), ("b", 24), ("a", 28)] {
        rig.free(rig.allocate(tag, DISCARD, Bytes::mib(len)).unwrap());
    }
    assert_eq!(rig.probe.state().peak, Bytes::mib(28));
}

fn running_out_takes_nothing_and_asks_the_reclaimer(rig: &Rig) {
    rig.leave_room(Bytes::mib(10));
    let error = rig.allocate("weights", DISCARD, Bytes::mib(12)).unwrap_err();
    assert_eq!(error.exhausted_device(), Some(rig.device));
    assert!(error.to_string().starts_with(r#"cannot allocate 12.00 MiB in tag "weights""#));
    assert_eq!(rig.used(), Bytes::ZERO);

    let probe = rig.probe.clone();
    rig.core.set_host(OnAnyCall(move || probe.state().capacity = Some(Bytes::mib(12))));
    rig.allocate("weights", DISCARD, Bytes::mib(12)).unwrap();
}

/// A host that calls its function for each shortage, and then asks for another attempt.
struct Rescuer<F>(F, Sender<Shortage>);

impl<F: Fn() + Send + Sync> tms::Host for Rescuer<F> {
    fn rescue(&self, shortage: &Shortage) -> bool {
        self.0();
        self.1.send(shortage.clone()).is_ok()
    }
}

fn rescue_with(rig: &Rig, make_room: impl Fn() + Send + Sync + 'static) -> Receiver<Shortage> {
    let (sender, shortages) = channel();
    rig.core.set_host(Rescuer(make_room, sender));
    shortages
}

fn a_host_that_always_asks_for_a_retry_gets_the_error_in_the_end(rig: &Rig) {
    rig.leave_room(Bytes::mib(10));
    let shortages = rescue_with(rig, || ());
    let attempt = |len| {
        let shortage = |device| Shortage { tag: "a".into(), device, len };
        let result = rig.core.with_rescue(shortage, || rig.allocate("a", DISCARD, len));
        (result.unwrap_err().exhausted_device(), shortages.try_iter().count())
    };
    assert_eq!(attempt(Bytes::mib(12)), (Some(rig.device), 63));
    assert_eq!(attempt(Bytes::ZERO), (None, 0));
}

fn a_resume_tells_the_host_what_it_lacks(rig: &Rig) {
    for tag in ["a", "b", "c"] {
        rig.allocate(tag, DISCARD, Bytes::mib(8)).unwrap();
    }
    rig.pause(&["b", "c"]).unwrap();
    rig.leave_room(Bytes::mib(10));
    let probe = rig.probe.clone();
    let shortages = rescue_with(rig, move || probe.state().capacity = None);
    rig.core.switch_with_rescue(Switch::resume(&[])).unwrap();
    let expected = Shortage { tag: "b".into(), device: rig.device, len: Bytes::mib(16) };
    assert_eq!(shortages.try_iter().collect::<Vec<_>>(), [expected]);
}

fn absurd_sizes_are_out_of_memory(rig: &Rig) {
    for len in [1 << 44, 1 << 46, 1 << 62, usize::MAX] {
        let error = rig.allocate("a", DISCARD, Bytes(len)).unwrap_err();
        assert_eq!(error.exhausted_device(), Some(rig.device));
    }
    let empty = rig.allocate("a", DISCARD, Bytes::ZERO).unwrap_err();
    assert!(matches!(empty.cause(), Error::InvalidArgument(_)));
    assert_eq!(rig.probe.state().held.reservations, 0);
}

fn the_limit_applies(rig: &Rig) {
    rig.core.ledger(rig.device, |ledger| ledger.limit = Some(Bytes::mib(8))).unwrap();
    rig.allocate("a", DISCARD, Bytes::mib(6)).unwrap();
    assert!(rig.allocate("b", DISCARD, Bytes::mib(4)).is_err());
    rig.pause(&["a"]).unwrap();
    rig.allocate("b", DISCARD, Bytes::mib(4)).unwrap();
    assert!(rig.resume(&["a"]).is_err());
}

fn the_ledger_follows_blocks_and_pauses(rig: &Rig) {
    let read = || {
        let meters = [Meter::Blocks, Meter::Requested, Meter::Allocated, Meter::Reserved];
        rig.core.ledger(rig.device, |ledger| meters.map(|m| ledger.total(m).current)).unwrap()
    };
    let small = rig.allocate("a", HOST, Bytes(1000)).unwrap();
    rig.allocate("a", HOST, Bytes::mib(4)).unwrap();
    assert_eq!(read(), [2, (4 << 20) + 1000, (4 << 20) + 1024, 6 << 20]);
    rig.pause(&[]).unwrap();
    assert_eq!(read(), [0; 4]);
    rig.free(small);
    rig.resume(&[]).unwrap();
    assert_eq!(read(), [1, 4 << 20, 4 << 20, 4 << 20]);
}

fn a_segment_is_freed_only_by_its_borrower(rig: &Rig) {
    let start = rig.core.allocate_segment(&rig.route("a", DISCARD), rig.device, PAGE).unwrap();
    assert_eq!(rig.core.free(start), Freed::InSegment);
    assert_eq!(rig.stats("a").live, PAGE);
    rig.core.free_segment(start);
    assert_eq!(rig.stats("a").live, Bytes::ZERO);
}

fn driver_calls_grow_slower_than_blocks(rig: &Rig) {
    let calls = [10_000, 100_000].map(|count| {
        let rig = rig.fresh();
        let blocks: Vec<_> =
            (0..count).map(|_| rig.allocate("a", HOST, Bytes(512)).unwrap()).collect();
        rig.pause(&[]).unwrap();
        rig.resume(&[]).unwrap();
        for start in blocks {
            rig.free(start);
        }
        rig.probe.state().calls
    });
    assert!(calls[1] < 10 * calls[0] && calls[1] < 500, "{calls:?}");
}
