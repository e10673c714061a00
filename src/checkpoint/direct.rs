//! Reading past the page cache what it lacks, and filling it afterwards.
//!
//! A cold read through the page cache reaches 70 to 85% of a disk's speed. So a range that is not cached
//! is read with `O_DIRECT`. A thread reads it again through the cache once the disk is idle, for the
//! next resume and for other processes.

use std::collections::VecDeque;
use std::io::IoSliceMut;
use std::num::NonZero;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Weak};
use std::time::Duration;
use std::{fs, thread};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use rustix::fs::{Advice, Mode, OFlags, fadvise, open};
use rustix::io::{Errno, ReadWriteFlags, preadv2};

use super::File;
use crate::base::error::Result;
use crate::base::system::pages::{LazyPages, page_size};
use crate::base::system::read_limit::ReadLimit;
use crate::base::system::{headroom, parallel};
use crate::base::units::Bytes;

/// Shorter ranges are better served by the kernel's readahead.
const SHORTEST: Bytes = Bytes::kib(256);

/// Longer ranges are read in parts.
const LONGEST: Bytes = Bytes::mib(3);

/// How long there must be no direct read before the cache is filled.
const QUIET: Duration = Duration::from_millis(200);

/// One look into the cache decides for this many bytes of a file. A look costs the disk a request.
const WINDOW: u64 = 64 << 20;

/// What the threads of one load share.
#[derive(Default)]
struct Team {
    /// Whether each window that has been looked at is uncached, by its file's address and its number.
    windows: Mutex<FxHashMap<(usize, u64), bool>>,
    reads: ReadLimit,
}

/// One thread's means of reading past the cache.
#[derive(Default)]
pub(super) struct DirectReader {
    team: Arc<Team>,
    /// The last file, opened anew for direct I/O.
    opened: Option<(Arc<File>, Option<fs::File>)>,
    /// Direct I/O needs whole pages, in the file and in memory.
    buffer: LazyPages,
}

impl DirectReader {
    /// A reader for another thread of the team.
    pub fn companion(&self) -> Self {
        Self { team: self.team.clone(), ..Self::default() }
    }

    /// Fills `bytes` from this offset in the file itself.
    pub fn read(&mut self, file: &Arc<File>, offset: u64, bytes: &mut [u8]) -> Result<()> {
        for (part, offset) in bytes.chunks_mut(LONGEST.0).zip((offset..).step_by(LONGEST.0)) {
            // Whatever has kept a direct read from working, an ordinary read works or names the cause.
            if part.len() < SHORTEST.0 || self.read_uncached(file, offset, part).is_none() {
                file.read_stored(offset, part)?;
            }
        }
        Ok(())
    }

    fn read_uncached(&mut self, file: &Arc<File>, offset: u64, bytes: &mut [u8]) -> Option<()> {
        let window = (Arc::as_ptr(file).addr(), offset / WINDOW);
        let is_cold =
            *self.team.windows.lock().entry(window).or_insert_with(|| is_uncached(file, window.1));
        is_cold.then_some(())?;
        self.opened.take_if(|(known, _)| !Arc::ptr_eq(known, file));
        let open = || (file.clone(), reopen(file, OFlags::DIRECT));
        let descriptor = self.opened.get_or_insert_with(open).1.as_ref()?;
        let (end, page) = (offset + bytes.len() as u64, page_size().0 as u64);
        let (start, skipped) = (offset - offset % page, (offset % page) as usize);
        let buffer = self.buffer.get(LONGEST + page_size() * 2).ok()?;
        let pages = &mut buffer[..(end.next_multiple_of(page) - start) as usize];
        let len = self.team.reads.run(|| descriptor.read_at(pages, start));
        bytes.copy_from_slice(pages[..len.ok()?].get(skipped..skipped + bytes.len())?);
        file.cache_filler.add(file, offset..end);
        Some(())
    }
}

/// Whether the page in the middle of a window is missing from the cache. That page is then read, so that
/// processes that come after this one take the window for cached, and share one read of it.
fn is_uncached(file: &File, window: u64) -> bool {
    let middle = (window * WINDOW).midpoint(file.len().min((window + 1) * WINDOW));
    let look = || {
        // The file's own descriptor would read ahead.
        let descriptor = reopen(file, OFlags::empty())?;
        fadvise(&descriptor, 0, None, Advice::Random).ok()?;
        let found =
            preadv2(&descriptor, &mut [IoSliceMut::new(&mut [0])], middle, ReadWriteFlags::NOWAIT);
        (found == Err(Errno::AGAIN))
            .then(|| fadvise(descriptor, middle, NonZero::new(1), Advice::WillNeed))
    };
    look().is_some()
}

fn reopen(file: &File, flags: OFlags) -> Option<fs::File> {
    let path = format!("/proc/self/fd/{}", file.descriptor.as_raw_fd());
    open(path, flags | OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty()).ok().map(fs::File::from)
}

/// Brings the ranges that were read directly into the page cache.
#[derive(Default)]
pub(super) struct CacheFiller(Mutex<Backlog>);

#[derive(Default)]
struct Backlog {
    ranges: VecDeque<(Weak<File>, Range<u64>)>,
    /// A range has been added since the thread last looked, so a load is using the disk.
    has_grown: bool,
    has_thread: bool,
}

impl CacheFiller {
    fn add(self: &Arc<Self>, file: &Arc<File>, range: Range<u64>) {
        let mut backlog = self.0.lock();
        backlog.ranges.push_back((Arc::downgrade(file), range));
        backlog.has_grown = true;
        let filler = self.clone();
        backlog.has_thread =
            backlog.has_thread || parallel::named().spawn(move || filler.run()).is_ok();
    }

    fn run(&self) {
        let mut buffer = vec![0; LONGEST.0];
        loop {
            let mut backlog = self.0.lock();
            if std::mem::take(&mut backlog.has_grown) {
                drop(backlog);
                thread::sleep(QUIET);
                let (room, ranges) = (headroom::available().0 as u64, &mut self.0.lock().ranges);
                if ranges.iter().map(|(_, range)| range.end - range.start).sum::<u64>() > room {
                    // The last ranges would only push the first ones out.
                    ranges.clear();
                }
                // In this order, the kernel reads ahead.
                ranges.make_contiguous().sort_by_key(|(file, range)| (file.as_ptr(), range.start));
                continue;
            }
            let Some((file, Range { start, end })) = backlog.ranges.pop_front() else {
                backlog.has_thread = false;
                return;
            };
            drop(backlog);
            if let Some(file) = file.upgrade() {
                // A file that cannot be read now is reported by the resume that needs it.
                let _ = file.read_stored(start, &mut buffer[..(end - start) as usize]);
            }
        }
    }
}
