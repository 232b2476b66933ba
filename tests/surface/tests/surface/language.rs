//! The words that each place in a declaration takes, as the parser lists them when it meets another.

use std::fs;

use nibble_moe::parse;

const LAYER: &str = "layer L { weights: NvFp4 as Bf16, epilogue: SwiGlu, routing: TopK }";
const MATRIX: &str = "weights: NvFp4 as Bf16";

fn places() -> Vec<(&'static str, String)> {
    let layer = |fields| format!("layer L {{ {MATRIX}, epilogue: SwiGlu, {fields} }}");
    let block = |fields: &str| format!("{LAYER} block B {{ experts: L, {fields} }}");
    let dense = |part, field| block(&format!("{part}: {{ {MATRIX}, {field} }}"));
    let format = |fields| format!("format F {{ element: Int4, {fields} }}");
    let routing = |fields| format!("routing R {{ score: Softmax, {fields} }}");
    let tile = |fields| format!("tiling T [Tile {{ {fields} }}]");
    vec![
        ("item", "@ A {}".into()),
        ("layer", layer("@: 0")),
        ("layer.weights", "linear L { weights: @ as Bf16 }".into()),
        ("layer.weights as", "linear L { weights: NvFp4 as @ }".into()),
        ("layer.scales", layer("scales: @")),
        ("layer.scales {}", layer("scales: Linear { @: 0 }")),
        ("layer.storage", layer("storage: @")),
        ("layer.storage {}", layer("storage: RowMajor { @: 0 }")),
        ("layer.gate_up", layer("gate_up: @")),
        ("layer.epilogue", format!("layer L {{ {MATRIX}, epilogue: @ }}")),
        ("layer.routing", layer("routing: @")),
        ("layer.result_norm", layer("result_norm: @")),
        ("Rms", layer("result_norm: Rms { epsilon: 1, @: 0 }")),
        ("Rms.weight", layer("result_norm: Rms { epsilon: 1, weight: @ }")),
        ("Rms.apply_weight", layer("result_norm: Rms { epsilon: 1, apply_weight: @ }")),
        ("Rms.scale", layer("result_norm: Rms { epsilon: 1, scale: @ }")),
        ("layer.down", layer("down: { @: 0 }")),
        ("layer.output", layer("output: @")),
        ("layer.activations", layer("activations: @")),
        ("layer.activations {}", layer("activations: NvFp4 { @: 0 }")),
        ("layer.activations.Fp8 {}", layer("activations: Fp8 { @: 0 }")),
        ("layer.activations.per", layer("activations: Fp8 { per: @ }")),
        ("layer.activations.input_scale", layer("activations: NvFp4 { input_scale: @ }")),
        ("layer.activations.mma", layer("activations: NvFp4 { mma: @ }")),
        ("layer.dispatch", layer("dispatch: @")),
        ("layer.pdl", layer("pdl: { @: 0 }")),
        ("layer.pdl.load_early", layer("pdl: { load_early: [@] }")),
        ("layer.pdl.trigger", layer("pdl: { trigger: @ }")),
        ("linear", format!("linear L {{ {MATRIX}, @: 0 }}")),
        ("block", block("@: 0")),
        ("block.router", block("router: { @: 0 }")),
        ("block.shared", dense("shared", "epilogue: SwiGlu, @: 0")),
        ("block.shared.gate", dense("shared", "epilogue: SwiGlu, gate: @")),
        ("block.latent", dense("latent", "@: 0")),
        ("block.latent.up", dense("latent", "up: { @: 0 }")),
        ("format", format("@: 0")),
        ("format.element", "format F { element: @ }".into()),
        ("format.scale", format("scale: @ per 32")),
        ("format.scale per", format("scale: F32 per @")),
        ("format.global", format("global: @")),
        ("function", "epilogue E(x) { @(x) }".into()),
        ("routing", routing("@: 0")),
        ("routing.groups", routing("groups: { count: 1, keep: 1, best: 1, @: 0 }")),
        ("routing.rank_by", routing("rank_by: @")),
        ("routing.normalize", routing("normalize: { @: 0 }")),
        ("SparseMixer", "routing R { score: SparseMixer { jitter: 0, @: 0 } }".into()),
        ("routing.apply_weights", routing("apply_weights: @")),
        ("family.names", "family F { names: { @: 0 } }".into()),
        ("family.sizes", "family F { sizes: { @: 0 } }".into()),
        ("family.shared", "family F { shared: { @: 0 } }".into()),
        ("family.biases", "family F { biases: { @: 0 } }".into()),
        ("Tile", tile("@: 0")),
        ("Tile.arch", tile("arch: @")),
        ("Tile.gemm", tile("gemm: @")),
        ("Tile.scheduler", tile("scheduler: @")),
    ]
}

fn built_in_families() -> Vec<String> {
    let mut names = Vec::new();
    for file in fs::read_dir("../../dsl/src/family/built_in").unwrap() {
        let text = fs::read_to_string(file.unwrap().path()).unwrap();
        let declared = text.lines().filter_map(|it| it.strip_prefix("family ")?.split(' ').next());
        names.extend(declared.map(String::from));
    }
    names.sort();
    names
}

#[test]
fn the_language() {
    let mut listing = String::new();
    for (place, text) in places() {
        let error = parse(&text.replace('@', "qqqqqqqq")).unwrap_err().to_string();
        let words = ["help: use ", "use one of: "].iter().find_map(|it| error.split_once(it));
        let words = words.unwrap_or_else(|| panic!("{error}")).1.lines().next().unwrap();
        assert!(!words.ends_with(" more"), "the parser cut its list short: {words}");
        listing += &format!("{place}: {}\n", words.replace(" or ", ", ").replace('`', ""));
    }
    listing += "\n";
    let prelude = include_str!("../../../../dsl/src/prelude.moe").lines();
    listing.extend(
        prelude.filter(|it| !it.is_empty() && !it.starts_with("//")).map(|it| format!("{it}\n")),
    );
    listing += &format!("\nfamilies: {}\n", built_in_families().join(", "));
    crate::compare("language.txt", &listing);
}
