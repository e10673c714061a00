//! The bridge's calls for tags and settings.

use std::sync::Arc;

use super::boundary::{enter, path_of};
use super::bridge;
use crate::base::error::Result;
use crate::base::units::{Address, Bytes, Span};
use crate::driver::{DeviceId, Stream};
use crate::heap::Contents;
use crate::process::{self, Owned};
use crate::store;

pub(super) fn tags() -> Vec<String> {
    process::core().tags().iter().map(ToString::to_string).collect()
}

pub(super) fn is_paused(tag: &str) -> Result<bool> {
    enter(|core| core.is_paused(tag))
}

pub(super) fn set_tag_limit(tag: &str, limit: usize) -> Result<()> {
    enter(|core| core.set_limit(tag, Some(Bytes(limit))))
}

pub(super) fn tag_of(address: usize) -> String {
    process::core().tag_of(Address(address)).as_deref().unwrap_or_default().into()
}

pub(super) fn remove_tag(tag: &str) -> Result<()> {
    enter(|core| core.remove(tag))
}

pub(super) fn contents(start: usize, len: usize) -> bridge::Contents {
    match process::core().contents(Span::new(Address(start), Bytes(len))) {
        Contents::Resident => bridge::Contents::Resident,
        Contents::Mapped => bridge::Contents::Mapped,
        Contents::Stored => bridge::Contents::Stored,
        Contents::Discarded => bridge::Contents::Discarded,
    }
}

/// # Safety
/// As for [`crate::Core::read`].
pub(super) unsafe fn read(copies: &[bridge::Copy], device: i16, stream: usize) -> Result<()> {
    let copies = copies.iter().map(Into::into).collect();
    // SAFETY: as the caller promises.
    enter(|_| unsafe { process::ipc().read(copies, DeviceId::from_index(device), Stream(stream)) })
}

pub(super) fn finish_reads(device: i16) -> Result<()> {
    enter(|core| core.finish_reads(DeviceId::from_index(device)))
}

pub(super) fn raise_guard() {
    process::core().raise_guard();
}

pub(super) fn lower_guard() {
    process::core().lower_guard();
}

pub(super) fn set_disk_directory(path: &[u8]) {
    let path = (!path.is_empty()).then(|| path_of(path).into());
    process::core().configure(|settings| settings.disk_directory = path);
}

pub(super) fn set_packing(name: &str) -> Result<()> {
    enter(|core| name.parse().map(|packing| core.configure(|s| s.packing = Some(packing))))
}

pub(super) fn prefer_whole_blocks() {
    process::core()
        .set_whole_blocks(process::launch().is_ok_and(|launch| launch.whole_blocks != Some(false)));
}

pub(super) struct View(Owned<Option<Arc<store::View>>>);

pub(super) fn view_backup(start: usize) -> Result<Box<View>> {
    enter(|core| core.view(Address(start))).map(|view| Box::new(View(Owned::new(view))))
}

impl View {
    pub(super) fn start(&self) -> usize {
        self.0.get().ok().and_then(Option::as_ref).map_or(0, |view| view.start().0)
    }
}
