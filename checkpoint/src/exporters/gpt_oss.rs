//! gpt-oss's MXFP4: all experts in one tensor, gate and up rows interleaved, with biases.

use bytes::Bytes;
use nibble_moe_codegen::Shape;
use safetensors::Dtype;

use super::{Format, Matrix, Size};
use crate::{Result, experts::Projection, folder::Module};

const SUFFIXES: [&str; 6] = [
    "gate_up_proj_blocks",
    "gate_up_proj_scales",
    "gate_up_proj_bias",
    "down_proj_blocks",
    "down_proj_scales",
    "down_proj_bias",
];

pub(super) fn wrote(container: &Module) -> bool {
    SUFFIXES.iter().any(|suffix| container.has(suffix))
}

pub(super) fn read(container: &Module, shape: &Shape) -> Result<Vec<Projection>> {
    container.allow_only(&SUFFIXES)?;
    let (experts, hidden, intermediate) = (shape.experts(), shape.hidden(), shape.intermediate());
    let format = Format::MxFp4;
    let read = |(role, rows, columns): (&'static str, usize, usize)| {
        let tensor = |part| container.tensor(&format!("{role}_proj_{part}"));
        let blocks = columns / format.block();
        let weights = tensor("blocks")?.expect(&[Dtype::U8], &[experts, rows, blocks, 16])?;
        let scales = tensor("scales")?.expect(&[Dtype::U8], &[experts, rows, blocks])?;
        let biases = tensor("bias")?.expect(&[Dtype::BF16], &[experts, rows])?;
        let matrices = (0..experts).map(|expert| {
            let piece = |all: &Bytes| {
                let size = all.len() / experts;
                all.slice(expert * size..(expert + 1) * size)
            };
            Matrix {
                module: format!("{}.{role}_proj", container.name),
                format,
                weight: piece(&weights),
                scale: piece(&scales),
                global_scale: None,
                bias: Some(piece(&biases)),
            }
        });
        Ok(Projection { role, size: Size { rows, columns }, experts: matrices.collect() })
    };
    [("gate_up", 2 * intermediate, hidden), ("down", hidden, intermediate)]
        .into_iter()
        .map(read)
        .collect()
}
