//! A lossless code for floating-point data: three bits stand for the exponent.
//!
//! Most exponents in a chunk of weights fall in a window of seven values. An element keeps its
//! sign and mantissa, and its exponent becomes an offset into the window, or 7 to say that it
//! stands among the escapes. Any bit pattern survives, whatever the data really is.
//!
//! A *unit* is 32 elements, so its fields fill a whole number of words. Unit `u` belongs to
//! *strand* `u % 512`: one GPU thread. The packed form has three parts:
//!
//! 1. word 0 of every unit, then word 1 of every unit, and so on;
//! 2. for each strand, the index of its first escape;
//! 3. the escapes, a byte each, strand by strand.

use multiversion::multiversion;

use super::{Code, Pattern, STRANDS};
use crate::base::units::Bytes;

const UNIT: usize = 32;
const ESCAPE: u32 = 7;

#[derive(Clone, Copy)]
pub(super) struct Format {
    width: u32,
    exponent: u32,
}

/// bfloat16, float16 and float32.
const FORMATS: [Format; 3] = [
    Format { width: 16, exponent: 8 },
    Format { width: 16, exponent: 5 },
    Format { width: 32, exponent: 8 },
];

impl Format {
    pub fn of(code: Code) -> Option<Self> {
        FORMATS.get(code.format.checked_sub(1)? as usize).copied()
    }

    /// The bytes that a packed chunk of `len` bytes has besides its escapes.
    pub fn fixed_len(self, len: Bytes) -> usize {
        let units = len.0 / 4 / self.unit_words();
        4 * (units * self.field() as usize + units.min(STRANDS))
    }

    fn mantissa(self) -> u32 {
        self.width - 1 - self.exponent
    }

    /// The bits in a packed element, and so the words in a packed unit.
    fn field(self) -> u32 {
        self.width - self.exponent + 3
    }

    fn unit_words(self) -> usize {
        UNIT * self.width as usize / 32
    }

    fn elements(self, words: &[u32]) -> impl Iterator<Item = u32> {
        let split = move |word| (0..32 / self.width).map(move |n| word >> (n * self.width));
        words.iter().flat_map(split).map(move |bits| low(bits, self.width))
    }

    fn exponent_of(self, element: u32) -> u32 {
        low(element >> self.mantissa(), self.exponent)
    }
}

fn low(value: u32, bits: u32) -> u32 {
    value & (u32::MAX >> (32 - bits))
}

fn offset(code: Code, exponent: u32) -> u32 {
    exponent.wrapping_sub(code.base).min(ESCAPE)
}

/// The fewest bits that an evenly spread sample of `chunk` takes, and the code that gives them.
pub(super) fn choose(chunk: &[u32]) -> (u32, Code) {
    let vectors: &[Pattern] = bytemuck::cast_slice(chunk);
    let count = vectors.len().min(STRANDS);
    let sample: Vec<_> = (0..count).flat_map(|n| vectors[n * vectors.len() / count]).collect();
    let mut best = (32 * sample.len() as u32, Code::NONE);
    for (number, format) in (1..).zip(FORMATS) {
        let mut histogram = [0; 256];
        format.elements(&sample).for_each(|e| histogram[format.exponent_of(e) as usize] += 1);
        let elements: u32 = histogram.iter().sum();
        for (base, window) in (0..).zip(histogram.windows(ESCAPE as usize)) {
            let escapes = elements - window.iter().sum::<u32>();
            let bits = elements * format.field() + 8 * escapes;
            if bits < best.0 {
                best = (bits, Code { format: number, base });
            }
        }
    }
    best
}

/// How many of `chunk`'s exponents fall outside the window.
pub(super) fn escapes(code: Code, chunk: &[u32]) -> u32 {
    Format::of(code).map_or(0, |format| {
        let offsets = format.elements(chunk).map(|e| offset(code, format.exponent_of(e)));
        offsets.filter(|&offset| offset == ESCAPE).count() as u32
    })
}

pub(super) fn pack(code: Code, chunk: &[u32], packed: &mut [u32]) {
    let Some(format) = Format::of(code) else { return };
    let units = chunk.len() / format.unit_words();
    let (fields, rest) = packed.split_at_mut(units * format.field() as usize);
    let (starts, escapes) = rest.split_at_mut(units.min(STRANDS));
    let mut strands = vec![Vec::new(); starts.len()];
    for (unit, words) in chunk.chunks_exact(format.unit_words()).enumerate() {
        let (mut pending, mut bits, mut next) = (0_u64, 0, unit);
        for element in format.elements(words) {
            let exponent = format.exponent_of(element);
            let offset = offset(code, exponent);
            if offset == ESCAPE {
                strands[unit % STRANDS].push(exponent as u8);
            }
            let sign = element >> (format.width - 1);
            let field = (sign << 3 | offset) << format.mantissa() | low(element, format.mantissa());
            pending |= u64::from(field) << bits;
            bits += format.field();
            if bits >= 32 {
                fields[next] = pending as u32;
                (pending, bits, next) = (pending >> 32, bits - 32, next + units);
            }
        }
    }
    let mut total = 0;
    for (start, strand) in starts.iter_mut().zip(&strands) {
        *start = total;
        total += strand.len() as u32;
    }
    let slots: &mut [u8] = bytemuck::cast_slice_mut(escapes);
    slots.iter_mut().zip(strands.iter().flatten()).for_each(|(slot, escape)| *slot = *escape);
}

pub(super) fn unpack(code: Code, packed: &[u32], chunk: &mut [u32]) {
    match code.format {
        1 => unpack_as::<0>(code.base, packed, chunk),
        2 => unpack_as::<1>(code.base, packed, chunk),
        3 => unpack_as::<2>(code.base, packed, chunk),
        _ => {}
    }
}

/// How many neighbouring units are unpacked together. Their words share cache lines, and the same
/// shifts apply to all of them, so the loops over a tile become vector instructions.
const TILE: usize = 16;

type Row = [u32; TILE];

#[multiversion(targets("x86_64+avx2"))]
fn unpack_as<const FORMAT: usize>(base: u32, packed: &[u32], chunk: &mut [u32]) {
    let format = const { FORMATS[FORMAT] };
    let (unit_words, per_word) = (format.unit_words(), 32 / format.width as usize);
    let units = chunk.len() / unit_words;
    let (fields, rest) = packed.split_at(units * format.field() as usize);
    let (starts, escapes) = rest.split_at(units.min(STRANDS));
    let (escapes, mut cursors): (&[u8], _) = (bytemuck::cast_slice(escapes), starts.to_vec());
    let (mut rows, mut words) = ([[0; TILE]; UNIT], [[0; TILE]; UNIT]);

    for (first, tile) in (0..).step_by(TILE).zip(chunk.chunks_mut(TILE * unit_words)) {
        let count = tile.len() / unit_words;
        for (row, column) in rows.iter_mut().zip(fields.chunks_exact(units)) {
            match column[first..].first_chunk() {
                Some(whole) => *row = *whole,
                None => row[..count].copy_from_slice(&column[first..]),
            }
        }
        let masks = unpack_tile(format, base, &rows, &mut words);
        for (lane, unit) in tile.chunks_exact_mut(unit_words).enumerate() {
            unit.iter_mut().zip(&words).for_each(|(word, row)| *word = row[lane]);
            let (mut pending, cursor) = (masks[lane], &mut cursors[(first + lane) % STRANDS]);
            while pending != 0 {
                let index = pending.trailing_zeros() as usize;
                let exponent = escapes.get(*cursor as usize).map_or(0, |&byte| u32::from(byte));
                let shift = (index % per_word) as u32 * format.width + format.mantissa();
                unit[index / per_word] |= exponent << shift;
                (pending, *cursor) = (pending & (pending - 1), *cursor + 1);
            }
        }
    }
}

/// Turns the packed `rows` of a tile into its `words`, with a zero for each exponent that is an
/// escape. Returns, for each unit, a bit for each of those elements.
#[expect(clippy::inline_always, reason = "the format must be a constant in the loops")]
#[inline(always)]
fn unpack_tile(format: Format, base: u32, rows: &[Row; UNIT], words: &mut [Row; UNIT]) -> Row {
    let (field_bits, mantissa, per_word) = (format.field(), format.mantissa(), 32 / format.width);
    let mut escaped = [0; TILE];
    for (number, word) in (0..).zip(&mut words[..format.unit_words()]) {
        *word = [0; TILE];
        for part in 0..per_word {
            let index = number * per_word + part;
            let (row, shift) = ((index * field_bits / 32) as usize, index * field_bits % 32);
            for lane in 0..TILE {
                let field = rows[row][lane] >> shift | rows[row + 1][lane] << 1 << (31 - shift);
                let offset = low(field >> mantissa, 3);
                let is_escape = u32::from(offset == ESCAPE).wrapping_neg();
                let sign = low(field >> (field_bits - 1), 1);
                let exponent = base.wrapping_add(offset) & !is_escape;
                let element =
                    (sign << format.exponent | exponent) << mantissa | low(field, mantissa);
                word[lane] |= element << (part * format.width);
                escaped[lane] |= is_escape & 1 << index;
            }
        }
    }
    escaped
}
