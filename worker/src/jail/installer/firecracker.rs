//! The releases of Firecracker that one worker has, and the one that its new jails get.
//!
//! ```text
//! HOME/{firecracker,jailer}     copies of those that the worker found on its PATH
//! HOME/vmm                      a link to the folder in use
//! HOME.firecracker/             lasts through reboots: `choice`, and a folder for each kept release
//! ```
//!
//! The later act wins. A rollout's release stays in use until the worker starts with other programs on
//! its PATH than it had at that rollout.

use std::fs::{self, File, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use flate2::read::MultiGzDecoder;
use mayfly_proto::durable;
use mayfly_proto::id::random_text;
use mayfly_proto::limits::{MAX_PACKAGE_BYTES, MAX_UNPACKED_PACKAGE_BYTES};
use serde::{Deserialize, Serialize};

use crate::host;

pub const IN_USE: &str = "vmm";
const PROGRAMS: [&str; 2] = ["firecracker", "jailer"];
const CHOICE: &str = "choice";

/// It is stored. Each name is that of a kept release's folder.
#[derive(Clone, Default, Deserialize, Serialize)]
struct Choice {
    /// The digest of the programs on PATH, when the choice was made.
    instead_of: String,
    /// With none, they are the ones in use.
    current: Option<String>,
    previous: Option<String>,
}

pub struct Shelf {
    found: [PathBuf; 2],
    home: PathBuf,
    kept: PathBuf,
    choice: Choice,
}

impl Shelf {
    /// `found` are the worker's own `firecracker` and `jailer`.
    pub fn open(home: &Path, found: [&Path; 2]) -> Result<Self> {
        // The originals may belong to the worker's user, and root runs the jailer.
        for (path, name) in found.into_iter().zip(PROGRAMS) {
            write_program(File::open(path)?, &home.join(name))?;
        }
        let kept = home.with_added_extension("firecracker");
        let choice = match fs::read(kept.join(CHOICE)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Choice::default(),
            read => serde_json::from_slice(&read?).with_context(|| {
                format!("{} is damaged; delete it to use the Firecracker on PATH", kept.display())
            })?,
        };
        let mut shelf = Self { found: found.map(Into::into), home: home.into(), kept, choice };
        if shelf.choice.current.is_some() && shelf.choice.instead_of != shelf.digest_of_found()? {
            eprintln!(
                "mayfly: the Firecracker on PATH has changed, and replaces the last rollout's"
            );
            shelf.choose(None)?;
        }
        shelf.link()?;
        Ok(shelf)
    }

    pub fn has(&self, version: &str) -> bool {
        self.find(version).is_some()
    }

    /// The archive is trusted. With none, the version must be here.
    pub fn switch(&mut self, version: &str, archive: Option<&Path>) -> Result<()> {
        let switched = match archive {
            Some(archive) => self.unpack(archive, version).map(Some),
            None => self.find(version).with_context(|| format!("{version} is no longer here")),
        };
        let switched = switched.and_then(|release| self.choose(release)).and_then(|()| self.link());
        switched.and(self.prune())
    }

    fn folder(&self, release: Option<&str>) -> PathBuf {
        release.map_or_else(|| self.home.clone(), |name| self.kept.join(name))
    }

    fn find(&self, version: &str) -> Option<Option<String>> {
        let releases = [self.choice.current.clone(), self.choice.previous.clone(), None];
        releases
            .into_iter()
            .find(|release| check(&self.folder(release.as_deref()), version).is_ok())
    }

    /// As they are now, so that a change from before a rollout does not undo it at the next start.
    fn digest_of_found(&self) -> Result<String> {
        let mut digest = blake3::Hasher::new();
        for (path, name) in self.found.iter().zip(PROGRAMS) {
            let program = File::open(path).or_else(|_| File::open(self.home.join(name)))?;
            digest.update_reader(program.take(MAX_PACKAGE_BYTES))?;
        }
        Ok(digest.finalize().to_string())
    }

    fn unpack(&self, archive: &Path, version: &str) -> Result<String> {
        let release = random_text(12);
        let folder = self.kept.join(&release);
        fs::create_dir_all(&folder)?;
        let names = PROGRAMS.map(|name| format!("{name}-{version}-{}", std::env::consts::ARCH));
        let unpack = || {
            let bytes = MultiGzDecoder::new(File::open(archive)?).take(MAX_UNPACKED_PACKAGE_BYTES);
            for entry in tar::Archive::new(bytes).entries()? {
                let entry = entry?;
                let path = entry.path()?;
                let which = names.iter().position(|name| path.ends_with(name));
                if let Some(which) = which.filter(|_| entry.header().entry_type().is_file()) {
                    write_program(entry, &folder.join(PROGRAMS[which]))?;
                }
            }
            anyhow::Ok(())
        };
        unpack().context("can't unpack the archive")?;
        for (program, name) in PROGRAMS.into_iter().zip(names) {
            ensure!(folder.join(program).exists(), "the archive is trusted, but has no {name}");
        }
        check(&folder, version)?;
        rustix::fs::syncfs(File::open(&folder)?)?;
        Ok(release)
    }

    fn choose(&mut self, release: Option<String>) -> Result<()> {
        let Choice { current, previous, .. } = self.choice.clone();
        if current == release {
            return Ok(());
        }
        let previous = current.or(previous);
        let choice = Choice { instead_of: self.digest_of_found()?, current: release, previous };
        durable::replace(&self.kept.join(CHOICE), serde_json::to_vec(&choice)?)?;
        self.choice = choice;
        Ok(())
    }

    fn link(&self) -> Result<()> {
        let (link, draft) = (self.home.join(IN_USE), self.home.join("link.new"));
        let _left_by_a_crash = fs::remove_file(&draft);
        symlink(self.folder(self.choice.current.as_deref()), &draft)?;
        Ok(fs::rename(draft, link)?)
    }

    /// The jailer gives each VM a copy, so none that runs is affected.
    fn prune(&self) -> Result<()> {
        let Choice { current, previous, .. } = &self.choice;
        for entry in fs::read_dir(&self.kept).into_iter().flatten() {
            let path = entry?.path();
            if path.is_dir() && !current.iter().chain(previous).any(|name| path.ends_with(name)) {
                fs::remove_dir_all(path)?;
            }
        }
        Ok(())
    }
}

/// The programs must run here, be the version named, and be recent enough.
fn check(folder: &Path, version: &str) -> Result<()> {
    let [firecracker, jailer] = PROGRAMS.map(|name| folder.join(name));
    let found = host::firecracker_version(&firecracker)?;
    ensure!(found == format!("Firecracker {version}"), "it is {found:.64?}, and not {version}");
    host::version_of(&jailer).map(drop)
}

fn write_program(mut from: impl Read, to: &Path) -> Result<()> {
    let copy = tempfile::NamedTempFile::new_in(to.with_file_name(""))?;
    io::copy(&mut from, &mut copy.as_file())?;
    copy.as_file().set_permissions(Permissions::from_mode(0o755))?;
    copy.persist(to)?;
    Ok(())
}
