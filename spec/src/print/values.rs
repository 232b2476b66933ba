//! The values of fields that name no other item.

use std::{
    fmt::{self, Display},
    ops::RangeInclusive,
};

use super::{Fields, expr::Number};
use crate::{
    ActivationFormat, ApplyWeights, Element, Format, Knobs, Norm, NormScale, Quantization, Storage,
    Tile,
};

impl Display for Element {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Table(values) => write!(f, "{}{:?}", self.word(), &**values),
            _ => f.pad(self.word()),
        }
    }
}

impl Format {
    /// Those of a `format` item.
    pub fn fields(&self) -> Fields {
        let bare = Self { element: self.element.with_offsets(None), scale: None, global: None };
        Fields::default().with("element", self.element).and(self.changes_from(&bare))
    }

    /// The overrides that make it from another.
    pub fn changes_from(&self, base: &Self) -> Fields {
        Fields::default()
            .unless("element", self.element.with_offsets(None), base.element.with_offsets(None))
            .unless("scale", or_none(self.scale), or_none(base.scale))
            .unless("offset", or_none(self.element.offsets()), or_none(base.element.offsets()))
            .unless("act_order", self.has_group_index(), base.has_group_index())
            .unless("global", or_none(self.global), or_none(base.global))
    }
}

fn or_none(value: Option<impl Display>) -> String {
    value.map_or("None".into(), |value| value.to_string())
}

impl Display for Storage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let fields = Fields::default()
            .optional("shuffle_rows", self.shuffle_rows)
            .optional("block_bytes", self.block_bytes);
        f.write_str(&fields.overriding("RowMajor"))
    }
}

impl Display for Quantization {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let fields = Fields::default()
            .optional("input_scale", self.per_expert.then_some("PerExpert"))
            .optional("mma", self.block_scaled.then_some("BlockScaled"));
        f.write_str(&match self.format {
            ActivationFormat::Blocks(format) => fields.overriding(format),
            ActivationFormat::Fp8(span) => fields.with("per", span).overriding("Fp8"),
        })
    }
}

impl Display for Norm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let fields = Fields::default().with("epsilon", Number(self.epsilon));
        let fields = match self.weight {
            None => fields.with("weight", "None"),
            Some(weight) => fields
                .optional("weight", weight.adds_one.then_some("OnePlus"))
                .unless("apply_weight", weight.applies_to, ApplyWeights::Output)
                .flag("per_expert", weight.per_expert),
        };
        let fields = match self.scale {
            NormScale::Constant(scale) => fields.unless("scale", Number(scale), Number(1.0)),
            NormScale::InverseSqrtWidth => fields.with("scale", "InverseSqrtWidth"),
        };
        f.write_str(&fields.overriding("Rms"))
    }
}

/// Token counts, which display as a tile's `batch`.
#[derive(Debug, PartialEq)]
pub struct Batch(pub RangeInclusive<u32>);

impl Display for Batch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.0.start(), self.0.end()) {
            (first, &Tile::OPEN_END) => write!(f, "{first}.."),
            (first, last) if first == last => write!(f, "{first}"),
            (first, last) => write!(f, "{first}..={last}"),
        }
    }
}

impl Knobs {
    pub(crate) fn fields(mut self) -> Fields {
        let fields = Fields::default().optional("scheduler", self.scheduler);
        self.sizes().into_iter().fold(fields, |fields, (name, size)| fields.optional(name, *size))
    }
}

impl Display for Tile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let launches = Fields::default()
            .optional("arch", self.arch)
            .unless("batch", Batch(self.batch.clone()), Batch(1..=Self::OPEN_END))
            .optional("gemm", self.gemm);
        write!(f, "Tile {{ {} }}", launches.and(self.knobs.fields()))
    }
}
