//! The allocation trace: one JSON object a line. `docs/reference/formats.md` specifies it.
#![deny(unsafe_code)]

mod reader;
mod recorder;
mod replay;
mod timeline;

use std::sync::Arc;

use serde::{Deserialize, Serialize};

pub use self::reader::Ending;
use self::reader::read;
pub use self::recorder::Recorder;
pub use self::replay::{Replay, replay};
pub use self::timeline::timeline;

const FORMAT: &str = "tms-trace";
const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Header {
    format: String,
    version: u32,
}

/// A device is an index, with -1 for the CPU.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub(crate) enum Event {
    /// The tag existed when the trace began.
    Tag,
    Allocate {
        address: usize,
        bytes: usize,
        device: i16,
        stream: usize,
    },
    Free {
        address: usize,
    },
    RecordStream {
        address: usize,
        device: i16,
        stream: usize,
    },
    Trim {
        device: i16,
    },
    Pause,
    Resume,
    End,
}

/// An event, and its tag's usage afterwards.
#[derive(Serialize, Deserialize)]
pub(crate) struct Line {
    micros: u64,
    #[serde(flatten)]
    pub event: Event,
    pub tag: Arc<str>,
    live: usize,
    paused: usize,
    resident: usize,
}
