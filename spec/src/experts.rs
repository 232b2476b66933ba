//! Experts and linears, and the matrices that they are made of.

use crate::{
    BlockFormat, Expr, Format, Function, Gemm, Layout, Norm, Quantization, Routing, Storage, words,
};

#[derive(Debug, Clone, PartialEq)]
pub struct Experts {
    pub mlp: Mlp,
    /// How logits become ids and weights; without it the host brings them.
    pub routing: Option<Routing>,
    /// The norm of each expert's result.
    pub result_norm: Option<Norm>,
    /// What a token crosses between ranks as, if not in the layer's precision. Not `MxFp4`, and
    /// `NvFp4` only where the activations are, with input scales per layer.
    pub dispatch: Option<BlockFormat>,
}

/// Two matrix products with an activation between them.
#[derive(Debug, Clone, PartialEq)]
pub struct Mlp {
    pub gate_up: Matrix,
    pub down: Matrix,
    /// `Separate` unless the epilogue is gated.
    pub order: GateUpOrder,
    /// Whether each matrix has a bias per row, of the layer's precision.
    pub bias: bool,
    pub epilogue: Epilogue,
    /// How both products' inputs are quantized, if they are.
    pub activations: Option<Quantization>,
}

impl Mlp {
    pub fn matrix(&self, gemm: Gemm) -> &Matrix {
        match gemm {
            Gemm::GateUp => &self.gate_up,
            Gemm::Down => &self.down,
        }
    }
}

/// One matrix product.
#[derive(Debug, Clone, PartialEq)]
pub struct Linear {
    pub matrix: Matrix,
    /// Whether it has a bias per row, of the layer's precision.
    pub bias: bool,
    /// How its input is quantized, if it is.
    pub activations: Option<Quantization>,
}

/// How one matrix is stored by the host.
#[derive(Debug, Clone, PartialEq)]
pub struct Matrix {
    pub format: Format,
    /// Where each scale lies, and each zero point or offset.
    pub scales: Layout,
    pub storage: Storage,
    /// The product's input is first multiplied, in runs of this many values, by Sylvester's Hadamard
    /// matrix over the root of its size. That is done in FP32, pairing the nearest values first, and
    /// rounded to the layer's precision. The weights must have been rotated alike.
    pub rotation: Option<usize>,
}

impl Matrix {
    pub const ROTATIONS: [usize; 5] = [16, 32, 64, 128, 256];

    /// With its weights and its scales row by row, as checkpoints store them.
    pub fn row_major(format: Format) -> Self {
        Self { format, scales: Layout::linear(), storage: Storage::default(), rotation: None }
    }
}

words! {
    /// How the rows of the gate and up matrices are arranged.
    pub enum GateUpOrder {
        /// Two tensors.
        Separate,
        /// All gate rows, then all up rows.
        GateFirst,
        /// All up rows, then all gate rows.
        UpFirst,
        /// Gate 0, up 0, gate 1, up 1, …
        InterleavedGateFirst,
        /// Up 0, gate 0, up 1, gate 1, …
        InterleavedUpFirst,
    }
}

impl GateUpOrder {
    /// Those of one tensor that holds both.
    pub const FUSED: [Self; 4] =
        [Self::GateFirst, Self::UpFirst, Self::InterleavedGateFirst, Self::InterleavedUpFirst];

    /// The row at which gate or up starts in their tensor, and the step to its next.
    pub fn rows(self, is_gate: bool, intermediate: usize) -> (usize, usize) {
        let gate_first = matches!(self, Self::GateFirst | Self::InterleavedGateFirst);
        let place = usize::from(gate_first != is_gate);
        match self {
            Self::Separate => (0, 1),
            Self::GateFirst | Self::UpFirst => (place * intermediate, 1),
            Self::InterleavedGateFirst | Self::InterleavedUpFirst => (place, 2),
        }
    }
}

/// The activation between the two matrices.
#[derive(Debug, Clone, PartialEq)]
pub struct Epilogue {
    /// Whether there is a gate matrix.
    pub gated: bool,
    /// The names of the `PerExpert` parameters. Constant ones are already in the function.
    pub per_expert: Vec<String>,
    /// Its inputs are the gate (if gated), the up value, then the per-expert parameters.
    pub function: Function,
}

impl Epilogue {
    /// No gate and no activation.
    pub fn identity() -> &'static Self {
        static IDENTITY: Epilogue = Epilogue {
            gated: false,
            per_expert: Vec::new(),
            function: Function { bindings: Vec::new(), result: Expr::Input(0) },
        };
        &IDENTITY
    }
}
