//! Blocks that begin their life paused, with a checkpoint as their backup.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::{Checkout, HeapContext};
use crate::alloc::Size;
use crate::base::error::{Error, Result};
use crate::base::system::pages::Pages;
use crate::base::system::parallel;
use crate::base::units::{Address, Bytes, PAGE, Span};
use crate::checkpoint::{File, Reader, Tensor};
use crate::codec::CHUNK;
use crate::driver::Stream;
use crate::pages::PageState;
use crate::store::{Backup, Origin, OriginFile, Piece, Record};
use crate::transfer::Options;

impl Checkout {
    /// Places a block for each of `tensors`, of which none is empty. It takes no memory, and reads no
    /// data unless a file is open for writing.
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
                options.place(heap.kind.policy, &heap.device, Bytes::ZERO, &mut Bytes::default()),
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
        let records: Vec<_> = origins.into_iter().map(record).map(Arc::new).collect();
        if files.values().any(|it| it.file.has_writer()) {
            // A chunk that cannot be read now gets no fingerprint, and its resume reports the file.
            let _ = fingerprint(&records);
        }
        backup.add_from_checkpoint(records);
        Ok(starts)
    }
}

/// A writer may change its file at any time and leave no trace, so only fingerprints can vouch for it.
fn fingerprint(records: &[Arc<Record>]) -> Result<()> {
    let workers = (0..parallel::width()).map(|_| Ok((Reader::default(), Pages::new(CHUNK)?)));
    let workers = workers.collect::<Result<Vec<_>>>()?;
    parallel::drain(workers, records.iter().map(Ok), |(reader, buffer), record| {
        let chunk = &mut buffer.as_mut_slice()[..record.chunk.len().0];
        record.origin.iter().try_for_each(|origin| origin.fingerprint(reader, chunk))
    })
}
