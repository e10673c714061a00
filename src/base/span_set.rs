//! A set of addresses, kept as maximal runs.
#![deny(unsafe_code)]

use std::collections::BTreeMap;
use std::ops::Bound::{self, Excluded, Included, Unbounded};

use crate::base::units::{Address, Bytes, Span};

#[derive(Clone, Debug, Default)]
pub(crate) struct SpanSet {
    /// By end. Blocks come and go at the start of a run, which then changes in place.
    starts: BTreeMap<Address, Address>,
}

impl SpanSet {
    /// Adds `span` and returns the run that it became part of.
    pub fn insert(&mut self, span: Span) -> Span {
        self.insert_merging(span, |_| ())
    }

    /// As [`Self::insert`], telling `absorbed` of each run that ceases to exist.
    pub fn insert_merging(&mut self, mut span: Span, mut absorbed: impl FnMut(Span)) -> Span {
        while let Some(run) =
            self.first_ending(Included(span.start)).filter(|part| part.start <= span.end)
        {
            absorbed(run);
            span = Span::between(span.start.min(run.start), span.end.max(run.end));
            if run.end == span.end {
                break;
            }
            self.starts.remove(&run.end);
        }
        self.starts.insert(span.end, span.start);
        span
    }

    /// Removes `span`, which must lie within `run`, and returns what is left on either side.
    pub fn carve(&mut self, run: Span, span: Span) -> impl Iterator<Item = Span> + use<> {
        let sides = [Span::between(run.start, span.start), Span::between(span.end, run.end)];
        let sides = sides.map(Span::non_empty);
        if span.end == run.end {
            self.starts.remove(&run.end);
        }
        self.starts.extend(sides.iter().flatten().map(|side| (side.end, side.start)));
        sides.into_iter().flatten()
    }

    /// Removes every address of `span` and returns those that were present.
    pub fn remove(&mut self, span: Span) -> Vec<Span> {
        let present: Vec<_> = self.within(span).collect();
        for &part in &present {
            if let Some(run) = self.run_at(part.start) {
                drop(self.carve(run, part));
            }
        }
        present
    }

    /// Removes and returns the lowest `len` addresses, or all if there are fewer.
    pub fn take_lowest<T: Default + Extend<Span>>(&mut self, mut len: Bytes) -> T {
        let mut taken = T::default();
        while len > Bytes::ZERO
            && let Some(run) = self.first_ending(Unbounded)
        {
            let part = run.head(len);
            drop(self.carve(run, part));
            len -= part.len();
            taken.extend([part]);
        }
        taken
    }

    pub fn run_at(&self, address: Address) -> Option<Span> {
        self.first_ending(Excluded(address)).filter(|run| run.start <= address)
    }

    pub fn covers(&self, span: Span) -> bool {
        self.run_at(span.start).is_some_and(|run| span.end <= run.end)
    }

    pub fn intersects(&self, span: Span) -> bool {
        self.within(span).next().is_some()
    }

    /// How many addresses the set has. This visits every run.
    pub fn len(&self) -> Bytes {
        self.iter().map(Span::len).sum()
    }

    pub fn is_empty(&self) -> bool {
        self.starts.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = Span> {
        self.within(Span::ALL)
    }

    /// The parts of `span` that are in the set, in order.
    pub fn within(&self, span: Span) -> impl Iterator<Item = Span> {
        let runs = self.ending(Excluded(span.start)).take_while(move |run| run.start < span.end);
        runs.filter_map(move |run| run.intersect(span))
    }

    /// The parts of `span` that are not in the set, in order.
    pub fn gaps(&self, span: Span) -> impl Iterator<Item = Span> {
        gaps(span, self.within(span))
    }

    fn ending(&self, from: Bound<Address>) -> impl Iterator<Item = Span> {
        self.starts.range((from, Unbounded)).map(|(&end, &start)| Span::between(start, end))
    }

    fn first_ending(&self, from: Bound<Address>) -> Option<Span> {
        self.ending(from).next()
    }
}

impl FromIterator<Span> for SpanSet {
    fn from_iter<I: IntoIterator<Item = Span>>(spans: I) -> Self {
        let mut set = Self::default();
        set.extend(spans);
        set
    }
}

impl Extend<Span> for SpanSet {
    fn extend<I: IntoIterator<Item = Span>>(&mut self, spans: I) {
        for span in spans {
            self.insert(span);
        }
    }
}

/// What is left of `whole` without `parts`, which lie inside it in order.
pub(crate) fn gaps(whole: Span, parts: impl Iterator<Item = Span>) -> impl Iterator<Item = Span> {
    let mut from = whole.start;
    parts.chain([Span::between(whole.end, whole.end)]).filter_map(move |part| {
        let gap = Span::between(from, part.start);
        from = part.end;
        gap.non_empty()
    })
}
