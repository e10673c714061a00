//! Keeping a disk busy.
//!
//! A virtual disk may complete all its reads at once, and would then idle while every thread checked,
//! copied or unpacked. So only some threads read at a time, and the others are ready to follow them.

use parking_lot::{Condvar, Mutex, MutexGuard};

const MOST_READS: usize = 8;

#[derive(Default)]
pub(crate) struct ReadLimit {
    running: Mutex<usize>,
    ended: Condvar,
}

impl ReadLimit {
    /// Runs `read` once fewer than [`MOST_READS`] are running.
    pub fn run<T>(&self, read: impl FnOnce() -> T) -> T {
        let mut running = self.running.lock();
        self.ended.wait_while(&mut running, |running| *running >= MOST_READS);
        *running += 1;
        let result = MutexGuard::unlocked(&mut running, read);
        *running -= 1;
        self.ended.notify_one();
        result
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;
    use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
    use std::thread;
    use std::time::Duration;

    use super::*;

    /// Each read ends only together with seven others, as on a virtual disk.
    #[test]
    fn the_most_reads_are_kept_running_and_no_more() {
        let (limit, batch) = (ReadLimit::default(), Barrier::new(MOST_READS));
        let (running, most) = (AtomicUsize::new(0), AtomicUsize::new(0));
        let read = || {
            most.fetch_max(running.fetch_add(1, SeqCst) + 1, SeqCst);
            thread::sleep(Duration::from_millis(20));
            batch.wait();
            running.fetch_sub(1, SeqCst);
        };
        thread::scope(|scope| {
            for _ in 0..3 * MOST_READS {
                scope.spawn(|| limit.run(read));
            }
        });
        assert_eq!(most.into_inner(), MOST_READS);
    }
}
