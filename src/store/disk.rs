//! A store on disk: one backup's share of a scratch file.

use std::sync::Arc;

use super::files::{ScratchFile, ScratchFiles};
use crate::base::error::Result;
use crate::base::settings::{self, Settings};
use crate::base::span_set::SpanSet;
use crate::base::system::background;
use crate::base::units::{Bytes, Span};

/// From this size, a backup's space is freed in the background.
const LARGE: Bytes = Bytes::mib(64);

pub(crate) struct Disk {
    /// The most RAM that a transfer should use.
    pub buffer: Bytes,
    pub(super) file: Arc<ScratchFile>,
    owned: SpanSet,
}

impl Disk {
    pub(super) fn new(settings: &Settings, files: &ScratchFiles) -> Result<Self> {
        let (buffer, file) = (settings::disk_buffer()?, files.get(&settings.disk_directory())?);
        Ok(Self { buffer, file, owned: SpanSet::default() })
    }

    pub(super) fn grow(&mut self, len: Bytes) -> Result<Vec<Span>> {
        let places = background::outwait(|| self.file.claim(len))?;
        self.owned.extend(places.iter().copied());
        Ok(places)
    }

    pub(super) fn release(&mut self, place: Span) {
        self.owned.remove(place);
        self.give_back([place].into_iter().collect());
    }

    /// A file system can take 300 ms to free each GiB, which a resume or a free need not wait for.
    fn give_back(&self, places: SpanSet) {
        let spent = Spent(self.file.clone(), places);
        if spent.1.len() >= LARGE {
            background::dispose_of(spent);
        }
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        let owned = std::mem::take(&mut self.owned);
        self.give_back(owned);
    }
}

/// Space that is released when this is dropped.
struct Spent(Arc<ScratchFile>, SpanSet);

impl Drop for Spent {
    fn drop(&mut self) {
        self.1.iter().for_each(|place| self.0.release(place));
    }
}
