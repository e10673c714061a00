//! Blocks that behave like `cudaMalloc`'s: any stream may use one at once, and freeing it waits.

use crate::base::error::{Error, Result};
use crate::base::units::{Address, Bytes};
use crate::driver::{Class, DeviceId};
use crate::runtime::core::{Core, Freed, Route};

/// A resident block that no queued work is still using.
pub fn allocate(core: &Core, route: &Route, device: DeviceId, len: Bytes) -> Result<Address> {
    let stream = core.device(device)?.idle_stream()?;
    let start = core.allocate(route, device, stream.id(), len)?;
    // The stream may have been made to wait for the stream that had this memory.
    stream.finish().inspect_err(|_| _ = core.free(start))?;
    Ok(start)
}

/// Waits for the device, frees the block at `start`, and gives a large one's memory back.
pub fn free(core: &Core, start: Address) -> Result<()> {
    let unknown = || Error::InvalidArgument(format!("{:#x} is no block's start", start.0));
    let heap = core.heap_at(start).ok_or_else(unknown)?;
    heap.device.synchronize()?;
    if !matches!(core.free(start), Freed::Block(..)) {
        return Err(unknown());
    }
    if heap.kind.class == Class::Large {
        // What fails to go now stays idle, for the next trim.
        let _ = heap.check_out().trim();
    }
    Ok(())
}
