//! Writing a trace.

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

use parking_lot::Mutex;
use serde::Serialize;

use super::{Event, FORMAT, Header, Line, VERSION};
use crate::base::error::{Error, Result};
use crate::base::stats::Usage;
use crate::heap::Account;

struct Recording {
    path: PathBuf,
    start: Instant,
    /// After a failure, which `stop` reports, nothing more is written.
    file: io::Result<File>,
}

impl Recording {
    /// Each line goes straight to the kernel, so that a crash loses none.
    fn write(&mut self, value: &impl Serialize) {
        let Ok(file) = &mut self.file else { return };
        let line = serde_json::to_string(value).map_err(io::Error::from);
        if let Err(error) = line.and_then(|line| file.write_all((line + "\n").as_bytes())) {
            self.file = Err(error);
        }
    }

    fn event(&mut self, event: Event, tag: Arc<str>, usage: Usage) {
        let micros = self.start.elapsed().as_micros() as u64;
        let (live, paused, resident) = (usage.live.0, usage.paused.0, usage.resident.0);
        self.write(&Line { micros, event, tag, live, paused, resident });
    }
}

#[derive(Default)]
pub(crate) struct Recorder {
    is_on: AtomicBool,
    recording: Mutex<Option<Recording>>,
}

impl Recorder {
    pub fn is_on(&self) -> bool {
        self.is_on.load(Relaxed)
    }

    pub fn start(&self, path: &Path) -> Result<()> {
        let mut current = self.recording.lock();
        if let Some(Recording { path, .. }) = &*current {
            let path = path.display();
            return Err(Error::InvalidState(format!("a trace is being written to {path} already")));
        }
        let file = Ok(File::create(path).map_err(Error::trace(path))?);
        let recording =
            current.insert(Recording { path: path.into(), start: Instant::now(), file });
        recording.write(&Header { format: FORMAT.into(), version: VERSION });
        self.is_on.store(true, Relaxed);
        Ok(())
    }

    pub fn record(&self, event: Event, account: &Account) {
        if self.is_on()
            && let Some(recording) = &mut *self.recording.lock()
        {
            recording.event(event, account.name.clone(), account.counters.read().usage);
        }
    }

    /// Does nothing if no trace is being written.
    pub fn stop(&self) -> Result<()> {
        let mut current = self.recording.lock();
        self.is_on.store(false, Relaxed);
        let Some(mut recording) = current.take() else { return Ok(()) };
        recording.event(Event::End, "".into(), Usage::default());
        recording.file.map(drop).map_err(Error::trace(&recording.path))
    }
}
