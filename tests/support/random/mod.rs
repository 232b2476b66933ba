//! Seeded declarations that range over the language, each with a small, awkward shape that suits it.
//!
//! It names only the inner crates and `fastrand`, so that other packages' tests can include it.

mod expression;
mod matrix;
mod tiles;

use std::{env, fmt, ops::Range};

use fastrand::Rng;
use matrix::Matrix;
use nibble_moe_codegen::{
    Arch, Plan, Shape, Spec, Target,
    spec::{Definition, Precision},
};
use nibble_moe_dsl::parse;

/// The seeds that `NIBBLE_MOE_RANDOM_SEED` (the first) and `NIBBLE_MOE_RANDOM_COUNT` ask for.
pub fn seeds(usual_count: u64) -> Range<u64> {
    let setting = |name: &str| {
        let text = env::var(name).ok()?;
        Some(text.parse().unwrap_or_else(|_| panic!("{name} is `{text}`, and not a whole number")))
    };
    let first = setting("NIBBLE_MOE_RANDOM_SEED").unwrap_or(0);
    first..first + setting("NIBBLE_MOE_RANDOM_COUNT").unwrap_or(usual_count)
}

/// A layer, a linear or a block. It displays as all that is needed to run it again.
pub struct Case {
    pub seed: u64,
    pub text: String,
    pub spec: Spec,
    pub shape: Shape,
    /// Up to here there are few schedules, and so few kernels.
    pub max_tokens: usize,
}

impl Case {
    /// The architecture only decides which tiles fit.
    pub fn new(seed: u64, arch: Arch) -> Self {
        let rng = &mut Rng::with_seed(seed);
        let mut draft = Draft::default();
        let is_linear = one_in(rng, 5);
        let shape = if is_linear { draft.linear(rng) } else { draft.layer(rng) };
        let own = &mut Rng::with_seed(!seed);
        if !is_linear && one_in(own, 3) {
            let modes = ["MxFp8", "NvFp4", "NvFp4 { input_scale: PerExpert }"];
            draft.fields.push(format!("activations: {}", pick(own, &modes)));
        } else if one_in(own, 4) {
            draft.fields.push(format!(
                "activations: Fp8 {{ per: {} }}",
                pick(own, &["128", "Row", "Layer"])
            ));
        }
        if !is_linear && one_in(own, 4) {
            draft.fields.push(format!("result_norm: {}", norm(own, true)));
        }
        let head = format!("pub {} Random{seed}", if is_linear { "linear" } else { "layer" });
        let case = |tiling: &str, max_tokens| {
            let text = draft.text(&head, tiling);
            let spec =
                parse(&text).map_err(|error| format!("{text}\n{error}"))?.layers()[0].clone();
            Plan::new(&spec, &shape, Target::reference(arch), max_tokens, &[])
                .map_err(|error| format!("{text}\n{shape:?}: {error}"))?;
            Ok::<_, String>(Self { seed, text, spec, shape: shape.clone(), max_tokens })
        };
        // All else is valid by construction. Which tiles fit is the scheduler's to say, so they are
        // drawn until some do.
        let untiled = case("[]", 2).unwrap_or_else(|problem| panic!("seed {seed}: {problem}"));
        for _ in 0..8 {
            let Some(family) = tiles::Family::draw(rng) else { break };
            let fitting = (0..64).find_map(|_| {
                let (tiling, max_tokens) = family.tiling(rng, &shape, is_linear);
                case(&tiling, max_tokens).ok()
            });
            if let Some(case) = fitting {
                return case;
            }
        }
        untiled
    }

    /// The same layer as the experts of a random block, if it has a routing. It must be in BF16:
    /// some formats overflow F16 unless tokens are small, and a norm makes them large again.
    #[allow(dead_code, reason = "the twins run no blocks")]
    pub fn in_block(&self) -> Option<Self> {
        let Self { seed, max_tokens, .. } = *self;
        let definition = Definition::of(&self.spec);
        definition.routing().filter(|_| definition.precision == Precision::Bf16)?;
        let rng = &mut Rng::with_seed(seed.rotate_left(32));
        let mut fields = vec![format!("experts: Random{seed}")];
        let mut shape = self.shape.to_builder().local_experts(0..self.shape.experts());
        // Twelve more still divide into any of the groups.
        let weightless = ["identity_experts: 12", "identity_experts: 7, zero_experts: 5"];
        fields.extend(rng.bool().then(|| pick(rng, &weightless).into()));
        if one_in(rng, 3) {
            fields.push("latent: { weights: Bf16 }".into());
            shape = shape.hidden(size(rng, 16, 500)).latent(self.shape.hidden());
        }
        let mut norms = vec!["pre_experts_norm", "post_experts_norm", "output_norm"];
        let (has_shared, is_gated) = (rng.bool(), one_in(rng, 3));
        if has_shared {
            let (gate, scale) = (if is_gated { "Sigmoid" } else { "None" }, pick(rng, &[1.0, 0.3]));
            fields.push(format!(
                "shared: {{ weights: Fp8, epilogue: SwiGlu, gate: {gate}, scale: {scale} }}"
            ));
            shape = shape.shared(size(rng, 16, 200));
            norms.push("shared_norm");
        }
        norms.extend((!(has_shared && is_gated)).then_some("router_norm"));
        for field in norms {
            fields.extend(rng.bool().then(|| format!("{field}: {}", norm(rng, false))));
        }
        let text =
            format!("{}pub block Around {{\n    {},\n}}\n", self.text, fields.join(",\n    "));
        let spec =
            parse(&text).unwrap_or_else(|error| panic!("{text}\n{error}")).layers()[1].clone();
        Some(Self { seed, text, spec, shape: shape.build().unwrap(), max_tokens })
    }

    /// What runs it alone, in the tests that these arguments of `cargo test` choose.
    #[allow(dead_code, reason = "compiling alone needs none")]
    pub fn command(&self, tests: &str) -> String {
        let seed = self.seed;
        format!("// NIBBLE_MOE_RANDOM_SEED={seed} NIBBLE_MOE_RANDOM_COUNT=1 cargo test {tests}")
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { seed, text, shape, max_tokens, .. } = self;
        let [h, i, e, k] = [shape.hidden(), shape.intermediate(), shape.experts(), shape.top_k()];
        let local = shape.local_experts();
        writeln!(
            f,
            "// seed {seed}: --shape {h},{i},{e},{k}, experts {local:?}, {max_tokens} tokens"
        )?;
        f.write_str(text)
    }
}

/// A declaration without its tiles.
#[derive(Default)]
struct Draft {
    items: Vec<String>,
    fields: Vec<String>,
}

impl Draft {
    fn text(&self, head: &str, tiling: &str) -> String {
        let (items, fields) = (self.items.join("\n"), self.fields.join(",\n    "));
        format!("{items}\n{head} {{\n    {fields},\n    tiling: {tiling},\n}}\n")
    }

    fn linear(&mut self, rng: &mut Rng) -> Shape {
        let matrix = self.first_matrix_and_options(rng);
        let (input, output) = (size(rng, matrix.columns, 600), size(rng, lcm(8, matrix.rows), 600));
        // Rows that the storage lets be, end anywhere.
        let output = output - if matrix.rows == 1 && rng.bool() { rng.usize(1..8) } else { 0 };
        Shape::linear(input, output).unwrap()
    }

    fn layer(&mut self, rng: &mut Rng) -> Shape {
        let first = self.first_matrix_and_options(rng);
        let down = one_in(rng, 2).then(|| Matrix::draw(rng, "Second", &mut self.items));
        self.fields.extend(down.iter().map(|down| format!("down: {{ {} }}", down.fields(""))));
        let down = down.as_ref().unwrap_or(&first);
        if self.epilogue(rng) && !first.fixes_gate_and_up {
            let orders =
                ["Separate", "GateFirst", "UpFirst", "InterleavedGateFirst", "InterleavedUpFirst"];
            self.fields.push(format!("gate_up: {}", pick(rng, &orders)));
        }

        let (groups, group_size) = (rng.usize(1..=4), rng.usize(2..=9));
        let experts = groups * group_size;
        let top_k = rng.usize(1..=experts.min(5));
        if !one_in(rng, 4) {
            self.routing(rng, groups, group_size, top_k);
        }
        let first_local = rng.usize(..experts / 2);
        let local = if one_in(rng, 6) { first_local..experts - 1 } else { 0..experts };
        Shape::builder()
            .hidden(size(rng, lcm(first.columns, down.rows), 500))
            .intermediate(size(rng, lcm(down.columns, first.rows), 300))
            .experts(experts)
            .top_k(top_k)
            .local_experts(local)
            .build()
            .unwrap()
    }

    /// The fields that layers and linears share.
    fn first_matrix_and_options(&mut self, rng: &mut Rng) -> Matrix {
        let matrix = Matrix::draw(rng, "First", &mut self.items);
        self.fields.push(matrix.fields(pick(rng, &[" as Bf16", " as F16"])));
        self.fields.extend(one_in(rng, 3).then(|| "bias: true".into()));
        self.fields.extend(one_in(rng, 4).then(|| "output: F32".into()));
        if one_in(rng, 3) {
            let (early, trigger) =
                (pick(rng, &["weights", ""]), pick(rng, &["AfterWait", "AtEnd"]));
            self.fields.push(format!("pdl: {{ load_early: [{early}], trigger: {trigger} }}"));
        }
        matrix
    }

    /// Returns whether it is gated.
    fn epilogue(&mut self, rng: &mut Rng) -> bool {
        let gated = !one_in(rng, 3);
        let named = if !one_in(rng, 3) {
            self.items.push(expression::epilogue(rng, "Drawn", gated));
            pick(rng, &["Drawn", "Drawn { p: PerExpert }", "Drawn { p: 0.75, q: PerExpert }"])
        } else if gated {
            let clamped = ["SwiGluBias { limit: 2 }", "SwiGluStep { limit: PerExpert }"];
            pick(rng, &["SwiGlu", "GeGlu", "GeGluTanh", clamped[0], clamped[1]])
        } else {
            pick(rng, &["Relu2", "Relu", "Gelu", "Silu", "Identity"])
        };
        self.fields.push(format!("epilogue: {named}"));
        gated
    }

    fn routing(&mut self, rng: &mut Rng, count: usize, size: usize, top_k: usize) {
        let base = if rng.bool() {
            let score = expression::score(rng);
            let logits = pick(rng, &["None", "|l| gain * l", "|l| cap * tanh(l * gain / cap)"]);
            self.items.push(format!(
                "routing Drawn(gain = {}, cap = {}) {{ logits: {logits}, score: {score} }}",
                pick(rng, &["0.75", "PerExpert"]),
                pick(rng, &["4", "PerExpert"]),
            ));
            "Drawn"
        } else {
            pick(rng, &["SoftmaxTopK", "Renormalize", "TopK", "Llama4", "DeepSeekV3", "DeepSeekV4"])
        };
        let mut fields = vec![format!("scale: {}", pick(rng, &[1.0, 0.5, 2.827]))];
        fields.extend(rng.bool().then(|| format!("selection_bias: {}", rng.bool())));
        // Raw logits may add up to nearly nothing.
        let divisors = ["true", "false", "{ epsilon: 1e-3 }", "{ power: 2 }"];
        fields.extend(
            (base != "TopK" && rng.bool()).then(|| format!("normalize: {}", pick(rng, &divisors))),
        );
        fields.extend(one_in(rng, 8).then(|| "score: SparseMixer { jitter: 0.2 }".into()));
        fields
            .extend(one_in(rng, 3).then(|| format!("rank_by: {}", pick(rng, &["Logit", "Score"]))));
        fields.extend(one_in(rng, 3).then(|| "per_expert_scale: true".into()));
        fields.extend(one_in(rng, 5).then(|| "apply_weights: Input".into()));
        if count > 1 && rng.bool() {
            let (keep, best) =
                (rng.usize(top_k.div_ceil(size)..=count), rng.usize(1..=size.min(3)));
            fields.push(format!("groups: {{ count: {count}, keep: {keep}, best: {best} }}"));
        }
        self.fields.push(format!("routing: {base} {{ {} }}", fields.join(", ")));
    }
}

/// Only a norm of experts' results may have a weight for each.
fn norm(rng: &mut Rng, of_experts: bool) -> String {
    let mut fields = vec![format!("epsilon: {}", pick(rng, &["1e-6", "0.25"]))];
    fields.extend(
        one_in(rng, 3).then(|| format!("scale: {}", pick(rng, &["0.3", "InverseSqrtWidth"]))),
    );
    let weight = pick(rng, &["Multiplier", "OnePlus", "None"]);
    fields.push(format!("weight: {weight}"));
    if weight != "None" {
        fields.push(format!("apply_weight: {}", pick(rng, &["Output", "Input"])));
        fields.push(format!("per_expert: {}", of_experts && rng.bool()));
    }
    format!("Rms {{ {} }}", fields.join(", "))
}

/// A multiple of `granule`, which passes `most` only if the granule does.
fn size(rng: &mut Rng, granule: usize, most: usize) -> usize {
    granule * rng.usize(1..=(most / granule).max(1))
}

fn lcm(a: usize, b: usize) -> usize {
    (1..).map(|times| times * a).find(|multiple| multiple % b == 0).unwrap()
}

fn one_in(rng: &mut Rng, cases: u32) -> bool {
    rng.u32(..cases) == 0
}

fn pick<T: Copy>(rng: &mut Rng, options: &[T]) -> T {
    options[rng.u32(..options.len() as u32) as usize]
}
