//! AMD Quark: FP8, FP4 and integers, in one stage or two.

use itertools::Itertools;
use nibble_moe_spec::{Element, GlobalScale, Span};
use safetensors::Dtype;

use super::{
    patterns::{Key, Rules, lineage},
    section::{self, choice, is_set, one_of, optional_choice, refuse_unknown, unsupported},
    source::{E4M3, FLOATS_OR_UE8M0, Floats, Integers, Source, first_that_fits},
};
use crate::{
    Error, Result,
    files::{FLOATS, Node, Stored},
    matrix::{Grid, Matrix, Packing, Scales, WHOLE},
};

pub(super) const KEYS: &str = "global_quant_config layer_quant_config layer_type_quant_config \
    exclude algo_config export pack_method quant_mode softmax_quant_spec";
const EXPORT_KEYS: &str = "weight_format pack_method weight_merge_groups min_kv_scale";
/// A quantized bias has tensors of its own, which are refused.
const LAYER_KEYS: &str = "weight bias input_tensors output_tensors target_device";
const STAGE_KEYS: &str = "dtype qscheme ch_axis group_size block_size symmetric scale_format \
    zero_point_type is_scale_quant";
/// How the scales and codes were found.
const OBSERVER_KEYS: &str = "round_method scale_type scale_calculation_mode observer_cls \
    enable_buffer_reuse max_input_numel";

pub(super) struct Quark {
    usual: Rule,
    rules: Rules<Rule>,
    /// Whether 4-bit integers are in AWQ's order within a word.
    reordered: bool,
}

/// With no scheme, the weights are not quantized.
type Rule = Result<Option<Scheme>>;

#[derive(Debug, Clone)]
struct Scheme {
    number: Number,
    per: Span,
    /// Whether integers were rounded to FP8 first, with one scale for the whole matrix.
    is_second: bool,
    /// A clause that gives its type and granularity.
    setting: String,
}

#[derive(Debug, Clone, Copy)]
enum Number {
    Floats(Floats),
    Integers(Integers),
}

impl Quark {
    pub fn of(section: &Node) -> Result<Self> {
        let export = section.get("export");
        refuse_unknown(&export, &[EXPORT_KEYS])?;
        one_of(export.get("weight_format"), "real_quantized")?;
        let layers = section.get("layer_quant_config");
        let rules =
            layers.entries()?.map(|(key, it)| Ok((Key::glob(key), it.clone(), Scheme::of(&it))));
        let rules = Rules::new(&layers, rules)?;
        let usual = section.get("layer_type_quant_config").get("Linear");
        let usual = Scheme::of(&usual.or(section.get("global_quant_config")));
        let reordered = is_reordered(export.get("pack_method").or(section.get("pack_method")))?;
        Ok(Self { usual, rules, reordered })
    }

    /// Saving sorts the patterns, so any that matches may have been the first.
    fn rules(&self, module: &str) -> Vec<&Rule> {
        let named = lineage(module).find_map(|name| self.rules.named(name));
        let rules =
            named.map_or_else(|| Vec::from_iter(self.rules.matching(module)), |it| vec![it]);
        if rules.is_empty() { vec![&self.usual] } else { rules }
    }

    pub fn skips(&self, module: &str) -> bool {
        self.rules(module).iter().any(|rule| matches!(rule, Ok(None)))
    }

    pub fn read(&self, source: &Source) -> Result<Matrix> {
        let read = |rule: &Rule| match rule.as_ref().map_err(Error::clone)? {
            Some(it) => source.read_as(&it.setting, || it.read(source, self.reordered)),
            None => Err(source.weight.but("config.json gives it no `weight` settings")),
        };
        let module = &source.module.name;
        let readings = self.rules(module).into_iter().map(read).collect_vec();
        // INT4 and UINT4 have the same tensors.
        if !readings.iter().flatten().filter_map(|it| Some(it.weight.recoding?.signed)).all_equal()
        {
            return Err(Error::checkpoint(format!(
                "`layer_quant_config` in config.json calls `{module}` both int4 and uint4; remove \
                 the pattern that did not apply"
            )));
        }
        first_that_fits(readings.into_iter())
    }
}

pub(super) fn is_reordered(pack_method: Node) -> Result<bool> {
    Ok(optional_choice(pack_method, &[("reorder", true), ("order", false)])?.unwrap_or(true))
}

impl Scheme {
    fn of(layer: &Node) -> Rule {
        refuse_unknown(layer, &[LAYER_KEYS])?;
        let weight = layer.get("weight");
        let specs = weight.items().map_or_else(|_| vec![weight.clone()], Vec::from_iter);
        if specs.iter().all(|it| matches!(it.get("dtype").text(), Ok("bfloat16" | "float16"))) {
            return Ok(None);
        }
        let of_scales = specs.get(1).is_some_and(|it| is_set(&it.get("is_scale_quant")));
        let is_one_fp8_scale =
            |it: &Self| matches!(it.number, Number::Floats(Floats::Fp8(E4M3))) && it.per == WHOLE;
        Ok(Some(match &specs.iter().map(Self::stage).collect::<Result<Vec<_>>>()?[..] {
            [only] => only.clone(),
            [fp4 @ Self { number: Number::Floats(Floats::Nibbles(..)), .. }, second]
                if of_scales && is_one_fp8_scale(second) =>
            {
                Self {
                    number: Number::Floats(Floats::NvFp4(GlobalScale::Multiplier)),
                    ..fp4.clone()
                }
            }
            [first, integers @ Self { number: Number::Integers(_), .. }]
                if !of_scales && is_one_fp8_scale(first) =>
            {
                Self { is_second: true, ..integers.clone() }
            }
            _ => {
                let supported =
                    "one stage, fp4 with fp8_e4m3 scales, and integers after per-tensor fp8_e4m3";
                return Err(unsupported(&weight, supported));
            }
        }))
    }

    fn stage(spec: &Node) -> Result<Self> {
        // An unsigned type's zero point need not be the middle code, even where it is symmetric.
        let integers = |bits, signed| {
            let symmetric = signed && !spec.get("symmetric").is(false);
            Number::Integers(Integers { bits, signed, symmetric })
        };
        let numbers = [
            ("fp8_e4m3", Number::Floats(Floats::Fp8(E4M3))),
            ("fp8_e5m2", Number::Floats(Floats::Fp8(&[Dtype::F8_E5M2]))),
            ("fp4", Number::Floats(Floats::Nibbles(Element::E2m1, FLOATS_OR_UE8M0))),
            ("int4", integers(4, true)),
            ("uint4", integers(4, false)),
            ("int8", integers(8, true)),
            ("uint8", integers(8, false)),
        ];
        let (dtype, scheme) = (spec.get("dtype"), spec.get("qscheme"));
        let number = choice(&dtype, &numbers)?;
        refuse_unknown(spec, &[STAGE_KEYS, OBSERVER_KEYS])?;
        one_of(spec.get("scale_format"), "float32 e8m0")?;
        one_of(spec.get("zero_point_type"), "int32")?;
        let spans: [(_, fn(&Node) -> _); 4] = [
            ("per_tensor", |_| Ok(WHOLE)),
            ("per_channel", |it| along(it, [0.0, -2.0]).and(Ok(Span::Row))),
            ("per_group", |it| along(it, [1.0, -1.0]).and(section::group(&it.get("group_size")))),
            ("per_block", |it| section::block(&it.get("block_size"))),
        ];
        let per = choice(&scheme, &spans)?(spec)?;
        Ok(Self { number, per, is_second: false, setting: format!("{dtype}, and {scheme}") })
    }

    fn read(&self, source: &Source, reordered: bool) -> Result<Matrix> {
        let (per, first_scale) = (self.per, source.tensor("weight_scale")?);
        let integers @ Integers { bits, signed, symmetric } = match self.number {
            Number::Floats(floats) => return source.floats(floats, "weight_scale", per),
            Number::Integers(integers) => integers,
        };
        let (reordered, in_groups) = (reordered && bits == 4, matches!(per, Span::Columns(_)));
        let dtype = match (bits, signed) {
            (4, _) => Dtype::I32,
            (_, true) => Dtype::I8,
            (_, false) => Dtype::U8,
        };
        let [by_rows, transposed] = match reordered {
            true => [Packing::Reordered, Packing::Awq],
            false => [Packing::RowMajor, Packing::Transposed],
        };
        let [scale, zeros] = match self.is_second {
            true => ["weight_scale_2", "weight_zero_point_2"],
            false => ["weight_scale", "weight_zero_point"],
        };
        let weight =
            source.weights(bits, &[dtype], if in_groups { transposed } else { by_rows })?;
        let grid = per.grid(weight.rows, weight.columns);
        let zero_points = source.optional(zeros, !symmetric, |zeros| {
            // Without groups they are one line, as one group's would be.
            let shape = [&[1, 1][zeros.shape.len().min(2)..], &zeros.shape].concat();
            Grid::packed(bits, Stored { shape, ..zeros }, &[dtype], grid, transposed)
        })?;
        // Quantizing from file to file writes no zero points, and leaves the scales untransposed.
        let is_file_to_file =
            zero_points.is_none() && (!in_groups || source.tensor(scale)?.shape == grid);
        if is_file_to_file && !self.is_second && reordered {
            return Err(Error::checkpoint(format!(
                "`{}` has the tensors of Quark's file-to-file INT4, which 0.13 packs in order while \
                 config.json says otherwise; for such a file, set `export.pack_method` to \"order\"",
                source.module.name
            )));
        }
        let scales = match in_groups && !is_file_to_file {
            true => source.transposed_scales(scale, per)?,
            false => source.scales(scale, FLOATS, per)?,
        };
        let global = self.is_second.then(|| first_scale.scalar()).transpose()?;
        let matrix = source.integers(integers, weight, Scales { zero_points, ..scales });
        Ok(Matrix { global: global.map(|it| (GlobalScale::Multiplier, it)), ..matrix })
    }
}

/// Requires one of an axis's two numbers.
fn along(spec: &Node, numbers: [f64; 2]) -> Result<()> {
    let axis = spec.get("ch_axis");
    match axis.optional(Node::number)?.is_none_or(|it| numbers.contains(&it)) {
        true => Ok(()),
        false => Err(unsupported(&axis, "0 for per_channel, and 1 for per_group")),
    }
}
