//! The heaps that arrive, taken through each step together.

use std::sync::Arc;

use super::Outcome;
use crate::base::error::{Result, contain_panic};
use crate::base::span_set::SpanSet;
use crate::base::units::{Bytes, Span};
use crate::driver::{self, Device, DeviceId, NoCapture};
use crate::heap::{Checkout, Incoming};
use crate::pages::Supply;
use crate::transfer::{MOST_STAGING, Options, Progress, Transfers};

pub(super) struct Arrival<'a> {
    heaps: Vec<Incoming<'a>>,
    copied: Bytes,
    /// Every copy that was queued is known to have finished.
    have_copies_finished: bool,
}

impl<'a> Arrival<'a> {
    pub fn new(
        checkouts: &'a mut [Checkout],
        options: &Options,
        no_capture: &mut NoCapture,
    ) -> Result<Self> {
        let (everything, mut heaps): (SpanSet, _) = ([Span::ALL].into_iter().collect(), Vec::new());
        for checkout in checkouts {
            checkout.drain_paused(no_capture)?;
            heaps.push(Incoming::new(checkout, &everything, options));
        }
        Ok(Self { heaps, copied: Bytes::ZERO, have_copies_finished: true })
    }

    pub fn is_empty(&self) -> bool {
        self.heaps.is_empty()
    }

    pub fn devices(&self) -> impl Iterator<Item = &Arc<Device>> {
        self.heaps.iter().map(|heap| &heap.heap().device)
    }

    pub fn shortfall_on(&self, device: DeviceId) -> Bytes {
        self.heaps
            .iter()
            .filter(|heap| heap.heap().device.id == device)
            .map(Incoming::shortfall)
            .sum()
    }

    /// Puts the heaps in order, and tells `progress` what is to come.
    ///
    /// A heap with no contents is ready as soon as it has memory. So it goes first, unless it would
    /// have to wait for that memory. A tiny heap is next, since a pass needs its buffers from the
    /// start. Heaps that keep the host busy go before the rest, so that the host is free early.
    pub fn begin(&mut self, is_swap: bool, progress: &Progress) {
        self.heaps.sort_by_key(|heap| {
            (
                heap.has_contents() != is_swap,
                !heap.is_tiny(),
                !heap.is_paced_by_host(),
                heap.heap().device.id,
                heap.heap().kind.class,
            )
        });
        progress.begin(self.heaps.iter().flat_map(Incoming::outstanding).collect());
    }

    /// With room to spare, memory is mapped while earlier copies run. Otherwise this takes all of it
    /// first, so that staging cannot crowd it out and a resume with no room fails before it copies.
    pub fn provide_if_tight(&mut self, supply: &Supply) -> Result<()> {
        let has_room =
            |device: &Arc<Device>| self.shortfall_on(device.id) + MOST_STAGING <= device.room();
        if driver::distinct(self.devices()).into_iter().all(has_room) {
            return Ok(());
        }
        contain_panic(|| self.heaps.iter_mut().try_for_each(|heap| heap.provide(supply)))
    }

    /// Queues all the copies, and then waits for them.
    pub fn run(&mut self, supply: &Supply, progress: &Progress) -> Result<()> {
        let needs = self.heaps.iter().map(Incoming::needs);
        let mut transfers = Transfers::begin(self.devices().zip(needs))?;
        let _counted: Vec<_> = self.devices().map(|device| device.resumes.clone()).collect();
        let queue = |heap: &mut Incoming<'_>| heap.queue(&mut transfers, supply, progress);
        let queued = contain_panic(|| self.heaps.iter_mut().map(queue).sum());
        let waited = transfers.wait();
        self.have_copies_finished = waited.is_ok();
        self.copied = queued?;
        waited.and_then(|()| transfers.finish())
    }

    pub fn confirm(self, options: &Options, outcome: &mut Outcome) {
        outcome.report.copied += self.copied;
        outcome.report.bytes += self.heaps.into_iter().map(|heap| heap.confirm(options)).sum();
    }

    pub fn roll_back(self, progress: &Progress) {
        let granted = progress.abandon();
        for heap in self.heaps {
            heap.roll_back(&granted, self.have_copies_finished);
        }
    }
}
