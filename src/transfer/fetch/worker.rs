//! The stages of a fetch onto a GPU: read, cross the link, decode, and verify.
//!
//! A batch skips the stages that it does not need. Records in pinned memory need no read, raw records
//! cross straight to their destinations, and only records from a checkpoint are verified.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;

use super::pinned_files::PinnedFiles;
use super::{Batch, Fetch};
use crate::base::error::{Error, Result};
use crate::base::units::{Address, Bytes, Span, coalesce};
use crate::checkpoint::Reader;
use crate::codec::Encoding;
use crate::driver::{Device, Event, Lane, OwnedStream, Stream, Work};
use crate::store::{Part, Ram, Read, batches, footprint, with_offsets};
use crate::transfer::lanes::kernel_lane;
use crate::transfer::survey::{Survey, SurveyRoom};
use crate::transfer::{Events, Shape, Transfer, task};

/// A thread fills one half of its lane's pinned slot while the GPU empties the other.
const HALF_SLOT: Bytes = Bytes(Lane::SLOT.0 / 2);

/// How many batches of pinned files stay queued while the host waits for the oldest one's fingerprints.
const MOST_UNVERIFIED: usize = 8;

/// The fastest links bring this many bytes in a nanosecond.
const LINK_SPEED: usize = 64;

/// What the workers of one fetch have in common.
pub(super) struct Shared<'a> {
    fetch: Fetch<'a>,
    transfer: &'a Transfer,
    /// The store, if the device can copy from it.
    ram: Option<&'a Ram>,
    pinned_files: PinnedFiles,
    /// The key and the room with which the GPU fingerprints chunks from checkpoints. Without them the
    /// host does that, which takes it about as long again as the read.
    surveys: Option<(Span, Mutex<SurveyRoom>)>,
    /// How many more bytes a kernel is to bring, because the copy engine is wiping released memory.
    to_pull: Mutex<Bytes>,
    /// Whether the copies leave [turns for a model's own](Transfer::copy_lane). That is for a resume,
    /// unless it begins during a wipe, where the turns would make it 5% slower on a fast link.
    changes_lanes: bool,
}

impl<'a> Shared<'a> {
    pub fn new(fetch: Fetch<'a>, transfer: &'a mut Transfer) -> Result<Self> {
        let in_files = fetch.reads.iter().filter(|read| read.record.origin.is_some());
        let (count, mut surveys) = (in_files.clone().count(), None);
        let mut pinned_files = PinnedFiles::default();
        if count > 0
            && in_files.clone().all(|read| fetch.goes_straight(read))
            && let Some(key) = transfer.key()?
        {
            transfer.survey_lane().stream.finish()?;
            surveys = Some((key, transfer.survey_room(count)?.into()));
            in_files.for_each(|read| pinned_files.pin(read.record, &transfer.device));
        }
        let may_pull = fetch.progress.is_some() && transfer.device.has_kernels();
        let wipe = if may_pull { transfer.device.wipe_left().as_nanos() as usize } else { 0 };
        let (ram, to_pull) = (fetch.store.pinned(), Bytes(wipe * LINK_SPEED).into());
        let changes_lanes = fetch.progress.is_some() && wipe == 0;
        Ok(Self { fetch, transfer, ram, pinned_files, surveys, to_pull, changes_lanes })
    }

    /// Each batch is wholly direct or wholly not, and takes about a quarter of the staging at most.
    pub fn batches(&self) -> Vec<Batch<'a>> {
        let Fetch { reads, .. } = self.fetch;
        let is_staged = reads.iter().any(|read| self.fetch.needs_staging(read));
        let ring = self.transfer.staging.as_ref().filter(|_| is_staged);
        let most = ring.map_or(Shape::DIRECT.slot, |ring| ring.len() / Shape::DIRECT.lanes);
        let cut = |run: Batch<'a>| {
            let most = if self.is_direct(&run[0]) { most } else { most.min(HALF_SLOT) };
            batches(run, most, |read| read.record.footprint() + plain_room(read))
        };
        reads.chunk_by(|a, b| self.is_direct(a) == self.is_direct(b)).flat_map(cut).collect()
    }

    /// If the host has to read, up to `threads` workers have a lane each. Otherwise one worker queues
    /// all the copies in order.
    pub fn workers(&'a self, threads: usize) -> Vec<Worker<'a>> {
        let worker = |lanes, most_in_flight| {
            let (files, half, in_flight, last) = Default::default();
            Worker { shared: self, lanes, files, half, in_flight, most_in_flight, last }
        };
        let lanes = &self.transfer.lanes;
        if self.fetch.reads.iter().all(|read| self.is_direct(read)) {
            return vec![worker(lanes, self.surveys.as_ref().map(|_| MOST_UNVERIFIED))];
        }
        let reader = |(lane, files)| Worker { files, ..worker(lane, Some(1)) };
        lanes.chunks(1).zip(Reader::team()).take(threads).map(reader).collect()
    }

    /// Whether the device can copy the record from where it is.
    fn is_direct(&self, read: &Read<'_>) -> bool {
        if read.record.origin.is_some() {
            return self.pinned_files.has(read.record);
        }
        self.ram.is_some() && (self.transfer.staging.is_some() || !self.fetch.needs_staging(read))
    }

    /// The work that brings a batch over the link, from a pinned `slot` or else from where it is stored.
    /// What does not go straight goes to `staging`, and without that it stays in the slot.
    fn crossings(
        &self,
        batch: Batch<'_>,
        slot: Option<Address>,
        staging: Option<Address>,
    ) -> Vec<Work<'static>> {
        let (mut copies, mut padding) = (Vec::new(), Vec::new());
        for (read, (record, offset)) in batch.iter().zip(with_offsets(batch)) {
            let to = match staging {
                _ if record.stored_len() == Bytes::ZERO => continue,
                _ if self.fetch.goes_straight(read) => read.parts[0].to,
                Some(staging) => staging + offset,
                None => continue,
            };
            match (slot, self.ram.filter(|_| record.origin.is_none())) {
                (Some(slot), _) => copies.push((Span::new(slot + offset, record.stored_len()), to)),
                (_, Some(ram)) => copies.extend(ram.spans_of(record, to)),
                _ => self.pinned_files.locate(record, to, &mut copies, &mut padding),
            }
        }
        let mut to_pull = self.to_pull.lock();
        let copy = |(from, to): (Span, Address)| {
            let pulls = *to_pull > Bytes::ZERO && Work::can_pull(from, to);
            *to_pull = to_pull.saturating_sub(from.len());
            if pulls { Work::Pull(from, to) } else { Work::Copy(from, to) }
        };
        let zeros = padding.into_iter().map(|span| Work::Fill(span, 0));
        coalesce(copies).into_iter().map(copy).chain(zeros).collect()
    }

    /// Queues the fingerprints of the batch's chunks from checkpoints, if the GPU is to take any.
    ///
    /// # Safety
    /// Those chunks stay mapped until the transfer ends.
    unsafe fn survey(&self, stream: &OwnedStream, batch: Batch<'_>) -> Result<Option<Survey>> {
        let Some((key, room)) = &self.surveys else { return Ok(None) };
        let in_files = batch.iter().filter(|read| read.record.origin.is_some());
        let chunks: Vec<_> =
            in_files.map(|read| Span::new(read.parts[0].to, read.record.chunk.len())).collect();
        // SAFETY: as the caller promises, and the fetch waits for its surveys.
        let survey = || unsafe { room.lock().survey(stream, &chunks, Some(*key), false) };
        (!chunks.is_empty()).then(survey).transpose()
    }
}

impl Fetch<'_> {
    /// Whether the link writes the record's destination. It never waits for a destination to be free.
    fn goes_straight(&self, read: &Read<'_>) -> bool {
        let is_plain = read.record.encoding == Encoding::Raw && read.whole().is_some();
        self.keeps_encoding || is_plain && self.after.is_empty()
    }

    fn needs_staging(&self, read: &Read<'_>) -> bool {
        !self.goes_straight(read) && read.record.footprint() + plain_room(read) > Bytes::ZERO
    }
}

/// What the host waits for before it is done with a batch.
enum InFlight<'a> {
    Announced(Arc<Event>),
    Unverified(Batch<'a>, Survey),
}

/// Takes batches through the stages, on lanes of its own.
pub(super) struct Worker<'a> {
    shared: &'a Shared<'a>,
    lanes: &'a [Lane],
    files: Reader,
    /// Where the half of the slot for the next batch starts.
    half: Bytes,
    /// The batches that the host has yet to wait for, oldest first.
    in_flight: VecDeque<InFlight<'a>>,
    /// It is `None` if the host waits for nothing.
    most_in_flight: Option<usize>,
    /// The newest event on each stream that has decoded.
    last: Events,
}

impl<'a> Worker<'a> {
    /// # Safety
    /// As for [`Transfer::fetch`].
    pub unsafe fn send(&mut self, batch: Batch<'a>) -> Result<()> {
        let Shared { fetch, transfer, changes_lanes, .. } = self.shared;
        let slot = (!self.shared.is_direct(&batch[0])).then(|| self.read(batch)).transpose()?;
        let link = if *changes_lanes { transfer.copy_lane(self.lanes)? } else { &self.lanes[0] };
        let (link, decoder) = (&link.stream, &kernel_lane(self.lanes).stream);
        let earlier = self.last.extract_if(.., |event| event.stream == decoder.id()).count();
        let after = if earlier == 0 { fetch.after } else { &[] };

        let mut survey = None;
        let mut queue = |staging: Option<Address>| {
            let crossings = self.shared.crossings(batch, slot, staging);
            // SAFETY: the caller vouches for the destinations, and the slot and the staging are ours.
            crossings.iter().try_for_each(|&work| unsafe { link.submit(work) })?;
            // Only the link has waited for the staging, also if it has nothing to bring.
            if (staging.is_some() || !crossings.is_empty()) && link.id() != decoder.id() {
                decoder.wait_for(&link.record()?)?;
            }
            after.iter().try_for_each(|event| decoder.wait_for(event))?;
            // With no staging, the kernel reads the slot across the link.
            let stored = staging.or(slot).unwrap_or_default();
            let has_arrived = |read: &Read<'_>| fetch.goes_straight(read);
            // SAFETY: as above.
            unsafe { decode(&transfer.device, decoder.id(), batch, stored, has_arrived) }?;
            // SAFETY: as the caller promises.
            survey = unsafe { self.shared.survey(decoder, batch) }?;
            // The workers share the driver's lock, so a second event for each batch would slow them all.
            match &survey {
                Some(survey) => Ok(survey.done.clone()),
                None => decoder.record().map(Arc::new),
            }
        };
        let plain: Bytes = batch.iter().map(plain_room).sum();
        let done = match &transfer.staging {
            Some(ring) if batch.iter().any(|read| fetch.needs_staging(read)) => {
                ring.lend(footprint(batch) + plain, link, |area| queue(Some(area)))?
            }
            None if plain > Bytes::ZERO => {
                return Err(Error::Internal("a part of a chunk has no staging".into()));
            }
            _ => queue(None)?,
        };

        self.last.push(done.clone());
        let in_flight = if let Some(survey) = survey {
            InFlight::Unverified(batch, survey)
        } else {
            fetch.announce(batch, Some(&done));
            InFlight::Announced(done)
        };
        let Some(most) = self.most_in_flight else { return Ok(()) };
        self.in_flight.push_back(in_flight);
        self.retire_all_but(most)
    }

    /// Ends the host's part, and returns the events behind the device's.
    pub fn finish(mut self) -> Result<Events> {
        self.retire_all_but(0).map(|()| self.last)
    }

    /// Reads a batch into the half of the slot that is free, and returns where that is.
    fn read(&mut self, batch: Batch<'_>) -> Result<Address> {
        let half = self.lanes[0].slot()?.start + self.half;
        self.half = HALF_SLOT - self.half;
        // SAFETY: the lane is this worker's, and the batch before the last has been retired.
        let buffer = unsafe { Span::new(half, HALF_SLOT).as_mut_slice() };
        let store = self.shared.fetch.store;
        match self.shared.surveys {
            Some(_) => store.read_unverified(batch, buffer, &mut self.files),
            None => store.read(batch, buffer, &mut self.files),
        }
        .map(|()| half)
    }

    /// A chunk from a checkpoint is announced only once the host has its fingerprint. Otherwise a write
    /// by an overlapping pass could pass for the file's own bytes.
    fn retire_all_but(&mut self, newest: usize) -> Result<()> {
        let count = self.in_flight.len().saturating_sub(newest);
        self.in_flight.drain(..count).try_for_each(|in_flight| match in_flight {
            InFlight::Announced(done) => done.finish(),
            InFlight::Unverified(batch, survey) => {
                let origins = batch.iter().flat_map(|read| &read.record.origin);
                for (origin, summary) in origins.zip(survey.summaries()?) {
                    origin.verify(summary.digest)?;
                }
                self.shared.fetch.announce(batch, None);
                Ok(())
            }
        })
    }
}

/// The staging in which a record is unpacked if it cannot be unpacked at its destination.
fn plain_room(read: &Read<'_>) -> Bytes {
    let is_needed = read.record.encoding != Encoding::Raw && read.whole().is_none();
    if is_needed { read.record.chunk.len() } else { Bytes::ZERO }
}

/// Queues the decoding of a batch whose records lie one after another at `stored`, except for those
/// that have arrived already.
///
/// # Safety
/// The records, the [`plain_room`] behind them and the destinations are left alone until the work has run.
pub(crate) unsafe fn decode(
    device: &Device,
    stream: Stream,
    batch: Batch<'_>,
    stored: Address,
    has_arrived: impl Fn(&Read<'_>) -> bool,
) -> Result<()> {
    let (mut tasks, mut parts, mut room) = (Vec::new(), Vec::new(), stored + footprint(batch));
    let all = batch.iter().zip(with_offsets(batch));
    for (read, (record, offset)) in all.filter(|(read, _)| !has_arrived(read)) {
        let plain = match (record.encoding, read.whole()) {
            (Encoding::Raw, _) => stored + offset,
            (_, Some(to)) => to,
            _ => room,
        };
        room = room + plain_room(read);
        tasks.extend(task(record, stored + offset, plain));
        if read.whole() != Some(plain) {
            parts.extend(read.parts.iter().map(|part| part.moved(record.chunk, plain)));
        }
    }
    let copies = Part::copies(&parts);
    let unpack = (!tasks.is_empty()).then_some(Work::Unpack(&tasks));
    let mut all = unpack.into_iter().chain(copies.map(|(from, to)| Work::Copy(from, to)));
    // SAFETY: as the caller promises.
    all.try_for_each(|work| unsafe { device.backend.submit(stream, work) })
}
