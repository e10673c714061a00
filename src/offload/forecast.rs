//! Guessing which weights come next, from the order in which they were used before.
//!
//! A guess rests on the last weights of the last two ops. One would not do: a tied embedding is followed
//! by something else at each of its uses, and a backward pass visits the same ops in reverse.
#![deny(unsafe_code)]

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

type Context = [usize; 2];

fn after(context: Context, weight: usize, begins_op: bool) -> Context {
    [context[usize::from(begins_op)], weight]
}

struct Successor {
    weight: usize,
    begins_op: bool,
    by_rows: bool,
    /// The guess has not been wrong at its last trial. Experts that are chosen at run time seldom
    /// pass this test, so the link is not spent on them.
    is_trusted: bool,
}

pub(super) struct Forecast {
    successors: FxHashMap<Context, Successor>,
    /// The context of the weights that were used.
    past: Context,
    /// The weights that are expected next, in order.
    expected: VecDeque<usize>,
    /// The context after `past` and `expected`.
    horizon: Context,
    /// How often each weight is in `expected`.
    counts: Vec<u32>,
}

impl Forecast {
    pub fn new(weights: usize) -> Self {
        let ((successors, expected), none) = (Default::default(), [usize::MAX; 2]);
        Self { successors, past: none, expected, horizon: none, counts: vec![0; weights] }
    }

    pub fn observe(&mut self, weight: usize, begins_op: bool, by_rows: bool) {
        let is_trusted = self.successors.get(&self.past).is_none_or(|known| known.weight == weight);
        self.successors.insert(self.past, Successor { weight, begins_op, by_rows, is_trusted });
        self.past = after(self.past, weight, begins_op);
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

    /// The weight that should follow the expected ones, and whether its op should select rows of it.
    /// It looks at most one step ahead.
    pub fn next(&self) -> Option<(usize, bool)> {
        let next = self.successors.get(&self.horizon).filter(|successor| successor.is_trusted)?;
        (self.expected.len() < self.counts.len()).then_some((next.weight, next.by_rows))
    }

    /// Adds what [`Self::next`] has returned to the expected weights.
    pub fn expect(&mut self, weight: usize) {
        self.expected.push_back(weight);
        self.counts[weight] += 1;
        self.horizon = after(self.horizon, weight, self.successors[&self.horizon].begins_op);
    }

    pub fn expects(&self, weight: usize) -> bool {
        self.counts[weight] > 0
    }
}
