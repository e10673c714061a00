//! The bridge's calls for allocators.

use super::boundary::{enter, enter_quietly};
use super::bridge;
use crate::alloc::Size;
use crate::base::error::Result;
use crate::base::units::{Address, Bytes, Span};
use crate::driver::{Class, DeviceId, Gauge, Ledger, Stream};
use crate::heap::Segment;
use crate::pages::directory;
use crate::process;
use crate::process::regions;
use crate::runtime::core::{Freed, Route, Shortage};

pub(super) fn probe(device: i16) -> Result<()> {
    enter(|core| core.device(DeviceId::from_index(device)).map(drop))
}

pub(super) fn allocate(device: i16, stream: usize, len: usize) -> Result<bridge::Block> {
    let route = regions::route(DeviceId::from_index(device), Route::clone);
    route.map_or(Ok(bridge::Block::default()), |route| allocate_on(&route, device, stream, len))
}

pub(super) fn current_route(device: i16) -> Box<Route> {
    let route = regions::route(DeviceId::from_index(device), Route::clone);
    Box::new(route.unwrap_or_else(|| process::core().untagged()))
}

pub(super) fn untagged_route() -> Box<Route> {
    Box::new(process::core().untagged())
}

pub(super) fn is_same_route(one: &Route, other: &Route) -> bool {
    one == other
}

pub(super) fn has_backup(route: &Route) -> bool {
    route.has_backup()
}

pub(super) fn tag_of_route(route: &Route) -> &str {
    route.tag()
}

pub(super) fn allocate_on(
    route: &Route,
    device: i16,
    stream: usize,
    len: usize,
) -> Result<bridge::Block> {
    let (device, len) = (DeviceId::from_index(device), Bytes(len));
    let shortage = |_| Shortage { tag: route.tag().into(), device, len };
    enter(|core| {
        let start =
            core.with_rescue(shortage, || core.allocate(route, device, Stream(stream), len))?;
        Ok((start, Size { len: core.rounded(device, len)?, requested: len }).into())
    })
}

pub(super) fn ask_for_room(device: i16, wanted: usize) -> bool {
    enter(|core| Ok(core.ask_for_room(DeviceId::from_index(device), Bytes(wanted))))
        .unwrap_or(false)
}

pub(super) fn should_retry(device: i16, len: usize, failures: usize) -> bool {
    let shortage =
        Shortage { tag: String::new(), device: DeviceId::from_index(device), len: Bytes(len) };
    enter(|core| Ok(core.should_retry(&shortage, failures))).unwrap_or(false)
}

pub(super) fn allocate_segment(route: &Route, device: i16, len: usize) -> Result<usize> {
    enter(|core| core.allocate_segment(route, DeviceId::from_index(device), Bytes(len)))
        .map(|start| start.0)
}

pub(super) fn rounded(device: i16, len: usize) -> usize {
    process::core().rounded(DeviceId::from_index(device), Bytes(len)).map_or(len, |len| len.0)
}

pub(super) fn is_claimed(address: usize) -> bool {
    directory::is_claimed(Address(address))
}

pub(super) fn is_in_segment(address: usize) -> bool {
    process::core().is_in_segment(Address(address))
}

pub(super) fn is_on_route(address: usize, route: &Route) -> bool {
    process::core().is_on_route(Address(address), route)
}

pub(super) fn free(start: usize) -> bridge::Freed {
    match enter_quietly(|core| core.free(Address(start))) {
        Some(Freed::Block(device, size)) => {
            bridge::Freed { is_in_segment: false, device: device.index(), len: size.len.0 }
        }
        other => {
            bridge::Freed { is_in_segment: other == Some(Freed::InSegment), device: 0, len: 0 }
        }
    }
}

pub(super) fn free_segment(start: usize) {
    enter_quietly(|core| core.free_segment(Address(start)));
}

pub(super) fn record_stream(start: usize, device: i16, stream: usize) -> Result<()> {
    enter(|core| core.record_stream(Address(start), DeviceId::from_index(device), Stream(stream)))
}

pub(super) fn keep(start: usize, len: usize) -> Result<()> {
    enter(|core| core.keep(Span::new(Address(start), Bytes(len))))
}

pub(super) fn trim(device: i16) -> Result<()> {
    enter(|core| core.trim(DeviceId::from_index(device)))
}

pub(super) fn trim_all() -> Result<()> {
    enter(|core| core.trim_all())
}

pub(super) fn share(device: i16, peer: i16) -> Result<()> {
    enter(|core| core.share(DeviceId::from_index(device), DeviceId::from_index(peer)))
}

pub(super) fn begin_capture(device: i16) -> Result<()> {
    enter(|core| core.begin_capture(DeviceId::from_index(device)))
}

pub(super) fn end_capture(device: i16) {
    enter_quietly(|core| core.end_capture(DeviceId::from_index(device)));
}

pub(super) fn ledger(device: i16, reset_peaks: bool) -> Result<bridge::Ledger> {
    let read = |ledger: &mut Ledger| {
        let [blocks, allocated, requested, extents, reserved] =
            ledger.gauges.map(|pools| pools.map(bridge::Gauge::from));
        if reset_peaks {
            ledger.reset_peaks();
        }
        bridge::Ledger { blocks, allocated, requested, extents, reserved }
    };
    enter(|core| core.ledger(DeviceId::from_index(device), read))
}

pub(super) fn held_on(device: i16) -> usize {
    process::core().held_on(DeviceId::from_index(device)).0
}

pub(super) fn reset_history(device: i16) -> Result<()> {
    enter(|core| core.ledger(DeviceId::from_index(device), Ledger::reset_history))
}

pub(super) fn split_limit(device: i16, allowed: usize, others: usize) -> Result<usize> {
    let allowed = (allowed != usize::MAX).then_some(Bytes(allowed));
    let split = |ledger: &mut Ledger| ledger.split_limit(allowed, Bytes(others)).0;
    enter(|core| core.ledger(DeviceId::from_index(device), split))
}

pub(super) fn segments(device: i16) -> Result<Vec<bridge::Segment>> {
    enter(|core| {
        Ok(core.segments(DeviceId::from_index(device)).into_iter().map(Into::into).collect())
    })
}

/// # Safety
/// As for [`process::Pins::pin`].
pub(super) unsafe fn pin(device: i16, start: usize, len: usize) -> Result<()> {
    // SAFETY: as the caller promises.
    enter(|core| unsafe {
        process::pins().pin(
            core,
            DeviceId::from_index(device),
            Span::new(Address(start), Bytes(len)),
        )
    })
}

pub(super) fn is_pinned(address: usize) -> bool {
    process::pins().is_pinned(Address(address))
}

pub(super) fn unpin(start: usize, users: &[i16]) -> Result<()> {
    let users: Vec<_> = users.iter().copied().map(DeviceId::from_index).collect();
    enter(|core| {
        if process::is_exiting() {
            Ok(())
        } else {
            process::pins().unpin(core, Address(start), &users)
        }
    })
}

impl From<Gauge> for bridge::Gauge {
    fn from(Gauge { current, peak, added, removed }: Gauge) -> Self {
        Self { current, peak, added, removed }
    }
}

impl From<(Address, Size)> for bridge::Block {
    fn from((start, size): (Address, Size)) -> Self {
        Self { start: start.0, len: size.len.0, requested: size.requested.0 }
    }
}

impl From<Segment> for bridge::Segment {
    fn from(segment: Segment) -> Self {
        Self {
            start: segment.span.start.0,
            len: segment.span.len().0,
            stream: segment.stream.0,
            is_small: segment.class == Class::Small,
            blocks: segment.blocks.into_iter().map(Into::into).collect(),
        }
    }
}
