//! What an offload knows of one weight: its sizes, and how ops have used it.
#![deny(unsafe_code)]

use super::image::{Home, Image};
use crate::base::units::{Bytes, Span};
use crate::codec::{Picks, Selection};

/// One read of a whole weight, in the unit in which reads are counted.
const WHOLE: u64 = 256;

/// An op that reads a whole weight outweighs this many that select rows.
const WEIGHT_OF_WHOLE: i8 = 4;
const MOST_LEAD: i8 = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Tier {
    /// On the device, as it is.
    Resident,
    /// On the device as it is stored, and unpacked into the ring before each use.
    Packed,
    /// In the image, with a cache of this many lines on the device.
    Cached(usize),
    /// In the image only, and brought into the ring before each use.
    Streamed,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Weight {
    pub home: Home,
    pub plain: Bytes,
    pub stored: Bytes,
    /// The room that any of its lines takes in a cache.
    pub slot_len: Bytes,
    pub usage: Usage,
}

impl Weight {
    /// `image` has the weight's contents.
    pub fn new(home: Home, image: &Image) -> Self {
        let lines = home.all_lines().map(|line| image.stored_len(line));
        let slot_len = lines.max().unwrap_or_default().round_up(Image::alignment());
        let (plain, stored) = (home.span.len(), image.stored_len(home.span));
        Self { home, plain, stored, slot_len, usage: Usage::new(home) }
    }

    pub fn span(self) -> Span {
        self.home.span.head(self.plain)
    }

    /// The memory that the weight keeps for itself in `tier`.
    pub fn len_in(self, tier: Tier) -> Bytes {
        match tier {
            Tier::Resident => self.plain,
            Tier::Packed => self.stored.round_up(Image::alignment()),
            Tier::Cached(slots) => self.slot_len * slots,
            Tier::Streamed => Bytes::ZERO,
        }
    }

    pub fn smallest_on_device(self) -> Tier {
        if self.len_in(Tier::Packed) < self.plain - self.plain / 32 {
            Tier::Packed
        } else {
            Tier::Resident
        }
    }

    pub fn is_sparse_stack(self) -> bool {
        self.usage.is_sparse && self.home.row.is_some()
    }

    /// Whether `selection` is a reason to load less than the weight. The slices of a weight that is no
    /// stack, such as those of a fused projection, are usually all read.
    pub fn takes(self, selection: &Selection) -> bool {
        let Selection { start, stride, len, count, rows, picks, .. } = *selection;
        let end = || {
            start
                .checked_add(stride.checked_mul(u64::from(rows.checked_sub(1)?))?)?
                .checked_add(len)
        };
        count > 0
            && len > 0
            && end().is_some_and(|end| end <= self.plain.0 as u64)
            && (picks != Picks::First || self.home.row.is_some())
            && self.slot_len < Bytes::gib(1)
    }

    /// The share of the weight that `selection` reads if no line is picked twice, in which [`WHOLE`] is all.
    pub fn share_of(self, selection: &Selection) -> u64 {
        let each = selection.len.max(self.home.lines().len);
        selection.count.saturating_mul(each).saturating_mul(WHOLE) / self.plain.0 as u64
    }

    /// Whether `selection` is likely to leave out enough lines to be worth a load that cannot begin before
    /// its op. With twice as many picks as lines, random picks leave out a seventh. An embedding begins
    /// its pass, so an earlier load of it would have nothing to overlap.
    pub fn is_few(self, selection: &Selection) -> bool {
        self.home.row.is_none() || self.share_of(selection) <= 2 * WHOLE
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Usage {
    reads: u64,
    /// By how much the recent ops that selected rows outweigh those that did not.
    lead: i8,
    /// The weight is mostly read by rows.
    pub is_sparse: bool,
    /// Some op is expected to read it by rows.
    pub has_selections: bool,
}

impl Usage {
    /// A stack is taken to be sparse until ops show otherwise.
    pub fn new(home: Home) -> Self {
        let is_sparse = home.row.is_some();
        Self { reads: 0, lead: is_sparse.into(), is_sparse, has_selections: is_sparse }
    }

    /// Proportional to how often each byte is read. It is never zero.
    pub fn heat(self) -> u64 {
        self.reads + if self.is_sparse { WHOLE / 16 } else { WHOLE }
    }

    /// Counts an op, with the [share](Weight::share_of) that it reads if it selects rows.
    ///
    /// A tied embedding is read in both ways in turn, and so never leads when an op selects its rows.
    pub fn count(&mut self, share: Option<u64>) {
        let step = if share.is_some() { 1 } else { -WEIGHT_OF_WHOLE };
        if self.lead.signum() == step.signum() {
            self.is_sparse = share.is_some();
        }
        self.lead = (self.lead + step).clamp(-MOST_LEAD, MOST_LEAD);
        self.reads += share.map_or(WHOLE, |share| share.min(WHOLE));
        self.has_selections |= share.is_some();
    }
}
