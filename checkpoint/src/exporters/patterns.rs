//! The lists by which a configuration names modules.

use std::{borrow::Cow, collections::HashMap};

use fancy_regex::{Expr, Regex, RegexBuilder};
use itertools::Itertools;

use crate::{
    Error, Result,
    files::{Node, Stored, limits},
};

/// The setting by which the configuration calls a module quantized.
pub(super) enum Claim {
    ByName(String),
    /// It covers whatever is not excluded, and exporters forget to exclude what they never saw.
    Blanket(String),
}

/// How an entry of a list names modules.
pub(super) enum Key<'a> {
    Name(&'a str),
    /// An expression for Python's `re.match`, which anchors at the start only.
    Match(Cow<'a, str>),
    /// One for its `re.search`.
    Search(&'a str),
}

impl<'a> Key<'a> {
    /// A plain name stays one, and so does an expression, which as a glob would match no module.
    pub fn glob(text: &'a str) -> Self {
        if !text.contains(['*', '?']) || text.starts_with("re:") {
            return Self::Name(text);
        }
        let escaped = fancy_regex::escape(&one_spelling(text)).into_owned();
        Self::Match((escaped.replace("\\*", ".*").replace("\\?", ".") + "(?:\\.|$)").into())
    }
}

/// Settings for the modules that have some name, or that match some expression. A large model has
/// thousands of entries and tens of thousands of modules, so few lookups visit them all.
pub(super) struct Rules<T> {
    names: HashMap<String, T>,
    expressions: Vec<(Regex, T)>,
    /// Whatever any of the expressions matches.
    union: Option<Regex>,
}

impl<T> Rules<T> {
    /// Each entry comes with its place in `list`.
    pub fn new<'a>(
        list: &Node,
        entries: impl IntoIterator<Item = Result<(Key<'a>, Node<'a>, T)>>,
    ) -> Result<Self> {
        let (mut names, mut texts, mut rules, mut bytes) = (HashMap::new(), vec![], vec![], 0);
        for entry in entries {
            let (key, source, rule) = entry?;
            let (anchor, pattern) = match &key {
                Key::Name(name) => {
                    names.insert(one_spelling(name).into(), rule);
                    continue;
                }
                Key::Match(pattern) => ("^", &**pattern),
                Key::Search(pattern) => ("", *pattern),
            };
            bytes += pattern.len();
            if texts.len() == limits::PATTERNS || bytes > limits::PATTERN_BYTES {
                let (most, mib) = (limits::PATTERNS, limits::PATTERN_BYTES >> 20);
                return Err(list.must_be(&format!("at most {most} patterns of {mib} MiB in all")));
            }
            // Within the brackets, `a)(b` would pass.
            Expr::parse_tree(pattern).map_err(|error| malformed(&source, error))?;
            texts.push(format!("{anchor}(?:{pattern})"));
            rules.push(rule);
        }
        let compile = |text: &str| {
            let regex =
                RegexBuilder::new(text).delegate_size_limit(limits::AUTOMATON_BYTES).build();
            regex.map_err(|error| malformed(list, error))
        };
        // First, so that the library's limit holds for all of them together.
        let union = (!texts.is_empty()).then(|| compile(&texts.join("|"))).transpose()?;
        let expressions = texts.iter().zip(rules).map(|(text, rule)| Ok((compile(text)?, rule)));
        Ok(Self { names, expressions: expressions.collect::<Result<_>>()?, union })
    }

    pub fn named(&self, module: &str) -> Option<&T> {
        self.names.get(&*one_spelling(module))
    }

    pub fn matching(&self, module: &str) -> impl Iterator<Item = &T> {
        let matches = move |regex: &Regex| regex.is_match(module).unwrap_or(false);
        let all = self.union.iter().filter(move |it| matches(it)).flat_map(|_| &self.expressions);
        all.filter(move |it| matches(&it.0)).map(|(_, rule)| rule)
    }
}

fn malformed(source: &Node, error: fancy_regex::Error) -> Error {
    let (error, mib) = (error.to_string(), limits::AUTOMATON_BYTES >> 20);
    source.must_be(&format!("regular expressions that compile to at most {mib} MiB ({error:.200})"))
}

/// Lists of modules. Each entry is kept with a clause that says where it stands.
#[derive(Default)]
pub(super) struct Patterns {
    lists: Vec<Rules<String>>,
    /// Whether an entry also covers the modules inside the one that it names.
    inherited: bool,
}

impl Patterns {
    /// Names and globs. Unlike some engines, this never matches a substring: `mlp.gate` is one of
    /// `mlp.gate_proj`.
    pub fn globs<'a>(lists: impl IntoIterator<Item = Node<'a>>) -> Result<Self> {
        let lists = lists.into_iter().map(|list| listed(&list, |it| it.text().map(Key::glob)));
        Ok(Self { lists: lists.collect::<Result<_>>()?, inherited: true })
    }

    /// compressed-tensors' names, classes, and expressions after `re:`.
    pub fn python(list: &Node) -> Result<Self> {
        let rules = listed(list, |entry| {
            let text = entry.long_text()?;
            Ok(text.strip_prefix("re:").map_or(Key::Name(text), |it| Key::Match(it.into())))
        })?;
        Ok(Self { lists: vec![rules], inherited: false })
    }

    /// The entry that spells out this module's name.
    pub fn naming(&self, module: &str) -> Option<&String> {
        let name = one_spelling(module);
        let mut names = lineage(&name).take(if self.inherited { usize::MAX } else { 1 });
        names.find_map(|name| self.lists.iter().find_map(|list| list.named(name)))
    }

    fn matching(&self, module: &str) -> Option<&String> {
        let by_pattern = |name: &str| self.lists.iter().find_map(|it| it.matching(name).next());
        // A glob such as `language_model.*` fits only the name as it is given.
        let other = Some(one_spelling(module)).filter(|name| self.inherited && name != module);
        self.naming(module).or_else(|| by_pattern(module)).or_else(|| by_pattern(&other?))
    }

    pub fn matches(&self, module: &str) -> bool {
        self.matching(module).is_some()
    }

    /// Fails if a list of exclusions covers a module with these quantized weights.
    pub fn refuse(&self, module: &str, weight: &Stored) -> Result<()> {
        let entry = self.matching(module);
        entry.map_or(Ok(()), |it| Err(weight.but(format!("{it}, which calls it unquantized"))))
    }
}

fn listed<'a>(list: &Node<'a>, key: fn(&Node<'a>) -> Result<Key<'a>>) -> Result<Rules<String>> {
    Rules::new(list, list.items()?.map(|it| Ok((key(&it)?, it.clone(), it.to_string()))))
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

/// What a configuration may call an expert's first matrix. Tools name modules as they held them in
/// memory: under any of a model's prefixes, and fused or not, whichever way they then saved them.
pub(super) fn aliases(module: &str) -> Vec<String> {
    const PREFIXES: [&str; 3] = ["model.language_model.", "language_model.model.", "model."];
    let Some((parent, own)) = module.rsplit_once('.') else { return vec![module.into()] };
    let parents = match parent.rsplit_once('.') {
        Some((all, number)) if number.parse::<usize>().is_ok() => [parent.into(), all.into()],
        _ => [parent.into(), format!("{parent}.0")],
    };
    let gates = ["gate_proj", "gate_up_proj"];
    let projections = if gates.contains(&own) { &gates[..] } else { &[own] };
    let names =
        parents.iter().cartesian_product(projections).map(|(it, own)| format!("{it}.{own}"));
    let with_each_prefix = |name: String| match PREFIXES.iter().find_map(|it| name.strip_prefix(it))
    {
        Some(rest) => PREFIXES.map(|it| [it, rest].concat()).into(),
        None => vec![name],
    };
    names.flat_map(with_each_prefix).collect()
}
