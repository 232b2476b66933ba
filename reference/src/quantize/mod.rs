//! Rounding 16-bit weights into any declared format.

mod codebook;
pub(crate) mod grid;
mod matrix;
mod rounding;
mod rule;
mod search;

use nibble_moe_spec::{
    DType, Definition, Element, Format, GateUpOrder, Layout, Matrix, Part, Shape, Storage,
    TensorSpec,
};

use crate::{
    Result,
    arrange::{Given, Move, layers, matrix_tensors},
    host::{HostTensor, HostTensors},
    threads,
};
use matrix::Unquantized;

pub use rounding::{Fault, Rounded, Rounding};

/// The tensors of a definition, from row-major weights and biases in BF16, F16 or F32. Gate and up
/// are apart, unless a part has a `gate_up.weight`, whose rows and biases are in `order`.
pub fn quantize(
    definition: &Definition,
    shape: &Shape,
    tensors: HostTensors,
    order: GateUpOrder,
    search: bool,
) -> Result<HostTensors> {
    let (mut given, mut made) = (Given(tensors), HostTensors::new());
    for part in layers(definition, shape)? {
        let is_fused = given.0.contains_key(&format!("{}gate_up.weight", part.prefix()))
            && part.definition.epilogue().gated;
        let order = if is_fused { order } else { GateUpOrder::Separate };
        made.extend(threads::run(|| quantize_part(&part, &mut given, order, search))?);
    }
    given.complete(definition, shape, made)
}

fn quantize_part(
    part: &Part,
    given: &mut Given,
    order: GateUpOrder,
    search: bool,
) -> Result<Vec<(String, HostTensor)>> {
    let (declared, shape, prefix) = (&part.definition, &part.shape, &part.prefix());
    let float = Format { element: Element::Bf16, scale: None, global: None };
    let plain = row_major(declared, |_| float).with_order(order);
    let mut floats = HostTensors::new();
    for needed in matrix_tensors(&Part { definition: plain.clone(), ..part.clone() })? {
        let mut tensor = take_floats(given, prefix, &needed)?;
        if needed.name().ends_with("bias") {
            tensor = HostTensor::of_floats(needed.dtype(), needed.shape(), &tensor.floats());
        }
        floats.insert(needed.name().to_owned(), tensor.by_expert(declared));
    }

    // Gate and up are fused first, since a tile of scales may cover rows of both.
    let fused = row_major(declared, |format| format);
    let weights =
        Unquantized { plain: &plain, fused: &fused, shape, floats: &floats, prefix, search };
    let mut quantized = HostTensors::new();
    for &gemm in declared.gemms() {
        quantized.extend(weights.quantize(gemm)?);
    }
    let arranged = matrix_tensors(part)?.into_iter().map(|needed| {
        let is_bias = needed.name().ends_with("bias");
        let (from, tensors) = if is_bias { (&plain, &floats) } else { (&fused, &quantized) };
        let tensor = Move { from, to: declared, shape, tensors }.make(&needed)?;
        Ok((format!("{prefix}{}", needed.name()), tensor))
    });
    arranged.collect()
}

fn take_floats(given: &mut Given, prefix: &str, needed: &TensorSpec) -> Result<HostTensor> {
    given.take_if(prefix, needed, &format!("BF16, F16 or F32 {:?}", needed.shape()), |tensor| {
        matches!(tensor.dtype, DType::Bf16 | DType::F16 | DType::F32)
            && tensor.shape == needed.shape()
    })
}

/// The same layer with row-major weights and scales.
fn row_major(definition: &Definition, format: impl Fn(Format) -> Format) -> Definition {
    let matrix = |matrix: &Matrix| Matrix {
        format: format(matrix.format),
        scales: Layout::linear(),
        storage: Storage::default(),
        rotation: matrix.rotation,
    };
    definition.clone().with_matrices(matrix)
}
