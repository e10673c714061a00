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
use rustix::fs::{Advice, OFlags, fadvise, fcntl_setfl};
use rustix::io::{Errno, ReadWriteFlags, preadv2};

use super::File;
use crate::base::error::Result;
use crate::base::system::pages::{Pages, page_size};
use crate::base::system::parallel;
use crate::base::units::Bytes;

/// Shorter ranges are better served by the kernel's readahead.
const SHORTEST: Bytes = Bytes::kib(256);

/// Longer ranges are read in parts.
const LONGEST: Bytes = Bytes::mib(3);

/// How long there must be no direct read before the cache is filled.
const QUIET: Duration = Duration::from_millis(200);

/// One thread's means of reading past the cache.
#[derive(Default)]
pub(super) struct DirectReader {
    /// The last file, opened anew so that its flags are this reader's own.
    opened: Option<(Arc<File>, Option<fs::File>)>,
    /// Direct I/O needs whole pages, in the file and in memory.
    buffer: Option<Pages>,
}

impl DirectReader {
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
        self.opened.take_if(|(known, _)| !Arc::ptr_eq(known, file));
        let descriptor =
            self.opened.get_or_insert_with(|| (file.clone(), reopen(file))).1.as_ref()?;
        let (end, page) = (offset + bytes.len() as u64, page_size().0 as u64);
        let middle = offset.midpoint(end);
        let probe = &mut [IoSliceMut::new(&mut bytes[..1])];
        if preadv2(descriptor, probe, middle, ReadWriteFlags::NOWAIT) != Err(Errno::AGAIN) {
            return None;
        }
        // Processes that come after this one then find the range cached, and share one read of it.
        let _ = fadvise(descriptor, middle, NonZero::new(1), Advice::WillNeed);

        if self.buffer.is_none() {
            self.buffer = Pages::new(LONGEST + page_size() * 2).ok();
        }
        let (start, skipped) = (offset - offset % page, (offset % page) as usize);
        let pages = &mut self.buffer.as_mut()?.as_mut_slice()
            [..(end.next_multiple_of(page) - start) as usize];
        fcntl_setfl(descriptor, OFlags::DIRECT).ok()?;
        let len = descriptor.read_at(pages, start);
        fcntl_setfl(descriptor, OFlags::empty()).ok()?;
        bytes.copy_from_slice(pages[..len.ok()?].get(skipped..skipped + bytes.len())?);
        file.cache_filler.add(file, offset..end);
        Some(())
    }
}

/// A descriptor on which a look into the cache starts no readahead.
fn reopen(file: &File) -> Option<fs::File> {
    let descriptor =
        fs::File::open(format!("/proc/self/fd/{}", file.descriptor.as_raw_fd())).ok()?;
    fadvise(&descriptor, 0, None, Advice::Random).ok().map(|()| descriptor)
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
                // In this order, the kernel reads ahead.
                let ranges = &mut self.0.lock().ranges;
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
