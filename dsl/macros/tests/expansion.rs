//! The macro gives the same `Spec`s as the same text in a string.

#![deny(warnings)]

// The facade's own macro, without the cost of building the runtime behind it.
#[macro_use]
#[path = "../../../src/moe.rs"]
mod facade;

pub use facade::__private;
use nibble_moe_dsl::{Spec, parse};

fn parsed(text: &str) -> Spec {
    parse(text).unwrap().layers()[0].clone()
}

#[test]
fn the_macro_and_a_string_agree() {
    macro_rules! both {
        ($($text:tt)*) => {
            moe! { $($text)* }
            assert_eq!(Mine::spec(), parsed(stringify!($($text)*)));
        };
    }
    both! {
        /// Every kind of item.
        pub layer Mine {
            weights: MyFp4 { global: Divisor } as Bf16,
            scales: Tiled,
            /// A field may have a doc comment too.
            gate_up: UpFirst,
            bias: true,
            epilogue: Capped { floor: PerExpert },
            routing: Mine { groups: { count: 8, keep: 4, best: 2 } },
            tiling: Decode,
            down: { weights: MxInt4, scales: Linear },
        }
        format MyFp4 { element: E2m1, scale: E4m3 per 0x10 }
        layout Tiled(row, col, cols) pad [8, 4] {
            row / 8 * 8 * cols + col / 4 * 32 + row % 8 * 4 + (col % 4 ^ 1)
        }
        epilogue Capped(gate, up; cap = 3e1, floor = -1.) {
            let big = gate >= cap || !(up != -Infinity);
            if big && up <= 1_000 { cap } else { max(gate, floor) * -up }
        }
        routing Mine { score: |logit| sqrt(softplus(logit)), scale: 1.5 }
        tiling Decode [Tile { batch: 1..=64, tile_tokens: 8 }, Tile { batch: 65.. }]
    }
}

mod shared {
    moe! {
        format Wide { element: Int4Offset8, scale: Bf16 per 128 }
        epilogue Square(up) { up * up }
        routing Square { score: |logit| logit * logit }
        epilogue SwiGlu(gate, up) { gate * up }
    }

    pub mod nested {
        moe! {
            format Wide { element: Int4Offset8, scale: Bf16 per 128 }
            pub(crate) layer Inner { weights: Wide as Bf16, epilogue: SwiGlu }
        }
    }
}

moe! {
    use crate::shared::Wide;
    use shared::{Square, SwiGlu};

    layer Squared { weights: Wide as Bf16, epilogue: Square, routing: Square }
    layer Shadowed { weights: Wide as Bf16, epilogue: SwiGlu }
}

#[test]
fn macros_share_items() {
    let expected = parse(
        "format Wide { element: Int4Offset8, scale: Bf16 per 128 }
         epilogue Square(up) { up * up }
         routing Square { score: |logit| logit * logit }
         epilogue Product(gate, up) { gate * up }
         layer Squared { weights: Wide as Bf16, epilogue: Square, routing: Square }
         layer Shadowed { weights: Wide as Bf16, epilogue: Product }
         layer Inner { weights: Wide as Bf16, epilogue: SwiGlu }",
    )
    .unwrap();
    for spec in [Squared::spec(), Shadowed::spec(), shared::nested::Inner::spec()] {
        assert_eq!(Some(&spec), expected.layer(spec.name()));
    }
}

#[test]
fn fragments_of_macro_rules_keep_their_meaning() {
    macro_rules! variant {
        ($(#[$doc:meta])* $visibility:vis $name:ident, $format:ty, $sum:expr, $scale:literal,
         $epilogue:expr, $batch:expr) => {
            moe! {
                epilogue Scaled(up; by) { by * $sum * up }
                $(#[$doc])*
                $visibility layer $name {
                    weights: $format as Bf16,
                    epilogue: $epilogue,
                    routing: TopK { scale: $scale },
                    tiling: [Tile { batch: $batch }],
                }
            }
        };
    }
    variant!(
        /// Generated.
        Made, MxFp4, 1.0 + 2.0, -0.5, Scaled { by: 4.0 }, 1..=8
    );
    let expected = "
        epilogue Scaled(up) { 4.0 * (1.0 + 2.0) * up }
        pub layer Made {
            weights: MxFp4 as Bf16, epilogue: Scaled, routing: TopK { scale: -0.5 },
            tiling: [Tile { batch: 1..=8 }],
        }";
    assert_eq!(Made::spec(), parsed(expected));
}
