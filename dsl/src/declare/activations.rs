//! `activations: Fp8 { per: 128 }` and `dispatch: NvFp4`

use nibble_moe_codegen::spec::{
    ActivationFormat, Activations, BlockFormat, Definition, Fp8Span, Gemm, Precision, Quantization,
};

use crate::{
    report::Parsed,
    syntax::{Cursor, Fields},
};

/// The value of either field.
#[derive(Clone, Copy, PartialEq)]
pub enum Written<T> {
    Half(Precision),
    Quantized(T),
}

/// One of the 16-bit types, of the block formats, or of `more`.
fn format<T: Copy>(
    cursor: &mut Cursor,
    of_blocks: impl Fn(BlockFormat) -> T,
    more: &[(&str, Written<T>)],
) -> Parsed<Written<T>> {
    let halves = Precision::NAMED.map(|(name, half)| (name, Written::Half(half)));
    let blocks = [BlockFormat::MxFp8, BlockFormat::NvFp4]
        .map(|format| (format.word(), Written::Quantized(of_blocks(format))));
    cursor.choice("format of activations", &[&halves, more, &blocks].concat())
}

pub fn payload(cursor: &mut Cursor) -> Parsed<Written<BlockFormat>> {
    format(cursor, |it| it, &[])
}

pub fn quantization(cursor: &mut Cursor) -> Parsed<Written<Quantization>> {
    let tokens = cursor.tokens;
    let fp8 = ("Fp8", Written::Quantized(ActivationFormat::Fp8(Fp8Span::Group)));
    let (format, name) = match format(cursor, ActivationFormat::Blocks, &[fp8])? {
        Written::Half(precision) => return Ok(Written::Half(precision)),
        Written::Quantized(format) => (format, &tokens[0]),
    };
    if let ActivationFormat::Fp8(usual) = format {
        let fields = Fields::overrides(cursor, name, &["per"]);
        let format = ActivationFormat::Fp8(fields.or("per", usual, fp8_span));
        return fields.finish(Written::Quantized(Quantization::of(format)));
    }
    let fields = Fields::overrides(cursor, name, &["input_scale", "mma"]);
    if format != ActivationFormat::NVFP4 && fields.span("input_scale").is_some() {
        let message = format!("`{name}` has only the scales of its blocks, and no input scale");
        return Err(fields.refuse(
            &["input_scale"],
            message,
            "remove `input_scale`, or use `NvFp4`",
        ));
    }
    let (scales, mmas) = (
        [("PerLayer", false), ("PerExpert", true)],
        [("SixteenBit", false), ("BlockScaled", true)],
    );
    let per_expert = fields.choice("input_scale", false, "kind of input scale", &scales);
    let block_scaled = fields.choice("mma", false, "kind of MMA", &mmas);
    fields.finish(Written::Quantized(Quantization { format, per_expert, block_scaled }))
}

fn fp8_span(cursor: &mut Cursor) -> Parsed<Fp8Span> {
    if cursor.peek().is_some_and(|token| token.is_word()) {
        return cursor.choice("span of a scale", &Fp8Span::NAMED[1..]);
    }
    let at = cursor.span();
    if cursor.number()? == Fp8Span::GROUP as f32 {
        return Ok(Fp8Span::Group);
    }
    let message = "FP8 activations have no scales for groups of this size";
    Err(cursor.report.help(at, message, "write `128`, `Row` or `Layer`, or use `MxFp8` for 32"))
}

/// The field of a linear or a shared expert.
pub fn of_dense(fields: &Fields, precision: Precision) -> Option<Quantization> {
    let written = fields.optional("activations", quantization);
    let own = resolve("activations", written, precision, fields)?;
    if own.per_expert || own.block_scaled {
        let message = "`PerExpert` and `BlockScaled` are only for routed experts";
        fields.refuse(&["activations"], message, "remove `input_scale` and `mma`");
    }
    Some(own)
}

/// `None` for the layer's own 16-bit type.
pub fn resolve<T: Copy + PartialEq>(
    field: &str,
    written: Option<Written<T>>,
    precision: Precision,
    fields: &Fields,
) -> Option<T> {
    if let Some(Written::Half(other)) = written.filter(|it| *it != Written::Half(precision)) {
        let message = format!("`{field}` is `{other}`, but the weights are cast to `{precision}`");
        let help = format!("write `{field}: {precision}`, or leave it out");
        fields.refuse(&[field, "weights"], message, &help);
    }
    if let Written::Quantized(quantized) = written? { Some(quantized) } else { None }
}

pub fn check(definition: &Definition, fields: &Fields) {
    let is_nvfp4 = definition.activation_mode() == Activations::NvFp4;
    // A token is quantized once for all of its experts, so it needs a scale that they all share.
    let has_one_scale = is_nvfp4 && !definition.has_input_scales_per_expert();
    if definition.dispatch() == Some(BlockFormat::NvFp4) && !has_one_scale {
        fields.refuse(
            &["dispatch", "activations"],
            "`dispatch: NvFp4` needs one input scale for the whole layer, and this layer has none",
            "write `activations: NvFp4 { input_scale: PerLayer }`, or dispatch `MxFp8` or `Bf16`",
        );
    }
    if definition.dispatch().is_some() && definition.rotation(Gemm::GateUp).is_some() {
        fields.refuse(
            &["dispatch", "rotation"],
            "tokens would be quantized for `dispatch` before their `rotation`, which they need first",
            "remove `dispatch`, or rotate only in `down`",
        );
    }
    // The instruction takes NVFP4 on both sides.
    let has_nvfp4_weights = |&gemm| definition.matrix(gemm).format.is_nvfp4();
    let suits = is_nvfp4 && definition.gemms().iter().all(has_nvfp4_weights);
    if definition.is_block_scaled() && !suits {
        fields.refuse(
            &["activations", "down", "weights"],
            "`mma: BlockScaled` needs `NvFp4` activations, and `NvFp4` weights in both matrices",
            "remove `mma`, which gives the same values through the 16-bit MMA",
        );
    }
}
