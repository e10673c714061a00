//! What every crossing needs: failures, paths, and the way back to the host.

use std::cell::Cell;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::bridge::{self, Failure, Host, Listener};
use crate::base::error::{Error, Result, contain_panic, log_panic};
use crate::base::units::{Address, Bytes, Span};
use crate::driver::{DeviceId, Devices};
use crate::process;
use crate::runtime::core::{self, Core, Shortage};

thread_local! {
    static LAST_FAILURE: Cell<Failure> = const { Cell::new(Failure::Other) };
}

pub(super) fn last_failure() -> Failure {
    LAST_FAILURE.get()
}

pub(super) fn enter<T>(call: impl FnOnce(&'static std::sync::Arc<Core>) -> Result<T>) -> Result<T> {
    contain_panic(|| call(process::core())).inspect_err(|error| {
        LAST_FAILURE.set(match error.cause() {
            Error::UnknownTag { .. }
            | Error::InvalidArgument(_)
            | Error::BudgetTooSmall { .. }
            | Error::BadCheckpoint { .. } => Failure::InvalidArgument,
            cause if cause.is_out_of_memory() => Failure::OutOfMemory,
            Error::Leased(_) => Failure::Leased,
            Error::Unresponsive { .. } => Failure::Timeout,
            _ => Failure::Other,
        });
    })
}

/// For deallocation, which cannot report a failure, and which leaks once the process is exiting.
pub(super) fn enter_quietly<T>(call: impl FnOnce(&Core) -> T) -> Option<T> {
    if process::is_exiting() { None } else { log_panic(|| call(process::core())) }
}

pub(super) fn figures(all: impl IntoIterator<Item = (&'static str, usize)>) -> Vec<bridge::Figure> {
    let figure = |(name, value): (&str, usize)| bridge::Figure {
        name: name.into(),
        value: value.cast_signed() as i64,
    };
    all.into_iter().map(figure).collect()
}

pub(super) fn path_of(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}

// SAFETY: `host.h` requires it of every implementation.
unsafe impl Sync for Host {}

impl core::Host for &'static Host {
    fn reclaim(&self, device: DeviceId) {
        if device != DeviceId::Cpu {
            Host::reclaim(self, device.index());
        }
    }

    fn settle(&self) {
        Host::settle(self);
    }
}

impl process::Allocator for &'static Host {
    fn is_filling_a_pool(&self) -> bool {
        Host::is_filling_a_pool(self)
    }

    fn refresh_regions(&self) {
        Host::refresh_regions(self);
    }
}

pub(super) fn set_host(host: &'static Host) {
    process::set_allocator(host);
}

// SAFETY: `host.h` requires it of every implementation.
unsafe impl Sync for Listener {}

impl core::Host for &'static Listener {
    fn rescue(&self, Shortage { tag, device, len }: &Shortage) -> bool {
        cxx::let_cxx_string!(tag = tag);
        Listener::rescue(self, &tag, device.index(), len.0)
    }

    fn reseal(&self, tag: &str) {
        cxx::let_cxx_string!(tag = tag);
        Listener::reseal(self, &tag);
    }

    fn expect_arrivals(&self) {
        Listener::expect_arrivals(self);
    }
}

pub(super) fn set_listener(listener: &'static Listener) {
    process::set_listener(listener);
}

impl From<bridge::Span> for Span {
    fn from(span: bridge::Span) -> Self {
        Self::new(Address(span.start), Bytes(span.len))
    }
}

impl From<Span> for bridge::Span {
    fn from(span: Span) -> Self {
        Self { start: span.start.0, len: span.len().0 }
    }
}

impl From<&bridge::Copy> for (Span, Address) {
    fn from(copy: &bridge::Copy) -> Self {
        (Span::new(Address(copy.from), Bytes(copy.len)), Address(copy.to))
    }
}

impl From<bridge::Devices> for Devices {
    fn from(bridge::Devices { index, every_cuda }: bridge::Devices) -> Self {
        if every_cuda { Self::EveryCuda } else { Self::One(DeviceId::from_index(index)) }
    }
}
