//! Finding an NVRTC that suits the driver.

use std::{
    cmp::Reverse,
    env,
    ffi::OsString,
    fmt::Write,
    fs,
    path::{Path, PathBuf},
    sync::Mutex,
};

use itertools::Itertools;

use super::nvrtc::Nvrtc;
use crate::{Error, Result, lock};

const VARIABLE: &str = "NIBBLE_MOE_NVRTC";
/// The releases whose machine code `make test-nvrtc` checks. Earlier ones cannot compile the kernels,
/// and the kernels work around faults that differ between releases of the assembler.
const OLDEST: (u32, u32) = (12, 3);
const NEWEST: (u32, u32) = (13, 5);

static SITE_PACKAGES: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

/// Has the search for NVRTC start at a Python `site-packages` folder. This is for the Python
/// package, which knows its own environment.
pub fn add_site_packages(folder: impl Into<PathBuf>) {
    lock(&SITE_PACKAGES).push(folder.into());
}

/// Somewhere to look, and the library files there, newest first.
#[derive(Debug)]
struct Place {
    description: String,
    files: Vec<PathBuf>,
    /// The user has named it, and may so try a release that is newer than any that was checked.
    is_named: bool,
}

/// Opens the first checked NVRTC that the driver can run. Also gives the places that
/// were searched, an indented line for each, with why each file there was passed over.
pub(super) fn find(driver_major: Option<u32>) -> Result<(Nvrtc, String)> {
    let site_packages = lock(&SITE_PACKAGES).clone();
    let places = places(&|name| env::var_os(name), &site_packages, driver_major);
    open_first(&places, driver_major)
}

fn open_first(places: &[Place], driver_major: Option<u32>) -> Result<(Nvrtc, String)> {
    let mut report = String::new();
    for place in places {
        let _ = write!(report, "\n  {}", place.description);
        for file in &place.files {
            match open(file, driver_major, place.is_named) {
                Ok(nvrtc) => return Ok((nvrtc, report)),
                Err(reason) => drop(write!(report, "\n    {reason}")),
            }
        }
    }
    Err(Error::compiler(format!(
        "no usable NVRTC, which compiles the kernels, was found. {} Looked in:{report}",
        how_to_install(driver_major)
    )))
}

/// A sentence on getting the newest NVRTC that suits a driver of this major version.
pub(super) fn how_to_install(driver_major: Option<u32>) -> String {
    let (major, minor) = NEWEST;
    let (wheel, release, major) = match driver_major {
        Some(old) if old < major => (format!("nvidia-cuda-nvrtc-cu{old}"), old.to_string(), old),
        _ => (format!("'nvidia-cuda-nvrtc=={major}.{minor}.*'"), format!("{major}.{minor}"), major),
    };
    format!(
        "Install one with `pip install --upgrade {wheel}` or `conda install \
         cuda-nvrtc={release}`, or set {VARIABLE} to libnvrtc.so.{major} or its folder."
    )
}

fn open(file: &Path, driver_major: Option<u32>, is_named: bool) -> Result<Nvrtc, String> {
    let (shown, release) = (file.display(), |(major, minor)| format!("CUDA {major}.{minor}"));
    let suits = |version: (u32, u32)| match driver_major {
        _ if version < OLDEST => Err(format!("{shown} is older than {}", release(OLDEST))),
        Some(driver) if version.0 > driver => {
            Err(format!("{shown} is newer than the driver, which runs CUDA {driver}"))
        }
        _ => Ok(()),
    };
    // The name saves loading a hundred megabytes only to refuse them.
    major_in_name(file).map_or(Ok(()), |major| suits((major, u32::MAX)))?;
    let nvrtc = Nvrtc::open(file)?;
    suits(nvrtc.version)?;
    if nvrtc.version > NEWEST {
        let (own, newest) = (release(nvrtc.version), release(NEWEST));
        let unchecked = format!("{shown} is of {own}, and machine code was checked up to {newest}");
        if !is_named {
            return Err(format!("{unchecked}; upgrade nibble-moe, or name it in {VARIABLE}"));
        }
        tracing::warn!("{unchecked}; `nibble-moe verify` checks its kernels on this GPU");
    }
    Ok(nvrtc)
}

fn places(
    variable: &dyn Fn(&str) -> Option<OsString>,
    site_packages: &[PathBuf],
    driver_major: Option<u32>,
) -> Vec<Place> {
    let path_in = |name| variable(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let place = |source: &str, root: &Path, files| Place {
        description: format!("{} ({source})", root.display()),
        files,
        is_named: false,
    };
    if let Some(path) = path_in(VARIABLE) {
        let files = if path.is_dir() { libraries(&path) } else { vec![path.clone()] };
        let source = format!("{VARIABLE}; unset it to search elsewhere");
        return vec![Place { is_named: true, ..place(&source, &path, files) }];
    }

    let mut places = Vec::new();
    places.extend(site_packages.iter().map(|site| place("this Python", site, in_wheels(site))));
    let mut python = |source, prefix: &Path| {
        places.push(place(source, prefix, in_python(prefix)));
    };
    path_in("VIRTUAL_ENV").inspect(|prefix| python("VIRTUAL_ENV", prefix));
    // A relative entry would load code from wherever the process happens to be.
    for folder in env::split_paths(&variable("PATH").unwrap_or_default()) {
        if folder.is_absolute() && folder.join("python3").exists() {
            folder.parent().inspect(|prefix| python("python3 on PATH", prefix));
        }
    }
    path_in("HOME").inspect(|home| python("pip --user", &home.join(".local")));

    let toolkits = [
        ("CONDA_PREFIX", path_in("CONDA_PREFIX")),
        ("CUDA_HOME", path_in("CUDA_HOME")),
        ("the default toolkit", Some("/usr/local/cuda".into())),
    ];
    for (source, root) in toolkits.into_iter().filter_map(|(source, root)| Some((source, root?))) {
        let files = ["lib64", "lib"].map(|folder| libraries(&root.join(folder))).concat();
        places.push(place(source, &root, files));
    }
    let majors = (OLDEST.0..=driver_major.unwrap_or(NEWEST.0)).rev();
    places.push(Place {
        description: "the system loader's path".into(),
        files: majors.map(|major| format!("libnvrtc.so.{major}").into()).collect(),
        is_named: false,
    });
    places
}

/// The libraries that pip installed under a Python's prefix, on Debian too.
fn in_python(prefix: &Path) -> Vec<PathBuf> {
    ["lib", "local/lib"]
        .iter()
        .flat_map(|lib| entries(&prefix.join(lib), "python3"))
        .flat_map(|python| ["site-packages", "dist-packages"].map(|site| python.join(site)))
        .flat_map(|site| in_wheels(&site))
        .collect()
}

/// CUDA 12's wheel fills `nvidia/cuda_nvrtc`, and later ones `nvidia/cu13` and so on.
fn in_wheels(site_packages: &Path) -> Vec<PathBuf> {
    let wheels = entries(&site_packages.join("nvidia"), "cu");
    newest_first(wheels.iter().flat_map(|wheel| libraries(&wheel.join("lib"))))
}

fn libraries(folder: &Path) -> Vec<PathBuf> {
    newest_first(entries(folder, "libnvrtc.so."))
}

fn newest_first(files: impl IntoIterator<Item = PathBuf>) -> Vec<PathBuf> {
    let versioned = files.into_iter().filter(|file| major_in_name(file).is_some());
    versioned.sorted_by_key(|file| Reverse(major_in_name(file))).collect()
}

fn major_in_name(file: &Path) -> Option<u32> {
    file.file_name()?.to_str()?.strip_prefix("libnvrtc.so.")?.parse().ok()
}

/// What a folder holds under names that start with `prefix`, in a fixed order.
fn entries(folder: &Path, prefix: &str) -> Vec<PathBuf> {
    let all = fs::read_dir(folder).into_iter().flatten().flatten();
    let named = all.filter(|entry| entry.file_name().to_string_lossy().starts_with(prefix));
    named.map(|entry| entry.path()).sorted().collect()
}

#[cfg(test)]
mod tests {
    use nibble_moe_codegen::Kernel;

    use super::*;
    use crate::jit::stub::{FUNCTIONS, Stub};

    fn touch(root: &Path, file: &str) -> PathBuf {
        let path = root.join(file);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, "not a library").unwrap();
        path
    }

    fn places_with(variables: &[(&str, PathBuf)], site_packages: &[PathBuf]) -> Vec<Place> {
        let variable = |name: &str| Some(variables.iter().find(|v| v.0 == name)?.1.clone().into());
        places(&variable, site_packages, Some(13))
    }

    #[test]
    fn looks_in_the_documented_order() {
        let folder = tempfile::tempdir().unwrap();
        let root = folder.path();
        let expected = [
            "site/nvidia/cu13/lib/libnvrtc.so.13",
            "site/nvidia/cuda_nvrtc/lib/libnvrtc.so.12",
            "venv/lib/python3.12/site-packages/nvidia/cuda_nvrtc/lib/libnvrtc.so.12",
            "usr/local/lib/python3.11/dist-packages/nvidia/cu13/lib/libnvrtc.so.13",
            "home/.local/lib/python3.10/site-packages/nvidia/cu13/lib/libnvrtc.so.13",
            "conda/lib/libnvrtc.so.13",
            "toolkit/lib64/libnvrtc.so.12",
        ]
        .map(|file| touch(root, file));
        touch(root, "usr/bin/python3");
        touch(root, "site/nvidia/cu13/lib/libnvrtc.alt.so.13");
        touch(root, "toolkit/lib64/libnvrtc.so.12.8.93");

        let variables = [
            ("CUDA_HOME", "toolkit"),
            ("CONDA_PREFIX", "conda"),
            ("HOME", "home"),
            ("PATH", "usr/bin"),
            ("VIRTUAL_ENV", "venv"),
        ];
        let places = places_with(&variables.map(|(k, v)| (k, root.join(v))), &[root.join("site")]);
        let files: Vec<_> = places.into_iter().flat_map(|place| place.files).collect();
        assert_eq!(files[..expected.len()], expected);
        assert!(files.ends_with(&["libnvrtc.so.13".into(), "libnvrtc.so.12".into()]));
    }

    #[test]
    fn our_variable_is_the_only_place_when_it_is_set() {
        let folder = tempfile::tempdir().unwrap();
        let file = touch(folder.path(), "libnvrtc.so.13");
        for value in [folder.path(), &file] {
            let places = places_with(&[(VARIABLE, value.into())], &[]);
            assert_eq!(places.len(), 1);
            assert_eq!(places[0].files, [file.as_path()]);
        }
    }

    #[test]
    fn the_error_says_where_it_looked_why_each_file_failed_and_what_to_install() {
        let folder = tempfile::tempdir().unwrap();
        for major in [11, 12, 13] {
            touch(folder.path(), &format!("libnvrtc.so.{major}"));
        }
        let places = places_with(&[(VARIABLE, folder.path().into())], &[]);
        let message = open_first(&places, Some(12)).err().unwrap().to_string();
        for part in [
            &format!("{} (NIBBLE_MOE_NVRTC", folder.path().display()),
            "libnvrtc.so.13 is newer than the driver, which runs CUDA 12",
            "libnvrtc.so.12: ",
            "libnvrtc.so.11 is older than CUDA 12",
            "pip install --upgrade nvidia-cuda-nvrtc-cu12",
        ] {
            assert!(message.contains(part), "`{part}` is not in: {message}");
        }
    }

    fn open_stub(stub: &Stub, driver_major: u32) -> Result<Nvrtc, String> {
        let places = places_with(&[(VARIABLE, stub.path.clone())], &[]);
        open_first(&places, Some(driver_major)).map(|found| found.0).map_err(|it| it.to_string())
    }

    #[test]
    fn a_newer_release_needs_only_the_functions_in_use_and_a_missing_one_is_named() {
        let major = NEWEST.0 + 1;
        let nvrtc = open_stub(&Stub::new((major, 0)), major).unwrap();
        nvrtc.compile(&Kernel::alone("empty".into(), "".into(), 1, 0), &[]).unwrap();
        for function in FUNCTIONS {
            let message = open_stub(&Stub::without(function, (major, 0)), major).err().unwrap();
            assert!(message.ends_with(function), "{message}");
        }
    }

    #[test]
    fn an_unchecked_release_is_passed_over_and_hides_no_later_one() {
        let stubs =
            [(12, 0), (OLDEST.0, OLDEST.1 - 1), (NEWEST.0, NEWEST.1 + 1), OLDEST].map(Stub::new);
        let place = |stub: &Stub| Place {
            description: String::new(),
            files: vec![stub.path.clone()],
            is_named: false,
        };
        let (nvrtc, report) = open_first(&stubs.each_ref().map(place), Some(NEWEST.0)).unwrap();
        assert_eq!(nvrtc.version, OLDEST);
        assert!(
            report.contains("is older than") && report.contains("was checked up to"),
            "{report}"
        );
        assert!(open_stub(&stubs[1], NEWEST.0).is_err());
    }

    #[test]
    fn the_accepted_releases_are_those_that_are_checked() {
        let release = |wheel: &str| {
            let mut numbers = wheel.split(['=', '.']).filter_map(|it| it.parse::<u32>().ok());
            numbers.next().zip(numbers.next())
        };
        let checked = fs::read_to_string("../.ci/nvrtc.txt").unwrap();
        let checked = Vec::from_iter(checked.lines().filter_map(release));
        assert_eq!((checked.first(), checked.last()), (Some(&OLDEST), Some(&NEWEST)));
    }

    #[test]
    fn a_release_newer_than_the_driver_is_refused_whatever_its_file_is_called() {
        let message = open_stub(&Stub::new((13, 0)), 12).err().unwrap();
        assert!(message.contains("is newer than the driver, which runs CUDA 12"), "{message}");
    }

    #[test]
    fn a_file_that_the_loader_finds_is_measured_too() {
        let stub = Stub::new((13, 0));
        let _loaded = open(&stub.path, None, false).unwrap();
        let by_name = open(stub.path.file_name().unwrap().as_ref(), None, false).unwrap();
        assert_eq!(by_name.file_size, fs::metadata(&stub.path).unwrap().len());
    }
}
