//! Blocks in other processes.
//!
//! The owner hands out a descriptor for each extent over a Unix socket, and keeps the extent until
//! the receiver says that it is done, or its socket closes. So a receiver that is killed leaks
//! nothing, and neither side needs the right to trace the other.

mod client;
mod copy;
mod server;
mod wire;

use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

pub use self::client::Import;
use self::client::Line;
pub use self::copy::RemoteBlocks;
use self::server::Server;
pub(crate) use self::wire::is_ticket;
use self::wire::{Name, Ticket};
use crate::base::error::{Error, Result};
use crate::base::system;
use crate::base::units::{Address, Bytes, Span};
use crate::driver::{Device, DeviceId, Stream};
use crate::runtime::core::{Core, Sharer};

/// What another process needs to map a block.
pub struct Export {
    /// For [`Ipc::import`]. It is the same for as long as the block lives.
    pub ticket: Vec<u8>,
    /// Of the exported address, within the block.
    pub offset: Bytes,
}

/// Where imports are mapped. It is locked while one is mapped, so that no new peer misses it.
type Spans = Mutex<Vec<(DeviceId, Span)>>;

/// The blocks that one core has sent and received.
pub struct Ipc {
    core: Arc<Core>,
    /// Started by the first export.
    server: Mutex<Option<Arc<Server>>>,
    lines: Mutex<FxHashMap<Name, Weak<Line>>>,
    spans: Spans,
    /// Closed during a graph capture, and still mapped.
    overdue: Mutex<Vec<Import>>,
    remote: Mutex<Vec<Weak<RemoteBlocks>>>,
}

impl Ipc {
    /// A core has at most one.
    pub fn new(core: &Arc<Core>) -> Arc<Self> {
        let (server, lines, spans, overdue, remote) = Default::default();
        let ipc = Arc::new(Self { core: core.clone(), server, lines, spans, overdue, remote });
        let _ = core.sharer.set(Arc::<Self>::downgrade(&ipc));
        ipc
    }

    /// Lets processes of this user map or copy the block around `address`, until it is freed.
    pub fn export(&self, address: Address) -> Result<Export> {
        let heap = self.core.heap_at(address);
        let heap = heap.ok_or_else(|| Error::InvalidArgument("the tensor is in no tag".into()))?;
        let export = || {
            let (block, secret) = heap.lock().export(address, random()?)?;
            let owner = match &mut *self.server.lock() {
                Some(server) => server.name,
                none => none.insert(Server::start(random()?, Arc::downgrade(&self.core))?).name,
            };
            let ticket = Ticket { owner, start: block.start.0, end: block.end.0, secret };
            Ok(Export { ticket: ticket.to_bytes()?, offset: address - block.start })
        };
        export()
            .map_err(|error: Error| error.during(format!("share a tensor of tag {:?}", heap.tag())))
    }

    /// Maps the block that another process has exported. Its pauses leave that memory in place.
    pub fn import(&self, device: DeviceId, ticket: &[u8]) -> Result<Import> {
        let import = self.connect_and_import(self.core.device(device)?, ticket);
        import.map_err(|error| error.during("receive a tensor from another process".into()))
    }

    fn connect_and_import(&self, device: &Arc<Device>, ticket: &[u8]) -> Result<Import> {
        let ticket = Ticket::from_bytes(ticket)?;
        let mut lines = self.lines.lock();
        lines.retain(|_, line| line.upgrade().is_some_and(|line| line.is_sound()));
        let known = lines.get(&ticket.owner).and_then(Weak::upgrade);
        let line = known.map_or_else(|| Line::connect(ticket.owner), Ok)?;
        lines.insert(ticket.owner, Arc::downgrade(&line));
        drop(lines);
        line.import(device, ticket, &self.spans)
    }

    /// Begins a copy from the blocks that other processes have exported. Each ticket comes with the
    /// device that its owner has the block on.
    pub fn open(&self, tickets: &[(&[u8], DeviceId)]) -> Result<Arc<RemoteBlocks>> {
        let blocks = RemoteBlocks::open(self.core.device(DeviceId::Cpu)?, tickets).map(Arc::new);
        let blocks = blocks.map_err(|error| error.during("copy another process's state".into()))?;
        let mut remote = self.remote.lock();
        remote.retain(|known| known.strong_count() > 0);
        remote.push(Arc::downgrade(&blocks));
        Ok(blocks)
    }

    /// As [`Core::read`], except that a span may also lie within one of some [`RemoteBlocks`].
    ///
    /// # Safety
    /// As for [`Core::read`].
    pub unsafe fn read(
        &self,
        mut copies: Vec<(Span, Address)>,
        device: DeviceId,
        stream: Stream,
    ) -> Result<()> {
        let remote: Vec<_> = self.remote.lock().iter().filter_map(Weak::upgrade).collect();
        for blocks in remote {
            let own: Vec<_> = copies.extract_if(.., |copy| blocks.contains(copy.0.start)).collect();
            if !own.is_empty() {
                // SAFETY: as the caller promises.
                unsafe { blocks.read(&own, self.core.device(device)?, stream) }?;
            }
        }
        // SAFETY: as the caller promises.
        unsafe { self.core.read(&copies, device, stream) }
    }

    /// Whether `address` is in memory that another process owns.
    pub fn is_imported(&self, address: Address) -> bool {
        self.spans.lock().iter().any(|(_, span)| span.contains(address))
    }

    /// Waits for the device and unmaps `import`. During a graph capture, a later call does that.
    pub fn close(&self, import: Import) {
        self.spans.lock().retain(|&(_, span)| span != import.span);
        self.overdue.lock().push(import);
        self.close_overdue();
    }

    fn close_overdue(&self) {
        let mut imports = std::mem::take(&mut *self.overdue.lock());
        imports.retain(|import| matches!(import.device.synchronize(), Err(Error::Capturing(_))));
        self.overdue.lock().append(&mut imports);
    }
}

impl Sharer for Ipc {
    fn catch_up(&self) {
        self.close_overdue();
        let server = self.server.lock().clone();
        server.inspect(|server| server.catch_up());
    }

    fn share(&self, device: &Device, peer: DeviceId) -> Result<()> {
        let spans = self.spans.lock();
        let mut own = spans.iter().filter(|(id, _)| *id == device.id);
        own.try_for_each(|&(_, span)| device.backend.share(peer, &[span]))
    }
}

fn random() -> Result<[u64; 2]> {
    let mut bytes = [0; 16];
    system::random::fill(&mut bytes)?;
    Ok(bytemuck::cast(bytes))
}
