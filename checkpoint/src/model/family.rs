//! Which family a model is of, and what that says about one of its blocks.

use nibble_moe_dsl::{
    Family,
    family::{self, Definition, Found, Reading},
};
use nibble_moe_spec::{GateUpOrder, Shape};

use super::{Checkpoint, Names, settings::TEXT_SECTIONS};
use crate::{
    Error, Result,
    files::Node,
    options::{Options, Scope},
};

impl Checkpoint {
    /// A user's families come before the built-in ones, and a model's own type before that of the
    /// language model within it. A model with no type takes the one family that it is given.
    pub(crate) fn family<'a>(
        &self,
        options: &'a Options,
        scope: Scope,
    ) -> Result<(Option<&'a Family>, Names)> {
        let root = self.config.root();
        let sections = [root.clone()].into_iter().chain(TEXT_SECTIONS.map(|it| root.get(it)));
        let types: Vec<Node> = sections.map(|section| section.get("model_type")).collect();
        let own = match &options.families[..] {
            [only] if types.iter().all(|it| it.as_text().is_none()) => Some(only),
            all => family_for(&types, all)?,
        };
        if own.is_none() && !options.families.is_empty() {
            let listed = Vec::from_iter(options.families.iter().flat_map(Family::model_types));
            let warn = || tracing::warn!("{}, but the given families are for {listed:?}", types[0]);
            self.unused_families.call_once(warn);
        }
        let family = if own.is_some() { own } else { family_for(&types, family::built_in())? };
        if let Some(family) = family.filter(|_| options.declaration.is_none())
            && let Some(reason) = refusal(Definition::of(family), scope)
        {
            let problem = format!("{}, which is not supported as a block: {reason}", types[0]);
            return Err(Error::unsupported(problem));
        }
        Ok((family, Names::of(family.unwrap_or(family::usual()), &options.names)?))
    }
}

/// Why this much of a family's blocks cannot be read, if it cannot.
fn refusal(family: &Definition, scope: Scope) -> Option<String> {
    let unrouted = (!family.has("routing")).then_some("its family has no `routing`");
    let of_block = family.refusal("routing").or(unrouted).filter(|_| scope == Scope::Block);
    let of_block =
        of_block.map(|it| format!("{it}; its routed experts can be read alone, and quantized"));
    family.refusal("epilogue").map(String::from).or(of_block)
}

fn family_for<'a>(types: &[Node], families: &'a [Family]) -> Result<Option<&'a Family>> {
    for model_type in types {
        let is_for =
            |it: &&Family| it.model_types().iter().any(|it| model_type.as_text() == Some(it));
        let mut found = families.iter().filter(is_for);
        let Some(first) = found.next() else { continue };
        return match found.find(|other| other.name() != first.name()) {
            None => Ok(Some(first)),
            Some(other) => Err(Error::usage(format!(
                "{model_type}, which both `{}` and `{}` are for; keep it in one family's `model_types`",
                first.name(),
                other.name()
            ))),
        };
    }
    Ok(None)
}

/// A block's unsplit sizes, but for the shared expert's.
pub(crate) fn shape(
    reading: &Reading,
    given: Option<&Shape>,
    top_k: Option<usize>,
) -> Result<Shape> {
    let size = |name| reading.get(&format!("sizes.{name}"))?.count();
    let shape = match given {
        Some(shape) => shape.to_builder(),
        None => Shape::builder()
            .hidden(size("hidden")?)
            .intermediate(size("intermediate")?)
            .experts(size("experts")?)
            .top_k(top_k.map_or_else(|| size("top_k"), Ok)?),
    };
    let shape = latent_width(reading)?.into_iter().fold(shape, |it, width| it.latent(width));
    shape.build().map_err(unsuitable_sizes)
}

pub(crate) fn unsuitable_sizes(error: Error) -> Error {
    Error::checkpoint(format!("the sizes in config.json cannot be run: {error}"))
}

pub(crate) fn latent_width(reading: &Reading) -> Result<Option<usize>> {
    reading.get("sizes.latent")?.optional(Found::count)
}

/// The shared experts' combined width, which may be 0, unless it is left to the tensors.
pub(crate) fn shared_width(reading: &Reading) -> Result<Option<usize>> {
    reading.get("sizes.shared")?.optional(Found::count_or_zero)
}

pub(crate) fn fused_order(reading: &Reading) -> Result<Option<GateUpOrder>> {
    let Some(text) = reading.text("gate_up")? else { return Ok(None) };
    GateUpOrder::FUSED.into_iter().find(|order| order.word() == text).map(Some).ok_or_else(|| {
        let orders = GateUpOrder::FUSED.map(GateUpOrder::word).join(", ");
        Error::usage(format!("the family's `gate_up` is `{text}`, but must be one of {orders}"))
    })
}
