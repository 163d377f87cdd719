//! The one place on this machine that an output may write to.
//!
//! The guest chooses every name, kind and mode. No link below the root is ever followed, and a file
//! replaces another only once it is whole.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, BufWriter, ErrorKind, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt, symlink};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use mayfly_proto::flow::BATCH;
use rustix::fs::{Access, AtFlags, CWD, Mode, OFlags, linkat};
use tempfile::NamedTempFile;

use super::Transfer;

/// Never setuid, setgid or sticky. The umask applies too.
const KEPT_MODE: u32 = 0o777;

pub struct Destination {
    /// Where the output goes if it is a folder, and where if it is a file.
    folder: PathBuf,
    file: PathBuf,
    /// The guest could not read all of the output, so nothing that exists gives way to it.
    pub incomplete: bool,
}

impl Destination {
    pub fn new(output: &Transfer) -> Result<Self> {
        // A link that the user names is the user's own, and is followed now, once.
        let named = Path::new(&output.destination);
        let folder = named.canonicalize().or_else(|_| std::path::absolute(named))?;
        let folder: PathBuf = folder.components().collect();
        let into_folder = folder.is_dir() || output.destination_ends_as_a_folder();
        let file = if into_folder { folder.join(output.name()) } else { folder.clone() };
        if !is_stream(&file) {
            let nearest = folder.ancestors().skip(usize::from(!into_folder)).find(|up| up.exists());
            let nearest = nearest.context("it has no folder")?;
            ensure!(nearest.is_dir(), "{} is not a folder", nearest.display());
            rustix::fs::access(nearest, Access::WRITE_OK)?;
        }
        Ok(Self { folder, file, incomplete: false })
    }

    /// In these, `inner` holds only plain names, and is empty for the output itself.
    pub fn add_folder(&self, inner: &Path, mode: u32) -> Result<()> {
        let path = self.way_to(inner, &self.folder)?;
        match DirBuilder::new().mode(mode & KEPT_MODE | 0o700).create(&path) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => require_folder(&path),
            outcome => Ok(outcome?),
        }
    }

    pub fn add_file(&self, inner: &Path, mode: u32, size: u64, mut data: impl Read) -> Result<()> {
        let mut fill = |file: &mut File| {
            let capacity = usize::try_from(size).map_or(BATCH, |size| size.min(BATCH));
            let mut file = BufWriter::with_capacity(capacity, file);
            ensure!(io::copy(&mut data, &mut file)? == size, "it was cut short");
            Ok(file.flush()?)
        };
        let path = self.way_to(inner, &self.file)?;
        if inner.as_os_str().is_empty() && self.file == self.folder && is_stream(&path) {
            return fill(&mut File::options().write(true).open(path)?);
        }
        let permissions = Permissions::from_mode(mode & KEPT_MODE);
        let mut draft = drafts().permissions(permissions).tempfile_in(parent(&path)?)?;
        fill(draft.as_file_mut())?;
        self.publish(draft, &path)
    }

    /// A file that can become the output itself, and leaves no trace unless it does. There is none for a
    /// stream, in a folder that is yet to be made, or on a filesystem that can't do this.
    pub fn unnamed_file(&self, mode: u32) -> Option<File> {
        let folder = self.file.parent().filter(|_| !is_stream(&self.file))?;
        let flags = OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC;
        let file = rustix::fs::open(folder, flags, Mode::from_raw_mode(mode & KEPT_MODE)).ok()?;
        Some(File::from(file)).filter(|file| path_of(file).exists())
    }

    pub fn name_file(&self, file: &File) -> Result<()> {
        let link =
            |draft: &Path| Ok(linkat(CWD, path_of(file), CWD, draft, AtFlags::SYMLINK_FOLLOW)?);
        self.publish(drafts().make_in(parent(&self.file)?, link)?, &self.file)
    }

    pub fn add_link(&self, inner: &Path, target: &Path) -> Result<()> {
        ensure!(stays_inside(inner, target), "it links to {}, outside", target.display());
        let path = self.way_to(inner, &self.file)?;
        let draft = drafts().make_in(parent(&path)?, |draft| symlink(target, draft))?;
        self.publish(draft, &path)
    }

    /// Removes a link that leads outside by way of one that was here before. Links lead through each
    /// other, so this can be judged only when all of them are made.
    pub fn check_link(&self, inner: &Path) -> Result<()> {
        let path = self.way_to(inner, &self.file)?;
        let Ok(target) = fs::read_link(&path) else { return Ok(()) };
        let (target, root) = (parent(&path)?.join(target), self.folder.canonicalize()?);
        let reached = target.ancestors().find_map(|step| step.canonicalize().ok());
        let inside = reached.is_some_and(|reached| reached.starts_with(root));
        if !inside {
            fs::remove_file(&path)?;
        }
        ensure!(inside, "it links outside");
        Ok(())
    }

    /// The path of an entry, once every folder above it is known to be a real one.
    fn way_to(&self, inner: &Path, root: &Path) -> Result<PathBuf> {
        if inner.as_os_str().is_empty() {
            fs::create_dir_all(root.parent().unwrap_or(root))?;
            return Ok(root.into());
        }
        let mut path = self.folder.clone();
        for name in inner {
            require_folder(&path)?;
            path.push(name);
        }
        Ok(path)
    }

    fn publish<F>(&self, draft: NamedTempFile<F>, path: &Path) -> Result<()> {
        let kept =
            if self.incomplete { draft.persist_noclobber(path) } else { draft.persist(path) };
        Ok(kept.map(drop).map_err(|failure| failure.error)?)
    }
}

fn drafts() -> tempfile::Builder<'static, 'static> {
    let mut drafts = tempfile::Builder::new();
    drafts.prefix(".mayfly-");
    drafts
}

fn path_of(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

fn parent(path: &Path) -> Result<&Path> {
    path.parent().context("it has no folder")
}

fn require_folder(path: &Path) -> Result<()> {
    ensure!(fs::symlink_metadata(path)?.is_dir(), "{} is not a folder", path.display());
    Ok(())
}

/// A device or pipe, such as /dev/stdout, which is to be written to and not replaced.
fn is_stream(path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|meta| !meta.is_file() && !meta.is_dir())
}

/// `..` may only lead a target: after a name that is itself a link, it could go anywhere.
fn stays_inside(link: &Path, target: &Path) -> bool {
    let steps = || target.components().filter(|&step| step != Component::CurDir);
    let ups = steps().take_while(|&step| step == Component::ParentDir).count();
    ups < link.components().count()
        && steps().skip(ups).all(|step| matches!(step, Component::Normal(_)))
}
