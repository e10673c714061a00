//! A Huffman code for 8-bit data, such as fp8 and int8 weights.
//!
//! Vector `v` of a chunk, which is 16 bytes long, belongs to strand `v % 512`. A strand's codes
//! fill 32-bit words from the highest bit down. The 32 strands of a warp share one *stream*, which
//! has their words in the order in which they are needed, so that a GPU reads it in whole lines even
//! from host memory. Each strand holds three words. It decodes two bytes at a time, and takes another
//! word when it has used up its first. The packed form has three parts:
//!
//! 1. for each byte value, its [`Codeword`];
//! 2. for each warp, the index of its stream's first word;
//! 3. the streams.

use std::array;
use std::cmp::Reverse;

use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut};
use multiversion::multiversion;

use super::STRANDS;

/// The most bits in a code. Every byte value has a code, even if the sample lacks it.
const LONGEST: u32 = 12;
/// A code of `n` bits begins `PREFIXES >> n` of the strings of [`LONGEST`] bits.
const PREFIXES: u32 = 1 << LONGEST;
const WARP: usize = 32;
const WARPS: usize = STRANDS / WARP;
/// The words that a strand holds. The third keeps the wait for a new word off a GPU's critical path.
const HELD: usize = 3;
const CODEWORDS_LEN: usize = size_of::<[Codeword; 256]>() / 4;

/// The bytes that a packed chunk has besides the words that its strands fill.
pub(super) const FIXED_LEN: usize = 4 * (CODEWORDS_LEN + WARPS + HELD * STRANDS);

type Vector = [u8; 16];

/// A code in the highest bits, and its length in the lowest four.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
struct Codeword(u16);

impl Codeword {
    fn len(self) -> u32 {
        u32::from(self.0 & 15)
    }

    fn first_prefix(self) -> u32 {
        u32::from(self.0 >> 4)
    }
}

/// How often each value occurs at the even and at the odd addresses of a sample.
pub(super) struct Sample([[u32; 256]; 2]);

impl Sample {
    /// The vectors are staggered, or they could all lie in the same columns of a matrix.
    pub fn of(chunk: &[u32]) -> Self {
        let vectors: &[Vector] = cast_slice(chunk);
        let (count, mut counts) = (vectors.len().min(STRANDS), [[0; 256]; 2]);
        for n in 0..count {
            let vector = vectors[n * vectors.len() / count + n % (vectors.len() / count)];
            (0..).zip(vector).for_each(|(at, byte)| counts[at % 2][usize::from(byte)] += 1);
        }
        Self(counts)
    }

    fn counts(&self) -> [u32; 256] {
        array::from_fn(|byte| self.0[0][byte] + self.0[1][byte])
    }

    fn len(&self) -> u32 {
        self.counts().iter().sum()
    }

    /// The bits that the sample takes, if it is 8-bit data. In wider elements the even bytes are
    /// distributed unlike the odd, and in noise all values are about as common.
    pub fn bits(&self) -> Option<u32> {
        let (len, counts, [even, odd]) = (self.len(), self.counts(), &self.0);
        let contrast: u32 = even.iter().zip(odd).map(|(even, &odd)| even.abs_diff(odd)).sum();
        let skew: u32 = counts.iter().map(|count| count.abs_diff(len / 256)).sum();
        (contrast < len / 3 && skew > len / 4)
            .then(|| counts.iter().zip(self.lengths()).map(|(count, bits)| count * bits).sum())
    }

    /// Starts from Shannon's lengths, which leave some prefixes unused, and spends those on
    /// shortening the codes that save the most for each. Unlike Huffman's tree, that is parallel.
    fn lengths(&self) -> [u32; 256] {
        let (len, counts) = (self.len(), self.counts());
        // A sixteenth of the prefixes is set aside for values that are too rare to earn one.
        let shannon = |count: u32| (1..LONGEST).find(|bits| (count << bits) * 15 >= len * 16);
        let mut lengths = counts.map(|count| shannon(count).unwrap_or(LONGEST));
        for _ in 0..3 {
            let unused = PREFIXES - lengths.iter().map(|bits| PREFIXES >> bits).sum::<u32>();
            let can_shorten =
                |&byte: &usize| lengths[byte] > 1 && PREFIXES >> lengths[byte] <= unused;
            let mut queue: Vec<_> = (0..256).filter(can_shorten).collect();
            queue.sort_by_key(|&byte| Reverse((counts[byte] << lengths[byte], byte)));
            let mut spent = 0;
            for byte in queue {
                spent += PREFIXES >> lengths[byte];
                lengths[byte] -= u32::from(spent <= unused);
            }
        }
        lengths
    }
}

/// Shorter codes come first, and higher values first among those of one length.
fn codewords(lengths: &[u32; 256]) -> [Codeword; 256] {
    let mut order: [usize; 256] = array::from_fn(|byte| byte);
    order.sort_by_key(|&byte| (lengths[byte], Reverse(byte)));
    let (mut codewords, mut next) = ([Codeword(0); 256], 0);
    for byte in order {
        codewords[byte] = Codeword((next << 4 | lengths[byte]) as u16);
        next += PREFIXES >> lengths[byte];
    }
    codewords
}

/// How many words the strands of each warp fill to the last bit.
fn full_words(chunk: &[u32], lengths: &[u32; 256]) -> [u32; WARPS] {
    let mut bits = [0; STRANDS];
    for vectors in cast_slice::<_, Vector>(chunk).chunks(STRANDS) {
        for (bits, vector) in bits.iter_mut().zip(vectors) {
            *bits += vector.iter().map(|&byte| lengths[usize::from(byte)]).sum::<u32>();
        }
    }
    array::from_fn(|warp| bits[warp * WARP..][..WARP].iter().map(|bits| bits / 32).sum())
}

/// The bytes that `chunk` takes beyond [`FIXED_LEN`].
pub(super) fn variable_len(chunk: &[u32]) -> u32 {
    4 * full_words(chunk, &Sample::of(chunk).lengths()).iter().sum::<u32>()
}

pub(super) fn pack(chunk: &[u32], packed: &mut [u32]) {
    let lengths = Sample::of(chunk).lengths();
    let (codewords, mut cursor) = (codewords(&lengths), 0);
    let (header, streams) = packed.split_at_mut(CODEWORDS_LEN + WARPS);
    header[..CODEWORDS_LEN].copy_from_slice(cast_slice(&codewords));
    let (starts, words) = (&mut header[CODEWORDS_LEN..], full_words(chunk, &lengths));
    for (warp, start) in starts.iter_mut().enumerate() {
        *start = cursor as u32;
        let rows = cast_slice(chunk).chunks(WARP).skip(warp).step_by(WARPS);
        pack_warp(rows, &codewords, streams, cursor);
        cursor += HELD * WARP + words[warp] as usize;
    }
}

/// Each word goes to the slot that the decoder's strand took three words earlier.
fn pack_warp<'a>(
    rows: impl Iterator<Item = &'a [Vector]>,
    codewords: &[Codeword; 256],
    streams: &mut [u32],
    start: usize,
) {
    // A stray writer may have changed the chunk since it was measured.
    let mut put = |slot: usize, word: u64| {
        if let Some(slot) = streams.get_mut(slot) {
            *slot = word as u32;
        }
    };
    let codes = codewords.map(|code| (u64::from(code.0 >> (16 - code.len())), code.len()));
    let mut slots: [[_; HELD]; WARP] =
        array::from_fn(|lane| array::from_fn(|held| start + held * WARP + lane));
    let (mut pending, mut bits, mut cursor) = ([0_u64; WARP], [0; WARP], start + HELD * WARP);
    for row in rows {
        for pair in 0..8 {
            let mut full = 0;
            for (lane, vector) in row.iter().enumerate().take(WARP) {
                for byte in vector.as_chunks::<2>().0[pair] {
                    let (code, len) = codes[usize::from(byte)];
                    (pending[lane], bits[lane]) = (pending[lane] << len | code, bits[lane] + len);
                }
                full |= (bits[lane] / 32) << lane;
            }
            for lane in lanes_in(full) {
                bits[lane] -= 32;
                put(slots[lane][0], pending[lane] >> bits[lane]);
                (slots[lane], cursor) = ([slots[lane][1], slots[lane][2], cursor], cursor + 1);
            }
        }
    }
    for (lane, slots) in slots.into_iter().enumerate() {
        let words = [pending[lane] << (32 - bits[lane]), 0, 0];
        slots.into_iter().zip(words).for_each(|(slot, word)| put(slot, word));
    }
}

fn lanes_in(mut mask: u32) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lane = (mask != 0).then(|| mask.trailing_zeros() as usize);
        mask &= mask.wrapping_sub(1);
        lane
    })
}

/// The decoder's state for one warp.
struct Warp {
    held: [[u32; WARP]; HELD],
    /// How many bits of its first word each strand has used.
    used: [u32; WARP],
    cursor: usize,
}

/// Damaged bytes give wrong bytes, but never a panic.
#[multiversion(targets("x86_64+avx2+bmi1+bmi2"))]
pub(super) fn unpack(packed: &[u32], chunk: &mut [u32]) {
    let (header, streams) = packed.split_at(CODEWORDS_LEN + WARPS);
    let (codewords, starts) = header.split_at(CODEWORDS_LEN);
    // For each prefix, the byte whose code begins it, above that code's length.
    let mut table = [0_u16; PREFIXES as usize];
    for (byte, codeword) in (0..).zip(cast_slice::<_, Codeword>(codewords)) {
        let prefixes = table[codeword.first_prefix() as usize..].iter_mut();
        let entry = byte << 8 | codeword.len() as u16;
        prefixes.take((PREFIXES >> codeword.len()) as usize).for_each(|prefix| *prefix = entry);
    }
    let look_up = |window: u32| u32::from(table[(window >> (32 - LONGEST)) as usize]);
    let word = |index: usize| streams.get(index).copied().unwrap_or(0);
    let mut warps: [_; WARPS] = array::from_fn(|warp| {
        let start = starts[warp] as usize;
        let held = array::from_fn(|held| array::from_fn(|lane| word(start + held * WARP + lane)));
        Warp { held, used: [0; WARP], cursor: start + HELD * WARP }
    });

    for (number, row) in cast_slice_mut::<_, [u16; 8]>(chunk).chunks_mut(WARP).enumerate() {
        let Warp { held: [first, second, third], used, cursor } = &mut warps[number % WARPS];
        let mut pairs = [[0; WARP]; 8];
        for pair in &mut pairs {
            // The look-ups have a loop of their own, so that the others become vector instructions.
            let (mut entries, mut spent) = ([0; WARP], 0);
            for lane in 0..WARP {
                entries[lane] = first[lane] << used[lane] | second[lane] >> 1 >> (31 - used[lane]);
            }
            for window in &mut entries {
                let entry = look_up(*window);
                *window = entry | look_up(window.wrapping_shl(entry)) << 16;
            }
            for (lane, entries) in entries.into_iter().enumerate() {
                pair[lane] = (entries >> 8 & 0xFF | entries >> 16 & 0xFF00) as u16;
                let bits = used[lane] + (entries & 15) + (entries >> 16 & 15);
                // An `if` would become a branch that cannot be predicted.
                let moves = (bits / 32).wrapping_neg();
                first[lane] ^= (first[lane] ^ second[lane]) & moves;
                second[lane] ^= (second[lane] ^ third[lane]) & moves;
                (used[lane], spent) = (bits % 32, spent | (bits / 32) << lane);
            }
            for lane in lanes_in(spent & u32::MAX >> (WARP - row.len())) {
                (third[lane], *cursor) = (word(*cursor), *cursor + 1);
            }
        }
        for (lane, vector) in row.iter_mut().enumerate().take(WARP) {
            *vector = array::from_fn(|pair| pairs[pair][lane]);
        }
    }
}
