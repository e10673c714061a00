//! Handles that a forked child inherits, and must leave alone.

use std::mem::ManuallyDrop;
use std::sync::Arc;

use crate::base::error::{Error, Result};
use crate::runtime::core::Core;

/// Something of this process's core. It leaks in a child, and once the process has begun to exit.
pub(crate) struct Owned<T> {
    value: Option<ManuallyDrop<T>>,
    core: &'static Arc<Core>,
}

impl<T> Owned<T> {
    pub fn new(value: T) -> Self {
        Self { value: Some(ManuallyDrop::new(value)), core: super::core() }
    }

    pub fn get(&self) -> Result<&T> {
        self.value.as_deref().filter(|_| Arc::ptr_eq(self.core, super::core())).ok_or_else(|| {
            Error::InvalidState("this handle belongs to the process that forked this one".into())
        })
    }

    /// The value, if it is to be cleaned up.
    pub fn take(&mut self) -> Option<T> {
        let is_ours = !super::is_exiting() && self.get().is_ok();
        self.value.take().filter(|_| is_ours).map(ManuallyDrop::into_inner)
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        self.take();
    }
}
