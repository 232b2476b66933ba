//! The format in which a layer gets a matrix. What no format holds is dequantized as it is read.

use nibble_moe_spec::{BlockScale, COLUMN_GRANULE, Element, Format, ScaleType, Span};

use super::{Matrix, Scales, greatest_common_divisor};

impl Matrix {
    pub fn format(&self) -> Format {
        self.shared_format.or_else(|| self.exact_format()).unwrap_or_else(|| self.plain_format())
    }

    /// Whether it is dequantized as it is read.
    pub(super) fn is_expanded(&self) -> bool {
        self.is_quantized() && self.format().element.bits() == 16
    }

    fn plain_format(&self) -> Format {
        Format { element: Element::plain(self.precision), scale: None, global: None }
    }

    /// The one that holds its codes and scales as they are, if the language has one.
    fn exact_format(&self) -> Option<Format> {
        let scale = self.scales.as_ref().map_or(Some(None), |it| self.block_scale(it).map(Some))?;
        let global = self.global.as_ref().map(|global| global.0);
        self.input_factors.is_none().then_some(Format { element: self.element, scale, global })
    }

    fn block_scale(&self, scales: &Scales) -> Option<BlockScale> {
        let (width, fits) =
            (self.weight.columns, |size: usize| size.is_multiple_of(COLUMN_GRANULE));
        // Blocks of other sizes are served by repeating each scale for smaller ones.
        let per = match scales.per {
            Span::Tile(rows, columns) if fits(rows) && fits(columns) => scales.per,
            Span::Columns(size) | Span::Tile(_, size) if size <= width => {
                Span::Columns(Some(greatest_common_divisor(size, width)).filter(|&it| fits(it))?)
            }
            _ => Span::Row,
        };
        let act_order = scales.act_order && per != Span::Row;
        let is_held = match self.element {
            Element::Uint { .. } => !act_order || scales.of_type() != ScaleType::F32,
            _ => scales.symmetric || scales.zero_points.is_none(),
        };
        is_held.then_some(BlockScale { of_type: scales.of_type(), per, act_order })
    }

    /// Makes its integers those of an element that holds them all.
    fn recode(&mut self, element: Element) {
        let element = match element {
            // Its zero points are still checked to stand for zero.
            Element::Uint { bits } if !self.element.has_zero_points() => {
                Element::OffsetInt { bits }
            }
            other => other,
        };
        self.element = element;
        let zeros = self.scales.iter_mut().flat_map(|scales| &mut scales.zero_points);
        let recodings = zeros.chain([&mut self.weight]).flat_map(|grid| &mut grid.recoding);
        recodings.for_each(|recoding| recoding.to = element);
    }
}

/// The element for an exporter's integers. Most exporters store 4-bit ones with an offset.
pub(crate) fn integer_element(bits: usize, symmetric: bool) -> Element {
    match (bits.max(2) as u32, symmetric) {
        (4, true) => Element::Int4Offset8,
        (bits, true) => Element::Int { bits },
        (bits, false) => Element::Uint { bits },
    }
}

/// Gives one format to the matrices of a product, which a tool may have quantized each in its own way.
pub(crate) fn share_format<'a>(matrices: impl IntoIterator<Item = &'a mut Matrix>) {
    let mut matrices = Vec::from_iter(matrices);
    let Some((first, rest)) = matrices.split_first() else { return };
    let Some(other) = rest.iter().find(|it| it.format() != first.format()) else { return };
    let format = common_format(&matrices).unwrap_or_else(|| {
        let (one, other) = (&first.module, &other.module);
        tracing::warn!(
            "`{one}` and `{other}` differ in format, so that projection of every expert is \
             dequantized to 16 bits"
        );
        first.plain_format()
    });
    for matrix in &mut matrices {
        if matrix.weight.recoding.is_some() && format.scale.is_some() {
            matrix.recode(format.element);
        }
        matrix.shared_format = Some(format);
    }
}

/// One with the finest of their blocks and the widest of their integers.
fn common_format(matrices: &[&mut Matrix]) -> Option<Format> {
    let all = |holds: fn(&Matrix) -> bool| matrices.iter().all(|matrix| holds(matrix));
    let has_zero_points = all(|it| it.scales.as_ref().is_some_and(|it| it.zero_points.is_some()));
    let are_recoded = all(|it| it.weight.recoding.is_some());
    let (first, width) = (matrices[0].exact_format()?, matrices[0].weight.columns);
    let (mut element, of_type, mut block) = (first.element, first.scale?.of_type, width);
    for matrix in matrices {
        let own = matrix.exact_format().filter(|own| own.global == first.global)?;
        let scale = own.scale.filter(|scale| scale.of_type == of_type && !scale.act_order)?;
        block = greatest_common_divisor(block, scale.per.extent(width)[1]);
        element = match (element, own.element) {
            (one, other) if one == other => one,
            (one, other) => {
                let symmetric = !one.has_zero_points() && !other.has_zero_points();
                let widest = integer_element(one.bits().max(other.bits()), symmetric);
                (are_recoded && (symmetric || has_zero_points)).then_some(widest)?
            }
        };
    }
    let scale = BlockScale { of_type, per: Span::Columns(block), act_order: false };
    Some(Format { element, scale: Some(scale), global: first.global })
}
