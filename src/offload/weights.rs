//! The weights of an offload: giving each a home, and its contents a place in the image.

use std::sync::Arc;

use super::image::{Home, Image};
use super::weight::Weight;
use crate::base::error::{Error, Result};
use crate::base::span_set::SpanSet;
use crate::base::system::pages::Pages;
use crate::base::units::{Address, Bytes, Span};
use crate::driver::{Class, Device, DeviceId, Stream};
use crate::heap::{Contents, External, Heap, Kind};
use crate::runtime::core::{Core, Route};
use crate::transfer::Transfer;

/// Where a weight is now. It may be paused.
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs, reason = "the types say it")]
pub struct Source {
    pub span: Span,
    pub device: DeviceId,
    /// The distance between its matrices if it has several, as a layer's experts are, or else zero.
    pub row: Bytes,
}

/// The length of the home of a weight of `len` bytes.
pub(super) fn home_len(len: Bytes) -> Bytes {
    len.round_up(Image::alignment())
}

/// Only a thread that has the tag's turn changes this, and only while no pipeline exists.
pub(super) struct Weights {
    heap: Arc<Heap>,
    image: Arc<Image>,
    /// By their numbers. A number that is not in use has a weight of no bytes.
    pub all: Vec<Weight>,
    vacant: Vec<usize>,
    /// The addresses that new homes may take.
    free: SpanSet,
}

impl Weights {
    /// Gives the route's tag a heap with an empty image.
    pub fn new(
        core: &Core,
        route: &Route,
        device: &Arc<Device>,
    ) -> Result<(Arc<Heap>, Arc<Image>, Self)> {
        if route.tag.heaps().iter().any(|heap| heap.lock().external.is_some()) {
            return Err(Error::InvalidArgument("the tag has an offload already".into()));
        }
        let image = Arc::new(Image::new(device, route.policy().backup, &core.options()?)?);
        let kind = Kind { policy: route.policy(), class: Class::External };
        let heap = route.tag.open_heap(device, kind, &core.heaps);
        let heap = heap.ok_or_else(|| Error::InvalidState("the tag has been removed".into()))?;
        heap.lock().external = Some(External::new(image.clone()));
        let (all, vacant, free) = Default::default();
        Ok((heap.clone(), image.clone(), Self { heap, image, all, vacant, free }))
    }

    pub fn largest(&self) -> Bytes {
        self.all.iter().map(|weight| weight.plain).max().unwrap_or_default()
    }

    pub fn total(&self) -> Bytes {
        self.all.iter().map(|weight| weight.plain).sum()
    }

    pub fn len_of(&self, weights: &[usize]) -> Bytes {
        weights.iter().map(|&weight| self.all[weight].plain).sum()
    }

    /// Adds all of `sources` or none, using at most `room` of the device, and returns their numbers.
    ///
    /// # Safety
    /// The sources stay where they are, and nothing is writing to them.
    pub unsafe fn add(
        &mut self,
        core: &Core,
        sources: &[Source],
        room: Bytes,
    ) -> Result<Vec<usize>> {
        let lens = sources.iter().map(|source| home_len(source.span.len()));
        let all = self.find_homes(lens.clone().sum())?;
        let place = |next: &mut Address, (len, source): (Bytes, &Source)| {
            Some(Home::new(Span::new(std::mem::replace(next, *next + len), len), source.row))
        };
        let homes: Vec<_> = lens.zip(sources).scan(all.start, place).collect();
        // SAFETY: as the caller promises.
        unsafe { self.write(core, &homes, sources, room) }?;
        self.free.remove(all);
        let add = |home: Home| {
            let number = self.vacant.pop().unwrap_or(self.all.len());
            self.all.resize(self.all.len().max(number + 1), Weight::default());
            self.all[number] = Weight::new(home, &self.image);
            number
        };
        Ok(homes.into_iter().map(add).collect())
    }

    /// Stores what is at `from` as the weight's contents. If that fails, the weight has no bytes.
    ///
    /// # Safety
    /// As for [`Self::add`].
    pub unsafe fn replace(
        &mut self,
        core: &Core,
        weight: usize,
        from: Address,
        room: Bytes,
    ) -> Result<()> {
        let Weight { home, plain, usage, .. } = self.all[weight];
        let (span, device) = (Span::new(from, plain), self.image.device.id);
        let source = Source { span, device, row: Bytes::ZERO };
        // SAFETY: as the caller promises.
        let written = unsafe { self.write(core, &[home], &[source], room) };
        self.all[weight] = Weight { usage, ..Weight::new(home, &self.image) };
        written.inspect_err(|_| self.all[weight].plain = Bytes::ZERO)
    }

    pub fn remove(&mut self, weights: Vec<usize>) {
        let homes = weights.iter().map(|&weight| std::mem::take(&mut self.all[weight]).span());
        let homes: Vec<_> = homes.filter_map(Span::non_empty).collect();
        self.free.extend(homes.iter().copied());
        self.image.remove(homes);
        self.vacant.extend(weights);
    }

    fn find_homes(&mut self, len: Bytes) -> Result<Span> {
        if let Some(run) = self.free.iter().find(|run| run.len() >= len) {
            return Ok(run.head(len));
        }
        let range = self.heap.claim_homes(len + Image::LARGEST_WINDOW)?;
        Ok(self.free.insert(range.head(range.len() - Image::LARGEST_WINDOW)).head(len))
    }

    /// # Safety
    /// As for [`Self::add`].
    unsafe fn write(
        &self,
        core: &Core,
        homes: &[Home],
        sources: &[Source],
        room: Bytes,
    ) -> Result<()> {
        let fill = |window: Span, to: Address| {
            let first = homes.partition_point(|home| home.span.end <= window.start);
            let pairs = homes[first..].iter().map(|home| home.span).zip(&sources[first..]);
            for (home, source) in pairs.take_while(|(home, _)| home.start < window.end) {
                if let Some(part) = home.head(source.span.len()).intersect(window) {
                    let span = Span::new(source.span.start + (part.start - home.start), part.len());
                    let to = to + (part.start - window.start);
                    // SAFETY: as the caller promises, and the window is the image's own.
                    unsafe { copy_from(core, Source { span, ..*source }, &self.image.device, to) }?;
                }
            }
            Ok(())
        };
        let options = core.options()?;
        // SAFETY: the heap keeps the homes' ranges with the image, and no pipeline exists.
        let within = |room| unsafe { self.image.write(homes, room, &options, &fill) };
        let least = Image::least_room(&self.image.device);
        // A budget can be more than the device has free.
        core.with_room(true, || match within(room.min(self.image.device.room()).max(least)) {
            Err(error) if error.exhausted_device().is_some() => within(least),
            written => written,
        })
    }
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
