//! What the kernel says of this process's private mappings of files.
#![deny(unsafe_code)]

use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use super::pages::page_size;
use crate::base::units::{Address, Span};

/// The bits of an entry in `pagemap`.
const PRESENT: u64 = 1 << 63;
const SWAPPED: u64 = 1 << 62;
const FILE_PAGE: u64 = 1 << 61;

/// A copy-on-write mapping of a file.
#[derive(PartialEq, Eq)]
pub(crate) struct PrivateMapping {
    pub span: Span,
    /// The offset in the file at which it begins.
    pub offset: u64,
    /// The kernel appends a remark to this once the file has been deleted or replaced.
    pub path: PathBuf,
}

/// The mappings in the order of their addresses. There are none if the kernel does not tell.
pub(crate) fn private_mappings() -> Vec<PrivateMapping> {
    let lines = fs::read("/proc/self/maps").unwrap_or_default();
    lines.split(|&byte| byte == b'\n').filter_map(parse).collect()
}

fn parse(line: &[u8]) -> Option<PrivateMapping> {
    let (fields, path) = line.split_at(line.iter().position(|&byte| byte == b'/')?);
    let mut fields = str::from_utf8(fields).ok()?.split(' ');
    let ((start, end), access) = (fields.next()?.split_once('-')?, fields.next()?);
    let address = |digits| usize::from_str_radix(digits, 16).ok().map(Address);
    let mapping = PrivateMapping {
        span: Span::between(address(start)?, address(end)?),
        offset: u64::from_str_radix(fields.next()?, 16).ok()?,
        path: OsStr::from_bytes(path).into(),
    };
    access.ends_with('p').then_some(mapping)
}

/// Whether the kernel vouches that no page of `span`, in a private mapping, has been written to.
pub(crate) fn is_unwritten(span: Span) -> bool {
    let (pages, size) = (span.round_out(page_size()), page_size().0);
    let (mut entries, first) = (vec![0_u64; pages.len().0 / size], pages.start.0 / size);
    let read = File::open("/proc/self/pagemap").and_then(|file| {
        file.read_exact_at(bytemuck::cast_slice_mut(&mut entries), first as u64 * 8)
    });
    // A write replaces the file's page with an anonymous one, which is in RAM or in swap.
    read.is_ok()
        && entries.iter().all(|number| number & (PRESENT | SWAPPED) == 0 || number & FILE_PAGE != 0)
}
