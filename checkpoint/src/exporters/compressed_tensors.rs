//! compressed-tensors: NVFP4 with a divisor for its global scale, MXFP4, and offset-8 INT4.

use fancy_regex::Regex;
use safetensors::Dtype;

use super::{Format, Matrix, SUPPORTED, Size, Suffixes, excluded, lineage, one_spelling};
use crate::{Error, Result, folder::Module, json::Node};

const SUFFIXES: Suffixes = Suffixes {
    weight: "weight_packed",
    scale: "weight_scale",
    global_scale: None,
    unused: &["weight_shape", "input_global_scale", "input_scale"],
};

#[derive(Debug)]
pub(super) struct CompressedTensors {
    ignore: Vec<(Target, String)>,
    groups: Vec<Group>,
}

/// One of `config_groups`.
#[derive(Debug)]
struct Group {
    name: String,
    targets: Vec<Target>,
    format: String,
    bits: usize,
    symmetric: bool,
    reordered: bool,
    /// `None` means one scale per row.
    block: Option<usize>,
}

/// An entry of `targets` or `ignore`.
#[derive(Debug)]
enum Target {
    /// A module's name, or a class such as `Linear`.
    Name(String),
    Pattern(Regex),
}

impl CompressedTensors {
    pub fn of(section: &Node) -> Result<Self> {
        refuse_online_transforms(section)?;
        let ignore = section.get("ignore").items()?;
        let ignore = ignore.iter().map(|item| Ok((Target::of(item)?, item.to_string())));
        let mut groups = Vec::new();
        for (name, group) in section.get("config_groups").entries()? {
            let Some(weights) = group.get("weights").present() else { continue };
            let format = group.get("format").present().unwrap_or_else(|| section.get("format"));
            let block = weights.get("group_size").optional(Node::number)?;
            groups.push(Group {
                name: name.into(),
                targets: group
                    .get("targets")
                    .items()?
                    .iter()
                    .map(Target::of)
                    .collect::<Result<_>>()?,
                format: format.text()?.into(),
                bits: weights.get("num_bits").count()?,
                symmetric: weights.get("symmetric").optional(Node::flag)?.unwrap_or(true),
                reordered: matches!(weights.get("actorder").text(), Ok("group" | "dynamic")),
                block: block.filter(|&size| size > 0.0).map(|size| size as usize),
            });
        }
        Ok(Self { ignore: ignore.collect::<Result<_>>()?, groups })
    }

    pub fn read(&self, module: &Module, size: Size) -> Result<Matrix> {
        if let Some((_, entry)) =
            self.ignore.iter().find(|(target, _)| target.matches(&module.name))
        {
            return Err(excluded(module, entry));
        }
        let groups = self.groups_of(module);
        let refuse = |what: &str| {
            Err(Error::Unsupported(format!(
                "`{}` has {what}, which cannot be run; {SUPPORTED}",
                module.name
            )))
        };
        if module.has("weight_zero_point") {
            return refuse("zero points (`weight_zero_point`)");
        }
        if module.has("weight_g_idx") {
            return refuse("reordered groups (`weight_g_idx`)");
        }
        if let Some(group) = groups.first().filter(|_| groups.iter().all(|group| group.bits != 4)) {
            return refuse(&format!("`num_bits` {} in config.json", group.bits));
        }

        let scale = module.tensor(SUFFIXES.scale)?;
        let (name, format) = match (module.tensor(SUFFIXES.weight)?.dtype, scale.dtype) {
            (Dtype::I32, Dtype::BF16) => {
                let block = size.columns.checked_div(*scale.shape.last().unwrap_or(&1));
                let block = block.filter(|&block| block > 0).unwrap_or(size.columns);
                ("pack-quantized", Format::Int4Offset8 { block })
            }
            (Dtype::I32, other) => return refuse(&format!("{other} scales in place of BF16")),
            (_, Dtype::F8_E4M3) => ("nvfp4-pack-quantized", Format::NvFp4Divisor),
            _ if module.has("weight_global_scale") => {
                ("nvfp4-pack-quantized", Format::NvFp4Divisor)
            }
            _ => ("mxfp4-pack-quantized", Format::MxFp4),
        };
        let global_scale = (format == Format::NvFp4Divisor).then_some("weight_global_scale");
        let matrix = Matrix::read(module, size, format, &Suffixes { global_scale, ..SUFFIXES })?;

        let block = format.block();
        let agrees = |group: &&Group| {
            (&*group.format, group.bits, group.symmetric, group.reordered) == (name, 4, true, false)
                && group.block.unwrap_or(size.columns) == block
        };
        if !groups.iter().any(agrees) {
            let claim = groups.first().map_or("has no `config_groups`".into(), |g| g.describe());
            return Err(Error::Checkpoint(format!(
                "`{}` has the tensors of symmetric 4-bit `{name}` in groups of {block}, \
                 but config.json {claim}",
                module.name
            )));
        }
        if block % 16 != 0 {
            return refuse(&format!("groups of {block} weights, not a multiple of 16"));
        }
        Ok(matrix)
    }

    /// The groups that target a module by name. Failing that, any may apply: targets can be
    /// classes, or names under another prefix than the checkpoint's.
    fn groups_of(&self, module: &Module) -> Vec<&Group> {
        let targets = |group: &&Group| {
            lineage(&module.name).any(|name| group.targets.iter().any(|t| t.matches(name)))
        };
        let named: Vec<_> = self.groups.iter().filter(targets).collect();
        if named.is_empty() { self.groups.iter().collect() } else { named }
    }
}

impl Group {
    fn describe(&self) -> String {
        format!(
            "says in `{}`: {} {}-bit `{}` {}{}",
            self.name,
            if self.symmetric { "symmetric" } else { "asymmetric" },
            self.bits,
            self.format,
            self.block.map_or("by rows".into(), |block| format!("in groups of {block}")),
            if self.reordered { ", with `actorder`" } else { "" },
        )
    }
}

impl Target {
    fn of(entry: &Node) -> Result<Self> {
        let text = entry.text()?;
        let Some(pattern) = text.strip_prefix("re:") else {
            return Ok(Self::Name(one_spelling(text)));
        };
        // Python's `re.match` anchors at the start only.
        let pattern = Regex::new(&format!("^(?:{pattern})"));
        pattern
            .map(Self::Pattern)
            .map_err(|e| entry.must_be(&format!("a regular expression ({e})")))
    }

    fn matches(&self, module: &str) -> bool {
        match self {
            Self::Name(name) => *name == one_spelling(module),
            Self::Pattern(pattern) => pattern.is_match(module).unwrap_or(false),
        }
    }
}

/// Rotations of the activations leave no trace in the experts' tensors, so only the
/// configuration shows them. Those that are folded into the weights need nothing.
fn refuse_online_transforms(section: &Node) -> Result<()> {
    for (_, scheme) in section.get("transform_config").get("config_groups").entries()? {
        for step in scheme.get("apply").items()? {
            let location = step.get("location");
            if matches!(location.text()?, "input" | "output") {
                return Err(Error::Unsupported(format!(
                    "{location}: transforms of activations, such as Hadamard rotations, \
                     are not supported"
                )));
            }
        }
    }
    Ok(())
}
