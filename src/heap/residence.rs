//! The steps by which a heap leaves its device and comes back.
//!
//! One rule holds between any two steps, so that any failure can be undone or retried: the contents
//! of a live page are in its extent if it has one that is not blank, and otherwise in the backup.
//!
//! To pause: [`Arena::close`], [`Arena::save`], [`Arena::vacate`]. To resume: [`Arena::restore`],
//! then [`Arena::open`], or [`Arena::retreat`] after a failure.

use parking_lot::Mutex;

use super::extents::{Extent, Plan};
use super::{Arena, State};
use crate::backend::PAGE;
use crate::backup::Backup;
use crate::codec::CHUNK;
use crate::device::Ledger;
use crate::error::{Error, Result};
use crate::policy::BackupKind;
use crate::settings::Settings;
use crate::span_set::SpanSet;
use crate::switch::{Early, Options, Queued, Supply};
use crate::transfer::{self, Crew};
use crate::units::{Address, Bytes, Span};

const EVERYTHING: Address = Span::ALL.end;

impl Arena {
    /// Whether a pause has anything left to do.
    pub fn can_leave(&self) -> bool {
        self.state == State::Resident || self.usage().resident > Bytes::ZERO
    }

    /// Stops serving blocks. The caller has waited for [`Self::users`], and has called
    /// [`Self::unstitch`].
    pub fn close(&mut self, options: &Options) {
        if self.state != State::Resident {
            return;
        }
        for (_, block) in self.loans.all_freed() {
            self.layout.abandon(block);
        }
        self.layout.unback_all();
        self.count(self.layout.blocks().len(), self.layout.total(), Ledger::remove);
        self.state = State::Paused;
        self.is_guarded = options.is_guarded;
        (self.peak, self.owed) = (self.layout.total().len, Bytes::ZERO);
        self.paused_pages = self.live_pages().iter().map(Span::len).sum();
    }

    pub fn saves_anything(&self) -> bool {
        !self.discards() || !self.kept.is_empty()
    }

    /// Brings the backup up to date, and returns the bytes copied.
    pub fn save(&mut self, options: &Options, early: Early<'_>) -> Result<Bytes> {
        if self.is_mapped() {
            return self.migrate_out();
        }
        let wanted = self.worth_saving();
        if wanted.is_empty() {
            self.backup = None;
            return Ok(Bytes::ZERO);
        }
        let policy = options.apply_to(self.kind.policy);
        let backup = match &mut self.backup {
            Some(backup) => backup,
            none => none.insert(Backup::new(&self.device, policy, &options.settings)?),
        };
        let chunks = wanted.iter().flat_map(|span| span.split_aligned(CHUNK));
        let chunks = chunks.filter(|chunk| self.extents.holds(chunk.start));
        let chunks: Vec<_> = chunks.filter(|chunk| !self.extents.is_shared(chunk.start)).collect();
        backup.retain_only(|chunk| self.extents.holds(chunk.start) || !self.layout.is_free(chunk));
        let is_elsewhere = |chunk: Span| !self.extents.holds(chunk.start);
        let save = transfer::Save::prepare(&self.device, backup, &chunks, is_elsewhere, options)?;

        let goes_early = match early {
            Early::Keep => false,
            Early::Give(_) => true,
            Early::Release => save.has_all_it_needs(),
        };
        if !goes_early || policy.backup == BackupKind::None {
            return save.run(|_| ());
        }
        let extents = Mutex::new(&mut self.extents);
        save.run(|saved_below| {
            let is_saved = |extent: &Extent| extent.span().end <= saved_below;
            let below = Span::between(Address(0), saved_below);
            // What fails to unmap is left for `vacate`, which reports it.
            let _ = extents.lock().remove(below, is_saved, |extent| {
                if let Early::Give(supply) = early {
                    supply.give(extent.memory);
                }
            });
        })
    }

    /// Gives all device memory that is not shared to `supply`, once the heap is saved.
    pub fn vacate(&mut self, supply: &Supply) -> Result<()> {
        self.extents.edit(|extents| {
            for extent in extents {
                extent.has_stayed = extent.is_shared();
            }
        });
        if self.is_mapped() {
            self.drop_twins(|memory| supply.give(memory));
        } else {
            self.extents.remove(Span::ALL, |_| true, |extent| supply.give(extent.memory))?;
        }
        self.retire_if_bare();
        Ok(())
    }

    /// The device memory that a resume must find.
    pub fn shortfall(&self) -> Bytes {
        if self.is_mapped() { self.bytes_away() } else { self.plan().len() }
    }

    /// Takes that memory now, rather than as [`Self::restore`] comes to need it.
    pub fn provide(&mut self, supply: &Supply) -> Result<()> {
        if self.is_mapped() {
            return self.provide_twins(supply);
        }
        let take = supply.source(&self.device, self.kind.class);
        self.plan().carry_out(EVERYTHING, &mut self.extents, take)
    }

    /// Puts the contents back, and returns the bytes copied. `queued` may be told, ahead of the
    /// end, of markers behind which they are all in place.
    pub fn restore(
        &mut self,
        options: &Options,
        supply: &Supply,
        queued: Option<Queued<'_>>,
    ) -> Result<Bytes> {
        if self.is_mapped() {
            return self.migrate_in(supply);
        }
        let poisoned = if self.is_guarded || options.is_guarded { self.lost() } else { Vec::new() };
        let mut plan = self.plan();
        let records = self.backup.iter().flat_map(Backup::records);
        let records: Vec<_> = records
            .filter(|record| !self.extents.holds(record.chunk.start))
            .filter(|record| !self.layout.is_free(record.chunk))
            .collect();
        let take = supply.source(&self.device, self.kind.class);
        let mut map_below = |end| plan.carry_out(end, &mut self.extents, &take);
        if records.is_empty() && poisoned.is_empty() {
            return map_below(EVERYTHING).map(|()| Bytes::ZERO);
        }

        let store = self.backup.as_ref().map(Backup::store);
        let mut crew = Crew::to_restore(&self.device, store, &records, options)?;
        let restore = |store| crew.restore(store, &records, &mut map_below);
        let copied = store.map_or(Ok(Bytes::ZERO), restore)?;
        map_below(EVERYTHING)?;
        crew.fill(&poisoned, 0xFF)?;
        let Some(queued) = queued else { return crew.dismiss().map(|()| copied) };
        // Streams may use the memory from here on, so there is no going back.
        queued(crew.markers()?);
        if let Err(error) = crew.dismiss() {
            tracing::warn!("a background resume ended badly: {error}");
        }
        Ok(copied)
    }

    /// Serves blocks again, once the heap is restored.
    pub fn open(&mut self, options: &Options) {
        self.drop_twins(drop);
        self.extents.edit(|extents| {
            for extent in extents {
                (extent.is_blank, extent.has_stayed) = (false, false);
                self.layout.back(None, extent.span());
            }
        });
        let retains = options.apply_to(self.kind.policy).retain;
        self.backup.take_if(|backup| !(retains && backup.is_retained));
        self.count(self.layout.blocks().len(), self.layout.total(), Ledger::add);
        self.state = State::Resident;
    }

    /// Gives back what a failed resume took.
    pub fn retreat(&mut self) -> Result<()> {
        if self.is_mapped() {
            return self.migrate_out().map(|_| self.drop_twins(drop));
        }
        self.extents.remove(Span::ALL, |extent| extent.is_blank, drop)
    }

    /// Has the next pause back `span` up whatever the policy.
    pub fn keep(&mut self, span: Span) -> Result<()> {
        let span = span.round_out(self.device.traits.alignment);
        if !self.discards() || self.kept.covers(span) {
            return Ok(());
        }
        if self.state != State::Resident {
            return Err(Error::InvalidState("it is paused, and was discarded already".into()));
        }
        self.kept.insert(span);
        Ok(())
    }

    /// Frees the backup's RAM. Paused contents go to disk, until the next resume.
    pub fn spill(&mut self, settings: &Settings) -> Result<()> {
        let Some(backup) = self.backup.as_ref().filter(|backup| !backup.store().is_disk()) else {
            return Ok(());
        };
        let spilled = (self.state == State::Paused).then(|| backup.copy_to_disk(settings));
        let spilled = spilled.transpose()?;
        // Unpinning waits for the device, which a capture would not survive.
        self.device.synchronize()?;
        self.backup = spilled;
        Ok(())
    }

    pub(super) fn discards(&self) -> bool {
        self.kind.policy.backup == BackupKind::None
    }

    pub(super) fn is_mapped(&self) -> bool {
        self.kind.policy.backup == BackupKind::Mapped
    }

    fn worth_saving(&self) -> SpanSet {
        match self.kind.policy.backup {
            BackupKind::None => self.layout.live().flat_map(|run| self.kept.within(run)).collect(),
            _ => self.layout.live().collect(),
        }
    }

    /// The live addresses whose contents were discarded.
    fn lost(&self) -> Vec<Span> {
        let saved = self.worth_saving();
        let unsaved = self.layout.live().flat_map(|run| saved.gaps(run));
        let pages = unsaved.flat_map(|span| span.split_aligned(PAGE));
        let lost: SpanSet = pages.filter(|page| !self.extents.holds(page.start)).collect();
        lost.iter().collect()
    }

    fn live_pages(&self) -> SpanSet {
        self.layout.live().map(|run| run.round_out(PAGE)).collect()
    }

    fn plan(&self) -> Plan {
        let mut pages = self.live_pages();
        for extent in self.extents.within(Span::ALL) {
            pages.remove(extent.span());
        }
        let pages: Vec<_> = pages.iter().collect();
        let blocks = self.layout.blocks().map(|(start, size)| Span::new(start, size.len));
        Plan::new(&pages, blocks, self.device.traits.largest_extent)
    }
}
