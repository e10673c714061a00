//! From a heap into its backup.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use parking_lot::Mutex;

use super::survey::{room_for, survey};
use super::{Crew, HostEnd, Lane, Shape, batch_len, crossings, stored_bytes, tasks};
use crate::backend::Work;
use crate::backup::{Backup, Ram, Record, Store};
use crate::codec::{Encoding, Finding};
use crate::device::{Device, Marker};
use crate::error::Result;
use crate::switch::Options;
use crate::system::parallel;
use crate::units::{Address, Bytes, Span};

/// How many batches stay queued, so that the link has 20 ms of work while memory is being released.
const AHEAD: usize = 32;

type Batch<'a, 'b> = &'a mut [&'b mut Record];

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

        let start_of = |batch: &Batch<'_, '_>| batch[0].chunk.start;
        let unfinished = Mutex::new(batches.iter().map(start_of).collect::<BTreeSet<_>>());
        let report = || {
            let lowest = unfinished.lock().first().copied();
            progress(lowest.unwrap_or(Span::ALL.end));
        };
        let on_saved = |batch: Batch<'_, '_>| {
            unfinished.lock().remove(&start_of(&batch));
            report();
        };
        report();
        let device = self.crew.device.clone();
        match store.direct() {
            Some(ram) if !device.traits.is_host => self.crew.send_ahead(ram, batches, |batch| {
                store.seal_direct(batch);
                on_saved(batch);
            })?,
            _ => {
                let members = self.crew.members().take(batches.len());
                parallel::drain(members, batches.into_iter().map(Ok), |(lane, staging), batch| {
                    save_batch(&device, lane, *staging, store, batch).map(|()| on_saved(batch))
                })?;
            }
        }
        self.crew.dismiss().map(|()| copied)
    }
}

impl Crew {
    /// The first lane has all the copies, and the others pack. So batches finish in order, and the
    /// link stays busy while `on_copied` releases memory.
    fn send_ahead<'a, 'b>(
        &mut self,
        ram: &Ram,
        batches: Vec<Batch<'a, 'b>>,
        on_copied: impl Fn(Batch<'a, 'b>),
    ) -> Result<()> {
        let slots: Vec<_> = self.members().map(|(_, slot)| slot).collect();
        let (link, mut others) = (&self.lanes[0], self.lanes[1..].iter().cycle());
        let finish = |(copied, batch): (Marker, _)| copied.finish().map(|()| on_copied(batch));
        let mut queued = VecDeque::<(Marker, _)>::new();
        for (batch, &slot) in batches.into_iter().zip(slots.iter().cycle()) {
            let packer = others.next().unwrap_or(link);
            if let Some((emptied, _)) = queued.iter().nth_back(slots.len() - 1) {
                packer.queue.wait_for(emptied)?;
            }
            pack(packer, slot, batch)?;
            link.queue.wait_for(&packer.queue.mark()?)?;
            copy_out(link, slot, HostEnd::Store(ram), batch)?;
            queued.push_back((link.queue.mark()?, batch));
            queued.drain(..queued.len().saturating_sub(AHEAD)).try_for_each(finish)?;
        }
        queued.into_iter().try_for_each(finish)
    }
}

fn save_batch(
    device: &Device,
    lane: &mut Lane,
    staging: Option<Address>,
    store: &Store,
    batch: Batch<'_, '_>,
) -> Result<()> {
    let host = match store.direct() {
        Some(ram) => HostEnd::Store(ram),
        None => HostEnd::Slot(Address::of(lane.slot(device)?.as_mut_ptr())),
    };
    pack(lane, staging, batch)?;
    copy_out(lane, staging, host, batch)?;
    lane.queue.finish()?;
    match host {
        HostEnd::Store(_) => store.seal_direct(batch),
        HostEnd::Slot(_) => store.write(batch, lane.slot(device)?)?,
    }
    Ok(())
}

fn pack(lane: &Lane, staging: Option<Address>, batch: &[&mut Record]) -> Result<()> {
    match &*staging.map(|slot| tasks(batch, slot)).unwrap_or_default() {
        [] => Ok(()),
        // SAFETY: as in `copy_out`.
        tasks => unsafe { lane.queue.submit(Work::Pack(tasks)) },
    }
}

fn copy_out(
    lane: &Lane,
    staging: Option<Address>,
    host: HostEnd<'_>,
    batch: &[&mut Record],
) -> Result<()> {
    crossings(batch, staging, host).into_iter().try_for_each(|(from, to)| {
        // SAFETY: the chunks are mapped and at rest; the slots and the places are this batch's.
        unsafe { lane.queue.submit(Work::Copy(from, to)) }
    })
}
