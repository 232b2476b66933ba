//! compressed-tensors: NVFP4 with a divisor for its global scale, MXFP4, INT4 and FP8.

use nibble_moe_codegen::spec::{Element, GlobalScale, Span};
use safetensors::Dtype;

use super::{
    Claim, fp4, fp8,
    patterns::{Patterns, lineage},
};
use crate::{
    Error, Result, Stored,
    folder::Module,
    grid::{Grid, Packing},
    json::Node,
    matrix::{Matrix, Scales, Wanted},
    stored::{FLOATS, INTEGERS},
};

const NVFP4: &str = "nvfp4-pack-quantized";
const MXFP4: &str = "mxfp4-pack-quantized";
const INT4: &str = "pack-quantized";
/// Older releases call FP8 by the second name.
const FP8: [&str; 2] = ["float-quantized", "naive-quantized"];
/// What any matrix may have. Input scales do not enter a product with 16-bit activations.
const COMMON: [&str; 5] =
    ["weight_scale", "bias", "weight_shape", "input_scale", "input_global_scale"];

#[derive(Debug)]
pub(super) struct CompressedTensors {
    groups: Vec<Group>,
}

/// One of `config_groups`.
#[derive(Debug)]
struct Group {
    name: String,
    targets: Patterns,
    format: String,
    bits: usize,
    /// Its `type`: "int" or "float".
    kind: Option<String>,
    symmetric: bool,
    reordered: bool,
    per: Span,
}

impl CompressedTensors {
    pub fn of(section: &Node) -> Result<Self> {
        refuse_online_transforms(section)?;
        let mut groups = Vec::new();
        for (name, group) in section.get("config_groups").entries()? {
            let Some(weights) = group.get("weights").present() else { continue };
            let format = group.get("format").present().unwrap_or_else(|| section.get("format"));
            let (size, order) = (weights.get("group_size"), weights.get("actorder"));
            let per = match weights.get("block_structure").optional(fp8::block_size)? {
                Some(tile) => tile,
                None if size.clone().optional(Node::number)?.is_none_or(|it| it == -1.0) => {
                    Span::Row
                }
                None => Span::Columns(size.count()?),
            };
            groups.push(Group {
                name: name.into(),
                targets: Patterns::python(&group.get("targets"))?,
                format: format.text()?.into(),
                bits: weights.get("num_bits").count()?,
                kind: weights.get("type").optional(Node::text)?.map(str::to_ascii_lowercase),
                symmetric: weights.get("symmetric").optional(Node::flag)?.unwrap_or(true),
                reordered: matches!(order.text(), Ok("group" | "dynamic"))
                    || order.flag() == Ok(true),
                per,
            });
        }
        Ok(Self { groups })
    }

    pub fn claim(&self, module: &str) -> Option<Claim> {
        let named = self.groups.iter().find_map(|it| Some((it.targets.naming(module)?, it)));
        if let Some((entry, group)) = named {
            return Some(Claim::ByName(format!("{entry}, and the file {}", group.describe())));
        }
        let group = self
            .groups
            .iter()
            .find(|it| it.targets.matches(module) || it.targets.matches("Linear"));
        group.map(|group| Claim::Blanket(format!("config.json {}", group.describe())))
    }

    pub fn read_packed(&self, module: &Module, wanted: Wanted) -> Result<Matrix> {
        let (weight, scale) = (module.tensor("weight_packed")?, module.tensor("weight_scale")?);
        let only = |own: &[&str]| module.allow_only(&[&["weight_packed"], own, &COMMON].concat());
        let mut matrix = if weight.dtype == Dtype::I32 {
            only(&["weight_zero_point", "weight_g_idx"])?;
            self.int4(module, weight, scale, wanted)?
        } else if scale.dtype == Dtype::F8_E4M3 || module.has("weight_global_scale") {
            only(&["weight_global_scale"])?;
            self.agreeing(module, "symmetric NVFP4 in groups of 16", |it| it.is_fp4(NVFP4, 16))?;
            let global = (GlobalScale::Divisor, module.tensor("weight_global_scale")?.scalar()?);
            Matrix { global: Some(global), ..fp4(&module.name, weight, scale, 16, wanted)? }
        } else {
            only(&[])?;
            let matrix = fp4(&module.name, weight, scale, 32, wanted)?;
            self.agreeing(module, "symmetric MXFP4 in groups of 32", |it| it.is_fp4(MXFP4, 32))?;
            matrix
        };
        let stated = module.optional("weight_shape")?.map(|size| size.expect(INTEGERS, &[2]));
        matrix.stated_size = stated.transpose()?;
        Ok(matrix)
    }

    fn int4(
        &self,
        module: &Module,
        weight: Stored,
        scale: Stored,
        wanted: Wanted,
    ) -> Result<Matrix> {
        let Wanted { rows, columns, .. } = wanted;
        let (zeros, index) =
            (module.optional("weight_zero_point")?, module.optional("weight_g_idx")?);
        let eight_bits = weight.shape == [rows, columns / 4];
        if eight_bits && self.groups.iter().any(|group| group.bits == 8) {
            return Err(Error::unsupported(format!(
                "{weight}, with `num_bits` 8 in config.json, but only 4-bit integers are supported"
            )));
        }
        let weight = weight.expect(&[Dtype::I32], &[rows, columns / 8])?;
        let count = scale.shape.last().copied().unwrap_or(1);
        let found = format_args!(
            "{} INT4 {} `weight_g_idx`, where {scale}",
            if zeros.is_some() { "asymmetric" } else { "symmetric" },
            if index.is_some() { "with" } else { "without" }
        );
        let group = self.agreeing(module, found, |group| {
            (&*group.format, group.bits, group.symmetric) == (INT4, 4, zeros.is_none())
                && group.may_be("int")
                && (index.is_some() || !group.reordered)
                && !matches!(group.per, Span::Tile(..))
                && group.per.grid(rows, columns)[1] == count
        })?;

        let zeros = zeros.map(|zeros| zeros.expect(&[Dtype::I32], &[rows.div_ceil(8), count]));
        let zeros =
            zeros.transpose()?.map(|it| Grid::of_nibbles(it, [rows, count], Packing::WordsOfRows));
        let element = if zeros.is_some() { Element::Uint4 } else { Element::Int4Offset8 };
        let scales = Scales {
            zero_points: zeros,
            act_order: index.is_some(),
            group_index: index.map(|index| index.expect(INTEGERS, &[columns])).transpose()?,
            ..Scales::read(scale, FLOATS, group.per, wanted)?
        };
        let weight = Grid::of_nibbles(weight, wanted.size(), Packing::RowMajor);
        Ok(Matrix { scales: Some(scales), ..Matrix::new(&module.name, element, weight, wanted) })
    }

    pub fn read_fp8(&self, module: &Module, weight: Stored, wanted: Wanted) -> Result<Matrix> {
        module.allow_only(&["weight", "weight_scale", "input_scale", "bias"])?;
        let scale = module.tensor("weight_scale")?;
        let group =
            self.agreeing(module, format_args!("symmetric FP8, where {scale}"), |group| {
                let fits = match scale.is_scalar() {
                    true => group.per == Span::Row,
                    false => scale.shape == group.per.grid(wanted.rows, wanted.columns),
                };
                FP8.contains(&&*group.format)
                    && group.bits == 8
                    && group.may_be("float")
                    && group.symmetric
                    && fits
            })?;
        match group.per {
            _ if scale.is_scalar() => fp8::with_one_scale(module, weight, wanted),
            Span::Columns(size) if size % 16 != 0 => Err(Error::unsupported(format!(
                "{weight}, in groups of {size}, but FP8 groups must be a multiple of 16"
            ))),
            per => fp8::with_scales(module, weight, scale, per, wanted),
        }
    }

    /// A group that describes the tensors, among those that target the module. If none targets it,
    /// any may apply: targets can be classes, or names under another prefix than the checkpoint's.
    fn agreeing(
        &self,
        module: &Module,
        found: impl std::fmt::Display,
        agrees: impl Fn(&Group) -> bool,
    ) -> Result<&Group> {
        let targets = |group: &&Group| lineage(&module.name).any(|it| group.targets.matches(it));
        let mut groups: Vec<_> = self.groups.iter().collect();
        if groups.len() > 1 && groups.iter().any(targets) {
            groups.retain(targets);
        }
        groups.iter().copied().find(|group| agrees(group)).ok_or_else(|| {
            let claim = groups.first().map_or("has no `config_groups`".into(), |it| it.describe());
            let name = &module.name;
            Error::checkpoint(format!(
                "`{name}` has the tensors of {found}, but config.json {claim}"
            ))
        })
    }
}

impl Group {
    fn is_fp4(&self, format: &str, block: usize) -> bool {
        (&*self.format, self.bits, self.symmetric, self.per)
            == (format, 4, true, Span::Columns(block))
            && self.may_be("float")
            && !self.reordered
    }

    fn may_be(&self, kind: &str) -> bool {
        self.kind.as_ref().is_none_or(|own| own == kind)
    }

    fn describe(&self) -> String {
        format!(
            "says in `{}`: {} {}-bit `{}` {}{}{}",
            self.name,
            if self.symmetric { "symmetric" } else { "asymmetric" },
            self.bits,
            self.format,
            match self.per {
                Span::Row => "by rows".into(),
                Span::Columns(size) => format!("in groups of {size}"),
                Span::Tile(rows, columns) => format!("in blocks of {rows} by {columns}"),
            },
            self.kind.as_ref().map_or(String::new(), |kind| format!(", with `type` {kind:?}")),
            if self.reordered { ", with `actorder`" } else { "" },
        )
    }
}

/// Rotations of the activations leave no trace in the experts' tensors, so only the
/// configuration shows them. Those that are folded into the weights need nothing.
fn refuse_online_transforms(section: &Node) -> Result<()> {
    for (_, scheme) in section.get("transform_config").get("config_groups").entries()? {
        for step in scheme.get("apply").items()? {
            let location = step.get("location");
            if matches!(location.text()?, "input" | "output") {
                return Err(Error::unsupported(format!(
                    "{location}: transforms of activations, such as Hadamard rotations, \
                     are not supported"
                )));
            }
        }
    }
    Ok(())
}
