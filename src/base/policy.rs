//! What becomes of a tensor's contents when its tag is paused.

use std::str::FromStr;

use crate::base::error::{Error, Result};

/// Where paused contents are kept.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum BackupKind {
    /// Nowhere: they are discarded.
    #[default]
    None,
    /// In host RAM.
    Host,
    /// In a private file.
    Disk,
    /// In host RAM that is mapped at the tensor's own address.
    Mapped,
    /// In host RAM for a GPU while the host has room, and otherwise in a private file.
    Auto,
}

impl BackupKind {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::None => "none",
            Self::Host => "host",
            Self::Disk => "disk",
            Self::Mapped => "mapped",
            Self::Auto => "auto",
        }
    }
}

impl FromStr for BackupKind {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let all = [Self::None, Self::Host, Self::Disk, Self::Mapped, Self::Auto];
        all.into_iter().find(|kind| kind.name() == name).ok_or_else(|| {
            Error::InvalidArgument(format!(
                r#"unknown backup kind {name:?}; use "none", "host", "disk", "mapped" or "auto""#
            ))
        })
    }
}

/// A backup kind, and how long the backup lives.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Policy {
    /// Where paused contents are kept.
    pub backup: BackupKind,
    /// Whether the backup is kept after a resume, so that the next pause copies only what changed.
    /// With `None` it is kept for as long as the host has ample room.
    pub retain: Option<bool>,
}

impl Policy {
    /// The policy of a tag for which nothing has been chosen.
    pub const AUTO: Self = Self { backup: BackupKind::Auto, retain: None };

    /// This policy with the parts that a caller has chosen. Another backup does not inherit `retain`.
    pub(crate) fn with(self, backup: Option<BackupKind>, retain: Option<bool>) -> Self {
        let backup = backup.unwrap_or(self.backup);
        Self { backup, retain: retain.or(self.retain.filter(|_| backup == self.backup)) }
    }

    pub(crate) fn discards(self) -> bool {
        self.backup == BackupKind::None
    }
}
