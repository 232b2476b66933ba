//! Intel AutoRound: integers in GPTQ's or AWQ's tensors, and small floats in compressed-tensors'.

use std::collections::BTreeMap;

use nibble_moe_spec::{Element, GlobalScale, Span, Table};

use super::{
    fp8::scale_name,
    gptq::{TUNING, Words},
    patterns::{Key, Rules, aliases},
    section::{self, first, optional_choice, refuse_unknown, unsupported},
    source::{FP8, Floats, Integers, MXFP4, Source, UE8M0, first_that_fits},
    transforms::refuse_rotation,
};
use crate::{
    Error, Result,
    files::Node,
    matrix::{Matrix, Packing, WHOLE},
};

/// What `extra_config` can set for a module.
pub(super) const SCHEME: &str = "bits group_size sym data_type";
pub(super) const KEYS: &str = "packing_format backend extra_config fmt weight_block_size";
/// MXINT4 is a sign and a magnitude, in quarters.
const MXINT4: Element = Element::Table(Table::of_16([
    0.0, 0.25, 0.5, 0.75, 1.0, 1.25, 1.5, 1.75, -0.0, -0.25, -0.5, -0.75, -1.0, -1.25, -1.5, -1.75,
]));

/// For floats, their widths and what the narrowest is.
type DataType = Option<(&'static [usize], Floats)>;
const DATA_TYPES: [(&str, DataType); 5] = [
    ("int int_sym int_asym int4 int8 rtn_int rtn_int_sym opt_rtn_int opt_rtn_int_sym", None),
    ("fp fp8 fp8_sym fp8_e4m3 fp8_e5m2 block_fp8 block_fp8_sym", Some((&[8], Floats::Fp8(FP8)))),
    (
        "mx_fp mx_fp4 mx_fp4e2m1 mx_fp8 mx_fp8e4m3 mx_fp_rceil mx_fp4_rceil mx_fp8_rceil",
        Some((&[4, 8], MXFP4)),
    ),
    ("mx_int mx_int4", Some((&[4], Floats::Nibbles(MXINT4, UE8M0)))),
    ("nv_fp nv_fp4 nv_fp4_with_static_gs", Some((&[4], Floats::NvFp4(GlobalScale::Divisor)))),
];

pub(super) struct AutoRound {
    usual: Result<Scheme>,
    rules: Rules<Result<Scheme>>,
    /// Each scheme that some rule has, since rules name modules as they were in memory.
    others: Vec<Scheme>,
}

#[derive(Debug, Clone)]
enum Scheme {
    Unquantized,
    Integers(Words),
    /// With a clause that gives its settings.
    Floats(Floats, Span, String),
}

impl AutoRound {
    pub fn of(section: &Node) -> Result<Self> {
        let (extra, mut others) = (section.get("extra_config"), BTreeMap::new());
        let rules = extra.entries()?.map(|(key, rule)| {
            let layers = [rule.clone(), section.clone()];
            let scheme = refuse_rotation(&rule.get("rotation_config"))
                .and_then(|()| refuse_unknown(&rule, &[SCHEME, TUNING]))
                .and_then(|()| Scheme::of(&layers));
            if let Ok(scheme) = &scheme {
                let values = SCHEME.split(' ').map(|key| first(&layers, &[key]).value.to_string());
                others.entry(Vec::from_iter(values)).or_insert_with(|| scheme.clone());
            }
            let is_expression = key.contains(['*', '+', '?', '^', '$', '|', '(', '[', '\\']);
            Ok((if is_expression { Key::Search(key) } else { Key::Name(key) }, rule, scheme))
        });
        let rules = Rules::new(&extra, rules)?;
        let usual = Scheme::of(std::slice::from_ref(section));
        Ok(Self { usual, rules, others: others.into_values().collect() })
    }

    fn named(&self, module: &str) -> Option<&Result<Scheme>> {
        let by_alias = || aliases(module).iter().find_map(|name| self.rules.named(name));
        self.rules.named(module).or_else(by_alias)
    }

    pub fn skips(&self, module: &str) -> bool {
        let rule = self.named(module).or_else(|| self.rules.matching(module).next());
        matches!(rule.unwrap_or(&self.usual), Ok(Scheme::Unquantized))
    }

    pub fn read(&self, source: &Source) -> Result<Matrix> {
        let module = &source.module.name;
        if let Some(scheme) = self.named(module) {
            return scheme.clone()?.read(source);
        }
        let rules = self.rules.matching(module).chain([&self.usual]).map(Result::as_ref);
        let rules = rules.collect::<Result<Vec<_>, _>>().map_err(Error::clone)?;
        first_that_fits(rules.into_iter().chain(&self.others).map(|it| it.read(source)))
    }
}

impl Scheme {
    /// From a module's own settings, if it has any, and then the section's.
    fn of(layers: &[Node]) -> Result<Self> {
        let [bits, group, data_type] =
            ["bits", "group_size", "data_type"].map(|it| first(layers, &[it]));
        let packing = first(layers, &["packing_format", "backend"]);
        if bits.count()? >= 16 || packing.text() == Ok("auto_round:fake") {
            return Ok(Self::Unquantized);
        }
        let Some((widths, floats)) = optional_choice(data_type.clone(), &DATA_TYPES)?.flatten()
        else {
            return Self::integers(layers, &packing);
        };
        let floats = if section::bits(&bits, widths)? == 8 { Floats::Fp8(FP8) } else { floats };
        let per = match group.number() {
            Ok(0.0) => WHOLE,
            Ok(_) => section::group(&group)?,
            Err(_) => section::block(&group)?,
        };
        Ok(Self::Floats(floats, per, format!("{data_type}, {bits}, and {group}")))
    }

    fn integers(layers: &[Node], packing: &Node) -> Result<Self> {
        use Packing::{Awq, Transposed, TransposedLessOne, TransposedWords};
        let name = packing.optional(Node::text)?.unwrap_or("auto");
        // Early releases add the name of a kernel.
        let parts = Vec::from_iter(
            name.split(':').filter(|it| !["exllamav2", "tritonv2", "triton"].contains(it)),
        );
        let any_width = &[2, 3, 4, 5, 6, 7, 8][..];
        let (packings, widths) = match parts.strip_prefix(&["auto_round"]).unwrap_or(&parts) {
            ["auto" | "gptq" | "auto_gptq"] => ([TransposedWords, TransposedLessOne], any_width),
            [] | ["gptqmodel"] => ([TransposedWords, Transposed], any_width),
            ["awq" | "auto_awq"] | ["awq", "gemm"] => ([Awq; 2], &[4][..]),
            _ => {
                let supported =
                    "for integers, auto_round alone or with :auto_gptq, :gptqmodel or :auto_awq";
                return Err(unsupported(packing, supported));
            }
        };
        let bits = section::bits(&first(layers, &["bits"]), widths)?;
        let symmetric = first(layers, &["sym"]).flag()?.unwrap_or(false);
        Words::of(layers, Integers { bits, signed: false, symmetric }, packings).map(Self::Integers)
    }

    fn read(&self, source: &Source) -> Result<Matrix> {
        match self {
            Self::Unquantized => Err(source
                .weight
                .but("config.json calls it unquantized, by `bits` or `packing_format`")),
            Self::Integers(words) => words.read(source),
            Self::Floats(floats, per, setting) => source.read_as(setting, || match floats {
                Floats::Fp8(_) => source.floats(*floats, scale_name(source.module), *per),
                _ => {
                    source.tensor("weight_packed").and(source.floats(*floats, "weight_scale", *per))
                }
            }),
        }
    }
}
