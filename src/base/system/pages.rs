//! Memory straight from the kernel.

use std::os::fd::AsFd;
use std::path::Path;
use std::ptr;

use rustix::io::Errno;
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use crate::base::error::{Error, Result};
use crate::base::units::{Address, Bytes, Span};

const HUGE_PAGE: Bytes = Bytes::mib(2);

/// Maps `len` bytes at a multiple of `alignment`, on huge pages where the kernel has them.
///
/// It leaves a gap on each side. Copies to or from two pinned mappings would otherwise be joined
/// into one, which CUDA refuses.
pub(crate) fn map_aligned(
    len: Bytes,
    alignment: Bytes,
    access: ProtFlags,
) -> rustix::io::Result<Span> {
    let padded = len + alignment + page_size();
    let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
    // SAFETY: the kernel picks an unused address.
    let start = unsafe { mm::mmap_anonymous(ptr::null_mut(), padded.0, access, flags) }?;
    let whole = Span::new(Address::of(start), padded);
    let span = Span::new((whole.start + page_size()).round_up(alignment), len);
    for padding in crate::base::span_set::gaps(whole, [span].into_iter()) {
        // SAFETY: the padding was mapped just above and is never handed out.
        unsafe { unmap(padding) };
    }
    prefer_huge_pages(span);
    Ok(span)
}

/// # Safety
/// The caller owns `span` and never uses it again.
pub(crate) unsafe fn unmap(span: Span) {
    // SAFETY: as the caller promises. A failure leaks the range, which no one could mend.
    let _ = unsafe { mm::munmap(span.start.as_ptr(), span.len().0) };
}

pub(crate) fn prefer_huge_pages(span: Span) {
    // SAFETY: this advice changes no contents. Kernels without huge pages refuse it.
    let _ = unsafe { mm::madvise(span.start.as_ptr(), span.len().0, Advice::LinuxHugepage) };
}

pub(crate) fn page_size() -> Bytes {
    Bytes(rustix::param::page_size())
}

/// Whether the bytes of `file` are kept in RAM.
pub(crate) fn is_on_tmpfs(file: impl AsFd) -> bool {
    rustix::fs::fstatfs(file).is_ok_and(|system| system.f_type == libc::TMPFS_MAGIC)
}

/// The free space of the file system that has `directory`, or `None` if it is in RAM or unknown.
pub(crate) fn disk_room(directory: &Path) -> Option<Bytes> {
    let system =
        rustix::fs::statfs(directory).ok().filter(|system| system.f_type != libc::TMPFS_MAGIC)?;
    Some(Bytes((system.f_bavail as usize).saturating_mul(system.f_bsize.unsigned_abs() as usize)))
}

/// A shared mapping of a file, which a forked child does not inherit. The host must not touch it if the
/// file could be cut short, because that would be a fault.
pub(crate) struct FilePages(Span);

impl FilePages {
    pub fn new(file: impl AsFd, len: Bytes) -> Result<Self> {
        Self::map(file, len, ProtFlags::READ)
    }

    pub fn writable(file: impl AsFd, len: Bytes) -> Result<Self> {
        Self::map(file, len, ProtFlags::READ | ProtFlags::WRITE)
    }

    fn map(file: impl AsFd, len: Bytes, access: ProtFlags) -> Result<Self> {
        let len = len.round_up(page_size());
        // SAFETY: the kernel picks an unused address, and the advice changes no contents.
        unsafe {
            let start = mm::mmap(ptr::null_mut(), len.0, access, MapFlags::SHARED, file, 0)
                .map_err(Error::system("mmap"))?;
            let _ = mm::madvise(start, len.0, Advice::LinuxDontFork);
            Ok(Self(Span::new(Address::of(start), len)))
        }
    }

    pub fn span(&self) -> Span {
        self.0
    }
}

impl Drop for FilePages {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours.
        unsafe { unmap(self.0) };
    }
}

/// Zeroed, page-aligned RAM that a forked child does not inherit.
#[derive(Debug)]
pub(crate) struct Pages(Span);

impl Pages {
    pub fn new(len: Bytes) -> Result<Self> {
        let len = len.round_up(page_size());
        let span =
            map_aligned(len, HUGE_PAGE, ProtFlags::READ | ProtFlags::WRITE).map_err(|errno| {
                match errno {
                    Errno::NOMEM => Error::OutOfHostMemory { wanted: len, available: Bytes::ZERO },
                    _ => Error::system("mmap")(errno),
                }
            })?;
        // SAFETY: this advice changes no contents, and a child never uses its parent's core.
        let _ = unsafe { mm::madvise(span.start.as_ptr(), len.0, Advice::LinuxDontFork) };
        Ok(Self(span))
    }

    pub fn span(&self) -> Span {
        self.0
    }

    pub fn as_mut_slice(&mut self) -> &mut [u8] {
        // SAFETY: the mapping is ours, readable and writable, and borrowed exclusively.
        unsafe { std::slice::from_raw_parts_mut(self.0.start.as_ptr(), self.0.len().0) }
    }

    /// Faults every page in. Threads do this side by side faster than the driver or
    /// `MADV_POPULATE_WRITE` does it for them.
    pub fn touch(&mut self) {
        for byte in self.as_mut_slice().iter_mut().step_by(page_size().0) {
            // SAFETY: a reference is valid for writes.
            unsafe { ptr::write_volatile(byte, 0) };
        }
    }

    /// Gives back the whole pages within `span`, which read as zeros afterwards.
    pub fn discard(&mut self, span: Span) {
        if let Some(pages) = span.intersect(self.0).and_then(|own| own.round_in(page_size())) {
            let (start, len) = (pages.start.as_ptr(), pages.len().0);
            // SAFETY: the pages are ours and borrowed exclusively.
            let _ = unsafe { mm::madvise(start, len, Advice::LinuxDontNeed) };
        }
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours.
        unsafe { unmap(self.0) };
    }
}

/// Pages that are mapped at their first use. Most threads of a read need none, and unmapping
/// interrupts all the others.
#[derive(Default)]
pub(crate) struct LazyPages(Option<Pages>);

impl LazyPages {
    /// `len` is the same at each call.
    pub fn get(&mut self, len: Bytes) -> Result<&mut [u8]> {
        let pages = self.0.take().map_or_else(|| Pages::new(len), Ok)?;
        Ok(self.0.insert(pages).as_mut_slice())
    }
}
