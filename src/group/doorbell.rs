//! Waking a member, and knowing whether it is alive and has listened.
//!
//! A doorbell is a file of two numbers, which a member maps to ring it. Its owner locks the file, maps
//! it and closes it. The kernel keeps the lock for as long as the mapping lasts, so the lock ends with
//! the process, and a forked child does not prolong it as it would with a descriptor.

use std::fs::File;
use std::io::{self, Write};
use std::mem::offset_of;
use std::os::unix::fs::FileExt;
use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicI64, AtomicU32};

use rustix::fs::{FlockOperation, flock};
use rustix::io::Errno;
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap, munmap};
use rustix::thread::futex;

use super::record::Stamp;

#[repr(C)]
struct Counters {
    rings: AtomicU32,
    /// The [`Stamp`] since which the owner has owed the group a look at its records, or `NOT_OWED`.
    owed_since: AtomicI64,
}

const NOT_OWED: i64 = 0;

const LEN: usize = size_of::<Counters>();

pub(super) struct Doorbell(NonNull<Counters>);

// SAFETY: the mapping holds only atomics.
unsafe impl Send for Doorbell {}
// SAFETY: as for `Send`.
unsafe impl Sync for Doorbell {}

impl Doorbell {
    /// Makes the empty `file` the doorbell of this process.
    pub fn own(mut file: File) -> io::Result<Self> {
        // A write reports a full file system, where a store to the mapping would be a fault.
        file.write_all(&[0; LEN])?;
        flock(&file, FlockOperation::LockExclusive)?;
        Self::map(&file)
    }

    pub fn map(file: &File) -> io::Result<Self> {
        if file.metadata()?.len() < LEN as u64 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks the address, and the advice concerns only this mapping.
        unsafe {
            let start = mmap(ptr::null_mut(), LEN, access, MapFlags::SHARED, file, 0)?;
            let doorbell = Self(NonNull::new_unchecked(start.cast()));
            madvise(start, LEN, Advice::LinuxDontFork)?;
            Ok(doorbell)
        }
    }

    pub fn has_owner(file: &File) -> io::Result<bool> {
        match flock(file, FlockOperation::NonBlockingLockShared) {
            Ok(()) => Ok(false),
            Err(Errno::WOULDBLOCK) => Ok(true),
            Err(error) => Err(error.into()),
        }
    }

    /// Since when the owner of the doorbell in `file` has owed a look, if it owes one.
    pub fn owed_since(file: &File) -> io::Result<Option<Stamp>> {
        let mut bytes = [0; size_of::<i64>()];
        file.read_exact_at(&mut bytes, offset_of!(Counters, owed_since) as u64)?;
        Ok(stamp(i64::from_ne_bytes(bytes)))
    }

    pub fn ring(&self) {
        let Counters { rings, owed_since } = self.counters();
        let _ = owed_since.compare_exchange(NOT_OWED, Stamp::now().0, SeqCst, SeqCst);
        rings.fetch_add(1, SeqCst);
        let _ = futex::wake(rings, futex::Flags::empty(), 1);
    }

    /// As [`super::Medium::acknowledge`].
    pub fn acknowledge(&self, polls: bool) -> Option<Stamp> {
        let next = if polls { Stamp::now().0 } else { NOT_OWED };
        stamp(self.counters().owed_since.swap(next, SeqCst))
    }

    /// Sleeps while the newest ring has the number `known`, and returns the newest ring's number.
    pub fn wait(&self, known: u32) -> u32 {
        let _ = futex::wait(&self.counters().rings, futex::Flags::empty(), known, None);
        self.counters().rings.load(SeqCst)
    }

    fn counters(&self) -> &Counters {
        // SAFETY: the mapping lasts as long as `self`.
        unsafe { self.0.as_ref() }
    }
}

fn stamp(owed_since: i64) -> Option<Stamp> {
    (owed_since != NOT_OWED).then_some(Stamp(owed_since))
}

impl Drop for Doorbell {
    fn drop(&mut self) {
        // SAFETY: nothing else refers to the mapping.
        let _ = unsafe { munmap(self.0.as_ptr().cast(), LEN) };
    }
}
