//! The bridge's calls that say which memory may be used, and that keep it so.

use super::boundary::enter;
use super::bridge;
use super::switching::stream_on;
use crate::base::error::Result;
use crate::base::units::{Address, Bytes, Span};
use crate::process::{self, Owned};
use crate::runtime::core;

pub(super) fn closed(tag: &str) -> bridge::Closed {
    let core::Closed { ranges, spans } = process::core().closed(tag);
    let [ranges, spans] = [ranges, spans].map(|all| all.into_iter().map(Into::into).collect());
    bridge::Closed { ranges, spans }
}

pub(super) fn paused_tag_of(start: usize, len: usize) -> String {
    let tag = process::core().paused_tag_of(Span::new(Address(start), Bytes(len)));
    tag.as_deref().unwrap_or_default().into()
}

pub(super) fn is_any_arriving() -> bool {
    process::core().is_any_arriving()
}

pub(super) struct Hold(Owned<core::Hold>);

impl Hold {
    pub(super) fn switching_tags(&self) -> Vec<String> {
        let swap = self.0.get().ok().and_then(|hold| hold.swap.as_ref());
        swap.iter().flat_map(|(_, tags)| tags).map(ToString::to_string).collect()
    }

    pub(super) fn wait_for(&self, span: bridge::Span, device: i16, stream: usize) -> Result<()> {
        enter(|core| {
            let Some((pending, _)) = &self.0.get()?.swap else { return Ok(()) };
            core.wait_for(pending, Some(&[span.into()]), stream_on(device, stream))
        })
    }
}

pub(super) fn hold_for_copy(sources: &[usize], targets: &[usize]) -> Result<Box<Hold>> {
    let [sources, targets] =
        [sources, targets].map(|all| all.iter().copied().map(Address).collect::<Vec<_>>());
    enter(|core| Ok(Box::new(Hold(Owned::new(core.hold_for_copy(&sources, &targets))))))
}

pub(super) fn hold_tags(tags: &[&str], addresses: &[usize]) -> Result<Box<Hold>> {
    let addresses: Vec<_> = addresses.iter().copied().map(Address).collect();
    enter(|core| {
        tags.iter().try_for_each(|tag| core.declare(tag))?;
        Ok(Box::new(Hold(Owned::new(core.hold(tags, &addresses)))))
    })
}
