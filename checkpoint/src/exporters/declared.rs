//! Our own folders, for formats that no other tool names.
//!
//! `quantization_config` has just `quant_method: "nibble_moe"`, `version: 1`, and a `declaration`
//! of `format Weights` in at most 1024 bytes. A matrix in that format has these row-major tensors:
//!
//! - `weight_packed`: U8 `[rows, columns × bits / 8]`, low nibble first; or 16-bit floats.
//! - `weight_scale`, one for each block, and a U8 `weight_zero_point` or a `weight_offset` of that shape.
//! - `weight_global_scale`, F32 `[1]`, and `bias`, if there are any. Columns are always in order.

use bytes::Bytes;
use nibble_moe_reference::quantize::Rounded;
use nibble_moe_spec::{BlockScale, COLUMN_GRANULE, Format};
use safetensors::Dtype;
use serde_json::json;

use crate::{
    Error, Result,
    files::{Module, Node, Stored, file_type},
    matrix::{Grid, Matrix, Packing, Scales, Wanted},
};

pub(crate) const METHOD: &str = "nibble_moe";
const VERSION: usize = 1;
const KEYS: [&str; 3] = ["quant_method", "version", "declaration"];
/// What the declaration calls the format.
const NAME: &str = "Weights";

// These are compressed-tensors' names, which engines already know how to cut among ranks.
pub(crate) const CODES: &str = "weight_packed";
pub(crate) const SCALES: &str = "weight_scale";
pub(crate) const ZERO_POINTS: &str = "weight_zero_point";
const OFFSETS: &str = "weight_offset";
pub(crate) const GLOBAL_SCALE: &str = "weight_global_scale";

/// A tensor of a matrix: the end of its name, its type and its shape.
pub type Slot = (&'static str, Dtype, Vec<usize>);

/// The format of every matrix that has packed weights.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Declared(pub Format);

impl Declared {
    pub(crate) fn of(section: &Node) -> Result<Self> {
        let version = section.get("version");
        if version.count()? != VERSION {
            return Err(Error::unsupported(format!(
                "{version}, but this release reads version {VERSION}; upgrade nibble-moe"
            )));
        }
        if let Some((_, other)) = section.entries()?.find(|(key, _)| !KEYS.contains(key)) {
            return Err(Error::unsupported(format!(
                "{other}, but version {VERSION} has only `{}`, and ignoring it could change the result",
                KEYS.join("`, `")
            )));
        }
        let declaration = section.get("declaration");
        let format = nibble_moe_dsl::parse(declaration.text()?).and_then(|it| it.format(NAME));
        let problem = |it| format!("{declaration}, which must declare `format {NAME}`:\n{it}");
        Ok(Self(format.map_err(|error| Error::checkpoint(problem(error)))?.fields()))
    }

    /// The `quantization_config` that [`Self::of`] reads. It names no built-in format, and so says
    /// everything itself.
    pub(crate) fn section(self) -> serde_json::Value {
        let declaration = format!("format {NAME} {{ {} }}", self.0.fields());
        json!({ "quant_method": METHOD, "version": VERSION, "declaration": declaration })
    }

    /// Refuses rows that do not hold whole blocks.
    pub(crate) fn check_width(self, module: &str, columns: usize) -> Result<()> {
        let (granule, reason) = match self.0.block_columns() {
            Some(size) => (size, "share a scale; choose smaller blocks"),
            _ => (COLUMN_GRANULE, "are multiplied at a time"),
        };
        if columns.is_multiple_of(granule) {
            return Ok(());
        }
        Err(Error::shape(format!(
            "`{module}` has {columns} columns, which is no multiple of the {granule} weights that \
             {reason}"
        )))
    }

    /// The tensors of a matrix, but for its bias.
    pub fn slots(self, [rows, columns]: [usize; 2]) -> Vec<Slot> {
        let Format { element, scale, global } = self.0;
        let mut slots = vec![match element.bits() {
            16 => (CODES, file_type(element.dtype()), vec![rows, columns]),
            bits => (CODES, Dtype::U8, vec![rows, columns * bits / 8]),
        }];
        if let Some(BlockScale { of_type, per, .. }) = scale {
            let grid = Vec::from(per.grid(rows, columns));
            slots.push((SCALES, file_type(of_type.dtype()), grid.clone()));
            slots
                .extend(element.offsets().map(|it| (OFFSETS, file_type(it.dtype()), grid.clone())));
            slots.extend(element.has_zero_points().then_some((ZERO_POINTS, Dtype::U8, grid)));
        }
        slots.extend(global.map(|_| (GLOBAL_SCALE, Dtype::F32, vec![1])));
        slots
    }

    /// One for each of [`Self::slots`], with just the end of its name.
    pub(crate) fn tensors(self, size: [usize; 2], rounded: &Rounded) -> Vec<Stored> {
        let tensor = |(suffix, dtype, shape): Slot| {
            let data = match suffix {
                CODES => rounded.codes.clone().into(),
                SCALES => rounded.scales.clone().into(),
                OFFSETS => rounded.offsets.clone().into(),
                ZERO_POINTS => rounded.zero_points.clone().into(),
                _ => Bytes::from_iter(rounded.global_scale.to_le_bytes()),
            };
            Stored { name: suffix.into(), dtype, shape, data }
        };
        self.slots(size).into_iter().map(tensor).collect()
    }

    pub(crate) fn read(self, module: &Module, wanted: Wanted) -> Result<Matrix> {
        self.check_width(&module.name, wanted.columns)?;
        let slots = self.slots(wanted.size());
        module.allow_only(&Vec::from_iter(slots.iter().map(|slot| slot.0).chain(["bias"])))?;
        let read = |(suffix, dtype, shape): Slot| module.tensor(suffix)?.expect(&[dtype], &shape);
        let mut tensors = slots.into_iter().map(read).collect::<Result<Vec<_>>>()?.into_iter();
        let mut next = || tensors.next().expect("each slot has a tensor");
        let Format { element, scale, global } = self.0;
        let grid = |it: Stored, size| Grid::of(it.dtype.bitsize(), it, size, Packing::RowMajor);
        let weight = Grid { bits: element.bits(), ..grid(next(), wanted.size()) };
        let scales = scale.map(|BlockScale { per, act_order, .. }| {
            let size = per.grid(wanted.rows, wanted.columns);
            let values = grid(next(), size);
            let zero_points = element.has_zero_points().then(|| grid(next(), size));
            let offsets = element.offsets().map(|_| grid(next(), size));
            // Columns keep their order, which needs no index.
            Scales { zero_points, offsets, act_order, ..Scales::new(values, per) }
        });
        let global = global.map(|kind| (kind, next()));
        Ok(Matrix { scales, global, ..Matrix::new(&module.name, element, weight, wanted) })
    }
}
