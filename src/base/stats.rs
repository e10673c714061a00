//! What a tag holds and what it has done.
#![deny(unsafe_code)]

use std::sync::Arc;

use parking_lot::Mutex;

use crate::base::units::Bytes;

/// Where the bytes of some tensors are.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    /// In tensors that have not been freed, whether resident or paused.
    pub live: Bytes,
    /// Physical memory on the tensors' device, in use or not.
    pub resident: Bytes,
    /// The part of `live` that is paused.
    pub paused: Bytes,
    /// Host RAM that backups hold.
    pub host: Bytes,
    /// Disk space that backups hold.
    pub disk: Bytes,
    /// The part of `live` whose backup is a checkpoint.
    pub checkpoint: Bytes,
}

/// What allocating and freeing have taken.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Activity {
    /// Blocks placed.
    pub allocations: usize,
    /// Blocks freed.
    pub frees: usize,
    /// Stitches made. Using one again is free, and is not counted.
    pub stitches: usize,
    /// The time that making them took.
    pub stitch_nanos: usize,
    /// Times that a stream was made to wait, so as to take another's idle memory.
    pub stream_waits: usize,
    /// Calls to reserve, create, map, unmap or release memory. Switches and trims do not count.
    pub driver_calls: usize,
}

/// The statistics of one tag, or of all.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[expect(missing_docs, reason = "the types say it")]
pub struct Stats {
    pub usage: Usage,
    pub peak_live: Bytes,
    pub peak_resident: Bytes,
    /// Times that a resident tag was paused.
    pub pauses: usize,
    pub activity: Activity,
}

impl Stats {
    /// The figures under their public names.
    pub(crate) fn named(self) -> [(&'static str, usize); 16] {
        let (usage, activity) = (self.usage, self.activity);
        let in_use = (usage.live - usage.paused).min(usage.resident);
        [
            ("live_bytes", usage.live.0),
            ("resident_bytes", usage.resident.0),
            ("paused_bytes", usage.paused.0),
            ("host_bytes", usage.host.0),
            ("disk_bytes", usage.disk.0),
            ("checkpoint_bytes", usage.checkpoint.0),
            ("peak_live_bytes", self.peak_live.0),
            ("peak_resident_bytes", self.peak_resident.0),
            ("efficiency_percent", (100 * in_use.0).checked_div(usage.resident.0).unwrap_or(100)),
            ("pauses", self.pauses),
            ("allocations", activity.allocations),
            ("frees", activity.frees),
            ("stitches", activity.stitches),
            ("stitch_microseconds", activity.stitch_nanos / 1000),
            ("stream_waits", activity.stream_waits),
            ("driver_calls", activity.driver_calls),
        ]
    }
}

/// The statistics of every tag, behind one lock, so that an allocation takes only one for them.
struct Table {
    /// The first row is for all tags together, whose peak is not the sum of their peaks.
    rows: Vec<Stats>,
    unused_rows: Vec<usize>,
}

/// One row of the [`Table`], which is given back when this is dropped.
pub(crate) struct Counters {
    table: Arc<Mutex<Table>>,
    row: usize,
}

impl Drop for Counters {
    fn drop(&mut self) {
        let mut table = self.table.lock();
        table.rows[self.row] = Stats::default();
        table.unused_rows.push(self.row);
    }
}

impl Counters {
    pub fn overall() -> Self {
        let table = Table { rows: vec![Stats::default()], unused_rows: Vec::new() };
        Self { table: Arc::new(Mutex::new(table)), row: 0 }
    }

    pub fn within(overall: &Self) -> Self {
        let mut table = overall.table.lock();
        let row = table.unused_rows.pop().unwrap_or_else(|| {
            table.rows.push(Stats::default());
            table.rows.len() - 1
        });
        Self { table: overall.table.clone(), row }
    }

    pub fn read(&self) -> Stats {
        self.table.lock().rows[self.row]
    }

    pub fn reset_peaks(&self) {
        let stats = &mut self.table.lock().rows[self.row];
        (stats.peak_live, stats.peak_resident) = (stats.usage.live, stats.usage.resident);
    }

    pub fn count_pause(&self) {
        self.change_with_overall(|stats| stats.pauses += 1);
    }

    /// Takes note of one heap's change from `before` to `after`.
    pub fn update(&self, before: Usage, after: Usage, new: Activity) {
        self.change_with_overall(|Stats { usage, peak_live, peak_resident, activity, .. }| {
            usage.live = usage.live + after.live - before.live;
            usage.resident = usage.resident + after.resident - before.resident;
            usage.paused = usage.paused + after.paused - before.paused;
            usage.host = usage.host + after.host - before.host;
            usage.disk = usage.disk + after.disk - before.disk;
            usage.checkpoint = usage.checkpoint + after.checkpoint - before.checkpoint;
            *peak_live = usage.live.max(*peak_live);
            *peak_resident = usage.resident.max(*peak_resident);
            activity.allocations += new.allocations;
            activity.frees += new.frees;
            activity.stitches += new.stitches;
            activity.stitch_nanos += new.stitch_nanos;
            activity.stream_waits += new.stream_waits;
            activity.driver_calls += new.driver_calls;
        });
    }

    fn change_with_overall(&self, change: impl Fn(&mut Stats)) {
        let mut table = self.table.lock();
        change(&mut table.rows[self.row]);
        change(&mut table.rows[0]);
    }
}
