//! `tms ps` and `tms evict`, which answer in JSON.
#![deny(unsafe_code)]

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::{Value, json};

use super::folder::{self, Folder};
use super::record::Header;
use super::{Group, PING_PERIOD, Peer, Record, Sighting, TagRecord, Wanted};
use crate::base::error::{Error, Result};
use crate::base::units::Bytes;
use crate::base::watch::Watcher;

type Members = Vec<(Header, Sighting)>;

/// This user's groups, by their names and devices.
fn groups() -> Result<BTreeMap<(String, String), Members>> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for (header, member) in Folder::find(&folder::user_prefix())? {
        let key = (header.group.clone(), header.device.clone());
        groups.entry(key).or_default().push((header, member));
    }
    Ok(groups)
}

/// Every group of this user's, with its processes and their tags.
pub(crate) fn describe_groups() -> Result<String> {
    let tag = |tag: &TagRecord| json!({"tag": tag.name, "bytes": tag.bytes, "leases": tag.leases, "waiting": tag.waiters});
    let process = |(_, Sighting { pid, record, .. }): &(_, _)| json!({"pid": pid, "tags": record.tags.iter().map(tag).collect::<Value>()});
    let group = |((name, device), mut members): (_, Members)| {
        members.sort_by_key(|(header, _)| header.pid);
        let processes: Value = members.iter().map(process).collect();
        let budget = members[0].0.budget;
        json!({"group": name, "device": device, "budget_bytes": budget, "processes": processes})
    };
    Ok(groups()?.into_iter().map(group).collect::<Value>().to_string())
}

/// Has the members of each group called `name` pause their idle tags, and lists the tags that were
/// resident. Each has a `problem`, which is null if it has been paused.
pub(crate) fn evict_groups(name: &str) -> Result<String> {
    let (all, mut outcomes) = (groups()?, Vec::new());
    let named: Vec<_> = all.iter().filter(|((group, _), _)| group == name).collect();
    if named.is_empty() {
        let known: Vec<_> = all.keys().map(|(group, _)| group).collect();
        let problem = format!("there is no group {name:?}; the groups are {known:?}");
        return Err(Error::InvalidArgument(problem));
    }
    for ((_, device), members) in named {
        let watcher = Arc::<Watcher>::default();
        let group = Group::join(name, device.clone(), members[0].0.budget, watcher.clone())?;
        outcomes.append(&mut evict(group, &watcher)?);
    }
    Ok(Value::from(outcomes).to_string())
}

/// Asks for each tag as a member that needs its room would.
fn evict(mut group: Group, watcher: &Watcher) -> Result<Vec<Value>> {
    group.look()?;
    let mut pending = Vec::new();
    for peer in &group.peers.all {
        for tag in peer.record.tags.iter().filter(|tag| tag.bytes > Bytes::ZERO) {
            let (member, down_to) = (peer.id.clone(), Some(Bytes::ZERO));
            let row =
                json!({"pid": peer.pid, "tag": tag.name, "bytes": tag.bytes, "problem": null});
            pending.push((Wanted { member, tag: tag.name.clone(), down_to }, row));
        }
    }
    let mut outcomes = Vec::new();
    loop {
        pending.retain_mut(|(wanted, row)| {
            let peer = group.peers.all.iter().find(|peer| peer.id == wanted.member);
            let outcome = peer.map_or(Ok(true), |peer| has_evicted(peer, &wanted.tag));
            let is_pending = outcome == Ok(false);
            row["problem"] = outcome.err().into();
            outcomes.extend((!is_pending).then(|| row.take()));
            is_pending
        });
        if pending.is_empty() {
            return Ok(outcomes);
        }
        let wanted = pending.iter().map(|(wanted, _)| wanted.clone()).collect();
        let record = Record { wanted, is_waiting: true, ..Record::default() };
        if record == group.peers.published {
            watcher.wait(PING_PERIOD);
        } else {
            group.publish(record)?;
        }
        group.look()?;
    }
}

/// Fails with the reason if `peer` is not going to evict the tag.
fn has_evicted(peer: &Peer, name: &str) -> std::result::Result<bool, String> {
    let mut resident = peer.record.tags.iter().filter(|tag| tag.bytes > Bytes::ZERO);
    let Some(tag) = resident.find(|tag| *tag.name == *name) else { return Ok(true) };
    peer.require_responsive().map_err(|error| error.to_string())?;
    match &tag.failure {
        Some(failure) => Err(failure.clone()),
        None if tag.in_use_since.is_some() => Err("it is in use".into()),
        None if !tag.can_leave => Err("it has no backup, or another process maps it".into()),
        None => Ok(false),
    }
}
