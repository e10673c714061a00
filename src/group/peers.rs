//! What a member knows of its group, and what it makes of that.
#![deny(unsafe_code)]

use std::time::{Duration, Instant};

use super::{MemberId, Record, Stamp, TagRecord, Wanted};
use crate::base::error::{Error, Result};
use crate::base::units::Bytes;

/// After this long without listening, a member loses its place in the queue and is asked for nothing.
pub(super) const SILENT: Duration = Duration::from_secs(1);

/// The same for a member that is switching, which takes as long as its copies do.
const SILENT_IN_A_SWITCH: Duration = Duration::from_secs(30);

/// After this long, requests that need a silent member's room fail.
const UNRESPONSIVE: Duration = Duration::from_secs(10);

/// Another member, as it was at the last look.
pub(crate) struct Peer {
    pub id: MemberId,
    pub pid: u32,
    pub record: Record,
    /// For how long the peer had owed a look.
    pub(super) silence: Duration,
}

impl Peer {
    pub(super) fn state(&self) -> (&MemberId, &Record) {
        (&self.id, &self.record)
    }

    /// Whether the peer is in this process, and so may manage the same tags.
    pub fn is_here(&self) -> bool {
        self.pid == std::process::id()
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

/// A group, as one member last saw it. A residency that is in no group has no peers.
#[derive(Default)]
pub(crate) struct Peers {
    pub(super) own_id: MemberId,
    /// The record that this member has published last.
    pub published: Record,
    pub all: Vec<Peer>,
}

impl Peers {
    /// The peers that are not silent.
    pub fn listening(&self) -> impl Iterator<Item = &Peer> {
        self.all.iter().filter(|peer| !peer.is_silent())
    }

    /// The sum of the peers' shares.
    pub fn taken(&self) -> Bytes {
        self.all.iter().map(|peer| peer.record.share).sum()
    }

    /// What the listening peers ask of this member.
    pub fn wanted_here(&self) -> impl Iterator<Item = &Wanted> {
        let all = self.listening().flat_map(|peer| &peer.record.wanted);
        all.filter(|wanted| wanted.member == self.own_id)
    }

    /// Whether the record of any peer that is listening passes `test`.
    pub fn is_anyone(&self, test: impl Fn(&Record) -> bool) -> bool {
        self.listening().any(|peer| test(&peer.record))
    }

    /// The member whose request was the last to be made before `time`, of those that are being served.
    pub fn ahead_of(&self, time: Instant) -> Option<&Peer> {
        let own = Stamp::from(time);
        let is_ahead = |peer: &&Peer| peer.record.first_in_line.is_some_and(|first| first < own);
        self.listening().filter(is_ahead).max_by_key(|peer| peer.record.first_in_line)
    }

    pub fn has_asked_for(&self, peer: &Peer, tag: &str) -> bool {
        self.published.wanted.iter().any(|wanted| wanted.member == peer.id && *wanted.tag == *tag)
    }

    /// Whether a silent member has room that it may still give. It fails if all such members are
    /// unresponsive.
    pub fn may_give_more(&self) -> Result<bool> {
        let hopes = self.holders().filter(|peer| peer.is_silent()).map(Peer::require_responsive);
        hopes.reduce(Result::or).transpose().map(|hope| hope.is_some())
    }

    /// Fails if a request has been stalled for long while an unresponsive member has room. The leases
    /// that it waits for instead may be its own thread's, and so may never end.
    pub fn require_progress(&self, waited: Duration) -> Result<()> {
        self.holders().filter(|_| waited > UNRESPONSIVE).try_for_each(Peer::require_responsive)
    }

    /// The other members' tags that cannot be evicted, for an error message.
    pub fn unevictable(&self) -> impl Iterator<Item = String> {
        self.all.iter().flat_map(|Peer { pid, record, .. }| {
            let resident = record.tags.iter().filter(|tag| tag.bytes > Bytes::ZERO);
            resident.filter_map(move |TagRecord { name, can_leave, failure, .. }| match failure {
                Some(failure) => Some(format!("{name} of process {pid} ({failure})")),
                None => (!can_leave).then(|| format!("{name} of process {pid}")),
            })
        })
    }

    /// Who in the group may be holding up a request, for an error message.
    pub fn obstacles(&self) -> Vec<String> {
        let describe = |peer: &Peer| match &peer.record {
            _ if peer.is_silent() => Some(format!("process {} does not respond", peer.pid)),
            Record { share: Bytes::ZERO, first_in_line: None, .. } => None,
            Record { share: Bytes::ZERO, .. } => Some(format!("process {} is waiting", peer.pid)),
            Record { share, .. } => Some(format!("process {} has {share}", peer.pid)),
        };
        self.all.iter().filter_map(describe).collect()
    }

    /// The peers that have a share of the budget.
    fn holders(&self) -> impl Iterator<Item = &Peer> {
        self.all.iter().filter(|peer| peer.record.share > Bytes::ZERO)
    }
}
