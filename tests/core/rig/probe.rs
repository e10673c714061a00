//! A back end that wraps another, to count what it holds, cap its memory and fail its calls.

use std::collections::HashMap;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::thread::{self, ThreadId};
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};
use tms::driver::{Backend, DeviceId, Handle, Place, RawEvent, Stream, Traits, Work};
use tms::{Bytes, Error, Result, Span};

/// How many of each resource have been taken and not given back.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Held {
    pub reservations: isize,
    pub mappings: isize,
    pub streams: isize,
    pub events: isize,
    pub pins: isize,
    pub handles: isize,
}

#[derive(Default)]
pub struct State {
    pub held: Held,
    pub capacity: Option<Bytes>,
    pub used: Bytes,
    pub peak: Bytes,
    pub used_at_last_submit: Bytes,
    /// The start of each mapping, in order.
    pub mapped: Vec<tms::Address>,
    pub pulls: usize,
    pub surveys: usize,
    pub events_recorded: usize,
    /// The stream and the length of each copy, in order.
    pub copies: Vec<(Stream, Bytes)>,
    /// It takes effect if it is set before the core first uses the device.
    pub wipe_per_gib: Duration,
    pub calls: usize,
    /// The calls that have made a thread wait for the device.
    pub host_waits: usize,
    pub creations: usize,
    pub free_memory_queries: usize,
    /// The values of `calls` at which to fail.
    pub failing: std::ops::Range<usize>,
    pub events_hang: bool,
    pub lacks_kernels: bool,
    stall: Option<Stall>,
    memory: HashMap<u64, (Handle, Bytes)>,
}

/// Stops all threads but one at some call.
struct Stall {
    call: &'static str,
    /// How many such calls may still pass.
    allowed: usize,
    exempt: ThreadId,
    is_reached: bool,
}

/// Lets the stalled threads go on when it is dropped.
pub struct Stalled<'a>(&'a Probe);

impl Stalled<'_> {
    pub fn wait_until_reached(&self) {
        let is_running =
            |state: &mut State| state.stall.as_ref().is_some_and(|stall| !stall.is_reached);
        let waited = self.0.stall_changed.wait_while_for(
            &mut self.0.state(),
            is_running,
            Duration::from_secs(60),
        );
        assert!(!waited.timed_out());
    }
}

impl Drop for Stalled<'_> {
    fn drop(&mut self) {
        self.0.state().stall = None;
        self.0.stall_changed.notify_all();
    }
}

impl State {
    fn name(&mut self, real: Handle, charge: Bytes) -> Handle {
        self.held.handles += 1;
        self.creations += 1;
        self.memory.insert(self.creations as u64, (real, charge));
        Handle(self.creations as u64)
    }
}

pub struct Probe {
    pub inner: Arc<dyn Backend>,
    device: DeviceId,
    state: Mutex<State>,
    stall_changed: Condvar,
}

impl Probe {
    pub fn new(device: DeviceId) -> Self {
        Self {
            inner: tms::driver::open(device).unwrap(),
            device,
            state: Mutex::default(),
            stall_changed: Condvar::new(),
        }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    /// Makes other threads wait in `call`, once `allowed` such calls have passed.
    pub fn stall(&self, call: &'static str, allowed: usize) -> Stalled<'_> {
        let exempt = thread::current().id();
        self.state().stall = Some(Stall { call, allowed, exempt, is_reached: false });
        Stalled(self)
    }

    fn attempt(&self, call: &'static str) -> Result<()> {
        let mut state = self.state();
        let applies =
            |stall: &&mut Stall| stall.call == call && stall.exempt != thread::current().id();
        while let Some(stall) = state.stall.as_mut().filter(applies) {
            if let Some(fewer) = stall.allowed.checked_sub(1) {
                stall.allowed = fewer;
                break;
            }
            stall.is_reached = true;
            self.stall_changed.notify_all();
            self.stall_changed.wait(&mut state);
        }
        state.calls += 1;
        state.host_waits += usize::from(["synchronize", "finish", "finish_before"].contains(&call));
        if state.failing.contains(&(state.calls - 1)) {
            return Err(Error::Driver { call, code: "an injected fault".into() });
        }
        Ok(())
    }

    fn real(&self, handle: Handle) -> Handle {
        self.state().memory[&handle.0].0
    }
}

impl Backend for Probe {
    fn traits(&self) -> Traits {
        Traits { wipe_per_gib: self.state().wipe_per_gib, ..self.inner.traits() }
    }

    fn available(&self) -> Bytes {
        let mut state = self.state();
        state.free_memory_queries += 1;
        state.capacity.map_or_else(|| self.inner.available(), |capacity| capacity - state.used)
    }

    fn reserve(&self, len: Bytes) -> Result<Span> {
        self.attempt("reserve")?;
        self.inner.reserve(len).inspect(|_| self.state().held.reservations += 1)
    }

    unsafe fn unreserve(&self, span: Span) {
        self.state().held.reservations -= 1;
        // SAFETY: passed on.
        unsafe { self.inner.unreserve(span) };
    }

    fn create(&self, len: Bytes, place: Place) -> Result<Handle> {
        self.attempt("create")?;
        let mut state = self.state();
        let charge = if place == Place::Device { len } else { Bytes::ZERO };
        if let Some(capacity) = state.capacity.filter(|&capacity| state.used + charge > capacity) {
            let available = capacity - state.used;
            return Err(Error::OutOfMemory { device: self.device, wanted: len, available });
        }
        let real = self.inner.create(len, place)?;
        state.used += charge;
        state.peak = state.peak.max(state.used);
        Ok(state.name(real, charge))
    }

    fn export(&self, handle: Handle) -> Result<OwnedFd> {
        self.attempt("export").and_then(|()| self.inner.export(self.real(handle)))
    }

    fn import(&self, descriptor: BorrowedFd<'_>) -> Result<Handle> {
        self.attempt("import")?;
        self.inner.import(descriptor).map(|real| self.state().name(real, Bytes::ZERO))
    }

    fn release(&self, handle: Handle) {
        let mut state = self.state();
        let (real, charge) = state.memory.remove(&handle.0).expect("released twice");
        state.used -= charge;
        state.held.handles -= 1;
        self.inner.release(real);
    }

    unsafe fn map(&self, handle: Handle, span: Span) -> Result<()> {
        self.attempt("map")?;
        self.state().mapped.push(span.start);
        // SAFETY: passed on.
        unsafe { self.inner.map(self.real(handle), span) }.map(|()| self.state().held.mappings += 1)
    }

    unsafe fn unmap(&self, span: Span) -> Result<()> {
        self.attempt("unmap")?;
        // SAFETY: passed on.
        unsafe { self.inner.unmap(span) }.map(|()| self.state().held.mappings -= 1)
    }

    fn share(&self, peer: DeviceId, mapped: &[Span]) -> Result<()> {
        self.attempt("share").and_then(|()| self.inner.share(peer, mapped))
    }

    fn synchronize(&self) -> Result<()> {
        self.attempt("synchronize").and_then(|()| self.inner.synchronize())
    }

    fn create_stream(&self) -> Result<Stream> {
        self.attempt("create_stream")?;
        self.inner.create_stream().inspect(|_| self.state().held.streams += 1)
    }

    fn destroy_stream(&self, stream: Stream) {
        self.state().held.streams -= 1;
        self.inner.destroy_stream(stream);
    }

    unsafe fn submit(&self, stream: Stream, work: Work<'_>) -> Result<()> {
        self.state().pulls += usize::from(matches!(work, Work::Pull(..)));
        self.state().surveys += usize::from(matches!(work, Work::Survey { .. }));
        self.attempt("submit")?;
        if let Work::Copy(from, _) = work {
            self.state().copies.push((stream, from.len()));
        }
        let used = self.state().used;
        self.state().used_at_last_submit = used;
        // SAFETY: passed on.
        unsafe { self.inner.submit(stream, work) }
    }

    fn finish(&self, stream: Stream) -> Result<()> {
        // A real failure here means that the context is dead, and runs no more work.
        self.inner.finish(stream).and(self.attempt("finish"))
    }

    fn record(&self, stream: Stream) -> Result<RawEvent> {
        self.attempt("record")?;
        self.state().events_recorded += 1;
        self.inner.record(stream).inspect(|_| self.state().held.events += 1)
    }

    fn has_passed(&self, event: &RawEvent) -> Result<bool> {
        self.attempt("has_passed")?;
        Ok(!self.state().events_hang && self.inner.has_passed(event)?)
    }

    fn finish_before(&self, event: &RawEvent) -> Result<()> {
        self.attempt("finish_before").and_then(|()| self.inner.finish_before(event))
    }

    fn wait(&self, stream: Stream, event: &RawEvent) -> Result<()> {
        self.attempt("wait").and_then(|()| self.inner.wait(stream, event))
    }

    fn destroy_event(&self, event: RawEvent) {
        self.state().held.events -= 1;
        self.inner.destroy_event(event);
    }

    unsafe fn pin(&self, span: Span, may_be_read_only: bool) -> Result<()> {
        self.attempt("pin")?;
        // SAFETY: passed on.
        unsafe { self.inner.pin(span, may_be_read_only) }.map(|()| self.state().held.pins += 1)
    }

    unsafe fn pin_file(&self, span: Span) -> Result<()> {
        self.attempt("pin_file")?;
        // SAFETY: passed on.
        unsafe { self.inner.pin_file(span) }.map(|()| self.state().held.pins += 1)
    }

    fn unpin(&self, span: Span) {
        self.state().held.pins -= 1;
        self.inner.unpin(span);
    }

    fn load_kernels(&self) -> Result<()> {
        self.attempt("load_kernels")?;
        if self.state().lacks_kernels {
            return Err(Error::NoDriver("no kernels".into()));
        }
        self.inner.load_kernels()
    }
}
