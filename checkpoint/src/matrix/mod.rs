//! One stored matrix, whoever exported it, and any part of it in the layout that a layer takes.

mod format;
mod grid;
mod values;

use bytes::Bytes;
use itertools::Itertools;
use nibble_moe_spec::{
    DType, Element, Format, GateUpOrder, GlobalScale, Precision, ScaleType, Span,
};
use safetensors::Dtype;

use crate::{
    Error, Result,
    files::{FLOATS, Stored, convert, narrow},
};
pub(crate) use format::{integer_element, share_format};
pub(crate) use grid::{Grid, Packing, Recoding, all};

/// The span of a scale that serves a whole matrix.
pub(crate) const WHOLE: Span = Span::Tile(usize::MAX, usize::MAX);
const E4M3_NEGATIVE_ZERO: u8 = 0x80;

/// What a matrix is read as.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Wanted {
    pub rows: usize,
    pub columns: usize,
    pub precision: Precision,
}

impl Wanted {
    pub fn size(self) -> [usize; 2] {
        [self.rows, self.columns]
    }
}

/// Every tensor's type and shape has been checked, but no value has been read.
#[derive(Debug, Clone)]
pub(crate) struct Matrix {
    pub module: String,
    pub precision: Precision,
    pub element: Element,
    pub weight: Grid,
    pub scales: Option<Scales>,
    /// One number, or one for each of gate and up in the order of the rows.
    pub global: Option<(GlobalScale, Stored)>,
    /// That of its rows, if it holds both gate and up.
    pub order: GateUpOrder,
    pub bias: Option<Stored>,
    /// A tensor that repeats the rows and columns.
    pub stated_size: Option<Stored>,
    /// One for each column, by which the model multiplies its input first.
    pub input_factors: Option<Stored>,
    /// The format that [`share_format`] gave it in place of its own.
    pub shared_format: Option<Format>,
}

#[derive(Debug, Clone)]
pub(crate) struct Scales {
    pub values: Grid,
    /// As stored. Unlike a declared one, it may be any size and may overhang the matrix.
    pub per: Span,
    /// They are coded as the weights are.
    pub zero_points: Option<Grid>,
    /// In place of those, in a declared format.
    pub offsets: Option<Grid>,
    /// Whether the configuration says that any zero points all stand for zero.
    pub symmetric: bool,
    /// Without `act_order` it must count up group by group.
    pub group_index: Option<Stored>,
    pub act_order: bool,
}

impl Scales {
    pub fn new(values: Grid, per: Span) -> Self {
        let (zero_points, offsets, group_index) = (None, None, None);
        Self { values, per, zero_points, offsets, symmetric: false, group_index, act_order: false }
    }

    fn of_type(&self) -> ScaleType {
        self.values.tensor.scale_type()
    }
}

/// The part of a matrix that one rank holds.
#[derive(Debug, Clone)]
pub(crate) struct Part {
    pub rows: Vec<usize>,
    pub columns: Vec<usize>,
    /// For a part of an act-order matrix's columns, the groups that they make up.
    pub groups: Option<std::ops::Range<usize>>,
}

impl Matrix {
    pub fn new(module: &str, element: Element, weight: Grid, wanted: Wanted) -> Self {
        Self {
            module: module.into(),
            precision: wanted.precision,
            element,
            weight,
            scales: None,
            global: None,
            order: GateUpOrder::Separate,
            bias: None,
            stated_size: None,
            input_factors: None,
            shared_format: None,
        }
    }

    /// BF16, F16 or F32 weights. The last are rounded to the layer's precision.
    pub fn plain(module: &str, weight: Stored, transposed: bool, wanted: Wanted) -> Result<Self> {
        let packing = if transposed { Packing::Transposed } else { Packing::RowMajor };
        let element = match weight.dtype {
            Dtype::BF16 => Element::Bf16,
            Dtype::F16 => Element::F16,
            _ => Element::plain(wanted.precision),
        };
        Ok(Self::new(module, element, Grid::plain(weight, FLOATS, wanted.size(), packing)?, wanted))
    }

    pub fn is_quantized(&self) -> bool {
        self.element.bits() < 16
    }

    pub fn whole(&self) -> Part {
        Part { rows: all(self.weight.rows), columns: all(self.weight.columns), groups: None }
    }

    pub fn weights(&self, part: &Part) -> Bytes {
        if self.is_expanded() {
            return narrow(self.precision.dtype(), self.dequantized(part).into_iter());
        }
        let weights = self.weight.select(&part.rows, &part.columns);
        match self.weight.tensor.float_type() {
            Some(stored) => convert(weights, stored, self.format().element.dtype()),
            None => weights,
        }
    }

    /// The stored rows and columns behind the scales of a part, which starts on a block's edge.
    fn scale_picks(&self, scales: &Scales, part: &Part) -> [Vec<usize>; 2] {
        let [height, width] = scales.per.extent(self.weight.columns);
        let rows = |step| part.rows.iter().step_by(step).map(|row| row / height).collect();
        let Some(declared) = self.format().scale else {
            return [rows(1), all(scales.values.columns)];
        };
        let [down, across] = declared.per.extent(self.weight.columns);
        let (rows, starts) = (rows(down), part.columns.iter().step_by(across));
        let columns = match &part.groups {
            Some(groups) => groups.clone().collect(),
            None if declared.act_order => {
                (0..starts.len()).map(|group| group.min(scales.values.columns - 1)).collect()
            }
            None => starts.map(|column| column / width).collect(),
        };
        [rows, columns]
    }

    pub fn block_scales(&self, part: &Part) -> Bytes {
        self.scales.as_ref().map_or_else(Bytes::new, |scales| {
            let [rows, columns] = self.scale_picks(scales, part);
            scales.values.select(&rows, &columns)
        })
    }

    pub fn zero_points(&self, part: &Part) -> Bytes {
        let Some(scales) = &self.scales else { return Bytes::new() };
        let [rows, columns] = self.scale_picks(scales, part);
        scales.zero_points.as_ref().map_or_else(Bytes::new, |it| it.items(&rows, &columns).into())
    }

    pub fn offsets(&self, part: &Part) -> Bytes {
        let Some(scales) = &self.scales else { return Bytes::new() };
        let [rows, columns] = self.scale_picks(scales, part);
        scales.offsets.as_ref().map_or_else(Bytes::new, |it| it.select(&rows, &columns))
    }

    /// Each column's stored group.
    pub fn groups(&self) -> Vec<i64> {
        let stored = self.scales.as_ref().and_then(|it| it.group_index.as_ref()?.integers());
        // compressed-tensors fills an index that it does not use with -1.
        stored
            .filter(|index| index.iter().any(|&group| group != -1))
            .unwrap_or_else(|| self.in_order())
    }

    fn in_order(&self) -> Vec<i64> {
        let width = self.weight.columns;
        let size = self.scales.as_ref().map_or(width, |scales| scales.per.extent(width)[1]);
        (0..width).map(|column| (column / size) as i64).collect()
    }

    pub fn group_index(&self, part: &Part) -> Bytes {
        let (index, first) = (self.groups(), part.groups.as_ref().map_or(0, |it| it.start as i64));
        let groups = part.columns.iter().map(|&column| (index[column] - first) as i32);
        groups.flat_map(i32::to_le_bytes).collect()
    }

    /// So many of them, since fused gate and up may share one.
    pub fn global_scales(&self, count: usize) -> Bytes {
        let stored = self.global.iter().flat_map(|it| it.1.floats()).collect_vec();
        narrow(DType::F32, stored.into_iter().cycle().take(count))
    }

    pub fn biases(&self, part: &Part) -> Bytes {
        let Some(bias) = &self.bias else { return Bytes::new() };
        let values: Vec<_> = bias.floats().collect();
        narrow(self.precision.dtype(), part.rows.iter().map(|&row| values[row]))
    }

    /// Reads everything of a part but its weights, so that a fault is named as the file names it.
    pub fn check_values(&self, part: &Part) -> Result<()> {
        if let Some(stated) = &self.stated_size {
            let (found, size) = (stated.integers(), self.weight.size());
            if let Some(found) = found.filter(|found| *found != size.map(|size| size as i64)) {
                return Err(faulty(stated, format!("{found:?}, but the matrix is {size:?}")));
            }
        }
        self.bias.iter().chain(&self.input_factors).try_for_each(check_finite)?;
        let globals = self.global.iter().flat_map(|it| it.1.floats().map(move |value| (it, value)));
        for ((kind, scale), value) in globals {
            if !value.is_finite() || value < 0.0 || (*kind == GlobalScale::Divisor && value == 0.0)
            {
                let rule = "a global scale must be finite and not negative, and a divisor not zero";
                return Err(faulty(scale, format!("{value}, but {rule}")));
            }
            // An exporter writes this for a matrix of zeros.
            if value == 0.0 {
                tracing::warn!("`{}` is 0, so every weight of its matrix is 0", scale.name);
            }
        }
        let Some(scales) = &self.scales else { return Ok(()) };
        let [rows, columns] = self.scale_picks(scales, part);
        let place = |at: usize| {
            format!("row {}, block {}", rows[at / columns.len()], columns[at % columns.len()])
        };
        let values = scales.values.select(&rows, &columns);
        if let Some(at) = first_not_finite(scales.of_type(), &values) {
            let found =
                format!("NaN or infinite in {}, but a scale must be a finite number", place(at));
            return Err(faulty(&scales.values.tensor, found));
        }
        // Blackwell's tensor cores take these as unsigned, so engines disagree on what a sign means.
        if (self.element, scales.of_type()) == (Element::E2m1, ScaleType::E4m3)
            && let Some(at) = first_where(&values, |&[scale]| scale > E4M3_NEGATIVE_ZERO)
        {
            let found = format!("negative in {}, but NVFP4's scales have no sign", place(at));
            return Err(faulty(&scales.values.tensor, found));
        }
        if let Some(zeros) = scales.zero_points.as_ref().filter(|_| scales.symmetric) {
            let values = zeros.items(&rows, &columns);
            if let Some(at) = values.iter().position(|&zero| self.meaning(zero) != 0.0) {
                let is_signed = zeros.recoding.is_some_and(|it| it.signed);
                let neutral = if is_signed { 0.0 } else { f32::from(1u8 << (zeros.bits - 1)) };
                let found = format!(
                    "a zero point of {} in {}, but the configuration calls the weights symmetric, \
                     which means {neutral}; correct `sym`, `symmetric`, `checkpoint_format` or \
                     AWQ's `zero_point`",
                    self.meaning(values[at]) + neutral,
                    place(at)
                );
                return Err(faulty(&zeros.tensor, found));
            }
        }
        self.check_groups()
    }

    pub fn check_groups(&self) -> Result<()> {
        let Some(Scales { group_index: Some(tensor), values, act_order, .. }) = &self.scales else {
            return Ok(());
        };
        let (index, count) = (self.groups(), values.columns as i64);
        if let Some(column) = index.iter().position(|group| !(0..count).contains(group)) {
            let found = format!("{} at {column}, but there are {count} groups", index[column]);
            return Err(faulty(tensor, found));
        }
        if !act_order && index != self.in_order() {
            let found = "out of order, but the configuration says that `desc_act` is false";
            return Err(faulty(tensor, found.into()));
        }
        Ok(())
    }
}

/// For a BF16, F16 or F32 tensor.
pub(crate) fn check_finite(tensor: &Stored) -> Result<()> {
    let Some(at) = first_not_finite(tensor.scale_type(), &tensor.data) else { return Ok(()) };
    let value = tensor.floats().nth(at).unwrap_or(f32::NAN);
    Err(faulty(tensor, format!("{value} at element {at}, but must be a finite number")))
}

fn faulty(tensor: &Stored, found: String) -> Error {
    Error::checkpoint(format!("`{}` is {found}", tensor.name))
}

/// In every scale type, the values that are not finite are those with all of some bits set.
fn first_not_finite(of_type: ScaleType, scales: &[u8]) -> Option<usize> {
    fn find<const N: usize>(scales: &[u8], bits: [u8; N]) -> Option<usize> {
        first_where::<N>(scales, |it| {
            (0..N).fold(true, |all, i| all & (it[i] & bits[i] == bits[i]))
        })
    }
    let least = of_type.float().largest + 1;
    match of_type.dtype().size() {
        1 => find(scales, [least as u8]),
        2 => find(scales, (least as u16).to_le_bytes()),
        _ => find(scales, least.to_le_bytes()),
    }
}

fn first_where<const N: usize>(scales: &[u8], is_bad: impl Fn(&[u8; N]) -> bool) -> Option<usize> {
    let mut scales = scales.as_chunks().0.iter();
    // The pass that cannot stop early is vectorised.
    let any = scales.clone().fold(false, |any, scale| any | is_bad(scale));
    any.then(|| scales.position(is_bad))?
}

pub(crate) fn greatest_common_divisor(a: usize, b: usize) -> usize {
    if b == 0 { a } else { greatest_common_divisor(b, a % b) }
}
