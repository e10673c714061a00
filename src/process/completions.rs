//! The queue through which an event loop learns that a wait is over.

use parking_lot::{Condvar, Mutex};

use crate::base::watch::Completion;

#[derive(Default)]
pub(super) struct Completions {
    tokens: Mutex<Vec<i64>>,
    posted: Condvar,
}

struct Token(&'static Completions, i64);

impl Drop for Token {
    fn drop(&mut self) {
        self.0.tokens.lock().push(self.1);
        self.0.posted.notify_one();
    }
}

/// A completion that posts `token` to the queue.
pub(crate) fn posting(token: i64) -> Completion {
    Box::new(Token(&super::current().completions, token))
}

/// Waits until there are tokens in the queue, and takes them all.
pub(crate) fn take() -> Vec<i64> {
    let completions = &super::current().completions;
    let mut tokens = completions.tokens.lock();
    completions.posted.wait_while(&mut tokens, |tokens| tokens.is_empty());
    std::mem::take(&mut tokens)
}
