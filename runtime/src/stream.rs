//! An ordered queue of launches.

use std::{fmt, sync::Arc};

use crate::{Device, Result, cuda::Queue};

/// An ordered queue of work on a device. On the CPU, work is done before its launch returns.
pub struct Stream {
    pub(crate) queue: Option<Arc<Queue>>,
}

impl Stream {
    pub(crate) fn new(device: &Device) -> Result<Self> {
        let queue = device.0.map(|context| Queue::new(&context.enter()?)).transpose()?;
        Ok(Self::of(queue))
    }

    /// Borrows a host's `CUstream` or `cudaStream_t`; 0 is the default stream. The CPU ignores it.
    ///
    /// # Safety
    /// The handle is a stream of the device's primary context for as long as the result is used.
    /// The host orders it against every other stream that uses the same tensors or workspace, and
    /// if it captures a graph there, keeps the layers, tensors and workspaces alive for the graph.
    pub unsafe fn from_raw(device: &Device, handle: u64) -> Self {
        // SAFETY: by the caller's terms.
        Self::of(device.0.map(|context| unsafe { Queue::borrow(context, handle) }))
    }

    fn of(queue: Option<Queue>) -> Self {
        Self { queue: queue.map(Arc::new) }
    }

    /// The device that it runs on.
    pub fn device(&self) -> Device {
        Device(self.queue.as_ref().map(|queue| queue.context))
    }

    /// Waits for everything launched on it so far.
    pub fn synchronize(&self) -> Result<()> {
        self.queue.as_ref().map_or(Ok(()), |queue| queue.synchronize(&queue.context.enter()?))
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stream").field("device", &self.device()).finish_non_exhaustive()
    }
}
