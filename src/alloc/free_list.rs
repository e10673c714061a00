//! Free runs, by address and by length.
#![deny(unsafe_code, clippy::unwrap_used)]

use std::collections::BTreeSet;

use crate::base::span_set::SpanSet;
use crate::base::units::{Address, Bytes, Span};

#[derive(Default)]
pub(super) struct FreeList {
    runs: SpanSet,
    by_len: ByLen,
}

impl FreeList {
    /// Returns the run that `span` became part of.
    pub fn insert(&mut self, span: Span) -> Span {
        let run = self.runs.insert_merging(span, |gone| self.by_len.remove(gone));
        self.by_len.insert(run);
        run
    }

    /// Removes `span` if all of it is here, and says whether it was.
    pub fn take(&mut self, span: Span) -> bool {
        let Some(run) = self.run_at(span.start).filter(|run| span.end <= run.end) else {
            return false;
        };
        self.by_len.remove(run);
        self.runs.carve(run, span).for_each(|side| self.by_len.insert(side));
        true
    }

    /// The runs of at least `len`, shortest first.
    pub fn holding(&self, len: Bytes) -> impl Iterator<Item = Span> {
        self.by_len.from((len, Address(0))).map(|(len, start)| Span::new(start, len))
    }

    pub fn runs(&self) -> &SpanSet {
        &self.runs
    }

    pub fn run_at(&self, address: Address) -> Option<Span> {
        self.runs.run_at(address)
    }

    pub fn covers(&self, span: Span) -> bool {
        self.runs.covers(span)
    }
}

type Key = (Bytes, Address);

/// A sorted set. The run that changed last usually changes next, so it stays out of the tree.
#[derive(Default)]
struct ByLen {
    latest: Option<Key>,
    others: BTreeSet<Key>,
}

impl ByLen {
    fn insert(&mut self, run: Span) {
        self.others.extend(self.latest.replace((run.len(), run.start)));
    }

    fn remove(&mut self, run: Span) {
        let key = (run.len(), run.start);
        if self.latest.take_if(|latest| *latest == key).is_none() {
            self.others.remove(&key);
        }
    }

    fn from(&self, least: Key) -> impl Iterator<Item = Key> {
        let mut latest = self.latest.filter(|&latest| latest >= least);
        let mut others = self.others.range(least..).copied().peekable();
        std::iter::from_fn(move || {
            let is_sooner = |other: &Key| latest.is_none_or(|latest| *other < latest);
            others.next_if(is_sooner).or_else(|| latest.take())
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn it_has_the_runs_of_a_bitmap_shortest_first(
            steps in prop::collection::vec((any::<bool>(), 0..56_usize, 1..8_usize), 0..80),
        ) {
            let (mut list, mut is_free) = (FreeList::default(), [false; 64]);
            for (frees, start, len) in steps {
                let (span, bits) = (Span::new(Address(start), Bytes(len)), start..start + len);
                if frees {
                    list.insert(span);
                    is_free[bits].fill(true);
                } else if is_free[bits.clone()].contains(&false) {
                    prop_assert!(!list.take(span));
                } else {
                    prop_assert!(list.take(span));
                    is_free[bits].fill(false);
                }
                let free: Vec<_> = (0..64).filter(|&bit| is_free[bit]).collect();
                let runs = free.chunk_by(|a, b| a + 1 == *b).filter(|run| run.len() >= len);
                let mut runs: Vec<_> =
                    runs.map(|run| Span::new(Address(run[0]), Bytes(run.len()))).collect();
                runs.sort_by_key(|run| run.len());
                prop_assert_eq!(list.holding(Bytes(len)).collect::<Vec<_>>(), runs);
            }
        }
    }
}
