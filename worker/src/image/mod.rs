//! The built-in guest kernel and the `base` template, built on first use and kept in the user's cache.
//!
//! ```text
//! kernels/VERSION/   as in `kernel`
//! kernels/default    a link to the one in use
//! templates/NAME/    root.erofs, digest
//! ```

mod initramfs;
mod kernel;
mod root;
mod unpack;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use mayfly_proto::limits::DEFAULT_TEMPLATE;
use mayfly_proto::types::package::Format;

use self::kernel::KERNEL_FILE;
pub(crate) use self::kernel::PICK_MODULES;
pub use self::kernel::{Kernel, Kernels};
pub use self::root::{Root, Unfit};
use crate::blobs::digest_of;
use crate::folder::Folder;
use crate::host;

const DRAFT: &str = ".draft";
const TEMPLATE_FILE: &str = "root.erofs";

/// Builds whatever the cache lacks, and returns the cache's folder.
pub fn prepare() -> Result<PathBuf> {
    let cache = host::cache_dir()?;
    let folder = Folder::open(&cache)?;
    // Another process may be building the same things.
    folder.file().lock()?;

    let default_kernel = cache.join("kernels/default");
    if !default_kernel.exists() {
        let draft = fill(&cache.join("kernels"), include_str!("fetch-kernel.sh"))?;
        let (version, deb) =
            (fs::read_to_string(draft.join("version"))?, draft.join("package.deb"));
        unpack::unpack(File::open(&deb)?, Format::Deb, version.trim(), &draft)?;
        fs::remove_file(deb)?;
        seal(&draft, KERNEL_FILE)?;
        let home = default_kernel.with_file_name(version.trim());
        if !home.exists() {
            fs::rename(draft, home)?;
        }
        let _dangling = fs::remove_file(&default_kernel);
        symlink(version.trim(), &default_kernel)?;
    }
    kernel::pick_modules(&default_kernel)?;
    let base = cache.join("templates").join(DEFAULT_TEMPLATE);
    if !base.exists() {
        let draft = fill(&cache.join("templates"), include_str!("build-base.sh"))?;
        seal(&draft, TEMPLATE_FILE)?;
        fs::rename(draft, base)?;
    }
    Ok(cache)
}

fn new_draft(parent: &Path) -> Result<PathBuf> {
    let draft = parent.join(DRAFT);
    let _left_by_an_interruption = fs::remove_dir_all(&draft);
    fs::create_dir_all(&draft)?;
    Ok(draft)
}

/// Runs a script that fills a new folder.
fn fill(parent: &Path, script: &str) -> Result<PathBuf> {
    let draft = new_draft(parent)?;
    let status = Command::new("bash").args(["-c", script, "mayfly"]).arg(&draft).status();
    ensure!(status.context("can't run bash")?.success(), "can't fill {}", parent.display());
    Ok(draft)
}

/// Records the digest of the folder's main file.
fn seal(draft: &Path, main_file: &str) -> Result<()> {
    let main_file = File::open(draft.join(main_file))?;
    fs::write(draft.join("digest"), digest_of(&main_file)?)?;
    main_file.set_permissions(PermissionsExt::from_mode(0o444))?;
    Ok(rustix::fs::syncfs(&main_file)?)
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
    pub kernel: Arc<Kernel>,
    pub templates: BTreeMap<String, Arc<Root>>,
    pub agent: &'static [u8],
}

impl Images {
    pub fn open(cache: &Path, agent: &'static [u8]) -> Result<Self> {
        let Image { file, digest } =
            Image::open(&cache.join("templates").join(DEFAULT_TEMPLATE), TEMPLATE_FILE)?;
        let base = Arc::new(Root { file, digest, template: None });
        Ok(Self {
            kernel: Kernel::open(&cache.join("kernels/default"))?,
            templates: [(DEFAULT_TEMPLATE.into(), base)].into(),
            agent,
        })
    }

    pub fn built_in(&self, name: &str) -> Result<Arc<Root>> {
        self.templates.get(name).cloned().with_context(|| format!("there is no template {name:?}"))
    }
}
