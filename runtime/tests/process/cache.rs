//! What may happen to the disk cache. Each child builds and runs a layer.

use std::{
    env,
    fs::{self, File},
    os::unix::fs::MetadataExt,
    path::PathBuf,
    process::{Command, Stdio},
    thread,
    time::{Duration, SystemTime},
};

use crate::{Machine, child::RUN, succeeds, tests};

type Test = (&'static str, fn(&Machine));

pub const TESTS: &[Test] = tests![
    eight_processes_fill_one_empty_cache_and_compile_each_kernel_once,
    a_process_that_is_killed_while_writing_holds_nobody_up,
    empty_cut_and_altered_entries_are_rebuilt,
    a_full_disk_only_costs_time,
    a_layer_runs_with_nowhere_to_put_a_cache,
    a_user_with_no_home_has_a_cache_only_where_a_variable_names_one,
    a_restart_compiles_nothing_whatever_the_timestamps,
    processes_share_a_cache_that_has_no_locks,
    an_entry_that_is_being_written_is_not_evicted_on_nfs,
];

/// As for an arbitrary user id in a container.
const UNKNOWN_USER: &str = r#"
    extern "C" int getpwuid_r(unsigned, void*, char*, unsigned long, void** found) {
      return *found = nullptr, 0;
    }"#;
/// It marks each file that it refuses to lock.
const NO_LOCKS: &str = r#"
    #include <errno.h>
    #include <sys/stat.h>
    extern "C" int flock(int file, int) { return fchmod(file, 0700), errno = ENOLCK, -1; }"#;
/// On NFS, an exclusive lock needs a file that is open for writing.
const NFS_LOCKS: &str = r#"
    #include <errno.h>
    #include <fcntl.h>
    #include <sys/syscall.h>
    #include <unistd.h>
    extern "C" int flock(int file, int operation) {
      if (operation & LOCK_EX && (fcntl(file, F_GETFL) & O_ACCMODE) == O_RDONLY) return errno = EBADF, -1;
      return syscall(SYS_flock, file, operation);
    }"#;

/// How many kernels the process compiled.
fn compiled_by(command: &mut Command) -> usize {
    succeeds(command).trim().parse().unwrap()
}

/// A folder for each kernel.
fn entries(machine: &Machine) -> Vec<PathBuf> {
    let list =
        |folder: PathBuf| fs::read_dir(folder).into_iter().flatten().map(|it| it.unwrap().path());
    list(machine.path().join("cache")).flat_map(list).collect()
}

fn eight_processes_fill_one_empty_cache_and_compile_each_kernel_once(machine: &Machine) {
    let compiled: usize = thread::scope(|scope| {
        let runs = [(); 8].map(|()| scope.spawn(|| compiled_by(&mut machine.child(RUN))));
        runs.into_iter().map(|run| run.join().unwrap()).sum()
    });
    assert!(compiled > 0);
    assert_eq!(compiled, entries(machine).len());
    assert_eq!(compiled_by(&mut machine.child(RUN)), 0);
}

fn a_process_that_is_killed_while_writing_holds_nobody_up(machine: &Machine) {
    let is_half_written =
        |entry: &PathBuf| entry.join("layer.cuh").exists() && !entry.join("checksum").exists();
    let mut doomed =
        machine.child(RUN).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    while !entries(machine).iter().any(is_half_written) {
        assert!(doomed.try_wait().unwrap().is_none(), "it ended before it could be killed");
        thread::sleep(Duration::from_millis(1));
    }
    doomed.kill().and_then(|()| doomed.wait()).unwrap();
    assert!(compiled_by(&mut machine.child(RUN)) > 0);
    assert_eq!(compiled_by(&mut machine.child(RUN)), 0);
}

fn empty_cut_and_altered_entries_are_rebuilt(machine: &Machine) {
    compiled_by(&mut machine.child(RUN));
    let damages: [fn(&mut Vec<u8>); 3] =
        [Vec::clear, |bytes| bytes.truncate(100), |bytes| *bytes.last_mut().unwrap() ^= 1];
    let mut originals = Vec::new();
    for (entry, damage) in entries(machine).into_iter().zip(damages) {
        let (cubin, path) =
            (fs::read(entry.join("kernel.cubin")).unwrap(), entry.join("kernel.cubin"));
        let mut damaged = cubin.clone();
        damage(&mut damaged);
        fs::write(&path, damaged).unwrap();
        originals.push((path, cubin));
    }
    assert_eq!(compiled_by(&mut machine.child(RUN)), damages.len());
    assert!(originals.iter().all(|(path, cubin)| fs::read(path).unwrap() == *cubin));
}

fn a_full_disk_only_costs_time(machine: &Machine) {
    // Writes past the first block of any file fail.
    let mut limited = machine.with_settings(Command::new("sh"), RUN);
    limited.args(["-c", "trap '' XFSZ; ulimit -f 1; exec \"$0\""]).arg(env::current_exe().unwrap());
    let kernels = compiled_by(&mut limited);
    assert!(kernels > 0);
    assert_eq!(compiled_by(&mut machine.child(RUN)), kernels);
}

fn a_layer_runs_with_nowhere_to_put_a_cache(machine: &Machine) {
    // Permissions would not stop root, but nothing can be made under a file.
    let file = machine.path().join("file");
    fs::write(&file, "").unwrap();
    let mut homeless = machine.child(RUN);
    homeless.env_remove("NIBBLE_MOE_CACHE").env_remove("XDG_CACHE_HOME").env("HOME", &file);
    assert!(compiled_by(&mut homeless) > 0);
    succeeds(homeless.env_remove("HOME").env("XDG_CACHE_HOME", &file));
}

fn a_user_with_no_home_has_a_cache_only_where_a_variable_names_one(machine: &Machine) {
    let mut homeless = machine.child_with(UNKNOWN_USER, RUN);
    homeless.env_remove("NIBBLE_MOE_CACHE").env_remove("XDG_CACHE_HOME").env_remove("HOME");
    let kernels = compiled_by(&mut homeless);
    assert!(kernels > 0);
    assert_eq!(compiled_by(&mut homeless), kernels);
    homeless.env("XDG_CACHE_HOME", machine.path());
    assert_eq!([(); 2].map(|()| compiled_by(&mut homeless)), [kernels, 0]);
}

fn a_restart_compiles_nothing_whatever_the_timestamps(machine: &Machine) {
    assert!(compiled_by(&mut machine.child(RUN)) > 0);
    let (past, future) = (SystemTime::UNIX_EPOCH, SystemTime::now() + Duration::from_secs(1 << 25));
    for (results, others) in [(past, future), (future, past)] {
        for entry in entries(machine) {
            let files = fs::read_dir(&entry).unwrap().map(|file| file.unwrap().path());
            for path in files.chain([entry]) {
                let time = if path.file_stem().unwrap() == "kernel" { results } else { others };
                File::open(path).unwrap().set_modified(time).unwrap();
            }
        }
        assert_eq!(compiled_by(&mut machine.child(RUN)), 0);
    }
}

fn processes_share_a_cache_that_has_no_locks(machine: &Machine) {
    let mut children = [(); 3].map(|()| machine.child_with(NO_LOCKS, RUN));
    let compiled: usize = thread::scope(|scope| {
        let runs = children.each_mut().map(|child| scope.spawn(|| compiled_by(child)));
        runs.into_iter().map(|run| run.join().unwrap()).sum()
    });
    let is_marked = |entry: &PathBuf| entry.join("lock").metadata().unwrap().mode() & 0o100 != 0;
    assert!(entries(machine).iter().all(is_marked), "some lock was granted");
    assert!(compiled >= entries(machine).len().max(1));
    assert_eq!(compiled_by(&mut children[0]), 0);
}

fn an_entry_that_is_being_written_is_not_evicted_on_nfs(machine: &Machine) {
    let entry = machine.path().join("cache/sm_80/sum-0123456789abcdef01234567");
    fs::create_dir_all(&entry).unwrap();
    let turn = File::create(entry.join("lock")).unwrap();
    turn.lock().unwrap();
    let mut child = machine.child_with(NFS_LOCKS, RUN);
    succeeds(child.env("NIBBLE_MOE_CACHE_MIB", "0").env("NIBBLE_MOE_TRUST_CACHE", "1"));
    assert_eq!(entries(machine), [entry]);
}
