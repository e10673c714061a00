//! Seeded bytes that take each of the codec's paths.

use fastrand::Rng;

/// Weights repeat after this many. It is a prime, so that no misplaced page or chunk looks right.
const PERIOD: usize = 100_003;

#[derive(Clone, Copy, Debug)]
pub enum Contents {
    Noise,
    Bf16,
    Fp16,
    Fp32,
    Constant,
    Fp8,
    Int8,
}

impl Contents {
    /// `Int8` takes the same path as `Fp8`.
    pub const ALL: [Self; 6] =
        [Self::Noise, Self::Bf16, Self::Fp16, Self::Fp32, Self::Constant, Self::Fp8];

    pub fn generate(self, len: usize, seed: u64) -> Vec<u8> {
        let mut rng = Rng::with_seed(seed);
        let mut bytes = vec![0; len.next_multiple_of(4)];
        match self {
            Self::Noise => rng.fill(&mut bytes),
            Self::Constant => bytes.fill(rng.u8(..)),
            Self::Fp32 => fill(&mut bytes, || weight(&mut rng).to_le_bytes()),
            Self::Bf16 => fill(&mut bytes, || ((weight(&mut rng) >> 16) as u16).to_le_bytes()),
            Self::Fp16 => fill(&mut bytes, || half(weight(&mut rng)).to_le_bytes()),
            Self::Fp8 => fill(&mut bytes, || [e4m3(weight(&mut rng))]),
            Self::Int8 => fill(&mut bytes, || [int8(weight(&mut rng))]),
        }
        bytes.truncate(len);
        bytes
    }
}

fn fill<const N: usize>(bytes: &mut [u8], mut next: impl FnMut() -> [u8; N]) {
    let (first, rest) = bytes.split_at_mut(bytes.len().min(PERIOD * N));
    first.chunks_exact_mut(N).for_each(|element| element.copy_from_slice(&next()));
    rest.chunks_mut(PERIOD * N).for_each(|part| part.copy_from_slice(&first[..part.len()]));
}

/// The bits of a float that is roughly N(0, 0.02).
fn weight(rng: &mut Rng) -> u32 {
    let uniforms = bytemuck::cast::<u64, [i16; 4]>(rng.u64(..));
    (uniforms.into_iter().map(f32::from).sum::<f32>() * 5.3e-7).to_bits()
}

fn e4m3(bits: u32) -> u8 {
    let exponent = (bits >> 23 & 0xFF).saturating_sub(108);
    (bits >> 31 << 7 | exponent << 3 | bits >> 20 & 7) as u8
}

fn int8(bits: u32) -> u8 {
    ((f32::from_bits(bits) * 1500.0).round() as i8).cast_unsigned()
}

fn half(bits: u32) -> u16 {
    let exponent = (bits >> 23 & 0xFF).saturating_sub(112);
    (bits >> 31 << 15 | exponent << 10 | bits >> 13 & 0x3FF) as u16
}
