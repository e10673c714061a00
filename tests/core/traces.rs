//! Recording, reading and replaying traces.

use std::fs;
use std::path::PathBuf;

use tms::Bytes;
use tms::{Ending, Recorder, replay, timeline};

use crate::rig::{CUDA, DISCARD, Rig};

/// A trace of random work, and the statistics that it ended with.
fn record() -> (tempfile::TempDir, PathBuf, tms::Stats) {
    let (rig, folder) = (Rig::new(CUDA), tempfile::tempdir().unwrap());
    let path = folder.path().join("trace.jsonl");
    let recorder = Recorder::new(&rig.core);
    recorder.start(&path).unwrap();
    let (mut rng, mut blocks) = (fastrand::Rng::with_seed(2), Vec::new());
    for round in 0..200 {
        let tag = ["a", "\"b\"\n"][round % 2];
        blocks.push(rig.allocate(tag, DISCARD, Bytes(rng.usize(1..100 << 20))).unwrap());
        if blocks.len() > 8 {
            rig.free(blocks.swap_remove(rng.usize(..8)));
        }
        match round {
            80 => drop(rig.pause(&["a"]).unwrap()),
            90 => drop(rig.resume(&["a"]).unwrap()),
            150 => rig.core.trim(CUDA).unwrap(),
            _ => {}
        }
    }
    recorder.stop().unwrap();
    (folder, path, rig.core.stats(None).unwrap())
}

#[test]
fn a_replay_holds_what_the_original_held() {
    let (_folder, path, original) = record();
    let replayed = replay(&path, Ending::Required).unwrap().stats;
    let counts =
        |stats: tms::Stats| (stats.peak_live, stats.activity.allocations, stats.activity.frees);
    assert_eq!(counts(replayed), counts(original));
    assert!(replayed.peak_resident <= original.peak_resident * 11 / 10);
}

#[test]
fn a_truncated_damaged_or_foreign_file_is_named_as_such() {
    let (_folder, path, _) = record();
    let whole = fs::read(&path).unwrap();
    let complaint = |bytes: &[u8]| {
        fs::write(&path, bytes).unwrap();
        timeline(&path, Ending::Required).unwrap_err().to_string()
    };
    assert!(complaint(b"").ends_with("is not a tms trace"));
    assert!(complaint(&[0xFF; 10_000]).ends_with("is not a tms trace"));
    assert!(complaint(br#"{"format":"tms-trace","version":9}"#).contains("a version 9 trace"));
    assert!(
        complaint(&[&whole[..500], b"?\n", &whole[500..]].concat()).contains("damaged at line")
    );
    assert!(complaint(&whole[..whole.len() / 2]).contains("is truncated after"));
    assert!(replay(&path, Ending::Optional).unwrap().events > 100);
}

#[test]
fn traces_that_are_joined_in_one_file_are_all_read() {
    let (_folder, path, _) = record();
    let (whole, events) =
        (fs::read(&path).unwrap(), replay(&path, Ending::Required).unwrap().events);
    for first in [&whole[..], whole.trim_ascii_end()] {
        fs::write(&path, [first, &whole].concat()).unwrap();
        assert_eq!(replay(&path, Ending::Required).unwrap().events, 2 * events);
    }
    fs::write(&path, [&whole[..whole.len() / 2], &whole].concat()).unwrap();
    assert!(replay(&path, Ending::Required).is_err());
    assert!(replay(&path, Ending::Optional).unwrap().events > events);
}

#[test]
fn version_one_is_read() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data/trace-v1.jsonl");
    let replayed = replay(path.as_ref(), Ending::Required).unwrap();
    assert_eq!((replayed.events, replayed.stats.peak_live), (7, Bytes::mib(4)));
}

#[test]
fn a_failure_to_write_is_reported_at_the_end() {
    let rig = Rig::new(CUDA);
    let recorder = Recorder::new(&rig.core);
    recorder.start("/dev/full".as_ref()).unwrap();
    rig.allocate("a", DISCARD, Bytes(1)).unwrap();
    assert!(recorder.stop().unwrap_err().to_string().contains("No space left"));
}
