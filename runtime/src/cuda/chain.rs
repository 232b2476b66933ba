//! A chain of kernels that is queued as one graph, with new arguments each time.

use std::{ptr, sync::Mutex};

use cudarc::driver::sys;

use super::{Current, GraphExec, Module, Queue, check, graph::Template};
use crate::{Result, lock};

/// The driver takes about 3 µs to launch a kernel, and as long to update and launch a graph of
/// four.
pub(crate) struct Chain {
    exec: GraphExec,
    /// Each kernel's function, and its node in `_template`.
    nodes: Vec<(sys::CUfunction, sys::CUgraphNode)>,
    _template: Template,
    /// Held from the first update to the launch.
    last_stream: Mutex<Option<sys::CUstream>>,
}

// SAFETY: any thread may use a graph, one at a time. The handles here are only names.
unsafe impl Send for Chain {}
// SAFETY: `last_stream` admits one thread at a time.
unsafe impl Sync for Chain {}

impl Chain {
    /// Captures what `enqueue` launches, which must be kernels that all differ. It never runs with
    /// those arguments.
    pub fn new(current: &Current, enqueue: impl FnOnce(&Queue) -> Result<()>) -> Result<Self> {
        let template = Template::capture(current, enqueue)?;
        let exec = GraphExec::of(current, &template)?;
        exec.upload(current)?;
        let nodes = template.kernel_nodes(current)?;
        Ok(Self { exec, nodes, _template: template, last_stream: Mutex::default() })
    }

    /// Queues the chain with these blocks and parameters, unless its kernels are better launched
    /// one by one; returns whether it did.
    ///
    /// # Safety
    /// `launches` has each captured kernel once, on the terms of [`Module::launch`].
    pub unsafe fn try_launch<'a>(
        &self,
        current: &Current,
        queue: &Queue,
        launches: impl Iterator<Item = (&'a Module, u32, impl AsRef<[u8]>)>,
    ) -> Result<bool> {
        // A host's capture must see the kernels, which also keeps their overlap with its own.
        if queue.is_capturing(current)? {
            return Ok(false);
        }
        // The runs of one graph take turns, which would stop two streams from overlapping.
        let mut last_stream = lock(&self.last_stream);
        if last_stream.replace(queue.handle).is_some_and(|last| last != queue.handle) {
            return Ok(false);
        }
        for (module, blocks, arguments) in launches {
            let mut parameters = [arguments.as_ref().as_ptr().cast_mut().cast()];
            let settings = module.node_settings(blocks, &mut parameters);
            let node = self.nodes.iter().find(|(function, _)| *function == settings.func);
            let node = node.map_or(ptr::null_mut(), |&(_, node)| node);
            // SAFETY: the driver refuses a null node, and copies the parameter before it returns.
            // Runs that are already queued keep their own.
            let status = unsafe {
                sys::cuGraphExecKernelNodeSetParams_v2(*self.exec.handle(), node, &settings)
            };
            check("update a graph", status)?;
        }
        // SAFETY: every node now has the caller's arguments.
        unsafe { self.exec.launch(current, queue) }.map(|()| true)
    }
}
