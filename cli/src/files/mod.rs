//! Files into a VM and out of it, as tar archives.
//!
//! In either direction, a folder's contents land in DST. A file becomes DST, or goes into it when
//! DST is plainly a folder.

mod destination;
mod download;
mod gather;
mod upload;

use std::fs::File;
use std::path::Path;
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use mayfly_builder::scratch_folder;

pub use download::Download;
pub use gather::Gathered;
pub use upload::Upload;

/// The size of a header, and what contents are padded to.
const BLOCK: u64 = 512;

/// `SRC[:DST]`. The last colon divides them, so SRC may hold one if DST is given.
#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub struct Transfer {
    pub source: String,
    destination: String,
}

impl Transfer {
    /// As `cp -R` has it: if DST is a folder already, SRC goes into it. `SRC/.` is only its contents.
    pub fn like_cp(source: &str, destination: &str, is_folder: bool) -> Self {
        let is_contents = source.trim_end_matches('/').ends_with("/.");
        let destination = if is_folder && !is_contents {
            format!("{destination}/{}", last_name(source))
        } else {
            destination.into()
        };
        Self { source: source.into(), destination }
    }

    /// The source's own name. Paths such as `.` have none.
    fn name(&self) -> &str {
        last_name(&self.source)
    }

    pub fn is_renamed(&self) -> bool {
        self.destination != self.name()
    }

    fn destination_ends_as_a_folder(&self) -> bool {
        matches!(self.destination.rsplit('/').next(), Some("" | "." | ".."))
    }
}

impl FromStr for Transfer {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let (source, destination) = text.rsplit_once(':').unwrap_or((text, last_name(text)));
        ensure!(!source.is_empty() && !destination.is_empty(), "write SRC or SRC:DST");
        Ok(Self { source: source.into(), destination: destination.into() })
    }
}

/// A file with no name, which nobody else can open.
pub fn scratch() -> Result<File> {
    let folder = scratch_folder();
    let file = tempfile::tempfile_in(folder).or_else(|_| tempfile::tempfile());
    file.context("can't make a temporary file; set TMPDIR")
}

fn last_name(path: &str) -> &str {
    Path::new(path).file_name().and_then(|name| name.to_str()).unwrap_or(".")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_destination_defaults_to_the_last_name_of_the_source() {
        for (text, source, destination) in
            [("a/b/", "a/b/", "b"), (".", ".", "."), ("a:/b", "a", "/b"), ("a:b:c", "a:b", "c")]
        {
            let expected = Transfer { source: source.into(), destination: destination.into() };
            assert_eq!(text.parse::<Transfer>().unwrap(), expected);
        }
        for text in ["", ":b", "a:"] {
            assert!(text.parse::<Transfer>().is_err(), "{text}");
        }
    }
}
