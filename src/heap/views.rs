//! Views of the backups of a heap's blocks.
//!
//! A block that has been viewed once is backed up into a view at every later pause, because a caller
//! that reads weights this way does so at each step. It is the same view for as long as anyone holds it.

use std::sync::{Arc, Weak};

use super::{Checkout, Heap};
use crate::base::error::Result;
use crate::base::policy::BackupKind;
use crate::base::span_set::SpanSet;
use crate::base::units::{Address, PAGE, Span};
use crate::pages::PageState;
use crate::store::View;

impl Heap {
    /// The view that someone still holds of `block`, or else a new one.
    fn view_for(&self, block: Span) -> Result<Arc<View>> {
        let known = self.lock().notes.views.get(&block.start).and_then(|viewed| viewed.1.upgrade());
        let view = known.map_or_else(|| View::new(&self.device, block.len()), Ok)?;
        let mut state = self.lock();
        // Another thread may have freed the block meanwhile.
        if state.addresses.block_around(block.start) == Some(block) {
            state.notes.views.insert(block.start, (block, Arc::downgrade(&view)));
        }
        Ok(view)
    }
}

impl Checkout {
    /// The view of the block at `start`, if that is wholly paused or wholly resident, and if a backup
    /// in RAM has its contents. For a resident block they are those of the last pause.
    pub fn view(&mut self, start: Address) -> Result<Option<Arc<View>>> {
        self.forget_freed();
        self.detach_freed_views();
        let state = self.heap.lock();
        let is_uniform = |&block: &Span| {
            let absent = state.pages.select(block, PageState::is_in_backup);
            absent.covers(block) || !state.is_paused(block) && state.notes.saved.covers(block)
        };
        let block = state.addresses.block_around(start).filter(|span| span.start == start);
        let block =
            block.filter(is_uniform).filter(|_| self.heap.kind.policy.backup == BackupKind::Host);
        drop(state);
        let Some((block, backup)) = block.zip(self.backup.as_mut()) else { return Ok(None) };
        if backup.store().is_disk() || backup.reads(&[(block, start)]).is_none() {
            return Ok(None);
        }
        if backup.view_of(block).is_none() {
            backup.move_into(block, self.heap.view_for(block)?)?;
        }
        Ok(backup.view_of(block).cloned())
    }

    /// Gives the backup a view for each viewed block that is about to be saved, and lacks one.
    pub(super) fn attach_views(&mut self, wanted: &SpanSet) -> Result<()> {
        self.detach_freed_views();
        let Some(backup) = self.backup.as_mut().filter(|backup| !backup.store().is_disk()) else {
            return Ok(());
        };
        let state = self.heap.lock();
        let is_leaving = |&block: &Span| {
            wanted.intersects(block)
                && state.pages.select(block, PageState::is_in_backup).is_empty()
        };
        let blocks: Vec<_> =
            state.notes.views.values().map(|viewed| viewed.0).filter(is_leaving).collect();
        drop(state);
        for block in blocks {
            if backup.view_of(block).is_none() {
                let view = self.heap.view_for(block)?;
                // The pages of these records are all mapped, so nothing is lost.
                backup.remove(block.round_out(PAGE), |record| {
                    record.chunk.intersect(block).is_some()
                });
                backup.attach(block, view);
            }
        }
        Ok(())
    }

    /// A retained backup is not told of the blocks that are freed while they are resident.
    pub(super) fn detach_freed_views(&mut self) {
        let state = self.heap.lock();
        let is_live = |block: Span, view: &Arc<View>| {
            state
                .notes
                .views
                .get(&block.start)
                .is_some_and(|viewed| Weak::as_ptr(&viewed.1) == Arc::as_ptr(view))
        };
        if let Some(backup) = &mut self.backup {
            backup.detach(Span::ALL, |block, view| !is_live(block, view));
        }
    }
}
