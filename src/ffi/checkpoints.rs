//! The bridge's calls for checkpoints.

use serde::Deserialize;
use serde::de::IntoDeserializer;

use super::boundary::{enter, path_of};
use super::bridge;
use crate::base::error::{Error, Result};
use crate::base::units::{Address, Bytes};
use crate::checkpoint::{self, Dtype, Tensor};
use crate::driver::{DeviceId, Stream};

pub(super) fn place_checkpoint(
    path: &[u8],
    tag: &str,
    device: i16,
    stream: usize,
) -> Result<Vec<bridge::Stored>> {
    let (path, device) = (path_of(path), DeviceId::from_index(device));
    let convert =
        |(Tensor { name, dtype, shape, len, .. }, start): (_, Option<Address>)| bridge::Stored {
            name,
            dtype: dtype.to_string(),
            shape,
            start: start.unwrap_or_default().0,
            len: len.0,
        };
    let placed = enter(|core| core.place_checkpoint(path, tag, device, Stream(stream)))?;
    Ok(placed.into_iter().map(convert).collect())
}

pub(super) fn convert_checkpoint(source: &[u8], target: &[u8], is_packed: bool) -> Result<()> {
    let action = if is_packed { "pack" } else { "unpack" };
    let convert = || checkpoint::convert(path_of(source), path_of(target), is_packed);
    enter(|_| convert().map_err(|error| error.during(format!("{action} a checkpoint"))))
}

pub(super) struct Writer(checkpoint::Writer);

pub(super) fn begin_saving(
    path: &[u8],
    tensors: &[bridge::Stored],
    is_packed: bool,
) -> Result<Box<Writer>> {
    let mut end = 0;
    let convert = |it: &bridge::Stored| {
        let dtype: std::result::Result<_, serde::de::value::Error> =
            Dtype::deserialize(it.dtype.as_str().into_deserializer());
        let dtype = dtype.map_err(|error| Error::Internal(error.to_string()))?;
        let offset = end;
        end += it.len as u64;
        Ok(Tensor {
            name: it.name.clone(),
            dtype,
            shape: it.shape.clone(),
            offset,
            len: Bytes(it.len),
        })
    };
    let tensors: Result<Vec<_>> = tensors.iter().map(convert).collect();
    saving(|| checkpoint::Writer::create(path_of(path), &tensors?, is_packed))
        .map(|it| Box::new(Writer(it)))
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
    enter(|_| step().map_err(|error| error.during("save a checkpoint".into())))
}
