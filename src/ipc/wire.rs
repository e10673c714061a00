//! What two processes say to each other: one JSON value in each packet, with at most one descriptor.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use rustix::process::Pid;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::base::error::{Error, Result};
use crate::base::units::{Address, Span};
use crate::heap::Secret;

const FAMILY: &[u8] = b"tms-ipc-";
const PREFIX: &[u8] = b"tms-ipc-1";

/// An owner answers only between switches of the tag. One that has died may never, because a child
/// that it forked keeps its socket open.
pub(super) const PATIENCE: Duration = Duration::from_secs(120);

/// Of an owner's socket.
pub(super) type Name = [u64; 2];

/// Addresses are the owner's.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Ticket {
    pub owner: Name,
    pub start: usize,
    pub end: usize,
    pub secret: Secret,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Request {
    /// Add the extent at `address` to the receiver's import of this number.
    Take { import: u64, ticket: Ticket, address: usize },
    /// That import is unmapped. There is no reply.
    Return { import: u64 },
    /// Serve a [copy](super::copy) on the socket that comes with this. There is no reply.
    Copy,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Reply {
    Extent { start: usize, end: usize },
    Refused(String),
}

/// Whether some version of tms made `handle`.
pub(crate) fn is_ticket(handle: &[u8]) -> bool {
    handle.starts_with(FAMILY)
}

impl Ticket {
    pub fn block(self) -> Span {
        Span::between(Address(self.start), Address(self.end))
    }

    pub fn to_bytes(self) -> Result<Vec<u8>> {
        let json = serde_json::to_vec(&self).map_err(|error| Error::Internal(error.to_string()))?;
        Ok([PREFIX, &json].concat())
    }

    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let ticket = bytes.strip_prefix(PREFIX).and_then(|json| serde_json::from_slice(json).ok());
        ticket.filter(|ticket: &Self| ticket.start < ticket.end).ok_or_else(|| {
            Error::InvalidArgument("its handle is damaged, or from a newer version of tms".into())
        })
    }
}

pub(super) fn socket() -> io::Result<OwnedFd> {
    Ok(net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?)
}

pub(super) fn socket_pair() -> io::Result<(OwnedFd, OwnedFd)> {
    Ok(net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?)
}

pub(super) fn connect(owner: Name) -> io::Result<OwnedFd> {
    let (socket, address) = (socket()?, address(owner)?);
    set_socket_timeout(&socket, Timeout::Send, Some(PATIENCE))?;
    set_socket_timeout(&socket, Timeout::Recv, Some(PATIENCE))?;
    retry_on_intr(|| net::connect(&socket, &address))?;
    Ok(socket)
}

/// The process that listens at the other end, unless it is in a namespace that this one cannot see.
/// The kernel then gives 0, which rustix's own call would take for a process.
pub(super) fn peer_of(socket: &OwnedFd) -> Option<Pid> {
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let (socket, mut len) = (socket.as_raw_fd(), size_of_val(&peer) as libc::socklen_t);
    let out = (&raw mut peer).cast();
    // SAFETY: the call only writes its outputs.
    unsafe { libc::getsockopt(socket, libc::SOL_SOCKET, libc::SO_PEERCRED, out, &raw mut len) };
    Pid::from_raw(peer.pid)
}

/// Waits until one of `descriptors` can be read or has closed, and gives the first such.
pub(super) fn first_readable(descriptors: &[BorrowedFd<'_>], patience: Duration) -> Option<usize> {
    let mut polled: Vec<_> = descriptors.iter().map(|fd| PollFd::new(fd, PollFlags::IN)).collect();
    let deadline = Instant::now() + patience;
    let left = || deadline.saturating_duration_since(Instant::now()).try_into().ok();
    retry_on_intr(|| poll(&mut polled, left().as_ref())).ok()?;
    polled.iter().position(|polled| !polled.revents().is_empty())
}

/// An abstract one, which leaves no file behind.
pub(super) fn address([high, low]: Name) -> io::Result<SocketAddrUnix> {
    Ok(SocketAddrUnix::new_abstract_name(format!("tms-{high:016x}{low:016x}").as_bytes())?)
}

pub(super) fn send(
    socket: impl AsFd,
    message: &impl Serialize,
    descriptor: Option<BorrowedFd<'_>>,
) -> io::Result<()> {
    let packet = serde_json::to_vec(message)?;
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if descriptor.is_some() {
        control.push(SendAncillaryMessage::ScmRights(descriptor.as_slice()));
    }
    let parts = [IoSlice::new(&packet)];
    retry_on_intr(|| net::sendmsg(&socket, &parts, &mut control, SendFlags::NOSIGNAL))?;
    Ok(())
}

pub(super) fn receive<T: DeserializeOwned>(
    socket: impl AsFd,
    flags: RecvFlags,
) -> io::Result<(T, Option<OwnedFd>)> {
    let mut packet = [0; 8192];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let flags = flags | RecvFlags::CMSG_CLOEXEC;
    let receive =
        || net::recvmsg(&socket, &mut [IoSliceMut::new(&mut packet)], &mut control, flags);
    let len = retry_on_intr(receive)?.bytes;
    let descriptor = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
        _ => None,
    });
    match len {
        0 => Err(io::ErrorKind::ConnectionReset.into()),
        _ => Ok((serde_json::from_slice(&packet[..len])?, descriptor)),
    }
}
