//! Giving resources back on a thread that no one waits for, unless they run short.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::thread;
use std::time::{Duration, Instant};

use super::parallel;

/// How many disposals are running. A forked child can reset a count, but could not reset a lock.
static RUNNING: AtomicUsize = AtomicUsize::new(0);

struct Running;

impl Drop for Running {
    fn drop(&mut self) {
        RUNNING.fetch_sub(1, Release);
    }
}

/// Drops `resource` in the background, or here if no thread can be started.
pub(crate) fn dispose_of(resource: impl Send + 'static) {
    RUNNING.fetch_add(1, Relaxed);
    let in_order = (resource, Running);
    let _ = parallel::named().spawn(move || drop(in_order));
}

/// If `take` fails while something is being disposed of, waits for that and tries once more.
pub(crate) fn outwait<T, E>(mut take: impl FnMut() -> Result<T, E>) -> Result<T, E> {
    if RUNNING.load(Acquire) > 0 {
        if let Ok(taken) = take() {
            return Ok(taken);
        }
        wait(Duration::from_secs(60));
    }
    take()
}

/// Waits until nothing is being disposed of. The timeout covers a disposal that is itself waiting
/// for a graph capture to end.
pub(crate) fn wait(timeout: Duration) {
    let start = Instant::now();
    while RUNNING.load(Acquire) > 0 && start.elapsed() < timeout {
        thread::sleep(Duration::from_millis(1));
    }
}

/// In a forked child, which has none of the threads.
pub(crate) fn disown() {
    RUNNING.store(0, Relaxed);
}

#[cfg(test)]
mod tests {
    use std::sync::{Arc, mpsc};

    use super::*;

    /// Its drop lasts until it is told to end.
    struct Slow(mpsc::Receiver<()>);

    impl Drop for Slow {
        fn drop(&mut self) {
            self.0.recv().unwrap();
        }
    }

    #[test]
    fn only_a_shortage_waits_for_what_is_on_its_way_back() {
        let (room, (end, told)) = (Arc::new(()), mpsc::channel());
        dispose_of((Slow(told), room.clone()));
        assert_eq!(outwait(|| Ok::<_, ()>(Arc::strong_count(&room))), Ok(2));

        let take = || if Arc::strong_count(&room) == 1 { Ok(()) } else { Err(end.send(())) };
        assert_eq!(outwait(take), Ok(()));
        assert_eq!(outwait(|| Err::<(), _>("full")), Err("full"));
    }
}
