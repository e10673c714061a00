//! Loading the CUDA driver, and calling it safely from any thread.

use std::sync::LazyLock;

use cudarc::driver::sys::{self, CUcontext, CUresult, CUstreamCaptureMode};

use crate::base::error::{Error, Result};

/// The newest entry point that the core needs. cudarc panics at the first call of a missing one.
const NEWEST_SYMBOL: &[u8] = b"cuMemAddressReserve\0";

/// Calls a driver function, and names it in the error.
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::driver::cuda::driver::check(
            stringify!($function),
            cudarc::driver::sys::$function($($argument),*),
        )
    };
}
pub(super) use call;

pub(super) fn check(call: &'static str, result: CUresult) -> Result<()> {
    match result {
        CUresult::CUDA_SUCCESS => Ok(()),
        code => Err(Error::Driver { call, code: format!("{code:?}") }),
    }
}

/// Calls `fetch` with a place for its output.
pub(super) fn output<T: Default>(fetch: impl FnOnce(*mut T) -> Result<()>) -> Result<T> {
    let mut value = T::default();
    fetch(&raw mut value)?;
    Ok(value)
}

pub(super) fn load() -> Result<()> {
    static FAILURE: LazyLock<Option<String>> = LazyLock::new(|| {
        // SAFETY: these load NVIDIA's library and look a symbol up without calling it.
        unsafe {
            if !sys::is_culib_present() {
                return Some("the NVIDIA driver (libcuda.so.1) was not found".into());
            }
            if sys::culib().get::<*const ()>(NEWEST_SYMBOL).is_err() {
                return Some("the NVIDIA driver is too old to manage virtual memory".into());
            }
        }
        // SAFETY: the driver is loaded, and may be initialised any number of times.
        unsafe { call!(cuInit(0)) }.err().map(|error| error.to_string())
    });
    FAILURE.clone().map_or(Ok(()), |reason| Err(Error::NoDriver(reason)))
}

/// A device's primary context, the one that torch uses. It is never released, because the last
/// chance to do so is during process exit, when the driver may be gone.
#[derive(Clone, Copy)]
pub(super) struct Context(CUcontext);

// SAFETY: a context may be current on any number of threads.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Context {
    pub fn retain(device: sys::CUdevice) -> Result<Self> {
        // SAFETY: the driver validates the device.
        output(|context| unsafe { call!(cuDevicePrimaryCtxRetain(context, device)) }).map(Self)
    }

    /// Runs `calls` in this context, in a mode in which they cannot invalidate a graph capture.
    pub fn run<T>(self, calls: impl FnOnce() -> Result<T>) -> Result<T> {
        let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        let mut popped = std::ptr::null_mut();
        // SAFETY: the context is retained, and both changes to the thread are undone.
        unsafe {
            call!(cuCtxPushCurrent_v2(self.0))?;
            let relaxed = call!(cuThreadExchangeStreamCaptureMode(&raw mut mode));
            let result = relaxed.and_then(|()| {
                let result = calls();
                sys::cuThreadExchangeStreamCaptureMode(&raw mut mode);
                result
            });
            sys::cuCtxPopCurrent_v2(&raw mut popped);
            result
        }
    }
}
