//! NVIDIA ModelOpt's NVFP4, whose global scale is a multiplier.

use std::collections::BTreeMap;

use super::{Exclusions, Format, Matrix, Size, Suffixes, lineage, one_spelling};
use crate::{Error, Result, config::Config, folder::Module, json::Node};

const SUFFIXES: Suffixes = Suffixes {
    weight: "weight",
    scale: "weight_scale",
    global_scale: Some("weight_scale_2"),
    unused: &["input_scale"],
};

/// What `config.json` and `hf_quant_config.json` say. Either may be missing.
#[derive(Debug)]
pub(super) struct ModelOpt {
    exclusions: Exclusions,
    /// For each module that is not called NVFP4, the setting that says so; "" is the whole model.
    other_formats: BTreeMap<String, String>,
}

impl ModelOpt {
    pub fn of(config: &Config) -> Result<Option<Self>> {
        let sections: Vec<_> = [Some(config.get("quantization_config")), config.modelopt_file()]
            .into_iter()
            .flatten()
            .map(|section| section.get("quantization").present().unwrap_or(section))
            .filter(|section| section.get("quant_algo").present().is_some())
            .collect();
        let mut other_formats = BTreeMap::new();
        for section in &sections {
            let claims = match section.get("quant_algo").text()? {
                "MIXED_PRECISION" => section.get("quantized_layers").entries()?,
                _ => vec![("", section.clone())],
            };
            for (module, claim) in claims {
                other_formats.extend(dissent(&claim)?.map(|why| (one_spelling(module), why)));
            }
        }
        let lists = sections.iter().flat_map(|s| [s.get("exclude_modules"), s.get("ignore")]);
        let exclusions = Exclusions::of(lists)?;
        Ok((!sections.is_empty()).then_some(Self { exclusions, other_formats }))
    }

    pub fn read(&self, module: &Module, size: Size) -> Result<Matrix> {
        self.exclusions.check(module)?;
        let name = one_spelling(&module.name);
        if let Some(setting) = lineage(&name).chain([""]).find_map(|n| self.other_formats.get(n)) {
            return Err(Error::Checkpoint(format!(
                "`{}` has 4-bit tensors, which are supported as NVFP4 or W4A16_NVFP4 \
                 in groups of 16, but {setting}",
                module.name
            )));
        }
        Matrix::read(module, size, Format::NvFp4Multiplier, &SUFFIXES)
    }
}

/// The setting, if any, by which a claim differs from NVFP4.
fn dissent(claim: &Node) -> Result<Option<String>> {
    let (algorithm, group) = (claim.get("quant_algo"), claim.get("group_size"));
    let name = algorithm.text()?.to_ascii_uppercase();
    Ok(if !matches!(&*name, "NVFP4" | "W4A16_NVFP4") {
        Some(algorithm.to_string())
    } else if group.clone().optional(Node::count)?.is_some_and(|size| size != 16) {
        Some(group.to_string())
    } else {
        None
    })
}
