//! NVIDIA ModelOpt: NVFP4 whose global scale is a multiplier, and FP8 with one scale.

use std::collections::HashMap;

use nibble_moe_codegen::spec::{Element, GlobalScale};
use safetensors::Dtype;

use super::{
    Claim, fp4, fp8,
    patterns::{Patterns, lineage, one_spelling},
};
use crate::{
    Error, Result, Stored,
    config::Config,
    folder::Module,
    json::Node,
    matrix::{Matrix, Wanted},
};

const MIXED: &str = "MIXED_PRECISION";
/// What any matrix may have. The last two are for an FP8 attention cache, and never enter a product.
const COMMON: [&str; 6] = ["weight", "weight_scale", "input_scale", "bias", "k_scale", "v_scale"];

/// What `config.json` and `hf_quant_config.json` say. Either may be missing.
#[derive(Debug)]
pub(super) struct ModelOpt {
    exclusions: Patterns,
    /// For each file, the algorithm of each module that it names; "" is the whole model.
    tables: Vec<HashMap<String, Algorithm>>,
}

#[derive(Debug)]
struct Algorithm {
    /// The type of its weights' tensor, if it is supported.
    stores: Option<Dtype>,
    setting: String,
}

impl ModelOpt {
    pub fn of(config: &Config) -> Result<Option<Self>> {
        let sections: Vec<_> = [Some(config.get("quantization_config")), config.modelopt_file()]
            .into_iter()
            .flatten()
            .map(|section| section.get("quantization").filled().unwrap_or(section))
            .filter(|section| section.get("quant_algo").present().is_some())
            .collect();
        let tables = sections.iter().map(table).collect::<Result<Vec<_>>>()?;
        let lists = sections.iter().flat_map(|s| [s.get("exclude_modules"), s.get("ignore")]);
        let exclusions = Patterns::globs(lists)?;
        Ok((!tables.is_empty()).then_some(Self { exclusions, tables }))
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
        let (found, stores) = match matrix.element {
            Element::E2m1 if matrix.global.is_some() => ("NVFP4", Some(Dtype::U8)),
            Element::E2m1 => ("MXFP4", None),
            Element::E4m3 | Element::E5m2 => ("FP8", Some(matrix.weight.tensor.dtype)),
            _ => ("INT4", None),
        };
        let dissent = self.algorithms(&matrix.module).find(|(algorithm, named)| {
            (*named || is_routed) && algorithm.stores.is_some() && algorithm.stores != stores
        });
        match dissent.filter(|_| !self.excludes(&matrix.module)) {
            Some((Algorithm { setting, .. }, _)) => Err(Error::checkpoint(format!(
                "{}, as in {found}, but {setting}",
                matrix.weight.tensor
            ))),
            None => Ok(()),
        }
    }

    pub fn read(&self, module: &Module, weight: Stored, wanted: Wanted) -> Result<Matrix> {
        self.exclusions.refuse(&module.name, &weight)?;
        let is_fp4 = weight.dtype == Dtype::U8;
        let dissent = self.algorithms(&module.name).find(|it| it.0.stores != Some(weight.dtype));
        if let Some((Algorithm { setting, .. }, _)) = dissent {
            let found = if is_fp4 { "NVFP4 or W4A16_NVFP4 in groups of 16" } else { "FP8" };
            return Err(Error::checkpoint(format!("{weight}, as in {found}, but {setting}")));
        }
        if !is_fp4 {
            module.allow_only(&COMMON)?;
            return fp8::with_one_scale(module, weight, wanted);
        }
        module.allow_only(&[&COMMON[..], &["weight_scale_2"]].concat())?;
        let matrix = fp4(&module.name, weight, module.tensor("weight_scale")?, 16, wanted)?;
        let global = (GlobalScale::Multiplier, module.tensor("weight_scale_2")?.scalar()?);
        Ok(Matrix { global: Some(global), ..matrix })
    }
}

fn table(section: &Node) -> Result<HashMap<String, Algorithm>> {
    let setting = section.get("quant_algo");
    if setting.text()?.eq_ignore_ascii_case(MIXED) {
        let layers = section.get("quantized_layers").entries()?;
        let entry =
            |(name, layer): &(&str, Node)| Ok((one_spelling(name).into(), algorithm(layer)?));
        return layers.iter().map(entry).collect();
    }
    if stores(setting.text()?).is_none() {
        return Err(Error::unsupported(format!(
            "{setting}, which is not supported; the algorithms are NVFP4, W4A16_NVFP4, FP8 and {MIXED}"
        )));
    }
    Ok([(String::new(), algorithm(section)?)].into())
}

fn algorithm(layer: &Node) -> Result<Algorithm> {
    let (name, group) = (layer.get("quant_algo"), layer.get("group_size"));
    let stores = stores(name.text()?);
    if stores == Some(Dtype::U8) && group.clone().optional(Node::count)?.is_some_and(|it| it != 16)
    {
        return Ok(Algorithm { stores: None, setting: group.to_string() });
    }
    Ok(Algorithm { stores, setting: name.to_string() })
}

fn stores(algorithm: &str) -> Option<Dtype> {
    match &*algorithm.to_ascii_uppercase() {
        "NVFP4" | "W4A16_NVFP4" => Some(Dtype::U8),
        "FP8" => Some(Dtype::F8_E4M3),
        _ => None,
    }
}
