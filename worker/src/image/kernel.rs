//! Guest kernels: the built-in one, and those that rollouts have brought to the worker's own folder.
//!
//! ```text
//! VERSION/   vmlinuz, version, digest, lib/modules/VERSION/, boot-HASH/*.ko
//! ```

use std::collections::HashMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use mayfly_proto::types::Package;
use parking_lot::Mutex;

use super::unpack::unpack;
use super::{Image, initramfs};
use crate::folder::Folder;

pub(super) const KERNEL_FILE: &str = "vmlinuz";
pub(crate) const PICK_MODULES: &str = include_str!("pick-modules.sh");

pub struct Kernel {
    pub version: String,
    /// A package's digest is the package's own, so that it covers the modules too.
    pub image: Image,
    boot_modules: Folder,
}

impl Kernel {
    pub(super) fn open(folder: &Path) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            image: Image::open(folder, KERNEL_FILE)?,
            version: fs::read_to_string(folder.join("version"))?.trim().into(),
            boot_modules: Folder::open(&boot_modules(folder))?,
        }))
    }

    pub fn write_initramfs(&self, to: &File, agent: &[u8]) -> Result<()> {
        initramfs::write(to, agent, &self.boot_modules)
    }
}

impl PartialEq for Kernel {
    fn eq(&self, other: &Self) -> bool {
        self.image.digest == other.image.digest
    }
}

impl Eq for Kernel {}

impl std::hash::Hash for Kernel {
    fn hash<H: std::hash::Hasher>(&self, hasher: &mut H) {
        self.image.digest.hash(hasher);
    }
}

/// Named after the script, so that a release that needs other modules picks them again.
fn boot_modules(kernel: &Path) -> PathBuf {
    kernel.join(format!("boot-{:.8}", mayfly_proto::id::digest(PICK_MODULES)))
}

/// Does nothing if they have been picked.
pub(super) fn pick_modules(kernel: &Path) -> Result<()> {
    if boot_modules(kernel).exists() {
        return Ok(());
    }
    let draft = super::new_draft(kernel)?;
    let mut script = Command::new("bash");
    script.args(["-c", PICK_MODULES, "mayfly", super::DRAFT]).current_dir(kernel);
    let ended = script.output().context("can't run bash")?;
    ensure!(
        ended.status.success(),
        "can't gather the modules that a guest needs: {:.600}",
        String::from_utf8_lossy(&ended.stderr).trim()
    );
    rustix::fs::syncfs(File::open(&draft)?)?;
    Ok(fs::rename(draft, boot_modules(kernel))?)
}

/// All that this worker can boot.
pub struct Kernels {
    pub built_in: Arc<Kernel>,
    folder: Folder,
    added: Mutex<HashMap<String, Arc<Kernel>>>,
    /// Held while the folder changes, since a try that is dropped may still be unpacking.
    writing: Mutex<()>,
}

impl Kernels {
    /// Takes up those of `versions` that are whole, and deletes all others.
    pub fn open(folder: Folder, built_in: Arc<Kernel>, versions: &[&str]) -> Result<Arc<Self>> {
        let mut added = HashMap::new();
        for version in folder.names()?.into_iter().filter(|name| versions.contains(&&**name)) {
            let home = folder.join(&version);
            match pick_modules(&home).and_then(|()| Kernel::open(&home)) {
                Ok(kernel) => drop(added.insert(version, kernel)),
                Err(error) => tracing::error!("can't use the guest kernel {version}: {error:#}"),
            }
        }
        let kernels = Self { built_in, folder, added: added.into(), writing: Mutex::default() };
        kernels.keep_only(versions)?;
        Ok(Arc::new(kernels))
    }

    pub fn find(&self, version: &str) -> Result<Arc<Kernel>> {
        let added = self.added.lock().get(version).cloned();
        added
            .or_else(|| (self.built_in.version == version).then(|| Arc::clone(&self.built_in)))
            .with_context(|| format!("this worker has no guest kernel {version}"))
    }

    /// `file` has been checked against the package's digest. It replaces any kernel of that version.
    pub fn add(&self, package: &Package, file: File) -> Result<Arc<Kernel>> {
        let _writing = self.writing.lock();
        let (draft, version) = (super::new_draft(&self.folder.path())?, &package.version);
        unpack(file, package.format(), version, &draft).context("can't unpack the package")?;
        fs::write(draft.join("digest"), &package.sha256)?;
        pick_modules(&draft)?;
        let home = self.folder.join(version);
        let _there_was_none = fs::remove_dir_all(&home);
        fs::rename(draft, &home)?;
        self.folder.file().sync_all()?;
        let kernel = Kernel::open(&home)?;
        self.added.lock().insert(version.clone(), Arc::clone(&kernel));
        Ok(kernel)
    }

    /// VMs that run a kernel, or hold it in saved memory, do not need its files.
    pub fn keep_only(&self, versions: &[&str]) -> Result<()> {
        let _writing = self.writing.lock();
        self.added.lock().retain(|version, _| versions.contains(&&**version));
        for name in self.folder.names()? {
            if !self.added.lock().contains_key(&name) {
                fs::remove_dir_all(self.folder.join(name))?;
            }
        }
        Ok(())
    }
}
