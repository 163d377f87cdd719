//! A kernel, from Debian's package or from an image and its modules.

use std::fs::{self, File};
use std::io::{self, BufWriter, Read, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use mayfly_proto::limits::{MAX_PACKAGE_BYTES, MIB};
use mayfly_proto::software::check_version;
use mayfly_proto::types::package::Format;

use super::{LocalPackage, append, files_in, open};
use crate::Scratch;
use crate::section::Section;

/// Every kernel installs this beside its modules, even if it has no others.
const BUILT_IN_MODULES: &str = "modules.builtin";
/// In the x86 boot protocol, a bzImage's version is within this.
const SETUP_BYTES: u64 = 0x10200;
const AR_HEADER_BYTES: u64 = 60;
const AR_SIZE_FIELD: Range<usize> = 48..58;

impl LocalPackage {
    pub fn debian_kernel(path: &Path) -> Result<Self> {
        let bytes = open(path)?;
        let read = || Self::new(version_in_deb(&bytes)?, Format::Deb, bytes.clone());
        read().with_context(|| format!("can't use {}", path.display()))
    }

    /// `modules` is `lib/modules/VERSION`, or a folder on the way to it.
    pub fn loose_kernel(image: &Path, modules: &Path, scratch: Scratch) -> Result<Self> {
        let bytes = open(image)?;
        let stated =
            version_in_image(&bytes).with_context(|| format!("can't use {}", image.display()))?;
        let (version, modules) = find_modules(modules, stated)?;
        let file = scratch()?;
        let mut archive = tar::Builder::new(BufWriter::new(&file));
        append(&mut archive, format!("boot/vmlinuz-{version}"), 0o644, bytes)?;
        append_folder(&mut archive, &Path::new("lib/modules").join(&version), &modules, &file)?;
        archive.into_inner()?.flush()?;
        Self::new(version, Format::KernelTar, Section::whole(file)?)
    }
}

fn version_in_deb(deb: &Section) -> Result<String> {
    let mut start = Vec::new();
    deb.clone().take(21).read_to_end(&mut start)?;
    ensure!(
        start == b"!<arch>\ndebian-binary",
        "it is not a Debian package; give another kernel with --image and --modules"
    );
    let paths = files_in(&data_of(deb)?).context("it is damaged")?;
    let versions =
        Vec::from_iter(paths.iter().filter_map(|path| path.strip_prefix("boot/vmlinuz-")));
    let [version] = versions[..] else {
        bail!(
            "it holds {} kernels; give a package with a version in its name, like linux-image-6.12.122+deb12-cloud-amd64",
            versions.len()
        );
    };
    let list = format!("lib/modules/{version}/{BUILT_IN_MODULES}");
    ensure!(
        paths.iter().any(|path| path.ends_with(&list)),
        "its modules are in another package; unpack both, and give them with --image and --modules"
    );
    Ok(version.into())
}

/// The `ar` crate panics on a member whose name points into a table of names that is not there.
fn data_of(deb: &Section) -> Result<Section> {
    let mut offset = b"!<arch>\n".len() as u64;
    loop {
        let mut header = Vec::new();
        deb.part(offset, AR_HEADER_BYTES)?.read_to_end(&mut header)?;
        let size = String::from_utf8_lossy(&header[AR_SIZE_FIELD]).trim().parse();
        let member = deb.part(offset + AR_HEADER_BYTES, size.ok().context("it is damaged")?)?;
        if header.starts_with(b"data.tar") {
            return Ok(member);
        }
        offset += AR_HEADER_BYTES + member.len().next_multiple_of(2);
    }
}

/// `None` for an uncompressed kernel, whose header has no place for it.
fn version_in_image(image: &Section) -> Result<Option<String>> {
    let mut setup = Vec::new();
    image.clone().take(SETUP_BYTES).read_to_end(&mut setup)?;
    if setup.starts_with(b"\x7fELF") {
        return Ok(None);
    }
    let Some(&[b'H', b'd', b'r', b'S', .., low, high]) = setup.get(0x202..0x210) else {
        bail!("it is not an x86 kernel: neither a bzImage, such as vmlinuz, nor an ELF file");
    };
    let text = setup
        .get(0x200 + usize::from(u16::from_le_bytes([low, high]))..)
        .context("it is cut short")?;
    let word = text.split(|&byte| byte <= b' ').next().unwrap_or_default();
    Ok(Some(String::from_utf8_lossy(word).into()))
}

fn find_modules(given: &Path, stated: Option<String>) -> Result<(String, PathBuf)> {
    let given = given.canonicalize().with_context(|| format!("can't read {}", given.display()))?;
    let parents = ["", "modules", "lib/modules", "usr/lib/modules"]
        .map(|below| fs::read_dir(given.join(below)));
    let folders = parents.into_iter().flatten().flatten().flatten().map(|entry| entry.path());
    let name =
        |folder: &Path| folder.file_name().unwrap_or_default().to_string_lossy().into_owned();
    let mut found: std::collections::BTreeMap<_, _> = folders
        .chain([given.clone()])
        .filter(|folder| folder.join(BUILT_IN_MODULES).is_file())
        .map(|folder| (name(&folder), folder))
        .collect();
    let versions = Vec::from_iter(found.keys().cloned()).join(", ");
    ensure!(
        !found.is_empty(),
        "{} holds no {BUILT_IN_MODULES}; give the kernel's lib/modules/VERSION",
        given.display()
    );
    let (version, folder) = match stated {
        Some(version) => found.remove_entry(&version).with_context(|| {
            format!("the image is {version}, and the modules are for {versions}")
        })?,
        None => found
            .pop_first()
            .filter(|_| found.is_empty())
            .with_context(|| format!("there are modules for {versions}; give the folder of one"))?,
    };
    check_version(&version)?;
    Ok((version, folder))
}

/// Links are left out: `build` and `source` lead to whole source trees.
fn append_folder(
    archive: &mut tar::Builder<impl Write>,
    inside: &Path,
    folder: &Path,
    output: &File,
) -> Result<()> {
    let entries = fs::read_dir(folder).and_then(Iterator::collect::<io::Result<Vec<_>>>);
    let mut entries = entries.with_context(|| format!("can't read {}", folder.display()))?;
    entries.sort_by_key(fs::DirEntry::file_name);
    for entry in entries {
        let (kind, inside) = (entry.file_type()?, inside.join(entry.file_name()));
        if kind.is_dir() {
            append_folder(archive, &inside, &entry.path(), output)?;
        } else if kind.is_file() {
            append(archive, inside, 0o644, open(&entry.path())?)?;
        }
        ensure!(
            output.metadata()?.len() <= MAX_PACKAGE_BYTES,
            "the modules take more than {} MiB; install them with INSTALL_MOD_STRIP=1",
            MAX_PACKAGE_BYTES / MIB
        );
    }
    Ok(())
}
