//! Unpredictable bytes, from the kernel.

use rustix::io::retry_on_intr;
use rustix::rand::{GetRandomFlags, getrandom};

use crate::base::error::{Error, Result};

pub(crate) fn fill(mut unfilled: &mut [u8]) -> Result<()> {
    while !unfilled.is_empty() {
        let filled = retry_on_intr(|| getrandom(&mut *unfilled, GetRandomFlags::empty()))
            .map_err(Error::system("getrandom"))?;
        unfilled = &mut unfilled[filled..];
    }
    Ok(())
}
