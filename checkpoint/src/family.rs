//! What each model family calls its tensors and settings, and what its block computes.

use nibble_moe_codegen::Shape;

use crate::{Error, Result, config::Config, json::Node};

#[derive(Debug)]
pub(crate) struct Family {
    model_types: &'static [&'static str],
    /// The name of the declared layer.
    pub layer: &'static str,
    /// The module names of the gate, if there is one, and of the up and down projections.
    pub projections: (Option<&'static str>, &'static str, &'static str),
    /// The router's module name.
    pub router: &'static str,
    /// Whether the router has a `bias` that is added to the logits.
    pub logit_bias: bool,
    /// The key of the experts' width. In most families `intermediate_size` is the dense MLP's.
    intermediate: &'static str,
    activation: Activation,
    routing: Routing,
}

#[derive(Debug, Clone, Copy)]
enum Activation {
    SwiGlu,
    /// Clamped at `swiglu_limit`. Configs do not hold the other two numbers.
    Clamped {
        alpha: f32,
        beta: f32,
        default_limit: Option<f32>,
    },
    Relu2,
}

#[derive(Debug, Clone, Copy)]
enum Routing {
    /// Always this method of the prelude.
    Fixed(&'static str),
    /// A softmax, renormalised only if `norm_topk_prob` says so.
    Softmax,
    /// DeepSeek-V3's, with the `n_group` and `topk_group` that hold if the config has none.
    Sigmoid { default_groups: (usize, usize) },
    /// DeepSeek-V4's.
    SqrtSoftplus,
}

const QWEN3: Family = Family {
    model_types: &["qwen3_moe"],
    layer: "Qwen3Experts",
    projections: (Some("gate_proj"), "up_proj", "down_proj"),
    router: "gate",
    logit_bias: false,
    intermediate: "moe_intermediate_size",
    activation: Activation::SwiGlu,
    routing: Routing::Softmax,
};

const UNGROUPED_SIGMOID: Routing = Routing::Sigmoid { default_groups: (1, 1) };

const FAMILIES: &[Family] = &[
    QWEN3,
    Family {
        model_types: &["qwen3_5_moe", "qwen3_5_moe_text"],
        layer: "Qwen35Experts",
        routing: Routing::Fixed("RenormalizeNaive"),
        ..QWEN3
    },
    Family {
        model_types: &["deepseek_v3"],
        layer: "DeepSeekV3Experts",
        routing: Routing::Sigmoid { default_groups: (8, 4) },
        ..QWEN3
    },
    Family {
        model_types: &["kimi_k2", "kimi_k25"],
        layer: "KimiExperts",
        routing: UNGROUPED_SIGMOID,
        ..QWEN3
    },
    Family {
        model_types: &["glm4_moe", "glm_moe_dsa"],
        layer: "GlmExperts",
        routing: UNGROUPED_SIGMOID,
        ..QWEN3
    },
    Family {
        model_types: &["nemotron_h"],
        layer: "NemotronExperts",
        projections: (None, "up_proj", "down_proj"),
        activation: Activation::Relu2,
        routing: UNGROUPED_SIGMOID,
        ..QWEN3
    },
    Family {
        model_types: &["deepseek_v4"],
        layer: "DeepSeekV4Experts",
        projections: (Some("w1"), "w3", "w2"),
        activation: Activation::Clamped { alpha: 1.0, beta: 0.0, default_limit: None },
        routing: Routing::SqrtSoftplus,
        ..QWEN3
    },
    Family {
        model_types: &["gpt_oss"],
        layer: "GptOssExperts",
        router: "router",
        logit_bias: true,
        intermediate: "intermediate_size",
        activation: Activation::Clamped { alpha: 1.702, beta: 1.0, default_limit: Some(7.0) },
        routing: Routing::Fixed("Renormalize"),
        ..QWEN3
    },
    Family {
        model_types: &["mixtral"],
        layer: "MixtralExperts",
        projections: (Some("w1"), "w3", "w2"),
        intermediate: "intermediate_size",
        routing: Routing::Fixed("RenormalizeNaive"),
        ..QWEN3
    },
];

impl Family {
    pub fn of(config: &Config) -> Result<&'static Self> {
        let named = |model_type: &Node| {
            let name = model_type.text().ok()?;
            FAMILIES.iter().find(|family| family.model_types.contains(&name))
        };
        let outer = config.root().get("model_type");
        named(&outer).or_else(|| named(&config.get("model_type"))).ok_or_else(|| {
            let known: Vec<_> = FAMILIES.iter().flat_map(|f| f.model_types).copied().collect();
            Error::Unsupported(format!(
                "{outer}, but the known families are {}; \
                 for another, declare the layer and hand it the tensors",
                known.join(", ")
            ))
        })
    }

    pub fn shape(&self, config: &Config) -> Result<Shape> {
        let size = |keys: &[&str]| {
            let mut found = keys.iter().filter_map(|key| config.get(key).present());
            let first = found.next().ok_or_else(|| {
                Error::Checkpoint(format!("config.json has no `{}`", keys.join("` or `")))
            })?;
            let size = first.count()?;
            match found.find(|other| other.count() != Ok(size)) {
                Some(other) => Err(Error::Checkpoint(format!("{first}, but {other}"))),
                None => Ok(size),
            }
        };
        let latent = config.get("moe_latent_size").optional(Node::count)?;
        let shape = Shape::builder()
            .hidden(latent.map_or_else(|| size(&["hidden_size"]), Ok)?)
            .intermediate(size(&[self.intermediate])?)
            .experts(size(&["num_experts", "num_local_experts", "n_routed_experts"])?)
            .top_k(size(&["num_experts_per_tok"])?);
        shape.build().map_err(unsuitable_sizes)
    }

    /// The suffix of the router's tensor that shifts the ranking and never the weights.
    pub fn selection_bias(&self) -> Option<&'static str> {
        match self.routing {
            Routing::Sigmoid { .. } => Some("e_score_correction_bias"),
            Routing::SqrtSoftplus => Some("bias"),
            Routing::Fixed(_) | Routing::Softmax => None,
        }
    }

    /// The value of the declaration's `epilogue`.
    pub fn epilogue(&self, config: &Config) -> Result<String> {
        match self.activation {
            Activation::Relu2 => require(config.get("mlp_hidden_act"), &["relu2"])?,
            _ => require(config.get("hidden_act"), &["silu", "swish"])?,
        }
        Ok(match self.activation {
            Activation::SwiGlu => "SwiGlu".into(),
            Activation::Relu2 => "Relu2".into(),
            Activation::Clamped { alpha, beta, default_limit } => {
                let node = config.get("swiglu_limit");
                let limit = node.clone().optional(Node::number)?.map(|limit| limit as f32);
                let limit = limit.or(default_limit).filter(|&limit| limit > 0.0);
                // The largest FP32 stands for `Infinity`, which the language has no literal for.
                let limit = limit.ok_or_else(|| node.must_be("a positive number"))?.min(f32::MAX);
                format!("ClampedSwiGlu {{ alpha: {alpha:?}, beta: {beta:?}, limit: {limit:?} }}")
            }
        })
    }

    /// The value of the declaration's `routing`.
    pub fn routing(&self, config: &Config) -> Result<String> {
        let normalize = || config.get("norm_topk_prob").optional(Node::flag);
        let (name, groups) = match self.routing {
            Routing::Fixed(name) => return Ok(name.into()),
            Routing::Softmax if normalize()? == Some(true) => return Ok("RenormalizeNaive".into()),
            Routing::Softmax => return Ok("SoftmaxTopK".into()),
            Routing::Sigmoid { default_groups } => {
                require(config.get("scoring_func"), &["sigmoid"])?;
                let count =
                    config.get("n_group").optional(Node::count)?.unwrap_or(default_groups.0);
                let keep = config.get("topk_group").optional(Node::count)?;
                let keep = keep.unwrap_or(default_groups.1);
                ("DeepSeekV3", (count > 1 && keep != count).then_some((count, keep)))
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
        let normalize = normalize()?.unwrap_or(true);
        let groups = groups.map_or(String::new(), |(count, keep)| {
            format!(", groups: {{ count: {count}, keep: {keep}, best: 2 }}")
        });
        Ok(format!("{name} {{ scale: {scale:?}, normalize: {normalize}{groups} }}"))
    }
}

/// Refuses a setting that asks for something other than what the family's row computes.
fn require(setting: Node, supported: &[&str]) -> Result<()> {
    match setting.clone().optional(Node::text)? {
        Some(value) if !supported.contains(&value) => Err(Error::Unsupported(format!(
            "{setting}, but only {:?} is supported for this family",
            supported[0]
        ))),
        _ => Ok(()),
    }
}

pub(crate) fn unsuitable_sizes(error: Error) -> Error {
    Error::Checkpoint(format!("the sizes in config.json cannot be run: {error}"))
}
