//! A definition, back in the language. Fields that have their defaults are left out.

mod expr;
mod fields;
mod values;

use std::fmt;

use expr::{Named, Number};
pub use fields::Fields;
pub use values::Batch;

use crate::{
    ApplyWeights, Block, BlockFormat, Body, Definition, Epilogue, Experts, Function, GateUpOrder,
    Groups, IndexExpr, Layout, Matrix, Mlp, Normalize, Options, Pdl, RankBy, Routing, Score,
    Shared, Storage, expr::free_name,
};

/// A text that declares every item that it names, and parses back to an equal definition. What the
/// language cannot say is left out: [`Options::needs_ids`], and what a block tells its parts. A dense
/// part or a norm is no item, and displays as the value of its block's field.
impl fmt::Display for Definition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (mut items, name) = (Items::default(), self.name());
        let cast = format!(" as {}", self.precision);
        let own = match &self.body {
            Body::Routed { experts, .. } => {
                format!("pub layer {name} {}", items.layer(self, experts, &cast).on_lines())
            }
            Body::Linear(linear) => {
                let fields = items.matrix("", &linear.matrix, &cast).flag("bias", linear.bias);
                let fields = fields.optional("activations", linear.activations);
                format!("pub linear {name} {}", fields.and(options(self)).on_lines())
            }
            Body::Block(block) => {
                let layer = items.layer(self, &block.experts, &cast).on_lines();
                let experts = free_name("Experts", |experts| experts == name);
                let fields = Fields::default().with("experts", &experts).and(items.block(block));
                format!("layer {experts} {layer}\n\npub block {name} {}", fields.on_lines())
            }
            Body::Dense { mlp, scale } => {
                items.mlp("", mlp, &cast).unless("scale", Number(*scale), Number(1.0)).on_lines()
            }
            Body::Norm { norm, .. } => return norm.fmt(f),
        };
        for Item { keyword, name, rest } in items.0 {
            writeln!(f, "{keyword} {name}{rest}")?;
        }
        write!(f, "\n{own}")
    }
}

/// The fields that layers and linears end with.
fn options(definition: &Definition) -> Fields {
    let Options { ref tiling, pdl, batch_invariant, .. } = definition.options;
    let tiles = || fields::lines("[", tiling.iter().map(|tile| format!("{tile},")), "]");
    let pdl = Fields::default()
        .optional("load_early", (!pdl.load_weights_early).then_some("[]"))
        .unless("trigger", pdl.trigger, Pdl::default().trigger);
    Fields::default()
        .optional("output", definition.f32_output.then_some("F32"))
        .flag("batch_invariant", batch_invariant)
        .nested("pdl", &pdl)
        .optional("tiling", (!tiling.is_empty()).then(tiles))
}

fn rotation(size: Option<usize>) -> String {
    size.map_or("None".into(), |size| Fields::default().with("size", size).overriding("Hadamard"))
}

struct Item {
    keyword: &'static str,
    name: String,
    /// What follows the name.
    rest: String,
}

/// The items that fields have named so far. Each is named after the `part` that first needs it.
#[derive(Default)]
struct Items(Vec<Item>);

impl Items {
    /// Declares an item, unless an earlier one is the same, and gives the name to use.
    fn declare(&mut self, keyword: &'static str, name: String, rest: String) -> String {
        if let Some(same) = self.0.iter().find(|it| it.keyword == keyword && it.rest == rest) {
            return same.name.clone();
        }
        self.0.push(Item { keyword, name: name.clone(), rest });
        name
    }

    fn layer(&mut self, definition: &Definition, experts: &Experts, cast: &str) -> Fields {
        let plain = definition.options.declares_dispatch.then(|| definition.precision.word());
        self.mlp("", &experts.mlp, cast)
            .optional("routing", experts.routing.as_ref().map(|routing| self.routing(routing)))
            .optional("result_norm", experts.result_norm)
            .optional("dispatch", experts.dispatch.map(BlockFormat::word).or(plain))
            .and(options(definition))
    }

    fn block(&mut self, block: &Block) -> Fields {
        let shared = block.shared.as_ref().map(|Shared { mlp, scale, gated }| {
            let fields = self.mlp("Shared", mlp, "").optional("gate", gated.then_some("Sigmoid"));
            fields.unless("scale", Number(*scale), Number(1.0)).on_lines()
        });
        let latent = block.latent.as_ref().map(|[down, up]| {
            self.matrix("Latent", &down.matrix, "")
                .nested("up", &self.second_matrix("LatentUp", &up.matrix, &down.matrix))
                .flag("bias", down.bias)
        });
        let fields = Fields::default()
            .nested("router", &Fields::default().flag("bias", block.router_bias))
            .optional("shared", shared)
            .nested("latent", &latent.unwrap_or_default())
            .unless("identity_experts", block.identity_experts, 0)
            .unless("zero_experts", block.zero_experts, 0);
        block.norms.iter().fold(fields, |fields, (role, norm)| fields.with(role.prefix(), norm))
    }

    fn mlp(&mut self, part: &str, mlp: &Mlp, cast: &str) -> Fields {
        self.matrix(part, &mlp.gate_up, cast)
            .nested("down", &self.second_matrix(&format!("{part}Down"), &mlp.down, &mlp.gate_up))
            .unless("gate_up", mlp.order, GateUpOrder::Separate)
            .flag("bias", mlp.bias)
            .with("epilogue", self.epilogue(part, &mlp.epilogue))
            .optional("activations", mlp.activations)
    }

    fn matrix(&mut self, part: &str, matrix: &Matrix, cast: &str) -> Fields {
        let is_linear = matrix.scales == Layout::linear();
        Fields::default()
            .with("weights", self.format(part, matrix) + cast)
            .optional("scales", (!is_linear).then(|| self.layout(part, &matrix.scales)))
            .unless("storage", matrix.storage, Storage::default())
            .unless("rotation", rotation(matrix.rotation), rotation(None))
    }

    /// The fields in which it differs from the first.
    fn second_matrix(&mut self, part: &str, matrix: &Matrix, first: &Matrix) -> Fields {
        let has_own_layout = matrix.format.scale.is_some() && matrix.scales != first.scales;
        Fields::default()
            .optional("weights", (matrix.format != first.format).then(|| self.format(part, matrix)))
            .optional("scales", has_own_layout.then(|| self.layout(part, &matrix.scales)))
            .unless("storage", matrix.storage, first.storage)
            .unless("rotation", rotation(matrix.rotation), rotation(first.rotation))
    }

    fn format(&mut self, part: &str, matrix: &Matrix) -> String {
        self.declare(
            "format",
            format!("{part}Weights"),
            format!(" {{ {} }}", matrix.format.fields()),
        )
    }

    fn layout(&mut self, part: &str, Layout { pad, offset }: &Layout) -> String {
        let offset = offset.written(&|leaf| match leaf {
            IndexExpr::Constant(value) => value.to_string(),
            IndexExpr::Row => "row".into(),
            IndexExpr::Column => "col".into(),
            IndexExpr::Columns => "cols".into(),
            _ => "rows".into(),
        });
        let rest = format!("(row, col, cols, rows) pad {pad:?} {{ {offset} }}");
        self.declare("layout", format!("{part}Scales"), rest)
    }

    fn epilogue(&mut self, part: &str, epilogue: &Epilogue) -> String {
        let values = &["gate", "up"][usize::from(!epilogue.gated)..];
        let named = Named::new(&epilogue.function, values, &epilogue.per_expert);
        let mut inputs = named.inputs[..values.len()].join(", ");
        inputs.extend(parameters(&epilogue.per_expert).map(|list| format!("; {list}")));
        self.declare("epilogue", format!("{part}Epilogue"), format!("({inputs}) {}", named.block()))
    }

    fn routing(&mut self, routing: &Routing) -> String {
        let closure = |it: &Function| Named::new(it, &["logit"], &routing.per_expert).closure();
        let score = match &routing.score {
            Score::Softmax => "Softmax".into(),
            Score::Function(function) => closure(function),
            Score::SparseMixer { jitter } => {
                Fields::default().with("jitter", Number(*jitter)).overriding("SparseMixer")
            }
        };
        let groups = routing.groups.map(|Groups { count, keep, best }| {
            Fields::default().with("count", count).with("keep", keep).with("best", best)
        });
        let normalize = routing.normalize.map(|Normalize { is_euclidean, epsilon }| {
            Fields::default()
                .unless("epsilon", Number(epsilon), Number(Normalize::default().epsilon))
                .optional("power", is_euclidean.then_some(2))
        });
        let fields = Fields::default()
            .optional("logits", routing.logits.as_ref().map(closure))
            .with("score", score)
            .unless("rank_by", routing.rank_by, RankBy::Score)
            .flag("selection_bias", routing.selection_bias)
            .nested("groups", &groups.unwrap_or_default())
            .flag("normalize", routing.normalize == Some(Normalize::default()))
            .nested("normalize", &normalize.unwrap_or_default())
            .unless("scale", Number(routing.scale), Number(1.0))
            .flag("per_expert_scale", routing.per_expert_scale)
            .unless("apply_weights", routing.apply_weights, ApplyWeights::Output);
        let list = parameters(&routing.per_expert).map_or(String::new(), |it| format!("({it})"));
        self.declare("routing", "Routing".into(), format!("{list} {}", fields.on_lines()))
    }
}

/// The list of an item's parameters, if it has any.
fn parameters(per_expert: &[String]) -> Option<String> {
    let declared = Vec::from_iter(per_expert.iter().map(|name| format!("{name} = PerExpert")));
    (!declared.is_empty()).then(|| declared.join(", "))
}
