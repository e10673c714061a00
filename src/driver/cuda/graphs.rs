//! The graph that a stream is being captured into.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUgraph, CUstream, CUstreamCaptureStatus as Status};

use super::driver::{call, output};
use crate::base::error::{Error, Result};

pub(super) struct Capture {
    pub id: u64,
    graph: CUgraph,
}

impl Capture {
    /// # Safety
    /// The stream is live, and its context is current.
    pub unsafe fn of(stream: CUstream) -> Result<Option<Self>> {
        let mut status = Status::CU_STREAM_CAPTURE_STATUS_NONE;
        let mut capture = Self { id: 0, graph: null_mut() };
        let (id, graph, none) = (&raw mut capture.id, &raw mut capture.graph, null_mut());
        // SAFETY: as the caller promises, and the call only writes its outputs.
        unsafe {
            call!(cuStreamGetCaptureInfo_v2(stream, &raw mut status, id, graph, none, null_mut()))
        }?;
        match status {
            Status::CU_STREAM_CAPTURE_STATUS_NONE => Ok(None),
            Status::CU_STREAM_CAPTURE_STATUS_ACTIVE => Ok(Some(capture)),
            Status::CU_STREAM_CAPTURE_STATUS_INVALIDATED => {
                Err(Error::InvalidState("the CUDA graph capture has failed already".into()))
            }
        }
    }

    /// Makes `token` a user object of the graph. Each instance of the graph shares in that object.
    ///
    /// # Safety
    /// The capture has not ended, and its context is current.
    pub unsafe fn attach(&self, token: Arc<()>) -> Result<()> {
        unsafe extern "C" fn destroy(token: *mut c_void) {
            // SAFETY: the pointer came from `Arc::into_raw`, and is given back once.
            drop(unsafe { Arc::<()>::from_raw(token.cast()) });
        }
        let token = Arc::into_raw(token).cast_mut().cast();
        let flags = sys::CUuserObject_flags::CU_USER_OBJECT_NO_DESTRUCTOR_SYNC as u32;
        // SAFETY: as the caller promises. The object owns the token once it exists.
        unsafe {
            let object =
                output(|out| call!(cuUserObjectCreate(out, token, Some(destroy), 1, flags)))
                    .inspect_err(|_| destroy(token))?;
            let retained = call!(cuGraphRetainUserObject(self.graph, object, 1, 0));
            retained.and(call!(cuUserObjectRelease(object, 1)))
        }
    }
}
