//! A layer whose output can be worked out by hand, and the devices to run it on.

use std::{
    collections::BTreeMap,
    env,
    fmt::Debug,
    io::{self, Write},
    sync::LazyLock,
};

use half::bf16;
use nibble_moe_codegen::{DType, Shape, Spec};
use nibble_moe_runtime::{Builder, Device, Error, Layer, Result, Route, Stream, Tensor, Workspace};

pub type Tensors = BTreeMap<String, Tensor>;

pub const HIDDEN: usize = 64;
pub const INTERMEDIATE: usize = 32;
pub const EXPERTS: usize = 4;
pub const MAX_TOKENS: usize = 4;

pub fn gpu() -> Option<Device> {
    // The harness would swallow `eprintln!`, and the skip would go unseen.
    static GPU: LazyLock<Option<Device>> = LazyLock::new(|| {
        let skip = |error: &Error| drop(writeln!(io::stderr(), "skipped on the GPU: {error}"));
        Device::cuda(0).inspect_err(skip).ok()
    });
    let required = env::var("NIBBLE_MOE_REQUIRE_GPU").is_ok_and(|value| value == "1");
    assert!(GPU.is_some() || !required, "NIBBLE_MOE_REQUIRE_GPU is set, and there is no GPU");
    GPU.clone()
}

pub fn devices() -> impl Iterator<Item = Device> {
    [Device::cpu()].into_iter().chain(gpu())
}

#[track_caller]
pub fn assert_refused<T: Debug>(result: Result<T>, parts: &[&str]) {
    let message = result.unwrap_err().to_string();
    for part in parts {
        assert!(message.contains(part), "`{part}` is not in: {message}");
    }
}

#[track_caller]
pub fn assert_close(tensor: &Tensor, expected: &[f32]) {
    let values = tensor.to_vec::<f32>().unwrap();
    let close =
        values.iter().zip(expected).all(|(value, expected)| (value - expected).abs() < 1e-6);
    assert!(close && values.len() == expected.len(), "{values:?} is not {expected:?}");
}

/// The only `pub` item.
pub fn declared(text: &str) -> Spec {
    nibble_moe_dsl::parse(text).unwrap().layers()[0].clone()
}

pub fn spec(routing: &str) -> Spec {
    declared(&format!("pub layer Square {{ weights: MxInt4 as Bf16, epilogue: Relu2, {routing} }}"))
}

pub fn shape() -> Shape {
    let shape = Shape::builder().hidden(HIDDEN).intermediate(INTERMEDIATE);
    shape.experts(EXPERTS).top_k(2).build().unwrap()
}

/// Each index of the first axis is filled with its own value.
pub fn filled(shape: &[usize], values: &[f32]) -> Tensor {
    let each = shape[1..].iter().product();
    let values: Vec<_> =
        values.iter().flat_map(|&value| vec![bf16::from_f32(value); each]).collect();
    Tensor::from_slice(shape, &values).unwrap()
}

/// Expert `e` turns a row full of a positive `v` into a row full of `(e + 1) v²`.
pub fn weights() -> Vec<(&'static str, Tensor)> {
    let ones = |rows, columns: usize| {
        Tensor::from_slice(
            &[EXPERTS, rows, columns / 2],
            &vec![0x11u8; EXPERTS * rows * columns / 2],
        )
    };
    let gains = [1.0, 2.0, 3.0, 4.0].map(|gain| gain / INTERMEDIATE as f32);
    vec![
        ("up.weight", ones(INTERMEDIATE, HIDDEN).unwrap()),
        ("up.scale", filled(&[EXPERTS, INTERMEDIATE, HIDDEN / 32], &[1.0 / HIDDEN as f32; 4])),
        ("down.weight", ones(HIDDEN, INTERMEDIATE).unwrap()),
        ("down.scale", filled(&[EXPERTS, HIDDEN, INTERMEDIATE / 32], &gains)),
    ]
}

pub fn builder() -> Builder<Layer> {
    Layer::builder(spec("routing: Renormalize"), &shape()).max_tokens(MAX_TOKENS)
}

/// The layer as a block's experts, with these of the block's fields.
pub fn block_spec(precision: &str, fields: &str) -> Spec {
    declared(&format!(
        "layer Square {{ weights: MxInt4 as {precision}, epilogue: Relu2, routing: Renormalize }}
         pub block Whole {{ experts: Square, {fields} }}"
    ))
}

pub const SHARED: &str = "shared: { weights: Bf16, epilogue: Relu2, gate: Sigmoid },";

/// For a block with [`SHARED`]. A row full of a positive `v` gets logits of `v × [0, 5, 0, 5]`, so
/// the routed experts give `3 v²`, and the shared one adds `8 v²` through an open gate.
pub fn block_weights(hidden: usize) -> Tensors {
    let means = |rows: &[f32], columns: usize| {
        let values = Vec::from_iter(rows.iter().map(|row| row / columns as f32));
        filled(&[rows.len(), columns], &values)
    };
    let own = [
        ("router.weight", means(&[0.0, 5.0, 0.0, 5.0], hidden)),
        ("shared.up.weight", means(&[1.0; INTERMEDIATE], hidden)),
        ("shared.down.weight", means(&vec![8.0; hidden], INTERMEDIATE)),
        ("shared_gate.weight", means(&[20.0], hidden)),
    ];
    let experts = weights().into_iter().map(|(name, it)| (format!("experts.{name}"), it));
    experts.chain(own.map(|(name, tensor)| (name.into(), tensor))).collect()
}

/// The one value that fills each row.
#[track_caller]
pub fn row_values(out: &Tensor) -> Vec<f32> {
    let values = out.to_vec::<bf16>().unwrap();
    let rows = values.chunks(out.shape()[out.shape().len() - 1]);
    rows.inspect(|row| assert!(row.iter().all(|value| *value == row[0]), "{row:?}"))
        .map(|row| row[0].to_f32())
        .collect()
}

/// A layer and everything for a call with two tokens.
pub struct Setup {
    pub layer: Layer,
    pub x: Tensor,
    pub ids: Tensor,
    pub weights: Tensor,
    pub out: Tensor,
    pub workspace: Workspace,
}

/// 1² × (1 × 1 + 0.5 × 4), and 2² × (2 × 3) beside an id of no expert.
pub const EXPECTED: [f32; 2] = [3.0, 24.0];

impl Setup {
    pub fn new(device: &Device) -> Self {
        Self::of(builder().tensors(weights()).build(device).unwrap())
    }

    pub fn of(layer: Layer) -> Self {
        let moved = |tensor: Result<Tensor>| tensor.unwrap().to(layer.device()).unwrap();
        Self {
            x: moved(Ok(filled(&[2, HIDDEN], &[1.0, 2.0]))),
            ids: moved(Tensor::from_slice(&[2, 2], &[0, 3, -1, 2])),
            weights: moved(Tensor::from_slice(&[2, 2], &[1.0f32, 0.5, 8.0, 2.0])),
            out: Tensor::zeros(layer.device(), DType::Bf16, &[2, HIDDEN]).unwrap(),
            workspace: layer.workspace().unwrap(),
            layer,
        }
    }

    pub fn launch(&mut self, stream: &Stream) -> Result<()> {
        let call = self.layer.call(&self.x, Route::top_k(&self.ids, &self.weights));
        call.launch(&mut self.out, &mut self.workspace, stream)
    }

    /// Launches on a new stream, and reads the output.
    pub fn run(&mut self) -> Result<Vec<f32>> {
        self.launch(&self.layer.device().stream()?).map(|()| row_values(&self.out))
    }
}
