//! Processes that share a budget on one device.
//!
//! A group has no shared state and no lock. Each member publishes a [`Record`] that only it writes,
//! and reads the others'. So a member that is killed or stopped leaves nothing half done.
//!
//! The budget holds because a member that wants more memory first publishes its larger share, and only
//! then reads the others' shares. Of two members that do so together, at least one sees the other.
//!
//! A look at the group reads every record. So that a hand-over takes only a few looks, a member that is
//! merely queuing follows just the member ahead of it, and sleeps through all other changes.

mod commands;
mod doorbell;
mod folder;
mod record;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

pub(crate) use self::commands::{describe_groups, evict_groups};
use self::doorbell::Doorbell;
use self::folder::{Folder, Found};
use self::record::{Header, VERSION};
pub(crate) use self::record::{Record, Stamp, TagRecord, Wanted};
use crate::base::error::{Error, Result};
use crate::base::system::parallel;
use crate::base::units::Bytes;
use crate::base::watch::Watcher;

/// How often a waiting member checks that those with memory are listening.
const PING_PERIOD: Duration = Duration::from_millis(100);

/// After this long without listening, a member loses its place in the queue and is asked for nothing.
const SILENT: Duration = Duration::from_secs(1);

/// The same for a member that is switching, which takes as long as its copies do.
const SILENT_IN_A_SWITCH: Duration = Duration::from_secs(30);

/// After this long, requests that need a silent member's room fail.
pub(crate) const UNRESPONSIVE: Duration = Duration::from_secs(10);

const LONGEST_NAME: usize = 255;

/// Another member, as it was at the last look.
pub(crate) struct Peer {
    folder: Folder,
    pub pid: u32,
    pub record: Record,
    /// For how long the peer had owed a look.
    silence: Duration,
}

impl Peer {
    pub fn id(&self) -> &Arc<str> {
        &self.folder.name
    }

    fn state(&self) -> (&Arc<str>, &Record) {
        (self.id(), &self.record)
    }

    pub fn is_silent(&self) -> bool {
        self.silence > if self.record.is_switching { SILENT_IN_A_SWITCH } else { SILENT }
    }

    /// Fails if there is no point in waiting for this peer any longer.
    pub fn require_responsive(&self) -> Result<()> {
        if self.is_silent() && self.silence > UNRESPONSIVE {
            return Err(Error::Unresponsive { pid: self.pid, seconds: self.silence.as_secs() });
        }
        Ok(())
    }
}

/// This process's membership of a group. Dropping it leaves the group.
pub(crate) struct Group {
    header: Header,
    folder: Folder,
    listener: Listener,
    record: Record,
    peers: Vec<Peer>,
    /// A record has been published that the others have not been told of.
    has_news: bool,
    /// The members that were asked for something in the record before.
    were_asked: Vec<Arc<str>>,
    pinged_at: Instant,
    /// When this member's own last silence ended. The others may have been stopped along with it.
    back_since: Stamp,
    /// The record could not be written, so the others see an older one.
    is_stale: bool,
}

impl Group {
    /// `watcher` is woken when another member has something to tell this one.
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
            let (record, peers, has_news, were_asked, is_stale) = Default::default();
            let pinged_at = Instant::now();
            let mut group = Self {
                header,
                folder,
                listener,
                record,
                peers,
                has_news,
                were_asked,
                pinged_at,
                back_since: Stamp::EARLIEST,
                is_stale,
            };
            group.publish(Record::default())?;
            group.others()?.iter().try_for_each(|other| group.require_agreement(&other.header))?;
            Ok(group)
        };
        join().map_err(|error: Error| error.during(format!("join the group {name:?}")))
    }

    /// The record that this member has published last.
    pub fn record(&self) -> &Record {
        &self.record
    }

    pub fn peers(&self) -> &[Peer] {
        &self.peers
    }

    /// The peers that are not silent.
    pub fn listening(&self) -> impl Iterator<Item = &Peer> {
        self.peers.iter().filter(|peer| !peer.is_silent())
    }

    /// The sum of the peers' shares.
    pub fn taken(&self) -> Bytes {
        self.peers.iter().map(|peer| peer.record.share).sum()
    }

    /// What the listening peers ask of this member.
    pub fn wanted_here(&self) -> impl Iterator<Item = &Wanted> {
        let all = self.listening().flat_map(|peer| &peer.record.wanted);
        all.filter(|wanted| wanted.member == self.folder.name)
    }

    pub fn is_stale(&self) -> bool {
        self.is_stale
    }

    /// The others learn of the record at the next [`Self::look`].
    pub fn publish(&mut self, record: Record) -> Result<()> {
        let before = std::mem::replace(&mut self.record, record);
        if !before.is_waiting {
            self.pinged_at = Instant::now();
        }
        self.were_asked.extend(before.wanted.into_iter().map(|wanted| wanted.member));
        self.has_news = true;
        let published = self.folder.publish(&self.header, &self.record);
        self.is_stale = published.is_err();
        published
    }

    /// Reads the others' records, and wakes those whom this member's record concerns. Returns whether
    /// any record has changed.
    pub fn look(&mut self) -> Result<bool> {
        self.acknowledge();
        let mut others = self.others()?;
        // A process that disagrees is about to fail to join.
        others.retain(|other| self.require_agreement(&other.header).is_ok());
        let peers = others.into_iter().map(|found| self.peer(found)).collect();
        let known = std::mem::replace(&mut self.peers, peers);
        self.ring();
        Ok(!known.iter().map(Peer::state).eq(self.peers.iter().map(Peer::state)))
    }

    /// Whether the member that this one is [behind](Record::behind) is listening, and is as it was.
    pub fn is_still_behind(&mut self) -> bool {
        self.acknowledge();
        let ahead = self.record.behind.as_deref().and_then(Folder::find_one);
        ahead.map(|found| self.peer(found)).is_some_and(|ahead| {
            !ahead.is_silent() && self.peers.iter().any(|known| known.state() == ahead.state())
        })
    }

    fn acknowledge(&mut self) {
        // A member that cannot publish must seem silent, or the others would wait for it for good.
        if !self.is_stale
            && let Some(owed) =
                self.listener.doorbell.acknowledge(self.record.first_in_line.is_some())
            && owed.elapsed() > SILENT
            && !self.record.is_switching
        {
            self.back_since = Stamp::now();
        }
    }

    fn peer(&self, Found { folder, header, record, owed_since }: Found) -> Peer {
        let silence = owed_since.map_or(Duration::ZERO, |it| it.max(self.back_since).elapsed());
        Peer { folder, pid: header.pid, record, silence }
    }

    fn ring(&mut self) {
        let is_active = self.record.is_waiting && self.record.behind.is_none();
        let pings = is_active && self.pinged_at.elapsed() >= PING_PERIOD;
        if pings {
            self.pinged_at = Instant::now();
        }
        let (has_news, mut asked) = (self.has_news, std::mem::take(&mut self.were_asked));
        self.has_news = false;
        asked.extend(self.record.wanted.iter().map(|wanted| wanted.member.clone()));
        for peer @ Peer { record, .. } in &self.peers {
            let is_concerned = record.follows(&self.folder.name) || asked.contains(peer.id());
            // A member in the queue shows by itself that it is listening.
            let matters = record.share > Bytes::ZERO || record.is_waiting || record.is_switching;
            if has_news && is_concerned || pings && matters && record.first_in_line.is_none() {
                peer.folder.ring();
            }
        }
    }

    fn others(&self) -> Result<Vec<Found>> {
        let mut found = Folder::find(&folder::group_prefix(&self.header))?;
        found.retain(|it| it.folder.name != self.folder.name);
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

impl Drop for Group {
    fn drop(&mut self) {
        self.folder.remove();
        self.has_news = true;
        self.ring();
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
