include!("../../../../src/moe.rs");

moe! {
    layer Unrouted { weights: NvFp4 as Bf16, epilogue: SwiGlu }
    pub block NoRouting { experts: Unrouted }
    pub block Mixed { experts: Unrouted { routing: TopK }, latent: { weights: F16 as F16 } }
}

fn main() {
    let _ = (NoRouting::spec(), Mixed::spec());
}
