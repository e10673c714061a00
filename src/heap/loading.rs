//! Blocks that begin their life paused, with a checkpoint as their backup.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::{Checkout, HeapContext};
use crate::alloc::Size;
use crate::base::error::{Error, Result};
use crate::base::units::{Address, Bytes, PAGE, Span};
use crate::checkpoint::{File, Tensor};
use crate::codec::CHUNK;
use crate::driver::Stream;
use crate::pages::PageState;
use crate::store::{Backup, Origin, OriginFile, Piece, Record};
use crate::transfer::Options;

impl Checkout {
    /// Places a block for each of `tensors`, of which none is empty. It takes no memory, and reads no data.
    pub fn place_from_checkpoint(
        &mut self,
        tensors: &[&(Arc<File>, Tensor)],
        stream: Stream,
        options: &Options,
    ) -> Result<Vec<Address>> {
        self.forget_freed();
        self.detach_freed_views();
        let heap = &self.heap;
        let backup = match &mut self.backup {
            Some(backup) => backup,
            none => none.insert(Backup::new(
                &heap.device,
                heap.kind.policy,
                &options.settings,
                &options.files,
            )?),
        };
        let size = |requested: Bytes| Size {
            len: requested.round_up(heap.device.traits.alignment),
            requested,
        };
        let sizes: Vec<_> = tensors.iter().map(|(_, tensor)| size(tensor.len)).collect();
        let len: Bytes = sizes.iter().map(|size| size.len).sum();

        let mut guard = heap.lock();
        let state = &mut *guard;
        if state.is_closed {
            return Err(Error::InvalidState("the tag has been removed".into()));
        }
        let context = HeapContext { heap, stream, may_wait: false, is_replacing: false };
        let pages = state.find_vacancy(len.round_up(PAGE), context)?;
        let (starts, live) = (state.addresses.place_all(stream, pages, &sizes), pages.head(len));
        state.pages.set_state(pages, PageState::Absent);
        state.paused.change(&state.addresses, |paused| _ = paused.insert(live));
        state.activity.allocations += sizes.len();
        drop(guard);

        let mut origins = BTreeMap::<_, Origin>::new();
        let mut files = BTreeMap::new();
        for (&start, (file, tensor)) in starts.iter().zip(tensors) {
            let new = || Arc::new(OriginFile::new(file, &heap.device));
            let from = files.entry(Arc::as_ptr(file)).or_insert_with(new);
            for part in Span::new(start, tensor.len).split_aligned(CHUNK) {
                let (chunk, offset) =
                    (part.start.round_down(CHUNK), tensor.offset + (part.start - start).0 as u64);
                let within = (part.start - chunk).0..(part.end - chunk).0;
                origins.entry(chunk).or_default().pieces.push(Piece {
                    from: from.clone(),
                    offset,
                    within,
                });
            }
        }
        // A retained backup may still have the records of pages that were trimmed from here.
        backup.remove(pages, |_| true);
        let record = |(start, origin)| {
            Record::from_checkpoint(Span::between(start, live.end).head(CHUNK), origin)
        };
        backup.add_from_checkpoint(origins.into_iter().map(record).map(Arc::new));
        Ok(starts)
    }
}
