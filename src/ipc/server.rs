//! The owner's side: a thread that accepts receivers, and one more for each of them.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, Shutdown, SocketFlags};
use rustix::process::geteuid;

use super::copy;
use super::wire::{self, Name, Reply, Request, Ticket};
use crate::base::error::{Error, Result, contain_panic};
use crate::base::system::parallel;
use crate::base::units::Address;
use crate::heap::Piece;
use crate::pages::Hold;
use crate::runtime::core::Core;

type Receivers = Mutex<Vec<Weak<Receiver>>>;

pub(super) struct Server {
    pub name: Name,
    listener: Arc<OwnedFd>,
    receivers: Arc<Receivers>,
}

impl Server {
    pub fn start(name: Name, core: Weak<Core>) -> Result<Arc<Self>> {
        let listen = || -> io::Result<_> {
            let socket = wire::socket()?;
            net::bind(&socket, &wire::address(name)?)?;
            net::listen(&socket, 128)?;
            Ok(Arc::new(socket))
        };
        let listener = listen().map_err(Error::system("listen"))?;
        let receivers = Arc::<Receivers>::default();
        let server = Self { name, listener: listener.clone(), receivers: receivers.clone() };
        let accept = move || accept_all(&listener, &receivers, &core);
        parallel::named().spawn(accept).map_err(Error::system("pthread_create"))?;
        Ok(Arc::new(server))
    }

    /// Reads what the receivers' threads have not come to yet.
    pub fn catch_up(&self) {
        let receivers: Vec<_> = self.receivers.lock().iter().filter_map(Weak::upgrade).collect();
        for receiver in receivers {
            receiver.answer_all();
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = net::shutdown(&self.listener, Shutdown::Both);
    }
}

fn accept_all(listener: &OwnedFd, receivers: &Receivers, core: &Weak<Core>) {
    loop {
        let socket = match net::accept_with(listener, SocketFlags::CLOEXEC) {
            Ok(socket) => socket,
            Err(Errno::INVAL | Errno::BADF | Errno::NOTSOCK) => return,
            Err(_) => {
                std::thread::sleep(Duration::from_millis(10));
                continue;
            }
        };
        let peer = net::sockopt::socket_peercred(&socket);
        if peer.is_ok_and(|peer| peer.uid == geteuid() || peer.uid.is_root()) {
            let (core, holds) = (core.clone(), Mutex::default());
            let receiver = Arc::new(Receiver { socket, core, holds });
            let mut receivers = receivers.lock();
            receivers.retain(|known| known.strong_count() > 0);
            receivers.push(Arc::downgrade(&receiver));
            // With no thread to spare the socket closes, which the receiver reports.
            let _ = parallel::named().spawn(move || receiver.serve());
        }
    }
}

struct Receiver {
    socket: OwnedFd,
    core: Weak<Core>,
    /// By import.
    holds: Mutex<FxHashMap<u64, Vec<Hold>>>,
}

impl Receiver {
    fn serve(&self) {
        while self.answer_all() {
            let _ = poll(&mut [PollFd::new(&self.socket, PollFlags::IN)], None);
        }
    }

    /// Returns whether the receiver is still there.
    fn answer_all(&self) -> bool {
        let mut holds = self.holds.lock();
        loop {
            match wire::receive(&self.socket, RecvFlags::DONTWAIT) {
                Ok((Request::Return { import }, _)) => drop(holds.remove(&import)),
                Ok((Request::Take { import, ticket, address }, _)) => {
                    let supply = || self.hand_out(ticket, Address(address));
                    holds.entry(import).or_default().extend(self.reply(contain_panic(supply)));
                }
                Ok((Request::Copy, socket)) => {
                    // A copy waits for switches, and this may be the thread of one.
                    if let Some((core, socket)) = self.core.upgrade().zip(socket) {
                        let _ = parallel::named().spawn(move || copy::serve(&core, &socket));
                    }
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return true,
                Err(_) => {
                    holds.clear();
                    return false;
                }
            }
        }
    }

    /// This runs under a lock that a trim also takes, so it must not call the host.
    fn hand_out(&self, Ticket { start, secret, .. }: Ticket, address: Address) -> Result<Piece> {
        let freed = || Error::InvalidState("it has been freed".into());
        let core = self.core.upgrade().ok_or_else(freed)?;
        core.require_running()?;
        let heap = core.heap_at(Address(start)).ok_or_else(freed)?;
        heap.hand_out((Address(start), secret), address, &core.options()?)
    }

    fn reply(&self, piece: Result<Piece>) -> Option<Hold> {
        let sent = piece.and_then(|Piece { span, descriptor, hold }| {
            let reply = Reply::Extent { start: span.start.0, end: span.end.0 };
            let sent = wire::send(&self.socket, &reply, Some(descriptor.as_fd()));
            sent.map(|()| hold).map_err(Error::system("sendmsg"))
        });
        // If this fails too, the receiver has gone, and the next read says so.
        sent.map_err(|error| wire::send(&self.socket, &Reply::Refused(error.to_string()), None))
            .ok()
    }
}
