//! Weights that run in less memory than they take.

use std::sync::Arc;

use fastrand::Rng;
use tms::driver::{DeviceId, Stream, Work};
use tms::{Address, BackupKind, Bytes, Error, Offload, OffloadTerms, Source, Span};

use crate::rig::{Block, Contents, DISCARD, Rig};

on_both_backends!(
    any_order_of_use_reads_the_right_bytes_within_the_budget,
    a_steady_step_is_foreseen_and_makes_no_memory_call,
    a_load_waits_for_the_ops_on_every_stream,
    the_least_budget_is_named_and_works,
    an_op_with_many_weights_gets_a_larger_ring,
    the_weights_that_are_used_most_come_to_stay,
    an_offload_pauses_and_swaps_like_any_tag,
    a_failed_resize_keeps_the_old_budget,
    a_failure_of_any_call_loses_nothing,
    weights_are_written_added_and_forgotten_within_the_budget,
    a_run_of_writes_fills_the_working_set_once,
    a_failed_change_harms_no_other_weight,
    without_a_budget_it_gives_way_during_an_op_and_takes_the_room_back,
    without_a_budget_it_follows_the_free_memory,
    an_op_of_many_weights_is_foreseen_in_both_directions,
    a_write_on_a_full_device_is_stored_or_refused_beforehand,
);

pub struct Model<'a> {
    rig: &'a Rig,
    weights: Vec<Vec<u8>>,
    pub offload: Arc<Offload>,
}

fn weights(lens: impl IntoIterator<Item = Bytes>) -> Vec<Vec<u8>> {
    let kinds =
        [Contents::Bf16, Contents::Noise, Contents::Bf16, Contents::Fp32, Contents::Constant];
    let all = lens.into_iter().zip(kinds.into_iter().cycle()).zip(0..);
    all.map(|((len, kind), seed)| kind.generate(len.0, seed)).collect()
}

/// 24 MiB, in weights of odd sizes.
pub fn usual() -> Vec<Vec<u8>> {
    weights((0..16).map(|index| Bytes::kib(512) * (1 + index % 5) + Bytes(index)))
}

fn source(items: &[u8]) -> Source {
    let span = Span::new(Address::of(items.as_ptr()), Bytes(items.len()));
    Source { span, device: DeviceId::Cpu, row: Bytes::ZERO }
}

fn backups(rig: &Rig) -> Vec<BackupKind> {
    let on_gpu = (rig.device != DeviceId::Cpu).then_some(BackupKind::Host);
    on_gpu.into_iter().chain([BackupKind::Disk]).collect()
}

impl<'a> Model<'a> {
    fn new(rig: &'a Rig, weights: Vec<Vec<u8>>, budget: Bytes) -> Self {
        Self::with(rig, "model", weights, budget, None).unwrap()
    }

    pub fn with(
        rig: &'a Rig,
        tag: &str,
        weights: Vec<Vec<u8>>,
        budget: Bytes,
        backup: Option<BackupKind>,
    ) -> tms::Result<Self> {
        let sources: Vec<_> = weights.iter().map(|items| source(items)).collect();
        let terms = OffloadTerms {
            budget: Some(budget),
            device: rig.device,
            backup: backup.unwrap_or(BackupKind::Auto),
            companions: &[],
        };
        // SAFETY: the vectors outlive the call.
        let offload = unsafe { Offload::new(&rig.core, tag, &sources, &terms) }?;
        offload.resize(Some(budget)).map(|()| Self { rig, weights, offload })
    }

    pub fn try_op(&self, weights: &[usize]) -> tms::Result<()> {
        let addresses = self.offload.acquire(weights, Stream::default())?;
        for (&weight, start) in weights.iter().zip(addresses) {
            self.rig.check([&Block { start, expected: self.weights[weight].clone() }]);
        }
        self.offload.release(weights.len(), Stream::default())
    }

    pub fn write(&mut self, weight: usize, kind: Contents, seed: u64) {
        let start = self.begin_write(weight, kind, seed);
        // SAFETY: the weight has been acquired.
        unsafe { self.offload.store(weight, start) }.unwrap();
        self.offload.release(1, Stream::default()).unwrap();
    }

    fn begin_write(&mut self, weight: usize, kind: Contents, seed: u64) -> Address {
        self.weights[weight] = kind.generate(self.weights[weight].len(), seed);
        self.offload.prepare_write(&[weight]).unwrap();
        let start = self.offload.acquire(&[weight], Stream::default()).unwrap()[0];
        self.rig.write(&Block { start, expected: self.weights[weight].clone() });
        start
    }

    fn try_add(&mut self, items: Vec<u8>) -> tms::Result<()> {
        self.offload.make_room(Bytes(items.len()), &[])?;
        // SAFETY: the vector outlives the call.
        let number = unsafe { self.offload.add(&[source(&items)]) }?[0];
        self.weights.resize(self.weights.len().max(number + 1), Vec::new());
        assert!(std::mem::replace(&mut self.weights[number], items).is_empty());
        Ok(())
    }

    fn forget(&mut self, weight: usize) {
        self.offload.forget(weight);
        self.weights[weight].clear();
    }

    fn numbers(&self) -> Vec<usize> {
        (0..self.weights.len()).filter(|&weight| !self.weights[weight].is_empty()).collect()
    }

    fn step(&self) {
        self.numbers().into_iter().for_each(|weight| self.try_op(&[weight]).unwrap());
    }

    fn stat(&self, name: &str) -> usize {
        self.offload.stats().into_iter().find(|figure| figure.0 == name).unwrap().1
    }
}

fn any_order_of_use_reads_the_right_bytes_within_the_budget(rig: &Rig) {
    let mut rng = Rng::with_seed(14);
    for backup in backups(rig) {
        let rig = rig.fresh();
        let model = Model::with(&rig, "model", usual(), Bytes::mib(12), Some(backup)).unwrap();
        for budget in [12, 20, 30].map(Bytes::mib) {
            model.offload.resize(Some(budget)).unwrap();
            model.step();
            model.step();
            for _ in 0..20 {
                let chosen = rng.choose_multiple(0..16, 1 + usize::from(budget > Bytes::mib(12)));
                model.try_op(&chosen).unwrap();
            }
            assert!(rig.probe.state().peak <= budget);
        }
        assert_eq!(model.stat("packed_bytes") + model.stat("streamed_bytes"), 0);
        for (index, weight) in model.weights.iter().enumerate() {
            let home = Span::new(model.offload.home(index), Bytes(weight.len()));
            assert!(rig.read_backup(home).unwrap() == *weight);
        }
        drop(model);
        rig.core.finish_reads(DeviceId::Cpu).unwrap();
        assert_eq!((rig.used(), rig.stats("model")), Default::default());
        rig.check_nothing_leaks();
    }
}

fn a_steady_step_is_foreseen_and_makes_no_memory_call(rig: &Rig) {
    let model = Model::new(rig, usual(), Bytes::mib(12));
    (0..3).for_each(|_| model.step());
    let figures = || (model.stat("misses"), rig.core.stats(None).unwrap().activity.driver_calls);
    let (before, loads, waits) = (figures(), model.stat("loads"), rig.probe.state().host_waits);
    (0..3).for_each(|_| model.step());
    assert_eq!(figures(), before);
    assert!(rig.device == DeviceId::Cpu || rig.probe.state().host_waits == waits);
    assert!(model.stat("loads") > loads + 12);
}

/// The fake CUDA runs older streams first, so here each load runs as early as its events allow.
fn a_load_waits_for_the_ops_on_every_stream(rig: &Rig) {
    let model = Model::new(rig, usual(), Bytes::mib(12));
    let (streams, mut copies) = ([rig.new_stream(), rig.new_stream()], Vec::new());
    let (mut rng, mut held) = (Rng::with_seed(14), Vec::new());
    for (turn, weight) in (0..64).flat_map(|step| [step % 16; 2]).enumerate() {
        if turn == 64 {
            model.offload.resize(Some(Bytes::mib(20))).unwrap();
            assert!(rig.device == DeviceId::Cpu || model.stat("packed_bytes") > 0);
        }
        let (stream, expected) = (streams[rng.usize(..2)], model.weights[weight].clone());
        let len = Bytes(expected.len());
        let start = rig.allocate("copies", DISCARD, len).unwrap();
        let from = Span::new(model.offload.acquire(&[weight], stream).unwrap()[0], len);
        // SAFETY: the weight has been acquired, and the copy is the test's own.
        unsafe { rig.probe.inner.submit(stream, Work::Copy(from, start)) }.unwrap();
        held.push(stream);
        // A weight's second op runs either after its first or inside it.
        if turn % 2 == 1 || rng.bool() {
            held.drain(..).rev().for_each(|stream| model.offload.release(1, stream).unwrap());
        }
        copies.push(Block { start, expected });
    }
    rig.probe.inner.synchronize().unwrap();
    rig.check(&copies);
}

fn the_least_budget_is_named_and_works(rig: &Rig) {
    let attempt =
        |budget| Model::with(rig, "model", weights([13, 1, 9].map(Bytes::mib)), budget, None);
    let error = attempt(Bytes::mib(13)).err().unwrap();
    let &Error::BudgetTooSmall { least, .. } = error.cause() else { panic!("{error}") };
    assert!(least <= Bytes::mib(16) && attempt(least - Bytes(1)).is_err());
    attempt(least).unwrap().step();
    assert!(rig.probe.state().peak <= least);
}

fn an_op_with_many_weights_gets_a_larger_ring(rig: &Rig) {
    let model = Model::new(rig, weights([Bytes::mib(2); 12]), Bytes::mib(14));
    model.try_op(&[0, 2, 3, 5, 7, 11]).unwrap();
    let error = model.try_op(&(0..12).collect::<Vec<_>>()).unwrap_err();
    assert!(error.to_string().contains("too small for the weights of one op"), "{error}");
    model.step();
}

fn the_weights_that_are_used_most_come_to_stay(rig: &Rig) {
    let noise = (0..24).map(|seed| Contents::Noise.generate(1 << 20, seed));
    let model = Model::new(rig, noise.collect(), Bytes::mib(14));
    let denoise =
        || (0..20).flat_map(|_| 16..24).for_each(|weight| model.try_op(&[weight]).unwrap());
    denoise();
    let loads = model.stat("loads");
    denoise();
    assert_eq!(model.stat("loads"), loads);
    model.step();
}

fn an_offload_pauses_and_swaps_like_any_tag(rig: &Rig) {
    for backup in backups(rig) {
        let (rig, budget) = (rig.fresh(), Bytes::mib(14));
        let first = Model::with(&rig, "first", usual(), budget, Some(backup)).unwrap();
        first.step();
        first.step();
        assert_eq!(rig.pause_part(&["first"], Bytes(1)).unwrap().copied, Bytes::ZERO);
        assert_eq!(rig.used(), Bytes::ZERO);
        assert!(first.try_op(&[0]).unwrap_err().to_string().contains("paused; resume it first"));

        let second = Model::with(&rig, "second", usual(), budget, Some(backup)).unwrap();
        rig.swap(&["second"], &["first"]).unwrap();
        first.step();
        rig.pause(&["first"]).unwrap();
        let _pending = rig.resume_async(&["second"]).unwrap();
        second.step();
        assert!(rig.probe.state().peak <= budget);
    }
}

fn a_failed_resize_keeps_the_old_budget(rig: &Rig) {
    let model = Model::new(rig, usual(), Bytes::mib(12));
    rig.leave_room(Bytes::mib(2));
    assert!(model.offload.resize(Some(Bytes::mib(20))).unwrap_err().exhausted_device().is_some());
    assert_eq!([model.stat("budget_bytes"), model.stat("device_bytes")], [12 << 20; 2]);
    model.step();
}

fn a_failure_of_any_call_loses_nothing(rig: &Rig) {
    let (mut rng, budget) = (Rng::with_seed(14), Bytes::mib(12));
    // Constant weights are quick on the fake CUDA, and large enough to leave the others streamed.
    let kinds =
        [(Contents::Noise, 3), (Contents::Constant, 5), (Contents::Noise, 4), (Contents::Noise, 4)];
    let all: Vec<_> =
        kinds.iter().zip(0..).map(|(kind, seed)| kind.0.generate(kind.1 << 20, seed)).collect();
    for backup in backups(rig) {
        let rig = rig.fresh();
        let model = Model::with(&rig, "model", all.clone(), budget, Some(backup)).unwrap();
        let job = || -> tms::Result<()> {
            [0, 1, 2, 3, 0, 1, 2].iter().try_for_each(|&weight| model.try_op(&[weight]))?;
            rig.pause(&[]).and_then(|_| rig.resume(&[]))?;
            model
                .offload
                .resize(Some(budget + Bytes::mib(2)))
                .and_then(|()| model.offload.resize(Some(budget)))
        };
        let before = rig.probe.state().calls;
        job().unwrap();
        let calls = rig.probe.state().calls - before;
        for nth in rng.choose_multiple(0..calls, 40) {
            let first = rig.probe.state().calls + nth;
            rig.probe.state().failing = first..first + 1;
            let _ = job();
            rig.probe.state().failing = 0..0;
            rig.resume(&[]).unwrap();
            // A load that had failed in the background fails one op.
            let _ = (0..4).try_for_each(|weight| model.try_op(&[weight]));
            model.step();
        }
        drop(model);
        rig.check_nothing_leaks();
    }
}

fn weights_are_written_added_and_forgotten_within_the_budget(rig: &Rig) {
    let (mut rng, budget) = (Rng::with_seed(26), Bytes::mib(18));
    for backup in backups(rig) {
        let rig = rig.fresh();
        let mut model = Model::with(&rig, "model", usual(), budget, Some(backup)).unwrap();
        for seed in 0..40 {
            let (weight, kind) = (rng.choice(model.numbers()), rng.choice(Contents::ALL));
            let (weight, kind) = (weight.unwrap(), kind.unwrap());
            match rng.u8(..6) {
                0 | 1 => model.write(weight, kind, seed),
                2 | 3 => {
                    model.try_add(kind.generate(rng.usize(1..3 << 20), seed)).unwrap();
                    model.forget(weight);
                }
                4 => drop((rig.pause(&[]).unwrap(), rig.resume(&[]).unwrap())),
                _ => model.try_op(&[weight]).unwrap(),
            }
        }
        model.step();
        assert!(model.weights.len() <= 18 && rig.probe.state().peak <= budget);
        for weight in model.numbers() {
            let home = Span::new(model.offload.home(weight), Bytes(model.weights[weight].len()));
            assert!(rig.read_backup(home).unwrap() == model.weights[weight]);
        }
        drop(model);
        rig.core.finish_reads(DeviceId::Cpu).unwrap();
        rig.check_nothing_leaks();
    }
}

fn a_run_of_writes_fills_the_working_set_once(rig: &Rig) {
    let mut model = Model::new(rig, usual(), Bytes::mib(40));
    let before = model.stat("bytes_copied");
    (0..16).for_each(|weight| model.write(weight, Contents::Constant, 0));
    assert!(model.stat("bytes_copied") - before < 48 << 20);
    model.step();
    assert_eq!(model.stat("packed_bytes") + model.stat("streamed_bytes"), 0);
}

fn a_failed_change_harms_no_other_weight(rig: &Rig) {
    let (rig, mut rng) = (rig.fresh(), Rng::with_seed(26));
    let mut model = Model::new(&rig, weights([Bytes::kib(300); 4]), Bytes::mib(16));
    let fail = |nth: usize| {
        let first = rig.probe.state().calls + nth;
        rig.probe.state().failing = first..first + 1;
    };
    let before = rig.probe.state().calls;
    model.try_add(Contents::Bf16.generate(300 << 10, 0)).unwrap();
    let calls = rig.probe.state().calls - before;
    for nth in rng.choose_multiple(0..calls, 30) {
        fail(nth);
        let _ = model.try_add(Contents::Bf16.generate(300 << 10, 1));
        rig.probe.state().failing = 0..0;
        model.try_add(Contents::Noise.generate(300 << 10, 2)).unwrap();

        let weight = rng.choice(model.numbers()).unwrap();
        let start = model.begin_write(weight, Contents::Bf16, 3);
        fail(nth);
        // SAFETY: the weight has been acquired.
        let stored = unsafe { model.offload.store(weight, start) };
        rig.probe.state().failing = 0..0;
        rig.check([&Block { start, expected: model.weights[weight].clone() }]);
        model.offload.release(1, Stream::default()).unwrap();
        if stored.is_ok() {
            model.try_op(&[weight]).unwrap();
        }
        model.forget(weight);
    }
    model.step();
    drop(model);
    rig.check_nothing_leaks();
}

/// The model is whole, and the device has just the margin beside it.
fn without_a_budget(rig: &Rig) -> (Model<'_>, Bytes) {
    let noise = (0..24).map(|seed| Contents::Noise.generate(2 << 20, seed));
    let model = Model::new(rig, noise.collect(), Bytes::mib(12));
    assert!(!rig.core.ask_for_room(rig.device, Bytes::mib(1)));
    let margin = Bytes::mib(if rig.device == DeviceId::Cpu { 18 } else { 258 });
    model.offload.unload().unwrap();
    rig.leave_room(Bytes::mib(50) + margin);
    model.offload.resize(None).unwrap();
    assert_eq!(model.stat("streamed_bytes"), 0);
    (model, margin)
}

fn without_a_budget_it_gives_way_during_an_op_and_takes_the_room_back(rig: &Rig) {
    let (model, margin) = without_a_budget(rig);
    let len = margin + Bytes::mib(30);
    let start = model.offload.acquire(&[7], Stream::default()).unwrap()[0];
    let cache = rig.allocate("cache", DISCARD, len).unwrap();
    assert!(rig.allocate("cache", DISCARD, len).is_err());
    rig.check([&Block { start, expected: model.weights[7].clone() }]);
    model.offload.release(1, Stream::default()).unwrap();
    model.step();
    assert!(model.stat("streamed_bytes") > 0);

    rig.free(cache);
    rig.core.trim(rig.device).unwrap();
    let is_whole = (0..40).any(|_| {
        model.step();
        model.stat("streamed_bytes") == 0
    });
    assert!(is_whole);
}

fn without_a_budget_it_follows_the_free_memory(rig: &Rig) {
    let (model, _) = without_a_budget(rig);
    rig.leave_room(Bytes::mib(2));
    (0..2).for_each(|_| model.step());
    assert!(model.stat("streamed_bytes") > 0);
    let calls = rig.core.stats(None).unwrap().activity.driver_calls;
    (0..2).for_each(|_| model.step());
    assert_eq!(rig.core.stats(None).unwrap().activity.driver_calls, calls);
    model.try_op(&(0..20).collect::<Vec<_>>()).unwrap();
    rig.leave_room(Bytes::gib(1));
    (0..2).for_each(|_| model.step());
    assert_eq!(model.stat("streamed_bytes"), 0);
}

fn an_op_of_many_weights_is_foreseen_in_both_directions(rig: &Rig) {
    let noise = (0..24).map(|seed| Contents::Noise.generate(1 << 20, seed));
    let model = Model::new(rig, noise.collect(), Bytes::mib(14));
    let step = || {
        for first in (0..8).chain((0..8).rev()).map(|block| block * 3) {
            model.try_op(&[first, first + 1, first + 2]).unwrap();
        }
        model.stat("misses")
    };
    let misses = [step(), step(), step(), step()];
    assert_eq!(misses[2], misses[3]);
}

fn a_write_on_a_full_device_is_stored_or_refused_beforehand(rig: &Rig) {
    let mut model = Model::new(rig, weights([Bytes::mib(16); 2]), Bytes::mib(200));
    let start = model.begin_write(0, Contents::Noise, 1);
    rig.leave_room(Bytes::ZERO);
    // SAFETY: the weight has been acquired.
    unsafe { model.offload.store(0, start) }.unwrap();
    model.offload.release(1, Stream::default()).unwrap();
    rig.leave_room(Bytes::ZERO);
    assert!(model.offload.prepare_write(&[1]).unwrap_err().exhausted_device().is_some());
    rig.leave_room(Bytes::mib(200));
    model.step();
}
