//! A keyed hash that tells whether a chunk has changed.
//!
//! This is NH from UMAC (Black, Halevi, Krawczyk, Krovetz and Rogaway, 1999) on 32-bit words, run
//! four times with the key shifted by two words each time. For two different chunks of one length,
//! chosen without knowledge of the key, the digests are equal with probability at most 2^-128.

use std::sync::OnceLock;

use multiversion::multiversion;

use super::CHUNK;
use crate::base::error::Result;
use crate::base::system::random;

/// A chunk's fingerprint.
pub type Digest = [u64; 4];

/// One word for each of a chunk's, and room for the shifts.
const KEY_WORDS: usize = CHUNK.0 / 4 + 8;

const TILE_WORDS: usize = 2048;

/// This process's random key.
pub fn key() -> Result<&'static [u32]> {
    static KEY: OnceLock<Vec<u32>> = OnceLock::new();
    if let Some(key) = KEY.get() {
        return Ok(key);
    }
    let mut key = vec![0; KEY_WORDS];
    random::fill(bytemuck::cast_slice_mut(&mut key))?;
    Ok(KEY.get_or_init(|| key))
}

/// The fingerprint of `chunk`.
#[multiversion(targets("x86_64+avx2"))]
pub fn digest(chunk: &[u32], key: &[u32]) -> Digest {
    let mut digest = Digest::default();
    // All four passes over a tile find it in the cache.
    for (tile, start) in chunk.chunks(TILE_WORDS).zip((0..).step_by(TILE_WORDS)) {
        for (sum, shift) in digest.iter_mut().zip([0, 2, 4, 6]) {
            let pairs = tile.as_chunks().0.iter().zip(key[start + shift..].as_chunks().0);
            for (&word, &key) in pairs {
                *sum = sum.wrapping_add(product(word, key));
            }
        }
    }
    digest
}

/// Working on both words as one 64-bit lane lets the loop become vector instructions.
#[expect(clippy::inline_always, reason = "it must be compiled for the caller's instruction set")]
#[inline(always)]
fn product(word: [u32; 2], key: [u32; 2]) -> u64 {
    let [word, key] = [word, key].map(bytemuck::cast::<_, u64>);
    let half = |lane: u64| lane & u64::from(u32::MAX);
    half(word.wrapping_add(key)) * half((word >> 32) + (key >> 32))
}
