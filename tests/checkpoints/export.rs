//! Random matrices, written as each exporter's description says, beside the values that they mean.

use std::collections::BTreeMap;

use libtest_mimic::Failed;
use nibble_moe::{Checkpoint, bf16, f16};
use safetensors::{Dtype, tensor::TensorView};
use tempfile::TempDir;

#[derive(Debug, Clone, Copy)]
pub enum Encoding {
    F32,
    /// A group of 0 is a whole row.
    Gptq {
        group: usize,
        act_order: bool,
        v2: bool,
    },
    Awq {
        group: usize,
    },
    Packed {
        group: usize,
        zero_points: bool,
        act_order: bool,
    },
    PackedFp8Rows,
    ModelOptNvFp4,
    ModelOptFp8,
    Fp8Block,
}

impl Encoding {
    pub fn config(self) -> String {
        let size = |group| if group == 0 { -1 } else { group as i64 };
        let packed = |format: &str, weights: String| {
            format!(
                r#"{{"quant_method": "compressed-tensors", "format": "{format}",
                "config_groups": {{"g": {{"targets": ["Linear"], "weights": {{{weights}}}}}}}}}"#
            )
        };
        match self {
            Self::F32 => "null".into(),
            Self::Gptq { group, act_order, v2 } => format!(
                r#"{{"quant_method": "gptq", "bits": 4, "group_size": {}, "sym": false,
                "desc_act": {act_order}, "checkpoint_format": "gptq{}"}}"#,
                size(group),
                if v2 { "_v2" } else { "" }
            ),
            Self::Awq { group } => {
                format!(r#"{{"quant_method": "awq", "bits": 4, "group_size": {group}}}"#)
            }
            Self::Packed { group, zero_points, act_order } => packed(
                "pack-quantized",
                format!(
                    r#""num_bits": 4, "group_size": {}, "symmetric": {}, "actorder": {}"#,
                    size(group),
                    !zero_points,
                    if act_order { r#""group""# } else { "null" }
                ),
            ),
            Self::PackedFp8Rows => packed("float-quantized", r#""num_bits": 8"#.into()),
            Self::ModelOptNvFp4 => r#"{"quant_algo": "NVFP4"}"#.into(),
            Self::ModelOptFp8 => r#"{"quant_method": "modelopt", "quant_algo": "FP8"}"#.into(),
            Self::Fp8Block => r#"{"quant_method": "fp8", "weight_block_size": [128, 128]}"#.into(),
        }
    }
}

pub struct Export {
    random: fastrand::Rng,
    tensors: BTreeMap<String, (Dtype, Vec<usize>, Vec<u8>)>,
}

/// `item(row, column)` for each, row by row.
pub fn table<T>([rows, columns]: [usize; 2], mut item: impl FnMut(usize, usize) -> T) -> Vec<T> {
    (0..rows * columns).map(|at| item(at / columns, at % columns)).collect()
}

fn word(nibble: impl Fn(usize) -> u8) -> u32 {
    (0..8).map(|i| u32::from(nibble(i)) << (4 * i)).sum()
}

/// Only for codes with an exponent.
fn e4m3(code: u8) -> f32 {
    let magnitude = 2f32.powi(i32::from(code >> 3 & 15) - 7) * (1.0 + f32::from(code & 7) / 8.0);
    if code >= 128 { -magnitude } else { magnitude }
}

impl Export {
    pub fn new() -> Self {
        Self { random: fastrand::Rng::with_seed(6), tensors: BTreeMap::new() }
    }

    pub fn add<T: bytemuck::Pod>(
        &mut self,
        name: &str,
        dtype: Dtype,
        shape: &[usize],
        items: &[T],
    ) {
        self.tensors.insert(name.into(), (dtype, shape.into(), bytemuck::cast_slice(items).into()));
    }

    /// Values that BF16 holds.
    pub fn values(&mut self, count: usize, limit: f32) -> Vec<f32> {
        (0..count).map(|_| bf16::from_f32((2.0 * self.random.f32() - 1.0) * limit).into()).collect()
    }

    pub fn add_bf16(&mut self, name: &str, shape: &[usize], values: &[f32]) {
        let values: Vec<_> = values.iter().map(|&value| bf16::from_f32(value)).collect();
        self.add(name, Dtype::BF16, shape, &values);
    }

    pub fn plain(&mut self, name: &str, shape: &[usize], limit: f32) -> Vec<f32> {
        let values = self.values(shape.iter().product(), limit);
        self.add_bf16(name, shape, &values);
        values
    }

    /// Writes a module, and gives its weights, which are about 1/√K.
    pub fn matrix(
        &mut self,
        module: &str,
        size @ [n, k]: [usize; 2],
        encoding: Encoding,
    ) -> Vec<f32> {
        let (name, unit) = (|suffix: &str| format!("{module}.{suffix}"), (k as f32).sqrt().recip());
        let (mut random, one) = (self.random.fork(), unit * (0.7 + self.random.f32() / 2.0));
        let fp8 = table(size, |_, _| random.u8(0x20..0x40) | random.u8(..2) << 7);
        let scaled_fp8 = |export: &mut Self, suffix, [height, width]: [usize; 2]| {
            let grid = [n.div_ceil(height), k.div_ceil(width)];
            let scales = table(grid, |_, _| unit * (0.5 + export.random.f32()));
            export.add(&name("weight"), Dtype::F8_E4M3, &size, &fp8);
            export.add(&name(suffix), Dtype::F32, &grid, &scales);
            table(size, |r, c| e4m3(fp8[r * k + c]) * scales[r / height * grid[1] + c / width])
        };
        match encoding {
            Encoding::F32 => {
                let values = self.values(n * k, 2.0 * unit);
                self.add(&name("weight"), Dtype::F32, &size, &values);
                values
            }
            Encoding::Fp8Block => scaled_fp8(self, "weight_scale_inv", [128, 128]),
            Encoding::PackedFp8Rows => scaled_fp8(self, "weight_scale", [1, k]),
            Encoding::ModelOptFp8 => {
                self.add(&name("weight"), Dtype::F8_E4M3, &size, &fp8);
                self.add(&name("weight_scale"), Dtype::F32, &[], &[one]);
                fp8.iter().map(|&code| e4m3(code) * one).collect()
            }
            Encoding::ModelOptNvFp4 => {
                let bytes = table([n, k / 2], |_, _| random.u8(..));
                let scales = table([n, k / 16], |_, _| random.u8(0x28..0x34));
                self.add(&name("weight"), Dtype::U8, &[n, k / 2], &bytes);
                self.add(&name("weight_scale"), Dtype::F8_E4M3, &[n, k / 16], &scales);
                self.add(&name("weight_scale_2"), Dtype::F32, &[1], &[one]);
                let weight = |at: usize| {
                    let code = usize::from(bytes[at / 2] >> (at % 2 * 4) & 15);
                    let magnitude = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0][code % 8];
                    magnitude * [1.0, -1.0][code / 8] * (e4m3(scales[at / 16]) * one)
                };
                (0..n * k).map(weight).collect()
            }
            Encoding::Gptq { group, act_order, .. } | Encoding::Packed { group, act_order, .. } => {
                self.int4(module, size, encoding, if group == 0 { k } else { group }, act_order)
            }
            Encoding::Awq { group } => self.int4(module, size, encoding, group, false),
        }
    }

    fn int4(
        &mut self,
        module: &str,
        size @ [n, k]: [usize; 2],
        encoding: Encoding,
        group: usize,
        act_order: bool,
    ) -> Vec<f32> {
        let (name, groups) = (|suffix: &str| format!("{module}.{suffix}"), k.div_ceil(group));
        let symmetric = matches!(encoding, Encoding::Packed { zero_points: false, .. });
        let random = &mut self.random;
        let codes = table(size, |_, _| random.u8(..16));
        // A zero point of 0 makes GPTQ's stored word borrow from its neighbour.
        let zeros = table([n, groups], |_, _| match random.u8(..20) {
            _ if symmetric => 8,
            0 => 0,
            _ => random.u8(6..10),
        });
        // Few bits, so that a weight that is dequantized as it is read is exact too.
        let unit = 2f32.powi(-4 - (k.ilog2() as i32) / 2);
        let scales = table([n, groups], |_, _| f16::from_f32(f32::from(random.u8(2..8)) * unit));
        let mut index: Vec<_> = (0..k).map(|column| (column / group) as i32).collect();
        if act_order {
            random.shuffle(&mut index);
        }
        let (q, z) =
            (|r: usize, c: usize| codes[r * k + c], |r: usize, g: usize| zeros[r * groups + g]);
        let mut words = |suffix, shape: [usize; 2], item: &dyn Fn(usize, usize) -> u32| {
            self.add(&name(suffix), Dtype::I32, &shape, &table(shape, item));
        };
        match encoding {
            Encoding::Gptq { v2, .. } => {
                let less = if v2 { 0 } else { 0x1111_1111 };
                words("qweight", [k / 8, n], &|w, r| word(|i| q(r, 8 * w + i)));
                words("qzeros", [groups, n / 8], &|g, w| {
                    word(|i| z(8 * w + i, g)).wrapping_sub(less)
                });
                self.add(&name("g_idx"), Dtype::I32, &[k], &index);
            }
            Encoding::Awq { .. } => {
                let row = |w: usize, i: usize| 8 * w + [0, 2, 4, 6, 1, 3, 5, 7][i];
                words("qweight", [k, n / 8], &|c, w| word(|i| q(row(w, i), c)));
                words("qzeros", [groups, n / 8], &|g, w| word(|i| z(row(w, i), g)));
            }
            _ => {
                words("weight_packed", [n, k / 8], &|r, w| word(|i| q(r, 8 * w + i)));
                if !symmetric {
                    words("weight_zero_point", [n / 8, groups], &|w, g| word(|i| z(8 * w + i, g)));
                }
                if act_order {
                    self.add(&name("weight_g_idx"), Dtype::I32, &[k], &index);
                }
                self.add(&name("weight_shape"), Dtype::I32, &[2], &[n as i32, k as i32]);
            }
        }
        if let Encoding::Packed { .. } = encoding {
            self.add(&name("weight_scale"), Dtype::F16, &[n, groups], &scales);
        } else {
            let transposed = table([groups, n], |g, r| scales[r * groups + g]);
            self.add(&name("scales"), Dtype::F16, &[groups, n], &transposed);
        }
        table(size, |r, c| {
            let g = index[c] as usize;
            (f32::from(q(r, c)) - f32::from(z(r, g))) * scales[r * groups + g].to_f32()
        })
    }

    /// The checkpoint, with the folder that must outlive it.
    pub fn finish(
        &self,
        settings: &str,
        encoding: Encoding,
    ) -> Result<(TempDir, Checkpoint), Failed> {
        let folder = TempDir::new()?;
        let views = self.tensors.iter().map(|(name, (dtype, shape, data))| {
            (name, TensorView::new(*dtype, shape.clone(), data).expect("the sizes agree"))
        });
        safetensors::serialize_to_file(views, None, &folder.path().join("model.safetensors"))?;
        let config = format!(r#"{{{settings}, "quantization_config": {}}}"#, encoding.config());
        std::fs::write(folder.path().join("config.json"), config)?;
        Checkpoint::open(folder.path()).map(|checkpoint| (folder, checkpoint)).map_err(Failed::from)
    }
}
