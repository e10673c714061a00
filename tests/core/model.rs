//! Random programs, checked against a list of what each block should hold.
//!
//! Blocks are written on several streams with no wait, and steps go on while a switch is in flight.

use std::any::Any;
use std::slice;
use std::sync::Arc;

use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use tms::driver::{DeviceId, PAGE, Stream, Work};
use tms::{Bytes, Pending, Policy};

use crate::loading::Checkpoint;
use crate::offloading;
use crate::rig::{Block, Contents, DISCARD, DISK, HOST, MAPPED, RETAINED, RETAINED_DISK, Rig};

on_both_backends!(any_program_matches_the_model, threads_do_not_disturb_each_other);

const POLICIES: [Policy; 7] = [Policy::AUTO, DISCARD, HOST, RETAINED, DISK, RETAINED_DISK, MAPPED];

#[derive(Clone, Debug)]
enum Step {
    Allocate {
        tag: usize,
        policy: usize,
        len: usize,
        contents: usize,
        stream: usize,
    },
    Free(usize),
    Rewrite(usize, usize),
    Pause(usize),
    Resume(usize),
    Swap(usize),
    PausePart(usize, usize),
    Preload(usize, usize),
    /// Starts to resume a tag, and to pause the other if it says so.
    Start(usize, bool),
    /// Uses a block of the tag that is in flight.
    UseEarly(usize),
    Order(usize),
    Trim,
    /// Gives a tag the paused blocks of a checkpoint.
    Load(usize),
    /// Reads a block, in whatever state it is.
    Read(usize),
    /// Reads a paused block's backup in place, and keeps the view for as long as the block.
    View(usize),
    Spill(usize),
    /// Uses a weight of an offload, which has a tag of its own. It may first change the budget.
    UseOffloaded(usize, Option<usize>),
    /// Gives a weight of the offload new contents of a kind.
    WriteOffloaded(usize, usize),
    /// Pauses the offload, for a tag that is to be resumed.
    SwapOffloadOut(usize),
}

fn steps(count: usize) -> impl Strategy<Value = Vec<Step>> {
    let len =
        prop_oneof![8 => 1..5000_usize, 8 => 1..5_000_000_usize, 2 => 16_000_000..36_000_000_usize];
    // Retained backups have the most history to get wrong.
    let policy = prop_oneof![0..POLICIES.len(), Just(2)];
    let allocate = (0..2_usize, policy, len, 0..Contents::ALL.len(), 0..3_usize).prop_map(
        |(tag, policy, len, contents, stream)| Step::Allocate {
            tag,
            policy,
            len,
            contents,
            stream,
        },
    );
    let step = prop_oneof![
        6 => allocate,
        4 => any::<usize>().prop_map(Step::Free),
        3 => (any::<usize>(), 0..Contents::ALL.len()).prop_map(|(n, c)| Step::Rewrite(n, c)),
        2 => (0..2_usize).prop_map(Step::Pause),
        3 => (0..2_usize).prop_map(Step::Resume),
        2 => (0..2_usize).prop_map(Step::Swap),
        2 => (0..2_usize, 1..30_000_000_usize).prop_map(|(tag, len)| Step::PausePart(tag, len)),
        2 => (0..2_usize, 1..30_000_000_usize).prop_map(|(tag, len)| Step::Preload(tag, len)),
        3 => (0..2_usize, any::<bool>()).prop_map(|(tag, swaps)| Step::Start(tag, swaps)),
        4 => any::<usize>().prop_map(Step::UseEarly),
        1 => any::<usize>().prop_map(Step::Order),
        1 => Just(Step::Trim),
        2 => (0..2_usize).prop_map(Step::Load),
        3 => any::<usize>().prop_map(Step::Read),
        3 => any::<usize>().prop_map(Step::View),
        2 => (0..2_usize).prop_map(Step::Spill),
        2 => (0..16_usize, prop::option::of(12..30_usize)).prop_map(|(n, mib)| Step::UseOffloaded(n, mib)),
        1 => (0..16_usize, 0..Contents::ALL.len()).prop_map(|(n, kind)| Step::WriteOffloaded(n, kind)),
        1 => (0..2_usize).prop_map(Step::SwapOffloadOut),
    ];
    prop::collection::vec(step, count)
}

struct Entry {
    block: Block,
    tag: usize,
    policy: Policy,
    stream: Stream,
    is_paused: bool,
    view: Option<Arc<dyn Any>>,
}

struct Model<'a> {
    rig: &'a Rig,
    tags: [String; 2],
    checkpoint: Checkpoint,
    offload: offloading::Model<'a>,
    offload_tag: String,
    entries: Vec<Entry>,
    streams: [Stream; 3],
    /// Whether each tag may have blocks that are partly paused.
    is_partial: [bool; 2],
    /// A switch, the tag that it resumes, and whether it pauses the other.
    in_flight: Option<(Arc<Pending>, usize, bool)>,
}

impl<'a> Model<'a> {
    fn run(rig: &'a Rig, name: &str, steps: &[Step]) {
        let tags = [0, 1].map(|tag| format!("{name}{tag}"));
        for tag in &tags {
            rig.route(tag, HOST);
        }
        let streams = [Stream::default(), rig.new_stream(), rig.new_stream()];
        let (offload_tag, weights) = (format!("{name}offload"), offloading::usual());
        let offload = offloading::Model::with(rig, &offload_tag, weights, Bytes::mib(12), None);
        let mut model = Self {
            rig,
            tags,
            checkpoint: Checkpoint::new(),
            offload: offload.unwrap(),
            offload_tag,
            entries: Vec::new(),
            streams,
            is_partial: [false; 2],
            in_flight: None,
        };
        for step in steps.iter().chain(&[Step::Resume(0), Step::Resume(1)]) {
            model.apply(step);
            model.check_accounts();
        }
        rig.probe.inner.synchronize().unwrap();
        rig.check(model.entries.iter().map(|entry| &entry.block));
        model.entries.iter().for_each(|entry| rig.free(entry.block.start));
    }

    fn is_leaving(&self, tag: usize) -> bool {
        self.in_flight.as_ref().is_some_and(|&(_, arriving, swaps)| swaps && arriving != tag)
    }

    fn apply(&mut self, step: &Step) {
        let (rig, count) = (self.rig, self.entries.len());
        let can_overlap = match *step {
            Step::Allocate { tag, .. } => !self.is_leaving(tag),
            Step::Free(_) | Step::UseEarly(_) | Step::Order(_) => true,
            _ => false,
        };
        if !can_overlap {
            self.land();
        }
        match *step {
            Step::Allocate { tag, policy, len, contents, stream } => {
                let (policy, stream) = (POLICIES[policy], self.streams[stream]);
                let route = rig.route(&self.tags[tag], policy);
                let start = rig.core.allocate(&route, rig.device, stream, Bytes(len)).unwrap();
                let block =
                    Block { start, expected: Contents::ALL[contents].generate(len, count as u64) };
                let apart = |other: &Entry| {
                    other.block.span().end <= block.start || block.span().end <= other.block.start
                };
                assert!(self.entries.iter().all(apart));
                rig.write_on(stream, &block);
                self.entries.push(Entry {
                    block,
                    tag,
                    policy,
                    stream,
                    is_paused: false,
                    view: None,
                });
            }
            Step::Free(_) | Step::Rewrite(..) | Step::UseEarly(_) | Step::Order(_)
                if count == 0 => {}
            Step::Free(index) => {
                let Entry { block, tag, stream, is_paused, .. } =
                    self.entries.swap_remove(index % count);
                if !is_paused && !self.is_leaving(tag) {
                    // This is left in the queue, where it spoils any block that takes the place too soon.
                    // SAFETY: the core keeps the memory until the stream is done with it.
                    unsafe { rig.probe.inner.submit(stream, Work::Fill(block.span(), 0xEE)) }
                        .unwrap();
                }
                rig.free(block.start);
            }
            Step::Rewrite(index, contents) => {
                let entry = &mut self.entries[index % count];
                if !entry.is_paused || entry.policy == MAPPED {
                    let len = entry.block.expected.len();
                    entry.block.expected = Contents::ALL[contents].generate(len, index as u64);
                    rig.write_on(entry.stream, &entry.block);
                }
            }
            Step::PausePart(tag, len) => {
                let before = rig.stats(&self.tags[tag]).resident;
                rig.pause_part(&[&self.tags[tag]], Bytes(len)).unwrap();
                assert!(before - rig.stats(&self.tags[tag]).resident >= before.min(Bytes(len)));
                for entry in &mut self.entries {
                    entry.is_paused =
                        rig.core.contents(entry.block.span()) != tms::Contents::Resident;
                }
                self.is_partial[tag] = true;
            }
            Step::Preload(tag, room) => {
                let before = rig.stats(&self.tags[tag]).resident;
                rig.core.preload(&self.tags[tag], rig.device, Bytes(room)).unwrap();
                assert!(rig.stats(&self.tags[tag]).resident <= before + Bytes(room));
            }
            Step::Start(tag, swaps) => {
                let other = [&*self.tags[1 - tag]];
                let pending = rig.swap_async(&other[..usize::from(swaps)], &[&self.tags[tag]]);
                self.in_flight = Some((pending.unwrap(), tag, swaps));
            }
            Step::UseEarly(index) => {
                let entry = &mut self.entries[index % count];
                if let Some((pending, ..)) =
                    self.in_flight.as_ref().filter(|switch| switch.1 == entry.tag)
                {
                    let stream = Some((rig.device, entry.stream));
                    rig.core.wait_for(pending, Some(&[entry.block.span()]), stream).unwrap();
                    if !(std::mem::take(&mut entry.is_paused) && entry.policy == DISCARD) {
                        rig.check_on(entry.stream, [&entry.block]);
                    }
                    entry.block.expected.reverse();
                    rig.write_on(entry.stream, &entry.block);
                }
            }
            Step::Order(index) => rig.core.set_order(&[self.entries[index % count].block.span()]),
            Step::Pause(tag) => {
                rig.pause(&[&self.tags[tag]]).unwrap();
                self.note_pause(tag);
            }
            Step::Resume(tag) => {
                rig.resume(&[&self.tags[tag]]).unwrap();
                self.note_resume(tag);
            }
            Step::Swap(tag) => {
                rig.swap(&[&self.tags[tag]], &[&self.tags[1 - tag]]).unwrap();
                self.note_pause(tag);
                self.note_resume(1 - tag);
            }
            _ => self.apply_other(step),
        }
    }

    fn apply_other(&mut self, step: &Step) {
        let (rig, count) = (self.rig, self.entries.len());
        match *step {
            Step::Load(tag) => {
                let (policy, stream) = (Policy::AUTO, Stream::default());
                let entry =
                    |block| Entry { block, tag, policy, stream, is_paused: true, view: None };
                let blocks = self.checkpoint.place_beside(rig, &self.tags[tag]);
                self.entries.extend(blocks.into_iter().map(entry));
            }
            Step::Read(index) if count > 0 => {
                let Entry { block, policy, stream, is_paused, .. } = &self.entries[index % count];
                rig.probe.inner.finish(*stream).unwrap();
                if !(*is_paused && *policy == DISCARD) {
                    assert!(rig.read_backup(block.span()).unwrap() == block.expected);
                }
            }
            Step::View(index) if count > 0 && self.entries[index % count].is_paused => {
                let Entry { block, view: kept, .. } = &mut self.entries[index % count];
                if let Some(view) = rig.core.view(block.start).unwrap() {
                    let start = view.start().0 as *const u8;
                    // SAFETY: the view keeps a block's worth of RAM, which nothing writes to now.
                    let bytes = unsafe { slice::from_raw_parts(start, block.expected.len()) };
                    assert!(bytes == block.expected);
                    *kept = Some(view);
                }
            }
            Step::Trim => rig.core.trim(rig.device).unwrap(),
            Step::Spill(tag) => rig.core.spill(&self.tags[tag]).unwrap(),
            Step::UseOffloaded(weight, budget) => {
                rig.resume(&[&self.offload_tag]).unwrap();
                budget.inspect(|&mib| self.offload.offload.resize(Some(Bytes::mib(mib))).unwrap());
                self.offload.try_op(&[weight]).unwrap();
            }
            Step::WriteOffloaded(weight, kind) => {
                rig.resume(&[&self.offload_tag]).unwrap();
                self.offload.offload.resize(Some(Bytes::mib(18))).unwrap();
                self.offload.write(weight, Contents::ALL[kind], 0);
            }
            Step::SwapOffloadOut(tag) => {
                rig.swap(&[&self.offload_tag], &[&self.tags[tag]]).unwrap();
                self.note_resume(tag);
            }
            _ => {}
        }
    }

    fn land(&mut self) {
        if let Some((pending, tag, swaps)) = self.in_flight.take() {
            pending.wait().unwrap();
            if swaps {
                self.note_pause(1 - tag);
            }
            self.note_resume(tag);
        }
    }

    fn note_pause(&mut self, tag: usize) {
        self.is_partial[tag] = false;
        assert_eq!(self.rig.stats(&self.tags[tag]).resident, Bytes::ZERO);
        self.entries.iter_mut().filter(|e| e.tag == tag).for_each(|e| e.is_paused = true);
    }

    fn note_resume(&mut self, tag: usize) {
        self.is_partial[tag] = false;
        for entry in self.entries.iter_mut().filter(|entry| entry.tag == tag && entry.is_paused) {
            entry.is_paused = false;
            if entry.policy == DISCARD {
                self.rig.write_on(entry.stream, &entry.block);
            }
            self.rig.check_on(entry.stream, [&entry.block]);
        }
    }

    fn check_accounts(&self) {
        let alignment = self.rig.probe.inner.traits().alignment.0;
        let len = |entry: &Entry| Bytes(entry.block.expected.len().next_multiple_of(alignment));
        for (tag, name) in self.tags.iter().enumerate() {
            let own = || self.entries.iter().filter(|entry| entry.tag == tag);
            self.rig.core.check(name).unwrap();
            let stats = self.rig.stats(name);
            assert_eq!(stats.live, own().map(len).sum());
            if self.in_flight.is_none() {
                let paused = own().filter(|entry| entry.is_paused).map(len).sum();
                assert!(stats.paused == paused || (self.is_partial[tag] && stats.paused < paused));
                assert!(stats.resident + stats.host >= stats.live - stats.paused);
            }
            assert_eq!(stats.resident.0 % PAGE.0, 0);
        }
    }
}

fn runner(cases: u32) -> TestRunner {
    let rng_seed = RngSeed::Fixed(20_261_225);
    TestRunner::new(Config {
        cases,
        rng_seed,
        failure_persistence: None,
        max_shrink_iters: 200,
        ..Config::default()
    })
}

fn any_program_matches_the_model(rig: &Rig) {
    let program = |steps: Vec<Step>| {
        let rig = rig.fresh();
        Model::run(&rig, "tag", &steps);
        rig.core.finish_reads(DeviceId::Cpu).unwrap();
        rig.core.trim(rig.device).unwrap();
        assert_eq!(rig.core.stats(None).unwrap().usage, tms::Usage::default());
        rig.check_nothing_leaks();
        Ok(())
    };
    runner(12).run(&steps(80), program).unwrap();
}

/// Four threads run programs on tags of their own, while all of them allocate in, free from and
/// switch one more.
fn threads_do_not_disturb_each_other(rig: &Rig) {
    let shared = rig.block("shared", RETAINED, PAGE * 2, Contents::Bf16);
    let mut runner = runner(1);
    let programs = [(); 4].map(|()| steps(120).new_tree(&mut runner).unwrap().current());
    std::thread::scope(|scope| {
        for (seed, program) in (0..).zip(&programs) {
            scope.spawn(move || Model::run(rig, &format!("thread{seed}-"), program));
            scope.spawn(move || churn(rig, seed));
        }
    });
    rig.resume(&[]).unwrap();
    rig.check([&shared]);
    assert_eq!(rig.core.stats(None).unwrap().usage.live, PAGE * 2);
}

fn churn(rig: &Rig, seed: u64) {
    let mut rng = fastrand::Rng::with_seed(seed);
    let mut held = Vec::new();
    for _ in 0..300 {
        match rng.u8(..12) {
            0 => drop(rig.pause(&["shared"]).unwrap()),
            1 => drop(rig.resume(&["shared"]).unwrap()),
            2 => drop(rig.resume_async(&["shared"]).unwrap()),
            3..7 => {
                held.push(rig.allocate("shared", RETAINED, Bytes(rng.usize(1..1 << 21))).unwrap());
            }
            _ => held.pop().into_iter().for_each(|start| rig.free(start)),
        }
    }
    for start in held {
        rig.free(start);
    }
}
