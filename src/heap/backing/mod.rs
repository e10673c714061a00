//! Where a heap's contents are while it is paused.
//!
//! [`Outgoing`] and [`Incoming`] take every heap through the same steps, and ask its [`Backing`] for the
//! steps that depend on that place.

mod external;
mod mapped;
mod stored;

pub(crate) use self::external::{External, ExternalStore, Refill};
use super::{Checkout, EarlyRelease, Incoming, Kind, Outgoing};
use crate::base::error::Result;
use crate::base::policy::BackupKind;
use crate::base::span_set::SpanSet;
use crate::base::units::{Bytes, PAGE, Span};
use crate::driver::Class;
use crate::pages::Supply;
use crate::transfer::{Needs, Options, Transfers};

impl Kind {
    pub(super) fn backing(self) -> &'static dyn Backing {
        match (self.class, self.policy.backup) {
            (Class::External, _) => &external::Refilled,
            (_, BackupKind::Mapped) => &mapped::Mapped,
            _ => &stored::Stored,
        }
    }
}

/// The defaults are for pages that are unmapped while they are paused, and that nothing saves.
pub(super) trait Backing {
    /// Whether the contents are records in a store. Then any page can come back by itself, and a backup
    /// in RAM can move to disk.
    fn has_records(&self) -> bool {
        false
    }

    /// Whether paused addresses stay mapped, so that kernels may be using them.
    fn stays_mapped(&self) -> bool {
        false
    }

    /// Whether a partial pause takes all the pages, because a resume fills them as a whole.
    fn leaves_whole(&self) -> bool {
        false
    }

    /// Ends the drain, and works out what has to be saved. Returns what that needs, or `None` if nothing
    /// has to be saved.
    fn prepare(
        &self,
        heap: &mut Outgoing<'_>,
        options: &Options,
        planned: &mut Bytes,
    ) -> Result<Option<Needs>>;

    /// Returns the bytes copied.
    fn save(
        &self,
        _: &mut Outgoing<'_>,
        _: &mut Transfers,
        _: EarlyRelease,
        _: &Supply,
    ) -> Result<Bytes> {
        Ok(Bytes::ZERO)
    }

    /// Gives the rest of the device's memory to `supply`.
    fn evict(&self, heap: &mut Outgoing<'_>, supply: &Supply) -> Result<()> {
        heap.unmap_rest(supply)
    }

    /// The pages that undoing the pause has to bring back.
    fn taken(&self, heap: &Outgoing<'_>) -> SpanSet {
        heap.live.iter().map(|run| run.round_out(PAGE)).collect()
    }

    /// The device memory that `pages` need, besides the extents of those that are absent.
    fn shortfall(&self, _: &Checkout, _pages: &SpanSet) -> Bytes {
        Bytes::ZERO
    }

    /// Takes that memory.
    fn provide(&self, _: &Checkout, _pages: &SpanSet, _: &Supply) -> Result<()> {
        Ok(())
    }

    /// Gives `pages`, which have their memory, the contents that are in no record. Returns the bytes copied.
    fn refill(&self, _: &Checkout, _pages: &SpanSet) -> Result<Bytes> {
        Ok(Bytes::ZERO)
    }

    /// Drops what a resume has made needless.
    fn confirm(&self, _: &Checkout) {}

    /// As [`Incoming::roll_back`], where `arrived` are the pages that become resident.
    fn give_back(&self, heap: &Incoming<'_>, granted: &SpanSet, arrived: &SpanSet) {
        heap.unmap_all_but(granted, arrived);
    }

    /// Makes the pages under `span` readable, if their contents are in extents.
    fn expose(&self, _: &Checkout, _span: Span) -> Result<()> {
        Ok(())
    }
}
