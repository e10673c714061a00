//! A checkpoint's file as one heap's backup. If the file is on tmpfs, a GPU can read its pages.

use std::sync::{Arc, OnceLock};

use crate::base::error::Result;
use crate::base::system::background;
use crate::base::system::pages::FilePages;
use crate::base::units::{Address, Bytes};
use crate::checkpoint::File;
use crate::driver::Device;

pub(crate) struct OriginFile {
    pub file: Arc<File>,
    /// Pinning a file on a disk would keep the kernel from dropping it from the page cache.
    pub is_pinnable: bool,
    /// Pinning is tried once.
    pinned: OnceLock<Option<PinnedFile>>,
}

impl OriginFile {
    pub fn new(file: &Arc<File>, device: &Device) -> Self {
        let is_pinnable = !device.traits.is_host && file.data_in_ram().is_some();
        Self { file: file.clone(), is_pinnable, pinned: OnceLock::new() }
    }

    /// Pins the file unless it has been written to, and returns where `device` can read its data.
    pub fn pin(&self, device: &Arc<Device>) -> Option<Address> {
        let pin = || {
            let (descriptor, data) = self.file.data_in_ram()?;
            let [start, end] = [data.start, data.end].map(|number| Bytes(number as usize));
            FilePages::new(descriptor, end)
                .and_then(|pages| PinnedFile::new(pages, start, device))
                .inspect_err(|error| tracing::info!("a checkpoint on tmpfs is not pinned: {error}"))
                .ok()
        };
        self.file
            .is_unchanged()
            .then(|| self.pinned.get_or_init(pin).as_ref())?
            .map(|pinned| pinned.data)
    }
}

impl Drop for OriginFile {
    /// Unpinning waits for the device, and freeing a tensor must not.
    fn drop(&mut self) {
        if let Some(pinned) = self.pinned.take().flatten() {
            background::dispose_of(pinned);
        }
    }
}

struct PinnedFile {
    pages: FilePages,
    data: Address,
    device: Arc<Device>,
}

impl PinnedFile {
    fn new(pages: FilePages, data_offset: Bytes, device: &Arc<Device>) -> Result<Self> {
        // SAFETY: `drop` unpins the pages before they are unmapped.
        unsafe { device.backend.pin_file(pages.span()) }?;
        Ok(Self { data: pages.span().start + data_offset, pages, device: device.clone() })
    }
}

impl Drop for PinnedFile {
    fn drop(&mut self) {
        let _no_capture = self.device.captures.exclude();
        self.device.backend.unpin(self.pages.span());
    }
}
