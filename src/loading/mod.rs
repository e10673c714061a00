//! Giving tensors paused blocks in a tag, and giving paused blocks new contents.

use std::path::Path;
use std::slice;
use std::sync::Arc;

use crate::base::error::{Error, Result};
use crate::base::policy::{BackupKind, Policy};
use crate::base::units::{Address, Bytes, Span};
use crate::checkpoint::{self, Location, Tensor};
use crate::driver::{Class, DeviceId, Stream};
use crate::heap::{self, Checkout, Kind};
use crate::runtime::core::{Change, Core, heaps_of};
use crate::switching::Pending;
use crate::transfer::Options;

/// Where new blocks go.
#[derive(Clone, Copy)]
#[expect(missing_docs, reason = "the types say it")]
pub struct Destination<'a> {
    pub core: &'a Core,
    pub tag: &'a str,
    pub device: DeviceId,
    pub stream: Stream,
}

impl Destination<'_> {
    /// Gives each tensor of the checkpoint at `path` a paused block, which the next resume of the tag
    /// fills from the files. An empty tensor gets no block.
    ///
    /// What changes later is saved to the disk if the tag's backups go there, and otherwise to an
    /// automatic backup.
    pub fn place_checkpoint(self, path: &Path) -> Result<Vec<(Tensor, Option<Address>)>> {
        let place = || {
            let all = checkpoint::open(path, &self.core.checkpoints)?;
            let located = all.iter().map(|(file, tensor)| {
                (tensor.len > Bytes::ZERO).then(|| ((file.clone(), tensor.offset), tensor.len))
            });
            let starts = self.place_in_files(&located.collect::<Vec<_>>())?;
            Ok(all.into_iter().map(|(_, tensor)| tensor).zip(starts).collect())
        };
        let action = || format!("load a checkpoint into tag {:?}", self.tag);
        place().map_err(|error: Error| error.during(action()))
    }

    /// The same for each of `sources` that is mapped from a safetensors file and is unchanged.
    pub fn place_mapped(self, sources: &[&[u8]]) -> Result<Vec<Option<Address>>> {
        let found =
            checkpoint::find_mapped(sources, &self.core.checkpoints).into_iter().zip(sources);
        let located: Vec<_> =
            found.map(|(found, source)| Some((found?, Bytes(source.len())))).collect();
        let placed = self.place_in_files(&located);
        placed.map_err(|error| error.during(format!("load a checkpoint into tag {:?}", self.tag)))
    }

    /// Gives each of `sources`, of which none is empty, a paused block with a copy in its backup.
    pub fn place_copies(self, sources: &[&[u8]]) -> Result<Vec<Address>> {
        let lens: Vec<_> = sources.iter().map(|source| Bytes(source.len())).collect();
        let placed = self.place_paused(&lens, None, |checkout, blocks, options| {
            checkout.back_with_copies(blocks, sources, options)
        });
        placed.map_err(|error| error.during(format!("back tensors up in tag {:?}", self.tag)))
    }

    fn place_in_files(self, wanted: &[Option<(Location, Bytes)>]) -> Result<Vec<Option<Address>>> {
        let (locations, lens): (Vec<_>, Vec<_>) = wanted.iter().flatten().cloned().unzip();
        let starts = self.place_paused(&lens, Some(true), |checkout, blocks, options| {
            checkout.back_with_files(blocks, &locations, options)
        });
        let mut starts = starts?.into_iter();
        Ok(wanted.iter().map(|found| found.as_ref().and_then(|_| starts.next())).collect())
    }

    /// Places paused blocks, and has `fill` give them their contents.
    fn place_paused(
        self,
        lens: &[Bytes],
        retain: Option<bool>,
        fill: impl FnOnce(&mut Checkout, &[Span], &Options) -> Result<()>,
    ) -> Result<Vec<Address>> {
        let Self { core, tag, device, stream } = self;
        let (device, options) = (core.device(device)?, core.options()?);
        let backup = if core.backs_up_to_disk(tag) { BackupKind::Disk } else { BackupKind::Auto };
        let route = core.route(tag, Policy { backup, retain })?;
        if lens.is_empty() {
            return Ok(Vec::new());
        }
        let _turn = core.take_turn(&route.tag);
        let kind = Kind { policy: route.policy(), class: Class::Large };
        let heap = route.tag.open_heap(device, kind, &core.heaps);
        let heap = heap.ok_or_else(|| Error::InvalidState("the tag has been removed".into()))?;
        let mut checkout = heap.check_out();
        let total = lens.iter().map(|len| len.round_up(device.traits.alignment)).sum();
        let _admission = route.tag.admit(total)?;
        let blocks = checkout.place_paused(lens, stream)?;
        for &block in &blocks {
            core.trace(Change::Allocate(block, device.id, stream), &heap.account);
        }
        let starts = blocks.iter().map(|block| block.start);
        fill(&mut checkout, &blocks, &options)
            .inspect_err(|_| starts.clone().for_each(|start| _ = core.free(start)))?;
        Ok(starts.collect())
    }
}

/// Copies between the blocks of `tag`, which is paused, on a thread of its own. Each copy is a source and
/// its target. With `preloads` it also does the work of the tag's next resume, except for the sources. If
/// it fails or is cancelled, the tag is as it was.
pub fn overwrite(
    core: &Arc<Core>,
    tag: &str,
    copies: Vec<(Span, Address)>,
    preloads: bool,
) -> Result<Arc<Pending>> {
    let options = core.options()?;
    core.work_on(core.find(&[tag])?.remove(0), move |core, tag, progress| {
        let attempt = || {
            let mut checkouts: Vec<_> =
                heaps_of(slice::from_ref(tag)).map(|heap| heap.check_out()).collect();
            heap::overwrite(&mut checkouts, &copies, preloads, &options, progress)
        };
        core.with_room(true, attempt)
            .map_err(|error| error.during(format!("load into tag {:?}", tag.name)))
    })
}
