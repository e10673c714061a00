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
mod peers;
mod record;
mod shared_memory;

use std::sync::Arc;
use std::time::{Duration, Instant};

pub(crate) use self::commands::{describe_groups, evict_groups};
use self::peers::SILENT;
pub(crate) use self::peers::{Peer, Peers};
pub(crate) use self::record::{MemberId, Record, Stamp, TagRecord, Wanted};
use self::shared_memory::SharedMemory;
use crate::base::clock::{Clock, SystemClock};
use crate::base::error::{Error, Result};
use crate::base::units::Bytes;
use crate::base::watch::Watcher;

/// How often a waiting member checks that those with memory are listening.
const PING_PERIOD: Duration = Duration::from_millis(100);

/// How one member reaches the others.
pub(crate) trait Medium: Send {
    fn own_id(&self) -> MemberId;

    /// Replaces this member's record.
    fn publish(&self, record: &Record) -> Result<()>;

    /// The other members that are alive, in the order of their ids.
    fn read_all(&self) -> Result<Vec<Sighting>>;

    fn read(&self, member: &str) -> Option<Sighting>;

    /// Wakes `member`, which then owes the group a look.
    fn ring(&self, member: &str);

    /// Notes a look, and returns since when it was owed. A member that `polls` owes the next at once.
    fn acknowledge(&self, polls: bool) -> Option<Stamp>;

    /// Withdraws this member's record for good.
    fn leave(&self);
}

/// What can be read of a member.
pub(crate) struct Sighting {
    pub id: MemberId,
    pub pid: u32,
    pub record: Record,
    /// Since when the member has owed a look, if it owes one.
    pub owed_since: Option<Stamp>,
}

/// This process's membership of a group. Dropping it leaves the group.
pub(crate) struct Group {
    medium: Box<dyn Medium>,
    clock: Arc<dyn Clock>,
    pub peers: Peers,
    /// The name and the device that it was joined by.
    pub key: Option<(String, String)>,
    /// A record has been published that the others have not been told of.
    has_news: bool,
    /// The members that were asked for something in the record before.
    were_asked: Vec<MemberId>,
    pinged_at: Instant,
    /// When this member's own last silence ended. The others may have been stopped along with it.
    back_since: Stamp,
    /// The record could not be written, so the others see an older one.
    is_stale: bool,
}

impl Group {
    /// `watcher` is woken when another member has something to tell this one.
    pub fn join(name: &str, device: String, budget: Bytes, watcher: Arc<Watcher>) -> Result<Self> {
        let key = Some((name.into(), device.clone()));
        let medium = SharedMemory::join(name, device, budget, watcher)?;
        let mut group = Self::over(medium, Arc::new(SystemClock));
        group.key = key;
        Ok(group)
    }

    /// `medium` has published an empty record.
    pub fn over(medium: impl Medium + 'static, clock: Arc<dyn Clock>) -> Self {
        Self {
            peers: Peers { own_id: medium.own_id(), ..Peers::default() },
            key: None,
            medium: Box::new(medium),
            has_news: true,
            were_asked: Vec::new(),
            pinged_at: clock.now(),
            back_since: Stamp::EARLIEST,
            is_stale: false,
            clock,
        }
    }

    pub fn is_stale(&self) -> bool {
        self.is_stale
    }

    /// The others learn of the record at the next [`Self::look`].
    pub fn publish(&mut self, record: Record) -> Result<()> {
        let before = std::mem::replace(&mut self.peers.published, record);
        if !before.is_waiting {
            self.pinged_at = self.clock.now();
        }
        self.were_asked.extend(before.wanted.into_iter().map(|wanted| wanted.member));
        self.has_news = true;
        let published = self.medium.publish(&self.peers.published);
        self.is_stale = published.is_err();
        published
    }

    /// Reads the others' records, and wakes those whom this member's record concerns. Returns whether
    /// any record has changed.
    pub fn look(&mut self) -> Result<bool> {
        self.acknowledge();
        let peers = self.medium.read_all()?.into_iter().map(|seen| self.peer(seen)).collect();
        let known = std::mem::replace(&mut self.peers.all, peers);
        self.ring();
        Ok(!known.iter().map(Peer::state).eq(self.peers.all.iter().map(Peer::state)))
    }

    /// Announces a switch that leaves this member with up to `share`. It fails unless the budget still
    /// has room for that.
    pub fn claim(&mut self, record: Record, share: Bytes, budget: Bytes) -> Result<()> {
        let grows = share > record.share;
        let record = Record { share: share.max(record.share), is_switching: true, ..record };
        match self.publish(record).and_then(|()| self.look()) {
            _ if !grows => Ok(()),
            Ok(_) if share + self.peers.taken() > budget => Err(Error::RoomTaken),
            announced => announced.map(drop),
        }
    }

    /// Whether the member that this one is [behind](Record::behind) is listening, and is as it was.
    pub fn is_still_behind(&mut self) -> bool {
        self.acknowledge();
        let ahead = self.peers.published.behind.as_ref().and_then(|id| self.medium.read(id));
        ahead.map(|seen| self.peer(seen)).is_some_and(|ahead| {
            !ahead.is_silent() && self.peers.all.iter().any(|known| known.state() == ahead.state())
        })
    }

    fn acknowledge(&mut self) {
        let record = &self.peers.published;
        // A member that cannot publish must seem silent, or the others would wait for it for good.
        if !self.is_stale
            && let Some(owed) = self.medium.acknowledge(record.first_in_line.is_some())
            && owed.until(self.clock.now()) > SILENT
            && !record.is_switching
        {
            self.back_since = self.clock.now().into();
        }
    }

    fn peer(&self, Sighting { id, pid, record, owed_since }: Sighting) -> Peer {
        let silence = owed_since.map(|since| since.max(self.back_since).until(self.clock.now()));
        Peer { id, pid, record, silence: silence.unwrap_or_default() }
    }

    fn ring(&mut self) {
        let (Peers { own_id, published, all }, now) = (&self.peers, self.clock.now());
        let is_active = published.is_waiting && published.behind.is_none();
        let pings = is_active && now - self.pinged_at >= PING_PERIOD;
        if pings {
            self.pinged_at = now;
        }
        let has_news = std::mem::take(&mut self.has_news);
        let mut asked = std::mem::take(&mut self.were_asked);
        asked.extend(published.wanted.iter().map(|wanted| wanted.member.clone()));
        for Peer { id, record, .. } in all {
            let is_concerned = record.follows(own_id) || asked.contains(id);
            // A member in the queue shows by itself that it is listening.
            let matters = record.share > Bytes::ZERO || record.is_waiting || record.is_switching;
            if has_news && is_concerned || pings && matters && record.first_in_line.is_none() {
                self.medium.ring(id);
            }
        }
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        self.medium.leave();
        self.has_news = true;
        self.ring();
    }
}
