//! RAM that processes have decided to take, and have not touched yet.
//!
//! The kernel counts a page only once it is touched. So ranks that pause together would each see the
//! same free RAM, and the kernel would kill one of them. Each therefore announces what it is about to
//! take, as a read lock of that many bytes on `/proc/meminfo`. That needs no file of our own and no
//! permission, and the kernel ends the lock when its process dies.

use std::fs::File;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use super::{headroom, random};
use crate::base::error::{Error, Result};
use crate::base::units::Bytes;

/// Each lock begins at a random multiple of this, so that locks do not overlap.
const SPACING: i64 = 1 << 42;

/// How long to wait for others' claims, whose process may have been stopped.
const LONGEST_WAIT: Duration = Duration::from_secs(60);

/// Its owner drops it once the pages are touched. On a system that refuses the lock it is empty.
pub(crate) struct Claim(Option<File>);

impl Claim {
    /// Fails unless there is room for `wanted` bytes beside what others have claimed.
    pub fn new(wanted: Bytes) -> Result<Self> {
        Self::on(Path::new("/proc/meminfo"), wanted, headroom::available, LONGEST_WAIT)
    }

    fn on(path: &Path, wanted: Bytes, room: impl Fn() -> Bytes, most: Duration) -> Result<Self> {
        let start = Instant::now();
        loop {
            let mut dice = [0; 4];
            random::fill(&mut dice)?;
            let offset = i64::from(u32::from_ne_bytes(dice) >> 12) * SPACING;
            // Of two processes that announce and then look, at least one sees the other.
            let len = i64::try_from(wanted.0).unwrap_or(SPACING).clamp(1, SPACING);
            let announce = |file: &File| {
                lock(file, libc::F_OFD_SETLK, libc::F_RDLCK, offset..offset + len).is_some()
            };
            let claim = Self(File::open(path).ok().filter(announce));
            // A claim that ends between these two reads is counted twice, rather than not at all.
            let others = claim.0.as_ref().map_or(Bytes::ZERO, locked_by_others);
            let room = room();
            let available = room.saturating_sub(others);
            if wanted <= available {
                return Ok(claim);
            } else if wanted > room || start.elapsed() > most {
                return Err(Error::OutOfHostMemory { wanted, available });
            }
            // The others may give up, or may have touched part of what they claim.
            drop(claim);
            thread::sleep(Duration::from_micros(100) * u32::from(dice[0]));
        }
    }
}

impl Drop for Claim {
    /// Closing is not enough, because a forked child may still have the file open.
    fn drop(&mut self) {
        self.0.as_ref().and_then(|file| lock(file, libc::F_OFD_SETLK, libc::F_UNLCK, 0..i64::MAX));
    }
}

/// The kernel reports one lock in a range at a time, so this searches both sides of each.
fn locked_by_others(file: &File) -> Bytes {
    let (mut total, mut ranges) = (Bytes::ZERO, Vec::new());
    ranges.push(0..i64::MAX);
    while let Some(range) = ranges.pop() {
        let found = lock(file, libc::F_OFD_GETLK, libc::F_WRLCK, range.clone());
        // A lock with no length covers the whole file, and is not a claim.
        if let Some(lock) =
            found.filter(|lock| i32::from(lock.l_type) != libc::F_UNLCK && lock.l_len > 0)
        {
            total += Bytes(lock.l_len.min(SPACING).unsigned_abs() as usize);
            let sides =
                [range.start..lock.l_start, lock.l_start.saturating_add(lock.l_len)..range.end];
            ranges.extend(sides.into_iter().filter(|side| !side.is_empty()));
        }
    }
    total
}

fn lock(file: &File, command: i32, kind: i32, range: Range<i64>) -> Option<libc::flock> {
    let mut lock = libc::flock {
        l_type: kind as i16,
        l_whence: libc::SEEK_SET as i16,
        l_start: range.start,
        l_len: range.end - range.start,
        l_pid: 0,
    };
    // SAFETY: these commands read and write only the structure.
    (unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut lock) } == 0).then_some(lock)
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;
    use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

    use super::*;

    #[test]
    fn of_eight_ranks_exactly_those_that_fit_succeed() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let (touched, together) = (AtomicUsize::new(0), Barrier::new(8));
        let rank = || {
            together.wait();
            let room = || Bytes::gib(10).saturating_sub(Bytes::gib(touched.load(SeqCst)));
            if let Ok(_claim) = Claim::on(file.path(), Bytes::gib(3), room, LONGEST_WAIT) {
                thread::sleep(Duration::from_millis(50));
                touched.fetch_add(3, SeqCst);
            }
        };
        thread::scope(|scope| (0..8).for_each(|_| _ = scope.spawn(rank)));
        assert_eq!(touched.into_inner(), 9);
    }

    #[test]
    fn a_claim_that_never_ends_causes_an_error() {
        // No other test locks this file, which is of the same kind as the real one.
        let path = Path::new("/proc/version");
        let claim = |gib| Claim::on(path, Bytes::gib(gib), || Bytes::gib(10), Duration::ZERO);
        let held = [claim(3).unwrap(), claim(4).unwrap()];
        let Err(Error::OutOfHostMemory { available, .. }) = claim(4) else { panic!("it fitted") };
        assert_eq!(available, Bytes::gib(3));
        drop(held);
        claim(10).unwrap();
    }
}
