//! The lanes and the staging memory of one transfer.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::staging::StagingRing;
use super::survey::KEY_ROOM;
use super::{Events, Shape};
use crate::base::error::{Error, Result};
use crate::base::units::{Address, Bytes, Span};
use crate::driver::{Device, DeviceId, Event, Lane, Pinned, Scratch, Work};

/// These take the link about 2 ms, and it idles for about 10 µs after them.
const BATCHES_IN_A_TURN: usize = 4;

/// Does ahead of time what would stall a pause, or fail on a full device: compiles the kernels and
/// creates streams. A pause tries again for whatever is missing.
pub(crate) fn prepare(device: &Device) {
    device.has_kernels();
    let missing = Shape::RING.lanes.saturating_sub(device.idle_lanes.lock().len());
    let lanes: Vec<_> = (0..missing).map_while(|_| Lane::new(device).ok()).collect();
    device.idle_lanes.lock().splice(..0, lanes);
}

/// Which of `lanes` takes the kernels that wait for the link. Each further stream that waited for the link
/// would slow it.
pub(super) fn kernel_lane(lanes: &[Lane]) -> &Lane {
    lanes.get(1).unwrap_or(&lanes[0])
}

/// What a transfer would like to have. It can do with one lane and no staging.
#[derive(Clone, Copy, Default)]
pub(crate) struct Needs {
    pub lanes: usize,
    pub staging: Bytes,
    /// Room on the device for the fingerprint key.
    pub has_key: bool,
}

impl Needs {
    pub const ONE_LANE: Self = Self { lanes: 1, staging: Bytes::ZERO, has_key: false };
}

/// Dropping a transfer waits for its work, so the memory that the work names need only outlive it.
pub(crate) struct Transfer {
    pub(super) device: Arc<Device>,
    pub lanes: Vec<Lane>,
    pub(super) survey_buffer: Option<Pinned>,
    pub(super) staging: Option<StagingRing>,
    /// Where the device has room for the fingerprint key, and whether the key has been copied there.
    pub(super) key: Option<(Address, bool)>,
    unpacks: AtomicUsize,
    batches_copied: AtomicUsize,
    scratch: Option<Scratch>,
}

impl Transfer {
    /// A transfer with no staging.
    pub fn on(device: &Arc<Device>, lanes: Vec<Lane>) -> Self {
        let (survey_buffer, staging, key, unpacks, batches_copied, scratch) = Default::default();
        Self {
            device: device.clone(),
            lanes,
            survey_buffer,
            staging,
            key,
            unpacks,
            batches_copied,
            scratch,
        }
    }

    pub fn begin(device: &Arc<Device>, needs: Needs) -> Result<Self> {
        let mut transfer = Self::on(device, Vec::new());
        while transfer.lanes.len() < needs.lanes.max(1) {
            let idle = device.idle_lanes.lock().pop();
            match idle.map_or_else(|| Lane::new(device), Ok) {
                Ok(lane) => transfer.lanes.push(lane),
                Err(error) if transfer.lanes.is_empty() => return Err(error),
                Err(_) => break,
            }
        }
        let len = needs.staging + if needs.has_key { KEY_ROOM } else { Bytes::ZERO };
        if len > Bytes::ZERO {
            transfer.scratch = Scratch::new(device, len)?;
            let Some(span) = transfer.scratch.as_ref().map(|scratch| scratch.mapping.span()) else {
                tracing::info!("{} has no room for {len} of staging", device.id);
                return Ok(transfer);
            };
            transfer.stage_in(span.head(needs.staging), Events::new());
            transfer.key = needs.has_key.then_some((span.start + needs.staging, false));
        }
        Ok(transfer)
    }

    /// Copies each span to its address, and waits.
    ///
    /// # Safety
    /// Both sides of every copy are mapped, and nothing else is writing to them.
    pub unsafe fn copy(device: &Arc<Device>, copies: &[(Span, Address)]) -> Result<()> {
        let mut transfer = Self::begin(device, Needs::ONE_LANE)?;
        for &(from, to) in copies {
            // SAFETY: as the caller promises, and the transfer is gone when we return.
            unsafe { transfer.lanes[0].stream.submit(Work::Copy(from, to)) }?;
        }
        transfer.finish()
    }

    /// Queues the filling of `spans`, and returns the event that follows it.
    ///
    /// # Safety
    /// The spans stay mapped, and nothing else uses them, until that event has passed.
    pub unsafe fn fill(&self, spans: &[Span], byte: u8) -> Result<Event> {
        let stream = &self.lanes[0].stream;
        // SAFETY: as the caller promises.
        spans.iter().try_for_each(|&span| unsafe { stream.submit(Work::Fill(span, byte)) })?;
        stream.record()
    }

    /// Waits for all work, and reports the failures that dropping would ignore.
    pub fn finish(&mut self) -> Result<()> {
        self.wait()?;
        self.scratch.as_mut().map_or(Ok(()), |scratch| scratch.mapping.unmap())
    }

    fn wait(&mut self) -> Result<()> {
        self.lanes.iter().try_for_each(|lane| lane.stream.finish())?;
        self.return_lanes();
        Ok(())
    }

    /// Makes `span` the staging, once `free` has passed.
    pub fn stage_in(&mut self, span: Span, free: Events) {
        self.staging = span.non_empty().map(|span| StagingRing::new(span, free));
    }

    /// The lanes after the first take turns to unpack what is on the device already.
    pub fn unpack_lane(&self) -> &Lane {
        let turn = self.unpacks.fetch_add(1, Relaxed).checked_rem(self.lanes.len() - 1);
        &self.lanes[turn.map_or(0, |turn| 1 + turn)]
    }

    /// Which of `lanes` takes the copies of a switch's next batch.
    ///
    /// A copy engine serves one stream for as long as that has work, so a model's own copy, as for
    /// `.item()`, would wait for the whole switch. It gets its turn when one lane hands over to the other.
    pub(super) fn copy_lane<'a>(&self, lanes: &'a [Lane]) -> Result<&'a Lane> {
        let Some(second) = lanes.get(2) else { return Ok(&lanes[0]) };
        let (both, batch) = ([&lanes[0], second], self.batches_copied.fetch_add(1, Relaxed));
        let turn = batch / BATCHES_IN_A_TURN % 2;
        if batch.is_multiple_of(BATCHES_IN_A_TURN) {
            both[turn].stream.wait_for(&both[1 - turn].stream.record()?)?;
        }
        Ok(both[turn])
    }

    fn return_lanes(&mut self) {
        // The CPU's buffers are cheap to make, and are part of what a pause should give back.
        if self.device.traits.is_host {
            (self.lanes, self.survey_buffer) = Default::default();
        }
        // The order is reversed so that the next transfer gets the lanes that have slots already.
        self.device.idle_lanes.lock().extend(self.lanes.drain(..).rev());
        if let Some(buffer) = self.survey_buffer.take() {
            let _other = self.device.idle_survey_buffer.lock().replace(buffer);
        }
    }
}

impl Drop for Transfer {
    fn drop(&mut self) {
        for lane in &self.lanes {
            let _ = lane.stream.finish();
        }
        self.return_lanes();
    }
}

/// One transfer for each device. All the heaps on one side of a switch share these, so the staging
/// does not grow with their number, and no heap waits on the host for the heap before it.
pub(crate) struct Transfers(BTreeMap<DeviceId, Transfer>);

impl Transfers {
    pub fn begin<'a>(heaps: impl IntoIterator<Item = (&'a Arc<Device>, Needs)>) -> Result<Self> {
        let mut most = BTreeMap::<_, (_, Needs)>::new();
        for (device, needs) in heaps.into_iter().filter(|(_, needs)| needs.lanes > 0) {
            let (_, all) = most.entry(device.id).or_insert((device, needs));
            *all = Needs {
                lanes: all.lanes.max(needs.lanes),
                staging: all.staging.max(needs.staging),
                has_key: all.has_key || needs.has_key,
            };
        }
        let begin = |(id, (device, needs))| Ok((id, Transfer::begin(device, needs)?));
        most.into_iter().map(begin).collect::<Result<_>>().map(Self)
    }

    pub fn on(&mut self, device: &Device) -> Result<&mut Transfer> {
        self.0.get_mut(&device.id).ok_or_else(|| Error::Internal("a transfer was not begun".into()))
    }

    /// The first half of [`Self::finish`], which tells whether the copies have completed.
    pub fn wait(&mut self) -> Result<()> {
        self.0.values_mut().try_for_each(Transfer::wait)
    }

    pub fn finish(mut self) -> Result<()> {
        self.0.values_mut().try_for_each(Transfer::finish)
    }
}
