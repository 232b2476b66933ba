//! NVIDIA ModelOpt: NVFP4 whose global scale is a multiplier, MXFP4, FP8, MXFP8 and integers.

use std::collections::HashMap;

use itertools::Itertools;
use nibble_moe_spec::{Element, GlobalScale, Span};
use safetensors::Dtype;

use super::{
    patterns::{Claim, Patterns, lineage, one_spelling},
    section::{choice, refuse_unknown, refuse_unknown_in_section},
    source::{E4M3, Floats, Integers, MXFP4, Source, first_that_fits},
};
use crate::{
    Error, Result,
    files::{FLOATS, Node},
    matrix::{Matrix, Packing, WHOLE},
};

/// `config_groups` repeats the rest in compressed-tensors' words.
pub(super) const KEYS: &str = "quantization quant_algo group_size pre_quant_scale quantized_layers \
    exclude_modules ignore config_groups moe_quant_algo quant_library modelopt_quant_config";
const MIXED: &str = "MIXED_PRECISION";

/// What `config.json` and `hf_quant_config.json` say. Either may be missing.
pub(super) struct ModelOpt {
    exclusions: Patterns,
    /// For each file, the algorithm of each module that it names; "" is the whole model.
    tables: Vec<HashMap<String, Algorithm>>,
    /// What a module that no file names may have.
    possible: Vec<Encoding>,
}

struct Algorithm {
    encoding: Result<Encoding>,
    setting: String,
}

#[derive(Debug, Clone, Copy, PartialEq)]
struct Encoding(Number, Span);

#[derive(Debug, Clone, Copy, PartialEq)]
enum Number {
    NvFp4,
    MxFp4,
    Fp8,
    Int8,
    Int4,
}

/// Names that differ only in how activations are quantized, with the span that `group_size` resizes.
const ALGORITHMS: [(&str, Encoding); 10] = [
    ("NVFP4 W4A16_NVFP4 NVFP4_AWQ", Encoding(Number::NvFp4, Span::Columns(16))),
    ("W4A8_NVFP4_FP8", Encoding(Number::NvFp4, Span::Columns(32))),
    (
        "MXFP4 W4A16_MXFP4 W4A8_MXFP4_FP8 W4A8_MXFP4_MXFP8",
        Encoding(Number::MxFp4, Span::Columns(32)),
    ),
    ("FP8 W8A16_FP8", Encoding(Number::Fp8, WHOLE)),
    ("FP8_PER_CHANNEL_PER_TOKEN", Encoding(Number::Fp8, Span::Row)),
    ("FP8_PB_WO FP8_BLOCK_SCALES", Encoding(Number::Fp8, Span::Tile(128, 128))),
    ("MXFP8", Encoding(Number::Fp8, Span::Columns(32))),
    ("W8A16 W8A8_SQ_PER_CHANNEL", Encoding(Number::Int8, Span::Row)),
    ("INT8_PB_WO", Encoding(Number::Int8, Span::Columns(128))),
    ("W4A16_AWQ", Encoding(Number::Int4, Span::Columns(128))),
];

impl ModelOpt {
    /// `file` is `hf_quant_config.json`.
    pub fn of(section: &Node, file: Option<Node>) -> Result<Option<Self>> {
        let nested = section.get("quantization").filled();
        let file = file.into_iter().flat_map(|it| [it.get("quantization"), it]);
        let mut sections = Vec::from_iter(nested.into_iter().chain(file));
        sections.iter().try_for_each(|it| refuse_unknown_in_section(it, &[KEYS]))?;
        sections.insert(0, section.clone());
        sections.retain(|section| !section.get("quant_algo").is_null());
        let tables = sections.iter().map(table).collect::<Result<Vec<_>>>()?;
        let lists = sections.iter().flat_map(|s| [s.get("exclude_modules"), s.get("ignore")]);
        let exclusions = Patterns::globs(lists)?;
        let stated =
            tables.iter().flat_map(HashMap::values).filter_map(|it| it.encoding.as_ref().ok());
        let mut possible = Vec::from_iter(stated.copied().chain(ALGORITHMS.map(|it| it.1)));
        possible.sort_by_key(|it| (it.0 as u8, it.1.extent(usize::MAX)));
        possible.dedup();
        Ok((!tables.is_empty()).then_some(Self { exclusions, tables, possible }))
    }

    /// Each file's most specific word on a module, and whether it names the module.
    fn algorithms(&self, module: &str) -> impl Iterator<Item = (&Algorithm, bool)> {
        let name = one_spelling(module);
        self.tables.iter().filter_map(move |table| match table.get("") {
            Some(everywhere) => Some((everywhere, false)),
            None => Some((lineage(&name).find_map(|name| table.get(name))?, true)),
        })
    }

    pub fn excludes(&self, module: &str) -> bool {
        self.exclusions.matches(module)
    }

    pub fn claim(&self, module: &str) -> Option<Claim> {
        let (algorithm, named) = self.algorithms(module).next()?;
        let claim = if named { Claim::ByName } else { Claim::Blanket };
        (!self.excludes(module)).then(|| claim(algorithm.setting.clone()))
    }

    /// Refuses a matrix that another method has read, if an algorithm here describes other tensors.
    /// One for the whole model counts only for routed experts: the rest often keeps its first format.
    pub fn check_foreign(&self, matrix: &Matrix, is_routed: bool) -> Result<()> {
        let (found, number) = match matrix.element {
            Element::E2m1 if matrix.global.is_some() => ("NVFP4", Number::NvFp4),
            Element::E2m1 => ("MXFP4", Number::MxFp4),
            Element::E4m3 | Element::E5m2 => ("FP8", Number::Fp8),
            Element::Int8 => ("INT8", Number::Int8),
            _ => ("INT4", Number::Int4),
        };
        let dissent = self.algorithms(&matrix.module).find(|(algorithm, named)| {
            (*named || is_routed) && algorithm.encoding.as_ref().is_ok_and(|it| it.0 != number)
        });
        let weight = &matrix.weight.tensor;
        dissent.filter(|_| !self.excludes(&matrix.module)).map_or(Ok(()), |(it, _)| {
            Err(Error::checkpoint(format!("{weight}, as in {found}, but {}", it.setting)))
        })
    }

    /// The tensors must fit what each file says of them, or else some algorithm.
    pub fn read(&self, source: &Source) -> Result<Matrix> {
        self.exclusions.refuse(&source.module.name, &source.weight)?;
        let read = |setting, encoding: Encoding| source.read_as(setting, || encoding.read(source));
        let mut stated = self.algorithms(&source.module.name).map(|it| it.0);
        let stated =
            stated.try_fold(None, |_, it| read(&it.setting, it.encoding.clone()?).map(Some))?;
        stated.map(Ok).unwrap_or_else(|| {
            let alike_first =
                self.possible.iter().sorted_by_key(|it| it.dtype() != source.weight.dtype);
            first_that_fits(alike_first.map(|&it| read("", it)))
        })
    }
}

impl Encoding {
    fn of(layer: &Node) -> Result<Self> {
        let Self(number, per) = choice(&layer.get("quant_algo"), &ALGORITHMS)?;
        let size = || layer.get("group_size").optional(Node::count);
        let per = match per {
            Span::Columns(usual) => Span::Columns(size()?.unwrap_or(usual)),
            Span::Tile(..) if per != WHOLE => size()?.map_or(per, |size| Span::Tile(size, size)),
            _ => per,
        };
        Ok(Self(number, per))
    }

    /// Of its weights.
    fn dtype(self) -> Dtype {
        match self.0 {
            Number::Fp8 => Dtype::F8_E4M3,
            Number::Int8 => Dtype::I8,
            _ => Dtype::U8,
        }
    }

    fn read(self, source: &Source) -> Result<Matrix> {
        let (Self(number, per), has_inverse) = (self, source.module.has("weight_scale_inv"));
        let scale = if has_inverse { "weight_scale_inv" } else { "weight_scale" };
        let integers = |bits, packing| {
            let integers = Integers { bits, signed: true, symmetric: true };
            let weight = source.weights(bits, &[self.dtype()], packing)?;
            Ok(source.integers(integers, weight, source.scales(scale, FLOATS, per)?))
        };
        let matrix = match number {
            Number::NvFp4 => source.floats(Floats::NvFp4(GlobalScale::Multiplier), scale, per),
            Number::MxFp4 => source.floats(MXFP4, scale, per),
            // Among fused experts, it may take each expert for a channel.
            Number::Fp8 => {
                let is_whole =
                    per == Span::Row && source.tensor(scale).is_ok_and(|it| it.is_scalar());
                source.floats(Floats::Fp8(E4M3), scale, if is_whole { WHOLE } else { per })
            }
            Number::Int8 => integers(8, Packing::RowMajor),
            Number::Int4 => integers(4, Packing::BytesOfRows),
        }?;
        let factors = source
            .optional("pre_quant_scale", false, |it| it.expect(FLOATS, &[matrix.weight.columns]));
        Ok(Matrix { input_factors: factors?, ..matrix })
    }
}

fn table(section: &Node) -> Result<HashMap<String, Algorithm>> {
    if !section.get("quant_algo").text()?.eq_ignore_ascii_case(MIXED) {
        return Ok([(String::new(), algorithm(section, Ok(Encoding::of(section)?)))].into());
    }
    let entry = |(name, layer): (&str, Node)| {
        let encoding =
            Encoding::of(&layer).and_then(|it| refuse_unknown(&layer, &[KEYS]).map(|()| it));
        (one_spelling(name).into(), algorithm(&layer, encoding))
    };
    Ok(section.get("quantized_layers").entries()?.map(entry).collect())
}

fn algorithm(layer: &Node, encoding: Result<Encoding>) -> Algorithm {
    let size =
        layer.get("group_size").present().map(|it| format!(", with `group_size` {}", it.value));
    let setting = format!("{}{}", layer.get("quant_algo"), size.unwrap_or_default());
    Algorithm { encoding, setting }
}
