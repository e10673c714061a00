//! Each member's folder in `/dev/shm`, which has its doorbell and its newest record.
//!
//! A folder's name ends in random digits, and only folders that the user owns are looked at. So
//! another user cannot take a name first, as they could if a group had one fixed file.
#![deny(unsafe_code)]

use std::fs::{self, DirBuilder, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags, open, openat, renameat};
use rustix::process::geteuid;
use serde::de::IgnoredAny;
use xxhash_rust::xxh3::xxh3_128;

use super::doorbell::Doorbell;
use super::record::{Header, VERSION};
use super::{MemberId, Record, Sighting};
use crate::base::error::{Error, Result};
use crate::base::system::random;

const ROOT: &str = "/dev/shm";
const DOORBELL: &str = "doorbell";
const RECORD: &str = "record.json";
const DRAFT: &str = "draft.json";

/// How the names of all this user's folders begin.
pub(super) fn user_prefix() -> String {
    format!("tms-{}-", geteuid().as_raw())
}

/// How the names of one group's folders begin.
pub(super) fn group_prefix(Header { group, device, .. }: &Header) -> String {
    format!("{}{:032x}-", user_prefix(), xxh3_128(format!("{device} {group}").as_bytes()))
}

pub(super) struct Folder {
    pub name: MemberId,
    directory: File,
}

impl Folder {
    pub fn create(prefix: &str) -> Result<(Self, Doorbell)> {
        let mut dice = [0; 8];
        random::fill(&mut dice)?;
        let name = format!("{prefix}{:016x}", u64::from_ne_bytes(dice));
        let create = || {
            DirBuilder::new().mode(0o700).create(path_of(&name))?;
            let folder =
                Self::open(&name).and_then(|found| found.ok_or(io::ErrorKind::NotFound.into()))?;
            let doorbell = folder.file(DOORBELL, OFlags::CREATE).and_then(Doorbell::own);
            doorbell.inspect_err(|_| folder.remove()).map(|doorbell| (folder, doorbell))
        };
        create().map_err(Error::file(Path::new(ROOT)))
    }

    /// The members whose folders begin with `prefix`. It removes the folders of dead ones.
    pub fn find(prefix: &str) -> Result<Vec<(Header, Sighting)>> {
        let find = || {
            let mut found = Vec::new();
            for entry in fs::read_dir(ROOT)? {
                let name = entry?.file_name();
                let Some(name) = name.to_str().filter(|name| name.starts_with(prefix)) else {
                    continue;
                };
                match Self::open(name).and_then(|found| found.map_or(Ok(None), Self::read)) {
                    // The member has left, or has yet to publish its first record.
                    Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                    member => found.extend(member?),
                }
            }
            found.sort_unstable_by(|(_, one), (_, other)| one.id.cmp(&other.id));
            Ok(found)
        };
        find().map_err(Error::file(Path::new(ROOT)))
    }

    /// The rename means that no one sees half a record, whenever the writer is killed.
    pub fn publish(&self, header: &Header, record: &Record) -> Result<()> {
        let publish = || {
            let text = serde_json::to_vec(&(header, record))?;
            self.file(DRAFT, OFlags::CREATE | OFlags::TRUNC)?.write_all(&text)?;
            Ok(renameat(&self.directory, DRAFT, &self.directory, RECORD)?)
        };
        publish().map_err(Error::file(&path_of(&self.name)))
    }

    /// The member called `name`, if it is alive.
    pub fn find_one(name: &str) -> Option<Sighting> {
        Self::open(name).ok()??.read().ok()?.map(|(_, member)| member)
    }

    pub fn ring(name: &str) {
        if let Ok(Some(folder)) = Self::open(name)
            && let Ok(file) = folder.file(DOORBELL, OFlags::empty())
        {
            Doorbell::map(&file).iter().for_each(Doorbell::ring);
        }
    }

    pub fn remove(&self) {
        let _ = fs::remove_dir_all(path_of(&self.name));
    }

    /// `None` unless `name` is a folder of this user's.
    fn open(name: &str) -> io::Result<Option<Self>> {
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let directory = File::from(open(path_of(name), flags, Mode::empty())?);
        let metadata = directory.metadata()?;
        let is_ours = metadata.is_dir() && metadata.uid() == geteuid().as_raw();
        Ok(is_ours.then(|| Self { name: name.into(), directory }))
    }

    /// A member of another version has an empty record.
    fn read(self) -> io::Result<Option<(Header, Sighting)>> {
        // The record comes first, because a member that has none may not have locked its doorbell yet.
        let mut text = Vec::new();
        self.file(RECORD, OFlags::empty())?.read_to_end(&mut text)?;
        let doorbell = self.file(DOORBELL, OFlags::empty())?;
        if !Doorbell::has_owner(&doorbell)? {
            self.remove();
            return Ok(None);
        }
        let (header, IgnoredAny): (Header, _) = serde_json::from_slice(&text)?;
        let (record, owed_since) = match header.version {
            VERSION => (
                serde_json::from_slice::<(IgnoredAny, _)>(&text)?.1,
                Doorbell::owed_since(&doorbell)?,
            ),
            _ => Default::default(),
        };
        let member = Sighting { id: self.name, pid: header.pid, record, owed_since };
        Ok(Some((header, member)))
    }

    fn file(&self, name: &str, flags: OFlags) -> io::Result<File> {
        let flags = flags | OFlags::RDWR | OFlags::CLOEXEC;
        Ok(openat(&self.directory, name, flags, Mode::RUSR | Mode::WUSR)?.into())
    }
}

fn path_of(name: &str) -> PathBuf {
    Path::new(ROOT).join(name)
}
