//! The bridge's calls for statistics, logs and traces.

use std::time::UNIX_EPOCH;

use tracing::Level;

use super::boundary::{enter, path_of};
use super::ffi;
use crate::error::Result;
use crate::process::log;
use crate::stats::Stats;
use crate::system::headroom;
use crate::trace::{self, Ending};

pub(super) fn stats(tag: &str) -> Result<ffi::Stats> {
    enter(|core| core.stats(Some(tag))).map(Into::into)
}

pub(super) fn overall_stats() -> Result<ffi::Stats> {
    enter(|core| core.stats(None)).map(Into::into)
}

pub(super) fn reset_peaks(tags: &[&str]) -> Result<()> {
    enter(|core| core.reset_peaks(tags))
}

pub(super) fn host_headroom() -> usize {
    headroom::available().0
}

pub(super) fn take_log() -> Vec<ffi::LogEntry> {
    let convert = |entry: log::Entry| ffi::LogEntry {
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

pub(super) fn start_trace(path: &[u8]) -> Result<()> {
    enter(|core| core.start_trace(path_of(path)))
}

pub(super) fn stop_trace() -> Result<()> {
    enter(|core| core.stop_trace())
}

fn ending(may_be_partial: bool) -> Ending {
    if may_be_partial { Ending::Optional } else { Ending::Required }
}

pub(super) fn trace_timeline(path: &[u8], may_be_partial: bool) -> Result<String> {
    enter(|_| trace::timeline(path_of(path), ending(may_be_partial)))
}

pub(super) fn replay_trace(path: &[u8], may_be_partial: bool) -> Result<ffi::Replay> {
    let replay = enter(|_| trace::replay(path_of(path), ending(may_be_partial)))?;
    let seconds = replay.duration.as_secs_f64();
    Ok(ffi::Replay { events: replay.events, seconds, stats: replay.stats.into() })
}

impl From<Stats> for ffi::Stats {
    fn from(Stats { usage, peak_live, peak_resident, pauses, activity }: Stats) -> Self {
        Self {
            live: usage.live.0,
            resident: usage.resident.0,
            paused: usage.paused.0,
            host: usage.host.0,
            disk: usage.disk.0,
            peak_live: peak_live.0,
            peak_resident: peak_resident.0,
            pauses,
            allocations: activity.allocations,
            frees: activity.frees,
            stitches: activity.stitches,
            stitch_nanos: activity.stitch_nanos,
            stream_waits: activity.stream_waits,
            driver_calls: activity.driver_calls,
        }
    }
}
