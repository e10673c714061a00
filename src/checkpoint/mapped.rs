//! Recognising memory that another loader has mapped from a safetensors file and has not changed.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::packed::BLOCK;
use super::{File, Files, Reader};
use crate::base::system::mappings::{is_unwritten, private_mappings};
use crate::base::system::parallel;
use crate::base::units::Span;

/// A file, and an offset among its data.
pub(crate) type Location = (Arc<File>, u64);

/// Where a file has the bytes of each of `sources`, if one has.
pub(crate) fn find_mapped(sources: &[&[u8]], shared: &Files) -> Vec<Option<Location>> {
    let mappings = private_mappings();
    let mut files = BTreeMap::new();
    let mut locate = |source: &&[u8]| {
        let span = Span::of(*source).non_empty()?;
        let mapping =
            mappings.get(mappings.partition_point(|mapping| mapping.span.end < span.end))?;
        let offset = mapping.offset + span.start.0.checked_sub(mapping.span.start.0)? as u64;
        let open = || File::open(&mapping.path, shared).ok().map(|(file, _)| file);
        let file = files.entry(&mapping.path).or_insert_with(open).clone()?;
        let offset = file.offset_in_data(offset, span.len())?;
        Some((mapping, (file, offset)))
    };
    let mut found: Vec<_> = sources.iter().map(&mut locate).collect();

    // If a mapping still has its path, the file that was opened by that path is the mapped one.
    let later: BTreeMap<_, _> =
        private_mappings().into_iter().map(|mapping| (mapping.span.start, mapping)).collect();
    let checked = parallel::for_each(
        parallel::width(),
        sources.iter().zip(&mut found),
        |(&source, candidate)| {
            candidate.take_if(|(mapping, location)| {
                let is_same_file = later.get(&mapping.span.start) == Some(mapping);
                !(is_same_file && is_unwritten(Span::of(source)) || has_bytes(location, source))
            });
            Ok(())
        },
    );
    found.into_iter().map(|candidate| Some(candidate.filter(|_| checked.is_ok())?.1)).collect()
}

/// A page is written as a whole, so this decides for the neighbours of a tensor that has changed. It
/// decides for all tensors under a kernel that keeps `pagemap` to itself, as gVisor does.
fn has_bytes((file, offset): &Location, bytes: &[u8]) -> bool {
    let (mut reader, mut buffer) = (Reader::default(), vec![0; bytes.len().min(BLOCK)]);
    bytes.chunks(BLOCK).zip((*offset..).step_by(BLOCK)).all(|(block, offset)| {
        let stored = &mut buffer[..block.len()];
        reader.read(file, offset, stored).is_ok() && stored == block
    })
}
