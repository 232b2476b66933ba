//! DeepSeek-V4's MXFP4 experts, inside a checkpoint that calls itself FP8.

use super::{Format, Matrix, Size, Suffixes};
use crate::{Error, Result, config::Config, folder::Module, json::Node};

const SUFFIXES: Suffixes =
    Suffixes { weight: "weight", scale: "scale", global_scale: None, unused: &[] };

pub(super) fn has_fp4_experts(config: &Config) -> Result<bool> {
    Ok(config.get("expert_dtype").optional(Node::text)? == Some("fp4"))
}

pub(super) fn read(module: &Module, size: Size) -> Result<Matrix> {
    Matrix::read(module, size, Format::MxFp4, &SUFFIXES)
}

/// The bytes could as well be INT8 or INT4, so the configuration has to name them.
pub(super) fn unannounced(module: &Module) -> Error {
    Error::Checkpoint(format!(
        "`{}` has the tensors of DeepSeek-V4's MXFP4, but config.json does not say \
         `\"expert_dtype\": \"fp4\"`",
        module.name
    ))
}
