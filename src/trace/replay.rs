//! Running a trace against the heap, with no device and no memory.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::{Ending, Event, Line, read};
use crate::base::error::Result;
use crate::base::policy::Policy;
use crate::base::stats::Stats;
use crate::base::units::{Address, Bytes};
use crate::driver::{DeviceId, NullBackend, Stream};
use crate::runtime::core::{Core, Switch};

/// How the heap fared.
#[derive(Clone, Copy, Debug)]
pub struct Replay {
    /// The number of events.
    pub events: usize,
    /// The time that they took, which is the core's own.
    pub duration: Duration,
    /// Over all tags, at the end.
    pub stats: Stats,
}

/// Replays the trace at `path`, with every device taken for a GPU that never runs out.
pub fn replay(path: &Path, ending: Ending) -> Result<Replay> {
    let traces = read(path, ending)?;
    let core = Arc::new(Core::with_backends(|_| Ok(Arc::new(NullBackend))));
    let mut replay = Replay { events: 0, duration: Duration::ZERO, stats: Stats::default() };
    for lines in &traces {
        let (duration, blocks) = run(&core, lines)?;
        let (events, duration) = (replay.events + lines.len(), replay.duration + duration);
        replay = Replay { events, duration, stats: core.stats(None)? };
        // The next trace is another process's, which starts with nothing.
        for block in blocks {
            core.free(block);
        }
        core.trim_all()?;
    }
    Ok(replay)
}

/// Returns the time that the events took, and the blocks that they have left.
fn run(core: &Arc<Core>, lines: &[Line]) -> Result<(Duration, Vec<Address>)> {
    let mut routes = FxHashMap::default();
    for line in lines {
        if !routes.contains_key(&line.tag) {
            let tagged = || core.route(&line.tag, Policy::default());
            routes.insert(
                line.tag.clone(),
                if line.tag.is_empty() { core.untagged() } else { tagged()? },
            );
        }
    }

    // Blocks that are older than the trace are not here.
    let mut blocks = FxHashMap::default();
    let start = Instant::now();
    for line in lines {
        match line.event {
            Event::Allocate { address, bytes, device, stream } => {
                let (route, device) = (&routes[&line.tag], DeviceId::from_index(device));
                blocks.insert(address, core.allocate(route, device, Stream(stream), Bytes(bytes))?);
            }
            Event::Free { address } => _ = blocks.remove(&address).map(|block| core.free(block)),
            Event::RecordStream { address, device, stream } => {
                if let Some(&block) = blocks.get(&address) {
                    core.record_stream(block, DeviceId::from_index(device), Stream(stream))?;
                }
            }
            Event::Trim { device } => core.trim(DeviceId::from_index(device))?,
            Event::Pause if core.stats(Some(&line.tag))?.activity.allocations == 0 => {}
            Event::Pause => _ = core.switch(Switch::pause(&[&line.tag]))?,
            Event::Resume => _ = core.switch(Switch::resume(&[&line.tag]))?,
            Event::Tag | Event::End => {}
        }
    }
    Ok((start.elapsed(), blocks.into_values().collect()))
}
