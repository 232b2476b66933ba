include!("../../../../src/moe.rs");

moe! {
    pub layer Comma {
        weights: MxFp4 as Bf16
        epilogue: SwiGlu,
    }
    pub layr Keyword { weights: MxFp4 as Bf16, epilogue: SwiGlu }
}

fn main() {
    let _ = (Comma::spec(), Keyword::spec());
}
