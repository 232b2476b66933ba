//! 4-bit GPTQ and AWQ, which store each matrix transposed.

use fancy_regex::Regex;
use nibble_moe_codegen::spec::{Element, Span};
use safetensors::Dtype;

use super::patterns::{compile, without_sign};
use crate::{
    Error, Result,
    folder::Module,
    grid::{Grid, Packing},
    json::Node,
    matrix::{Matrix, Scales, Wanted},
    stored::{FLOATS, INTEGERS},
};

#[derive(Debug)]
pub(super) struct Gptq {
    weights: Packing,
    zero_points: Packing,
    settings: Settings,
    /// GPTQModel's `dynamic`: other settings for the modules that match, or none at all.
    overrides: Vec<(Regex, Option<Settings>)>,
}

#[derive(Debug, Clone)]
struct Settings {
    /// The setting, if it asks for other than 4 bits.
    other_bits: Option<String>,
    group: Span,
    symmetric: bool,
    desc_act: Option<bool>,
}

impl Gptq {
    /// `own_file` is `quantize_config.json`, which older tools fill in more fully.
    pub fn of(section: &Node, own_file: Option<Node>) -> Result<Self> {
        let sections = agreeing(section, own_file)?;
        let formats =
            sections.iter().flat_map(|it| [it.get("checkpoint_format"), it.get("format")]);
        let formats: Vec<_> = formats.filter_map(Node::present).collect();
        if let Some(other) = formats.iter().find(|other| other.text() != formats[0].text()) {
            return Err(Error::checkpoint(format!("{}, but {other}", formats[0])));
        }
        let zero_points = match formats.first().map(Node::text).transpose()? {
            None | Some("gptq") => Packing::TransposedLessOne,
            Some("gptq_v2") => Packing::Transposed,
            _ => return Err(unsupported(&formats[0], "\"gptq\" and \"gptq_v2\" are")),
        };
        let mut overrides = Vec::new();
        for (key, rule) in section.get("dynamic").entries()? {
            let (pattern, skipped) = without_sign(key);
            let settings = (!skipped)
                .then(|| Settings::of(&[std::slice::from_ref(&rule), &*sections].concat()));
            overrides.push((compile(pattern, &rule)?, settings.transpose()?));
        }
        let settings = Settings::of(&sections)?;
        Ok(Self { weights: Packing::TransposedWords, zero_points, settings, overrides })
    }

    pub fn awq(section: &Node, own_file: Option<Node>) -> Result<Self> {
        for setting in ["version", "format", "checkpoint_format"].map(|key| section.get(key)) {
            let layout = setting.clone().optional(Node::text)?;
            if layout.is_some_and(|layout| !layout.eq_ignore_ascii_case("gemm")) {
                return Err(unsupported(&setting, "\"gemm\" is"));
            }
        }
        let settings = Settings::of(&agreeing(section, own_file)?)?;
        // Tools that quantize symmetrically still write `qzeros`, so only its values can disagree.
        let symmetric = section.get("zero_point").optional(Node::flag)? == Some(false);
        let settings = Settings { symmetric, desc_act: None, ..settings };
        Ok(Self {
            weights: Packing::Awq,
            zero_points: Packing::Awq,
            settings,
            overrides: Vec::new(),
        })
    }

    fn rules(&self, module: &str) -> impl Iterator<Item = &Option<Settings>> {
        let matching =
            self.overrides.iter().filter(move |it| it.0.is_match(module).unwrap_or(false));
        matching.map(|(_, settings)| settings)
    }

    pub fn skips(&self, module: &str) -> bool {
        self.rules(module).any(Option::is_none)
    }

    pub fn read(&self, module: &Module, wanted: Wanted) -> Result<Matrix> {
        let settings = self.rules(&module.name).flatten().next().unwrap_or(&self.settings);
        let (Wanted { rows, columns, .. }, weight) = (wanted, module.tensor("qweight")?);
        if let Some(setting) = &settings.other_bits {
            return Err(Error::unsupported(format!(
                "{weight}, and {setting}, but only 4 bits are supported"
            )));
        }
        let is_awq = self.weights == Packing::Awq;
        let known = ["qweight", "qzeros", "scales", "bias", "g_idx"];
        module.allow_only(&known[..known.len() - usize::from(is_awq)])?;

        let words = if is_awq { [columns, rows.div_ceil(8)] } else { [columns / 8, rows] };
        let weight =
            Grid::of_nibbles(weight.expect(&[Dtype::I32], &words)?, wanted.size(), self.weights);
        let grid @ [_, groups] = settings.group.grid(rows, columns);
        let scales = module.tensor("scales")?.expect(FLOATS, &[groups, rows])?;
        let zeros = module.tensor("qzeros")?.expect(&[Dtype::I32], &[groups, rows.div_ceil(8)])?;
        let group_index = module.optional("g_idx")?.map(|index| index.expect(INTEGERS, &[columns]));
        let group_index = group_index.transpose()?;
        let scales = Scales {
            zero_points: Some(Grid::of_nibbles(zeros, grid, self.zero_points)),
            act_order: settings.desc_act != Some(false) && group_index.is_some(),
            group_index,
            ..Scales::new(Grid::of(scales, grid, Packing::Transposed), settings.group)
        };
        if settings.desc_act == Some(true) && scales.group_index.is_none() {
            return Err(Error::checkpoint(format!(
                "the configuration says `desc_act`, but there is no tensor `{}.g_idx`",
                module.name
            )));
        }
        // Without zero points a cast is shorter, and loading checks that they are all 8.
        let element = if settings.symmetric { Element::Int4Offset8 } else { Element::Uint4 };
        Ok(Matrix { scales: Some(scales), ..Matrix::new(&module.name, element, weight, wanted) })
    }
}

impl Settings {
    /// The first section that has a key decides it.
    fn of(sections: &[Node]) -> Result<Self> {
        let get = |key| {
            let found = sections.iter().find_map(|section| section.get(key).present());
            found.unwrap_or_else(|| sections[0].get(key))
        };
        let (bits, group) = (get("bits"), get("group_size"));
        Ok(Self {
            other_bits: (bits.count()? != 4).then(|| bits.to_string()),
            group: if group.number()? == -1.0 { Span::Row } else { Span::Columns(group.count()?) },
            symmetric: get("sym").optional(Node::flag)?.unwrap_or(false),
            desc_act: get("desc_act").optional(Node::flag)?,
        })
    }
}

/// Both files' settings, which must agree wherever both have a key, and ask for no rotation.
fn agreeing<'a>(section: &Node<'a>, own_file: Option<Node<'a>>) -> Result<Vec<Node<'a>>> {
    for key in ["bits", "group_size", "sym", "desc_act", "zero_point"] {
        let other = own_file.as_ref().and_then(|file| file.get(key).present());
        if let Some((one, other)) = section.get(key).present().zip(other)
            && one.value().to_string() != other.value().to_string()
        {
            return Err(Error::checkpoint(format!("{one}, but {other}")));
        }
    }
    let sections = Vec::from_iter([section.clone()].into_iter().chain(own_file));
    if let Some(rotation) = sections.iter().find_map(|it| it.get("rotation").present()) {
        return Err(Error::unsupported(format!(
            "{rotation}, but weights whose input needs a Hadamard rotation are not supported"
        )));
    }
    Ok(sections)
}

fn unsupported(setting: &Node, supported: &str) -> Error {
    Error::unsupported(format!("{setting}, but only {supported} supported"))
}
