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
        let member =
            |blocks| Self { direct: Some(DirectReader::default()), stored: Vec::new(), blocks };
        std::iter::repeat(Arc::default()).map(member)
    }

    /// Fills `bytes` from this offset among the data of `file`.
    pub fn read(&mut self, file: &Arc<File>, mut offset: u64, mut bytes: &mut [u8]) -> Result<()> {
        let Self { direct, stored, blocks } = self;
        let mut read = |offset, bytes: &mut [u8]| match direct {
            Some(direct) => direct.read(file, offset, bytes),
            None => file.read_stored(offset, bytes),
        };
        let table = match &file.data {
            Data::Plain(start) => return read(start + offset, bytes),
            Data::Packed(table) => table,
        };
        while !bytes.is_empty() {
            let (number, within) = (offset as usize / BLOCK, offset as usize % BLOCK);
            let part;
            (part, bytes) = bytes.split_at_mut(bytes.len().min(BLOCK - within));
            let block = share_block(&mut blocks.lock(), file, number, part.len());
            let mut plain = block.lock();
            if plain.is_empty() {
                *plain = table.unpack(file, number, &mut read, stored)?;
            }
            part.copy_from_slice(&bytemuck::cast_slice(&plain)[within..][..part.len()]);
            offset += part.len() as u64;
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
