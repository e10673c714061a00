//! What can go wrong, in words that a user can act on.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::base::ids::DeviceId;
use crate::base::units::Bytes;

/// The `tracing` target of warnings about a call that cannot do what its caller wants. Python also
/// raises these through its `warnings` module.
pub(crate) const MISUSE: &str = "misuse";

/// The result of a fallible call into the core.
pub type Result<T> = std::result::Result<T, Error>;

/// Why a call failed.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "each message is the documentation")]
pub enum Error {
    #[error("unknown tag {tag:?}; the nearest known tags are {nearest:?}")]
    UnknownTag { tag: String, nearest: Vec<String> },

    #[error("{0}")]
    InvalidArgument(String),

    #[error("{0}")]
    InvalidState(String),

    #[error(
        "{device} is out of memory: {wanted} wanted, {available} available. \
         Pause or free something and try again"
    )]
    OutOfMemory { device: DeviceId, wanted: Bytes, available: Bytes },

    #[error(
        "the host has too little RAM for the backup: {wanted} wanted, {available} available \
         (cgroup limits count). Free some, or use backup=\"disk\""
    )]
    OutOfHostMemory { wanted: Bytes, available: Bytes },

    #[error(
        "the disk backup in {directory:?} failed: {source}. \
         TMS_DISK_BACKUP_DIR must name a writable directory with room"
    )]
    Disk { directory: PathBuf, source: io::Error },

    #[error("the disk backup in {directory:?} was cut short or altered")]
    Corrupt { directory: PathBuf },

    #[error("{path:?} {problem}")]
    BadCheckpoint { path: PathBuf, problem: String },

    #[error(
        "{0:?} has been changed, cut short or opened for writing since it was loaded. Load it into \
         the same module again, or delete its tensors first. From now on, replace such a file by a rename"
    )]
    CheckpointChanged(PathBuf),

    #[error("{path:?}: {source}")]
    File { path: PathBuf, source: io::Error },

    #[error(
        "the tag has {live} and a limit of {limit}. Free some of its tensors, or raise the limit"
    )]
    OverLimit { live: Bytes, limit: Bytes },

    #[error("tag {0:?} is leased; release its leases first")]
    Leased(String),

    #[error("a region of tag {0:?} is open; leave that region first")]
    RegionOpen(String),

    #[error(
        "{0} of its tensors still exist. Delete them first, with any optimizer, graph or view \
         that refers to them"
    )]
    NotEmpty(Bytes),

    #[error("it needs {wanted} on {device}, and the budget is {budget}")]
    LargerThanBudget { device: DeviceId, wanted: Bytes, budget: Bytes },

    #[error(
        "the budget of {budget} is taken up by {holders:?}, which cannot be evicted. \
         Give them a backup, or add them with may_discard"
    )]
    BudgetTaken { budget: Bytes, holders: Vec<String> },

    #[error(
        "a budget of {budget} is too small for {what}; the least that would do is {} bytes ({least})",
        least.0
    )]
    BudgetTooSmall { budget: Bytes, what: String, least: Bytes },

    #[error("the process that owns it cannot be reached ({0}); it has probably ended")]
    OwnerGone(io::Error),

    #[error("cannot use the trace {path:?}: {source}")]
    Trace { path: PathBuf, source: io::Error },

    #[error("a CUDA graph is being captured on {0}; try again when the capture has ended")]
    Capturing(DeviceId),

    /// The allocator waits for the stream with no lock held, and tries again.
    #[error("the stream is still using the memory that is wanted")]
    StreamBusy,

    #[error("it was interrupted")]
    Cancelled,

    /// The scheduler plans again.
    #[error("another process has taken the room")]
    RoomTaken,

    #[error(
        "process {pid} has room that is needed, and has not responded for {seconds} s. \
         It may be stopped or hung; continue it or end it. If it has ended, end the processes that \
         it forked, which keep its GPU memory"
    )]
    Unresponsive { pid: u32, seconds: u64 },

    #[error("CUDA is not usable: {0}. For CPU tensors, pass device=\"cpu\"")]
    NoDriver(String),

    #[error("{call} failed with {code}")]
    Driver { call: &'static str, code: String },

    #[error("{call} failed: {source}")]
    System { call: &'static str, source: io::Error },

    #[error("internal error: {0}")]
    Internal(String),

    #[error("cannot {action}: {source}")]
    During { action: String, source: Box<Error> },

    #[error(transparent)]
    Shared(Arc<Error>),
}

impl Error {
    /// The error beneath any [`Error::During`] and [`Error::Shared`].
    pub fn cause(&self) -> &Self {
        match self {
            Self::During { source, .. } => source.cause(),
            Self::Shared(error) => error.cause(),
            cause => cause,
        }
    }

    /// The device that ran out of memory, if that is the cause.
    pub fn exhausted_device(&self) -> Option<DeviceId> {
        match self.cause() {
            Self::OutOfMemory { device, .. } => Some(*device),
            _ => None,
        }
    }

    /// Whether some memory, limit or budget had too little room.
    pub(crate) fn is_out_of_memory(&self) -> bool {
        matches!(
            self.cause(),
            Self::OutOfMemory { .. }
                | Self::OutOfHostMemory { .. }
                | Self::OverLimit { .. }
                | Self::LargerThanBudget { .. }
                | Self::BudgetTaken { .. }
        )
    }

    /// Suggests the three `known` names that are spelt most like `tag`.
    pub(crate) fn unknown_tag<'a>(tag: &str, known: impl Iterator<Item = &'a str>) -> Self {
        // Comparing takes quadratic time, and a tag may be of any length.
        let start_of = |name: &str| name.chars().take(100).collect::<String>().to_lowercase();
        let typed = start_of(tag);
        let mut ranked: Vec<_> =
            known.map(|name| (strsim::osa_distance(&typed, &start_of(name)), name)).collect();
        ranked.sort_unstable();
        let nearest = ranked.into_iter().take(3).map(|(_, name)| name.into()).collect();
        Self::UnknownTag { tag: tag.into(), nearest }
    }

    pub(crate) fn during(self, action: String) -> Self {
        Self::During { action, source: Box::new(self) }
    }

    pub(crate) fn trace(path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |source| Self::Trace { path: path.into(), source }
    }

    pub(crate) fn file(path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |source| Self::File { path: path.into(), source }
    }

    /// `problem` is the rest of a sentence that begins with the path.
    pub(crate) fn bad_checkpoint(path: &Path, problem: impl Into<String>) -> Self {
        Self::BadCheckpoint { path: path.into(), problem: problem.into() }
    }

    pub(crate) fn system<E: Into<io::Error>>(call: &'static str) -> impl FnOnce(E) -> Self {
        move |source| Self::System { call, source: source.into() }
    }
}

/// Runs `call`, turning a panic into [`Error::Internal`].
pub(crate) fn contain_panic<T>(call: impl FnOnce() -> Result<T>) -> Result<T> {
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(call)).unwrap_or_else(|panic| {
        let owned = panic.downcast_ref::<String>().map(String::as_str);
        let text = owned.or_else(|| panic.downcast_ref::<&str>().copied());
        Err(Error::Internal(text.unwrap_or("panic").to_owned()))
    })
}

/// Runs `call` for a caller that has no way to report a failure, and logs any panic.
pub(crate) fn log_panic<T>(call: impl FnOnce() -> T) -> Option<T> {
    let warn = |error: &Error| tracing::warn!("something was not freed, because of an {error}");
    contain_panic(|| Ok(call())).inspect_err(warn).ok()
}
