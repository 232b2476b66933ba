//! What the CPU tests and the GPU tests share.

use std::collections::BTreeMap;

use nibble_moe::{Shape, Spec, Tensor};
use safetensors::SafeTensors;

pub type Tensors = BTreeMap<String, Tensor>;

/// Items that the prelude lacks.
const ITEMS: &str = "
    epilogue Product(gate, up) { gate * up }
    epilogue EveryFunction(gate, up; cap) {
        let g = cap * tanh(gate / cap);
        let leaky = if up < 0.0 && !(gate > 1.0 || gate == 0.5) { up / 8.0 } else { up };
        erf(g) * leaky + sqrt(softplus(up)) * exp(-abs(gate)) - log(1.0 + abs(up))
    }
    layout Transposed(row, col, cols) pad [4, 2] { row / 4 * 4 * cols + col * 4 + row % 4 }
    layout Twisted(row, col, cols) pad [2, 4] { row * cols + (col + row) % cols }
    routing GroupedSoftmax { score: Softmax, groups: { count: 4, keep: 2, best: 1 }, scale: 16.0 }
";

/// The layer with these fields.
pub fn spec(fields: &str) -> Spec {
    let text = format!("{ITEMS} pub layer Tested {{ {fields} }}");
    nibble_moe::parse(&text).unwrap_or_else(|error| panic!("{error}")).layers()[0].clone()
}

/// The shape with these H, I, E and k.
pub fn shape([hidden, intermediate, experts, top_k]: [usize; 4]) -> Shape {
    let widths = Shape::builder().hidden(hidden).intermediate(intermediate);
    widths.experts(experts).top_k(top_k).build().unwrap()
}

/// The shape and the elements of a tensor in `tests/fixtures/vectors`. The path is relative, so
/// that a test binary also runs in a copy of the repository.
pub fn vector<T: bytemuck::Pod>(file: &str, name: &str) -> (Vec<usize>, Vec<T>) {
    let path = format!("tests/fixtures/vectors/{file}.safetensors");
    let bytes = std::fs::read(&path).unwrap_or_else(|error| panic!("{path}: {error}"));
    let tensors = SafeTensors::deserialize(&bytes).unwrap();
    let tensor = tensors.tensor(name).unwrap();
    (tensor.shape().to_vec(), bytemuck::pod_collect_to_vec(tensor.data()))
}

/// Gives a tensor other contents.
pub fn replace<T: bytemuck::Pod>(tensors: &mut Tensors, name: &str, values: &[T]) {
    let tensor = tensors.get_mut(name).unwrap_or_else(|| panic!("there is no `{name}`"));
    let bytes = bytemuck::cast_slice::<T, u8>(values).to_vec();
    *tensor = Tensor::from_bytes(tensor.dtype(), tensor.shape(), bytes).unwrap();
}
