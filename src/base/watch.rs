//! Telling a residency which tags have changed in size, so that it never has to scan them all.
#![deny(unsafe_code)]

use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use rustc_hash::FxHashSet;

#[derive(Default)]
struct News {
    changed: FxHashSet<Arc<str>>,
    is_woken: bool,
}

/// Collects the names of changed tags for one thread, and wakes that thread.
#[derive(Default)]
pub(crate) struct Watcher {
    news: Mutex<News>,
    woken: Condvar,
}

impl Watcher {
    pub fn wake(&self) {
        self.news.lock().is_woken = true;
        self.woken.notify_one();
    }

    /// Returns whether it was woken, and does so at once if that has happened since the last wait.
    pub fn wait(&self, timeout: Duration) -> bool {
        let mut news = self.news.lock();
        self.woken.wait_while_for(&mut news, |news| !news.is_woken, timeout);
        std::mem::take(&mut news.is_woken)
    }

    pub fn take_changed(&self) -> FxHashSet<Arc<str>> {
        std::mem::take(&mut self.news.lock().changed)
    }
}

/// The watchers of one tag.
#[derive(Default)]
pub(crate) struct Watchers(Mutex<Vec<Weak<Watcher>>>);

impl Watchers {
    pub fn add(&self, watcher: &Arc<Watcher>) {
        self.remove(watcher);
        self.0.lock().push(Arc::downgrade(watcher));
    }

    pub fn remove(&self, watcher: &Arc<Watcher>) {
        let stays =
            |weak: &Weak<_>| weak.upgrade().is_some_and(|shared| !Arc::ptr_eq(&shared, watcher));
        self.0.lock().retain(stays);
    }

    pub fn notify(&self, tag: &Arc<str>) {
        for watcher in self.0.lock().iter().filter_map(Weak::upgrade) {
            watcher.news.lock().changed.insert(tag.clone());
            watcher.wake();
        }
    }
}

/// A value that a wait owns, and drops when the wait is over, however it ends. An event loop
/// learns of the end through the value's `Drop`.
pub type Completion = Box<dyn Send + Sync>;
