//! The choice between the lossless codes, and the calls that reach each.

use bytemuck::{Pod, Zeroable};

use super::exponent::{self, Format};
use super::huffman::{self, Sample};
use crate::base::units::Bytes;

/// A guess at a chunk's element type, and the window for its exponents.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Code {
    /// 1 for bfloat16, 2 for float16, 3 for float32, 4 for bytes.
    pub format: u32,
    /// The lowest exponent in the window.
    pub base: u32,
}

impl Code {
    /// The chunk is not packed.
    pub const NONE: Self = Self { format: 0, base: 0 };
    /// Each byte has a Huffman code, and the packed chunk has the table.
    pub const HUFFMAN: Self = Self { format: 4, base: 0 };

    /// The code that packs an evenly spread sample of `chunk` into the fewest bits.
    pub(crate) fn choose(chunk: &[u32]) -> Self {
        let (least, code) = exponent::choose(chunk);
        // The samples are as long as each other, and the fixed part is scaled to that length.
        let vectors = chunk.len() / 4;
        let fixed = (8 * huffman::FIXED_LEN * vectors.min(super::STRANDS) / vectors) as u32;
        match Sample::of(chunk).bits() {
            Some(bits) if bits + fixed < least => Self::HUFFMAN,
            _ => code,
        }
    }

    /// The part of `chunk`'s packed size that depends on its contents, in bytes.
    pub fn variable_len(self, chunk: &[u32]) -> u32 {
        match self {
            Self::HUFFMAN => huffman::variable_len(chunk),
            _ => exponent::escapes(self, chunk),
        }
    }

    /// The size of a packed chunk of `len` bytes, or `None` for a code that packs nothing.
    pub fn packed_len(self, len: Bytes, variable_len: u32) -> Option<Bytes> {
        let fixed_len = match self {
            Self::HUFFMAN => huffman::FIXED_LEN,
            _ => Format::of(self)?.fixed_len(len),
        };
        Some(Bytes(fixed_len + variable_len as usize).round_up(Bytes(128)))
    }
}

/// Packs `chunk` into `packed`, which is [`Code::packed_len`] long.
pub fn pack(code: Code, chunk: &[u32], packed: &mut [u32]) {
    match code {
        Code::HUFFMAN => huffman::pack(chunk, packed),
        _ => exponent::pack(code, chunk, packed),
    }
}

/// The inverse of [`pack`].
pub fn unpack(code: Code, packed: &[u32], chunk: &mut [u32]) {
    match code {
        Code::HUFFMAN => huffman::unpack(packed, chunk),
        _ => exponent::unpack(code, packed, chunk),
    }
}
