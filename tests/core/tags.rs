//! Naming tags and forgetting them.

use tms::driver::{PAGE, Stream};
use tms::{Bytes, Error};

use crate::rig::{BACKED, Contents, DISCARD, HOST, Held, Rig};

on_both_backends!(
    a_removed_tag_gives_everything_back,
    a_tag_with_blocks_is_not_removed,
    a_route_into_a_removed_tag_makes_the_tag_anew,
    an_unknown_tag_is_compared_with_the_nearest_few,
);

fn a_removed_tag_gives_everything_back(rig: &Rig) {
    for (policy, is_paused) in
        BACKED.into_iter().flat_map(|policy| [(policy, false), (policy, true)])
    {
        let block = rig.block("a", policy, PAGE, Contents::Bf16);
        rig.pause(&["a"]).unwrap();
        if !is_paused {
            rig.resume(&["a"]).unwrap();
        }
        rig.free(block.start);
        rig.core.remove("a").unwrap();
        assert!(rig.core.tags().is_empty());
        assert_eq!(rig.core.stats(None).unwrap().usage, tms::Usage::default());
        let Held { handles, reservations, .. } = rig.probe.state().held;
        assert_eq!((handles, reservations), (0, 0));
    }
}

fn a_tag_with_blocks_is_not_removed(rig: &Rig) {
    let block = rig.block("a", HOST, Bytes(100), Contents::Noise);
    rig.pause(&["a"]).unwrap();
    assert!(matches!(rig.core.remove("a").unwrap_err().cause(), Error::NotEmpty(_)));
    rig.resume(&["a"]).unwrap();
    rig.check([&block]);
}

fn a_route_into_a_removed_tag_makes_the_tag_anew(rig: &Rig) {
    let route = rig.route("a", DISCARD);
    rig.core.remove("a").unwrap();
    let start = rig.core.allocate(&route, rig.device, Stream::default(), PAGE).unwrap();
    assert_eq!(rig.core.tag_of(start).as_deref(), Some("a"));
    assert_eq!(rig.pause(&["a"]).unwrap().bytes, PAGE);
}

fn an_unknown_tag_is_compared_with_the_nearest_few(rig: &Rig) {
    (0..1000).for_each(|number| drop(rig.route(&format!("adapter{number}"), DISCARD)));
    rig.route("weights", DISCARD);
    let Err(Error::UnknownTag { nearest, .. }) = rig.pause(&["wieghts"]) else { panic!() };
    assert!(nearest[0] == "weights" && nearest.len() <= 5);
}
