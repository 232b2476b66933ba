//! Hardware facts, as data.

use crate::spec::Arch;

/// What an architecture has.
#[derive(Debug)]
pub struct Facts {
    /// Major and minor, as the driver reports them.
    pub compute_capability: (u32, u32),
    /// Of the family's reference card, for emitting with no device at hand.
    pub sm_count: u32,
    /// The most dynamic shared memory that a block may ask for.
    pub shared_bytes_per_block: u32,
    /// Shared by an SM's blocks, each of which takes 1 KiB more than it asks for.
    pub shared_bytes_per_sm: u32,
    /// Of 32 bits.
    pub registers_per_sm: u32,
    /// `wgmma` and `setmaxnreg`.
    pub has_wgmma: bool,
    /// `griddepcontrol`, and the launch attribute that goes with it.
    pub has_pdl: bool,
    /// `cp.async.bulk`, and the `mbarrier` operations that count its bytes.
    pub has_bulk_copies: bool,
    /// Clusters of up to 8 blocks, and `st.async` between them.
    pub has_clusters: bool,
    /// `mma.sync` on E4M3, and conversions to that.
    pub has_fp8: bool,
    /// `mma.sync` with `block_scale`.
    pub has_block_scaled_mma: bool,
}

const KIB: u32 = 1024;

const A100: Facts = Facts {
    compute_capability: (8, 0),
    sm_count: 108,
    shared_bytes_per_block: 163 * KIB,
    shared_bytes_per_sm: 164 * KIB,
    registers_per_sm: 65536,
    has_wgmma: false,
    has_pdl: false,
    has_bulk_copies: false,
    has_clusters: false,
    has_fp8: false,
    has_block_scaled_mma: false,
};
const RTX_3090: Facts = Facts {
    compute_capability: (8, 6),
    sm_count: 82,
    shared_bytes_per_block: 99 * KIB,
    shared_bytes_per_sm: 100 * KIB,
    ..A100
};
const RTX_4090: Facts =
    Facts { compute_capability: (8, 9), sm_count: 128, has_fp8: true, ..RTX_3090 };
const H100: Facts = Facts {
    compute_capability: (9, 0),
    sm_count: 132,
    shared_bytes_per_block: 227 * KIB,
    shared_bytes_per_sm: 228 * KIB,
    has_wgmma: true,
    has_fp8: true,
    has_pdl: true,
    has_bulk_copies: true,
    has_clusters: true,
    ..A100
};
const B200: Facts = Facts { compute_capability: (10, 0), sm_count: 148, has_wgmma: false, ..H100 };
const B300: Facts = Facts { compute_capability: (10, 3), ..B200 };
const RTX_5090: Facts = Facts {
    compute_capability: (12, 0),
    sm_count: 170,
    has_pdl: true,
    has_bulk_copies: true,
    has_clusters: true,
    has_fp8: true,
    has_block_scaled_mma: true,
    ..RTX_3090
};
const GB10: Facts = Facts { compute_capability: (12, 1), sm_count: 48, ..RTX_5090 };

impl Facts {
    /// An architecture's row of the table.
    pub const fn of(arch: Arch) -> &'static Self {
        const TABLE: &[Facts; Arch::ALL.len()] =
            &[A100, RTX_3090, RTX_4090, H100, B200, B300, RTX_5090, GB10];
        &TABLE[arch as usize]
    }
}

/// The card that a plan is made for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Target {
    /// The architecture whose source and schedules it takes.
    pub arch: Arch,
    /// Its number of streaming multiprocessors.
    pub sm_count: u32,
    /// The most dynamic shared memory that a block may ask for.
    pub shared_bytes_per_block: u32,
    /// Shared by an SM's blocks, each of which takes 1 KiB more than it asks for.
    pub shared_bytes_per_sm: u32,
    /// Whether memory brings an SM at least [`Self::FAST_MEMORY`] bytes in each of its clocks.
    pub has_fast_memory: bool,
}

impl Target {
    /// About the most 4-bit weights that the usual narrow tile can cast. An H100 brings 12.8 bytes,
    /// and an H200 18.4.
    pub const FAST_MEMORY: u64 = 15;

    /// The architecture's reference card, taken to have no fast memory.
    pub const fn reference(arch: Arch) -> Self {
        let Facts { sm_count, shared_bytes_per_block, shared_bytes_per_sm, .. } = *Facts::of(arch);
        Self { arch, sm_count, shared_bytes_per_block, shared_bytes_per_sm, has_fast_memory: false }
    }

    /// What its architecture has.
    pub const fn facts(&self) -> &'static Facts {
        Facts::of(self.arch)
    }
}
