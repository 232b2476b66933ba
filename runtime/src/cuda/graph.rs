//! Stream capture, and the executable graph that it gives.

use std::{ptr, sync::Mutex};

use cudarc::driver::sys;

use super::{Context, Current, Queue, check};
use crate::{Result, lock};

/// An instantiated CUDA graph. It owns nothing that its kernels use.
pub(crate) struct GraphExec {
    context: &'static Context,
    /// Graph objects are the one part of the driver that is not thread-safe.
    handle: Mutex<sys::CUgraphExec>,
}

// SAFETY: any thread may use a graph, one at a time.
unsafe impl Send for GraphExec {}
// SAFETY: the mutex admits one thread at a time.
unsafe impl Sync for GraphExec {}

impl GraphExec {
    /// Captures what `enqueue` launches. It must not wait, allocate or free.
    pub fn capture(current: &Current, enqueue: impl FnOnce(&Queue) -> Result<()>) -> Result<Self> {
        let queue = Queue::new(current)?;
        let reserved = current.context.reserve_for_capture();
        // In the global mode, other threads could not allocate meanwhile.
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        // SAFETY: the stream is new and ours, and the context is current.
        check("begin a capture", unsafe { sys::cuStreamBeginCapture_v2(queue.handle, mode) })?;
        let queued = enqueue(&queue);
        let mut graph = ptr::null_mut();
        // SAFETY: this thread began the capture, and the driver writes one handle.
        let ended = unsafe { sys::cuStreamEndCapture(queue.handle, &mut graph) };
        drop(reserved);

        let mut handle = ptr::null_mut();
        let instantiated = queued.and(check("end a capture", ended)).and_then(|()| {
            // SAFETY: the capture succeeded, so the graph is valid.
            let status = unsafe { sys::cuGraphInstantiateWithFlags(&mut handle, graph, 0) };
            check("instantiate a graph", status)
        });
        if !graph.is_null() {
            // SAFETY: the graph is ours, and an instance does not depend on it.
            unsafe { sys::cuGraphDestroy(graph) };
        }
        instantiated.map(|()| Self { context: current.context, handle: Mutex::new(handle) })
    }

    /// # Safety
    /// The modules and memory that were captured outlive the run.
    pub unsafe fn launch(&self, _: &Current, queue: &Queue) -> Result<()> {
        let handle = lock(&self.handle);
        // SAFETY: by the caller's terms, and the context is current.
        check("launch a graph", unsafe { sys::cuGraphLaunch(*handle, queue.handle) })
    }
}

impl Drop for GraphExec {
    fn drop(&mut self) {
        // SAFETY: the graph is ours, and is not used again.
        self.context.release(|| unsafe { sys::cuGraphExecDestroy(*lock(&self.handle)) });
    }
}
