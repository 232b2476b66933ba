//! A kernel as a host program, linked with the model of a GPU.

use std::{
    env, fs,
    path::{self, Path, PathBuf},
    process::Command,
};

use nibble_moe_codegen::Kernel;

use crate::flattened;

macro_rules! twins {
    ($($name:literal),*) => { &[$(($name, include_str!(concat!("../twins/", $name)))),*] };
}

/// Each stands in for the header of its name.
pub const TWINS: &[(&str, &str)] = twins![
    "ptx/arithmetic.cuh",
    "ptx/block_scaled.cuh",
    "ptx/cluster.cuh",
    "ptx/fp8_mma.cuh",
    "ptx/memory.cuh",
    "ptx/mma.cuh",
    "ptx/sync.cuh",
    "ptx/system.cuh",
    "ptx/tensor_map.cuh"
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

/// The kernel's real source, over the twins of its PTX wrappers.
pub fn host_source(kernel: &Kernel) -> String {
    let entry = "void model::run_kernel(const void* parameter, u64 bytes)";
    let text = flattened(kernel, TWINS);
    let cluster = format!("const u32 model::cluster_blocks = {};", kernel.cluster_blocks);
    format!("{text}{cluster}\n{entry} {{ call_kernel({}, parameter, bytes); }}\n", kernel.name)
}

/// The host's C++ compiler, with the model built. It panics where a source does not compile, so
/// that such a mistake never counts as caught.
pub struct HostCompiler {
    package: PathBuf,
    output: PathBuf,
}

impl HostCompiler {
    /// From the folder that holds `model` and `twins`, and the one to build in.
    pub fn new(package: &Path, output: &Path) -> Self {
        fs::create_dir_all(output).unwrap();
        let compiler = Self { package: package.into(), output: path::absolute(output).unwrap() };
        run(compiler.command().args(["-O2", "-c", "model/main.cpp", "-o"]).arg(compiler.model()));
        compiler
    }

    /// Builds a program that takes the arguments that `model/main.cpp` describes.
    pub fn program(&self, name: &str, source: &str) -> PathBuf {
        let program = self.output.join(name);
        let file = program.with_extension("cpp");
        fs::write(&file, source).unwrap();
        run(self.command().args(KERNEL_FLAGS).args([file, self.model()]).arg("-o").arg(&program));
        program
    }

    /// Checks that a source is well-formed, without building it.
    pub fn check(&self, name: &str, source: &str) {
        let file = self.output.join(name).with_extension("cpp");
        fs::write(&file, source).unwrap();
        run(self.command().args(KERNEL_FLAGS).arg("-fsyntax-only").arg(file));
    }

    fn model(&self) -> PathBuf {
        self.output.join("model.o")
    }

    fn command(&self) -> Command {
        let mut command = Command::new(env::var_os("CXX").unwrap_or("c++".into()));
        command.current_dir(&self.package).args(FLAGS);
        command
    }
}

fn run(command: &mut Command) {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    assert!(output.status.success(), "{command:?}:\n{}", String::from_utf8_lossy(&output.stderr));
}
