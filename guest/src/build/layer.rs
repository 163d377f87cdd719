//! Writes an OCI layer.

use std::ffi::OsString;
use std::fs::Metadata;
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::baseline::Change;
use super::writer::Writer;
use super::{inspect, is_agents, walk};

const WHITEOUT: &str = ".wh.";
const OPAQUE: &str = ".wh..wh..opq";

pub fn write_all(root: &Path, mut out: Writer<impl Write>) -> Result<()> {
    walk(root, |path, meta| add(&mut out, root, path, meta))?;
    out.finish()
}

pub fn write_changes(
    root: &Path,
    changes: Vec<(&Path, Change)>,
    mut out: Writer<impl Write>,
) -> Result<()> {
    let mut last = Path::new("");
    for (path, change) in changes {
        let parents = path.ancestors().skip(1).take_while(|parent| !last.starts_with(parent));
        for parent in parents.collect::<Vec<_>>().into_iter().rev() {
            add(&mut out, root, parent, &inspect(&root.join(parent))?)?;
        }
        last = path;
        if change == Change::Removed {
            let mut name = OsString::from(WHITEOUT);
            name.push(path.file_name().context("the root is gone")?);
            out.add_marker(&path.with_file_name(name))?;
            continue;
        }
        add(&mut out, root, path, &inspect(&root.join(path))?)?;
        if change == Change::Replaced {
            out.add_marker(&path.join(OPAQUE))?;
            walk(&root.join(path), |below, meta| {
                let path = path.join(below);
                if is_agents(&path, meta) { Ok(()) } else { add(&mut out, root, &path, meta) }
            })?;
        }
    }
    out.finish()
}

fn add(out: &mut Writer<impl Write>, root: &Path, path: &Path, meta: &Metadata) -> Result<()> {
    ensure!(
        !path.file_name().is_some_and(|name| name.as_bytes().starts_with(WHITEOUT.as_bytes())),
        "a layer can't hold /{}, as a name that starts with {WHITEOUT} marks a removal; rename it",
        path.display()
    );
    out.add(&root.join(path), path, meta)
}
