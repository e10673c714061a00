//! The C functions that the preload shim looks up. `cpp/preload/core.h` declares them again.
//!
//! A status is a `cudaError_t`, and [`tms_core_error`] has the words for it.

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char, c_int};
use std::sync::Arc;
use std::thread::LocalKey;

use crate::base::error::{Error, Result, contain_panic};
use crate::base::policy::BackupKind;
use crate::base::units::{Address, Bytes};
use crate::driver::DeviceId;
use crate::process::regions::{self, RegionSettings};
use crate::process::{self, unordered};
use crate::runtime::core::{Core, Route, Switch};

thread_local! {
    static ERROR: RefCell<CString> = RefCell::default();
    static TAG: RefCell<CString> = RefCell::default();
}

/// Keeps `text` until this thread's next call for the same `place`.
fn lend(place: &'static LocalKey<RefCell<CString>>, text: &str) -> *const c_char {
    let text = CString::new(text.replace('\0', "\\0")).unwrap_or_default();
    let start = text.as_ptr();
    place.try_with(|place| place.replace(text)).map_or(c"".as_ptr(), |_| start)
}

fn status(call: impl FnOnce(&Arc<Core>) -> Result<()>) -> c_int {
    let Err(error) = contain_panic(|| call(process::core())) else { return 0 };
    lend(&ERROR, &format!("tms: {error}"));
    match error.cause() {
        Error::InvalidArgument(_) | Error::UnknownTag { .. } => 1,
        cause if cause.is_out_of_memory() => 2,
        Error::Capturing(_) => 900,
        _ => 999,
    }
}

fn settings() -> RegionSettings {
    process::refresh_regions();
    regions::settings()
}

fn change_settings(change: impl FnOnce(&mut RegionSettings)) -> Result<()> {
    process::refresh_regions();
    regions::change_settings(change)
}

fn gpu(index: c_int) -> Result<DeviceId> {
    let unknown = |_| Error::InvalidArgument(format!("there is no cuda:{index}"));
    u8::try_from(index).map(DeviceId::Cuda).map_err(unknown)
}

/// # Safety
/// `text` is null, which stands for the empty string, or a C string that outlives `'a`.
unsafe fn bytes<'a>(text: *const c_char) -> &'a [u8] {
    // SAFETY: as the caller promises.
    if text.is_null() { &[] } else { unsafe { CStr::from_ptr(text) }.to_bytes() }
}

fn utf8(tag: &[u8]) -> Result<&str> {
    str::from_utf8(tag).map_err(|_| Error::InvalidArgument("a tag must be valid UTF-8".into()))
}

#[unsafe(no_mangle)]
extern "C" fn tms_core_error() -> *const c_char {
    ERROR.try_with(|error| error.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

/// Starts the core, which captures everything if it is asked to.
#[unsafe(no_mangle)]
extern "C" fn tms_core_launch(captures_all: &mut bool) -> c_int {
    status(|_| process::launch().map(|launch| *captures_all = launch.captures_all))
}

/// Leaves `start` alone if the thread is in no region for `device`.
#[unsafe(no_mangle)]
extern "C" fn tms_core_allocate(device: c_int, len: usize, start: &mut usize) -> c_int {
    status(|core| {
        let device = gpu(device)?;
        // A pool's segment would be taken for the first tensor in it, and freed with that.
        if process::is_exiting() || process::is_filling_a_pool() {
            return Ok(());
        }
        process::refresh_regions();
        let Some(route) = regions::route(device, Route::clone) else { return Ok(()) };
        process::watch_exit_again();
        core.prelude()?;
        unordered::allocate(core, &route, device, Bytes(len)).map(|block| *start = block.0)
    })
}

#[unsafe(no_mangle)]
extern "C" fn tms_core_owns(address: usize) -> bool {
    crate::pages::directory::is_claimed(Address(address))
}

#[unsafe(no_mangle)]
extern "C" fn tms_core_free(start: usize) -> c_int {
    // At exit the memory leaks.
    status(|core| core.prelude().map_or(Ok(()), |()| unordered::free(core, Address(start))))
}

#[unsafe(no_mangle)]
extern "C" fn tms_core_trim(device: c_int) -> c_int {
    status(|core| core.prelude().and_then(|()| core.trim(gpu(device)?)))
}

#[unsafe(no_mangle)]
extern "C" fn tms_core_share(device: c_int, peer: c_int) -> c_int {
    status(|core| core.share(gpu(device)?, gpu(peer)?))
}

/// # Safety
/// As for [`bytes`].
#[unsafe(no_mangle)]
unsafe extern "C" fn tms_core_switch(pauses: bool, tag: *const c_char) -> c_int {
    // SAFETY: as the caller promises.
    let tag = unsafe { bytes(tag) };
    status(|core| {
        process::launch()?;
        core.prelude()?;
        let tag = Some(utf8(tag)?).filter(|tag| !tag.is_empty());
        let switch = if pauses { Switch::pause } else { Switch::resume };
        core.switch(switch(tag.as_slice())).map(drop)
    })
}

#[unsafe(no_mangle)]
extern "C" fn tms_core_enter() -> c_int {
    status(|core| {
        process::launch()?;
        settings().region(core).map(|region| _ = regions::enter(Some(region)))
    })
}

#[unsafe(no_mangle)]
extern "C" fn tms_core_leave() -> c_int {
    status(|_| regions::exit())
}

#[unsafe(no_mangle)]
extern "C" fn tms_core_is_on() -> bool {
    settings().is_on
}

#[unsafe(no_mangle)]
extern "C" fn tms_core_set_on(is_on: bool) -> c_int {
    status(|_| change_settings(|settings| settings.is_on = is_on))
}

#[unsafe(no_mangle)]
extern "C" fn tms_core_tag() -> *const c_char {
    lend(&TAG, &settings().tag)
}

/// # Safety
/// As for [`bytes`].
#[unsafe(no_mangle)]
unsafe extern "C" fn tms_core_set_tag(tag: *const c_char) -> c_int {
    // SAFETY: as the caller promises.
    let tag = unsafe { bytes(tag) };
    status(|_| {
        let tag = Some(utf8(tag)?).filter(|tag| !tag.is_empty()).unwrap_or("default");
        change_settings(|settings| settings.tag = tag.into())
    })
}

fn backup(is_disk: bool) -> BackupKind {
    if is_disk { BackupKind::Disk } else { BackupKind::Host }
}

#[unsafe(no_mangle)]
extern "C" fn tms_core_has_backup(is_disk: bool) -> bool {
    settings().policy.backup == backup(is_disk)
}

/// Turning one kind on turns the other off.
#[unsafe(no_mangle)]
extern "C" fn tms_core_set_backup(is_disk: bool, is_on: bool) -> c_int {
    status(|_| {
        change_settings(|settings| {
            if is_on {
                settings.policy.backup = backup(is_disk);
            } else if settings.policy.backup == backup(is_disk) {
                settings.policy.backup = BackupKind::None;
            }
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn tms_core_retains() -> bool {
    process::core().settings().retains_host_backups().unwrap_or(false)
}

#[unsafe(no_mangle)]
extern "C" fn tms_core_set_retains(retains: bool) -> c_int {
    process::core().configure(|settings| settings.retain_host_backups = Some(retains));
    0
}

/// # Safety
/// As for [`bytes`].
#[unsafe(no_mangle)]
unsafe extern "C" fn tms_core_set_disk_directory(path: *const c_char) -> c_int {
    // SAFETY: as the caller promises.
    super::tags::set_disk_directory(unsafe { bytes(path) });
    0
}

#[unsafe(no_mangle)]
extern "C" fn tms_core_set_margin(margin: usize) -> c_int {
    process::core().set_margin(Bytes(margin));
    0
}
