//! Blocks that other streams use. Once freed, they wait until those streams have caught up.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::base::units::{Address, Span};
use crate::driver::{Device, Event, Stream};

struct StreamUse {
    device: Arc<Device>,
    stream: Stream,
    /// The stream's end at some time after the block was freed.
    event: Option<Event>,
}

impl StreamUse {
    /// An event recorded during a capture would become part of the graph. In that case, or after
    /// a failure, a later call records the event, which only makes the block wait longer.
    fn record_event(&mut self) {
        if self.event.is_none() && !self.device.captures.is_capturing() {
            self.event = Event::new(&self.device.backend, self.stream).ok();
        }
    }

    fn is_done(&mut self) -> bool {
        self.record_event();
        self.event.as_ref().is_some_and(|event| event.has_passed().unwrap_or(false))
    }
}

#[derive(Default)]
pub(super) struct StreamUses {
    live: FxHashMap<Address, Vec<StreamUse>>,
    deferred: Vec<((Stream, Span), Vec<StreamUse>)>,
}

impl StreamUses {
    pub fn record(&mut self, block: Address, device: &Arc<Device>, stream: Stream) {
        let uses = self.live.entry(block).or_default();
        if !uses.iter().any(|known| known.device.id == device.id && known.stream == stream) {
            uses.push(StreamUse { device: device.clone(), stream, event: None });
        }
    }

    /// Takes a freed block of `stream`'s if other streams have used it, and says whether it did.
    pub fn defer(&mut self, stream: Stream, block: Span) -> bool {
        let Some(mut uses) = self.live.remove(&block.start) else { return false };
        uses.iter_mut().for_each(StreamUse::record_event);
        self.deferred.push(((stream, block), uses));
        true
    }

    /// Takes the freed blocks that every stream is done with.
    pub fn take_finished(&mut self) -> impl Iterator<Item = (Stream, Span)> {
        let done = self.deferred.extract_if(.., |(_, uses)| {
            uses.retain_mut(|used| !used.is_done());
            uses.is_empty()
        });
        done.map(|(block, _)| block)
    }

    /// Takes every freed block, for a caller that will wait for [`Self::devices`].
    pub fn take_deferred(&mut self) -> Vec<(Stream, Span)> {
        self.deferred.drain(..).map(|(block, _)| block).collect()
    }

    /// Forgets the uses of a block, which the device has been waited for since.
    pub fn cancel(&mut self, block: Address) {
        self.live.remove(&block);
    }

    pub fn devices(&self) -> impl Iterator<Item = &Arc<Device>> {
        let all = self.live.values().chain(self.deferred.iter().map(|(_, uses)| uses));
        all.flatten().map(|used| &used.device)
    }
}
