//! Reading the data of files, plain or packed.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;

use super::File;
use super::direct::DirectReader;
use super::file::Data;
use super::packed::BLOCK;
use crate::base::error::Result;

/// Sixteen threads can each be at both ends of a run of blocks.
const MOST_BLOCKS: usize = 32;

/// The blocks of this many bytes are read together.
const RUN: usize = 2 * BLOCK;

/// One thread's means of reading.
#[derive(Default)]
pub struct Reader {
    direct: Option<DirectReader>,
    stored: Vec<u32>,
    /// The blocks that have been unpacked and only partly read, newest first.
    blocks: Arc<Mutex<VecDeque<Block>>>,
}

struct Block {
    file: Arc<File>,
    number: usize,
    unread: usize,
    /// It is empty until the first of its readers has unpacked it.
    plain: Arc<Mutex<Vec<u32>>>,
}

impl Reader {
    /// Readers for the threads of one load. They read past the page cache what it lacks, and a packed
    /// block of which several want a part is read only once.
    pub fn team() -> impl Iterator<Item = Self> {
        let (first, blocks) = (DirectReader::default(), Arc::default());
        std::iter::repeat_with(move || Self {
            direct: Some(first.companion()),
            stored: Vec::new(),
            blocks: Arc::clone(&blocks),
        })
    }

    /// Fills `bytes` from this offset among the data of `file`.
    pub fn read(&mut self, file: &Arc<File>, offset: u64, bytes: &mut [u8]) -> Result<()> {
        let Self { direct, stored, blocks } = self;
        let mut read = |offset, bytes: &mut [u8]| match direct {
            Some(direct) => direct.read(file, offset, bytes),
            None => file.read_stored(offset, bytes),
        };
        let table = match &file.data {
            Data::Plain(start) => return read(start + offset, bytes),
            Data::Packed(table) => table,
        };
        for (bytes, start) in bytes.chunks_mut(RUN).zip((offset as usize..).step_by(RUN)) {
            let (first, end) = (start / BLOCK, start + bytes.len());
            let part = |number: usize| start.max(number * BLOCK)..end.min((number + 1) * BLOCK);
            let share = |number| share_block(&mut blocks.lock(), file, number, part(number).len());
            let shared: Vec<_> = (first..end.div_ceil(BLOCK)).map(share).collect();
            let mut plain: Vec<_> = shared.iter().map(|block| block.lock()).collect();
            let known = plain.iter().take_while(|block| !block.is_empty()).count();
            let count = plain.iter().rposition(|block| block.is_empty()).map_or(0, |last| last + 1);
            if known < count {
                let unpacked =
                    table.unpack(file, first + known..first + count, &mut read, stored)?;
                plain[known..].iter_mut().zip(unpacked).for_each(|(block, words)| **block = words);
            }
            for (block, part) in plain.iter().zip((first..).map(part)) {
                let block = &bytemuck::cast_slice(block)[part.start % BLOCK..][..part.len()];
                bytes[part.start - start..][..part.len()].copy_from_slice(block);
            }
        }
        Ok(())
    }
}

/// The contents of a block, of which the caller is about to read `len` bytes.
fn share_block(
    blocks: &mut VecDeque<Block>,
    file: &Arc<File>,
    number: usize,
    len: usize,
) -> Arc<Mutex<Vec<u32>>> {
    let is_it = |block: &Block| Arc::ptr_eq(&block.file, file) && block.number == number;
    let known = blocks.iter().position(is_it).and_then(|index| blocks.remove(index));
    let new = || Block { file: file.clone(), number, unread: BLOCK, plain: Arc::default() };
    let mut block = known.unwrap_or_else(new);
    let plain = block.plain.clone();
    block.unread = block.unread.saturating_sub(len);
    if block.unread > 0 {
        blocks.push_front(block);
        blocks.truncate(MOST_BLOCKS);
    }
    plain
}
