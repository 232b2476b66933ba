//! A GPU's primary context, and making it current.

use std::{
    collections::BTreeMap,
    ffi::CStr,
    marker::PhantomData,
    ptr,
    sync::{Mutex, OnceLock, PoisonError, RwLock, RwLockWriteGuard},
};

use cudarc::driver::sys::{self, CUdevice_attribute::*};
use nibble_moe_codegen::Target;

use super::check;
use crate::{Error, Result, lock};

/// The first driver with `cuLaunchKernelEx` and an NVRTC that knows C++20.
const OLDEST_DRIVER: u32 = 12;

/// The primary context of one GPU, which hosts such as PyTorch share. It is retained for the life
/// of the process, as the CUDA runtime retains it.
pub(crate) struct Context {
    handle: sys::CUcontext,
    pub ordinal: usize,
    pub name: String,
    /// The newest major version of CUDA that the driver runs.
    pub driver_major: u32,
    compute_capability: (u32, u32),
    sm_count: u32,
    /// Waiting for the whole context would abort a capture on any thread, so the two take turns.
    capturing: RwLock<()>,
}

// SAFETY: a context may be current on any number of threads at once.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Context {
    /// Starts CUDA, if this is the first call, and retains the GPU's primary context.
    pub fn get(ordinal: usize) -> Result<&'static Self> {
        static CONTEXTS: Mutex<BTreeMap<usize, &'static Context>> = Mutex::new(BTreeMap::new());
        let mut contexts = lock(&CONTEXTS);
        if let Some(context) = contexts.get(&ordinal) {
            return Ok(context);
        }
        let context = Box::leak(Box::new(Self::retain(ordinal)?));
        contexts.insert(ordinal, context);
        Ok(context)
    }

    fn retain(ordinal: usize) -> Result<Self> {
        let driver_major = start_driver()?;
        let mut count = 0;
        // SAFETY: the driver is started, and writes one integer.
        check("count the GPUs", unsafe { sys::cuDeviceGetCount(&mut count) })?;
        let Some(index) = i32::try_from(ordinal).ok().filter(|&index| index < count) else {
            return Err(Error::Device(format!(
                "there is no CUDA device {ordinal}: this process sees {count}, numbered from 0"
            )));
        };

        let mut device = 0;
        // SAFETY: the index is in range, and the driver writes one handle.
        check("open the GPU", unsafe { sys::cuDeviceGet(&mut device, index) })?;
        let attribute = |attribute| {
            let mut value = 0;
            // SAFETY: the device is valid, and the driver writes one integer.
            let status = unsafe { sys::cuDeviceGetAttribute(&mut value, attribute, device) };
            check("describe the GPU", status).map(|()| value.unsigned_abs())
        };
        let compute_capability = (
            attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
            attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
        );
        let sm_count = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?;

        let mut name = [0u8; 256];
        // SAFETY: the driver writes at most the 255 bytes that it is offered.
        let status = unsafe { sys::cuDeviceGetName(name.as_mut_ptr().cast(), 255, device) };
        check("name the GPU", status)?;
        let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into();

        let mut handle = ptr::null_mut();
        // SAFETY: the device is valid, and the driver writes one handle.
        check("create a context", unsafe { sys::cuDevicePrimaryCtxRetain(&mut handle, device) })?;
        let capturing = RwLock::default();
        Ok(Self { handle, ordinal, name, driver_major, compute_capability, sm_count, capturing })
    }

    /// What kernels are generated for, if there are any for this GPU.
    pub fn target(&self) -> Result<Target> {
        Target::of_device(self.compute_capability.0, self.compute_capability.1, self.sm_count)
    }

    /// Makes the context current on this thread until the guard is dropped.
    pub fn enter(&'static self) -> Result<Current> {
        // SAFETY: the context is never released.
        check("enter the GPU's context", unsafe { sys::cuCtxPushCurrent_v2(self.handle) })?;
        Ok(Current { context: self, _this_thread: PhantomData })
    }

    /// Frees what queued work may be using, after that work. If it cannot be waited for, leaking
    /// is the safe choice.
    pub(super) fn release_when_idle(&'static self, release: impl FnOnce() -> sys::CUresult) {
        let released = self.enter().and_then(|current| {
            current.synchronize()?;
            let _no_capture = self.capturing.read().unwrap_or_else(PoisonError::into_inner);
            check("free a resource", release())
        });
        if let Err(error) = released {
            tracing::debug!(%error, "GPU resources were not freed");
        }
    }

    /// Destroys a handle that the driver itself keeps until queued work is done with it.
    pub(super) fn release(&'static self, release: impl FnOnce() -> sys::CUresult) {
        if let Err(error) = self.enter().and_then(|_current| check("free a handle", release())) {
            tracing::debug!(%error, "a GPU handle was not freed");
        }
    }

    /// Keeps other threads from waiting for the whole context.
    pub(super) fn reserve_for_capture(&self) -> RwLockWriteGuard<'_, ()> {
        self.capturing.write().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Proof that a context is current on this thread. Dropping it restores the caller's context.
pub(crate) struct Current {
    pub context: &'static Context,
    _this_thread: PhantomData<*const ()>,
}

impl Current {
    /// Waits for the work on every stream of the context, the host's included.
    pub fn synchronize(&self) -> Result<()> {
        let _no_capture = self.context.capturing.read().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: the context is current.
        check("finish the queued work", unsafe { sys::cuCtxSynchronize() })
    }
}

impl Drop for Current {
    fn drop(&mut self) {
        let mut popped = ptr::null_mut();
        // SAFETY: this undoes the push that made the guard, on the same thread.
        unsafe { sys::cuCtxPopCurrent_v2(&mut popped) };
    }
}

/// Loads and initialises the driver, and returns its major CUDA version.
fn start_driver() -> Result<u32> {
    const WAY_OUT: &str = "or use the CPU device";
    // cudarc panics if the library or a symbol is missing, so look before it does.
    static DRIVER: OnceLock<Option<libloading::Library>> = OnceLock::new();
    // SAFETY: the driver's initialisers have no preconditions, and it is never unloaded.
    if DRIVER.get_or_init(|| unsafe { libloading::Library::new("libcuda.so.1") }.ok()).is_none() {
        return Err(Error::Device(format!(
            "there is no NVIDIA driver: libcuda.so.1 could not be loaded; install a driver for \
             CUDA {OLDEST_DRIVER} or later, {WAY_OUT}"
        )));
    }
    // SAFETY: the library is present, and 0 is the only valid flag.
    check("start", unsafe { sys::cuInit(0) }).map_err(|error| {
        Error::Device(format!("{error}; check `nvidia-smi` and CUDA_VISIBLE_DEVICES, {WAY_OUT}"))
    })?;
    let mut version = 0;
    // SAFETY: the driver writes one integer.
    check("report its version", unsafe { sys::cuDriverGetVersion(&mut version) })?;
    let major = version.unsigned_abs() / 1000;
    if major < OLDEST_DRIVER {
        return Err(Error::Device(format!(
            "the NVIDIA driver supports CUDA {major}; install one for CUDA {OLDEST_DRIVER} or \
             later, {WAY_OUT}"
        )));
    }
    Ok(major)
}
