//! The packed format, which `docs/reference/formats.md` specifies.
//!
//! A packed file is a safetensors file whose three tensors hold another safetensors file: that file's
//! header as it is, its data in packed blocks, and a table of the blocks.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::header::{Header, LONGEST};
use super::{Dtype, File, Tensor};
use crate::base::error::{Error, Result};
use crate::base::units::Bytes;
use crate::codec::{self, Code};

/// The data is packed in blocks of this many bytes.
pub(super) const BLOCK: usize = 1 << 20;

/// The container's own header is padded to this length, so that it can be written last.
pub(super) const CONTAINER_HEADER: usize = 504;

/// The last block is padded with zeros to a multiple of this.
const UNIT: usize = 128;

const VERSION: &str = "tms.packed";
/// Version 2 adds [`Code::HUFFMAN`].
const VERSIONS: [&str; 2] = ["1", "2"];
const CHECKSUM: &str = "tms.header_xxh3";
const PARTS: [&str; 3] = ["header", "blocks", "table"];

/// One block's row of the table.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Row {
    /// Where the block's stored bytes end, among the blocks.
    pub end: u64,
    code: Code,
    checksum: u64,
}

fn checksum(code: Code, stored: &[u8]) -> u64 {
    xxh3_64_with_seed(stored, bytemuck::cast(code))
}

/// The stored bytes of a block, and its row but for [`Row::end`].
pub(super) fn pack(block: &[u8]) -> (Row, Vec<u32>) {
    let len = Bytes(block.len().next_multiple_of(UNIT));
    let mut plain = vec![0; len.0 / 4];
    bytemuck::cast_slice_mut(&mut plain)[..block.len()].copy_from_slice(block);
    let code = Code::choose(&plain);
    let (code, stored) = match code.packed_len(len, code.variable_len(&plain)) {
        Some(packed_len) if packed_len < len => {
            let mut packed = vec![0; packed_len.0 / 4];
            codec::pack(code, &plain, &mut packed);
            (code, packed)
        }
        _ => (Code::NONE, plain),
    };
    (Row { end: 0, code, checksum: checksum(code, bytemuck::cast_slice(&stored)) }, stored)
}

/// The container's header, for a file with the header `json` and these blocks.
pub(super) fn container_header(json: &[u8], rows: &[Row]) -> Result<Vec<u8>> {
    let lens = [json.len(), rows.last().map_or(0, |row| row.end as usize), size_of_val(rows)];
    let tensor = |offset: &mut u64, (name, len): (&str, usize)| {
        let offset = std::mem::replace(offset, *offset + len as u64);
        Some(Tensor {
            name: name.into(),
            dtype: Dtype::U8,
            shape: vec![len],
            offset,
            len: Bytes(len),
        })
    };
    let tensors: Vec<_> = PARTS.into_iter().zip(lens).scan(0, tensor).collect();
    // A file has the lowest version that it can, so that older releases read it too.
    let version = VERSIONS[usize::from(rows.iter().any(|row| row.code == Code::HUFFMAN))];
    let notes = [(VERSION, version), (CHECKSUM, &format!("{:016x}", xxh3_64(json)))]
        .map(|note| (note.0.into(), note.1.into()));
    let mut header = Header::write(&tensors, notes.into())?;
    header.resize(CONTAINER_HEADER, b' ');
    Ok(header)
}

/// Either note is enough, so that damage to the other does not make the container pass for weights.
pub(super) fn is_container(header: &Header) -> bool {
    header.notes.contains_key(VERSION) || header.notes.contains_key(CHECKSUM)
}

pub(super) struct Table {
    rows: Vec<Row>,
    /// Where the blocks begin in the container.
    start: u64,
    /// The length of the unpacked data.
    len: u64,
}

impl Table {
    /// The table of the container `file`, and the header of the file inside.
    pub fn read(file: &File, container: &Header) -> Result<(Self, Header)> {
        let bad = |problem: &str| Error::bad_checkpoint(file.path(), problem);
        let damaged =
            || bad("is damaged: its header or its table does not match its checksum or its size");
        if let version = container.notes.get(VERSION).ok_or_else(damaged)?
            && !VERSIONS.contains(&version.as_str())
        {
            return Err(bad(&format!(
                "is packed in version {version:?} of the format; upgrade tms"
            )));
        }
        let find = |name: &str| {
            container.tensors.iter().find(|tensor| tensor.name == name).ok_or_else(damaged)
        };
        let (header, blocks, table) = (find(PARTS[0])?, find(PARTS[1])?, find(PARTS[2])?);

        let mut json = vec![0; header.len.0.min(LONGEST as usize)];
        file.read_stored(container.data_start() + header.offset, &mut json)?;
        if container.notes.get(CHECKSUM) != Some(&format!("{:016x}", xxh3_64(&json))) {
            return Err(damaged());
        }
        let header = Header::parse(json, file.path())?;
        let (start, len) = (container.data_start() + blocks.offset, header.data_len());
        let count = (len as usize).div_ceil(BLOCK);
        if table.len.0 != count * size_of::<Row>() {
            return Err(damaged());
        }
        let mut rows = vec![Row::zeroed(); count];
        file.read_stored(
            container.data_start() + table.offset,
            bytemuck::cast_slice_mut(&mut rows),
        )?;
        let table = Self { rows, start, len };
        let is_whole = table.rows.last().map_or(0, |row| row.end) == blocks.len.0 as u64;
        if !is_whole || !(0..count).all(|block| table.is_plausible(block)) {
            return Err(damaged());
        }
        Ok((table, header))
    }

    /// Has `read` bring `blocks` into `stored` at once, checks them, and unpacks them.
    pub fn unpack(
        &self,
        file: &File,
        blocks: Range<usize>,
        read: impl FnOnce(u64, &mut [u8]) -> Result<()>,
        stored: &mut Vec<u32>,
    ) -> Result<Vec<Vec<u32>>> {
        let start = self.start_of(blocks.start);
        stored.resize((self.start_of(blocks.end) - start) as usize / 4, 0);
        read(self.start + start, bytemuck::cast_slice_mut(stored))?;
        let unpack = |block| {
            let [from, to] =
                [block, block + 1].map(|edge| (self.start_of(edge) - start) as usize / 4);
            let (stored, Row { code, checksum: expected, .. }) =
                (&stored[from..to], self.rows[block]);
            if checksum(code, bytemuck::cast_slice(stored)) != expected {
                let problem = format!("is damaged: block {block} does not match its checksum");
                return Err(if file.is_unchanged() {
                    Error::bad_checkpoint(file.path(), problem)
                } else {
                    file.changed()
                });
            } else if code == Code::NONE {
                return Ok(stored.to_vec());
            }
            let mut plain = vec![0; self.plain_len(block) / 4];
            codec::unpack(code, stored, &mut plain);
            Ok(plain)
        };
        blocks.map(unpack).collect()
    }

    /// Where a block's stored bytes begin, among the blocks.
    fn start_of(&self, block: usize) -> u64 {
        block.checked_sub(1).map_or(0, |before| self.rows[before].end)
    }

    fn plain_len(&self, block: usize) -> usize {
        (self.len as usize - block * BLOCK).min(BLOCK).next_multiple_of(UNIT)
    }

    /// Whether a block's row makes sense.
    fn is_plausible(&self, block: usize) -> bool {
        let (Row { end, code, .. }, most) = (self.rows[block], self.plain_len(block));
        let least =
            if code == Code::NONE { Some(Bytes(most)) } else { code.packed_len(Bytes(most), 0) };
        let lens = least.zip(end.checked_sub(self.start_of(block)).map(|len| len as usize));
        lens.is_some_and(|(least, len)| (least.0..=most).contains(&len) && len.is_multiple_of(UNIT))
    }
}
