//! `doctor` and `cache`, and which kernels a card gets. Cards are those of `mock_driver.cpp`.

use std::{
    fs::{self, Permissions},
    os::unix::fs::{PermissionsExt, symlink},
    process::Command,
};

use nibble_moe::Arch;

use crate::{Scratch, Test, tests};

pub const TESTS: &[Test] = tests![
    doctor_says_what_to_install,
    each_card_in_a_process_gets_its_own_code,
    an_unknown_card_gets_ptx_and_a_note,
    an_old_card_or_driver_is_named,
    a_stub_that_hides_the_driver_is_named,
    one_variable_turns_pdl_off,
    a_stand_in_is_compiled_for_the_card_or_refused,
    every_architecture_has_cubins,
    clearing_the_cache_removes_only_kernels,
    a_cache_that_others_can_write_to_is_reported,
];
pub const GPU_TESTS: &[Test] = tests![doctor_runs_a_layer];

const LAYER: &str = "pub layer Small { weights: MxFp4 as Bf16, epilogue: Relu2 }";
const SHAPE: &str = "--shape 128,64,4,2";
/// The mock runs no kernel, so a layer that gets this far was loaded and launched.
const LAUNCHED: &str = "its result is wrong";

/// Commands find it with `LD_LIBRARY_PATH=.`.
pub fn install_mock(scratch: &Scratch) {
    if !scratch.path("libcuda.so").exists() {
        scratch.write("driver.cpp", include_str!("../../../tests/support/mock_driver.cpp"));
        let mut compiler = Command::new("c++");
        compiler.args(["-shared", "-fPIC", "driver.cpp", "-o", "libcuda.so"]);
        assert!(compiler.current_dir(scratch.path("")).status().unwrap().success());
        symlink("libcuda.so", scratch.path("libcuda.so.1")).unwrap();
    }
}

/// All that a command prints, which fails, with the mock driver and a cache of its own.
pub fn mocked(scratch: &Scratch, line: &str) -> String {
    install_mock(scratch);
    let line = format!("LD_LIBRARY_PATH=. NIBBLE_MOE_CACHE=cache {line}");
    let (status, stdout, stderr) = scratch.command(&line);
    assert_eq!(status, Some(1), "{line}\n{stdout}{stderr}");
    stdout + &stderr
}

#[track_caller]
pub fn assert_says(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "`{part}` is not in:\n{text}");
    }
}

fn doctor_says_what_to_install(scratch: &Scratch) {
    let said = mocked(scratch, "MOCK_GPUS=89 MOCK_CUDA=12040 NIBBLE_MOE_NVRTC=absent doctor");
    assert_says(&said, &["runs CUDA 12.4", "Mock, sm_89, 40 SMs", "absent (NIBBLE_MOE_NVRTC"]);
    assert_says(&said, &["error: no usable NVRTC", "nvidia-cuda-nvrtc-cu12", "cache: cache"]);
}

fn each_card_in_a_process_gets_its_own_code(scratch: &Scratch) {
    let said = mocked(scratch, "MOCK_GPUS=86,89,120,121 doctor");
    assert_says(&said, &["sm_86, on mma.sync, without PDL, in 101376", "120 launches early"]);
    for (ordinal, card) in [86, 89, 120, 121].into_iter().enumerate() {
        assert_says(&said, &[&format!("mock {card} loads cubin {card}")]);
        assert_says(&said, &[&format!("on cuda:{ordinal} (Mock): {LAUNCHED}")]);
    }
    assert_eq!(scratch.list("cache"), ["sm_120", "sm_121", "sm_86", "sm_89"]);
}

fn an_unknown_card_gets_ptx_and_a_note(scratch: &Scratch) {
    // The second run loads it from the cache.
    for _ in 0..2 {
        let said = mocked(scratch, "MOCK_GPUS=250 MOCK_SHY=1 doctor");
        assert_says(&said, &["does not know sm_250", "portable kernels of sm_121", "in 101376"]);
        assert_says(&said, &["compiled for: compute_12", "mock 250 loads ptx 12", LAUNCHED]);
        assert_eq!(said.matches("the driver then assembles").count(), 1, "{said}");
    }
}

fn an_old_card_or_driver_is_named(scratch: &Scratch) {
    let said = mocked(scratch, "MOCK_GPUS=75 doctor");
    assert_says(&said, &["is sm_75, and kernels need sm_80", "runs on the CPU", "error: no GPU"]);
    assert_says(&said, &["NVRTC: compiles a kernel", "Looked in:\n"]);
    let said = mocked(scratch, "MOCK_GPUS=80 MOCK_CUDA=11080 doctor");
    assert_says(&said, &["runs CUDA 11.8; install NVIDIA's driver 525"]);
}

fn a_stub_that_hides_the_driver_is_named(scratch: &Scratch) {
    let said = mocked(scratch, "MOCK_GPUS=90 MOCK_STUB=1 doctor");
    assert_says(&said, &["stub of libcuda.so", "LD_LIBRARY_PATH"]);
}

fn one_variable_turns_pdl_off(scratch: &Scratch) {
    let doctor = |value| mocked(scratch, &format!("MOCK_GPUS=120 NIBBLE_MOE_PDL={value} doctor"));
    for (value, overlaps) in [("1", true), ("", true), ("0", false)] {
        let said = doctor(value);
        assert_says(&said, &[LAUNCHED]);
        assert_eq!(said.contains("launches early"), overlaps, "{said}");
    }
    assert_says(&doctor("off"), &["NIBBLE_MOE_PDL is \"off\", but must be 0 or 1"]);
}

fn a_stand_in_is_compiled_for_the_card_or_refused(scratch: &Scratch) {
    scratch.write("a.moe", LAYER);
    let verify = |card, arch| {
        mocked(scratch, &format!("MOCK_GPUS={card} verify a.moe {SHAPE} --like {arch}"))
    };
    let said = verify(90, "sm_89");
    assert_says(
        &said,
        &["cuda:0 (Mock) like sm_89", "mock 90 loads cubin 90", "launches in order"],
    );
    assert!(!said.contains("launches early"), "{said}");
    for kernel in scratch.list("cache/sm_90a") {
        let ptx = fs::read_to_string(scratch.path(&format!("cache/sm_90a/{kernel}/kernel.ptx")));
        assert!(!ptx.unwrap().contains("wgmma"), "{kernel}");
    }
    let said = verify(120, "sm_90");
    assert_says(&said, &["error: this GPU is sm_120, and cannot stand in for sm_90a", "wgmma"]);
}

fn every_architecture_has_cubins(scratch: &Scratch) {
    scratch.write("a.moe", LAYER);
    for arch in Arch::ALL {
        scratch.succeeds(&format!("emit a.moe {SHAPE} --arch {arch} --format cubin --out {arch}"));
        let mut files = scratch.list(&format!("{arch}/Small"));
        assert_eq!(files.remove(0), ".nibble-moe-source");
        let read = |file| fs::read(scratch.path(&format!("{arch}/Small/{file}"))).unwrap();
        assert!(files.len() > 1 && files.iter().all(|file| read(file).starts_with(b"\x7fELF")));
    }
}

fn clearing_the_cache_removes_only_kernels(scratch: &Scratch) {
    let key = "0123456789abcdef01234567";
    let kernels = [format!("cache/sm_90a/sum-{key}"), format!("cache/compute_120/sum-{key}")];
    let others =
        ["cache/sm_90a/notes".into(), format!("cache/photos/a-{key}"), format!("far/a-{key}")];
    for folder in kernels.iter().chain(&others) {
        fs::create_dir_all(scratch.path(folder)).unwrap();
        scratch.write(&format!("{folder}/file"), [0; 1024]);
    }
    symlink("../far", scratch.path("cache/sm_80")).unwrap();

    let said = scratch.succeeds("NIBBLE_MOE_CACHE=cache NIBBLE_MOE_CACHE_MIB=3 cache");
    assert_says(&said, &["2 kernels (2.00 KiB), of at most 3.00 MiB", "sm_90a: 1 kernel ("]);
    assert_says(&scratch.succeeds("NIBBLE_MOE_CACHE=cache cache clear"), &["removed 2 kernels"]);
    assert!(kernels.iter().all(|folder| !scratch.path(folder).exists()));
    assert!(others.iter().all(|folder| scratch.path(folder).join("file").exists()));
    assert_says(&scratch.succeeds("NIBBLE_MOE_CACHE=absent cache clear"), &["removed 0 kernels"]);
}

fn a_cache_that_others_can_write_to_is_reported(scratch: &Scratch) {
    fs::create_dir(scratch.path("open")).unwrap();
    fs::set_permissions(scratch.path("open"), Permissions::from_mode(0o777)).unwrap();
    let said = scratch.succeeds("NIBBLE_MOE_CACHE=open cache list");
    assert_says(&said, &["other users can write to open", "NIBBLE_MOE_TRUST_CACHE=1"]);
    let said = scratch.succeeds("NIBBLE_MOE_CACHE=open NIBBLE_MOE_TRUST_CACHE=1 cache list");
    assert!(!said.contains("other users"), "{said}");
}

fn doctor_runs_a_layer(scratch: &Scratch) {
    let said = scratch.succeeds("NIBBLE_MOE_CACHE=cache doctor");
    assert_says(&said, &["cuda:0: ", "target: sm_", "matches the CPU device", "\nready\n"]);
    assert!(!said.contains("holds 0 kernels"), "{said}");
}
