//! The shipped variants. Each folder holds `layer.moe` and `summary.snap`, which has its schedules and
//! its `layer.cuh`. `kernels/` has one whole kernel of each kind. `make snapshots` refreshes them.

use nibble_moe_codegen::{Shape, Spec};

/// A declaration, and the sizes that its snapshot is taken at.
#[derive(Debug, Clone, Copy)]
pub struct Variant {
    /// Its folder.
    pub folder: &'static str,
    declaration: &'static str,
    /// H, I, E and k.
    sizes: [usize; 4],
}

macro_rules! variant {
    ($folder:literal, $sizes:expr) => {
        Variant {
            folder: $folder,
            declaration: include_str!(concat!("../", $folder, "/layer.moe")),
            sizes: $sizes,
        }
    };
}

/// The benchmark's five models, then some that show more of the language.
pub const VARIANTS: &[Variant] = &[
    variant!("gpt_oss_120b", [2880, 2880, 128, 4]),
    variant!("qwen35_35b_a3b", [2048, 512, 256, 8]),
    variant!("nemotron_3_nano", [2688, 1856, 128, 6]),
    variant!("kimi_k2_tp8", [7168, 256, 384, 8]),
    variant!("deepseek_v4_flash", [4096, 2048, 256, 6]),
    variant!("swizzled_scales", [2688, 1856, 128, 6]),
    variant!("declared_tiles", [2880, 2880, 32, 4]),
    variant!("zero_points_f16", [2048, 768, 128, 8]),
    variant!("fp8_block", [7168, 256, 256, 8]),
    variant!("fp8_w8a8", [2048, 768, 128, 8]),
    variant!("gpt_oss_w4a8", [2880, 2880, 128, 4]),
    variant!("lm_head", [2048, 248_320, 1, 1]),
    variant!("glm_w4a4", [6144, 256, 256, 8]),
];

impl Variant {
    /// The layer that its file declares.
    pub fn spec(&self) -> Spec {
        let declared = nibble_moe_dsl::parse(self.declaration);
        declared.unwrap_or_else(|error| panic!("{}: {error}", self.folder)).layers()[0].clone()
    }

    /// The sizes of the model.
    pub fn shape(&self) -> Shape {
        let [hidden, intermediate, experts, top_k] = self.sizes;
        let shape = Shape::builder().hidden(hidden).intermediate(intermediate);
        shape
            .experts(experts)
            .top_k(top_k)
            .build()
            .expect("the table's sizes are within the limits")
    }
}
