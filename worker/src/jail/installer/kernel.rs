//! Hands a host kernel to the step that installs and boots it: `debian.sh`, or the operator's own.

use std::ffi::OsStr;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use rustix::fs::Access;

use super::owner::require_roots_own;
use super::program::Programs;
use crate::host;

const DEBIAN: &str = include_str!("debian.sh");
const STEP_MINUTES: u32 = 30;

/// What its package may be called.
pub fn names(version: &str) -> [String; 2] {
    ["", "-unsigned"].map(|ending| format!("linux-image-{version}{ending}"))
}

pub fn is_installed(version: &str) -> bool {
    version == host::kernel() || Path::new("/").join(image(version)).is_file()
}

pub fn check_step(step: &Path) -> Result<()> {
    require_roots_own(step)?;
    let is_executable = rustix::fs::access(step, Access::EXEC_OK);
    is_executable.with_context(|| format!("{} is not executable", step.display()))
}

pub fn install(
    programs: &Programs,
    step: Option<&Path>,
    version: &str,
    package: Option<&Path>,
) -> Result<()> {
    let mut args = vec![OsStr::new("install"), OsStr::new(version)];
    if let Some(package) = package {
        require_version(programs, package, version)?;
        args.push(package.as_os_str());
    }
    run(programs, step, &args)
}

pub fn confirm(programs: &Programs, step: Option<&Path>) -> Result<()> {
    run(programs, step, &["confirm", &host::kernel()].map(OsStr::new))
}

fn image(version: &str) -> String {
    format!("boot/vmlinuz-{version}")
}

/// The name alone would let through a meta-package, or one of debugging symbols.
fn require_version(programs: &Programs, package: &Path, version: &str) -> Result<()> {
    let dpkg = |option| [OsStr::new("dpkg-deb"), OsStr::new(option), package.as_os_str()];
    let is_named = programs.search(&dpkg("--show"), |shown| {
        let shown = std::io::read_to_string(shown)?;
        Ok(names(version).into_iter().find(|name| shown.split('\t').next() == Some(name)))
    })?;
    ensure!(is_named.is_some(), "the package is trusted, but it is not linux-image-{version}");
    let image = Path::new(".").join(image(version));
    let has_image = programs.search(&dpkg("--fsys-tarfile"), |files| {
        for entry in tar::Archive::new(files).entries()? {
            if entry?.path()? == image {
                return Ok(Some(()));
            }
        }
        Ok(None)
    })?;
    has_image.with_context(|| format!("the package is trusted, but has no vmlinuz-{version}"))
}

fn run(programs: &Programs, step: Option<&Path>, args: &[&OsStr]) -> Result<()> {
    let (what, program) = match step {
        Some(step) => {
            check_step(step)?;
            (step.display().to_string(), vec![step.as_os_str()])
        }
        None => ("the Debian step".into(), ["bash", "-c", DEBIAN, "mayfly"].map(OsStr::new).into()),
    };
    programs.run(&what, STEP_MINUTES, &[&program, args].concat())
}
