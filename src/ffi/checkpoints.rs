//! The bridge's calls for checkpoints.

use serde::Deserialize;
use serde::de::IntoDeserializer;

use super::boundary::{enter, path_of};
use super::bridge;
use crate::base::error::{Error, Result};
use crate::base::units::{Address, Bytes};
use crate::checkpoint::{self, Dtype, Tensor};
use crate::driver::{DeviceId, Stream};
use crate::loading::Destination;
use crate::process;
use crate::store;

impl bridge::Destination<'_> {
    fn get(&self) -> Destination<'_> {
        let (device, stream) = (DeviceId::from_index(self.device), Stream(self.stream));
        Destination { core: process::core(), tag: self.tag, device, stream }
    }
}

pub(super) fn place_checkpoint(
    path: &[u8],
    to: &bridge::Destination<'_>,
) -> Result<Vec<bridge::Stored>> {
    let convert =
        |(Tensor { name, dtype, shape, len, .. }, start): (_, Option<Address>)| bridge::Stored {
            name,
            dtype: dtype.to_string(),
            shape,
            start: start.unwrap_or_default().0,
            len: len.0,
        };
    let placed = enter(|_| to.get().place_checkpoint(path_of(path)))?;
    Ok(placed.into_iter().map(convert).collect())
}

/// # Safety
/// The sources are host memory that stays as it is during the call.
pub(super) unsafe fn place_mapped(
    sources: &[bridge::Span],
    to: &bridge::Destination<'_>,
) -> Result<Vec<usize>> {
    // SAFETY: as the caller promises.
    let placed = enter(|_| to.get().place_mapped(&unsafe { slices(sources) }))?;
    Ok(placed.into_iter().map(|start| start.unwrap_or_default().0).collect())
}

/// # Safety
/// As for [`place_mapped`].
pub(super) unsafe fn place_copies(
    sources: &[bridge::Span],
    to: &bridge::Destination<'_>,
) -> Result<Vec<usize>> {
    // SAFETY: as the caller promises.
    let placed = enter(|_| to.get().place_copies(&unsafe { slices(sources) }))?;
    Ok(placed.into_iter().map(|start| start.0).collect())
}

/// # Safety
/// As for [`place_mapped`].
unsafe fn slices(spans: &[bridge::Span]) -> Vec<&[u8]> {
    // SAFETY: as the caller promises.
    let slice = |span: &bridge::Span| unsafe {
        std::slice::from_raw_parts(Address(span.start).as_ptr(), span.len)
    };
    spans.iter().map(slice).collect()
}

pub(super) fn map_scratch(len: usize) -> Result<usize> {
    enter(|core| store::map_scratch(&core.settings().disk_directory(), Bytes(len)))
        .map(|start| start.0)
}

pub(super) fn require_all_shards(folder: &[u8]) -> Result<()> {
    enter(|_| checkpoint::require_all_shards(path_of(folder)))
}

/// A conversion, and what to call it if it fails.
pub(super) struct Conversion(checkpoint::Conversion, &'static str);

pub(super) fn begin_converting(
    source: &[u8],
    target: &[u8],
    packs: bool,
) -> Result<Box<Conversion>> {
    let action = if packs { "pack a checkpoint" } else { "unpack a checkpoint" };
    during(action, || checkpoint::Conversion::new(path_of(source), path_of(target), packs))
        .map(|conversion| Box::new(Conversion(conversion, action)))
}

impl Conversion {
    pub(super) fn step(&mut self) -> Result<bool> {
        during(self.1, || self.0.step())
    }
}

pub(super) struct Writer(checkpoint::Writer);

pub(super) fn begin_saving(
    path: &[u8],
    tensors: &[bridge::Stored],
    notes: &[bridge::Note],
    is_packed: bool,
) -> Result<Box<Writer>> {
    let mut end = 0;
    let convert = |stored: &bridge::Stored| {
        let dtype: std::result::Result<_, serde::de::value::Error> =
            Dtype::deserialize(stored.dtype.as_str().into_deserializer());
        let dtype = dtype.map_err(|error| Error::Internal(error.to_string()))?;
        let offset = end;
        end += stored.len as u64;
        Ok(Tensor {
            name: stored.name.clone(),
            dtype,
            shape: stored.shape.clone(),
            offset,
            len: Bytes(stored.len),
        })
    };
    let tensors: Result<Vec<_>> = tensors.iter().map(convert).collect();
    let notes = notes.iter().map(|note| (note.key.clone(), note.value.clone()));
    saving(|| checkpoint::Writer::create(path_of(path), &tensors?, notes, is_packed))
        .map(|writer| Box::new(Writer(writer)))
}

impl Writer {
    pub(super) fn write(&mut self, data: &[u8]) -> Result<()> {
        saving(|| self.0.write(data))
    }
}

pub(super) fn finish_saving(writer: Box<Writer>) -> Result<()> {
    saving(|| writer.0.finish())
}

fn saving<T>(step: impl FnOnce() -> Result<T>) -> Result<T> {
    during("save a checkpoint", step)
}

fn during<T>(action: &str, step: impl FnOnce() -> Result<T>) -> Result<T> {
    enter(|_| step().map_err(|error| error.during(action.into())))
}
