//! Restoring chunks straight from the pages of checkpoints on tmpfs, at the speed of the link.
//!
//! The host never sees these bytes. So the device fingerprints each chunk after its copy, and a chunk
//! is announced only once the host has compared that fingerprint with the one from its first read.

use std::collections::VecDeque;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::survey::Survey;
use super::{Batch, Progress, Transfer};
use crate::base::error::{Error, Result};
use crate::base::span_set::gaps;
use crate::base::units::{Address, Bytes, Span, coalesce};
use crate::codec;
use crate::driver::{Device, OwnedStream, Work};
use crate::store::{Origin, OriginFile, Piece, Record};

/// Each piece may take a call to the driver, and more of them would take longer than the chunk's copy.
const MOST_PIECES: usize = 8;

/// How many batches are queued, so that the link is busy while the host waits for the oldest.
const IN_FLIGHT: usize = 4;

/// Whether `record` could come this way, if its files can be pinned.
pub(super) fn suits(record: &Record) -> bool {
    record.origin.as_deref().is_some_and(|Origin { pieces, digest }| {
        digest.get().is_some()
            && pieces.len() <= MOST_PIECES
            && pieces.iter().all(|piece| piece.from.is_pinnable)
    })
}

/// Where the device can read the data of each file that a restore has tried to pin.
#[derive(Default)]
pub(super) struct PinnedFiles(FxHashMap<*const OriginFile, Option<Address>>);

impl PinnedFiles {
    /// Pins the files of `record` if it [suits](suits), and returns whether they are all pinned.
    pub fn pin(&mut self, record: &Record, device: &Arc<Device>) -> bool {
        let is_pinned = |Piece { from, .. }: &Piece| {
            self.0.entry(Arc::as_ptr(from)).or_insert_with(|| from.pin(device)).is_some()
        };
        suits(record) && pieces(record).all(is_pinned)
    }

    /// Restores `count` records on the first `lanes` lanes, and waits for them.
    ///
    /// # Safety
    /// A batch's chunks are mapped once it is handed out. They stay mapped, and nothing else writes to
    /// them before they are announced. There is room for the key at `key_at`.
    pub unsafe fn fetch<'a>(
        &self,
        transfer: &mut Transfer,
        lanes: usize,
        key_at: Address,
        count: usize,
        batches: impl Iterator<Item = Result<&'a Batch>>,
        progress: &Progress,
    ) -> Result<()> {
        let (mut room, key) = (transfer.survey_room(count)?, Span::of(codec::key()?));
        let (link, checker) = (&transfer.lanes[0].stream, &transfer.lanes[lanes - 1].stream);
        // SAFETY: the key is static, and the caller vouches for its place.
        unsafe { link.submit(Work::Copy(key, key_at)) }?;
        let key = Some(Span::new(key_at, key.len()));
        let announce = |(batch, survey): (&Batch, Survey)| {
            let origins = batch.iter().flat_map(|record| &record.origin);
            let mut found = origins.zip(transfer.findings(&survey)?);
            found.try_for_each(|(origin, finding)| origin.verify(finding.digest))?;
            progress.arrive(batch.iter().map(|record| record.chunk), None);
            Ok(())
        };
        let mut queued = VecDeque::new();
        for batch in batches {
            let batch = batch?;
            // SAFETY: as the caller promises.
            unsafe { self.copy(link, batch) }?;
            checker.wait_for(&link.record()?)?;
            let chunks: Vec<_> = batch.iter().map(|record| record.chunk).collect();
            // SAFETY: as the caller promises, and we wait for each survey.
            queued.push_back((batch, unsafe { room.survey(checker, &chunks, key, false) }?));
            queued.drain(..queued.len().saturating_sub(IN_FLIGHT - 1)).try_for_each(announce)?;
        }
        queued.into_iter().try_for_each(announce)
    }

    /// # Safety
    /// As for [`Self::fetch`].
    unsafe fn copy(&self, link: &OwnedStream, batch: &Batch) -> Result<()> {
        let (mut copies, mut padding) = (Vec::new(), Vec::new());
        for record in batch {
            let place = |Piece { within, .. }: &Piece| {
                Span::new(record.chunk.start + Bytes(within.start), Bytes(within.len()))
            };
            for piece in pieces(record) {
                let data = self.0.get(&Arc::as_ptr(&piece.from)).copied().flatten();
                let data = data.ok_or_else(|| Error::Internal("a file is not pinned".into()))?;
                copies.push((place(piece), data + Bytes(piece.offset as usize)));
            }
            padding.extend(gaps(record.chunk, pieces(record).map(place)));
        }
        let copies = coalesce(copies).into_iter();
        let copies = copies.map(|(to, from)| Work::Copy(Span::new(from, to.len()), to.start));
        let mut work = copies.chain(padding.into_iter().map(|span| Work::Fill(span, 0)));
        // SAFETY: as the caller promises, and the records keep their files pinned.
        work.try_for_each(|work| unsafe { link.submit(work) })
    }
}

fn pieces(record: &Record) -> impl Iterator<Item = &Piece> {
    record.origin.iter().flat_map(|origin| &origin.pieces)
}
