//! A keyed hash that tells whether a chunk has changed.
//!
//! This is NH from UMAC (Black, Halevi, Krawczyk, Krovetz and Rogaway, 1999) on 32-bit words, run
//! four times with the key shifted by two words each time. For two different chunks of one length,
//! chosen without knowledge of the key, the digests are equal with probability at most 2^-128.

use std::sync::OnceLock;

use super::CHUNK;
use crate::base::error::Result;
use crate::base::system::random;

/// A chunk's fingerprint.
pub type Digest = [u64; 4];

/// One word for each of a chunk's, and room for the shifts.
const KEY_WORDS: usize = CHUNK.0 / 4 + 8;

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

pub(super) fn digest(chunk: &[u32], key: &[u32]) -> Digest {
    let words: &[[u32; 2]] = bytemuck::cast_slice(chunk);
    let key: &[[u32; 2]] = bytemuck::cast_slice(key);
    std::array::from_fn(|pass| {
        let products = words.iter().zip(&key[pass..]).map(|(word, key)| {
            u64::from(word[0].wrapping_add(key[0])) * u64::from(word[1].wrapping_add(key[1]))
        });
        products.fold(0, u64::wrapping_add)
    })
}
