//! Says when a format takes more memory once packed than it does on the host, and why.

use super::{Cast, SLICE_COLUMNS, Scaling};
use crate::{
    Spec,
    spec::{BlockScale, Body, Definition, Format, Precision, Span},
    units::{STRIP_ROWS, UNIT_COLUMNS},
};

/// Less growth than this goes unmentioned. Every format with scales per tile has a little.
const NOTABLE: f64 = 1.02;

impl Spec {
    /// A sentence for each of its formats that grows when it is packed. Not public API.
    #[doc(hidden)]
    pub fn growth_notes(&self) -> Vec<String> {
        let definition = Definition::of(self);
        let note = |(field, format)| {
            growth(format, definition.precision).map(|growth| format!("`{field}` {growth}"))
        };
        formats(definition).into_iter().filter_map(note).collect()
    }
}

/// Each distinct format, with the first field that names it.
fn formats(definition: &Definition) -> Vec<(&'static str, Format)> {
    let mut all = Vec::new();
    if let Body::Linear(linear) = &definition.body {
        all.push(("weights", linear.matrix.format));
    }
    if let Some(mlp) = definition.mlp() {
        all.extend([("weights", mlp.gate_up.format), ("down", mlp.down.format)]);
    }
    if let Some(mlp) = definition.block().and_then(|it| it.shared.as_ref()).map(|it| &it.mlp) {
        all.extend([("shared", mlp.gate_up.format), ("shared.down", mlp.down.format)]);
    }
    if let Some([down, up]) = definition.block().and_then(|it| it.latent.as_ref()) {
        all.extend([("latent", down.matrix.format), ("latent.up", up.matrix.format)]);
    }
    let is_first = |at: usize| all[..at].iter().all(|earlier| earlier.1 != all[at].1);
    (0..all.len()).filter(|&at| is_first(at)).map(|at| all[at]).collect()
}

fn growth(format: Format, precision: Precision) -> Option<String> {
    let (cast, scale) = (Cast::of(format, precision), format.scale?);
    // Rows are long enough that a scale for each does not count.
    let [rows, columns] = scale.per.extent(usize::MAX).map(|side| side as f64);
    let per_weight = |bits: u32| f64::from(bits) / (rows * columns);
    let offset_bits = format.element.offsets().map_or(0, |it| it.float().bits());
    let block_bits =
        scale.of_type.float().bits() + offset_bits + 8 * u32::from(cast.has_zero_points());
    let declared = format.element.bits() as f64 + per_weight(block_bits);

    let footprint = cast.footprint();
    let strip_bits = 8 * (footprint.strip_code_bytes + footprint.strip_scale_bytes);
    let apart = if cast.scaling == Scaling::Indexed { cast.scaling.bits_per_scale() } else { 0 };
    let packed = f64::from(strip_bits) / f64::from(STRIP_ROWS * UNIT_COLUMNS) + per_weight(apart);
    (packed > declared * NOTABLE).then(|| {
        let reasons = reasons(cast, scale).join(", and ");
        format!("grows from {declared:.2} to {packed:.2} bits per weight when packed: {reasons}")
    })
}

fn reasons(cast: Cast, scale: BlockScale) -> Vec<String> {
    let (own_bits, bits) = (scale.of_type.float().bits(), cast.scaling.bits_per_scale());
    let columns = cast.slices_per_scale as usize * SLICE_COLUMNS;
    let mut reasons = Vec::new();
    if bits > own_bits {
        reasons.push(format!("its {} scales are widened to {bits} bits", scale.of_type));
    }
    if cast.has_offsets && bits == own_bits && cast.scaling == Scaling::Wide {
        reasons.push(format!("its offsets take {bits} bits, as its scales do"));
    }
    if scale.act_order {
        reasons.push("for `act_order` the weights carry the addresses of their scales".into());
        return reasons;
    }
    if scale.per != Span::Columns(columns) {
        let rows =
            if cast.rows_share_scales { format!("{STRIP_ROWS} rows") } else { "a row".into() };
        reasons.push(format!("a scale is stored for every {columns} columns of {rows}"));
    }
    if cast.has_zero_points() && scale.per.extent(usize::MAX)[1] > 2 * SLICE_COLUMNS {
        reasons.push(format!("zero points take two bytes for every {UNIT_COLUMNS} weights"));
    }
    reasons
}
