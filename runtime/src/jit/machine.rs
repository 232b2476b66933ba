//! What NVRTC is asked to compile for, given the GPUs that it knows.

use nibble_moe_codegen::{Arch, Facts};

/// A compute capability: major and minor.
pub(super) type Capability = (u32, u32);

/// Jetson Orin, and Jetson Thor as CUDA 12 and 13 number it.
const TEGRA: [Capability; 3] = [(8, 7), (10, 1), (11, 0)];

/// Whether a GPU runs machine code for another. NVIDIA supports that on the later members of a
/// family, but not from, to or between Tegra GPUs, and not for code with `wgmma`.
pub(crate) fn runs_code_of(gpu: Capability, code: Capability) -> bool {
    let is_portable = !is_tegra(gpu) && !is_tegra(code) && Machine::Real(code).suffix().is_empty();
    gpu == code || (is_portable && code.0 == gpu.0 && code < gpu)
}

pub(crate) fn is_tegra(gpu: Capability) -> bool {
    TEGRA.contains(&gpu)
}

/// A value of `--gpu-architecture`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, derive_more::Display)]
pub(crate) enum Machine {
    /// Machine code.
    #[display("sm_{}{}{}", _0.0, _0.1, self.suffix())]
    Real(Capability),
    /// PTX, which the driver assembles as it loads it.
    #[display("compute_{}{}", _0.0, _0.1)]
    Virtual(Capability),
}

impl Machine {
    /// The best that a GPU can load. `None` if NVRTC knows nothing from Ampere on.
    pub(super) fn choose(gpu: Capability, known: &[Capability]) -> Option<Self> {
        if known.contains(&gpu) {
            return Some(Self::Real(gpu));
        }
        // PTX runs on any later GPU.
        let table = Arch::ALL.iter().map(|&arch| Facts::of(arch).compute_capability);
        let nearest = table.filter(|other| *other < gpu && known.contains(other)).max()?;
        Some(if runs_code_of(gpu, nearest) { Self::Real(nearest) } else { Self::Virtual(nearest) })
    }

    /// Hopper's `a` brings `wgmma`, and ties the code to that one compute capability.
    fn suffix(self) -> &'static str {
        if self == Self::Real(Facts::of(Arch::Sm90a).compute_capability) { "a" } else { "" }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NVRTC_12_4: &[Capability] = &[(7, 5), (8, 0), (8, 6), (8, 7), (8, 9), (9, 0)];

    #[test]
    fn the_gpu_itself_then_its_family_then_ptx() {
        let nvrtc_12_8 = &[NVRTC_12_4, &[(10, 0), (10, 1), (12, 0)]].concat()[..];
        for (gpu, known, expected) in [
            ((8, 7), NVRTC_12_4, "sm_87"),
            ((9, 0), NVRTC_12_4, "sm_90a"),
            ((12, 0), nvrtc_12_8, "sm_120"),
            ((12, 1), nvrtc_12_8, "sm_120"),
            ((10, 3), nvrtc_12_8, "sm_100"),
            ((11, 0), nvrtc_12_8, "compute_100"),
            ((10, 1), &[(9, 0), (10, 0)], "compute_100"),
            ((8, 7), &[(8, 0), (8, 6)], "compute_86"),
            ((13, 0), nvrtc_12_8, "compute_120"),
            ((12, 0), NVRTC_12_4, "compute_90"),
            ((9, 1), NVRTC_12_4, "compute_90"),
        ] {
            assert_eq!(Machine::choose(gpu, known).unwrap().to_string(), expected, "{gpu:?}");
        }
        assert_eq!(Machine::choose((8, 0), &[(7, 5), (10, 0)]), None);
    }
}
