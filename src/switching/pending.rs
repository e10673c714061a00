//! The handle of a switch that may still be running.

use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::Report;
use crate::base::error::{Error, Result};
use crate::base::watch::Completion;
use crate::transfer::Progress;

/// A switch that may not have finished. Dropping the handle does not stop it.
#[derive(Default)]
pub struct Pending {
    /// The tags that it resumes.
    pub(crate) tags: Vec<Arc<str>>,
    pub(crate) progress: Progress,
    report: OnceLock<Report>,
    completions: Mutex<Vec<Completion>>,
}

impl Pending {
    pub(crate) fn new(tags: Vec<Arc<str>>) -> Self {
        Self { tags, ..Self::default() }
    }

    /// Whether [`Self::wait`] would return at once.
    pub fn is_done(&self) -> bool {
        self.progress.has_ended()
    }

    /// Asks a resume to stop. It then fails as for any other cause, unless it is nearly done.
    pub fn cancel(&self) {
        self.progress.cancel();
    }

    /// Drops `completion` once [`Self::is_done`].
    pub fn notify(&self, completion: Completion) {
        let mut completions = self.completions.lock();
        if !self.is_done() {
            completions.push(completion);
        }
    }

    /// Waits until the switch has ended.
    pub fn wait(&self) -> Result<Report> {
        self.progress.wait_for_end().map(|()| self.report.get().copied().unwrap_or_default())
    }

    pub(crate) fn end(&self, result: std::result::Result<Report, Arc<Error>>) {
        self.progress.end(result.map(|report| _ = self.report.set(report)));
        self.completions.lock().clear();
    }
}
