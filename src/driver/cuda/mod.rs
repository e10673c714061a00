//! CUDA tensors, through the driver's virtual memory management.

mod driver;
mod graphs;
mod kernels;

use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use cudarc::driver::sys::{
    self, CUdevice, CUdevice_attribute as Attribute, CUevent,
    CUmemAllocationHandleType as HandleType, CUmemLocation, CUmemLocationType as Location,
    CUresult, CUstream,
};
use parking_lot::RwLock;

use self::driver::{Context, call, check, output};
use self::graphs::Capture;
use self::kernels::Kernels;
use super::{
    Backend, DeviceId, Handle, PAGE, Place, RESERVATION_UNIT, RawEvent, Stream, Traits, Work,
};
use crate::base::error::{Error, Result};
use crate::base::system::headroom;
use crate::base::units::{Address, Bytes, Span};

const DESCRIPTOR: HandleType = HandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

/// The back end for one [`DeviceId::Cuda`].
pub struct CudaBackend {
    index: u8,
    context: Context,
    /// The device has no memory of its own, and takes the host's.
    is_integrated: bool,
    /// New memory asks for fabric handles, with which other libraries share it between hosts.
    asks_for_fabric: AtomicBool,
    /// The devices that can reach this one's memory, itself first.
    readers: RwLock<Vec<(CUdevice, Context)>>,
    kernels: OnceLock<Kernels>,
}

impl CudaBackend {
    /// Loads the driver and checks that the device can do what the core needs.
    pub fn open(index: u8) -> Result<Self> {
        driver::load()?;
        let device = CUdevice::from(index);
        // SAFETY: the call only writes its output.
        let count = output(|count| unsafe { call!(cuDeviceGetCount(count)) })?;
        if device >= count {
            return Err(Error::NoDriver(format!("there is no cuda:{index} among {count} devices")));
        }
        let vmm = Attribute::CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED;
        if attribute(device, vmm)? == 0 || !maps_pages(&properties(device)?)? {
            return Err(Error::NoDriver(format!("cuda:{index} cannot map memory in 2 MiB pages")));
        }
        let context = Context::retain(device)?;
        let readers = RwLock::new(vec![(device, context)]);
        let is_integrated = attribute(device, Attribute::CU_DEVICE_ATTRIBUTE_INTEGRATED)? != 0;
        let asks_for_fabric = offers_fabric(device).unwrap_or(false).into();
        Ok(Self {
            index,
            context,
            is_integrated,
            asks_for_fabric,
            readers,
            kernels: OnceLock::new(),
        })
    }

    fn device(&self) -> CUdevice {
        self.index.into()
    }

    fn kernels(&self) -> Result<&Kernels> {
        self.kernels.get().ok_or_else(|| Error::Internal("the kernels are not loaded".into()))
    }

    /// As [`check`], for a call that needs `wanted` bytes of the device.
    fn check_room(&self, call: &'static str, wanted: Bytes, result: CUresult) -> Result<()> {
        if result != CUresult::CUDA_ERROR_OUT_OF_MEMORY {
            return check(call, result);
        }
        let device = DeviceId::Cuda(self.index);
        Err(Error::OutOfMemory { device, wanted, available: self.available() })
    }

    fn grant(&self, span: Span, readers: &[(CUdevice, Context)]) -> Result<()> {
        let access = readers.iter().map(|&(device, _)| sys::CUmemAccessDesc {
            location: on_device(device),
            flags: sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
        });
        let access: Vec<_> = access.collect();
        let (start, len) = raw(span);
        // SAFETY: the driver validates the range.
        let result = unsafe { sys::cuMemSetAccess(start, len, access.as_ptr(), access.len()) };
        self.check_room("cuMemSetAccess", span.len(), result)
    }
}

impl Backend for CudaBackend {
    fn traits(&self) -> Traits {
        Traits::GPU
    }

    /// The UUID, as `nvidia-smi` writes it.
    fn identity(&self) -> Result<String> {
        let mut uuid = sys::CUuuid { bytes: [0; 16] };
        // SAFETY: the call only writes its output.
        unsafe { call!(cuDeviceGetUuid_v2(&raw mut uuid, self.device())) }?;
        let digits = format!("{:032x}", u128::from_be_bytes(bytemuck::cast(uuid.bytes)));
        Ok(format!(
            "GPU-{}",
            [0..8, 8..12, 12..16, 16..20, 20..32].map(|range| &digits[range]).join("-")
        ))
    }

    fn available(&self) -> Bytes {
        if self.is_integrated {
            // The driver's figure leaves out the page cache, which the kernel gives up when asked.
            return headroom::available();
        }
        let mut total = 0;
        // SAFETY: the call only writes its outputs.
        let free = || output(|free| unsafe { call!(cuMemGetInfo_v2(free, &raw mut total)) });
        self.context.run(free).map_or(Bytes::ZERO, Bytes)
    }

    fn reserve(&self, len: Bytes) -> Result<Span> {
        let start = self.context.run(|| {
            output(|start| {
                // SAFETY: the driver picks an unused range.
                let result =
                    unsafe { sys::cuMemAddressReserve(start, len.0, RESERVATION_UNIT.0, 0, 0) };
                self.check_room("cuMemAddressReserve", len, result)
            })
        })?;
        Ok(Span::new(Address(start as usize), len))
    }

    unsafe fn unreserve(&self, span: Span) {
        let (start, len) = raw(span);
        // SAFETY: as the caller promises.
        let _ = self.context.run(|| unsafe { call!(cuMemAddressFree(start, len)) });
    }

    fn create(&self, len: Bytes, place: Place) -> Result<Handle> {
        let mut properties = properties(self.device())?;
        if place == Place::Host {
            let node = attribute(self.device(), Attribute::CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID)?;
            let type_ = Location::CU_MEM_LOCATION_TYPE_HOST_NUMA;
            properties.location = CUmemLocation { type_, id: node.max(0) };
            properties.allocFlags.gpuDirectRDMACapable = 0;
            properties.requestedHandleTypes = HandleType::CU_MEM_HANDLE_TYPE_NONE;
        }
        let create = |properties| {
            // SAFETY: the call only writes its output.
            let create = |out| match unsafe {
                sys::cuMemCreate(out, len.0, &raw const properties, 0)
            } {
                CUresult::CUDA_ERROR_OUT_OF_MEMORY if place == Place::Host => {
                    Err(Error::OutOfHostMemory { wanted: len, available: headroom::available() })
                }
                result => self.check_room("cuMemCreate", len, result),
            };
            self.context.run(|| output(create)).map(Handle)
        };
        if place == Place::Host || !self.asks_for_fabric.load(Relaxed) {
            return create(properties);
        }
        // A device offers fabric handles even to a user who has no IMEX channel, and then refuses them.
        create(with_fabric(properties)).or_else(|refusal| {
            let handle = create(properties)?;
            if matches!(refusal, Error::Driver { .. }) {
                tracing::info!("memory on cuda:{} gets no fabric handles: {refusal}", self.index);
                self.asks_for_fabric.store(false, Relaxed);
            }
            Ok(handle)
        })
    }

    fn release(&self, handle: Handle) {
        // SAFETY: the driver keeps memory alive while it is mapped.
        let _ = self.context.run(|| unsafe { call!(cuMemRelease(handle.0)) });
    }

    fn export(&self, handle: Handle) -> Result<OwnedFd> {
        // SAFETY: the call only writes its output, a new descriptor that is ours to close.
        self.context.run(|| unsafe {
            let export = |out: *mut RawFd| {
                call!(cuMemExportToShareableHandle(out.cast(), handle.0, DESCRIPTOR, 0))
            };
            output(export).map(|raw| OwnedFd::from_raw_fd(raw))
        })
    }

    fn import(&self, descriptor: BorrowedFd<'_>) -> Result<Handle> {
        // The driver takes the number itself in place of a pointer.
        let raw = std::ptr::without_provenance_mut(descriptor.as_raw_fd().cast_unsigned() as usize);
        // SAFETY: the driver validates the descriptor, and leaves it open.
        let import = |out| unsafe { call!(cuMemImportFromShareableHandle(out, raw, DESCRIPTOR)) };
        self.context.run(|| output(import)).map(Handle)
    }

    unsafe fn map(&self, handle: Handle, span: Span) -> Result<()> {
        let (start, len) = raw(span);
        // SAFETY: the caller has reserved the span, and nothing can use it before it is granted.
        self.context.run(|| unsafe {
            self.check_room("cuMemMap", span.len(), sys::cuMemMap(start, len, 0, handle.0, 0))?;
            self.grant(span, &self.readers.read()).inspect_err(|_| _ = sys::cuMemUnmap(start, len))
        })
    }

    unsafe fn unmap(&self, span: Span) -> Result<()> {
        let (start, len) = raw(span);
        // SAFETY: as the caller promises.
        self.context.run(|| unsafe { call!(cuMemUnmap(start, len)) })
    }

    fn share(&self, peer: DeviceId, mapped: &[Span]) -> Result<()> {
        let DeviceId::Cuda(peer) = peer else { return Ok(()) };
        let reader = (peer.into(), Context::retain(peer.into())?);
        self.context.run(|| mapped.iter().try_for_each(|&span| self.grant(span, &[reader])))?;
        let mut readers = self.readers.write();
        if readers.iter().all(|known| known.0 != reader.0) {
            readers.push(reader);
        }
        Ok(())
    }

    fn synchronize(&self) -> Result<()> {
        let readers = self.readers.read().clone();
        // SAFETY: the call takes no arguments.
        let wait = || unsafe { call!(cuCtxSynchronize()) };
        readers.iter().try_for_each(|(_, context)| context.run(wait))
    }

    fn create_stream(&self) -> Result<Stream> {
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // The link idles while a short kernel of ours waits behind a model's long ones. The driver
        // clamps this priority to its highest.
        let priority = -100;
        // SAFETY: the call only writes its output.
        let create =
            || output(|out| unsafe { call!(cuStreamCreateWithPriority(out, flags, priority)) });
        self.context.run(create).map(|stream| Stream(Address::of(stream).0))
    }

    fn destroy_stream(&self, stream: Stream) {
        // SAFETY: the stream came from `create_stream`.
        let _ = self.context.run(|| unsafe { call!(cuStreamDestroy_v2(stream.raw())) });
    }

    unsafe fn submit(&self, stream: Stream, work: Work<'_>) -> Result<()> {
        let stream = stream.raw();
        // SAFETY: as the caller promises.
        self.context.run(|| unsafe {
            match work {
                Work::Copy(from, to) => {
                    let (from, len) = raw(from);
                    call!(cuMemcpyAsync(to.0 as u64, from, len, stream))
                }
                Work::Pull(from, to) => self.kernels()?.pull.pull(stream, from, to),
                Work::Fill(span, byte) => {
                    let (start, len) = raw(span);
                    call!(cuMemsetD8Async(start, byte, len, stream))
                }
                Work::Survey { chunks, key, summaries } => {
                    self.kernels()?.survey.survey(stream, chunks, key.start, summaries)
                }
                Work::Pack(tasks) => self.kernels()?.pack.run(stream, tasks),
                Work::Unpack(tasks) => self.kernels()?.unpack.run(stream, tasks),
                Work::LoadRows(load) => self.kernels()?.load_rows(stream, *load),
            }
        })
    }

    fn finish(&self, stream: Stream) -> Result<()> {
        // SAFETY: the stream is live.
        self.context.run(|| unsafe { call!(cuStreamSynchronize(stream.raw())) })
    }

    fn record(&self, stream: Stream) -> Result<RawEvent> {
        let flags = sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        // SAFETY: the stream is live, and the event is ours.
        self.context.run(|| unsafe {
            let event = output(|event| call!(cuEventCreate(event, flags)))?;
            call!(cuEventRecord(event, stream.raw()))
                .inspect_err(|_| _ = sys::cuEventDestroy_v2(event))?;
            Ok(RawEvent(Address::of(event).0))
        })
    }

    fn has_passed(&self, event: &RawEvent) -> Result<bool> {
        // SAFETY: the event came from `record`.
        self.context.run(|| match unsafe { sys::cuEventQuery(event.raw()) } {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            result => check("cuEventQuery", result).map(|()| true),
        })
    }

    fn finish_before(&self, event: &RawEvent) -> Result<()> {
        // SAFETY: the event came from `record`.
        self.context.run(|| unsafe { call!(cuEventSynchronize(event.raw())) })
    }

    fn wait(&self, stream: Stream, event: &RawEvent) -> Result<()> {
        // SAFETY: the stream is live, and the event came from `record`.
        self.context.run(|| unsafe { call!(cuStreamWaitEvent(stream.raw(), event.raw(), 0)) })
    }

    fn destroy_event(&self, event: RawEvent) {
        // SAFETY: the event came from `record`.
        let _ = self.context.run(|| unsafe { call!(cuEventDestroy_v2(event.raw())) });
    }

    fn capture_on(&self, stream: Stream) -> Result<Option<u64>> {
        // SAFETY: the stream is live.
        Ok(self.context.run(|| unsafe { Capture::of(stream.raw()) })?.map(|capture| capture.id))
    }

    fn attach_to_capture(&self, stream: Stream, token: Arc<()>) -> Result<()> {
        // SAFETY: the stream is live, and only the calling thread would end its capture.
        self.context.run(|| unsafe {
            Capture::of(stream.raw())?.map_or(Ok(()), |capture| capture.attach(token))
        })
    }

    unsafe fn pin(&self, span: Span, may_be_read_only: bool) -> Result<()> {
        // SAFETY: as the caller promises.
        let register = |flags| unsafe { register(span, flags) };
        // Linux lets a device write neither to a read-only mapping nor to a file's own pages.
        let fall_back = |error| {
            if !may_be_read_only || register(sys::CU_MEMHOSTREGISTER_READ_ONLY).is_err() {
                return Err(error);
            }
            tracing::warn!("{} are pinned for copies to the GPU only: {error}", span.len());
            Ok(())
        };
        self.context.run(|| register(0).or_else(fall_back))
    }

    unsafe fn pin_file(&self, span: Span) -> Result<()> {
        // The driver locks nothing for such a device, which would then fault as the host does.
        let shares = Attribute::CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES;
        if attribute(self.device(), shares)? != 0 {
            return Err(Error::InvalidArgument("the device uses the host's page tables".into()));
        }
        // SAFETY: as the caller promises.
        self.context.run(|| unsafe { register(span, sys::CU_MEMHOSTREGISTER_READ_ONLY) })
    }

    fn unpin(&self, span: Span) {
        // SAFETY: the driver validates the address.
        let _ = self.context.run(|| unsafe { call!(cuMemHostUnregister(span.start.as_ptr())) });
    }

    fn load_kernels(&self) -> Result<()> {
        if self.kernels.get().is_some() {
            return Ok(());
        }
        let lacks = |what: &str| Err(Error::NoDriver(format!("tms's kernels need {what}")));
        // With no room for staging, a kernel reads pinned memory at its host address.
        if !shares_host_addresses(self.device())? {
            return lacks("a device that reads pinned memory at its host address, unlike WSL2's");
        }
        // SAFETY: the call only writes its output.
        let driver = output(|version| unsafe { call!(cuDriverGetVersion(version)) })?;
        let loaded = self.context.run(|| Kernels::load(driver));
        let Err(error) = loaded.map(|all| _ = self.kernels.set(all)) else { return Ok(()) };
        let major = Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR;
        if attribute(self.device(), major)? < kernels::LEAST_CAPABILITY {
            return lacks("a card of compute capability 7.0 or later");
        }
        if driver < kernels::LEAST_DRIVER {
            return lacks("driver 530 or later");
        }
        Err(error)
    }
}

impl Stream {
    fn raw(self) -> CUstream {
        Address(self.0).as_ptr()
    }
}

impl RawEvent {
    fn raw(&self) -> CUevent {
        Address(self.0).as_ptr()
    }
}

fn raw(span: Span) -> (sys::CUdeviceptr, usize) {
    (span.start.0 as u64, span.len().0)
}

/// # Safety
/// `span` stays mapped until it is unregistered.
unsafe fn register(span: Span, flags: u32) -> Result<()> {
    let flags = flags | sys::CU_MEMHOSTREGISTER_PORTABLE | sys::CU_MEMHOSTREGISTER_DEVICEMAP;
    // SAFETY: as the caller promises.
    unsafe { call!(cuMemHostRegister_v2(span.start.as_ptr(), span.len().0, flags)) }
}

fn attribute(device: CUdevice, which: Attribute) -> Result<i32> {
    // SAFETY: the call only writes its output.
    output(|value| unsafe { call!(cuDeviceGetAttribute(value, which, device)) })
}

fn shares_host_addresses(device: CUdevice) -> Result<bool> {
    let shares = Attribute::CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM;
    Ok(attribute(device, shares)? != 0)
}

fn on_device(device: CUdevice) -> CUmemLocation {
    CUmemLocation { type_: Location::CU_MEM_LOCATION_TYPE_DEVICE, id: device }
}

fn properties(device: CUdevice) -> Result<sys::CUmemAllocationProp> {
    // Network cards can read what `cudaMalloc` returns, and NCCL counts on that.
    let rdma = Attribute::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED;
    // WSL2's driver may offer that and then fail to map the memory. Its host addresses give it away.
    let has_rdma = attribute(device, rdma)? != 0 && shares_host_addresses(device)?;
    // Memory cannot be made shareable later.
    let descriptors = Attribute::CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED;
    let is_shareable = attribute(device, descriptors)? != 0;
    Ok(sys::CUmemAllocationProp {
        type_: sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
        requestedHandleTypes: if is_shareable {
            DESCRIPTOR
        } else {
            HandleType::CU_MEM_HANDLE_TYPE_NONE
        },
        location: on_device(device),
        win32HandleMetaData: std::ptr::null_mut(),
        allocFlags: sys::CUmemAllocationProp_st__bindgen_ty_1 {
            compressionType: 0,
            gpuDirectRDMACapable: has_rdma.into(),
            usage: 0,
            reserved: [0; 4],
        },
    })
}

fn with_fabric(mut properties: sys::CUmemAllocationProp) -> sys::CUmemAllocationProp {
    properties.requestedHandleTypes.0 |= HandleType::CU_MEM_HANDLE_TYPE_FABRIC.0;
    properties
}

/// This fails under a driver that is older than fabric handles.
fn offers_fabric(device: CUdevice) -> Result<bool> {
    let fabric = Attribute::CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED;
    Ok(attribute(device, fabric)? != 0 && maps_pages(&with_fabric(properties(device)?))?)
}

/// Whether memory with these properties can be mapped a page at a time.
fn maps_pages(properties: &sys::CUmemAllocationProp) -> Result<bool> {
    let least = sys::CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
    // SAFETY: the call only writes its output.
    let ask = |size| unsafe { call!(cuMemGetAllocationGranularity(size, properties, least)) };
    Ok(PAGE.0.is_multiple_of(output(ask)?))
}
