//! The reader's side of a copy.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, Shutdown};
use rustix::process::{PidfdFlags, pidfd_open};

use super::window::{SLOTS, Window};
use super::{Reply, Request};
use crate::base::error::{Error, Result};
use crate::base::units::{Address, Bytes, PAGE, Span};
use crate::driver::{Device, DeviceId, Reservation, Stream, Work};
use crate::ipc::wire::{self, Name, Ticket};
use crate::store::{Part, batches};

/// As many as fit in a packet.
const TICKETS_AT_ONCE: usize = 32;

/// A chunk, the number of its block, and its parts that are wanted.
type Wanted = ((usize, Span), Vec<Part>);

/// Blocks of other processes, whose tags are held until this is dropped.
///
/// Each block has addresses in this process, with no memory, from which [`crate::Ipc::read`] copies.
pub struct RemoteBlocks {
    host: Arc<Device>,
    addresses: Reservation,
    /// In the order of their tickets, which is that of their addresses here.
    blocks: Vec<Block>,
    owners: Mutex<BTreeMap<Name, Owner>>,
}

struct Block {
    start: Address,
    ticket: Ticket,
    /// The owner's name for the block's device.
    device: DeviceId,
    /// Its number among the blocks of its owner.
    number: usize,
}

impl RemoteBlocks {
    pub(in crate::ipc) fn open(host: &Arc<Device>, tickets: &[(&[u8], DeviceId)]) -> Result<Self> {
        let parse = |&(ticket, device)| Ok((Ticket::from_bytes(ticket)?, device));
        let tickets = tickets.iter().map(parse).collect::<Result<Vec<_>>>()?;
        let total: Bytes = tickets.iter().map(|(ticket, _)| ticket.block().len()).sum();
        let addresses = Reservation::new(host, total.max(PAGE))?;
        let (mut next, mut by_owner) = (addresses.span().start, BTreeMap::<_, Vec<_>>::new());
        let place = |(ticket, device): (Ticket, _)| {
            let (start, all) = (next, by_owner.entry(ticket.owner).or_default());
            next = start + ticket.block().len();
            all.push(ticket);
            Block { start, ticket, device, number: all.len() - 1 }
        };
        let blocks = tickets.into_iter().map(place).collect();
        // All readers take their holds in the order of the owners' names, so none waits for another.
        let begin = |(name, tickets): (Name, Vec<_>)| Ok((name, Owner::begin(name, &tickets)?));
        let owners = Mutex::new(by_owner.into_iter().map(begin).collect::<Result<_>>()?);
        Ok(Self { host: host.clone(), addresses, blocks, owners })
    }

    /// Where each block is in this process.
    pub fn starts(&self) -> impl Iterator<Item = Address> {
        self.blocks.iter().map(|block| block.start)
    }

    /// Fails unless all that has been read is what the blocks had from the start until now.
    pub fn verify(&self) -> Result<()> {
        let owners = self.owners.lock();
        owners.values().for_each(|owner| owner.line.send(&Request::End));
        owners.values().try_for_each(|owner| owner.line.receive().map(drop)).map_err(unfinished)
    }

    pub(in crate::ipc) fn contains(&self, address: Address) -> bool {
        self.addresses.span().contains(address)
    }

    /// # Safety
    /// As for [`crate::Core::read`].
    pub(in crate::ipc) unsafe fn read(
        &self,
        copies: &[(Span, Address)],
        target: &Arc<Device>,
        stream: Stream,
    ) -> Result<()> {
        let mut by_source = BTreeMap::<_, BTreeMap<_, Vec<_>>>::new();
        for (copy, &(span, to)) in copies.iter().enumerate() {
            let block = &self.blocks[self.blocks.partition_point(|b| b.start <= span.start) - 1];
            let whole = block.ticket.block();
            let span = Span::new(whole.start + (span.start - block.start), span.len());
            let wanted = by_source.entry((block.ticket.owner, block.device)).or_default();
            for from in span.split_aligned(PAGE) {
                let chunk = from.round_out(PAGE).intersect(whole).expect("a copy is in its block");
                let part = Part { from, to: to + (from.start - span.start), copy };
                wanted.entry((block.number, chunk)).or_default().push(part);
            }
        }
        let mut owners = self.owners.lock();
        for ((name, source), wanted) in by_source {
            let owner = owners.get_mut(&name).expect("each block has an owner");
            let wanted: Vec<_> = wanted.into_iter().collect();
            let window = owner.window(wanted[0].0.0, source, target, &self.host);
            // SAFETY: as the caller promises.
            let read = |window| unsafe { owner.read(window, &wanted, target, stream) };
            window.and_then(read).map_err(unfinished)?;
        }
        Ok(())
    }
}

fn unfinished(error: Error) -> Error {
    error.during(
        "finish copying another process's tensors, so the target may be partly written".into(),
    )
}

struct Owner {
    line: Line,
    /// Each window's number and mapping, by the devices of the source and the target.
    windows: BTreeMap<(DeviceId, DeviceId), (usize, Window)>,
    windows_made: usize,
}

impl Owner {
    fn begin(name: Name, tickets: &[Ticket]) -> Result<Self> {
        let line = Line::connect(name).map_err(Error::OwnerGone)?;
        let additions = tickets.chunks(TICKETS_AT_ONCE).map(|some| Request::Add(some.into()));
        for request in additions.chain([Request::Begin]) {
            line.send(&request);
            line.receive()?;
        }
        Ok(Self { line, windows: BTreeMap::new(), windows_made: 0 })
    }

    /// The key of the window from `block`, which is on `source`, to `target`.
    fn window(
        &mut self,
        block: usize,
        source: DeviceId,
        target: &Arc<Device>,
        host: &Arc<Device>,
    ) -> Result<(DeviceId, DeviceId)> {
        let (key, mut on_host) = ((source, target.id), target.traits.is_host);
        while !self.windows.contains_key(&key) {
            self.line.send(&Request::Window { block, on_host });
            let (Reply::Window { on_host: is_on_host, slot }, Some(descriptor)) =
                self.line.receive()?
            else {
                return Err(Error::system("recvmsg")(Errno::MFILE));
            };
            if is_on_host && source != DeviceId::Cpu && !target.traits.is_host {
                tracing::warn!("a copy goes through the host: the GPUs are full, or are no peers");
            }
            match Window::import(if is_on_host { host } else { target }, descriptor.as_fd(), slot) {
                Ok(window) => _ = self.windows.insert(key, (self.windows_made, window)),
                Err(error) if is_on_host => return Err(error),
                Err(_) => on_host = true,
            }
            self.windows_made += 1;
        }
        Ok(key)
    }

    /// # Safety
    /// As for [`crate::Core::read`].
    unsafe fn read(
        &self,
        key: (DeviceId, DeviceId),
        wanted: &[Wanted],
        target: &Device,
        stream: Stream,
    ) -> Result<()> {
        let (number, window) = &self.windows[&key];
        let batches: Vec<_> = batches(wanted, window.slot, |((_, chunk), _)| chunk.len()).collect();
        let ask = |slot: usize| {
            let page = |&((block, chunk), _): &Wanted| (block, chunk.start.round_down(PAGE).0);
            if let Some(chunks) = batches.get(slot).map(|batch| batch.iter().map(page).collect()) {
                self.line.send(&Request::Fill { window: *number, slot, chunks });
            }
        };
        (0..SLOTS).for_each(ask);
        for (slot, batch) in batches.iter().enumerate() {
            self.line.receive()?;
            let (mut next, mut in_slot) = (window.slot(slot).start, Vec::new());
            for ((_, chunk), parts) in *batch {
                in_slot.extend(parts.iter().map(|part| part.moved(*chunk, next)));
                next = next + chunk.len();
            }
            // SAFETY: the caller vouches for the destinations, and the slot is ours until we ask again.
            let submit =
                |(from, to)| unsafe { target.backend.submit(stream, Work::Copy(from, to)) };
            let submitted = Part::copies(&in_slot).try_for_each(submit);
            submitted.and(target.backend.finish(stream))?;
            ask(slot + SLOTS);
        }
        Ok(())
    }
}

/// The socket of one copy.
struct Line {
    socket: OwnedFd,
    /// It tells of the owner's end, which the socket does not while a child of the owner's has it open.
    process: Option<OwnedFd>,
}

impl Line {
    fn connect(name: Name) -> io::Result<Self> {
        let (server, (socket, theirs)) = (wire::connect(name)?, wire::socket_pair()?);
        let process = match wire::peer_of(&server).map(|pid| pidfd_open(pid, PidfdFlags::empty())) {
            Some(Err(Errno::SRCH)) => return Err(Errno::SRCH.into()),
            process => process.and_then(std::result::Result::ok),
        };
        wire::send(&server, &wire::Request::Copy, Some(theirs.as_fd()))?;
        Ok(Self { socket, process })
    }

    /// It never waits, because few requests are unanswered. A failure shows in place of the reply.
    fn send(&self, request: &Request) {
        let _ = wire::send(&self.socket, request, None);
    }

    fn receive(&self) -> Result<(Reply, Option<OwnedFd>)> {
        let watched: Vec<_> =
            [&self.socket].into_iter().chain(&self.process).map(AsFd::as_fd).collect();
        let received = match wire::first_readable(&watched, wire::PATIENCE) {
            Some(0) => wire::receive(&self.socket, RecvFlags::empty()),
            Some(_) => Err(Errno::SRCH.into()),
            None => Err(io::ErrorKind::TimedOut.into()),
        };
        match received.map_err(Error::OwnerGone)? {
            (Reply::Refused(reason), _) => Err(Error::InvalidState(reason)),
            reply => Ok(reply),
        }
    }
}

impl Drop for Line {
    /// A child of this process may have the socket open too.
    fn drop(&mut self) {
        let _ = net::shutdown(&self.socket, Shutdown::Both);
    }
}
