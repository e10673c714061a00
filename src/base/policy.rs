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
}

impl BackupKind {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::None => "none",
            Self::Host => "host",
            Self::Disk => "disk",
            Self::Mapped => "mapped",
        }
    }
}

impl FromStr for BackupKind {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let all = [Self::None, Self::Host, Self::Disk, Self::Mapped];
        all.into_iter().find(|kind| kind.name() == name).ok_or_else(|| {
            Error::InvalidArgument(format!(
                r#"unknown backup kind {name:?}; use "none", "host", "disk" or "mapped""#
            ))
        })
    }
}

/// A backup kind, and how long the backup lives.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Policy {
    /// Where paused contents are kept.
    pub backup: BackupKind,
    /// Keep the backup after a resume, so that the next pause copies only what changed.
    pub retain: bool,
}
