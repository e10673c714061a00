//! What a member tells the rest of its group.
#![deny(unsafe_code)]

use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

use crate::base::units::Bytes;

/// Raise this with any change to [`Record`], or to what members expect of each other.
pub(super) const VERSION: u32 = 2;

pub(crate) type MemberId = Arc<str>;

/// An [`Instant`] that another process can read, in nanoseconds of the monotonic clock.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Stamp(pub(super) i64);

impl Stamp {
    pub const EARLIEST: Self = Self(i64::MIN);

    pub(super) fn now() -> Self {
        Instant::now().into()
    }

    pub fn until(self, now: Instant) -> Duration {
        Duration::from_nanos(Self::from(now).0.saturating_sub(self.0).try_into().unwrap_or(0))
    }
}

impl From<Instant> for Stamp {
    fn from(instant: Instant) -> Self {
        static ORIGIN: LazyLock<(Instant, i64)> = LazyLock::new(|| {
            let now = clock_gettime(ClockId::Monotonic);
            (Instant::now(), now.tv_sec * 1_000_000_000 + now.tv_nsec)
        });
        let (origin, nanoseconds) = *ORIGIN;
        let [after, before] =
            [instant - origin, origin - instant].map(|duration| duration.as_nanos() as i64);
        Self(nanoseconds + after - before)
    }
}

/// What must be equal among a group's members, and the process that says so. Every version of the
/// protocol has these fields, so that a member can name what it disagrees with.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Header {
    pub version: u32,
    pub group: String,
    /// A GPU's UUID, or `cpu`.
    pub device: String,
    pub budget: Bytes,
    pub pid: u32,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Record {
    /// The most memory that the member's tags can have before its next record.
    pub share: Bytes,
    /// The member is moving data, and reads nothing until that is done.
    pub is_switching: bool,
    /// When the request that the member wants served next was made. Later requests wait for it.
    pub first_in_line: Option<Stamp>,
    /// The tags that have memory or are waited for.
    pub tags: Vec<TagRecord>,
    pub wanted: Vec<Wanted>,
    /// The member has work that depends on the others.
    pub is_waiting: bool,
    /// The member just ahead in the queue, if this one can do nothing before that one's turn is over.
    pub behind: Option<MemberId>,
}

impl Record {
    /// Whether the member wants to hear of each change in the record of `other`.
    pub fn follows(&self, other: &MemberId) -> bool {
        self.is_waiting && self.behind.as_ref().is_none_or(|ahead| ahead == other)
    }

    /// Whether a direct pause still has memory that no tag counts.
    pub fn is_pausing(&self) -> bool {
        !self.is_switching && self.share > self.tags.iter().map(|tag| tag.bytes).sum()
    }
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct TagRecord {
    pub name: Arc<str>,
    pub bytes: Bytes,
    pub leases: usize,
    pub waiters: usize,
    pub last_used: Stamp,
    /// When the oldest of the tag's leases began. An open region counts as the oldest of all.
    pub in_use_since: Option<Stamp>,
    /// A pause would lose nothing and free something.
    pub can_leave: bool,
    /// Why the last eviction for another member failed, while its owner refuses to try again.
    pub failure: Option<String>,
}

/// Asks another member to drain one of its tags. Obeying it twice does no harm.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Wanted {
    pub member: MemberId,
    pub tag: Arc<str>,
    /// If this is set, the tag is also to be evicted until it has at most this much memory.
    pub down_to: Option<Bytes>,
}
