//! From a backup into its heap.

use std::sync::Arc;

use super::{Crew, HostEnd, Lane, Shape, batch_len, crossings, stored_bytes, tasks};
use crate::backend::Work;
use crate::backup::{Ram, Record, Store};
use crate::codec::Encoding;
use crate::device::{Device, Marker};
use crate::error::Result;
use crate::switch::Options;
use crate::system::parallel;
use crate::units::{Address, Bytes, Span};

impl Crew {
    pub fn to_restore(
        device: &Arc<Device>,
        store: Option<&Store>,
        records: &[&Record],
        options: &Options,
    ) -> Result<Self> {
        let len = records.iter().map(|record| record.chunk.len()).sum();
        let shape = store.map_or(Shape::SINGLE, |store| Shape::of(store, device, len));
        let stages = options.may_stage && records.iter().any(|record| is_packed(record));
        Self::hire(device, shape, if stages { shape.staging() } else { Bytes::ZERO })
    }

    /// Queues the restoring of `records`, and returns the bytes copied. `map_below` is called
    /// before the addresses below its argument are written to.
    pub fn restore(
        &mut self,
        store: &Store,
        records: &[&Record],
        map_below: &mut (impl FnMut(Address) -> Result<()> + Send),
    ) -> Result<Bytes> {
        // With no staging, the kernel reads packed bytes from the host's slot, across the link.
        let needs_slots = self.staging().is_none() && records.iter().any(|r| is_packed(r));
        let direct = store.direct().filter(|_| !needs_slots);
        let (mut rest, slot) = (records, self.slot_for(direct));
        let batches = std::iter::from_fn(|| {
            let batch = rest.split_off(..batch_len(rest, slot))?;
            Some(map_below(batch.last()?.chunk.end).map(|()| batch))
        });
        let device = self.device.clone();
        match direct {
            Some(ram) if !device.traits.is_host => self.fetch_ahead(ram, batches)?,
            _ => parallel::drain(self.members(), batches, |(lane, staging), batch| {
                if let Some(ram) = direct {
                    copy_in(lane, *staging, HostEnd::Store(ram), batch)?;
                    return unpack(lane, staging.unwrap_or_default(), batch);
                }
                // The batch before this one has to leave the slot.
                lane.queue.finish()?;
                let slot = lane.slot(&device)?;
                store.read(batch, slot)?;
                let slot = Address::of(slot.as_mut_ptr());
                copy_in(lane, *staging, HostEnd::Slot(slot), batch)?;
                unpack(lane, staging.unwrap_or(slot), batch)
            })?,
        }
        Ok(stored_bytes(records))
    }

    /// The host has nothing to do but queue the work, far ahead of the device.
    ///
    /// The first lane has all the copies, and the others unpack. Copies on several lanes would
    /// finish out of order, and the link idles whenever one lane has to hand it to the next.
    fn fetch_ahead<'a>(
        &mut self,
        ram: &Ram,
        batches: impl Iterator<Item = Result<&'a [&'a Record]>>,
    ) -> Result<()> {
        let mut slots: Vec<(_, Option<Marker>)> = self.members().map(|it| (it.1, None)).collect();
        let (link, mut others) = (&self.lanes[0], self.lanes[1..].iter().cycle());
        for (batch, turn) in batches.zip((0..slots.len()).cycle()) {
            let (batch, unpacker) = (batch?, others.next().unwrap_or(link));
            let (slot, emptied) = &mut slots[turn];
            emptied.iter().try_for_each(|emptied| link.queue.wait_for(emptied))?;
            copy_in(link, *slot, HostEnd::Store(ram), batch)?;
            unpacker.queue.wait_for(&link.queue.mark()?)?;
            unpack(unpacker, slot.unwrap_or_default(), batch)?;
            *emptied = Some(unpacker.queue.mark()?);
        }
        Ok(())
    }
}

fn is_packed(record: &Record) -> bool {
    matches!(record.encoding, Encoding::Packed { .. })
}

fn copy_in(
    lane: &Lane,
    staging: Option<Address>,
    host: HostEnd<'_>,
    batch: &[&Record],
) -> Result<()> {
    crossings(batch, staging, host).into_iter().try_for_each(|(to, from)| {
        // SAFETY: the chunks are mapped and paused; the slots are this lane's; the backup outlives
        // the crew.
        unsafe { lane.queue.submit(Work::Copy(Span::new(from, to.len()), to.start)) }
    })
}

/// `slot` is not read unless the batch has packed records.
fn unpack(lane: &Lane, slot: Address, batch: &[&Record]) -> Result<()> {
    match &*tasks(batch, slot) {
        [] => Ok(()),
        // SAFETY: as in `copy_in`.
        tasks => unsafe { lane.queue.submit(Work::Unpack(tasks)) },
    }
}
