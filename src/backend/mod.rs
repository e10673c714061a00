//! The one interface between the core and a kind of memory.

mod cuda;
mod hollow;
mod host;

use std::fmt;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;

pub use self::cuda::CudaBackend;
pub use self::hollow::HollowBackend;
pub use self::host::HostBackend;
use crate::codec::Task;
use crate::error::{Error, Result};
use crate::units::{Address, Bytes, Span};

/// Physical memory is created and mapped in multiples of this.
pub const PAGE: Bytes = Bytes::mib(2);

/// Address ranges are reserved at, and in, multiples of this.
pub const RESERVATION_UNIT: Bytes = Bytes::gib(1);

/// A place where tensors live.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum DeviceId {
    /// Host memory.
    Cpu,
    /// A CUDA device, by index.
    Cuda(u8),
}

impl DeviceId {
    /// The CUDA device with this index, or the CPU for -1.
    pub fn from_index(index: i16) -> Self {
        u8::try_from(index).map_or(Self::Cpu, Self::Cuda)
    }

    /// The inverse of [`Self::from_index`].
    pub fn index(self) -> i16 {
        match self {
            Self::Cpu => -1,
            Self::Cuda(index) => index.into(),
        }
    }
}

impl fmt::Display for DeviceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu => f.write_str("cpu"),
            Self::Cuda(index) => write!(f, "cuda:{index}"),
        }
    }
}

/// The devices that a region or a budget covers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "the names say it")]
pub enum Devices {
    One(DeviceId),
    EveryCuda,
}

impl Devices {
    pub(crate) fn cover(self, device: DeviceId) -> bool {
        match self {
            Self::One(own) => own == device,
            Self::EveryCuda => device != DeviceId::Cpu,
        }
    }
}

/// A back end's name for a piece of physical memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Handle(pub u64);

/// A queue of work on a device. The default is the device's default stream.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Stream(pub usize);

/// A point in a stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Event(pub usize);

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
    /// The most physical memory worth creating as one piece.
    pub largest_extent: Bytes,
    /// The device's memory is the host's: there is no link to cross, and nothing to pin.
    pub is_host: bool,
}

impl Traits {
    const GPU: Self = Self { alignment: Bytes(512), largest_extent: Bytes::gib(1), is_host: false };
}

/// Something to do on a stream.
#[derive(Clone, Copy, Debug)]
pub enum Work<'a> {
    /// Copies the span to the address. Either may be on the device or on the host.
    Copy(Span, Address),
    /// Sets every byte of the span.
    Fill(Span, u8),
    /// Answers an array of [`crate::codec::Question`]s. All three arrays are on the device.
    Survey {
        /// The questions.
        questions: Span,
        /// The fingerprint key.
        key: Span,
        /// Room for one [`crate::codec::Finding`] per question.
        findings: Address,
    },
    /// Packs up to [`crate::codec::MAX_TASKS`] chunks.
    Pack(&'a [Task]),
    /// Unpacks as many.
    Unpack(&'a [Task]),
}

/// Virtual memory, streams and copies on one device.
///
/// A call that fails has no effect. The calls that give something back cannot fail. The defaults
/// suit a device that does its work as it is submitted.
pub trait Backend: Send + Sync {
    /// What does not change.
    fn traits(&self) -> Traits;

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
    fn synchronize(&self) -> Result<()> {
        Ok(())
    }

    /// Creates a stream that waits for no other.
    fn create_stream(&self) -> Result<Stream> {
        Ok(Stream::default())
    }

    /// Gives a stream back.
    fn destroy_stream(&self, _stream: Stream) {}

    /// Queues `work`.
    ///
    /// # Safety
    /// Everything that `work` names stays mapped, and is left alone, until it has finished.
    unsafe fn submit(&self, stream: Stream, work: Work<'_>) -> Result<()>;

    /// Waits for `stream`.
    fn finish(&self, _stream: Stream) -> Result<()> {
        Ok(())
    }

    /// Marks the present end of `stream`.
    fn record(&self, _stream: Stream) -> Result<Event> {
        Ok(Event(0))
    }

    /// Whether the work before `event` has finished.
    fn has_passed(&self, _event: Event) -> Result<bool> {
        Ok(true)
    }

    /// Waits for the work before `event`.
    fn finish_before(&self, _event: Event) -> Result<()> {
        Ok(())
    }

    /// Makes later work on `stream` wait for `event`.
    fn wait(&self, _stream: Stream, _event: Event) -> Result<()> {
        Ok(())
    }

    /// Gives an event back.
    fn destroy_event(&self, _event: Event) {}

    /// Page-locks host memory, so that the device can reach it: if need be and allowed, only to read.
    ///
    /// # Safety
    /// `span` stays mapped until it is unpinned.
    unsafe fn pin(&self, _span: Span, _may_be_read_only: bool) -> Result<()> {
        Ok(())
    }

    /// Undoes [`Self::pin`].
    fn unpin(&self, _span: Span) {}

    /// Makes surveying, packing and unpacking possible.
    fn load_kernels(&self) -> Result<()> {
        Ok(())
    }
}

/// The real back end for `device`.
pub fn open(device: DeviceId) -> Result<Arc<dyn Backend>> {
    Ok(match device {
        DeviceId::Cpu => Arc::new(HostBackend),
        DeviceId::Cuda(index) => Arc::new(CudaBackend::open(index)?),
    })
}
