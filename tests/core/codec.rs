//! The CPU reference of the codec, and the kernels against it.

use bytemuck::{Pod, Zeroable, cast_slice, pod_collect_to_vec};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tms::codec::{self, CHUNK, Chunk, ChunkSummary, Code, Task};
use tms::driver::{Stream, Work};
use tms::{Address, Bytes, Span};

use crate::rig::{Block, CUDA, Contents, DISCARD, Rig};

/// Chunks of every kind, with special values and arbitrary bits strewn in.
fn chunks() -> impl Strategy<Value = Vec<u32>> {
    let specials = [0, 0x8000_8000, 0x7FC0_7FC0, 0xFFFF_FFFF, 0x7F80_7C00, 0x0001_0001];
    let word = prop_oneof![any::<u32>(), prop::sample::select(specials.to_vec())];
    let len = prop_oneof![4 => 1..600_usize, 1 => Just(CHUNK.0 / 128)];
    let strewn = prop::collection::vec((any::<usize>(), word), 0..40);
    (0..Contents::ALL.len(), len, any::<u64>(), strewn).prop_map(|(kind, len, seed, strewn)| {
        let mut chunk = pod_collect_to_vec(&Contents::ALL[kind].generate(len * 128, seed));
        for (at, word) in strewn {
            chunk[at % (len * 32)] = word;
        }
        chunk
    })
}

fn codes() -> impl Strategy<Value = Code> {
    (1..=3_u32, 0..=249_u32).prop_map(|(format, base)| Code { format, base })
}

fn ask(start: Address, chunk: &[u32]) -> Chunk {
    Chunk { start: start.0 as u64, len: 4 * chunk.len() as u32, fingerprint: 1, pack: 1 }
}

fn survey(chunk: &[u32]) -> ChunkSummary {
    ChunkSummary::of(chunk, ask(Address(0), chunk), codec::key().unwrap())
}

fn pack(code: Code, chunk: &[u32]) -> Vec<u32> {
    let len = code.packed_len(Bytes(4 * chunk.len()), code.escapes(chunk)).unwrap();
    let mut packed = vec![0; len.0 / 4];
    codec::pack(code, chunk, &mut packed);
    packed
}

fn upload<T: Pod>(rig: &Rig, data: &[T]) -> Span {
    let expected = cast_slice(data).to_vec();
    let block =
        Block { start: rig.allocate("a", DISCARD, Bytes(expected.len())).unwrap(), expected };
    rig.write(&block);
    block.span()
}

fn cuda() -> Rig {
    let rig = Rig::new(CUDA);
    rig.probe.inner.load_kernels().unwrap();
    rig
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 96, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..ProptestConfig::default()
    })]

    #[test]
    fn any_code_returns_any_bits(chunk in chunks(), code in codes()) {
        let mut unpacked = vec![0; chunk.len()];
        codec::unpack(code, &pack(code, &chunk), &mut unpacked);
        prop_assert!(unpacked == chunk);
    }

    #[test]
    fn any_flip_or_exchange_changes_the_digest(chunk in chunks(), a: usize, b: usize, bit in 0..32_u32) {
        let (a, b, digest) = (a % chunk.len(), b % chunk.len(), survey(&chunk).digest);
        let (mut flipped, mut exchanged) = (chunk.clone(), chunk.clone());
        flipped[a] ^= 1_u32 << bit;
        exchanged.swap(a, b);
        prop_assert_ne!(survey(&flipped).digest, digest);
        prop_assert_eq!(survey(&exchanged).digest == digest, chunk[a] == chunk[b]);
    }

    #[test]
    fn the_survey_kernel_agrees(chunk in chunks()) {
        let rig = cuda();
        let chunks = upload(&rig, &[ask(upload(&rig, &chunk).start, &chunk)]);
        let key = upload(&rig, codec::key().unwrap());
        let summaries = upload(&rig, &[ChunkSummary::zeroed()]);
        rig.run(Stream::default(), Work::Survey { chunks, key, summaries: summaries.start });
        prop_assert_eq!(pod_collect_to_vec::<_, ChunkSummary>(&rig.read(summaries))[0], survey(&chunk));
    }

    #[test]
    fn the_packing_kernels_agree(chunk in chunks(), other in codes(), use_best: bool) {
        let code = Some(survey(&chunk).code).filter(|&c| use_best && c != Code::NONE).unwrap_or(other);
        let (rig, reference) = (cuda(), pack(code, &chunk));
        let zeros = |words: &[u32]| upload(&rig, &vec![0_u32; words.len()]);
        let (original, packed, unpacked) = (upload(&rig, &chunk), zeros(&reference), zeros(&chunk));
        let task = |chunk: Span| Task {
            chunk: chunk.start.0 as u64,
            packed: packed.start.0 as u64,
            len: chunk.len().0 as u32,
            packed_len: packed.len().0 as u32,
            code,
            pattern: [0; 4],
        };
        rig.run(Stream::default(), Work::Pack(&[task(original)]));
        prop_assert!(rig.read(packed) == cast_slice::<_, u8>(&reference));
        rig.run(Stream::default(), Work::Unpack(&[task(unpacked)]));
        prop_assert!(rig.read(unpacked) == cast_slice::<_, u8>(&chunk));
    }
}
