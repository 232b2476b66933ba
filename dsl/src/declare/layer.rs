//! `layer Nemotron { weights: NvFp4 as Bf16, epilogue: Relu2, … }`

use nibble_moe_codegen::spec::{
    Definition, Format, GateUpOrder, Kind, Layout, Matrix, Pdl, Precision, Storage,
};

use super::{epilogue, format, layout, routing, tiling};
use crate::{
    report::Parsed,
    scope::{Names, PRELUDE},
    syntax::{Cursor, Fields, Item},
};

const FIELDS: &[&str] =
    &["weights", "scales", "storage", "gate_up", "bias", "epilogue", "routing", "tiling", "down"];
const UNSUPPORTED: &[&str] = &["activations", "dispatch", "output", "pdl"];

pub fn item(item: &Item, names: &Names) -> Parsed<Definition> {
    let fields = item.fields(FIELDS, UNSUPPORTED)?;
    let format = fields.required("weights", "NvFp4 as Bf16", None, |cursor| {
        let span = cursor.whole_span();
        let format = weights(cursor, names)?;
        format.typed.then_some(format.format).ok_or_else(|| {
            let help = "add `as Bf16`, the type of the input, the products and the output";
            cursor.report.help(span, "these weights do not say what they are cast to", help)
        })
    });
    let scales = fields.optional("scales", |cursor| layout::reference(cursor, names));
    let storage = fields.optional("storage", |cursor| {
        cursor.choice("storage", &[("RowMajor", ())], &["TrtLlmGen"])
    });
    let order = fields.or("gate_up", GateUpOrder::Separate, order);
    let bias = fields.or("bias", false, Cursor::boolean);
    let epilogue =
        fields.required("epilogue", "SwiGlu", None, |cursor| epilogue::reference(cursor, names));
    let routing = fields.optional("routing", |cursor| routing::reference(cursor, names));
    let tiling = fields.or("tiling", Vec::new(), |cursor| tiling::reference(cursor, names));
    let down = fields.or("down", (None, None), |cursor| down(cursor, names));

    let (order, epilogue) = (order?, epilogue?);
    if order != GateUpOrder::Separate && !epilogue.gated {
        return Err(item.rest.report.help(
            fields.span("gate_up"),
            "this layer has no gate matrix, since its epilogue takes one value",
            "remove `gate_up`, or use an epilogue of `(gate, up)` such as `SwiGlu`",
        ));
    }
    storage?;
    let scales = scales?.map_or_else(|| PRELUDE.layouts["Linear"].clone(), Ok)?;
    let (format, (down_format, down_scales)) = (format?, down?);
    Ok(Definition {
        name: item.name.text.clone(),
        down: Matrix {
            format: down_format.unwrap_or(format),
            scales: down_scales.unwrap_or_else(|| scales.clone()),
            storage: Storage::default(),
        },
        gate_up: Matrix { format, scales, storage: Storage::default() },
        kind: Kind::Routed,
        precision: Precision::Bf16,
        f32_output: false,
        pdl: Pdl::default(),
        block: None,
        order,
        bias: bias?,
        epilogue,
        routing: routing?,
        tiling: tiling?,
    })
}

struct Weights {
    format: Format,
    /// Whether `as Bf16` follows.
    typed: bool,
}

fn weights(cursor: &mut Cursor, names: &Names) -> Parsed<Weights> {
    let is_typed = cursor.tokens.iter().any(|token| token.is("as"));
    let mut named = cursor.take_until("as");
    let format = format::reference(&mut named, names)
        .and_then(|format| named.finish("`as Bf16`").map(|()| format));
    if is_typed {
        cursor.choice("compute type", &[("Bf16", ())], &["F16", "F32"])?;
    }
    Ok(Weights { format: format?, typed: is_typed })
}

fn order(cursor: &mut Cursor) -> Parsed<GateUpOrder> {
    use GateUpOrder::*;
    let options = [
        ("Separate", Separate),
        ("GateFirst", GateFirst),
        ("UpFirst", UpFirst),
        ("InterleavedGateFirst", InterleavedGateFirst),
        ("InterleavedUpFirst", InterleavedUpFirst),
    ];
    cursor.choice("gate and up order", &options, &[])
}

/// Where the second matrix differs from the first.
fn down(cursor: &mut Cursor, names: &Names) -> Parsed<(Option<Format>, Option<Layout>)> {
    let span = cursor.span();
    let fields = Fields::parse(cursor.group("{")?, ("`down`", span), &["weights", "scales"], &[]);
    let format = fields.optional("weights", |cursor| Ok(weights(cursor, names)?.format));
    let scales = fields.optional("scales", |cursor| layout::reference(cursor, names));
    Ok((format?, scales?))
}
