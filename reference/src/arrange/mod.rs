//! Moving quantized weights from one order, layout and storage to another.

mod given;
mod interleave;
mod rows;

use nibble_moe_spec::{Definition, Element, Format, Shape};

use crate::{Error, Result, host::HostTensors, threads};

pub(crate) use given::{Given, layers, matrix_tensors};
pub use interleave::interleave_scales;
pub(crate) use rows::Move;

/// The tensors of `to`, from those of a definition with the same formats. Padding is zero bits.
pub fn arrange(
    from: &Definition,
    to: &Definition,
    shape: &Shape,
    tensors: HostTensors,
) -> Result<HostTensors> {
    let (sources, targets) = (layers(from, shape)?, layers(to, shape)?);
    let refuse = |why: &str| {
        Err(Error::usage(format!("`{}` cannot be arranged as `{}`: {why}", from.name(), to.name())))
    };
    if !sources.iter().map(|it| it.role).eq(targets.iter().map(|it| it.role)) {
        return refuse("they do not have the same parts");
    }
    let mut given = Given(tensors);
    let mut arranged = HostTensors::new();
    for (source, target) in sources.iter().zip(&targets) {
        let (from, to) = (&source.definition, &target.definition);
        if let Some(why) = difference(from, to) {
            return refuse(why);
        }
        let own = matrix_tensors(source)?.into_iter().map(|needed| {
            let tensor = given.take(&source.prefix(), &needed)?;
            Ok((needed.name().to_owned(), tensor.by_expert(from)))
        });
        let tensors = own.collect::<Result<_>>()?;
        for needed in matrix_tensors(target)? {
            let moving = Move { from, to, shape: &target.shape, tensors: &tensors };
            let moved = threads::run(|| moving.make(&needed))?;
            arranged.insert(format!("{}{}", target.prefix(), needed.name()), moved);
        }
    }
    given.complete(to, shape, arranged)
}

/// Why no rearrangement makes one's matrices the other's.
fn difference(from: &Definition, to: &Definition) -> Option<&'static str> {
    let signed = |format: Format| match format.element {
        Element::Int4Offset8 => Format { element: Element::Int4, ..format },
        _ => format,
    };
    if (from.kind(), from.projections()) != (to.kind(), to.projections()) {
        return Some("they do not have the same matrices");
    }
    if from.has_bias() != to.has_bias() || (from.has_bias() && from.precision != to.precision) {
        return Some("their biases differ; declare the same `bias` and the same type after `as`");
    }
    if from.gemms().iter().any(|&gemm| from.rotation(gemm) != to.rotation(gemm)) {
        return Some("their rotations differ; `quantize` rotates 16-bit weights");
    }
    let same = |&gemm| signed(from.matrix(gemm).format) == signed(to.matrix(gemm).format);
    (!from.gemms().iter().all(same))
        .then_some("their formats differ; `quantize` makes a format from 16-bit weights")
}
