include!("../../../../src/moe.rs");

moe! {
    epilogue Three(gate, up, cap) { gate * up }
    epilogue Clamped(up) { clamp(up, 7.0) }
    routing Pair { score: |logit, bias| logit + bias }
    pub layer NoGate { weights: MxFp4 as Bf16, gate_up: GateFirst, epilogue: Relu2 }
}

fn main() {}
