//! What is copied, how much room it takes, and what happens when the disk lets us down.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;

use tms::driver::PAGE;
use tms::{Bytes, Error, Packing};

use crate::rig::{Contents, DISCARD, DISK, HOST, RETAINED, RETAINED_DISK, Rig};

on_both_backends!(
    only_changed_chunks_are_copied,
    constant_chunks_take_no_room,
    weights_are_packed_and_noise_is_not,
    packing_can_be_off_or_impossible,
    a_backup_goes_at_resume_unless_retained,
    a_missing_directory_leaves_the_tag_resident,
    a_damaged_file_is_detected,
);

fn only_changed_chunks_are_copied(rig: &Rig) {
    let changes: [fn(&mut [u8]); 3] = [
        |chunk| chunk[12_345] ^= 1,
        |chunk| chunk[..8].rotate_left(4),
        |chunk| chunk.iter_mut().skip(1).step_by(2).for_each(|sign| *sign ^= 0x80),
    ];
    for policy in [RETAINED, RETAINED_DISK] {
        let rig = rig.fresh();
        let mut block = rig.block("a", policy, PAGE * 4, Contents::Noise);
        let cycle = || {
            let copied = rig.pause(&[]).unwrap().copied;
            rig.resume(&[]).unwrap();
            copied
        };
        assert_eq!([cycle(), cycle()], [PAGE * 4, Bytes::ZERO]);
        for (index, change) in changes.into_iter().enumerate() {
            change(&mut block.expected[index * PAGE.0..][..PAGE.0]);
            rig.write(&block);
            assert_eq!(cycle(), PAGE);
            rig.check([&block]);
        }
        assert_eq!(rig.stats("a").host + rig.stats("a").disk, PAGE * 4);
    }
}

fn constant_chunks_take_no_room(rig: &Rig) {
    let block = rig.block("a", HOST, PAGE * 40, Contents::Constant);
    assert_eq!(rig.pause(&[]).unwrap().copied, Bytes::ZERO);
    assert_eq!(rig.stats("a").host, Bytes::ZERO);
    rig.resume(&[]).unwrap();
    rig.check([&block]);
}

fn percent_held(rig: &Rig, contents: Contents) -> usize {
    let block = rig.block("a", HOST, PAGE * 2, contents);
    rig.pause(&[]).unwrap();
    let held = rig.stats("a").host;
    rig.resume(&[]).unwrap();
    rig.check([&block]);
    100 * held.0 / (PAGE * 2).0
}

fn weights_are_packed_and_noise_is_not(rig: &Rig) {
    use Contents::{Bf16, Fp8, Fp16, Fp32, Int8, Noise};
    let held = [Bf16, Fp16, Fp32, Fp8, Int8, Noise].map(|kind| percent_held(&rig.fresh(), kind));
    assert_eq!(held, [69, 88, 84, 81, 88, 100]);
}

fn packing_can_be_off_or_impossible(rig: &Rig) {
    rig.core.configure(|settings| settings.packing = Some(Packing::Off));
    assert_eq!(percent_held(rig, Contents::Bf16), 100);

    let rig = rig.fresh();
    rig.probe.state().lacks_kernels = true;
    assert_eq!(percent_held(&rig, Contents::Bf16), 100);
}

fn a_backup_goes_at_resume_unless_retained(rig: &Rig) {
    let [_, retained] =
        [("a", HOST), ("b", RETAINED)].map(|(tag, p)| rig.block(tag, p, PAGE, Contents::Noise));
    rig.pause(&[]).unwrap();
    rig.resume(&[]).unwrap();
    assert_eq!([rig.stats("a").host, rig.stats("b").host], [Bytes::ZERO, PAGE]);
    rig.free(retained.start);
    assert_eq!(rig.stats("b").host, Bytes::ZERO);
}

fn a_missing_directory_leaves_the_tag_resident(rig: &Rig) {
    let blocks = [DISCARD, HOST, DISK].map(|policy| rig.block("a", policy, PAGE, Contents::Noise));
    rig.core.configure(|settings| settings.disk_directory = Some("/no/such/folder".into()));
    let error = rig.pause(&[]).unwrap_err();
    assert!(matches!(error.cause(), Error::Disk { .. }));
    assert!(error.to_string().contains("/no/such/folder"));
    assert!(!rig.core.is_paused("a").unwrap());
    assert_eq!(rig.stats("a").host, Bytes::ZERO);
    rig.check(&blocks);
}

/// The backup has no name, but the process can open its own descriptors.
fn file_in(directory: &Path) -> File {
    let descriptors = fs::read_dir("/proc/self/fd").unwrap().flatten().map(|entry| entry.path());
    let mut ours =
        descriptors.filter(|fd| fs::read_link(fd).is_ok_and(|to| to.starts_with(directory)));
    File::options().read(true).write(true).open(ours.next().unwrap()).unwrap()
}

fn a_damaged_file_is_detected(rig: &Rig) {
    let directory = tempfile::tempdir().unwrap();
    rig.core.configure(|settings| settings.disk_directory = Some(directory.path().into()));
    let block = rig.block("a", DISK, PAGE * 2, Contents::Noise);
    rig.pause(&[]).unwrap();
    assert_eq!(fs::read_dir(directory.path()).unwrap().count(), 0);
    let file = file_in(directory.path());
    let is_refused = || {
        let error = rig.resume(&[]).unwrap_err();
        matches!(error.cause(), Error::Corrupt { .. }) && rig.used() == Bytes::ZERO
    };

    file.write_all_at(&[!block.expected[3_000_000]], 3_000_000).unwrap();
    assert!(is_refused());
    file.set_len(PAGE.0 as u64).unwrap();
    assert!(is_refused());
    file.write_all_at(&block.expected, 0).unwrap();
    file.sync_all().unwrap();
    rig.resume(&[]).unwrap();
    rig.check([&block]);
}
