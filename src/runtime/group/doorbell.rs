//! Waking a member, and knowing whether it is alive and has listened.
//!
//! A doorbell is a file of two counters, which every member maps. Its owner locks the file, maps it
//! and closes it. The kernel keeps the lock for as long as the mapping lasts, so the lock ends with
//! the process, and a forked child does not prolong it as it would with a descriptor.

use std::fs::File;
use std::io::{self, Write};
use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;

use rustix::fs::{FlockOperation, flock};
use rustix::io::Errno;
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap, munmap};
use rustix::thread::futex;

#[repr(C)]
struct Counters {
    rings: AtomicU32,
    /// The value of `rings` when the owner last began to read the group's records.
    heard: AtomicU32,
}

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

    /// Returns the number of this ring.
    pub fn ring(&self) -> u32 {
        let number = self.counters().rings.fetch_add(1, SeqCst).wrapping_add(1);
        let _ = futex::wake(&self.counters().rings, futex::Flags::empty(), 1);
        number
    }

    pub fn has_heard(&self, number: u32) -> bool {
        self.counters().heard.load(SeqCst).wrapping_sub(number).cast_signed() >= 0
    }

    pub fn acknowledge(&self) {
        self.counters().heard.store(self.counters().rings.load(SeqCst), SeqCst);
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

impl Drop for Doorbell {
    fn drop(&mut self) {
        // SAFETY: nothing else refers to the mapping.
        let _ = unsafe { munmap(self.0.as_ptr().cast(), LEN) };
    }
}
