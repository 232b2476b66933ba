//! Launching a kernel that belongs to no layer, for tests of the device code.

use nibble_moe_codegen::{Arch, Facts, Kernel};

use crate::{
    Device, Error, Result, Stream, Tensor,
    cuda::Module,
    jit::{self, Machine, Shared},
};

/// The architecture whose kernels a GPU gets.
pub fn arch(device: &Device) -> Option<Arch> {
    Some(device.0?.target().ok()?.arch)
}

/// A loaded kernel. Dropping it waits for queued work.
pub struct LoneKernel(Shared<Module>);

impl LoneKernel {
    /// Compiles it for the GPU, or else to an architecture's PTX, as for a GPU that NVRTC does not
    /// know.
    pub fn load(device: &Device, kernel: &Kernel, as_ptx_of: Option<Arch>) -> Result<Self> {
        let context = device.0.ok_or_else(on_the_cpu)?;
        let machine = as_ptx_of.map(|arch| Machine::Virtual(Facts::of(arch).compute_capability));
        let mut modules = match machine {
            Some(machine) => jit::load_as(context, machine, &[kernel]),
            None => jit::load(context, &[kernel]),
        }?;
        Ok(Self(modules.remove(0)))
    }

    /// Queues one block.
    ///
    /// # Safety
    /// The stream and the memory are the same GPU's. The kernel's one parameter is the memory's
    /// address, and it touches nothing else.
    pub unsafe fn launch(&self, stream: &Stream, memory: &Tensor) -> Result<()> {
        let queue = stream.queue.as_ref().ok_or_else(on_the_cpu)?;
        let address = memory.extent().address;
        // SAFETY: by the caller's terms.
        unsafe { self.0.launch(&queue.context.enter()?, queue, 1, &address.to_ne_bytes(), false) }
    }
}

fn on_the_cpu() -> Error {
    Error::Usage("the CPU device runs no kernels".into())
}
