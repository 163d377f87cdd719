//! `--copy`: local files as an archive that is named from the guest's root.

use std::fs::{self, File, Metadata};
use std::io::{self, BufReader, Read, Write};
use std::mem::ManuallyDrop;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use mayfly_proto::TASK_DIR;
use mayfly_proto::flow::BATCH;
use tar::{Builder, Header};

use super::{BLOCK, Transfer};

/// Every guest has these. Their modes are not a copy's to change.
const GUEST_FOLDERS: [&str; 5] = ["", "task", "tmp", "home/user", "root"];

pub struct Upload(Vec<Item>);

struct Item {
    path: PathBuf,
    name: PathBuf,
}

impl Upload {
    /// Checks each source, so that a mistake is found before anything runs.
    pub fn plan(copies: &[Transfer]) -> Result<Option<Self>> {
        let item = |copy| Item::new(copy).with_context(|| format!("can't copy {}", copy.source));
        let items = copies.iter().map(item).collect::<Result<Vec<_>>>()?;
        Ok((!items.is_empty()).then_some(Self(items)))
    }

    pub fn pack(&self, out: impl Write) -> Result<()> {
        // A dropped builder ends its archive, and the command would start with half of its files.
        let mut archive = ManuallyDrop::new(Builder::new(out));
        for Item { path, name } in &self.0 {
            // A link that is named is followed. Links inside a folder stay links.
            add(&mut archive, path, name, fs::metadata(path))?;
        }
        Ok(ManuallyDrop::into_inner(archive).into_inner()?.flush()?)
    }
}

impl Item {
    fn new(copy: &Transfer) -> Result<Self> {
        let meta = fs::metadata(&copy.source)?;
        ensure!(meta.is_file() || meta.is_dir(), "it is neither a file nor a folder");
        File::open(&copy.source)?;
        let mut name = name_in_guest(&copy.destination);
        if meta.is_file() && (copy.destination_ends_as_a_folder() || is_guest_folder(&name)) {
            name.push(copy.name());
        }
        Ok(Self { path: copy.source.clone().into(), name })
    }
}

/// An archive's names hold neither a leading `/` nor `..`.
fn name_in_guest(destination: &str) -> PathBuf {
    let mut name = PathBuf::new();
    for component in Path::new(TASK_DIR).join(destination).components() {
        match component {
            Component::Normal(part) => name.push(part),
            Component::ParentDir => drop(name.pop()),
            _ => {}
        }
    }
    name
}

fn is_guest_folder(name: &Path) -> bool {
    GUEST_FOLDERS.iter().any(|folder| name == Path::new(folder))
}

fn add(
    archive: &mut Builder<impl Write>,
    path: &Path,
    name: &Path,
    meta: io::Result<Metadata>,
) -> Result<()> {
    let children = meta.and_then(|meta| add_entry(archive, path, name, &meta));
    for child in children.with_context(|| format!("can't copy {}", path.display()))? {
        add(archive, &child.path(), &name.join(child.file_name()), child.metadata())?;
    }
    Ok(())
}

/// Returns what a folder holds. Sockets, pipes and devices have no contents, and are left out.
fn add_entry(
    archive: &mut Builder<impl Write>,
    path: &Path,
    name: &Path,
    meta: &Metadata,
) -> io::Result<Vec<fs::DirEntry>> {
    let mut header = Header::new_gnu();
    header.set_metadata(meta);
    if meta.is_file() {
        let file = File::open(path)?;
        archive.append_data(&mut header, name, io::empty())?;
        add_contents(file, meta.len(), archive.get_mut())?;
    } else if meta.is_symlink() {
        archive.append_link(&mut header, name, fs::read_link(path)?)?;
    } else if meta.is_dir() {
        if !is_guest_folder(name) {
            archive.append_data(&mut header, name, io::empty())?;
        }
        return fs::read_dir(path)?.collect();
    }
    Ok(Vec::new())
}

/// As many bytes as the header promised, or an error. `tar` would read them 8 KiB at a time.
fn add_contents(file: File, size: u64, out: &mut impl Write) -> io::Result<()> {
    let capacity = usize::try_from(size).map_or(BATCH, |size| size.min(BATCH));
    if io::copy(&mut BufReader::with_capacity(capacity, file.take(size)), out)? < size {
        return Err(io::Error::other("it shrank while it was being read"));
    }
    io::copy(&mut io::repeat(0).take(size.next_multiple_of(BLOCK) - size), out).map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn plan(source: &Path, destination: &str) -> Upload {
        let copy = format!("{}:{destination}", source.display()).parse().unwrap();
        Upload::plan(&[copy]).unwrap().unwrap()
    }

    fn names(upload: &Upload) -> Vec<String> {
        let mut bytes = Vec::new();
        upload.pack(&mut bytes).unwrap();
        let name =
            |entry: io::Result<tar::Entry<_>>| entry.unwrap().path().unwrap().display().to_string();
        tar::Archive::new(bytes.as_slice()).entries().unwrap().map(name).collect()
    }

    #[test]
    fn entries_are_named_from_the_root_of_the_guest() {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("f");
        fs::write(&file, "").unwrap();
        for (destination, name) in
            [("g", "task/g"), ("d/", "task/d/f"), ("/tmp", "tmp/f"), ("../../tmp/g", "tmp/g")]
        {
            assert_eq!(names(&plan(&file, destination)), [name]);
        }
        assert_eq!(names(&plan(folder.path(), "d")), ["task/d", "task/d/f"]);
        assert_eq!(names(&plan(folder.path(), ".")), ["task/f"]);
    }

    #[test]
    fn a_failed_archive_is_left_without_its_end() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let upload = plan(file.path(), "f");
        drop(file);
        let mut bytes = Vec::new();
        assert!(upload.pack(&mut bytes).is_err());
        assert!(bytes.is_empty());
    }
}
