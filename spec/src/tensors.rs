//! The tensors that a layer is built from, and where each matrix's rows lie in them.

use crate::{DType, Definition, GateUpOrder, Gemm, Kind, Routing, Shape};

/// A tensor that a layer needs.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct TensorSpec {
    pub(crate) name: String,
    dtype: DType,
    shape: Vec<usize>,
    other_shape: Option<Vec<usize>>,
    any_float: bool,
}

#[warn(missing_docs)]
impl TensorSpec {
    fn new(name: String, dtype: DType, shape: &[usize]) -> Self {
        Self { name, dtype, shape: shape.to_vec(), other_shape: None, any_float: false }
    }

    pub(crate) fn any_float(name: &str, dtype: DType, shape: &[usize]) -> Self {
        Self { any_float: true, ..Self::new(name.into(), dtype, shape) }
    }

    /// Its name, such as `down.scale`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its element type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// Its dimensions, experts first if there are several.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// Whether such a tensor will do. One-byte types may be plain `U8`, an expert's scales may be
    /// flat, blocked weights may keep their row-major shape, a fused gate and up may share one
    /// global scale, and the tensors of a routing, a norm, a router and a shared gate may be BF16,
    /// F16 or F32.
    pub fn accepts(&self, dtype: DType, shape: &[usize]) -> bool {
        let is_float = matches!(dtype, DType::Bf16 | DType::F16 | DType::F32);
        let is_bytes = dtype == DType::U8 && self.dtype.size() == 1;
        (dtype == self.dtype || is_bytes || (is_float && self.any_float))
            && (shape == self.shape || Some(shape) == self.other_shape.as_deref())
    }
}

/// One of an expert's matrices.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Projection {
    Gate,
    Up,
    Down,
}

impl Projection {
    pub fn gemm(self) -> Gemm {
        if self == Self::Down { Gemm::Down } else { Gemm::GateUp }
    }
}

/// Where a projection lies in the host's tensors. Its row `r` is their row
/// `first_row + r * row_step`, in the weights, the scales and the bias alike.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Source {
    /// What the tensors' names start with: `gate`, `up`, `gate_up` or `down`; in a linear, nothing.
    pub prefix: &'static str,
    /// Rows per expert in those tensors.
    pub tensor_rows: usize,
    pub rows: usize,
    pub columns: usize,
    pub first_row: usize,
    pub row_step: usize,
    /// Its column in a `global_scale` of shape `[experts, 2]`, which is ordered as the rows are.
    pub global_index: usize,
}

impl Source {
    /// The name of one of its tensors, such as its `scale`.
    pub fn tensor(&self, part: &str) -> String {
        if self.prefix.is_empty() { part.into() } else { format!("{}.{part}", self.prefix) }
    }
}

impl Definition {
    /// The matrices that each expert has.
    pub fn projections(&self) -> &'static [Projection] {
        let all = &[Projection::Gate, Projection::Up, Projection::Down];
        match self.kind() {
            Kind::Norm => &[],
            Kind::Linear => &all[1..2],
            _ if self.epilogue().gated => all,
            _ => &all[1..],
        }
    }

    pub fn source(&self, projection: Projection, shape: &Shape) -> Source {
        let (hidden, intermediate) = (shape.hidden(), shape.intermediate());
        let (prefix, rows, columns) = match projection {
            _ if self.kind() == Kind::Linear => ("", intermediate, hidden),
            Projection::Gate => ("gate", intermediate, hidden),
            Projection::Up => ("up", intermediate, hidden),
            Projection::Down => ("down", hidden, intermediate),
        };
        let order =
            if projection == Projection::Down { GateUpOrder::Separate } else { self.order() };
        let (first_row, row_step) = order.rows(projection == Projection::Gate, rows);
        let (prefix, tensor_rows) =
            if order == GateUpOrder::Separate { (prefix, rows) } else { ("gate_up", 2 * rows) };
        let global_index = first_row.min(1);
        Source { prefix, tensor_rows, rows, columns, first_row, row_step, global_index }
    }

    pub(crate) fn own_tensors(&self, shape: &Shape) -> Vec<TensorSpec> {
        let mut tensors = Vec::new();
        for &projection in self.projections() {
            let source = self.source(projection, shape);
            if projection != Projection::Up || source.tensor_rows == source.rows {
                tensors.extend(self.one_experts_tensors(projection, source));
            }
        }
        for name in &self.epilogue().per_expert {
            tensors.push(TensorSpec::new(format!("epilogue.{name}"), DType::F32, &[]));
        }
        if self.is_routed() {
            for tensor in &mut tensors {
                for dimensions in [&mut tensor.shape].into_iter().chain(&mut tensor.other_shape) {
                    dimensions.insert(0, shape.local_experts().len());
                }
            }
        }
        for &gemm in self.gemms().iter().filter(|_| self.has_input_scales()) {
            let scale = |shape: &[usize]| {
                TensorSpec::new(self.input_scale_name(gemm).into(), DType::F32, shape)
            };
            let experts = [shape.local_experts().len()];
            tensors.push(match self.has_input_scales_per_expert() {
                true => scale(&experts),
                false => TensorSpec { other_shape: Some(vec![1]), ..scale(&[]) },
            });
        }
        if let Some((name, norm)) = self.norm_weight_name().zip(self.norm()) {
            let dimensions = [shape.local_experts().len(), shape.hidden()];
            let dimensions = &dimensions[usize::from(!norm.is_per_expert())..];
            tensors.push(TensorSpec::any_float(name, DType::F32, dimensions));
        }
        for name in self.routing().into_iter().flat_map(Routing::tensor_names) {
            tensors.push(TensorSpec::any_float(&name, DType::F32, &[shape.experts()]));
        }
        tensors
    }

    /// The name of its norm's tensor, if it has one.
    pub fn norm_weight_name(&self) -> Option<&'static str> {
        let name = if self.kind() == Kind::Norm { "weight" } else { "result_norm.weight" };
        self.norm()?.weight.map(|_| name)
    }

    /// Whether one of its tensors is whole on every rank, with no part for each local expert.
    pub fn is_shared_by_experts(&self, name: &str) -> bool {
        name.starts_with("routing.")
            || (self.norm_weight_name() == Some(name)
                && self.norm().is_some_and(|norm| !norm.is_per_expert()))
            || (name.ends_with("input_scale") && !self.has_input_scales_per_expert())
    }

    fn one_experts_tensors(&self, projection: Projection, source: Source) -> Vec<TensorSpec> {
        let matrix = self.matrix(projection.gemm());
        let (format, rows) = (matrix.format, source.tensor_rows);
        let part =
            |part, dtype, shape: &[usize]| TensorSpec::new(source.tensor(part), dtype, shape);
        let or =
            |tensor, other: &[usize]| TensorSpec { other_shape: Some(other.to_vec()), ..tensor };

        let dtype = format.element.dtype();
        let width = source.columns * format.element.bits() / 8 / dtype.size();
        let mut tensors =
            vec![match matrix.storage.block_bytes.map(|bytes| bytes / dtype.size()) {
                Some(block) => {
                    or(part("weight", dtype, &[width / block, rows, block]), &[rows, width])
                }
                None => part("weight", dtype, &[rows, width]),
            }];
        if let Some(scale) = format.scale {
            let [scale_rows, scale_columns] = scale.per.grid(rows, source.columns);
            let padded = matrix.scales.padded(scale_rows, scale_columns);
            let flat = [padded[0].saturating_mul(padded[1])];
            tensors.push(or(part("scale", scale.of_type.dtype(), &padded), &flat));
            if format.element.has_zero_points() {
                tensors.push(or(part("zero_point", DType::U8, &padded), &flat));
            }
            if let Some(offsets) = format.element.offsets() {
                tensors.push(or(part("offset", offsets.dtype(), &padded), &flat));
            }
            if scale.act_order {
                tensors.push(part("group_index", DType::I32, &[source.columns]));
            }
        }
        if format.global.is_some() {
            let halves: &[usize] = if rows == source.rows { &[] } else { &[2] };
            tensors.push(or(part("global_scale", DType::F32, halves), &[]));
        }
        if self.has_bias() {
            tensors.push(part("bias", self.precision.dtype(), &[rows]));
        }
        tensors
    }
}
