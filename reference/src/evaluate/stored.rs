//! One projection of every local expert, read from the host's tensors.

use std::{ops::Range, sync::OnceLock};

use bytes::Bytes;
use nibble_moe_spec::{
    Definition, Element, FloatType, Fp8Weights, GlobalScale, Precision, Projection, ScaleType,
    Shape,
};

use crate::{
    decode::{self, Grid},
    host::HostTensors,
    loops,
    places::Places,
};

pub(crate) struct Stored {
    pub places: Places,
    pub precision: Precision,
    pub(super) fp8_weights: Option<Fp8Weights>,
    pub grid: Grid,
    /// The value of each code of a weight, of a scale and an offset unless in FP32, and of a zero point.
    pub elements: Vec<f32>,
    scale_values: Vec<f32>,
    offset_values: Vec<f32>,
    zero_point_values: Vec<f32>,
    /// Each has an expert axis.
    tensors: HostTensors,
    /// One per expert, or none.
    global_scales: Vec<f32>,
}

/// One expert's matrix. What it lacks is empty.
pub struct Expert<'a> {
    pub(crate) of: &'a Stored,
    codes: Bytes,
    scales: Bytes,
    zero_points: Bytes,
    offsets: Bytes,
    bias: Bytes,
    pub(super) group_index: Vec<i32>,
    pub(super) global_scale: Option<(GlobalScale, f32)>,
    largest_scale: OnceLock<f32>,
}

impl Stored {
    pub fn new(
        definition: &Definition,
        projection: Projection,
        shape: &Shape,
        tensors: &HostTensors,
    ) -> Self {
        let places = Places::new(definition, projection, shape);
        let Places { source, format, .. } = places;
        let global_scales =
            tensors.get(&source.tensor("global_scale")).map(|it| match it.shape[..] {
                [_, 2] => it.floats().into_iter().skip(source.global_index).step_by(2).collect(),
                _ => it.floats(),
            });
        let elements = format.element.values_in(definition.precision);
        let values_of = |of_type: Option<ScaleType>| {
            let float = of_type.map(ScaleType::float).filter(|&it| it != FloatType::F32);
            float.map_or(Vec::new(), |it| Element::Float(it).values().collect())
        };
        Self {
            places,
            precision: definition.precision,
            fp8_weights: definition.fp8_weights(),
            grid: Grid::of(&elements),
            elements,
            scale_values: values_of(format.scale.map(|it| it.of_type)),
            offset_values: values_of(format.element.offsets()),
            zero_point_values: (0..=u8::MAX).map(f32::from).collect(),
            tensors: tensors.clone(),
            global_scales: global_scales.unwrap_or_default(),
        }
    }

    /// The significant bits of a weight.
    pub fn bits(&self) -> u32 {
        FloatType::of(self.precision).significant_bits()
    }

    /// Whether it has offsets, which like its scales are of the layer's precision.
    fn is_rounded_once(&self) -> bool {
        let format = self.places.format;
        let types = [format.element.offsets(), format.scale.map(|it| it.of_type)];
        types.map(|it| it.map(ScaleType::dtype)) == [Some(self.precision.dtype()); 2]
    }

    /// A checkpoint's tensors may be converted each time that this is called.
    pub fn expert(&self, index: usize) -> Expert<'_> {
        let tensor = |part| self.tensors.get(&self.places.source.tensor(part));
        let part = |part| tensor(part).map(|it| it.outer(index)).unwrap_or_default();
        Expert {
            of: self,
            codes: part("weight"),
            scales: part("scale"),
            zero_points: part("zero_point"),
            offsets: part("offset"),
            bias: part("bias"),
            group_index: bytemuck::pod_collect_to_vec(&part("group_index")),
            global_scale: self.places.format.global.zip(self.global_scales.get(index).copied()),
            largest_scale: OnceLock::new(),
        }
    }
}

impl Expert<'_> {
    pub(super) fn bias(&self, row: usize) -> Option<f32> {
        let at = self.of.places.stored_row(self.of.places.row(row));
        (!self.bias.is_empty()).then(|| decode::float(self.of.precision.dtype(), &self.bias, at))
    }

    /// A row's scales; a single 1 if the format has none.
    pub(crate) fn scales(&self, row: usize) -> Vec<f32> {
        self.of_blocks(row, &self.of.scale_values, &self.scales).unwrap_or_else(|| vec![1.0])
    }

    pub(super) fn zero_points(&self, row: usize) -> Vec<f32> {
        self.of_blocks(row, &self.of.zero_point_values, &self.zero_points).unwrap_or_default()
    }

    pub(crate) fn offsets(&self, row: usize) -> Vec<f32> {
        self.of_blocks(row, &self.of.offset_values, &self.offsets).unwrap_or_default()
    }

    fn of_blocks(&self, row: usize, table: &[f32], bytes: &[u8]) -> Option<Vec<f32>> {
        let places = &self.of.places;
        (!bytes.is_empty()).then(|| places.read_scales(places.row(row), table, bytes))
    }

    /// A row's offsets, over the number of codes: the scales of weights that are about as large.
    pub(crate) fn offsets_as_scales(&self, row: usize) -> Vec<f32> {
        self.offsets(row).into_iter().map(|it| it / self.of.elements.len() as f32).collect()
    }

    /// The largest magnitude among all its scales, and all of those.
    pub(crate) fn largest_scale(&self) -> f32 {
        let rows = 0..self.of.places.source.rows;
        let rows = rows.flat_map(|row| [self.scales(row), self.offsets_as_scales(row)]);
        *self
            .largest_scale
            .get_or_init(|| rows.map(|it| loops::largest_magnitude(&it)).fold(0.0, f32::max))
    }

    /// Each column's value, from each block's.
    pub(crate) fn by_column(&self, of_blocks: &[f32]) -> Vec<f32> {
        let mut values = vec![0.0; self.of.places.source.columns];
        loops::spread(of_blocks, self.of.places.span[1], &self.group_index, &mut values);
        values
    }

    /// What a table has for each code of a row.
    pub(crate) fn look_up(&self, row: usize, table: &[f32]) -> Vec<f32> {
        let (places, bits) = (&self.of.places, table.len().ilog2() as usize);
        let mut values = vec![0.0; places.source.columns];
        for (index, piece) in places.pieces(places.row(row)).enumerate() {
            let first = index * piece.len() * 8 / bits;
            loops::look_up(table, &self.codes[piece], &mut values[first..]);
        }
        values
    }

    /// Dense rows of weights, without their global scale.
    pub(crate) fn dequantize(&self, rows: Range<usize>) -> Vec<f64> {
        let width = self.of.places.source.columns;
        let mut weights = vec![0.0; rows.len() * width];
        for (row, weights) in rows.zip(weights.chunks_mut(width)) {
            match self.is_rounded_to_fp8() {
                true => self.fp8_row(row).write_weights(weights),
                false => self.products(row, self.scales(row), self.of.bits(), weights),
            }
        }
        weights
    }

    /// A row's elements times these scales of its blocks, rounded to so many bits.
    pub(super) fn products(
        &self,
        row: usize,
        mut scales: Vec<f32>,
        bits: u32,
        weights: &mut [f64],
    ) {
        let (mut zeros, mut span) = (self.zero_points(row), self.of.places.span[1]);
        if !self.group_index.is_empty() {
            (zeros, scales, span) = (self.by_column(&zeros), self.by_column(&scales), 1);
        }
        let elements = self.look_up(row, &self.of.elements);
        let first_bits = if self.of.is_rounded_once() { bits } else { f32::MANTISSA_DIGITS };
        let factors = [&elements[..], &zeros, &scales, &self.offsets(row)];
        loops::dequantize(factors, span, [first_bits, bits], weights);
    }

    /// Its weights in FP32, global scale included, as an exporter would dequantize them.
    pub(super) fn unrounded(&self) -> Vec<f32> {
        let table = Vec::from_iter(self.of.places.format.element.values());
        let row = |row| {
            let blocks = [self.zero_points(row), self.scales(row), self.offsets(row)];
            let [zeros, scales, offsets] = blocks.map(|it| self.by_column(&it));
            let elements = self.look_up(row, &table).into_iter().enumerate();
            elements.map(move |(at, element)| {
                let product = (element - zeros[at]) * self.with_global_scale(scales[at]);
                product + self.with_global_scale(offsets[at])
            })
        };
        (0..self.of.places.source.rows).flat_map(row).collect()
    }
}
