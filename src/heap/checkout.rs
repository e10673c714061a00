//! The right to move a heap's pages, and what can be done with it apart from a switch.
//!
//! A checkout takes the backup out of the heap, so it copies with no lock held. Only the holder of a
//! checkout changes the state of a page. Blocks come and go meanwhile, in resident pages.

use std::sync::Arc;

use super::state::BackupSlot;
use super::{Heap, HeapState, Incoming, Locked};
use crate::base::error::{Error, Result};
use crate::base::span_set::SpanSet;
use crate::base::units::{Address, Bytes, PAGE, Span};
use crate::driver::{Device, Memory, NoCapture, Place, Stream};
use crate::pages::{Extent, PageState, Stitches};
use crate::store::{Backup, Holdings};
use crate::transfer::{Options, Readers, Transfer};

/// Dropping a checkout checks the heap in again.
pub(crate) struct Checkout {
    pub heap: Arc<Heap>,
    pub(super) backup: Option<Backup>,
    /// Freed addresses whose records can go, each with the run of dead addresses around it.
    dead: Vec<(Span, Span)>,
    /// The stitches to undo once the device has been waited for.
    stitches: Stitches,
}

impl Heap {
    /// Waits for any switch, trim or read of this heap.
    pub fn check_out(self: &Arc<Self>) -> Checkout {
        let mut state = self.lock();
        loop {
            match self.take_backup(&mut state) {
                Some(checkout) => return checkout,
                None => self.checked_in.wait(&mut state.guard),
            }
        }
    }

    pub(super) fn try_check_out(self: &Arc<Self>) -> Option<Checkout> {
        self.take_backup(&mut self.lock())
    }

    /// Drops a backup that no page depends on and that was retained only because there was room. It
    /// never waits, and returns the bytes that it has freed on disk or in RAM, whichever is asked for.
    pub fn give_up_backup(self: &Arc<Self>, is_on_disk: bool, options: &Options) -> Bytes {
        let is_optional = options.retains(self.kind.policy).is_none();
        let Some(mut checkout) = is_optional.then(|| self.try_check_out()).flatten() else {
            return Bytes::ZERO;
        };
        let is_spare = !checkout.is_backup_needed();
        let backup =
            checkout.backup.take_if(|backup| is_spare && backup.store().is_disk() == is_on_disk);
        backup.map_or(Bytes::ZERO, |backup| backup.held())
    }

    fn take_backup(self: &Arc<Self>, state: &mut Locked<'_>) -> Option<Checkout> {
        let holdings = state.backup.holdings();
        let BackupSlot::Here(backup) = &mut state.backup else { return None };
        let backup = backup.take();
        state.backup = BackupSlot::CheckedOut(holdings);
        let dead = state.recycle_freed();
        Some(Checkout { heap: self.clone(), backup, dead, stitches: Stitches::default() })
    }
}

impl BackupSlot {
    pub(super) fn holdings(&self) -> Holdings {
        match self {
            Self::Here(backup) => backup.as_ref().map(Backup::holdings).unwrap_or_default(),
            &Self::CheckedOut(holdings) => holdings,
        }
    }
}

impl Checkout {
    /// Withholds all free addresses and detaches the stitches. The caller then waits for the devices
    /// that this returns, and calls [`Self::end_drain`]. `then` runs under the same lock.
    pub(super) fn begin_drain<T>(
        &mut self,
        then: impl FnOnce(&mut HeapState) -> T,
    ) -> (Vec<Arc<Device>>, T) {
        let mut state = self.heap.lock();
        let users = state.users();
        for (stream, block) in state.stream_uses.take_deferred() {
            state.recycle(stream, block);
        }
        self.dead.extend(state.recycle_freed());
        self.stitches = std::mem::take(&mut state.stitches);
        state.addresses.withhold_idle();
        state.pages.expire_holds();
        (users, then(&mut state))
    }

    /// Leaves every extent mapped once, and makes the free parts of resident pages usable again.
    pub fn end_drain(&mut self) -> Result<()> {
        let state = &mut *self.heap.lock();
        for run in state.pages.select(Span::ALL, |state| state == PageState::Resident).iter() {
            state.addresses.release(run);
        }
        self.stitches.dissolve(&mut state.addresses)
    }

    /// Drops the records of freed blocks. This must come before any save, because new blocks may
    /// have taken their addresses.
    pub(super) fn forget_freed(&mut self) {
        for (freed, dead) in self.dead.drain(..) {
            self.backup.iter_mut().for_each(|backup| backup.forget(freed, dead));
        }
    }

    /// Gives back every extent that no block touches.
    pub fn trim(&mut self) -> Result<()> {
        if !self.heap.lock().has_spare_page() {
            return Ok(());
        }
        let (mut no_capture, users) = (NoCapture::default(), self.heap.lock().users());
        // This first wait is the long one, and the free addresses stay usable during it.
        no_capture.synchronize(users)?;
        let (users, ()) = self.begin_drain(|state| state.growth.restart(state.bytes_in_use()));
        no_capture.synchronize(users)?;
        self.release_dead_extents().and(self.end_drain())
    }

    /// Unmaps the extents that no block touches. Call this after the wait that follows
    /// [`Self::begin_drain`].
    pub(super) fn release_dead_extents(&self) -> Result<()> {
        let state = self.heap.lock();
        let own =
            state.pages.extents(Span::ALL).filter(|extent| !extent.is_shared()).map(Extent::span);
        let dead: Vec<_> = own.filter(|&span| state.addresses.withheld().covers(span)).collect();
        drop(state);
        dead.into_iter().try_for_each(|span| self.unmap(span).map(drop))
    }

    /// Unmaps the extent at `span`, and makes its pages absent. If that fails, nothing changes.
    pub(super) fn unmap(&self, span: Span) -> Result<Memory> {
        let extent = self.heap.lock().pages.remove(span.start);
        let mut extent = extent.ok_or_else(|| Error::Internal("an extent has vanished".into()))?;
        let unmapped = extent.mapping.unmap();
        let mut state = self.heap.lock();
        if let Err(error) = unmapped {
            state.pages.insert(extent);
            return Err(error);
        }
        state.pages.set_state(span, PageState::Absent);
        state.vacate(span);
        drop(state);
        Ok(extent.memory)
    }

    /// Makes [`HeapState::hole_for`] usable. The blocks that share its page stay paused.
    pub(super) fn reopen_hole(
        &mut self,
        stream: Stream,
        len: Bytes,
        options: &Options,
    ) -> Result<()> {
        let mut state = self.heap.lock();
        let Some(hole) = state.hole_for(stream, len) else { return Ok(()) };
        if self.heap.kind.stays_mapped() {
            // Kernels may be using the page, so it cannot move. But it is usable where it is.
            state.addresses.release(hole);
            return Ok(());
        }
        drop(state);
        self.load_pages(hole, options)
    }

    /// Restores the pages under `span`, with no staging. Their blocks stay paused.
    pub(super) fn load_pages(&mut self, span: Span, options: &Options) -> Result<()> {
        let options = Options { may_stage: false, ..options.clone() };
        Incoming::new(self, &[span.round_out(PAGE)].into_iter().collect(), &options).load()
    }

    pub(super) fn is_backup_needed(&self) -> bool {
        !self.heap.lock().pages.select(Span::ALL, PageState::is_in_backup).is_empty()
    }

    /// Frees the backup's RAM. The contents of absent pages go to disk, until the next resume.
    pub fn spill(&mut self, options: &Options) -> Result<()> {
        if let Some(backup) = self.backup.as_ref().filter(|backup| !backup.store().is_disk()) {
            let pages = self.heap.lock().pages.select(Span::ALL, PageState::is_in_backup);
            let copy = || backup.copy_to_disk(&pages, &options.settings, &options.files);
            self.backup = (!pages.is_empty()).then(copy).transpose()?;
        }
        Ok(())
    }

    /// Copies each span's contents, wherever they are, to its address on `target`.
    ///
    /// # Safety
    /// As for [`crate::Core::read`].
    pub unsafe fn read(
        &self,
        copies: &[(Span, Address)],
        target: &Arc<Device>,
        stream: Stream,
        readers: &Readers,
    ) -> Result<()> {
        let (mut in_memory, mut stored) = (Vec::new(), Vec::new());
        let state = self.heap.lock();
        let external = state.external_store().cloned();
        for &(span, to) in copies {
            let away: SpanSet = match external {
                Some(_) => [span].into_iter().collect(),
                None => state.pages.select(span, PageState::is_in_backup),
            };
            let with_destination = |part: Span| (part, to + (part.start - span.start));
            stored.extend(away.iter().map(with_destination));
            in_memory.extend(away.gaps(span).map(with_destination));
        }
        drop(state);
        in_memory.iter().try_for_each(|&(span, _)| self.heap.kind.backing().expose(self, span))?;
        let device = &self.heap.device;
        if !in_memory.is_empty() {
            NoCapture::default().synchronize([device.clone(), target.clone()])?;
            // SAFETY: the sources stay mapped during a checkout; the caller vouches for the rest.
            unsafe { Transfer::copy(device.engine_with(target), &in_memory) }?;
        }
        if stored.is_empty() {
            return Ok(());
        }
        let external = external.as_ref().map(|store| store.backup());
        let backup = external.as_deref().or(self.backup.as_ref());
        let found = backup.and_then(|backup| Some((backup.store(), backup.reads(&stored)?)));
        let lost = || Error::InvalidState("it has no backup, so the pause discarded it".into());
        let (store, reads) = found.ok_or_else(lost)?;
        // SAFETY: as the caller promises.
        unsafe { readers.read(store, &reads, target, stream) }
    }
}

impl HeapState {
    fn has_spare_page(&self) -> bool {
        let in_extents = self.pages.bytes_in(Place::Device) + self.pages.bytes_in(Place::Host);
        let held = in_extents + self.pages.bytes_that_are(PageState::Absent);
        in_extents > Bytes::ZERO && held >= self.addresses.total().len + PAGE
    }
}

impl Drop for Checkout {
    fn drop(&mut self) {
        self.heap.departing.end();
        // The backup is freed with the heap unlocked, and more blocks may be freed meanwhile.
        let mut state = loop {
            self.forget_freed();
            let mut state = self.heap.lock();
            state.defers_frees = false;
            self.dead = state.recycle_freed();
            let unused = self.backup.take_if(|backup| state.is_empty() || backup.is_empty());
            if unused.is_none() && self.dead.is_empty() {
                break state;
            }
            drop(state);
        };
        state.backup = BackupSlot::Here(self.backup.take());
        state.stitches.append(std::mem::take(&mut self.stitches));
        if state.is_empty() && state.pages.extent_count() == 0 && state.external.is_none() {
            // A heap that holds nothing gives its addresses back too.
            let (activity, is_closed) = (state.activity, state.is_closed);
            let mut fresh = HeapState::new(state.device.clone(), state.kind);
            (fresh.activity, fresh.is_closed) = (activity, is_closed);
            *state = fresh;
        }
        self.heap.checked_in.notify_all();
        if cfg!(debug_assertions) && !std::thread::panicking() {
            state.check();
        }
    }
}
