//! `block Kimi { experts: KimiExperts, router: { bias: false }, shared: { … }, latent: { … } }`

use nibble_moe_codegen::spec::{Block, Definition, Kind, Shared};

use super::layer::{self, Role};
use crate::{
    report::Parsed,
    scope::Names,
    syntax::{Cursor, Fields, Item},
};

const FIELDS: &[&str] = &["experts", "router", "shared", "latent"];
const SHARED_FIELDS: &[&str] =
    &["weights", "scales", "storage", "gate_up", "bias", "epilogue", "down", "gate"];
const LATENT_FIELDS: &[&str] = &["weights", "scales", "storage", "bias", "up"];

pub fn item(item: &Item, names: &Names) -> Parsed<Definition> {
    let (fields, name) = (item.fields(FIELDS)?, &item.name.text);
    let experts =
        fields.required("experts", "MyLayer", None, |cursor| layer::reference(cursor, name, names));
    let part = |fields: &Fields, suffix: &str, kind| {
        let experts = experts.as_ref().map_err(|&reported| reported);
        let within = Some(experts.map(|experts| experts.precision));
        let role = Role { name: &format!("{name}{suffix}"), kind, within };
        let part = layer::part(fields, role, names)?;
        Ok(Definition { pdl: experts?.pdl, ..part })
    };
    let router_bias = fields.or("router", false, |cursor| {
        Fields::braces(cursor, "`router`", &["bias"])?.or("bias", false, Cursor::boolean)
    });
    let shared = fields.optional("shared", |cursor| {
        let fields = Fields::braces(cursor, "`shared`", SHARED_FIELDS)?;
        let gated = fields.or("gate", false, |cursor| {
            cursor.choice("gate", &[("Sigmoid", true), ("None", false)])
        });
        Ok(Shared { expert: part(&fields, "Shared", Kind::Dense)?, gated: gated? })
    });
    let latent = fields.optional("latent", |cursor| {
        let fields = Fields::braces(cursor, "`latent`", LATENT_FIELDS)?;
        let both = part(&fields, "Latent", Kind::Linear)?;
        Ok([&both.gate_up, &both.down].map(|matrix| Definition {
            gate_up: matrix.clone(),
            down: matrix.clone(),
            ..both.clone()
        }))
    });

    let experts = experts?;
    if experts.routing.is_none() {
        return Err(fields.refuse(
            &["experts"],
            "these experts have no routing, so the block cannot choose among them",
            "give the layer one, as in `routing: Renormalize`",
        ));
    }
    let block = Block { router_bias: router_bias?, shared: shared?, latent: latent? };
    Ok(Definition { block: Some(Box::new(block)), ..experts })
}
