//! The bridge's calls for switches.

use std::sync::Arc;

use super::boundary::enter;
use super::bridge;
use crate::base::error::Result;
use crate::base::units::{Address, Bytes, Span};
use crate::driver::{DeviceId, Stream};
use crate::runtime::core::Core;
use crate::runtime::process::{self, Owned, completions};
use crate::switch::{self, Report};

pub(super) fn pause(tags: &[&str]) -> Result<bridge::Report> {
    // A malformed variable has left uncaptured what was meant to be paused.
    enter(|core| process::launch().and_then(|_| core.pause(tags))).map(Into::into)
}

pub(super) fn pause_part(tags: &[&str], len: usize) -> Result<bridge::Report> {
    enter(|core| process::launch().and_then(|_| core.pause_part(tags, Bytes(len)))).map(Into::into)
}

pub(super) fn pause_discarding(tags: &[&str], spans: &[bridge::Span]) -> Result<bridge::Report> {
    let spans: Vec<_> = spans.iter().copied().map(Span::from).collect();
    enter(|core| core.pause_discarding(tags, &spans)).map(Into::into)
}

pub(super) fn resume(tags: &[&str]) -> Result<bridge::Report> {
    enter(|core| core.resume(tags)).map(Into::into)
}

pub(super) fn swap(pause: &[&str], resume: &[&str]) -> Result<bridge::Report> {
    enter(|core| core.swap(pause, resume)).map(Into::into)
}

pub(super) fn resume_async(tags: &[&str]) -> Result<Box<Pending>> {
    start(|core| Ok(vec![core.resume_async(tags)?]))
}

pub(super) fn pause_async(tags: &[&str]) -> Result<Box<Pending>> {
    start(|core| process::launch().and_then(|_| Ok(vec![core.pause_async(tags)?])))
}

pub(super) fn swap_async(pause: &[&str], resume: &[&str]) -> Result<Box<Pending>> {
    start(|core| Ok(vec![core.swap_async(pause, resume)?]))
}

pub(super) fn wake(tags: &[&str]) -> Result<Box<Pending>> {
    start(|core| core.wake(tags))
}

pub(super) fn needs_waking(tag: &str) -> bool {
    process::core().needs_waking(tag)
}

pub(super) fn set_order(spans: &[bridge::Span]) {
    process::core().set_order(&spans.iter().copied().map(Span::from).collect::<Vec<_>>());
}

pub(super) fn wait_for_span(span: bridge::Span, device: i16, stream: usize) -> Result<()> {
    let (span, stream) = (Span::from(span), stream_on(device, stream));
    enter(|core| {
        core.resume_of(span.start).map_or(Ok(()), |it| core.wait_for(&it, Some(&[span]), stream))
    })
}

pub(super) fn wait_for_resume(address: usize) -> Result<()> {
    enter(|core| core.resume_of(Address(address)).map_or(Ok(()), |it| it.wait().map(drop)))
}

pub(super) fn overwrite_async(
    tag: &str,
    copies: &[bridge::Copy],
    preloads: bool,
) -> Result<Box<Pending>> {
    let copy = |it: &bridge::Copy| (Span::new(Address(it.from), Bytes(it.len)), Address(it.to));
    start(|core| {
        Ok(vec![core.overwrite_async(tag, copies.iter().map(copy).collect(), preloads)?])
    })
}

fn start(switches: impl FnOnce(&Arc<Core>) -> Result<Switches>) -> Result<Box<Pending>> {
    let started = enter(switches)?;
    if !started.is_empty() {
        process::watch_exit_again();
    }
    Ok(Box::new(Pending(Owned::new(started))))
}

/// The CPU has no streams, so the caller waits.
fn stream_on(device: i16, stream: usize) -> Option<(DeviceId, Stream)> {
    Some((DeviceId::from_index(device), Stream(stream))).filter(|it| it.0 != DeviceId::Cpu)
}

type Switches = Vec<Arc<switch::Pending>>;

/// Any number of switches, which are waited for together.
pub(super) struct Pending(Owned<Switches>);

impl Pending {
    pub(super) fn is_done(&self) -> Result<bool> {
        enter(|_| Ok(self.0.get()?.iter().all(|it| it.is_done())))
    }

    pub(super) fn cancel(&self) -> Result<()> {
        enter(|_| self.0.get().map(|switches| switches.iter().for_each(|it| it.cancel())))
    }

    pub(super) fn outstanding(&self) -> Result<usize> {
        let left = |it: &Arc<switch::Pending>| it.progress.outstanding().map(|len| len.0);
        enter(|_| Ok(self.0.get()?.iter().map(left).sum::<Option<_>>().unwrap_or(usize::MAX)))
    }

    pub(super) fn wait(&self) -> Result<bridge::Report> {
        let add = |sum: Report, it: &Arc<switch::Pending>| {
            let Report { bytes, copied, duration } = it.wait()?;
            let duration = duration.max(sum.duration);
            Ok(Report { bytes: sum.bytes + bytes, copied: sum.copied + copied, duration })
        };
        enter(|_| self.0.get()?.iter().try_fold(Report::default(), add)).map(Into::into)
    }

    pub(super) fn notify(&self, token: i64) -> Result<()> {
        enter(|_| {
            let (switches, completion) = (self.0.get()?, Arc::new(completions::posting(token)));
            for switch in switches {
                switch.notify(Box::new(completion.clone()));
            }
            Ok(())
        })
    }

    pub(super) fn hold(&self, device: i16, stream: usize) -> Result<()> {
        let stream = stream_on(device, stream);
        enter(|core| self.0.get()?.iter().try_for_each(|it| core.wait_for(it, None, stream)))
    }
}

impl From<Report> for bridge::Report {
    fn from(Report { bytes, copied, duration }: Report) -> Self {
        Self { bytes: bytes.0, copied: copied.0, seconds: duration.as_secs_f64() }
    }
}
