//! A kernel as a host program, linked with the model of a GPU.

use std::{
    collections::BTreeMap,
    env, fs,
    hash::{DefaultHasher, Hash, Hasher},
    path::{Path, PathBuf},
    process::Command,
    sync::{Arc, LazyLock, Mutex, OnceLock},
};

use nibble_moe_codegen::Kernel;
use nibble_moe_kernel_checks::flattened;

macro_rules! twins {
    ($($name:literal),*) => { &[$(($name, include_str!(concat!("../../twins/", $name)))),*] };
}

const TWINS: &[(&str, &str)] = twins![
    "ptx_arithmetic.cuh",
    "ptx_block_scaled.cuh",
    "ptx_memory.cuh",
    "ptx_mma.cuh",
    "ptx_sync.cuh",
    "ptx_system.cuh"
];

/// Fortified builds refuse a `longjmp` to another stack.
const FLAGS: &[&str] =
    &["-std=c++20", "-fno-strict-aliasing", "-ffp-contract=off", "-U_FORTIFY_SOURCE", "-Imodel"];
/// Kernels compile for longer than they run. A GPU faults on a misaligned access, so they do too.
const KERNEL_FLAGS: &[&str] = &[
    "-Og",
    "-fsanitize=alignment,bounds",
    "-fsanitize-undefined-trap-on-error",
    "-include",
    "twins/builtins.h",
];

static MODEL: LazyLock<PathBuf> = LazyLock::new(|| {
    let object = built("model.o");
    run(compiler().args(["-O2", "-c", "model/main.cpp", "-o"]).arg(&object));
    object
});

/// The kernel's real source, over the twins of its PTX wrappers.
pub fn host_source(kernel: &Kernel) -> String {
    let entry = "void model::run_kernel(const void* parameter, u64 bytes)";
    let text = flattened(kernel, TWINS);
    format!("{text}{entry} {{ call_kernel({}, parameter, bytes); }}\n", kernel.name)
}

/// The program of a source. It is compiled once in each run of the tests.
pub fn program(source: &str) -> PathBuf {
    static PROGRAMS: Mutex<BTreeMap<u64, Arc<OnceLock<PathBuf>>>> = Mutex::new(BTreeMap::new());
    let mut hasher = DefaultHasher::new();
    source.hash(&mut hasher);
    let key = hasher.finish();
    let slot = PROGRAMS.lock().unwrap().entry(key).or_default().clone();
    let compile = || {
        let program = built(&format!("{key:016x}"));
        let file = program.with_extension("cpp");
        fs::write(&file, source).unwrap();
        run(compiler().args(KERNEL_FLAGS).args([&file, &*MODEL]).arg("-o").arg(&program));
        program
    };
    slot.get_or_init(compile).clone()
}

fn built(name: &str) -> PathBuf {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("on_cpu");
    fs::create_dir_all(&folder).unwrap();
    folder.join(name)
}

fn compiler() -> Command {
    let mut command = Command::new(env::var_os("CXX").unwrap_or("c++".into()));
    command.current_dir(env!("CARGO_MANIFEST_DIR")).args(FLAGS);
    command
}

/// Panics, so that a mistake that does not compile never counts as caught.
fn run(command: &mut Command) {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    assert!(output.status.success(), "{command:?}:\n{}", String::from_utf8_lossy(&output.stderr));
}
