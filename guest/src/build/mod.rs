//! The steps of a template's build that need more than a command: layers, and both halves of COPY.
//!
//! All of it runs as root, in a launcher that ends afterwards.

mod baseline;
mod gather;
mod glob;
mod layer;
mod place;
mod writer;

use std::fs::{self, File, Metadata};
use std::io::{self, BufWriter};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use mayfly_proto::TASK_DIR;
use mayfly_proto::flow::MAX_CHUNK;
use mayfly_proto::process::COMPLAINT;
use mayfly_proto::types::Capture;

use self::baseline::Baseline;
use self::writer::Writer;
use crate::boot::PRIVATE;
use crate::launcher::raw_stdout;
use crate::{layout, root, trust};

const TEMPLATE: &str = "template";
const UPPER: &str = "disk/files";
const BASELINE: &str = "disk/baseline";

fn private(name: &str) -> PathBuf {
    Path::new(PRIVATE).join(name)
}

/// Starts to count changes, unless that has happened already.
pub fn mark() -> Result<()> {
    if fs::exists(private(BASELINE))? {
        return Ok(());
    }
    Baseline::scan(&private(UPPER))?.store(&private(BASELINE))
}

/// Writes a layer to stdout.
pub fn capture(kind: Capture) -> Result<()> {
    match kind {
        Capture::None => Ok(()),
        Capture::Template => layer::write_all(&private(TEMPLATE), stdout()?),
        Capture::Changes => {
            let before = Baseline::load(&private(BASELINE))?;
            let now = Baseline::scan(&private(UPPER))?;
            let _root = enter_bare_root()?;
            layer::write_changes(".".as_ref(), before.changes(&now), stdout()?)?;
            now.store(&private(BASELINE))
        }
    }
}

/// Writes to stdout all that the patterns match.
pub fn gather(patterns: &[String]) -> Result<i32> {
    Ok(report(in_bare_root(|| gather::gather(patterns, stdout()?))))
}

/// Takes `DEST CHOWN CHMOD`, and on stdin what `gather` wrote.
pub fn place(args: &[String]) -> Result<i32> {
    let [destination, owner, mode] = args else { bail!("wrong arguments for COPY") };
    let outcome = place::Overrides::parse(owner, mode).and_then(|overrides| {
        in_bare_root(|| place::place(io::stdin().lock(), destination, overrides))
    });
    Ok(report(outcome))
}

fn report(outcome: Result<()>) -> i32 {
    outcome.inspect_err(|error| eprintln!("{COMPLAINT}{error:#}")).is_err().into()
}

fn stdout() -> Result<Writer<BufWriter<File>>> {
    Ok(Writer::new(BufWriter::with_capacity(MAX_CHUNK, raw_stdout()?)))
}

/// Makes the current folder the root as an image has it.
fn enter_bare_root() -> Result<OwnedFd> {
    let root = root::bare().context("open the root")?;
    rustix::process::fchdir(&root)?;
    Ok(root)
}

fn in_bare_root(work: impl FnOnce() -> Result<()>) -> Result<()> {
    let _root = enter_bare_root()?;
    std::os::unix::fs::chroot(".")?;
    work()
}

/// Whether it belongs to this VM, and not to the image. `path` starts at the root, with no `/`.
fn is_agents(path: &Path, meta: &Metadata) -> bool {
    let is = |own: &str| path.as_os_str() == &own[1..];
    layout::OWN_FILES.into_iter().any(is)
        || is(trust::OWN_FILE)
        || (is(TASK_DIR) && meta.is_symlink())
}

/// Visits all that is below `top`, by its path from there: in order, and each folder before its
/// contents. Links are not followed.
fn walk(top: &Path, mut visit: impl FnMut(&Path, &Metadata) -> Result<()>) -> Result<()> {
    let mut pending = Vec::new();
    let list = |folder: &Path, pending: &mut Vec<PathBuf>| {
        let names = names_in(&top.join(folder));
        let names = names.with_context(|| format!("list {}", top.join(folder).display()))?;
        pending.extend(names.iter().rev().map(|name| folder.join(name)));
        anyhow::Ok(())
    };
    list("".as_ref(), &mut pending)?;
    while let Some(path) = pending.pop() {
        let meta = inspect(&top.join(&path))?;
        visit(&path, &meta)?;
        if meta.is_dir() {
            list(&path, &mut pending)?;
        }
    }
    Ok(())
}

fn names_in(folder: &Path) -> io::Result<Vec<std::ffi::OsString>> {
    let names = fs::read_dir(folder)?.map(|entry| Ok(entry?.file_name()));
    let mut names = names.collect::<io::Result<Vec<_>>>()?;
    names.sort_unstable();
    Ok(names)
}

fn inspect(path: &Path) -> Result<Metadata> {
    fs::symlink_metadata(path).with_context(|| format!("inspect {}", path.display()))
}
