//! Choosing where each weight lives, so that a step is as short as the budget allows.
//!
//! A byte costs about twenty times as much to bring over the link as to unpack. So memory goes first
//! to keeping weights on the device in their smallest form, and only then to keeping them unpacked.
//! The weights that ops read by rows share what the others leave, as caches.
#![deny(unsafe_code)]

use super::weight::{Tier, Weight};
use crate::base::units::{Bytes, PAGE};
use crate::codec::CHUNK;

const LINK_COST: u128 = 20;

/// With this much staging the link never waits for a kernel.
const AMPLE_STAGING: Bytes = Bytes::mib(112);

/// How many typical weights the ring holds. With two, one is loaded while the other is in use. A large
/// model can spare more, so that several are unpacked at once.
const RING_DEPTH: (usize, usize) = (2, 4);

/// How many of the largest sizes are tried as the largest that passes through the ring.
const SIZES_TRIED: usize = 8;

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
        let deep = ring_for_stacks(weights, total).map_or(deep, |len| len.min(deep));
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
            let ring = deep.clamp(least, free);
            divide(weights, &mut tiers, ring, free - ring);
            let ring = len - staging - taken(weights, &tiers);
            Some(Self { tiers, ring, staging, len })
        };
        let splits = sizes.iter().take(SIZES_TRIED).filter_map(with_largest);
        splits.min_by_key(|split| split.cost(weights)).expect("the room holds the largest weight")
    }

    /// The split that takes the least room, and that has nothing to fill when it is made.
    pub fn least(weights: &[Weight], room: Room) -> Self {
        let (len, staging) = (room.least(), room.least_staging());
        Self { tiers: vec![Tier::Streamed; weights.len()], ring: len - staging, staging, len }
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
                Tier::Cached(_) | Tier::Streamed => {
                    let absent = weight.stored.saturating_sub(weight.len_in(*tier));
                    weight.plain.0 as u128 + LINK_COST * absent.0 as u128
                }
            };
            once * u128::from(weight.usage.heat())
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

/// If most of the model is stacks, each byte of the ring is lost to their caches, so it holds just one.
/// A long prompt then gains as much from the larger caches as it loses by waiting between two stacks.
fn ring_for_stacks(weights: &[Weight], total: Bytes) -> Option<Bytes> {
    let stacks = weights.iter().filter(|weight| weight.is_sparse_stack());
    let lens = stacks.map(|weight| weight.plain);
    lens.clone().max().filter(|_| lens.sum::<Bytes>() > total / 2)
}

/// Gives `room` to the streamed weights, wherever a byte saves the most time.
fn divide(weights: &[Weight], tiers: &mut [Tier], ring: Bytes, room: Bytes) {
    let stacks = weights.iter().filter(|weight| weight.is_sparse_stack());
    let heat_of_stacks = stacks.map(|weight| weight.usage.heat()).max();
    let is_hot = |Weight { usage, .. }: Weight| {
        !usage.is_sparse && 2 * usage.heat() >= heat_of_stacks.unwrap_or_default()
    };
    let keep = |tiers: &mut [Tier], room, is_chosen: &dyn Fn(Weight) -> bool| {
        let to = |weight: Weight| is_chosen(weight).then(|| weight.smallest_on_device());
        promote(weights, tiers, Tier::Streamed, to, room)
    };
    let unpack = |tiers: &mut [Tier], room, is_chosen: &dyn Fn(Weight) -> bool| {
        let to = |weight| is_chosen(weight).then_some(Tier::Resident);
        promote(weights, tiers, Tier::Packed, to, room)
    };
    // A weight that nearly fills the ring, as an output layer may, cannot load while another is in use.
    let hottest = weights.iter().map(|weight| weight.usage.heat()).max().unwrap_or_default();
    let stalls = |weight: Weight| weight.plain > ring * 3 / 4 && 2 * weight.usage.heat() > hottest;
    let room = keep(tiers, room, &|weight| is_hot(weight) && stalls(weight));
    let room = keep(tiers, room, &is_hot);
    // A byte of an expert's cache is read so seldom that it saves less than an unpacking does.
    let room = unpack(tiers, room, &|weight| is_hot(weight) && heat_of_stacks.is_some());
    let room = share_as_caches(weights, tiers, room);
    let room = keep(tiers, room, &|_| true);
    unpack(tiers, room, &|_| true);
}

/// Keeps the same share of each sparse weight on the device, and returns what is left of `room`.
fn share_as_caches(weights: &[Weight], tiers: &mut [Tier], mut room: Bytes) -> Bytes {
    let is_due =
        |(weight, tier): &(&Weight, &mut Tier)| weight.usage.is_sparse && **tier == Tier::Streamed;
    let sparse: Vec<_> = weights.iter().zip(tiers).filter(is_due).collect();
    let whole = |weight: &Weight| weight.len_in(weight.smallest_on_device());
    let mut wanted: Bytes = sparse.iter().map(|(weight, _)| whole(weight)).sum();
    for (weight, tier) in sparse {
        if wanted <= room {
            *tier = weight.smallest_on_device();
        } else {
            let share = whole(weight).0 as u128 * room.0 as u128 / wanted.0 as u128;
            let slots = (share as usize).checked_div(weight.slot_len.0).unwrap_or_default();
            *tier = if slots > 0 {
                Tier::Cached(slots.min(weight.home.lines().count as usize))
            } else {
                Tier::Streamed
            };
        }
        wanted -= whole(weight);
        room -= weight.len_in(*tier);
    }
    room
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
    to: impl Fn(Weight) -> Option<Tier>,
    mut room: Bytes,
) -> Bytes {
    let most = weights.iter().map(|weight| weight.usage.heat()).max().unwrap_or(1);
    // Uses that differ by less than half get the same rank, since they are counted in mid-step.
    let rank = |&index: &usize| {
        let Weight { plain, usage, .. } = weights[index];
        ((3 * most / (2 * usage.heat())).ilog2(), (from == Tier::Packed).then(|| plain.0.ilog2()))
    };
    let to = |index: usize| to(weights[index]).unwrap_or(from);
    let price = |index: usize| weights[index].len_in(to(index)) - weights[index].len_in(from);
    let may_rise = |&index: &usize| tiers[index] == from && to(index) != from;
    let mut candidates: Vec<_> = (0..weights.len()).filter(may_rise).collect();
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
                    tiers[index] = to(index);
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
    use crate::base::units::{Address, Span};
    use crate::offload::image::Home;
    use crate::offload::weight::Usage;

    const GB: usize = 1_000_000_000;

    /// Llama-3-8B's matrices, packed to 0.70.
    fn llama() -> Vec<Weight> {
        let layer = [4096, 1024, 1024, 4096, 14336, 14336, 14336];
        let rows = [128_256].into_iter().chain(layer.repeat(32)).chain([128_256]);
        rows.map(|rows| weight_of(Bytes(rows * 8192), Bytes::ZERO)).collect()
    }

    fn weight_of(plain: Bytes, row: Bytes) -> Weight {
        let home = Home::new(Span::new(Address(0), plain), row);
        let slot_len = (home.line(0).len() * 7 / 10).round_up(Bytes::kib(4));
        Weight { home, plain, stored: plain * 7 / 10, slot_len, usage: Usage::new(home) }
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
    fn an_embedding_streams_and_the_output_layer_beside_it_stays() {
        let mut weights = llama();
        (0..2).for_each(|_| weights[0].usage.count(Some(1)));
        for budget in [4 * GB, 7 * GB, 10 * GB] {
            let tiers = split(&weights, Bytes(budget)).tiers;
            assert!(matches!(tiers[..], [Tier::Cached(_) | Tier::Streamed, .., Tier::Packed]));
        }
    }

    #[test]
    fn the_experts_of_every_layer_share_what_the_other_weights_leave() {
        let experts = |mib| weight_of(Bytes::mib(mib) * 128, Bytes::mib(mib));
        let layer = [weight_of(Bytes::mib(36), Bytes::ZERO), experts(6), experts(3)];
        let split = split(&layer.repeat(12), Bytes(5 * GB));
        for tiers in split.tiers.chunks(3) {
            assert!(
                matches!(tiers, [Tier::Resident, Tier::Cached(44..=47), Tier::Cached(44..=47)]),
                "{tiers:?}"
            );
        }
        assert!((Bytes::mib(768)..Bytes::mib(776)).contains(&split.ring));
    }

    #[test]
    fn every_split_fits_its_room() {
        let mut rng = fastrand::Rng::with_seed(14);
        for _ in 0..2000 {
            let count = rng.usize(1..40);
            let mut weight = || {
                let bits = rng.u32(1..16);
                let plain = Bytes::kib(4) * rng.usize(1..1 << bits);
                let mut weight = weight_of(plain, Bytes::kib(256) * rng.usize(..4));
                weight.stored = Bytes(rng.usize(..=plain.0));
                weight.slot_len = weight.stored.round_up(Bytes::kib(4)).min(Bytes::kib(512));
                (0..rng.usize(..9))
                    .for_each(|_| weight.usage.count(rng.bool().then(|| rng.u64(..300))));
                weight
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
