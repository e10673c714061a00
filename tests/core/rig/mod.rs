//! A core on one watched device, and blocks that know what they should hold.

mod contents;
mod probe;

use std::sync::{Arc, Once};
use std::thread;
use std::time::{Duration, Instant};

use tms::driver::{DeviceId, Stream, Work};
use tms::{
    Address, Amount, BackupKind, Bytes, Core, Freed, Ipc, Pending, Policy, Report, Route, Span,
    Switch, Usage,
};

pub use self::contents::Contents;
pub use self::probe::{Held, Probe};

pub const CUDA: DeviceId = DeviceId::Cuda(0);

pub const DISCARD: Policy = Policy { backup: BackupKind::None, retain: Some(false) };
pub const HOST: Policy = Policy { backup: BackupKind::Host, retain: Some(false) };
pub const RETAINED: Policy = Policy { backup: BackupKind::Host, retain: Some(true) };
pub const DISK: Policy = Policy { backup: BackupKind::Disk, retain: Some(false) };
pub const RETAINED_DISK: Policy = Policy { backup: BackupKind::Disk, retain: Some(true) };
pub const MAPPED: Policy = Policy { backup: BackupKind::Mapped, retain: Some(false) };
pub const RETAINED_MAPPED: Policy = Policy { backup: BackupKind::Mapped, retain: Some(true) };
pub const BACKED: [Policy; 6] = [HOST, RETAINED, DISK, RETAINED_DISK, MAPPED, RETAINED_MAPPED];

pub struct Block {
    pub start: Address,
    pub expected: Vec<u8>,
}

impl Block {
    pub fn span(&self) -> Span {
        Span::new(self.start, Bytes(self.expected.len()))
    }
}

/// A host that does one thing whenever it is asked for memory or for its accounts.
pub struct OnAnyCall<F>(pub F);

impl<F: Fn() + Send + Sync> tms::Host for OnAnyCall<F> {
    fn reclaim(&self, _: DeviceId) {
        self.0();
    }

    fn settle(&self) {
        self.0();
    }
}

pub struct Rig {
    pub core: Arc<Core>,
    pub ipc: Arc<Ipc>,
    pub probe: Arc<Probe>,
    pub device: DeviceId,
}

impl Rig {
    pub fn new(device: DeviceId) -> Self {
        if device != DeviceId::Cpu {
            provide_cuda();
        }
        let probe = Arc::new(Probe::new(device));
        let backend = probe.clone();
        let open =
            move |id| if id == device { Ok(backend.clone() as _) } else { tms::driver::open(id) };
        let core = Arc::new(Core::with_backends(open));
        core.configure(|settings| settings.packing = Some(tms::Packing::On));
        Self { ipc: Ipc::new(&core), core, probe, device }
    }

    /// Another rig on the same device.
    pub fn fresh(&self) -> Self {
        Self::new(self.device)
    }

    pub fn pause(&self, tags: &[&str]) -> tms::Result<Report> {
        self.core.switch(Switch::pause(tags))
    }

    pub fn pause_part(&self, tags: &[&str], len: Bytes) -> tms::Result<Report> {
        self.core.switch(Switch { amount: Amount::Live(len), ..Switch::pause(tags) })
    }

    pub fn resume(&self, tags: &[&str]) -> tms::Result<Report> {
        self.core.switch(Switch::resume(tags))
    }

    pub fn swap(&self, pause: &[&str], resume: &[&str]) -> tms::Result<Report> {
        self.core.switch(Switch::swap(pause, resume))
    }

    pub fn resume_async(&self, tags: &[&str]) -> tms::Result<Arc<Pending>> {
        self.core.switch_async(Switch::resume(tags))
    }

    pub fn swap_async(&self, pause: &[&str], resume: &[&str]) -> tms::Result<Arc<Pending>> {
        self.core.switch_async(Switch::swap(pause, resume))
    }

    pub fn route(&self, tag: &str, policy: Policy) -> Route {
        self.core.route(tag, policy).unwrap()
    }

    pub fn allocate(&self, tag: &str, policy: Policy, len: Bytes) -> tms::Result<Address> {
        self.core.allocate(&self.route(tag, policy), self.device, Stream::default(), len)
    }

    pub fn block(&self, tag: &str, policy: Policy, len: Bytes, contents: Contents) -> Block {
        let start = self.allocate(tag, policy, len).unwrap();
        let seed =
            (start.0 % Bytes::gib(1).0 + len.0) as u64 + tag.bytes().map(u64::from).sum::<u64>();
        let block = Block { start, expected: contents.generate(len.0, seed) };
        self.write(&block);
        block
    }

    pub fn free(&self, start: Address) {
        assert!(matches!(self.core.free(start), Freed::Block(..)));
    }

    /// Stores what the block is expected to hold.
    pub fn write(&self, block: &Block) {
        self.write_on(Stream::default(), block);
        self.probe.inner.finish(Stream::default()).unwrap();
    }

    /// The same with no wait for the stream.
    pub fn write_on(&self, stream: Stream, block: &Block) {
        let from = Span::new(Address::of(block.expected.as_ptr()), block.span().len());
        // SAFETY: the block is the test's own, and a pageable source is read before the call returns.
        unsafe { self.probe.inner.submit(stream, Work::Copy(from, block.start)) }.unwrap();
    }

    pub fn read(&self, span: Span) -> Vec<u8> {
        self.read_on(Stream::default(), span)
    }

    pub fn read_on(&self, stream: Stream, span: Span) -> Vec<u8> {
        let mut bytes = vec![0; span.len().0];
        self.run(stream, Work::Copy(span, Address::of(bytes.as_mut_ptr())));
        bytes
    }

    /// The contents of `span`, whether it is resident or paused.
    pub fn read_backup(&self, span: Span) -> tms::Result<Vec<u8>> {
        let mut bytes = vec![0; span.len().0];
        let copy = (span, Address::of(bytes.as_mut_ptr()));
        // SAFETY: the vector is ours, and a read into host memory ends before it returns.
        unsafe { self.core.read(&[copy], DeviceId::Cpu, Stream::default()) }.map(|()| bytes)
    }

    #[track_caller]
    pub fn check<'a>(&self, blocks: impl IntoIterator<Item = &'a Block>) {
        self.check_on(Stream::default(), blocks);
    }

    #[track_caller]
    pub fn check_on<'a>(&self, stream: Stream, blocks: impl IntoIterator<Item = &'a Block>) {
        for block in blocks {
            let found = self.read_on(stream, block.span());
            if found != block.expected {
                let at = found.iter().zip(&block.expected).position(|(a, b)| a != b);
                panic!("a block of {} differs from byte {at:?}", block.span().len());
            }
        }
    }

    pub fn run(&self, stream: Stream, work: Work<'_>) {
        // SAFETY: tests name only memory that they own, and we wait.
        unsafe { self.probe.inner.submit(stream, work) }.unwrap();
        self.probe.inner.finish(stream).unwrap();
    }

    pub fn new_stream(&self) -> Stream {
        self.probe.inner.create_stream().unwrap()
    }

    pub fn stats(&self, tag: &str) -> Usage {
        self.core.stats(Some(tag)).unwrap().usage
    }

    pub fn used(&self) -> Bytes {
        self.probe.state().used
    }

    /// Leaves the device `room` more bytes than are in use.
    pub fn leave_room(&self, room: Bytes) {
        let mut state = self.probe.state();
        state.capacity = Some(state.used + room);
        state.peak = state.used;
    }

    #[track_caller]
    pub fn check_nothing_leaks(self) {
        drop((self.core, self.ipc));
        // Pinned memory, and the thread of a background resume, end a moment later.
        eventually(|| self.probe.state().held == Held::default());
    }
}

#[track_caller]
pub fn eventually(is_so: impl Fn() -> bool) {
    let start = Instant::now();
    while !is_so() {
        assert!(start.elapsed() < Duration::from_secs(60));
        thread::sleep(Duration::from_millis(1));
    }
}

/// Loads the fake driver if there is no GPU. cudarc then finds it by its name.
fn provide_cuda() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        if std::path::Path::new("/dev/nvidiactl").exists() {
            return;
        }
        // Another process of these tests may be building it too.
        let lock = std::fs::File::open(env!("CARGO_TARGET_TMPDIR")).unwrap();
        rustix::fs::flock(&lock, rustix::fs::FlockOperation::LockExclusive).unwrap();
        let built =
            crate::project::configure("tests/fake_cuda", "fake_cuda").build_target("cuda").build();
        let path = std::ffi::CString::new(format!("{}/build/libcuda.so", built.display())).unwrap();
        // SAFETY: the library is our own.
        assert!(!unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_NOW) }.is_null());
    });
}
