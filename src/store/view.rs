//! Blocks whose backup other code can read in place.
//!
//! A viewed block is stored raw, in one piece of pinned RAM that stays at its address. Its records
//! have no fingerprints, because whoever holds the view could write to it.

use std::sync::Arc;

use super::{Backup, Record, Store};
use crate::base::error::Result;
use crate::base::system::background;
use crate::base::system::claims::Claim;
use crate::base::units::{Address, Bytes, Span};
use crate::codec::{CHUNK, Encoding};
use crate::driver::{Device, Pinned};

/// The RAM that a block is backed up to. It stays valid for as long as it is held.
pub struct View {
    /// It is `None` only while the view is dropped.
    memory: Option<Arc<Pinned>>,
    device: Arc<Device>,
}

impl View {
    pub(crate) fn new(device: &Arc<Device>, len: Bytes) -> Result<Arc<Self>> {
        let _claim = background::outwait(|| Claim::new(len))?;
        let mut memory = Pinned::not_yet(len)?;
        if device.traits.is_host {
            memory.pages.touch();
        } else if let Err(error) = memory.pin(&device.backend) {
            tracing::warn!("a view of a backup is not pinned, and will be slower: {error}");
        }
        Ok(Self { memory: Some(memory.into()), device: device.clone() }.into())
    }

    /// Where the block's first byte is.
    pub fn start(&self) -> Address {
        self.memory.as_ref().map(|memory| memory.pages.span().start).unwrap_or_default()
    }
}

impl Drop for View {
    /// Unpinning waits for the device, and must not happen during a graph capture.
    fn drop(&mut self) {
        struct Spent(Option<Pinned>, Arc<Device>);
        impl Drop for Spent {
            fn drop(&mut self) {
                let _no_capture = self.1.captures.exclude();
                self.0.take();
            }
        }
        if let Some(memory) = self.memory.take().and_then(Arc::into_inner) {
            background::dispose_of(Spent(Some(memory), self.device.clone()));
        }
    }
}

/// A view that is part of a backup.
pub(super) struct Attached {
    view: Arc<View>,
    block: Span,
    place: Span,
}

impl Backup {
    pub fn view_of(&self, block: Span) -> Option<&Arc<View>> {
        self.views.get(&block.start).map(|attached| &attached.view)
    }

    /// Whether a viewed block touches `span`.
    pub fn is_viewed(&self, span: Span) -> bool {
        self.views
            .range(..span.end)
            .next_back()
            .is_some_and(|(_, attached)| attached.block.end > span.start)
    }

    /// Stores `block` in `view` from now on. No record may touch `block`.
    pub fn attach(&mut self, block: Span, view: Arc<View>) {
        if let (Store::Ram(ram), Some(memory)) = (&mut self.store, view.memory.clone()) {
            let place = ram.add(memory, block.len());
            self.held += place.len();
            self.views.insert(block.start, Attached { view, block, place });
        }
    }

    /// Drops the views within `span` that are `chosen`, and their records.
    pub fn detach(&mut self, span: Span, chosen: impl Fn(Span, &Arc<View>) -> bool) {
        let going = self
            .views
            .range(span.range())
            .filter(|(_, attached)| chosen(attached.block, &attached.view));
        for (block, place) in
            going.map(|(_, attached)| (attached.block, attached.place)).collect::<Vec<_>>()
        {
            self.remove(block, |_| true);
            self.store.release(place);
            self.held -= place.len();
            self.views.remove(&block.start);
        }
    }

    /// Moves the stored bytes of `block`, which the backup has in RAM, into `view`.
    pub fn move_into(&mut self, block: Span, view: Arc<View>) -> Result<()> {
        let reads = self.reads(&[(block, view.start())]).unwrap_or_default();
        let Some((first, last)) = reads.first().zip(reads.last()) else { return Ok(()) };
        let all = Span::between(first.record.chunk.start, last.record.chunk.end);
        // The first and the last record may have parts of other blocks, which are stored anew.
        let edges = [Span::between(all.start, block.start), Span::between(block.end, all.end)];
        let mut kept = edges.map(|edge| vec![0; edge.len().0]);
        let mut copies = vec![(block, view.start())];
        copies.extend(
            edges.into_iter().zip(kept.iter_mut().map(|bytes| Address::of(bytes.as_mut_ptr()))),
        );
        // SAFETY: the destinations are the view, which no one else has yet, and our own buffers.
        unsafe { self.store.decode(&self.reads(&copies).unwrap_or_default()) }?;
        self.make_room(all.len() - block.len(), Bytes::ZERO)?;

        // Nothing below fails, so the old records can go.
        let freed = self.remove(all, |_| true);
        self.attach(block, view);
        let raw = |chunk| Record::new(chunk, Encoding::Raw, None);
        let moved = self.add(block.split_aligned(CHUNK).map(raw).collect(), Bytes::ZERO)?;
        self.store.seal_direct(&moved);
        for (edge, bytes) in edges.into_iter().zip(kept) {
            let records = self.add(edge.non_empty().map(raw).into_iter().collect(), Bytes::ZERO)?;
            // SAFETY: no other thread has the record.
            unsafe { self.store.write(&records, &bytes) }?;
        }
        self.take_claim();
        for run in freed {
            self.shed(run);
        }
        Ok(())
    }

    /// Cuts `run` into chunks, of which none lies partly in a view.
    pub fn chunks_of(&self, run: Span) -> impl Iterator<Item = Span> {
        let first =
            self.views.range(..run.start).next_back().map(|(_, attached)| attached.block.end);
        let edges = self
            .views
            .range(run.range())
            .flat_map(|(_, attached)| [attached.block.start, attached.block.end]);
        let cuts =
            first.into_iter().chain(edges).filter(move |&cut| cut > run.start && cut < run.end);
        let parts = cuts
            .chain([run.end])
            .scan(run.start, |start, end| Some(Span::between(std::mem::replace(start, end), end)));
        parts.filter_map(Span::non_empty).flat_map(|part| part.split_aligned(CHUNK))
    }

    /// The place of `chunk`, if it lies in a view.
    pub fn place_in_view(&self, chunk: Span) -> Option<Span> {
        let (_, Attached { block, place, .. }) = self.views.range(..=chunk.start).next_back()?;
        (chunk.end <= block.end)
            .then(|| Span::new(place.start + (chunk.start - block.start), chunk.len()))
    }
}
