//! The header of a safetensors file, and what to say of a file that has none.

use std::collections::HashMap;
use std::fs;
use std::os::unix::fs::FileExt;
use std::path::Path;

use safetensors::tensor::{Metadata, TensorInfo};

use super::Dtype;
use crate::base::error::{Error, Result};
use crate::base::units::Bytes;

/// The format's own limit.
pub(super) const LONGEST: u64 = 100_000_000;

/// The header's length comes first, as a little-endian `u64`.
pub(super) const PREFIX: u64 = 8;

/// How other files begin, and what they are.
const IMPOSTORS: [(&[u8], &str); 4] = [
    (b"version https://git-lfs", "is a Git LFS pointer, not the weights. Run `git lfs pull`"),
    (b"GGUF", "is a GGUF file, and only safetensors can be loaded"),
    (b"PK\x03\x04", PICKLE),
    (b"<", "is a web page, not the weights. Download the raw file"),
];

pub(super) const PICKLE: &str = "is a pickle, as torch.save writes, and only safetensors can be \
                                 loaded. Read it with torch.load, and write it with tms.save";

/// One tensor of a file.
#[derive(Clone, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "the names say it")]
pub struct Tensor {
    pub name: String,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    /// Where its bytes begin among the file's data, which follows the header.
    pub offset: u64,
    pub len: Bytes,
}

pub(super) struct Header {
    pub json: Vec<u8>,
    /// In the order of their offsets, with no gaps.
    pub tensors: Vec<Tensor>,
    pub notes: HashMap<String, String>,
}

impl Header {
    /// Reads the header of a file of `len` bytes, and checks that the file has all its data.
    pub fn read(file: &fs::File, len: u64, path: &Path) -> Result<Self> {
        let bad = |problem: String| Err(Error::bad_checkpoint(path, problem));
        let cut_short = |whole: u64| {
            bad(format!("is cut short, as by a broken download: it has {len} of {whole} bytes"))
        };
        let mut start = vec![0; len.min(32) as usize];
        file.read_exact_at(&mut start, 0).map_err(Error::file(path))?;
        if len <= PREFIX {
            return bad("is empty or cut short, as by a broken download".into());
        }
        let json_len = start.first_chunk().copied().map_or(0, u64::from_le_bytes);
        if !begins_like_one(&start) || (json_len > LONGEST && impostor(&start).is_some()) {
            return bad(impostor(&start).unwrap_or("is not a safetensors file").into());
        } else if json_len > LONGEST {
            return bad(format!(
                "has an oversized header: {json_len} bytes, and the limit is {LONGEST}"
            ));
        } else if PREFIX + json_len > len {
            return cut_short(PREFIX + json_len);
        }
        let mut json = vec![0; json_len as usize];
        file.read_exact_at(&mut json, PREFIX).map_err(Error::file(path))?;
        let header = Self::parse(json, path)?;
        match header.data_start().saturating_add(header.data_len()) {
            whole if whole > len => cut_short(whole),
            whole if whole < len => bad(format!("has {} bytes after its last tensor", len - whole)),
            _ => Ok(header),
        }
    }

    pub fn parse(json: Vec<u8>, path: &Path) -> Result<Self> {
        let malformed =
            |error| Error::bad_checkpoint(path, format!("has a malformed header: {error}"));
        let metadata: Metadata = serde_json::from_slice(&json).map_err(malformed)?;
        let tensor = |(name, info): (String, &TensorInfo)| {
            let ((start, end), shape) = (info.data_offsets, info.shape.clone());
            Tensor { name, dtype: info.dtype, shape, offset: start as u64, len: Bytes(end - start) }
        };
        let mut tensors: Vec<_> = metadata.tensors().into_iter().map(tensor).collect();
        tensors
            .sort_unstable_by(|a, b| (a.offset, a.len, &a.name).cmp(&(b.offset, b.len, &b.name)));
        Ok(Self { json, tensors, notes: metadata.metadata().clone().unwrap_or_default() })
    }

    /// The JSON for `tensors`, which follow each other. Spaces pad it to a multiple of eight bytes.
    pub fn write(tensors: &[Tensor], notes: HashMap<String, String>) -> Result<Vec<u8>> {
        let info = |tensor: &Tensor| {
            let data_offsets = (tensor.offset as usize, tensor.offset as usize + tensor.len.0);
            (
                tensor.name.clone(),
                TensorInfo { dtype: tensor.dtype, shape: tensor.shape.clone(), data_offsets },
            )
        };
        let invalid = |error: &dyn std::fmt::Display| Error::InvalidArgument(error.to_string());
        let metadata = Metadata::new(Some(notes), tensors.iter().map(info).collect());
        let mut json = serde_json::to_vec(&metadata.map_err(|error| invalid(&error))?)
            .map_err(|error| invalid(&error))?;
        json.resize(json.len().next_multiple_of(8), b' ');
        if json.len() as u64 > LONGEST {
            return Err(invalid(&format!("the header would be longer than {LONGEST} bytes")));
        }
        Ok(json)
    }

    pub fn data_start(&self) -> u64 {
        PREFIX + self.json.len() as u64
    }

    pub fn data_len(&self) -> u64 {
        self.tensors.last().map_or(0, |last| last.offset + last.len.0 as u64)
    }
}

/// Whether `start` is a length followed by JSON.
fn begins_like_one(start: &[u8]) -> bool {
    let json = start.get(PREFIX as usize..).map(<[u8]>::trim_ascii_start);
    json.is_some_and(|json| json.starts_with(b"{"))
}

/// What a file that begins with `start` is, if it is of a kind that is often taken for a checkpoint.
pub(super) fn impostor(start: &[u8]) -> Option<&'static str> {
    let known = IMPOSTORS.iter().find(|(magic, _)| start.trim_ascii_start().starts_with(magic));
    known.map(|kind| kind.1).or(matches!(start, [0x80, 2..=5, ..]).then_some(PICKLE))
}
