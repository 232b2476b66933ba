//! What each model family calls its tensors and settings, and what its block computes.

use std::fmt;

use nibble_moe_codegen::{
    Shape,
    spec::{GateUpOrder, Groups},
};

use crate::{Error, Result, config::Config, folder::Folder, json::Node, names::Names};

#[derive(Debug)]
pub(crate) struct Family {
    model_types: &'static [&'static str],
    /// The name of the declared block.
    pub name: &'static str,
    names: Names<'static>,
    /// Whether the router has a `bias` that is added to the logits.
    pub logit_bias: bool,
    pub biases: Biases,
    /// The key of the experts' width. In most families `intermediate_size` is the dense MLP's.
    pub intermediate: &'static str,
    pub shared: SharedWidth,
    /// Whether the shared expert is weighted by a gate of its own.
    pub shared_gate: bool,
    /// The rows of a fused `gate_up_proj`. Shapes never show them.
    pub fused_order: GateUpOrder,
    /// Whether fused, unquantized matrices are stored transposed.
    pub fused_transposed: bool,
    activation: Activation,
    routing: Routing,
}

/// Which matrices must have a bias.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Biases {
    /// The tensors decide.
    Optional,
    /// Those of the routed experts.
    Routed,
    /// This flag of the configuration decides.
    Key(&'static str),
}

/// Where the configuration gives the shared experts' combined width.
#[derive(Debug, Clone, Copy)]
pub(crate) enum SharedWidth {
    /// The family has none.
    Absent,
    /// `n_shared_experts` times the routed experts' width.
    Counted,
    Key(&'static str),
}

#[derive(Debug, Clone, Copy)]
enum Activation {
    SwiGlu,
    /// Clamped at `swiglu_limit`. Configs seldom hold `swiglu_alpha`, and never beta.
    Clamped {
        alpha: f32,
        beta: f32,
        default_limit: Option<f32>,
    },
    Relu2,
}

#[derive(Debug, Clone, Copy)]
enum Routing {
    /// Always this method of the prelude, which has this `scoring_func`.
    Fixed { method: &'static str, score: &'static str },
    /// A softmax, renormalised only if `norm_topk_prob` says so.
    Softmax,
    /// DeepSeek-V3's, with the `n_group` and `topk_group` of the model's own config class.
    Sigmoid { default_groups: (usize, usize) },
    /// DeepSeek-V4's.
    SqrtSoftplus,
}

const RENORMALIZED: Routing = Routing::Fixed { method: "RenormalizeNaive", score: "softmax" };

const QWEN3: Family = Family {
    model_types: &["qwen3_moe"],
    name: "Qwen3",
    names: Names::USUAL,
    logit_bias: false,
    biases: Biases::Optional,
    intermediate: "moe_intermediate_size",
    shared: SharedWidth::Absent,
    shared_gate: false,
    fused_order: GateUpOrder::GateFirst,
    fused_transposed: false,
    activation: Activation::SwiGlu,
    routing: Routing::Softmax,
};

const KIMI: Family = Family {
    model_types: &["kimi_k2", "kimi_k25"],
    name: "Kimi",
    shared: SharedWidth::Counted,
    routing: Routing::Sigmoid { default_groups: (1, 1) },
    ..QWEN3
};

const NUMBERED: Names = Names { gate: "w1", up: "w3", down: "w2", ..Names::USUAL };

const FAMILIES: &[Family] = &[
    QWEN3,
    Family {
        model_types: &["qwen3_5_moe", "qwen3_5_moe_text"],
        name: "Qwen35",
        names: Names { shared: "shared_expert", ..Names::USUAL },
        shared: SharedWidth::Key("shared_expert_intermediate_size"),
        shared_gate: true,
        routing: RENORMALIZED,
        ..QWEN3
    },
    Family {
        model_types: &["deepseek_v3"],
        name: "DeepSeekV3",
        routing: Routing::Sigmoid { default_groups: (8, 4) },
        ..KIMI
    },
    KIMI,
    Family { model_types: &["glm4_moe", "glm_moe_dsa"], name: "Glm", ..KIMI },
    Family {
        model_types: &["nemotron_h"],
        name: "Nemotron",
        biases: Biases::Key("mlp_bias"),
        shared: SharedWidth::Key("moe_shared_expert_intermediate_size"),
        activation: Activation::Relu2,
        ..KIMI
    },
    Family {
        model_types: &["deepseek_v4"],
        name: "DeepSeekV4",
        biases: Biases::Key("mlp_bias"),
        names: Names { selection_bias: "gate.bias", ..NUMBERED },
        activation: Activation::Clamped { alpha: 1.0, beta: 0.0, default_limit: None },
        routing: Routing::SqrtSoftplus,
        ..KIMI
    },
    Family {
        model_types: &["gpt_oss"],
        name: "GptOss",
        names: Names { router: "router", ..Names::USUAL },
        logit_bias: true,
        biases: Biases::Routed,
        intermediate: "intermediate_size",
        fused_order: GateUpOrder::InterleavedGateFirst,
        fused_transposed: true,
        activation: Activation::Clamped { alpha: 1.702, beta: 1.0, default_limit: Some(7.0) },
        routing: Routing::Fixed { method: "Renormalize", score: "softmax" },
        ..QWEN3
    },
    Family {
        model_types: &["mixtral"],
        name: "Mixtral",
        names: NUMBERED,
        intermediate: "intermediate_size",
        routing: RENORMALIZED,
        ..QWEN3
    },
    Family {
        model_types: &["llama4", "llama4_text"],
        name: "Llama4",
        names: Names { router: "router", shared: "shared_expert", ..Names::USUAL },
        intermediate: "intermediate_size",
        shared: SharedWidth::Key("intermediate_size"),
        fused_transposed: true,
        routing: Routing::Fixed { method: "Llama4", score: "sigmoid" },
        ..QWEN3
    },
];

impl Family {
    pub fn of(config: &Config) -> Option<&'static Self> {
        let named = |model_type: Node| {
            let name = model_type.text().ok()?;
            FAMILIES.iter().find(|family| family.model_types.contains(&name))
        };
        named(config.root().get("model_type")).or_else(|| named(config.get("model_type")))
    }

    pub fn model_types() -> Vec<&'static str> {
        FAMILIES.iter().flat_map(|family| family.model_types).copied().collect()
    }

    /// transformers can save a family with numbered matrices under its own, usual names.
    pub fn names_in(&self, folder: &Folder) -> Names<'static> {
        let has_module = |module: &str| {
            let infix = format!(".{module}.");
            folder.names().any(|name| name.contains(&infix))
        };
        let is_renamed = self.names.down == NUMBERED.down
            && !has_module(NUMBERED.down)
            && has_module(Names::USUAL.down);
        if is_renamed { Names::USUAL } else { self.names.clone() }
    }

    pub fn is_gated(&self) -> bool {
        !matches!(self.activation, Activation::Relu2)
    }

    /// Whether a tensor shifts the router's ranking, and never the weights.
    pub fn has_selection_bias(&self) -> bool {
        matches!(self.routing, Routing::Sigmoid { .. } | Routing::SqrtSoftplus)
    }

    /// The shared experts' width, which may be 0, unless the configuration is silent.
    pub fn shared_width(&self, config: &Config, intermediate: usize) -> Result<Option<usize>> {
        let whole = |node: &Node| if node.number()? == 0.0 { Ok(0) } else { node.count() };
        let count = || config.get("n_shared_experts").optional(whole);
        Ok(match self.shared {
            SharedWidth::Absent => Some(0),
            SharedWidth::Counted => count()?.map(|count| count.saturating_mul(intermediate)),
            SharedWidth::Key(_) if count()? == Some(0) => Some(0),
            SharedWidth::Key(key) => config.get(key).optional(whole)?,
        })
    }

    /// Whether a layer chooses experts by token id, and the setting that says so, if one does.
    pub fn by_token_id<'a>(
        &self,
        config: &'a Config,
        layer: usize,
    ) -> Result<Option<(bool, Node<'a>)>> {
        if !matches!(self.routing, Routing::SqrtSoftplus) {
            return Ok(None);
        }
        if let Some(kind) = config.get("mlp_layer_types").items()?.nth(layer) {
            return Ok(Some((kind.text()? == "hash_moe", kind)));
        }
        let count = config.get("num_hash_layers");
        count.optional(|count| Ok(((layer as f64) < count.number()?, count.clone())))
    }

    /// The value of the declaration's `epilogue`.
    pub fn epilogue(&self, config: &Config) -> Result<String> {
        match self.activation {
            Activation::Relu2 => require(config.get("mlp_hidden_act"), &["relu2"])?,
            _ => require(config.get("hidden_act"), &["silu", "swish"])?,
        }
        for limit in config.get("swiglu_limits").items()? {
            require_number(limit, 0.0)?;
        }
        if !matches!(self.activation, Activation::Clamped { .. }) {
            // Engines that read `swiglu_limit` take 0 for none.
            require_number(config.get("swiglu_limit"), f32::INFINITY)
                .or_else(|_| require_number(config.get("swiglu_limit"), 0.0))?;
            require_number(config.get("swiglu_alpha"), 1.0)?;
            require_number(config.get("swiglu_beta"), 0.0)?;
        }
        Ok(match self.activation {
            Activation::SwiGlu => "SwiGlu".into(),
            Activation::Relu2 => "Relu2".into(),
            Activation::Clamped { alpha, beta, default_limit } => {
                let node = config.get("swiglu_limit");
                let limit = node.clone().optional(Node::number)?.map(|limit| limit as f32);
                let limit = limit.or(default_limit).filter(|&limit| limit > 0.0);
                let limit = limit.ok_or_else(|| node.must_be("a positive number"))?;
                let limit =
                    if limit.is_finite() { format!("{limit:?}") } else { "Infinity".into() };
                let node = config.get("swiglu_alpha");
                let alpha = node.clone().optional(Node::number)?.map_or(alpha, |it| it as f32);
                if !alpha.is_finite() {
                    return Err(node.must_be("a finite number"));
                }
                require_number(config.get("swiglu_beta"), beta)?;
                format!("ClampedSwiGlu {{ alpha: {alpha:?}, beta: {beta:?}, limit: {limit} }}")
            }
        })
    }

    /// The value of the declaration's `routing`. A block that selects by token id has no bias.
    pub fn routing(&self, config: &Config, shape: &Shape, by_token_id: bool) -> Result<String> {
        let normalize = || config.get("norm_topk_prob").optional(Node::flag);
        let plain = |method: &str, score| {
            require(config.get("scoring_func"), &[score])?;
            require_number(config.get("routed_scaling_factor"), 1.0)?;
            if groups(config, shape, (1, 1))?.is_some() {
                require_number(config.get("n_group"), 1.0)?;
            }
            Ok(method.into())
        };
        let (name, groups) = match self.routing {
            Routing::Fixed { method, score } => return plain(method, score),
            Routing::Softmax if normalize()? == Some(true) => {
                return plain("RenormalizeNaive", "softmax");
            }
            Routing::Softmax => return plain("SoftmaxTopK", "softmax"),
            Routing::Sigmoid { default_groups } => {
                require(config.get("scoring_func"), &["sigmoid"])?;
                ("DeepSeekV3", groups(config, shape, default_groups)?)
            }
            Routing::SqrtSoftplus => {
                require(config.get("scoring_func"), &["sqrtsoftplus"])?;
                ("DeepSeekV4", None)
            }
        };
        require(config.get("topk_method"), &["noaux_tc"])?;
        let factor = config.get("routed_scaling_factor");
        let scale = factor.number()? as f32;
        if !scale.is_finite() {
            return Err(factor.must_be("a finite number"));
        }
        // DeepSeek-V4 has the key, but divides whatever it says. To transformers an absent key
        // is true and `null` is false, so `null` is refused.
        let normalize = matches!(self.routing, Routing::SqrtSoftplus)
            || !config.has("norm_topk_prob")
            || config.get("norm_topk_prob").flag()?;
        let groups = groups.map_or(String::new(), |(count, keep)| {
            format!(", groups: {{ count: {count}, keep: {keep}, best: 2 }}")
        });
        let bias = if by_token_id { ", selection_bias: false" } else { "" };
        Ok(format!("{name} {{ scale: {scale:?}, normalize: {normalize}{groups}{bias} }}"))
    }
}

/// How many groups there are and how many are kept, unless all are. A config class fills in a key
/// that is absent, but keeps `null`, which the model cannot run: that may as well mean no groups.
fn groups(
    config: &Config,
    shape: &Shape,
    defaults: (usize, usize),
) -> Result<Option<(usize, usize)>> {
    let setting = config.get("n_group");
    let count = match setting.clone().optional(Node::count)? {
        None if defaults.0 > 1 && config.has("n_group") => {
            return Err(setting.must_be("the number of expert groups, or 1 for none"));
        }
        count => count.unwrap_or(defaults.0),
    };
    if count == 1 {
        return Ok(None);
    }
    let keep =
        if config.has("topk_group") { config.get("topk_group").count()? } else { defaults.1 };
    if keep == count {
        return Ok(None);
    }
    let problem = if keep > count {
        "more groups are kept than there are".into()
    } else if let Some((problem, _)) = (Groups { count, keep, best: 1 }).misfit(shape) {
        problem
    } else {
        return Ok(Some((count, keep)));
    };
    Err(Error::checkpoint(format!(
        "config.json means an `n_group` of {count} and a `topk_group` of {keep}, but {problem}"
    )))
}

/// Refuses a setting that asks for something other than what the family's row computes.
fn require(setting: Node, supported: &[&str]) -> Result<()> {
    match setting.clone().optional(Node::text)? {
        Some(value) if !supported.contains(&value) => Err(only(supported[0], &setting)),
        _ => Ok(()),
    }
}

/// The same for a number that the family's own class ignores, but that some engines apply.
fn require_number(setting: Node, supported: f32) -> Result<()> {
    match setting.clone().optional(Node::number)? {
        Some(value) if value as f32 != supported => Err(only(supported, &setting)),
        _ => Ok(()),
    }
}

fn only(supported: impl fmt::Debug, setting: &Node) -> Error {
    Error::unsupported(format!(
        "{setting}, but only {supported:?} is supported for this family; a declaration can say \
         what the block computes"
    ))
}
