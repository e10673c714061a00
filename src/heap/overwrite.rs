//! Giving paused blocks the contents of other paused blocks, all or none, with no memory.
//!
//! A chunk whose new contents are all in checkpoints gets those as its backup. Any other chunk is put
//! together on the host. The old records keep their places until nothing more can fail.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::loading::records_in_files;
use super::{Checkout, Incoming};
use crate::base::error::{Error, Result};
use crate::base::span_set::SpanSet;
use crate::base::units::{Address, Bytes, PAGE, Span};
use crate::codec::CHUNK;
use crate::pages::PageState;
use crate::store::{Backup, Decoder, Origin, Record};
use crate::transfer::{Options, Progress};

/// A source, and the address that is to get its bytes.
type Copy = (Span, Address);

/// What is to become of one chunk of a heap.
struct NewChunk {
    span: Span,
    copies: Vec<Copy>,
    /// Whether other blocks have bytes in the chunk, which `copies` then keep where they are.
    is_shared: bool,
}

/// The records of one heap that are not in its backup: first the new ones, and then the old.
#[derive(Default)]
struct Exchange {
    windows: Vec<Span>,
    records: Vec<Arc<Record>>,
}

/// Runs `copies` between the heaps of `checkouts`. With `preloads` it also restores their pages, except
/// those that only sources use, and all the blocks stay paused.
pub(crate) fn overwrite(
    checkouts: &mut [Checkout],
    copies: &[Copy],
    preloads: bool,
    options: &Options,
    progress: &Progress,
) -> Result<()> {
    let mut exchanges: Vec<_> = checkouts.iter().map(|_| Exchange::default()).collect();
    let result = (exchanges.iter_mut().enumerate())
        .try_for_each(|(index, exchange)| {
            exchange.prepare(checkouts, index, copies, options, progress)
        })
        .and_then(|()| {
            exchange_all(&mut exchanges, checkouts);
            let loaded =
                if preloads { preload(checkouts, copies, options, progress) } else { Ok(()) };
            loaded.inspect_err(|_| exchange_all(&mut exchanges, checkouts))
        });
    for (exchange, checkout) in exchanges.iter().zip(checkouts) {
        checkout.backup.iter_mut().for_each(|backup| backup.release(&exchange.records));
        if result.is_ok() && checkout.heap.kind.discards() {
            let (own, alignment) = (checkout.own(copies), checkout.heap.device.traits.alignment);
            checkout
                .heap
                .lock()
                .notes
                .kept
                .extend(own.iter().map(|&copy| target(copy).round_out(alignment)));
        }
    }
    result
}

impl Exchange {
    /// Makes the new records of `checkouts[index]`.
    fn prepare(
        &mut self,
        checkouts: &mut [Checkout],
        index: usize,
        copies: &[Copy],
        options: &Options,
        progress: &Progress,
    ) -> Result<()> {
        let (mut in_files, mut merged) = (Vec::new(), BTreeMap::new());
        for chunk in checkouts[index].new_chunks(copies)? {
            self.windows.push(chunk.span.round_out(CHUNK));
            match chunk.origin(checkouts) {
                Some(origin) => in_files.push((chunk.span, origin)),
                None => _ = merged.insert(chunk.span.start, chunk),
            }
        }
        if self.windows.is_empty() {
            return Ok(());
        }
        let spans: Vec<_> = merged.values().map(|chunk| chunk.span).collect();
        let backup = checkouts[index]
            .backup_with_room(spans.iter().map(|span| span.len()).sum(), options)?;
        self.records = backup.reserve(&spans)?;
        let (_claim, checkouts) = (backup.take_claim(), &*checkouts);
        let backups: Vec<_> = checkouts.iter().flat_map(|checkout| &checkout.backup).collect();
        checkouts[index].backup.iter().try_for_each(|backup| {
            backup.write(&self.records, |span, bytes, decoder| {
                progress.require_uncancelled()?;
                merged[&span.start].read(&backups, bytes, decoder)
            })
        })?;
        self.records.extend(records_in_files(in_files.into_iter()));
        Ok(())
    }
}

fn exchange_all(exchanges: &mut [Exchange], checkouts: &mut [Checkout]) {
    for (Exchange { windows, records }, checkout) in exchanges.iter_mut().zip(checkouts) {
        let Some(backup) = &mut checkout.backup else { continue };
        let taken = windows.iter().flat_map(|&window| backup.take(window, |_| true)).collect();
        backup.insert(std::mem::replace(records, taken));
    }
}

fn preload(
    checkouts: &mut [Checkout],
    copies: &[Copy],
    options: &Options,
    progress: &Progress,
) -> Result<()> {
    let mut heaps = Vec::new();
    for checkout in checkouts.iter_mut().filter(|checkout| checkout.heap.kind.has_records()) {
        let alignment = checkout.heap.device.traits.alignment;
        let sources: SpanSet = copies.iter().map(|copy| copy.0.round_out(alignment)).collect();
        let state = checkout.heap.lock();
        let others = state.paused.spans().iter().flat_map(|run| sources.gaps(run));
        let pages = others.map(|run| run.round_out(PAGE)).collect();
        drop(state);
        heaps.push(Incoming::new(checkout, &pages, options));
    }
    heaps.iter().try_for_each(Incoming::require_room)?;
    Incoming::load_all(heaps, progress)
}

fn target((source, to): Copy) -> Span {
    Span::new(to, source.len())
}

impl Checkout {
    /// The copies whose targets are in this heap.
    fn own(&self, copies: &[Copy]) -> Vec<Copy> {
        let state = self.heap.lock();
        copies
            .iter()
            .copied()
            .filter(|copy| state.addresses.block_around(copy.1).is_some())
            .collect()
    }

    fn new_chunks(&mut self, copies: &[Copy]) -> Result<Vec<NewChunk>> {
        self.forget_freed();
        let mut by_window = BTreeMap::<_, Vec<Copy>>::new();
        for (source, to) in self.own(copies) {
            for part in target((source, to)).split_aligned(CHUNK) {
                let source = Span::new(source.start + (part.start - to), part.len());
                by_window
                    .entry(part.start.round_down(CHUNK))
                    .or_default()
                    .push((source, part.start));
            }
        }
        let state = self.heap.lock();
        let blocks = state.addresses.blocks().map(|(start, size)| Span::new(start, size.requested));
        let mut others: SpanSet = blocks.collect();
        by_window.values().flatten().for_each(|&copy| drop(others.remove(target(copy))));

        let new_chunk = |(start, mut copies): (Address, Vec<Copy>)| {
            let window = Span::new(start, CHUNK);
            let is_absent =
                state.pages.select(window, |state| state == PageState::Absent).covers(window);
            if !is_absent || self.backup.iter().any(|backup| backup.is_viewed(window)) {
                let problem = "some of its memory or its backup is in use; resume it first";
                return Err(Error::InvalidState(problem.into()));
            }
            copies.sort_unstable_by_key(|copy| copy.1);
            if copies.windows(2).any(|pair| target(pair[0]).end > pair[1].1) {
                let problem = "two of its tensors overlap, and are not tied; resume it first";
                return Err(Error::InvalidArgument(problem.into()));
            }
            let (old, count) =
                (self.backup.iter().flat_map(|backup| backup.records_in(window)), copies.len());
            let saved: SpanSet = old.map(|record| record.chunk).collect();
            copies.extend(
                saved.iter().flat_map(|run| others.within(run)).map(|span| (span, span.start)),
            );
            let parts = copies.iter().map(|&copy| target(copy)).chain(saved.iter());
            let hull = parts.reduce(|a, b| Span::between(a.start.min(b.start), a.end.max(b.end)));
            let span = hull.unwrap_or(window).round_out(self.heap.device.traits.alignment);
            Ok(NewChunk { span, is_shared: copies.len() > count, copies })
        };
        by_window.into_iter().map(new_chunk).collect()
    }
}

impl NewChunk {
    /// Where checkpoints have all of the chunk, if they do.
    fn origin(&self, checkouts: &[Checkout]) -> Option<Origin> {
        let mut origin = Some(Origin::default()).filter(|_| !self.is_shared)?;
        for &copy in &self.copies {
            for read in
                checkouts.iter().find_map(|checkout| checkout.backup.as_ref()?.reads(&[copy]))?
            {
                let (part, chunk) = (read.parts[0], read.record.chunk);
                let within = (part.from.start - chunk.start).0..(part.from.end - chunk.start).0;
                let start = (part.to - self.span.start).0;
                origin.pieces.extend(read.record.origin.as_ref()?.moved(within, start));
            }
        }
        Some(origin)
    }

    fn read(&self, backups: &[&Backup], bytes: &mut [u8], decoder: &mut Decoder) -> Result<()> {
        let start = Address::of(bytes.as_mut_ptr());
        let mut copies: Vec<_> =
            self.copies.iter().map(|&(from, to)| (from, start + (to - self.span.start))).collect();
        for backup in backups {
            let own: Vec<_> =
                copies.extract_if(.., |copy| backup.reads(&[*copy]).is_some()).collect();
            for batch in Decoder::batches(&backup.reads(&own).unwrap_or_default()) {
                // SAFETY: the destinations lie within `bytes`, which is as long as the chunk.
                unsafe { decoder.decode(backup.store(), batch) }?;
            }
        }
        match copies.iter().map(|copy| copy.0.len()).sum() {
            Bytes::ZERO => Ok(()),
            lost => Err(Error::InvalidState(format!("{lost} of the sources are in no backup"))),
        }
    }
}
