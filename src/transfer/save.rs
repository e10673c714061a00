//! From a heap into its backup.

use std::collections::BTreeSet;
use std::sync::Arc;

use parking_lot::Mutex;

use super::survey::{room_for, survey};
use super::{Crew, HostEnd, Lane, Shape, batch_len, crossings, stored_bytes, tasks};
use crate::backend::Work;
use crate::backup::{Backup, Record, Store};
use crate::codec::{Encoding, Finding};
use crate::device::Device;
use crate::error::Result;
use crate::switch::Options;
use crate::system::parallel;
use crate::units::{Address, Bytes, Span};

/// A save that knows what it must copy, and has the room for it.
pub(crate) struct Save<'a> {
    crew: Crew,
    backup: &'a mut Backup,
}

impl<'a> Save<'a> {
    /// Surveys `chunks`, which nothing is writing to, and revises the backup's records to match.
    /// Without kernels or staging, every chunk is copied as it is.
    pub fn prepare(
        device: &Arc<Device>,
        backup: &'a mut Backup,
        chunks: &[Span],
        elsewhere: impl Fn(Span) -> bool,
        options: &Options,
    ) -> Result<Self> {
        let pack = options.packs_on(device)?;
        let len = chunks.iter().map(|chunk| chunk.len()).sum();
        let shape = Shape::of(backup.store(), device, len);
        let staging = room_for(chunks.len()).max(if pack { shape.staging() } else { Bytes::ZERO });
        let surveys = options.may_stage && !chunks.is_empty() && device.has_kernels();
        let crew = Crew::hire(device, shape, if surveys { staging } else { Bytes::ZERO })?;

        let records = if let Some(scratch) = crew.staging() {
            let findings = survey(&crew, scratch, chunks, backup.is_retained, pack)?;
            let record = |(&chunk, finding): (&Span, Finding)| {
                let digest = backup.is_retained.then_some(finding.digest);
                Record::new(chunk, finding.encoding(chunk.len()), digest)
            };
            chunks.iter().zip(findings).map(record).collect()
        } else {
            chunks.iter().map(|&chunk| Record::new(chunk, Encoding::Raw, None)).collect()
        };
        backup.revise(records, elsewhere)?;
        Ok(Self { crew, backup })
    }

    /// Whether only a fault of the device can make [`Self::run`] fail.
    pub fn has_all_it_needs(&self) -> bool {
        let store = self.backup.store();
        store.direct().is_some() || (!store.is_disk() && self.crew.lanes.iter().all(Lane::has_slot))
    }

    /// Copies, and returns how much. `progress` hears of addresses below which all is saved.
    pub fn run(mut self, progress: impl Fn(Address) + Sync) -> Result<Bytes> {
        let (store, mut records) = self.backup.unsealed();
        let copied = stored_bytes(&records);
        let (mut rest, slot) = (&mut records[..], self.crew.slot_for(store.direct()));
        let next = || rest.split_off_mut(..batch_len(rest, slot)).filter(|batch| !batch.is_empty());
        let batches: Vec<_> = std::iter::from_fn(next).collect();

        let unfinished: BTreeSet<_> = batches.iter().map(|batch| batch[0].chunk.start).collect();
        let unfinished = Mutex::new(unfinished);
        let report = || {
            let lowest = unfinished.lock().first().copied();
            progress(lowest.unwrap_or(Span::ALL.end));
        };
        report();
        let device = self.crew.device.clone();
        let members = self.crew.members().take(batches.len());
        parallel::drain(members, batches.into_iter().map(Ok), |(lane, staging), batch| {
            save_batch(&device, lane, *staging, store, batch)?;
            unfinished.lock().remove(&batch[0].chunk.start);
            report();
            Ok(())
        })?;
        self.crew.dismiss().map(|()| copied)
    }
}

fn save_batch(
    device: &Device,
    lane: &mut Lane,
    staging: Option<Address>,
    store: &Store,
    batch: &mut [&mut Record],
) -> Result<()> {
    let host = match store.direct() {
        Some(ram) => HostEnd::Store(ram),
        None => HostEnd::Slot(Address::of(lane.slot(device)?.as_mut_ptr())),
    };
    let tasks = staging.map(|slot| tasks(batch, slot)).unwrap_or_default();
    let pack = (!tasks.is_empty()).then_some(Work::Pack(&tasks));
    let copies = crossings(batch, staging, host).into_iter().map(|(from, to)| Work::Copy(from, to));
    // SAFETY: the chunks are mapped and at rest; the slots are this lane's, the places this batch's.
    pack.into_iter().chain(copies).try_for_each(|work| unsafe { lane.queue.submit(work) })?;
    lane.queue.finish()?;
    match host {
        HostEnd::Store(_) => store.seal_direct(batch),
        HostEnd::Slot(_) => store.write(batch, lane.slot(device)?)?,
    }
    Ok(())
}
