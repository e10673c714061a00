//! The one interface between the core and a kind of memory.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use crate::base::error::{Error, Result};
use crate::base::ids::{DeviceId, Stream};
use crate::base::units::{Address, Bytes, Span};
use crate::codec::{RowLoad, Task};

/// Address ranges are reserved at, and in, multiples of this.
pub const RESERVATION_UNIT: Bytes = Bytes::gib(1);

/// A back end's name for a piece of physical memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Handle(pub u64);

/// A point in a stream. It cannot be copied, so it cannot be used after it is destroyed:
///
/// ```compile_fail,E0382
/// fn misuse(backend: &dyn tms::driver::Backend, event: tms::driver::RawEvent) {
///     backend.destroy_event(event);
///     backend.has_passed(&event);
/// }
/// ```
#[derive(Debug)]
pub struct RawEvent(pub(super) usize);

/// Where physical memory is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// On the device.
    Device,
    /// In host RAM, which the device reaches over its link.
    Host,
}

/// What does not change about a back end.
#[derive(Clone, Copy, Debug)]
pub struct Traits {
    /// Every block starts at a multiple of this, and is a multiple of this long. At least 128.
    pub alignment: Bytes,
    /// What its heaps are to do.
    pub heap: HeapTraits,
    /// How long the engine that copies to the device is busy with wiping each GiB that is released.
    pub wipe_per_gib: Duration,
    /// The device's memory is the host's: there is no link to cross, and nothing to pin.
    pub is_host: bool,
}

/// All that differs between the heaps of one back end and those of another.
#[derive(Clone, Copy, Debug)]
pub struct HeapTraits {
    /// The most physical memory worth creating as one piece.
    pub largest_extent: Bytes,
    /// The addresses that a heap of large blocks begins with.
    pub first_reservation: Bytes,
    /// An idle run this long goes back as soon as it is freed.
    pub longest_idle: Bytes,
    /// Memory comes in pieces that run out, and that can be mapped twice or be registered with a network
    /// card. Otherwise the kernel supplies any page as it is touched.
    pub has_handles: bool,
    /// An extent can trade places with a twin in host RAM. Otherwise it is there already.
    pub has_twins: bool,
}

impl Traits {
    pub(super) const GPU: Self = Self {
        alignment: Bytes(512),
        heap: HeapTraits {
            largest_extent: Bytes::gib(1),
            first_reservation: Bytes::gib(64),
            longest_idle: Bytes::MAX,
            has_handles: true,
            has_twins: true,
        },
        wipe_per_gib: Duration::from_micros(2200),
        is_host: false,
    };
}

/// Something to do on a stream.
#[derive(Clone, Copy, Debug)]
pub enum Work<'a> {
    /// Copies the span to the address. Either may be on the device or on the host.
    Copy(Span, Address),
    /// The same from pinned host memory, by a kernel and not by a copy engine. See [`Self::can_pull`].
    Pull(Span, Address),
    /// Sets every byte of the span.
    Fill(Span, u8),
    /// Summarises an array of [`crate::codec::Chunk`]s. The device can reach all three arrays.
    Survey {
        /// The chunks.
        chunks: Span,
        /// The fingerprint key.
        key: Span,
        /// Room for one [`crate::codec::ChunkSummary`] per chunk.
        summaries: Address,
    },
    /// Packs up to [`crate::codec::MAX_TASKS`] chunks.
    Pack(&'a [Task]),
    /// Unpacks as many.
    Unpack(&'a [Task]),
    /// Brings the rows of a weight that an op selects. Only a GPU takes this.
    LoadRows(&'a RowLoad),
}

impl Work<'_> {
    /// Whether a copy is aligned as [`Self::Pull`] needs.
    pub fn can_pull(from: Span, to: Address) -> bool {
        [from.start, from.end, to].iter().all(|address| address.0.is_multiple_of(16))
    }
}

/// Virtual memory, streams and copies on one device.
///
/// A call that fails has no effect. The calls that give something back cannot fail. No call that
/// waits or orders work has a default, because a back end that forgot one would corrupt data.
///
/// ```compile_fail,E0046
/// use tms::driver::{Backend, Handle, Place, Stream, Traits, Work};
/// use tms::{Bytes, Result, Span};
///
/// struct Forgetful;
///
/// impl Backend for Forgetful {
///     fn traits(&self) -> Traits { todo!() }
///     fn available(&self) -> Bytes { todo!() }
///     fn reserve(&self, _: Bytes) -> Result<Span> { todo!() }
///     unsafe fn unreserve(&self, _: Span) {}
///     fn create(&self, _: Bytes, _: Place) -> Result<Handle> { todo!() }
///     fn release(&self, _: Handle) {}
///     unsafe fn map(&self, _: Handle, _: Span) -> Result<()> { todo!() }
///     unsafe fn unmap(&self, _: Span) -> Result<()> { todo!() }
///     unsafe fn submit(&self, _: Stream, _: Work<'_>) -> Result<()> { todo!() }
/// }
/// ```
pub trait Backend: Send + Sync {
    /// What does not change.
    fn traits(&self) -> Traits;

    /// A name for the device that is the same in every process.
    fn identity(&self) -> Result<String> {
        Ok("cpu".into())
    }

    /// How much more physical memory could be created now.
    fn available(&self) -> Bytes;

    /// Reserves addresses, with nothing behind them.
    fn reserve(&self, len: Bytes) -> Result<Span>;

    /// Gives a reservation back.
    ///
    /// # Safety
    /// `span` came from [`Self::reserve`], and is not used again.
    unsafe fn unreserve(&self, span: Span);

    /// Creates physical memory.
    fn create(&self, len: Bytes, place: Place) -> Result<Handle>;

    /// Gives physical memory back, as soon as it is not mapped.
    fn release(&self, handle: Handle);

    /// A descriptor by which another process can take a share in device memory.
    fn export(&self, _handle: Handle) -> Result<OwnedFd> {
        Err(Error::InvalidArgument("only CUDA memory can be shared".into()))
    }

    /// Takes that share. The memory is freed when every process has released its handle.
    fn import(&self, _descriptor: BorrowedFd<'_>) -> Result<Handle> {
        Err(Error::InvalidArgument("only CUDA memory can be shared".into()))
    }

    /// Puts the whole of `handle` behind `span`.
    ///
    /// # Safety
    /// `span` is reserved by the caller and not mapped.
    unsafe fn map(&self, handle: Handle, span: Span) -> Result<()>;

    /// Undoes one [`Self::map`]. The handle keeps its contents, unless [`Traits::is_host`].
    ///
    /// # Safety
    /// Nothing is using `span`; queued work is not waited for.
    unsafe fn unmap(&self, span: Span) -> Result<()>;

    /// Lets `peer` reach the `mapped` spans, and all that are mapped from now on.
    fn share(&self, _peer: DeviceId, _mapped: &[Span]) -> Result<()> {
        Ok(())
    }

    /// Waits for all work on this device and on the peers that can reach it.
    fn synchronize(&self) -> Result<()>;

    /// Creates a stream that waits for no other.
    fn create_stream(&self) -> Result<Stream>;

    /// Gives a stream back.
    fn destroy_stream(&self, stream: Stream);

    /// Queues `work`.
    ///
    /// # Safety
    /// Everything that `work` names stays mapped, and is left alone, until it has finished.
    unsafe fn submit(&self, stream: Stream, work: Work<'_>) -> Result<()>;

    /// Waits for `stream`.
    fn finish(&self, stream: Stream) -> Result<()>;

    /// Marks the present end of `stream`.
    fn record(&self, stream: Stream) -> Result<RawEvent>;

    /// Whether the work before `event` has finished.
    fn has_passed(&self, event: &RawEvent) -> Result<bool>;

    /// Waits for the work before `event`.
    fn finish_before(&self, event: &RawEvent) -> Result<()>;

    /// Makes later work on `stream` wait for `event`.
    fn wait(&self, stream: Stream, event: &RawEvent) -> Result<()>;

    /// Gives an event back.
    fn destroy_event(&self, event: RawEvent);

    /// The id of the graph capture that `stream` is part of, if there is one.
    fn capture_on(&self, _stream: Stream) -> Result<Option<u64>> {
        Ok(None)
    }

    /// Gives `token` to the graph that `stream` is being captured into. The token is dropped soon
    /// after that graph and all its instances have been destroyed.
    fn attach_to_capture(&self, _stream: Stream, _token: Arc<()>) -> Result<()> {
        Err(Error::InvalidArgument("only CUDA streams can be captured".into()))
    }

    /// Page-locks host memory, so that the device can reach it: if need be and allowed, only to read.
    ///
    /// # Safety
    /// `span` stays mapped until it is unpinned.
    unsafe fn pin(&self, _span: Span, _may_be_read_only: bool) -> Result<()> {
        Ok(())
    }

    /// Page-locks a read-only mapping of a file, so that the device can read it even after the file has
    /// been cut short. It fails where the device could not.
    ///
    /// # Safety
    /// As for [`Self::pin`].
    unsafe fn pin_file(&self, _span: Span) -> Result<()> {
        Err(Error::InvalidArgument("only a GPU can pin a file".into()))
    }

    /// Undoes [`Self::pin`] or [`Self::pin_file`].
    fn unpin(&self, _span: Span) {}

    /// Makes surveying, packing and unpacking possible.
    fn load_kernels(&self) -> Result<()> {
        Ok(())
    }
}

/// Implements the stream calls of a back end that does its work as it is submitted.
macro_rules! synchronous_streams {
    () => {
        fn synchronize(&self) -> Result<()> {
            Ok(())
        }
        fn create_stream(&self) -> Result<Stream> {
            Ok(Stream::default())
        }
        fn destroy_stream(&self, _: Stream) {}
        fn finish(&self, _: Stream) -> Result<()> {
            Ok(())
        }
        fn record(&self, _: Stream) -> Result<RawEvent> {
            Ok(RawEvent(0))
        }
        fn has_passed(&self, _: &RawEvent) -> Result<bool> {
            Ok(true)
        }
        fn finish_before(&self, _: &RawEvent) -> Result<()> {
            Ok(())
        }
        fn wait(&self, _: Stream, _: &RawEvent) -> Result<()> {
            Ok(())
        }
        fn destroy_event(&self, _: RawEvent) {}
    };
}
pub(super) use synchronous_streams;
