include!("../../../../src/moe.rs");

mod shared {
    moe! { format Broken { element: Int9, scale: Bf16 per 32 } }
}

moe! {
    use crate::shared::Broken;
    pub layer Uses { weights: Broken as Bf16, epilogue: SwiGlu }
}

moe! { use "common.moe"; }

moe! { use crate::shared::Absent; }

fn main() {
    Uses::spec();
}
