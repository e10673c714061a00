//! The bridge's calls for switching tags and asking about them.

use std::sync::Arc;

use super::boundary::{enter, path_of};
use super::ffi;
use crate::backend::{DeviceId, Stream};
use crate::core::Contents;
use crate::error::Result;
use crate::process::{Owned, completions};
use crate::switch::{self, Report};
use crate::units::{Address, Bytes, Span};
use crate::{process, settings};

pub(super) fn pause(tags: &[&str]) -> Result<ffi::Report> {
    // A malformed variable has left uncaptured what was meant to be paused.
    enter(|core| process::launch().and_then(|_| core.pause(tags))).map(Into::into)
}

pub(super) fn resume(tags: &[&str]) -> Result<ffi::Report> {
    enter(|core| core.resume(tags)).map(Into::into)
}

pub(super) fn swap(pause: &[&str], resume: &[&str]) -> Result<ffi::Report> {
    enter(|core| core.swap(pause, resume)).map(Into::into)
}

pub(super) fn resume_async(tags: &[&str]) -> Result<Box<Pending>> {
    process::watch_exit_again();
    let resume = enter(|core| core.resume_async(tags))?;
    Ok(Box::new(Pending(Owned::new(resume))))
}

pub(super) struct Pending(Owned<Arc<switch::Pending>>);

impl Pending {
    pub(super) fn is_done(&self) -> Result<bool> {
        enter(|_| Ok(self.0.get()?.is_done()))
    }

    pub(super) fn wait(&self) -> Result<ffi::Report> {
        enter(|_| self.0.get()?.wait()).map(Into::into)
    }

    pub(super) fn notify(&self, token: i64) -> Result<()> {
        enter(|_| self.0.get().map(|pending| pending.notify(completions::posting(token))))
    }

    pub(super) fn hold(&self, device: i16, stream: usize) -> Result<()> {
        enter(|core| core.hold_stream(self.0.get()?, DeviceId::from_index(device), Stream(stream)))
    }
}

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

pub(super) fn paused_tag_of(address: usize) -> String {
    process::core().paused_tag_of(Address(address)).as_deref().unwrap_or_default().into()
}

pub(super) fn remove_tag(tag: &str) -> Result<()> {
    enter(|core| core.remove(tag))
}

pub(super) fn contents(start: usize, len: usize) -> ffi::Contents {
    match process::core().contents(Span::new(Address(start), Bytes(len))) {
        Contents::Resident => ffi::Contents::Resident,
        Contents::Mapped => ffi::Contents::Mapped,
        Contents::Stored => ffi::Contents::Stored,
        Contents::Discarded => ffi::Contents::Discarded,
    }
}

/// # Safety
/// As for [`crate::Core::read`].
pub(super) unsafe fn read(copies: &[ffi::Copy], device: i16, stream: usize) -> Result<()> {
    let convert = |it: &ffi::Copy| (Span::new(Address(it.from), Bytes(it.len)), Address(it.to));
    let copies: Vec<_> = copies.iter().map(convert).collect();
    // SAFETY: as the caller promises.
    enter(|core| unsafe { core.read(&copies, DeviceId::from_index(device), Stream(stream)) })
}

pub(super) fn finish_reads(device: i16) -> Result<()> {
    enter(|core| core.finish_reads(DeviceId::from_index(device)))
}

pub(super) fn is_guard_requested() -> Result<bool> {
    enter(|_| settings::guard_requested())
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

impl From<Report> for ffi::Report {
    fn from(Report { bytes, copied, duration }: Report) -> Self {
        Self { bytes: bytes.0, copied: copied.0, seconds: duration.as_secs_f64() }
    }
}
