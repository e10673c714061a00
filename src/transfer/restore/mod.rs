//! Copying from a backup into its heap.

mod from_files;
mod pinned_files;

use std::sync::Arc;

use super::schedule::scheduled;
use super::survey::KEY_ROOM;
use super::{
    Batch, HostEnd, Needs, Options, Progress, Shape, Transfer, crossings, kernel_lane,
    stored_bytes, tasks,
};
use crate::base::error::Result;
use crate::base::system::parallel;
use crate::base::units::{Address, Bytes, Span};
use crate::codec::Encoding;
use crate::driver::{Device, Event, Lane, Work};
use crate::store::{Ram, Record, Store};

pub(crate) struct Restore {
    /// In the order in which they are expected to be used.
    records: Vec<Arc<Record>>,
    shape: Shape,
    is_packed: bool,
    /// Some records are in checkpoints, and a GPU can fingerprint them.
    surveys_files: bool,
}

impl Restore {
    pub fn new(device: &Device, store: &Store, records: Vec<Arc<Record>>) -> Self {
        let shape = Shape::to_read(store, &records, device);
        let is_packed = records.iter().any(|it| matches!(it.encoding, Encoding::Packed { .. }));
        let surveys_files = !device.traits.is_host
            && records.iter().any(|record| record.origin.is_some())
            && device.has_kernels();
        Self { records, shape, is_packed, surveys_files }
    }

    pub fn needs(&self, options: &Options) -> Needs {
        let slots = if self.is_packed { self.shape.staging() } else { Bytes::ZERO };
        let key = if self.surveys_files { KEY_ROOM } else { Bytes::ZERO };
        // The key takes the place of the slots once they are done with, so each heap copies it anew.
        let staging = if options.may_stage { slots.max(key) } else { Bytes::ZERO };
        Needs { lanes: self.shape.lanes, staging }
    }

    /// Whether the host has a part in each copy from `store`.
    pub fn is_paced_by_host(&self, store: &Store) -> bool {
        store.direct_for(&self.records).is_none()
    }

    pub fn chunks(&self) -> impl Iterator<Item = Span> {
        self.records.iter().map(|record| record.chunk)
    }

    /// Queues the copies, tells `progress` of each, and returns the bytes that they move.
    ///
    /// # Safety
    /// Once `map` has been called with a chunk, that chunk is mapped. The chunks and the store stay as
    /// they are, and nothing else writes to them, until `transfer` ends.
    pub unsafe fn queue(
        &self,
        transfer: &mut Transfer,
        store: &Store,
        progress: &Progress,
        mut map: impl FnMut(Span) -> Result<()> + Send,
    ) -> Result<Bytes> {
        let room = transfer.staging().filter(|it| self.surveys_files && it.len() >= KEY_ROOM);
        // With no room for the key, the store reads the files and the host fingerprints them.
        let is_surveyed = |record: &Arc<Record>| room.is_some() && record.origin.is_some();
        let (surveyed, others): (Vec<_>, Vec<_>) =
            self.records.iter().cloned().partition(is_surveyed);
        if !others.is_empty() {
            // SAFETY: as the caller promises.
            unsafe { self.queue_from_store(&others, transfer, store, progress, &mut map) }?;
        }
        if let Some(room) = room {
            // SAFETY: as the caller promises.
            unsafe {
                from_files::restore(surveyed, transfer, self.shape, room.start, progress, map)
            }?;
        }
        Ok(stored_bytes(&self.records))
    }

    /// # Safety
    /// As for [`Self::queue`].
    unsafe fn queue_from_store(
        &self,
        records: &Batch,
        transfer: &mut Transfer,
        store: &Store,
        progress: &Progress,
        map: impl FnMut(Span) -> Result<()> + Send,
    ) -> Result<()> {
        let shape = transfer.reshape(self.shape)?;
        let slots: Vec<_> = transfer.slots(shape).collect();
        // With no staging, the kernel reads packed bytes from the host's slot, across the link.
        let direct = store.direct_for(records).filter(|_| !self.is_packed || slots[0].is_some());
        let slot_len = if direct.is_some() { shape.slot } else { shape.through_slots().slot };
        let batches = scheduled(records, slot_len, progress, map);
        let announce =
            |batch: &Batch, event| progress.arrive(batch.iter().map(|it| it.chunk), Some(&event));
        let lanes = &mut transfer.lanes[..shape.lanes];
        match direct {
            Some(ram) if !transfer.device.traits.is_host => {
                // SAFETY: as the caller promises.
                unsafe { fetch_ahead(lanes, &slots, ram, batches, announce) }
            }
            _ => parallel::drain(lanes.iter_mut().zip(slots), batches, |(lane, staging), batch| {
                // SAFETY: the caller vouches for the chunks, and each lane has a slot of its own.
                unsafe { fetch(lane, *staging, store, direct, batch) }?;
                lane.stream.record().map(|event| announce(batch, event.into()))
            }),
        }
    }
}

/// Queues every batch from a pinned store without waiting for the device.
///
/// The first lane has all the copies, and the others unpack. Copies on several lanes would finish
/// out of order, and the link idles whenever one lane has to hand it to the next.
///
/// # Safety
/// As for [`Restore::queue`].
unsafe fn fetch_ahead<'a>(
    lanes: &[Lane],
    slots: &[Option<Address>],
    ram: &Ram,
    batches: impl Iterator<Item = Result<&'a Batch>>,
    announce: impl Fn(&Batch, Arc<Event>),
) -> Result<()> {
    let mut emptied: Vec<Option<Arc<Event>>> = vec![None; slots.len()];
    for (number, batch) in batches.enumerate() {
        let (batch, turn) = (batch?, number % slots.len());
        let (link, unpacker) = (&lanes[0], kernel_lane(lanes, number));
        emptied[turn].iter().try_for_each(|emptied| link.stream.wait_for(emptied))?;
        // SAFETY: the caller vouches for the chunks, and the link has waited for the slot.
        unsafe {
            copy_in(link, slots[turn], HostEnd::Store(ram), batch)?;
            unpacker.stream.wait_for(&link.stream.record()?)?;
            unpack(unpacker, slots[turn].unwrap_or_default(), batch)?;
        }
        announce(batch, emptied[turn].insert(unpacker.stream.record()?.into()).clone());
    }
    Ok(())
}

/// Queues one batch wholly on one lane.
///
/// # Safety
/// As for [`copy_in`].
unsafe fn fetch(
    lane: &mut Lane,
    staging: Option<Address>,
    store: &Store,
    direct: Option<&Ram>,
    batch: &Batch,
) -> Result<()> {
    let (host, packed) = if let Some(ram) = direct {
        (HostEnd::Store(ram), Address::default())
    } else {
        // The batch before this one has to leave the slot.
        lane.stream.finish()?;
        let slot = lane.slot()?;
        store.read(batch, slot)?;
        let slot = Address::of(slot.as_mut_ptr());
        (HostEnd::Slot(slot), slot)
    };
    // SAFETY: as the caller promises.
    unsafe {
        copy_in(lane, staging, host, batch)?;
        unpack(lane, staging.unwrap_or(packed), batch)
    }
}

/// # Safety
/// The batch's chunks are mapped, and they and its slots are its own, until the work has run.
unsafe fn copy_in(
    lane: &Lane,
    staging: Option<Address>,
    host: HostEnd<'_>,
    batch: &Batch,
) -> Result<()> {
    crossings(batch, staging, host).into_iter().try_for_each(|(to, from)| {
        // SAFETY: as the caller promises.
        unsafe { lane.stream.submit(Work::Copy(Span::new(from, to.len()), to.start)) }
    })
}

/// `slot` is not read unless the batch has packed records.
///
/// # Safety
/// As for [`copy_in`].
unsafe fn unpack(lane: &Lane, slot: Address, batch: &Batch) -> Result<()> {
    match &*tasks(batch, slot) {
        [] => Ok(()),
        // SAFETY: as the caller promises.
        tasks => unsafe { lane.stream.submit(Work::Unpack(tasks)) },
    }
}
