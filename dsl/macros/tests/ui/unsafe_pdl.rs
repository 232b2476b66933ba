include!("../../../../src/moe.rs");

moe! {
    pub layer Eager {
        weights: NvFp4 as Bf16,
        epilogue: SwiGlu,
        pdl: { load_early: [weights, input], trigger: BeforeWait },
    }
}

fn main() {}
