//! Ops that read only some rows of an offloaded weight.

use std::sync::Arc;

use fastrand::Rng;
use tms::codec::{Picks, Selection};
use tms::driver::{DeviceId, Stream, Work};
use tms::{Address, BackupKind, Bytes, Offload, OffloadTerms, Source, Span};

use crate::rig::{Block, Contents, DISCARD, Rig};

on_both_backends!(
    any_mix_of_selections_and_whole_reads_gets_the_right_bytes,
    the_cache_keeps_the_rows_that_were_used_last,
    a_whole_read_takes_the_cached_rows_from_the_cache,
    a_table_that_is_only_looked_up_leaves_its_room_to_the_others,
    a_failure_of_any_call_leaves_the_cache_right,
    every_row_of_a_long_stack_is_right,
    a_loop_over_more_slices_than_fit_finds_the_cache_full_of_them,
    a_change_in_how_all_weights_are_read_refills_the_working_set_twice_at_most,
);

const ROW: usize = 256 << 10;
const ROWS: usize = 16;

/// Stacks of experts, and then plain weights. Every third row can be packed, and some are constant.
struct Model<'a> {
    rig: &'a Rig,
    weights: Vec<Vec<u8>>,
    offload: Arc<Offload>,
    /// The copies that ops have queued, with what each should hold.
    copies: Vec<Block>,
}

impl<'a> Model<'a> {
    fn new(
        rig: &'a Rig,
        stacks: &[usize],
        plain: &[usize],
        budget: usize,
        backup: BackupKind,
    ) -> Self {
        let kinds = [Contents::Noise, Contents::Constant, Contents::Noise, Contents::Bf16];
        let mut rows = (0..).map(|seed| kinds[seed % 4].generate(ROW, seed as u64));
        let counts = [stacks, plain].concat();
        let weights: Vec<_> = counts
            .iter()
            .map(|&count| rows.by_ref().take(count).collect::<Vec<_>>().concat())
            .collect();
        let source = |(index, items): (usize, &Vec<u8>)| Source {
            span: Span::new(Address::of(items.as_ptr()), Bytes(items.len())),
            device: DeviceId::Cpu,
            row: Bytes(if index < stacks.len() { ROW } else { 0 }),
        };
        let sources: Vec<_> = weights.iter().enumerate().map(source).collect();
        let budget = Some(Bytes::mib(budget));
        let terms = OffloadTerms { budget, device: rig.device, backup, companions: &[] };
        // SAFETY: the vectors outlive the call.
        let offload = unsafe { Offload::new(&rig.core, "model", &sources, &terms) }.unwrap();
        offload.resize(budget).unwrap();
        Self { rig, weights, offload, copies: Vec::new() }
    }

    /// Six stacks, in a budget that leaves each a cache of four rows.
    fn with_four_slots(rig: &'a Rig, backup: BackupKind) -> Self {
        let budget = if rig.device == DeviceId::Cpu { 10 } else { 12 };
        let mut model = Self::new(rig, &[ROWS; 6], &[], budget, backup);
        assert_eq!(model.stat("cache_bytes"), 6 * 4 * ROW);
        model
    }

    /// Queues an op that copies `rows` of `len` bytes each, and names them as `picks` says.
    fn read(
        &mut self,
        weight: usize,
        len: usize,
        rows: &[usize],
        picks: Option<Picks>,
        stream: Stream,
    ) -> tms::Result<()> {
        let all = self.weights[weight].len() / len;
        let from_end =
            |&row: &usize| i32::try_from(row).unwrap() - i32::try_from(row % 2 * all).unwrap();
        let end_of = |row| u32::try_from(rows.iter().filter(|&&own| own <= row).count()).unwrap();
        let indices: Vec<u8> = match picks {
            Some(Picks::Int32) => rows.iter().map(from_end).flat_map(i32::to_ne_bytes).collect(),
            Some(Picks::Offsets) => (0..all).map(end_of).flat_map(u32::to_ne_bytes).collect(),
            _ => rows.iter().flat_map(|row| row.to_ne_bytes()).collect(),
        };
        let indices = Block {
            start: self.rig.allocate("ops", DISCARD, Bytes(indices.len()))?,
            expected: indices,
        };
        let copy = self.rig.allocate("ops", DISCARD, Bytes(rows.len() * len))?;
        self.rig.write_on(stream, &indices);
        let is_slice = picks == Some(Picks::First);
        let selection = picks.map(|picks| Selection {
            start: if is_slice { rows[0] * len } else { 0 } as u64,
            stride: len as u64,
            len: len as u64,
            indices: indices.start.0 as u64,
            count: rows.len() as u64,
            rows: if is_slice { 1 } else { all as u32 },
            picks,
        });
        // SAFETY: the indices are never freed.
        let start = unsafe {
            self.offload.acquire_rows(&[weight], selection.map(|own| (weight, own)), stream)
        }?[0];
        for (index, &row) in rows.iter().enumerate() {
            let (from, to) =
                (Span::new(start + Bytes(row * len), Bytes(len)), copy + Bytes(index * len));
            // SAFETY: the row has been acquired, and the copy is the test's own.
            unsafe { self.rig.probe.inner.submit(stream, Work::Copy(from, to)) }.unwrap();
            self.copies.push(Block {
                start: to,
                expected: self.weights[weight][row * len..][..len].into(),
            });
        }
        self.offload.release(1, stream)
    }

    fn pick(&mut self, weight: usize, rows: &[usize]) {
        self.read(weight, ROW, rows, Some(Picks::Int64), Stream::default()).unwrap();
    }

    fn read_whole(&mut self, weight: usize) {
        self.read(weight, self.weights[weight].len(), &[0], None, Stream::default()).unwrap();
    }

    /// Checks the ops so far, and then returns a figure.
    fn stat(&mut self, name: &str) -> usize {
        self.rig.probe.inner.synchronize().unwrap();
        self.rig.check(&std::mem::take(&mut self.copies));
        self.offload.stats().into_iter().find(|figure| figure.0 == name).unwrap().1
    }
}

/// The GPU's kernels choose the rows if the backup is pinned, and the host does otherwise.
fn backups(rig: &Rig) -> Vec<BackupKind> {
    let on_gpu = (rig.device != DeviceId::Cpu).then_some(BackupKind::Host);
    on_gpu.into_iter().chain([BackupKind::Disk]).collect()
}

fn any_mix_of_selections_and_whole_reads_gets_the_right_bytes(rig: &Rig) {
    let mut rng = Rng::with_seed(26);
    for backup in backups(rig) {
        let rig = rig.fresh();
        let mut model = Model::new(&rig, &[ROWS; 4], &[1, 12], 12, backup);
        let streams = [rig.new_stream(), rig.new_stream()];
        for budget in [12, 16, 20] {
            model.offload.resize(Some(Bytes::mib(budget))).unwrap();
            for turn in 0..40 {
                let (weight, stream) =
                    (rng.choice([0, 0, 0, 1, 2, 3, 5]).unwrap(), streams[rng.usize(..2)]);
                let kinds = [Picks::First, Picks::Int32, Picks::Int64, Picks::Offsets];
                let picks = rng.choice(kinds).filter(|_| turn % 8 != 7);
                let len = if weight == 5 { 3 << 10 } else { ROW };
                let count = if picks == Some(Picks::First) { 1 } else { rng.usize(1..6) };
                let all = model.weights[weight].len() / len;
                let rows: Vec<_> = (0..count).map(|_| rng.usize(..all)).collect();
                model.read(weight, len, &rows, picks, stream).unwrap();
                if turn == 30 {
                    rig.pause(&["model"]).and_then(|_| rig.resume(&["model"])).unwrap();
                }
            }
            assert!(model.stat("device_bytes") <= budget << 20);
        }
        assert!(model.stat("row_hits") > 10 && model.stat("row_misses") > 10);
    }
}

fn the_cache_keeps_the_rows_that_were_used_last(rig: &Rig) {
    let mut rng = Rng::with_seed(26);
    for backup in backups(rig) {
        let rig = rig.fresh();
        let mut model = Model::with_four_slots(&rig, backup);
        // The oldest come first. Rows are picked one at a time, so that no two are of one age.
        let (mut recent, mut hits) = (vec![0, 1, 2, 3], 0);
        for _ in 0..30 {
            let row = rng.usize(..7);
            let place = recent.iter().position(|&own| own == row);
            recent.remove(place.unwrap_or(0));
            recent.push(row);
            hits += usize::from(place.is_some());
            model.pick(2, &[row]);
            assert_eq!(model.stat("row_hits"), hits);
        }
        let copied = model.stat("bytes_copied");
        model.pick(2, &recent.repeat(2));
        assert_eq!(model.stat("bytes_copied"), copied);
        // These outnumber the slots, and none of them can be packed.
        model.pick(3, &[4, 6, 8, 10, 12, 14]);
        assert_eq!(model.stat("bytes_copied"), copied + 6 * ROW);
    }
}

fn a_whole_read_takes_the_cached_rows_from_the_cache(rig: &Rig) {
    let mut model = Model::with_four_slots(rig, BackupKind::Auto);
    let mut copied_by_long_prompt = |weight, cached: &[usize]| {
        model.pick(weight, cached);
        let before = model.stat("bytes_copied");
        model.pick(weight, &(0..ROWS).cycle().take(3 * ROWS).collect::<Vec<_>>());
        model.stat("bytes_copied") - before
    };
    let (with_constants, with_noise) =
        (copied_by_long_prompt(0, &[1, 5, 9, 13]), copied_by_long_prompt(1, &[4, 6, 8, 14]));
    if rig.device == DeviceId::Cpu {
        assert_eq!([with_constants, with_noise], [12 * ROW; 2]);
    } else {
        assert!(with_constants.abs_diff(with_noise + 4 * ROW) < ROW / 8);
    }
}

fn a_table_that_is_only_looked_up_leaves_its_room_to_the_others(rig: &Rig) {
    let mut model = Model::new(rig, &[], &[48, 8, 8, 8, 8], 22, BackupKind::Auto);
    let mut step = |token| {
        let before = model.stat("bytes_copied");
        model.read(0, 1024, &[token], Some(Picks::Int64), Stream::default()).unwrap();
        (1..5).for_each(|weight| model.read_whole(weight));
        model.stat("bytes_copied") - before
    };
    let copied = [step(0), step(3000), step(6000), step(9000)];
    assert!(copied[2] <= 2 << 20 && copied[3] <= 2 << 20, "{copied:?}");
}

fn a_failure_of_any_call_leaves_the_cache_right(rig: &Rig) {
    let mut rng = Rng::with_seed(26);
    for backup in backups(rig) {
        let rig = rig.fresh();
        let mut model = Model::new(&rig, &[ROWS; 6], &[], 16, backup);
        for nth in 0..24 {
            let rows = [rng.usize(..ROWS), rng.usize(..ROWS)];
            let first = rig.probe.state().calls + nth;
            rig.probe.state().failing = first..first + 1;
            let _ = model.read(0, ROW, &rows, Some(Picks::Int64), Stream::default());
            rig.probe.state().failing = 0..0;
            model.pick(0, &rows);
        }
        assert!(model.stat("row_hits") > 0);
    }
}

/// Its table takes several pages of pinned memory.
fn every_row_of_a_long_stack_is_right(rig: &Rig) {
    let mut model = Model::new(rig, &[100, 100], &[], 30, BackupKind::Auto);
    (0..100).step_by(10).for_each(|first| model.pick(1, &(first..first + 10).collect::<Vec<_>>()));
    assert_eq!(model.stat("row_hits") + model.stat("row_misses"), 100);
}

fn a_change_in_how_all_weights_are_read_refills_the_working_set_twice_at_most(rig: &Rig) {
    let mut model = Model::new(rig, &[4; 24], &[], 12, BackupKind::Auto);
    let before = model.stat("bytes_copied");
    (0..3 * 24).for_each(|op| model.read_whole(op % 24));
    assert!(model.stat("bytes_copied") - before < (3 * 24 + 2 * 12) << 20);
    assert_eq!(model.stat("cache_bytes"), 0);
}

fn a_loop_over_more_slices_than_fit_finds_the_cache_full_of_them(rig: &Rig) {
    let mut model = Model::with_four_slots(rig, BackupKind::Auto);
    let mut hits_in = |rows: &[usize]| {
        let before = model.stat("row_hits");
        for &row in rows {
            model.read(0, ROW, &[row], Some(Picks::First), Stream::default()).unwrap();
        }
        model.stat("row_hits") - before
    };
    let (low, high) = ([4, 5, 6, 8, 9, 10], [9, 12, 13, 14, 15]);
    let hits = [&low[..], &low, &low, &high, &high].map(&mut hits_in);
    assert_eq!(hits[2..], [4, 0, 4]);
}
