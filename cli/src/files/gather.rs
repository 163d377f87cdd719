//! A batch task's output files, which go into its result and never onto the disk.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use tar::{Archive, EntryType};

use super::download::locate;
use crate::report::exact;

#[derive(Default, Serialize)]
pub struct Gathered {
    files: BTreeMap<String, String>,
    /// The exact bytes of those that are not UTF-8.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    files_base64: BTreeMap<String, String>,
    /// The outputs that did not come back whole.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    missing_outputs: Vec<String>,
}

impl Gathered {
    /// `incomplete` is the indexes of the `paths` that the guest could not read whole.
    pub fn new(archive: &[u8], paths: &[String], incomplete: &[u32]) -> Self {
        let mut gathered = Self::default();
        let mut outputs: Vec<_> = paths.iter().map(|path| (path.as_str(), false)).collect();
        let is_damaged = gathered.read(archive, &mut outputs).is_err();
        for (index, (path, arrived)) in (0..).zip(outputs) {
            if is_damaged || !arrived || incomplete.contains(&index) {
                gathered.missing_outputs.push(path.into());
            }
        }
        gathered
    }

    /// Only plain files are read: a sparse one could claim any size.
    fn read(&mut self, archive: &[u8], outputs: &mut [(&str, bool)]) -> Result<()> {
        for entry in Archive::new(archive).entries()? {
            let mut entry = entry?;
            let ((path, arrived), inner) =
                locate(&entry.path()?, outputs).context("not asked for")?;
            *arrived = true;
            if entry.header().entry_type() == EntryType::Regular {
                let name: PathBuf = Path::new(path).join(inner).components().collect();
                let (name, mut data) = (name.to_string_lossy().into_owned(), Vec::new());
                ensure!(entry.read_to_end(&mut data)? as u64 == entry.size(), "cut short");
                self.files_base64.extend(exact(&data).map(|exact| (name.clone(), exact)));
                self.files.insert(name, String::from_utf8_lossy(&data).into());
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_that_is_cut_short_is_missing_and_not_wrong() {
        let (mut archive, mut header) = (tar::Builder::new(Vec::new()), tar::Header::new_gnu());
        header.set_size(4);
        archive.append_data(&mut header, "0/a", &b"text"[..]).unwrap();
        let (archive, paths) = (archive.into_inner().unwrap(), ["out".to_owned()]);
        assert_eq!(Gathered::new(&archive, &paths, &[]).files["out/a"], "text");
        let cut = Gathered::new(&archive[..514], &paths, &[]);
        assert_eq!((cut.files.len(), cut.missing_outputs), (0, paths.into()));
    }
}
