//! A GPU's addresses with nothing behind them, for replaying traces.

use super::backend::synchronous_streams;
use super::{Backend, Handle, HostBackend, Place, RawEvent, Stream, Traits, Work};
use crate::base::error::Result;
use crate::base::units::{Bytes, Span};

/// Does no work, and never runs out.
pub struct NullBackend;

impl Backend for NullBackend {
    synchronous_streams!();

    fn traits(&self) -> Traits {
        Traits::GPU
    }
    fn available(&self) -> Bytes {
        Bytes::MAX
    }
    /// Real addresses, so that no pointer in the process is mistaken for one of them.
    fn reserve(&self, len: Bytes) -> Result<Span> {
        HostBackend.reserve(len)
    }
    unsafe fn unreserve(&self, span: Span) {
        // SAFETY: as the caller promises.
        unsafe { HostBackend.unreserve(span) };
    }
    fn create(&self, _: Bytes, _: Place) -> Result<Handle> {
        Ok(Handle(0))
    }
    fn release(&self, _: Handle) {}
    unsafe fn map(&self, _: Handle, _: Span) -> Result<()> {
        Ok(())
    }
    unsafe fn unmap(&self, _: Span) -> Result<()> {
        Ok(())
    }
    unsafe fn submit(&self, _: Stream, _: Work<'_>) -> Result<()> {
        Ok(())
    }
}
