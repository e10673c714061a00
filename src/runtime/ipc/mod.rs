//! Blocks in other processes.
//!
//! The owner hands out a descriptor for each extent over a Unix socket, and keeps the extent until
//! the receiver says that it is done, or its socket closes. So a receiver that is killed leaks
//! nothing, and neither side needs the right to trace the other.

mod client;
mod server;
mod wire;

use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

pub use self::client::Import;
use self::client::Line;
use self::server::{Server, Supplier};
pub(crate) use self::wire::is_ticket;
use self::wire::{Name, Ticket};
use crate::base::error::{Error, Result};
use crate::base::system;
use crate::base::units::{Address, Bytes, Span};
use crate::driver::{Device, DeviceId};
use crate::heap::Secret;

/// What another process needs to map a block.
pub struct Export {
    /// For [`crate::Core::import`]. It is the same for as long as the block lives.
    pub ticket: Vec<u8>,
    /// Of the exported address, within the block.
    pub offset: Bytes,
}

/// Where imports are mapped. It is locked while one is mapped, so that no new peer misses it.
type Spans = Mutex<Vec<(DeviceId, Span)>>;

#[derive(Default)]
pub(crate) struct Ipc {
    /// Started by the first export.
    server: Mutex<Option<Arc<Server>>>,
    lines: Mutex<FxHashMap<Name, Weak<Line>>>,
    spans: Spans,
    /// Closed during a graph capture, and still mapped.
    overdue: Mutex<Vec<Import>>,
}

impl Ipc {
    pub fn ticket(&self, block: Span, secret: Secret, supplier: impl Supplier) -> Result<Vec<u8>> {
        let owner = match &mut *self.server.lock() {
            Some(server) => server.name,
            none => none.insert(Server::start(random()?, Arc::new(supplier))?).name,
        };
        Ticket { owner, start: block.start.0, end: block.end.0, secret }.to_bytes()
    }

    pub fn import(&self, device: &Arc<Device>, ticket: &[u8]) -> Result<Import> {
        let ticket = Ticket::from_bytes(ticket)?;
        let mut lines = self.lines.lock();
        lines.retain(|_, line| line.upgrade().is_some_and(|line| line.is_sound()));
        let known = lines.get(&ticket.owner).and_then(Weak::upgrade);
        let line = known.map_or_else(|| Line::connect(ticket.owner), Ok)?;
        lines.insert(ticket.owner, Arc::downgrade(&line));
        drop(lines);
        line.import(device, ticket, &self.spans)
    }

    pub fn is_imported(&self, address: Address) -> bool {
        self.spans.lock().iter().any(|(_, span)| span.contains(address))
    }

    /// Lets `peer` reach the imports on `device`.
    pub fn share(&self, device: &Device, peer: DeviceId) -> Result<()> {
        let spans = self.spans.lock();
        let mut own = spans.iter().filter(|(id, _)| *id == device.id);
        own.try_for_each(|&(_, span)| device.backend.share(peer, &[span]))
    }

    pub fn close(&self, import: Import) {
        self.spans.lock().retain(|&(_, span)| span != import.span);
        self.overdue.lock().push(import);
        self.close_overdue();
    }

    /// Takes note of all that receivers have let go by now. The caller holds no heap's lock.
    pub fn catch_up(&self) {
        self.close_overdue();
        let server = self.server.lock().clone();
        server.inspect(|server| server.catch_up());
    }

    fn close_overdue(&self) {
        let mut imports = std::mem::take(&mut *self.overdue.lock());
        imports.retain(|import| matches!(import.device.synchronize(), Err(Error::Capturing(_))));
        self.overdue.lock().append(&mut imports);
    }
}

pub(crate) fn random() -> Result<[u64; 2]> {
    let mut bytes = [0; 16];
    system::random::fill(&mut bytes)?;
    Ok(bytemuck::cast(bytes))
}
