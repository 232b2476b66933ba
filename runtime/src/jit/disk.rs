//! Compiled kernels on disk, shared between processes.
//!
//! Nothing here can fail a compilation: an entry that cannot be read is rebuilt, and one that
//! cannot be written is left out.

use std::{
    env,
    fs::{self, File, Permissions},
    io::{self, Write},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use etcetera::BaseStrategy;

use super::{
    Compiled,
    compiler::{Key, Unit, digest},
    machine::Machine,
};
use crate::Result;

const VARIABLE: &str = "NIBBLE_MOE_CACHE";
const CUBIN: &str = "kernel.cubin";
const PTX: &str = "kernel.ptx";
const LOG: &str = "kernel.log";
const CHECKSUM: &str = "checksum";
const LOCK: &str = "lock";

/// The cache's folder, if there is anywhere to put it.
pub(super) struct DiskCache(Option<PathBuf>);

impl DiskCache {
    pub fn from_environment() -> Self {
        let chosen = env::var_os(VARIABLE).filter(|value| !value.is_empty()).map(PathBuf::from);
        let default =
            || Some(etcetera::choose_base_strategy().ok()?.cache_dir().join("nibble-moe"));
        Self(chosen.or_else(default))
    }

    /// What is stored of a kernel, or else what `compile` gives.
    pub fn get(
        &self,
        unit: &Unit<'_>,
        machine: Machine,
        key: &Key,
        compile: impl FnOnce() -> Result<Compiled>,
    ) -> Result<Compiled> {
        let Some(root) = &self.0 else { return compile() };
        let name = format!("{}-{}", unit.name, hex::encode(&key[..12]));
        let entry = Entry { folder: root.join(machine.to_string()).join(name), key };
        if let Some(compiled) = entry.read() {
            return Ok(compiled);
        }
        // The lock only saves work: where there are no locks, each process compiles for itself.
        let _turn = entry.wait_for_turn();
        if let Some(compiled) = entry.read() {
            return Ok(compiled);
        }
        // The source goes first, so that it is there to read beside a compiler's error.
        let sources = entry.write_sources(unit);
        let compiled = compile()?;
        if let Err(error) = sources.and_then(|()| entry.write_results(&compiled)) {
            let folder = entry.folder.display();
            tracing::warn!(%folder, %error, "a kernel was not cached; set {VARIABLE} to move the cache");
        }
        Ok(compiled)
    }
}

/// One kernel's folder.
struct Entry<'a> {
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
        (checksum == self.checksum(&compiled)).then_some(compiled)
    }

    /// Covers the key too, so that a whole entry in the wrong folder is refused.
    fn checksum(&self, compiled: &Compiled) -> String {
        let Compiled { cubin, ptx, log } = compiled;
        hex::encode(digest([self.key, &cubin[..], ptx.as_bytes(), log.as_bytes()]))
    }

    /// Waits for any other process that is building this entry. Closing the file ends our turn.
    fn wait_for_turn(&self) -> io::Result<File> {
        fs::create_dir_all(&self.folder)?;
        let file = File::create(self.folder.join(LOCK))?;
        file.lock().map(|()| file)
    }

    fn write_sources(&self, unit: &Unit<'_>) -> io::Result<()> {
        self.write(&format!("{}.cu", unit.name), unit.source.as_bytes())?;
        unit.headers.iter().try_for_each(|(name, text)| self.write(name, text.as_bytes()))
    }

    fn write_results(&self, compiled: &Compiled) -> io::Result<()> {
        self.write(CUBIN, &compiled.cubin)?;
        self.write(PTX, compiled.ptx.as_bytes())?;
        self.write(LOG, compiled.log.as_bytes())?;
        self.write(CHECKSUM, self.checksum(compiled).as_bytes())
    }

    /// Builds a file aside and renames it into place.
    fn write(&self, name: &str, contents: &[u8]) -> io::Result<()> {
        let path = self.folder.join(name);
        let folder = path.parent().unwrap_or(Path::new("."));
        fs::create_dir_all(folder)?;
        // As for an ordinary file, the umask decides who else may read it.
        let permissions = Permissions::from_mode(0o666);
        let mut file = tempfile::Builder::new().permissions(permissions).tempfile_in(folder)?;
        file.write_all(contents)?;
        file.persist(&path)?;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::{
        sync::atomic::{AtomicUsize, Ordering},
        thread,
        time::Duration,
    };

    use super::*;
    use crate::Error;

    const HOPPER: Machine = Machine::Real((9, 0));

    fn unit() -> Unit<'static> {
        Unit { name: "scale", source: "the source", headers: vec![("ptx/copy.cuh", "a header")] }
    }

    fn binary() -> Compiled {
        Compiled { cubin: vec![7; 100], ptx: "the PTX".into(), log: "the log".into() }
    }

    /// Fetches an entry, and says whether it had to be compiled.
    fn compiles(root: &Path, key: u8) -> bool {
        let mut compiled = false;
        let fetched = DiskCache(Some(root.into())).get(&unit(), HOPPER, &[key; 32], || {
            compiled = true;
            Ok(binary())
        });
        assert_eq!(fetched, Ok(binary()));
        compiled
    }

    fn folder(root: &Path, key: u8) -> PathBuf {
        root.join("sm_90a").join(format!("scale-{}", hex::encode([key; 12])))
    }

    #[test]
    fn a_kernel_is_compiled_once_per_key_and_kept_beside_its_source_and_log() {
        let root = tempfile::tempdir().unwrap();
        assert_eq!([1, 1, 2, 1].map(|key| compiles(root.path(), key)), [true, false, true, false]);
        let text = |name| fs::read_to_string(folder(root.path(), 1).join(name)).unwrap();
        assert_eq!(
            ["scale.cu", "ptx/copy.cuh", LOG].map(text),
            ["the source", "a header", "the log"]
        );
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
    fn a_failed_compilation_is_not_remembered() {
        let root = tempfile::tempdir().unwrap();
        let error = Error::Compiler("no".into());
        let cache = DiskCache(Some(root.path().into()));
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
                let cache = DiskCache(Some(root.path().into()));
                scope.spawn(move || {
                    assert_eq!(cache.get(&unit(), HOPPER, &[1; 32], compile), Ok(binary()));
                });
            }
        });
        assert_eq!(count.into_inner(), 1);
    }
}
