//! Small kernels that use every PTX wrapper, to run once on a GPU and once on the twins.

use std::{collections::BTreeMap, fs, path::Path, process::Command};

use bytemuck::{Pod, Zeroable};
use nibble_moe_codegen::{Arch, DType, Facts, Kernel, Probes, TensorMap};

const THREADS: usize = 128;
const SHARED_BYTES: usize = 8192;
const INPUT_BYTES: usize = 8192;
/// Of one thread.
const MOST_RECORDS: usize = 2048;
const HOST_ADDRESS: u64 = 1 << 44;

/// How two records of one thing may differ.
const EXACT: u32 = 1;
const ANY_NAN: u32 = 2;
const APPROXIMATE: u32 = 3;
/// The PTX manual allows 2 for `ex2.approx`, and the host's own result is rounded.
const MOST_ULPS: u32 = 3;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Record {
    line: u32,
    comparison: u32,
    value: u32,
    operands: [u32; 3],
}

/// A file of `probes/`, as a kernel of one cluster whose parameter is the address of its memory.
pub struct Probe {
    /// What reports call it.
    pub name: &'static str,
    /// The file.
    pub text: &'static str,
    /// The oldest architecture with its instructions.
    pub arch: Arch,
    /// The type of the generated `wgmma` wrappers, if it uses them.
    wgmma: Option<DType>,
    cluster_blocks: u32,
}

macro_rules! probe {
    ($name:literal, $arch:ident) => {
        Probe {
            name: $name,
            text: include_str!(concat!("../probes/", $name, ".cuh")),
            arch: Arch::$arch,
            wgmma: None,
            cluster_blocks: 1,
        }
    };
}

/// From the least likely to hang a GPU.
pub const PROBES: &[Probe] = &[
    probe!("builtins", Sm80),
    probe!("arithmetic", Sm80),
    probe!("loads", Sm80),
    probe!("system", Sm80),
    probe!("mma", Sm80),
    probe!("fp8_mma", Sm89),
    probe!("block_scaled", Sm120),
    Probe { name: "wgmma_bf16", wgmma: Some(DType::Bf16), ..probe!("wgmma", Sm90a) },
    Probe { name: "wgmma_f16", wgmma: Some(DType::F16), ..probe!("wgmma", Sm90a) },
    Probe { name: "wgmma_fp8", wgmma: Some(DType::F8E4M3), ..probe!("wgmma", Sm90a) },
    probe!("fp8", Sm90a),
    probe!("copies", Sm80),
    probe!("bulk", Sm100),
    probe!("registers", Sm90a),
    probe!("tensor_map", Sm90a),
    Probe { cluster_blocks: 3, ..probe!("cluster", Sm100) },
];

/// The bytes of a probe's memory.
pub const MEMORY_BYTES: usize = 2 * INPUT_BYTES + THREADS * MOST_RECORDS * size_of::<Record>();

impl Probe {
    /// What it is given at an address: random input, and zeros for its scratch and its records. Any
    /// tensor maps end the input, and are of that and of each half of the scratch.
    pub fn memory(&self, address: u64, encode: impl Fn(&TensorMap) -> Vec<u8>) -> Vec<u8> {
        let mut memory = vec![0; MEMORY_BYTES];
        fastrand::Rng::with_seed(1).fill(&mut memory[..INPUT_BYTES]);
        let matrices = [(0, 0), (INPUT_BYTES, 0), (INPUT_BYTES * 3 / 2, 1)];
        let places = memory[INPUT_BYTES - matrices.len() * 128..].chunks_mut(128).zip(matrices);
        for (place, (start, is_f16)) in places.filter(|_| self.text.contains("TensorMap")) {
            let address = address + start as u64;
            let map =
                TensorMap { address, row_bytes: 176, rows: 19, columns: 80, box_rows: 13, is_f16 };
            let encoded = encode(&map);
            place[..encoded.len()].copy_from_slice(&encoded);
        }
        memory
    }

    /// Whether an architecture has its instructions.
    pub fn runs_on(&self, arch: Arch) -> bool {
        let (needs, has) = (Facts::of(self.arch), Facts::of(arch));
        (has.has_wgmma || !needs.has_wgmma)
            && (has.has_bulk_copies || !needs.has_bulk_copies)
            && (has.has_fp8 || !needs.has_fp8)
            && (has.has_clusters || !needs.has_clusters)
            && (has.has_block_scaled_mma || !needs.has_block_scaled_mma)
    }

    /// With the real wrappers.
    pub fn kernel(&self) -> Kernel {
        let constants = [
            ("THREADS", THREADS),
            ("CLUSTER_BLOCKS", self.cluster_blocks as usize),
            ("SHARED_BYTES", SHARED_BYTES),
            ("INPUT_BYTES", INPUT_BYTES),
            ("MOST_RECORDS", MOST_RECORDS),
            ("EXACT", EXACT as usize),
            ("ANY_NAN", ANY_NAN as usize),
            ("APPROXIMATE", APPROXIMATE as usize),
            ("IS_F16", usize::from(self.wgmma == Some(DType::F16))),
            ("IS_FP8", usize::from(self.wgmma == Some(DType::F8E4M3))),
        ];
        let constant = |(name, value)| format!("constexpr unsigned {name} = {value};\n");
        let cluster = match self.cluster_blocks {
            1 => "#define CLUSTER\n",
            _ => "#define CLUSTER __cluster_dims__(CLUSTER_BLOCKS, 1, 1)\n",
        };
        let mut source =
            constants.map(constant).concat() + cluster + include_str!("../probes/probe.cuh");
        if let Some(operands) = self.wgmma {
            source.extend([8, 40].map(|width| Probes::wgmma_wrapper(width, 2, operands)));
        }
        // Records carry their line, which a header that is pasted in would shift.
        source
            .extend((1..).zip(self.text.lines()).map(|(at, line)| format!("#line {at}\n{line}\n")));
        let kernel = Kernel::alone("run_probe".into(), source, THREADS as u32, SHARED_BYTES as u32);
        let needs_exact_arch = Facts::of(self.arch).has_block_scaled_mma;
        Kernel { needs_exact_arch, cluster_blocks: self.cluster_blocks, ..kernel }
    }

    /// A report on each line whose records differ between the memories of two runs.
    pub fn differences(&self, real: &[u8], twin: &[u8]) -> Vec<String> {
        let [real, twin] = [real, twin].map(records);
        if real[0].line == 0 {
            return vec![format!("{}: nothing was recorded", self.name)];
        }
        let mut lines = BTreeMap::<_, Vec<_>>::new();
        for (index, (real, twin)) in real.iter().zip(&twin).enumerate() {
            if !real.agrees_with(twin) {
                let place = (index / MOST_RECORDS, index % MOST_RECORDS);
                lines.entry(real.line.max(twin.line)).or_default().push((place, real, twin));
            }
        }
        let report = |(line, found): (u32, Vec<(_, &Record, &Record)>)| {
            let text = self.text.lines().nth(line as usize - 1).unwrap_or_default().trim();
            let examples = found.iter().take(4).map(|((thread, record), real, twin)| {
                format!(
                    "\n    thread {thread}, record {record}: {:#x} but the twin has {:#x}, from {:x?}",
                    real.value, twin.value, real.operands
                )
            });
            let examples: String = examples.collect();
            format!("{}:{line}: {} differ in `{text}`{examples}", self.name, found.len())
        };
        lines.into_iter().map(report).collect()
    }
}

/// The memory after a probe's host program has run, with its warps in a seeded order.
pub fn run_on_host(probe: &Probe, program: &Path, seed: u64) -> Result<Vec<u8>, String> {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("parameter"), HOST_ADDRESS.to_ne_bytes()).unwrap();
    let memory = probe.memory(HOST_ADDRESS, |map| bytemuck::bytes_of(map).into());
    fs::write(folder.path().join("memory"), memory).unwrap();
    let blocks = probe.cluster_blocks;
    let arguments =
        format!("{seed} {blocks} {THREADS} {SHARED_BYTES} 0 parameter memory {HOST_ADDRESS} w");
    let output = Command::new(program).current_dir(&folder).args(arguments.split(' ')).output();
    let output = output.unwrap();
    if !output.status.success() {
        return Err(format!("{}: {}", program.display(), String::from_utf8_lossy(&output.stderr)));
    }
    Ok(fs::read(folder.path().join("memory")).unwrap())
}

fn records(memory: &[u8]) -> Vec<Record> {
    bytemuck::pod_collect_to_vec(&memory[2 * INPUT_BYTES..])
}

impl Record {
    fn agrees_with(&self, other: &Self) -> bool {
        let [a, b] = [self.value, other.value].map(f32::from_bits);
        // A value that only one side flushes or overflows is never near.
        let has_digits = |value: f32| value.is_finite() && value != 0.0;
        let is_near =
            has_digits(a) && has_digits(b) && self.value.abs_diff(other.value) <= MOST_ULPS;
        (self.line, self.operands) == (other.line, other.operands)
            && (self.value == other.value
                || (self.comparison != EXACT && a.is_nan() && b.is_nan())
                || (self.comparison == APPROXIMATE && is_near))
    }
}
