//! Copying the contents of another process's blocks, wherever those contents are.
//!
//! The owner reads a few chunks at a time into a [window](window), and the reader copies them out. The
//! owner holds the blocks' tags meanwhile, so what is paused cannot change. What is resident can, so the
//! owner compares the fingerprint of each such chunk at the start, in the window and at the end.

mod owner;
mod reader;
mod window;

use serde::{Deserialize, Serialize};

pub(super) use self::owner::serve;
pub use self::reader::RemoteBlocks;
use super::wire::Ticket;
use crate::base::units::Bytes;

/// What the reader asks for. Each request gets one reply, in order.
#[derive(Serialize, Deserialize)]
enum Request {
    /// These are the next blocks. They are numbered from 0.
    Add(Vec<Ticket>),
    /// All the blocks have been added.
    Begin,
    /// Makes the next window, which may be on the device of `block` unless it is `on_host`.
    Window { block: usize, on_host: bool },
    /// Fills a slot with chunks, each of which is a block and the owner's address of a page.
    Fill { window: usize, slot: usize, chunks: Vec<(usize, usize)> },
    /// Checks that nothing has changed since `Begin`.
    End,
}

#[derive(Serialize, Deserialize)]
enum Reply {
    Done,
    /// It comes with the window's descriptor.
    Window {
        on_host: bool,
        slot: Bytes,
    },
    /// The copy is over, and the owner has let go of everything.
    Refused(String),
}
