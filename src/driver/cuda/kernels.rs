//! Loading and launching `codec/kernels.ptx`.

use std::ffi::{CStr, c_void};
use std::ptr;

use bytemuck::Zeroable;
use cudarc::driver::sys::{CUfunction, CUstream};

use super::driver::{call, output};
use crate::base::error::Result;
use crate::base::units::{Address, Span};
use crate::codec::{Chunk, MAX_TASKS, RowLoad, Task};

const PTX: &str = concat!(include_str!("../../codec/kernels.ptx"), "\0");

/// What the PTX's `.target sm_70` and `.version 8.1` need. Driver 530 reports CUDA 12.1.
pub(super) const LEAST_CAPABILITY: i32 = 7;
pub(super) const LEAST_DRIVER: i32 = 12_010;

/// `CU_JIT_SPLIT_COMPILE`, which came with CUDA 13, and its number of threads. The driver then compiles
/// the kernels side by side, in half the time.
const SPLIT_COMPILE: (u32, usize) = (34, 8);
const LEAST_DRIVER_TO_SPLIT: i32 = 13_000;

/// These are `kThreads`, `kUnpackThreads` and `kPullBlocks` in the kernels' source.
const THREADS_PER_CHUNK: u32 = 512;
const UNPACK_THREADS: u32 = 128;
const PULL_BLOCKS: usize = 8;

#[derive(Clone, Copy)]
pub(super) struct Kernel {
    function: CUfunction,
    block: u32,
}

// SAFETY: a function may be launched from any thread in which its context is current.
unsafe impl Send for Kernel {}
// SAFETY: as above.
unsafe impl Sync for Kernel {}

pub(super) struct Kernels {
    pub survey: Kernel,
    pub pack: Kernel,
    pub unpack: Kernel,
    pub pull: Kernel,
    choose_slots: Kernel,
    fill_slots: Kernel,
    unpack_lines: Kernel,
}

impl Kernels {
    /// Has the driver compile the kernels for the current context.
    pub fn load(driver: i32) -> Result<Self> {
        let ((mut option, mut value), image) = (SPLIT_COMPILE, PTX.as_ptr().cast());
        let (options, values) = ((&raw mut option).cast(), (&raw mut value).cast());
        let count = (driver >= LEAST_DRIVER_TO_SPLIT).into();
        // SAFETY: the image and the names end in NUL, and there is at most one option.
        unsafe {
            let module =
                output(|module| call!(cuModuleLoadDataEx(module, image, count, options, values)))?;
            let kernel = |name: &CStr, block| {
                output(|kernel| call!(cuModuleGetFunction(kernel, module, name.as_ptr())))
                    .map(|function| Kernel { function, block })
            };
            Ok(Self {
                survey: kernel(c"tms_survey", THREADS_PER_CHUNK)?,
                pack: kernel(c"tms_pack", THREADS_PER_CHUNK)?,
                unpack: kernel(c"tms_unpack", UNPACK_THREADS)?,
                pull: kernel(c"tms_pull", THREADS_PER_CHUNK)?,
                choose_slots: kernel(c"tms_choose_slots", THREADS_PER_CHUNK)?,
                fill_slots: kernel(c"tms_fill_slots", THREADS_PER_CHUNK)?,
                unpack_lines: kernel(c"tms_unpack_lines", UNPACK_THREADS)?,
            })
        }
    }

    /// # Safety
    /// All that `load` names stays valid until the kernels have run.
    pub unsafe fn load_rows(&self, stream: CUstream, mut load: RowLoad) -> Result<()> {
        let (records, has_slots) = (load.most_steps * load.records_per_line, load.slot_count > 0);
        let arguments = &mut [ptr::from_mut(&mut load).cast()];
        // SAFETY: as the caller promises.
        unsafe {
            self.choose_slots.launch(stream, 1, arguments)?;
            if has_slots {
                self.fill_slots.launch(stream, records as usize, arguments)?;
            }
            self.unpack_lines.launch(stream, records as usize, arguments)
        }
    }
}

impl Kernel {
    /// # Safety
    /// This is the survey kernel, and the three arrays stay valid until it has run.
    pub unsafe fn survey(
        self,
        stream: CUstream,
        chunks: Span,
        key: Address,
        summaries: Address,
    ) -> Result<()> {
        let count = chunks.len().0 / size_of::<Chunk>();
        let mut values = [chunks.start.0, key.0, summaries.0];
        let mut arguments = values.each_mut().map(|value| ptr::from_mut(value).cast());
        // SAFETY: as the caller promises.
        unsafe { self.launch(stream, count, &mut arguments) }
    }

    /// # Safety
    /// This is the pull kernel, and both sides stay valid until it has run.
    pub unsafe fn pull(self, stream: CUstream, from: Span, to: Address) -> Result<()> {
        let mut values = [from.start.0, from.end.0, to.0];
        let mut arguments = values.each_mut().map(|value| ptr::from_mut(value).cast());
        // SAFETY: as the caller promises.
        unsafe { self.launch(stream, PULL_BLOCKS, &mut arguments) }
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
        chunks: usize,
        arguments: &mut [*mut c_void],
    ) -> Result<()> {
        let Self { function, block } = self;
        let grid = chunks as u32 * THREADS_PER_CHUNK / block;
        let (arguments, extra) = (arguments.as_mut_ptr(), ptr::null_mut());
        // SAFETY: the callers pass the arguments that the kernel declares.
        unsafe {
            call!(cuLaunchKernel(function, grid, 1, 1, block, 1, 1, 0, stream, arguments, extra))
        }
    }
}
