//! The heaps that leave, taken through each step together.

use super::Outcome;
use crate::base::error::{Error, Result, contain_panic};
use crate::base::units::Bytes;
use crate::driver::{DeviceId, NoCapture};
use crate::heap::{Amount, Checkout, EarlyRelease, Outgoing};
use crate::pages::Supply;
use crate::transfer::{Options, Transfers};

pub(super) struct Departure<'a> {
    heaps: Vec<Outgoing<'a>>,
    copied: Bytes,
    have_users_finished: bool,
}

impl<'a> Departure<'a> {
    pub fn new(checkouts: &'a mut [Checkout], mut amount: Amount, options: &Options) -> Self {
        let mut heaps = Vec::new();
        for checkout in checkouts {
            if !amount.is_met_on(checkout.heap.device.id) {
                heaps.push(Outgoing::new(checkout, &mut amount, options));
            }
        }
        // Both sides of a swap are in this order, so that extents go to heaps of the same class.
        heaps.sort_by_key(|heap| (heap.heap().device.id, heap.heap().kind.class));
        Self { heaps, copied: Bytes::ZERO, have_users_finished: false }
    }

    pub fn is_empty(&self) -> bool {
        self.heaps.is_empty()
    }

    pub fn freed_on(&self, device: DeviceId) -> Bytes {
        self.heaps
            .iter()
            .filter(|heap| heap.heap().device.id == device)
            .map(|heap| heap.freed)
            .sum()
    }

    pub fn wait_for_users(&mut self, no_capture: &mut NoCapture) -> Result<()> {
        if self.is_empty() {
            return Ok(());
        }
        no_capture.synchronize(self.heaps.iter().flat_map(|heap| heap.users.iter().cloned()))?;
        self.have_users_finished = true;
        Ok(())
    }

    /// Saves the heaps, and gives their memory to `supply`. The outer result says whether they are
    /// saved, and the inner one whether all their memory could be unmapped.
    pub fn run(&mut self, options: &Options, supply: &Supply, is_swap: bool) -> Result<Result<()>> {
        let saved = contain_panic(|| self.save(options, supply, is_swap));
        // Discarded contents go only now, so that a failure to save loses nothing.
        let evict = |heap: &mut Outgoing<'_>| contain_panic(|| heap.evict(supply));
        let evicted = saved.map(|()| self.heaps.iter_mut().map(evict).fold(Ok(()), Result::and));
        supply.close(evicted.is_ok());
        evicted
    }

    fn save(&mut self, options: &Options, supply: &Supply, is_swap: bool) -> Result<()> {
        let mut planned = Bytes::ZERO;
        let prepare = |heap: &mut Outgoing<'_>| heap.prepare(options, &mut planned);
        let needs = self.heaps.iter_mut().map(prepare).collect::<Result<Vec<_>>>()?;
        let mut transfers =
            Transfers::begin(self.heaps.iter().map(|heap| &heap.heap().device).zip(needs))?;
        let last = self.heaps.iter().rposition(|heap| heap.saves_anything);
        for (index, heap) in self.heaps.iter_mut().enumerate() {
            let early = match is_swap {
                true => EarlyRelease::ToSupply,
                false if Some(index) == last => EarlyRelease::ToDriver,
                false => EarlyRelease::Never,
            };
            self.copied += heap.save(&mut transfers, early, supply)?;
        }
        transfers.finish()
    }

    pub fn confirm(self, outcome: &mut Outcome) {
        outcome.report.bytes += self.heaps.iter().map(Outgoing::paused_bytes).sum();
        outcome.report.copied += self.copied;
        let smaller = self.heaps.iter().filter(|heap| !heap.takes_nothing());
        outcome.has_paused = true;
        outcome.shrunk.extend(smaller.map(|heap| heap.heap().tag().clone()));
    }

    /// Undoes the pause because of `error`, which it returns. A heap that cannot come back stays paused.
    pub fn roll_back(self, error: Error, options: &Options, outcome: &mut Outcome) -> Error {
        for heap in self.heaps {
            let tag = heap.heap().tag().clone();
            if heap.roll_back(options, self.have_users_finished).is_err() {
                outcome.shrunk.insert(tag);
            }
        }
        error
    }
}
