//! Finding room for a block, by the cheapest means that wastes little.
//!
//! The means are tried in this order: the stream's own idle memory, a little growth, other streams'
//! idle memory, a stitch, growth with other heaps' idle memory, and growth with new memory.

use std::time::Instant;

use rustc_hash::FxHashSet;

use super::{HeapContext, HeapState};
use crate::alloc::{Owner, Site};
use crate::base::error::{Error, Result};
use crate::base::units::{Bytes, Span};
use crate::driver::{Class, Event, PAGE, Place, Stream};
use crate::pages::Extent;

/// The length of extents in a heap whose blocks come and go: a hole strands about one of them, and
/// a stitch takes 3 ms for each GiB.
pub(super) const GRAIN: Bytes = Bytes::mib(16);

impl HeapState {
    /// Returns `len` idle bytes of `stream`'s.
    pub(super) fn find_room(&mut self, len: Bytes, context: HeapContext<'_>) -> Result<Span> {
        let stream = context.stream;
        if context.heap.has_whole_blocks() {
            return self.counting_calls(|state| state.find_room_in_one_extent(len, context));
        }
        match self.addresses.fit(Some(stream), len) {
            Some(block) if self.split_by(stream, block).is_none() => Ok(block),
            _ => self.counting_calls(|state| state.make_room(len, context)),
        }
    }

    /// Nothing is stitched, so idle memory in another shape stays idle until a trim or a pause.
    fn find_room_in_one_extent(&mut self, len: Bytes, context: HeapContext<'_>) -> Result<Span> {
        let stream = context.stream;
        for (owner, block) in self.stream_uses.take_finished().collect::<Vec<_>>() {
            self.recycle(owner, block);
        }
        self.addresses.transfer(None, Some(stream));
        let in_one_extent = |run: Span| {
            let mut parts =
                self.pages.extents_under(run).filter_map(|extent| extent.span().intersect(run));
            parts.find(|part| part.len() >= len).filter(|span| !self.stitches.contains(span.start))
        };
        if let Some(part) = self.addresses.idle_runs(Some(stream), len).find_map(in_one_extent) {
            return Ok(part.head(len));
        }
        // Blocks of a few pages share an extent, so that rounding wastes little.
        let shares = self.kind.class == Class::Large && len < GRAIN / 2;
        let pages = self.find_vacancy(if shares { GRAIN } else { len.round_up(PAGE) }, context)?;
        self.back(&[pages], Bytes::MAX, context).map(|()| pages.head(len))
    }

    fn make_room(&mut self, len: Bytes, context: HeapContext<'_>) -> Result<Span> {
        let stream = context.stream;
        for (owner, block) in self.stream_uses.take_finished().collect::<Vec<_>>() {
            self.recycle(owner, block);
        }
        self.addresses.transfer(None, Some(stream));
        if let Some(block) = self.refined_fit(len, context)? {
            return Ok(block);
        }
        if self.kind.class == Class::Large && self.idle_bytes() >= GRAIN {
            let site = self.addresses.site(stream, len);
            let grew = match site.filter(|site| self.can_afford(site)) {
                Some(site) => succeeded_or_full(self.grow(&site, context))?,
                None => false,
            };
            if !grew && let Some(block) = self.reuse(len, context)? {
                return Ok(block);
            }
        }
        if self.addresses.fit(Some(stream), len).is_none() {
            let site = self.find_site(len, context)?;
            self.grow(&site, context)?;
        }
        self.addresses.fit(Some(stream), len).ok_or_else(|| Error::Internal("grew in vain".into()))
    }

    /// Whether growing keeps the heap within a sixty-fourth of the most that it has had to hold.
    fn can_afford(&self, site: &Site) -> bool {
        let peak = self.growth.peak.max(self.bytes_in_use() + site.block.len());
        self.pages.bytes_in(Place::Device) + site.missing.len() <= peak + peak / 64
    }

    fn reuse(&mut self, len: Bytes, context: HeapContext<'_>) -> Result<Option<Span>> {
        let stream = context.stream;
        if !self.traits().has_handles {
            // Any pages can back any addresses, so giving idle pages back does what a stitch would.
            let runs: Vec<_> = self.addresses.idle_runs(Some(stream), PAGE).collect();
            return runs
                .into_iter()
                .try_for_each(|run| self.release_idle(run, drop))
                .map(|()| None);
        }
        self.take_from_other_streams(stream, len)?;
        if let Some(block) = self.refined_fit(len, context)? {
            return Ok(Some(block));
        }
        if !self.stitches.activate(stream, len, &mut self.addresses, &mut self.pages) {
            self.stitch(len, context)?;
        }
        Ok(self.addresses.fit(Some(stream), len))
    }

    /// Takes one run that holds `len` from another stream, or else all that the others have.
    fn take_from_other_streams(&mut self, stream: Stream, len: Bytes) -> Result<()> {
        // Waiting for a stream that is being captured would join the capture.
        if self.device.captures.is_capturing() {
            return Ok(());
        }
        let has_any =
            |&other: &Stream| other != stream && self.addresses.fit(Some(other), PAGE).is_some();
        let owners: Vec<_> = self.addresses.owners().flatten().filter(has_any).collect();
        let fits = owners.iter().filter_map(|&stream| {
            Some((stream, self.addresses.idle_runs(Some(stream), len).next()?))
        });
        if let Some((other, run)) = fits.min_by_key(|(_, run)| run.len()) {
            self.wait_for(other, stream)?;
            // Taking up to the end of the last extent leaves the other stream no useless sliver.
            let last = self.pages.extents(run.head(len)).last().map(|extent| extent.span().end);
            let taken = run.head(len.max(last.map_or(len, |end| end - run.start)));
            self.addresses.take_idle(Some(other), taken);
            self.addresses.recycle(Some(stream), taken);
            return Ok(());
        }
        for other in owners {
            self.wait_for(other, stream)?;
            self.addresses.transfer(Some(other), Some(stream));
        }
        Ok(())
    }

    fn wait_for(&mut self, other: Stream, stream: Stream) -> Result<()> {
        self.activity.stream_waits += 1;
        Event::new(&self.device.backend, other)?.hold(&*self.device.backend, stream)
    }

    /// Stitches `len` bytes together, unless plain growth would take hardly more new memory.
    fn stitch(&mut self, len: Bytes, context: HeapContext<'_>) -> Result<()> {
        let (start, stream) = (Instant::now(), context.stream);
        let spare: Bytes = self.spare_extents(Some(stream)).map(Span::len).sum();
        let lacking = len.saturating_sub(spare).round_up(PAGE);
        if lacking + GRAIN > self.addresses.site(stream, len).map_or(len, |site| site.missing.len())
        {
            return Ok(());
        }
        self.growth.is_fine_grained = true;
        if lacking > Bytes::ZERO {
            let missing = self.find_vacancy(lacking, context)?;
            self.back(&[missing], GRAIN, context)?;
        }
        let homes = enough(self.spare_extents(Some(stream)), len);
        let span = self.take_aside(homes.iter().map(|home| home.len()).sum(), context)?;
        let created = self.stitches.create(span, &homes, &self.pages);
        created.inspect_err(|_| self.addresses.abandon(span))?;
        self.stitches.activate(stream, len, &mut self.addresses, &mut self.pages);
        let most = (3 * self.pages.extent_count()).max(1024);
        // What cannot be undone now is undone by the next trim.
        let _ = self.stitches.prune(most, &self.device, &mut self.addresses);

        self.activity.stitches += 1;
        self.activity.stitch_nanos += start.elapsed().as_nanos() as usize;
        tracing::debug!("stitched {len} from {} extents in {:.1?}", homes.len(), start.elapsed());
        Ok(())
    }

    /// The extents that are wholly idle and at home, from the smallest holes first.
    pub(super) fn spare_extents(&self, owner: Owner) -> impl Iterator<Item = Span> {
        self.addresses.idle_runs(owner, PAGE).flat_map(move |run| {
            let extents = self.pages.extents(run).map(Extent::span);
            extents.filter(move |span| span.end <= run.end && !self.stitches.contains(span.start))
        })
    }

    /// Makes the idle addresses belong to no stream, so that their extents can be unmapped. Returns
    /// false if an owning stream has queued work.
    ///
    /// Only the allocating stream is ever waited for. Another stream may be running a collective that
    /// cannot end until this thread has queued more work.
    pub(super) fn try_settle(&mut self, context: HeapContext<'_>) -> Result<bool> {
        if self.device.captures.is_capturing() {
            return Ok(false);
        }
        let owners: Vec<_> = self.addresses.owners().flatten().collect();
        let has_any = |&owner: &Stream| self.addresses.fit(Some(owner), Bytes(1)).is_some();
        let users: FxHashSet<_> =
            owners.iter().copied().filter(has_any).chain(self.stitches.users()).collect();
        let is_idle = |stream| Event::new(&self.device.backend, stream)?.passes_at_once();
        for &other in users.iter().filter(|&&user| user != context.stream) {
            if !is_idle(other)? {
                return Ok(false);
            }
        }
        if users.contains(&context.stream) && !is_idle(context.stream)? {
            return if context.may_wait { Err(Error::StreamBusy) } else { Ok(false) };
        }
        for owner in owners {
            self.addresses.transfer(Some(owner), None);
        }
        self.stitches.dissolve(&mut self.addresses).map(|()| true)
    }

    /// A coarse idle extent that `block` would pin while using only part of it.
    fn split_by(&self, stream: Stream, block: Span) -> Option<Span> {
        if self.kind.class != Class::Large {
            return None;
        }
        let last = self.pages.extent_at(block.end).filter(|extent| !extent.is_shared())?.span();
        let is_split = last.len() > GRAIN * 2 && last.start < block.end;
        (is_split && self.addresses.is_idle(Some(stream), last)).then_some(last)
    }

    /// The best fit, once any extent that it would split has been replaced by fine ones.
    fn refined_fit(&mut self, len: Bytes, context: HeapContext<'_>) -> Result<Option<Span>> {
        let stream = context.stream;
        let fit = self.addresses.fit(Some(stream), len);
        let Some(coarse) = fit.and_then(|block| self.split_by(stream, block)) else {
            return Ok(fit);
        };
        if !self.try_settle(context)? {
            return Ok(fit);
        }
        tracing::debug!("replacing an extent of {} by finer ones", coarse.len());
        self.growth.is_fine_grained = true;
        self.addresses.transfer(None, Some(stream));
        self.release_idle(coarse, drop)?;
        let alone = HeapContext { is_replacing: true, ..context };
        succeeded_or_full(self.back(&[coarse], GRAIN, alone))?;
        Ok(self.addresses.fit(Some(stream), len))
    }
}

/// The first of `spans`, until they add up to `len`.
pub(super) fn enough(spans: impl Iterator<Item = Span>, mut len: Bytes) -> Vec<Span> {
    let is_needed = |span: &Span| {
        let was_needed = len > Bytes::ZERO;
        len = len.saturating_sub(span.len());
        was_needed
    };
    spans.take_while(is_needed).collect()
}

/// Turns running out of device memory into `false`.
pub(super) fn succeeded_or_full(result: Result<()>) -> Result<bool> {
    match result {
        Err(error) if error.exhausted_device().is_some() => Ok(false),
        result => result.map(|()| true),
    }
}
