//! The RAM in NUMA nodes that this thread's backups cannot use.

use std::collections::BTreeSet;
use std::path::Path;

use super::headroom::{field, read};
use crate::base::units::Bytes;

pub(super) type Nodes = BTreeSet<usize>;

/// The parts of a node's memory that `MemAvailable` counts.
const AVAILABLE: [&str; 4] = ["MemFree:", "Active(file):", "Inactive(file):", "SReclaimable:"];

/// The available memory that lies outside the thread's cpuset or its `binding`, or in a node with no
/// CPU. A Grace Hopper's GPU memory is such a node, and a backup there would free nothing.
pub(super) fn out_of_reach(root: &Path, binding: impl FnOnce() -> Option<Nodes>) -> Bytes {
    let folder = root.join("sys/devices/system/node");
    let all = list(&read(&folder.join("has_memory")));
    if all.len() < 2 {
        return Bytes::ZERO;
    }
    let status = read(&root.join("proc/thread-self/status"));
    let cpuset = status.lines().find_map(|line| line.strip_prefix("Mems_allowed_list:")).map(list);
    let with_cpus = list(&read(&folder.join("has_cpu")));
    // A restriction that would leave no node gives way to those before it.
    let narrow = |nodes: Nodes, allowed: Nodes| {
        if nodes.is_disjoint(&allowed) { nodes } else { &nodes & &allowed }
    };
    let usable =
        [cpuset, binding(), Some(with_cpus)].into_iter().flatten().fold(all.clone(), narrow);
    let available_in = |node: &usize| {
        let figures = read(&folder.join(format!("node{node}/meminfo")));
        AVAILABLE.iter().filter_map(|name| field(&figures, name)).map(Bytes::kib).sum::<Bytes>()
    };
    all.difference(&usable).map(available_in).sum()
}

/// The nodes that this thread is bound to, as by `numactl --membind`.
pub(super) fn binding() -> Option<Nodes> {
    const MODE_WITHOUT_FLAGS: i32 = 0xFF;
    const MOST_NODES: usize = 1024;
    let (mut mode, mut mask) = (0_i32, [0_u64; MOST_NODES / 64]);
    // SAFETY: the call writes only the mode, and a mask of that many bits.
    let status = unsafe {
        libc::syscall(
            libc::SYS_get_mempolicy,
            &raw mut mode,
            &raw mut mask,
            MOST_NODES,
            0_usize,
            0_usize,
        )
    };
    let nodes = (0..MOST_NODES).filter(|node| mask[node / 64] >> (node % 64) & 1 == 1);
    (status == 0 && mode & MODE_WITHOUT_FLAGS == libc::MPOL_BIND).then(|| nodes.collect())
}

/// The kernel's notation, as in `0-1,4`.
fn list(text: &str) -> Nodes {
    let range = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        Some(first.parse().ok()?..=last.parse().ok()?)
    };
    text.trim().split(',').filter_map(range).flatten().collect()
}
