//! The fields that say how matrices are stored, and whether a user's own suit the tensors.

use nibble_moe_dsl::WeightFormat;
use nibble_moe_spec::{self as spec, Definition, Fields, GateUpOrder, Role};

use crate::{Error, Result, matrix::Matrix};

pub(crate) fn format_of(matrix: &Matrix) -> String {
    WeightFormat::from(matrix.format()).to_string()
}

/// `weights` and the other fields that say how two matrices are stored, of which the last has the
/// field `second`. Only the first part of a declaration states the precision.
pub(crate) fn storage([first, last]: [&Matrix; 2], second: &str, is_first: bool) -> Fields {
    let cast = if is_first { format!(" as {}", first.precision) } else { String::new() };
    let own = Fields::default().unless("weights", format_of(last), format_of(first));
    Fields::default()
        .with("weights", format_of(first) + &cast)
        .nested(second, &own)
        .unless("gate_up", first.order, GateUpOrder::Separate)
        .flag("bias", first.bias.is_some())
}

/// Those of a block's part, with the activations that the part has in `like`.
pub(crate) fn part_storage(matrices: [&Matrix; 2], role: Role, like: &Definition) -> Fields {
    let (second, activations) = match role {
        Role::Experts => ("down", like.activations()),
        Role::Shared => ("down", like.block().and_then(|it| it.shared.as_ref()?.mlp.activations)),
        _ => ("up", None),
    };
    storage(matrices, second, role == Role::Experts).optional("activations", activations)
}

/// A declaration may say what is computed, but how it is stored is the checkpoint's to say.
pub(crate) fn check_storage(declared: &Definition, found: [&Matrix; 2]) -> Result<()> {
    let first = found[0];
    let stored = found.map(|it| spec::Matrix::row_major(it.format()));
    let agrees =
        declared.gemms().iter().zip(&stored).all(|(&gemm, it)| declared.matrix(gemm) == it);
    if agrees && declared.order() == first.order && declared.has_bias() == first.bias.is_some() {
        return Ok(());
    }
    Err(Error::checkpoint(format!(
        "the declaration of `{}` does not describe the tensors of `{}`, which call for `{}`, and for \
         no other `scales`, `storage`, `gate_up`, `down` or `bias`",
        declared.name(),
        first.module,
        storage(found, "down", false)
    )))
}
