//! The bridge's calls for offloads.

use std::sync::Arc;

use super::boundary::{enter, figures};
use super::bridge;
use crate::base::error::{Error, Result, log_panic};
use crate::base::units::{Address, Bytes, Span};
use crate::codec::{Picks, Selection};
use crate::driver::{DeviceId, Stream};
use crate::offload::{self, OffloadTerms, Source};
use crate::process::{self, Owned};

pub(super) struct Offload(Owned<Arc<offload::Offload>>);

/// # Safety
/// As for [`crate::Offload::new`].
pub(super) unsafe fn open_offload(
    tag: &str,
    sources: &[bridge::Source],
    terms: &bridge::OffloadTerms,
) -> Result<Box<Offload>> {
    process::watch_exit_again();
    let sources = sources_of(sources);
    let companions: Vec<_> = terms.companions.iter().copied().map(Bytes).collect();
    let terms = OffloadTerms {
        budget: budget_of(terms.budget),
        device: DeviceId::from_index(terms.device),
        backup: terms.backup.into(),
        companions: &companions,
    };
    // SAFETY: as the caller promises.
    let offload = enter(|core| unsafe { offload::Offload::new(core, tag, &sources, &terms) })?;
    Ok(Box::new(Offload(Owned::new(offload))))
}

fn budget_of(len: i64) -> Option<Bytes> {
    len.try_into().ok().map(Bytes)
}

fn sources_of(sources: &[bridge::Source]) -> Vec<Source> {
    let source = |source: &bridge::Source| Source {
        span: Span::new(Address(source.start), Bytes(source.len)),
        device: DeviceId::from_index(source.device),
        row: Bytes(source.row),
    };
    sources.iter().map(source).collect()
}

fn selected(selection: &bridge::Selection) -> Option<(usize, Selection)> {
    let &bridge::Selection { weight, start, stride, len, indices, count, rows, picks } = selection;
    let picks = match picks {
        bridge::Picks::Int32 => Picks::Int32,
        bridge::Picks::Int64 => Picks::Int64,
        bridge::Picks::Offsets => Picks::Offsets,
        _ => Picks::First,
    };
    (rows > 0).then_some((weight, Selection { start, stride, len, indices, count, rows, picks }))
}

impl Offload {
    pub(super) fn home(&self, weight: usize) -> Result<usize> {
        enter(|_| Ok(self.0.get()?.home(weight).0))
    }

    /// # Safety
    /// As for [`crate::Offload::acquire_rows`].
    pub(super) unsafe fn acquire(
        &self,
        weights: &[usize],
        selection: &bridge::Selection,
        stream: usize,
    ) -> Result<Vec<usize>> {
        let in_child =
            |error: Error| error.during("use an offloaded weight in a forked child".into());
        // SAFETY: as the caller promises.
        let addresses = enter(|_| unsafe {
            self.0.get().map_err(in_child)?.acquire_rows(
                weights,
                selected(selection),
                Stream(stream),
            )
        })?;
        Ok(addresses.into_iter().map(|address| address.0).collect())
    }

    pub(super) fn release(&self, count: usize, stream: usize) -> Result<()> {
        enter(|_| self.0.get()?.release(count, Stream(stream)))
    }

    pub(super) fn prepare_write(&self, weights: &[usize]) -> Result<()> {
        enter(|_| self.0.get()?.prepare_write(weights))
    }

    /// # Safety
    /// As for [`crate::Offload::store`].
    pub(super) unsafe fn store(&self, weight: usize, address: usize) -> Result<()> {
        // SAFETY: as the caller promises.
        enter(|_| unsafe { self.0.get()?.store(weight, Address(address)) })
    }

    pub(super) fn make_room(&self, largest: usize, companions: &[usize]) -> Result<()> {
        let companions: Vec<_> = companions.iter().copied().map(Bytes).collect();
        enter(|_| self.0.get()?.make_room(Bytes(largest), &companions))
    }

    /// # Safety
    /// As for [`crate::Offload::add`].
    pub(super) unsafe fn add(&self, sources: &[bridge::Source]) -> Result<Vec<usize>> {
        // SAFETY: as the caller promises.
        enter(|_| unsafe { self.0.get()?.add(&sources_of(sources)) })
    }

    pub(super) fn forget(&self, weight: usize) {
        // A forked child has nothing to give back.
        let _ = self.0.get().map(|offload| offload.forget(weight));
    }

    pub(super) fn resize(&self, budget: i64) -> Result<()> {
        enter(|_| self.0.get()?.resize(budget_of(budget)))
    }

    pub(super) fn budget(&self) -> Result<i64> {
        enter(|_| Ok(self.0.get()?.budget().map_or(-1, |budget| budget.0.cast_signed() as i64)))
    }

    pub(super) fn unload(&self) -> Result<()> {
        enter(|_| self.0.get()?.unload())
    }

    pub(super) fn stats(&self) -> Result<Vec<bridge::Figure>> {
        enter(|_| Ok(figures(self.0.get()?.stats())))
    }
}

impl Drop for Offload {
    fn drop(&mut self) {
        log_panic(|| self.0.take().map(drop));
    }
}
