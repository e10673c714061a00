//! Pause, resume and swap. Each is a plan with some ranges that leave and some that arrive.
//!
//! If saving fails, nothing changes. If only resuming fails, what was to be paused is paused, and
//! what was to be resumed stays paused, except for any pages that a waiter is using already.

mod arrival;
mod departure;
mod pending;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use self::arrival::Arrival;
use self::departure::Departure;
pub use self::pending::Pending;
use crate::base::error::Result;
use crate::base::system::parallel;
use crate::base::units::Bytes;
use crate::driver::{self, NoCapture};
use crate::heap::{Amount, Heap};
use crate::pages::Supply;
use crate::transfer::{MOST_STAGING, Options, Progress};

/// What a pause, a resume or a swap did.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Report {
    /// The live bytes that were paused or resumed.
    pub bytes: Bytes,
    /// The bytes that went to or came from backups.
    pub copied: Bytes,
    /// How long it took.
    pub duration: Duration,
}

pub(crate) struct Plan<'a> {
    /// The heaps to take `amount` from, in this order.
    pub pause: Vec<Arc<Heap>>,
    pub amount: Amount,
    pub resume: Vec<Arc<Heap>>,
    pub options: Options,
    pub progress: &'a Progress,
    /// The caller goes on meanwhile, and so may have a copy follow the swap.
    pub is_in_background: bool,
    /// Called once the arriving heaps are known to fit.
    pub on_start: &'a dyn Fn(),
}

/// What a plan has done, even if it has then failed.
#[derive(Default)]
pub(crate) struct Outcome {
    pub report: Report,
    /// The pause has taken effect.
    pub has_paused: bool,
    /// The tags that have lost memory.
    pub shrunk: BTreeSet<Arc<str>>,
}

impl Plan<'_> {
    /// No other plan may name any of these heaps meanwhile.
    pub fn run(mut self, outcome: &mut Outcome) -> Result<()> {
        self.pause.retain(|heap| heap.footprint().resident > Bytes::ZERO);
        self.resume.retain(|heap| heap.footprint().is_paused);
        // This is the long wait, so it comes before any page is closed to new blocks. Kernels may be
        // using a mapped heap although it is paused.
        let mut no_capture = NoCapture::default();
        let busy =
            self.pause.iter().chain(self.resume.iter().filter(|heap| heap.kind.stays_mapped()));
        no_capture.synchronize(busy.map(|heap| heap.device.clone()))?;

        let [mut leaving, mut arriving] = [&self.pause, &self.resume]
            .map(|heaps| heaps.iter().map(Heap::check_out).collect::<Vec<_>>());
        let mut arrival = Arrival::new(&mut arriving, &self.options, &mut no_capture)?;
        let mut departure = Departure::new(&mut leaving, self.amount.clone(), &self.options);
        let supply = match departure
            .wait_for_users(&mut no_capture)
            .and_then(|()| self.budget(&departure, &arrival))
        {
            Ok(supply) => supply,
            Err(error) => return Err(departure.roll_back(error, &self.options, outcome)),
        };

        let (options, progress) = (&self.options, self.progress);
        let is_swap = !departure.is_empty() && !arrival.is_empty();
        arrival.begin(is_swap, progress);
        (self.on_start)();
        let (saved, restored) = if is_swap {
            parallel::join(
                || departure.run(options, &supply, true),
                || arrival.run(&supply, progress),
            )
        } else {
            let saved = departure.run(options, &supply, false);
            let provided = arrival.provide_if_tight(&supply);
            (saved, provided.and_then(|()| arrival.run(&supply, progress)))
        };
        drop(supply);

        let evicted = match saved {
            Ok(evicted) => evicted,
            Err(error) => {
                arrival.roll_back(progress);
                return Err(departure.roll_back(error, options, outcome));
            }
        };
        departure.confirm(outcome);
        match evicted.and(restored) {
            Ok(()) => arrival.confirm(options, outcome),
            Err(error) => {
                arrival.roll_back(progress);
                return Err(error);
            }
        }
        Ok(())
    }

    /// Checks that the arriving heaps will fit, and lets them create only the memory that the leaving
    /// heaps will not hand over. So a swap never holds more than its larger side.
    ///
    /// Asking for the free memory is slow, and no copy has begun yet, so it is asked for only if it matters.
    fn budget(&mut self, departure: &Departure<'_>, arrival: &Arrival<'_>) -> Result<Supply> {
        let mut credits = Vec::new();
        let mut may_be_followed = self.is_in_background && !departure.is_empty();
        for device in driver::distinct(arrival.devices()) {
            // A plain resume on a GPU finds out by trying.
            if departure.is_empty() && device.traits.heap.has_handles {
                continue;
            }
            let extra =
                arrival.shortfall_on(device.id).saturating_sub(departure.freed_on(device.id));
            if extra > Bytes::ZERO {
                device.require(extra)?;
                self.options.may_stage &= extra + MOST_STAGING <= device.backend.available();
            }
            // That is the swap's own staging, and the staging and conversions of a copy beside it.
            may_be_followed =
                may_be_followed && extra + MOST_STAGING * 3 <= device.backend.available();
            credits.push((device.id, extra));
        }
        self.progress.may_be_followed.store(may_be_followed, Relaxed);
        Ok(Supply::new(credits))
    }
}
