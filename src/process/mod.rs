//! The process's one core, and what becomes of it at `fork` and at `exit`.

pub(crate) mod completions;
pub(crate) mod log;
mod owned;
mod pins;
pub(crate) mod regions;
pub mod unordered;

use std::ptr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicPtr};
use std::sync::{Arc, Once, OnceLock};

use parking_lot::{Mutex, RwLock};

pub(crate) use self::owned::Owned;
pub(crate) use self::pins::Pins;
use self::regions::{Region, RegionSettings};
use crate::base::error::{Error, Result};
use crate::base::settings::Launch;
use crate::base::system::background;
use crate::driver::DeviceId;
use crate::ipc::Ipc;
use crate::runtime::core::{Core, Host, Shortage};
use crate::trace::Recorder;

/// The framework's allocator, which is the part of the host that knows its regions and its pools.
pub(crate) trait Allocator: Host {
    /// Whether this thread is getting a segment for one of its pools.
    fn is_filling_a_pool(&self) -> bool;
    /// Suspends this thread's regions whose coroutines are not running, and resumes the others.
    fn refresh_regions(&self);
}

#[derive(Default)]
struct Process {
    core: Arc<Core>,
    ipc: OnceLock<Arc<Ipc>>,
    recorder: OnceLock<Arc<Recorder>>,
    pins: Pins,
    /// The region of every thread that is in no other.
    everywhere: RwLock<Option<Region>>,
    regions: Mutex<regions::Registry>,
    completions: completions::Completions,
    log: Mutex<log::Log>,
}

/// Never freed: the driver may be gone by the time that destructors run.
static CURRENT: AtomicPtr<Process> = AtomicPtr::new(ptr::null_mut());
static ALLOCATOR: OnceLock<Box<dyn Allocator>> = OnceLock::new();
static LISTENER: OnceLock<Box<dyn Host>> = OnceLock::new();
static LAUNCH: OnceLock<std::result::Result<Launch, Arc<Error>>> = OnceLock::new();
static IS_EXITING: AtomicBool = AtomicBool::new(false);

pub(crate) fn core() -> &'static Arc<Core> {
    &current().core
}

pub(crate) fn ipc() -> &'static Ipc {
    current().ipc.get_or_init(|| Ipc::new(core()))
}

pub(crate) fn recorder() -> &'static Recorder {
    current().recorder.get_or_init(|| Recorder::new(core()))
}

pub(crate) fn pins() -> &'static Pins {
    &current().pins
}

/// Once, and for forked children's cores too.
pub(crate) fn set_allocator(allocator: impl Allocator + 'static) {
    let _ = ALLOCATOR.set(Box::new(allocator));
}

/// The same for the part of the host that seals tensors and has the program's callbacks.
pub(crate) fn set_listener(listener: impl Host + 'static) {
    let _ = LISTENER.set(Box::new(listener));
}

/// The host of every core of this process. The preload shim may start a core before it has its parts.
struct Framework;

impl Host for Framework {
    fn reclaim(&self, device: DeviceId) {
        ALLOCATOR.get().inspect(|allocator| allocator.reclaim(device));
    }

    fn settle(&self) {
        ALLOCATOR.get().inspect(|allocator| allocator.settle());
    }

    fn rescue(&self, shortage: &Shortage) -> bool {
        LISTENER.get().is_some_and(|listener| listener.rescue(shortage))
    }

    fn reseal(&self, tag: &str) {
        LISTENER.get().inspect(|listener| listener.reseal(tag));
    }

    fn expect_arrivals(&self) {
        LISTENER.get().inspect(|listener| listener.expect_arrivals());
    }
}

pub(crate) fn is_filling_a_pool() -> bool {
    ALLOCATOR.get().is_some_and(|allocator| allocator.is_filling_a_pool())
}

pub(crate) fn refresh_regions() {
    ALLOCATOR.get().inspect(|allocator| allocator.refresh_regions());
}

/// The environment as it was at the first call.
pub(crate) fn launch() -> Result<Launch> {
    LAUNCH.get_or_init(|| Launch::read().map_err(Arc::new)).clone().map_err(Error::Shared)
}

pub(crate) fn is_exiting() -> bool {
    IS_EXITING.load(Relaxed)
}

/// Handlers run last to first, so calling this once CUDA has started puts ours ahead of its own.
pub(crate) fn watch_exit_again() {
    static ONCE: Once = Once::new();
    // SAFETY: the library is never unloaded.
    ONCE.call_once(|| _ = unsafe { libc::atexit(at_exit) });
}

fn current() -> &'static Process {
    // SAFETY: the pointer is null or a leaked box.
    unsafe { CURRENT.load(Acquire).as_ref() }.unwrap_or_else(start)
}

#[cold]
fn start() -> &'static Process {
    static HOOKS: Once = Once::new();
    HOOKS.call_once(|| {
        // A panic reaches the caller as an error. Its message and place are logged, and not printed.
        std::panic::set_hook(Box::new(|panic| tracing::error!("tms has {panic}")));
        let _ = tracing::subscriber::set_global_default(log::Keeper);
        // SAFETY: the library is never unloaded.
        unsafe {
            libc::pthread_atfork(None, None, Some(in_child));
            libc::atexit(at_exit);
        }
    });
    let fresh = Box::<Process>::default();
    fresh.core.set_host(Framework);
    fresh.core.set_whole_blocks(launch().is_ok_and(|launch| launch.whole_blocks == Some(true)));
    if let Some(launch) = launch().ok().filter(|launch| launch.captures_all) {
        *fresh.everywhere.write() = RegionSettings::initial(launch).region(&fresh.core).ok();
        regions::expect_everywhere(true);
    }
    let _ = CURRENT.compare_exchange(ptr::null_mut(), Box::into_raw(fresh), AcqRel, Acquire);
    current()
}

/// The parent's core has locks that no thread here will release, and files and device memory that
/// are still the parent's. The child leaves it be, and starts its own if it needs one.
extern "C" fn in_child() {
    CURRENT.store(ptr::null_mut(), Relaxed);
    regions::disown();
    background::disown();
    regions::expect_everywhere(matches!(LAUNCH.get(), Some(Ok(launch)) if launch.captures_all));
}

extern "C" fn at_exit() {
    IS_EXITING.store(true, Relaxed);
    core().shut_down();
    if let Some(recorder) = current().recorder.get() {
        let _ = recorder.stop();
    }
}
