//! The receiver's side.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;
use rustix::net::RecvFlags;

use super::Spans;
use super::wire::{self, Name, Reply, Request, Ticket};
use crate::base::error::{Error, Result};
use crate::base::units::{Address, Span};
use crate::driver::{Device, Mapping, Memory, Reservation};

/// Another process's block, mapped in this one. End it with [`crate::Core::close_import`].
pub struct Import {
    pub(super) device: Arc<Device>,
    pub(super) span: Span,
    start: Address,
    // Dropped in this order.
    _extents: Vec<(Mapping, Memory)>,
    _addresses: Reservation,
    _receipt: Receipt,
}

impl Import {
    /// Where the block is.
    pub fn start(&self) -> Address {
        self.start
    }
}

/// Tells the owner, when dropped, that it can have an import's extents back.
struct Receipt {
    line: Arc<Line>,
    import: u64,
}

impl Drop for Receipt {
    fn drop(&mut self) {
        let _ = wire::send(&self.line.socket, &Request::Return { import: self.import }, None);
    }
}

/// The connection to one owner, which all imports from it share.
pub(super) struct Line {
    socket: OwnedFd,
    imports: AtomicU64,
    /// Held from a request until its reply.
    asking: Mutex<()>,
    /// A reply has failed to come, and might yet be taken for a later one.
    is_broken: AtomicBool,
}

impl Line {
    pub fn connect(owner: Name) -> Result<Arc<Self>> {
        let socket = wire::connect(owner).map_err(Error::OwnerGone)?;
        let (imports, asking, is_broken) = Default::default();
        Ok(Arc::new(Self { socket, imports, asking, is_broken }))
    }

    pub fn is_sound(&self) -> bool {
        !self.is_broken.load(Relaxed)
    }

    pub fn import(
        self: Arc<Self>,
        device: &Arc<Device>,
        ticket: Ticket,
        spans: &Spans,
    ) -> Result<Import> {
        let receipt = Receipt { import: self.imports.fetch_add(1, Relaxed), line: self };
        let take = |address: Address| {
            let request = Request::Take { import: receipt.import, ticket, address: address.0 };
            let (span, descriptor) = receipt.line.take(&request)?;
            Ok::<_, Error>((span, Memory::import(device, descriptor.as_fd(), span.len())?))
        };
        let (mut whole, first) = take(Address(ticket.start))?;
        let mut memories = vec![first];
        while whole.end < Address(ticket.end) {
            let (span, memory) = take(whole.end)?;
            whole.end = span.end;
            memories.push(memory);
        }

        let addresses = Reservation::new(device, whole.len())?;
        let span = Span::new(addresses.span().start, whole.len());
        let mut next = span.start;
        let mut spans = spans.lock();
        let start = next + (Address(ticket.start) - whole.start);
        let extents = memories.into_iter().map(|memory| {
            let span = Span::new(next, memory.len);
            next = span.end;
            Ok((Mapping::new(&memory, span)?, memory))
        });
        let extents = extents.collect::<Result<_>>()?;
        spans.push((device.id, span));
        let device = device.clone();
        Ok(Import {
            device,
            span,
            start,
            _extents: extents,
            _addresses: addresses,
            _receipt: receipt,
        })
    }

    fn take(&self, request: &Request) -> Result<(Span, OwnedFd)> {
        let _asking = self.asking.lock();
        if !self.is_sound() {
            return Err(Error::OwnerGone(io::ErrorKind::TimedOut.into()));
        }
        let sent = wire::send(&self.socket, request, None);
        let reply = sent.and_then(|()| wire::receive(&self.socket, RecvFlags::empty()));
        self.is_broken.store(reply.is_err(), Relaxed);
        match reply.map_err(Error::OwnerGone)? {
            (Reply::Extent { start, end }, Some(descriptor)) => {
                Ok((Span::between(Address(start), Address(end)), descriptor))
            }
            (Reply::Extent { .. }, None) => Err(Error::system("recvmsg")(rustix::io::Errno::MFILE)),
            (Reply::Refused(reason), _) => Err(Error::InvalidState(reason)),
        }
    }
}
