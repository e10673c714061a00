//! Sharing blocks with other processes.

use std::sync::Arc;

use super::Core;
use crate::base::error::{Error, Result};
use crate::base::units::Address;
use crate::driver::DeviceId;
use crate::heap::{Piece, Secret};
use crate::runtime::ipc::{self, Export, Import};

impl Core {
    /// Lets processes of this user map the block around `address`, until it is freed.
    pub fn export(self: &Arc<Self>, address: Address) -> Result<Export> {
        let heap = self.heap_at(address);
        let heap = heap.ok_or_else(|| Error::InvalidArgument("the tensor is in no tag".into()))?;
        let export = || {
            let (block, secret) = heap.lock().export(address, ipc::random()?)?;
            let core = Arc::downgrade(self);
            let supplier = move |start, secret, address| match core.upgrade() {
                Some(core) => core.hand_out(start, secret, address),
                None => Err(freed()),
            };
            let ticket = self.ipc.ticket(block, secret, supplier)?;
            Ok(Export { ticket, offset: address - block.start })
        };
        export()
            .map_err(|error: Error| error.during(format!("share a tensor of tag {:?}", heap.tag())))
    }

    /// Maps the block that another process has exported. Its pauses leave that memory in place.
    pub fn import(&self, device: DeviceId, ticket: &[u8]) -> Result<Import> {
        let import = self.ipc.import(self.device(device)?, ticket);
        import.map_err(|error| error.during("receive a tensor from another process".into()))
    }

    /// Whether `address` is in memory that another process owns.
    pub fn is_imported(&self, address: Address) -> bool {
        self.ipc.is_imported(address)
    }

    /// Waits for the device and unmaps `import`; during a graph capture, at a later call.
    pub fn close_import(&self, import: Import) {
        self.ipc.close(import);
    }

    /// The server calls this with a lock held that a trim also takes, so it must not call the host.
    fn hand_out(&self, start: Address, secret: Secret, address: Address) -> Result<Piece> {
        self.require_running()?;
        self.heap_at(start).ok_or_else(freed)?.hand_out((start, secret), address, &self.options()?)
    }
}

fn freed() -> Error {
    Error::InvalidState("it has been freed".into())
}
