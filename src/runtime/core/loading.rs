//! Giving a checkpoint's tensors their places in a tag.

use std::path::Path;

use super::Core;
use crate::base::error::{Error, Result};
use crate::base::policy::{BackupKind, Policy};
use crate::base::units::{Address, Bytes};
use crate::checkpoint::{self, Tensor};
use crate::driver::{Class, DeviceId, Stream};
use crate::heap::Kind;
use crate::runtime::trace::Event;

impl Core {
    /// Gives each tensor of the checkpoint at `path` a paused block, which the next resume of `tag`
    /// fills from the files. An empty tensor gets no block.
    ///
    /// What changes later is saved to the disk if the tag's backups go there, and otherwise to an
    /// automatic backup.
    pub fn place_checkpoint(
        &self,
        path: &Path,
        tag: &str,
        device: DeviceId,
        stream: Stream,
    ) -> Result<Vec<(Tensor, Option<Address>)>> {
        let place = || {
            let (all, device, options) =
                (checkpoint::open(path, &self.notifier)?, self.device(device)?, self.options()?);
            let backup =
                if self.backs_up_to_disk(tag) { BackupKind::Disk } else { BackupKind::Auto };
            let route = self.route(tag, Policy { backup, retain: Some(true) })?;
            let tensors: Vec<_> = all.iter().filter(|(_, it)| it.len > Bytes::ZERO).collect();
            let mut starts = Vec::new();
            if !tensors.is_empty() {
                let _turn = self.take_turn(&route.tag);
                let kind = Kind { policy: route.policy, class: Class::Large };
                let heap = route.tag.open_heap(device, kind, &self.heaps);
                let heap =
                    heap.ok_or_else(|| Error::InvalidState("the tag has been removed".into()))?;
                let mut checkout = heap.check_out();
                let lens = tensors.iter().map(|(_, it)| it.len.round_up(device.traits.alignment));
                let _admission = route.tag.admit(lens.sum())?;
                starts = checkout.place_from_checkpoint(&tensors, stream, &options)?;
                for (start, (_, tensor)) in starts.iter().zip(&tensors) {
                    let (address, bytes, device) = (start.0, tensor.len.0, device.id.index());
                    self.recorder.record(
                        Event::Allocate { address, bytes, device, stream: stream.0 },
                        &heap.account,
                    );
                }
            }
            let mut starts = starts.into_iter();
            let with_start = |(_, tensor): (_, Tensor)| {
                let start = if tensor.len > Bytes::ZERO { starts.next() } else { None };
                (tensor, start)
            };
            Ok(all.into_iter().map(with_start).collect())
        };
        place().map_err(|error: Error| error.during(format!("load a checkpoint into tag {tag:?}")))
    }
}
