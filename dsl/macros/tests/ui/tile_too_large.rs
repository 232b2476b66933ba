include!("../../../../src/moe.rs");

moe! {
    tiling TooLarge [
        Tile { arch: sm_90a, batch: ..=64, tile_tokens: 64, tile_k: 512, stages: 8 },
        Tile { arch: sm_90a, batch: 65.., tile_rows: 512, tile_tokens: 256 },
    ]
}

fn main() {}
