//! Compiled kernels on disk, shared between processes.
//!
//! Nothing here can fail a compilation: an entry that cannot be read is rebuilt, and one that
//! cannot be written is left out.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{self, Write},
    path::{Path, PathBuf},
    sync::{Mutex, Once},
    time::SystemTime,
};

use nibble_moe_codegen::Kernel;

use super::{
    CacheFolder, Compiled,
    compiler::{Key, digest},
    folder::{KEY_DIGITS, LOCK, VARIABLE},
    machine::Machine,
};
use crate::{Result, files::filled_draft, lock};

const CUBIN: &str = "kernel.cubin";
const PTX: &str = "kernel.ptx";
const LOG: &str = "kernel.log";
const CHECKSUM: &str = "checksum";
/// Measuring the cache takes long, so each time it is shrunk to leave this fraction of it free.
const HEADROOM: u64 = 16;

impl CacheFolder {
    /// What is stored of a kernel, or else what `compile` gives.
    pub(super) fn get(
        &self,
        kernel: &Kernel,
        machine: Machine,
        key: &Key,
        compile: impl FnOnce() -> Result<Compiled>,
    ) -> Result<Compiled> {
        let name = format!("{}-{}", kernel.name, &hex::encode(key)[..KEY_DIGITS]);
        let entry =
            Entry { cache: self, folder: self.path.join(machine.to_string()).join(name), key };
        // The checksum vouches for the other files.
        if let Err(exposed) = self.check(&entry.folder.join(CHECKSUM)) {
            static WARNING: Once = Once::new();
            WARNING.call_once(|| tracing::warn!("{exposed}"));
            return compile();
        }
        if let Some(compiled) = entry.read() {
            return Ok(compiled);
        }
        // The lock only saves work: where there are no locks, each process compiles for itself.
        let turn = entry.wait_for_turn();
        if let Some(compiled) = entry.read() {
            return Ok(compiled);
        }
        // The source goes first, so that it is there to read beside a compiler's error.
        let source = format!("{}.cu", kernel.name);
        let sources = kernel.headers().chain([(&*source, &*kernel.source)]);
        let sources: io::Result<u64> =
            sources.map(|(name, text)| entry.write(name, text.as_bytes())).sum();
        let compiled = compile()?;
        let written = sources.and_then(|bytes| Ok(bytes + entry.write_results(&compiled)?));
        drop(turn);
        if let Err(error) = written.and_then(|bytes| self.keep_within_limit(bytes)) {
            static WARNING: Once = Once::new();
            let folder = self.path.display();
            WARNING.call_once(|| {
                tracing::warn!(%folder, %error, "the cache cannot be written; set {VARIABLE} to move it");
            });
        }
        Ok(compiled)
    }

    fn keep_within_limit(&self, added_bytes: u64) -> io::Result<()> {
        /// The bytes that this process may add to a cache before it measures it again.
        static ALLOWANCES: Mutex<BTreeMap<PathBuf, u64>> = Mutex::new(BTreeMap::new());
        let mut allowances = lock(&ALLOWANCES);
        let allowance = allowances.entry(self.path.clone()).or_default();
        if let Some(left) = allowance.checked_sub(added_bytes) {
            *allowance = left;
            return Ok(());
        }
        *allowance = self.limit_bytes / HEADROOM;
        self.shrink_to(self.limit_bytes - *allowance).map(drop)
    }
}

/// One kernel's folder.
struct Entry<'a> {
    cache: &'a CacheFolder,
    folder: PathBuf,
    key: &'a Key,
}

impl Entry<'_> {
    fn read(&self) -> Option<Compiled> {
        let checksum = fs::read_to_string(self.folder.join(CHECKSUM)).ok()?;
        let compiled = Compiled {
            cubin: fs::read(self.folder.join(CUBIN)).ok()?,
            ptx: fs::read_to_string(self.folder.join(PTX)).ok()?,
            log: fs::read_to_string(self.folder.join(LOG)).ok()?,
        };
        // The folder's time says which entries go first. A read-only cache keeps its own.
        let _ = File::open(&self.folder).and_then(|folder| folder.set_modified(SystemTime::now()));
        (checksum == self.checksum(&compiled)).then_some(compiled)
    }

    /// Covers the key too, so that a whole entry in the wrong folder is refused.
    fn checksum(&self, compiled: &Compiled) -> String {
        let Compiled { cubin, ptx, log } = compiled;
        hex::encode(digest([self.key, &cubin[..], ptx.as_bytes(), log.as_bytes()]))
    }

    /// Waits for any other process that is building this entry. Closing the file ends our turn.
    fn wait_for_turn(&self) -> io::Result<File> {
        self.cache.create(&self.folder)?;
        let file = File::create(self.folder.join(LOCK))?;
        file.lock().map(|()| file)
    }

    fn write_results(&self, compiled: &Compiled) -> io::Result<u64> {
        let (Compiled { cubin, ptx, log }, checksum) = (compiled, self.checksum(compiled));
        let files = [
            (CUBIN, &cubin[..]),
            (PTX, ptx.as_bytes()),
            (LOG, log.as_bytes()),
            (CHECKSUM, checksum.as_bytes()),
        ];
        files.into_iter().map(|(name, contents)| self.write(name, contents)).sum()
    }

    /// Builds a file aside and renames it into place. Returns its size.
    fn write(&self, name: &str, contents: &[u8]) -> io::Result<u64> {
        let path = self.folder.join(name);
        let folder = path.parent().unwrap_or(Path::new("."));
        self.cache.create(folder)?;
        // As for an ordinary file, the umask decides who else may read it.
        filled_draft(folder, self.cache.mode(0o666), |file| file.write_all(contents))?
            .persist(&path)?;
        Ok(contents.len() as u64)
    }
}

#[cfg(test)]
mod tests {
    use std::{
        fs::Permissions,
        os::unix::fs::PermissionsExt,
        sync::atomic::{AtomicUsize, Ordering},
        thread,
        time::Duration,
    };

    use super::*;
    use crate::Error;

    const HOPPER: Machine = Machine::Real((9, 0));

    fn unit() -> Kernel {
        let kernel = Kernel::alone("scale".into(), "the source".into(), 1, 0);
        Kernel { layer_header: "a header".into(), ..kernel }
    }

    fn binary() -> Compiled {
        Compiled { cubin: vec![7; 100], ptx: "the PTX".into(), log: "the log".into() }
    }

    fn cache(root: &Path, limit_bytes: u64, is_trusted: bool) -> CacheFolder {
        CacheFolder { path: root.into(), limit_bytes, is_trusted }
    }

    fn roomy(root: &Path) -> CacheFolder {
        cache(root, u64::MAX, true)
    }

    /// Fetches an entry, and says whether it had to be compiled.
    fn compiles_in(cache: &CacheFolder, key: u8) -> bool {
        let mut compiled = false;
        let fetched = cache.get(&unit(), HOPPER, &[key; 32], || {
            compiled = true;
            Ok(binary())
        });
        assert_eq!(fetched, Ok(binary()));
        compiled
    }

    fn compiles(root: &Path, key: u8) -> bool {
        compiles_in(&roomy(root), key)
    }

    fn folder(root: &Path, key: u8) -> PathBuf {
        root.join("sm_90a").join(format!("scale-{}", hex::encode([key; 12])))
    }

    #[test]
    fn a_kernel_is_compiled_once_per_key_and_kept_beside_its_source_and_log() {
        let root = tempfile::tempdir().unwrap();
        assert_eq!([1, 1, 2, 1].map(|key| compiles(root.path(), key)), [true, false, true, false]);
        let text = |name| fs::read_to_string(folder(root.path(), 1).join(name)).unwrap();
        assert_eq!(["scale.cu", "layer.cuh", LOG].map(text), ["the source", "a header", "the log"]);
        let nested = Kernel { source: "#include \"ptx/memory.cuh\"".into(), ..unit() };
        roomy(root.path()).get(&nested, HOPPER, &[3; 32], || Ok(binary())).unwrap();
        assert!(folder(root.path(), 3).join("ptx/memory.cuh").is_file());
    }

    #[test]
    fn a_damaged_entry_is_rebuilt() {
        let root = tempfile::tempdir().unwrap();
        assert!(compiles(root.path(), 1));
        type Damage = fn(&Path, Vec<u8>) -> io::Result<()>;
        let damages: [Damage; 4] = [
            |path, _| fs::remove_file(path),
            |path, _| fs::write(path, ""),
            |path, bytes| fs::write(path, &bytes[..bytes.len() / 2]),
            |path, bytes| fs::write(path, [&[bytes[0] ^ 1], &bytes[1..]].concat()),
        ];
        for name in [CUBIN, PTX, LOG, CHECKSUM] {
            for damage in damages {
                let path = folder(root.path(), 1).join(name);
                damage(&path, fs::read(&path).unwrap()).unwrap();
                assert!(compiles(root.path(), 1), "a damaged {name} was used");
                assert!(!compiles(root.path(), 1), "a damaged {name} was not repaired");
            }
        }
    }

    #[test]
    fn an_entry_under_another_key_is_not_used() {
        let root = tempfile::tempdir().unwrap();
        assert!(compiles(root.path(), 1));
        fs::rename(folder(root.path(), 1), folder(root.path(), 2)).unwrap();
        assert!(compiles(root.path(), 2));
    }

    #[test]
    fn a_cache_that_cannot_be_written_is_not_fatal() {
        let not_a_folder = tempfile::NamedTempFile::new().unwrap();
        assert!(compiles(not_a_folder.path(), 1) && compiles(not_a_folder.path(), 1));
    }

    #[test]
    fn the_least_recently_used_entries_make_room() {
        let root = tempfile::tempdir().unwrap();
        let (limit, start) = (1000, SystemTime::now() - Duration::from_secs(60));
        let cache = cache(root.path(), limit, true);
        for key in 0..20 {
            assert!(compiles_in(&cache, key));
            let used = start + Duration::from_secs(key.into());
            File::open(folder(root.path(), key)).unwrap().set_modified(used).unwrap();
            assert!(!compiles_in(&cache, 0), "the entry in use went at {key}");
            let entries = cache.entries();
            assert!(entries.iter().map(|entry| entry.bytes).sum::<u64>() <= limit);
        }
        assert_eq!([19, 18, 1].map(|key| compiles_in(&cache, key)), [false, false, true]);
    }

    #[test]
    fn an_entry_that_is_being_written_is_not_removed() {
        let root = tempfile::tempdir().unwrap();
        let cache = roomy(root.path());
        let clear = || cache.shrink_to(0).unwrap().len();
        let compile = || Ok(binary()).inspect(|_| assert_eq!(clear(), 0));
        cache.get(&unit(), HOPPER, &[1; 32], compile).unwrap();
        assert_eq!(clear(), 1);
    }

    #[test]
    fn what_others_can_write_to_is_used_only_on_trust() {
        let parent = tempfile::tempdir().unwrap();
        let root = parent.path().join("cache");
        let (wary, entry) = (cache(&root, u64::MAX, false), folder(&root, 1));
        assert_eq!([1, 1].map(|key| compiles_in(&wary, key)), [true, false]);
        for path in [&root, &root.join("sm_90a"), &entry, &entry.join(CHECKSUM)] {
            for bit in [0o020, 0o002] {
                let before = fs::metadata(path).unwrap().permissions();
                fs::set_permissions(path, Permissions::from_mode(before.mode() | bit)).unwrap();
                assert!(compiles_in(&wary, 1) && !compiles(&root, 1), "{path:?}");
                fs::set_permissions(path, before).unwrap();
            }
        }
    }

    #[test]
    fn a_failed_compilation_is_not_remembered() {
        let root = tempfile::tempdir().unwrap();
        let error = Error::compiler("no".into());
        let cache = roomy(root.path());
        assert_eq!(cache.get(&unit(), HOPPER, &[1; 32], || Err(error.clone())), Err(error));
        assert!(compiles(root.path(), 1));
    }

    #[test]
    fn writers_of_one_entry_take_turns() {
        let root = tempfile::tempdir().unwrap();
        let count = AtomicUsize::new(0);
        let compile = || {
            count.fetch_add(1, Ordering::Relaxed);
            thread::sleep(Duration::from_millis(50));
            Ok(binary())
        };
        thread::scope(|scope| {
            for _ in 0..8 {
                let cache = roomy(root.path());
                scope.spawn(move || {
                    assert_eq!(cache.get(&unit(), HOPPER, &[1; 32], compile), Ok(binary()));
                });
            }
        });
        assert_eq!(count.into_inner(), 1);
    }
}
