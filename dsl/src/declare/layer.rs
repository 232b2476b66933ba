//! `layer Nemotron { weights: NvFp4 as Bf16, epilogue: Relu2, … }`, and a `linear`, which has some
//! of a layer's fields.

use nibble_moe_codegen::spec::{
    BlockFormat, Body, Definition, Experts, Gemm, Linear, Mlp, Norm, Options, Precision,
    Quantization, Routing,
};

use super::{activations, matrix, mlp, norm, pdl, routing, tiling};
use crate::{
    report::Parsed,
    scope::Names,
    syntax::{Cursor, Fields, Item, Kind},
};

/// Beside those of any MLP.
const FIELDS: &[&str] = &[
    "routing",
    "result_norm",
    "tiling",
    "down",
    "output",
    "pdl",
    "activations",
    "dispatch",
    "batch_invariant",
];
/// Beside those of any matrix.
const LINEAR_FIELDS: &[&str] =
    &["bias", "output", "tiling", "pdl", "activations", "batch_invariant"];

/// The fields as they are written, for a block to override.
#[derive(Clone, Default)]
pub struct Written {
    mlp: mlp::Written,
    routing: Option<Routing>,
    norm: Option<Norm>,
    output: Option<Output>,
    activations: Option<activations::Written<Quantization>>,
    dispatch: Option<activations::Written<BlockFormat>>,
    options: Options,
}

#[derive(Clone, Copy, PartialEq)]
enum Output {
    F32,
    Half(Precision),
}

pub fn item(item: &Item, names: &Names) -> Parsed<(Written, Definition)> {
    read(&item.fields(&[mlp::FIELDS, FIELDS].concat())?, Written::default(), &item.name.text, names)
}

/// A layer as the experts of the block `name`.
pub fn reference(cursor: &mut Cursor, name: &str, names: &Names) -> Parsed<Definition> {
    let (layer, base) = names.find::<Written>(cursor, Kind::Layer)?;
    let fields = Fields::overrides(cursor, layer, &[mlp::FIELDS, FIELDS].concat());
    read(&fields, base.clone(), name, names).map(|(_, experts)| experts)
}

pub fn linear(item: &Item, names: &Names) -> Parsed<Definition> {
    let fields = &item.fields(&[matrix::FIELDS, LINEAR_FIELDS].concat())?;
    let mut written = mlp::Written::of_linears();
    let mlp = written.read(fields, "up", None, names);
    let options = options(fields, Options::default(), &item.name.text, names);
    if options.tiling.iter().any(|tile| tile.gemm == Some(Gemm::Down)) {
        let message = "a tile is for `gemm: Down`, but a linear has only one matrix";
        fields.refuse(&["tiling"], message, "remove that tile, or its `gemm`");
    }
    let (output, precision) = (fields.optional("output", output), written.precision()?);
    let f32_output = is_f32(output, precision, fields);
    let (activations, mlp) = (activations::of_dense(fields, precision), mlp?);
    let body = Body::Linear(Linear { matrix: mlp.gate_up, bias: mlp.bias, activations });
    with_fitting_tiles(Definition { body, precision, f32_output, options }, fields)
}

fn read(
    fields: &Fields,
    mut base: Written,
    name: &str,
    names: &Names,
) -> Parsed<(Written, Definition)> {
    let mlp = base.mlp.read(fields, "down", None, names);
    let written = Written {
        routing: fields.optional("routing", |it| routing::reference(it, names)).or(base.routing),
        norm: fields.or("result_norm", base.norm, |cursor| norm::read(cursor, true)),
        output: fields.optional("output", output).or(base.output),
        activations: fields.optional("activations", activations::quantization).or(base.activations),
        dispatch: fields.optional("dispatch", activations::payload).or(base.dispatch),
        options: options(fields, base.options, name, names),
        mlp: base.mlp,
    };
    let Written { routing, norm, output, activations, dispatch, mut options, .. } = written.clone();
    options.declares_dispatch = dispatch.is_some();
    let precision = written.mlp.precision()?;
    let f32_output = is_f32(output, precision, fields);
    let activations = activations::resolve("activations", activations, precision, fields);
    let dispatch = activations::resolve("dispatch", dispatch, precision, fields);
    let body =
        Experts { mlp: Mlp { activations, ..mlp? }, routing, result_norm: norm, dispatch }.into();
    let definition = Definition { body, precision, f32_output, options };
    activations::check(&definition, fields);
    Ok((written, with_fitting_tiles(definition, fields)?))
}

fn options(fields: &Fields, base: Options, name: &str, names: &Names) -> Options {
    Options {
        name: name.into(),
        tiling: fields.or("tiling", base.tiling, |cursor| tiling::reference(cursor, names)),
        batch_invariant: fields.flag("batch_invariant", base.batch_invariant),
        pdl: fields.or("pdl", base.pdl, |cursor| pdl::read(cursor, base.pdl)),
        ..base
    }
}

fn is_f32(output: Option<Output>, precision: Precision, fields: &Fields) -> bool {
    if let Some(Output::Half(other)) = output.filter(|&it| it != Output::Half(precision)) {
        let message = format!("the output is `{other}`, but the weights are cast to `{precision}`");
        let help = format!("write `output: F32`, or leave it out for `{precision}`");
        fields.refuse(&["output", "weights"], message, &help);
    }
    output == Some(Output::F32)
}

/// A tile that fits some layer may still be too large for this one's format or output.
fn with_fitting_tiles(definition: Definition, fields: &Fields) -> Parsed<Definition> {
    fields.finish(())?;
    for (number, fit) in (1..).zip(nibble_moe_codegen::check_declared_tiles(&definition)) {
        let Err(problem) = fit.map_err(|it| it.to_string()) else { continue };
        let (problem, way_out) = problem.rsplit_once("; ").unwrap_or((&problem, "change it"));
        let message = format!("tile {number} does not suit `{}`: {problem}", definition.name());
        return Err(fields.refuse(&["tiling", "weights"], message, way_out));
    }
    Ok(definition)
}

fn output(cursor: &mut Cursor) -> Parsed<Output> {
    let [bf16, f16] = Precision::NAMED.map(|(name, half)| (name, Output::Half(half)));
    cursor.choice("output type", &[("F32", Output::F32), bf16, f16])
}
