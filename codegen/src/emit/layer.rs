//! `layer.cuh`: the sizes, casts and epilogue that a layer's kernels share.

use super::{
    cast,
    entry::{Entry, LayerHeader, banner},
    expr::{self, Accuracy},
    writer::Writer,
};
use crate::{
    Kernel, Shape,
    cast::{Cast, Footprint},
    layout::{PROJECTIONS, PackedLayout, halves},
    problem::Problem,
    spec::{ActivationFormat, BlockFormat, Definition, Epilogue, Fp8Weights, Gemm},
    units::{SLAB_ROWS, STRIP_ROWS},
};

/// Writes a layer's kernels.
pub(crate) struct Emitter<'a> {
    pub(super) definition: &'a Definition,
    pub(super) shape: &'a Shape,
    pub problem: Problem,
    pub layout: PackedLayout,
    pub(super) header: LayerHeader<'a>,
}

impl<'a> Emitter<'a> {
    pub fn new(definition: &'a Definition, shape: &'a Shape) -> Self {
        let problem = Problem::new(definition, shape);
        let layout = PackedLayout::new(definition, &problem);
        let header = header(definition, "what its kernels share", |out| {
            let gemms = definition.gemms();
            gemms.iter().for_each(|gemm| out.lines(format_args!("struct {gemm:?};")));
            out.structure("Layer", |out| {
                layer(out, definition, shape, &problem);
                activations(out, definition, &problem);
                packed(out, definition, &layout);
                if let (Some(first), Some(last)) = (gemms.first(), gemms.last()) {
                    out.lines(format_args!(
                        "\nusing FirstMatrix = {first:?};\nusing LastMatrix = {last:?};\n\n"
                    ));
                    epilogue(out, definition.epilogue());
                }
            });
            for &gemm in gemms {
                out.blank();
                matrix(out, definition, &problem, &layout, gemm);
            }
        });
        Self { definition, shape, problem, layout, header }
    }

    pub(super) fn kernel(&self, entry: Entry, members: impl FnOnce(&mut Writer)) -> Kernel {
        entry.kernel(Some(&self.header), members)
    }
}

pub(crate) fn header<'a>(
    definition: &'a Definition,
    contents: &str,
    types: impl FnOnce(&mut Writer),
) -> LayerHeader<'a> {
    let (name, mut out) = (definition.name(), Writer::default());
    types(&mut out);
    let text = out.clone().file(&(banner(name, contents) + "\n#pragma once")).into();
    LayerHeader { name, text, types: out }
}

/// The types of activations and of results.
pub(crate) fn value_types(out: &mut Writer, definition: &Definition) {
    let output = if definition.f32_output { "float" } else { "Value" };
    out.include("values.cuh");
    out.lines(format_args!("using Value = {:?};", definition.precision));
    out.lines(format_args!("using OutputValue = {output};"));
}

pub(super) fn format_constant(out: &mut Writer, name: &str, format: BlockFormat) {
    out.include("quantize/block_format.cuh");
    out.constant("BlockFormat", name, format_args!("BlockFormat::{format:?}"));
}

fn layer(out: &mut Writer, definition: &Definition, shape: &Shape, problem: &Problem) {
    value_types(out, definition);
    out.constant("u32", "HIDDEN", shape.hidden());
    out.constant("u32", "INTERMEDIATE", shape.intermediate());
    out.constant(
        "u32",
        "OUTPUT_WIDTH",
        if problem.gate_up.is_last { "INTERMEDIATE" } else { "HIDDEN" },
    );
    out.constant("bool", "IS_ROUTED", problem.is_routed);
    out.constant("u32", "EXPERTS", problem.experts);
    out.constant("u32", "FIRST_LOCAL_EXPERT", shape.local_experts().start);
    out.constant("u32", "LOCAL_EXPERTS", problem.local_experts);
    out.constant("u32", "FIRST_IDENTITY_EXPERT", definition.identity_ids().start);
    out.constant("u32", "IDENTITY_EXPERTS", definition.identity_ids().len());
    out.constant("float", "RESULT_SCALE", expr::float(definition.scale()));
    out.constant("bool", "HAS_BIAS", definition.has_bias());
    out.constant("bool", "LIFTS_ROWS", definition.has(Fp8Weights::Lifted));
    out.constant("bool", "ROUNDS_WEIGHTS", definition.has(Fp8Weights::Rounded));
    out.constant("bool", "WEIGHTS_INPUT", definition.weights_its_input());
    out.constant("bool", "BORROWS_WEIGHTS", definition.borrows_weights());
    out.constant("bool", "PACKS_ROUTE", definition.packs_route());
}

/// For a layer that quantizes, rotates or decodes them.
fn activations(out: &mut Writer, definition: &Definition, problem: &Problem) {
    let (own, given) = (definition.activations().map(|it| it.format), definition.quantized_input());
    if problem.input_rows == 0 && !problem.converts(Gemm::Down) {
        return;
    }
    let (quantizer, header) = match own {
        None => ("Unquantized".into(), "quantize/block_format.cuh"),
        Some(ActivationFormat::Blocks(it)) => {
            (format!("Quantized<BlockFormat::{it:?}>"), "quantize/block_format.cuh")
        }
        Some(ActivationFormat::Fp8(span)) => {
            (format!("Fp8Quantizer<Fp8Span::{span:?}>"), "quantize/fp8_format.cuh")
        }
    };
    out.include(header);
    out.lines(format_args!("using Quantizer = {quantizer};"));
    out.constant("bool", "TAKES_CODES", given.is_some());
    out.constant("bool", "GIVEN_ARE_OWN", own.is_none_or(|it| given == it.blocks()));
    out.constant("u32", "INPUT_ROTATION", problem.rotations[0]);
    out.constant("u32", "INTERMEDIATE_ROTATION", problem.rotations[1]);
    format_constant(out, "GIVEN_FORMAT", given.unwrap_or(BlockFormat::MxFp8));
    out.constant("bool", "HAS_INPUT_SCALES", definition.has_input_scales());
    out.constant("bool", "INPUT_SCALES_PER_EXPERT", definition.has_input_scales_per_expert());
}

fn packed(out: &mut Writer, definition: &Definition, layout: &PackedLayout) {
    out.lines(
        "\n// Offsets in the packed weights. An expert's record is a multiplier per projection, then its\n\
         // epilogue's parameters.",
    );
    out.constant("u64", "STATUS_AT", layout.status);
    out.constant("u64", "TOO_WIDE_FOR_FP8_AT", layout.too_wide_for_fp8());
    out.constant("u64", "LARGEST_EXPONENTS_AT", layout.largest_exponents);
    out.constant("u64", "ENCODE_SCALES_AT", layout.encode_scales);
    out.constant("u64", "RECORDS_AT", layout.records);
    out.constant("u32", "RECORD_FIELDS", layout.record_fields);
    out.constant("u32", "FIRST_PARAMETER_FIELD", PROJECTIONS.len());
    out.constant("int", "EPILOGUE_PARAMETERS", definition.epilogue().per_expert.len());
}

fn matrix(
    out: &mut Writer,
    definition: &Definition,
    problem: &Problem,
    layout: &PackedLayout,
    gemm: Gemm,
) {
    let (packed, cast) = (problem.matrix(gemm), Cast::in_layer(definition, gemm));
    out.include("cast/scaling.cuh");
    out.structure(format_args!("{gemm:?} : Layer, Scaling<{:?}>", cast.precision), |out| {
        out.constant("bool", "IS_FIRST", gemm == Gemm::GateUp);
        out.constant("bool", "IS_LAST", packed.is_last);
        out.constant("bool", "GATED", packed.gated);
        out.constant("u32", "PROJECTION", halves(definition, gemm)[0] as u32);
        out.constant("u32", "SLABS", packed.slabs);
        out.constant("u32", "UNITS", packed.units);
        out.constant("u64", "UNITS_AT", layout.units[gemm as usize]);
        out.constant("u64", "BIASES_AT", layout.biases[gemm as usize]);
        out.constant("u64", "ROW_FACTORS_AT", layout.row_factors[gemm as usize]);
        out.lines("\n// A unit is the codes of four strips, and then their scales.");
        let Footprint { strip_code_bytes, strip_scale_bytes, .. } = packed.footprint;
        out.constant("u32", "STRIP_CODE_BYTES", strip_code_bytes);
        out.constant("u32", "STRIP_SCALE_BYTES", strip_scale_bytes);
        out.constant("u32", "UNIT_SCALES_AT", SLAB_ROWS / STRIP_ROWS * strip_code_bytes);
        out.constant("u32", "UNIT_BYTES", packed.unit_bytes());
        cast::forward(out, cast);
    });
}

fn epilogue(out: &mut Writer, epilogue: &Epilogue) {
    let values = if epilogue.gated { &["gate", "up"][..] } else { &["up"] };
    expr::function(out, "epilogue", values, &epilogue.function, Accuracy::Fast);
}
