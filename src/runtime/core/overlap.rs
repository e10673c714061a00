//! Using the parts of a tag that have arrived, while its resume goes on.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::{Core, Switch};
use crate::base::error::{Error, Result};
use crate::base::units::Span;
use crate::driver::{DeviceId, Stream};
use crate::runtime::tag::{Leased, Tag};
use crate::runtime::turns::Intent;
use crate::switching::Pending;
use crate::transfer::Waiter;

impl Core {
    /// The resumes that will make `tags` resident. It joins those that are under way, and starts one
    /// for the tags that would otherwise stay paused. The result is empty if all are resident.
    pub fn wake(self: &Arc<Self>, tags: &[&str]) -> Result<Vec<Arc<Pending>>> {
        let (mut resumes, mut paused) = (Vec::<Arc<Pending>>::new(), Vec::new());
        for tag in self.find(tags)? {
            match self.turns.last_switch(&tag.name) {
                Some(Intent::Resume(pending)) if !pending.is_done() => {
                    let is_new = !resumes.iter().any(|known| Arc::ptr_eq(known, &pending));
                    resumes.extend(is_new.then_some(pending));
                }
                Some(Intent::Pause) => paused.push(tag.name.clone()),
                _ if !tag.is_paused() => {}
                _ => match tag.failed_resume.lock().clone().filter(|_| tag.is_leased()) {
                    // The lease came before its resume failed. Another resume would ignore the budget.
                    Some(error) => return Err(Error::Shared(error)),
                    None => paused.push(tag.name.clone()),
                },
            }
        }
        if !paused.is_empty() {
            let names: Vec<_> = paused.iter().map(AsRef::as_ref).collect();
            resumes.push(self.switch_async(Switch::resume(&names))?);
        }
        Ok(resumes)
    }

    /// Keeps `tag` from being paused, once the pauses that have been asked for are over.
    pub(crate) fn lease(&self, tag: &Arc<Tag>) -> Result<Leased> {
        loop {
            if let Some(lease) = (!self.turns.has_pause(&tag.name)).then(|| tag.lease()).flatten() {
                // No budget stands in the way of another attempt.
                *tag.failed_resume.lock() = None;
                return Ok(lease);
            } else if tag.is_removed() {
                return Err(Error::InvalidState("the tag has been removed".into()));
            }
            self.require_unheld(tag)?;
            drop(self.take_turn(tag));
        }
    }

    /// Whether `tag` is paused or has a switch under way, and so needs [`Self::wake`].
    pub fn needs_waking(&self, tag: &str) -> bool {
        let is_switching = self.turns.last_switch(tag).is_some_and(|intent| !intent.has_ended());
        is_switching || self.tags.read().get(tag).is_some_and(|tag| tag.is_paused())
    }

    /// Holds later work on a stream, or with no stream the caller, until `pending` has brought
    /// `spans`, or everything. Even for a stream, the caller waits until the copies are queued.
    pub fn wait_for(
        &self,
        pending: &Pending,
        spans: Option<&[Span]>,
        stream: Option<(DeviceId, Stream)>,
    ) -> Result<()> {
        let waiter = match stream {
            Some((device, stream)) => Waiter::Stream(self.device(device)?, stream),
            None => Waiter::Thread,
        };
        if let Some(spans) = spans {
            return pending.progress.wait_for(spans, waiter);
        }
        pending.progress.wait_for_all(waiter)?;
        pending.tags.iter().for_each(|tag| self.host().reseal(tag));
        Ok(())
    }

    /// Says that `spans` are used first, in this order. Resumes restore them in that order, and a
    /// partial pause takes them last.
    pub fn set_order(&self, spans: &[Span]) {
        let mut by_heap = BTreeMap::new();
        for &span in spans {
            if let Some(heap) = self.heap_at(span.start) {
                by_heap.entry(Arc::as_ptr(&heap)).or_insert((heap, Vec::new())).1.push(span);
            }
        }
        for (heap, spans) in by_heap.values() {
            heap.lock().set_order(spans);
        }
    }
}
