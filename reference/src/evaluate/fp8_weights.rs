//! A row of weights as FP8 tensor cores get it; [`Fp8Weights`] has the rules.

use nibble_moe_spec::{Element, FloatType, Fp8Span, Fp8Weights};

use super::Expert;
use crate::loops::{self, round_in_e4m3_range};

/// Too little to move a value of 8 bits, unless that is halfway between two E4M3s.
const AWAY_FROM_TIES: f64 = 1.0 + 1.0 / 4096.0;
/// Under it no weight is subnormal, as none is under the lift of its row.
const BELOW_ANY_LIFT: f64 = 1.0 / (1u128 << 127) as f64 / 1024.0;

/// A weight is a code times the scale of its group of 128 columns.
pub(crate) struct Fp8Row {
    pub codes: Vec<f64>,
    pub scales: Vec<f64>,
}

impl Fp8Row {
    fn under_one_scale(codes: Vec<f64>, scale: f64) -> Self {
        Self { scales: vec![scale; codes.len().div_ceil(Fp8Span::GROUP)], codes }
    }

    pub(super) fn write_weights(&self, weights: &mut [f64]) {
        weights.copy_from_slice(&self.codes);
        weights
            .chunks_mut(Fp8Span::GROUP)
            .zip(&self.scales)
            .for_each(|(it, &by)| loops::scale(it, by));
    }
}

impl Expert<'_> {
    /// Whether its weights differ from the products of its elements and scales.
    pub(crate) fn is_rounded_to_fp8(&self) -> bool {
        match self.of.fp8_weights {
            Some(Fp8Weights::Codes) => !self.of.places.format.spans_groups(),
            other => other == Some(Fp8Weights::Rounded),
        }
    }

    pub(crate) fn fp8_row(&self, row: usize) -> Fp8Row {
        match self.of.fp8_weights {
            Some(Fp8Weights::Codes) => self.grouped_row(row),
            Some(Fp8Weights::Rounded) => self.rounded_row(row),
            _ => {
                let codes = self.dequantize(row..row + 1).into_iter().map(|it| it / BELOW_ANY_LIFT);
                Fp8Row::under_one_scale(codes.collect(), BELOW_ANY_LIFT)
            }
        }
    }

    fn rounded_row(&self, row: usize) -> Fp8Row {
        let largest = loops::leading_bit(self.largest_scale().max(f32::MIN_POSITIVE).into());
        let unit = largest / 2f64.powi(self.of.places.format.rounded_scale_exponent());
        let [first, last] = [FloatType::BF16, FloatType::E4M3].map(|it| it.significant_bits());
        let mut scales = Vec::from_iter(self.scales(row).into_iter().map(f64::from));
        round_in_e4m3_range(&mut scales, 1.0 / unit, first);
        let mut codes = vec![0.0; self.of.places.source.columns];
        let scales = scales.into_iter().map(|it| it as f32).collect();
        self.products(row, scales, f32::MANTISSA_DIGITS, &mut codes);
        round_in_e4m3_range(&mut codes, 1.0, first);
        round_in_e4m3_range(&mut codes, AWAY_FROM_TIES, last);
        Fp8Row::under_one_scale(codes, unit)
    }

    fn grouped_row(&self, row: usize) -> Fp8Row {
        let codes = self.look_up(row, &Vec::from_iter(Element::E4m3.values()));
        let mut codes = Vec::from_iter(codes.into_iter().map(f64::from));
        let by_column = self.by_column(&self.scales(row));
        let groups = codes.chunks_mut(Fp8Span::GROUP).zip(by_column.chunks(Fp8Span::GROUP));
        let scales = Vec::from_iter(groups.map(|(codes, own): (&mut [f64], &[f32])| {
            if !self.is_rounded_to_fp8() {
                return own[0].into();
            }
            let in_use = codes.iter().zip(own).filter(|(code, _)| **code != 0.0);
            let largest = in_use.fold(f64::MIN_POSITIVE, |most, (_, &it)| most.max(it.into()));
            codes.iter_mut().zip(own).for_each(|(it, &own)| *it = *it * f64::from(own) / largest);
            round_in_e4m3_range(codes, 1.0, FloatType::E4M3.significant_bits());
            largest
        }));
        Fp8Row { codes, scales }
    }
}
