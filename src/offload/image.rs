//! Giving a tag a heap with an image of the weights, and a block for the working set.

use std::sync::Arc;

use crate::base::error::{Error, Result};
use crate::base::system::pages::Pages;
use crate::base::units::{Address, Bytes, PAGE, Span};
use crate::driver::{Class, Device, DeviceId, Stream};
use crate::heap::{Contents, Heap, Kind, Offloaded};
use crate::runtime::core::{Core, Route};
use crate::transfer::{Image, Transfer};

/// The memory of one weight that is to be offloaded. It may be paused.
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs, reason = "the types say it")]
pub struct Source {
    pub span: Span,
    pub device: DeviceId,
}

/// Gives the route's tag a heap with an image of `sources`, using at most `room` of the device.
///
/// # Safety
/// The sources stay where they are, and nothing is writing to them.
pub(super) unsafe fn write_image(
    core: &Core,
    route: &Route,
    device: &Arc<Device>,
    sources: &[Source],
    room: Bytes,
) -> Result<(Arc<Heap>, Arc<Image>)> {
    let _turn = core.take_turn(&route.tag);
    if route.tag.heaps().iter().any(|heap| heap.lock().offloaded.is_some()) {
        return Err(Error::InvalidArgument("the tag has an offload already".into()));
    }
    let kind = Kind { policy: route.policy(), class: Class::Offload };
    let heap = route.tag.open_heap(device, kind, &core.heaps);
    let heap = heap.ok_or_else(|| Error::InvalidState("the tag has been removed".into()))?;
    let lens = sources.iter().map(|source| source.span.len().round_up(Image::alignment()));
    // The last window may reach beyond the last home, by less than the homes' length.
    let range = heap.claim_homes(lens.clone().sum::<Bytes>().round_up(PAGE) * 2)?;
    let place =
        |next: &mut Address, len| Some(Span::new(std::mem::replace(next, *next + len), len));
    let homes: Vec<_> = lens.scan(range.span().start, place).collect();

    let fill = |window: Span| {
        let first = homes.partition_point(|home| home.end <= window.start);
        let pairs = homes[first..].iter().zip(&sources[first..]);
        for (home, source) in pairs.take_while(|(home, _)| home.start < window.end) {
            if let Some(to) = home.head(source.span.len()).intersect(window) {
                let span = Span::new(source.span.start + (to.start - home.start), to.len());
                // SAFETY: as the caller promises, and the window is the image's own.
                unsafe { copy_from(core, Source { span, ..*source }, device, to.start) }?;
            }
        }
        Ok(())
    };
    let (kind, options) = (route.policy().backup, core.options()?);
    // SAFETY: the homes lie at the start of a new range, which the heap keeps with the image.
    let write = || unsafe { Image::write(device, &homes, kind, room, &options, fill) };
    let image = Arc::new(core.with_room(true, write)?);
    heap.lock().offloaded =
        Some(Offloaded { working_set: None, image: image.clone(), _homes: range });
    Ok((heap, image))
}

/// # Safety
/// The source stays where it is, and nothing else is using the destination.
unsafe fn copy_from(core: &Core, source: Source, device: &Arc<Device>, to: Address) -> Result<()> {
    let span = source.span;
    // SAFETY: as the caller promises. Each of these calls returns when its copy has finished.
    unsafe {
        if matches!(core.contents(span), Contents::Resident | Contents::Mapped) {
            Transfer::copy(device.engine_with(core.device(source.device)?), &[(span, to)])
        } else if device.traits.is_host {
            core.read(&[(span, to)], DeviceId::Cpu, Stream::default())
        } else {
            // Unpacking on the GPU would take staging there, beyond the budget.
            let buffer = Pages::new(span.len())?;
            let plain = buffer.span().head(span.len());
            core.read(&[(span, plain.start)], DeviceId::Cpu, Stream::default())?;
            Transfer::copy(device, &[(plain, to)])
        }
    }
}

/// A block in an offload's heap. The caller waits for the device before it uses the block.
pub(super) fn allocate_working_set(
    core: &Core,
    route: &Route,
    device: &Device,
    len: Bytes,
) -> Result<Span> {
    let start = core.place(route, device.id, device.idle_stream()?.id(), Class::Offload, len)?;
    Ok(Span::new(start, len))
}
