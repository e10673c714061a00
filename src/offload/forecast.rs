//! Guessing which weights come next, from the order in which they were used before.
//!
//! A guess rests on the last two weights. One weight would not do: a tied embedding is followed by
//! something else at each of its uses, and a backward pass visits the same weights in reverse.
#![deny(unsafe_code)]

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

type Context = [usize; 2];

struct Successor {
    weight: usize,
    /// The guess has not been wrong at its last trial. Experts that are chosen at run time seldom
    /// pass this test, so the link is not spent on them.
    is_trusted: bool,
}

pub(super) struct Forecast {
    successors: FxHashMap<Context, Successor>,
    /// The last two weights that were used.
    past: Context,
    /// The weights that are expected next, in order.
    expected: VecDeque<usize>,
    /// The last two weights of `past` and `expected` together.
    horizon: Context,
    /// How often each weight is in `expected`.
    counts: Vec<u32>,
}

impl Forecast {
    pub fn new(weights: usize) -> Self {
        let ((successors, expected), none) = (Default::default(), [usize::MAX; 2]);
        Self { successors, past: none, expected, horizon: none, counts: vec![0; weights] }
    }

    pub fn observe(&mut self, weight: usize) {
        let known =
            self.successors.entry(self.past).or_insert(Successor { weight, is_trusted: true });
        *known = Successor { weight, is_trusted: known.weight == weight };
        self.past = [self.past[1], weight];
        if self.expected.front() == Some(&weight) {
            self.expected.pop_front();
            self.counts[weight] -= 1;
        } else {
            self.restart();
        }
    }

    /// Expects nothing, and goes on from the last weight that was used.
    pub fn restart(&mut self) {
        self.expected.drain(..).for_each(|weight| self.counts[weight] = 0);
        self.horizon = self.past;
    }

    /// The weight that should follow the expected ones. It looks at most one step ahead.
    pub fn next(&self) -> Option<usize> {
        let next = self.successors.get(&self.horizon).filter(|successor| successor.is_trusted)?;
        (self.expected.len() < self.counts.len()).then_some(next.weight)
    }

    /// Adds what [`Self::next`] has returned to the expected weights.
    pub fn expect(&mut self, weight: usize) {
        self.expected.push_back(weight);
        self.counts[weight] += 1;
        self.horizon = [self.horizon[1], weight];
    }

    pub fn expects(&self, weight: usize) -> bool {
        self.counts[weight] > 0
    }
}
