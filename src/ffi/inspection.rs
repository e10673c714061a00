//! The bridge's calls for statistics, logs and traces.

use std::time::UNIX_EPOCH;

use tracing::Level;

use super::boundary::{enter, figures, path_of};
use super::bridge;
use crate::base::error::{MISUSE, Result};
use crate::base::system::headroom;
use crate::process::{self, log};
use crate::trace::{self, Ending};

pub(super) fn stats(tag: &str) -> Result<Vec<bridge::Figure>> {
    enter(|core| core.stats(Some(tag))).map(|stats| figures(stats.named()))
}

pub(super) fn overall_stats() -> Result<Vec<bridge::Figure>> {
    enter(|core| core.stats(None)).map(|stats| figures(stats.named()))
}

pub(super) fn reset_peaks(tags: &[&str]) -> Result<()> {
    enter(|core| core.reset_peaks(tags))
}

pub(super) fn host_headroom() -> usize {
    headroom::available().0
}

pub(super) fn take_log() -> Vec<bridge::LogEntry> {
    let convert = |entry: log::Entry| bridge::LogEntry {
        level: match entry.level {
            Level::ERROR => 40,
            Level::WARN => 30,
            Level::INFO => 20,
            _ => 10,
        },
        is_misuse: entry.is_misuse,
        time: entry.time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64(),
        message: entry.message,
    };
    log::take().into_iter().map(convert).collect()
}

pub(super) fn warn(message: &[u8]) {
    let _ = enter(|_| {
        tracing::warn!("{}", String::from_utf8_lossy(message));
        Ok(())
    });
}

pub(super) fn warn_of_misuse(message: &str) {
    tracing::warn!(target: MISUSE, "{message}");
}

pub(super) fn start_trace(path: &[u8]) -> Result<()> {
    enter(|_| process::recorder().start(path_of(path)))
}

pub(super) fn stop_trace() -> Result<()> {
    enter(|_| process::recorder().stop())
}

fn ending(may_be_partial: bool) -> Ending {
    if may_be_partial { Ending::Optional } else { Ending::Required }
}

pub(super) fn trace_timeline(path: &[u8], may_be_partial: bool) -> Result<String> {
    enter(|_| trace::timeline(path_of(path), ending(may_be_partial)))
}

pub(super) fn replay_trace(path: &[u8], may_be_partial: bool) -> Result<bridge::Replay> {
    let replay = enter(|_| trace::replay(path_of(path), ending(may_be_partial)))?;
    let seconds = replay.duration.as_secs_f64();
    Ok(bridge::Replay { events: replay.events, seconds, stats: figures(replay.stats.named()) })
}
