//! One heap's part in a pause.
//!
//! The steps are [`Outgoing::new`], a wait for the device, [`Outgoing::prepare`], [`Outgoing::save`]
//! and [`Outgoing::evict`]. Until the last of them, [`Outgoing::roll_back`] can undo everything.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use super::{Checkout, Heap, HeapState, Incoming};
use crate::base::error::Result;
use crate::base::span_set::SpanSet;
use crate::base::units::{Address, Bytes, Span};
use crate::driver::{Device, DeviceId, Place};
use crate::pages::{Extent, PageState, Supply};
use crate::transfer::{Needs, Options, Save, Transfers};

/// How much a pause has yet to free.
#[derive(Clone, Debug)]
pub enum Amount {
    /// All that there is.
    All,
    /// This many bytes of blocks, on any devices. An extent with no block counts in full.
    Live(Bytes),
    /// This much memory on each of these devices.
    ByDevice(BTreeMap<DeviceId, Bytes>),
}

/// What becomes of an extent that is saved, while the rest of its heap is still being copied.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum EarlyRelease {
    Never,
    /// The extent's memory goes to the heaps that arrive in a swap.
    ToSupply,
    /// The extent's memory goes to the driver, unless the save could still run short and need it back.
    ///
    /// The driver wipes released memory at 2 ms a GiB, and copies to the device wait for that.
    /// During a save there are no such copies. After it, there may be the next resume's.
    ToDriver,
}

pub(crate) struct Outgoing<'a> {
    pub(super) checkout: &'a mut Checkout,
    /// The devices to wait for before any extent is read or unmapped.
    pub users: Vec<Arc<Device>>,
    /// The device memory that the pause will free.
    pub freed: Bytes,
    pages: SpanSet,
    /// The extents that have yet to go, in order.
    pub(super) extents: VecDeque<Span>,
    /// The live addresses whose contents are in those extents.
    pub(super) live: SpanSet,
    /// The live addresses that were not paused before.
    newly_paused: SpanSet,
    /// Whether some of the live addresses are not saved.
    pub(super) discards: bool,
    pub(super) save: Option<Save>,
    /// Whether [`Self::save`] has anything to do, and so could fail.
    pub saves_anything: bool,
}

impl<'a> Outgoing<'a> {
    /// Chooses extents, takes their size off `amount`, and closes their pages to new blocks.
    pub fn new(checkout: &'a mut Checkout, amount: &mut Amount, options: &Options) -> Self {
        checkout.heap.departing.begin();
        let (users, (extents, freed, live, newly_paused)) = checkout.begin_drain(|state| {
            let extents = state.choose_extents(amount);
            let on_device = |span: &Span| {
                state.pages.extent_at(span.start).map(|extent| extent.bytes_in(Place::Device))
            };
            let freed = extents.iter().filter_map(on_device).sum();
            let mut live = SpanSet::default();
            for &span in &extents {
                state.pages.change_state(span, PageState::Resident, PageState::Saving);
                let saving = state.pages.select(span, |state| state == PageState::Saving);
                live.extend(saving.iter().flat_map(|run| state.addresses.withheld().gaps(run)));
            }
            let fresh: SpanSet =
                live.iter().flat_map(|run| state.paused.spans().gaps(run)).collect();
            state.change_paused(|paused| paused.extend(fresh.iter()));
            state.is_guarded |= options.is_guarded;
            state.growth.has_nothing_to_evict = matches!(amount, Amount::All)
                || extents.is_empty() && !amount.is_met_on(state.device.id);
            (extents, freed, live, fresh)
        });
        let (pages, extents) = (extents.iter().copied().collect(), extents.into());
        let discards = checkout.heap.kind.discards();
        Self {
            checkout,
            users,
            freed,
            pages,
            extents,
            live,
            newly_paused,
            discards,
            save: None,
            saves_anything: false,
        }
    }

    pub fn heap(&self) -> &Heap {
        &self.checkout.heap
    }

    pub fn takes_nothing(&self) -> bool {
        self.pages.is_empty()
    }

    pub fn paused_bytes(&self) -> Bytes {
        self.newly_paused.len()
    }

    /// Works out what has to be saved. The caller has waited for [`Self::users`]. `planned` is as for
    /// [`Options::place`].
    pub fn prepare(&mut self, options: &Options, planned: &mut Bytes) -> Result<Needs> {
        self.checkout.forget_freed();
        let needs = self.heap().kind.backing().prepare(self, options, planned)?;
        self.saves_anything = needs.is_some();
        Ok(needs.unwrap_or_default())
    }

    /// Brings the backup up to date, and returns the bytes copied.
    pub fn save(
        &mut self,
        transfers: &mut Transfers,
        early: EarlyRelease,
        supply: &Supply,
    ) -> Result<Bytes> {
        self.heap().kind.backing().save(self, transfers, early, supply)
    }

    /// Gives the rest of the memory to `supply`. What fails to unmap stays, for the next pause.
    pub fn evict(&mut self, supply: &Supply) -> Result<()> {
        self.heap().kind.backing().evict(self, supply)
    }

    pub(super) fn unmap_rest(&mut self, supply: &Supply) -> Result<()> {
        let unmapped = evict_below(self.checkout, &mut self.extents, Span::ALL.end, Some(supply));
        if unmapped.is_err() {
            let mut state = self.checkout.heap.lock();
            state.pages.change_state(Span::ALL, PageState::Saving, PageState::Failed);
            state.growth.has_nothing_to_evict = false;
        }
        unmapped
    }

    /// Undoes the pause. If that fails, the blocks stay paused, with their contents.
    ///
    /// Unless [`Self::users`] `have_finished`, queued work may still be using the free addresses, so
    /// they stay withheld until the next pause or trim.
    pub fn roll_back(self, options: &Options, have_finished: bool) -> Result<()> {
        let mut state = self.checkout.heap.lock();
        if have_finished {
            let saving = state.pages.select(Span::ALL, |state| state == PageState::Saving);
            state.make_resident(&saving);
        } else {
            state.pages.change_state(Span::ALL, PageState::Saving, PageState::Resident);
        }
        state.growth.has_nothing_to_evict = false;
        drop(state);
        let taken = self.heap().kind.backing().taken(&self);
        Incoming::new(self.checkout, &taken, options).load()?;
        let unpause = |paused: &mut SpanSet| {
            self.newly_paused.iter().for_each(|span| drop(paused.remove(span)));
        };
        self.checkout.heap.lock().change_paused(unpause);
        self.checkout.drop_spent_backup(options);
        Ok(())
    }
}

/// Unmaps the first of `extents`, up to `end`. Their memory goes to `supply`, or else to the driver.
pub(super) fn evict_below(
    checkout: &Checkout,
    extents: &mut VecDeque<Span>,
    end: Address,
    supply: Option<&Supply>,
) -> Result<()> {
    while let Some(&span) = extents.front().filter(|span| span.end <= end) {
        let memory = checkout.unmap(span)?;
        extents.pop_front();
        if let Some(supply) = supply {
            supply.give(memory);
        }
    }
    Ok(())
}

impl Amount {
    pub(crate) fn is_met_on(&self, device: DeviceId) -> bool {
        match self {
            Self::All => false,
            Self::Live(left) => *left == Bytes::ZERO,
            Self::ByDevice(left) => left.get(&device).is_none_or(|&left| left == Bytes::ZERO),
        }
    }
}

impl HeapState {
    /// The extents that meet `amount` and are needed last, in the order of their addresses.
    fn choose_extents(&self, amount: &mut Amount) -> Vec<Span> {
        let can_leave = |extent: &&Extent| match self.pages.state_at(extent.span().start) {
            _ if extent.is_shared() => false,
            PageState::Mapped => {
                self.traits().has_twins && extent.bytes_in(Place::Device) > Bytes::ZERO
            }
            _ => true,
        };
        if let shared @ Bytes(1..) = self.shared_bytes() {
            tracing::warn!("{shared} stay on {}: another process maps them", self.device.id);
        }
        let all = self.pages.extents(Span::ALL).filter(can_leave).map(Extent::span);
        let (left, counts_live) = match amount {
            Amount::All => return all.collect(),
            Amount::Live(left) => (left, true),
            Amount::ByDevice(left) => (left.entry(self.device.id).or_default(), false),
        };
        if self.kind.backing().leaves_whole() {
            *left = left.saturating_sub(self.pages.bytes_in(Place::Device));
            return all.collect();
        }
        let weigh = |span: Span| {
            let live: Bytes = self.addresses.withheld().gaps(span).map(Span::len).sum();
            let is_dead = live == Bytes::ZERO;
            (
                is_dead,
                self.order.rank(span),
                span.start,
                span,
                if counts_live && !is_dead { live } else { span.len() },
            )
        };
        let mut candidates: Vec<_> = all.map(weigh).collect();
        candidates.sort_unstable_by_key(|&(is_dead, rank, start, ..)| (is_dead, rank, start));
        let (mut chosen, mut total) = (Vec::new(), Bytes::ZERO);
        while total < *left
            && let Some((.., span, weight)) = candidates.pop()
        {
            chosen.push((span, weight));
            total += weight;
        }
        // The last extent to be chosen may be so large that earlier extents are not needed.
        let is_needed = |&(_, weight): &(Span, Bytes)| {
            let is_needed = total - weight < *left;
            total -= if is_needed { Bytes::ZERO } else { weight };
            is_needed
        };
        let mut chosen: Vec<_> =
            chosen.into_iter().rev().filter(is_needed).map(|extent| extent.0).collect();
        *left = left.saturating_sub(total);
        chosen.sort_unstable_by_key(|span| span.start);
        chosen
    }
}
