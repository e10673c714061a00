//! Choosing where each weight lives, so that a step is as short as the budget allows.
//!
//! A byte costs about twenty times as much to bring over the link as to unpack. So memory goes first
//! to keeping weights on the device in their smallest form, and only then to keeping them unpacked.
#![deny(unsafe_code)]

use crate::base::units::{Address, Bytes, PAGE, Span};
use crate::codec::CHUNK;

const LINK_COST: u128 = 20;

/// With this much staging the link never waits for a kernel.
const AMPLE_STAGING: Bytes = Bytes::mib(112);

/// How many typical weights the ring holds. With two, one is loaded while the other is in use, and a
/// layer's two fused tensors of experts fit together. A large model can spare more, so that several
/// are unpacked at once.
const RING_DEPTH: (usize, usize) = (2, 4);

/// How many of the largest sizes are tried as the largest that passes through the ring.
const SIZES_TRIED: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Tier {
    /// On the device, as it is.
    Resident,
    /// On the device as it is stored, and unpacked into the ring before each use.
    Packed,
    /// In the image only, and brought into the ring before each use.
    Streamed,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Weight {
    /// The address that the image lists the weight under.
    pub home: Address,
    pub plain: Bytes,
    pub stored: Bytes,
    /// How often the weight has been used.
    pub uses: u64,
}

impl Weight {
    pub fn span(self) -> Span {
        Span::new(self.home, self.plain)
    }

    /// The memory that the weight keeps for itself in `tier`.
    pub fn len_in(self, tier: Tier) -> Bytes {
        match tier {
            Tier::Resident => self.plain,
            Tier::Packed => self.stored.round_up(crate::transfer::Image::alignment()),
            Tier::Streamed => Bytes::ZERO,
        }
    }

    fn smallest_on_device(self) -> Tier {
        if self.len_in(Tier::Packed) < self.plain - self.plain / 32 {
            Tier::Packed
        } else {
            Tier::Resident
        }
    }
}

/// What a split must fit in.
#[derive(Clone, Copy)]
pub(super) struct Room {
    pub len: Bytes,
    /// The most that one op has used at once, which is at least the largest weight.
    pub at_once: Bytes,
    pub needs_staging: bool,
}

impl Room {
    /// The least `len` for which there is a split.
    pub fn least(self) -> Bytes {
        (self.at_once + self.least_staging()).round_up(PAGE)
    }

    fn least_staging(self) -> Bytes {
        if self.needs_staging { CHUNK } else { Bytes::ZERO }
    }
}

#[derive(Debug)]
pub(super) struct Split {
    /// For each weight.
    pub tiers: Vec<Tier>,
    pub ring: Bytes,
    pub staging: Bytes,
    /// All the memory that the split takes, in whole pages.
    pub len: Bytes,
}

impl Split {
    /// `weights` are in the order of their use, and `room` is at least [`Room::least`]. The ring holds
    /// at least `least_ring`, if anything passes through it.
    pub fn choose(weights: &[Weight], room: Room, least_ring: Bytes) -> Self {
        let (len, total) =
            (room.len.round_down(PAGE), weights.iter().map(|weight| weight.plain).sum());
        let spare =
            if total + room.least_staging() <= len { len - total } else { len - room.at_once };
        let staging = if room.needs_staging {
            (len.min(total) / 32).min(spare).round_down(PAGE).clamp(CHUNK, AMPLE_STAGING)
        } else {
            Bytes::ZERO
        };
        if total + staging <= len {
            let tiers = vec![Tier::Resident; weights.len()];
            return Self {
                tiers,
                ring: Bytes::ZERO,
                staging,
                len: (total + staging).round_up(PAGE),
            };
        }
        // Keeping the largest weights resident lets the ring be smaller.
        let mut sizes: Vec<_> = weights.iter().map(|weight| weight.plain).collect();
        sizes.sort_unstable_by(|a, b| b.cmp(a));
        let typical = median_by_bytes(&sizes, total);
        let deep = (total / 8).clamp(typical * RING_DEPTH.0, typical * RING_DEPTH.1);
        // Two ops of many weights fit, although the ring wastes up to a weight where it wraps around.
        let deep = deep.max(least_ring * 2 + typical);
        sizes.dedup();
        let with_largest = |&largest: &Bytes| {
            let tier = |weight: &Weight| {
                if weight.plain > largest { Tier::Resident } else { Tier::Streamed }
            };
            let mut tiers: Vec<_> = weights.iter().map(tier).collect();
            let (kept, least) = (taken(weights, &tiers), largest.max(least_ring));
            let free = (kept + least + staging <= len).then(|| len - staging - kept)?;
            let left = free - deep.clamp(least, free);
            let left =
                promote(weights, &mut tiers, Tier::Streamed, Weight::smallest_on_device, left);
            promote(weights, &mut tiers, Tier::Packed, |_| Tier::Resident, left);
            let ring = len - staging - taken(weights, &tiers);
            Some(Self { tiers, ring, staging, len })
        };
        let splits = sizes.iter().take(SIZES_TRIED).filter_map(with_largest);
        splits.min_by_key(|split| split.cost(weights)).expect("the room holds the largest weight")
    }

    /// The lengths of the staging, of what each weight keeps for itself, and of the ring, in their order.
    pub fn parts(&self, weights: &[Weight]) -> impl Iterator<Item = Bytes> {
        let kept = weights.iter().zip(&self.tiers).map(|(weight, &tier)| weight.len_in(tier));
        [self.staging].into_iter().chain(kept).chain([self.ring])
    }

    /// The lengths of at most `count` blocks that hold the [parts](Self::parts) in their order.
    pub fn blocks(&self, weights: &[Weight], count: usize) -> Vec<Bytes> {
        let mut blocks = vec![Bytes::ZERO];
        for part in self.parts(weights).filter(|&part| part > Bytes::ZERO) {
            match blocks.last_mut() {
                Some(last) if *last * count <= self.len => *last += part,
                _ => blocks.push(part),
            }
        }
        blocks.into_iter().map(|len| len.round_up(PAGE)).collect()
    }

    /// Proportional to the time that loading takes, over all the uses so far.
    pub fn cost(&self, weights: &[Weight]) -> u128 {
        let cost = |(weight, tier): (&Weight, &Tier)| {
            let once = match tier {
                Tier::Resident => 0,
                Tier::Packed => weight.plain.0 as u128,
                Tier::Streamed => weight.plain.0 as u128 + LINK_COST * weight.stored.0 as u128,
            };
            once * u128::from(weight.uses + 1)
        };
        weights.iter().zip(&self.tiers).map(cost).sum()
    }
}

fn taken(weights: &[Weight], tiers: &[Tier]) -> Bytes {
    weights.iter().zip(tiers).map(|(weight, &tier)| weight.len_in(tier)).sum()
}

/// The size of the weight that has the middle byte of `sorted`.
fn median_by_bytes(sorted: &[Bytes], total: Bytes) -> Bytes {
    let mut seen = Bytes::ZERO;
    let reaches_middle = |&len: &Bytes| {
        seen += len;
        seen >= total / 2
    };
    sorted.iter().copied().find(reaches_middle).unwrap_or_default()
}

/// Moves weights up from the tier `from` for as long as `room` lasts, and returns what is left of it.
///
/// The weights that are used most go first. Among those that are used about equally, the chosen ones
/// are spread evenly over the step, so that loading and computing overlap throughout. But the small
/// ones are unpacked for good before the large, because each load also costs the host some calls.
fn promote(
    weights: &[Weight],
    tiers: &mut [Tier],
    from: Tier,
    to: impl Fn(Weight) -> Tier,
    mut room: Bytes,
) -> Bytes {
    let most = weights.iter().map(|weight| weight.uses + 1).max().unwrap_or(1);
    // Uses that differ by less than half get the same rank, since they are counted in mid-step.
    let rank = |&index: &usize| {
        let Weight { plain, uses, .. } = weights[index];
        ((3 * most / (2 * (uses + 1))).ilog2(), (from == Tier::Packed).then(|| plain.0.ilog2()))
    };
    let price =
        |index: usize| weights[index].len_in(to(weights[index])) - weights[index].len_in(from);
    let mut candidates: Vec<_> = (0..weights.len()).filter(|&index| tiers[index] == from).collect();
    candidates.sort_by_key(rank);
    for group in candidates.chunk_by(|a, b| rank(a) == rank(b)) {
        let (given, wanted) = (room, group.iter().map(|&index| price(index)).sum::<Bytes>());
        for is_spreading in [true, false] {
            let mut seen = Bytes::ZERO;
            for &index in group {
                seen += price(index);
                let spent = given - room + price(index) / 2;
                let is_due = spent.0 as u128 * wanted.0 as u128 <= seen.0 as u128 * given.0 as u128;
                if tiers[index] == from && price(index) <= room && (is_due || !is_spreading) {
                    tiers[index] = to(weights[index]);
                    room -= price(index);
                }
            }
        }
    }
    room
}

#[cfg(test)]
mod tests {
    use super::*;

    const GB: usize = 1_000_000_000;

    /// Llama-3-8B's matrices, packed to 0.70.
    fn llama() -> Vec<Weight> {
        let layer = [4096, 1024, 1024, 4096, 14336, 14336, 14336];
        let rows = [128_256].into_iter().chain(layer.repeat(32)).chain([128_256]);
        let weight = |rows: usize| Weight {
            plain: Bytes(rows * 8192),
            stored: Bytes(rows * 5734),
            ..Weight::default()
        };
        rows.map(weight).collect()
    }

    fn split(weights: &[Weight], len: Bytes) -> Split {
        let at_once = weights.iter().map(|weight| weight.plain).max().unwrap();
        Split::choose(weights, Room { len, at_once, needs_staging: true }, Bytes::ZERO)
    }

    fn streamed(weights: &[Weight], split: &Split) -> usize {
        let all = weights.iter().zip(&split.tiers);
        all.filter(|(_, tier)| **tier == Tier::Streamed).map(|(weight, _)| weight.stored.0).sum()
    }

    #[test]
    fn a_large_model_streams_little_more_than_it_must() {
        let weights = llama();
        let packed: usize = weights.iter().map(|weight| weight.stored.0).sum();
        for budget in [4 * GB, 10 * GB] {
            let streamed = streamed(&weights, &split(&weights, Bytes(budget)));
            assert!(streamed < packed - budget + 13 * GB / 10, "{streamed} at {budget}");
        }
        assert_eq!(streamed(&weights, &split(&weights, Bytes(135 * GB / 10))), 0);
    }

    #[test]
    fn the_streamed_weights_are_spread_over_the_step() {
        let split = split(&llama(), Bytes(10 * GB));
        assert!(split.tiers[1..225].chunks(28).all(|layers| layers.contains(&Tier::Streamed)));
    }

    #[test]
    fn only_large_weights_stay_packed_if_the_small_ones_fit() {
        let (weights, split) = (llama(), split(&llama(), Bytes(135 * GB / 10)));
        let mut packed = weights.iter().zip(split.tiers).filter(|(_, tier)| *tier == Tier::Packed);
        assert!(packed.all(|(weight, _)| weight.plain > Bytes::mib(100)));
    }

    #[test]
    fn every_split_fits_its_room() {
        let mut rng = fastrand::Rng::with_seed(14);
        for _ in 0..2000 {
            let count = rng.usize(1..40);
            let mut weight = || {
                let bits = rng.u32(1..16);
                let plain = Bytes::kib(4) * rng.usize(1..1 << bits);
                Weight {
                    home: Address(0),
                    plain,
                    stored: Bytes(rng.usize(..=plain.0)),
                    uses: rng.u64(..9),
                }
            };
            let weights: Vec<_> = (0..count).map(|_| weight()).collect();
            let at_once = weights.iter().map(|weight| weight.plain).max().unwrap();
            let mut room = Room { len: Bytes::ZERO, at_once, needs_staging: rng.bool() };
            room.len = room.least() + Bytes(rng.usize(..1 << 28) >> rng.u32(..28));
            let split = Split::choose(&weights, room, Bytes::ZERO);
            assert!(taken(&weights, &split.tiers) + split.ring + split.staging <= split.len);
            assert!(split.len <= room.len && split.staging >= room.least_staging());
            for (weight, &tier) in weights.iter().zip(&split.tiers) {
                assert!(tier == Tier::Resident || weight.plain <= split.ring);
            }
        }
    }
}
