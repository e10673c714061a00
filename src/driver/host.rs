//! CPU tensors, through `mmap`. Work is done as it is submitted.

use std::slice;
use std::time::Duration;

use rustix::io::Errno;
use rustix::mm::{self, MapFlags, MprotectFlags, ProtFlags};

use super::backend::synchronous_streams;
use super::{
    Backend, DeviceId, Handle, HeapTraits, PAGE, Place, RESERVATION_UNIT, RawEvent, Stream, Traits,
    Work,
};
use crate::base::error::{Error, Result};
use crate::base::system::{headroom, pages, parallel};
use crate::base::units::{Address, Bytes, Span};
use crate::codec::{self, Chunk, ChunkSummary, Code, Encoding};

/// The back end for [`DeviceId::Cpu`].
pub struct HostBackend;

impl Backend for HostBackend {
    synchronous_streams!();

    fn traits(&self) -> Traits {
        let heap = HeapTraits {
            // Mappings cost the kernel next to nothing, and small ones let every free page go back.
            largest_extent: PAGE,
            first_reservation: RESERVATION_UNIT,
            // It is what `malloc` would keep.
            longest_idle: Bytes::mib(32),
            has_handles: false,
            has_twins: false,
        };
        Traits { alignment: Bytes(128), heap, wipe_per_gib: Duration::ZERO, is_host: true }
    }

    fn available(&self) -> Bytes {
        headroom::available()
    }

    fn reserve(&self, len: Bytes) -> Result<Span> {
        pages::map_aligned(len, RESERVATION_UNIT, ProtFlags::empty()).map_err(refused("mmap", len))
    }

    unsafe fn unreserve(&self, span: Span) {
        // SAFETY: as the caller promises.
        unsafe { pages::unmap(span) };
    }

    /// The kernel supplies pages as they are touched, so there is nothing to create.
    fn create(&self, _: Bytes, _: Place) -> Result<Handle> {
        Ok(Handle(0))
    }

    fn release(&self, _: Handle) {}

    unsafe fn map(&self, _: Handle, span: Span) -> Result<()> {
        let access = MprotectFlags::READ | MprotectFlags::WRITE;
        // SAFETY: the caller has reserved the span.
        unsafe { mm::mprotect(span.start.as_ptr(), span.len().0, access) }
            .map_err(refused("mprotect", span.len()))
    }

    unsafe fn unmap(&self, span: Span) -> Result<()> {
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE | MapFlags::FIXED;
        // SAFETY: the caller has reserved the span, and nothing is using it.
        unsafe { mm::mmap_anonymous(span.start.as_ptr(), span.len().0, ProtFlags::empty(), flags) }
            .map_err(Error::system("mmap"))?;
        pages::prefer_huge_pages(span);
        Ok(())
    }

    unsafe fn submit(&self, _: Stream, work: Work<'_>) -> Result<()> {
        // SAFETY: the caller lends us every buffer that the work names. One that is written overlaps no
        // other, and one that is only read, such as the key, may be shared with other threads.
        unsafe {
            match work {
                Work::Copy(from, to) | Work::Pull(from, to) => {
                    to.as_ptr::<u8>().copy_from_nonoverlapping(from.start.as_ptr(), from.len().0);
                }
                Work::Fill(span, byte) => span.as_mut_slice().fill(byte),
                Work::Survey { chunks, key, summaries } => {
                    let (chunks, key) = (chunks.as_slice::<Chunk>(), key.as_slice());
                    let summaries = slice::from_raw_parts_mut(summaries.as_ptr(), chunks.len());
                    let pairs = chunks.iter().zip(summaries);
                    parallel::for_each(parallel::width(), pairs, |(chunk, summary)| {
                        *summary = ChunkSummary::of(
                            span_at(chunk.start, chunk.len).as_slice(),
                            *chunk,
                            key,
                        );
                        Ok(())
                    })?;
                }
                Work::LoadRows(_) => {
                    return Err(Error::Internal("the host plans its loads".into()));
                }
                Work::Pack(tasks) => {
                    for task in tasks {
                        let packed = span_at(task.packed, task.packed_len).as_mut_slice();
                        codec::pack(task.code, span_at(task.chunk, task.len).as_slice(), packed);
                    }
                }
                Work::Unpack(tasks) => {
                    for task in tasks {
                        let chunk = span_at(task.chunk, task.len).as_mut_slice();
                        match task.code {
                            Code::NONE => Encoding::Repeat(task.pattern).decode(&[], chunk),
                            code => codec::unpack(
                                code,
                                span_at(task.packed, task.packed_len).as_slice(),
                                chunk,
                            ),
                        }
                    }
                }
            }
        }
        Ok(())
    }
}

fn refused(call: &'static str, wanted: Bytes) -> impl FnOnce(Errno) -> Error {
    move |errno| match errno {
        Errno::NOMEM => {
            Error::OutOfMemory { device: DeviceId::Cpu, wanted, available: Bytes::ZERO }
        }
        _ => Error::system(call)(errno),
    }
}

fn span_at(start: u64, len: u32) -> Span {
    Span::new(Address(start as usize), Bytes(len as usize))
}
