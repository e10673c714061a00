//! The bridge's calls for switches.

use std::sync::Arc;

use super::boundary::enter;
use super::bridge;
use crate::base::error::Result;
use crate::base::units::{Address, Bytes, Span};
use crate::driver::{DeviceId, Stream};
use crate::heap::Amount;
use crate::loading;
use crate::process::{self, Owned, completions};
use crate::runtime::core::{Core, Side, Switch};
use crate::switching::{self, Report};

pub(super) fn run_switch(switch: &bridge::Switch<'_>) -> Result<bridge::Report> {
    enter(|core| switch.translate(|switch| core.switch_with_rescue(switch))).map(Into::into)
}

pub(super) fn start_switch(switch: &bridge::Switch<'_>) -> Result<Box<Pending>> {
    start(|core| Ok(vec![switch.translate(|switch| core.switch_async(switch))?]))
}

impl bridge::Switch<'_> {
    fn translate<T>(&self, run: impl FnOnce(Switch<'_>) -> Result<T>) -> Result<T> {
        if self.pauses_all || !self.pause.is_empty() {
            // A malformed variable has left uncaptured what was meant to be paused.
            process::launch()?;
        }
        let side = |is_all, tags| if is_all { Side::All } else { Side::Named(tags) };
        let discarded: Vec<_> = self.discarded.iter().copied().map(Span::from).collect();
        run(Switch {
            pause: side(self.pauses_all, self.pause),
            amount: if self.is_partial { Amount::Live(Bytes(self.amount)) } else { Amount::All },
            discarded: &discarded,
            resume: side(self.resumes_all, self.resume),
        })
    }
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
        core.resume_of(span.start)
            .map_or(Ok(()), |pending| core.wait_for(&pending, Some(&[span]), stream))
    })
}

pub(super) fn wait_for_resume(address: usize) -> Result<()> {
    enter(|core| {
        core.resume_of(Address(address)).map_or(Ok(()), |pending| pending.wait().map(drop))
    })
}

pub(super) fn overwrite_async(
    tag: &str,
    copies: &[bridge::Copy],
    preloads: bool,
) -> Result<Box<Pending>> {
    let copies = copies.iter().map(Into::into).collect();
    start(|core| Ok(vec![loading::overwrite(core, tag, copies, preloads)?]))
}

fn start(switches: impl FnOnce(&Arc<Core>) -> Result<Switches>) -> Result<Box<Pending>> {
    let started = enter(switches)?;
    if !started.is_empty() {
        process::watch_exit_again();
    }
    Ok(Box::new(Pending(Owned::new(started))))
}

/// The CPU has no streams, so the caller waits.
pub(super) fn stream_on(device: i16, stream: usize) -> Option<(DeviceId, Stream)> {
    Some((DeviceId::from_index(device), Stream(stream)))
        .filter(|&(device, _)| device != DeviceId::Cpu)
}

type Switches = Vec<Arc<switching::Pending>>;

/// Any number of switches, which are waited for together.
pub(super) struct Pending(Owned<Switches>);

impl Pending {
    pub(super) fn is_done(&self) -> Result<bool> {
        enter(|_| Ok(self.0.get()?.iter().all(|pending| pending.is_done())))
    }

    pub(super) fn cancel(&self) -> Result<()> {
        enter(|_| self.0.get().map(|switches| switches.iter().for_each(|pending| pending.cancel())))
    }

    pub(super) fn outstanding(&self) -> Result<usize> {
        let left =
            |pending: &Arc<switching::Pending>| pending.progress.outstanding().map(|len| len.0);
        enter(|_| Ok(self.0.get()?.iter().map(left).sum::<Option<_>>().unwrap_or(usize::MAX)))
    }

    pub(super) fn wait(&self) -> Result<bridge::Report> {
        let add = |sum: Report, pending: &Arc<switching::Pending>| {
            let Report { bytes, copied, duration } = pending.wait()?;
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
        enter(|core| {
            self.0.get()?.iter().try_for_each(|pending| core.wait_for(pending, None, stream))
        })
    }
}

impl From<Report> for bridge::Report {
    fn from(Report { bytes, copied, duration }: Report) -> Self {
        Self { bytes: bytes.0, copied: copied.0, seconds: duration.as_secs_f64() }
    }
}
