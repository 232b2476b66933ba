include!("../../../../src/moe.rs");

moe! {
    format Odd { element: Int4, scale: Bf16 per 24 }
    routing Greedy { score: Softmax, groups: { count: 4, keep: 8, best: 1 } }
}

fn main() {}
