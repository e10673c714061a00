//! Addresses, physical memory and the mappings between them, each given back when dropped.

use std::cell::Cell;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;

use super::{Backend, Class, Device, Handle, Meter, PAGE, Place, RESERVATION_UNIT};
use crate::base::error::Result;
use crate::base::system::pages::Pages;
use crate::base::units::{Bytes, Span};

thread_local! {
    static CALLS: Cell<usize> = const { Cell::new(0) };
}

/// How many times this thread has reserved, created, mapped, unmapped or released memory.
pub(crate) fn memory_calls() -> usize {
    CALLS.get()
}

fn counted(backend: &Arc<dyn Backend>) -> &dyn Backend {
    CALLS.set(CALLS.get() + 1);
    &**backend
}

/// Addresses. Its owner drops every [`Mapping`] within it first.
pub(crate) struct Reservation {
    backend: Arc<dyn Backend>,
    span: Span,
}

impl Reservation {
    pub fn new(device: &Device, len: Bytes) -> Result<Self> {
        let span = counted(&device.backend).reserve(len.round_up(RESERVATION_UNIT))?;
        Ok(Self { backend: device.backend.clone(), span })
    }

    pub fn span(&self) -> Span {
        self.span
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        // SAFETY: the span is ours, and its mappings are gone.
        unsafe { counted(&self.backend).unreserve(self.span) };
    }
}

/// A piece of physical memory.
pub(crate) struct Memory {
    pub device: Arc<Device>,
    pub len: Bytes,
    pub place: Place,
    /// Where the ledger counts it, if anywhere.
    pub account: Option<Class>,
    handle: Handle,
}

impl Memory {
    /// Device memory for a heap, which counts against the device's limit.
    pub fn for_heap(device: &Arc<Device>, len: Bytes, class: Class) -> Result<Self> {
        let allowance = device.ledger.lock().allowance();
        if len > allowance {
            return Err(device.exhausted(len));
        }
        let mut memory = Self::uncounted(device, len, Place::Device)?;
        memory.account = Some(class);
        let mut ledger = device.ledger.lock();
        ledger.add(class, Meter::Extents, 1);
        ledger.add(class, Meter::Reserved, len.0);
        Ok(memory)
    }

    pub fn uncounted(device: &Arc<Device>, len: Bytes, place: Place) -> Result<Self> {
        let handle = counted(&device.backend).create(len, place)?;
        Ok(Self { device: device.clone(), len, place, account: None, handle })
    }

    /// A share in the `len` bytes that another process has exported.
    pub fn import(device: &Arc<Device>, descriptor: BorrowedFd<'_>, len: Bytes) -> Result<Self> {
        let handle = device.backend.import(descriptor)?;
        Ok(Self { device: device.clone(), len, place: Place::Device, account: None, handle })
    }

    pub fn export(&self) -> Result<OwnedFd> {
        self.device.backend.export(self.handle)
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        counted(&self.device.backend).release(self.handle);
        if let Some(class) = self.account {
            self.device.expect_wipe(self.len);
            let mut ledger = self.device.ledger.lock();
            ledger.remove(class, Meter::Extents, 1);
            ledger.remove(class, Meter::Reserved, self.len.0);
        }
    }
}

/// Part of a [`Reservation`], with or without memory behind it.
///
/// Its owner gives no other mapping the same addresses, and waits for work that uses them before
/// it unmaps or drops this one.
pub(crate) struct Mapping {
    backend: Arc<dyn Backend>,
    span: Span,
    is_mapped: bool,
}

impl Mapping {
    pub fn new(memory: &Memory, span: Span) -> Result<Self> {
        let mut mapping = Self { backend: memory.device.backend.clone(), span, is_mapped: false };
        mapping.map(memory)?;
        Ok(mapping)
    }

    pub fn span(&self) -> Span {
        self.span
    }

    pub fn is_mapped(&self) -> bool {
        self.is_mapped
    }

    /// Does nothing if something is mapped already.
    pub fn map(&mut self, memory: &Memory) -> Result<()> {
        if !self.is_mapped {
            // SAFETY: the span is reserved, ours alone and not mapped.
            unsafe { counted(&self.backend).map(memory.handle, self.span) }?;
            self.is_mapped = true;
        }
        Ok(())
    }

    pub fn unmap(&mut self) -> Result<()> {
        if self.is_mapped {
            // SAFETY: the owner has waited for all work on the span.
            unsafe { counted(&self.backend).unmap(self.span) }?;
            self.is_mapped = false;
        }
        Ok(())
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        let _ = self.unmap();
    }
}

/// Device memory for the duration of one transfer.
pub(crate) struct Scratch {
    pub mapping: Mapping,
    _memory: Memory,
    _addresses: Reservation,
}

impl Scratch {
    /// `None` if the device has no room for it.
    pub fn new(device: &Arc<Device>, len: Bytes) -> Result<Option<Self>> {
        match Memory::uncounted(device, len.round_up(PAGE), Place::Device).and_then(Self::of) {
            Err(error) if error.exhausted_device().is_some() => Ok(None),
            scratch => scratch.map(Some),
        }
    }

    pub fn of(memory: Memory) -> Result<Self> {
        let addresses = Reservation::new(&memory.device, memory.len)?;
        let mapping = Mapping::new(&memory, addresses.span().head(memory.len))?;
        Ok(Self { mapping, _memory: memory, _addresses: addresses })
    }
}

/// Host RAM, which the device can reach once it has been pinned.
pub(crate) struct Pinned {
    pub pages: Pages,
    by: Option<Arc<dyn Backend>>,
}

impl Pinned {
    pub fn new(len: Bytes, backend: &Arc<dyn Backend>) -> Result<Self> {
        let mut memory = Self::not_yet(len)?;
        memory.pin(backend).map(|()| memory)
    }

    pub fn not_yet(len: Bytes) -> Result<Self> {
        Ok(Self { pages: Pages::new(len)?, by: None })
    }

    /// It overwrites some of the contents.
    pub fn pin(&mut self, backend: &Arc<dyn Backend>) -> Result<()> {
        self.pages.touch();
        // SAFETY: `drop` unpins the pages before they are unmapped.
        unsafe { backend.pin(self.pages.span(), false) }?;
        self.by = Some(backend.clone());
        Ok(())
    }

    pub fn unpin(&mut self) {
        self.by.take().inspect(|backend| backend.unpin(self.pages.span()));
    }

    pub fn is_pinned(&self) -> bool {
        self.by.is_some()
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        self.unpin();
    }
}
