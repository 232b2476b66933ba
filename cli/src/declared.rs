//! The `FILE.moe --shape H,I,E,K` that several subcommands take.

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use nibble_moe::{Shape, Spec};

#[derive(clap::Args)]
pub(crate) struct Declared {
    /// The declarations. Every `pub` item is used.
    #[arg(value_name = "FILE.moe")]
    pub file: PathBuf,
    /// Hidden size, intermediate size, experts and top-k.
    #[arg(long, value_name = "H,I,E,K", value_parser = parse_shape)]
    pub shape: Shape,
}

impl Declared {
    /// The file's `pub` layers: at least one, and each suits the shape.
    pub fn layers(&self) -> Result<Vec<Spec>> {
        let layers = nibble_moe::parse_file(&self.file)?.layers().to_vec();
        let file = self.file.display();
        ensure!(!layers.is_empty(), "{file} has no `pub layer`; write `pub` before the one to use");
        for spec in &layers {
            spec.tensors(&self.shape).with_context(|| format!("`{}` in {file}", spec.name()))?;
        }
        Ok(layers)
    }
}

pub(crate) fn parse_shape(text: &str) -> Result<Shape> {
    let sizes: Result<Vec<usize>, _> = text.split(',').map(|size| size.trim().parse()).collect();
    let Ok(&[hidden, intermediate, experts, top_k]) = sizes.as_deref() else {
        bail!("expected four whole numbers, such as 2048,512,256,8");
    };
    let shape = Shape::builder().hidden(hidden).intermediate(intermediate);
    Ok(shape.experts(experts).top_k(top_k).build()?)
}
