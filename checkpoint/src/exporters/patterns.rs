//! The lists by which a configuration names modules.

use std::{borrow::Cow, collections::HashMap};

use fancy_regex::Regex;

use crate::{Error, Result, Stored, json::Node};

/// Each entry is kept with a clause that says where it stands. A large model has thousands of
/// entries and tens of thousands of modules, so no lookup visits them all.
#[derive(Debug, Default)]
pub(super) struct Patterns {
    names: HashMap<String, String>,
    expressions: Vec<(Regex, String)>,
    /// Whatever any of the expressions matches.
    union: Option<Regex>,
    /// Whether an entry also covers the modules inside the one that it names.
    inherited: bool,
}

impl Patterns {
    /// Names and globs. Unlike some engines, this never matches a substring: `mlp.gate` is one of
    /// `mlp.gate_proj`.
    pub fn globs<'a>(lists: impl IntoIterator<Item = Node<'a>>) -> Result<Self> {
        let mut patterns = Self { inherited: true, ..Self::default() };
        for list in lists {
            for entry in list.items()? {
                let text = one_spelling(entry.text()?);
                if !text.contains(['*', '?']) {
                    patterns.names.insert(text.into(), entry.to_string());
                    continue;
                }
                let glob = fancy_regex::escape(&text).replace("\\*", ".*").replace("\\?", ".");
                patterns
                    .expressions
                    .push((anchored(&format!("{glob}(?:\\.|$)"), &entry)?, entry.to_string()));
            }
            patterns.unite(&list)?;
        }
        Ok(patterns)
    }

    /// compressed-tensors' names, classes, and expressions after `re:`.
    pub fn python(list: &Node) -> Result<Self> {
        let mut patterns = Self::default();
        for entry in list.items()? {
            let text = entry.text()?;
            match text.strip_prefix("re:") {
                Some(pattern) => {
                    patterns.expressions.push((anchored(pattern, &entry)?, entry.to_string()))
                }
                None => drop(patterns.names.insert(one_spelling(text).into(), entry.to_string())),
            }
        }
        patterns.unite(list).map(|()| patterns)
    }

    fn unite(&mut self, list: &Node) -> Result<()> {
        let all: Vec<_> = self.expressions.iter().map(|(regex, _)| regex.as_str()).collect();
        self.union = (!all.is_empty()).then(|| anchored(&all.join("|"), list)).transpose()?;
        Ok(())
    }

    /// The entry that spells out this module's name.
    pub fn naming(&self, module: &str) -> Option<&str> {
        let name = one_spelling(module);
        let mut names = lineage(&name).take(if self.inherited { usize::MAX } else { 1 });
        names.find_map(|name| self.names.get(name)).map(String::as_str)
    }

    fn matching(&self, module: &str) -> Option<&str> {
        let name = if self.inherited { one_spelling(module) } else { module.into() };
        let matches = |regex: &Regex| regex.is_match(&*name).unwrap_or(false);
        self.naming(module).or_else(|| {
            self.union.as_ref().filter(|union| matches(union))?;
            self.expressions.iter().find(|(regex, _)| matches(regex)).map(|(_, entry)| &**entry)
        })
    }

    pub fn matches(&self, module: &str) -> bool {
        self.matching(module).is_some()
    }

    /// Fails if a list of exclusions covers a module with these quantized weights.
    pub fn refuse(&self, module: &str, weight: &Stored) -> Result<()> {
        self.matching(module).map_or(Ok(()), |entry| {
            Err(Error::Checkpoint(format!("{weight}, but {entry}, which calls it unquantized")))
        })
    }
}

/// As Python's `re.match`, which anchors at the start only.
pub(super) fn anchored(pattern: &str, source: &Node) -> Result<Regex> {
    let regex = Regex::new(&format!("^(?:{pattern})"));
    regex.map_err(|error| source.must_be(&format!("a regular expression ({error})")))
}

/// A module's name, then those of the modules that contain it.
pub(super) fn lineage(name: &str) -> impl Iterator<Item = &str> {
    std::iter::successors(Some(name), |name| Some(name.rsplit_once('.')?.0))
}

/// Vision-language checkpoints and their configs spell the same prefix in two ways.
pub(super) fn one_spelling(name: &str) -> Cow<'_, str> {
    match name.strip_prefix("language_model.model.") {
        Some(rest) => format!("model.language_model.{rest}").into(),
        None => name.into(),
    }
}
