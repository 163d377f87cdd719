//! Takes a kernel and its modules out of a package, and runs none of the package's scripts.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::{Component, Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use mayfly_proto::limits::MAX_UNPACKED_PACKAGE_BYTES;
use mayfly_proto::types::package::Format;

use super::kernel::KERNEL_FILE;

/// A distribution's largest kernel has about a tenth of this.
const MAX_ENTRIES: usize = 100_000;
/// What `depmod` reads. The indexes that it writes are made anew.
const LISTS: [&str; 3] = ["modules.order", "modules.builtin", "modules.builtin.modinfo"];

/// Fills the folder `to` with `vmlinuz`, `version` and `lib/modules/VERSION/`.
pub fn unpack(package: File, format: Format, version: &str, to: &Path) -> Result<()> {
    let extract =
        |archive: &mut dyn Read| extract(archive, version, to, MAX_UNPACKED_PACKAGE_BYTES);
    match format {
        Format::KernelTar => extract(&mut io::BufReader::new(package)),
        Format::Deb => {
            let mut dpkg = Command::new("dpkg-deb")
                .args(["--fsys-tarfile", "-"])
                .stdin(package)
                .stdout(Stdio::piped())
                .stderr(Stdio::piped())
                .spawn()
                .context("can't run dpkg-deb; install dpkg, or add the kernel with --image")?;
            let extracted = extract(&mut dpkg.stdout.take().context("dpkg-deb has no output")?);
            let ended = dpkg.wait_with_output()?;
            let complaint = String::from_utf8_lossy(&ended.stderr);
            let failure = || format!("dpkg-deb failed: {:.300}", complaint.trim());
            match extracted {
                Ok(()) if !ended.status.success() => bail!(failure()),
                Err(error) if !complaint.is_empty() => Err(error.context(failure())),
                extracted => extracted,
            }
        }
        Format::Firecracker => bail!("it holds Firecracker, and no kernel"),
    }
}

/// Only plain files are made, so no link can lead a later entry out of the folder.
fn extract(archive: &mut dyn Read, version: &str, to: &Path, most_bytes: u64) -> Result<()> {
    let (mut archive, mut room) = (tar::Archive::new(archive.take(most_bytes)), most_bytes);
    for (count, entry) in archive.entries()?.enumerate() {
        ensure!(count < MAX_ENTRIES, "it has more than {MAX_ENTRIES} entries");
        let entry = entry?;
        let place = place_of(&entry.path()?, version)?;
        let Some(mut place) = place.filter(|_| entry.header().entry_type().is_file()) else {
            continue;
        };
        // Of the three kinds of compression, only xz is known to every `depmod`.
        let contents: Box<dyn Read> = match place.extension().and_then(OsStr::to_str) {
            Some("gz") => Box::new(flate2::read::GzDecoder::new(entry)),
            Some("zst") => Box::new(zstd::Decoder::new(entry)?),
            _ => Box::new(entry),
        };
        if place.extension().is_some_and(|kind| kind == "gz" || kind == "zst") {
            place.set_extension("");
        }
        let path = to.join(&place);
        fs::create_dir_all(path.with_file_name(""))?;
        let written = io::copy(&mut contents.take(room), &mut File::create(&path)?);
        room -= written.with_context(|| format!("can't unpack {place:?}"))?;
        ensure!(room > 0, "it unpacks to {most_bytes} bytes or more");
    }
    let mut rest = archive.into_inner();
    io::copy(&mut rest, &mut io::sink())?;
    ensure!(rest.limit() > 0, "it unpacks to {most_bytes} bytes or more");

    let kernel = to.join(KERNEL_FILE);
    ensure!(kernel.exists(), "it has no boot/vmlinuz-{version}");
    ensure!(to.join("lib/modules").exists(), "it has no modules in lib/modules/{version}");
    // A VMM has a uid of its own.
    fs::set_permissions(kernel, Permissions::from_mode(0o444))?;
    Ok(fs::write(to.join("version"), format!("{version}\n"))?)
}

/// Where an entry belongs, if a guest has any use for it.
fn place_of(path: &Path, version: &str) -> Result<Option<PathBuf>> {
    let steps = path.components().filter(|step| *step != Component::CurDir);
    ensure!(
        steps.clone().all(|step| matches!(step, Component::Normal(_))),
        "its entry {:.200?} leads out of the package",
        path.to_string_lossy()
    );
    let path = PathBuf::from_iter(steps);
    if path == Path::new(&format!("boot/vmlinuz-{version}")) {
        return Ok(Some(KERNEL_FILE.into()));
    }
    let path = path.strip_prefix("usr").unwrap_or(&path);
    let Ok(name) = path.strip_prefix(Path::new("lib/modules").join(version)) else {
        return Ok(None);
    };
    let name = name.to_str().unwrap_or_default();
    let is_module = [".ko", ".ko.xz", ".ko.zst", ".ko.gz"].iter().any(|end| name.ends_with(end));
    Ok((is_module || LISTS.contains(&name)).then(|| path.into()))
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    const KERNEL: (&str, &[u8]) = ("./boot/vmlinuz-1.0", b"kernel");

    /// Contents that start with `->` make a link.
    fn extracted(entries: &[(&str, &[u8])], most_bytes: u64) -> Result<tempfile::TempDir> {
        let mut archive = tar::Builder::new(Vec::new());
        for &(name, mut contents) in entries {
            let mut header = tar::Header::new_old();
            header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
            if let Some(target) = contents.strip_prefix(b"->") {
                header.set_entry_type(tar::EntryType::Symlink);
                header.set_link_name_literal(target)?;
                contents = b"";
            }
            header.set_size(contents.len() as u64);
            header.set_cksum();
            archive.append(&header, contents)?;
        }
        let scratch = tempfile::tempdir()?;
        let to = scratch.path().join("kernel");
        extract(&mut archive.into_inner()?.as_slice(), "1.0", &to, most_bytes).map(|()| scratch)
    }

    #[test]
    fn modules_are_found_in_either_place_and_in_any_compression() {
        let mut gzipped = flate2::write::GzEncoder::new(Vec::new(), Default::default());
        gzipped.write_all(b"a").unwrap();
        let entries = [
            KERNEL,
            ("usr/lib/modules/1.0/kernel/a.ko.gz", &gzipped.finish().unwrap()),
            ("./lib/modules/1.0/b.ko.zst", &zstd::encode_all(&b"b"[..], 0).unwrap()),
            ("lib/modules/1.0/c.ko.xz", b"c"),
            ("lib/modules/1.0/link", b"->../../../.."),
            ("lib/modules/1.0/link/d.ko", b"d"),
            ("lib/modules/1.0/modules.dep", b"stale"),
            ("lib/modules/2.0/e.ko", b"e"),
        ];
        let scratch = extracted(&entries, 1 << 20).unwrap();
        let modules = scratch.path().join("kernel/lib/modules/1.0");
        let read = |name| fs::read_to_string(modules.join(name)).unwrap_or_default();
        assert_eq!(["kernel/a.ko", "b.ko", "c.ko.xz", "link/d.ko"].map(read), ["a", "b", "c", "d"]);
        assert_eq!(["modules.dep", "../2.0/e.ko", "../../../../d.ko"].map(read), ["", "", ""]);
    }

    #[test]
    fn a_package_that_escapes_swells_or_lacks_a_part_is_refused() {
        let module = ("lib/modules/1.0/a.ko", &b"a"[..]);
        let swelling = zstd::encode_all(&[0; 1 << 20][..], 0).unwrap();
        for (entries, cause) in [
            (&[KERNEL, module, ("lib/modules/1.0/../../../../a.ko", b"")][..], "leads out"),
            (&[KERNEL, module, ("/lib/modules/1.0/b.ko", b"")], "leads out"),
            (&[KERNEL, ("lib/modules/1.0/a.ko.zst", &swelling)], "65536 bytes or more"),
            (&[("boot/vmlinuz-2.0", b"kernel"), module], "no boot/vmlinuz-1.0"),
            (&[KERNEL], "no modules"),
        ] {
            let error = extracted(entries, 1 << 16).unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }
}
