//! Collecting what a module is built from, and building it.

use std::{
    env,
    path::PathBuf,
    sync::{Arc, Mutex},
};

use nibble_moe_codegen::{CallAddresses, MAX_TOKENS, Planner, Shape, Spec, spec::Definition};

use super::{
    Identity, Module, Prepared, Stage, gpu,
    hosted::Allocator,
    prepared::Engine,
    tensors::{self, Draft},
};
use crate::{
    Error, Result,
    bundle::{Bundle, Loader},
    device::Device,
    sizes::{DEFAULT_MAX_TOKENS, own_shape},
    tensor::Tensor,
    tuning::{Gpu, TuningFile},
};

/// Collects the weights and options of a [`Module`], or of one of its typed faces.
#[derive(Debug)]
#[must_use]
pub struct Builder<T> {
    settings: Settings,
    /// What the spec must have been declared as, if that matters.
    keyword: Option<&'static str>,
    wrap: fn(Module) -> T,
}

#[derive(derive_more::Debug, Clone)]
struct Settings {
    spec: Spec,
    shape: Shape,
    tensors: Vec<(String, Tensor)>,
    max_tokens: usize,
    pdl: bool,
    tuning: Option<PathBuf>,
    bundle: Option<Bundle>,
    #[debug(skip)]
    allocator: Option<Allocator>,
}

impl<T> Clone for Builder<T> {
    fn clone(&self) -> Self {
        Self { settings: self.settings.clone(), ..*self }
    }
}

impl<T> Builder<T> {
    pub(super) fn new(
        spec: Spec,
        shape: &Shape,
        keyword: Option<&'static str>,
        wrap: fn(Module) -> T,
    ) -> Self {
        let settings = Settings {
            spec,
            shape: shape.clone(),
            tensors: Vec::new(),
            max_tokens: DEFAULT_MAX_TOKENS,
            pdl: true,
            tuning: None,
            bundle: None,
            allocator: None,
        };
        Self { settings, keyword, wrap }
    }

    /// Adds tensors under the names that [`Spec::tensors`] lists, on the host or the device that it
    /// is built for. Later changes to them have no effect on it.
    pub fn tensors(
        mut self,
        tensors: impl IntoIterator<Item = (impl Into<String>, Tensor)>,
    ) -> Self {
        self.settings.tensors.extend(tensors.into_iter().map(|(name, it)| (name.into(), it)));
        self
    }

    /// The most tokens that one call may have; 8192 if left out. It sizes the workspace.
    pub fn max_tokens(mut self, max_tokens: usize) -> Self {
        self.settings.max_tokens = max_tokens;
        self
    }

    /// Whether kernels overlap by programmatic dependent launch; on if left out. It changes no
    /// result. `NIBBLE_MOE_PDL=0` in the environment turns it off, whatever this says.
    pub fn pdl(mut self, pdl: bool) -> Self {
        self.settings.pdl = pdl;
        self
    }

    /// Takes schedules from a file that a `Tuner` wrote. Declared tiles beat it.
    ///
    /// A file that cannot be read fails the build, on the CPU too. Where it has no schedule that
    /// applies to these weights and this GPU, the heuristic chooses, and a warning goes to `tracing`.
    pub fn tuning(mut self, file: impl Into<PathBuf>) -> Self {
        self.settings.tuning = Some(file.into());
        self
    }

    /// Takes the kernels from a bundle, and so needs no NVRTC. The bundle's tuning file applies
    /// unless another is named. The CPU runs no kernels, and ignores it.
    ///
    /// If the bundle lacks them they are compiled, and a warning goes to `tracing`. With no NVRTC
    /// either, the build fails and says what the bundle holds.
    ///
    /// # Safety
    /// A bundle is machine code, and its checksum detects damage but not forgery. It must be as
    /// `Bundler` or `nibble-moe compile` made it.
    pub unsafe fn bundle(mut self, bundle: &Bundle) -> Self {
        self.settings.bundle = Some(bundle.clone());
        self
    }

    /// Packs the weights into the host's memory. The CPU packs nothing, and ignores it. Not public
    /// API.
    ///
    /// # Safety
    /// Each answer is as many bytes as were asked for, which the GPU can read and write for as
    /// long as their owner lives. While work is queued, they hold what was packed.
    #[doc(hidden)]
    pub unsafe fn allocator(mut self, allocator: Allocator) -> Self {
        self.settings.allocator = Some(allocator);
        self
    }

    /// Checks the tensors, compiles what no cache holds and packs the weights. It waits for work
    /// that is queued on the device.
    pub fn build(self, device: &Device) -> Result<T> {
        let spec = &self.settings.spec;
        let declared = Definition::of(spec).keyword();
        if let Some(wanted) = self.keyword.filter(|&wanted| wanted != declared) {
            let builder = declared[..1].to_uppercase() + &declared[1..];
            return Err(Error::usage(format!(
                "`{}` is a {declared}, not a {wanted}; build it with `{builder}::builder`",
                spec.name()
            )));
        }
        self.settings.build(device).map(Module).map(self.wrap)
    }
}

/// One switch for every host, also for those that give their users no way to our options.
fn process_allows_pdl() -> Result<bool> {
    let value = env::var_os("NIBBLE_MOE_PDL").unwrap_or_default();
    match value.to_str() {
        Some("" | "1") => Ok(true),
        Some("0") => Ok(false),
        _ => Err(Error::usage(format!("NIBBLE_MOE_PDL is {value:?}, but must be 0 or 1"))),
    }
}

impl Settings {
    fn build(self, device: &Device) -> Result<Arc<Prepared>> {
        let Self { spec, shape, tensors, max_tokens, pdl, tuning, bundle, allocator } = self;
        let pdl = process_allows_pdl()? && pdl;
        // A block's inner rows are gathered from the workspace as the host's are from its input.
        let inner = Definition::of(&spec).block().map_or(1, |block| match block.norms.is_empty() {
            true => shape.latent(),
            false => shape.latent().max(2 * shape.hidden()),
        });
        let most = MAX_TOKENS.min((CallAddresses::MAX_SPAN / inner as u64) as usize);
        if !(1..=most).contains(&max_tokens) {
            return Err(Error::shape(format!(
                "`max_tokens` is {max_tokens}, but must be 1 to {most}"
            )));
        }
        let shape = own_shape(&spec, &shape)?;
        let (needed, borrows) = (spec.tensors(&shape)?, Definition::of(&spec).borrows_weights());
        let (owned, borrowed) = if borrows { (Vec::new(), needed) } else { (needed, Vec::new()) };
        let tensors = tensors::checked(spec.name(), &owned, tensors, device)?;
        let tuning = tuning.as_deref().map(TuningFile::open).transpose()?;
        let drafts = Draft::all(&spec, &shape, tensors)?;

        let (mut warnings, mut build_times, mut kernels) = (Vec::new(), Default::default(), None);
        let packed = if borrows { &[] } else { &drafts[..] };
        let mut engines: Vec<_> = if let Some(context) = device.0 {
            let parts = drafts.iter().map(|draft| draft.part.clone()).collect();
            let mut planner = Planner::new(parts, context.target()?, max_tokens);
            if let Some(file) = tuning.as_ref().or_else(|| bundle.as_ref()?.tuning()) {
                warnings = file.tune(Gpu::of(device)?, &mut planner);
            }
            let (bundle, warnings) = (bundle.as_ref(), &mut warnings);
            let loader = Loader { context, bundle, spec: &spec, shape: &shape, warnings };
            let (loaded, weights, times) =
                gpu::build(loader, planner, packed, allocator.as_ref(), pdl)?;
            (kernels, build_times) = (Some(Arc::new(loaded)), times);
            weights.into_iter().map(Engine::Gpu).collect()
        } else {
            let on_cpu =
                |draft: &Draft| Ok(Engine::Cpu(Arc::new(Mutex::new(draft.on_cpu()?.into()))));
            packed.iter().map(on_cpu).collect::<Result<_>>()?
        };
        engines.extend(borrows.then_some(Engine::Borrowing));
        // A router's terms have the same entry.
        warnings.dedup();
        let stages =
            drafts.into_iter().zip(engines).map(|(it, engine)| Stage { part: it.part, engine });
        let (device, stages) = (device.clone(), Vec::from_iter(stages));
        let is_layer = stages[0].is_routed();
        let identity = if is_layer { Identity::of_layer(&shape, &device) } else { Arc::default() };
        Ok(Arc::new(Prepared {
            spec,
            shape,
            device,
            max_tokens,
            identity,
            kernels,
            stages,
            borrowed: borrowed.into(),
            warnings,
            build_times,
        }))
    }
}
