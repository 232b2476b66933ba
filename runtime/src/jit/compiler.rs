//! Compiling one kernel for one architecture.

use std::{
    collections::BTreeMap,
    fmt,
    path::Path,
    sync::{
        Mutex,
        atomic::{AtomicUsize, Ordering},
    },
    time::Instant,
};

use nibble_moe_codegen::Arch;
use sha2::{Digest, Sha256};

use super::{nvrtc::Nvrtc, search};
use crate::{Error, Result, lock};

/// The release that brought a cache of NVRTC's own, which starts CUDA and swallows the log.
const FIRST_WITH_CACHE: (u32, u32) = (12, 9);

static COMPILED: AtomicUsize = AtomicUsize::new(0);

/// How many kernels this process has compiled, as opposed to found in a cache.
pub fn kernels_compiled() -> usize {
    COMPILED.load(Ordering::Relaxed)
}

/// NVRTC, found at run time. It needs no GPU and no driver.
#[derive(Clone, Copy)]
pub struct Compiler(&'static Nvrtc);

/// What NVRTC made of a kernel.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Compiled {
    /// Machine code, ready to load.
    pub cubin: Vec<u8>,
    /// The PTX that it was assembled from.
    pub ptx: String,
    /// Warnings, and the assembler's account of registers and spills.
    pub log: String,
}

/// The text that a kernel is compiled from.
pub(super) struct Unit<'a> {
    pub name: &'a str,
    pub source: &'a str,
    pub headers: Vec<(&'a str, &'a str)>,
}

/// A digest of everything that decides a cubin.
pub(super) type Key = [u8; 32];

impl Compiler {
    /// The first NVRTC in the documented search order. It stays loaded.
    pub fn find() -> Result<Self> {
        Self::for_driver(None)
    }

    /// The first whose cubins a driver of this major version can load.
    pub(super) fn for_driver(major: Option<u32>) -> Result<Self> {
        static FOUND: Mutex<BTreeMap<Option<u32>, Compiler>> = Mutex::new(BTreeMap::new());
        let mut found = lock(&FOUND);
        if let Some(&compiler) = found.get(&major) {
            return Ok(compiler);
        }
        let compiler = Self(Box::leak(Box::new(search::find(major)?)));
        tracing::debug!(%compiler, "found NVRTC");
        found.insert(major, compiler);
        Ok(compiler)
    }

    /// The library's file.
    pub fn path(&self) -> &Path {
        &self.0.path
    }

    /// Its major and minor version.
    pub fn version(&self) -> (u32, u32) {
        self.0.version
    }

    pub(super) fn compile_unit(&self, unit: &Unit<'_>, arch: Arch) -> Result<Compiled> {
        let (kernel, started) = (unit.name, Instant::now());
        let compiled = (self.0)
            .compile(&format!("{kernel}.cu"), unit.source, &unit.headers, &self.options(arch))
            .map_err(|log| {
                Error::Compiler(format!("{self} could not compile `{kernel}` for {arch}: {log}"))
            })?;
        COMPILED.fetch_add(1, Ordering::Relaxed);
        tracing::info!(kernel, %arch, elapsed = ?started.elapsed(), "compiled a kernel");
        for fault in compiled.performance_faults() {
            tracing::warn!(kernel, %arch, fault, "a kernel is slower than it should be");
        }
        Ok(compiled)
    }

    fn options(&self, arch: Arch) -> Vec<String> {
        let mut options = vec![format!("--gpu-architecture={arch}")];
        options.extend(["-std=c++20", "--ptxas-options=-v"].map(String::from));
        options.extend((self.version() >= FIRST_WITH_CACHE).then(|| "--no-cache".into()));
        options
    }

    pub(super) fn key(&self, unit: &Unit<'_>, arch: Arch) -> Key {
        let release = format!("{:?} {}", self.0.version, self.0.file_size);
        let options = self.options(arch).join(" ");
        let headers = unit.headers.iter().flat_map(|&(name, text)| [name, text]);
        let parts = [&release, &options, unit.name, unit.source].into_iter().chain(headers);
        digest(parts.map(str::as_bytes))
    }
}

/// Hashes each part with its length, so that no byte can pass for its neighbour's.
pub(super) fn digest<'a>(parts: impl IntoIterator<Item = &'a [u8]>) -> Key {
    let mut hasher = Sha256::new();
    for part in parts {
        hasher.update((part.len() as u64).to_le_bytes());
        hasher.update(part);
    }
    hasher.finalize().into()
}

impl fmt::Display for Compiler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (major, minor) = self.version();
        write!(f, "NVRTC {major}.{minor} ({})", self.path().display())
    }
}

impl fmt::Debug for Compiler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl Compiled {
    /// The log's lines that report spilled registers or serialised `wgmma` instructions.
    pub fn performance_faults(&self) -> impl Iterator<Item = &str> {
        self.log.lines().map(str::trim).filter(|line| {
            let spills = line.contains("bytes spill")
                && !line.contains(" 0 bytes spill stores, 0 bytes spill loads");
            spills || line.contains("(C75")
        })
    }
}
