//! Chunks whose bytes are still those of a checkpoint, and so need no copy of their own.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use super::OriginFile;
use crate::base::error::Result;
use crate::checkpoint::{File, Reader};
use crate::codec::{self, Digest};

/// The part of one tensor that lies in a chunk.
pub(crate) struct Piece {
    pub from: Arc<OriginFile>,
    /// Where its bytes begin among the file's data.
    pub offset: u64,
    /// Where they are in the chunk.
    pub within: Range<usize>,
}

/// Where a chunk has come from. The gaps between its pieces are zeros.
#[derive(Default)]
pub(crate) struct Origin {
    pub pieces: Vec<Piece>,
    /// The fingerprint of the chunk as it was first read. It is taken before any op can write to the
    /// chunk, so a pause that finds the same fingerprint need not save the chunk.
    pub digest: OnceLock<Digest>,
}

impl Origin {
    /// Takes the fingerprint now, from the files as they are. `chunk` is a buffer of the chunk's length.
    pub fn fingerprint(&self, reader: &mut Reader, chunk: &mut [u8]) -> Result<()> {
        self.read(reader, chunk)?;
        fingerprint(chunk).map(|digest| _ = self.digest.set(digest))
    }

    /// The bytes must not be used until their fingerprint has passed [`Self::verify`].
    pub(super) fn read(&self, reader: &mut Reader, chunk: &mut [u8]) -> Result<()> {
        let mut end = 0;
        for Piece { from, offset, within } in &self.pieces {
            chunk[std::mem::replace(&mut end, within.end)..within.start].fill(0);
            reader.read(&from.file, *offset, &mut chunk[within.clone()])?;
        }
        chunk[end..].fill(0);
        Ok(())
    }

    /// Fails unless `digest`, of the chunk as it has just been read, is what the files should give.
    pub fn verify(&self, digest: Digest) -> Result<()> {
        // The files are checked after the read, so a file that is still unchanged vouches for it.
        let culprit = match self.digest.get() {
            Some(known) if *known == digest => None,
            Some(_) => self.files().find(|file| !file.is_unchanged()).or(self.files().next()),
            None => self.files().find(|file| !file.is_unchanged()),
        };
        culprit.map_or(Ok(()), |file| Err(file.changed()))?;
        self.digest.get_or_init(|| digest);
        Ok(())
    }

    /// The pieces of the bytes `within` the chunk, for another chunk that is to have them from `start`.
    pub fn moved(&self, within: Range<usize>, start: usize) -> impl Iterator<Item = Piece> {
        let first = self.pieces.partition_point(|piece| piece.within.end <= within.start);
        self.pieces[first..].iter().map_while(move |piece| {
            let part = piece.within.start.max(within.start)..piece.within.end.min(within.end);
            (!part.is_empty()).then(|| Piece {
                from: piece.from.clone(),
                offset: piece.offset + (part.start - piece.within.start) as u64,
                within: start + (part.start - within.start)..start + (part.end - within.start),
            })
        })
    }

    /// The files that the pieces are in.
    pub fn files(&self) -> impl Iterator<Item = &Arc<File>> {
        self.pieces.chunk_by(|a, b| Arc::ptr_eq(&a.from, &b.from)).map(|run| &run[0].from.file)
    }
}

pub(super) fn fingerprint(chunk: &[u8]) -> Result<Digest> {
    Ok(codec::digest(bytemuck::cast_slice(chunk), codec::key()?))
}
