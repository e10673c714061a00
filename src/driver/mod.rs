//! The back ends, and the resources that they hand out as RAII types.

mod backend;
mod capture;
mod cuda;
mod device;
mod host;
mod ledger;
mod memory;
mod null;
mod stream;

use std::sync::Arc;

pub use self::backend::{
    Backend, Handle, HeapTraits, Place, RESERVATION_UNIT, RawEvent, Traits, Work,
};
pub(crate) use self::capture::NoCapture;
use self::cuda::CudaBackend;
pub(crate) use self::device::{Device, distinct};
use self::host::HostBackend;
pub use self::ledger::{Class, Gauge, Ledger, Meter};
pub(crate) use self::memory::{Mapping, Memory, Pinned, Reservation, Scratch, memory_calls};
pub(crate) use self::null::NullBackend;
pub(crate) use self::stream::{Event, Lane, OwnedStream};
use crate::base::error::Result;
pub use crate::base::ids::{DeviceId, Devices, Stream};
pub use crate::base::units::PAGE;

/// The real back end for `device`.
pub fn open(device: DeviceId) -> Result<Arc<dyn Backend>> {
    Ok(match device {
        DeviceId::Cpu => Arc::new(HostBackend),
        DeviceId::Cuda(index) => Arc::new(CudaBackend::open(index)?),
    })
}
