//! How each tool stores a quantized matrix. The tensors decide the format, and the
//! configuration has to agree with them.

mod compressed_tensors;
mod deepseek;
mod gpt_oss;
mod modelopt;

use std::fmt;

use bytes::Bytes;
use nibble_moe_codegen::{DType, Shape};
use safetensors::Dtype;
use wildmatch::WildMatch;

use crate::{Error, Result, config::Config, experts::Projection, folder::Module, json::Node};
use compressed_tensors::CompressedTensors;
use modelopt::ModelOpt;

const SUPPORTED: &str = "routed experts must be NVFP4, MXFP4 or symmetric INT4";

/// A weight format that the kernels can run.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Format {
    NvFp4Multiplier,
    NvFp4Divisor,
    MxFp4,
    Int4Offset8 { block: usize },
}

impl Format {
    pub fn block(self) -> usize {
        match self {
            Self::NvFp4Multiplier | Self::NvFp4Divisor => 16,
            Self::MxFp4 => 32,
            Self::Int4Offset8 { block } => block,
        }
    }

    pub fn scale_type(self) -> DType {
        match self {
            Self::NvFp4Multiplier | Self::NvFp4Divisor => DType::F8E4M3,
            Self::MxFp4 => DType::F8E8M0,
            Self::Int4Offset8 { .. } => DType::Bf16,
        }
    }
}

/// The format in the declaration language.
impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NvFp4Multiplier => f.write_str("NvFp4"),
            Self::NvFp4Divisor => f.write_str("NvFp4 { global: Divisor }"),
            Self::MxFp4 => f.write_str("MxFp4"),
            Self::Int4Offset8 { block } => {
                write!(f, "MxInt4 {{ element: Int4Offset8, scale: Bf16 per {block} }}")
            }
        }
    }
}

/// The size of one expert's matrix, in weights.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Size {
    pub rows: usize,
    pub columns: usize,
}

/// One expert's matrix, with every tensor checked against its size.
pub(crate) struct Matrix {
    pub module: String,
    pub format: Format,
    pub weight: Bytes,
    pub scale: Bytes,
    pub global_scale: Option<Bytes>,
    pub bias: Option<Bytes>,
}

/// What an exporter calls a matrix's tensors.
struct Suffixes {
    weight: &'static str,
    scale: &'static str,
    global_scale: Option<&'static str>,
    /// Tensors that do not enter a product with 16-bit activations.
    unused: &'static [&'static str],
}

impl Matrix {
    fn read(module: &Module, size: Size, format: Format, names: &Suffixes) -> Result<Self> {
        let Size { rows, columns } = size;
        let used = [names.weight, names.scale, "bias"];
        module.allow_only(&[&used, names.global_scale.as_slice(), names.unused].concat())?;

        let (weight, scale) = (module.tensor(names.weight)?, module.tensor(names.scale)?);
        let weight = match format {
            Format::Int4Offset8 { .. } => weight.expect(&[Dtype::I32], &[rows, columns / 8]),
            _ => weight.expect(&[Dtype::U8, Dtype::I8], &[rows, columns / 2]),
        }?;
        let scale_types: &[_] = match format {
            Format::NvFp4Multiplier | Format::NvFp4Divisor => &[Dtype::F8_E4M3],
            Format::MxFp4 => &[Dtype::U8, Dtype::F8_E8M0],
            Format::Int4Offset8 { .. } => &[Dtype::BF16],
        };
        let global_scale = names.global_scale.map(|name| module.tensor(name)?.scalar());
        let bias =
            module.has("bias").then(|| module.tensor("bias")?.expect(&[Dtype::BF16], &[rows]));
        Ok(Self {
            module: module.name.clone(),
            format,
            weight,
            scale: scale.expect(scale_types, &[rows, columns / format.block()])?,
            global_scale: global_scale.transpose()?,
            bias: bias.transpose()?,
        })
    }
}

/// The exporters that a configuration names. DeepSeek-V4's NVFP4 release names two.
#[derive(Debug)]
pub(crate) struct Exporters {
    /// A clause that says what the configuration's method is.
    method: String,
    modelopt: Option<ModelOpt>,
    compressed_tensors: Option<CompressedTensors>,
    gpt_oss: Option<Exclusions>,
    deepseek_fp4: bool,
}

impl Exporters {
    pub fn of(config: &Config) -> Result<Self> {
        let section = config.get("quantization_config");
        let setting = section.get("quant_method");
        let method = setting.clone().optional(Node::text)?;
        let mut exporters = Self {
            method: setting.to_string(),
            modelopt: None,
            compressed_tensors: None,
            gpt_oss: None,
            deepseek_fp4: false,
        };
        match method {
            None | Some("modelopt" | "modelopt_fp4" | "modelopt_mixed" | "fp8") => {
                exporters.modelopt = ModelOpt::of(config)?;
                exporters.deepseek_fp4 = deepseek::has_fp4_experts(config)?;
            }
            Some("compressed-tensors") => {
                exporters.compressed_tensors = Some(CompressedTensors::of(&section)?);
            }
            Some("mxfp4") => {
                exporters.gpt_oss = Some(Exclusions::of([section.get("modules_to_not_convert")])?);
            }
            Some(_) => {
                return Err(Error::Unsupported(format!(
                    "{setting}, which is not supported; {SUPPORTED}, \
                     from ModelOpt, compressed-tensors, gpt-oss or DeepSeek-V4"
                )));
            }
        }
        Ok(exporters)
    }

    /// Reads experts that are stacked in a few tensors, or gives `None` if they are not.
    pub fn read_fused(&self, container: &Module, shape: &Shape) -> Result<Option<Vec<Projection>>> {
        if container.has("gate_up_proj") {
            return Err(Error::Unsupported(format!(
                "{}: such fused experts are not supported; {SUPPORTED}",
                container.tensor("gate_up_proj")?
            )));
        }
        if !gpt_oss::wrote(container) {
            return Ok(None);
        }
        let exclusions = self.gpt_oss.as_ref();
        exclusions
            .ok_or_else(|| self.contradiction(container, "gpt-oss MXFP4"))?
            .check(container)?;
        gpt_oss::read(container, shape).map(Some)
    }

    pub fn read(&self, module: &Module, size: Size) -> Result<Matrix> {
        let unnamed = |exporter| self.contradiction(module, exporter);
        if module.has("weight_packed") {
            let exporter = self.compressed_tensors.as_ref();
            return exporter.ok_or_else(|| unnamed("compressed-tensors"))?.read(module, size);
        }
        if module.has("qweight") {
            return Err(unnamed("GPTQ or AWQ"));
        }
        let weight = module.tensor("weight")?;
        let kind = match weight.dtype {
            Dtype::U8 | Dtype::I8 if module.has("scale") && self.deepseek_fp4 => {
                return deepseek::read(module, size);
            }
            Dtype::U8 | Dtype::I8 if module.has("scale") => {
                return Err(deepseek::unannounced(module));
            }
            Dtype::U8 => {
                let exporter = self.modelopt.as_ref();
                return exporter.ok_or_else(|| unnamed("ModelOpt NVFP4"))?.read(module, size);
            }
            Dtype::BF16 | Dtype::F16 | Dtype::F32 => "unquantized experts",
            Dtype::F8_E4M3 | Dtype::F8_E5M2 => "FP8 experts",
            _ => "experts of this type",
        };
        Err(Error::Unsupported(format!("{weight}: {kind} are not supported; {SUPPORTED}")))
    }

    fn contradiction(&self, module: &Module, exporter: &str) -> Error {
        Error::Checkpoint(format!(
            "`{}` has the tensors of {exporter}, but the configuration does not describe them: {}",
            module.name, self.method
        ))
    }
}

/// Names and globs of modules that the configuration calls unquantized.
#[derive(Debug)]
struct Exclusions(Vec<(WildMatch, String)>);

impl Exclusions {
    fn of<'a>(lists: impl IntoIterator<Item = Node<'a>>) -> Result<Self> {
        let mut patterns = Vec::new();
        for list in lists {
            for item in list.items()? {
                patterns.push((WildMatch::new(&one_spelling(item.text()?)), item.to_string()));
            }
        }
        Ok(Self(patterns))
    }

    /// Fails if a quantized module is excluded, itself or through a module that contains it.
    fn check(&self, module: &Module) -> Result<()> {
        let name = one_spelling(&module.name);
        match self.0.iter().find(|(pattern, _)| lineage(&name).any(|name| pattern.matches(name))) {
            Some((_, entry)) => Err(excluded(module, entry)),
            None => Ok(()),
        }
    }
}

fn excluded(module: &Module, entry: &str) -> Error {
    Error::Checkpoint(format!(
        "`{}` has 4-bit tensors, but {entry}, which calls it unquantized",
        module.name
    ))
}

/// A module's name, then those of the modules that contain it.
fn lineage(name: &str) -> impl Iterator<Item = &str> {
    std::iter::successors(Some(name), |name| Some(name.rsplit_once('.')?.0))
}

/// Vision-language checkpoints and their configs spell the same prefix in two ways.
fn one_spelling(name: &str) -> String {
    name.replacen("language_model.model.", "model.language_model.", 1)
}
