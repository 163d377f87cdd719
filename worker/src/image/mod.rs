//! The guest kernel and the `base` template, built on first use and kept in the user's cache.
//!
//! ```text
//! kernels/VERSION/   vmlinuz, version, lib/, digest, boot-HASH/*.ko
//! kernels/default    a link to the one in use
//! templates/NAME/    root.erofs, digest
//! ```

mod initramfs;
mod root;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use mayfly_proto::limits::DEFAULT_TEMPLATE;

pub use self::root::{Root, Unfit};
use crate::folder::Folder;
use crate::host;

const KERNEL_FILE: &str = "vmlinuz";
const TEMPLATE_FILE: &str = "root.erofs";
pub(crate) const PICK_MODULES: &str = include_str!("pick-modules.sh");

/// Builds whatever the cache lacks, and returns the cache's folder.
pub fn prepare() -> Result<PathBuf> {
    let cache = host::cache_dir()?;
    let folder = Folder::open(&cache)?;
    // Another process may be building the same things.
    folder.file().lock()?;

    let default_kernel = cache.join("kernels/default");
    if !default_kernel.exists() {
        let draft = build(&cache.join("kernels"), include_str!("fetch-kernel.sh"), KERNEL_FILE)?;
        let version = fs::read_to_string(draft.join("version"))?;
        let home = default_kernel.with_file_name(version.trim());
        if !home.exists() {
            fs::rename(draft, home)?;
        }
        let _dangling = fs::remove_file(&default_kernel);
        symlink(version.trim(), &default_kernel)?;
    }
    if !boot_modules(&default_kernel).exists() {
        let draft = fill(&default_kernel, PICK_MODULES, Some(&default_kernel))?;
        rustix::fs::syncfs(folder.file())?;
        fs::rename(draft, boot_modules(&default_kernel))?;
    }
    let base = cache.join("templates").join(DEFAULT_TEMPLATE);
    if !base.exists() {
        let draft = build(&cache.join("templates"), include_str!("build-base.sh"), TEMPLATE_FILE)?;
        fs::rename(draft, base)?;
    }
    Ok(cache)
}

/// Named after the script, so that a release that needs other modules picks them again.
fn boot_modules(kernel: &Path) -> PathBuf {
    kernel.join(format!("boot-{:.8}", mayfly_proto::id::digest(PICK_MODULES)))
}

/// Runs a script that fills a new folder.
fn fill(parent: &Path, script: &str, source: Option<&Path>) -> Result<PathBuf> {
    let draft = parent.join(".draft");
    let _left_by_an_interruption = fs::remove_dir_all(&draft);
    fs::create_dir_all(&draft)?;
    let status =
        Command::new("bash").args(["-c", script, "mayfly"]).args(source).arg(&draft).status();
    ensure!(status.context("can't run bash")?.success(), "can't fill {}", parent.display());

    Ok(draft)
}

/// Also records the digest of the folder's main file.
fn build(parent: &Path, script: &str, main_file: &str) -> Result<PathBuf> {
    let draft = fill(parent, script, None)?;
    let main_file = File::open(draft.join(main_file))?;
    let digest = blake3::Hasher::new().update_reader(&main_file)?.finalize();
    fs::write(draft.join("digest"), digest.to_hex().as_str())?;
    main_file.set_permissions(PermissionsExt::from_mode(0o444))?;
    rustix::fs::syncfs(&main_file)?;
    Ok(draft)
}

/// A file that never changes.
pub struct Image {
    pub file: File,
    pub digest: String,
}

impl Image {
    fn open(folder: &Path, name: &str) -> Result<Self> {
        let open = || -> Result<Self> {
            let digest = fs::read_to_string(folder.join("digest"))?;
            Ok(Self { file: File::open(folder.join(name))?, digest })
        };
        open().with_context(|| {
            format!("{} is damaged; delete it to have it rebuilt", folder.display())
        })
    }
}

pub struct Images {
    pub kernel: Image,
    pub kernel_version: String,
    pub templates: BTreeMap<String, Arc<Root>>,
    pub agent: &'static [u8],
    boot_modules: Folder,
}

impl Images {
    pub fn open(cache: &Path, agent: &'static [u8]) -> Result<Self> {
        let kernel = cache.join("kernels/default");
        let Image { file, digest } =
            Image::open(&cache.join("templates").join(DEFAULT_TEMPLATE), TEMPLATE_FILE)?;
        let base = Arc::new(Root { file, digest, template: None });
        Ok(Self {
            kernel: Image::open(&kernel, KERNEL_FILE)?,
            kernel_version: fs::read_to_string(kernel.join("version"))?.trim().into(),
            templates: [(DEFAULT_TEMPLATE.into(), base)].into(),
            agent,
            boot_modules: Folder::open(&boot_modules(&kernel))?,
        })
    }

    pub fn built_in(&self, name: &str) -> Result<Arc<Root>> {
        self.templates.get(name).cloned().with_context(|| format!("there is no template {name:?}"))
    }

    pub fn write_initramfs(&self, to: &File) -> Result<()> {
        initramfs::write(to, self.agent, &self.boot_modules)
    }
}
