//! Checkpoints: safetensors files, plain or packed, alone or as the shards of an index.
//!
//! The host reads a file only with `pread`, through a descriptor that stays open. So deleting it or
//! renaming another over it does no harm, and cutting it short gives an error rather than `SIGBUS`.
#![deny(unsafe_code)]

mod direct;
mod file;
mod header;
mod locate;
mod mapped;
mod packed;
mod reader;
mod writer;

use std::path::Path;
use std::sync::Arc;

use rustc_hash::FxHashSet;
pub use safetensors::Dtype;

pub use self::file::File;
pub(crate) use self::file::Files;
pub use self::header::Tensor;
pub(crate) use self::locate::require_all_shards;
pub(crate) use self::mapped::{Location, find_mapped};
pub use self::reader::Reader;
pub use self::writer::{Conversion, Writer};
use crate::base::error::{Error, Result};

/// Every tensor of the checkpoint at `path`, with its file, in the order in which they are stored.
pub(crate) fn open(path: &Path, shared: &Files) -> Result<Vec<(Arc<File>, Tensor)>> {
    let (mut all, mut names) = (Vec::new(), FxHashSet::default());
    for (path, promised) in locate::shards(path)? {
        let (file, header) = File::open(&path, shared)?;
        for tensor in header.tensors {
            if !names.insert(tensor.name.clone()) {
                let problem = format!("has {:?}, which an earlier shard has too", tensor.name);
                return Err(Error::bad_checkpoint(&path, problem));
            }
            all.push((file.clone(), tensor));
        }
        if let Some(name) = promised.iter().find(|&name| !names.contains(name)) {
            let problem = format!("lacks {name:?}, which the index says that it has");
            return Err(Error::bad_checkpoint(&path, problem));
        }
    }
    Ok(all)
}
