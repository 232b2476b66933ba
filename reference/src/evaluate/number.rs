//! The arithmetic that a layer is evaluated in: plain values for the CPU device, and intervals for
//! the bound on a kernel's error.

use std::ops::Range;

use nibble_moe_spec::{BinaryOp, Comparison, Condition, DType, Expr, Function, Precision, UnaryOp};

use super::{Expert, dot_products, rounding::Rounding};
use crate::{decode, loops::largest_magnitude};

/// Stands for one FP32 value.
pub trait Number: Copy + Send + Sync + From<f32> {
    /// Rows of activations, made ready for [`Self::multiply`].
    type Operand: Sync;
    /// What it needs to know of the tensor cores.
    type Adders: Copy + Sync;
    /// A running sum.
    type Total: Copy + Default;

    fn unary(self, op: UnaryOp) -> Self;
    fn binary(self, op: BinaryOp, other: Self) -> Self;
    /// `None` if the answer could be either.
    fn compare(self, comparison: Comparison, other: Self) -> Option<bool>;
    /// One of two values that are both right.
    fn either(self, other: Self) -> Self;
    /// To BF16, F16 or F32.
    fn round_to(self, dtype: DType) -> Self;
    /// Replaces each value of one block by its code times the block's scale.
    fn quantize(block: &mut [Self], rounding: Rounding);
    /// Whether a product reads quantized values with no rounding to the layer's precision.
    fn reads_codes(_: Self::Adders) -> bool {
        false
    }
    /// A bias, which a kernel that splits K may add before it sums the parts.
    fn bias(value: f32) -> Self;

    fn add_to(self, total: &mut Self::Total);
    fn from_total(total: Self::Total) -> Self;

    fn operand(
        values: &[Self],
        width: usize,
        precision: Precision,
        adders: Self::Adders,
    ) -> Self::Operand;
    /// The product of each row of activations with each of these rows, as `[tokens, rows]`.
    fn multiply(operand: &Self::Operand, matrix: &Expert, rows: Range<usize>) -> Vec<Self>;

    fn square(self) -> Self {
        let size = self.unary(UnaryOp::Abs);
        size.binary(BinaryOp::Mul, size)
    }

    fn sum(terms: impl IntoIterator<Item = Self>) -> Self {
        let mut total = Self::Total::default();
        terms.into_iter().for_each(|term| term.add_to(&mut total));
        Self::from_total(total)
    }
}

/// Sums and functions are computed in FP64 and rounded once.
impl Number for f32 {
    type Operand = Vec<f64>;
    type Adders = ();
    type Total = f64;

    fn unary(self, op: UnaryOp) -> Self {
        unary(op, self.into()) as f32
    }

    fn binary(self, op: BinaryOp, other: Self) -> Self {
        match op {
            BinaryOp::Add => self + other,
            BinaryOp::Sub => self - other,
            BinaryOp::Mul => self * other,
            BinaryOp::Div => self / other,
            BinaryOp::Min | BinaryOp::Max if self.is_nan() || other.is_nan() => f32::NAN,
            BinaryOp::Min => self.min(other),
            BinaryOp::Max => self.max(other),
        }
    }

    fn compare(self, comparison: Comparison, other: Self) -> Option<bool> {
        Some(match comparison {
            Comparison::Less => self < other,
            Comparison::LessOrEqual => self <= other,
            Comparison::Greater => self > other,
            Comparison::GreaterOrEqual => self >= other,
            Comparison::Equal => self == other,
            Comparison::NotEqual => self != other,
        })
    }

    fn either(self, _: Self) -> Self {
        self
    }

    fn round_to(self, dtype: DType) -> Self {
        decode::round_to(dtype, self)
    }

    fn quantize(block: &mut [Self], rounding: Rounding) {
        let rank = rounding.rank_for(largest_magnitude(block));
        block.iter_mut().for_each(|value| *value = rounding.round(*value, rank));
    }

    fn bias(value: f32) -> Self {
        value
    }

    fn add_to(self, total: &mut f64) {
        *total += f64::from(self);
    }

    fn from_total(total: f64) -> Self {
        total as f32
    }

    fn operand(values: &[Self], _: usize, _: Precision, (): ()) -> Vec<f64> {
        values.iter().map(|&value| value.into()).collect()
    }

    fn multiply(operand: &Vec<f64>, matrix: &Expert, rows: Range<usize>) -> Vec<Self> {
        let sums = dot_products(operand, &matrix.dequantize(rows), matrix.of.places.source.columns);
        sums.into_iter().map(|sum| sum as f32).collect()
    }
}

/// A function's value, to FP64 accuracy. `libm` gives the same bits on every platform.
pub(crate) fn unary(op: UnaryOp, x: f64) -> f64 {
    match op {
        UnaryOp::Neg => -x,
        UnaryOp::Abs => x.abs(),
        UnaryOp::Exp => libm::exp(x),
        UnaryOp::Log => libm::log(x),
        UnaryOp::Sqrt => x.sqrt(),
        UnaryOp::Tanh => libm::tanh(x),
        UnaryOp::Erf => libm::erf(x),
        UnaryOp::Sigmoid => 1.0 / (1.0 + libm::exp(-x)),
        UnaryOp::Softplus => x.max(0.0) + libm::log1p(libm::exp(-x.abs())),
    }
}

/// Applies one function many times, reusing its storage.
pub(super) struct Interpreter<'a, N> {
    function: &'a Function,
    inputs: Vec<N>,
    bindings: Vec<N>,
}

impl<'a, N: Number> Interpreter<'a, N> {
    pub(super) fn new(function: &'a Function) -> Self {
        Self { function, inputs: Vec::new(), bindings: Vec::new() }
    }

    pub(super) fn call(&mut self, inputs: impl IntoIterator<Item = N>) -> N {
        self.inputs.clear();
        self.inputs.extend(inputs);
        self.bindings.clear();
        for binding in &self.function.bindings {
            self.bindings.push(self.value(&binding.value));
        }
        self.value(&self.function.result)
    }

    fn value(&self, expr: &Expr) -> N {
        match expr {
            Expr::Constant(value) => N::from(*value),
            Expr::Input(index) => self.inputs[*index],
            Expr::Binding(index) => self.bindings[*index],
            Expr::Unary(op, value) => self.value(value).unary(*op),
            Expr::Binary(op, left, right) => self.value(left).binary(*op, self.value(right)),
            Expr::Select(condition, then, otherwise) => match self.holds(condition) {
                Some(true) => self.value(then),
                Some(false) => self.value(otherwise),
                None => self.value(then).either(self.value(otherwise)),
            },
        }
    }

    fn holds(&self, condition: &Condition) -> Option<bool> {
        // One side that is `decisive` settles the matter, even if the other is unknown.
        let connect = |left, right, decisive| match (self.holds(left), self.holds(right)) {
            (Some(side), _) | (_, Some(side)) if side == decisive => Some(decisive),
            (left, right) => left.and(right),
        };
        match condition {
            Condition::Compare(comparison, left, right) => {
                self.value(left).compare(*comparison, self.value(right))
            }
            Condition::Not(inner) => self.holds(inner).map(|holds| !holds),
            Condition::And(left, right) => connect(left, right, false),
            Condition::Or(left, right) => connect(left, right, true),
        }
    }
}
