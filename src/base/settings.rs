//! Options that come from `configure` or, failing that, from the environment.

use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::Once;

use crate::base::error::{Error, Result};
use crate::base::policy::{BackupKind, Policy};
use crate::base::units::Bytes;

/// Whether backups are compressed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Packing {
    /// On GPUs, where it is faster than a plain copy.
    Auto,
    /// On the CPU too, where it saves space and costs time.
    On,
    /// Never.
    Off,
}

impl FromStr for Packing {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match (word(name).as_str(), boolean(name)) {
            ("auto" | "default", _) => Ok(Self::Auto),
            (_, Some(true)) => Ok(Self::On),
            (_, Some(false)) => Ok(Self::Off),
            (_, None) => Err(Error::InvalidArgument(format!(
                r#"packing (TMS_PACKING) is {name:?}; use "auto", "on" or "off""#
            ))),
        }
    }
}

/// The options. One that is `None` is read from the environment each time it is needed.
#[derive(Clone, Debug, Default)]
pub struct Settings {
    /// Where new disk backups go: `TMS_DISK_BACKUP_DIR`.
    pub disk_directory: Option<PathBuf>,
    /// `TMS_PACKING`.
    pub packing: Option<Packing>,
    /// Retain every host backup, whatever its policy: `TMS_RETAIN_CPU_BACKUP`.
    pub retain_host_backups: Option<bool>,
}

impl Settings {
    pub(crate) fn disk_directory(&self) -> PathBuf {
        let named = || variable("TMS_DISK_BACKUP_DIR").or_else(|| variable("TMPDIR"));
        let named = self.disk_directory.clone().or_else(|| named().map(PathBuf::from));
        expand_home(named.unwrap_or_else(|| {
            // `/tmp` is often RAM, which would defeat the purpose.
            let on_disk = Path::new("/var/tmp");
            if on_disk.is_dir() { on_disk.into() } else { env::temp_dir() }
        }))
    }

    pub(crate) fn packing(&self) -> Result<Packing> {
        match (self.packing, variable("TMS_PACKING")) {
            (Some(packing), _) => Ok(packing),
            (None, Some(name)) => name.to_string_lossy().parse(),
            (None, None) => Ok(Packing::Auto),
        }
    }

    pub(crate) fn retains_host_backups(&self) -> Result<bool> {
        self.retain_host_backups.map_or_else(|| flag("TMS_RETAIN_CPU_BACKUP"), Ok)
    }

    /// The errors that malformed variables would cause at a later pause.
    pub(crate) fn problems(&self) -> impl Iterator<Item = Error> {
        [
            self.packing().err(),
            self.retains_host_backups().err(),
            disk_buffer().err(),
            guard_requested().err(),
        ]
        .into_iter()
        .flatten()
    }
}

/// What the variables ask of a process as it starts.
#[derive(Clone, Copy, Default)]
pub(crate) struct Launch {
    pub captures_all: bool,
    pub policy: Policy,
    /// `TMS_WHOLE_BLOCKS`, if it is set.
    pub whole_blocks: Option<bool>,
}

impl Launch {
    pub fn read() -> Result<Self> {
        const WHOLE_BLOCKS: &str = "TMS_WHOLE_BLOCKS";
        let kinds = [
            ("TMS_INIT_ENABLE_CPU_BACKUP", BackupKind::Host),
            ("TMS_INIT_ENABLE_DISK_BACKUP", BackupKind::Disk),
            ("TMS_INIT_ENABLE_MAPPED_BACKUP", BackupKind::Mapped),
        ];
        let mut chosen = None;
        for (name, kind) in kinds {
            if flag(name)?
                && let Some((other, _)) = chosen.replace((name, kind))
            {
                return Err(Error::InvalidArgument(format!("set {other} or {name}, not both")));
            }
        }
        // Without this variable, which `tms run` sets, the others mean what they do in torch_memory_saver.
        let usual = if flag("TMS_INIT_ENABLE_AUTO_BACKUP")? {
            Policy::AUTO
        } else {
            Policy { backup: BackupKind::None, retain: Some(false) }
        };
        let policy = Policy { backup: chosen.map_or(usual.backup, |(_, kind)| kind), ..usual };
        let whole_blocks = variable(WHOLE_BLOCKS).map(|_| flag(WHOLE_BLOCKS)).transpose()?;
        Ok(Self { captures_all: flag("TMS_INIT_ENABLE")?, policy, whole_blocks })
    }
}

/// Keeps NCCL from registering the buffers of captured collectives, unless the user has decided that.
/// It would go on using their old pages after a resume, and it has no switch but this variable.
pub(crate) fn stop_nccl_registration() {
    static ONCE: Once = Once::new();
    const NAME: &str = "NCCL_GRAPH_REGISTER";
    ONCE.call_once(|| {
        if variable(NAME).is_none() {
            // SAFETY: another thread's `getenv` can race with this, as it can with each of the
            // variables that torch and CUDA set when they start. It happens once in a process.
            unsafe { env::set_var(NAME, "0") };
        }
    });
}

/// Whether `TMS_GUARD` is set.
pub(crate) fn guard_requested() -> Result<bool> {
    flag("TMS_GUARD")
}

/// The most RAM that a disk transfer should use: `TMS_DISK_BACKUP_CHUNK_MB`.
pub(crate) fn disk_buffer() -> Result<Bytes> {
    const NAME: &str = "TMS_DISK_BACKUP_CHUNK_MB";
    let Some(value) = variable(NAME) else { return Ok(Bytes::MAX) };
    let size = mebibytes(&value.to_string_lossy());
    size.ok_or_else(|| malformed(NAME, &value, "a positive number of MiB, or a size such as 1G"))
}

/// A positive number of MiB, as in `256`, `256.0`, `1_024`, `256M` or `1 GiB`.
#[expect(clippy::cast_sign_loss, reason = "the number is positive")]
fn mebibytes(text: &str) -> Option<Bytes> {
    let text = word(text).replace('_', "");
    let number = text.trim_end_matches(char::is_alphabetic);
    let unit = match &text[number.len()..] {
        "" | "m" | "mb" | "mi" | "mib" => Bytes::mib(1),
        "g" | "gb" | "gi" | "gib" => Bytes::gib(1),
        _ => return None,
    };
    let count = number.trim().parse::<f64>().ok().filter(|&count| count > 0.0)?;
    Some(Bytes((count * f64::from(unit.0 as u32)) as usize))
}

fn flag(name: &str) -> Result<bool> {
    let Some(value) = variable(name) else { return Ok(false) };
    boolean(&value.to_string_lossy()).ok_or_else(|| malformed(name, &value, "0 or 1"))
}

fn boolean(text: &str) -> Option<bool> {
    match word(text).as_str() {
        "1" | "true" | "t" | "yes" | "y" | "on" | "enable" | "enabled" => Some(true),
        "0" | "false" | "f" | "no" | "n" | "off" | "disable" | "disabled" | "none" => Some(false),
        _ => None,
    }
}

fn word(text: &str) -> String {
    text.trim().to_lowercase()
}

/// No shell has expanded a `~` that comes from an environment file or from `configure`.
fn expand_home(path: PathBuf) -> PathBuf {
    match (path.strip_prefix("~"), env::home_dir()) {
        (Ok(rest), Some(home)) if !path.exists() => home.join(rest),
        _ => path,
    }
}

fn malformed(name: &str, value: &OsStr, expected: &str) -> Error {
    Error::InvalidArgument(format!("{name} is \"{}\"; use {expected}", value.display()))
}

/// The value without the spaces, line ends and quotes that environment files leave around it.
fn variable(name: &str) -> Option<OsString> {
    let value = env::var_os(name)?;
    let bare = match value.as_bytes().trim_ascii() {
        [b'"', inner @ .., b'"'] | [b'\'', inner @ .., b'\''] => inner,
        bare => bare,
    };
    (!bare.is_empty()).then(|| OsStr::from_bytes(bare).into())
}
