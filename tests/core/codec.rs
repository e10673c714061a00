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
    let exponents = (1..=3_u32, 0..=249_u32).prop_map(|(format, base)| Code { format, base });
    prop_oneof![2 => exponents, 1 => Just(Code::HUFFMAN)]
}

fn ask(start: Address, chunk: &[u32]) -> Chunk {
    Chunk { start: start.0 as u64, len: 4 * chunk.len() as u32, fingerprint: 1, pack: 1 }
}

fn survey(chunk: &[u32]) -> ChunkSummary {
    ChunkSummary::of(chunk, ask(Address(0), chunk), codec::key().unwrap())
}

fn pack(code: Code, chunk: &[u32]) -> Vec<u32> {
    let len = code.packed_len(Bytes(4 * chunk.len()), code.variable_len(chunk)).unwrap();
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

fn task(code: Code, chunk: Span, packed: Span) -> Task {
    Task {
        chunk: chunk.start.0 as u64,
        packed: packed.start.0 as u64,
        len: chunk.len().0 as u32,
        packed_len: packed.len().0 as u32,
        code,
        pattern: [0; 4],
    }
}

fn generate(contents: Contents, len: usize) -> Vec<u32> {
    pod_collect_to_vec(&contents.generate(len, 1))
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
        rig.run(Stream::default(), Work::Pack(&[task(code, original, packed)]));
        prop_assert!(rig.read(packed) == cast_slice::<_, u8>(&reference));
        rig.run(Stream::default(), Work::Unpack(&[task(code, unpacked, packed)]));
        prop_assert!(rig.read(unpacked) == cast_slice::<_, u8>(&chunk));
    }
}

#[test]
fn bytes_pack_to_within_three_hundredths_of_their_entropy() {
    let len = 512 << 10;
    let int8 = Contents::Int8.generate(len, 1);
    let narrow = |byte: &u8| (byte.cast_signed() >> 2).cast_unsigned().wrapping_add(131);
    // Were the sample not staggered, it would have only the first sixteen of 1,024 columns.
    let column = |(at, byte): (usize, &u8)| if at % 1024 < 16 { narrow(byte) } else { *byte };
    let kinds = [
        Contents::Fp8.generate(len, 1),
        Contents::Fp16.generate(2 * len, 1).into_iter().skip(1).step_by(2).collect(),
        int8.iter().map(narrow).collect(),
        int8.iter().enumerate().map(column).collect(),
        int8,
    ];
    for (kind, bytes) in kinds.iter().enumerate() {
        let mut shares = [0.0_f64; 256];
        for &byte in bytes {
            shares[usize::from(byte)] += 1.0 / f64::from(len as u32);
        }
        let entropy: f64 = shares.iter().filter(|&&p| p > 0.0).map(|p| -p * p.log2() / 8.0).sum();
        let chunk = pod_collect_to_vec(bytes);
        let words = pack(survey(&chunk).code, &chunk).len() as u32;
        let size = f64::from(words) / f64::from(chunk.len() as u32);
        assert!(size < entropy + 0.03, "kind {kind} packs to {size}, with an entropy of {entropy}");
    }
}

#[test]
fn wide_floats_keep_their_code_even_where_bytes_would_pack_smaller() {
    let widened: Vec<_> = generate(Contents::Fp32, CHUNK.0).iter().map(|w| w >> 16 << 16).collect();
    let code = survey(&widened).code;
    assert_eq!(code.format, 3);
    assert!(pack(Code::HUFFMAN, &widened).len() < pack(code, &widened).len());
}

/// A byte that the sample lacks gets the longest code, so a run of it drains a stream the fastest.
#[test]
fn runs_of_the_longest_code_survive() {
    let mut chunk = generate(Contents::Fp8, (256 << 10) + 128);
    let vectors = chunk.len() / 4;
    let sampled: Vec<_> = (0..512).map(|n| n * vectors / 512 + n % (vectors / 512)).collect();
    for (at, vector) in chunk.chunks_mut(4).enumerate() {
        if at % 512 < 250 && !sampled.contains(&at) {
            vector.fill(0x7F7F_7F7F);
        }
    }
    let (rig, reference) = (cuda(), pack(Code::HUFFMAN, &chunk));
    assert_eq!(cast_slice::<_, u16>(&reference)[0x7F] & 15, 12);
    let [original, packed] = [&chunk, &vec![0; reference.len()]].map(|words| upload(&rig, words));
    let unpacked = upload(&rig, &vec![0_u32; chunk.len()]);
    rig.run(Stream::default(), Work::Pack(&[task(Code::HUFFMAN, original, packed)]));
    rig.run(Stream::default(), Work::Unpack(&[task(Code::HUFFMAN, unpacked, packed)]));
    assert!(rig.read(packed) == cast_slice::<_, u8>(&reference));
    assert!(rig.read(unpacked) == cast_slice::<_, u8>(&chunk));
}

#[test]
fn a_chunk_that_changes_after_its_survey_stays_within_its_room() {
    const GUARD: u8 = 0xA5;
    let (rig, len) = (cuda(), 256 << 10);
    for contents in [Contents::Bf16, Contents::Fp8] {
        let (summary, noise) = (survey(&generate(contents, len)), generate(Contents::Noise, len));
        let room = summary.code.packed_len(Bytes(len), summary.variable_len).unwrap();
        assert!(4 * pack(summary.code, &noise).len() > room.0);
        codec::pack(summary.code, &noise, &mut vec![0; room.0 / 4]);
        let guarded = upload(&rig, &vec![GUARD; 2 * len]);
        let task = task(summary.code, upload(&rig, &noise), Span::new(guarded.start, room));
        rig.run(Stream::default(), Work::Pack(&[task]));
        assert!(rig.read(guarded)[room.0..].iter().all(|&byte| byte == GUARD));
    }
}

/// A stream that begins at a random index lies far outside any mapping, where a read would fault.
#[test]
fn damaged_packed_bytes_are_unpacked_within_bounds() {
    let (rig, len) = (cuda(), (65 << 10) + 128);
    let chunk = generate(Contents::Int8, len);
    let (whole, noise) = (pack(Code::HUFFMAN, &chunk), generate(Contents::Noise, len));
    let least = Code::HUFFMAN.packed_len(Bytes(len), 0).unwrap().0 / 4;
    let wrong_table = [&noise[..128], &whole[128..]].concat();
    for packed in [&whole[..least], &wrong_table, &noise, &vec![0; least], &vec![!0; least]] {
        codec::unpack(Code::HUFFMAN, packed, &mut chunk.clone());
        let guarded = upload(&rig, &vec![0xA5_u8; 2 * len]);
        let task = task(Code::HUFFMAN, Span::new(guarded.start, Bytes(len)), upload(&rig, packed));
        rig.run(Stream::default(), Work::Unpack(&[task]));
        assert!(rig.read(guarded)[len..].iter().all(|&byte| byte == 0xA5));
    }
}
