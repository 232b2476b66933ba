//! All experts in one tensor for each product: gpt-oss's MXFP4, or unquantized.

use std::ops::Range;

use safetensors::Dtype;

use super::{Exporters, Method, fp4};
use crate::{
    Result, Stored,
    folder::Module,
    matrix::{Matrix, Wanted},
    stored::FLOATS,
};

/// Whether the experts have a tensor such as `down_proj` or `down_proj_blocks`.
pub(crate) fn is_fused(container: &Module, projection: &str) -> bool {
    ["", "_blocks", "_scales"].iter().any(|part| container.has(&format!("{projection}{part}")))
}

/// The experts of one container.
pub(crate) struct Fused<'a> {
    pub container: &'a Module<'a>,
    pub experts: usize,
    pub local: Range<usize>,
    /// Whether unquantized matrices are `[columns, rows]`.
    pub transposed: bool,
}

impl Fused<'_> {
    /// The tensors that a projection may have.
    pub fn suffixes(&self, projection: &str) -> Vec<String> {
        let plain = self.container.has(projection);
        let parts: &[_] = if plain { &["", "_bias"] } else { &["_blocks", "_scales", "_bias"] };
        parts.iter().map(|part| format!("{projection}{part}")).collect()
    }

    pub fn read(
        &self,
        exporters: &Exporters,
        projection: &str,
        wanted: Wanted,
    ) -> Result<Vec<Matrix>> {
        let Self { container, experts, transposed, .. } = *self;
        let (Wanted { rows, columns, .. }, module) =
            (wanted, format!("{}.{projection}", container.name));
        let tensor = |part| container.tensor(&format!("{projection}_{part}"));
        let local = self.local.clone();
        let mut matrices: Vec<_> = if let Some(weight) = container.optional(projection)? {
            let shape =
                if transposed { [experts, columns, rows] } else { [experts, rows, columns] };
            let weight = weight.expect(FLOATS, &shape)?;
            let matrix = |expert| Matrix::plain(&module, weight.outer(expert), transposed, wanted);
            local.map(matrix).collect::<Result<_>>()?
        } else {
            if !matches!(exporters.method, Method::GptOss) {
                return Err(exporters.unnamed(container, "gpt-oss MXFP4"));
            }
            let blocks = columns.div_ceil(32);
            let weight = tensor("blocks")?.expect(&[Dtype::U8], &[experts, rows, blocks, 16])?;
            exporters.exclusions.refuse(&module, &weight)?;
            let scale =
                tensor("scales")?.expect(&[Dtype::U8, Dtype::F8_E8M0], &[experts, rows, blocks])?;
            let weight = Stored { shape: vec![experts, rows, blocks * 16], ..weight };
            let matrix =
                |expert| fp4(&module, weight.outer(expert), scale.outer(expert), 32, wanted);
            local.map(matrix).collect::<Result<_>>()?
        };
        if let Some(bias) = container.optional(&format!("{projection}_bias"))? {
            let bias = bias.expect(FLOATS, &[experts, rows])?;
            for (matrix, expert) in matrices.iter_mut().zip(self.local.clone()) {
                matrix.bias = Some(bias.outer(expert));
            }
        }
        Ok(matrices)
    }
}
