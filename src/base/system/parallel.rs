//! Fork-join over scoped threads. None outlives its call, so `fork` finds no pool to lose.

use std::num::NonZero;
use std::sync::LazyLock;
use std::thread;

use parking_lot::Mutex;

use crate::base::error::{Error, Result, contain_panic};

/// How many threads are worth starting for memory-bound work.
pub(crate) fn width() -> usize {
    static CORES: LazyLock<usize> =
        LazyLock::new(|| thread::available_parallelism().map_or(1, NonZero::get));
    (*CORES).min(16)
}

/// Gives each worker a thread, on which it takes jobs until they run out or one fails.
///
/// `jobs` is advanced under a lock, so it can do work that must happen in order.
pub(crate) fn drain<W: Send, J>(
    workers: impl IntoIterator<Item = W>,
    jobs: impl Iterator<Item = Result<J>> + Send,
    run: impl Fn(&mut W, J) -> Result<()> + Sync,
) -> Result<()> {
    let (jobs, failure) = (Mutex::new(jobs), Mutex::new(None));
    let next = || {
        let mut jobs = jobs.lock();
        let failed = failure.lock().is_some();
        let job = if failed { None } else { jobs.next() };
        job?.map_err(|error| _ = failure.lock().get_or_insert(error)).ok()
    };
    let work = |mut worker| {
        let all = || std::iter::from_fn(next).try_for_each(|job| run(&mut worker, job));
        if let Err(error) = contain_panic(all) {
            failure.lock().get_or_insert(error);
        }
    };
    thread::scope(|scope| {
        let mut workers = workers.into_iter();
        let own = workers.next();
        for worker in workers {
            // If the system has no thread to spare, the other workers take this one's share.
            let _ = named().spawn_scoped(scope, || work(worker));
        }
        own.map(work);
    });
    failure.into_inner().map_or(Ok(()), Err)
}

/// Runs `run` on every item, on up to `threads` threads.
pub(crate) fn for_each<I>(
    threads: usize,
    items: I,
    run: impl Fn(I::Item) -> Result<()> + Sync,
) -> Result<()>
where
    I: ExactSizeIterator + Send,
{
    drain(0..threads.min(items.len()), items.map(Ok), |_, item| run(item))
}

/// Runs `first` here and `second` beside it, or after it if no thread can be started.
pub(crate) fn join<A, B: Send>(
    first: impl FnOnce() -> A,
    second: impl FnOnce() -> Result<B> + Send,
) -> (A, Result<B>) {
    let second = Mutex::new(Some(second));
    let run_second = || second.lock().take().map(contain_panic);
    thread::scope(|scope| {
        let thread = named().spawn_scoped(scope, run_second);
        let first = first();
        let second = thread.map_or_else(|_| run_second(), |thread| thread.join().ok().flatten());
        (first, second.unwrap_or_else(|| Err(Error::Internal("a thread vanished".into()))))
    })
}

pub(crate) fn named() -> thread::Builder {
    thread::Builder::new().name("tms".into())
}
