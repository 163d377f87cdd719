//! The reading half of `COPY --from`.
//!
//! Matches are counted from 0. A folder is the entry `N/`, with its contents below. Anything else
//! is `N/NAME`, with no entry `N/`.

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Result, ensure};

use super::writer::Writer;
use super::{glob, inspect, is_agents, walk};

pub fn gather(patterns: &[String], out: Writer<impl Write>) -> Result<()> {
    let mut out = out.for_place();
    let mut sources = Vec::new();
    for pattern in patterns {
        let found = glob::expand(pattern)?;
        ensure!(!found.is_empty(), "nothing matches {pattern}");
        sources.extend(found);
    }
    for (index, source) in sources.iter().enumerate() {
        let name = PathBuf::from(index.to_string());
        // A link that is a source itself is followed, if it leads anywhere.
        let path = source.canonicalize().unwrap_or_else(|_| source.clone());
        let meta = inspect(&path)?;
        if !meta.is_dir() {
            out.add(&path, &name.join(source.file_name().unwrap_or_default()), &meta)?;
            continue;
        }
        out.add(&path, &name, &meta)?;
        walk(&path, |below, meta| {
            let path = path.join(below);
            if is_agents(path.strip_prefix("/")?, meta) {
                return Ok(());
            }
            out.add(&path, &name.join(below), meta)
        })?;
    }
    out.finish()
}
