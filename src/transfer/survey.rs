//! One pass over a heap on its own device, which tells exactly what a save must copy.
//!
//! The kernel reads its list of chunks from pinned host memory and writes its summaries there. So the
//! summaries for one part of a heap never queue behind the copies of an earlier part.

use std::sync::Arc;

use super::Transfer;
use crate::base::error::{Error, Result};
use crate::base::units::{Bytes, Span};
use crate::codec::{self, CHUNK, Chunk, ChunkSummary, Digest};
use crate::driver::{Event, Lane, OwnedStream, Pinned, Work};

/// The staging that the fingerprint key takes.
pub(super) const KEY_ROOM: Bytes = Bytes(2 * CHUNK.0);

const LEAST_PINNED: Bytes = Bytes::mib(1);

/// A survey that has been queued for some chunks.
pub(super) struct Survey {
    summaries: Span,
    pub done: Arc<Event>,
}

impl Survey {
    /// Waits for the survey.
    pub(super) fn summaries(&self) -> Result<&[ChunkSummary]> {
        self.done.finish()?;
        // SAFETY: the room outlasts the survey, and the kernel has finished writing to this part of it.
        Ok(unsafe { self.summaries.as_slice() })
    }
}

/// The part of a transfer's pinned buffer that no survey has taken yet.
pub(super) struct SurveyRoom(Span);

impl SurveyRoom {
    /// Queues a survey of `chunks` on `stream`.
    ///
    /// # Safety
    /// The chunks and the key stay mapped until the transfer ends. The transfer neither ends nor
    /// makes other room while the survey is in use.
    pub(super) unsafe fn survey(
        &mut self,
        stream: &OwnedStream,
        chunks: &[Span],
        key: Option<Span>,
        pack: bool,
    ) -> Result<Survey> {
        let summaries = self.take::<ChunkSummary>(chunks.len());
        let table = self.take::<Chunk>(chunks.len());
        for (index, chunk) in chunks.iter().enumerate() {
            let (len, fingerprint) = (chunk.len().0 as u32, key.is_some().into());
            let entry = Chunk { start: chunk.start.0 as u64, len, fingerprint, pack: pack.into() };
            // SAFETY: this part of the buffer is ours, and no kernel has been told of it yet.
            unsafe { table.start.as_ptr::<Chunk>().add(index).write(entry) };
        }
        let key = key.unwrap_or(Span::of(&[0_u32; 0]));
        // SAFETY: the buffer lasts as long as the transfer, and the caller vouches for the rest.
        unsafe { stream.submit(Work::Survey { chunks: table, key, summaries: summaries.start }) }?;
        Ok(Survey { summaries, done: stream.record()?.into() })
    }

    fn take<T>(&mut self, count: usize) -> Span {
        let taken = Span::new(self.0.start, Bytes(count * size_of::<T>()));
        assert!(taken.end <= self.0.end && taken.start.0.is_multiple_of(align_of::<T>()));
        self.0.start = taken.end;
        taken
    }
}

impl Transfer {
    /// Queues a survey of each of `parts` on the [survey lane](Self::survey_lane).
    ///
    /// # Safety
    /// As for [`SurveyRoom::survey`].
    pub(super) unsafe fn survey(
        &mut self,
        parts: &[&[Span]],
        key: Option<Span>,
        pack: bool,
    ) -> Result<Vec<Survey>> {
        let mut room = self.survey_room(parts.iter().map(|chunks| chunks.len()).sum())?;
        let stream = &self.survey_lane().stream;
        // SAFETY: as the caller promises.
        parts.iter().map(|chunks| unsafe { room.survey(stream, chunks, key, pack) }).collect()
    }

    /// Takes the fingerprints of `chunks`, and waits for them.
    ///
    /// # Safety
    /// The chunks stay mapped during the call.
    pub unsafe fn fingerprints(&mut self, chunks: &[Span]) -> Result<Vec<Digest>> {
        if !self.device.has_kernels() {
            let problem = format!("{} cannot run the kernel for fingerprints", self.device.id);
            return Err(Error::InvalidState(problem));
        }
        let key = self.key()?.ok_or_else(|| self.device.exhausted(KEY_ROOM))?;
        // SAFETY: as the caller promises, and the lane is waited for below.
        let surveys = unsafe { self.survey(&[chunks], Some(key), false) };
        self.survey_lane().stream.finish()?;
        Ok(surveys?[0].summaries()?.iter().map(|summary| summary.digest).collect())
    }

    pub(super) fn survey_lane(&self) -> &Lane {
        &self.lanes[self.lanes.len() - 1]
    }

    /// Where the survey lane's next kernel can read the fingerprint key, if there is room for it.
    pub(super) fn key(&mut self) -> Result<Option<Span>> {
        let key = Span::of(codec::key()?);
        if self.device.traits.is_host {
            return Ok(Some(key));
        }
        let Some((start, is_there)) = self.key else { return Ok(None) };
        if !is_there {
            // SAFETY: the key is static, and its room is set aside for it.
            unsafe { self.survey_lane().stream.submit(Work::Copy(key, start)) }?;
            self.key = Some((start, true));
        }
        Ok(Some(Span::new(start, key.len())))
    }

    /// Room for the surveys of this many chunks, in place of any earlier room.
    pub(super) fn survey_room(&mut self, chunks: usize) -> Result<SurveyRoom> {
        let len = Bytes(chunks * (size_of::<ChunkSummary>() + size_of::<Chunk>()));
        let known =
            self.survey_buffer.take().or_else(|| self.device.idle_survey_buffer.lock().take());
        let len = if self.device.traits.is_host { len } else { len.max(LEAST_PINNED) };
        let buffer = known.filter(|buffer| buffer.pages.span().len() >= len);
        let buffer = buffer.map_or_else(|| Pinned::new(len, &self.device.backend), Ok)?;
        Ok(SurveyRoom(self.survey_buffer.insert(buffer).pages.span()))
    }
}
