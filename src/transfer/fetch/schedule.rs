//! The order in which a fetch takes its batches.
#![deny(unsafe_code)]

use std::collections::{BTreeMap, VecDeque};

use super::Batch;
use crate::base::error::Result;
use crate::base::units::{Address, Span};
use crate::transfer::Progress;

/// Gives each batch's chunks to `map` just before it hands that batch out.
pub(super) fn scheduled<'a>(
    batches: Vec<Batch<'a>>,
    progress: Option<&Progress>,
    mut map: impl FnMut(Span) -> Result<()>,
) -> impl Iterator<Item = Result<Batch<'a>>> {
    let mut schedule = Schedule::new(batches);
    std::iter::from_fn(move || {
        let batch = schedule.next(progress)?;
        let mut map_all = || batch.iter().try_for_each(|read| map(read.record.chunk));
        let may_go_on = progress.map_or(Ok(()), Progress::require_uncancelled);
        Some(may_go_on.and_then(|()| map_all()).map(|()| batch))
    })
}

/// Hands batches out in order, except that a batch that a thread is waiting for goes first.
struct Schedule<'a> {
    batches: Vec<Option<Batch<'a>>>,
    /// The numbers of the batches to look at next. A number may be here more than once.
    queue: VecDeque<usize>,
    /// The number of each chunk's batch. It is filled when a thread first waits.
    numbers: BTreeMap<Address, usize>,
    awaited_seen: usize,
    /// How many numbers at the front of the queue are being waited for.
    urgent: usize,
}

impl<'a> Schedule<'a> {
    fn new(batches: Vec<Batch<'a>>) -> Self {
        let queue = (0..batches.len()).collect();
        let batches = batches.into_iter().map(Some).collect();
        Self { batches, queue, numbers: BTreeMap::new(), awaited_seen: 0, urgent: 0 }
    }

    fn next(&mut self, progress: Option<&Progress>) -> Option<Batch<'a>> {
        let awaited = progress.map(|progress| progress.awaited_since(&mut self.awaited_seen));
        for pages in awaited.unwrap_or_default() {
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
                self.numbers.extend(
                    batch.iter().copied().flatten().map(|read| (read.record.chunk.start, number)),
                );
            }
        }
        let mut numbers: Vec<_> =
            self.numbers.range(pages.range()).map(|(_, &index)| index).collect();
        numbers.dedup();
        for number in numbers {
            self.queue.insert(self.urgent, number);
            self.urgent += 1;
        }
    }
}
