//! Weight formats.

use derive_more::Display;

use crate::{Element, ScaleType, words};

/// A weight is the FP32 product of its element and its block's scale, rounded to the significant
/// bits of the layer's precision. The global scale applies to the FP32 sum.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Format {
    pub element: Element,
    /// Never for a 16-bit element, and always for one with zero points or offsets.
    pub scale: Option<BlockScale>,
    /// One more FP32 scale per expert and matrix, if any.
    pub global: Option<GlobalScale>,
}

impl Format {
    /// Whether there is a `group_index` tensor.
    pub fn has_group_index(&self) -> bool {
        self.scale.is_some_and(|scale| scale.act_order)
    }

    /// Whether its blocks are NVFP4's, whatever its global scale.
    pub fn is_nvfp4(&self) -> bool {
        let scale =
            BlockScale { of_type: ScaleType::E4m3, per: Span::Columns(16), act_order: false };
        self.element == Element::E2m1 && self.scale == Some(scale)
    }

    /// The weights that share a scale, if a row must hold a whole number of such blocks.
    pub fn block_columns(&self) -> Option<usize> {
        if let Span::Columns(columns) = self.scale?.per { Some(columns) } else { None }
    }
}

/// The scales that blocks of weights share. It displays without `act_order`, which is a field of
/// its own.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Display)]
#[display("{of_type} per {per}")]
pub struct BlockScale {
    pub of_type: ScaleType,
    pub per: Span,
    /// Whether the `group_index` tensor says which of its row's scales a column has. Only per
    /// [`Span::Columns`], and not for zero points with `F32` scales.
    pub act_order: bool,
}

/// The weights that share a scale. Each number is a positive multiple of 16.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Display)]
pub enum Span {
    /// So many consecutive weights of a row, which holds a whole number of them.
    Columns(usize),
    Row,
    /// Rows by columns of the host's tensor. Its last tiles may be partial.
    #[display("[{_0}, {_1}]")]
    Tile(usize, usize),
}

impl Span {
    /// Its rows and columns, in a matrix this wide.
    pub fn extent(self, width: usize) -> [usize; 2] {
        match self {
            Self::Columns(columns) => [1, columns],
            Self::Row => [1, width],
            Self::Tile(rows, columns) => [rows, columns],
        }
    }

    /// The rows and columns of a matrix's scales.
    pub fn grid(self, rows: usize, columns: usize) -> [usize; 2] {
        let extent = self.extent(columns);
        [rows.div_ceil(extent[0]), columns.div_ceil(extent[1])]
    }
}

words! {
    /// How a global scale is applied.
    pub enum GlobalScale {
        /// As ModelOpt stores it.
        Multiplier,
        /// As compressed-tensors stores it.
        Divisor,
    }
}
