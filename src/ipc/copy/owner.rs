//! The owner's side of a copy, which has a thread and a socket of its own.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, VecDeque};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use rustix::net::RecvFlags;

use super::window::Window;
use super::{Reply, Request};
use crate::base::error::{Error, Result, contain_panic};
use crate::base::units::{Address, PAGE, Span, coalesce};
use crate::codec::Digest;
use crate::driver::{Device, DeviceId, Event, NoCapture, OwnedStream};
use crate::heap::{Checkout, Heap};
use crate::ipc::wire::{self, Ticket};
use crate::runtime::core::{Core, Hold};
use crate::transfer::{Needs, Readers, Transfer};

/// For how long a reader may be silent while a switch is waiting for it.
const LONGEST_SILENCE: Duration = Duration::from_secs(10);
const TICK: Duration = Duration::from_millis(50);

/// Answers one reader until it is done, fails or has gone.
pub(in crate::ipc) fn serve(core: &Core, socket: &OwnedFd) {
    let Err(error) = contain_panic(|| Session::begin(core, socket)?.run()) else { return };
    let _ = wire::send(socket, &Reply::Refused(error.to_string()), None);
    // Closing a socket with unread requests would give the reader an error in place of the reason.
    while wire::receive::<Request>(socket, RecvFlags::empty()).is_ok() {}
}

/// A slot whose copies have been queued.
struct Filling {
    done: Event,
    device: Arc<Device>,
    /// The resident chunks, each with its place in the slot.
    unverified: Vec<(Address, Span)>,
}

struct Session<'a> {
    core: &'a Core,
    socket: &'a OwnedFd,
    blocks: Vec<(Arc<Heap>, Ticket)>,
    /// The fingerprints of the chunks that were resident at the start, by address.
    digests: FxHashMap<Address, Digest>,
    fillings: VecDeque<Filling>,
    // These are dropped in this order, and the first waits for the copies into the windows.
    readers: Readers,
    surveyors: BTreeMap<DeviceId, Transfer>,
    windows: Vec<(Window, OwnedStream)>,
    hold: Hold,
}

impl<'a> Session<'a> {
    fn begin(core: &'a Core, socket: &'a OwnedFd) -> Result<Self> {
        let mut tickets = Vec::new();
        while let Request::Add(more) = receive(socket)? {
            tickets.extend(more);
            reply(socket, &Reply::Done, None)?;
        }
        let starts: Vec<_> = tickets.iter().map(|ticket| ticket.block().start).collect();
        let hold = core.hold(&[], &starts);
        core.require_running()?;
        let heaps = starts.iter().map(|&start| core.heap_at(start));
        let heaps = heaps.collect::<Option<Vec<_>>>();
        let heaps = heaps.ok_or_else(|| {
            Error::InvalidState("a tensor has been freed; call share_state again".into())
        })?;
        let blocks = heaps.into_iter().zip(tickets).collect();
        let (digests, fillings, readers, surveyors, windows) = Default::default();
        Ok(Self { core, socket, blocks, digests, fillings, readers, surveyors, windows, hold })
    }

    fn run(mut self) -> Result<()> {
        self.digests = self.survey()?;
        reply(self.socket, &Reply::Done, None)?;
        loop {
            match self.next_request()? {
                Request::Window { block, on_host } => self.add_window(block, on_host)?,
                Request::Fill { window, slot, chunks } => self.fill(window, slot, &chunks)?,
                Request::End => break,
                Request::Add(_) | Request::Begin => {
                    return Err(Error::Internal("a copy has begun twice".into()));
                }
            }
        }
        // A page that was paused may have become resident, for the sake of another block.
        let now = self.survey()?;
        if self.digests.iter().any(|(chunk, digest)| now.get(chunk) != Some(digest)) {
            return Err(changed());
        }
        reply(self.socket, &Reply::Done, None)
    }

    /// A request that has come goes before the wait for a slot, so that the link never runs dry.
    fn next_request(&mut self) -> Result<Request> {
        let mut heard = Instant::now();
        loop {
            self.core.require_running()?;
            let patience = if self.fillings.is_empty() { TICK } else { Duration::ZERO };
            if wire::first_readable(&[self.socket.as_fd()], patience).is_some() {
                return receive(self.socket);
            } else if let Some(filling) = self.fillings.pop_front() {
                self.complete(&filling)?;
                heard = Instant::now();
            } else if heard.elapsed() > LONGEST_SILENCE && self.hold.is_awaited() {
                return Err(Error::InvalidState(format!(
                    "this process was silent for {LONGEST_SILENCE:?}, and the owner had to switch"
                )));
            }
        }
    }

    fn add_window(&mut self, block: usize, on_host: bool) -> Result<()> {
        let total = self.blocks.iter().map(|(_, ticket)| ticket.block().len()).sum();
        let (own, host) = (&self.blocks[block].0.device, self.core.device(DeviceId::Cpu)?);
        let (window, descriptor) = match Window::create(if on_host { host } else { own }, total) {
            Err(_) if !on_host => Window::create(host, total),
            created => created,
        }?;
        let made = Reply::Window { on_host: window.device.traits.is_host, slot: window.slot };
        let stream = OwnedStream::new(&window.device.backend)?;
        self.windows.push((window, stream));
        reply(self.socket, &made, Some(&descriptor))
    }

    fn fill(&mut self, window: usize, slot: usize, chunks: &[(usize, usize)]) -> Result<()> {
        let (window, stream) = &self.windows[window];
        let (mut free, mut unverified) = (window.slot(slot), Vec::new());
        let heap_of = |&(block, _): &(usize, usize)| Arc::as_ptr(&self.blocks[block].0);
        for run in chunks.chunk_by(|a, b| heap_of(a) == heap_of(b)) {
            let checkout = self.check_out(run.iter().map(|&(block, _)| block))?;
            let mut copies = Vec::new();
            for of_block in run.chunk_by(|a, b| a.0 == b.0) {
                let place = |&(block, page): &(usize, usize)| {
                    let page = Span::new(Address(page), PAGE).round_in(PAGE);
                    let chunk = page.and_then(|page| page.intersect(self.blocks[block].1.block()));
                    let chunk = chunk.filter(|chunk| chunk.len() <= free.len());
                    let chunk = chunk.expect("each chunk is in its block, and fits its slot");
                    let place = free.head(chunk.len());
                    free.start = place.end;
                    if self.digests.contains_key(&chunk.start) {
                        unverified.push((chunk.start, place));
                    }
                    (chunk, place.start)
                };
                copies.extend(coalesce(of_block.iter().map(place)));
            }
            // SAFETY: the reader leaves the slot alone until it has the reply, and the window outlives
            // the readers.
            unsafe { checkout.read(&copies, &window.device, stream.id(), &self.readers) }?;
        }
        let (done, device) = (stream.record()?, window.device.clone());
        self.fillings.push_back(Filling { done, device, unverified });
        Ok(())
    }

    fn complete(&mut self, Filling { done, device, unverified }: &Filling) -> Result<()> {
        done.finish()?;
        let places: Vec<_> = unverified.iter().map(|&(_, place)| place).collect();
        // SAFETY: the places are in a window.
        let found = unsafe { self.fingerprints(device, &places) }?;
        if !unverified.iter().map(|(chunk, _)| self.digests[chunk]).eq(found) {
            return Err(changed());
        }
        reply(self.socket, &Reply::Done, None)
    }

    /// The fingerprints of all the resident chunks, once the work that is queued has finished.
    fn survey(&mut self) -> Result<FxHashMap<Address, Digest>> {
        let mut by_heap = BTreeMap::<_, Vec<_>>::new();
        for (block, (heap, _)) in self.blocks.iter().enumerate() {
            by_heap.entry(Arc::as_ptr(heap)).or_default().push(block);
        }
        let mut digests = FxHashMap::default();
        for blocks in by_heap.into_values() {
            let checkout = self.check_out(blocks.iter().copied())?;
            let spans = blocks.iter().map(|&block| self.blocks[block].1.block());
            let chunks = checkout.chunks_in_memory(spans)?;
            if !chunks.is_empty() {
                let (device, mut no_capture) = (&checkout.heap.device, NoCapture::default());
                no_capture.synchronize([device.clone()])?;
                // SAFETY: the checkout keeps the chunks mapped.
                let found = unsafe { self.fingerprints(device, &chunks) }?;
                digests.extend(chunks.iter().map(|chunk| chunk.start).zip(found));
            }
        }
        Ok(digests)
    }

    /// # Safety
    /// As for [`Transfer::fingerprints`].
    unsafe fn fingerprints(
        &mut self,
        device: &Arc<Device>,
        chunks: &[Span],
    ) -> Result<Vec<Digest>> {
        if chunks.is_empty() {
            return Ok(Vec::new());
        }
        let needs = Needs { has_key: !device.traits.is_host, ..Needs::ONE_LANE };
        let surveyor = match self.surveyors.entry(device.id) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => new.insert(Transfer::begin(device, needs)?),
        };
        // SAFETY: as the caller promises.
        unsafe { surveyor.fingerprints(chunks) }
    }

    /// Checks out the heap that has all of `blocks`.
    fn check_out(&self, blocks: impl Iterator<Item = usize>) -> Result<Checkout> {
        let mut blocks = blocks.map(|block| &self.blocks[block]).peekable();
        let heap = &blocks.peek().expect("there is a block").0;
        let checkout = heap.check_out();
        let kept =
            checkout.keep_exported(blocks.map(|(_, ticket)| (ticket.block(), ticket.secret)));
        kept.map_err(|error| error.during(format!("read a tensor of tag {:?}", heap.tag())))?;
        Ok(checkout)
    }
}

fn reply(socket: &OwnedFd, reply: &Reply, descriptor: Option<&OwnedFd>) -> Result<()> {
    wire::send(socket, reply, descriptor.map(AsFd::as_fd)).map_err(Error::system("sendmsg"))
}

fn receive(socket: &OwnedFd) -> Result<Request> {
    let received = wire::receive(socket, RecvFlags::empty());
    received.map(|(request, _)| request).map_err(Error::system("recvmsg"))
}

fn changed() -> Error {
    Error::InvalidState("their owner has changed them during the copy".into())
}
