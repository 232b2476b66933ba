//! Modules from a declaration, and the options of every build.

use std::{ffi::c_char, mem::MaybeUninit};

use nibble_moe::{Activations, Builder, Result, Spec};

use crate::{
    arguments::{self, Versioned, hand_out, required},
    bundle::Bundle,
    module::Module,
    status::Status,
    tensor::{Place, Tensor},
};

/// How a module is built.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Options {
    pub size: usize,
    /// `NIBBLE_MOE_DEVICE_CPU` or `NIBBLE_MOE_DEVICE_CUDA + n`. Required.
    pub device: i32,
    /// If not zero, kernels do not overlap by programmatic dependent launch. It changes no result.
    pub no_pdl: i32,
    /// The most tokens in one call. By default, 8192.
    pub max_tokens: usize,
    /// What the activations are quantized to: "bf16", "fp8", "mxfp8" or "nvfp4". By
    /// default, what is declared, and for a checkpoint "bf16".
    pub activations: *const c_char,
    /// The path of a file from `nibble-moe tune`.
    pub tuning: *const c_char,
    /// Where to take the kernels from, so that NVRTC is not needed.
    pub bundle: *const Bundle,
    /// If not zero, a token's result has the same bits in every batch, and small ones are slower.
    pub batch_invariant: usize,
}

// SAFETY: it holds integers and pointers, and the two of 4 bytes are neighbours.
unsafe impl Versioned for Options {
    const FIRST_BYTES: usize = 56;
}

/// The sizes that kernels are specialised for. A linear has only the first two.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Shape {
    pub size: usize,
    /// The width of the input.
    pub hidden: usize,
    /// The width between an expert's two matrices, or of a linear's output.
    pub intermediate: usize,
    /// Over all ranks.
    pub experts: usize,
    pub top_k: usize,
    /// The id of the first expert that this rank holds.
    pub first_local_expert: usize,
    /// How many it holds. By default, all from the first.
    pub local_expert_count: usize,
    /// The combined width of a block's shared experts. By default, `intermediate`.
    pub shared: usize,
    /// The routed experts' width in a block with latent projections. By default, `hidden`.
    pub latent: usize,
}

// SAFETY: it holds integers of one size.
unsafe impl Versioned for Shape {
    const FIRST_BYTES: usize = 72;
}

impl Shape {
    fn of(self, spec: &Spec) -> Result<nibble_moe::Shape> {
        let Self { hidden, intermediate, experts, top_k, first_local_expert: first, .. } = self;
        if spec.is_linear() {
            return nibble_moe::Shape::linear(hidden, intermediate);
        }
        let end =
            given(self.local_expert_count).map_or(experts, |count| first.saturating_add(count));
        let shape = nibble_moe::Shape::builder().hidden(hidden).intermediate(intermediate);
        let shape = shape.experts(experts).top_k(top_k).local_experts(first..end);
        let shape = given(self.shared).into_iter().fold(shape, |it, width| it.shared(width));
        shape.latent(given(self.latent).unwrap_or(hidden)).build()
    }
}

fn given(count: usize) -> Option<usize> {
    (count > 0).then_some(count)
}

impl Options {
    pub(crate) unsafe fn activations(&self) -> Result<Option<Activations>> {
        // SAFETY: by the header's terms.
        unsafe { arguments::text(self.activations) }.map(|mode| mode.parse()).transpose()
    }

    /// The place is that of its `device`.
    pub(crate) unsafe fn build(
        &self,
        place: Place,
        spec: Spec,
        shape: &nibble_moe::Shape,
        tensors: impl IntoIterator<Item = (String, nibble_moe::Tensor)>,
    ) -> Result<Module> {
        let spec = if self.batch_invariant != 0 { spec.with_batch_invariance() } else { spec };
        let mut builder = nibble_moe::Module::builder(spec, shape).tensors(tensors);
        builder = given(self.max_tokens).into_iter().fold(builder, Builder::max_tokens);
        // SAFETY: by the header's terms, which also have the host trust its bundles.
        unsafe {
            builder = arguments::path(self.tuning).into_iter().fold(builder, Builder::tuning);
            if let Some(Bundle(bundle)) = self.bundle.as_ref() {
                builder = builder.bundle(bundle);
            }
        }
        Ok(Module::new(builder.pdl(self.no_pdl == 0).build(&place.device)?, place))
    }
}

/// Builds the `pub` layer, linear or block called `name` in a declaration's text, or with a null
/// name the only one. The tensors are on the host or on the module's device, and are copied.
/// It may compile, allocate and wait for the device.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nibble_moe_create(
    declaration: *const c_char,
    name: *const c_char,
    shape: *const Shape,
    tensors: *const Tensor,
    tensor_count: usize,
    options: *const Options,
    module: Option<&mut MaybeUninit<*mut Module>>,
) -> Status {
    // SAFETY: by the header's terms. The build waits for the work that fills the tensors.
    hand_out("module", module, || unsafe {
        let text = required("declaration", arguments::text(declaration))?;
        let (declared, name) = (nibble_moe::parse(&text)?, arguments::text(name));
        let spec = declared.choose(&["layer", "linear", "block"], name.as_deref())?;
        let shape = arguments::read("shape", shape)?.of(&spec)?;
        let options = arguments::read("options", options)?;
        let (activations, place) = (options.activations()?, Place::open(options.device)?);
        let spec = match activations {
            Some(activations) => spec.with_activations(activations)?,
            None => spec,
        };
        let tensors = place.weights(tensors, tensor_count)?;
        options.build(place, spec, &shape, tensors)
    })
}
