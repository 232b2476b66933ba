include!("../../../../src/moe.rs");

moe! {
    tiling Odd [Tile { tile_rows: 100, stages: 4 }]
    linear OneMatrix { weights: NvFp4 as Bf16, tiling: [Tile { gemm: Down }] }
}

fn main() {}
