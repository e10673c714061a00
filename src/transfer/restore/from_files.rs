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

const HALF_SLOT: Bytes = Bytes(Lane::SLOT.0 / 2);

/// Batches whose copies and surveys have been queued, oldest first.
type Unannounced<'a> = VecDeque<(&'a Batch, Survey)>;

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
    let mut readers: Vec<_> = lanes.iter_mut().take(unpinned.len()).map(SlotReader::new).collect();
    let batches = scheduled(&unpinned, HALF_SLOT, progress, &mut map);
    // SAFETY: as the caller promises.
    parallel::drain(&mut readers, batches, |reader, it| unsafe { reader.read(it, &verifier) })?;
    readers.into_iter().try_for_each(|mut it| verifier.announce_all_but(0, &mut it.queued))?;

    let (link, surveyor) = (&lanes[0].stream, &lanes[shape.lanes - 1].stream);
    let mut queued = Unannounced::new();
    for batch in scheduled(&pinned, Bytes::MAX, progress, map) {
        let batch = batch?;
        // SAFETY: as the caller promises.
        unsafe {
            files.copy(link, batch)?;
            surveyor.wait_for(&link.record()?)?;
            queued.push_back((batch, verifier.survey(surveyor, batch)?));
        }
        verifier.announce_all_but(IN_FLIGHT - 1, &mut queued)?;
    }
    verifier.announce_all_but(0, &mut queued)
}

/// Reads into one half of a lane's pinned slot while the GPU copies and fingerprints the other half.
struct SlotReader<'a> {
    lane: &'a mut Lane,
    files: Reader,
    /// Where the half for the next batch starts.
    start: Bytes,
    queued: Unannounced<'a>,
}

impl<'a> SlotReader<'a> {
    fn new(lane: &'a mut Lane) -> Self {
        Self { lane, files: Reader::default(), start: Bytes::ZERO, queued: Unannounced::new() }
    }

    /// Reads `batch` and queues its copies and its survey. Then it announces the batch before it, which
    /// frees the other half.
    ///
    /// # Safety
    /// The batch's chunks are mapped until the transfer ends, and nothing else writes to them yet.
    unsafe fn read(&mut self, batch: &'a Batch, verifier: &Verifier<'_>) -> Result<()> {
        if self.queued.is_empty() {
            // Other records of this transfer may still be in the slot.
            self.lane.stream.finish()?;
        }
        let half = &mut self.lane.slot()?[self.start.0..];
        for (record, offset) in with_offsets(batch) {
            let chunk = &mut half[offset.0..][..record.chunk.len().0];
            record.origin.iter().try_for_each(|it| it.read_unverified(&mut self.files, chunk))?;
        }
        let half = Address::of(half.as_mut_ptr());
        // SAFETY: the caller vouches for the chunks, and this half of the slot is free.
        unsafe { copy_in(self.lane, None, HostEnd::Slot(half), batch) }?;
        // SAFETY: as the caller promises.
        self.queued.push_back((batch, unsafe { verifier.survey(&self.lane.stream, batch) }?));
        self.start = HALF_SLOT - self.start;
        verifier.announce_all_but(1, &mut self.queued)
    }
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

    /// Waits for all surveys but the `newest`, and announces each batch that has the bytes that it should.
    fn announce_all_but(&self, newest: usize, queued: &mut Unannounced<'_>) -> Result<()> {
        for (batch, survey) in queued.drain(..queued.len().saturating_sub(newest)) {
            let mut found = batch.iter().flat_map(|record| &record.origin).zip(survey.summaries()?);
            found.try_for_each(|(origin, summary)| origin.verify(summary.digest))?;
            self.progress.arrive(batch.iter().map(|record| record.chunk), None);
        }
        Ok(())
    }
}
