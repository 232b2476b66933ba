//! Owning something of the driver's, and giving it back at a safe time.

use std::{ffi::c_void, mem::ManuallyDrop};

use cudarc::driver::sys::{self, CUresult};
use derive_more::Deref;

use super::{Context, Current, ask, check};
use crate::Result;

/// The driver's name for something.
#[derive(Clone, Copy, Deref)]
pub(super) struct Handle<T: Copy>(pub T);

// SAFETY: the driver lets any thread use any handle.
unsafe impl<T: Copy> Send for Handle<T> {}
// SAFETY: it also serialises calls, but for those on a graph, whose owners do that.
unsafe impl<T: Copy> Sync for Handle<T> {}

/// What the call that frees something does about queued work that uses it.
#[derive(PartialEq)]
pub(super) enum Freeing {
    Defers,
    WaitsForAllStreams,
    Ignores,
}

pub(super) trait Resource: Copy + 'static {
    const FREEING: Freeing;
    const FREE: unsafe fn(Self) -> CUresult;
}

macro_rules! resources {
    ($($handle:ty => $free:ident $freeing:ident,)*) => {$(
        impl Resource for $handle {
            const FREEING: Freeing = Freeing::$freeing;
            // SAFETY: the constant is unsafe to call, on the driver's own terms.
            const FREE: unsafe fn(Self) -> CUresult = |handle| unsafe { sys::$free(handle) };
        }
    )*};
}

resources! {
    sys::CUevent => cuEventDestroy_v2 Defers,
    sys::CUstream => cuStreamDestroy_v2 Defers,
    sys::CUgraph => cuGraphDestroy Defers,
    sys::CUgraphExec => cuGraphExecDestroy Defers,
    sys::CUdeviceptr => cuMemFree_v2 WaitsForAllStreams,
    *mut c_void => cuMemFreeHost WaitsForAllStreams,
    sys::CUmodule => cuModuleUnload Ignores,
}

/// It may be dropped at any time, as a host's garbage collector does, also during a capture.
#[derive(Deref)]
pub(super) struct Owned<T: Resource> {
    context: &'static Context,
    #[deref(forward)]
    handle: Handle<T>,
}

impl<T: Resource> Owned<T> {
    /// # Safety
    /// If `make` succeeds, it has written a new handle that nothing else frees.
    pub unsafe fn new(
        current: &Current,
        action: &str,
        make: impl FnOnce(*mut T) -> CUresult,
    ) -> Result<Self> {
        // SAFETY: a handle may be null.
        Ok(Self { context: current.context, handle: Handle(unsafe { ask(action, make) }?) })
    }
}

impl<T: Resource> Drop for Owned<T> {
    fn drop(&mut self) {
        let (context, handle) = (self.context, self.handle);
        let free = move |current: &Current| {
            // If the work cannot be waited for, leaking is the safe choice.
            if T::FREEING == Freeing::Ignores {
                wait_for_all_streams(current)?;
            }
            // SAFETY: it is ours, is not used again, and outlives any work that uses it.
            check("free a resource", unsafe { T::FREE(*handle) })
        };
        release(context, T::FREEING, free);
    }
}

/// Whatever keeps some of a host's memory valid. Dropping it waits for queued work, since the host
/// may then hand that memory to another stream.
pub(crate) struct Loan {
    context: &'static Context,
    owner: Option<Box<dyn Send + Sync>>,
}

impl Loan {
    pub fn new(context: &'static Context, owner: Box<dyn Send + Sync>) -> Self {
        Self { context, owner: Some(owner) }
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        let owner = ManuallyDrop::new(self.owner.take());
        release(self.context, Freeing::Ignores, move |current| {
            wait_for_all_streams(current).map(|()| drop(ManuallyDrop::into_inner(owner)))
        });
    }
}

fn release(
    context: &'static Context,
    freeing: Freeing,
    free: impl FnOnce(&Current) -> Result<()> + Send + 'static,
) {
    let release = move || {
        if let Err(error) = context.enter().and_then(|it| it.beside_captures(|| free(&it))) {
            tracing::debug!(%error, "GPU resources were not freed");
        }
    };
    if freeing == Freeing::Defers {
        release();
    } else if let Ok(current) = context.enter() {
        current.free_unless_stalled(release);
    }
}

/// Freeing memory is the one way to do so that spares a host's capture.
fn wait_for_all_streams(current: &Current) -> Result<()> {
    let mut scrap = 0;
    // SAFETY: the context is current, and the driver writes one address.
    match unsafe { sys::cuMemAlloc_v2(&mut scrap, 1) }.result() {
        // SAFETY: nothing has used the memory.
        Ok(()) => check("finish the queued work", unsafe { sys::cuMemFree_v2(scrap) }),
        Err(_) => current.synchronize(),
    }
}
