//! One matrix as an exporter reads it, in the ways of storing one that several tools share.

use std::cell::RefCell;

use nibble_moe_spec::{Element, ErrorKind, GlobalScale, Span};
use safetensors::Dtype;

use crate::{
    Error, Result,
    files::{FLOATS, Module, Stored},
    matrix::{Grid, Matrix, Packing, Recoding, Scales, WHOLE, Wanted, integer_element},
};

pub(crate) const FP8: &[Dtype] = &[Dtype::F8_E4M3, Dtype::F8_E5M2];
pub(super) const UE8M0: &[Dtype] = &[Dtype::U8, Dtype::F8_E8M0];
pub(super) const E4M3: &[Dtype] = &[Dtype::F8_E4M3];
pub(super) const FLOATS_OR_UE8M0: &[Dtype] =
    &[Dtype::F32, Dtype::F8_E8M0, Dtype::U8, Dtype::BF16, Dtype::F16];
pub(super) const MXFP4: Floats = Floats::Nibbles(Element::E2m1, UE8M0);
/// What tools calibrate for activations or an attention cache. None enters a 16-bit product.
const CALIBRATION: &str = "input_scale input_scale_2 input_global_scale input_zero_point \
    input_scale_ub activation_scale output_scale output_zero_point k_scale v_scale";

/// Codes that need no zero points, row-major.
#[derive(Debug, Clone, Copy)]
pub(super) enum Floats {
    /// Of one of these types. One scale for them all becomes a global scale.
    Fp8(&'static [Dtype]),
    /// Two to a byte, with scales of one of these types.
    Nibbles(Element, &'static [Dtype]),
    /// E2M1 with E4M3 scales, and a global scale under the name that goes with its kind.
    NvFp4(GlobalScale),
}

/// Integers of up to 8 bits.
#[derive(Debug, Clone, Copy)]
pub(super) struct Integers {
    pub bits: usize,
    /// Whether they are stored in two's complement. Otherwise the middle code stands for zero.
    pub signed: bool,
    pub symmetric: bool,
}

pub(super) struct Source<'a> {
    pub module: &'a Module<'a>,
    /// What the module calls its `weight`.
    pub suffix: &'static str,
    pub weight: Stored,
    pub wanted: Wanted,
    /// The tensors that the current reading has asked for.
    asked: RefCell<Vec<&'static str>>,
}

impl<'a> Source<'a> {
    pub fn new(module: &'a Module, wanted: Wanted) -> Result<Self> {
        let (suffix, weight) = module.weights()?;
        Ok(Self { module, suffix, weight, wanted, asked: RefCell::default() })
    }

    /// Tries one reading, and refuses any tensor that it does not ask for. An error about its
    /// tensors also names the `setting` that they do not fit, if there is one.
    pub fn read_as(&self, setting: &str, read: impl FnOnce() -> Result<Matrix>) -> Result<Matrix> {
        self.asked.replace(vec![self.suffix]);
        let matrix = read().map_err(|error| match error.kind() {
            ErrorKind::Checkpoint if !setting.is_empty() => {
                Error::checkpoint(format!("{error}; {setting}"))
            }
            _ => error,
        })?;
        let calibration = CALIBRATION.split(' ').filter(|_| self.suffix != "qweight");
        let known = self.asked.take().into_iter().chain(["bias"]).chain(calibration);
        self.module.allow_only(&Vec::from_iter(known)).map(|()| matrix)
    }

    pub fn tensor(&self, suffix: &'static str) -> Result<Stored> {
        self.asked.borrow_mut().push(suffix);
        self.module.tensor(suffix)
    }

    /// Reads a tensor if it is there, which it must be if it `is_needed`.
    pub fn optional<T>(
        &self,
        suffix: &'static str,
        is_needed: bool,
        read: impl FnOnce(Stored) -> Result<T>,
    ) -> Result<Option<T>> {
        self.asked.borrow_mut().push(suffix);
        (is_needed || self.module.has(suffix))
            .then(|| read(self.module.tensor(suffix)?))
            .transpose()
    }

    pub fn weights(&self, bits: usize, dtypes: &[Dtype], packing: Packing) -> Result<Grid> {
        Grid::packed(bits, self.weight.clone(), dtypes, self.wanted.size(), packing)
    }

    /// Row-major ones.
    pub fn scales(&self, suffix: &'static str, dtypes: &[Dtype], per: Span) -> Result<Scales> {
        let grid = per.grid(self.wanted.rows, self.wanted.columns);
        let values = self.tensor(suffix)?.expect_grid(dtypes, grid)?;
        Ok(Scales::new(Grid::plain(values, dtypes, grid, Packing::RowMajor)?, per))
    }

    pub fn transposed_scales(&self, suffix: &'static str, per: Span) -> Result<Scales> {
        let grid = per.grid(self.wanted.rows, self.wanted.columns);
        Ok(Scales::new(Grid::plain(self.tensor(suffix)?, FLOATS, grid, Packing::Transposed)?, per))
    }

    /// `scale` is what the module calls its scales, unless they are NVFP4's.
    pub fn floats(&self, floats: Floats, scale: &'static str, per: Span) -> Result<Matrix> {
        let (element, dtypes, scale_types) = match floats {
            Floats::Fp8(dtypes) => match self.tensor("weight")?.dtype {
                Dtype::F8_E4M3 => (Element::E4m3, dtypes, FLOATS_OR_UE8M0),
                _ => (Element::E5m2, dtypes, FLOATS_OR_UE8M0),
            },
            Floats::Nibbles(element, scales) => (element, &[Dtype::U8, Dtype::I8][..], scales),
            Floats::NvFp4(kind) => {
                let global = self.tensor(match kind {
                    GlobalScale::Multiplier => "weight_scale_2",
                    GlobalScale::Divisor => "weight_global_scale",
                })?;
                let per = Span::Columns(per.extent(self.wanted.columns)[1]);
                let matrix =
                    self.floats(Floats::Nibbles(Element::E2m1, E4M3), "weight_scale", per)?;
                return Ok(Matrix { global: Some((kind, global.scalar()?)), ..matrix });
            }
        };
        let weight = self.weights(element.bits(), dtypes, Packing::RowMajor)?;
        let bare = Matrix::new(&self.module.name, element, weight, self.wanted);
        if per == WHOLE && matches!(floats, Floats::Fp8(_)) {
            let scale = self.tensor(scale)?.expect_grid(FLOATS, [1, 1])?;
            return Ok(Matrix { global: Some((GlobalScale::Multiplier, scale)), ..bare });
        }
        Ok(Matrix { scales: Some(self.scales(scale, scale_types, per)?), ..bare })
    }

    /// Zero points are coded as the weights are, unless they are I8.
    pub fn integers(&self, integers: Integers, weight: Grid, scales: Scales) -> Matrix {
        let symmetric = integers.symmetric || scales.zero_points.is_none();
        // Without zero points a cast is shorter, and loading checks that they all stand for zero.
        let element = integer_element(integers.bits, symmetric);
        let recoded = |grid: Grid| {
            let signed = integers.signed || grid.tensor.dtype == Dtype::I8;
            Grid { recoding: Some(Recoding { signed, to: element }), ..grid }
        };
        let scales = Scales { zero_points: scales.zero_points.map(recoded), symmetric, ..scales };
        let bare = Matrix::new(&self.module.name, element, recoded(weight), self.wanted);
        Matrix { scales: Some(scales), ..bare }
    }
}

/// The first reading that fits the tensors, or else the first one's error. There is at least one.
pub(super) fn first_that_fits(
    mut readings: impl Iterator<Item = Result<Matrix>>,
) -> Result<Matrix> {
    let first = readings.next().expect("some setting applies to every module");
    first.or_else(|error| readings.find_map(Result::ok).ok_or(error))
}
