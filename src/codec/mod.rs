//! How a chunk of memory is recognised and stored.
//!
//! `kernels.cu` does this work on a GPU. The Rust here does the same on the CPU, and is the
//! reference that the kernels are tested against. The `repr(C)` types are shared by both.
#![deny(unsafe_code)]

mod code;
mod exponent;
mod fingerprint;
mod huffman;
pub(crate) mod rows;

use bytemuck::{Pod, Zeroable};

pub use self::code::{Code, pack, unpack};
pub use self::fingerprint::{Digest, digest, key};
pub use self::rows::{Picks, RowLoad, Selection};
use crate::base::units::Bytes;

/// The most that is fingerprinted, packed and stored as one piece.
pub const CHUNK: Bytes = Bytes::mib(2);

/// The most [`Task`]s that one kernel launch takes.
pub const MAX_TASKS: usize = 64;

/// A chunk is dealt out to this many strands, and one GPU thread packs or unpacks each.
const STRANDS: usize = 512;

/// Sixteen bytes that a chunk repeats.
pub type Pattern = [u32; 4];

/// The form in which a chunk is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Encoding {
    Raw,
    Repeat(Pattern),
    Packed { code: Code, len: Bytes },
}

impl Encoding {
    pub fn stored_len(self, chunk: Bytes) -> Bytes {
        match self {
            Self::Raw => chunk,
            Self::Repeat(_) => Bytes::ZERO,
            Self::Packed { len, .. } => len,
        }
    }

    pub fn decode(self, stored: &[u32], chunk: &mut [u32]) {
        match self {
            Self::Raw => chunk.copy_from_slice(&stored[..chunk.len()]),
            Self::Repeat(pattern) => bytemuck::cast_slice_mut(chunk).fill(pattern),
            Self::Packed { code, .. } => unpack(code, stored, chunk),
        }
    }
}

/// A chunk to survey, and what to find out about it.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Chunk {
    /// The chunk's address.
    pub start: u64,
    /// The chunk's length in bytes, a multiple of 128.
    pub len: u32,
    /// Non-zero to ask for [`ChunkSummary::digest`].
    pub fingerprint: u16,
    /// Non-zero to ask for [`ChunkSummary::code`].
    pub pack: u16,
}

/// What one pass over a chunk found.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct ChunkSummary {
    /// The chunk's fingerprint.
    pub digest: Digest,
    /// The chunk's first bytes.
    pub pattern: Pattern,
    /// Non-zero if some part of the chunk differs from `pattern`.
    pub varies: u32,
    /// The code that suits a sample of the chunk best.
    pub code: Code,
    /// The chunk's [`Code::variable_len`].
    pub variable_len: u32,
}

impl ChunkSummary {
    /// Answers `asked` about `chunk`.
    pub fn of(chunk: &[u32], asked: Chunk, key: &[u32]) -> Self {
        let vectors: &[Pattern] = bytemuck::cast_slice(chunk);
        let mut summary = Self {
            pattern: vectors[0],
            varies: vectors.iter().any(|vector| *vector != vectors[0]).into(),
            ..Self::zeroed()
        };
        if asked.fingerprint != 0 {
            summary.digest = digest(chunk, key);
        }
        if asked.pack != 0 {
            summary.code = Code::choose(chunk);
            summary.variable_len = summary.code.variable_len(chunk);
        }
        summary
    }

    /// The smallest way to store the chunk, which is `len` bytes long.
    pub(crate) fn encoding(&self, len: Bytes) -> Encoding {
        if self.varies == 0 {
            return Encoding::Repeat(self.pattern);
        }
        match self.code.packed_len(len, self.variable_len) {
            Some(packed) if packed < len - len / 32 => {
                Encoding::Packed { code: self.code, len: packed }
            }
            _ => Encoding::Raw,
        }
    }
}

/// One chunk to pack or unpack. Unpacking with [`Code::NONE`] fills the chunk with `pattern`.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
#[expect(missing_docs, reason = "two buffers and an encoding")]
pub struct Task {
    pub chunk: u64,
    pub packed: u64,
    pub len: u32,
    pub packed_len: u32,
    pub code: Code,
    pub pattern: Pattern,
}
