//! What the build copies from outside its VM.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use mayfly_builder::recipe::{Files, header};

/// Paths, and the text of each.
pub struct Sources(pub &'static [(&'static str, &'static str)]);

impl Files for Sources {
    fn fingerprint(&self) -> Option<String> {
        None
    }

    fn pack(&self, to: &mut dyn Write) -> Result<()> {
        let mut folder = Folder::start(to)?;
        for (path, text) in self.0 {
            let mode = if text.starts_with("#!") { 0o755 } else { 0o644 };
            folder.add(Path::new(path), mode, text.len() as u64, text.as_bytes())?;
        }
        Ok(folder.0.finish()?)
    }
}

pub struct Wheels(Vec<PathBuf>);

impl Wheels {
    pub fn find(folder: &Path) -> Result<Self> {
        let mut paths: Vec<_> =
            fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<Result<_>>()?;
        paths.retain(|path| path.extension().is_some_and(|extension| extension == "whl"));
        ensure!(!paths.is_empty(), "it has none; --requirements lists what is needed");
        paths.sort();
        Ok(Self(paths))
    }
}

impl Files for Wheels {
    fn fingerprint(&self) -> Option<String> {
        None
    }

    fn pack(&self, to: &mut dyn Write) -> Result<()> {
        let mut folder = Folder::start(to)?;
        for path in &self.0 {
            let file =
                File::open(path).with_context(|| format!("can't read {}", path.display()))?;
            let name = path.file_name().expect("it has an extension");
            folder.add(Path::new(name), 0o644, file.metadata()?.len(), file)?;
        }
        Ok(folder.0.finish()?)
    }
}

/// The archive of a step whose one source is a folder.
struct Folder<'a>(tar::Builder<&'a mut dyn Write>);

impl<'a> Folder<'a> {
    fn start(to: &'a mut dyn Write) -> Result<Self> {
        let mut tar = tar::Builder::new(to);
        tar.append_data(&mut header(tar::EntryType::Directory, 0o755, 0), "0", &[][..])?;
        Ok(Self(tar))
    }

    fn add(&mut self, path: &Path, mode: u32, size: u64, data: impl Read) -> Result<()> {
        let mut header = header(tar::EntryType::Regular, mode, 0);
        header.set_size(size);
        Ok(self.0.append_data(&mut header, Path::new("0").join(path), data.take(size))?)
    }
}
