//! Loading and launching `codec/kernels.ptx`.

use std::ffi::{CStr, c_void};
use std::ptr;

use bytemuck::Zeroable;
use cudarc::driver::sys::{CUfunction, CUstream};

use super::driver::{call, output};
use crate::base::error::Result;
use crate::base::units::{Address, Span};
use crate::codec::{MAX_TASKS, Question, Task};

const PTX: &str = concat!(include_str!("../../codec/kernels.ptx"), "\0");
const THREADS: u32 = 512;

#[derive(Clone, Copy)]
pub(super) struct Kernel(CUfunction);

// SAFETY: a function may be launched from any thread in which its context is current.
unsafe impl Send for Kernel {}
// SAFETY: as above.
unsafe impl Sync for Kernel {}

pub(super) struct Kernels {
    pub survey: Kernel,
    pub pack: Kernel,
    pub unpack: Kernel,
}

impl Kernels {
    /// Has the driver compile the kernels for the current context.
    pub fn load() -> Result<Self> {
        // SAFETY: the image and the names end in NUL.
        unsafe {
            let module = output(|module| call!(cuModuleLoadData(module, PTX.as_ptr().cast())))?;
            let kernel = |name: &CStr| {
                output(|kernel| call!(cuModuleGetFunction(kernel, module, name.as_ptr())))
                    .map(Kernel)
            };
            Ok(Self {
                survey: kernel(c"tms_survey")?,
                pack: kernel(c"tms_pack")?,
                unpack: kernel(c"tms_unpack")?,
            })
        }
    }
}

impl Kernel {
    /// # Safety
    /// This is the survey kernel, and the three arrays stay valid until it has run.
    pub unsafe fn survey(
        self,
        stream: CUstream,
        questions: Span,
        key: Address,
        findings: Address,
    ) -> Result<()> {
        let blocks = questions.len().0 / size_of::<Question>();
        let mut values = [questions.start.0, key.0, findings.0];
        let mut arguments = values.each_mut().map(|value| ptr::from_mut(value).cast());
        // SAFETY: as the caller promises.
        unsafe { self.launch(stream, blocks, &mut arguments) }
    }

    /// Passes the tasks by value, so that a launch needs no buffer to outlive it.
    ///
    /// # Safety
    /// This is the pack or unpack kernel, and the tasks' buffers stay valid until it has run.
    pub unsafe fn run(self, stream: CUstream, tasks: &[Task]) -> Result<()> {
        let mut padded = [Task::zeroed(); MAX_TASKS];
        padded[..tasks.len()].copy_from_slice(tasks);
        // SAFETY: as the caller promises.
        unsafe { self.launch(stream, tasks.len(), &mut [padded.as_mut_ptr().cast()]) }
    }

    unsafe fn launch(
        self,
        stream: CUstream,
        blocks: usize,
        arguments: &mut [*mut c_void],
    ) -> Result<()> {
        let (x, arguments, extra) = (blocks as u32, arguments.as_mut_ptr(), ptr::null_mut());
        // SAFETY: the callers pass the arguments that the kernel declares.
        unsafe {
            call!(cuLaunchKernel(self.0, x, 1, 1, THREADS, 1, 1, 0, stream, arguments, extra))
        }
    }
}
