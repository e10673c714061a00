//! How much more RAM this process can take.
//!
//! Linux grants any `mmap` and kills the process when it touches too much of it, so the core asks
//! before it takes.

use std::fs;
use std::path::Path;

use super::numa::{self, Nodes};
use crate::base::units::Bytes;

/// Left for page tables, bounce buffers and the rest of the program.
const MARGIN: Bytes = Bytes::mib(128);

/// The names of one cgroup version's memory files.
struct Controller {
    name: &'static str,
    mount: &'static str,
    limits: &'static [&'static str],
    usage: &'static str,
    reclaimable: [&'static str; 2],
}

const CONTROLLERS: [Controller; 2] = [
    Controller {
        name: "",
        mount: "sys/fs/cgroup",
        // Above `memory.high` the kernel all but stops a process that it cannot swap out.
        limits: &["memory.max", "memory.high"],
        usage: "memory.current",
        reclaimable: ["active_file", "inactive_file"],
    },
    Controller {
        name: "memory",
        mount: "sys/fs/cgroup/memory",
        limits: &["memory.limit_in_bytes"],
        usage: "memory.usage_in_bytes",
        reclaimable: ["total_active_file", "total_inactive_file"],
    },
];

/// The RAM that this process can still take, out of all that it could ever have.
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs, reason = "the type's comment says it")]
pub struct HostRam {
    pub available: Bytes,
    pub total: Bytes,
}

impl HostRam {
    pub(crate) fn read() -> Self {
        Self { available: available(), total: total_under(Path::new("/")) }
    }

    /// How much is missing for the host to have ample room once `len` more is taken. With ample room,
    /// backups that no page depends on may stay.
    pub(crate) fn short_of_ample(self, len: Bytes) -> Bytes {
        (len + self.total / 5).saturating_sub(self.available)
    }

    /// How much is missing for `len` more to leave the rest of the program its reserve.
    pub(crate) fn short_of_reserve(self, len: Bytes) -> Bytes {
        (len + self.total / 20).saturating_sub(self.available)
    }
}

pub(crate) fn available() -> Bytes {
    available_under(Path::new("/"), numa::binding).saturating_sub(MARGIN)
}

fn total_under(root: &Path) -> Bytes {
    let machine = field(&read(&root.join("proc/meminfo")), "MemTotal:").map(Bytes::kib);
    least_in_groups(root, Controller::limit_of).into_iter().chain(machine).min().unwrap_or_default()
}

/// The least that `measure` gives for this process's cgroups and the groups above them.
fn least_in_groups(root: &Path, measure: fn(&Controller, &Path) -> Option<Bytes>) -> Option<Bytes> {
    let memberships = read(&root.join("proc/self/cgroup"));
    let least = |controller: &Controller| {
        let group = memberships.lines().find_map(|line| {
            let (names, group) = line.split_once(':')?.1.split_once(':')?;
            names.split(',').any(|name| name == controller.name).then_some(group)
        })?;
        let (levels, mount) =
            (Path::new(group.trim_start_matches('/')).ancestors(), root.join(controller.mount));
        levels.filter_map(|level| measure(controller, &mount.join(level))).min()
    };
    CONTROLLERS.iter().filter_map(least).min()
}

fn available_under(root: &Path, binding: impl FnOnce() -> Option<Nodes>) -> Bytes {
    let machine = field(&read(&root.join("proc/meminfo")), "MemAvailable:");
    let machine = machine.map(|kib| Bytes::kib(kib) + zfs_cache_under(root).unwrap_or_default());
    let machine = machine.map(|len| len.saturating_sub(numa::out_of_reach(root, binding)));
    let groups = least_in_groups(root, Controller::room_in);
    groups.into_iter().chain(machine).min().unwrap_or(Bytes::MAX)
}

/// What ZFS's cache gives up under pressure. It is no page cache, so `MemAvailable` leaves it out.
fn zfs_cache_under(root: &Path) -> Option<Bytes> {
    let table = read(&root.join("proc/spl/kstat/zfs/arcstats"));
    // A row has a name, a type and a value.
    let size =
        |name| table.split_whitespace().skip_while(|&word| word != name).nth(2)?.parse().ok();
    Some(Bytes(size("size")?).saturating_sub(Bytes(size("c_min")?)))
}

impl Controller {
    fn limit_of(&self, group: &Path) -> Option<Bytes> {
        self.limits.iter().filter_map(|file| size_in(&group.join(file))).min()
    }

    fn room_in(&self, group: &Path) -> Option<Bytes> {
        let (limit, usage) = (self.limit_of(group)?, size_in(&group.join(self.usage))?);
        let stat = read(&group.join("memory.stat"));
        let cache = self.reclaimable.iter().filter_map(|name| field(&stat, name)).map(Bytes).sum();
        Some(limit.saturating_sub(usage.saturating_sub(cache)))
    }
}

fn size_in(file: &Path) -> Option<Bytes> {
    read(file).trim().parse().ok().map(Bytes)
}

pub(super) fn read(path: &Path) -> String {
    fs::read_to_string(path).unwrap_or_default()
}

/// The number that follows the word `name`.
pub(super) fn field(text: &str, name: &str) -> Option<usize> {
    text.split_whitespace().skip_while(|&word| word != name).nth(1)?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn available_with(files: &[(&str, &str)]) -> Bytes {
        available_when_bound(None, files)
    }

    fn available_when_bound(node: Option<usize>, files: &[(&str, &str)]) -> Bytes {
        available_under(root_with(files).path(), || node.map(|index| [index].into()))
    }

    fn root_with(files: &[(&str, &str)]) -> tempfile::TempDir {
        let root = tempfile::tempdir().unwrap();
        let machine = ("proc/meminfo", "MemTotal: 4000 kB\nMemAvailable:   1000 kB\n");
        for (name, text) in [machine].iter().chain(files) {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        root
    }

    #[test]
    fn the_total_is_the_least_of_the_machine_and_the_limits() {
        let limited = [("proc/self/cgroup", "0::/job\n"), ("sys/fs/cgroup/memory.max", "900\n")];
        assert_eq!(total_under(root_with(&[]).path()), Bytes::kib(4000));
        assert_eq!(total_under(root_with(&limited).path()), Bytes(900));
    }

    #[test]
    fn without_a_cgroup_the_machine_decides() {
        assert_eq!(available_with(&[]), Bytes::kib(1000));
    }

    #[test]
    fn zfs_s_cache_is_room_down_to_its_least_size() {
        let table = "name type data\nc_min 4 1024\nc_max 4 9999\nsize 4 4096\ndata_size 4 7\n";
        assert_eq!(available_with(&[("proc/spl/kstat/zfs/arcstats", table)]), Bytes::kib(1003));
    }

    #[test]
    fn a_parent_group_limits_and_its_page_cache_is_room() {
        let room = available_with(&[
            ("proc/self/cgroup", "0::/pod/job\n"),
            ("sys/fs/cgroup/pod/job/memory.max", "max\n"),
            ("sys/fs/cgroup/pod/job/memory.current", "10\n"),
            ("sys/fs/cgroup/pod/memory.max", "900\n"),
            ("sys/fs/cgroup/pod/memory.current", "800\n"),
            ("sys/fs/cgroup/pod/memory.stat", "anon 750\nactive_file 20\ninactive_file 30\n"),
        ]);
        assert_eq!(room, Bytes(150));
    }

    #[test]
    fn the_throttling_limit_counts_too() {
        let room = available_with(&[
            ("proc/self/cgroup", "0::/\n"),
            ("sys/fs/cgroup/memory.max", "max\n"),
            ("sys/fs/cgroup/memory.high", "700\n"),
            ("sys/fs/cgroup/memory.current", "100\n"),
        ]);
        assert_eq!(room, Bytes(600));
    }

    #[test]
    fn only_the_nodes_that_a_backup_can_use_count() {
        let room = |binding, cpuset: &str| {
            let files = [
                ("proc/thread-self/status", &*format!("Mems_allowed_list:\t{cpuset}\n")),
                ("sys/devices/system/node/has_memory", "0-1,4\n"),
                ("sys/devices/system/node/has_cpu", "0-1\n"),
                ("sys/devices/system/node/node0/meminfo", "Node 0 MemFree:  100 kB\n"),
                (
                    "sys/devices/system/node/node1/meminfo",
                    "Node 1 MemFree: 250 kB\nNode 1 Active: 9 kB\nNode 1 Active(file): 50 kB\n",
                ),
                ("sys/devices/system/node/node4/meminfo", "Node 4 MemFree:  600 kB\n"),
            ];
            available_when_bound(binding, &files).0 / 1024
        };
        assert_eq!([room(None, "0-4"), room(Some(1), "0-4"), room(None, "0,4")], [400, 300, 100]);
        assert_eq!(room(Some(4), "0-4"), 600);
    }

    #[test]
    fn a_version_one_container_sees_its_group_at_the_mount() {
        let room = available_with(&[
            ("proc/self/cgroup", "5:cpu,cpuacct:/other\n4:memory:/docker/abc\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "500\n"),
            ("sys/fs/cgroup/memory/memory.usage_in_bytes", "100\n"),
        ]);
        assert_eq!(room, Bytes(400));
    }
}
