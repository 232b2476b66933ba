include!("../../../../src/moe.rs");

moe! {
    tiling Overlap [
        Tile { batch: 1..=64, tile_tokens: 8 },
        Tile { batch: 64.., gemm: Down },
    ]
}

fn main() {}
