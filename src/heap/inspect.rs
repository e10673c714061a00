//! Looking into a heap without changing it.

use std::sync::Arc;

use super::HeapState;
use crate::alloc::Size;
use crate::base::policy::{BackupKind, Policy};
use crate::base::span_set::SpanSet;
use crate::base::stats::Usage;
use crate::base::units::{Address, Bytes, Span};
use crate::driver::{Class, DeviceId, Place, Stream};
use crate::pages::directory::AddressRange;
use crate::pages::{Extent, PageState};
use crate::store::Holdings;

/// Where the contents of some addresses are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Contents {
    /// At those addresses, which are resident or in no tag.
    Resident,
    /// At those addresses, although they are paused.
    Mapped,
    /// At least partly in a backup.
    Stored,
    /// At least partly lost, because a pause has discarded them.
    Discarded,
}

/// A run of device memory and the blocks in it, as a memory snapshot shows them.
#[derive(Clone, Debug)]
#[expect(missing_docs, reason = "the types say it")]
pub struct Segment {
    pub tag: Arc<str>,
    pub device: DeviceId,
    /// The stream of the segment's first block.
    pub stream: Stream,
    pub class: Class,
    pub span: Span,
    /// In order.
    pub blocks: Vec<(Address, Size)>,
}

impl HeapState {
    pub fn usage(&self) -> Usage {
        let [resident, host] = [Place::Device, Place::Host].map(|place| self.pages.bytes_in(place));
        // The CPU's mapped pages have not moved, but count as a backup all the same.
        let unmoved = if self.traits().has_twins {
            Bytes::ZERO
        } else {
            self.pages.bytes_that_are(PageState::Mapped).min(resident)
        };
        let Holdings { in_ram, on_disk: disk, in_checkpoints } = self.holdings();
        let (live, paused) = (self.addresses.total().len, self.paused.len());
        let (resident, host) = (resident - unmoved, host + unmoved + in_ram);
        // A chunk of a checkpoint stays whole although some of its blocks are freed.
        Usage { live, resident, paused, host, disk, checkpoint: in_checkpoints.min(live) }
    }

    /// Whether any of `span` is paused.
    pub fn is_paused(&self, span: Span) -> bool {
        self.paused.spans().intersects(span)
    }

    pub fn contents(&self, span: Span) -> Contents {
        let is_lost = |part| self.kind.discards() && !self.notes.kept.covers(part);
        // A failure of the driver can leave an extent of a mapped backup without its mapping.
        let has_mappings =
            || self.pages.extents_under(span).all(|extent| extent.mapping.is_mapped());
        match self.is_paused(span) {
            false if self.is_home(span.start) => Contents::Stored,
            false => Contents::Resident,
            true if self.kind.stays_mapped() && has_mappings() => Contents::Mapped,
            true if self.paused.spans().within(span).any(is_lost) => Contents::Discarded,
            true => Contents::Stored,
        }
    }

    /// The addresses that the heap has reserved.
    pub fn ranges(&self) -> impl Iterator<Item = Span> {
        self.ranges.iter().map(AddressRange::span)
    }

    /// The live addresses at which a pause has left no memory.
    pub fn away(&self) -> impl Iterator<Item = Span> {
        self.paused.spans().iter().filter(|&run| self.contents(run) != Contents::Mapped)
    }

    /// The memory that other processes map.
    pub(super) fn shared_bytes(&self) -> Bytes {
        self.pages
            .extents(Span::ALL)
            .filter(|extent| extent.is_shared())
            .map(|extent| extent.memory.len)
            .sum()
    }

    pub fn mapped_spans(&self) -> Vec<Span> {
        self.pages
            .extents(Span::ALL)
            .map(Extent::span)
            .chain(self.stitches.dormant_spans())
            .collect()
    }

    pub fn segments(&self, tag: &Arc<str>) -> Vec<Segment> {
        let resident = self
            .addresses
            .blocks()
            .filter(|&(start, size)| !self.is_paused(Span::new(start, size.len)));
        let mut blocks: Vec<_> = resident.collect();
        blocks.sort_unstable_by_key(|&(start, _)| start);
        let extents = self.pages.extents(Span::ALL).map(Extent::span);
        let runs: SpanSet =
            extents.filter(|span| self.pages.state_at(span.start) != PageState::Mapped).collect();
        let position = |address| blocks.partition_point(|&(start, _)| start < address);
        let segment = |span: Span| Segment {
            tag: tag.clone(),
            device: self.device.id,
            stream: blocks
                .get(position(span.start))
                .and_then(|&(start, _)| self.addresses.stream_of(start))
                .unwrap_or_default(),
            class: self.kind.class,
            span,
            blocks: blocks[position(span.start)..position(span.end)].to_vec(),
        };
        runs.iter().map(segment).collect()
    }

    /// The policy under which the contents at `address` survive a pause, if they do.
    pub fn backup_at(&self, address: Address) -> Option<Policy> {
        let kept = Policy { backup: BackupKind::Host, ..self.kind.policy };
        if self.kind.discards() {
            self.notes.kept.run_at(address).map(|_| kept)
        } else {
            Some(self.kind.policy)
        }
    }
}
