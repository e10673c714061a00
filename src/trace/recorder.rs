//! Writing a trace.

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Instant;

use parking_lot::Mutex;
use serde::Serialize;

use super::{Event, FORMAT, Header, Line, VERSION};
use crate::base::error::{Error, Result};
use crate::base::stats::Usage;
use crate::heap::Account;
use crate::runtime::core::{Change, Core, Tracer};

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

/// Writes traces of one core.
pub struct Recorder {
    core: Weak<Core>,
    is_on: AtomicBool,
    recording: Mutex<Option<Recording>>,
}

impl Recorder {
    /// A core has at most one.
    pub fn new(core: &Arc<Core>) -> Arc<Self> {
        let (is_on, recording) = Default::default();
        let recorder = Arc::new(Self { core: Arc::downgrade(core), is_on, recording });
        let _ = core.tracer.set(recorder.clone());
        recorder
    }

    /// Writes every allocation, free, trim, pause and resume to `path`, from now on.
    pub fn start(&self, path: &Path) -> Result<()> {
        self.open(path)?;
        for tag in self.core.upgrade().iter().flat_map(|core| core.all_tags()) {
            self.write(Event::Tag, &tag.account);
        }
        Ok(())
    }

    fn open(&self, path: &Path) -> Result<()> {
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

    fn write(&self, event: Event, account: &Account) {
        if let Some(recording) = &mut *self.recording.lock() {
            recording.event(event, account.name.clone(), account.counters.read().usage);
        }
    }

    /// Finishes the trace, if there is one, and reports any failure to write it.
    pub fn stop(&self) -> Result<()> {
        let mut current = self.recording.lock();
        self.is_on.store(false, Relaxed);
        let Some(mut recording) = current.take() else { return Ok(()) };
        recording.event(Event::End, "".into(), Usage::default());
        recording.file.map(drop).map_err(Error::trace(&recording.path))
    }
}

impl Tracer for Recorder {
    fn is_on(&self) -> bool {
        self.is_on.load(Relaxed)
    }

    fn record(&self, change: Change, account: &Account) {
        let event = match change {
            Change::Allocate(block, device, stream) => {
                let (address, bytes) = (block.start.0, block.len().0);
                Event::Allocate { address, bytes, device: device.index(), stream: stream.0 }
            }
            Change::Free(start) => Event::Free { address: start.0 },
            Change::RecordStream(start, device, stream) => {
                Event::RecordStream { address: start.0, device: device.index(), stream: stream.0 }
            }
            Change::Trim(device) => Event::Trim { device: device.index() },
            Change::Pause => Event::Pause,
            Change::Resume => Event::Resume,
        };
        self.write(event, account);
    }
}
