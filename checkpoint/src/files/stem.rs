//! The tensors of one matrix, however their names continue its own.
//!
//! A linear module has `up_proj.weight` and `up_proj.weight_scale`. A bare parameter has `up_proj`
//! and `up_proj_scale`, or `w13_weight` and `w13_weight_scale`.

use super::{Folder, Module, Stored};
use crate::Result;

/// What a linear module calls `weight_scale` and so on.
const OF_THE_WEIGHT: [&str; 9] = [
    "scale",
    "scale_inv",
    "scale_2",
    "global_scale",
    "packed",
    "shape",
    "zero_point",
    "offset",
    "g_idx",
];
const WEIGHTS: [&str; 4] = ["weight", "weight_packed", "qweight", "blocks"];

pub(crate) struct Stem<'a> {
    pub folder: &'a Folder,
    pub name: String,
}

impl Folder {
    pub fn stem(&self, module: &str, name: &str) -> Stem<'_> {
        Stem { folder: self, name: resolve(module, name) }
    }
}

impl<'a> Stem<'a> {
    /// Each tensor's full name, and the suffix that it would have in a linear module.
    pub fn names(&self) -> impl Iterator<Item = (&'a str, String)> {
        let names = self.folder.names_starting_with(&self.name);
        names.filter_map(|name| Some((name, suffix(name, &self.name)?)))
    }

    pub fn exists(&self) -> bool {
        self.names().next().is_some()
    }

    /// Whether it is a module, whose tensors need no other names.
    pub fn is_linear(&self) -> bool {
        self.names().all(|(name, _)| name[self.name.len()..].starts_with('.'))
    }

    /// The tensor of its weights, with its suffix.
    pub fn weights(&self) -> Result<Option<(String, Stored)>> {
        let found = self.names().find(|(_, suffix)| WEIGHTS.contains(&suffix.as_str()));
        found.map(|(name, suffix)| Ok((suffix, self.folder.get(name)?))).transpose()
    }

    pub fn has_weights(&self) -> bool {
        self.names().any(|(_, suffix)| WEIGHTS.contains(&suffix.as_str()))
    }

    /// As a linear module, of the tensors whose name and suffix `is_wanted`.
    pub fn module(&self, is_wanted: impl Fn(&str, &str) -> bool) -> Result<Module<'a>> {
        let wanted = self.names().filter(|(name, suffix)| is_wanted(name, suffix));
        let tensors = wanted.map(|(name, suffix)| Ok((suffix, self.folder.get(name)?)));
        let (folder, name) = (self.folder, self.name.clone());
        Ok(Module { folder, name, tensors: tensors.collect::<Result<_>>()? })
    }
}

/// What a tensor would be called within the linear module `stem`, if it belongs to that matrix.
pub(crate) fn suffix(name: &str, stem: &str) -> Option<String> {
    let rest = name.strip_prefix(stem)?;
    if rest.is_empty() {
        return Some("weight".into());
    }
    if let Some(suffix) = rest.strip_prefix('.') {
        return Some(suffix.into());
    }
    match rest.strip_prefix('_')? {
        part if OF_THE_WEIGHT.contains(&part) => Some(format!("weight_{part}")),
        "activation_scale" => Some("input_scale".into()),
        part @ ("weight" | "bias" | "blocks" | "scales") => Some(part.into()),
        part if part.starts_with("weight_") || part.starts_with("input_") => Some(part.into()),
        _ => None,
    }
}

/// The full name of something in a module. `../` leaves the module, and no name is the module itself.
pub(crate) fn resolve(module: &str, name: &str) -> String {
    match name.strip_prefix("../") {
        Some(rest) => resolve(module.rsplit_once('.').map_or("", |(outer, _)| outer), rest),
        None if name.is_empty() || module.is_empty() => [module, name].concat(),
        None => format!("{module}.{name}"),
    }
}

/// Whether a name is that of something inside a module.
pub(crate) fn is_under(name: &str, module: &str) -> bool {
    name.strip_prefix(module).is_some_and(|rest| rest.starts_with('.'))
}
