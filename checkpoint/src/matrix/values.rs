//! What a matrix's codes and scales mean, for one that is not left to the kernels.

use itertools::Itertools;
use nibble_moe_spec::{DType, Element, GateUpOrder, GlobalScale, ScaleType};
use safetensors::Dtype;

use super::{Matrix, Part, Scales, grid::all};
use crate::{
    Result,
    files::{Stored, narrow, widen},
};

impl Matrix {
    /// The whole matrix as `[rows, columns]` without its bias, after [`Self::check_values`].
    /// Unquantized weights keep their type, and the rest become F32.
    pub fn values(&self) -> Result<Stored> {
        let (part, tensor) = (self.whole(), &self.weight.tensor);
        self.check_values(&part)?;
        let (dtype, data) = match (tensor.float_type(), &self.global) {
            (Some(_), None) => (tensor.dtype, self.weight.select(&part.rows, &part.columns)),
            _ => (Dtype::F32, narrow(DType::F32, self.dequantized(&part).into_iter())),
        };
        Ok(Stored { name: tensor.name.clone(), dtype, shape: self.weight.size().into(), data })
    }

    /// The weights of a part, with every scale applied.
    pub(super) fn dequantized(&self, part: &Part) -> Vec<f32> {
        let mut values = self.elements(part);
        if let Some(scales) = &self.scales {
            self.apply(scales, part, &mut values);
        }
        if let Some(factors) = &self.input_factors {
            let factors = Vec::from_iter(factors.floats());
            let columns = part.columns.iter().cycle();
            values.iter_mut().zip(columns).for_each(|(value, &column)| *value *= factors[column]);
        }
        if let Some((kind, scales)) = &self.global {
            let scales = Vec::from_iter(scales.floats());
            for (values, row) in values.chunks_mut(part.columns.len()).zip(&part.rows) {
                let scale = match self.order {
                    GateUpOrder::GateFirst | GateUpOrder::UpFirst => {
                        scales[row * scales.len() / self.weight.rows]
                    }
                    _ => scales[row % scales.len()],
                };
                values.iter_mut().for_each(|value| match kind {
                    GlobalScale::Multiplier => *value *= scale,
                    GlobalScale::Divisor => *value /= scale,
                });
            }
        }
        values
    }

    fn apply(&self, scales: &Scales, part: &Part, values: &mut [f32]) {
        let (index, [height, _]) = (self.groups(), scales.per.extent(self.weight.columns));
        let rows: Vec<_> = part.rows.iter().map(|row| row / height).collect();
        let groups = all(scales.values.columns);
        let factors = scale_values(scales.of_type(), &scales.values.select(&rows, &groups));
        let zeros = scales.zero_points.iter().flat_map(|zeros| zeros.items(&rows, &groups));
        let zeros =
            zeros.map(|it| self.meaning(it)).pad_using(factors.len(), |_| 0.0).collect_vec();
        let offsets = scales.offsets.as_ref().map_or(Vec::new(), |offsets| {
            scale_values(offsets.tensor.scale_type(), &offsets.select(&rows, &groups))
        });
        for (at, row) in values.chunks_mut(part.columns.len()).enumerate() {
            for (value, &column) in row.iter_mut().zip(&part.columns) {
                let block = at * groups.len() + index[column] as usize;
                *value =
                    (*value - zeros[block]) * factors[block] + offsets.get(block).unwrap_or(&-0.0);
            }
        }
    }

    /// Before zero points and scales.
    fn elements(&self, Part { rows, columns, .. }: &Part) -> Vec<f32> {
        if let Some(dtype) = self.weight.tensor.float_type() {
            return widen(dtype, &self.weight.select(rows, columns)).collect();
        }
        let meanings: [f32; 256] = std::array::from_fn(|code| self.meaning(code as u8));
        let codes = self.weight.items(rows, columns);
        codes.into_iter().map(|code| meanings[usize::from(code)]).collect()
    }

    pub(super) fn meaning(&self, code: u8) -> f32 {
        let value = self.element.value(code.into());
        if matches!(self.element, Element::Table(_)) { self.precision.round(value) } else { value }
    }
}

fn scale_values(of_type: ScaleType, scales: &[u8]) -> Vec<f32> {
    match of_type.float() {
        byte if byte.bits() == 8 => scales.iter().map(|&code| byte.value(code.into())).collect(),
        wider => widen(wider.dtype, scales).collect(),
    }
}
