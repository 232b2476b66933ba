//! Memory that others see: a GPU's from another GPU, and the host's from a GPU.

use std::{ffi::c_void, ptr};

use cudarc::driver::sys::{self, CUresult};

use super::{Context, Current, check};
use crate::Result;

impl Current {
    /// Lets this GPU's kernels use another's memory, for the life of the process.
    pub fn reach(&self, peer: &Context) -> Result<()> {
        if peer.ordinal == self.context.ordinal {
            return Ok(());
        }
        // SAFETY: both contexts are retained, and 0 is the only valid flag.
        match unsafe { sys::cuCtxEnablePeerAccess(peer.handle, 0) } {
            CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED => Ok(()),
            status => {
                let (from, to) = (self.context.ordinal, peer.ordinal);
                check(&format!("let GPU {from} reach the memory of GPU {to}"), status)
            }
        }
    }
}

/// A value in host memory that kernels can write. Dropping it waits for queued work.
pub(crate) struct Mapped<T> {
    context: &'static Context,
    host: *mut T,
    /// Where kernels find it.
    pub address: u64,
}

// SAFETY: any thread may free it, and it hands out only shared references.
unsafe impl<T: Sync> Send for Mapped<T> {}
// SAFETY: as above.
unsafe impl<T: Sync> Sync for Mapped<T> {}

impl<T: Default> Mapped<T> {
    pub fn new(current: &Current) -> Result<Self> {
        let (action, mut host) = ("map host memory", ptr::null_mut::<c_void>());
        // SAFETY: the context is current, and the driver writes one address.
        check(action, unsafe {
            sys::cuMemHostAlloc(&mut host, size_of::<T>(), sys::CU_MEMHOSTALLOC_DEVICEMAP)
        })?;
        let mut mapped = Self { context: current.context, host: host.cast(), address: 0 };
        // SAFETY: the memory is new and large enough, and the driver aligns it for any type.
        unsafe { mapped.host.write(T::default()) };
        // SAFETY: the memory is mapped, and the driver writes one address.
        check(action, unsafe { sys::cuMemHostGetDevicePointer_v2(&mut mapped.address, host, 0) })?;
        Ok(mapped)
    }

    /// What kernels write of it must be atomic.
    pub fn get(&self) -> &T {
        // SAFETY: `new` initialised it, and it lives as long as `self`.
        unsafe { &*self.host }
    }
}

impl<T> Drop for Mapped<T> {
    fn drop(&mut self) {
        // SAFETY: the memory is ours, and no work is left that could use it.
        self.context.release_when_idle(|| unsafe { sys::cuMemFreeHost(self.host.cast()) });
    }
}
