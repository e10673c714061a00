//! The medium of the processes on one machine: a [`Folder`] and a [`Doorbell`] for each.
#![deny(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::JoinHandle;

use super::doorbell::Doorbell;
use super::folder::{self, Folder};
use super::record::{Header, VERSION};
use super::{Medium, MemberId, Record, Sighting, Stamp};
use crate::base::error::{Error, Result};
use crate::base::system::parallel;
use crate::base::units::Bytes;
use crate::base::watch::Watcher;

const LONGEST_NAME: usize = 255;

pub(super) struct SharedMemory {
    header: Header,
    folder: Folder,
    listener: Listener,
}

impl SharedMemory {
    pub fn join(name: &str, device: String, budget: Bytes, watcher: Arc<Watcher>) -> Result<Self> {
        if name.is_empty() || name.len() > LONGEST_NAME {
            let problem = format!("a group's name must have 1 to {LONGEST_NAME} bytes");
            return Err(Error::InvalidArgument(problem));
        }
        let pid = std::process::id();
        let header = Header { version: VERSION, group: name.into(), device, budget, pid };
        // Groups that no one joins again would otherwise leave their folders for good.
        let _ = Folder::find(&folder::user_prefix());
        let join = || {
            let (folder, doorbell) = Folder::create(&folder::group_prefix(&header))?;
            let listener = Listener::start(doorbell, watcher).inspect_err(|_| folder.remove())?;
            let medium = Self { header, folder, listener };
            let agree = |(header, _): &(Header, _)| medium.require_agreement(header);
            let joined = medium.publish(&Record::default()).and_then(|()| medium.others());
            joined
                .and_then(|others| others.iter().try_for_each(agree))
                .inspect_err(|_| medium.leave())?;
            Ok(medium)
        };
        join().map_err(|error: Error| error.during(format!("join the group {name:?}")))
    }

    fn others(&self) -> Result<Vec<(Header, Sighting)>> {
        let mut found = Folder::find(&folder::group_prefix(&self.header))?;
        found.retain(|(_, member)| member.id != self.folder.name);
        Ok(found)
    }

    fn require_agreement(&self, other: &Header) -> Result<()> {
        let (pid, ours) = (other.pid, self.header.budget.0);
        match (other.version, other.budget.0) {
            (VERSION, theirs) if theirs == ours => Ok(()),
            (VERSION, theirs) => Err(Error::InvalidArgument(format!(
                "process {pid} has a budget of {theirs} bytes, and this one of {ours}. \
                 Give all members the same budget"
            ))),
            (theirs, _) => Err(Error::InvalidState(format!(
                "process {pid} has version {theirs} of the protocol, and this one version \
                 {VERSION}. Install the same release of tms for all members"
            ))),
        }
    }
}

impl Medium for SharedMemory {
    fn own_id(&self) -> MemberId {
        self.folder.name.clone()
    }

    fn publish(&self, record: &Record) -> Result<()> {
        self.folder.publish(&self.header, record)
    }

    fn read_all(&self) -> Result<Vec<Sighting>> {
        // A process that disagrees is about to fail to join.
        let agrees = |(header, _): &(Header, _)| self.require_agreement(header).is_ok();
        Ok(self.others()?.into_iter().filter(agrees).map(|(_, member)| member).collect())
    }

    fn read(&self, member: &str) -> Option<Sighting> {
        Folder::find_one(member)
    }

    fn ring(&self, member: &str) {
        Folder::ring(member);
    }

    fn acknowledge(&self, polls: bool) -> Option<Stamp> {
        self.listener.doorbell.acknowledge(polls)
    }

    fn leave(&self) {
        self.folder.remove();
    }
}

/// A thread that passes each ring of this member's doorbell on to a watcher.
struct Listener {
    doorbell: Arc<Doorbell>,
    is_stopping: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Listener {
    fn start(doorbell: Doorbell, watcher: Arc<Watcher>) -> Result<Self> {
        let (doorbell, is_stopping) = (Arc::new(doorbell), Arc::<AtomicBool>::default());
        let (bell, stops) = (doorbell.clone(), is_stopping.clone());
        let thread = parallel::named().spawn(move || {
            let mut known = 0;
            while !stops.load(SeqCst) {
                known = bell.wait(known);
                watcher.wake();
            }
        });
        let thread = Some(thread.map_err(Error::system("pthread_create"))?);
        Ok(Self { doorbell, is_stopping, thread })
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.is_stopping.store(true, SeqCst);
        self.doorbell.ring();
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
