//! The usual backing: a backup with a record for each chunk. A policy that discards has records only for
//! the addresses that are kept.

use parking_lot::Mutex;

use super::Backing;
use crate::base::error::{Result, contain_panic};
use crate::base::policy::BackupKind;
use crate::base::span_set::SpanSet;
use crate::base::units::{Bytes, Span};
use crate::heap::outgoing::evict_below;
use crate::heap::{EarlyRelease, Outgoing};
use crate::pages::{PageState, Supply};
use crate::store::Backup;
use crate::transfer::{Needs, Options, Save, Saved, Transfers};

pub(super) struct Stored;

impl Backing for Stored {
    fn has_records(&self) -> bool {
        true
    }

    fn prepare(
        &self,
        outgoing: &mut Outgoing<'_>,
        options: &Options,
        planned: &mut Bytes,
    ) -> Result<Option<Needs>> {
        outgoing.checkout.end_drain()?;
        let heap = outgoing.checkout.heap.clone();
        let state = heap.lock();
        let saving = state.pages.select(Span::ALL, |state| state == PageState::Saving);
        let mut wanted: SpanSet = if heap.kind.discards() {
            outgoing.live.iter().flat_map(|run| state.notes.kept.within(run)).collect()
        } else {
            outgoing.live.iter().collect()
        };
        if !options.discarded.is_empty() {
            for (start, size) in state.addresses.blocks() {
                if options.discarded.run_at(start).is_some() {
                    outgoing.discards |= !wanted.remove(Span::new(start, size.len)).is_empty();
                }
            }
        }
        let vacant = state.addresses.vacant().clone();
        drop(state);

        if !outgoing.checkout.is_backup_needed() {
            // A backup that was made to be used once has no fingerprints, and is not pinned.
            outgoing.checkout.backup.take_if(|backup| !backup.is_retained);
        }
        if options.must_spill && heap.kind.policy.backup == BackupKind::Auto {
            outgoing.checkout.spill(options)?;
        }
        if let Some(backup) = &mut outgoing.checkout.backup {
            // A retained backup still has the records of pages that have been trimmed since.
            let unwanted = if wanted.is_empty() { saving.iter().collect() } else { Vec::new() };
            vacant.iter().chain(unwanted).for_each(|run| drop(backup.remove(run, |_| true)));
            backup.distrust_changed_files(&saving);
            // A chunk matches its checkpoint only as a whole, with the bytes of its freed blocks.
            let loaded = saving.iter().flat_map(|run| backup.records_in(run));
            let loaded =
                loaded.filter(|record| record.origin.is_some() && wanted.intersects(record.chunk));
            wanted.extend(loaded.map(|record| record.chunk).collect::<Vec<_>>());
        }
        if wanted.is_empty() {
            return Ok(None);
        }
        if outgoing.checkout.backup.is_none() {
            let placement = options.place(heap.kind.policy, &heap.device, wanted.len(), planned);
            outgoing.checkout.backup =
                Some(Backup::new(&heap.device, placement, &options.settings, &options.files)?);
        }
        outgoing.checkout.attach_views(&wanted)?;
        let Some(backup) = &outgoing.checkout.backup else { return Ok(None) };
        let chunks = wanted.iter().flat_map(|run| backup.chunks_of(run)).collect();
        Ok(Some(
            outgoing.save.insert(Save::new(&heap.device, backup, saving, chunks, options)?).needs,
        ))
    }

    fn save(
        &self,
        outgoing: &mut Outgoing<'_>,
        transfers: &mut Transfers,
        early: EarlyRelease,
        supply: &Supply,
    ) -> Result<Bytes> {
        let Some(save) = &outgoing.save else { return Ok(Bytes::ZERO) };
        let transfer = transfers.on(&outgoing.checkout.heap.device)?;
        let Some(mut backup) = outgoing.checkout.backup.take() else { return Ok(Bytes::ZERO) };
        // An extent with discarded contents could not be brought back after a failure.
        let early = if outgoing.discards { EarlyRelease::Never } else { early };
        let (checkout, extents) = (&*outgoing.checkout, Mutex::new(&mut outgoing.extents));
        let on_saved = |Saved { backup, below, has_all_buffers }: Saved<'_>| match early {
            // An extent that fails to unmap is left for `evict`, which reports it.
            EarlyRelease::ToSupply => {
                checkout.heap.departing.advance(backup, below);
                _ = evict_below(checkout, &mut extents.lock(), below, Some(supply));
            }
            EarlyRelease::ToDriver if has_all_buffers => {
                _ = evict_below(checkout, &mut extents.lock(), below, None);
            }
            _ => {}
        };
        // SAFETY: only `on_saved` unmaps extents, and the plan ends the transfer before it goes on.
        let copied = contain_panic(|| unsafe { save.run(transfer, &mut backup, &on_saved) });
        outgoing.checkout.backup = Some(backup);
        let (copied, state) = (copied?, &mut *outgoing.checkout.heap.lock());
        state
            .notes
            .saved
            .extend(outgoing.live.iter().flat_map(|run| state.paused.spans().within(run)));
        Ok(copied)
    }
}
