//! The bridge's calls that say which memory may be used, and that keep it so.

use super::boundary::enter;
use super::bridge;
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

pub(super) struct Hold {
    _hold: Owned<core::Hold>,
}

pub(super) fn hold_tags(tags: &[&str], addresses: &[usize]) -> Result<Box<Hold>> {
    let addresses: Vec<_> = addresses.iter().copied().map(Address).collect();
    enter(|core| {
        tags.iter().try_for_each(|tag| core.declare(tag))?;
        Ok(Box::new(Hold { _hold: Owned::new(core.hold(tags, &addresses)) }))
    })
}
