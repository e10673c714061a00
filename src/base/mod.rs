//! Units, errors, settings, span sets and the operating system.

pub mod clock;
pub mod error;
pub mod ids;
pub mod policy;
pub mod settings;
pub mod span_set;
pub mod stats;
pub mod system;
pub mod units;
pub mod watch;
