//! `block Kimi { experts: KimiExperts, router: { bias: false }, shared: { … }, latent: { … } }`

use nibble_moe_codegen::spec::{Block, Body, Definition, Linear, Mlp, Norm, Role, Shared};

use super::{activations, layer, mlp, norm};
use crate::{
    report::Parsed,
    scope::Names,
    syntax::{Fields, Item},
};

const FIELDS: &[&str] =
    &["experts", "router", "shared", "latent", "identity_experts", "zero_experts"];
/// Beside those of any MLP.
const SHARED_FIELDS: &[&str] = &["down", "gate", "scale", "activations"];
const LATENT_FIELDS: &[&str] = &["weights", "scales", "storage", "rotation", "bias", "up"];

pub fn item(item: &Item, names: &Names) -> Parsed<Definition> {
    let norm_roles = || Role::ALL.into_iter().filter(|role| role.is_norm());
    let known = Vec::from_iter(FIELDS.iter().copied().chain(norm_roles().map(Role::prefix)));
    let (fields, name) = (item.fields(&known)?, &item.name.text);
    let layer =
        fields.required("experts", "MyLayer", None, |cursor| layer::reference(cursor, name, names));
    let precision = layer.as_ref().map(|it| it.precision).map_err(|&reported| reported);
    let within = Some(precision);
    let router_bias = fields.or("router", false, |cursor| {
        let fields = Fields::braces(cursor, "router", &["bias"])?;
        fields.finish(fields.flag("bias", false))
    });
    let shared = fields.optional("shared", |cursor| {
        let fields = Fields::braces(cursor, "shared", &[mlp::FIELDS, SHARED_FIELDS].concat())?;
        let gated = fields.choice("gate", false, "gate", &[("Sigmoid", true), ("None", false)]);
        let scale = fields.or("scale", 1.0, |it| it.finite_number("a shared expert's scale"));
        let mlp = mlp::Written::default().read(&fields, "down", within, names)?;
        let activations = activations::of_dense(&fields, precision?);
        fields.finish(Shared { mlp: Mlp { activations, ..mlp }, scale, gated })
    });
    let latent = fields.optional("latent", |cursor| {
        let fields = Fields::braces(cursor, "latent", LATENT_FIELDS)?;
        let Mlp { gate_up, down, bias, .. } =
            mlp::Written::of_linears().read(&fields, "up", within, names)?;
        fields.finish([gate_up, down].map(|matrix| Linear { matrix, bias, activations: None }))
    });
    let [identity_experts, zero_experts] = ["identity_experts", "zero_experts"].map(|name| {
        let counts = 0..=Block::MAX_CHOICES as u64 - 1;
        fields.or(name, 0, |cursor| cursor.integer(&format!("`{name}`"), counts)) as usize
    });
    let norm = |role: Role| {
        let norm = fields.optional(role.prefix(), |cursor| norm::read(cursor, false))??;
        Some((role, Norm { keeps_remainder: role == Role::RouterNorm, ..norm }))
    };
    let (norms, layer) = (norm_roles().filter_map(norm).collect(), layer?);
    let Some(experts) = layer.experts().filter(|it| it.routing.is_some()).cloned() else {
        let message = "these experts have no routing, so the block cannot choose among them";
        let help = "give the layer one, as in `routing: Renormalize`";
        return Err(fields.refuse(&["experts"], message, help));
    };
    let block =
        Block { experts, router_bias, shared, latent, norms, identity_experts, zero_experts };
    if block.norms.contains_key(&Role::SharedNorm) && block.shared.is_none() {
        let message = "this block has no shared expert whose result could be normed";
        fields.refuse(&["shared_norm", "shared"], message, "add `shared`, or remove `shared_norm`");
    }
    if block.has(Role::RouterNorm) && block.is_gated() {
        let message =
            "a shared expert's gate is a row of the router, so it cannot go with `router_norm`";
        fields.refuse(&["router_norm"], message, "remove `router_norm`, or the `gate`");
    }
    fields.finish(Definition { body: Body::Block(Box::new(block)), ..layer })
}
