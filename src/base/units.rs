//! Sizes, addresses and ranges of addresses.

use std::fmt;
use std::iter::Sum;
use std::ops::{Add, AddAssign, Div, Mul, Sub, SubAssign};

/// A size in bytes.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    serde::Serialize,
    serde::Deserialize,
)]
pub struct Bytes(pub usize);

/// Physical memory is created and mapped in multiples of this.
pub const PAGE: Bytes = Bytes::mib(2);

impl Bytes {
    /// No bytes.
    pub const ZERO: Self = Self(0);
    /// More than any machine has.
    pub const MAX: Self = Self(usize::MAX);

    /// `count` times 2^10 bytes.
    pub const fn kib(count: usize) -> Self {
        Self(count << 10)
    }

    /// `count` times 2^20 bytes.
    pub const fn mib(count: usize) -> Self {
        Self(count << 20)
    }

    /// `count` times 2^30 bytes.
    pub const fn gib(count: usize) -> Self {
        Self(count << 30)
    }

    pub(crate) fn round_up(self, unit: Self) -> Self {
        Self(self.0.next_multiple_of(unit.0))
    }

    pub(crate) fn round_down(self, unit: Self) -> Self {
        Self(self.0 - self.0 % unit.0)
    }

    pub(crate) fn saturating_sub(self, other: Self) -> Self {
        Self(self.0.saturating_sub(other.0))
    }
}

impl Add for Bytes {
    type Output = Self;
    fn add(self, other: Self) -> Self {
        Self(self.0 + other.0)
    }
}

impl Sub for Bytes {
    type Output = Self;
    fn sub(self, other: Self) -> Self {
        Self(self.0 - other.0)
    }
}

impl Mul<usize> for Bytes {
    type Output = Self;
    fn mul(self, factor: usize) -> Self {
        Self(self.0 * factor)
    }
}

impl Div<usize> for Bytes {
    type Output = Self;
    fn div(self, divisor: usize) -> Self {
        Self(self.0 / divisor)
    }
}

impl AddAssign for Bytes {
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl SubAssign for Bytes {
    fn sub_assign(&mut self, other: Self) {
        *self = *self - other;
    }
}

impl Sum for Bytes {
    fn sum<I: Iterator<Item = Self>>(sizes: I) -> Self {
        sizes.fold(Self::ZERO, Add::add)
    }
}

impl fmt::Display for Bytes {
    #[expect(clippy::cast_precision_loss, reason = "two decimals are shown")]
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let units = [(Self::gib(1), "GiB"), (Self::mib(1), "MiB"), (Self::kib(1), "KiB")];
        match units.into_iter().find(|(unit, _)| self >= unit) {
            Some((unit, name)) => write!(f, "{:.2} {name}", self.0 as f64 / unit.0 as f64),
            None => write!(f, "{} bytes", self.0),
        }
    }
}

/// A position in an address space: the process's own, or that of a backup's store.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Address(pub usize);

impl Address {
    /// The address of `pointer`.
    pub fn of<T: ?Sized>(pointer: *const T) -> Self {
        Self(pointer.cast::<u8>().expose_provenance())
    }

    /// A pointer to this address.
    pub fn as_ptr<T>(self) -> *mut T {
        std::ptr::with_exposed_provenance_mut(self.0)
    }

    pub(crate) fn round_down(self, unit: Bytes) -> Self {
        Self(self.0 - self.0 % unit.0)
    }

    pub(crate) fn round_up(self, unit: Bytes) -> Self {
        Self(self.0.next_multiple_of(unit.0))
    }
}

impl Add<Bytes> for Address {
    type Output = Self;
    fn add(self, offset: Bytes) -> Self {
        Self(self.0 + offset.0)
    }
}

impl Sub for Address {
    type Output = Bytes;
    fn sub(self, base: Self) -> Bytes {
        Bytes(self.0 - base.0)
    }
}

/// A half-open range of addresses.
#[derive(Clone, Copy, Default, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Span {
    /// The first address.
    pub start: Address,
    /// One past the last address.
    pub end: Address,
}

impl Span {
    pub(crate) const ALL: Self = Self::between(Address(0), Address(usize::MAX));

    /// The `len` bytes from `start`.
    pub fn new(start: Address, len: Bytes) -> Self {
        Self::between(start, start + len)
    }

    /// The memory of `slice`.
    pub(crate) fn of<T>(slice: *const [T]) -> Self {
        Self::new(Address::of(slice), Bytes(slice.len() * size_of::<T>()))
    }

    pub(crate) const fn between(start: Address, end: Address) -> Self {
        Self { start, end }
    }

    /// # Safety
    /// The span is host memory that stays mapped, and that nothing writes to, for `'a`.
    pub(crate) unsafe fn as_slice<'a, T: bytemuck::Pod>(self) -> &'a [T] {
        // SAFETY: as the caller promises.
        bytemuck::cast_slice(unsafe {
            std::slice::from_raw_parts::<u8>(self.start.as_ptr(), self.len().0)
        })
    }

    /// # Safety
    /// The span is writable host memory that stays mapped, and that nothing else uses, for `'a`.
    pub(crate) unsafe fn as_mut_slice<'a, T: bytemuck::Pod>(self) -> &'a mut [T] {
        // SAFETY: as the caller promises.
        bytemuck::cast_slice_mut(unsafe {
            std::slice::from_raw_parts_mut::<u8>(self.start.as_ptr(), self.len().0)
        })
    }

    /// The number of addresses.
    pub fn len(self) -> Bytes {
        self.end - self.start
    }

    pub(crate) fn range(self) -> std::ops::Range<Address> {
        self.start..self.end
    }

    pub(crate) fn non_empty(self) -> Option<Self> {
        (self.start < self.end).then_some(self)
    }

    pub(crate) fn contains(self, address: Address) -> bool {
        (self.start..self.end).contains(&address)
    }

    pub(crate) fn intersect(self, other: Self) -> Option<Self> {
        Self::between(self.start.max(other.start), self.end.min(other.end)).non_empty()
    }

    /// The first `len` bytes, or all of them if there are fewer.
    pub(crate) fn head(self, len: Bytes) -> Self {
        Self::new(self.start, len.min(self.len()))
    }

    /// Every `unit`-aligned piece that this span touches.
    pub(crate) fn round_out(self, unit: Bytes) -> Self {
        Self::between(self.start.round_down(unit), self.end.round_up(unit))
    }

    /// The `unit`-aligned pieces that lie wholly inside this span.
    pub(crate) fn round_in(self, unit: Bytes) -> Option<Self> {
        Self::between(self.start.round_up(unit), self.end.round_down(unit)).non_empty()
    }

    /// Cuts at every multiple of `unit`.
    pub(crate) fn split_aligned(self, unit: Bytes) -> impl Iterator<Item = Self> {
        let pieces = self.round_out(unit).split(unit);
        pieces.filter_map(move |piece| piece.intersect(self))
    }

    /// Cuts into pieces of `len` bytes and a shorter last one.
    pub(crate) fn split(self, len: Bytes) -> impl Iterator<Item = Self> {
        let starts = (self.start.0..self.end.0).step_by(len.0);
        starts.map(move |start| Self::between(Address(start), self.end).head(len))
    }
}

/// Joins each copy, a source and its destination, to the one before if it continues it.
pub(crate) fn coalesce(copies: impl IntoIterator<Item = (Span, Address)>) -> Vec<(Span, Address)> {
    let mut joined: Vec<(Span, Address)> = Vec::new();
    for (from, to) in copies {
        match joined.last_mut() {
            Some((last, at)) if last.end == from.start && *at + last.len() == to => {
                last.end = from.end;
            }
            _ => joined.push((from, to)),
        }
    }
    joined
}
