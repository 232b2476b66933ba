//! The default tiles of each main loop. The thresholds are from an H100.

/// What the heuristic asks for, and gets if it fits.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct TileSize {
    pub rows: u32,
    pub tokens: u32,
    /// Columns per stage.
    pub k: u32,
    pub split_k: u32,
    pub warps: u32,
}

/// A tile size for 4-bit weights, and what it is good for.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Regime {
    pub size: TileSize,
    pub reason: &'static str,
}

const fn regime([rows, tokens, k]: [u32; 3], reason: &'static str) -> Regime {
    Regime { size: TileSize { rows, tokens, k, split_k: 1, warps: 8 }, reason }
}

const BY_MEMORY: &str = "bound by memory: small tiles even out the last wave";
const BY_BOTH: &str = "bound by memory and power: more rows halve the activations read per weight";
const BY_MATH: &str = "bound by the tensor cores: each weight that is cast serves many tokens";
const IN_ONE_TILE: &str = "one wide tile holds an expert, whose weights are then cast only once";

pub(crate) const NARROW: Regime = regime([128, 32, 256], BY_MEMORY);
pub(crate) const SHALLOW: Regime = regime([128, 32, 128], BY_MEMORY);
pub(crate) const SHORT_ROWS: Regime = regime(
    [256, 32, 128],
    "bound by memory, with rows so short that small tiles would mostly start and end",
);
pub(crate) const BY_CAST: Regime = regime(
    [256, 32, 256],
    "bound by the cast, as its bytes arrive so fast: a warp casts two strips at a time",
);
pub(crate) const BY_CAST_IN_FEW_WAVES: Regime = Regime {
    size: TileSize { warps: 16, ..BY_CAST.size },
    reason: "bound by the cast, in few waves: twice the warps hide more of each tile's start",
};
pub(crate) const MIDDLING: Regime = regime([256, 64, 128], BY_BOTH);
pub(crate) const MIDDLING_BY_CAST: Regime = regime(
    [384, 64, 128],
    "bound by the cast and the tensor cores: a third warpgroup overlaps them better",
);
pub(crate) const TALL: Regime = regime([256, 144, 64], BY_MATH);
pub(crate) const WIDE: Regime = regime([128, 224, 64], IN_ONE_TILE);
const TALL_ON_MMA_SYNC: Regime = regime([256, 64, 64], BY_MATH);

impl Regime {
    /// Their cast is twice as long, and takes more registers.
    pub fn for_borrowed_weights(self) -> Self {
        let size = match self {
            // A warp then has two slabs, and casts one while the other is multiplied.
            NARROW => TileSize { split_k: 2, ..self.size },
            // With 64 tokens it spills on sm_80.
            TALL_ON_MMA_SYNC => TileSize { tokens: 48, ..self.size },
            _ => self.size,
        };
        Self { size, ..self }
    }
}

/// A limit is below its size's width, since experts get more than the mean half the time.
pub(super) const ON_WGMMA: &[(u32, Regime)] =
    &[(18, NARROW), (56, MIDDLING), (132, TALL), (208, WIDE), (u32::MAX, TALL)];
/// In FP8 a cast has half the time, so it serves as many tokens as fill their tiles.
pub(super) const ON_FP8_WGMMA: &[(u32, Regime)] = &[
    (18, NARROW),
    (56, MIDDLING),
    (132, TALL),
    (208, WIDE),
    (280, TALL),
    (u32::MAX, Regime { reason: BY_MATH, ..WIDE }),
];
/// The products beside the sums leave registers for 96 tokens.
pub(super) const ON_PROMOTING_WGMMA: &[(u32, Regime)] = &[
    (18, regime([256, 32, 256], "bound by memory: 256 rows can quantize their own results")),
    (56, MIDDLING),
    (u32::MAX, regime([256, 96, 64], BY_MATH)),
];
pub(super) const ON_MMA_SYNC: &[(u32, Regime)] = &[(18, SHALLOW), (u32::MAX, TALL_ON_MMA_SYNC)];
/// Larger tiles spill: with 256 rows on Ada, and with 48 tokens on sm_100.
pub(super) const ON_PROMOTING_MMA_SYNC: &[(u32, Regime)] =
    &[(18, regime([128, 32, 64], BY_MEMORY)), (u32::MAX, regime([128, 40, 64], BY_MATH))];

/// A tile for a GEMM with no routing.
#[derive(Debug)]
pub(crate) struct DenseTile {
    pub rows: u32,
    pub warps: u32,
    pub split_k: u32,
    /// Columns per stage: for weights of up to 4 bits, and for wider ones.
    pub k: [u32; 2],
    /// Each width that it comes in.
    pub tokens: &'static [u32],
}

const fn dense([rows, warps, split_k]: [u32; 3], k: [u32; 2], tokens: &'static [u32]) -> DenseTile {
    DenseTile { rows, warps, split_k, k, tokens }
}

pub(super) const DENSE_ON_WGMMA: &[DenseTile] = &[
    dense([64, 8, 2], [256, 128], &[16, 32, 64]),
    dense([64, 4, 1], [128, 128], &[16, 32, 64, 128]),
    dense([128, 8, 1], [256, 128], &[16, 32]),
    dense([128, 8, 1], [128, 64], &[64, 96, 128]),
    dense([128, 8, 1], [64, 64], &[160, 192, 224, 256]),
    dense([192, 12, 1], [128, 64], &[64, 128]),
    dense([192, 12, 1], [64, 64], &[160]),
    dense([256, 8, 1], [64, 64], &[128]),
];
pub(super) const DENSE_ON_MMA_SYNC: &[DenseTile] = &[
    dense([64, 8, 2], [256, 128], &[16, 32]),
    dense([128, 8, 1], [128, 64], &[16, 32, 64]),
    dense([256, 8, 1], [64, 64], &[64]),
];
pub(super) const DENSE_ON_PROMOTING_WGMMA: &[DenseTile] = &[
    dense([64, 8, 2], [128; 2], &[16, 32, 64]),
    dense([64, 4, 1], [128; 2], &[16, 32, 64, 128]),
    dense([128, 8, 1], [128; 2], &[16, 32]),
    dense([128, 8, 1], [64; 2], &[64, 96, 128]),
    dense([256, 8, 1], [64; 2], &[96]),
];
pub(super) const DENSE_ON_PROMOTING_MMA_SYNC: &[DenseTile] =
    &[dense([64, 8, 2], [128; 2], &[16, 32]), dense([128, 8, 1], [64; 2], &[16, 32])];
