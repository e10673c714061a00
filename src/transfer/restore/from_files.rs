//! Restoring chunks from checkpoints onto a GPU, which fingerprints each chunk after its copy.
//!
//! A fingerprint would take the host about as long as the read itself. A chunk is announced only once
//! the host has its fingerprint, so a write by an overlapping pass cannot pass for the file's bytes.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;

use super::copy_in;
use super::pinned_files::PinnedFiles;
use crate::base::error::Result;
use crate::base::system::parallel;
use crate::base::units::{Address, Bytes, Span};
use crate::checkpoint::Reader;
use crate::codec;
use crate::driver::{Lane, OwnedStream, Work};
use crate::store::Record;
use crate::transfer::schedule::scheduled;
use crate::transfer::survey::{Survey, SurveyRoom};
use crate::transfer::{Batch, HostEnd, Progress, Shape, Transfer, with_offsets};

/// How many batches of pinned files are queued, so that the link is busy while the host waits for the oldest.
const IN_FLIGHT: usize = 4;

/// Restores `records`, which are all in checkpoints, and waits for them.
///
/// # Safety
/// Once `map` has been called with a chunk, that chunk is mapped. The chunks stay mapped until `transfer`
/// ends, and nothing else writes to one before it is announced. The key may be put at `key_at`, in the
/// transfer's staging.
pub(super) unsafe fn restore(
    records: Vec<Arc<Record>>,
    transfer: &mut Transfer,
    shape: Shape,
    key_at: Address,
    progress: &Progress,
    mut map: impl FnMut(Span) -> Result<()> + Send,
) -> Result<()> {
    let (shape, key) = (transfer.reshape(shape)?, Span::of(codec::key()?));
    let room = transfer.survey_room(records.len())?.into();
    let verifier = Verifier { room, key: Span::new(key_at, key.len()), progress };
    let lanes = &mut transfer.lanes[..shape.lanes];
    // SAFETY: the key is static, and the lanes wait for the last use of the staging.
    unsafe { lanes[0].stream.submit(Work::Copy(key, key_at)) }?;
    lanes[0].stream.finish()?;

    let mut files = PinnedFiles::default();
    let (pinned, unpinned): (Vec<_>, Vec<_>) =
        records.into_iter().partition(|record| files.pin(record, &transfer.device));
    let batches = scheduled(&unpinned, shape.through_slots().slot, progress, &mut map);
    parallel::drain(lanes.iter_mut().take(unpinned.len()), batches, |lane, batch| {
        // SAFETY: as the caller promises.
        let survey = unsafe {
            read_through_slot(lane, batch)?;
            verifier.survey(&lane.stream, batch)?
        };
        verifier.announce(batch, &survey)
    })?;

    let (link, surveyor) = (&lanes[0].stream, &lanes[shape.lanes - 1].stream);
    let announce = |(batch, survey)| verifier.announce(batch, &survey);
    let mut queued = VecDeque::new();
    for batch in scheduled(&pinned, Bytes::MAX, progress, map) {
        let batch = batch?;
        // SAFETY: as the caller promises.
        unsafe {
            files.copy(link, batch)?;
            surveyor.wait_for(&link.record()?)?;
            queued.push_back((batch, verifier.survey(surveyor, batch)?));
        }
        queued.drain(..queued.len().saturating_sub(IN_FLIGHT - 1)).try_for_each(announce)?;
    }
    queued.into_iter().try_for_each(announce)
}

/// Reads a batch into the lane's pinned slot, and queues its copies from there.
///
/// # Safety
/// The batch's chunks are mapped until the copies have finished, and nothing else writes to them.
unsafe fn read_through_slot(lane: &mut Lane, batch: &Batch) -> Result<()> {
    // The batch before this one has to leave the slot.
    lane.stream.finish()?;
    let (slot, mut reader) = (lane.slot()?, Reader::default());
    for (record, offset) in with_offsets(batch) {
        let chunk = &mut slot[offset.0..][..record.chunk.len().0];
        record.origin.iter().try_for_each(|it| it.read_unverified(&mut reader, chunk))?;
    }
    let slot = Address::of(slot.as_mut_ptr());
    copy_in(lane, None, HostEnd::Slot(slot), batch)
}

struct Verifier<'a> {
    room: Mutex<SurveyRoom>,
    /// Where the device has the fingerprint key.
    key: Span,
    progress: &'a Progress,
}

impl Verifier<'_> {
    /// # Safety
    /// As for [`SurveyRoom::survey`].
    unsafe fn survey(&self, stream: &OwnedStream, batch: &Batch) -> Result<Survey> {
        let chunks: Vec<_> = batch.iter().map(|record| record.chunk).collect();
        // SAFETY: as the caller promises.
        unsafe { self.room.lock().survey(stream, &chunks, Some(self.key), false) }
    }

    /// Waits for the survey of `batch`, and announces the batch if it has the bytes that it should.
    fn announce(&self, batch: &Batch, survey: &Survey) -> Result<()> {
        let origins = batch.iter().flat_map(|record| &record.origin);
        origins.zip(survey.findings()?).try_for_each(|(origin, it)| origin.verify(it.digest))?;
        self.progress.arrive(batch.iter().map(|record| record.chunk), None);
        Ok(())
    }
}
