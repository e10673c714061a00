//! The handle of a resume that runs in the background.

use std::sync::Arc;

use parking_lot::{Condvar, Mutex};

use super::Report;
use crate::backend::{Backend, Stream};
use crate::device::Marker;
use crate::error::{Error, Result};
use crate::watch::Completion;

#[derive(Default)]
enum Stage {
    #[default]
    Running,
    /// All that is left is the device's work up to these markers.
    Queued(Vec<Marker>),
    Done(std::result::Result<Report, Arc<Error>>),
}

/// A resume that may not have finished. Dropping the handle does not stop it.
#[derive(Default)]
pub struct Pending {
    stage: Mutex<Stage>,
    advanced: Condvar,
    completions: Mutex<Vec<Completion>>,
}

impl Pending {
    /// Whether [`Self::wait`] would return at once.
    pub fn is_done(&self) -> bool {
        matches!(*self.stage.lock(), Stage::Done(_))
    }

    /// Drops `completion` once [`Self::is_done`].
    pub fn notify(&self, completion: Completion) {
        let mut completions = self.completions.lock();
        if !self.is_done() {
            completions.push(completion);
        }
    }

    /// Waits until the data is usable.
    pub fn wait(&self) -> Result<Report> {
        let mut stage = self.stage.lock();
        loop {
            match &*stage {
                Stage::Done(result) => return result.clone().map_err(Error::Shared),
                _ => self.advanced.wait(&mut stage),
            }
        }
    }

    /// Waits until the rest is up to the device, and has `stream` wait for that.
    ///
    /// A stream is never made to wait for the host: a driver call that waits for the device, on
    /// the resuming thread or any other, would then wait for ever.
    pub(crate) fn hold(&self, owner: &dyn Backend, stream: Stream) -> Result<()> {
        let mut stage = self.stage.lock();
        loop {
            match &*stage {
                Stage::Running => self.advanced.wait(&mut stage),
                Stage::Queued(markers) => {
                    return markers.iter().try_for_each(|marker| marker.hold(owner, stream));
                }
                Stage::Done(result) => return result.clone().map(drop).map_err(Error::Shared),
            }
        }
    }

    pub(crate) fn set_queued(&self, markers: Vec<Marker>) {
        self.advance(Stage::Queued(markers));
    }

    pub(crate) fn set_done(&self, result: Result<Report>) {
        self.advance(Stage::Done(result.map_err(Arc::new)));
        self.completions.lock().clear();
    }

    fn advance(&self, stage: Stage) {
        *self.stage.lock() = stage;
        self.advanced.notify_all();
    }
}
