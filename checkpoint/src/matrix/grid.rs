//! A matrix of weights, scales or zero points however an exporter packs it, read out row-major.

use bytes::Bytes;
use itertools::Itertools;
use nibble_moe_reference::decode::bytes_of_codes;
use nibble_moe_spec::Element;
use safetensors::Dtype;

use crate::{Result, files::Stored};

/// Where element i of eight lies in an AWQ word: the inverse of 0, 2, 4, 6, 1, 3, 5, 7.
const AWQ_NIBBLE: [usize; 8] = [0, 4, 1, 5, 2, 6, 3, 7];
/// Rows transposed together, so that what is read and written stays in the cache.
const TILE: usize = 32;

/// Where item (row, column) lies. Items fill a word from its lowest bit, and may run on into the next.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Packing {
    RowMajor,
    /// Row-major nibbles, reordered within each word as AWQ's are: Quark's weights without groups.
    Reordered,
    /// `[columns, rows]`.
    Transposed,
    /// Words `[columns / 8, rows]`, each with eight nibbles of a row: GPTQ's weights.
    TransposedWords,
    /// Bytes `[columns / 2, rows]`, each with two nibbles of a row: ModelOpt's Llama 4 and gpt-oss.
    TransposedBytes,
    /// Words `[rows / 8, columns]`, each with eight nibbles of a column: compressed-tensors' zeros.
    WordsOfRows,
    /// Bytes `[rows / 2, columns]`, each with two nibbles of a column: ModelOpt's INT4.
    BytesOfRows,
    /// Transposed, with 1 taken from each item: GPTQ's zeros. Where a word holds whole items, that
    /// was one 32-bit subtraction.
    TransposedLessOne,
    /// Transposed nibbles, reordered within each word.
    Awq,
}

/// Turns stored integers into the codes of an element that is at least as wide.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Recoding {
    /// Whether they are stored in two's complement. Otherwise the middle code stands for zero.
    pub signed: bool,
    /// Unless that is in two's complement, its middle code stands for zero too.
    pub to: Element,
}

impl Recoding {
    fn code_of_zero(self) -> u8 {
        if matches!(self.to, Element::Int { .. }) { 0 } else { 1 << (self.to.bits() - 1) }
    }
}

#[derive(Debug, Clone)]
pub(crate) struct Grid {
    /// Its shape has been checked against the rest.
    pub tensor: Stored,
    pub rows: usize,
    pub columns: usize,
    /// Per stored item: 1 to 8, 16 or 32.
    pub bits: usize,
    pub packing: Packing,
    pub recoding: Option<Recoding>,
}

/// Where the bytes of the lines that items are packed along lie.
#[derive(Clone, Copy)]
struct Lines {
    are_rows: bool,
    /// From the start of one to that of the next.
    stride: usize,
    /// A line is cut into pieces of `1 << piece_shift` bytes.
    piece_shift: usize,
    piece_stride: usize,
}

impl Lines {
    fn address(self, line: usize, byte: usize) -> usize {
        let (piece, rest) = (byte >> self.piece_shift, byte & ((1 << self.piece_shift) - 1));
        line * self.stride + piece * self.piece_stride + rest
    }

    /// An item's line, and its place in it.
    fn place(self, row: usize, column: usize) -> (usize, usize) {
        if self.are_rows { (row, column) } else { (column, row) }
    }
}

impl Grid {
    /// A tensor of one of these types, with an item in each element.
    pub fn plain(
        tensor: Stored,
        dtypes: &[Dtype],
        size: [usize; 2],
        packing: Packing,
    ) -> Result<Self> {
        let shape = if packing == Packing::Transposed { [size[1], size[0]] } else { size };
        Ok(Self::of(tensor.dtype.bitsize(), tensor.expect(dtypes, &shape)?, size, packing))
    }

    /// A tensor whose elements, of one of these equally wide types, are filled with such items.
    pub fn packed(
        bits: usize,
        tensor: Stored,
        dtypes: &[Dtype],
        size @ [rows, columns]: [usize; 2],
        packing: Packing,
    ) -> Result<Self> {
        use Packing::*;
        let packed = |count: usize| (count * bits).div_ceil(dtypes[0].bitsize());
        let shape = match packing {
            RowMajor | Reordered => [rows, packed(columns)],
            TransposedWords | TransposedBytes => [packed(columns), rows],
            WordsOfRows | BytesOfRows => [packed(rows), columns],
            Transposed | TransposedLessOne | Awq => [columns, packed(rows)],
        };
        Ok(Self::of(bits, tensor.expect(dtypes, &shape)?, size, packing))
    }

    pub fn of(bits: usize, tensor: Stored, [rows, columns]: [usize; 2], packing: Packing) -> Self {
        Self { bits, tensor, rows, columns, packing, recoding: None }
    }

    pub fn size(&self) -> [usize; 2] {
        [self.rows, self.columns]
    }

    /// These rows and columns, row-major, as a little-endian stream of bits.
    /// Consecutive whole rows of a row-major tensor are not copied, unless they are recoded.
    pub fn select(&self, rows: &[usize], columns: &[usize]) -> Bytes {
        let bits = self.recoding.map_or(self.bits, |it| it.to.bits());
        let whole = (bits == self.bits).then(|| self.select_by_words(rows, columns)).flatten();
        // Between two's complement and an offset, only the top bit of each item differs.
        let flips = self.recoding.is_some_and(|it| it.signed != (it.code_of_zero() == 0));
        match (whole, bits) {
            (Some(bytes), _) if flips => {
                let (mut bytes, tops) =
                    (bytes.to_vec(), bytes_of_codes(bits, &[1u8 << (bits - 1); 64]));
                for run in bytes.chunks_mut(tops.len()) {
                    run.iter_mut().zip(&tops).for_each(|(byte, top)| *byte ^= top);
                }
                bytes.into()
            }
            (Some(bytes), _) => bytes,
            (None, ..=8) => bytes_of_codes(bits, &self.items(rows, columns)).into(),
            (None, _) => self.wide_items(rows, columns),
        }
    }

    /// The stored items, where they can be moved several at a time.
    fn select_by_words(&self, rows: &[usize], columns: &[usize]) -> Option<Bytes> {
        // The fewest items that fill words.
        let (row_bytes, per_word) =
            (columns.len() * self.bits / 8, 32 >> self.bits.trailing_zeros());
        let whole_words = |run: &[usize]| {
            is_run(run) && run[0].is_multiple_of(per_word) && run.len().is_multiple_of(per_word)
        };
        Some(match (self.packing, self.bits) {
            (Packing::RowMajor, _)
                if is_run(columns) && (columns[0] * self.bits).is_multiple_of(8) =>
            {
                let lines = self.lines();
                let start = |row: usize| lines.address(row, columns[0] * self.bits / 8);
                let whole = start(rows[0])..start(rows[0] + rows.len());
                if row_bytes == lines.stride && is_run(rows) {
                    return Some(self.tensor.data.slice(whole));
                }
                let runs = rows.iter().map(|&row| &self.tensor.data[start(row)..][..row_bytes]);
                runs.collect::<Vec<_>>().concat().into()
            }
            (Packing::Reordered, 4) if whole_words(columns) => self.reorder(rows, columns),
            (Packing::Transposed, 8) => self.transpose::<1>(rows, columns),
            (Packing::Transposed, 16) => self.transpose::<2>(rows, columns),
            (Packing::Transposed, 32) => self.transpose::<4>(rows, columns),
            (Packing::TransposedWords, _) if whole_words(columns) => {
                let words = (columns[0] * self.bits / 32..).take(row_bytes / 4);
                self.transpose::<4>(rows, &Vec::from_iter(words))
            }
            (Packing::TransposedBytes, 4) if whole_words(columns) => {
                let bytes = columns.iter().step_by(2).map(|column| column / 2);
                self.transpose::<1>(rows, &Vec::from_iter(bytes))
            }
            (Packing::Awq | Packing::Transposed, 4)
                if whole_words(rows) && whole_words(columns) =>
            {
                self.transpose_by_nibbles(rows, columns)
            }
            _ => return None,
        })
    }

    /// These rows and columns of items of up to 8 bits, one to a byte.
    pub fn items(&self, rows: &[usize], columns: &[usize]) -> Vec<u8> {
        let middle = 1u8 << (self.bits - 1);
        let flip = if self.recoding.is_some_and(|it| it.signed) { middle } else { 0 };
        let shift = self.recoding.map_or(0, |it| it.code_of_zero().wrapping_sub(middle));
        let wraps = self.recoding.filter(|it| it.code_of_zero() == 0);
        let mask = wraps.map_or(u8::MAX, |it| u8::MAX >> (8 - it.to.bits()));
        let fills_bytes = self.bits == 8 || (self.bits == 4 && columns.len().is_multiple_of(2));
        let mut items: Vec<u8> =
            match fills_bytes.then(|| self.select_by_words(rows, columns)).flatten() {
                Some(bytes) if self.bits == 8 => bytes.into(),
                Some(bytes) => bytes.iter().flat_map(|byte| [byte & 15, byte >> 4]).collect(),
                None => self.narrow_items(rows, columns),
            };
        items.iter_mut().for_each(|item| *item = (*item ^ flip).wrapping_add(shift) & mask);
        items
    }

    fn narrow_items(&self, rows: &[usize], columns: &[usize]) -> Vec<u8> {
        let (lines, mut items) = (self.lines(), Vec::with_capacity(rows.len() * columns.len()));
        for &row in rows {
            items.extend(columns.iter().map(|&column| self.item(lines, lines.place(row, column))));
        }
        items
    }

    fn item(&self, lines: Lines, (line, index): (usize, usize)) -> u8 {
        let (data, mask) = (&self.tensor.data[..], (1u32 << self.bits) - 1);
        let bit = (index / 8 * 8 + self.order()[index % 8]) * self.bits;
        let is_less = self.packing == Packing::TransposedLessOne;
        if is_less && self.bits.is_power_of_two() {
            let word = u32::from_le_bytes(data.as_chunks().0[lines.address(line, bit / 8) / 4]);
            return (word.wrapping_add(u32::MAX / mask) >> (bit % 32) & mask) as u8;
        }
        let [low, high] = [bit, bit + self.bits - 1].map(|it| data[lines.address(line, it / 8)]);
        let item = u32::from(u16::from_le_bytes([low, high])) >> (bit % 8);
        ((item + u32::from(is_less)) & mask) as u8
    }

    fn wide_items(&self, rows: &[usize], columns: &[usize]) -> Bytes {
        let (lines, size) = (self.lines(), self.bits / 8);
        let mut items = Vec::with_capacity(rows.len() * columns.len() * size);
        for (&row, &column) in rows.iter().cartesian_product(columns) {
            let (line, index) = lines.place(row, column);
            items.extend(&self.tensor.data[lines.address(line, index * size)..][..size]);
        }
        items.into()
    }

    fn lines(&self) -> Lines {
        use Packing::*;
        let are_rows =
            matches!(self.packing, RowMajor | Reordered | TransposedWords | TransposedBytes);
        let count = if are_rows { self.rows } else { self.columns };
        let (stride, piece_shift, piece_stride) = match self.packing {
            TransposedWords | WordsOfRows => (4, 2, 4 * count),
            TransposedBytes | BytesOfRows => (1, 0, count),
            _ => (self.tensor.data.len() / count, 0, 1),
        };
        Lines { are_rows, stride, piece_shift, piece_stride }
    }

    /// Where each of eight consecutive items lies among them.
    fn order(&self) -> &'static [usize; 8] {
        match self.packing {
            Packing::Awq | Packing::Reordered => &AWQ_NIBBLE,
            _ => &[0, 1, 2, 3, 4, 5, 6, 7],
        }
    }

    fn reorder(&self, rows: &[usize], columns: &[usize]) -> Bytes {
        let (lines, mut out) = (self.lines(), vec![0; rows.len() * columns.len() / 2]);
        for (&row, to) in rows.iter().zip(out.chunks_mut(columns.len() / 2)) {
            let from = self.tensor.data[lines.address(row, columns[0] / 2)..].as_chunks().0;
            for (to, &word) in to.as_chunks_mut().0.iter_mut().zip(from) {
                let nibble = |i: usize| u32::from_le_bytes(word) >> (4 * AWQ_NIBBLE[i]) & 15;
                *to = (0..8).map(|i| nibble(i) << (4 * i)).sum::<u32>().to_le_bytes();
            }
        }
        out.into()
    }

    fn transpose<const N: usize>(&self, rows: &[usize], columns: &[usize]) -> Bytes {
        let mut out = vec![0; rows.len() * columns.len() * N];
        let from = self.tensor.data.as_chunks::<N>().0;
        let tiles = out.as_chunks_mut::<N>().0.chunks_mut(TILE * columns.len());
        for (rows, tile) in rows.chunks(TILE).zip(tiles) {
            for (across, &column) in columns.iter().enumerate() {
                let source = &from[column * self.rows..][..self.rows];
                for (down, &row) in rows.iter().enumerate() {
                    tile[down * columns.len() + across] = source[row];
                }
            }
        }
        out.into()
    }

    fn transpose_by_nibbles(&self, rows: &[usize], columns: &[usize]) -> Bytes {
        let (stride, mut out) = (self.lines().stride / 4, vec![0; rows.len() * columns.len() / 2]);
        let (from, width) = (self.tensor.data.as_chunks::<4>().0, columns.len() / 8);
        let tiles = out.as_chunks_mut::<4>().0.chunks_mut(TILE * width);
        for (rows, tile) in rows.chunks(TILE).zip(tiles) {
            for (across, &column) in columns.iter().step_by(8).enumerate() {
                for (octet, &row) in rows.iter().step_by(8).enumerate() {
                    let word = |i| u32::from_le_bytes(from[(column + i) * stride + row / 8]);
                    let words = transpose_nibbles(std::array::from_fn(word));
                    for (down, &nibble) in self.order().iter().enumerate() {
                        tile[(octet * 8 + down) * width + across] = words[nibble].to_le_bytes();
                    }
                }
            }
        }
        out.into()
    }
}

/// Nibble j of word i becomes nibble i of word j, by swapping ever smaller off-diagonal squares.
fn transpose_nibbles(mut words: [u32; 8]) -> [u32; 8] {
    for (side, mask) in [(4, 0x0000_ffff), (2, 0x00ff_00ff), (1, 0x0f0f_0f0f)] {
        for upper in (0..8).filter(|word| word & side == 0) {
            let difference = (words[upper] >> (4 * side) ^ words[upper + side]) & mask;
            words[upper] ^= difference << (4 * side);
            words[upper + side] ^= difference;
        }
    }
    words
}

fn is_run(indices: &[usize]) -> bool {
    indices.windows(2).all(|pair| pair[0] + 1 == pair[1])
}

/// The indices below `count`.
pub(crate) fn all(count: usize) -> Vec<usize> {
    (0..count).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_fast_path_agrees_with_reading_item_by_item() {
        use Packing::*;
        let mut random = fastrand::Rng::with_seed(1);
        let (rows, columns) = (88, 96);
        let packings =
            [RowMajor, Transposed].into_iter().flat_map(|it| [4, 8, 16, 32].map(|bits| (it, bits)));
        for (packing, bits) in packings.chain([
            (RowMajor, 3),
            (TransposedWords, 3),
            (TransposedWords, 6),
            (TransposedWords, 4),
            (TransposedWords, 8),
            (TransposedBytes, 4),
            (Awq, 4),
            (Reordered, 4),
        ]) {
            let data: Bytes = (0..rows * columns * bits / 8).map(|_| random.u8(..)).collect();
            let tensor = Stored { name: "t".into(), dtype: Dtype::U8, shape: vec![], data };
            let mut grid = Grid::of(bits, tensor, [rows, columns], packing);
            let row_picks = [all(rows), (8..80).collect(), vec![70, 3, 4]];
            let column_picks = [all(columns), (16..40).collect(), vec![9, 10], vec![47, 0]];
            for (rows, columns) in
                row_picks.iter().flat_map(|rows| column_picks.iter().map(move |it| (rows, it)))
            {
                if bits > 8 {
                    assert_eq!(grid.select(rows, columns), grid.wide_items(rows, columns));
                    continue;
                }
                grid.recoding = None;
                assert_eq!(grid.items(rows, columns), grid.narrow_items(rows, columns));
                for signed in [None, Some(false), Some(true)] {
                    let to =
                        if bits == 4 { Element::Uint4 } else { Element::Int { bits: bits as u32 } };
                    grid.recoding = signed.map(|signed| Recoding { signed, to });
                    if bits.is_multiple_of(4) || columns.len().is_multiple_of(8) {
                        assert_eq!(
                            grid.select(rows, columns),
                            bytes_of_codes(bits, &grid.items(rows, columns))
                        );
                    }
                }
            }
        }
    }
}
