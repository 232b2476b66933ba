include!("../../../../src/moe.rs");

moe! {
    epilogue Wrong(gate, up) {
        let g = if gate { 1.0 } else { sigmod(gate) };
        g * upp + (up > 0.0)
    }
    pub layer Uses { weights: MxFp4 as Bf16, epilogue: Wrong }
}

fn main() {}
