//! Noticing that a file has been written to, and pacing writes of our own.
//!
//! No one signal is enough. `cp -p` restores the modification time, a rename moves the change time,
//! and a write through a mapping may move neither. But inotify reports each write and each writer
//! that closes, and the kernel refuses a read lease while a writer has the file open or mapped.

use std::fs::File;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::time::SystemTime;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};

/// Linux's number for the command that chooses a descriptor's signal.
const F_SETSIG: i32 = 10;

/// What has happened to one inode since it was first watched.
#[derive(Clone, Copy, Default, PartialEq)]
struct Events {
    writes: u64,
    /// Renames and changes of mode, owner or links, each of which moves the change time.
    others: u64,
}

/// A user may have only 128 inotify instances, so the files of a core share one.
#[derive(Default)]
pub(crate) struct Notifier(Mutex<Option<Arc<Mutex<Instance>>>>);

struct Instance {
    descriptor: OwnedFd,
    /// By watch descriptor, with the number of its users.
    inodes: FxHashMap<i32, (Events, usize)>,
}

impl Notifier {
    fn watch(&self, file: &File) -> Option<Watch> {
        let mut shared = self.0.lock();
        let instance = shared.clone().or_else(|| {
            let descriptor = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok()?;
            Some(Arc::new(Mutex::new(Instance { descriptor, inodes: FxHashMap::default() })))
        })?;
        *shared = Some(instance.clone());
        let kinds = WatchFlags::MODIFY
            | WatchFlags::CLOSE_WRITE
            | WatchFlags::ATTRIB
            | WatchFlags::MOVE_SELF;
        let (path, mut locked) = (format!("/proc/self/fd/{}", file.as_raw_fd()), instance.lock());
        let number = inotify::add_watch(&locked.descriptor, path, kinds).ok()?;
        locked.inodes.entry(number).or_default().1 += 1;
        drop(locked);
        Some(Watch { instance, number, process: std::process::id() })
    }
}

struct Watch {
    instance: Arc<Mutex<Instance>>,
    number: i32,
    /// A forked child has the same instance, and must leave it alone.
    process: u32,
}

impl Watch {
    fn events(&self) -> Events {
        let Instance { descriptor, inodes } = &mut *self.instance.lock();
        let mut buffer = [MaybeUninit::uninit(); 1024];
        let mut reader = inotify::Reader::new(descriptor, &mut buffer);
        while let Ok(event) = reader.next() {
            if event.events().contains(ReadFlags::QUEUE_OVERFLOW) {
                for (events, _) in inodes.values_mut() {
                    events.writes += 1;
                }
            } else if let Some((events, _)) = inodes.get_mut(&event.wd()) {
                let is_write =
                    event.events().intersects(ReadFlags::MODIFY | ReadFlags::CLOSE_WRITE);
                *(if is_write { &mut events.writes } else { &mut events.others }) += 1;
            }
        }
        inodes[&self.number].0
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        if self.process == std::process::id() {
            let Instance { descriptor, inodes } = &mut *self.instance.lock();
            inodes.entry(self.number).and_modify(|(_, users)| *users -= 1);
            if inodes[&self.number].1 == 0 {
                inodes.remove(&self.number);
                let _ = inotify::remove_watch(descriptor, self.number);
            }
        }
    }
}

#[derive(Clone, Copy)]
struct Stamp {
    len: u64,
    modified: Option<SystemTime>,
    changed: (i64, i64),
    links: u64,
    events: Events,
}

/// Says whether a file may have been written to since this was made.
pub(crate) struct WriteDetector {
    watch: Option<Watch>,
    first: Stamp,
    /// A lease belongs to the open file, so one thread at a time may try for it.
    leasing: Mutex<()>,
}

impl WriteDetector {
    pub fn new(file: &File, notifier: &Notifier) -> io::Result<Self> {
        let watch = notifier.watch(file);
        Ok(Self { first: stamp(file, watch.as_ref())?, watch, leasing: Mutex::default() })
    }

    /// The length that the file had at first.
    pub fn len(&self) -> u64 {
        self.first.len
    }

    pub fn is_unchanged(&self, file: &File) -> bool {
        // A writer that closes in between is in the events, which are read afterwards.
        !self.has_writer(file)
            && stamp(file, self.watch.as_ref()).is_ok_and(|now| {
                let first = self.first;
                // Inotify does not hear of other machines, whose writes show in the change time.
                let is_explained =
                    now.events.others > first.events.others || now.links != first.links;
                (now.len, now.modified, now.events.writes)
                    == (first.len, first.modified, first.events.writes)
                    && (now.changed == first.changed || is_explained)
            })
    }

    /// False also where the kernel will not say, as for another user's file.
    pub fn has_writer(&self, file: &File) -> bool {
        let _leasing = self.leasing.lock();
        // SAFETY: these commands take no pointer.
        let control =
            |command, value: i32| unsafe { libc::fcntl(file.as_raw_fd(), command, value) };
        // A writer that comes during the lease causes a signal, and the usual one ends the process.
        if !is_local(file) || control(F_SETSIG, libc::SIGURG) != 0 {
            return false;
        }
        let is_refused = control(libc::F_SETLEASE, libc::F_RDLCK) != 0;
        let is_busy = is_refused && io::Error::last_os_error().kind() == io::ErrorKind::WouldBlock;
        control(libc::F_SETLEASE, libc::F_UNLCK);
        is_busy
    }
}

/// Whether the file is on a file system that refuses a lease only because of a writer. NFS and SMB
/// also refuse one that their server has not granted.
fn is_local(file: &File) -> bool {
    let local = [
        libc::TMPFS_MAGIC,
        libc::EXT4_SUPER_MAGIC,
        libc::XFS_SUPER_MAGIC,
        libc::BTRFS_SUPER_MAGIC,
        libc::OVERLAYFS_SUPER_MAGIC,
    ];
    rustix::fs::fstatfs(file).is_ok_and(|system| local.contains(&system.f_type))
}

fn stamp(file: &File, watch: Option<&Watch>) -> io::Result<Stamp> {
    let metadata = file.metadata()?;
    Ok(Stamp {
        len: metadata.len(),
        modified: metadata.modified().ok(),
        changed: (metadata.ctime(), metadata.ctime_nsec()),
        links: metadata.nlink(),
        events: watch.map(Watch::events).unwrap_or_default(),
    })
}

/// Starts to write all of `file` to its disk, and waits for the part before the offset `awaited`.
pub(crate) fn write_back(file: &File, awaited: u64) -> io::Result<()> {
    let sync = |len: u64, flags| {
        // SAFETY: the call takes no pointer. A length of 0 means the whole file.
        match unsafe { libc::sync_file_range(file.as_raw_fd(), 0, len.cast_signed(), flags) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    };
    // A file system that lacks the call leaves all the work to `fsync`.
    if sync(0, libc::SYNC_FILE_RANGE_WRITE).is_err() || awaited == 0 {
        return Ok(());
    }
    sync(awaited, libc::SYNC_FILE_RANGE_WAIT_BEFORE)
}
