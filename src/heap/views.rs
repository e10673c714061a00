//! Views of the backups of a heap's blocks.
//!
//! A block that has been viewed once is backed up into a view at every later pause, because a caller
//! that reads weights this way does so at each step. It is the same view for as long as anyone holds it.

use std::sync::{Arc, Weak};

use super::Checkout;
use crate::base::error::Result;
use crate::base::policy::BackupKind;
use crate::base::span_set::SpanSet;
use crate::base::units::{Address, PAGE, Span};
use crate::pages::PageState;
use crate::store::View;

impl Checkout {
    /// The view of the block at `start`, if that is wholly paused or wholly resident, and if a backup
    /// in RAM has its contents. For a resident block they are those of the last pause.
    pub fn view(&mut self, start: Address) -> Result<Option<Arc<View>>> {
        self.forget_freed();
        self.detach_freed_views();
        let state = self.heap.lock();
        let is_uniform = |&block: &Span| {
            let absent = state.pages.select(block, PageState::is_in_backup);
            absent.covers(block) || !state.is_paused(block)
        };
        let block = state.addresses.block_around(start).filter(|it| it.start == start);
        let block =
            block.filter(is_uniform).filter(|_| self.heap.kind.policy.backup == BackupKind::Host);
        drop(state);
        let Some((block, backup)) = block.zip(self.backup.as_mut()) else { return Ok(None) };
        if backup.store().is_disk() || backup.reads(&[(block, start)]).is_none() {
            return Ok(None);
        }
        if backup.view_of(block).is_none() {
            let view = View::new(&self.heap.device, block.len())?;
            backup.move_into(block, view.clone())?;
            self.heap.lock().views.insert(start, (block, Arc::downgrade(&view)));
        }
        Ok(backup.view_of(block).cloned())
    }

    /// Gives the backup a view for each viewed block that lies wholly in `wanted`, and lacks one.
    pub(super) fn attach_views(&mut self, wanted: &SpanSet) -> Result<()> {
        self.detach_freed_views();
        let Some(backup) = self.backup.as_mut().filter(|it| !it.store().is_disk()) else {
            return Ok(());
        };
        let viewed: Vec<_> = self.heap.lock().views.values().cloned().collect();
        for (block, known) in viewed {
            if wanted.covers(block) && backup.view_of(block).is_none() {
                let view = known
                    .upgrade()
                    .map_or_else(|| View::new(&self.heap.device, block.len()), Ok)?;
                if let Some(entry) = self.heap.lock().views.get_mut(&block.start) {
                    entry.1 = Arc::downgrade(&view);
                }
                // The pages of these records are about to be saved.
                backup.remove(block.round_out(PAGE), |it| it.chunk.intersect(block).is_some());
                backup.attach(block, view);
            }
        }
        Ok(())
    }

    /// A retained backup is not told of the blocks that are freed while they are resident.
    fn detach_freed_views(&mut self) {
        let state = self.heap.lock();
        let is_live = |block: Span, view: &Arc<View>| {
            state.views.get(&block.start).is_some_and(|it| Weak::as_ptr(&it.1) == Arc::as_ptr(view))
        };
        if let Some(backup) = &mut self.backup {
            backup.detach(Span::ALL, |block, view| !is_live(block, view));
        }
    }
}
