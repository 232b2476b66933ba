//! The declaration that a checkpoint implies.
//!
//! The text holds only numbers and our own names, never a checkpoint's.

use nibble_moe_dsl::{
    Family, Spec,
    family::{self, Found, LAYER_FIELDS, Reading, SHARED_FIELDS},
};
use nibble_moe_spec::{Block, Fields, Role};

use crate::{
    Error, Result,
    options::{Host, Scope},
};

/// A field's name, and its value in the language.
type Field = (&'static str, String);

/// What a family says that a block computes: its declaration, but for how matrices are stored.
pub(crate) struct Outline {
    name: String,
    scope: Scope,
    /// The epilogues and routings that it names and the prelude lacks.
    items: String,
    layer: Vec<Field>,
    router_bias: bool,
    shared: Vec<Field>,
    block: Vec<Field>,
    /// The settings that it was written from, as clauses.
    causes: Vec<String>,
}

impl Outline {
    pub fn new(family: &Family, reading: &Reading, scope: Scope, host: &Host) -> Result<Self> {
        let fields = |table: &str, names: &[&'static str]| -> Result<Vec<Field>> {
            let field =
                |&name| Ok(reading.text(&format!("{table}{name}"))?.map(|text| (name, text)));
            names.iter().map(field).filter_map(Result::transpose).collect()
        };
        let block = fields("", &family::block_fields())?;
        let is_refused = family::Definition::of(family).refusal("routing").is_some();
        let is_read = |&name: &&str| name != "routing" || !(is_refused || host.routing.is_some());
        let names = LAYER_FIELDS.iter().copied().filter(is_read);
        let mut layer = fields("", &Vec::from_iter(names))?;
        let mut shared = fields("shared.", SHARED_FIELDS)?;
        if value(&shared, "epilogue").is_none() {
            shared.splice(..0, value(&layer, "epilogue").map(|text| ("epilogue", text.into())));
        }
        if let Some(epilogue) = &host.epilogue {
            layer.retain(|(name, _)| *name != "epilogue");
            layer.insert(0, ("epilogue", epilogue.clone()));
        }
        layer.extend(host.routing.clone().flatten().map(|routing| ("routing", routing)));
        // A router that also ranks experts without weights cannot be part of a layer.
        let ranks_more = |(name, text): &Field| name.ends_with("_experts") && text != "0";
        if scope == Scope::Experts && block.iter().any(ranks_more) {
            layer.retain(|(name, _)| *name != "routing");
        }
        let router_bias = reading.get("router.bias")?.optional(Found::flag)?.unwrap_or(false);
        let (name, items, causes) = (family.name().into(), reading.items(), reading.causes());
        Ok(Self { name, scope, items, layer, router_bias, shared, block, causes })
    }

    /// The epilogue and the routing in the language.
    pub fn methods(&self) -> [String; 2] {
        ["epilogue", "routing"].map(|name| value(&self.layer, name).unwrap_or("None").into())
    }

    /// Follows a block from which the parts of other ranks were taken.
    pub fn keep_only(&mut self, block: &Block) {
        let counts =
            [("identity_experts", block.identity_experts), ("zero_experts", block.zero_experts)];
        self.block.retain(|(name, _)| block.norms.keys().any(|role| role.prefix() == *name));
        let counts = counts.into_iter().filter(|&(_, count)| count > 0);
        self.block.extend(counts.map(|(name, count)| (name, count.to_string())));
    }

    /// The declaration, with the fields that say how each part is `stored`, and what it means.
    pub fn declare(
        &self,
        stored: impl Fn(Role) -> Option<Fields>,
        by_token_id: bool,
    ) -> Result<(String, Spec)> {
        let note = "// Each token's experts come from its id, so a call must bring them.\n";
        let (name, preface) =
            (&self.name, self.items.clone() + if by_token_id { note } else { "" });
        let with = |stored: Fields, own: &[Field]| {
            own.iter().fold(stored, |fields, (name, value)| fields.with(name, value)).on_lines()
        };
        let layer = with(stored(Role::Experts).unwrap_or_default(), &self.layer);
        let (shared, mut others) = (stored(Role::Shared), self.block.clone());
        others.retain(|(name, _)| shared.is_some() || *name != "shared_norm");
        let parts = Fields::default()
            .with("experts", format!("{name}Experts"))
            .nested("router", &Fields::default().with("bias", self.router_bias))
            .optional("shared", shared.map(|stored| with(stored, &self.shared)))
            .nested("latent", &stored(Role::LatentUp).unwrap_or_default());
        let (layer, block) = (format!("layer {name}Experts {layer}"), with(parts, &others));
        let text = match self.scope {
            Scope::Block => format!("{preface}{layer}\n\npub block {name} {block}\n"),
            _ => format!("{preface}pub {layer}\n"),
        };
        let parsed = nibble_moe_dsl::parse(&text).map_err(|error| self.blame(error))?;
        Ok((text, parsed.layers()[0].clone()))
    }

    /// Says which settings an error about the declaration comes from.
    pub fn blame(&self, error: impl std::fmt::Display) -> Error {
        let causes: String = self.causes.iter().map(|cause| format!("\n  {cause}")).collect();
        let causes = if causes.is_empty() { causes } else { format!("\nIt follows from:{causes}") };
        let name = &self.name;
        Error::checkpoint(format!(
            "by the family `{name}`, config.json describes something that cannot be run:\n{error}{causes}"
        ))
    }
}

fn value<'a>(fields: &'a [Field], name: &str) -> Option<&'a str> {
    fields.iter().find(|field| field.0 == name).map(|field| field.1.as_str())
}
