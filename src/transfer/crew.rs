//! The lanes and the staging memory of one transfer.

use std::sync::Arc;

use super::Shape;
use crate::backend::Work;
use crate::backup::Ram;
use crate::device::{Device, Marker, Pinned, Queue, Scratch};
use crate::error::Result;
use crate::units::{Address, Bytes, Span};

/// Kept between transfers, because unpinning stalls every thread that uses the device.
pub(crate) struct Lane {
    pub(super) queue: Queue,
    slot: Option<Pinned>,
}

impl Lane {
    fn new(device: &Device) -> Result<Self> {
        Ok(Self { queue: Queue::new(&device.backend)?, slot: None })
    }

    pub(super) fn has_slot(&self) -> bool {
        self.slot.is_some()
    }

    pub(super) fn slot(&mut self, device: &Device) -> Result<&mut [u8]> {
        let slot = if let Some(slot) = self.slot.take() {
            slot
        } else {
            let mut slot = Pinned::not_yet(Shape::RING.slot)?;
            slot.pin(&device.backend)?;
            slot
        };
        Ok(self.slot.insert(slot).pages.as_mut_slice())
    }
}

/// Does ahead of time what would stall a pause, or fail on a full device: compiles the kernels and
/// creates streams. A pause tries again for whatever is missing.
pub(crate) fn prepare(device: &Device) {
    device.has_kernels();
    let missing = Shape::RING.lanes.saturating_sub(device.lanes.lock().len());
    let lanes: Vec<_> = (0..missing).map_while(|_| Lane::new(device).ok()).collect();
    device.lanes.lock().splice(..0, lanes);
}

/// Dropping a crew waits for its work, so what the work names need only outlive the crew.
pub(crate) struct Crew {
    pub(super) device: Arc<Device>,
    pub(super) lanes: Vec<Lane>,
    slot: Bytes,
    staging: Option<Scratch>,
}

impl Crew {
    /// Takes lanes, and `staging` bytes of the device if it has room for them.
    pub(super) fn hire(device: &Arc<Device>, shape: Shape, staging: Bytes) -> Result<Self> {
        let mut crew =
            Self { device: device.clone(), lanes: Vec::new(), slot: shape.slot, staging: None };
        while crew.lanes.len() < shape.lanes {
            let idle = device.lanes.lock().pop();
            match idle.map_or_else(|| Lane::new(device), Ok) {
                Ok(lane) => crew.lanes.push(lane),
                Err(error) if crew.lanes.is_empty() => return Err(error),
                Err(_) => break,
            }
        }
        if staging > Bytes::ZERO {
            crew.staging = Scratch::new(device, staging)?;
            if crew.staging.is_none() {
                tracing::info!("{} has no room for {staging} of staging", device.id);
            }
        }
        Ok(crew)
    }

    /// Copies each span to its address, and waits.
    ///
    /// # Safety
    /// Both sides of every copy are mapped, and nothing else is writing to them.
    pub unsafe fn copy(device: &Arc<Device>, copies: &[(Span, Address)]) -> Result<()> {
        let crew = Self::hire(device, Shape::SINGLE, Bytes::ZERO)?;
        for &(from, to) in copies {
            // SAFETY: as the caller promises, and the crew is gone when we return.
            unsafe { crew.lanes[0].queue.submit(Work::Copy(from, to)) }?;
        }
        crew.dismiss()
    }

    /// Queues the filling of `spans`, which are mapped and which the caller owns.
    pub fn fill(&self, spans: &[Span], byte: u8) -> Result<()> {
        // SAFETY: as the caller promises.
        spans
            .iter()
            .try_for_each(|&span| unsafe { self.lanes[0].queue.submit(Work::Fill(span, byte)) })
    }

    pub fn markers(&self) -> Result<Vec<Marker>> {
        self.lanes.iter().map(|lane| lane.queue.mark()).collect()
    }

    /// Waits for all work, and reports what dropping would keep quiet.
    pub fn dismiss(mut self) -> Result<()> {
        self.lanes.iter().try_for_each(|lane| lane.queue.finish())?;
        self.return_lanes();
        self.staging.as_mut().map_or(Ok(()), |staging| staging.mapping.unmap())
    }

    pub(super) fn staging(&self) -> Option<Span> {
        self.staging.as_ref().map(|staging| staging.mapping.span())
    }

    /// The most stored bytes in one batch. A store may turn out not to be `direct` after hiring.
    pub(super) fn slot_for(&self, direct: Option<&Ram>) -> Bytes {
        if direct.is_some() { self.slot } else { self.slot.min(Shape::RING.slot) }
    }

    /// Each lane with its slot of staging.
    pub(super) fn members(&mut self) -> impl Iterator<Item = (&mut Lane, Option<Address>)> {
        let (staging, len) = (self.staging(), self.slot);
        let slot = move |index| staging.map(|span| span.start + len * index);
        self.lanes.iter_mut().enumerate().map(move |(index, lane)| (lane, slot(index)))
    }

    /// In reverse, so that the next crew gets the lanes that have slots already.
    fn return_lanes(&mut self) {
        // The CPU's slots are cheap to make, and are part of what a pause should give back.
        if self.device.traits.is_host {
            self.lanes.clear();
        }
        self.device.lanes.lock().extend(self.lanes.drain(..).rev());
    }
}

impl Drop for Crew {
    fn drop(&mut self) {
        for lane in &self.lanes {
            let _ = lane.queue.finish();
        }
        self.return_lanes();
    }
}
