//! Quantizing and arranging weights that are `Tensor`s, on any device. The reference does the work.

use std::collections::BTreeMap;

use nibble_moe_codegen::{Shape, Spec, spec::GateUpOrder};
use nibble_moe_reference::{self as reference, host::HostTensors};

use crate::{
    Error, Result,
    tensor::{Tensor, from_host, to_host},
};

/// Rounds weights into a declaration's formats, and returns host tensors in its order, layout and
/// storage, ready to build from. Each weight goes to the nearest value, with no calibration.
///
/// Weights and biases are BF16, F16 or F32, row-major, with gate and up apart: `gate.weight` and
/// `up.weight` are `[experts, intermediate, hidden]`, `down.weight` is
/// `[experts, hidden, intermediate]`, and a linear's `weight` is `[output, input]`. Whatever else
/// the declaration needs, such as `routing.bias`, is passed through.
///
/// The arithmetic is FP32, and ties go to the even code. A weight that is not finite, or that no
/// scale can reach, is an error.
///
/// - A global scale takes the largest block scale to 448 if that is E4M3, and otherwise to 1. Gate
///   and up share it.
/// - A block's scale is the least at which its extremes fit. UE8M0 is rounded up, and other types
///   to nearest, but not to zero. A block of zeros gets 1.
/// - `Uint4` spreads its codes over the block's range, zero included. `act_order` keeps the columns
///   in order.
/// - MxInt4, MXFP4 and MXFP8 round as FlashInfer's quantizers do, and NVFP4 as ModelOpt's.
pub fn quantize(
    spec: &Spec,
    shape: &Shape,
    tensors: impl IntoIterator<Item = (impl Into<String>, Tensor)>,
) -> Result<BTreeMap<String, Tensor>> {
    quantize_with(spec, shape, tensors, GateUpOrder::Separate, false)
}

/// As [`quantize`], but scales may be searched, and a part may have a `gate_up.weight` and a
/// `gate_up.bias` whose rows are in `order`.
pub fn quantize_with(
    spec: &Spec,
    shape: &Shape,
    tensors: impl IntoIterator<Item = (impl Into<String>, Tensor)>,
    order: GateUpOrder,
    search: bool,
) -> Result<BTreeMap<String, Tensor>> {
    on_host(tensors, |it| reference::quantize::quantize(spec.as_ref(), shape, it, order, search))
}

/// Turns the tensors of one declaration into host tensors for another with the same formats, but
/// its own `gate_up`, `scales` or `storage`. Padding is zero bits. `Int4` and `Int4Offset8` are
/// converted into each other, and no weight changes its value.
///
/// It serves layers, linears and blocks, and takes tensors on any device.
///
/// It refuses to fuse a gate and an up whose `group_index` differs, or to put rows with different
/// scales under one.
pub fn arrange(
    from: &Spec,
    to: &Spec,
    shape: &Shape,
    tensors: impl IntoIterator<Item = (impl Into<String>, Tensor)>,
) -> Result<BTreeMap<String, Tensor>> {
    on_host(tensors, |it| reference::arrange::arrange(from.as_ref(), to.as_ref(), shape, it))
}

/// Lays row-major scales of any type out as `Swizzled128x4`, on the host. The last two axes are
/// padded with zero bits to multiples of 128 and 4, and each matrix is laid out alone.
pub fn interleave_scales(scales: &Tensor) -> Result<Tensor> {
    from_host(&reference::arrange::interleave_scales(&to_host(scales)?)?)
}

fn on_host(
    tensors: impl IntoIterator<Item = (impl Into<String>, Tensor)>,
    convert: impl FnOnce(HostTensors) -> Result<HostTensors>,
) -> Result<BTreeMap<String, Tensor>> {
    let mut given = HostTensors::new();
    for (name, tensor) in tensors {
        let name = name.into();
        if given.insert(name.clone(), to_host(&tensor)?).is_some() {
            return Err(Error::tensor(format!("`{name}` is given twice")));
        }
    }
    convert(given)?.into_iter().map(|(name, made)| Ok((name, from_host(&made)?))).collect()
}
