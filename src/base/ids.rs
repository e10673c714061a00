//! The names of devices and streams.

use std::fmt;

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

/// A queue of work on a device. The default is the device's default stream.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Stream(pub usize);
