//! One pass over a heap on its own device, which tells exactly what a save must copy.
//!
//! The kernel reads its questions from pinned host memory and writes its findings there. So the
//! findings for one part of a heap never queue behind the copies of an earlier part.

use super::Transfer;
use crate::base::error::Result;
use crate::base::units::{Address, Bytes, Span};
use crate::codec::{self, CHUNK, Finding, Question};
use crate::driver::{Event, Pinned, Work};

/// The staging that the fingerprint key takes.
pub(super) const KEY_ROOM: Bytes = Bytes(2 * CHUNK.0);

const LEAST_PINNED: Bytes = Bytes::mib(1);

/// A survey that has been queued for some chunks.
pub(super) struct Survey {
    findings: Span,
    done: Event,
}

impl Transfer {
    /// Queues a survey of each of `parts` on the last lane.
    ///
    /// # Safety
    /// The chunks stay mapped until the transfer ends.
    pub(super) unsafe fn survey(
        &mut self,
        parts: &[&[Span]],
        key: Option<Span>,
        pack: bool,
    ) -> Result<Vec<Survey>> {
        let count: usize = parts.iter().map(|chunks| chunks.len()).sum();
        let findings_len = Bytes(count * size_of::<Finding>());
        let buffer = self.survey_buffer(findings_len + Bytes(count * size_of::<Question>()))?;
        let (mut findings, questions) =
            (Address::of(buffer.as_ptr()), &mut buffer[findings_len.0..]);
        let mut questions: &mut [Question] =
            bytemuck::cast_slice_mut(&mut questions[..count * size_of::<Question>()]);
        for (question, chunk) in questions.iter_mut().zip(parts.iter().copied().flatten()) {
            let (len, fingerprint) = (chunk.len().0 as u32, key.is_some().into());
            *question =
                Question { chunk: chunk.start.0 as u64, len, fingerprint, pack: pack.into() };
        }
        let questions: Vec<_> = parts
            .iter()
            .filter_map(|it| questions.split_off_mut(..it.len()))
            .map(|it| Span::of(&raw const *it))
            .collect();

        let (stream, key) =
            (&self.lanes[self.lanes.len() - 1].stream, key.unwrap_or(Span::of(&[0_u32; 0])));
        let queue = |(questions, chunks): (Span, &&[Span])| {
            let own = Span::new(findings, Bytes(chunks.len() * size_of::<Finding>()));
            findings = own.end;
            // SAFETY: the buffer and the key outlive the transfer; the caller vouches for the chunks.
            unsafe { stream.submit(Work::Survey { questions, key, findings: own.start }) }?;
            Ok(Survey { findings: own, done: stream.record()? })
        };
        questions.into_iter().zip(parts).map(queue).collect()
    }

    /// Waits for one of this transfer's latest surveys.
    #[expect(clippy::unused_self, reason = "the findings borrow the transfer's buffer")]
    pub(super) fn findings(&self, Survey { findings, done }: &Survey) -> Result<&[Finding]> {
        done.finish()?;
        let count = findings.len().0 / size_of::<Finding>();
        // SAFETY: the buffer is ours, and the kernel has finished writing to this part of it.
        Ok(unsafe { std::slice::from_raw_parts(findings.start.as_ptr(), count) })
    }

    /// Where the survey kernel can read the fingerprint key, or `None` if there is no room for it.
    pub(super) fn key(&mut self) -> Result<Option<Span>> {
        let key = Span::of(codec::key()?);
        if self.device.traits.is_host {
            return Ok(Some(key));
        }
        let Some(staging) = self.staging() else { return Ok(None) };
        let start = staging.start + (staging.len() - KEY_ROOM);
        if !self.has_key {
            // SAFETY: the key is static, and the end of the staging is set aside for it.
            unsafe { self.lanes[self.lanes.len() - 1].stream.submit(Work::Copy(key, start)) }?;
            self.has_key = true;
        }
        Ok(Some(Span::new(start, key.len())))
    }

    fn survey_buffer(&mut self, len: Bytes) -> Result<&mut [u8]> {
        let known =
            self.survey_buffer.take().or_else(|| self.device.idle_survey_buffer.lock().take());
        let len = if self.device.traits.is_host { len } else { len.max(LEAST_PINNED) };
        let buffer = known.filter(|buffer| buffer.pages.span().len() >= len);
        let buffer = buffer.map_or_else(|| Pinned::new(len, &self.device.backend), Ok)?;
        Ok(self.survey_buffer.insert(buffer).pages.as_mut_slice())
    }
}
