//! The fetcher's ways around a busy copy engine and a cold page cache.

use std::fs::File;
use std::path::Path;
use std::time::Duration;

use rustix::fs::{Advice, fadvise};
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};
use tempfile::TempDir;
use tms::checkpoint::{Dtype, Tensor, Writer};
use tms::driver::{PAGE, Stream};
use tms::{Bytes, Destination};

use crate::rig::{Block, CUDA, Contents, DISK, HOST, RETAINED, Rig, eventually};

on_both_backends!(a_cold_checkpoint_is_read_whole_and_ends_up_in_the_page_cache);

#[test]
fn cuda_restores_with_a_kernel_only_while_released_memory_is_being_wiped() {
    for policy in [RETAINED, HOST, DISK] {
        for wipe_per_gib in [Duration::ZERO, Duration::from_secs(100_000)] {
            let rig = Rig::new(CUDA);
            rig.probe.state().wipe_per_gib = wipe_per_gib;
            let blocks =
                Contents::ALL.map(|contents| rig.block("a", policy, PAGE + Bytes(700), contents));
            rig.pause(&[]).and_then(|_| rig.resume(&[])).unwrap();
            rig.check(&blocks);
            assert_eq!(rig.probe.state().pulls == 0, wipe_per_gib.is_zero());
        }
    }
}

/// A copy engine lets another stream's copy in only where a switch changes streams.
#[test]
fn cuda_switches_change_streams_every_few_batches() {
    let rig = Rig::new(CUDA);
    let blocks = [rig.block("a", RETAINED, Bytes::mib(200), Contents::Bf16)];
    let longest_run = || {
        let copies = std::mem::take(&mut rig.probe.state().copies);
        let runs = copies.chunk_by(|one, next| one.0 == next.0);
        runs.map(|run| run.iter().map(|copy| copy.1).sum::<Bytes>()).max().unwrap()
    };
    for switch in [Rig::pause, Rig::resume] {
        assert!(switch(&rig, &[]).unwrap().copied > Bytes::mib(130));
        assert!(longest_run() <= Bytes::mib(112));
    }
    rig.check(&blocks);
}

fn a_cold_checkpoint_is_read_whole_and_ends_up_in_the_page_cache(rig: &Rig) {
    let contents = [5_000_001, 900, 9_000_000].map(|len| Contents::Bf16.generate(len, 1));
    let mut end = 0;
    let tensors = contents.each_ref().map(Vec::len).map(|len| {
        let offset = end;
        end += len as u64;
        Tensor {
            name: len.to_string(),
            dtype: Dtype::U8,
            shape: vec![len],
            offset,
            len: Bytes(len),
        }
    });
    for (tag, is_packed) in [("model.safetensors", false), ("model.safetensors.packed", true)] {
        let folder = TempDir::new_in("/var/tmp").unwrap();
        let path = folder.path().join(tag);
        let mut writer = Writer::create(&path, &tensors, [], is_packed).unwrap();
        writer.write(&contents.concat()).and_then(|()| writer.finish()).unwrap();
        let to =
            Destination { core: &rig.core, tag, device: rig.device, stream: Stream::default() };
        let placed = to.place_checkpoint(&path).unwrap().into_iter().zip(contents.clone());
        let blocks: Vec<_> = placed
            .map(|((_, start), expected)| Block { start: start.unwrap(), expected })
            .collect();
        for _ in 0..2 {
            rig.pause(&[tag]).unwrap();
            // The last round's filling of the cache may not quite have ended.
            eventually(|| {
                fadvise(File::open(&path).unwrap(), 0, None, Advice::DontNeed).unwrap();
                cached_percent(&path) < 50
            });
            rig.resume(&[tag]).unwrap();
            rig.check(&blocks);
            eventually(|| cached_percent(&path) > 95);
        }
    }
}

fn cached_percent(path: &Path) -> usize {
    let file = File::open(path).unwrap();
    let len = file.metadata().unwrap().len() as usize;
    let mut pages = vec![0; len.div_ceil(rustix::param::page_size())];
    // SAFETY: the mapping is ours and is never read, and `pages` has a byte for each of its pages.
    unsafe {
        let start =
            mmap(std::ptr::null_mut(), len, ProtFlags::READ, MapFlags::SHARED, file, 0).unwrap();
        assert_eq!(libc::mincore(start, len, pages.as_mut_ptr()), 0);
        munmap(start, len).unwrap();
    }
    100 * pages.iter().filter(|&&page| page & 1 == 1).count() / pages.len()
}
