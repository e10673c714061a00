//! A trace, thinned out to what a chart can show.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use serde::Serialize;

use super::Event;
use super::reader::{Ending, read};
use crate::base::error::{Error, Result};

const COLUMNS: u64 = 800;

/// A time, then the live bytes that are not paused, then the resident bytes.
type Point = (u64, usize, usize);

#[derive(Default, Serialize)]
struct Series {
    points: Vec<Point>,
    pauses: Vec<u64>,
    resumes: Vec<u64>,
    #[serde(skip)]
    column: Vec<Point>,
}

impl Series {
    /// Keeps the column's two peaks, and where it ends.
    fn close_column(&mut self) {
        let highest =
            |of: fn(&Point) -> usize| (0..self.column.len()).max_by_key(|&n| of(&self.column[n]));
        let last = self.column.len().checked_sub(1);
        let mut kept: Vec<_> =
            [highest(|p| p.1), highest(|p| p.2), last].into_iter().flatten().collect();
        kept.sort_unstable();
        kept.dedup();
        self.points.extend(kept.into_iter().map(|index| self.column[index]));
        self.column.clear();
    }
}

#[derive(Serialize)]
struct Timeline {
    micros: u64,
    events: usize,
    tags: BTreeMap<Arc<str>, Series>,
}

/// Each tag's memory over time, and its pauses and resumes, as JSON.
pub fn timeline(path: &Path, ending: Ending) -> Result<String> {
    let (mut lines, mut micros) = (Vec::new(), 0_u64);
    for trace in read(path, ending)? {
        // Each trace begins where the one before it ends.
        let start = micros;
        for mut line in trace {
            line.micros = line.micros.saturating_add(start);
            micros = micros.max(line.micros);
            lines.push(line);
        }
    }
    let width = micros / COLUMNS + 1;
    let mut timeline = Timeline { micros, events: lines.len(), tags: BTreeMap::new() };
    for line in lines {
        let series = timeline.tags.entry(line.tag).or_default();
        if series.column.first().is_some_and(|first| first.0 / width != line.micros / width) {
            series.close_column();
        }
        series.column.push((line.micros, line.live.saturating_sub(line.paused), line.resident));
        match line.event {
            Event::Pause => series.pauses.push(line.micros),
            Event::Resume => series.resumes.push(line.micros),
            _ => {}
        }
    }
    timeline.tags.values_mut().for_each(Series::close_column);
    serde_json::to_string(&timeline).map_err(|error| Error::Internal(error.to_string()))
}
