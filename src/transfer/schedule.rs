//! The order in which a restore takes its batches.
#![deny(unsafe_code)]

use std::collections::{BTreeMap, VecDeque};

use super::{Batch, Progress, batches};
use crate::base::error::Result;
use crate::base::units::{Address, Bytes, Span};

/// The batches of `records` that each fit `slot`. Each is given to `map` just before it is handed out.
pub(super) fn scheduled<'a>(
    records: &'a Batch,
    slot: Bytes,
    progress: &Progress,
    mut map: impl FnMut(Span) -> Result<()>,
) -> impl Iterator<Item = Result<&'a Batch>> {
    let mut schedule = Schedule::new(batches(records, slot).collect());
    std::iter::from_fn(move || {
        let batch = schedule.next(progress)?;
        let mut map_all = || batch.iter().try_for_each(|record| map(record.chunk));
        Some(progress.require_uncancelled().and_then(|()| map_all()).map(|()| batch))
    })
}

/// Hands batches out in order, except that a batch that a thread is waiting for goes first.
struct Schedule<'a> {
    batches: Vec<Option<&'a Batch>>,
    /// The numbers of the batches to look at next. A number may be here more than once.
    queue: VecDeque<usize>,
    /// The number of each chunk's batch. It is filled when a thread first waits.
    numbers: BTreeMap<Address, usize>,
    awaited_seen: usize,
    /// How many numbers at the front of the queue are being waited for.
    urgent: usize,
}

impl<'a> Schedule<'a> {
    fn new(batches: Vec<&'a Batch>) -> Self {
        let queue = (0..batches.len()).collect();
        let batches = batches.into_iter().map(Some).collect();
        Self { batches, queue, numbers: BTreeMap::new(), awaited_seen: 0, urgent: 0 }
    }

    fn next(&mut self, progress: &Progress) -> Option<&'a Batch> {
        for pages in progress.awaited_since(&mut self.awaited_seen) {
            self.promote(pages);
        }
        loop {
            self.urgent = self.urgent.saturating_sub(1);
            if let Some(batch) = self.batches[self.queue.pop_front()?].take() {
                return Some(batch);
            }
        }
    }

    fn promote(&mut self, pages: Span) {
        if self.numbers.is_empty() {
            for (number, batch) in self.batches.iter().enumerate() {
                self.numbers
                    .extend(batch.iter().copied().flatten().map(|it| (it.chunk.start, number)));
            }
        }
        let mut numbers: Vec<_> = self.numbers.range(pages.range()).map(|(_, &it)| it).collect();
        numbers.dedup();
        for number in numbers {
            self.queue.insert(self.urgent, number);
            self.urgent += 1;
        }
    }
}
