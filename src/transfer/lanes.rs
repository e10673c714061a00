//! The lanes and the staging memory of one transfer.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::Shape;
use crate::base::error::{Error, Result};
use crate::base::units::{Address, Bytes, Span};
use crate::driver::{Device, DeviceId, Event, Lane, Pinned, Scratch, Work};

/// Does ahead of time what would stall a pause, or fail on a full device: compiles the kernels and
/// creates streams. A pause tries again for whatever is missing.
pub(crate) fn prepare(device: &Device) {
    device.has_kernels();
    let missing = Shape::RING.lanes.saturating_sub(device.idle_lanes.lock().len());
    let lanes: Vec<_> = (0..missing).map_while(|_| Lane::new(device).ok()).collect();
    device.idle_lanes.lock().splice(..0, lanes);
}

/// What a transfer would like to have. It can do with one lane and no staging.
#[derive(Clone, Copy, Default)]
pub(crate) struct Needs {
    pub lanes: usize,
    pub staging: Bytes,
}

impl Needs {
    pub const ONE_LANE: Self = Self { lanes: 1, staging: Bytes::ZERO };
}

/// Dropping a transfer waits for its work, so the memory that the work names need only outlive it.
pub(crate) struct Transfer {
    pub(super) device: Arc<Device>,
    pub(super) lanes: Vec<Lane>,
    pub(super) survey_buffer: Option<Pinned>,
    /// The fingerprint key has been copied to the end of the staging.
    pub(super) has_key: bool,
    /// How many lanes the last heap has used.
    lanes_in_use: usize,
    staging: Option<Scratch>,
}

impl Transfer {
    pub fn begin(device: &Arc<Device>, needs: Needs) -> Result<Self> {
        let mut transfer = Self {
            device: device.clone(),
            lanes: Vec::new(),
            survey_buffer: None,
            has_key: false,
            lanes_in_use: 0,
            staging: None,
        };
        while transfer.lanes.len() < needs.lanes.max(1) {
            let idle = device.idle_lanes.lock().pop();
            match idle.map_or_else(|| Lane::new(device), Ok) {
                Ok(lane) => transfer.lanes.push(lane),
                Err(error) if transfer.lanes.is_empty() => return Err(error),
                Err(_) => break,
            }
        }
        if needs.staging > Bytes::ZERO {
            transfer.staging = Scratch::new(device, needs.staging)?;
            if transfer.staging.is_none() {
                tracing::info!("{} has no room for {} of staging", device.id, needs.staging);
            }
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
        self.staging.as_mut().map_or(Ok(()), |staging| staging.mapping.unmap())
    }

    fn wait(&mut self) -> Result<()> {
        self.lanes.iter().try_for_each(|lane| lane.stream.finish())?;
        self.return_lanes();
        Ok(())
    }

    pub(super) fn staging(&self) -> Option<Span> {
        self.staging.as_ref().map(|staging| staging.mapping.span())
    }

    /// Gets ready for a heap of this shape. Its slots of staging may overlap any of the last heap's,
    /// so its lanes wait for the last heap's lanes. Returns the shape that there are lanes for.
    pub(super) fn reshape(&mut self, shape: Shape) -> Result<Shape> {
        let lanes = shape.lanes.min(self.lanes.len());
        let before = std::mem::replace(&mut self.lanes_in_use, lanes);
        if before > 0 && before.max(lanes) > 1 {
            let first = &self.lanes[0].stream;
            self.lanes[1..before].iter().try_for_each(|it| first.wait_for(&it.stream.record()?))?;
            let all_done = first.record()?;
            self.lanes[1..lanes].iter().try_for_each(|lane| lane.stream.wait_for(&all_done))?;
        }
        Ok(Shape { lanes, ..shape })
    }

    /// The slot of staging of each of the shape's lanes.
    pub(super) fn slots(&self, shape: Shape) -> impl Iterator<Item = Option<Address>> + use<> {
        let staging = self.staging().filter(|staging| staging.len() >= shape.staging());
        (0..shape.lanes).map(move |index| staging.map(|span| span.start + shape.slot * index))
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
