//! A layer's source, for reading and for snapshots.

use crate::{
    Arch, Error, MAX_TOKENS, Packing, Plan, Shape, Spec, Target,
    kernel::{HEADERS, Kernel, LAYER_HEADER},
    problem::Problem,
    schedule::Chooser,
    spec::Definition,
};

/// The CUDA source of every kernel of a layer. Its text may change in any release.
#[derive(Debug, Clone)]
pub struct Emitted {
    kernels: Vec<Kernel>,
}

impl Spec {
    /// Generates the layer's kernels for every token count. Needs no GPU and no NVRTC.
    pub fn emit(&self, shape: &Shape, arch: Arch) -> Result<Emitted, Error> {
        let (definition, target) = (Definition::of(self), Target::reference(arch));
        let problem = &Problem::new(definition, shape);
        let chooser = Chooser { problem, target, declared: &definition.tiling, tuned: &[] };
        let changes = chooser.limits().map(|limit| limit.saturating_add(1));
        let last_change =
            changes.filter(|&tokens| tokens as usize <= MAX_TOKENS).max().unwrap_or(1);
        let plan = Plan::unlimited(self, shape, target, last_change, &[])?;
        let packing = Packing::new(self, shape);
        Ok(Emitted { kernels: [plan.kernels(), packing.kernels()].concat() })
    }
}

impl Emitted {
    fn generated(&self) -> impl Iterator<Item = (String, &str)> {
        let header = (LAYER_HEADER.to_string(), &*self.kernels[0].layer_header);
        let sources =
            self.kernels.iter().map(|kernel| (format!("{}.cu", kernel.name), &*kernel.source));
        [header].into_iter().chain(sources)
    }

    /// The generated files in one text, each under its name, without the fixed headers.
    pub fn cuda(&self) -> String {
        let files: Vec<_> =
            self.generated().map(|(name, text)| format!("// ---- {name}\n{text}")).collect();
        files.join("\n")
    }

    /// The name and text of each file, fixed headers included. Side by side in a folder, each
    /// `.cu` file compiles on its own.
    pub fn files(&self) -> impl Iterator<Item = (String, &str)> {
        self.generated().chain(HEADERS.iter().map(|header| (header.name.to_string(), header.text)))
    }
}

/// The kernels behind the files. Not a method, which would make [`Kernel`] public API.
pub fn kernels_of(emitted: &Emitted) -> &[Kernel] {
    &emitted.kernels
}
