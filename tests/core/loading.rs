//! Tags whose backup is a checkpoint.

use std::fs;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::thread;

use tempfile::TempDir;
use tms::checkpoint::{Dtype, Tensor, Writer};
use tms::driver::{PAGE, Stream};
use tms::{Bytes, Destination, Error};

use crate::residency::SHORT;
use crate::rig::{Block, CUDA, Contents, RETAINED, Rig, eventually};

fn destination<'a>(rig: &'a Rig, tag: &'a str) -> Destination<'a> {
    Destination { core: &rig.core, tag, device: rig.device, stream: Stream::default() }
}

/// A file of tensors whose ends fall inside chunks. It is on tmpfs, so that a GPU can pin it.
pub struct Checkpoint {
    folder: TempDir,
    contents: [Vec<u8>; 3],
}

impl Checkpoint {
    pub const LENS: [usize; 3] = [PAGE.0 + 3, 900, PAGE.0 * 2 - 5000];

    pub fn new() -> Self {
        let contents = Self::LENS.map(|len| Contents::Noise.generate(len, len as u64));
        let this = Self { folder: TempDir::new_in("/dev/shm").unwrap(), contents };
        let mut end = 0;
        let tensors = Self::LENS.map(|len| {
            let offset = end;
            end += len as u64;
            let (name, shape) = (len.to_string(), vec![len]);
            Tensor { name, dtype: Dtype::U8, shape, offset, len: Bytes(len) }
        });
        let mut writer = Writer::create(&this.path(), &tensors, [], false).unwrap();
        writer.write(&this.contents.concat()).unwrap();
        writer.finish().unwrap();
        this
    }

    fn path(&self) -> PathBuf {
        self.folder.path().join("model.safetensors")
    }

    /// The tag is paused, and no chunk has been read.
    pub fn place(&self, rig: &Rig, tag: &str) -> Vec<Block> {
        let blocks = self.place_beside(rig, tag);
        rig.pause(&[tag]).unwrap();
        blocks
    }

    /// Only the new blocks are paused.
    pub fn place_beside(&self, rig: &Rig, tag: &str) -> Vec<Block> {
        let placed = destination(rig, tag).place_checkpoint(&self.path());
        let starts = placed.unwrap().into_iter().map(|(_, start)| start.unwrap());
        let pairs = starts.zip(self.contents.clone());
        pairs.map(|(start, expected)| Block { start, expected }).collect()
    }

    /// Changes the last bytes, and leaves the size and the time as they were.
    fn tamper(&self) {
        let file = fs::File::options().write(true).open(self.path()).unwrap();
        let before = file.metadata().unwrap();
        file.write_all_at(b"tampered", before.len() - 8).unwrap();
        file.set_modified(before.modified().unwrap()).unwrap();
    }
}

#[test]
fn cuda_announces_a_chunk_only_once_it_has_its_fingerprint() {
    let (rig, checkpoint) = (Rig::new(CUDA), Checkpoint::new());
    let mut blocks = checkpoint.place(&rig, "a");
    // The first resume reads the file, and the second copies from its pinned pages.
    for written in [0, 2] {
        let stalled = rig.probe.stall("finish_before", 0);
        let pending = rig.resume_async(&["a"]).unwrap();
        stalled.wait_until_reached();
        let (block, target) = (&mut blocks[written], Some((rig.device, Stream::default())));
        thread::scope(|scope| {
            let waiter = scope.spawn(|| {
                rig.core.wait_for(&pending, Some(&[block.span()]), target).unwrap();
                block.expected[0] ^= 1;
                rig.write(block);
            });
            thread::sleep(SHORT);
            assert!(!waiter.is_finished());
            drop(stalled);
        });
        pending.wait().unwrap();
        assert_eq!(rig.pause(&["a"]).unwrap().copied, PAGE);
    }
    rig.resume(&["a"]).unwrap();
    rig.check(&blocks);
}

/// A second event for each batch makes a load from the page cache a tenth slower.
#[test]
fn cuda_records_one_event_for_each_batch_that_it_reads() {
    let (rig, checkpoint) = (Rig::new(CUDA), Checkpoint::new());
    let blocks = checkpoint.place(&rig, "a");
    rig.probe.state().events_recorded = 0;
    rig.resume(&["a"]).unwrap();
    let state = rig.probe.state();
    assert_eq!((state.surveys, state.events_recorded), (2, 2));
    drop(state);
    rig.check(&blocks);
}

#[test]
fn cuda_with_no_room_for_the_key_leaves_fingerprints_to_the_host() {
    let (tight, ample) = (PAGE * 3, Bytes::gib(1));
    for rooms in [[tight, ample], [ample, tight]] {
        let (rig, checkpoint) = (Rig::new(CUDA), Checkpoint::new());
        let blocks = checkpoint.place(&rig, "a");
        for room in rooms {
            rig.leave_room(room);
            rig.resume(&["a"]).unwrap();
            assert_eq!(rig.probe.state().peak > tight, room == ample);
            rig.check(&blocks);
            rig.leave_room(ample);
            assert_eq!(rig.pause(&["a"]).unwrap().copied, Bytes::ZERO);
        }
        checkpoint.tamper();
        for room in rooms {
            rig.leave_room(room);
            let error = rig.resume(&["a"]).unwrap_err();
            assert!(matches!(error.cause(), Error::CheckpointChanged(_)), "{error}");
            assert_eq!(rig.used(), Bytes::ZERO);
        }
    }
}

#[test]
fn cuda_restores_a_few_buffers_ahead_of_the_files() {
    let (rig, checkpoint) = (Rig::new(CUDA), Checkpoint::new());
    let buffer = rig.block("a", RETAINED, Bytes(900), Contents::Noise);
    let blocks = checkpoint.place(&rig, "a");
    let stalled = rig.probe.stall("finish_before", 0);
    let pending = rig.resume_async(&["a"]).unwrap();
    stalled.wait_until_reached();
    let target = Some((rig.device, Stream::default()));
    thread::scope(|scope| {
        let waiter = scope.spawn(|| rig.core.wait_for(&pending, Some(&[buffer.span()]), target));
        let _stalled = stalled;
        eventually(|| waiter.is_finished());
    });
    pending.wait().unwrap();
    rig.check(blocks.iter().chain([&buffer]));
}
