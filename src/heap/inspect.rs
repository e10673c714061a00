//! Looking into a heap without changing it.

use std::sync::Arc;

use super::extents::Extent;
use super::{Arena, Size, State};
use crate::backend::{DeviceId, PAGE, Place, Stream};
use crate::backup::{Backup, Read};
use crate::device::{self, Class, Device};
use crate::error::{Error, Result};
use crate::policy::{BackupKind, Policy};
use crate::span_set::SpanSet;
use crate::stats::Usage;
use crate::transfer::{self, Crew};
use crate::units::{Address, Bytes, Span, coalesce};

/// A run of device memory and the blocks in it, as a memory snapshot shows them.
#[derive(Clone, Debug)]
#[expect(missing_docs, reason = "the types say it")]
pub struct Segment {
    pub tag: Arc<str>,
    pub device: DeviceId,
    /// That of its first block.
    pub stream: Stream,
    pub class: Class,
    pub span: Span,
    /// In order.
    pub blocks: Vec<(Address, Size)>,
}

type Copies = Vec<(Span, Address)>;

impl Arena {
    pub fn usage(&self) -> Usage {
        let live = self.layout.total().len;
        let is_paused = self.state == State::Paused;
        let [mut resident, mut host] =
            [Place::Device, Place::Host].map(|it| self.extents.bytes_in(it));
        if is_paused && self.is_mapped() && self.device.traits.is_host {
            (resident, host) = (host, resident);
        }
        let (in_ram, disk) = self.backup.as_ref().map(Backup::held).unwrap_or_default();
        let paused = if is_paused { live - self.left_behind() } else { Bytes::ZERO };
        Usage { live, resident, paused, host: host + in_ram, disk }
    }

    /// The live bytes that a pause has left for other processes.
    fn left_behind(&self) -> Bytes {
        let stayed = self.extents.within(Span::ALL).filter(|extent| extent.has_stayed);
        stayed.map(|extent| self.layout.live_in(extent.span())).sum()
    }

    /// The memory that other processes map.
    pub fn shared_bytes(&self) -> Bytes {
        self.extents.within(Span::ALL).filter(|it| it.is_shared()).map(|it| it.memory.len).sum()
    }

    pub fn mapped_spans(&self) -> Vec<Span> {
        self.extents
            .within(Span::ALL)
            .map(Extent::span)
            .chain(self.stitches.dormant_spans())
            .collect()
    }

    pub fn segments(&self, tag: &Arc<str>) -> Vec<Segment> {
        if self.state != State::Resident {
            return Vec::new();
        }
        let mut blocks: Vec<_> = self.layout.blocks().collect();
        blocks.sort_unstable_by_key(|&(start, _)| start);
        let runs: SpanSet = self.extents.within(Span::ALL).map(Extent::span).collect();
        let position = |address| blocks.partition_point(|&(start, _)| start < address);
        let segment = |span: Span| Segment {
            tag: tag.clone(),
            device: self.device.id,
            stream: blocks
                .get(position(span.start))
                .and_then(|&(start, _)| self.layout.stream_of(start))
                .unwrap_or_default(),
            class: self.kind.class,
            span,
            blocks: blocks[position(span.start)..position(span.end)].to_vec(),
        };
        runs.iter().map(segment).collect()
    }

    /// Whether every byte of `span` is in memory or in the backup.
    pub fn has_contents(&self, span: Span) -> bool {
        self.locate(&[(span, span.start)]).is_ok()
    }

    /// Copies each span's contents, wherever they are, to its address on `target`.
    ///
    /// # Safety
    /// As for [`crate::Core::read`].
    pub unsafe fn read(
        &self,
        copies: &[(Span, Address)],
        target: &Arc<Device>,
        stream: Stream,
    ) -> Result<()> {
        let (mapped, reads) = self.locate(copies)?;
        if !mapped.is_empty() {
            device::synchronize_all([&self.device, target].into_iter())?;
            let engine = if self.device.traits.is_host { target } else { &self.device };
            // SAFETY: the sources are mapped while we hold the lock; the caller vouches for the rest.
            unsafe { Crew::copy(engine, &mapped) }?;
        }
        let Some(backup) = self.backup.as_ref().filter(|_| !reads.is_empty()) else {
            return Ok(());
        };
        // SAFETY: as the caller promises.
        unsafe { transfer::read(backup.store(), &reads, target, stream) }
    }

    /// Splits `copies` into those from mapped memory and the reads from the backup.
    fn locate(&self, copies: &[(Span, Address)]) -> Result<(Copies, Vec<Read<'_>>)> {
        let pages = copies.iter().flat_map(|&(span, to)| {
            span.split_aligned(PAGE).map(move |page| (page, to + (page.start - span.start)))
        });
        let (mapped, stored): (Vec<_>, _) = pages.partition(|it| self.extents.holds(it.0.start));
        let reads = match &self.backup {
            Some(backup) => backup.reads(&stored),
            None => stored.is_empty().then(Vec::new),
        };
        let lost = || Error::InvalidState("it has no backup, so the pause discarded it".into());
        Ok((coalesce(mapped), reads.ok_or_else(lost)?))
    }

    /// The policy under which the contents at `address` survive a pause, if they do.
    pub fn backup_at(&self, address: Address) -> Option<Policy> {
        let kept = Policy { backup: BackupKind::Host, ..self.kind.policy };
        if self.discards() {
            self.kept.run_at(address).map(|_| kept)
        } else {
            Some(self.kind.policy)
        }
    }
}
